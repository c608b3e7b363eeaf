"""Detect a gradient that `vmap` would sum in float32, outside a recipe's accumulator."""

import functools
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jfloat.matmuls.config import MatmulAuxInputs
from jfloat.matmuls.recipe import Recipe
from jfloat.matmuls.tangent import Tangents, apply_linear_map, drop_zeros
from jfloat.pytrees import PyTree
from jfloat.tiling import Shape


def check_examples_can_merge(recipe: Recipe, tensor: str, aux: MatmulAuxInputs) -> None:
    """Raise unless a gradient matmul can quantize all the examples of `tensor` as one operand."""
    quantizer = recipe.operands[tensor]
    if recipe.backward == "reuse" and quantizer and (quantizer.scaling or quantizer.is_stochastic):
        _raise_shared_gradient(recipe, f"each example has its own quantized {tensor}")
    if aux.group_sizes is not None:
        _raise_shared_gradient(recipe, "it is a ragged_dot")


def _raise_shared_gradient(recipe: Recipe, cause: str) -> NoReturn:
    raise NotImplementedError(
        f"the accumulator of {recipe.name!r} cannot sum a matmul's gradient over the examples of a "
        f"vmap, because {cause}: pass the batch to one call, and select among its results with "
        "jnp.where"
    )


def create_cond_marker(shape: Shape = ()) -> np.ndarray:
    """Create a constant that a `vmap` maps only if it is inside a `cond` with a mapped predicate.

    Such a `vmap` broadcasts every operand of the `cond`, which hides that a weight is shared. A
    `cond` takes the arrays that it closes over as operands, but not scalars, nor those of a `jit`.
    """
    return np.zeros((*shape, 1), np.int8)


def reject_batched_cond(recipe: Recipe, result: Array, marker: ArrayLike) -> Array:
    """Return `result`. Its backward pass raises if a `vmap` maps `marker`."""
    cause = "it is in a cond or a switch whose predicate differs between them"
    return _check_gradient(_CheckedIdentity(recipe, cause), result, [], marker)


def reject_shared_gradients(recipe: Recipe, result: Array, operands: Sequence[Array]) -> Array:
    """Return `result`. Its backward pass raises if a `vmap` maps it, but not all `operands`."""
    check = _CheckedIdentity(recipe, "it is in a function with a custom derivative")
    return _check_gradient(check, result, operands, create_cond_marker())


def reject_weight_copies(recipe: Recipe, weights: Array) -> Array:
    """Return `weights`, a matrix for each example. The backward pass raises if it reaches them."""
    cause = "a cond, a lookup or a mask gives each example its own copy of the weight"
    return _check_gradient(_CheckedIdentity(recipe, cause, is_known_shared=True), weights, [], None)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _check_gradient(
    check: _CheckedIdentity, result: Array, operands: Sequence[Array], marker: ArrayLike | None
) -> Array:
    return result


@functools.partial(_check_gradient.defjvp, symbolic_zeros=True)
def _differentiate_result(
    check: _CheckedIdentity, primals: Sequence[PyTree], tangents: Sequence[PyTree]
) -> tuple[Array, Array]:
    (result, _, marker), nonzero = primals, drop_zeros([tangents[0], *tangents[1]])
    if nonzero[0] is None:
        return result, tangents[0]
    return result, apply_linear_map(check, None, nonzero, like=result, cond_marker=marker)


class _CheckedIdentity(NamedTuple):
    recipe: Recipe
    cause: str
    is_known_shared: bool = False

    def apply(self, residuals: None, tangents: Tangents) -> Array | None:
        return tangents[0]

    def transpose(
        self,
        residuals: None,
        cotangent: Array,
        is_needed: Sequence[bool],
        is_shared: Sequence[bool],
    ) -> Tangents:
        if self.is_known_shared or any(is_shared):
            _raise_shared_gradient(self.recipe, self.cause)
        return [cotangent, *[None] * (len(is_needed) - 1)]
