"""Read text, and split its tokens into a training set and a validation set."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Self
lazy from pydoc_data.topics import topics

import numpy as np
from numpy.typing import ArrayLike

_MIN_TEXT_BYTES, _MAX_TEXT_BYTES = 1000, 2**31
BYTE_VOCAB_SIZE = 256
_MAX_BIGRAM_TOKENS = 2**24
_BIGRAM_PSEUDOCOUNT = 0.01


class TextError(ValueError):
    """A text cannot be used. The message is one line, to which the caller adds the text's name."""


def python_documentation() -> str:
    """Return the language reference that ships with Python, which is the default text.

    Returns:
        About half a megabyte of English text, without repeated paragraphs. It depends on the
        version of Python.

    Example:
        >>> "assert" in jf.lm.python_documentation()
        True
    """
    # Topics quote each other, which would leak the validation text into the training text.
    paragraphs = (paragraph for name in sorted(topics) for paragraph in topics[name].split("\n\n"))
    unique = {tuple(paragraph.split()): paragraph.strip("\n") for paragraph in paragraphs}
    return "\n\n".join(unique.values())


def read_text(path: str | os.PathLike[str]) -> str:
    r"""Read a UTF-8 text file.

    Args:
        path: a file of at most 2 GiB.

    Returns:
        The text, with "\n" line endings and no byte order mark.

    Raises:
        ValueError: if the file is unreadable, too large or not UTF-8 text.

    Example:
        >>> with open("text.txt", "wb") as file:
        ...     _ = file.write(b"first\r\nsecond")
        >>> jf.lm.read_text("text.txt")
        'first\nsecond'
    """
    path = Path(path)
    size_error = TextError(f"the file is larger than {_MAX_TEXT_BYTES >> 30} GiB: pass part of it")
    try:
        if path.stat().st_size > _MAX_TEXT_BYTES:
            raise size_error
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise TextError(str(error.strerror).lower()) from error
    except UnicodeDecodeError as error:
        byte = error.object[error.start]
        raise TextError(f"the file is not UTF-8 (byte {byte:#04x}): save it as UTF-8") from error
    if len(text) > _MAX_TEXT_BYTES:  # `stat` does not give the size of a pipe.
        raise size_error
    if "\0" in text:
        raise TextError("the file has NUL bytes, as UTF-16 and binary files do: save it as UTF-8")
    return text


def strip_trailing_whitespace(text: str) -> str:
    """Remove the whitespace that editors add to a file's end, and reject a blank text."""
    if not (text := text.rstrip()):
        raise TextError("the text is empty or blank")
    return text


def tokenize_bytes(text: str) -> np.ndarray:
    return np.frombuffer(text.encode(), np.uint8)


def validate_tokens(tokens: ArrayLike, vocab_size: int) -> np.ndarray:
    """Return `tokens` as an array. JAX would index the embedding out of range without an error."""
    array = np.asarray(tokens)
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise TypeError(
            f"`tokens` must be a one-dimensional array of integers; got {array.dtype} "
            f"{list(array.shape)}"
        )
    for token in array.min(initial=0), array.max(initial=0):
        if not 0 <= int(token) < vocab_size:
            raise ValueError(
                f"each token must be from 0 to {vocab_size - 1}; got {token}. Use the model's own "
                "tokenizer"
            )
    return array


class Corpus(NamedTuple):
    """The tokens that a `Trainer` trains and validates on.

    Args:
        train: a one-dimensional integer array of training tokens.
        validation: a one-dimensional integer array of held-out tokens.

    Returns:
        A named tuple. `Corpus.of` creates one from a text.

    Example:
        >>> corpus = jf.lm.Corpus.of("ab" * 500)
        >>> corpus.train.size, corpus.validation.size
        (900, 100)
    """

    train: np.ndarray
    validation: np.ndarray

    @classmethod
    def of(cls, text: str, tokenize: Callable[[str], np.ndarray] = tokenize_bytes) -> Self:
        """Tokenize `text`, by default as UTF-8 bytes, and hold out the last tenth."""
        text = strip_trailing_whitespace(text).lstrip()
        if (size := tokenize_bytes(text[:_MIN_TEXT_BYTES]).size) < _MIN_TEXT_BYTES:
            raise TextError(
                f"the text is too short: {size} bytes, and the minimum is {_MIN_TEXT_BYTES}"
            )
        tokens = tokenize(text)
        return cls(*np.split(tokens, [tokens.size - tokens.size // 10]))

    def check_tokens(self, context: int, vocab_size: int) -> None:
        """Raise unless each set has valid tokens, and enough of them for one window."""
        for set_name, tokens in ("training", self.train), ("validation", self.validation):
            if validate_tokens(tokens, vocab_size).size <= context:
                raise TextError(
                    f"the text is too short: its {set_name} set has {tokens.size} tokens, and a "
                    f"context of {context} needs {context + 1}"
                )

    def sample_train_batch(
        self, rng: np.random.Generator, batch_size: int, context: int
    ) -> np.ndarray:
        """Return [batch_size, context + 1] training tokens, from random offsets."""
        starts = rng.integers(0, self.train.size - context, batch_size)
        return _gather_windows(self.train, starts, context)

    def get_validation_batches(
        self, batch_size: int, context: int, max_batches: int = 128
    ) -> np.ndarray:
        """Return [batches, batch_size, context + 1] validation tokens, at evenly spaced offsets."""
        batch_count = np.clip(self.validation.size // (batch_size * context), 1, max_batches)
        last_start = self.validation.size - context - 1
        starts = np.linspace(0, last_start, batch_count * batch_size).astype(int)
        return _gather_windows(self.validation, starts.reshape(batch_count, batch_size), context)

    def compute_bigram_loss(self, batches: np.ndarray) -> float:
        """Return the loss on `batches`, in nats per byte, of a bigram model of the training set."""
        tokens, size = self.train[-_MAX_BIGRAM_TOKENS:].astype(int), BYTE_VOCAB_SIZE
        pair_counts = np.bincount(tokens[:-1] * size + tokens[1:], minlength=size**2)
        counts = pair_counts.reshape(size, size) + _BIGRAM_PSEUDOCOUNT
        probabilities = counts / counts.sum(1, keepdims=True)
        return float(-np.log(probabilities[batches[..., :-1], batches[..., 1:]]).mean())


def _gather_windows(tokens: np.ndarray, starts: np.ndarray, context: int) -> np.ndarray:
    return tokens[starts[..., None] + np.arange(context + 1)].astype(np.int32)
