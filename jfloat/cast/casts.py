"""`round`, `encode` and `decode`, and the shift register behind their stochastic rounding."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jfloat import backends, float32 as f32
from jfloat.cast.dtypes import ExactInput, as_exact_input, split_head_and_tail
from jfloat.formats import FP32, Cast, Format, FormatLike, Overflow, as_format
from jfloat.rounding import (
    Rounding,
    Seed,
    Stochastic,
    as_seed,
    compute_lfsr_rows,
    generate_random_bits,
)
from jfloat.validation import check_choice, check_integer, check_unsigned, is_broadcastable

OVERFLOW_RULES = ("auto", "saturate", "nonfinite")


def round(
    x: ArrayLike,
    format: FormatLike,
    *,
    rounding: Rounding | None = None,
    overflow: str = "auto",
    key: Array | None = None,
    random_bits: ArrayLike | None = None,
) -> Array:
    """Round `x` to the values of `format`, once. The gradient is straight-through.

    Args:
        x: real floats or integers of up to 64 bits.
        format: a `Format`, its name or its dtype.
        rounding: a mode's name or a `Stochastic`. `None` is the format's rounding to nearest.
        overflow: "auto" gives Inf if the format has it and clamps otherwise, but never makes Inf
            finite. "saturate" always clamps. "nonfinite" gives Inf, else NaN, else clamps.
        key: the JAX random key for stochastic rounding.
        random_bits: instead of `key`, integers of `Stochastic.bits` bits that broadcast to `x`.

    Returns:
        An array of `x`'s dtype if that represents every value of `format`, and float32 otherwise.

    Example:
        >>> jf.round([0.3, 1000.0], "e4m3").tolist()
        [0.3125, 448.0]
        >>> jf.round(0.3, "e4m3", rounding="down").item()
        0.28125
    """
    format = as_format(format)
    noise = None if random_bits is None else _check_random_bits(random_bits, rounding, key)
    return _round(as_exact_input(x), key, noise, format, rounding, overflow)


def encode(
    x: ArrayLike,
    format: FormatLike,
    *,
    rounding: Rounding | None = None,
    overflow: str = "auto",
    key: Array | None = None,
    random_bits: ArrayLike | None = None,
) -> Array:
    """Round `x` to `format`, and return the codes.

    Args:
        x, format, rounding, overflow, key, random_bits: as in `round`.

    Returns:
        An array of the smallest unsigned integer dtype that holds a code.

    Raises:
        ValueError: if `format` has no NaN encoding and `round` gives NaN, as it does for NaN and by
            default for ±Inf. A traced `x` cannot be checked: NaN gets the code of +max, and ±Inf
            that of the nearest finite value.

    Example:
        >>> jf.encode([0.5, -6.0], "e2m1")
        Array([ 1, 15], dtype=uint8)
    """
    format = as_format(format)
    noise = None if random_bits is None else _check_random_bits(random_bits, rounding, key)
    exact = as_exact_input(x)
    if format.has_nan or isinstance(x, jax.core.Tracer):
        return _encode(exact, key, noise, format, rounding, overflow)
    codes, total = _encode_and_sum(exact, key, noise, format, rounding, overflow)
    # A finite sum rules out NaN and Inf. Finite inputs round to NaN only in unusual formats.
    is_finite = not isinstance(total, jax.core.Tracer) and math.isfinite(np.asarray(total))
    if not (is_finite and format.has_zero and not format.has_inf):
        _check_encodable(x, format, rounding, overflow)
    return codes


def decode(codes: ArrayLike, format: FormatLike, dtype: DTypeLike = jnp.float32) -> Array:
    """Convert codes to their values.

    Args:
        codes: integers. Signed integers of the format's width are read as bit patterns. An integer
            that is not a code raises if it is on the host, and decodes to NaN in a JAX array.
        format: a `Format`, its name or its dtype.
        dtype: a float dtype that represents every value of `format`.

    Returns:
        An array of `dtype`.

    Example:
        >>> jf.decode([1, 15], "e2m1").tolist()
        [0.5, -6.0]
    """
    format = as_format(format)
    return _decode(format.check_codes(codes), format, dtype)


def lfsr_states(key: Array, count: int) -> Array:
    """Return the shift register of `Stochastic(source="lfsr")` at each draw.

    Args:
        key: the JAX random key that seeds the register.
        count: the number of draws.

    Returns:
        A uint32 array of shape [count]. A rounding uses the upper bits of each state.

    Example:
        >>> states = jf.lfsr_states(jax.random.key(0), 1000)
        >>> states.dtype.name, len(set(states.tolist()))
        ('uint32', 1000)
    """
    if key is None:
        raise TypeError("key must be a JAX random key, such as jax.random.key(0); got None")
    return _lfsr_states(as_seed(key), check_integer("count", count, 0, 2**32))


@jax.jit(static_argnames="count")
def _lfsr_states(seed: Seed, count: int) -> Array:
    return backends.materialize(lambda: compute_lfsr_rows(seed, count)).ravel()[:count]


@jax.jit(static_argnames="rounding")
def round_to_float32(x: ExactInput, rounding: str = "nearest_even") -> Array:
    """Convert `x` to float32 with at most one rounding. Finite values stay finite."""
    head, tail = split_head_and_tail(x)
    if tail is None:
        return head
    return FP32.round(head, Cast(rounding, FP32.saturating_overflow, tail=tail))


def resolve_overflow(rule: str, format: Format) -> Overflow:
    """Return what an overflow rule, such as "auto", means for `format`."""
    nonfinite = math.inf if format.has_inf else math.nan if format.has_nan else format.max
    overflows = {
        "auto": Overflow(math.inf, math.inf) if format.has_inf else Overflow(format.max, math.nan),
        "saturate": Overflow(format.max, format.max),
        "nonfinite": Overflow(nonfinite, nonfinite),
    }
    return overflows[check_choice("overflow rule", rule, OVERFLOW_RULES)]


def apply_straight_through[Noise](
    kernel: Callable[[ExactInput, Noise], Array], x: ExactInput, noise: Noise
) -> Array:
    """Return `kernel(x, noise)`, with the identity as its derivative with respect to `x`."""
    if not isinstance(x, Array) or not jnp.issubdtype(x.dtype, jnp.floating):
        return kernel(x, noise)
    function = jax.custom_jvp(kernel)

    @function.defjvp
    def pass_tangent(
        primals: tuple[Array, Noise], tangents: tuple[Array, Noise]
    ) -> tuple[Array, Array]:
        result = function(*primals)
        return result, tangents[0].astype(result.dtype)

    return function(x, noise)


def _check_random_bits(
    random_bits: ArrayLike, rounding: Rounding | None, key: Array | None
) -> Array:
    if not isinstance(rounding, Stochastic) or rounding.bits is None or rounding.shared != 1:
        raise ValueError(
            "random_bits needs rounding=Stochastic(bits=N) with shared=1, to give their width; "
            f"got rounding={rounding!r}"
        )
    if key is not None:
        raise ValueError("random_bits and key are mutually exclusive; got both: pass only one")
    bits = random_bits if isinstance(random_bits, Array) else np.asarray(random_bits)
    if not jnp.issubdtype(bits.dtype, jnp.integer):
        raise TypeError(f"random_bits must be integers; got dtype {bits.dtype}")
    if isinstance(bits, np.ndarray):
        check_unsigned(f"random_bits of {rounding.bits} bits", bits, rounding.bits)
    return jnp.asarray(bits).astype(jnp.int32) & (2**rounding.bits - 1)


def _check_encodable(
    x: ArrayLike, format: Format, rounding: Rounding | None, overflow: str
) -> None:
    """Raise if a concrete `x` rounds to NaN, which `format` has no code for."""
    # A concrete array stays concrete here, even if a jitted function closes over it.
    with jax.ensure_compile_time_eval():
        exact = as_exact_input(x)
        if isinstance(exact, jax.core.Tracer) or not _gives_nan(exact, format, rounding, overflow):
            return
        is_nan = np.asarray(_gives_nan(exact, format, rounding, overflow, axis=()))
    index = np.argwhere(is_nan)[0].tolist()
    value = float(np.asarray(x)[*index])
    fix = "replace it, as with jnp.nan_to_num"
    fix += ", or pass overflow='saturate'" if math.isinf(value) and format.has_zero else ""
    raise ValueError(
        f"encode: x{index or ''} = {value} rounds to NaN, and {format.name} has no code for NaN: "
        f"{fix}"
    )


@jax.jit(static_argnames=("format", "rounding", "overflow", "axis"))
def _gives_nan(
    x: ExactInput,
    format: Format,
    rounding: Rounding | None,
    overflow: str,
    axis: tuple[int, ...] | None = None,
) -> Array:
    # Random bits only choose between two neighbouring values.
    rounding = None if isinstance(format.resolve_rounding(rounding), Stochastic) else rounding
    return jnp.isnan(_round(x, None, None, format, rounding, overflow)).any(axis)


def _create_cast(
    shape: tuple[int, ...],
    key: Array | None,
    noise: Array | None,
    format: Format,
    rounding: Rounding | None,
    overflow: str,
) -> Cast:
    rounding = format.resolve_rounding(rounding)
    if noise is None:
        noise = generate_random_bits(rounding, as_seed(key), shape)
    elif is_broadcastable(noise.shape, shape):
        noise = jnp.broadcast_to(noise, shape)
    else:
        raise ValueError(f"random_bits must broadcast to {shape}; got shape {noise.shape}")
    return Cast(rounding, resolve_overflow(overflow, format), noise)


@jax.jit(static_argnames=("format", "rounding", "overflow"))
def _round(
    x: ExactInput,
    key: Array | None,
    noise: Array | None,
    format: Format,
    rounding: Rounding | None,
    overflow: str,
) -> Array:
    cast = _create_cast(x.shape, key, noise, format, rounding, overflow)
    dtype = x.dtype if format.fits_in(x.dtype) else jnp.float32

    def round_exactly(x: ExactInput, noise: Array | None) -> Array:
        head, tail = split_head_and_tail(x)
        return f32.to_dtype(format.round(head, cast._replace(noise=noise, tail=tail)), dtype)

    return apply_straight_through(round_exactly, x, cast.noise)


@jax.jit(static_argnames=("format", "rounding", "overflow"))
def _encode(
    x: ExactInput,
    key: Array | None,
    noise: Array | None,
    format: Format,
    rounding: Rounding | None,
    overflow: str,
) -> Array:
    cast = _create_cast(x.shape, key, noise, format, rounding, overflow)
    head, tail = split_head_and_tail(x)
    return format.mask_codes(format.encode(head, cast._replace(tail=tail)))


@jax.jit(static_argnames=("format", "rounding", "overflow"))
def _encode_and_sum(
    x: ExactInput,
    key: Array | None,
    noise: Array | None,
    format: Format,
    rounding: Rounding | None,
    overflow: str,
) -> tuple[Array, Array]:
    # A CPU sums an input faster than an array that is computed from it.
    terms = x if x.dtype == jnp.float32 and isinstance(x, Array) else split_head_and_tail(x)[0]
    return _encode(x, key, noise, format, rounding, overflow), terms.sum()


@jax.jit(static_argnames=("format", "dtype"))
def _decode(codes: Array, format: Format, dtype: DTypeLike) -> Array:
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(dtype))
    if not format.fits_in(dtype):
        raise ValueError(
            f"decode never rounds, so dtype must represent every value of {format.name}; got "
            f"{dtype}: decode to float32, and round the result"
        )
    values = jnp.where(format.is_code(codes), format.decode_low_bits(codes), jnp.nan)
    return f32.to_dtype(values, dtype)
