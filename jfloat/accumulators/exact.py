"""The exact sum, rounded once.

Each operand is split into digits of 8 bits, starting from the lowest bit of its row or column. A
float32 matmul over 256 such digits is exact. The sum's digits are produced from the lowest upward,
and only the latest 64 bits are kept, so memory does not grow with the operands' range.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jfloat import float32 as f32
from jfloat.accumulators.base import Accumulator, FormatPair, get_row_scales
from jfloat.accumulators.terms import Terms, fold_chunks
from jfloat.arithmetic import fused_multiply_add, replace_finite_with_sign, truncate_integer
from jfloat.formats import FP32, Cast, Overflow
from jfloat.rounding import Seed
from jfloat.scaled_array import ScaledArray

_DIGIT_BITS = 8
_DIGIT_MASK = 2**_DIGIT_BITS - 1
_CHUNK_LENGTH = 256
_MAX_PRODUCT_COUNT = 2**25  # The sum for one digit must fit in 47 bits.
_NEW_DIGIT_SHIFT = 55  # Where a digit enters the 64-bit window, below a bit for the sign.

type _Carry = tuple[Array, Array]
"""An integer in two int32 words, which are in units of 2^16 and of 1."""


@dataclass(frozen=True)
class ExactAccumulator(Accumulator):
    """Sums the products with no error, and rounds the result to the nearest float32.

    Example:
        >>> a, b = [[2.0**60, 1.0, -(2.0**60)]], np.ones((3, 1))
        >>> jf.ExactAccumulator().mma(a, b, formats=("bf16", "bf16")).item()
        1.0
    """

    @property
    def name(self) -> str:
        return "exact"

    def matmul(
        self, lhs: ScaledArray, rhs: ScaledArray, addend: Array | None, seed: Seed | None
    ) -> Array:
        # The scales are multiplied in first, because each block's sum would otherwise be rounded.
        pairs = itertools.product(_multiply_scales_exactly(lhs), _multiply_scales_exactly(rhs))
        lhs, rhs = (ScaledArray(jnp.concatenate(parts)) for parts in zip(*pairs, strict=True))
        return super().matmul(lhs, rhs, addend, seed)

    def get_partial_sum_length(self, block_lengths: Sequence[int], product_count: int) -> int:
        return product_count

    def sum_products(
        self, terms: Terms, addend: Array | None, formats: FormatPair, seed: Seed | None
    ) -> Array:
        if terms.length > _MAX_PRODUCT_COUNT:
            raise ValueError(
                f"an exact sum takes at most 2^25 products; got {terms.length}: split the matmul"
            )
        special = _dot(*map(replace_finite_with_sign, terms))
        special += 0 if addend is None else replace_finite_with_sign(addend)
        head, tail = _sum_finite(terms.pad_to_multiple(min(_CHUNK_LENGTH, terms.length)), addend)
        total = FP32.round(head, Cast("nearest_even", Overflow(jnp.inf, jnp.inf), tail=tail))
        return jnp.where(jnp.isfinite(special), total, special)


def _multiply_scales_exactly(x: ScaledArray) -> list[Array]:
    """Return float32 arrays whose sum is exactly the elements times their scales."""
    elements = x.merge_tiles(x.elements)
    if x.scales is None or x.format is None:
        return [elements]
    scales = get_row_scales(x, jnp.arange(len(elements)))
    rounded = elements * scales
    if x.format.precision + x.scale_precision <= f32.SIGNIFICAND_BITS:
        return [rounded]
    return [rounded, fused_multiply_add(elements, scales, -rounded)[0]]


def _dot(lhs: Array, rhs: Array) -> Array:
    return jnp.matmul(lhs[..., 0].T, rhs[:, 0], precision=lax.Precision.HIGHEST)


class _ShiftedIntegers(NamedTuple):
    """sign * magnitude * 2^shift, where the magnitude is odd or zero. Inf and NaN become zero."""

    sign: Array
    magnitude: Array
    shift: Array

    @classmethod
    def from_floats(cls, x: Array) -> _ShiftedIntegers:
        significand, exponent = f32.split_significand(x)
        trailing_zeros = lax.population_count((significand & -significand) - 1)
        magnitude = jnp.where(f32.is_finite_nonzero(x), significand >> trailing_zeros, 0)
        sign = (f32.to_bits(x) >> 31) | 1
        return cls(sign, magnitude, exponent - f32.MANTISSA_BITS + trailing_zeros)

    def shift_right(self, bit_count: Array) -> _ShiftedIntegers:
        return self._replace(shift=jnp.where(self.magnitude == 0, 0, self.shift - bit_count))

    def find_min_shift(self) -> Array:
        """Return the lowest shift of a nonzero entry along the first axis, or 127 if none is."""
        return jnp.where(self.magnitude == 0, f32.BIAS, self.shift).min(0, keepdims=True)

    def count_digits(self) -> Array:
        return -(-(self.shift + 32 - lax.clz(self.magnitude)).max() // _DIGIT_BITS)

    def extract_digit(self, index: Array) -> Array:
        # In XLA a shift by 32 or more gives zero, which includes a negative count that wrapped.
        shift = (self.shift - _DIGIT_BITS * index).astype(jnp.uint32)
        bits = self.magnitude.astype(jnp.uint32)
        return self.sign * (((bits << shift) | (bits >> -shift)) & _DIGIT_MASK).astype(jnp.int32)


class _DigitWindow(NamedTuple):
    """64 bits in two's complement, rounded to odd, and the index of their highest digit."""

    high: Array
    low: Array
    digit_index: Array

    def push_digit(self, digit: Array, index: Array) -> _DigitWindow:
        sticky = jnp.minimum(self.low & _DIGIT_MASK, 1)
        low = lax.shift_right_logical(self.low, jnp.int32(_DIGIT_BITS))
        low |= self.high << (32 - _DIGIT_BITS)
        high = (self.high >> _DIGIT_BITS) + (digit << (_NEW_DIGIT_SHIFT - 32))
        return _DigitWindow(high, low | sticky, jnp.zeros_like(self.digit_index) + index)


type _LoopState = tuple[_Carry, _DigitWindow, _DigitWindow]
"""The carry, the current window, and the window at the highest nonzero digit so far."""


def _sum_finite(terms: Terms, addend: Array | None) -> tuple[Array, Array]:
    """Return the head and tail of the sums, with Inf and NaN taken as zero."""
    lhs, rhs = map(_ShiftedIntegers.from_floats, terms)
    lhs_shift, rhs_shift = lhs.find_min_shift(), rhs.find_min_shift()
    integers = Terms(lhs.shift_right(lhs_shift), rhs.shift_right(rhs_shift))
    unit_exponent = (lhs_shift + rhs_shift)[0]
    lhs_digit_count, rhs_digit_count = integers.lhs.count_digits(), integers.rhs.count_digits()
    start = jnp.int32(0)
    end = lhs_digit_count + rhs_digit_count + terms.length.bit_length() // _DIGIT_BITS + 1
    initial = None
    if addend is not None:
        initial = _ShiftedIntegers.from_floats(addend).shift_right(unit_exponent)
        start = jnp.minimum(initial.shift.min() // _DIGIT_BITS, 0)
        end = jnp.maximum(end, initial.count_digits())

    def add_digit_products(index: Array, carry: _Carry) -> _Carry:
        """Add the products of all pairs of digits whose indices sum to `index`."""

        def add_pair(lhs_index: Array, carry: _Carry) -> _Carry:
            def add_chunk(carry: _Carry, chunk: Terms, chunk_index: Array) -> _Carry:
                digits = (
                    chunk.lhs.extract_digit(lhs_index),
                    chunk.rhs.extract_digit(index - lhs_index),
                )
                low = carry[1] + _dot(*(x.astype(jnp.float32) for x in digits)).astype(jnp.int32)
                return carry[0] + (low >> 16), low & 0xFFFF

            return fold_chunks(add_chunk, carry, integers, min(_CHUNK_LENGTH, terms.length))

        bounds = (
            jnp.maximum(index - rhs_digit_count + 1, 0),
            jnp.minimum(index + 1, lhs_digit_count),
        )
        return lax.fori_loop(*bounds, add_pair, carry)

    def compute_digit(index: Array, state: _LoopState) -> _LoopState:
        (high, low), window, result = add_digit_products(index, state[0]), state[1], state[2]
        low += 0 if initial is None else initial.extract_digit(index)
        # Digits run from -128 to 127, so that those above a negative sum's leading digit are zero.
        digit = ((low + 128) & _DIGIT_MASK) - 128
        low_carry = ((low - digit) >> _DIGIT_BITS) + ((high & _DIGIT_MASK) << _DIGIT_BITS)
        window = window.push_digit(digit, index)
        result = jax.tree.map(lambda old, new: jnp.where(digit == 0, old, new), result, window)
        return (high >> _DIGIT_BITS, low_carry), window, result

    zeros = terms.create_zero_sums(dtype=jnp.int32) if initial is None else initial.shift * 0
    empty = _DigitWindow(zeros, zeros, zeros)
    *_, result = lax.fori_loop(start, end + 1, compute_digit, ((zeros, zeros), empty, empty))
    exponent = unit_exponent + _DIGIT_BITS * result.digit_index - _NEW_DIGIT_SHIFT
    return truncate_integer(
        result.high.astype(jnp.uint32), result.low.astype(jnp.uint32), True, exponent
    )
