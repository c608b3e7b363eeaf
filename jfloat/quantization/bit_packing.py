"""Codes of any width as bytes: a bit stream along one axis, with the first code in the lowest bits.

Each row starts on a new byte. Codes of 8, 16 and 32 bits are stored unchanged. A *period* is the
smallest number of codes that fills whole bytes: two of 4 bits, or four of 6 bits.
"""

import functools
import math
import operator

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jfloat.formats import Format
from jfloat.tiling import Shape, merge_axis, split_axis

_WORD_WIDTHS = (8, 16, 32)


def get_packed_dtype(format: Format) -> np.dtype:
    """Return the dtype of packed codes."""
    return format.code_dtype if format.bits in _WORD_WIDTHS else np.dtype(np.uint8)


def get_packed_length(format: Format, code_count: int) -> int:
    """Return the length of a packed row of `code_count` codes."""
    return code_count if format.bits in _WORD_WIDTHS else -(-code_count * format.bits // 8)


def get_period(format: Format) -> int:
    """Return the number of codes in a period."""
    return 8 // math.gcd(format.bits, 8)


def pack_codes(codes: Array, format: Format, axis: int) -> Array:
    """Pack `codes` along `axis`."""
    if format.bits in _WORD_WIDTHS:
        return codes
    words = _deinterleave(codes, get_period(format), axis)
    offsets = np.arange(0, get_period(format) * format.bits, 8, dtype=np.uint32)
    columns = [_read_bits(words, format.bits, offset).astype(jnp.uint8) for offset in offsets]
    length = get_packed_length(format, codes.shape[axis])
    return merge_axis(jnp.stack(columns, axis + 1), axis, length)


def unpack_codes(packed: Array, format: Format, axis: int) -> Array:
    """Return integers whose low bits are the codes, with `axis` split into [periods, period]."""
    if format.bits in _WORD_WIDTHS:
        return jnp.expand_dims(packed, axis + 1)
    words = _deinterleave(packed, get_period(format) * format.bits // 8, axis)
    shape = [get_period(format) if i == axis + 1 else 1 for i in range(packed.ndim + 1)]
    offsets = lax.broadcasted_iota(jnp.uint32, shape, axis + 1) * format.bits
    return _read_bits([jnp.expand_dims(word, axis + 1) for word in words], 8, offsets)


def pad_packed_codes(packed: Array, format: Format, axis: int, unpacked_shape: Shape) -> Array:
    """Append zeros to `packed`, so that `unpack_codes` returns `unpacked_shape`."""
    row_length = get_packed_length(format, math.prod(unpacked_shape[axis : axis + 2]))
    shape = *unpacked_shape[:axis], row_length, *unpacked_shape[axis + 2 :]
    return jnp.pad(packed, [(0, end - n) for end, n in zip(shape, packed.shape, strict=True)])


def _deinterleave(stream: Array, word_count: int, axis: int) -> list[Array]:
    """Return the first word of every period, then the second, and so on, as uint32."""
    words = jnp.unstack(split_axis(stream, axis, word_count), axis=axis + 1)
    return [word.astype(jnp.uint32) for word in words]


def _read_bits(words: list[Array], word_width: int, offset: Array | np.uint32) -> Array:
    """Concatenate `words` of `word_width` bits, and return the 32 bits that start at `offset`."""
    by_start = {index * word_width: word for index, word in enumerate(words)}
    if len(words) * word_width <= 32:
        return (
            functools.reduce(operator.or_, (w << start for start, w in by_start.items())) >> offset
        )
    # In XLA a shift by 32 or more gives zero, which includes a negative count that wrapped around.
    offset = jnp.asarray(offset)
    shifted = ((w << (start - offset)) | (w >> (offset - start)) for start, w in by_start.items())
    return functools.reduce(operator.or_, shifted)
