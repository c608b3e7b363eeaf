"""`jfloat formats`, and how `show` and `round` also parse a format and print its values."""

import math
from dataclasses import replace

import typer

from jfloat.cli.terminal import create_table, exit_on_user_error, exit_with_error, print_table
from jfloat.formats import PRESETS, AetherFormat, FloatFormat, Format, UlpFormat, as_format


def run_formats() -> None:
    table = create_table("name", "bits", "precision", "min", "max", "smallest", "specials")
    for name, format in PRESETS.items():
        limits = (f"{limit:.5g}" for limit in (format.min, format.max, format.smallest_subnormal))
        specials = describe_specials(format)
        table.add_row(name, str(format.bits), str(format.precision), *limits, specials)
    print_table(table)
    typer.echo(
        "Precision is in significant bits, and smallest is the smallest positive value.\n"
        "Other names: eXmY, intN, uintN, those of ml_dtypes, and P3109 names like binary8p4se."
    )


def describe_specials(format: Format) -> str:
    has_two_zeros = isinstance(format, UlpFormat) and format.has_negative_zero and format.min < 0
    specials = {"Inf": format.has_inf, "NaN": format.has_nan, "-0": has_two_zeros}
    return " ".join(name for name, is_present in specials.items() if is_present) or "none"


def parse_format(name: str, bias: int | None) -> Format:
    with exit_on_user_error():
        format = as_format(name)
        if bias is None:
            return format
        if not isinstance(format, FloatFormat | AetherFormat):
            exit_with_error(
                f"--bias needs a binary float or AetherFloat; {format.name} has no bias"
            )
        return replace(format, bias=bias)


def to_decimal(value: float) -> str:
    """Return the shortest decimal that parses to exactly `value`. A zero has its sign."""
    if value == 0:
        return "-0" if math.copysign(1, value) < 0 else "+0"
    return repr(float(value)).removesuffix(".0")


def to_hexadecimal(code: int, format: Format) -> str:
    return f"0x{code:0{math.ceil(format.bits / 4)}X}"


def to_binary(code: int, format: Format) -> str:
    return f"{code:0{format.bits}b}"
