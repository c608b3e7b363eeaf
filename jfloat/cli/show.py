"""`jfloat show`: the codes and values of one format, and a plot of its rounding error."""

import math
from pathlib import Path

import numpy as np
import typer
lazy from matplotlib.figure import Figure

from jfloat import cast, validation
from jfloat.checkpoint import open_atomic
from jfloat.cli.formats import (
    describe_specials,
    parse_format,
    to_binary,
    to_decimal,
    to_hexadecimal,
)
from jfloat.cli.terminal import create_table, exit_on_user_error, print_table
from jfloat.formats import AetherFormat, FloatFormat, Format

_MAX_LISTED_BITS = 8
_IMAGE_TYPES = "png", "pdf", "svg", "svgz", "eps", "ps", "jpg", "jpeg", "tif", "tiff", "webp", "gif"
_SAMPLE_COUNT = 200_000
_PIXEL_COLUMNS = 2000
# Values whose ratio is at most this are distinguishable on a linear axis.
_MAX_LINEAR_RATIO = 130


def run_show(name: str, bias: int | None, plot_path: Path | None) -> None:
    format = parse_format(name, bias)
    if plot_path is not None:
        with exit_on_user_error():
            image_type = validation.check_choice(
                "image type", plot_path.suffix[1:] or "png", _IMAGE_TYPES
            )
            with open_atomic([plot_path]) as (file,):
                _plot_values(format).savefig(file, format=image_type)
    dtype = cast.find_dtype(format)
    names = [name.lower()] if bias is None else []
    names += [format.name] if dtype is None else [format.name, dtype.name]
    bias_text = f", bias {format.bias}" if isinstance(format, FloatFormat | AetherFormat) else ""
    typer.echo(
        f"{' = '.join(dict.fromkeys(names))}: {format.bits} bits, precision {format.precision}"
        f"{bias_text}, specials: {describe_specials(format)}"
    )
    if format.bits <= _MAX_LISTED_BITS:
        _print_all_codes(format)
    else:
        _print_summary(format)
    if plot_path is not None:
        typer.echo(f"Saved {plot_path}")


def _print_all_codes(format: Format) -> None:
    table = create_table("code", "bits", *format.split_fields(0), "value")
    for code, value in enumerate(format.values().tolist()):
        fields = (bits or "-" for bits in format.split_fields(code).values())
        codes = to_hexadecimal(code, format), to_binary(code, format)
        table.add_row(*codes, *fields, to_decimal(value))
    print_table(table)
    if isinstance(format, AetherFormat):
        typer.echo("A negative code is complemented. The fields shown are those of its magnitude.")


def _print_summary(format: Format) -> None:
    if fields := format.split_fields(0):
        typer.echo("Bits: " + ", ".join(f"{name} {len(bits)}" for name, bits in fields.items()))
    inputs = {"min": format.min, "zero": 0, "smallest": format.smallest_subnormal}
    inputs |= {"smallest normal": format.smallest_normal, "one": 1, "max": format.max}
    if not format.has_zero:
        del inputs["zero"]
    inputs |= {"Inf": math.inf} if format.has_inf else {}
    inputs |= {"NaN": math.nan} if format.has_nan else {}
    codes = cast.encode(np.array(list(inputs.values()), np.float32), format)
    values = cast.decode(codes, format).tolist()
    table = create_table("", "code", "value")
    for (label, expected), code, value in zip(inputs.items(), codes.tolist(), values, strict=True):
        is_representable = to_decimal(value) == to_decimal(expected)
        if is_representable:
            table.add_row(label, to_hexadecimal(code, format), to_decimal(value))
    print_table(table)


def _plot_values(format: Format) -> Figure:
    """Plot the values on a number line, above the relative error of rounding to nearest."""
    smallest, largest = format.smallest_subnormal, max(format.max, -format.min)
    is_linear = largest <= _MAX_LINEAR_RATIO * smallest
    if is_linear:
        x = np.linspace(min(format.min, 0) - largest / 6, format.max + largest / 6, _SAMPLE_COUNT)
    else:
        end = min(largest * 2, float(np.finfo(np.float32).max))
        x = np.geomspace(smallest / 4, end, _SAMPLE_COUNT)
    rounded = np.asarray(cast.round(x, format, overflow="saturate"), np.float64)
    values = np.unique(rounded[np.isfinite(rounded) & (is_linear | (rounded > 0))])

    figure = Figure(figsize=(10, 4.4), dpi=130, layout="constrained")
    value_axes, error_axes = figure.subplots(2, sharex=True, height_ratios=(1, 4))
    value_axes.vlines(values, 0, 1, linewidth=1.2 if values.size <= 32 else 0.5)
    title = f"The {'' if is_linear else 'positive '}values of {format.name}"
    value_axes.set(yticks=[], title=title)
    # A wide format has more values than the plot has pixels, so each column shows its maximum.
    errors = np.abs((rounded - x) / x).reshape(_PIXEL_COLUMNS, -1).max(1)
    error_axes.plot(x.reshape(_PIXEL_COLUMNS, -1).mean(1), errors, linewidth=0.8)
    min_error = 2.0 ** -(min(format.precision, format.bits) + 4)
    error_axes.set(yscale="log", ylim=(min_error, 2), xlim=(x[0], x[-1]), xlabel="x")
    error_axes.set(xscale="linear" if is_linear else "log", ylabel="relative error, to nearest")
    error_axes.grid(alpha=0.3)
    return figure
