"""The kernel of tensor cores and of AetherFloat's unit: align, truncate, add, and truncate again.

A number is split into a signed significand and an exponent. Inf and NaN are their own significands,
so float arithmetic gives them IEEE 754's results.
"""

import functools
import math
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jfloat import backends, float32 as f32
from jfloat.accumulators.base import FormatPair
from jfloat.accumulators.terms import Terms, fold_chunks
from jfloat.arithmetic import ZERO_EXPONENT

_MAX_SHIFT = 100  # This shift truncates any finite term to zero, and leaves Inf infinite.
_HALF_WORD_BITS = 16


class AlignedAdder(NamedTuple):
    """The parameters of a multi-operand adder that aligns its terms to the largest exponent."""

    products: int
    """The number of products that are added to the running sum at once."""
    fraction_bits: int
    """The number of bits that each term keeps below the largest exponent."""
    output_bits: int
    """The number of fraction bits that the sum keeps."""
    min_exponent: int
    """A lower bound on that largest exponent."""
    exponent_step: int = 1
    """1, or 2 if the exponent has base 4."""


def sum_aligned(
    adder: AlignedAdder, terms: Terms, addend: Array | None, formats: FormatPair
) -> Array:
    """Implement `Accumulator.sum_products` for `adder`."""
    start = terms.create_zero_sums() if addend is None else addend
    accumulate = functools.partial(_accumulate, adder, formats, terms.lhs)
    return backends.run_row_accumulation(accumulate, terms.rhs, start, adder.products)


@jax.jit(static_argnames=("adder", "formats"))
def _accumulate(
    adder: AlignedAdder, formats: FormatPair, lhs: Array, rhs: Array, start: Array
) -> Array:
    # If every product is a normal float32, it can be aligned without an exponent of its own.
    has_normal_products = all(f.smallest_subnormal >= 2.0**-30 and f.max < 2.0**30 for f in formats)
    factors = []
    for x, format in zip(Terms(lhs, rhs).pad_to_multiple(adder.products), formats, strict=True):
        significand, exponent = _split_float(x, adder, math.frexp(format.smallest_normal)[1] - 1)
        factors.append((x if has_normal_products else significand, exponent))

    def add_chunk(total: Array, chunk: Terms, chunk_index: Array) -> Array:
        pairs = [chunk.select(index) for index in range(chunk.length)]
        exponents = [a_exponent + b_exponent for (_, a_exponent), (_, b_exponent) in pairs]
        total_significand, total_exponent = _split_float(total, adder, f32.MIN_EXPONENT)
        max_exponent = jnp.maximum(total_exponent, adder.min_exponent)
        ulp_exponent = functools.reduce(jnp.maximum, exponents, max_exponent) - adder.fraction_bits
        if has_normal_products:
            shifts = [_exp2_clamped(-ulp_exponent)] * len(pairs)
        else:
            shifts = [_exp2_clamped(exponent - ulp_exponent) for exponent in exponents]
        aligned = [a * b * shift for ((a, _), (b, _)), shift in zip(pairs, shifts, strict=True)]
        aligned.append(total_significand * _exp2_clamped(total_exponent - ulp_exponent))
        integer_sum = _sum_integers([jnp.trunc(term) for term in aligned], adder)
        return _truncate_output(integer_sum, ulp_exponent, adder)

    return fold_chunks(add_chunk, start, Terms(*factors), adder.products)


def _split_float(x: Array, adder: AlignedAdder, min_exponent: int) -> tuple[Array, Array]:
    """Return a significand and an exponent that is at least `min_exponent`."""
    magnitude = f32.to_magnitude_bits(x)
    bits = f32.normalize_subnormals(magnitude)
    exponent = (
        jnp.maximum((bits >> f32.MANTISSA_BITS) - f32.BIAS, min_exponent) & -adder.exponent_step
    )
    is_number = f32.is_finite_nonzero(x)
    significand = jnp.where(is_number, bits - (exponent << f32.MANTISSA_BITS), magnitude)
    return f32.apply_sign(x, significand), jnp.where(is_number, exponent, ZERO_EXPONENT)


def _exp2_clamped(exponent: Array) -> Array:
    return f32.exp2(jnp.clip(exponent, -_MAX_SHIFT, _MAX_SHIFT))


def _add_all(terms: list[Array]) -> Array:
    return functools.reduce(operator.add, terms)


def _sum_integers(terms: list[Array], adder: AlignedAdder) -> Array:
    """Sum integer-valued floats exactly, and truncate the result to float32."""
    float_sum = _add_all(terms)
    term_bits = adder.fraction_bits + 2 * adder.exponent_step
    if len(terms) << term_bits <= 1 << f32.SIGNIFICAND_BITS:
        return float_sum
    # Sum as many as cannot overflow an int32, and then the halves of those sums separately.
    integers, count = [term.astype(jnp.int32) for term in terms], 1 << (31 - term_bits)
    sums = [_add_all(integers[start : start + count]) for start in range(0, len(terms), count)]
    high = _add_all([x >> _HALF_WORD_BITS for x in sums]).astype(jnp.float32) * 2**_HALF_WORD_BITS
    low = _add_all([x & (2**_HALF_WORD_BITS - 1) for x in sums]).astype(jnp.float32)
    nearest = high + low
    was_rounded_away = (low - (nearest - high)) * nearest < 0
    truncated = f32.from_bits(f32.to_bits(nearest) - was_rounded_away.astype(jnp.int32))
    return jnp.where(jnp.isfinite(float_sum), truncated, float_sum)


def _truncate_output(integer: Array, ulp_exponent: Array, adder: AlignedAdder) -> Array:
    """Return integer * 2^ulp_exponent, truncated to `output_bits`. Overflow gives Inf."""
    magnitude = f32.to_magnitude_bits(integer)
    exponent = (magnitude >> f32.MANTISSA_BITS) - f32.BIAS + ulp_exponent
    normal_exponent = jnp.maximum(exponent, f32.MIN_EXPONENT)
    subnormal_shift = jnp.minimum(normal_exponent - exponent, 31)
    significand = ((magnitude & f32.MANTISSA_MASK) | f32.SMALLEST_NORMAL) >> subnormal_shift
    dropped_bits = (
        f32.MANTISSA_BITS - adder.output_bits - (normal_exponent & (adder.exponent_step - 1))
    )
    bits = (normal_exponent - f32.MIN_EXPONENT) << f32.MANTISSA_BITS
    bits = jnp.where(exponent > f32.BIAS, f32.INF, bits + (significand & (-1 << dropped_bits)))
    return f32.apply_sign(integer, jnp.where(f32.is_finite_nonzero(integer), bits, magnitude))
