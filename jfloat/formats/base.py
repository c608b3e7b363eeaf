"""The interface that every family of formats implements."""

import functools
import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jfloat import float32 as f32
from jfloat.rounding import Rounding, as_rounding, is_directed
from jfloat.validation import check_unsigned


class Overflow(NamedTuple):
    """The magnitude that an input beyond a format's range becomes: the format's max, Inf or NaN."""

    finite: float
    """The result for a finite input."""
    infinite: float | None
    """The result for Inf. If `None`, the results for Inf and NaN are unspecified."""


class Cast(NamedTuple):
    """The options with which a format's kernel rounds a float32 array."""

    rounding: Rounding
    overflow: Overflow
    noise: Array | None = None
    """The random bits of a stochastic rounding."""
    tail: Array | None = None
    """If the input was truncated to float32, its next 24 bits, rounded to odd.

    A finite input beyond float32's range is Inf with a nonzero tail.
    """

    def is_zero(self, x: Array) -> Array:
        """Return where the input, including its tail, is zero."""
        magnitude = f32.to_magnitude_bits(x)
        return (magnitude if self.tail is None else magnitude | self.tail) == 0

    def is_inf(self, x: Array) -> Array:
        """Return where the input is infinite, as opposed to beyond float32's range."""
        is_infinite = f32.to_magnitude_bits(x) == f32.INF
        return is_infinite if self.tail is None else is_infinite & (self.tail == 0)

    def gives_nan(self, x: Array) -> Array:
        """Return where a format that clamps finite inputs must round `x` to NaN."""
        if self.overflow.infinite is None:
            return jnp.bool_(False)
        if not math.isnan(self.overflow.infinite):
            return f32.is_nan(x)
        return f32.is_nan(x) | self.is_inf(x)


class Format(ABC):
    """A set of numbers and their codes. A format is immutable and hashable.

    Every value is representable in float32. A subclass implements the abstract properties and the
    kernels `round`, `encode` and `decode`, which jfloat calls under `jit` with validated arguments.
    Users call `jfloat.round`, `jfloat.encode` and `jfloat.decode` instead.

    Example:
        >>> e2m1 = jf.as_format("e2m1")
        >>> isinstance(e2m1, jf.Format), e2m1.bits, e2m1.max
        (True, 4, 6.0)
        >>> e2m1.values()[:8].tolist()
        [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
    """

    @property
    @abstractmethod
    def name(self) -> str:
        """The name in messages and files."""

    @property
    @abstractmethod
    def bits(self) -> int:
        """The width of a code."""

    @property
    @abstractmethod
    def max(self) -> float:
        """The largest finite value."""

    @property
    @abstractmethod
    def smallest_normal(self) -> float:
        """The smallest positive normal value."""

    @property
    @abstractmethod
    def smallest_subnormal(self) -> float:
        """The smallest positive value."""

    @property
    @abstractmethod
    def precision(self) -> int:
        """The largest number of significant bits in any value."""

    @property
    @abstractmethod
    def has_inf(self) -> bool:
        """Whether any code is Inf."""

    @property
    @abstractmethod
    def has_nan(self) -> bool:
        """Whether any code is NaN."""

    @abstractmethod
    def round(self, x: Array, cast: Cast) -> Array:
        """Round float32 `x` to the format's values, as float32. NaN stays NaN."""

    @abstractmethod
    def encode(self, x: Array, cast: Cast) -> Array:
        """Round float32 `x` to int32s whose low `bits` bits are the codes."""

    @abstractmethod
    def decode(self, codes: Array) -> Array:
        """Return the float32 values of `codes`, which are sign-extended to int32."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    @property
    def default_rounding(self) -> Rounding:
        """The round-to-nearest mode that `rounding=None` selects."""
        return "nearest_even"

    @property
    def min(self) -> float:
        """The lowest finite value."""
        return -self.max

    @property
    def has_zero(self) -> bool:
        """Whether any code is zero."""
        return True

    @property
    def has_narrow_range(self) -> bool:
        """Whether both ends of float32's range are at least 26 binades beyond the format's.

        If so, 2^23 times any value is finite, and no value is close to a float32 subnormal.
        """
        return self.smallest_subnormal >= 2.0**-100 and max(self.max, -self.min) < 2.0**100

    @property
    def saturating_overflow(self) -> Overflow:
        """The rule that clamps finite inputs, and keeps Inf or turns it into NaN."""
        return Overflow(self.max, math.inf if self.has_inf else math.nan)

    @property
    def code_dtype(self) -> np.dtype:
        """The smallest unsigned integer dtype that holds a code."""
        return np.min_scalar_type(2**self.bits - 1)

    def values(self) -> np.ndarray:
        """Return the float32 value of each code, for a format of up to 16 bits."""
        if self.bits > 16:
            raise ValueError(
                f"values() needs a format of up to 16 bits; got {self.name}, with {self.bits}: "
                "call jfloat.decode on the codes that you need"
            )
        with jax.ensure_compile_time_eval():
            return np.array(jax.jit(self.decode_low_bits)(np.arange(2**self.bits, dtype=np.int32)))

    def split_fields(self, code: int) -> dict[str, str]:
        """Return the bits of `code` by field name, if the format has fields."""
        return {}

    def resolve_rounding(self, rounding: Rounding | None) -> Rounding:
        """Validate a caller's `rounding`. `None` gives `default_rounding`."""
        if rounding is None or rounding == self.default_rounding:
            return self.default_rounding
        return as_rounding(rounding)

    def is_subnormal_sensitive(self, rounding: Rounding) -> bool:
        """Return whether a float32 subnormal can round differently from zero, in a narrow range."""
        return is_directed(rounding)

    def fits_in(self, dtype: DTypeLike) -> bool:
        """Return whether `dtype` is a float that represents NaN and every value of the format."""
        return _fits_in(self, np.dtype(dtype))

    def check_codes(self, codes: ArrayLike) -> Array | np.ndarray:
        """Validate a caller's `codes`. Host integers must be in range, or as wide as the format."""
        if not isinstance(codes, Array):
            codes = np.asarray(codes)
            if codes.size == 0 or (codes.dtype.kind in "iu" and codes.itemsize * 8 != self.bits):
                check_unsigned(f"codes of {self.name}", codes, self.bits)
                return codes.astype(self.code_dtype)
        if codes.dtype.kind not in "iu":
            raise TypeError(
                f"codes must be integers of 8 bits or more; got dtype {codes.dtype}: use "
                "jfloat.encode to round values, or jfloat.view_codes to read their bits"
            )
        return codes

    def is_code(self, integers: Array) -> Array:
        """Return where `integers` are codes. Signed integers of the format's width always are."""
        if integers.dtype.itemsize * 8 > self.bits:
            return integers >> self.bits == 0
        return integers >= 0 if integers.dtype.itemsize * 8 < self.bits else jnp.bool_(True)

    def mask_codes[T: (Array, np.ndarray)](self, integers: T) -> T:
        """Return the low `bits` bits of `integers`, as `code_dtype`."""
        return integers.astype(self.code_dtype) & self.code_dtype.type(2**self.bits - 1)

    def sign_extend(self, codes: Array) -> Array:
        """Convert `codes` to int32, with the top bit of each code copied into all higher bits."""
        unused_bits = 32 - self.bits
        return (codes.astype(jnp.int32) << unused_bits) >> unused_bits

    def decode_low_bits(self, integers: Array) -> Array:
        """Decode the low `bits` bits of `integers`, which may have any integer dtype."""
        return self.decode(self.sign_extend(integers))


@functools.lru_cache
def _fits_in(format: Format, dtype: np.dtype) -> bool:
    if not jnp.issubdtype(dtype, jnp.floating):
        return False
    if dtype.itemsize >= 4 or format.bits > 16:
        return dtype.itemsize >= 4
    values = np.append(format.values(), np.float32("nan"))
    with np.errstate(all="ignore"):
        round_trip = values.astype(dtype).astype(np.float32)
    is_equal = round_trip.view(np.int32) == values.view(np.int32)
    return bool(np.all(is_equal | (np.isnan(round_trip) & np.isnan(values))))
