"""Validation of the arguments that users pass."""

import difflib
import numbers
from collections.abc import Collection

import numpy as np


def create_unknown_name_error(
    kind: str, name: object, choices: Collection[str], hint: str = ""
) -> ValueError:
    """Create the error for a `name` that is not in `choices`, with the closest matches."""
    if matches := difflib.get_close_matches(str(name).lower(), choices, n=3):
        return ValueError(f"unknown {kind} {name!r}; did you mean {' or '.join(matches)}?")
    return ValueError(f"unknown {kind} {name!r}; choose from {', '.join(choices)}{hint}")


def check_choice(parameter: str, name: object, choices: Collection[str]) -> str:
    """Return the entry of `choices` that equals `name`, ignoring case."""
    for choice in choices:
        if isinstance(name, str) and name.lower() == choice.lower():
            return choice
    raise create_unknown_name_error(parameter, name, choices)


def check_integer(parameter: str, value: object, minimum: int, maximum: int) -> int:
    """Return `value` as a Python integer from `minimum` to `maximum`, inclusive."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{parameter} must be an integer; got {value!r}")
    if not minimum <= int(value) <= maximum:
        raise ValueError(f"{parameter} must be from {minimum} to {maximum}; got {value}")
    return int(value)


def check_boolean(parameter: str, value: object) -> bool:
    """Return `value` as a Python boolean."""
    if value not in (True, False):
        raise TypeError(f"{parameter} must be True or False; got {value!r}")
    return bool(value)


def check_unsigned(parameter: str, integers: np.ndarray, bit_count: int) -> None:
    """Raise unless every integer is an unsigned number of `bit_count` bits."""
    invalid = integers[(integers < 0) | (integers >= 2**bit_count)]
    if invalid.size:
        raise ValueError(f"{parameter} must be from 0 to {2**bit_count - 1}; got {invalid[0]}")


def is_broadcastable(shape: tuple[int, ...], target_shape: tuple[int, ...]) -> bool:
    """Return whether an array of `shape` broadcasts to `target_shape`."""
    lengths = zip(shape[::-1], target_shape[::-1], strict=False)
    return len(shape) <= len(target_shape) and all(n in (1, target) for n, target in lengths)


def init_fields(instance: object, **values: object) -> None:
    """Store validated arguments in a frozen dataclass, from its `__init__` or `__post_init__`."""
    for name, value in values.items():
        object.__setattr__(instance, name, value)
