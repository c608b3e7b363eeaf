"""Lossless conversions between the caller's dtypes and the kernels' float32 or codes."""

from collections.abc import Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jfloat import backends, float32 as f32
from jfloat.arithmetic import truncate_integer, truncate_significand
from jfloat.formats import DTYPES, Format, FormatLike, as_format

DTYPES_WITHOUT_JAX_ARRAYS = ("float6_e2m3fn", "float6_e3m2fn", "float8_e5m3fnu", "int1", "uint1")

_FLOAT64_BIAS = 1023
_FLOAT64_MAX_FIELD = 0x7FF


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class WordPairs:
    """64-bit host numbers as (low, high) pairs of uint32, which `jit` does not narrow."""

    pairs: Array | np.ndarray
    kind: str = jax.tree.static()
    """NumPy's `dtype.kind`: "f", "i" or "u"."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.pairs.shape[:-1]

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(jax.dtypes.canonicalize_dtype(np.dtype(f"{self.kind}8")))


type ExactInput = Array | WordPairs


def as_exact_input(x: ArrayLike | WordPairs) -> ExactInput:
    """Convert `x` so that it enters a jitted function with all its bits."""
    if isinstance(x, Array | WordPairs):
        return x
    if isinstance(x, Mapping):
        raise TypeError("x must be one array; got a mapping: use jax.tree.map for a tree of arrays")
    if hasattr(x, "__jax_array__") or any(isinstance(leaf, Array) for leaf in jax.tree.leaves(x)):
        return jnp.asarray(x)
    host_array = np.asarray(x)
    _check_real_dtype(host_array.dtype)
    if host_array.dtype.name in DTYPES_WITHOUT_JAX_ARRAYS:
        return jnp.asarray(host_array.astype(np.float32))
    if host_array.dtype.itemsize < 8:
        return jnp.asarray(host_array)
    little_endian = np.ascontiguousarray(host_array, host_array.dtype.newbyteorder("<"))
    return WordPairs(little_endian.view("<u4").reshape(*host_array.shape, 2), host_array.dtype.kind)


def _check_real_dtype(dtype: np.dtype) -> None:
    is_real = dtype.name in DTYPES or (isinstance(dtype, np.dtype) and dtype.kind in "fiub")
    if not is_real or dtype.itemsize > 8:
        raise TypeError(f"x must be real floats or integers of up to 64 bits; got dtype {dtype}")


def split_head_and_tail(x: ExactInput) -> tuple[Array, Array | None]:
    """Return `x` truncated to float32, and its `Cast.tail` if its dtype has more precision."""
    if isinstance(x, WordPairs):
        pairs, kind = jnp.asarray(x.pairs), x.kind
    else:
        _check_real_dtype(x.dtype)
        if x.dtype in (jnp.bfloat16, jnp.float32):
            return f32.from_dtype(backends.prevent_bitcast_folding(x)), None
        if x.dtype.itemsize < 4:
            return x.astype(jnp.float32), None
        if x.dtype.itemsize == 4:
            high = (x >> 31 if x.dtype == jnp.int32 else jnp.zeros_like(x)).astype(jnp.uint32)
            return truncate_integer(high, x.astype(jnp.uint32), is_signed=True)
        pairs = lax.bitcast_convert_type(backends.prevent_bitcast_folding(x), jnp.uint32)
        kind = x.dtype.kind
    high, low = pairs[..., 1], pairs[..., 0]
    return _truncate_float64(high, low) if kind == "f" else truncate_integer(high, low, kind == "i")


def _truncate_float64(high: Array, low: Array) -> tuple[Array, Array]:
    exponent_field = ((high >> 20) & _FLOAT64_MAX_FIELD).astype(jnp.int32)
    hidden_bit = jnp.minimum(exponent_field, 1).astype(jnp.uint32) << 31
    significand = hidden_bit | ((high << 12) >> 1) | (low >> 21), low << 11
    magnitude, tail = truncate_significand(exponent_field - _FLOAT64_BIAS, *significand)
    is_finite = exponent_field != _FLOAT64_MAX_FIELD
    special = jnp.where(((high << 12) | low) != 0, f32.NAN, f32.INF)
    magnitude = jnp.where(is_finite, magnitude, special)
    return f32.apply_sign(high, magnitude), jnp.where(is_finite, tail, 0)


def find_dtype(format: Format) -> np.dtype | None:
    """Return the dtype of NumPy or of the installed ml_dtypes that has `format`, if any."""
    for name in (name for name, candidate in DTYPES.items() if candidate == format):
        if scalar_type := getattr(ml_dtypes, name, None) or getattr(np, name, None):
            return np.dtype(scalar_type)
    return None


def view_codes(array: Array | np.ndarray) -> Array | np.ndarray:
    """Read the bits of an array whose dtype is a format.

    Args:
        array: a JAX or NumPy array with a dtype such as `float8_e4m3fn` or `int4`.

    Returns:
        The codes, as an array of the same library and the smallest unsigned dtype.

    Example:
        >>> jf.view_codes(jnp.array([1.0, -2.0], jnp.float8_e4m3fn))
        Array([ 56, 192], dtype=uint8)
    """
    if not hasattr(array, "dtype"):
        raise TypeError(
            f"view_codes: array must have a dtype; got a {type(array).__name__}: use jfloat.encode"
        )
    format = as_format(array.dtype)
    if isinstance(array, Array):
        return _bitcast(array, getattr(jnp, f"uint{format.bits}")).astype(format.code_dtype)
    native_order = array.astype(array.dtype.newbyteorder("="), copy=False)
    return format.mask_codes(native_order.view(format.code_dtype))


def view_as(codes: ArrayLike, format: FormatLike) -> Array | np.ndarray:
    """Reinterpret codes as an array of the format's own dtype.

    Args:
        codes: integer codes, as from `encode`.
        format: a format that has a dtype in NumPy or ml_dtypes.

    Returns:
        A JAX array if `codes` is one, and a NumPy array otherwise.

    Example:
        >>> array = jf.view_as([56, 192], "e4m3")
        >>> array.dtype.name, array.tolist()
        ('float8_e4m3fn', [1.0, -2.0])
    """
    format = as_format(format)
    dtype, codes = find_dtype(format), format.check_codes(codes)
    if dtype is None:
        raise ValueError(f"{format.name} has no dtype in ml_dtypes or NumPy: use jfloat.decode")
    if not isinstance(codes, Array):
        return codes.astype(format.code_dtype).view(dtype)
    if dtype.name in DTYPES_WITHOUT_JAX_ARRAYS:
        raise ValueError(f"JAX has no arrays of {dtype}: pass numpy.asarray(codes)")
    if codes.dtype.itemsize != format.code_dtype.itemsize:
        raise TypeError(f"codes of {format.name} must be {format.code_dtype}; got {codes.dtype}")
    return _bitcast(codes.astype(getattr(jnp, f"uint{format.bits}")), dtype)


def _bitcast(x: Array, dtype: DTypeLike) -> Array:
    # The barrier replaces `prevent_bitcast_folding`, which may change the payload of a NaN.
    return lax.bitcast_convert_type(lax.optimization_barrier(x), dtype)
