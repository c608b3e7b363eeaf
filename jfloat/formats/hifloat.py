"""HiFloat8: a float whose mantissa narrows as its exponent moves away from zero."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from jfloat import float32 as f32
from jfloat.formats.base import Cast
from jfloat.formats.table_search import take_in_bounds
from jfloat.formats.ulp_rounding import UlpFormat

# After the sign, a prefix gives the number of exponent bits. The remaining bits are the mantissa.
_EXPONENT_BITS = {"11": 4, "10": 3, "01": 2, "001": 1, "0001": 0, "0000": 0}
_POWER_OF_TWO_PREFIX = "0000"
_INF_CODE, _NAN_CODE = 0x6F, 0x80
# The sign, the exponent and three mantissa bits of a float32 distinguish all the values.
_UNUSED_BITS = f32.MANTISSA_BITS - 3


def _split_fields(code: int) -> dict[str, str]:
    bits = f"{code:08b}"
    prefix = next(prefix for prefix in _EXPONENT_BITS if bits.startswith(prefix, 1))
    start = 1 + len(prefix)
    end = start + _EXPONENT_BITS[prefix]
    return {"sign": bits[0], "prefix": prefix, "exponent": bits[start:end], "mantissa": bits[end:]}


def _decode_magnitude(code: int) -> float:
    _, prefix, exponent, mantissa = _split_fields(code).values()
    if prefix == _POWER_OF_TWO_PREFIX:
        return 2.0 ** (code - 23) if code else 0.0
    # The exponent is a sign and a magnitude with a hidden bit.
    power = int("1" + exponent[1:], 2) * (-1) ** int(exponent[0]) if exponent else 0
    magnitude = math.ldexp(int("1" + mantissa, 2), power - len(mantissa))
    return math.inf if code == _INF_CODE else magnitude


_MAGNITUDES = [_decode_magnitude(code) for code in range(_NAN_CODE)]
_VALUES = np.array([*_MAGNITUDES, math.nan, *np.negative(_MAGNITUDES[1:])], np.float32)
_CODES = np.full(2 ** (32 - _UNUSED_BITS), _NAN_CODE, np.int32)
_CODES[_VALUES.view(np.uint32) >> _UNUSED_BITS] = np.arange(_VALUES.size)


@dataclass(frozen=True, repr=False)
class HiFloat8(UlpFormat):
    """3, 2 and 1 mantissa bits for exponents up to ±3, ±7 and ±15, then powers of two to 2^-22."""

    name = "hif8"
    bits = 8
    max = 2.0**15
    smallest_normal = 2.0**-15
    smallest_subnormal = 2.0**-22
    precision = 4
    has_inf = has_nan = True
    has_negative_zero = False
    default_rounding = "nearest_away"

    def split_fields(self, code: int) -> dict[str, str]:
        return _split_fields(code)

    def compute_ulp(self, exponent_field: Array) -> Array:
        field = jnp.maximum(exponent_field, f32.scalar_to_exponent_field(self.smallest_subnormal))
        abs_exponent = jnp.abs(field - f32.ONE) >> f32.MANTISSA_BITS
        mantissa_bits = sum((abs_exponent < end).astype(jnp.int32) for end in (4, 8, 16))
        return field - (mantissa_bits << f32.MANTISSA_BITS)

    def compute_parity_offset(self, ulp: Array) -> Array:
        # Among the powers of two, the code is the exponent plus 23, and each value is one ulp.
        exponent = (ulp >> f32.MANTISSA_BITS) - f32.BIAS
        return jnp.minimum(exponent, -16) & 1

    def encode(self, x: Array, cast: Cast) -> Array:
        index = (f32.to_bits(self.round(x, cast)) >> _UNUSED_BITS) & (_CODES.size - 1)
        return take_in_bounds(_CODES, index)

    def decode(self, codes: Array) -> Array:
        return take_in_bounds(_VALUES, codes & 0xFF)
