"""`propose_rules`: allocate a budget of bits so that the loss changes least."""

import functools
import math
import numbers
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jfloat.diagnostics.loss_sensitivity import (
    UNQUANTIZED,
    compile_loss_change,
    group_quantized_layers,
)
from jfloat.matmuls import Recipe, RecipeLike, as_recipe
from jfloat.quantization import Delayed, PerTensor, Quantizer, quantize
from jfloat.transforms import (
    Decision,
    LayerAddress,
    TracedCall,
    escape_glob,
    format_layer_name,
    trace_call,
)

type LayerGroup = dict[LayerAddress, Decision]

_MAX_FRONTIER_SIZE = 20_000


class Proposal(dict[str, RecipeLike | None]):
    """Rules for `transform`."""

    bits: float
    """The mean number of bits for an element of the weights that got a candidate, with scales."""


def propose_rules(
    loss: object, candidates: Sequence[RecipeLike | None], bits: float, /, *args: Any, **kwargs: Any
) -> Proposal:
    """Choose one of `candidates` for each weight that a transformed loss quantizes.

    The choice minimizes the sum of the squared `sensitivity` distances on this batch.

    Args:
        loss: a transformed function, as in `sensitivity`.
        candidates: recipes or their names. `None` costs the bits of the weight's dtype.
        bits: the maximum mean number of bits for an element of those weights, including scales.
        *args, **kwargs: the arguments of the call.

    Returns:
        A dict of rules for `transform`, in which the other matmuls keep their recipes. Its
        attribute `bits` is the mean that it achieves.

    Example:
        >>> loss = jf.transform(lambda p, x: x @ p["exact"] + x @ p["inexact"], "mxfp4")
        >>> params = {"exact": jnp.ones((32, 1)), "inexact": jnp.full((32, 1), 5.0)}
        >>> jf.propose_rules(loss, ["mxfp4", "mxfp8"], 6.5, params, jnp.ones((1, 32)))
        {'exact': 'mxfp4', 'inexact': 'mxfp8'}
    """
    if isinstance(candidates, str) or not isinstance(candidates, Sequence) or not candidates:
        raise TypeError(f"candidates must be a list such as ['mxfp4', 'mxfp8']; got {candidates!r}")
    if not isinstance(bits, numbers.Real) or not math.isfinite(bits):
        raise TypeError(f"bits must be a finite number of bits for each element; got {bits!r}")
    recipes = [
        UNQUANTIZED if candidate is None else as_recipe(candidate) for candidate in candidates
    ]
    traced = trace_call(loss, *args, **kwargs)
    groups = _group_tied_layers(traced)
    weights_by_group = [_list_weights(group) for group in groups]
    costs = np.array(
        [
            [sum(count_weight_bits(w, recipe.weight) for w in weights) for recipe in recipes]
            for weights in weights_by_group
        ]
    )
    element_count = sum(weight.size for weights in weights_by_group for weight in weights)
    if (min_cost := costs.min(1).sum()) > bits * element_count:
        raise ValueError(
            f"bits must be at least {math.ceil(min_cost / element_count * 1e4) / 1e4}, which the "
            f"cheapest candidates take with their scales; got {bits}: increase it, or add a "
            "candidate"
        )

    measure_change = compile_loss_change(
        traced, {layer: recipes for group in groups for layer in group}
    )
    distances = [[measure_change(dict.fromkeys(group, r))[1] for r in recipes] for group in groups]
    choices = solve_knapsack(
        costs, np.nan_to_num(np.square(distances), nan=np.inf), bits * element_count
    )
    pairs = zip(groups, choices, strict=True)
    proposal = Proposal(
        _create_rules(
            traced, {layer: candidates[choice] for group, choice in pairs for layer in group}
        )
    )
    proposal.bits = float(costs[range(len(groups)), choices].sum() / element_count)
    return proposal


def _group_tied_layers(traced: TracedCall) -> list[LayerGroup]:
    """Group the layers that must share a recipe, through a weight or a custom derivative."""
    groups: list[tuple[set[Hashable], LayerGroup]] = []
    for layers in group_quantized_layers(traced).values():
        keys: set[Hashable] = set()
        for (_, layer), (site, *_) in layers.items():
            if site.weight.packing:
                raise ValueError(
                    f"the weight {site.name!r} is already packed: dequantize it, or give it the "
                    "rule None"
                )
            keys |= {
                format_layer_name(name, layer) for name in (site.name, *site.weight.component_paths)
            }
            keys |= {site.location.custom_derivative_address} - {None}
        tied = [group for group in groups if group[0] & keys]
        groups = [group for group in groups if not group[0] & keys]
        merged = {
            layer: decision for _, group in tied for layer, decision in group.items()
        } | layers
        groups.append((keys.union(*(group_keys for group_keys, _ in tied)), merged))
    if not (groups_with_weights := [group for _, group in groups if _list_weights(group)]):
        raise ValueError("the rules quantize no weight: give those to choose for any recipe")
    return groups_with_weights


def _list_weights(group: LayerGroup) -> list[jax.ShapeDtypeStruct]:
    """Return each distinct weight of `group`, as a stack of matrices."""
    by_name = {
        format_layer_name(site.name, layer): site.weight_matrices
        for (_, layer), (site, *_) in group.items()
        if site.has_weight
    }
    return list(by_name.values())


@functools.lru_cache(maxsize=1024)
def count_weight_bits(weight: jax.ShapeDtypeStruct, quantizer: Quantizer | None) -> int:
    """Return the storage of a stack of [K, N] matrices under `quantizer`, including the scales."""
    if quantizer is None:
        return weight.size * jnp.finfo(weight.dtype).bits
    scaling = PerTensor() if isinstance(quantizer.scaling, Delayed) else quantizer.scaling
    deterministic = Quantizer(quantizer.format, scaling)
    return 8 * jax.eval_shape(lambda w: quantize(w, deterministic, axis=-2), weight).nbytes


def solve_knapsack(costs: np.ndarray, penalties: np.ndarray, budget: float) -> list[int]:
    """Choose a column in each row, to minimize the total penalty at a total cost within `budget`.

    It keeps the Pareto frontier of partial choices, subsampled if that exceeds a size limit.
    """
    max_finite_penalty = max(penalties[np.isfinite(penalties)].max(initial=0), 1e-300)
    penalties = np.minimum(penalties, 1e9 * max_finite_penalty)
    extra_costs, extra_budget = costs - costs.min(1, keepdims=True), budget - costs.min(1).sum()
    cost, penalty, frontiers = np.zeros(1, int), np.zeros(1), []
    for row_costs, row_penalties in zip(extra_costs, penalties, strict=True):
        cost = np.add.outer(cost, row_costs).ravel()
        penalty = np.add.outer(penalty, row_penalties).ravel()
        order = np.lexsort((penalty, cost))
        order = order[cost[order] <= extra_budget]
        frontier = order[
            penalty[order] < np.minimum.accumulate(np.append(np.inf, penalty[order]))[:-1]
        ]
        frontier = frontier[:: math.ceil(len(frontier) / _MAX_FRONTIER_SIZE)]
        cost, penalty = cost[frontier], penalty[frontier]
        frontiers.append(frontier)
    choices, index = [], int(penalty.argmin())
    for frontier in reversed(frontiers):
        index, choice = divmod(int(frontier[index]), costs.shape[1])
        choices.append(choice)
    return choices[::-1]


def _create_rules(
    traced: TracedCall, choices: dict[LayerAddress, RecipeLike | None]
) -> dict[str, RecipeLike | None]:
    """Return a rule for each matmul that had one. Layers come first, or their stack would match."""
    rules: dict[str, RecipeLike | None] = {}
    original_recipes = dict(traced.call.rules.pairs)
    for decision in sorted(traced.decisions, key=lambda d: -len(d.site.location.stack_shape)):
        site = decision.site
        for layer in () if site.exemption_reason else decision.layer_indices:
            if (glob := traced.call.rules.find_glob(site.name, layer)) is not None:
                recipe = choices.get(
                    (site.location.address, layer), _shorten_to_name(original_recipes[glob])
                )
                names = site.name, *sorted(site.weight.component_paths)
                rules |= {format_layer_name(escape_glob(name), layer): recipe for name in names}
    return rules


def _shorten_to_name(recipe: Recipe | None) -> RecipeLike | None:
    """Return the name of a preset, and any other recipe unchanged."""
    return recipe.name if recipe and recipe.name.isidentifier() else recipe
