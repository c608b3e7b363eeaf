"""The table that `audit` returns."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from jfloat.matmuls import Recipe
from jfloat.transforms.rules import Decision, LayerIndex


class AuditRow(NamedTuple):
    """One matmul."""

    name: str
    recipe: Recipe | None
    reason: str
    """The rule that matched, or why none did."""
    flops: int
    """The FLOPs of the forward matmul, over all iterations of the scans around it."""
    share: float
    """Its fraction of the FLOPs of all matmuls."""


class Audit(tuple[AuditRow, ...]):
    """A row for each matmul, in the order in which they run. It prints as a table."""

    @classmethod
    def from_decisions(cls, decisions: Sequence[Decision]) -> Audit:
        """Create a row for each decision."""
        flops = [
            site.flops
            if layers is None
            else site.flops * len(layers) // math.prod(site.location.stack_shape)
            for site, _, _, layers in decisions
        ]
        total = max(sum(flops), 1)
        return cls(
            AuditRow(
                site.name + _format_layer_ranges(layers or ()), recipe, reason, count, count / total
            )
            for (site, recipe, reason, layers), count in zip(decisions, flops, strict=True)
        )

    def __repr__(self) -> str:
        cells = [("matmul", "recipe", "why", "FLOPs")]
        cells += [
            (
                row.name,
                row.recipe.short_name if row.recipe else "none",
                row.reason,
                f"{row.share:.1%}",
            )
            for row in self
        ]
        rows = [row for row in self if row.recipe]
        fraction = sum(row.share for row in rows)
        summary = f"{len(rows)} of {len(self)} matmuls have a recipe: {fraction:.1%} of the FLOPs"
        return f"{format_table(cells, text_column_count=3)}\n{summary}"


def format_table(cells: Sequence[Sequence[str]], text_column_count: int) -> str:
    """Align the first `text_column_count` columns to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    specs = [f"{'<' if i < text_column_count else '>'}{width}" for i, width in enumerate(widths)]
    return "\n".join(
        "  ".join(format(*pair) for pair in zip(row, specs, strict=True)) for row in cells
    )


def _format_layer_ranges(layers: Sequence[LayerIndex]) -> str:
    """Format some layers of a stack, as in "#0,2-5"."""
    ranges = []
    # Among consecutive layers, the last index minus the position in the list is constant.
    for _, group in itertools.groupby(enumerate(layers), lambda x: (x[1][:-1], x[1][-1] - x[0])):
        first, *rest = (layer for _, layer in group)
        ranges.append("#".join(map(str, first)) + (f"-{rest[-1][-1]}" if rest else ""))
    return "#" + ",".join(ranges) if ranges else ""
