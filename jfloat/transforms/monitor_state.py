"""The state of a monitor: a `jax.Ref` with the statistics of every operand of a call."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jfloat.interpreter import Address
from jfloat.matmuls import OPERANDS, Recipe, Report
from jfloat.quantization import STATISTICS_LENGTH
from jfloat.tiling import Shape
from jfloat.transforms.analysis import EquationLocation, assign_unique_names
from jfloat.transforms.rules import Decision, LayerIndex, format_layer_name

STATISTICS_SHAPE = len(OPERANDS), STATISTICS_LENGTH

type Reports = dict[Address, Report]


class MonitorLayout(NamedTuple):
    """The rows of a monitor: one for each matmul with a recipe, in each layer of its stacks."""

    names: tuple[str, ...]
    recipes: tuple[Recipe, ...]
    locations: dict[Address, EquationLocation]
    row_indices: tuple[int, ...]
    """The index of each row among all layers of all `locations`, some of which have no recipe."""

    @classmethod
    def from_decisions(cls, decisions: Sequence[Decision]) -> MonitorLayout:
        """Lay out the rows in the order in which the matmuls run."""
        recipes: dict[tuple[Address, LayerIndex], Recipe] = {
            (d.site.location.address, layer): d.recipe
            for d in decisions
            if d.recipe
            for layer in d.layer_indices
        }
        sites = [decision.site for decision in decisions if decision.recipe]
        names = assign_unique_names(sites)
        locations = {s.location.address: s.location for s in sites}
        layers = [
            (address, layer)
            for address, loc in locations.items()
            for layer in np.ndindex(loc.stack_shape)
        ]
        rows = {index: layer for index, layer in enumerate(layers) if layer in recipes}
        row_names = tuple(
            format_layer_name(names[address], layer) for address, layer in rows.values()
        )
        return cls(
            row_names, tuple(recipes[layer] for layer in rows.values()), locations, tuple(rows)
        )

    @property
    def shape(self) -> Shape:
        """The shape of the statistics of all rows."""
        return len(self.names), *STATISTICS_SHAPE

    def gather_rows(self, reports: Reports) -> Array:
        """Return the statistics of each row, from the results of `merge_iterations`."""
        layers = [jnp.zeros((0, *STATISTICS_SHAPE), jnp.float32)]
        for address in self.locations:
            statistics = reports[address].statistics
            assert statistics is not None
            layers.append(statistics.reshape(-1, *STATISTICS_SHAPE))
        return jnp.concatenate(layers)[np.array(self.row_indices, int)]


@dataclass(frozen=True)
class MonitorState:
    """A ref with the statistics so far, and the name and recipe of each of its rows."""

    ref: jax.Ref
    names: tuple[str, ...] = jax.tree.static()
    recipes: tuple[Recipe, ...] = jax.tree.static()


def find_monitor(
    decisions: Sequence[Decision], monitor: object
) -> tuple[MonitorLayout, jax.Ref | None]:
    """Validate the user's `rounding_monitor`. Without one, the layout is empty."""
    if monitor is None:
        return MonitorLayout.from_decisions([]), None
    if not isinstance(monitor, MonitorState):
        raise TypeError(f"rounding_monitor must be a result of jfloat.monitor; got {type(monitor)}")
    layout = MonitorLayout.from_decisions(decisions)
    rows = (zip(source.names, source.recipes, strict=True) for source in (monitor, layout))
    for expected, actual in itertools.zip_longest(*rows):
        if expected != actual:
            raise ValueError(
                "the monitor was created for other matmuls or recipes than this call's, starting "
                f"at {(actual or expected)[0]!r}: create one with jfloat.monitor for this call"
            )
    return layout, monitor.ref
