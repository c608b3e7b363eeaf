"""The plots of a diagnosis."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from jfloat.matmuls import OPERANDS
from jfloat.quantization import HISTOGRAM_EXPONENTS, Quantizer

_TITLES = {
    "sqnr": "SQNR, dB",
    "underflow": "Rounded to zero, %",
    "saturated": "Saturated, %",
    "nonfinite": "NaN or Inf, %",
    "amax": "log2 of the largest magnitude",
}
_ROW_INCHES, _DPI = 0.24, 130
_MAX_LABEL_COUNT = 400  # More would make an image too tall to open.
_MARGIN_BINADES = 3


def draw_heat_map(
    values: np.ndarray, measured: np.ndarray, names: Sequence[str], metric: str
) -> Figure:
    """Plot `metric` by matmul and operand. Darker cells are worse, or for amax smaller."""
    if not np.any(measured):
        raise ValueError("no backward pass has measured any operand")
    is_fraction = metric not in ("sqnr", "amax")
    with np.errstate(divide="ignore"):
        values = 100 * values if is_fraction else np.log2(values) if metric == "amax" else values
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 1)
    low = low if metric == "amax" else min(low, 0)
    high = max(high, low + 1)
    color_values = np.nan_to_num(values, nan=high if is_fraction else low, posinf=high, neginf=low)
    colormap = colormaps["magma_r" if is_fraction else "magma"].with_extremes(bad="lightgrey")

    label_stride, width = math.ceil(len(names) / _MAX_LABEL_COUNT), 7 + 0.075 * max(map(len, names))
    figure = Figure(
        (width, 1.3 + _ROW_INCHES * max(len(names) / label_stride, 4)), _DPI, layout="constrained"
    )
    axes = figure.subplots()
    cells = np.ma.masked_where(~measured, color_values)
    image = axes.imshow(cells, colormap, vmin=low, vmax=high, aspect="auto", interpolation="none")
    axes.set_xticks(range(len(OPERANDS)), [name.replace("_", "\n") for name in OPERANDS])
    axes.set_yticks(range(0, len(names), label_stride), names[::label_stride], parse_math=False)
    axes.xaxis.tick_top()
    axes.set_title(_TITLES[metric])
    figure.colorbar(image, aspect=max(len(names) / label_stride, 10))
    for row, column in np.argwhere(measured).tolist() if label_stride == 1 else ():
        is_dark = sum(colormap(image.norm(color_values[row, column]))[:3]) < 1.6
        style = {"ha": "center", "va": "center", "size": 8, "color": "wk"[not is_dark]}
        axes.text(column, row, f"{values[row, column]:.1f}", style)
    return figure


def draw_histogram(
    fractions: np.ndarray, quantizer: Quantizer | None, scales: np.ndarray, title: str
) -> Figure:
    """Plot the fraction of elements in each binade, over the scaled range of `quantizer`."""
    figure = Figure((8, 4), _DPI, layout="constrained")
    axes, exponents = figure.subplots(), np.array(HISTOGRAM_EXPONENTS)
    occupied = exponents[fractions > 0]
    edges = [occupied.min(), occupied.max() + 1] if occupied.size else [0]
    if quantizer is not None and (scales > 0).all():
        format = quantizer.format
        subnormal, normal, maximum = np.log2(
            [format.smallest_subnormal, format.smallest_normal, format.max]
        )
        min_scale, max_scale = np.log2(scales)
        suffix = ", under the largest scale" if min_scale < max_scale else ""
        spans = [
            (
                normal + max_scale,
                maximum + max_scale,
                0.4,
                f"range of {quantizer.short_name}{suffix}",
            ),
            (subnormal + max_scale, normal + max_scale, 0.22, "its subnormals"),
            (subnormal + min_scale, subnormal + max_scale, 0.08, "reached under smaller scales"),
        ]
        for start, end, alpha, label in spans:
            if start < end:
                axes.axvspan(start, end, color="C2", alpha=alpha, linewidth=0, label=label)
        edges += [subnormal + max_scale, maximum + max_scale] if format.has_narrow_range else []
    label = f"the {fractions.sum():.1%} of elements that are finite and not zero"
    axes.bar(exponents, 100 * fractions, 1, align="edge", edgecolor="w", linewidth=0.4, label=label)
    axes.set(xlim=(min(edges) - _MARGIN_BINADES, max(edges) + _MARGIN_BINADES))
    axes.set(xlabel="log2 of the magnitude, before quantizing", ylabel="% of the elements")
    axes.set_title(title, parse_math=False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=9)
    return figure
