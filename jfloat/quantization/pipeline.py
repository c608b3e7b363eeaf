"""The quantization pipeline. Every quantized tensor in jfloat comes from `run_pipeline`:

    split_into_tiles -> compute_amax -> compute_scales -> apply_scales -> round_elements

For an MXFP4 block whose amax is 96, the scale is 2^(6 - 2) = 16. An input of 20 is scaled to 1.25,
which E2M1 rounds to the element 1, so its value is 16.

A *tile* is any set of elements that share a scale: a block, a channel or the whole tensor.
"""

import enum
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jfloat import arithmetic, backends, float32 as f32
from jfloat.cast import ExactInput, round_to_float32, split_head_and_tail
from jfloat.formats import Cast, Format, Overflow
from jfloat.quantization import scale_rules
from jfloat.quantization.overflow import (
    OverflowPolicy,
    can_kernel_detect_overflow,
    replace_overflow_with_inf,
)
from jfloat.quantization.quantizer import Quantizer
from jfloat.quantization.scale_rules import RangePolicy
from jfloat.quantization.scaling import TRANSFORMER_ENGINE_RULE, Scaling
from jfloat.rounding import Seed, generate_random_bits
from jfloat.scaled_array import ScaledArray
from jfloat.tiling import Tiling
from jfloat.validation import is_broadcastable

_MIN_INVERTED_SCALE = f32.scalar_to_bits(1e-38)  # As in bitsandbytes.


class Output(enum.Enum):
    """What the `elements` of the pipeline's result are."""

    ELEMENTS = enum.auto()
    """The format's values as float32, with the scales kept separate."""
    CODES = enum.auto()
    """The format's codes, with the scales kept separate."""
    VALUES = enum.auto()
    """The dequantized values, in the quantizer's result dtype."""


class Amax(NamedTuple):
    """The largest absolute values, as *magnitude bits*: float32 bits in an int32, without the sign.

    Those integers sort like the values, with Inf and NaN highest, and are never flushed to zero.
    """

    tile: Array
    tensor: Array | None


class Scales(NamedTuple):
    """Scales that broadcast over the tiles. Their product is a tile's scale, and `None` is 1."""

    tile: Array | None
    tensor: Array | None
    normalizer: Array | None
    """The power of two that `RangePolicy.NORMALIZED` factors out of `tensor`."""
    factor: Array
    """What `apply_scales` uses: `tile * tensor`, or its reciprocal if the scaling multiplies."""
    factor_exponent: Array | None
    """A power of two, by its exponent, that multiplies a reciprocal which would overflow."""
    policy: RangePolicy


def run_pipeline(
    x: ExactInput,
    quantizer: Quantizer,
    axis: int,
    seed: Seed | None,
    policy: RangePolicy,
    output: Output,
    *,
    amax_override: Array | None = None,
    prevents_underflow: bool = False,
    overflow_policy: OverflowPolicy = OverflowPolicy.SATURATE,
) -> ScaledArray:
    """Quantize `x`, whose contracting axis is `axis`.

    Args:
        amax_override: a delayed amax, or a candidate for calibration. It replaces the scaling's.
        prevents_underflow: whether a positive input becomes at least the smallest positive element.
    """
    format, scaling = quantizer.format, quantizer.scaling
    detects_overflow = scaling is None and can_kernel_detect_overflow(format, quantizer.rounding)
    if overflow_policy is OverflowPolicy.NONFINITE and not detects_overflow:
        assert isinstance(x, Array)
        x = replace_overflow_with_inf(x, quantizer)
    if scaling is None:
        overflow = overflow_policy.resolve_overflow(format)
        return _round_unscaled(x, quantizer, seed, output, overflow, prevents_underflow)
    if amax_override is None:
        amax_override = get_calibrated_amax(quantizer)
    tiles, tiling = split_into_tiles(x, scaling, axis)
    amax = compute_amax(tiles, tiling, quantizer, amax_override)

    def scale_and_round(scales: Scales) -> ScaledArray:
        inputs = round_to_float32(tiles)
        scaled = apply_scales(inputs, scales, quantizer)
        scaled = _prevent_underflow(inputs, scaled, format) if prevents_underflow else scaled
        noise = generate_random_bits(quantizer.rounding, seed, tiling.shape)
        noise = None if noise is None else tiling.split(noise)
        # Inf and NaN need no handling in the elements, because they make the scale NaN.
        cast = Cast(quantizer.rounding, Overflow(finite=format.max, infinite=None), noise)
        return round_elements(scaled, cast, scales, tiling, quantizer, output, x.dtype)

    def run_with_policy() -> ScaledArray:
        return scale_and_round(compute_scales(amax, quantizer, policy))

    # A format without zero turns zeros into subnormals, so native arithmetic is never exact for it.
    if policy is not RangePolicy.EXACT or not format.has_zero:
        return run_with_policy()
    # The backend may use native arithmetic where that gives the exact result. Its scales are
    # computed here, or they would be fused into the branch and recomputed for each element.
    native_scales = compute_scales(amax, quantizer, RangePolicy.NATIVE)
    levels = [level for level in amax if level is not None]
    native_range = levels, *scale_rules.get_native_amax_range(format, scaling)
    return backends.select_arithmetic(
        native_range, lambda: scale_and_round(native_scales), run_with_policy
    )


def compute_quantized_values(
    x: ExactInput,
    quantizer: Quantizer,
    axis: int,
    seed: Seed | None,
    amax_override: Array | None = None,
) -> Array:
    """Return what `fake_quantize` returns, without its derivative and its handling of shardings."""
    result = run_pipeline(
        x, quantizer, axis, seed, RangePolicy.EXACT, Output.VALUES, amax_override=amax_override
    )
    return result.merge_tiles(result.elements).reshape(x.shape)


def split_into_tiles(x: ExactInput, scaling: Scaling, axis: int) -> tuple[Array, Tiling]:
    """Convert `x` to the tiled layout. A 16-bit float keeps its dtype, to avoid a wider copy."""
    if isinstance(x, Array) and x.dtype in (jnp.float32, jnp.bfloat16, jnp.float16):
        array = jnp.atleast_1d(x)
    else:
        array = jnp.atleast_1d(round_to_float32(x, scaling.input_rounding))
    tiling = scaling.get_tiling(array.shape, axis)
    if tiling.padded_shape == tiling.shape:
        return tiling.split(array), tiling
    return backends.materialize(lambda: tiling.split(array)), tiling  # Pad only once.


def compute_amax(
    tiles: Array, tiling: Tiling, quantizer: Quantizer, amax_override: Array | None
) -> Amax:
    """Return the amax of each tile, and that of the tensor if it has a scale.

    `amax_override` replaces the outermost of those. A negative one leaves the tensor's own.
    """
    tile = compute_tile_amax(tiles, tiling)
    if quantizer.scaling and quantizer.scaling.min_amax:
        tile = jnp.maximum(tile, f32.scalar_to_bits(quantizer.scaling.min_amax))
    tensor = None
    if quantizer.has_tensor_scale:
        per_tile = backends.prevent_reduction_merging(tile).reshape(tiling.tile_counts)
        tensor = compute_tensor_amax(f32.from_bits(per_tile))
    if amax_override is None:
        return Amax(tile, tensor)
    override_bits = f32.to_bits(amax_override)
    if tensor is not None:
        return Amax(
            tile, jnp.where((tensor < f32.INF) & (override_bits >= 0), override_bits, tensor)
        )
    if not is_broadcastable(amax_override.shape, tiling.tile_counts):
        raise ValueError(
            f"the calibrated amax must broadcast to the channels' shape {tiling.tile_counts}; got "
            f"shape {amax_override.shape}: use the axis and channels that it was calibrated with"
        )
    override_bits = tiling.align(jnp.broadcast_to(override_bits, tiling.tile_counts))
    return Amax(jnp.where(tile < f32.INF, override_bits, f32.NAN), None)


def compute_tile_amax(tiles: Array, tiling: Tiling) -> Array:
    """Return the magnitude bits of the largest element of each tile."""
    # This is `round_to_float32`, kept distinct from the one that feeds `apply_scales`.
    inputs = f32.from_dtype(backends.prevent_bitcast_folding(tiles, use_index=1))
    return backends.reduce_max(f32.to_magnitude_bits(inputs), tiling.offset_axes)


def compute_tensor_amax(x: Array, *, ignores_nan: bool = False) -> Array:
    """Return the magnitude bits of the largest of float32 `x`, as a scalar."""
    tiling = Tiling.from_single_tile(x.shape or (1,))
    magnitudes = f32.to_magnitude_bits(tiling.split(x.reshape(tiling.shape)))
    if ignores_nan:
        magnitudes = jnp.where(magnitudes > f32.INF, 0, magnitudes)
    return backends.reduce_max(magnitudes, tiling.offset_axes).max(initial=0)


def get_calibrated_amax(quantizer: Quantizer) -> Array | None:
    """Return the amax that is fixed in the quantizer's scaling, if any."""
    quantizer.check_stateless()
    if quantizer.scaling is None or quantizer.scaling.amax is None:
        return None
    # An amax of zero would give the scale 1, which is only correct for a tensor of zeros.
    smallest = np.finfo(np.float32).smallest_subnormal
    return jnp.asarray(np.maximum(np.array(quantizer.scaling.amax, np.float32), smallest))


def compute_scales(amax: Amax, quantizer: Quantizer, policy: RangePolicy) -> Scales:
    """Compute the scales from the outermost level inward, each in units of the one above."""
    format, scaling = quantizer.format, quantizer.scaling
    assert scaling is not None
    amax, normalizer = _limit_amax(amax, format, scaling, policy)
    tile = tensor = None
    if scaling.rule == TRANSFORMER_ENGINE_RULE:
        assert amax.tensor is not None
        tile, tensor, factor = scale_rules.compute_transformer_engine_scales(
            amax.tile, amax.tensor, normalizer, format, scaling, policy
        )
        return Scales(tile, tensor, normalizer, factor, None, policy)
    if amax.tensor is not None:
        tensor = scale_rules.compute_tensor_scale(amax.tensor, format, scaling, policy)
    if scaling.scale_format is not None:
        outer_scale = tensor if scaling.tensor_scale else None
        tile = scale_rules.compute_tile_scales(amax.tile, outer_scale, format, scaling, policy)
    if policy is RangePolicy.NORMALIZED:
        tile = _clamp_scales(tile)
    return Scales(tile, tensor, normalizer, *_compute_factor(tile, tensor, scaling, policy), policy)


def _compute_factor(
    tile: Array | None, tensor: Array | None, scaling: Scaling, policy: RangePolicy
) -> tuple[Array, Array | None]:
    """Return `Scales.factor` and `Scales.factor_exponent`. No divisor is zero."""
    one, is_exact = jnp.float32(1), policy is RangePolicy.EXACT
    if scaling.is_power_of_two:
        return policy.combine_scales(tile, tensor), None
    divisor = tile if is_exact else _clamp_scales(tile)
    if not scaling.reciprocal:
        factor = policy.combine_scales(divisor, tensor)
        if is_exact:
            factor = f32.from_bits(jnp.maximum(f32.to_bits(factor), f32.SMALLEST_SUBNORMAL))
        return factor, None
    assert divisor is not None
    if is_exact:
        divisor = f32.from_bits(jnp.maximum(f32.to_bits(divisor), _MIN_INVERTED_SCALE))
    if tensor is None or not is_exact:
        return policy.divide(one if tensor is None else policy.divide(one, tensor), divisor), None
    exponent = jnp.maximum(-f32.frexp(f32.to_bits(tensor))[1], 0)
    return arithmetic.divide(arithmetic.divide(one, tensor, -exponent), divisor), exponent


def apply_scales(x: Array, scales: Scales, quantizer: Quantizer) -> Array:
    """Divide float32 tiles by their scales, which brings them into the format's range."""
    format, scaling, policy = quantizer.format, quantizer.scaling, scales.policy
    assert scaling is not None
    scaled = x
    if scales.normalizer is not None:
        scaled *= _invert_power_of_two(scales.normalizer, policy)
    if scaling.is_power_of_two:
        scaled = policy.multiply(scaled, _invert_power_of_two(scales.factor, policy))
    elif scales.factor_exponent is not None:
        scaled = backends.multiply_exactly(scaled, scales.factor, scales.factor_exponent)
    elif scaling.reciprocal or scaling.rule == TRANSFORMER_ENGINE_RULE:
        scaled = policy.multiply(scaled, scales.factor)
    else:
        scaled = policy.divide(scaled, scales.factor)
    if policy is RangePolicy.EXACT:
        scale = policy.combine_scales(scales.tile, scales.tensor)
        scaled = f32.apply_sign(x, _prevent_float32_overflow(scaled, scale, format))
    if format.is_subnormal_sensitive(quantizer.rounding):
        # A mode such as "up" must see a nonzero input as nonzero, even if scaling underflowed.
        minimum = jnp.minimum(f32.to_magnitude_bits(x), f32.SMALLEST_SUBNORMAL)
        scaled = f32.apply_sign(x, jnp.maximum(f32.to_magnitude_bits(scaled), minimum))
    return scaled


def _invert_power_of_two(power: Array, policy: RangePolicy) -> Array:
    bits = f32.to_bits(power)
    if policy is not RangePolicy.EXACT:
        return f32.from_bits(scale_rules.RECIPROCAL_SUM - bits)
    # The mask and the maximum extend that to 2^-127, which is subnormal, and to 2^127.
    reciprocal = scale_rules.RECIPROCAL_SUM - (bits & f32.EXPONENT_MASK)
    return scale_rules.propagate_nonfinite(bits, jnp.maximum(reciprocal, scale_rules.MIN_E8M0))


def round_elements(
    scaled: Array,
    cast: Cast,
    scales: Scales,
    tiling: Tiling,
    quantizer: Quantizer,
    output: Output,
    input_dtype: np.dtype,
) -> ScaledArray:
    """Round the scaled tiles with the format's kernel, and attach or multiply in the scales."""
    format, policy = quantizer.format, scales.policy
    if output is Output.CODES:
        elements = format.mask_codes(format.encode(scaled, cast))
    else:
        elements = format.round(scaled, cast)
    tile_scales = scales.tile
    if scales.normalizer is not None:
        tile_scales = policy.combine_scales(tile_scales, scales.normalizer)
    if output is Output.VALUES:
        values = policy.multiply(elements, policy.combine_scales(tile_scales, scales.tensor))
        dtype = quantizer.get_result_dtype(input_dtype)
        return ScaledArray(f32.to_dtype(values, dtype), tiling=tiling)
    return ScaledArray(
        elements, tile_scales, scales.tensor, tiling, format, quantizer.scale_precision
    )


def _round_unscaled(
    x: ExactInput,
    quantizer: Quantizer,
    seed: Seed | None,
    output: Output,
    overflow: Overflow,
    prevents_underflow: bool,
) -> ScaledArray:
    """The pipeline of a quantizer without a scaling, which is only its last stage."""
    format, (head, tail) = quantizer.format, split_head_and_tail(x)
    head = _prevent_underflow(head, head, format) if prevents_underflow else head
    noise = generate_random_bits(quantizer.rounding, seed, x.shape)
    cast = Cast(quantizer.rounding, overflow, noise, tail)
    if output is Output.VALUES:
        dtype = quantizer.get_result_dtype(x.dtype)
        return ScaledArray(f32.to_dtype(format.round(head, cast), dtype))
    if output is Output.ELEMENTS:
        return ScaledArray(format.round(head, cast), format=format)
    nonfinite_flag = None
    if quantizer.has_tensor_scale:  # The codes cannot represent NaN, so a tensor scale does.
        finite_head = head if tail is None else jnp.where(tail == 0, head, 0)
        nonfinite_flag = scale_rules.propagate_nonfinite(compute_tensor_amax(finite_head), f32.ONE)
    codes = format.mask_codes(format.encode(head, cast))
    return ScaledArray(codes, tensor_scale=nonfinite_flag, format=format)


def _prevent_underflow(x: Array, scaled: Array, format: Format) -> Array:
    raised = jnp.maximum(f32.to_bits(scaled), f32.scalar_to_bits(format.smallest_subnormal))
    return jnp.where(f32.to_bits(x) > 0, f32.from_bits(raised), scaled)


# The remaining functions handle the ends of float32's range. They have no effect elsewhere.


def _limit_amax(
    amax: Amax, format: Format, scaling: Scaling, policy: RangePolicy
) -> tuple[Amax, Array | None]:
    """Return the amaxes as `policy` limits them, and any power of two that it divided them by."""
    tensor = amax.tensor if scaling.tensor_scale else None
    if policy is RangePolicy.LOWER_BOUNDED:
        minimum = f32.scalar_to_bits(scale_rules.get_native_amax_range(format, scaling)[0])
        if tensor is None:
            return amax._replace(tile=jnp.maximum(amax.tile, minimum)), None
        return amax._replace(tensor=jnp.maximum(tensor, minimum)), None
    if policy is not RangePolicy.NORMALIZED or tensor is None:
        return amax, None
    # This power of two leaves a tensor scale close to 1.
    max_exponent = f32.scalar_to_exponent_field(scaling.get_max_value(format)) - f32.ONE
    bits = scale_rules.clamp_to_invertible((tensor & f32.EXPONENT_MASK) - max_exponent)
    normalizer = f32.from_bits(jnp.where(tensor == 0, f32.ONE, bits))

    def normalize(level: Array) -> Array:
        quotient = f32.to_bits(f32.from_bits(level) * _invert_power_of_two(normalizer, policy))
        return jnp.where(level < f32.INF, jnp.minimum(quotient, f32.MAX), f32.NAN)

    return Amax(normalize(amax.tile), normalize(tensor)), normalizer


def _clamp_scales(scales: Array | None) -> Array | None:
    if scales is None:
        return None
    bits = f32.to_bits(scales)
    return scale_rules.propagate_nonfinite(bits, scale_rules.clamp_to_invertible(bits))


def _prevent_float32_overflow(scaled: Array, scale: Array, format: Format) -> Array:
    """Return the magnitude bits of `scaled`, clamped so that element * `scale` is finite."""
    top_binade = f32.scalar_to_bits(format.max) & f32.EXPONENT_MASK
    cast = Cast("down", format.saturating_overflow)
    below_top_binade = f32.to_bits(format.round(f32.from_bits(jnp.int32(top_binade - 1)), cast))
    overflows = f32.to_bits(scale) - f32.ONE >= f32.INF - top_binade
    magnitude = f32.to_magnitude_bits(scaled)
    return jnp.where(overflows, jnp.minimum(magnitude, below_top_binade), magnitude)
