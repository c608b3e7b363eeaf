"""The names of formats."""

import functools
import re
from collections.abc import Callable

import numpy as np
from jax.typing import DTypeLike

from jfloat.formats.aether import AetherFormat
from jfloat.formats.base import Format
from jfloat.formats.binary_float import FloatFormat, Specials
from jfloat.formats.hifloat import HiFloat8
from jfloat.formats.integer import IntFormat
from jfloat.formats.table import NF4_VALUES, CodebookFormat
from jfloat.validation import check_integer, create_unknown_name_error

type FormatLike = Format | DTypeLike

_WIDTHS = [(4, 3), (5, 2), (3, 2), (2, 3), (2, 1), (3, 0), (1, 2), (0, 3)]
_WIDTHS += [(8, 7), (5, 10), (8, 10), (8, 23)]
_FORMATS = [
    *(FloatFormat(*widths) for widths in _WIDTHS),
    FloatFormat(8, 0, signed=False, zero=False),
    *(AetherFormat(4, 3), AetherFormat(7, 8), HiFloat8(), CodebookFormat(np.array(NF4_VALUES))),
    *(IntFormat(bits, signed) for bits in (8, 4) for signed in (True, False)),
]
PRESETS = frozendict({format.name: format for format in _FORMATS})
FP32, E8M0 = PRESETS["fp32"], PRESETS["e8m0"]

DTYPES = frozendict(
    {
        "float32": PRESETS["fp32"],
        "float16": PRESETS["fp16"],
        "bfloat16": PRESETS["bf16"],
        "float8_e3m4": FloatFormat(3, 4),
        "float8_e4m3": FloatFormat(4, 3, specials="ieee"),
        "float8_e4m3fn": PRESETS["e4m3"],
        "float8_e4m3fnuz": FloatFormat(4, 3, 8, specials="fnuz"),
        "float8_e4m3b11fnuz": FloatFormat(4, 3, 11, specials="fnuz"),
        "float8_e5m2": PRESETS["e5m2"],
        "float8_e5m2fnuz": FloatFormat(5, 2, 16, specials="fnuz"),
        "float8_e5m3fnu": FloatFormat(5, 3, signed=False),
        "float8_e8m0fnu": PRESETS["e8m0"],
        "float6_e2m3fn": PRESETS["e2m3"],
        "float6_e3m2fn": PRESETS["e3m2"],
        "float4_e2m1fn": PRESETS["e2m1"],
    }
    | {f.name: f for f in (IntFormat(n, s) for n in (1, 2, 4, 8, 16) for s in (True, False))}
)
"""The formats of NumPy's and ml_dtypes' dtypes, by dtype name."""


def _parse_binary_float(match: re.Match[str]) -> Format:
    specials = match["named"] or (
        match["nans"] and Specials(int(match["nans"]), bool(match["inf"]), not match["uz"])
    )
    return FloatFormat(
        *_parse_widths_and_bias(match),
        specials=specials,
        signed=not match["unsigned"],
        subnormals=not match["nosub"],
        zero=not match["nozero"],
    )


def _parse_widths_and_bias(match: re.Match[str]) -> tuple[int, int, int | None]:
    return int(match["e"]), int(match["m"]), None if match["bias"] is None else int(match["bias"])


def _parse_p3109(match: re.Match[str]) -> Format:
    """Parse a format of the IEEE P3109 draft, which has one zero and one NaN."""
    bits, signed = int(match["bits"]), match["sign"] == "s"
    precision = check_integer(f"the precision of {match[0]}", int(match["precision"]), 1, bits)
    exponent_bits = bits - precision + (not signed)
    if exponent_bits > 8:
        raise ValueError(
            f"a format must fit in float32, with at most 8 exponent bits; got {match[0]}, with "
            f"{exponent_bits}: increase its precision"
        )
    specials = Specials(nans=int(not signed), inf=match["domain"] == "e", negative_zero=not signed)
    bias = 2**exponent_bits // 2
    return FloatFormat(exponent_bits, precision - 1, bias, specials=specials, signed=signed)


def _parse_integer(match: re.Match[str]) -> Format:
    divisor = int(match["divisor"] or 1)
    if divisor.bit_count() != 1:
        raise ValueError(
            f"the divisor of a fixed-point format must be a power of two; got {match[0]}"
        )
    fraction_bits = divisor.bit_length() - 1
    return IntFormat(int(match["bits"]), not match["unsigned"], fraction_bits=fraction_bits)


_EXMY = r"e(?P<e>\d{1,2})m(?P<m>\d{1,2})(b(?P<bias>-?\d{1,4}))?"
_SPECIALS = r"_(?P<named>ieee|fn|fnuz|none)|_nan(?P<nans>\d{1,10})(?P<inf>inf)?(?P<uz>uz)?"
_BINARY_FLOAT = rf"(?P<unsigned>u)?{_EXMY}({_SPECIALS})?((?P<nosub>_nosub)|(?P<nozero>_nozero))?"
_PARSERS: dict[str, Callable[[re.Match[str]], Format]] = {
    _BINARY_FLOAT: _parse_binary_float,
    r"binary(?P<bits>\d{1,2})p(?P<precision>\d{1,2})(?P<sign>[su])(?P<domain>[ef])": _parse_p3109,
    rf"af_{_EXMY}": lambda match: AetherFormat(*_parse_widths_and_bias(match)),
    r"(?P<unsigned>u)?int(?P<bits>\d{1,3})(/(?P<divisor>\d{1,10}))?": _parse_integer,
}
# These take precedence over the grammar of `_PARSERS`, which would give other formats.
_VENDOR_FORMATS = {
    "ue8m0": E8M0,
    "e4m3_fnuz": DTYPES["float8_e4m3fnuz"],
    "e5m2_fnuz": DTYPES["float8_e5m2fnuz"],
}
_FORMATS_BY_NAME = {**PRESETS, **DTYPES, **_VENDOR_FORMATS}
_AMBIGUOUS_NAMES = {"fp8": "e4m3 or e5m2", "fp6": "e2m3 or e3m2", "fp4": "e2m1, e3m0, e1m2 or e0m3"}


def is_format_name(name: str) -> bool:
    """Return whether a lower-case `name` has the syntax of a format's name."""
    return (
        name in _FORMATS_BY_NAME
        or name in _AMBIGUOUS_NAMES
        or any(re.fullmatch(pattern, name) for pattern in _PARSERS)
    )


def as_format(format: FormatLike) -> Format:
    """Convert a name or a dtype to a format.

    Args:
        format: a name such as "e4m3" or "af8" in any letter case, an ml_dtypes or `jax.numpy`
            dtype, or a `Format`.

    Returns:
        The `Format`.

    Example:
        >>> jf.as_format(jnp.float8_e4m3fn), jf.as_format("INT4").max
        (<FloatFormat e4m3>, 7.0)
    """
    if isinstance(format, Format):
        return format
    if isinstance(format, str):
        return _parse_name(format)
    if isinstance(format, type | np.dtype) and np.dtype(format) != object:
        return _parse_name(np.dtype(format).name)
    raise TypeError(
        f"format must be a name such as 'e4m3', a dtype or a jfloat.Format; got {format!r}"
    )


@functools.lru_cache
def _parse_name(name: str) -> Format:
    lower_name = name.lower()
    if lower_name in _FORMATS_BY_NAME:
        return _FORMATS_BY_NAME[lower_name]
    for pattern, parse in _PARSERS.items():
        if match := re.fullmatch(pattern, lower_name):
            return parse(match)
    if lower_name in _AMBIGUOUS_NAMES:
        raise ValueError(f"{name} is ambiguous: choose {_AMBIGUOUS_NAMES[lower_name]}")
    if lower_name.startswith(("mx", "nvfp")):
        raise ValueError(
            f"{name} has scales, so it is a quantizer and not a format: pass its element format, "
            "such as e2m1, or use jfloat.fake_quantize"
        )
    if lower_name in ("float64", "fp64") or "complex" in lower_name:
        raise ValueError(f"a format's values must be real and fit in float32; got {name}")
    choices = [*_FORMATS_BY_NAME, "binary8p4se", "binary8p3se"]
    raise create_unknown_name_error("format", name, choices, ", or any eXmY or intN")
