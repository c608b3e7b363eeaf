"""The names of accumulators: KIND[:OPTION,...]."""

import functools
import inspect
import re
from collections.abc import Callable

from jfloat.accumulators.aether import AetherMAC
from jfloat.accumulators.base import Accumulator
from jfloat.accumulators.exact import ExactAccumulator
from jfloat.accumulators.format import FormatAccumulator
from jfloat.accumulators.tensor_core import GPUS, TensorCore
from jfloat.cast import OVERFLOW_RULES
from jfloat.quantization import is_format_name, parse_format_name
from jfloat.rounding import MODES
from jfloat.validation import create_unknown_name_error

type AccumulatorLike = Accumulator | str

_CONSTRUCTORS: dict[str, Callable[..., Accumulator]] = {
    **{gpu: functools.partial(TensorCore, gpu) for gpu in GPUS},
    "core": TensorCore,
    "aether": AetherMAC,
    "exact": ExactAccumulator,
}
_KEYWORD_OPTIONS: dict[str, tuple[str, str | int]] = {
    **{mode: ("rounding", mode) for mode in (*MODES, "nearest", "nearest_float32")},
    **{rule: ("overflow", rule) for rule in OVERFLOW_RULES},
    "pairwise": ("pairwise", True),
}


def as_accumulator(accumulator: AccumulatorLike) -> Accumulator:
    """Convert a name to an accumulator.

    Args:
        accumulator: a name such as "h100", "h100:promote128", "bf16:pairwise" or "exact", or an
            accumulator.

    Returns:
        The accumulator.

    Example:
        >>> jf.as_accumulator("h100:promote128") == jf.TensorCore("h100", promote_every=128)
        True
    """
    if isinstance(accumulator, Accumulator):
        return accumulator
    if not isinstance(accumulator, str):
        raise TypeError(
            "accumulator must be a name such as 'h100', a TensorCore, an AetherMAC, a "
            f"FormatAccumulator or an ExactAccumulator; got {accumulator!r}"
        )
    kind, separator, options = accumulator.lower().partition(":")
    if kind not in _CONSTRUCTORS and not is_format_name(kind):
        raise create_unknown_name_error(
            "accumulator", kind, [*_CONSTRUCTORS, "fp16", "bf16"], ", or any format"
        )
    constructor = _CONSTRUCTORS.get(kind) or functools.partial(
        FormatAccumulator, parse_format_name(kind)
    )
    parameters, arguments = inspect.signature(constructor).parameters, {}
    # An option with "=" belongs to the stochastic rounding before it.
    for option in re.split(r"[,:](?!\w+=)", options) if separator else ():
        parameter, value = _parse_option(option)
        if parameter not in parameters or parameter in arguments:
            expected = ", ".join(parameters) + ", each at most once" if parameters else "no options"
            raise ValueError(
                f"{kind} takes {expected}; got {option!r} in {accumulator!r}: see the names in "
                "docs/accumulators.md"
            )
        arguments[parameter] = value
    try:
        return constructor(**arguments)
    except TypeError as error:
        raise ValueError(f"{accumulator!r} is not an accumulator: {error}") from None


def _parse_option(option: str) -> tuple[str, str | int]:
    if option.partition(",")[0] in MODES:
        return "rounding", option
    if option in _KEYWORD_OPTIONS:
        return _KEYWORD_OPTIONS[option]
    if match := re.fullmatch(r"([a-z_]+)(-?\d{1,10})", option):
        return "promote_every" if match[1] == "promote" else match[1], int(match[2])
    raise create_unknown_name_error("option", option, [*_KEYWORD_OPTIONS, "chunk64", "promote128"])
