"""Where each axis of an array comes from, and how an equation moves it."""

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jax.extend import core

from jfloat import jaxpr_utils
from jfloat.jaxpr_utils import get_shape
from jfloat.tiling import Shape

type AxisSet = frozenset[int]
type AxisMap = Sequence[Iterable[int]]
"""For each axis of an operand, the axes of the result along which it runs."""

# These lengthen an axis with other elements, where any other equation would broadcast it.
_EXTENDING = ("concatenate", "pad", "dynamic_update_slice", "tile")
# An equation that keeps its operand's shape can move an axis only if it has one of these.
_AXIS_PARAMS = frozenset(
    {"permutation", "dimensions", "broadcast_dimensions", "dimension_numbers"}
    | {"ragged_dot_dimension_numbers"}
)


class Axes(NamedTuple):
    """Three subsets of an array's axes."""

    spanned: AxisSet = frozenset()
    """Those along which it is not merely broadcast."""
    parameter: AxisSet = frozenset()
    """Those that it has from a parameter, either directly or as the output features of a layer."""
    rows: AxisSet = frozenset()
    """Those that a layer's input kept, such as tokens. In a product of weights, the left's."""

    def move(self, axis_map: AxisMap) -> Axes:
        """Return the same subsets as axes of an equation's result."""
        return Axes(*[frozenset([new for old in axes for new in axis_map[old]]) for axes in self])

    def align(self, eqn: core.JaxprEqn, operand_index: int, result_index: int = 0) -> Axes:
        """Return the axes of an operand of `eqn` as those of one of its results."""
        if not self.spanned:
            return self
        shape = get_shape(eqn.invars[operand_index])
        result_shape = get_shape(eqn.outvars[result_index])
        if shape == result_shape and not eqn.params.keys() & _AXIS_PARAMS:
            return self
        axes = self.move(_map_axes(eqn, operand_index, shape, result_shape))
        new_axes = set[int]()
        if eqn.primitive.name == "reshape":
            # It does not say which axes it adds, so a batch of one must count as a batch.
            new_axes = {axis for axis, length in enumerate(result_shape) if length == 1}
        elif eqn.primitive.name.startswith("scatter") and operand_index == 2:
            new_axes = {*eqn.params["dimension_numbers"].inserted_window_dims}
        new_axes -= axes.spanned
        rows = axes.rows | new_axes if self.rows else axes.rows
        return Axes(axes.spanned | new_axes, axes.parameter, rows)


def _map_axes(eqn: core.JaxprEqn, operand_index: int, shape: Shape, result_shape: Shape) -> AxisMap:
    name, params, axes = eqn.primitive.name, eqn.params, range(len(shape))
    if jaxpr_utils.get_contracting_axes(eqn) is not None:
        return jaxpr_utils.map_matmul_axes(eqn, operand_index)
    if name == "transpose":
        return [[params["permutation"].index(axis)] for axis in axes]
    if name == "reshape" and operand_index == 0:
        order = params["dimensions"] or axes
        groups = _map_reshape(tuple(shape[axis] for axis in order), result_shape)
        return [groups[order.index(axis)] for axis in axes]
    if name == "gather":
        return _map_gather(eqn, operand_index)
    if name.startswith("scatter") and operand_index:
        return _map_scatter_updates(eqn) if operand_index == 2 else [()] * len(shape)
    if name == "stack":
        return [[axis + (axis >= params["axis"])] for axis in axes]
    if name == "broadcast_in_dim" or len(shape) == len(result_shape):
        targets = params["broadcast_dimensions"] if name == "broadcast_in_dim" else axes
        return [
            () if length == 1 != result_shape[axis] and name not in _EXTENDING else [axis]
            for length, axis in zip(shape, targets, strict=True)
        ]
    removed = (
        [params["axis"]] if name == "unstack" else params.get("axes", params.get("dimensions"))
    )
    if removed is not None and len(shape) - len(removed) == len(result_shape):
        return _match_remaining_axes(len(shape), removed, range(len(result_shape)))
    return [range(len(result_shape))] * len(shape)


def _match_remaining_axes(rank: int, removed: Iterable[int], targets: Iterable[int]) -> AxisMap:
    """Map the axes that are not `removed` to `targets`, in order."""
    matches = dict(zip(sorted({*range(rank)} - {*removed}), targets, strict=True))
    return [[matches[axis]] if axis in matches else [] for axis in range(rank)]


def _map_reshape(shape: Shape, result_shape: Shape) -> AxisMap:
    """Map each axis to those that hold the same digits of the flat index."""

    def list_intervals(shape: Shape) -> list[tuple[int, int]]:
        return list(itertools.pairwise(itertools.accumulate(shape, operator.mul, initial=1)))

    if not all(isinstance(length, int) for length in (*shape, *result_shape)):
        return [range(len(result_shape))] * len(shape)
    intervals, axis_map = dict(enumerate(list_intervals(result_shape))), []
    for start, stop in list_intervals(shape):
        if start == stop:
            axis_map.append([axis for axis, x in intervals.items() if x == (start, stop)][:1])
            intervals = {axis: x for axis, x in intervals.items() if axis not in axis_map[-1]}
        else:
            axis_map.append([a for a, (i, j) in intervals.items() if max(i, start) < min(j, stop)])
    return axis_map


def _map_gather(eqn: core.JaxprEqn, operand_index: int) -> AxisMap:
    numbers, rank = eqn.params["dimension_numbers"], len(get_shape(eqn.invars[operand_index]))
    index_axes = sorted({*range(len(get_shape(eqn.outvars[0])))} - {*numbers.offset_dims})
    if operand_index == 1:
        return _match_remaining_axes(rank, [rank - 1], index_axes)
    removed = *numbers.collapsed_slice_dims, *numbers.operand_batching_dims
    axis_map = list(_match_remaining_axes(rank, removed, numbers.offset_dims))
    batches = dict(
        zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    )
    for axis in removed:
        lookup_axes = [a for i, a in enumerate(index_axes) if i not in batches.values()]
        axis_map[axis] = [index_axes[batches[axis]]] if axis in batches else lookup_axes
    return axis_map


def _map_scatter_updates(eqn: core.JaxprEqn) -> AxisMap:
    numbers = eqn.params["dimension_numbers"]
    inserted = *numbers.inserted_window_dims, *numbers.operand_batching_dims
    kept = sorted({*range(len(get_shape(eqn.outvars[0])))} - {*inserted})
    windows = dict(zip(numbers.update_window_dims, kept, strict=True))
    rank = len(get_shape(eqn.invars[2]))
    return [[windows[axis]] if axis in windows else inserted for axis in range(rank)]
