"""The names of quantizers: a preset's, or FORMAT[:SCALING[:ROUNDING]]."""

import functools
import re
from dataclasses import replace
from typing import Any

import numpy as np

from jfloat import formats
from jfloat.formats import Format, as_format
from jfloat.quantization.name_syntax import is_format_name, parse_format_name, parse_numbers
from jfloat.quantization.quantizer import PRESETS, Quantizer
from jfloat.quantization.scaling import SCALE_RULES, Blocks, Delayed, PerChannel, PerTensor, Scaling
from jfloat.rounding import Rounding, Stochastic
from jfloat.validation import create_unknown_name_error

type QuantizerLike = Quantizer | str

_SCALINGS = {"unscaled": None, "tensor": PerTensor, "channel": PerChannel}
_DELAYED_PATTERN = re.compile(r"delayed(?P<history>\d{1,10})?")
_BLOCKS_PATTERN = re.compile(r"(?P<kind>block|mx)((?P<free>\d{1,10})x)?(?P<contracting>\d{1,10})")
_BLOCKS_FLAGS = {"tensor": "tensor_scale", "reciprocal": "reciprocal"}


def as_quantizer(quantizer: QuantizerLike) -> Quantizer:
    """Convert a name to a quantizer.

    Args:
        quantizer: a name such as "mxfp4", "e4m3" or "int8:channel" in any letter case, or a
            `Quantizer`.

    Returns:
        The `Quantizer`.

    Example:
        >>> jf.as_quantizer("int8:channel") == jf.Quantizer("int8", jf.PerChannel())
        True
    """
    if isinstance(quantizer, Quantizer):
        return quantizer
    if isinstance(quantizer, str):
        return _parse_name(quantizer)
    if isinstance(quantizer, Format | type | np.dtype):
        raise TypeError(
            f"a quantizer needs a scaling; got only the format {as_format(quantizer).name}: use "
            "Quantizer(format, scaling), with PerTensor(), PerChannel(), Blocks(32) or None"
        )
    raise TypeError(f"quantizer must be a name such as 'mxfp4' or a Quantizer; got {quantizer!r}")


def override_rounding(quantizer: QuantizerLike, rounding: Rounding | None) -> Quantizer:
    """Combine a function's `quantizer` and `rounding` arguments. `None` keeps the quantizer's."""
    original = as_quantizer(quantizer)
    original.check_stateless()
    if rounding is None:
        return original
    overridden = replace(original, rounding=rounding)
    if original.is_stochastic and overridden.rounding == Stochastic():
        return original
    is_default = original.rounding in (original.format.default_rounding, "nearest_float32")
    if not is_default and original != overridden:
        raise ValueError(
            f"the quantizer {original.name} has its own rounding, which conflicts with "
            f"rounding={rounding!r}: pass rounding=None to use the quantizer's"
        )
    return overridden


def is_quantizer_name(name: str) -> bool:
    """Return whether `name` starts with the name of a preset or a format."""
    prefix = name.lower().partition(":")[0]
    return prefix in PRESETS or is_format_name(prefix)


@functools.lru_cache
def _parse_name(name: str) -> Quantizer:
    if not is_quantizer_name(name):
        choices = {**PRESETS, **formats.PRESETS}
        raise create_unknown_name_error("quantizer", name, choices, ", or any eXmY")
    if name.lower() in PRESETS:
        return PRESETS[name.lower()]
    prefix, *suffixes = name.lower().split(":", 2)
    if not is_format_name(prefix):
        preset = PRESETS[prefix]
        assert preset.scaling is not None
        raise ValueError(
            f"{prefix} includes a scaling, so it takes no suffix; got {name!r}: start from "
            f"'{preset.format.name}:{preset.scaling.name}'"
        )
    format = parse_format_name(prefix)
    if suffixes:
        return Quantizer(format, _parse_scaling(suffixes[0]), *suffixes[1:])
    is_wide_float = isinstance(format, formats.FloatFormat) and format.bits >= 16
    is_aether = isinstance(format, formats.AetherFormat)
    is_unscaled = is_wide_float or is_aether or not format.has_narrow_range
    return Quantizer(format, None if is_unscaled else PerTensor())


def _parse_scaling(name: str) -> Scaling | None:
    kind, *options = name.split(",")
    blocks, delayed = _BLOCKS_PATTERN.fullmatch(kind), _DELAYED_PATTERN.fullmatch(kind)
    if not (blocks or delayed or kind in _SCALINGS):
        choices = [*_SCALINGS, "delayed", "block32", "block128x128", "mx32"]
        raise create_unknown_name_error("scaling", kind, choices)
    arguments: dict[str, Any] = {"scale_format": "e8m0"} if kind.startswith("mx") else {}
    for option in options:
        if not blocks and not (_SCALINGS.get(kind) and option.startswith("amax=")):
            expected = "only the option amax=" if _SCALINGS.get(kind) else "no options"
            raise ValueError(f"the scaling {kind} takes {expected}; got {option!r} in {name!r}")
        parameter, value = _parse_scaling_option(option)
        if parameter in arguments:
            raise ValueError(f"a scaling takes one {parameter}; got two in {name!r}")
        arguments[parameter] = value
    if blocks:
        size = int(blocks["free"] or 1), int(blocks["contracting"])
        return Blocks(size, arguments.pop("scale_format", "fp32"), **arguments)
    if delayed:
        return Delayed(int(delayed["history"])) if delayed["history"] else Delayed()
    constructor = _SCALINGS[kind]
    return constructor(**arguments) if constructor else None


def _parse_scaling_option(option: str) -> tuple[str, object]:
    """Return the parameter of a scaling that an option in a name sets, and its value."""
    parameter, separator, text = option.partition("=")
    if separator and parameter in ("amax", "min_amax"):
        return parameter, parse_numbers(parameter, text)
    if option in _BLOCKS_FLAGS:
        return _BLOCKS_FLAGS[option], True
    if option in SCALE_RULES:
        return "rule", option
    if is_format_name(option):
        return "scale_format", parse_format_name(option)
    choices = [*SCALE_RULES, *_BLOCKS_FLAGS, "amax=", "min_amax="]
    raise create_unknown_name_error("block option", option, choices, ", or a scale format")
