"""A JAX primitive for the tangent in a `custom_jvp` rule, with a custom transpose.

`custom_vjp` has no forward mode, and it hides from its backward rule that `vmap` shares an operand
between examples. JAX's own transpose of a `custom_jvp` rule would save dequantized operands. A
primitive has its own rule for each of the three.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jfloat.pytrees import PyTree

type Tangents = Sequence[Array | None]
"""A tangent or a gradient for each operand. `None` is zero."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CustomSum:
    """One example's share of a gradient. The gradient is `function` of all the stacked `arrays`."""

    arrays: PyTree
    function: Callable[[PyTree], Array] = jax.tree.static()


type Gradients = Sequence[Array | CustomSum | None]


class LinearMap(Hashable, Protocol):
    """A function that is linear in its tangents, and its transpose. Both see one example."""

    def apply(self, residuals: PyTree, tangents: Tangents) -> PyTree:
        """Return the tangent of the result."""

    def transpose(
        self,
        residuals: PyTree,
        cotangent: PyTree,
        is_needed: Sequence[bool],
        is_shared: Sequence[bool],
    ) -> Gradients:
        """Return the gradients. That of an operand which a `vmap` shares is summed afterwards."""


class _Params(NamedTuple):
    linear_map: LinearMap
    input_structure: PyTree
    """The tree structure of (residuals, tangents, cond marker). Its leaves are the operands."""
    result_structure: PyTree
    result_types: tuple[Any, ...]
    vmaps: tuple[tuple[int | None, ...], ...] = ()
    """The `in_axes` of each enclosing `vmap`, from the outermost."""


def apply_linear_map(
    linear_map: LinearMap,
    residuals: PyTree,
    tangents: Tangents,
    like: PyTree,
    cond_marker: Array | None = None,
) -> PyTree:
    """Return `linear_map.apply(residuals, tangents)`, which has the types of the tree `like`.

    Every operand counts as shared by a `vmap` that maps `cond_marker`, from `create_cond_marker`.
    """
    leaves, input_structure = jax.tree.flatten((residuals, tuple(tangents), cond_marker))
    results, result_structure = jax.tree.flatten(like)
    params = _Params(linear_map, input_structure, result_structure, tuple(map(jax.typeof, results)))
    return jax.tree.unflatten(result_structure, _tangent_p.bind(*leaves, params=params))


def drop_zeros(tangents: Sequence[object]) -> Tangents:
    """Replace each tangent that is not an array, such as a symbolic zero, by `None`."""
    return [tangent if isinstance(tangent, Array) else None for tangent in tangents]


def compute_jvp(
    function: Callable[..., PyTree], primals: Sequence[PyTree], tangents: Tangents
) -> tuple[PyTree, PyTree]:
    """`jax.jvp`, in which a primal whose tangent is `None` is a constant."""
    indices = [index for index, tangent in enumerate(tangents) if tangent is not None]

    def call_with(*differentiated: Array) -> PyTree:
        replacements = dict(zip(indices, differentiated, strict=True))
        return function(*(replacements.get(index, x) for index, x in enumerate(primals)))

    return jax.jvp(call_with, [primals[i] for i in indices], [tangents[i] for i in indices])


def _evaluate(*leaves: Array, params: _Params) -> list[Array]:
    def apply(*leaves: Array) -> list[Array]:
        residuals, tangents, _ = jax.tree.unflatten(params.input_structure, leaves)
        results = params.linear_map.apply(residuals, tangents)
        pairs = zip(jax.tree.leaves(results), params.result_types, strict=True)
        return [result.astype(result_type.dtype) for result, result_type in pairs]

    function: Callable[..., list[Array]] = apply
    for axes in reversed(params.vmaps):
        function = jax.vmap(function, axes)
    return function(*leaves)


def _differentiate(
    leaves: Sequence[Array], tangents: Sequence[object], *, params: _Params
) -> tuple[list[Array], list[Array]]:
    return compute_jvp(functools.partial(_evaluate, params=params), leaves, drop_zeros(tangents))


def _batch(
    leaves: Sequence[Array], axes: Sequence[int | None], *, params: _Params
) -> tuple[list[Array], list[int]]:
    mapped = [(x, axis) for x, axis in zip(leaves, axes, strict=True) if axis is not None]
    size = next(x.shape[axis] for x, axis in mapped)
    # With `spmd_axis_name`, the mapped arrays in a `shard_map` vary over one more mesh axis.
    varying = frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x, _ in mapped))

    def add_batch_axis(example_type: Any) -> Any:
        manual = example_type.manual_axis_type
        manual = manual.update(varying=manual.varying | varying)
        return core.unmapped_aval(size, 0, example_type.update(manual_axis_type=manual))

    result_types = tuple(map(add_batch_axis, params.result_types))
    params = params._replace(result_types=result_types, vmaps=(tuple(axes), *params.vmaps))
    return _tangent_p.bind(*leaves, params=params), [0] * len(result_types)


def _transpose(cotangents: Sequence[Array | ad.Zero], *leaves: Array, params: _Params) -> Tangents:
    _, indices, marker = jax.tree.unflatten(params.input_structure, range(len(leaves)))
    is_needed = [i is not None and ad.is_undefined_primal(leaves[i]) for i in indices]
    is_broadcast = marker is not None and any(axes[marker] is not None for axes in params.vmaps)
    is_shared = [
        i is not None and (is_broadcast or any(axes[i] is None for axes in params.vmaps))
        for i in indices
    ]

    def transpose(cotangents: Sequence[Array], leaves: Tangents) -> Gradients:
        residuals, *_ = jax.tree.unflatten(params.input_structure, leaves)
        cotangent = jax.tree.unflatten(params.result_structure, cotangents)
        return params.linear_map.transpose(residuals, cotangent, is_needed, is_shared)

    function: Callable[[Sequence[Array], Tangents], Gradients] = transpose
    for axes in reversed(params.vmaps):
        function = jax.vmap(function, (0, list(axes)))
    known_leaves = [None if ad.is_undefined_primal(x) else x for x in leaves]
    gradients = function([ad.instantiate_zeros(x) for x in cotangents], known_leaves)
    by_index = {
        index: _sum_examples(gradient, [axes[index] for axes in params.vmaps])
        for index, gradient, keep in zip(indices, gradients, is_needed, strict=True)
        if keep and gradient is not None
    }
    return [by_index.get(index) for index in range(len(leaves))]


def _sum_examples(gradient: Array | CustomSum, operand_axes: Sequence[int | None]) -> Array:
    """Convert a gradient with a leading axis for each `vmap` to the shape of its operand."""
    shared = [depth for depth, axis in enumerate(operand_axes) if axis is None]
    mapped_axes = [axis for axis in operand_axes if axis is not None]

    def stack_examples(x: Array) -> Array:
        start, end = len(mapped_axes), len(operand_axes)
        x = jnp.moveaxis(x, shared, range(start, end))
        return lax.collapse(x, start, end)

    function: Callable[[PyTree], Array]
    if isinstance(gradient, CustomSum):
        function, arrays = gradient.function, jax.tree.map(stack_examples, gradient.arrays)
    else:
        function, arrays = (lambda x: x), gradient.sum(shared) if shared else gradient
    for axis in reversed(mapped_axes):
        function = jax.vmap(function, 0, axis)
    return function(arrays)


_tangent_p = core.Primitive("jfloat_tangent")
_tangent_p.multiple_results = True
_tangent_p.def_impl(_evaluate)
_tangent_p.def_abstract_eval(lambda *_, params: params.result_types)
mlir.register_lowering(_tangent_p, mlir.lower_fun(_evaluate))
ad.primitive_jvps[_tangent_p] = _differentiate
ad.primitive_transposes[_tangent_p] = _transpose
batching.primitive_batchers[_tangent_p] = _batch
