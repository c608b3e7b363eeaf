"""`sensitivity`: how much quantizing each matmul changes the loss."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jfloat.matmuls import Recipe
from jfloat.transforms import (
    Decision,
    LayerAddress,
    TracedCall,
    format_layer_name,
    format_table,
    trace_call,
)

UNQUANTIZED = Recipe()


class SensitivityRow(NamedTuple):
    """The effect of quantizing only one matmul."""

    name: str
    recipe: Recipe
    change: float
    """The change in the mean of the loss."""
    distance: float
    """The root mean square of the change in each element of the loss."""


class Sensitivity(tuple[SensitivityRow, ...]):
    """A row for each quantized matmul, the most sensitive first. It prints as a table."""

    def __repr__(self) -> str:
        cells = [
            (r.name, r.recipe.short_name, f"{r.change:+.3g}", f"{r.distance:.3g}") for r in self
        ]
        return format_table(
            [("matmul", "recipe", "change", "distance"), *cells], text_column_count=2
        )


def sensitivity(loss: object, /, *args: Any, **kwargs: Any) -> Sensitivity:
    """Rank matmuls by how much each one's recipe alone changes the loss on one batch.

    Args:
        loss: a transformed function whose result, or first result, is the loss. A loss for each
            token or example ranks more reliably than their mean, in which changes can cancel.
        *args, **kwargs: the arguments of the call.

    Returns:
        A tuple of rows with `name`, `recipe`, `change` and `distance`, in descending order of
        `distance`. It prints as a table.

    Example:
        >>> loss = jf.transform(lambda p, x: x @ p["exact"] + x @ p["inexact"], "mxfp4")
        >>> params = {"exact": jnp.ones((1, 1)), "inexact": jnp.full((1, 1), 5.0)}
        >>> [(row.name, row.change) for row in jf.sensitivity(loss, params, jnp.ones((1, 1)))]
        [('inexact', -1.0), ('exact', 0.0)]
    """
    traced = trace_call(loss, *args, **kwargs)
    selections = {
        name: {layer: decision.recipe or UNQUANTIZED for layer, decision in layers.items()}
        for name, layers in group_quantized_layers(traced).items()
    }
    candidates = {
        layer: [recipe] for layers in selections.values() for layer, recipe in layers.items()
    }
    measure_change = compile_loss_change(traced, candidates)
    rows = [
        SensitivityRow(name, next(iter(selection.values())), *measure_change(selection))
        for name, selection in selections.items()
    ]
    return Sensitivity(sorted(rows, key=lambda row: -np.nan_to_num(row.distance, nan=math.inf)))


def group_quantized_layers(traced: TracedCall) -> dict[str, dict[LayerAddress, Decision]]:
    """Group the quantized matmuls by name, so that all uses of a weight are together."""
    groups: dict[str, dict[LayerAddress, Decision]] = defaultdict(dict)
    for decision in traced.decisions:
        site, recipe = decision.site, decision.recipe
        for layer in decision.layer_indices if recipe and not recipe.is_unquantized else ():
            groups[format_layer_name(site.name, layer)][site.location.address, layer] = decision
    if not groups:
        raise ValueError("the rules quantize no matmul: give those to rank a recipe such as 'fp8'")
    return groups


def compile_loss_change(
    traced: TracedCall, candidates: Mapping[LayerAddress, Sequence[Recipe]]
) -> Callable[[Mapping[LayerAddress, Recipe]], tuple[float, float]]:
    """Return a function from a selection among `candidates` to the `change` and the `distance`.

    The layers that are not selected are unquantized, as all are in the baseline.
    """
    compute_loss = traced.compile_recipe_sweep(
        {layer: [UNQUANTIZED, *recipes] for layer, recipes in candidates.items()}
    )
    baseline = np.asarray(compute_loss({}), np.float64)
    if not np.isfinite(baseline).all():
        raise ValueError("the loss is not finite even with nothing quantized: try another batch")

    @np.errstate(all="ignore")
    def measure_change(selection: Mapping[LayerAddress, Recipe]) -> tuple[float, float]:
        change = np.asarray(compute_loss(selection), np.float64) - baseline
        return float(change.mean()), math.sqrt(np.mean(change**2))

    return measure_change
