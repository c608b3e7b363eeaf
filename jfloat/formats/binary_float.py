"""Binary floats: a sign, an exponent, and a mantissa with a hidden bit."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jfloat import float32 as f32
from jfloat.formats.base import Cast
from jfloat.formats.ulp_rounding import OverflowCodes, UlpFormat, check_float32_range
from jfloat.rounding import Rounding
from jfloat.validation import check_boolean, check_choice, check_integer, init_fields

_ALIASES = {
    "e8m7": "bf16",
    "e5m10": "fp16",
    "e8m10": "tf32",
    "e8m23": "fp32",
    "ue8m0_nozero": "e8m0",
    # Without the explicit part, these would be the names of NVIDIA's and AMD's formats.
    "ue8m0": "ue8m0_fn",
    "e4m3_fnuz": "e4m3b7_fnuz",
    "e5m2_fnuz": "e5m2b15_fnuz",
}
# OCP's E4M3 and E8M0, and NVIDIA's UE4M3 and UE5M3, as (exponent_bits, mantissa_bits, signed).
_WIDTHS_WITH_ONE_NAN = ((4, 3, True), (8, 0, False), (4, 3, False), (5, 3, False))


class Specials(NamedTuple):
    """The codes of a binary float that are not finite numbers.

    Args:
        nans: the number of NaN codes of each sign, at the largest magnitudes.
        inf: whether the magnitude below those is Inf.
        negative_zero: if false, the code of -0 is NaN.

    Example:
        >>> jf.FloatFormat(2, 1, specials=jf.Specials(nans=1, inf=True)).values()[:8].tolist()
        [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, inf, nan]
    """

    nans: int = 0
    inf: bool = False
    negative_zero: bool = True


@dataclass(frozen=True, init=False, repr=False)
class FloatFormat(UlpFormat):
    """A binary float. The defaults are those of the name "eXmY".

    Args:
        exponent_bits: the width of the exponent field, from 0 to 8.
        mantissa_bits: the width of the mantissa field, from 0 to 23.
        bias: by default 2^(exponent_bits - 1) - 1, and at least 0.
        specials: a `Specials`, or a name. "ieee": the highest exponent is Inf and NaN. "fn": the
            highest code is NaN. "fnuz": the code of -0 is NaN. "none": every code is finite. The
            default is "fn" for E4M3 and for unsigned E4M3, E5M3 and E8M0. Otherwise it is "none"
            below 8 bits and "ieee" from 8 bits.
        signed: whether there is a sign bit.
        subnormals: if false, every code with an exponent field of 0 is zero.
        zero: if false, an unsigned format's exponent field of 0 has a hidden bit, as in E8M0.

    Example:
        >>> format = jf.FloatFormat(3, 4, bias=5)
        >>> format, format.max
        (<FloatFormat e3m4b5>, 3.875)
    """

    exponent_bits: int
    mantissa_bits: int
    bias: int
    specials: Specials
    signed: bool
    subnormals: bool
    zero: bool

    def __init__(
        self,
        exponent_bits: int,
        mantissa_bits: int,
        bias: int | None = None,
        *,
        specials: str | Specials | None = None,
        signed: bool = True,
        subnormals: bool = True,
        zero: bool = True,
    ) -> None:
        init_fields(
            self,
            exponent_bits=check_integer("exponent_bits", exponent_bits, 0, 8),
            mantissa_bits=check_integer("mantissa_bits", mantissa_bits, 0, f32.MANTISSA_BITS),
            signed=check_boolean("signed", signed),
            zero=check_boolean("zero", zero),
        )
        init_fields(
            self,
            bias=self._default_bias if bias is None else check_integer("bias", bias, -127, 150),
            specials=self._as_specials(self._default_specials if specials is None else specials),
            subnormals=self.zero and (check_boolean("subnormals", subnormals) or not mantissa_bits),
        )
        if signed and not zero:
            raise ValueError(
                "zero=False needs an unsigned format, such as E8M0; got signed=True: pass "
                "signed=False, or list the values in a CodebookFormat"
            )
        if not (self.specials.negative_zero or signed):
            raise ValueError(f"{self.name} has no -0 to use as NaN: pass specials='fn'")
        if self._max_code < 0 or self.max == 0:
            raise ValueError(
                f"a format needs a positive value; got {self.name}, which has none: add a bit"
            )
        check_float32_range(self.name, math.frexp(self.max)[1] - 1, self._min_ulp_exponent)

    @property
    def _default_bias(self) -> int:
        return max(2**self.exponent_bits // 2 - 1, 0)

    @property
    def _default_specials(self) -> str:
        if (self.exponent_bits, self.mantissa_bits, self.signed) in _WIDTHS_WITH_ONE_NAN:
            return "fn"
        return "ieee" if self.bits >= 8 else "none"

    @property
    def _ieee_specials(self) -> Specials:
        return Specials(nans=2**self.mantissa_bits - 1, inf=True)

    @property
    def _named_specials(self) -> dict[str, Specials]:
        named = {"none": Specials(), "fn": Specials(nans=1), "fnuz": Specials(negative_zero=False)}
        supports_ieee = self.exponent_bits and self.mantissa_bits
        return named | ({"ieee": self._ieee_specials} if supports_ieee else {})

    def _as_specials(self, specials: str | Specials) -> Specials:
        if isinstance(specials, Specials):
            return Specials(
                check_integer("nans", specials.nans, 0, self._magnitude_count),
                check_boolean("inf", specials.inf),
                check_boolean("negative_zero", specials.negative_zero),
            )
        name = check_choice("specials", specials, ("none", "fn", "fnuz", "ieee"))
        if name not in self._named_specials:
            raise ValueError(
                "specials='ieee' needs an exponent bit and a mantissa bit; got "
                f"e{self.exponent_bits}m{self.mantissa_bits}: use FloatFormat with specials='fn', "
                "'fnuz' or 'none'"
            )
        return self._named_specials[name]

    @property
    def name(self) -> str:
        nans, inf, negative_zero = self.specials
        specials = next(
            (name for name, named in self._named_specials.items() if named == self.specials),
            f"nan{nans}{'inf' * inf}{'uz' * (not negative_zero)}",
        )
        name = "u" * (not self.signed) + f"e{self.exponent_bits}m{self.mantissa_bits}"
        name += f"b{self.bias}" * (self.bias != self._default_bias)
        name += f"_{specials}" * (specials != self._default_specials)
        name += "_nozero" if not self.zero else "_nosub" * (not self.subnormals)
        return _ALIASES.get(name, name)

    @property
    def bits(self) -> int:
        return self.signed + self.exponent_bits + self.mantissa_bits

    @property
    def max(self) -> float:
        exponent_field, mantissa = divmod(self._max_code, 1 << self.mantissa_bits)
        if exponent_field == 0 and self.zero:
            return math.ldexp(mantissa * self.subnormals, self._min_ulp_exponent)
        significand = mantissa + (1 << self.mantissa_bits)
        return math.ldexp(significand, exponent_field - self.bias - self.mantissa_bits)

    @property
    def min(self) -> float:
        return -self.max if self.signed else 0.0 if self.zero else self.smallest_normal

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (self._min_normal_field - self.bias)

    @property
    def smallest_subnormal(self) -> float:
        return 2.0**self._min_ulp_exponent if self.subnormals else self.smallest_normal

    @property
    def precision(self) -> int:
        return self.mantissa_bits + (self.exponent_bits > 0 or not self.zero)

    @property
    def has_inf(self) -> bool:
        return self.specials.inf

    @property
    def has_nan(self) -> bool:
        return self.specials.nans > 0 or not self.specials.negative_zero

    @property
    def has_zero(self) -> bool:
        return self.zero

    @property
    def has_negative_zero(self) -> bool:
        return self.specials.negative_zero

    @property
    def default_rounding(self) -> Rounding:
        return "nearest_away" if self.name == "e8m0" else "nearest_even"  # As in ml_dtypes.

    @property
    def _flushes_subnormals(self) -> bool:
        return self.zero and not self.subnormals

    @property
    def _min_normal_field(self) -> int:
        """The lowest value of the format's exponent field that has a hidden bit."""
        return int(self.zero)

    @property
    def _min_ulp_exponent(self) -> int:
        return self._min_normal_field - self.bias - self.mantissa_bits

    @property
    def _magnitude_count(self) -> int:
        """The number of codes of each sign."""
        return 1 << (self.exponent_bits + self.mantissa_bits)

    @property
    def _max_code(self) -> int:
        return self._magnitude_count - 1 - self.specials.nans - self.specials.inf

    @property
    def _overflow_codes(self) -> OverflowCodes:
        # In a format without NaN, `nan` is the highest code.
        inf, nan = self._max_code + self.has_inf, self._magnitude_count - self.has_negative_zero
        if self.specials == self._ieee_specials:
            nan = inf + 2**self.mantissa_bits // 2  # The quiet NaN.
        return OverflowCodes(self._max_code, inf, nan)

    def split_fields(self, code: int) -> dict[str, str]:
        bits, mantissa_start = f"{code:0{self.bits}b}", self.signed + self.exponent_bits
        return {
            "sign": bits[: self.signed],
            "exponent": bits[self.signed : mantissa_start],
            "mantissa": bits[mantissa_start:],
        }

    def compute_ulp(self, exponent_field: Array) -> Array:
        min_field = f32.scalar_to_exponent_field(self.smallest_normal)
        ulp = jnp.maximum(exponent_field, min_field) - (self.mantissa_bits << f32.MANTISSA_BITS)
        if self._flushes_subnormals:
            return jnp.where(exponent_field < min_field, min_field, ulp)
        return ulp

    def compute_parity_offset(self, ulp: Array) -> Array | int:
        # Without a mantissa, the last bit of a code belongs to the exponent.
        return 0 if self.mantissa_bits else self._compose_code(jnp.int32(0), ulp) & 1

    def _compose_code(self, ulp_count: Array, ulp: Array) -> Array:
        # The hidden bit of `ulp_count` adds one to the code's exponent, and so does a carry.
        width = self.mantissa_bits
        offset = (self._min_ulp_exponent + f32.BIAS + (not self.zero)) << width
        code = ulp_count + (ulp >> (f32.MANTISSA_BITS - width)) - offset
        if self._flushes_subnormals:
            return jnp.where(ulp_count < 2, ulp_count << width, code)
        return code

    def round(self, x: Array, cast: Cast) -> Array:
        rounded = super().round(x, cast)
        if self.signed:
            return rounded
        bits = jnp.maximum(f32.to_bits(rounded), 0)
        return f32.from_bits(jnp.where(self._is_unsigned_nan(x, cast), f32.NAN, bits))

    def encode(self, x: Array, cast: Cast) -> Array:
        overflow_codes, sign_mask = self._overflow_codes, f32.to_bits(x) >> 31
        code = self.encode_magnitude(x, cast, self._compose_code, overflow_codes)
        if not self.signed:
            has_special_code = self.has_nan or self.has_inf or not self.zero
            is_nan = self._is_unsigned_nan(x, cast) if has_special_code else f32.is_nan(x)
            return jnp.where(is_nan, overflow_codes.nan, code & ~sign_mask)
        if not self.has_negative_zero:
            sign_mask = jnp.where(code == 0, 0, sign_mask)
        elif not self.has_nan:
            sign_mask = jnp.where(f32.is_nan(x), 0, sign_mask)
        return code | (sign_mask << (self.bits - 1))

    def _is_unsigned_nan(self, x: Array, cast: Cast) -> Array:
        """Return where `x` is NaN, or is below an unsigned format's range and is not clamped."""
        is_zero = cast.is_zero(x)
        is_negative = (f32.to_bits(x) < 0) & ~is_zero
        if not self.zero:
            return is_negative | is_zero | f32.is_nan(x)
        if cast.overflow.finite != self.max and cast.rounding not in ("toward_zero", "up"):
            return is_negative | f32.is_nan(x)
        if cast.overflow.infinite in (None, self.max):
            return f32.is_nan(x)
        return (is_negative & cast.is_inf(x)) | f32.is_nan(x)

    def decode(self, codes: Array) -> Array:
        shift = f32.MANTISSA_BITS - self.mantissa_bits
        fields = (codes << shift) & ((self._magnitude_count - 1) << shift)
        magnitude = self._decode_finite(fields)
        if self._flushes_subnormals:
            magnitude = jnp.where(fields < f32.SMALLEST_NORMAL, 0, magnitude)
        if self._max_code < self._magnitude_count - 1:
            special: Array | int = f32.NAN
            if self.specials == self._ieee_specials:
                special = fields | f32.EXPONENT_MASK
            elif self.has_inf:
                special = jnp.where(fields == self._overflow_codes.inf << shift, f32.INF, f32.NAN)
            magnitude = jnp.where(fields > self._max_code << shift, special, magnitude)
        if not self.has_negative_zero:
            magnitude = jnp.where(codes == -self._magnitude_count, f32.NAN, magnitude)
        return f32.from_bits(magnitude | (codes & f32.SIGN_MASK) if self.signed else magnitude)

    def _decode_finite(self, fields: Array) -> Array:
        """Return magnitude bits, from an exponent and a mantissa that are aligned as float32's."""
        if self.has_narrow_range:
            as_normal = fields + ((f32.BIAS - self.bias) << f32.MANTISSA_BITS)
            # Decoded as if normal, a subnormal v gives (v + smallest_normal) / 2. The inverse of
            # that decreases only the subnormals, so the minimum is correct for both kinds.
            as_subnormal = 2 * f32.from_bits(as_normal) - self.smallest_normal
            return jnp.minimum(as_normal, f32.to_bits(as_subnormal)) if self.zero else as_normal
        if self.bias == f32.BIAS:
            # With a hidden bit, the exponent field 0 is the upper half of float32's subnormals.
            return fields if self.zero else jnp.maximum(fields, (fields + f32.SMALLEST_NORMAL) >> 1)
        binade = jnp.maximum((fields >> f32.MANTISSA_BITS) - self._min_normal_field, 0)
        ulp_count = fields - ((binade + (self._min_normal_field - 1)) << f32.MANTISSA_BITS)
        ulp_count >>= f32.MANTISSA_BITS - self.mantissa_bits
        return self.compose_magnitude(ulp_count, binade + self._min_ulp_exponent)
