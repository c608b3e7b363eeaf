"""From a key to the random bits of each element.

The default source is a counter-based hash, which fuses into the kernel that uses it. Threefry costs
ten times as much as the rounding, and compiles to a loop for each key that it splits.
"""

import functools
import math
from typing import overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jfloat.rounding.modes import Rounding, Stochastic

type Seed = tuple[Array, Array]
"""Two uint32 scalars that identify a stream of random bits."""

_GOLDEN_RATIO = np.uint32(0x9E37_79B9)
_MURMUR3_MULTIPLIERS = np.uint32(0x85EB_CA6B), np.uint32(0xC2B2_AE35)
_MIN_ROW_LENGTH = 32
_MAX_TABLE_LENGTH = 2**14

_LFSR_TAPS = np.uint32(0x8020_0003)  # x^32 + x^22 + x^2 + x + 1, which has the maximal period.
_LFSR_WIDTH = 32  # Also the number of clocks between draws, so that no bit is used twice.
_BIT_INDICES = np.arange(_LFSR_WIDTH, dtype=np.uint32)

_MISSING_KEY_MESSAGE = "stochastic rounding needs a key: pass key=jax.random.key(...)"


def _mix_bits(word: Array) -> Array:
    """MurmurHash3's finalizer: a bijection in which each input bit affects every output bit."""
    word = (word ^ (word >> 16)) * _MURMUR3_MULTIPLIERS[0]
    word = (word ^ (word >> 13)) * _MURMUR3_MULTIPLIERS[1]
    return word ^ (word >> 16)


@overload
def fold_in(seed: Seed, index: Array | int) -> Seed: ...
@overload
def fold_in(seed: None, index: Array | int) -> None: ...
def fold_in(seed: Seed | None, index: Array | int) -> Seed | None:
    """Derive the seed of an independent stream for each `index`. `None` stays `None`."""
    return None if seed is None else _fold_in(seed, index)


@jax.jit
def _fold_in(seed: Seed, index: Array | int) -> Seed:
    first = _mix_bits(seed[0] + _GOLDEN_RATIO + jnp.asarray(index).astype(jnp.uint32))
    second = _mix_bits(seed[1] ^ first)
    return second, first + second * _GOLDEN_RATIO


@overload
def as_seed(key: Array) -> Seed: ...
@overload
def as_seed(key: None) -> None: ...
def as_seed(key: Array | None) -> Seed | None:
    """Convert one JAX random key, typed or raw, to a seed. `None` stays `None`."""
    if key is None:
        return None
    dtype = getattr(key, "dtype", None)
    is_typed = dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
    if not (is_typed and key.ndim == 0) and not (dtype == np.uint32 and key.shape in ((2,), (4,))):
        actual = repr(key) if dtype is None else f"an array of {dtype} with shape {key.shape}"
        raise TypeError(f"key must be one JAX random key, such as jax.random.key(0); got {actual}")
    words = jax.random.key_data(key) if is_typed else key
    return functools.reduce(_fold_in, words, (jnp.uint32(0), jnp.uint32(0)))


def require_seed(rounding: Rounding, key: Array | None) -> Seed:
    """Convert `key` to a seed. A deterministic `rounding` without a key gets a constant one."""
    if key is None and isinstance(rounding, Stochastic):
        raise ValueError(_MISSING_KEY_MESSAGE)
    return (jnp.uint32(0), jnp.uint32(0)) if key is None else as_seed(key)


def generate_random_bits(
    rounding: Rounding, seed: Seed | None, shape: tuple[int, ...]
) -> Array | None:
    """Return int32s of `rounding.width` random bits, or `None` if `rounding` is deterministic."""
    if not isinstance(rounding, Stochastic):
        return None
    if seed is None:
        raise ValueError(_MISSING_KEY_MESSAGE)
    if (size := math.prod(shape)) > 2**32:
        raise ValueError(
            f"stochastic rounding takes at most 2^32 elements for each key; got {size}: split the "
            "array and the key"
        )
    generate_words = _generate_hash_words if rounding.source == "hash" else _generate_lfsr_words
    # The upper bits of the hash's final multiplication are the best mixed.
    words = generate_words(seed, shape, rounding.shared)
    return (words >> (32 - rounding.width)).astype(jnp.int32).reshape(shape)


def _generate_hash_words(seed: Seed, shape: tuple[int, ...], shared: int) -> Array:
    size, row_length = math.prod(shape), shape[-1] if shape else 1
    if row_length < _MIN_ROW_LENGTH or row_length % shared:
        row_length = max(size, 1)
    # Each row's seed serves as a random mask and a random odd multiplier.
    row_indices = lax.broadcasted_iota(np.uint32, (size // row_length, 1), 0)
    mask, multiplier = fold_in(seed, row_indices)
    return (mask ^ _hash_columns(row_length, shared)) * (multiplier | 1)


def _hash_columns(row_length: int, shared: int) -> Array | np.ndarray:
    """Return a distinct word for each draw of a row. A short row's words are a constant table."""
    xp = np if row_length <= _MAX_TABLE_LENGTH else jnp
    word = xp.arange(row_length, dtype=np.uint32)[None] // np.uint32(shared) * _GOLDEN_RATIO
    word = (word ^ (word >> 16)) * _MURMUR3_MULTIPLIERS[0]
    return word ^ (word >> 13)


def _generate_lfsr_words(seed: Seed, shape: tuple[int, ...], shared: int) -> Array:
    size = math.prod(shape)
    count = -(-size // shared)
    states = compute_lfsr_rows(seed, count).ravel()[:count]
    return jnp.repeat(states, min(shared, size))[:size]


def compute_lfsr_rows(seed: Seed, count: int) -> Array:
    """Return a matrix of the register's first `count` states or more, in row-major order.

    They are computed in parallel, by a jump to the start of each row and then to each column.
    A clock is linear over GF(2), so a later state is the XOR of what each set bit would become. A
    *jump* is those 32 words.
    """
    initial_state = jnp.maximum(seed[0], 1)  # Zero is a fixed point of the register.
    column_count = 1 << math.isqrt(count).bit_length()
    row_jumps = _compute_jumps(-(-count // column_count), column_count)
    row_starts = _apply_jumps(row_jumps, initial_state[None])[0]
    return _apply_jumps(_compute_jumps(column_count, 1), row_starts)


def _apply_jumps(jumps: np.ndarray, states: Array) -> Array:
    """Apply each of [32, n] `jumps` to each of [m] `states`, giving [m, n] states."""
    masks = -((states[None, :] >> _BIT_INDICES[:, None]) & 1)
    return jnp.bitwise_xor.reduce(masks[:, :, None] & jumps[:, None, :])


@functools.lru_cache(maxsize=32)
def _compute_jumps(jump_count: int, draw_stride: int) -> np.ndarray:
    """Return the [32, jump_count] jumps over 0, 1, 2, ... times `draw_stride`, a power of two."""
    stride = np.uint32(1) << _BIT_INDICES
    jumps = stride[:, None]
    for _ in range(_LFSR_WIDTH):
        stride = (stride >> 1) ^ (stride & 1) * _LFSR_TAPS
    for _ in range(draw_stride.bit_length() - 1):
        stride = _compose_jumps(stride, stride)
    while jumps.shape[1] < jump_count:
        jumps = np.hstack([jumps, _compose_jumps(stride, jumps)])
        stride = _compose_jumps(stride, stride)
    return jumps[:, :jump_count]


def _compose_jumps(jump: np.ndarray, words: np.ndarray) -> np.ndarray:
    terms = ((words >> bit & 1) * jump[bit] for bit in _BIT_INDICES)
    return functools.reduce(np.bitwise_xor, terms)
