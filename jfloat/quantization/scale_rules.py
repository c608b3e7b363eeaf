"""The formulas that turn an amax into a scale, and the float32 arithmetic that evaluates them.

An amax is magnitude bits. A scale is a float32, which is NaN wherever its amax is not finite.
"""

import enum

import jax.numpy as jnp
import numpy as np
from jax import Array

from jfloat import arithmetic, backends, float32 as f32
from jfloat.formats import FP32, Cast, Format, Overflow
from jfloat.quantization.scaling import POWER_OF_TWO_RULES, Scaling

# For a power of two p, the bits of 1 / p are this constant minus the bits of p.
RECIPROCAL_SUM = 2 * f32.ONE
_MAX_INVERTIBLE = f32.scalar_to_bits(2.0**126)
MIN_E8M0 = f32.scalar_to_bits(2.0**-127)


class RangePolicy(enum.Enum):
    """How the pipeline treats scales and scaled values that are subnormal or overflow in float32.

    The policies give the same bits for a tensor whose amaxes are far from both ends of float32.
    """

    EXACT = enum.auto()
    """Follow IEEE 754 over the whole range. `fake_quantize` and `quantize` use this."""
    NATIVE = enum.auto()
    """Use the device's own arithmetic, because the caller knows that nothing is out of range."""
    NORMALIZED = enum.auto()
    """Factor a power of two out of the tensor scale, and clamp scales to 2^±126. For matmuls."""
    LOWER_BOUNDED = enum.auto()
    """Raise each amax until no ulp is below 2^-99. For an optimizer's moments, which decay to 0."""

    def multiply(self, a: Array, b: Array) -> Array:
        """Return a * b, correctly rounded within the policy's range."""
        return backends.multiply_exactly(a, b) if self is RangePolicy.EXACT else a * b

    def divide(self, a: Array, b: Array) -> Array:
        """Return a / b for a positive `b`, correctly rounded within the policy's range."""
        return arithmetic.divide(a, b) if self is RangePolicy.EXACT else backends.divide(a, b)

    def combine_scales(self, *scales: Array | None) -> Array:
        """Return the product of those `scales` that are not `None`."""
        product, *factors = [scale for scale in scales if scale is not None] or [jnp.float32(1)]
        for factor in factors:
            product = self.multiply(product, factor)
        return product


def get_native_amax_range(format: Format, scaling: Scaling) -> tuple[float, float]:
    """Return the interval of amaxes for which native float32 arithmetic is exact."""
    # From this amax up, every subnormal input is below 2^-26 of the smallest ulp.
    low = 2.0**-99 * format.max / format.smallest_subnormal
    if scaling.tensor_scale and scaling.scale_format is not None:
        low *= scaling.scale_format.max / scaling.scale_format.smallest_subnormal
    return low, 2.0**125 * format.max / max(format.max, -format.min)


def propagate_nonfinite(amax: Array, scale_bits: Array | int) -> Array:
    """Return the float32 with `scale_bits`, or NaN where `amax` is Inf or NaN."""
    return f32.from_bits(jnp.where(amax < f32.INF, scale_bits, f32.NAN))


def clamp_to_invertible(bits: Array) -> Array:
    """Clamp the bits of a positive float32 so that it and its reciprocal are normal."""
    return jnp.clip(bits, f32.SMALLEST_NORMAL, _MAX_INVERTIBLE)


def round_down_to_power_of_two(x: Array) -> Array:
    """Return the largest power of two that does not exceed `abs(x)`, clamped to 2^±126."""
    return f32.from_bits(clamp_to_invertible(f32.to_bits(x) & f32.EXPONENT_MASK))


def compute_tensor_scale(
    amax: Array, format: Format, scaling: Scaling, policy: RangePolicy
) -> Array:
    """Return amax / max value. Without `tensor_scale` it is 1, and only records NaN and Inf."""
    if not scaling.tensor_scale:
        return propagate_nonfinite(amax, f32.ONE)
    ratio = policy.divide(f32.from_bits(amax), jnp.float32(scaling.get_max_value(format)))
    return propagate_nonfinite(amax, _prevent_zero_scale(amax, f32.to_bits(ratio), format))


def compute_tile_scales(
    amax: Array, outer_scale: Array | None, format: Format, scaling: Scaling, policy: RangePolicy
) -> Array:
    """Apply the scaling's rule to each tile, in units of `outer_scale`. Round to `scale_format`."""
    scale_format, rule = scaling.scale_format, scaling.rule
    assert scale_format is not None
    is_power_of_two = rule in POWER_OF_TWO_RULES or (rule == "rceil" and scaling.is_power_of_two)
    ratio = f32.from_bits(amax)
    if not is_power_of_two and format.max != 1:
        ratio = policy.divide(ratio, jnp.float32(format.max))
    if outer_scale is not None:
        ratio = policy.divide(ratio, outer_scale)
    bits = f32.to_magnitude_bits(ratio)
    if is_power_of_two:
        bits = _apply_power_of_two_rule(bits, format, rule)
    if scale_format == FP32:
        # bitsandbytes stores the zero amax of a block of zeros, and never divides by it.
        bits = bits if scaling.reciprocal else _prevent_zero_scale(amax, bits, format)
    elif not (is_power_of_two and scaling.is_power_of_two):
        # A scale of up to 8 bits is never subnormal, and no scale is zero.
        fits_byte = scale_format.bits <= 8
        minimum = scale_format.smallest_normal if fits_byte else scale_format.smallest_subnormal
        bits = _round_scale(bits, scale_format, minimum, "up" if rule == "rceil" else None)
    return propagate_nonfinite(amax, bits)


def compute_transformer_engine_scales(
    tile_amax: Array,
    tensor_amax: Array,
    normalizer: Array | None,
    format: Format,
    scaling: Scaling,
    policy: RangePolicy,
) -> tuple[Array | None, Array, Array]:
    """Return the tile scales s, the tensor scale g, and the factor that multiplies the inputs.

    With G = max value / tensor amax, g is 1 / G. Without tile scales, the factor is G. With them, s
    is tile amax * (G * (1 / format.max)) in `scale_format`, and the factor is 1 / (s * g).

    Args:
        normalizer: a power of two by which the amaxes were divided, and the inputs will be.
    """
    one, limit = jnp.float32(1), f32.from_bits(jnp.int32(f32.MAX))
    if normalizer is not None:
        limit *= jnp.minimum(normalizer, one)

    def divide_saturating(dividend: Array, divisor_bits: Array) -> Array:
        """Transformer Engine replaces a quotient that overflows with the largest float32."""
        lowest = f32.SMALLEST_SUBNORMAL if policy is RangePolicy.EXACT else f32.SMALLEST_NORMAL
        quotient = policy.divide(dividend, f32.from_bits(jnp.clip(divisor_bits, lowest, f32.MAX)))
        return f32.from_bits(jnp.minimum(f32.to_bits(quotient), f32.to_bits(limit)))

    multiplier = divide_saturating(jnp.float32(scaling.get_max_value(format)), tensor_amax)
    multiplier = jnp.where(tensor_amax == 0, one, multiplier)
    tensor_scale = propagate_nonfinite(tensor_amax, f32.to_bits(policy.divide(one, multiplier)))
    if (scale_format := scaling.scale_format) is None:
        return None, tensor_scale, multiplier
    tile_multiplier = policy.multiply(multiplier, jnp.float32(1 / np.float32(format.max)))
    ratio = f32.to_magnitude_bits(policy.multiply(f32.from_bits(tile_amax), tile_multiplier))
    # A second moment under a scale of zero would make an optimizer divide by zero.
    minimum = scale_format.smallest_subnormal if policy is RangePolicy.LOWER_BOUNDED else 0
    tile_scales = propagate_nonfinite(tile_amax, _round_scale(ratio, scale_format, minimum, None))
    product = f32.to_magnitude_bits(policy.multiply(tile_scales, tensor_scale))
    return tile_scales, tensor_scale, divide_saturating(one, product)


def _prevent_zero_scale(amax: Array, scale_bits: Array, format: Format) -> Array:
    # If the format has no zero, only the smallest scale keeps an input of zeros close to zero.
    default = f32.ONE if format.has_zero else f32.SMALLEST_SUBNORMAL
    return jnp.where(amax == 0, default, jnp.maximum(scale_bits, f32.SMALLEST_SUBNORMAL))


def _round_scale(bits: Array, scale_format: Format, minimum: float, rounding: str | None) -> Array:
    """Clamp to the range from `minimum` to the max of `scale_format`, and round."""
    bits = jnp.clip(bits, f32.scalar_to_bits(minimum), f32.scalar_to_bits(scale_format.max))
    cast = Cast(rounding or scale_format.default_rounding, Overflow(scale_format.max, None))
    return f32.to_bits(scale_format.round(f32.from_bits(bits), cast))


def _apply_power_of_two_rule(amax: Array, format: Format, rule: str) -> Array:
    """Return the bits of the scale that an MX rule gives, from 2^-127 to 2^127."""
    max_bits = f32.scalar_to_bits(format.max)
    # Added to the amax, a rule's increment carries into the exponent where the rule rounds up.
    increment = {
        "floor": 0,
        "ceil": f32.MANTISSA_MASK,
        "even": f32.SMALLEST_NORMAL >> format.precision,
        "rceil": f32.MANTISSA_MASK - (max_bits & f32.MANTISSA_MASK),
    }[rule]
    emax = (max_bits & f32.EXPONENT_MASK) - f32.ONE
    if emax == 0:  # For any larger emax, every subnormal amax gets the lowest scale.
        rounded = (f32.normalize_subnormals(amax) + increment) & ~f32.MANTISSA_MASK
        exponent_field = jnp.minimum(rounded, f32.scalar_to_bits(2.0**127))
    else:
        exponent_field = ((amax + increment) & f32.EXPONENT_MASK) - emax
    return jnp.maximum(exponent_field, MIN_E8M0)
