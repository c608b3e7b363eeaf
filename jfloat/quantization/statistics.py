"""What quantization does to a tensor.

`classify_elements` defines underflow and saturation, and `ErrorStats` the metrics. `error_stats`
sums the errors on the host in float64. A monitor sums them on the device, in `OperandStatistics`.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jfloat import backends, float32 as f32
from jfloat.cast import ExactInput, as_exact_input, round_to_float32, split_head_and_tail
from jfloat.quantization.arrays import QuantizedArray, get_tiling
from jfloat.quantization.pipeline import (
    Output,
    OverflowPolicy,
    compute_tensor_amax,
    compute_tile_amax,
    run_pipeline,
    split_into_tiles,
)
from jfloat.quantization.quantizer import Quantizer
from jfloat.quantization.scale_rules import RangePolicy, round_down_to_power_of_two
from jfloat.quantization.scaling import TRANSFORMER_ENGINE_RULE
from jfloat.quantization.unpacking import decode_scales, dequantize
from jfloat.rounding import Seed
from jfloat.sharding import run_with_sharding

HISTOGRAM_EXPONENTS = range(-f32.BIAS, f32.BIAS + 1)
"""The binary exponent of each bin. The first bin has all of float32's subnormals."""

_UNDERFLOW, _SATURATED, _NONFINITE = 1, 2, 3
# A scale that is not a power of two is rounded, so the amax itself can be slightly out of range.
_SATURATION_TOLERANCE_ULPS = 4
_HOST_CHUNK_LENGTH = 2**15

type Number = float | Array


@dataclass(frozen=True, repr=False)
class ErrorStats:
    """Sums over a tensor's elements, and the metrics that follow. `+` merges two of them.

    `error_stats` returns one that holds Python numbers. A NaN or Inf among the quantized values
    makes `sqnr`, `mse` and `max_error` NaN.

    Args:
        max_error: the largest absolute error.
        size: the number of elements.
        nbytes: the size of the codes and scales.
        signal: the sum of the squared original values.
        noise: the sum of the squared errors.
        underflow_count, saturated_count, nonfinite_count: the numbers of elements behind the
            fractions `underflow`, `saturated` and `nonfinite`.

    Example:
        >>> stats = jf.error_stats([0.125, 1.0], "e2m1:unscaled")
        >>> stats += jf.error_stats([8.0, 2.0], "e2m1:unscaled")
        >>> stats.max_error, stats.underflow, stats.saturated
        (2.0, 0.25, 0.25)
    """

    max_error: float = 0.0
    size: Number = 0
    nbytes: int = 0
    signal: Number = 0.0
    noise: Number = 0.0
    underflow_count: Number = 0
    saturated_count: Number = 0
    nonfinite_count: Number = 0

    @property
    def sqnr(self) -> Number:
        """The signal-to-quantization-noise ratio in decibels. It is Inf if there is no error."""
        xp = jnp if isinstance(self.noise, Array) else np
        with np.errstate(divide="ignore", invalid="ignore"):
            decibels = 10 * xp.log10(xp.divide(self.signal, self.noise))
        # The squares of tiny elements can underflow, although those elements were lost.
        without_noise = xp.where(self.underflow_count > 0, 0.0, math.inf)
        decibels = xp.where(self.noise == 0, without_noise, decibels)
        decibels = xp.where(self.nonfinite_count > 0, math.nan, decibels)
        return decibels if xp is jnp else float(decibels)

    @property
    def mse(self) -> Number:
        """The mean squared error."""
        return self._divide_by_size(self.noise)

    @property
    def underflow(self) -> Number:
        """The fraction of elements that were nonzero and were rounded to zero."""
        return self._divide_by_size(self.underflow_count)

    @property
    def saturated(self) -> Number:
        """The fraction of elements that were outside the format's range times their scale."""
        return self._divide_by_size(self.saturated_count)

    @property
    def nonfinite(self) -> Number:
        """The fraction of quantized values that are NaN or Inf."""
        return self._divide_by_size(self.nonfinite_count)

    @property
    def bits_per_element(self) -> Number:
        """The storage cost, including the scales."""
        return self._divide_by_size(8 * self.nbytes)

    def _divide_by_size(self, total: Number) -> Number:
        return total / (
            jnp.maximum(self.size, 1) if isinstance(self.size, Array) else self.size or 1
        )

    def __add__(self, other: ErrorStats) -> ErrorStats:
        _, *sums = (a + b for a, b in zip(astuple(self), astuple(other), strict=True))
        return ErrorStats(float(np.maximum(self.max_error, other.max_error)), *sums)

    def __repr__(self) -> str:
        return (
            f"ErrorStats(sqnr={self.sqnr:.2f} dB, mse={self.mse:.3g}, "
            f"max_error={self.max_error:.3g}, underflow={self.underflow:.2%}, "
            f"saturated={self.saturated:.2%}, nonfinite={self.nonfinite:.2%}, "
            f"bits_per_element={self.bits_per_element:.4g})"
        )


def classify_elements(
    original: Array, values: Array, scales: Array, quantizer: Quantizer, policy: RangePolicy
) -> Array:
    """Return `_NONFINITE`, `_SATURATED`, `_UNDERFLOW` or 0 for each of the float32 elements."""
    format, scaling = quantizer.format, quantizer.scaling
    tolerance = 0 if scaling is None or scaling.is_power_of_two else _SATURATION_TOLERANCE_ULPS

    def exceeds(key: Array, limit: float) -> Array:
        limit_key = _to_sort_key(policy.multiply(jnp.float32(limit), scales))
        return key > jnp.minimum(limit_key + tolerance, f32.MAX)

    magnitude, value_magnitude = f32.to_magnitude_bits(original), f32.to_magnitude_bits(values)
    if format.min == -format.max:
        is_saturated = exceeds(magnitude, format.max)
    else:
        key = _to_sort_key(original)
        is_saturated = exceeds(key, format.max) | exceeds(-key, -format.min)
    if scaling is not None and scaling.rule == TRANSFORMER_ENGINE_RULE:
        is_saturated &= f32.to_magnitude_bits(scales) != 0  # That tile underflowed as a whole.
    category = jnp.where((value_magnitude == 0) & (magnitude != 0), _UNDERFLOW, 0)
    category = jnp.where(is_saturated, _SATURATED, category)
    return jnp.where(value_magnitude < f32.INF, category, _NONFINITE).astype(jnp.int32)


def _to_sort_key(x: Array) -> Array:
    """Return integers that sort like `x`. Unlike floats, they are never flushed to zero."""
    return jnp.where(f32.to_bits(x) < 0, -f32.to_magnitude_bits(x), f32.to_magnitude_bits(x))


def compare_with_quantized(x: ArrayLike, quantized: QuantizedArray) -> ErrorStats:
    """Return the errors of `quantized`, which was made of `x`, as Python numbers."""
    exact = as_exact_input(x)
    if exact.shape != quantized.shape:
        raise ValueError(
            f"x and quantized must have the same shape; got {exact.shape} and {quantized.shape}"
        )
    values, categories = _dequantize_and_classify(exact, quantized)
    if isinstance(categories, jax.core.Tracer):
        raise TypeError("error_stats returns Python numbers, so it cannot run under jit or vmap")
    arrays = [np.asarray(array).reshape(-1) for array in (x, values, categories)]
    stats = ErrorStats(nbytes=quantized.nbytes)
    for start in range(0, quantized.size, _HOST_CHUNK_LENGTH):
        stats += _sum_on_host(*(array[start : start + _HOST_CHUNK_LENGTH] for array in arrays))
    return stats


@jax.jit
def _dequantize_and_classify(x: ExactInput, quantized: QuantizedArray) -> tuple[Array, Array]:
    values = dequantize(quantized)
    tiling = get_tiling(quantized)
    (head, tail) = split_head_and_tail(x)
    if tail is not None:  # A sticky bit preserves every comparison with a limit or with zero.
        head = f32.from_bits(f32.to_bits(head) | jnp.minimum(tail, 1))
    original, rounded = (
        tiling.split(a.reshape(tiling.shape)) for a in (head, round_to_float32(values))
    )
    scales = tiling.align(decode_scales(quantized))
    categories = classify_elements(
        original, rounded, scales, quantized.quantizer, RangePolicy.EXACT
    )
    return values, tiling.merge(categories.astype(jnp.uint8))


@np.errstate(all="ignore")
def _sum_on_host(original: np.ndarray, values: np.ndarray, categories: np.ndarray) -> ErrorStats:
    """Sum in float64, in which the square of a float32 neither underflows nor overflows."""
    original = original.astype(np.float64)
    errors = np.abs(original - values.astype(np.float64))
    counts = [int(np.count_nonzero(categories == c)) for c in (_UNDERFLOW, _SATURATED, _NONFINITE)]
    sums = [float(errors.max()), *(float(np.einsum("i,i", a, a)) for a in (original, errors))]
    max_error, signal, noise = [math.nan] * 3 if counts[-1] else sums
    return ErrorStats(max_error, original.size, 0, signal, noise, *counts)


class OperandStatistics(NamedTuple):
    """Float32 sums and extremes of an operand. All zeros are the statistics of no elements."""

    size: Array
    underflow_count: Array
    saturated_count: Array
    nonfinite_count: Array
    signal: Array
    """In units of the square of amax's power of two, which keeps it in float32's range."""
    noise: Array
    """In the same units."""
    amax: Array
    min_scale: Array
    max_scale: Array
    histogram: Array

    @classmethod
    def from_vector(cls, vector: Array) -> OperandStatistics:
        """Split the last axis of `vector` into the fields."""
        scalar_count = len(cls._fields) - 1
        scalars = jnp.unstack(vector[..., :scalar_count], axis=-1)
        return cls._make([*scalars, vector[..., scalar_count:]])

    def to_vector(self) -> Array:
        """Concatenate the fields along a last axis of `STATISTICS_LENGTH`."""
        return jnp.concatenate([jnp.stack(self[:-1], -1), self.histogram], -1)

    def to_error_stats(self) -> ErrorStats:
        """Return an `ErrorStats` of arrays, for its ratios."""
        counts = self.underflow_count, self.saturated_count, self.nonfinite_count
        return ErrorStats(math.nan, self.size, 0, self.signal, self.noise, *counts)


STATISTICS_LENGTH = len(OperandStatistics._fields) - 1 + len(HISTOGRAM_EXPONENTS)


def merge_statistics(vectors: Array) -> Array:
    """Merge the vectors of `OperandStatistics` along the first axis."""
    parts, total = map(OperandStatistics.from_vector, (vectors, vectors.sum(0)))
    amax, max_scale = (
        f32.from_bits(f32.to_magnitude_bits(x).max(0, initial=0))
        for x in (parts.amax, parts.max_scale)
    )
    weights = (round_down_to_power_of_two(parts.amax) / round_down_to_power_of_two(amax)[None]) ** 2
    min_scale = jnp.where(parts.min_scale > 0, parts.min_scale, jnp.inf).min(0, initial=jnp.inf)
    return total._replace(
        signal=(weights * parts.signal).sum(0),
        noise=(weights * parts.noise).sum(0),
        amax=amax,
        min_scale=jnp.minimum(min_scale, max_scale),
        max_scale=max_scale,
    ).to_vector()


@jax.jit
def measure_tensor(x: Array) -> OperandStatistics:
    """Return the statistics of `x` as an operand that is not quantized."""
    return _run_replicated(_measure_tensor, round_to_float32(x))


@jax.jit(static_argnames=("quantizer", "axis", "overflow_policy"))
def add_quantization_errors(
    statistics: OperandStatistics,
    x: Array,
    quantizer: Quantizer,
    axis: int,
    seed: Seed | None,
    amax_override: Array | None,
    overflow_policy: OverflowPolicy = OverflowPolicy.SATURATE,
) -> OperandStatistics:
    """Extend the `statistics` of `x` with what quantizing it for a matmul does."""
    kernel = functools.partial(_add_quantization_errors, quantizer, axis, overflow_policy)
    # As a separate kernel, every operand can reuse the same scratch memory.
    return backends.materialize(lambda: _run_replicated(kernel, x, statistics, seed, amax_override))


def _run_replicated[*Args](
    kernel: Callable[[Array, *Args], OperandStatistics], x: Array, *args: *Args
) -> OperandStatistics:
    return run_with_sharding(jax.typeof(x).sharding.update(spec=jax.P()), kernel, x, *args)


def _measure_tensor(x: Array) -> OperandStatistics:
    amax, magnitudes = f32.from_bits(compute_tensor_amax(x)), f32.to_magnitude_bits(x)
    squares = (x * (1 / round_down_to_power_of_two(amax))) ** 2
    signal, nonfinite_count = backends.sum_in_one_pass(squares, magnitudes >= f32.INF)
    # Zeros are counted with Inf and NaN, in an extra bin that is then dropped.
    bins = jnp.where(magnitudes == 0, f32.INF, magnitudes) >> f32.MANTISSA_BITS
    counts = backends.count_occurrences(bins, len(HISTOGRAM_EXPONENTS) + 1)
    zero, one, histogram = jnp.float32(0), jnp.float32(1), counts[:-1].astype(jnp.float32)
    size = jnp.float32(x.size)
    return OperandStatistics(
        size, zero, zero, nonfinite_count, signal, zero, amax, one, one, histogram
    )


def _add_quantization_errors(
    quantizer: Quantizer,
    axis: int,
    overflow_policy: OverflowPolicy,
    x: Array,
    statistics: OperandStatistics,
    seed: Seed | None,
    amax_override: Array | None,
) -> OperandStatistics:
    policy = RangePolicy.NORMALIZED
    scaled = run_pipeline(
        x,
        quantizer,
        axis,
        seed,
        policy,
        Output.ELEMENTS,
        amax_override=amax_override,
        overflow_policy=overflow_policy,
    )
    values, scales = scaled.elements, policy.combine_scales(scaled.scales, scaled.tensor_scale)
    if quantizer.scaling is not None:
        x, tiling = split_into_tiles(x, quantizer.scaling, axis)
        values *= scales
        # The scale of a tile of zeros, or a scale of zero, says nothing about the tensor's range.
        is_nonzero = (compute_tile_amax(x, tiling) > 0) & (scales != 0)
        min_scale = jnp.where(is_nonzero, scales, jnp.inf).min(initial=jnp.inf)
        max_scale = jnp.where(is_nonzero, scales, 0).max(initial=0)
        statistics = statistics._replace(
            min_scale=jnp.minimum(min_scale, max_scale), max_scale=max_scale
        )
    original = round_to_float32(x)
    errors = (original - values) * (1 / round_down_to_power_of_two(statistics.amax))
    categories = classify_elements(original, values, scales, quantizer, policy)
    noise, underflow, saturated, nonfinite = backends.sum_errors(errors, categories)
    return statistics._replace(
        noise=noise, underflow_count=underflow, saturated_count=saturated, nonfinite_count=nonfinite
    )
