"""`jfloat round`: parse numbers exactly, and round each of them once."""

import math
import re
import sys
from fractions import Fraction

import jax
import numpy as np

from jfloat import cast
from jfloat.cli.formats import parse_format, to_binary, to_decimal, to_hexadecimal
from jfloat.cli.terminal import create_table, exit_on_user_error, exit_with_error, print_table

_HEX_FLOAT = re.compile(
    r"(?P<sign>[+-]?)0x(?P<integer>\w*?)(\.(?P<fraction>\w*?))?(p(?P<exponent>[+-]?\d+))?"
)
_MAX_NUMBER_LENGTH = 2000


def run_round(
    texts: list[str],
    *,
    format_name: str,
    bias: int | None,
    rounding: str | None,
    overflow: str,
    seed: int,
) -> None:
    format, values = parse_format(format_name, bias), [_parse_number(text) for text in texts]
    x, key = np.array([_round_to_odd_float64(value) for value in values]), jax.random.key(seed)
    with exit_on_user_error():
        results = cast.round(x, format, rounding=rounding, overflow=overflow, key=key).tolist()
        # NaN has no code in some formats. Its row shows none, so any number can replace it.
        x = np.where(np.isnan(results) & (not format.has_nan), format.max, x)
        codes = cast.encode(x, format, rounding=rounding, overflow=overflow, key=key).tolist()
    table = create_table("value", "result", "code", "bits", "error", "relative")
    for text, value, result, code in zip(texts, values, results, codes, strict=True):
        code_cells = "-", "-"
        if format.has_nan or not math.isnan(result):
            code_cells = to_hexadecimal(code, format), to_binary(code, format)
        table.add_row(text, to_decimal(result), *code_cells, *_format_errors(value, result))
    print_table(table)


def _format_errors(value: Fraction | float, result: float) -> tuple[str, str]:
    """Return the absolute and the relative error, or "-" for one that is undefined."""
    if not math.isfinite(result) or (isinstance(value, float) and value != 0):
        return "-", "-"
    error = Fraction(result) - Fraction(value)
    return f"{float(error):.6g}", f"{float(error / abs(Fraction(value))):.3g}" if value else "-"


def _parse_number(text: str) -> Fraction | float:
    """Return the exact value. Zero, Inf, NaN and values clamped to float64's range are floats."""
    normalized = text.strip().lower().replace("\N{MINUS SIGN}", "-")
    if len(normalized) > _MAX_NUMBER_LENGTH:
        exit_with_error(
            f"VALUE must have at most {_MAX_NUMBER_LENGTH} characters; got {len(normalized)}"
        )
    hex_match = _HEX_FLOAT.fullmatch(normalized)
    try:
        nearest = float.fromhex(normalized) if hex_match else float(normalized)
    except OverflowError:
        nearest = -math.inf if normalized.startswith("-") else math.inf
    except ValueError:
        expected = "an option of round" if normalized.startswith("--") else "a number"
        exit_with_error(
            f"{text!r} is not {expected}: write numbers like -0.3, 1e-3, 0x1.8p3, inf or nan"
        )
    if "inf" in normalized or "nan" in normalized:
        return nearest
    if math.isinf(nearest):
        return math.copysign(sys.float_info.max, nearest)
    fraction_digits = (hex_match and hex_match["fraction"]) or ""
    digits = hex_match["integer"] + fraction_digits if hex_match else normalized.partition("e")[0]
    if abs(nearest) < sys.float_info.min:
        is_zero = not digits.strip("+-._0")
        return math.copysign(0.0 if is_zero else sys.float_info.min, nearest)
    if not hex_match:
        return Fraction(normalized)
    exponent = int(hex_match["exponent"] or 0) - 4 * len(fraction_digits)
    return int(hex_match["sign"] + digits, 16) * Fraction(2) ** exponent


def _round_to_odd_float64(value: Fraction | float) -> float:
    """Round to odd, so that rounding the result to a format is the same as rounding `value`."""
    nearest = float(value)
    if isinstance(value, float) or nearest == value or np.float64(nearest).view(np.int64) & 1:
        return nearest
    return math.nextafter(nearest, math.inf if value > nearest else -math.inf)
