"""IEEE 754 float32 arithmetic that is exact on every platform.

XLA flushes subnormals on a CPU, and its division on a GPU is up to two ulps off, so these functions
work on integer significands.

A result wider than float32 is a pair. Its *head* is the value truncated to float32, and its *tail*
is the next 24 bits, rounded to odd. Rounding that pair equals rounding the exact value.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jfloat import float32 as f32

# A term this many binades below another is only a sticky bit, and is still a normal float32.
_MAX_ALIGNMENT_SHIFT = 70
# Lower than the exponent of any product, so that a zero never sets the alignment.
ZERO_EXPONENT = -1000


def two_sum[T: (Array, np.ndarray)](a: T, b: T) -> tuple[T, T]:
    """Return the rounded sum and its rounding error, by Knuth's TwoSum."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def add(a: Array, b: Array) -> Array:
    """Return a + b, including subnormal operands and results."""
    shift = 64

    def scale_up(x: Array) -> Array:
        magnitude = f32.to_magnitude_bits(x)
        bits = f32.normalize_subnormals(magnitude) + (shift << f32.MANTISSA_BITS)
        return f32.apply_sign(x, jnp.where(magnitude == 0, 0, bits))

    # A subnormal cannot change its sum with an operand above this limit.
    limit = f32.scalar_to_bits(2.0**-100)
    is_near_subnormal = jnp.maximum(f32.to_magnitude_bits(a), f32.to_magnitude_bits(b)) < limit
    total = scale_up(a) + scale_up(b)
    scaled_sum = f32.apply_sign(total, f32.ldexp(f32.to_magnitude_bits(total), jnp.int32(-shift)))
    return jnp.where(is_near_subnormal, scaled_sum, a + b)


def add_round_to_odd(a: Array, b: Array) -> Array:
    """Return a + b rounded to odd. No operand or result may be subnormal or overflow."""
    total, error = two_sum(a, b)
    is_inexact = jnp.abs(error) > 0  # False for NaN.
    bits = f32.to_bits(total)
    truncation = (bits ^ f32.to_bits(error)) >> 31  # -1 if the sum was rounded away from zero.
    return f32.from_bits(jnp.where(is_inexact, (bits + truncation) | 1, bits))


@jax.jit
def multiply(a: Array, b: Array, exponent: Array | int = 0) -> Array:
    """Return a * b * 2^exponent, rounded once. Overflow gives the largest float32."""
    (a_significand, a_exponent), (b_significand, b_exponent) = map(f32.split_significand, (a, b))
    rounded = a_significand.astype(jnp.float32) * b_significand.astype(jnp.float32)
    significand, leading_bit = f32.split_significand(rounded)
    # The residual is small, so the low 32 bits of both terms determine it.
    residual = a_significand * b_significand - (significand << (leading_bit - f32.MANTISSA_BITS))
    exponent += a_exponent + b_exponent + leading_bit - 2 * f32.MANTISSA_BITS
    return _apply_sign_and_specials(a, b, _compose_magnitude(significand, exponent, residual))


def multiply_by_e8m0(x: Array, codes: Array) -> Array:
    """`multiply` by E8M0 `codes` in a third of the operations. `x` must not be subnormal."""
    magnitude, exponent = f32.to_magnitude_bits(x), codes.astype(jnp.int32) - f32.BIAS
    # The minimum is unsigned, because the exponent can carry into the sign bit.
    finite = jnp.minimum(f32.ldexp(magnitude, exponent).astype(jnp.uint32), f32.MAX)
    bits = jnp.where(magnitude < f32.INF, finite.astype(jnp.int32), magnitude)
    return f32.apply_sign(x, jnp.where(exponent > f32.BIAS, f32.NAN, bits))


@jax.jit
def divide(a: Array, b: Array, exponent: Array | int = 0) -> Array:
    """Return a / b * 2^exponent, rounded once. Overflow gives the largest float32.

    `b` must not be zero or Inf.
    """
    (a_significand, a_exponent), (b_significand, b_exponent) = map(f32.split_significand, (a, b))
    is_below_one = (a_significand < b_significand).astype(jnp.int32)
    a_significand <<= is_below_one
    ratio = a_significand.astype(jnp.float32) / b_significand.astype(jnp.float32)
    estimate = (ratio * 2**f32.MANTISSA_BITS).astype(jnp.int32)
    quotient, remainder = correct_quotient(a_significand, b_significand, estimate)
    exponent += a_exponent - b_exponent - is_below_one
    return _apply_sign_and_specials(a, b, _compose_magnitude(quotient, exponent, remainder))


def correct_quotient(a: Array, b: Array, estimate: Array) -> tuple[Array, Array]:
    """Return the integer nearest to a * 2^23 / b, and its remainder, from an estimate within 4."""
    remainder = (a << f32.MANTISSA_BITS) - estimate * b
    correction = jnp.rint(remainder.astype(jnp.float32) / b.astype(jnp.float32)).astype(jnp.int32)
    # A quotient of float32s is never a tie, but it may be too close to one for that division.
    doubled = 2 * (remainder - correction * b)
    correction += (doubled > b).astype(jnp.int32) - (doubled < -b).astype(jnp.int32)
    return estimate + correction, remainder - correction * b


def _compose_magnitude(significand: Array, exponent: Array, residual: Array) -> Array:
    """Return the magnitude bits of a rounded significand. `residual` has its error's sign."""
    normal = ((exponent - f32.MIN_EXPONENT) << f32.MANTISSA_BITS) + significand
    # Two guard bits hold that sign, so that a subnormal result is not rounded twice.
    guarded = 4 * significand + jnp.sign(residual)
    shift = jnp.clip(2 + f32.MIN_EXPONENT - exponent, 1, 30)
    subnormal = (guarded + (1 << (shift - 1)) - 1 + ((guarded >> shift) & 1)) >> shift
    normal = jnp.where(exponent > f32.BIAS, f32.MAX, jnp.minimum(normal, f32.MAX))
    return jnp.where(exponent < f32.MIN_EXPONENT, subnormal, normal)


def _apply_sign_and_specials(a: Array, b: Array, magnitude: Array) -> Array:
    """Complete the product or quotient of `a` and `b`, either of which may be 0, Inf or NaN."""
    a_magnitude, b_magnitude = f32.to_magnitude_bits(a), f32.to_magnitude_bits(b)
    magnitude = jnp.where(jnp.minimum(a_magnitude, b_magnitude) == 0, 0, magnitude)
    finite = f32.apply_sign(f32.to_bits(a) ^ f32.to_bits(b), magnitude)
    return jnp.where(jnp.maximum(a_magnitude, b_magnitude) < f32.INF, finite, a * b)


def fused_multiply_add(a: Array, b: Array, c: Array) -> tuple[Array, Array]:
    """Return the head and tail of a * b + c, for any float32 operands."""
    a_significand, a_exponent = _split_signed(a)
    b_significand, b_exponent = _split_signed(b)
    c_significand, c_exponent = _split_signed(c)
    product_exponent = a_exponent + b_exponent
    exponent = jnp.maximum(product_exponent, c_exponent)

    def align(integer: Array, own_exponent: Array, fraction_bits: int) -> Array:
        shift = jnp.maximum(own_exponent - exponent, -_MAX_ALIGNMENT_SHIFT)
        return integer * f32.exp2(shift - fraction_bits)

    # The float product gives the upper 24 bits, and the wrapping integer product the remainder.
    high = a_significand.astype(jnp.float32) * b_significand.astype(jnp.float32)
    high = jnp.rint(high * 2.0**-f32.SIGNIFICAND_BITS)
    low = a_significand * b_significand - (high.astype(jnp.int32) << f32.SIGNIFICAND_BITS)
    high = align(high, product_exponent, 2 * f32.MANTISSA_BITS - f32.SIGNIFICAND_BITS)
    low = align(low.astype(jnp.float32), product_exponent, 2 * f32.MANTISSA_BITS)
    addend = align(c_significand.astype(jnp.float32), c_exponent, f32.MANTISSA_BITS)
    partial_sum, first_error = two_sum(addend, low)
    total, second_error = two_sum(high, partial_sum)
    error, residual = two_sum(second_error, first_error)
    total, error = two_sum(total, error)
    error, residual = two_sum(error, residual)
    head, tail = _truncate_expansion(total, error, residual, exponent)

    special = replace_finite_with_sign(a) * replace_finite_with_sign(b)
    special += replace_finite_with_sign(c)
    is_finite = jnp.isfinite(special)
    return jnp.where(is_finite, head, special), jnp.where(is_finite, tail, 0)


def replace_finite_with_sign(x: Array) -> Array:
    """Map `x` to 0, ±1, ±Inf or NaN. Arithmetic on these finds a result's Inf and NaN cases."""
    return f32.apply_sign(x, jnp.where(f32.is_finite_nonzero(x), f32.ONE, f32.to_magnitude_bits(x)))


def _split_signed(x: Array) -> tuple[Array, Array]:
    """`float32.split_significand`, with the sign of `x` and a significand of 0 for zero."""
    significand, exponent = f32.split_significand(x)
    is_zero = f32.to_magnitude_bits(x) == 0
    significand = jnp.where(is_zero, 0, jnp.where(f32.to_bits(x) < 0, -significand, significand))
    return significand, jnp.where(is_zero, ZERO_EXPONENT, exponent)


def _truncate_expansion(
    total: Array, error: Array, residual: Array, exponent: Array
) -> tuple[Array, Array]:
    """Return the head and tail of (total + error + residual) * 2^exponent. No two terms overlap."""
    sign = jnp.where(total < 0, -1, 1).astype(jnp.float32)
    magnitude = f32.to_magnitude_bits(total) - (error * sign < 0).astype(jnp.int32)
    leading_bit = (magnitude >> f32.MANTISSA_BITS) - f32.BIAS
    tail_units = error * sign * f32.exp2(f32.MANTISSA_BITS + f32.TAIL_BITS - leading_bit)
    floor = jnp.floor(tail_units)
    borrow = ((tail_units == floor) & (residual * sign < 0)).astype(jnp.int32)
    sticky = ((tail_units != floor) | (residual != 0)).astype(jnp.int32)
    tail = ((floor.astype(jnp.int32) - borrow) | sticky).astype(jnp.uint32) << (32 - f32.TAIL_BITS)
    significand = (magnitude | f32.SMALLEST_NORMAL).astype(jnp.uint32) << 8
    head, tail = truncate_significand(leading_bit + exponent, significand | (tail >> 24), tail << 8)
    is_zero = total == 0
    return f32.apply_sign(total, jnp.where(is_zero, 0, head)), jnp.where(is_zero, 0, tail)


def truncate_integer(
    high: Array, low: Array, is_signed: bool, exponent: Array | int = 0
) -> tuple[Array, Array]:
    """Return the head and tail of 2^exponent times a 64-bit integer, given as two uint32 words."""
    sign = high if is_signed else jnp.zeros_like(high)
    is_negative = (sign >> 31) == 1
    high = jnp.where(is_negative, ~high + (low == 0).astype(jnp.uint32), high)
    low = jnp.where(is_negative, ~low + 1, low)
    is_one_word = high == 0
    high, low = jnp.where(is_one_word, low, high), jnp.where(is_one_word, 0, low)
    leading_zeros = lax.clz(high)
    exponent = jnp.where(is_one_word, 31, 63) - leading_zeros.astype(jnp.int32) + exponent
    normalized = (high << leading_zeros) | (low >> (32 - leading_zeros)), low << leading_zeros
    magnitude, tail = truncate_significand(exponent.astype(jnp.int32), *normalized)
    return f32.apply_sign(sign, jnp.where(high == 0, 0, magnitude)), jnp.where(high == 0, 0, tail)


def truncate_significand(exponent: Array, high: Array, low: Array) -> tuple[Array, Array]:
    """Return the head's magnitude bits and the tail of a normalized 64-bit significand.

    Its leading bit is worth 2^exponent. A value beyond float32's range gives Inf and a tail of 1.
    """
    significand = high >> 8
    fraction = (high << 24) | (low >> 8) | jnp.minimum(low & 0xFF, 1)
    # A subnormal's significand is shifted into the fraction. In XLA a shift by 32 or more gives
    # zero, which includes a negative count that wrapped around.
    shift = jnp.clip(f32.MIN_EXPONENT - exponent, 0, 63).astype(jnp.uint32)
    shifted = (fraction >> shift) | (significand << (32 - shift)) | (significand >> (shift - 32))
    discarded = jnp.where(
        shift <= 32, fraction << (32 - shift), fraction | (significand << (64 - shift))
    )
    sticky = jnp.minimum((shifted << f32.TAIL_BITS) | discarded, 1)
    tail = (shifted >> (32 - f32.TAIL_BITS)) | sticky
    field = jnp.maximum(exponent - f32.MIN_EXPONENT, 0) << f32.MANTISSA_BITS
    overflows = exponent > f32.BIAS
    magnitude = jnp.where(overflows, f32.INF, field + (significand >> shift).astype(jnp.int32))
    return magnitude, jnp.where(overflows, 1, tail.astype(jnp.int32))
