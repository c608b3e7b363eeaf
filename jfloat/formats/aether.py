"""AetherFloat (arXiv:2603.08741): an exponent of base 4, and a mantissa with no hidden bit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jfloat import float32 as f32
from jfloat.formats.base import Cast
from jfloat.formats.ulp_rounding import OverflowCodes, UlpFormat, check_float32_range
from jfloat.validation import check_integer, init_fields

_ALIASES = {(4, 3, 7): "af8", (7, 8, 63): "af16"}


@dataclass(frozen=True, init=False, repr=False)
class AetherFormat(UlpFormat):
    """An AetherFloat, whose magnitude is M * 2^(2 - mantissa_bits) * 4^(max(E, 1) - bias).

    The highest E encodes Inf and NaN. A negative number's code is the complement of its
    magnitude's, so codes that are read as signed integers sort like their values.

    Args:
        exponent_bits: the width of E, from 2 to 7.
        mantissa_bits: the width of M, from 2 to 24.
        bias: by default 2^(exponent_bits - 1) - 1.

    Example:
        >>> af8 = jf.AetherFormat(4, 3)
        >>> af8, af8.max
        (<AetherFormat af8>, 57344.0)
    """

    exponent_bits: int
    mantissa_bits: int
    bias: int

    leading_zeros = 1

    def __init__(self, exponent_bits: int, mantissa_bits: int, bias: int | None = None) -> None:
        exponent_bits = check_integer("exponent_bits", exponent_bits, 2, 7)
        default_bias = 2 ** (exponent_bits - 1) - 1
        init_fields(
            self,
            exponent_bits=exponent_bits,
            mantissa_bits=check_integer("mantissa_bits", mantissa_bits, 2, 24),
            bias=default_bias if bias is None else check_integer("bias", bias, -61, 75),
        )
        check_float32_range(self.name, math.frexp(self.max)[1] - 1, self._min_ulp_exponent)

    @property
    def name(self) -> str:
        parameters = (self.exponent_bits, self.mantissa_bits, self.bias)
        return _ALIASES.get(parameters, "af_e{}m{}b{}".format(*parameters))

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def max(self) -> float:
        max_field = 2**self.exponent_bits - 2
        return math.ldexp(2**self.mantissa_bits - 1, self._min_ulp_exponent + 2 * (max_field - 1))

    @property
    def smallest_normal(self) -> float:
        return 4.0 ** (1 - self.bias)

    @property
    def smallest_subnormal(self) -> float:
        return 2.0**self._min_ulp_exponent

    @property
    def precision(self) -> int:
        return self.mantissa_bits

    @property
    def has_inf(self) -> bool:
        return True

    @property
    def has_nan(self) -> bool:
        return True

    @property
    def _min_ulp_exponent(self) -> int:
        return 2 * (1 - self.bias) + 2 - self.mantissa_bits

    @property
    def _overflow_codes(self) -> OverflowCodes:
        inf = (2**self.exponent_bits - 1) << self.mantissa_bits
        return OverflowCodes(inf - 1, inf, 2 ** (self.bits - 1) - 1)

    def compute_ulp(self, exponent_field: Array) -> Array:
        min_field = f32.scalar_to_exponent_field(self.smallest_normal)
        # float32's bias is odd, so a power of 4 has an odd exponent field. Round down to one.
        power_of_four = jnp.maximum(exponent_field, min_field) - f32.SMALLEST_NORMAL
        power_of_four |= f32.SMALLEST_NORMAL
        return power_of_four - ((self.mantissa_bits - 2) << f32.MANTISSA_BITS)

    def _compose_code(self, ulp_count: Array, ulp: Array) -> Array:
        width, min_normal_mantissa = self.mantissa_bits, 1 << (self.mantissa_bits - 2)
        # The ulp's exponent increases by 2 for each E, and is the same at E = 0 and E = 1.
        ulp_exponent_offset = (ulp >> f32.MANTISSA_BITS) - (self._min_ulp_exponent + f32.BIAS)
        code = ((ulp_exponent_offset + 2) << (width - 1)) + ulp_count
        # A mantissa that carries into E restarts from the leading bits 01.
        code = jnp.where(ulp_count == 1 << width, code + min_normal_mantissa, code)
        return jnp.where(ulp_count < min_normal_mantissa, ulp_count, code)

    def encode(self, x: Array, cast: Cast) -> Array:
        # NaN is never complemented, because an integer ReLU would map a negative code to zero.
        is_negative_number = f32.to_bits(x) <= f32.SIGN_MASK | f32.INF
        code = self.encode_magnitude(x, cast, self._compose_code, self._overflow_codes)
        return jnp.where(is_negative_number, ~code, code)

    def decode(self, codes: Array) -> Array:
        code = codes ^ (codes >> 31)
        exponent = jnp.maximum(code >> self.mantissa_bits, 1)
        mantissa = code & (2**self.mantissa_bits - 1)
        magnitude = self.compose_magnitude(mantissa, 2 * exponent + (self._min_ulp_exponent - 2))
        magnitude = jnp.where(code == self._overflow_codes.inf, f32.INF, magnitude)
        magnitude = jnp.where(code > self._overflow_codes.inf, f32.NAN, magnitude)
        return f32.from_bits(magnitude | (codes & f32.SIGN_MASK))

    def split_fields(self, code: int) -> dict[str, str]:
        """Return the sign, and the exponent and mantissa of the magnitude."""
        sign = code >> (self.bits - 1)
        bits = f"{code ^ (2**self.bits - 1) * sign:0{self.bits}b}"
        start = 1 + self.exponent_bits
        return {"sign": str(sign), "exponent": bits[1:start], "mantissa": bits[start:]}

    def maximum(self, a: ArrayLike, b: ArrayLike) -> Array:
        """Compare codes with an integer maximum. NaN is the largest value, and +0 exceeds -0.

        Args:
            a, b: codes of this format.

        Returns:
            The code of the larger value.

        Example:
            >>> af8 = jf.as_format("af8")
            >>> jf.decode(af8.maximum(jf.encode(-3.0, af8), jf.encode(0.5, af8)), af8).item()
            0.5
        """
        keys = jnp.broadcast_arrays(self._to_sort_keys(a), self._to_sort_keys(b))
        return self.mask_codes(jnp.maximum(*keys))

    def relu(self, codes: ArrayLike) -> Array:
        """Apply ReLU with an integer maximum.

        Args:
            codes: codes of this format.

        Returns:
            The codes of max(value, +0).

        Example:
            >>> af8 = jf.as_format("af8")
            >>> jf.decode(af8.relu(jf.encode([-3.0, 0.5], af8)), af8).tolist()
            [0.0, 0.5]
        """
        return self.mask_codes(jnp.maximum(self._to_sort_keys(codes), 0))

    def max_pool(
        self,
        codes: ArrayLike,
        window_shape: Sequence[int],
        strides: Sequence[int] | None = None,
        padding: str | Sequence[tuple[int, int]] = "VALID",
    ) -> Array:
        """Apply Flax's `max_pool` with integer maxima.

        Args:
            codes: codes of this format, in the shape [..., window axes, features].
            window_shape: the window's length along each window axis.
            strides: the step along each window axis. The default is 1.
            padding: "VALID", "SAME", or a (low, high) pair for each window axis.

        Returns:
            The code of the largest value in each window.

        Example:
            >>> af8 = jf.as_format("af8")
            >>> codes = jf.encode([[1.0], [-2.0], [-3.0]], af8)
            >>> jf.decode(af8.max_pool(codes, (2,)), af8).tolist()
            [[1.0], [-2.0]]
        """
        if not all(isinstance(lengths, Sequence) for lengths in (window_shape, strides or ())):
            raise TypeError(
                "window_shape and strides must have a length for each axis, such as (2, 2); got "
                f"{window_shape!r} and {strides!r}"
            )
        keys = self._to_sort_keys(codes)
        batch_rank = keys.ndim - len(window_shape) - 1
        if batch_rank < 0:
            raise ValueError(
                f"codes must have the shape [..., {len(window_shape)} window axes, features]; got "
                f"{keys.shape}: add an axis of features"
            )
        strides = strides or (1,) * len(window_shape)
        window, strides = ((1,) * batch_rank + (*lengths, 1) for lengths in (window_shape, strides))
        if not isinstance(padding, str):
            padding = [(0, 0)] * batch_rank + [*padding, (0, 0)]
        lowest = np.int32(np.iinfo(np.int32).min)
        pooled = lax.reduce_window(keys, lowest, lax.max, window, strides, padding)
        # A window that contains only padding gives -Inf.
        return self.mask_codes(jnp.maximum(pooled, ~self._overflow_codes.inf))

    def _to_sort_keys(self, codes: ArrayLike) -> Array:
        """Convert `codes` to signed integers that sort like their values, with NaN highest."""
        codes = jnp.asarray(self.check_codes(codes))
        signed = self.sign_extend(codes)
        is_number = self.is_code(codes) & (signed >= ~self._overflow_codes.inf)
        return jnp.where(is_number, signed, self._overflow_codes.nan)
