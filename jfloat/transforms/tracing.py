"""Trace a call to a jaxpr whose inputs are its parameters and its NNX state.

Every other argument is closed over. So strings, flags and shapes stay static, and a batch is data
whether it is an argument or a closure.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from flax.core.meta import AxisMetadata
from jax.extend import core

from jfloat.interpreter import Value
from jfloat.matmuls import LazyWeight
from jfloat.pytrees import PyTree
from jfloat.quantization import QuantizedArray, dequantize, is_quantized

type ArgumentId = int | str
"""The position or the keyword of an argument."""

_PARAMETER_TYPES = jax.Array, jax.Ref, np.ndarray, AxisMetadata, QuantizedArray


class Trace(NamedTuple):
    """A traced call."""

    jaxpr: core.Jaxpr
    inputs: list[Value]
    """The jaxpr's inputs. A packed parameter is a `LazyWeight`."""
    parameter_paths: list[str | None]
    """For each input, its path if it is a parameter."""
    build_result: Callable[[Sequence[Value]], Any]
    """Converts the jaxpr's outputs to the call's result, and updates the NNX arguments."""


class _ArgumentLeaf(NamedTuple):
    """A parameter or an NNX object, somewhere in an argument."""

    argument_id: ArgumentId
    leaf_index: int
    keys: list[str]
    value: PyTree

    def get_path(self, *inner_keys: object) -> str:
        keys = [str(key) for key in (*self.keys, *inner_keys) if key != "params"]
        is_positional = isinstance(self.argument_id, int)
        return "/".join(keys) or f"{'arg' * is_positional}{self.argument_id}"


def index_arguments(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[ArgumentId, Any]:
    """Combine positional and keyword arguments in one dict."""
    return dict([*enumerate(args), *kwargs.items()])


@contextlib.contextmanager
def trace_function(
    function: Callable[..., Any],
    arguments: dict[ArgumentId, Any],
    parameter_ids: Collection[ArgumentId],
) -> Iterator[Trace]:
    """Trace `function`, whose arguments at `parameter_ids` hold parameters."""
    leaves = list(_find_leaves(arguments, parameter_ids))
    arrays = [leaf for leaf in leaves if not _is_nnx_object(leaf.value)]
    nodes = [leaf for leaf in leaves if _is_nnx_object(leaf.value)]
    tag = object()
    with nnx.update_context(tag):
        with nnx.split_context(tag) as context:
            graph, state = context.split([leaf.value for leaf in nodes])
        variables: list[PyTree] = list(nnx.to_flat_state(state))

        named_values: list[tuple[str | None, PyTree]] = [
            (leaf.get_path(), leaf.value) for leaf in arrays
        ]
        for (index, *keys), variable in variables:
            is_parameter = nodes[index].argument_id in parameter_ids and isinstance(
                variable, nnx.Param
            )
            named_values.append((nodes[index].get_path(*keys) if is_parameter else None, variable))
        inputs, structure = jax.tree.flatten([value for _, value in named_values], is_quantized)
        paths = [path for path, value in named_values for _ in jax.tree.leaves(value, is_quantized)]
        rebuild_outputs = is_graph_changed = None

        def call_flattened(*inputs: Value) -> list[Value]:
            nonlocal rebuild_outputs, is_graph_changed
            values = jax.tree.unflatten(structure, inputs)
            pairs = zip(variables, values[len(arrays) :], strict=True)
            inner_state = nnx.from_flat_state([(keys, value) for (keys, _), value in pairs])
            with nnx.merge_context(tag, True) as context:
                inner_nodes = context.merge(graph, inner_state)
            initial_graph = nnx.graphdef(inner_nodes)
            values = [*values[: len(arrays)], *inner_nodes]
            result = _call_with_leaves(function, arguments, [*arrays, *nodes], values)
            is_graph_changed = nnx.graphdef(inner_nodes) != initial_graph
            with nnx.split_context(tag) as context:
                outputs, rebuild_outputs = _extract_arrays((result, *context.split(inner_nodes)))
            return outputs

        def build_result(outputs: Sequence[Value]) -> Any:
            assert rebuild_outputs is not None
            result, new_graph, new_state = rebuild_outputs(outputs)
            new_variables = [variable for _, variable in nnx.to_flat_state(new_state)]
            if is_graph_changed or not all(isinstance(new, nnx.Variable) for new in new_variables):
                with nnx.merge_context(tag, False) as context:
                    context.merge(new_graph, new_state)
                return result
            # Writing only changed variables lets a jitted function close over a model.
            for (_, old), new in zip(variables, new_variables, strict=True):
                old_value = old.get_raw_value()
                if new.get_raw_value() is not old_value and not is_quantized(old_value):
                    old.set_raw_value(new.get_raw_value())
            return result

        # The model sees a packed parameter as its values, which are computed when the jaxpr runs.
        input_types = [jax.eval_shape(dequantize, x) if is_quantized(x) else x for x in inputs]
        lazy_inputs = [LazyWeight(x) if is_quantized(x) else x for x in inputs]
        yield Trace(jax.make_jaxpr(call_flattened)(*input_types), lazy_inputs, paths, build_result)


def _is_nnx_object(x: object) -> bool:
    return isinstance(x, nnx.Pytree | nnx.Variable)


def _is_leaf(x: object) -> bool:
    # Flax's metadata box is a leaf, so that its ".value" is not part of the path.
    return _is_nnx_object(x) or isinstance(x, AxisMetadata | QuantizedArray)


def _find_leaves(
    arguments: dict[ArgumentId, Any], parameter_ids: Collection[ArgumentId]
) -> Iterator[_ArgumentLeaf]:
    for argument_id, argument in arguments.items():
        for index, (key_path, x) in enumerate(jax.tree.leaves_with_path(argument, _is_leaf)):
            is_array = isinstance(x, _PARAMETER_TYPES)
            if _is_nnx_object(x) or (is_array and argument_id in parameter_ids):
                keys = [jax.tree_util.keystr((key,), simple=True) for key in key_path]
                yield _ArgumentLeaf(argument_id, index, keys, x)


def _call_with_leaves(
    function: Callable[..., Any],
    arguments: dict[ArgumentId, Any],
    leaves: Sequence[_ArgumentLeaf],
    values: Sequence[PyTree],
) -> Any:
    """Call `function`, with `values` in place of some `leaves` of its arguments."""
    flattened = {
        i: jax.tree.flatten(arguments[i], _is_leaf) for i in {leaf.argument_id for leaf in leaves}
    }
    for leaf, value in zip(leaves, values, strict=True):
        flattened[leaf.argument_id][0][leaf.leaf_index] = value
    arguments = arguments | {
        i: jax.tree.unflatten(structure, flat) for i, (flat, structure) in flattened.items()
    }
    args = [value for key, value in arguments.items() if isinstance(key, int)]
    return function(
        *args, **{key: value for key, value in arguments.items() if isinstance(key, str)}
    )


def _extract_arrays(tree: PyTree) -> tuple[list[Value], Callable[[Sequence[Value]], PyTree]]:
    """Return the JAX arrays of `tree`, and a function that rebuilds it with other arrays."""
    leaves, structure = jax.tree.flatten(tree)
    static_leaves = [None if isinstance(leaf, jax.Array) else leaf for leaf in leaves]

    def rebuild_tree(arrays: Sequence[Value]) -> PyTree:
        remaining = iter(arrays)
        return jax.tree.unflatten(
            structure, [next(remaining) if x is None else x for x in static_leaves]
        )

    return [leaf for leaf in leaves if isinstance(leaf, jax.Array)], rebuild_tree
