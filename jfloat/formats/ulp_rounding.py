"""The rounding kernel of every sign-and-magnitude float.

Within one binade, such a format's values are the multiples of one power of two: the ulp (unit in
the last place). A family only says which ulp each binade has. `UlpFormat.round` then

1. clamps the magnitude to the format's range,
2. rounds it to an integer number of ulps, by the fastest of three kernels that is exact, and
3. applies the overflow rule, and restores the sign.

Magnitudes are float32 bits in an int32. An *exponent field* is float32's biased exponent, shifted
to bit 23, so it is also the bits of that power of two. It may be 0 or less.
"""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jfloat import float32 as f32
from jfloat.formats.base import Cast, Format
from jfloat.rounding import Rounding, Stochastic, is_truncating, should_round_away


class OverflowCodes(NamedTuple):
    """How max, Inf and NaN are represented: as float32 bits, or as a format's codes."""

    max: int
    inf: int
    nan: int

    def get_code(self, magnitude: float) -> int:
        """Return the representation of a magnitude from an `Overflow`."""
        if math.isnan(magnitude):
            return self.nan
        return self.inf if magnitude == math.inf else self.max


class KernelInput(NamedTuple):
    """A number to round, and the format's ulp at that number."""

    magnitude: Array
    ulp: Array
    """The exponent field of the ulp."""
    is_negative: Array
    parity_offset: Array | int
    """0 or 1. A code is odd where its number of ulps plus this offset is odd."""


class RoundedMagnitude(NamedTuple):
    """A magnitude rounded with an unbounded exponent. XLA removes the field that is unused."""

    bits: Array
    ulp_count: Array


class UlpFormat(Format):
    """A format whose ulp depends only on the binade."""

    leading_zeros = 0
    """The number of the `precision` bits that may be leading zeros in a normal value."""

    @property
    def has_negative_zero(self) -> bool:
        """Whether any code is -0."""
        return True

    @abstractmethod
    def compute_ulp(self, exponent_field: Array) -> Array:
        """Return the exponent field of the ulp in the binade that has `exponent_field`."""

    def compute_parity_offset(self, ulp: Array) -> Array | int:
        """Return 1 where an even multiple of `ulp` has an odd code, and 0 elsewhere."""
        return 0

    def round(self, x: Array, cast: Cast) -> Array:
        rounded, _ = self._round_magnitude(x, cast)
        overflow_codes = OverflowCodes(f32.scalar_to_bits(self.max), f32.INF, f32.NAN)
        magnitude = _apply_overflow(rounded.bits, overflow_codes, x, cast)
        result = f32.apply_sign(x, magnitude)
        if self.has_negative_zero:
            return result
        return f32.from_bits(jnp.where(magnitude == 0, 0, f32.to_bits(result)))

    def encode_magnitude(
        self,
        x: Array,
        cast: Cast,
        compose_code: Callable[[Array, Array], Array],
        overflow_codes: OverflowCodes,
    ) -> Array:
        """Return the code of `abs(x)`, for a format whose codes increase with the magnitude.

        Args:
            compose_code: maps a number of ulps and the ulp's exponent field to a code. Rounding
                may have carried that number into the next binade.
        """
        rounded, ulp = self._round_magnitude(x, cast)
        return _apply_overflow(compose_code(rounded.ulp_count, ulp), overflow_codes, x, cast)

    def compose_magnitude(self, ulp_count: Array, ulp_exponent: Array) -> Array:
        """Return the magnitude bits of ulp_count * 2^ulp_exponent."""
        count = ulp_count.astype(jnp.float32)
        if self.has_narrow_range:
            return f32.to_bits(count * f32.exp2(ulp_exponent))
        return f32.ldexp(f32.to_bits(count), ulp_exponent)

    def _round_magnitude(self, x: Array, cast: Cast) -> tuple[RoundedMagnitude, Array]:
        """Return the rounded magnitude of `x`, and the exponent field of its ulp."""
        # The limit is a multiple of the ulp, so no mode changes it. Clamping to it first therefore
        # implements saturation, and keeps NaN out of the kernels.
        limit = f32.scalar_to_bits(self.max)
        if cast.overflow.finite != self.max:
            limit = f32.scalar_to_bits(2.0 ** math.frexp(self.max)[1])
        unclamped = f32.to_magnitude_bits(x)
        magnitude = jnp.minimum(unclamped, limit)
        if not self.has_zero:
            magnitude = jnp.maximum(magnitude, f32.scalar_to_bits(self.smallest_normal))
        if cast.tail is not None:
            is_clamped = (magnitude == limit) | (magnitude > unclamped)
            cast = cast._replace(tail=jnp.where(is_clamped, 0, cast.tail))

        has_binades_below_float32 = self.smallest_normal < 2.0**f32.MIN_EXPONENT
        normalized = f32.normalize_subnormals(magnitude) if has_binades_below_float32 else magnitude
        ulp = self.compute_ulp(normalized & ~f32.MANTISSA_MASK)
        number = KernelInput(magnitude, ulp, f32.to_bits(x) < 0, self.compute_parity_offset(ulp))
        return self._select_kernel(cast)(number, cast), ulp

    def _select_kernel(self, cast: Cast) -> Callable[[KernelInput, Cast], RoundedMagnitude]:
        """Return the fastest kernel that is exact for this format and `cast`."""
        max_dropped_bits = max(
            f32.SIGNIFICAND_BITS - self.precision + self.leading_zeros,
            math.log2(self.smallest_subnormal) - f32.SUBNORMAL_EXPONENT,
        )
        mode, random_bit_count = _split_rounding(cast.rounding)
        if cast.tail is None:
            required_bits = self.precision + random_bit_count + (mode == "nearest_away")
            if self.has_narrow_range and required_bits <= f32.MANTISSA_BITS:
                return _round_by_magic_number
            has_subnormal_ulp = self.smallest_subnormal < 2.0**f32.MIN_EXPONENT
            if has_subnormal_ulp and max_dropped_bits <= (random_bit_count or f32.MANTISSA_BITS):
                return _round_by_carry
        return functools.partial(
            _round_by_fraction, can_drop_all=max_dropped_bits > f32.MANTISSA_BITS
        )


def _split_rounding(rounding: Rounding) -> tuple[str, int]:
    """Return a deterministic mode and a number of random bits N, which is 0 if there are none.

    Stochastic rounding equals rounding to 2^-N ulp in that mode, adding the bits, and truncating.
    """
    if not isinstance(rounding, Stochastic):
        return rounding, 0
    modes = {"A": "toward_zero", "B": "nearest_away", "C": "nearest_even"}
    return modes[rounding.variant], rounding.width


def _round_by_magic_number(number: KernelInput, cast: Cast) -> RoundedMagnitude:
    """Let the float32 adder round: add a power of two so large that the low bits are dropped.

    To round 2.6 with an ulp of 1, add 2^23. float32 has no fraction bits there, so the sum is
    2^23 + 3, and subtracting 2^23 leaves 3. This is the kernel of FP8, FP6 and FP4. It needs a
    narrow range, and room in float32's mantissa for the precision and the random bits.
    """
    (mode, random_bit_count), magnitude = _split_rounding(cast.rounding), number.magnitude
    # The last bit of the sum is worth ulp / 2^random_bit_count, and ties go to even.
    magic = number.ulp + ((f32.MANTISSA_BITS - random_bit_count) << f32.MANTISSA_BITS)
    if cast.rounding in ("nearest_even", "odd"):
        magic += number.parity_offset

    def subtract_magic(total: Array) -> Array:
        return f32.to_bits(f32.from_bits(total) - f32.from_bits(magic))

    # Setting the last bit moves a tie upward, and moves no other number across a midpoint.
    addend = magnitude | 1 if mode == "nearest_away" else magnitude
    total = f32.to_bits(f32.from_bits(addend) + f32.from_bits(magic))
    if not mode.startswith("nearest"):
        # Adding 1 to the bits of `total` adds one unit. Truncate first, and then apply the mode.
        nearest = subtract_magic(total)
        total -= (nearest > magnitude).astype(jnp.int32)
        if mode == "odd":
            total |= (nearest != magnitude).astype(jnp.int32)
        elif mode != "toward_zero":
            rounds_away = number.is_negative == (mode == "down")
            total += ((nearest != magnitude) & rounds_away).astype(jnp.int32)
    if cast.noise is not None:
        total = (total + cast.noise) & -(1 << random_bit_count)
    return RoundedMagnitude(subtract_magic(total), (total - magic) >> random_bit_count)


def _round_by_carry(number: KernelInput, cast: Cast) -> RoundedMagnitude:
    """Add an increment to the integer bits, and clear those below the ulp, as for bfloat16.

    The ulp must never exceed a normal magnitude's leading bit. There must be at least as many
    random bits as dropped bits, in which case the stochastic variants agree.
    """
    significand, dropped_bits = _align_significand(number.magnitude, number.ulp)
    dropped_mask = (1 << dropped_bits) - 1
    # Setting the hidden bit is harmless in a subnormal, whose ulp is below that bit.
    truncated = lax.shift_right_logical(number.magnitude | f32.SMALLEST_NORMAL, dropped_bits)
    parity = (truncated + number.parity_offset) & 1
    if isinstance(cast.rounding, Stochastic):
        assert cast.noise is not None
        increment = lax.shift_right_logical(cast.noise, cast.rounding.width - dropped_bits)
    elif cast.rounding == "nearest_even":
        increment = (dropped_mask + parity) >> 1
    elif cast.rounding == "nearest_away":
        increment = (dropped_mask + 1) >> 1
    else:
        truncates = is_truncating(cast.rounding, number.is_negative)
        increment = jnp.where(parity == 1 if truncates is None else truncates, 0, dropped_mask)
    bits = (number.magnitude + increment) & ~dropped_mask
    return RoundedMagnitude(bits, (significand + increment) >> dropped_bits)


def _round_by_fraction(number: KernelInput, cast: Cast, can_drop_all: bool) -> RoundedMagnitude:
    """The general kernel: clear the bits below the ulp, and add one ulp if the mode says so.

    Args:
        can_drop_all: whether the ulp may exceed the magnitude's leading bit.
    """
    magnitude, ulp, is_negative, parity_offset = number
    significand, dropped_bits = _align_significand(magnitude, ulp)
    shift = (jnp.minimum(dropped_bits, f32.SIGNIFICAND_BITS) if can_drop_all else dropped_bits) & 31
    truncated, unit = significand >> shift, 1 << shift
    remainder = significand & (unit - 1)
    fraction = _compute_fraction(remainder, dropped_bits, cast.tail)
    is_odd = ((truncated + parity_offset) & 1) == 1
    rounds_away = should_round_away(cast.rounding, fraction, is_odd, is_negative, cast.noise)
    # A carry out of the mantissa increments the exponent, which is the correct result.
    bits = magnitude - remainder + jnp.where(rounds_away, unit, 0)
    if can_drop_all:
        bits = jnp.where(dropped_bits > f32.MANTISSA_BITS, jnp.where(rounds_away, ulp, 0), bits)
    return RoundedMagnitude(bits, truncated + rounds_away.astype(jnp.int32))


def _align_significand(magnitude: Array, ulp: Array) -> tuple[Array, Array]:
    """Return the significand as an integer, and the number of its bits below the ulp."""
    exponent_field = jnp.maximum(magnitude & f32.EXPONENT_MASK, f32.SMALLEST_NORMAL)
    dropped_bits = ((ulp - exponent_field) >> f32.MANTISSA_BITS) + f32.MANTISSA_BITS
    return magnitude - exponent_field + f32.SMALLEST_NORMAL, dropped_bits


def _compute_fraction(remainder: Array, dropped_bits: Array, tail: Array | None) -> Array:
    """Return (remainder + tail / 2^24) / 2^dropped_bits, rounded to odd and without underflow."""
    if tail is not None:
        free_bits = lax.clz(remainder) - (32 - f32.SIGNIFICAND_BITS)
        excess_bits = f32.SIGNIFICAND_BITS - free_bits
        sticky = (tail & ((1 << excess_bits) - 1)) != 0
        remainder = (remainder << free_bits) | (tail >> excess_bits) | sticky.astype(jnp.int32)
        dropped_bits = dropped_bits + free_bits
    return remainder.astype(jnp.float32) * f32.exp2(jnp.maximum(-dropped_bits, f32.MIN_EXPONENT))


def _apply_overflow(rounded: Array, codes: OverflowCodes, x: Array, cast: Cast) -> Array:
    """Set the results of overflow, Inf and NaN, with only the comparisons that the rule needs."""
    finite_code = codes.get_code(cast.overflow.finite)
    truncates = is_truncating(cast.rounding, f32.to_bits(x) < 0)
    if finite_code != codes.max:
        code = finite_code if truncates is None else jnp.where(truncates, codes.max, finite_code)
        rounded = jnp.where(rounded > codes.max, code, rounded)
    if cast.overflow.infinite is None:
        return rounded
    infinite_code, magnitude = codes.get_code(cast.overflow.infinite), f32.to_magnitude_bits(x)
    if cast.tail is not None:
        magnitude = jnp.where(cast.tail == 0, magnitude, 0)
    if infinite_code == codes.nan:
        return jnp.where(magnitude >= f32.INF, codes.nan, rounded)
    if infinite_code != finite_code or truncates is not None:
        rounded = jnp.where(magnitude == f32.INF, infinite_code, rounded)
    return jnp.where(magnitude > f32.INF, codes.nan, rounded)


def check_float32_range(name: str, max_exponent: int, min_ulp_exponent: int) -> None:
    """Raise if a format's highest binade or smallest ulp is outside float32's range."""
    if max_exponent > f32.BIAS or min_ulp_exponent < f32.SUBNORMAL_EXPONENT:
        raise ValueError(
            f"a format must fit in float32, from 2^-149 to below 2^128; got {name}, from "
            f"2^{min_ulp_exponent} to below 2^{max_exponent + 1}: change its bias or field widths"
        )
