"""Tokenize a long text in bounded memory, with the same result as in one call."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jfloat.lm.hf_tokenizer import Tokenizer

# In characters. A tokenizer allocates over a hundred bytes for each character of its input.
_CHUNK_LENGTH, _OVERLAP_LENGTH = 2**14, 2**10


class _Chunk(NamedTuple):
    """The tokens of `text[start:end]`, and the index in `text` at which each starts."""

    start: int
    end: int
    tokens: np.ndarray
    offsets: np.ndarray

    def find_tokens(self, start: int, end: int) -> np.ndarray:
        """Return the indices of the tokens that start in `text[start:end]`."""
        return np.flatnonzero((self.offsets >= start) & (self.offsets < end))


def tokenize_text(tokenizer: Tokenizer, text: str, limit: int | None) -> np.ndarray:
    """Return `tokenizer.encode(text).ids[:limit]` as int32."""
    if tokenizer.truncation or tokenizer.padding:
        raise ValueError(
            "`tokenizer` must not truncate or pad: call its no_truncation() and no_padding()"
        )
    arrays, token_count = [], 0
    for tokens in _generate_tokens(tokenizer, text):
        arrays.append(tokens)
        token_count += len(tokens)
        if limit is not None and token_count >= limit:
            break
    return np.concatenate(arrays)[:limit]


def _generate_tokens(tokenizer: Tokenizer, text: str) -> Iterator[np.ndarray]:
    """Yield the tokens of overlapping chunks, joined where both have the same tokens.

    A chunk's ends can split a word, and get a prefix space or special tokens. So the comparison
    uses only the middle half of the overlap.
    """

    def encode_chunk(start: int, length: int) -> _Chunk:
        encoding = tokenizer.encode(text[start : start + length])
        offsets = np.array([start + offset for offset, _ in encoding.offsets], np.int64)
        return _Chunk(start, start + length, np.array(encoding.ids, np.int32), offsets)

    chunk, next_index = encode_chunk(0, _CHUNK_LENGTH), 0
    while chunk.end < len(text):
        overlap_start = chunk.end - _OVERLAP_LENGTH
        middle = overlap_start + _OVERLAP_LENGTH // 4, chunk.end - _OVERLAP_LENGTH // 4
        # Starting at a token keeps the alignment of a run that is split into equal groups.
        start = chunk.offsets[chunk.find_tokens(overlap_start, middle[0])].min(
            initial=middle[0] - 1
        )
        following = encode_chunk(int(start), _CHUNK_LENGTH)
        if (join := _find_join(chunk, following, *middle)) is None:
            following = encode_chunk(chunk.start, 2 * (chunk.end - chunk.start))
            join = _find_join(chunk, following, *middle)
        if join is not None:
            yield chunk.tokens[next_index : join[0]]
            next_index = join[1]
        chunk = following
    yield chunk.tokens[next_index:]


def _find_join(first: _Chunk, second: _Chunk, start: int, end: int) -> tuple[int, int] | None:
    """If both chunks have the same tokens in `text[start:end]`, return the first one's indices."""
    indices, other_indices = first.find_tokens(start, end), second.find_tokens(start, end)
    is_same = (
        indices.size > 0
        and np.array_equal(first.tokens[indices], second.tokens[other_indices])
        and np.array_equal(first.offsets[indices], second.offsets[other_indices])
    )
    return (int(indices[0]), int(other_indices[0])) if is_same else None
