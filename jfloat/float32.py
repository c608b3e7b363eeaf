"""The bit fields of float32.

XLA flushes subnormals to zero on a CPU, so a value that may be subnormal is handled as an integer.
*Magnitude bits* are a float32's bits without the sign: an int32 that sorts like the absolute value,
with Inf and then NaN at the top.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

MANTISSA_BITS = 23
SIGNIFICAND_BITS = 24
BIAS = 127
MIN_EXPONENT = -126
SUBNORMAL_EXPONENT = -149
TAIL_BITS = 24
"""The number of bits below float32's last that are kept of a wider input."""

SIGN_MASK = -0x8000_0000
MAGNITUDE_MASK = 0x7FFF_FFFF
EXPONENT_MASK = 0x7F80_0000
MANTISSA_MASK = 0x007F_FFFF

SMALLEST_SUBNORMAL = 0x0000_0001
SMALLEST_NORMAL = 0x0080_0000
ONE = 0x3F80_0000
MAX = 0x7F7F_FFFF
INF = 0x7F80_0000
NAN = 0x7FC0_0000


def to_bits(x: Array) -> Array:
    """Bitcast float32 to int32."""
    return lax.bitcast_convert_type(x, jnp.int32)


def from_bits(bits: Array) -> Array:
    """Bitcast int32 to float32."""
    return lax.bitcast_convert_type(bits, jnp.float32)


def to_magnitude_bits(x: Array) -> Array:
    """Return the bits of `abs(x)`."""
    return to_bits(x) & MAGNITUDE_MASK


def scalar_to_bits(value: float) -> int:
    """Return the float32 bits of a Python number, which are Inf's if it is too large."""
    return INF if value >= 2.0**128 else int(np.float32(value).view(np.int32))


def scalar_to_exponent_field(value: float) -> int:
    """Return the biased exponent of a positive number, shifted to bit 23. It may be 0 or less."""
    return (math.frexp(value)[1] - 1 + BIAS) << MANTISSA_BITS


def is_nan(x: Array) -> Array:
    """Return where `x` is NaN."""
    return to_magnitude_bits(x) > INF


def is_finite_nonzero(x: Array) -> Array:
    """Return where `x` is normal or subnormal."""
    return (to_magnitude_bits(x) != 0) & (to_magnitude_bits(x) < INF)


def apply_sign(x: Array, magnitude: Array) -> Array:
    """Return the float32 that has the sign bit of `x` and the given magnitude bits."""
    return from_bits(magnitude | (to_bits(x) & SIGN_MASK))


def exp2(exponent: Array) -> Array:
    """Return 2^exponent for an integer from -126 to 127, and 0 for -127."""
    return from_bits((exponent + BIAS) << MANTISSA_BITS)


def normalize_subnormals(magnitude: Array) -> Array:
    """Give subnormal magnitude bits a hidden bit, under an exponent field of 0 or less."""
    normalized = to_bits(magnitude.astype(jnp.float32)) + (SUBNORMAL_EXPONENT << MANTISSA_BITS)
    return jnp.where(magnitude < SMALLEST_NORMAL, normalized, magnitude)


def frexp(magnitude: Array) -> tuple[Array, Array]:
    """Split magnitude bits into a significand in [1, 2) and an exponent, which for zero is -276."""
    bits = normalize_subnormals(magnitude)
    return from_bits((bits & MANTISSA_MASK) | ONE), (bits >> MANTISSA_BITS) - BIAS


def split_significand(x: Array) -> tuple[Array, Array]:
    """Split `abs(x)` into an integer in [2^23, 2^24) and the exponent of its leading bit."""
    bits = normalize_subnormals(to_magnitude_bits(x))
    return (bits & MANTISSA_MASK) | SMALLEST_NORMAL, (bits >> MANTISSA_BITS) - BIAS


def ldexp(magnitude: Array, exponent: Array) -> Array:
    """Multiply magnitude bits by 2^exponent. A subnormal result is rounded to nearest even.

    `magnitude` must be zero or normal, `exponent` at least -252, and the result finite.
    """
    in_smallest_normals = from_bits(magnitude) * exp2(jnp.minimum(exponent - MIN_EXPONENT, BIAS))
    # For y < 1, the mantissa of 1 + y is that of the subnormal y * 2^-126.
    subnormal = to_bits(in_smallest_normals + 1) - ONE
    return jnp.where(in_smallest_normals < 1, subnormal, magnitude + (exponent << MANTISSA_BITS))


def to_dtype(values: Array, dtype: DTypeLike) -> Array:
    """Convert float32 to a `dtype` that represents every value. Subnormals are not flushed."""
    if dtype == jnp.bfloat16:
        upper_half = (to_bits(values) >> 16).astype(jnp.uint16)
        return lax.bitcast_convert_type(upper_half, jnp.bfloat16)
    if dtype != jnp.float64:
        return values.astype(dtype)
    magnitude, converted = to_magnitude_bits(values), values.astype(dtype)
    subnormal = jnp.copysign(magnitude.astype(dtype) * 2.0**SUBNORMAL_EXPONENT, converted)
    return jnp.where(magnitude < SMALLEST_NORMAL, subnormal, converted)


def from_dtype(values: Array) -> Array:
    """Convert a dtype of at most float32's precision to float32. Subnormals are not flushed."""
    if values.dtype != jnp.bfloat16:
        return values.astype(jnp.float32)
    # The bitcast also stops XLA from removing an earlier conversion to bfloat16.
    return from_bits(lax.bitcast_convert_type(values, jnp.uint16).astype(jnp.int32) << 16)
