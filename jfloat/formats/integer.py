"""Integers, in two's complement or unsigned."""

import functools
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from jfloat import float32 as f32
from jfloat.formats.base import Cast, Format, Overflow
from jfloat.formats.binary_float import FloatFormat
from jfloat.validation import check_boolean, check_integer, init_fields


@dataclass(frozen=True, init=False, repr=False)
class IntFormat(Format):
    """Integers of up to 24 bits, which float32 represents exactly. They clamp, and never wrap.

    Args:
        bits: the width, from 1 to 24.
        signed: whether codes are in two's complement.
        fraction_bits: for fixed point. Each value is an integer divided by 2^fraction_bits.

    Example:
        >>> jf.round([0.3, 5.0], jf.IntFormat(4, fraction_bits=2)).tolist()
        [0.25, 1.75]
    """

    width: int
    signed: bool
    fraction_bits: int

    has_inf = has_nan = False

    def __init__(self, bits: int, signed: bool = True, *, fraction_bits: int = 0) -> None:
        init_fields(
            self,
            width=check_integer("bits", bits, 1, 24),
            signed=check_boolean("signed", signed),
            fraction_bits=check_integer("fraction_bits", fraction_bits, 0, 32),
        )

    @property
    def name(self) -> str:
        divisor = f"/{2**self.fraction_bits}" * (self.fraction_bits > 0)
        return f"{'int' if self.signed else 'uint'}{self.bits}{divisor}"

    @property
    def bits(self) -> int:
        return self.width

    @property
    def max(self) -> float:
        return (2 ** (self.bits - self.signed) - 1) * self.smallest_normal

    @property
    def min(self) -> float:
        return -self.max - self.smallest_normal if self.signed else 0.0

    @property
    def smallest_normal(self) -> float:
        return 2.0**-self.fraction_bits

    @property
    def smallest_subnormal(self) -> float:
        return self.smallest_normal

    @property
    def precision(self) -> int:
        return max(self.bits - self.signed, 1)

    @functools.cached_property
    def _float_format(self) -> FloatFormat:
        """A float that has this format's ulp throughout, and a range beyond both of its ends."""
        return FloatFormat(1, self.bits - 1, 2 - self.bits + self.fraction_bits, specials="none")

    def _round_and_clamp(self, x: Array, cast: Cast) -> Array:
        """Round `x` to a multiple of the ulp within the range. NaN gives max."""
        x = jnp.where(f32.is_nan(x), self.max, x)
        if cast.rounding == "nearest_even" and cast.tail is None:
            rounded = jnp.rint(x / self.smallest_normal) * self.smallest_normal
        else:
            overflow = Overflow(self._float_format.max, None)
            rounded = self._float_format.round(x, cast._replace(overflow=overflow))
        lower_clamped = jnp.where(rounded < self.min, self.min, rounded)
        return jnp.where(rounded > self.max, self.max, lower_clamped)

    def round(self, x: Array, cast: Cast) -> Array:
        bits = f32.to_bits(self._round_and_clamp(x, cast))
        return f32.from_bits(
            jnp.where(cast.gives_nan(x), f32.NAN, jnp.where(bits == f32.SIGN_MASK, 0, bits))
        )

    def encode(self, x: Array, cast: Cast) -> Array:
        integers = self._round_and_clamp(x, cast) / self.smallest_normal
        if self.bits >= f32.MANTISSA_BITS:
            return integers.astype(jnp.int32)
        # The last bit of this sum is worth 1, so its low bits are the two's complement.
        return f32.to_bits(integers + 1.5 * 2**f32.MANTISSA_BITS)

    def decode(self, codes: Array) -> Array:
        integers = codes if self.signed else codes & (2**self.bits - 1)
        return integers.astype(jnp.float32) * self.smallest_normal
