"""`calibrate`: take a scale from sample tensors, to apply it to others."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jfloat.cast import as_exact_input, round_to_float32
from jfloat.quantization.api import normalize_axis
from jfloat.quantization.pipeline import compute_quantized_values
from jfloat.quantization.quantizer import Quantizer
from jfloat.quantization.registry import QuantizerLike, as_quantizer
from jfloat.quantization.scale_rules import round_down_to_power_of_two
from jfloat.quantization.scaling import Blocks, PerChannel
from jfloat.rounding import as_seed
from jfloat.validation import check_choice

METHODS = ("max", "percentile", "mse")
_DEFAULT_PERCENTILE = 99.99
# A coarse and then a fine search, as log2 of the ratio to the best amax so far. Each starts with 0,
# which therefore wins ties. A float format can benefit from an amax above that of the samples.
_SEARCH_EXPONENTS = (np.r_[0:-97:-1, 1:9] / 8, np.r_[0:-8:-1, 1:8] / 64)


def calibrate(
    samples: ArrayLike | Iterable[ArrayLike],
    quantizer: QuantizerLike,
    *,
    method: str = "max",
    percentile: float | None = None,
    axis: int = -1,
    key: Array | None = None,
) -> Quantizer:
    """Fix the amax of a quantizer's tensor scale, or of each channel, from `samples`.

    Args:
        samples: an array, or an iterable of arrays.
        quantizer: one with a scale for the tensor or for each channel. Blocks under a tensor scale,
            as in NVFP4, still compute their own scales.
        method: "max" takes the largest magnitude, "percentile" a percentile of the magnitudes, and
            "mse" searches for the lowest squared error on the samples.
        percentile: for that method, above 0 and at most 100. The default is 99.99.
        axis: the axis that a matmul would contract. With a scale for each channel, the samples'
            shapes may differ only along it.
        key: the JAX random key for "mse" with stochastic rounding.

    Returns:
        `quantizer` with that amax. Larger values saturate.

    Example:
        >>> quantizer = jf.calibrate(np.array([1.0, -7.0]), "int4")
        >>> jf.fake_quantize([2.2, 100.0], quantizer).tolist()
        [2.0, 7.0]
    """
    quantizer, method = as_quantizer(quantizer), check_choice("method", method, METHODS)
    if (scaling := quantizer.scaling) is None:
        raise ValueError(
            f"quantizer must have a scale to calibrate; got {quantizer.name}: add one, as in "
            "':tensor'"
        )
    if percentile is not None and (method != "percentile" or not 0 < percentile <= 100):
        raise ValueError(
            "percentile must be above 0 and at most 100, with method='percentile'; got "
            f"percentile={percentile} and method={method!r}"
        )
    scaling.replace_amax(0)  # Raises for blocks without a tensor scale, before any sample is read.
    reduced_axis = axis if isinstance(scaling, PerChannel) else None
    arrays: Iterable[np.ndarray] = _read_samples(samples, axis)
    if method == "max":
        arrays = (np.abs(x).max(reduced_axis, keepdims=True) for x in arrays)
    arrays = list(arrays)
    concatenated = _concatenate_samples(arrays, reduced_axis)
    if method == "percentile":
        percentile = percentile or _DEFAULT_PERCENTILE
        amax = np.percentile(np.abs(concatenated), percentile, reduced_axis, keepdims=True)
        if ((amax == 0) & concatenated.any(reduced_axis, keepdims=True)).any():
            raise ValueError(
                f"percentile {percentile} of these sparse samples is 0, which would clip every "
                "value: increase percentile, or use method='mse'"
            )
    else:
        amax = np.abs(concatenated).max(reduced_axis, keepdims=True)
    amax = amax[0] if reduced_axis is None else amax
    if method == "mse":
        tensors = arrays if isinstance(scaling, Blocks) else [concatenated]
        amax = _search_amax(tensors, amax, quantizer, axis, key)
    return replace(quantizer, scaling=scaling.replace_amax(amax))


def _read_samples(samples: ArrayLike | Iterable[ArrayLike], axis: int) -> Iterator[np.ndarray]:
    """Yield each non-empty sample as float32."""
    sample_list: Iterable = [samples]
    if isinstance(samples, Iterable) and not (
        hasattr(samples, "shape") or isinstance(samples, Mapping)
    ):
        sample_list = samples
    for index, sample in enumerate(sample_list):
        x = np.atleast_1d(np.asarray(round_to_float32(as_exact_input(sample))))
        normalize_axis(x.shape, axis)
        if not np.isfinite(x).all():
            raise ValueError(
                f"samples must be finite; got {x[~np.isfinite(x)][0]} in sample {index}: remove it"
            )
        if x.size:
            yield x


def _concatenate_samples(arrays: list[np.ndarray], axis: int | None) -> np.ndarray:
    if not arrays:
        raise ValueError("samples must have at least one element; got none")
    if axis is not None and len({tuple(np.delete(x.shape, axis)) for x in arrays}) > 1:
        raise ValueError(
            f"samples must have the same channels, so their shapes may differ only along axis "
            f"{axis}; got {sorted({x.shape for x in arrays})}: pass the axis along which each "
            "channel's elements run"
        )
    return np.concatenate(arrays, axis)


def _search_amax(
    tensors: list[np.ndarray], amax: np.ndarray, quantizer: Quantizer, axis: int, key: Array | None
) -> np.ndarray:
    """Return the amax near `amax` that gives `tensors` the lowest squared error."""
    for exponents in _SEARCH_EXPONENTS:
        candidates = np.multiply.outer(2.0**exponents, amax)
        candidates = np.minimum(candidates, np.finfo(np.float32).max).astype(np.float32)
        errors = [_compute_squared_errors(x, candidates, key, quantizer, axis) for x in tensors]
        best_index = np.sum(errors, 0, dtype=np.float64).argmin(0, keepdims=True)
        amax = np.take_along_axis(candidates, best_index, 0)[0]
    return amax


@jax.jit(static_argnames=("quantizer", "axis"))
def _compute_squared_errors(
    x: Array, candidates: Array, key: Array | None, quantizer: Quantizer, axis: int
) -> Array:
    """Return the squared error under each candidate amax, in units that keep it in range."""
    axis, unit = axis % x.ndim, round_down_to_power_of_two(candidates[0])

    def compute_error(amax: Array) -> Array:
        values = compute_quantized_values(x, quantizer, axis, as_seed(key), amax)
        squares = ((values - x) / unit) ** 2
        return squares.sum(axis, keepdims=True) if amax.ndim else jnp.sum(squares)

    return lax.map(compute_error, candidates)
