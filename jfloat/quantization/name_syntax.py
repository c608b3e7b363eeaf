"""The parts of a name that hold numbers: an amax, and the values of a codebook.

A list is in brackets with spaces between its entries, as in `[[1.5] [2.0]]`. It therefore has none
of the commas, colons and semicolons at which a name is split.
"""

import contextlib
import json
import re

import numpy as np
from jax.typing import ArrayLike

from jfloat import formats
from jfloat.formats import CodebookFormat, Format

_CODEBOOK_PREFIX = "codebook["
_LONG_LIST_PATTERN = re.compile(r"\[[-+.\de \[\]]{40,}\]")


def format_numbers(numbers: float | tuple) -> str:
    """Return the shortest text that `parse_numbers` converts to the same float32 values."""
    if isinstance(numbers, tuple):
        return f"[{' '.join(map(format_numbers, numbers))}]"
    shortest = float(str(np.float32(numbers)))
    # Parsing rounds twice, to float64 and then to float32, which changes a few shortest decimals.
    return repr(shortest if np.float32(shortest) == numbers else numbers)


def parse_numbers(parameter: str, text: str) -> ArrayLike:
    """Parse a number, or a list of numbers or of lists of one length."""
    with contextlib.suppress(ValueError, OverflowError, RecursionError):
        if text.startswith("["):
            if re.fullmatch(r"[-+.\de \[\]]+", text):
                return np.array(json.loads(",".join(text.split())), np.float64)
        else:
            return float(text)
    raise ValueError(
        f"{parameter} must be a number such as 1e-4, or a list such as [[1.5] [2]]; got {text!r}"
    )


def abbreviate_name(name: str) -> str:
    """Replace each long list in `name` with `[...]`."""
    return _LONG_LIST_PATTERN.sub("[...]", name)


def get_format_name(format: Format) -> str:
    """Return the name of `format`, with the values of a codebook that is not a preset."""
    if type(format) is CodebookFormat and format not in formats.PRESETS.values():
        return f"codebook{format_numbers(format.entries)}"
    return format.name


def is_format_name(name: str) -> bool:
    """Return whether a lower-case `name` has the syntax of a result of `get_format_name`."""
    return name.startswith(_CODEBOOK_PREFIX) or formats.is_format_name(name)


def parse_format_name(name: str) -> Format:
    """Return the format whose `get_format_name` is the lower-case `name`."""
    if name.startswith(_CODEBOOK_PREFIX):
        return CodebookFormat(parse_numbers("a codebook's values", name.removeprefix("codebook")))
    return formats.as_format(name)
