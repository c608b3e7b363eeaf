"""`monitor` and `diagnose`: the metrics of each matmul's six operands."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
lazy from matplotlib.figure import Figure

from jfloat.formats import FormatLike
from jfloat.matmuls import OPERANDS, Recipe
from jfloat.quantization import HISTOGRAM_EXPONENTS, OperandStatistics, Quantizer
from jfloat.sharding import create_zeros_ref
from jfloat.transforms import (
    MonitorLayout,
    MonitorState,
    find_decisions,
    format_table,
    trace_call,
)
from jfloat.validation import check_choice, check_integer, create_unknown_name_error
lazy from jfloat.diagnostics.plots import draw_heat_map, draw_histogram

METRICS = ("sqnr", "underflow", "saturated", "nonfinite", "amax")
TABLE_HEADER = ("matmul", "operand", "quantizer", "SQNR, dB", *METRICS[1:])
_PRINTED_ROW_COUNT = 12


class DiagnosisRow(NamedTuple):
    """The metrics of one operand."""

    name: str
    operand: str
    quantizer: Quantizer | None
    sqnr: float
    underflow: float
    saturated: float
    nonfinite: float
    amax: float

    def format_cells(self) -> list[str]:
        """Return the text under each entry of `TABLE_HEADER`."""
        fractions = map(_format_percent, (self.underflow, self.saturated, self.nonfinite))
        quantizer = self.quantizer.short_name if self.quantizer else "none"
        return [
            self.name,
            self.operand,
            quantizer,
            f"{self.sqnr:.1f}",
            *fractions,
            f"{self.amax:.2g}",
        ]


def _format_percent(fraction: float) -> str:
    return "0" if fraction == 0 else "<0.1%" if fraction < 0.001 else f"{fraction:.1%}"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis:
    """A pytree of arrays, each with a row for each of `names` and a column for each of `operands`.

    `diagnose` and a monitor's `read` return one. It prints as a table of the worst operands.

    Args:
        sqnr, underflow, saturated, nonfinite: as in `ErrorStats`.
        amax: the largest magnitude before quantization.
        histogram: along a last axis, the fraction of elements that have each of `exponents`.
        scales: along a last axis, the smallest and the largest scale.
        measured: false where no backward pass reported. The metrics are NaN there.
        names, recipes: the name and the recipe of each matmul.

    Example:
        >>> loss = jf.transform(lambda params, x: (x @ params["w"]).sum(), "bf16")
        >>> diagnosis = jf.diagnose(loss, {"w": jnp.ones((4, 4))}, jnp.full((2, 4), 3.0))
        >>> diagnosis.names, diagnosis.amax[0, diagnosis.operands.index("activation")].item()
        (('w',), 3.0)
    """

    sqnr: Array
    underflow: Array
    saturated: Array
    nonfinite: Array
    amax: Array
    histogram: Array
    scales: Array
    measured: Array
    names: tuple[str, ...] = jax.tree.static()
    recipes: tuple[Recipe, ...] = jax.tree.static()

    operands: ClassVar = OPERANDS
    exponents: ClassVar = HISTOGRAM_EXPONENTS

    def rows(self) -> list[DiagnosisRow]:
        """Return a row for each measured operand: those with NaN or Inf first, and then by SQNR."""
        if jnp.ndim(self.measured) != 2:
            raise ValueError("this is a stack of diagnoses: select one with jax.tree.map")
        metrics = np.stack([getattr(self, metric) for metric in METRICS], -1).tolist()
        rows = [
            DiagnosisRow(
                self.names[i], OPERANDS[j], self.recipes[i].operands[OPERANDS[j]], *metrics[i][j]
            )
            for i, j in np.argwhere(self.measured)
        ]
        return sorted(
            rows, key=lambda row: (-row.nonfinite, 0 if math.isnan(row.sqnr) else row.sqnr)
        )

    def scalars(self) -> dict[str, float]:
        """Return the metrics for a logger, by names such as "mlp/kernel/weight/underflow"."""
        return {
            f"{row.name}/{row.operand}/{m}": getattr(row, m) for row in self.rows() for m in METRICS
        }

    def table(self, rows: int | None = None) -> str:
        """Format the worst `rows` operands, or all of them, as a table."""
        all_rows = self.rows()
        shown_rows = all_rows if rows is None else all_rows[: check_integer("rows", rows, 0, 2**31)]
        cells = [TABLE_HEADER, *(row.format_cells() for row in shown_rows)]
        lines = [format_table(cells, text_column_count=3)]
        if len(shown_rows) < len(all_rows):
            lines.append(f"The worst {len(shown_rows)} of {len(all_rows)} operands.")
        if unmeasured := [self.names[i] for i in np.flatnonzero(~np.any(self.measured, 1))]:
            others = f" and {len(unmeasured) - 1} more" * (len(unmeasured) > 1)
            lines.append(f"Not measured, since no backward pass reported: {unmeasured[0]}{others}.")
        return "\n".join(lines)

    def __repr__(self) -> str:
        if isinstance(self.sqnr, jax.core.Tracer) or np.ndim(self.sqnr) != 2:
            return f"Diagnosis of {len(self.names)} matmuls"
        return self.table(_PRINTED_ROW_COUNT)

    def plot_heat_map(self, figure: str = "sqnr") -> Figure:
        """Return a Matplotlib figure of the metric named `figure`, by matmul and operand."""
        metric = check_choice("figure", figure, METRICS)
        return draw_heat_map(
            np.asarray(getattr(self, metric)), np.asarray(self.measured), self.names, metric
        )

    def plot_histogram(
        self, name: str | None = None, operand: str | None = None, format: FormatLike | None = None
    ) -> Figure:
        """Plot the exponents of one operand over its quantizer's range.

        Args:
            name, operand: the matmul and its operand. The worst one that matches is plotted.
            format: a format whose unscaled range is shown instead.

        Returns:
            A Matplotlib figure.
        """
        if name is not None and name not in self.names:
            raise create_unknown_name_error("matmul", name, self.names)
        operand = operand and check_choice("operand", operand, OPERANDS)
        matches = (
            row
            for row in self.rows()
            if name in (None, row.name) and operand in (None, row.operand)
        )
        if (row := next(matches, None)) is None:
            raise ValueError(
                f"no backward pass has measured the operand with {name=} and {operand=}"
            )
        index = self.names.index(row.name), OPERANDS.index(row.operand)
        quantizer = row.quantizer if format is None else Quantizer(format, None)
        scales = np.asarray(self.scales[index] if format is None else (1, 1), float)
        title = f"{row.name}: {row.operand}"
        return draw_histogram(np.asarray(self.histogram[index]), quantizer, scales, title)


@jax.jit(static_argnames=("names", "recipes"))
def _create_diagnosis(
    vectors: Array, names: tuple[str, ...], recipes: tuple[Recipe, ...]
) -> Diagnosis:
    statistics = OperandStatistics.from_vector(vectors)
    errors, measured = statistics.to_error_stats(), statistics.size > 0
    values = errors.sqnr, errors.underflow, errors.saturated, errors.nonfinite, statistics.amax
    return Diagnosis(
        **{name: jnp.where(measured, x, jnp.nan) for name, x in zip(METRICS, values, strict=True)},
        histogram=statistics.histogram / jnp.maximum(statistics.size[..., None], 1),
        scales=jnp.stack([statistics.min_scale, statistics.max_scale], -1),
        measured=measured,
        names=names,
        recipes=recipes,
    )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Monitor(MonitorState):
    """Collects statistics in each backward pass of a call that gets it as `rounding_monitor=`."""

    def read(self) -> Diagnosis:
        """Return the diagnosis of all backward passes since the last read, and reset."""
        vectors = self.ref[...]
        self.ref[...] = jnp.zeros_like(vectors)
        return _create_diagnosis(vectors, self.names, self.recipes)


def monitor(transformed: object, /, *args: Any, **kwargs: Any) -> Monitor:
    """Create a monitor for a call. Create it outside `grad`, and inside or outside `jit`.

    Args:
        transformed, *args, **kwargs: as in `audit`.

    Returns:
        A monitor to pass to the call as `rounding_monitor=`. Its `read()` returns a `Diagnosis`.

    Example:
        >>> loss = jf.transform(lambda params, x: (x @ params["w"]).sum(), "bf16")
        >>> params, x = {"w": jnp.ones((4, 4))}, jnp.full((2, 4), 3.0)
        >>> monitor = jf.monitor(loss, params, x)
        >>> gradients = jax.grad(loss)(params, x, rounding_monitor=monitor)
        >>> monitor.read().scalars()["w/activation/amax"]
        3.0
    """
    layout = MonitorLayout.from_decisions(find_decisions(transformed, *args, **kwargs))
    return Monitor(
        create_zeros_ref(layout.shape, (transformed, args, kwargs)), layout.names, layout.recipes
    )


def diagnose(loss: object, /, *args: Any, **kwargs: Any) -> Diagnosis:
    """Measure every operand in one forward and backward pass, without changing any state.

    Args:
        loss: a transformed function whose result, or first result, is a scalar loss.
        *args, **kwargs: the arguments of the call.

    Returns:
        A `Diagnosis`.

    Example:
        >>> recipe = jf.Recipe(activation="e2m1:unscaled")
        >>> loss = jf.transform(lambda params, x: (x @ params["w"]).sum(), recipe)
        >>> worst = jf.diagnose(loss, {"w": jnp.ones((2, 2))}, jnp.array([[1.0, 0.125]])).rows()[0]
        >>> worst.operand, worst.underflow
        ('activation', 0.5)
    """
    layout, vectors = trace_call(loss, *args, **kwargs).collect_statistics()
    return _create_diagnosis(vectors, layout.names, layout.recipes)
