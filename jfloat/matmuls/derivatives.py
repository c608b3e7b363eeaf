"""A layer's three matmuls, as one function with a custom derivative.

    forward   y  = x  @ W      [M, K] by [K, N]
    dgrad     dx = dy @ W.T
    wgrad     dW = x.T @ dy

Each matmul quantizes both of its operands along the axis that it contracts, so there are six
operands. All of them may have one leading batch axis.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jfloat import backends
from jfloat.backends import COLUMNS, ROWS
from jfloat.matmuls.config import MatmulAuxInputs, MatmulConfig
from jfloat.matmuls.lazy_weight import LazyWeight, MatmulInput
from jfloat.matmuls.operands import Operand, quantize_operand, scaled_matmul
from jfloat.matmuls.recipe import BACKWARD_COUNTERPARTS, MATMULS, get_tensor
from jfloat.matmuls.shared_gradients import check_examples_can_merge
from jfloat.matmuls.straight_through import (
    attach_derivative,
    is_forward_only,
    multiply_straight_through,
    raise_unsupported_derivative,
    reject_differentiation,
)
from jfloat.matmuls.tangent import (
    CustomSum,
    Gradients,
    Tangents,
    apply_linear_map,
    compute_jvp,
    drop_zeros,
)
from jfloat.pytrees import PyTree
from jfloat.scaled_array import ScaledArray


def _run_primal(config: MatmulConfig, x: Array, w: MatmulInput, aux: MatmulAuxInputs) -> Array:
    """The forward matmul alone. Under `grad`, `_run_forward` and `_run_backward` replace it."""
    activation = quantize_operand(config, "activation", x, aux)
    weight = quantize_operand(config, "weight", w, aux)
    return scaled_matmul(config, "forward", activation, weight, (COLUMNS, ROWS), aux)


class _Residuals(NamedTuple):
    """What the forward pass saves. x and W are already quantized for the gradient matmuls."""

    wgrad_activation: Operand | None
    """`None` if the weight is packed, because there is then no wgrad."""
    dgrad_weight: Operand
    aux: MatmulAuxInputs


type _Saved = tuple[_Residuals, Array | None, Array | None]
"""The residuals, and x and W for a second derivative or an accumulator under `vmap`."""


def _run_forward(
    config: MatmulConfig, x: Array, w: MatmulInput, aux: MatmulAuxInputs
) -> tuple[Array, _Residuals]:
    if isinstance(w, LazyWeight):
        return _run_primal(config, x, w, aux), _Residuals(None, w, aux)
    activation, saved_activation = _quantize_operand_and_residual(config, "activation", x, aux)
    weight, saved_weight = _quantize_operand_and_residual(config, "weight", w, aux)
    assert isinstance(saved_activation, ScaledArray)
    if saved_activation is not activation and saved_activation.is_compressed:
        # Otherwise the residual could be computed in the backward pass, with x kept until then.
        activation = backends.add_control_dependency(saved_activation.elements, activation)
    y = scaled_matmul(config, "forward", activation, weight, (COLUMNS, ROWS), aux)
    return y, _Residuals(saved_activation, saved_weight, aux)


def _quantize_operand_and_residual(
    config: MatmulConfig, tensor: str, x: Array, aux: MatmulAuxInputs
) -> tuple[Operand, Operand]:
    """Quantize x or W for the forward matmul and for its gradient matmul: once, if they agree."""
    if config.recipe.reuses_forward_operand(tensor):
        operand = quantize_operand(config, tensor, x, aux, is_residual=True)
        return operand, operand
    operand = quantize_operand(config, tensor, x, aux)
    if tensor == "activation" and config.patches and not config.get_implicit_patches("wgrad"):
        x = config.patches.extract(x)
    counterpart = BACKWARD_COUNTERPARTS[tensor]
    return operand, quantize_operand(config, counterpart, x, aux, is_residual=True)


def _run_backward(
    config: MatmulConfig, needs_dx: bool, needs_dw: bool, residuals: _Residuals, dy: Array
) -> Tangents:
    activation, weight, aux = residuals
    dx = dw = None
    weight = _schedule_after(dy, weight)
    if needs_dw:
        assert activation is not None
        dw = _run_wgrad(config, _schedule_after(dy, activation), dy, aux)
        weight = _schedule_after(dw, weight)  # Running wgrad first lets dy be freed sooner.
    if needs_dx:
        dx = _run_dgrad(config, weight, dy, aux)
    return dx, dw


def _run_wgrad(config: MatmulConfig, activation: Operand, dy: Array, aux: MatmulAuxInputs) -> Array:
    gradient = quantize_operand(config, "wgrad_gradient", dy, aux)
    return scaled_matmul(config, "wgrad", activation, gradient, (ROWS, ROWS), aux)


def _run_dgrad(config: MatmulConfig, weight: Operand, dy: Array, aux: MatmulAuxInputs) -> Array:
    if isinstance(weight, LazyWeight):
        weight = quantize_operand(config, "dgrad_weight", weight, aux)
    gradient = quantize_operand(config, "dgrad_gradient", dy, aux)
    return scaled_matmul(config, "dgrad", gradient, weight, (COLUMNS, COLUMNS), aux)


def _schedule_after(dependency: Array, residual: Operand) -> Operand:
    """Keep a compressed residual from being expanded before `dependency` has been computed."""
    is_compressed = isinstance(residual, LazyWeight) or residual.is_compressed
    return backends.add_control_dependency(dependency, residual) if is_compressed else residual


differentiable_matmul = jax.custom_jvp(_run_primal, nondiff_argnums=(0,))


@functools.partial(differentiable_matmul.defjvp, symbolic_zeros=True)
def _differentiate_matmul(
    config: MatmulConfig, primals: Sequence[PyTree], tangents: Sequence[PyTree]
) -> tuple[Array, Array]:
    """Run the forward pass. `grad` transposes the tangent, which runs the backward pass."""
    x, w, aux = primals
    recipe, is_packed = config.recipe, isinstance(w, LazyWeight)
    derivative = _Derivative(config, jax.ShapeDtypeStruct(x.shape, x.dtype), w.dtype)
    sources = (None, None) if is_packed else (x, w)
    if is_forward_only(recipe):
        y, residuals = _run_as_constant(functools.partial(_run_forward, config), aux, *primals)
        y = attach_derivative(derivative.multiply, y, residuals, x, sources[1])
    else:
        y, residuals = _run_forward(config, *reject_differentiation(recipe, primals))
        sources = sources if recipe.accumulator else (None, None)
    dx, dw = drop_zeros(tangents[:2])
    if dx is None and dw is None:
        return y, jnp.zeros_like(y)
    return y, apply_linear_map(derivative, (residuals, *sources), (dx, dw), like=y)


def run_gradient_matmul(
    config: MatmulConfig, matmul: str, dy: Array, other: MatmulInput, aux: MatmulAuxInputs
) -> Array:
    """Return dy @ other as "dgrad" or "wgrad", for a model that has its own derivative rule."""
    (gradient_name, other_name), other_axis = MATMULS[matmul], ROWS
    if config.recipe.backward == "reuse":  # The forward pass contracted the axis that is free here.
        other_name, other_axis = get_tensor(other_name), COLUMNS

    def multiply(dy: Array, other: MatmulInput, aux: MatmulAuxInputs) -> tuple[Array, Operand]:
        gradient = quantize_operand(config, gradient_name, dy, aux, axis=COLUMNS)
        operand = quantize_operand(config, other_name, other, aux, axis=other_axis)
        return scaled_matmul(config, matmul, gradient, operand, (COLUMNS, ROWS), aux), operand

    def multiply_differentiably(constants: PyTree, dy: Array, other: Array | None) -> Array:
        operand, group_sizes = constants
        return multiply_straight_through(config, (None, operand), group_sizes, dy, other)

    if not is_forward_only(config.recipe):
        dy, other = reject_differentiation(config.recipe, (dy, other))
        return multiply(dy, other, aux)[0]
    y, operand = _run_as_constant(multiply, aux, dy, other, aux)
    source = None if isinstance(other, LazyWeight) else other
    return attach_derivative(multiply_differentiably, y, (operand, aux.group_sizes), dy, source)


def _run_as_constant[T](function: Callable[..., T], aux: MatmulAuxInputs, *arrays: PyTree) -> T:
    """Return `function(*arrays)`, with no derivative until `attach_derivative` gives it one."""
    if aux.group_sizes is not None:  # `jacfwd` and `hessian` use `vmap`, which `ragged_dot` lacks.
        function = jax.custom_batching.sequential_vmap(function)
    return function(*lax.stop_gradient(arrays))


class _Derivative(NamedTuple):
    """The `LinearMap` from the tangents of x and W to that of y."""

    config: MatmulConfig
    x_type: jax.ShapeDtypeStruct
    w_dtype: np.dtype

    def multiply(self, residuals: _Residuals, x: Array, w: Array | None) -> Array:
        """Return y, as a function of `x` and `w` that JAX can differentiate to any order."""
        activation, weight, aux = lax.stop_gradient(residuals)
        return multiply_straight_through(self.config, (activation, weight), aux.group_sizes, x, w)

    def apply(self, saved: _Saved, tangents: Tangents) -> Array:
        if not is_forward_only(self.config.recipe):
            raise_unsupported_derivative(self.config.recipe)
        residuals, x, w = saved
        multiply = functools.partial(self.multiply, residuals)
        return compute_jvp(multiply, (tangents[0] if x is None else x, w), tangents)[1]

    def transpose(
        self, saved: _Saved, dy: Array, is_needed: Sequence[bool], is_shared: Sequence[bool]
    ) -> Gradients:
        config, (residuals, x, w), (needs_dx, needs_dw) = self.config, saved, is_needed
        if is_forward_only(config.recipe):
            run_backward = functools.partial(_run_backward, config, needs_dx, needs_dw)
            gradients = _run_as_constant(run_backward, residuals.aux, residuals, dy)
            compute_gradients = functools.partial(self._compute_gradients, is_needed)
            gradients = attach_derivative(
                compute_gradients, self._convert(gradients), residuals, x, w, dy
            )
        else:
            dy = reject_differentiation(config.recipe, dy)
            if config.recipe.accumulator and any(is_shared):
                return self._accumulate_over_vmaps(saved, dy, is_needed, is_shared)
            gradients = self._convert(_run_backward(config, needs_dx, needs_dw, residuals, dy))
        return gradients

    def _accumulate_over_vmaps(
        self, saved: _Saved, dy: Array, is_needed: Sequence[bool], is_shared: Sequence[bool]
    ) -> Gradients:
        """Return dx and dW. That of a shared operand is one matmul over all the examples."""
        (residuals, x, w), config = saved, self.config
        needs_dx, needs_dw = (a and not b for a, b in zip(is_needed, is_shared, strict=True))
        gradients: list[Array | CustomSum | None] = [
            *self._convert(_run_backward(config, needs_dx, needs_dw, residuals, dy))
        ]
        for index, (tensor, source) in enumerate([("weight", w), ("activation", x)]):
            if is_needed[index] and is_shared[index]:
                check_examples_can_merge(config.recipe, tensor, residuals.aux)
                multiply = functools.partial(self._multiply_examples, tensor)
                gradients[index] = CustomSum((source, dy, residuals.aux), multiply)
        return gradients

    def _multiply_examples(
        self, tensor: str, examples: tuple[Array, Array, MatmulAuxInputs]
    ) -> Array:
        """Run wgrad on all the examples of x and dy, or dgrad on those of W and dy."""
        config, axis = self.config, ROWS if tensor == "activation" else COLUMNS
        source, dy = (jnp.moveaxis(x, 0, axis - 1) for x in examples[:2])
        source, dy = (lax.collapse(x, x.ndim + axis - 1, x.ndim + axis + 1) for x in (source, dy))
        aux = jax.tree.map(lambda x: x[0], examples[2])
        _, operand = _quantize_operand_and_residual(config, tensor, source, aux)
        if tensor == "activation":
            return _run_wgrad(config, operand, dy, aux).astype(self.w_dtype)
        return _run_dgrad(config, operand, dy, aux).astype(self.x_type.dtype)

    def _compute_gradients(
        self,
        is_needed: Sequence[bool],
        residuals: _Residuals,
        x: Array | None,
        w: Array | None,
        dy: Array,
    ) -> Tangents:
        """Return what `_run_backward` does, as a function that JAX can differentiate."""
        x = lax.full_like(dy, 0, self.x_type.dtype, self.x_type.shape) if x is None else x
        gradients = jax.vjp(functools.partial(self.multiply, residuals), x, w)[1](dy)
        return tuple(g if keep else None for g, keep in zip(gradients, is_needed, strict=True))

    def _convert(self, gradients: Tangents) -> Tangents:
        pairs = zip(gradients, (self.x_type.dtype, self.w_dtype), strict=True)
        return tuple(None if g is None else g.astype(dtype) for g, dtype in pairs)
