"""Forward-mode and higher derivatives, for a recipe that quantizes only the forward pass.

They are those of an ordinary matmul of the quantized values, with the identity as each quantizer's
derivative. The saved codes are integers, which cannot have a tangent, so x and W accompany them.
A first derivative never reads x or W, and XLA then does not store them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp
from jax import Array, lax

from jfloat import backends
from jfloat.backends import COLUMNS, ROWS
from jfloat.cast import apply_straight_through
from jfloat.matmuls.config import MatmulConfig
from jfloat.matmuls.lazy_weight import LazyWeight
from jfloat.matmuls.operands import Operand
from jfloat.matmuls.recipe import Recipe
from jfloat.matmuls.tangent import compute_jvp, drop_zeros
from jfloat.pytrees import PyTree, promote_to_float32
from jfloat.scaled_array import multiply_tensor_scales


def is_forward_only(recipe: Recipe) -> bool:
    """Return whether the gradient matmuls are exact, and use the forward pass's operands."""
    return (
        not (recipe.dgrad_gradient or recipe.wgrad_gradient or recipe.accumulator)
        and recipe.reuses_forward_operand("activation")
        and recipe.reuses_forward_operand("weight")
    )


def raise_unsupported_derivative(recipe: Recipe) -> NoReturn:
    """Raise for a derivative that only a forward-only recipe has."""
    raise NotImplementedError(
        "forward-mode and second derivatives (jvp, jacfwd, linearize, hessian) need a recipe that "
        f"quantizes only the forward pass; got {recipe.name!r}, which also changes the backward "
        "pass and so has reverse-mode first derivatives only: use Recipe(activation=..., "
        "weight=...) with no other argument"
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def reject_differentiation(recipe: Recipe, tree: PyTree) -> PyTree:
    """Return `tree`, the input of a derivative rule that must not be differentiated again."""
    return tree


reject_differentiation.defjvp(lambda recipe, *_: raise_unsupported_derivative(recipe))


def multiply_straight_through(
    config: MatmulConfig,
    operands: tuple[Operand | None, Operand],
    group_sizes: Array | None,
    x: Array,
    w: Array | None,
) -> Array:
    """Multiply the quantized `operands` of `x` and `w`. For a packed weight, `w` is `None`."""
    x, w = _dequantize_operand(operands[0], x), _dequantize_operand(operands[1], w)
    x = config.patches.extract(x) if config.patches else x
    if group_sizes is None:
        return backends.dot_in_float32(x, w, (COLUMNS, ROWS))
    # JAX cannot differentiate `ragged_dot` twice in reverse mode, so each group takes all rows.
    ends = jnp.cumsum(group_sizes, dtype=jnp.int32)[:, None, None]
    rows = jnp.arange(len(x), dtype=jnp.int32)[None, :, None]
    is_in_group = (rows >= ends - group_sizes[:, None, None]) & (rows < ends)
    sums = backends.dot_in_float32(jnp.where(is_in_group, x[None], 0), w, (COLUMNS, ROWS))
    return jnp.where(is_in_group, sums, 0).sum(0)


def _dequantize_operand(operand: Operand | None, source: Array | None) -> Array:
    """Return the values of `operand`, with the tangent of the `source` that it was made from."""
    if isinstance(operand, LazyWeight):
        return operand.dequantize()
    assert source is not None
    if operand is None:  # An unquantized gradient, or an x that a packed weight does not save.
        return source
    values = multiply_tensor_scales(promote_to_float32(operand.multiply_tile_scales()), operand)
    return apply_straight_through(lambda _, values: values, source, values)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def attach_derivative(
    function: Callable[..., PyTree], result: PyTree, constants: PyTree, *inputs: Array | None
) -> PyTree:
    """Return `result`, with the derivative of `function(constants, *inputs)`, which equals it."""
    return result


@functools.partial(attach_derivative.defjvp, symbolic_zeros=True)
def _differentiate_attached(
    function: Callable[..., PyTree], primals: Sequence[PyTree], tangents: Sequence[PyTree]
) -> tuple[PyTree, PyTree]:
    _, constants, *inputs = primals
    function_of_inputs = functools.partial(function, lax.stop_gradient(constants))
    _, tangent = compute_jvp(function_of_inputs, inputs, drop_zeros(tangents[2:]))
    return attach_derivative(function, *primals), tangent
