"""`lax.dot_general` under a recipe, as a matmul of x [M, K] and W [K, N] or of stacks of them."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding

from jfloat import backends
from jfloat.backends import COLUMNS, ROWS
from jfloat.matmuls.config import MatmulAuxInputs, MatmulConfig
from jfloat.matmuls.derivatives import differentiable_matmul, run_gradient_matmul
from jfloat.matmuls.lazy_weight import LazyWeight, MatmulInput, dequantize_if_lazy
from jfloat.matmuls.reports import attach_report
from jfloat.sharding import run_with_sharding, unify_varying_axes

type Axes = tuple[int, ...]
type DimensionNumbers = tuple[tuple[Axes, Axes], tuple[Axes, Axes]]


@jax.jit(static_argnames=("config", "dimension_numbers", "out_sharding"))
def jfloat_dot_general(
    lhs: MatmulInput,
    rhs: MatmulInput,
    aux: MatmulAuxInputs,
    config: MatmulConfig,
    dimension_numbers: DimensionNumbers,
    out_sharding: NamedSharding | None = None,
) -> Array:
    """`lax.dot_general` under a recipe. By the prefix, `transform` recognizes it in a jaxpr."""
    (lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch) = dimension_numbers

    def multiply_unquantized(lhs: MatmulInput, rhs: MatmulInput) -> Array:
        arrays = dequantize_if_lazy(lhs), dequantize_if_lazy(rhs)
        return lax.dot_general(*arrays, dimension_numbers, out_sharding=out_sharding)

    result = jax.eval_shape(multiply_unquantized, lhs, rhs)  # This also validates the axes.

    def multiply(lhs: MatmulInput, rhs: MatmulInput, aux: MatmulAuxInputs) -> Array:
        lhs = _reshape_to_matrix(lhs, lhs_batch, lhs_contracting)
        rhs = _reshape_to_matrix(rhs, rhs_batch, rhs_contracting)
        if config.is_weight_on_left:
            return quantized_matmul(config, rhs, lhs.mT, aux).mT.reshape(result.shape)
        return quantized_matmul(config, lhs, rhs.mT, aux).reshape(result.shape)

    return run_with_sharding(result.sharding, multiply, lhs, rhs, aux)


def _reshape_to_matrix(
    x: MatmulInput, batch: Sequence[int], contracting: Sequence[int]
) -> MatmulInput:
    """Flatten `x` to [free, contracting], or to [batch, free, contracting]."""
    free = [axis for axis in range(x.ndim) if axis not in (*batch, *contracting)]
    axis_groups = (batch, free, contracting) if batch else (free, contracting)
    shape = tuple(math.prod(x.shape[axis] for axis in axes) for axes in axis_groups)
    return x.transpose((*batch, *free, *contracting)).reshape(shape)


def quantized_matmul(
    config: MatmulConfig, x: MatmulInput, w: MatmulInput, aux: MatmulAuxInputs
) -> Array:
    """Return x @ w under `config.recipe`. A packed weight, a `LazyWeight`, gets no gradient."""
    if not all(jnp.issubdtype(d, jnp.floating) for d in (x.dtype, w.dtype, config.result_dtype)):
        raise TypeError(f"a recipe needs real float operands; got {x.dtype} and {w.dtype}")
    x = dequantize_if_lazy(x)
    if isinstance(w, LazyWeight):
        w = backends.add_control_dependency(x, w)
        x, *_ = unify_varying_axes(x, *jax.tree.leaves(w))
    else:
        x, w = unify_varying_axes(x, w)
    if config.recipe.is_unquantized and not isinstance(w, LazyWeight):
        y = backends.dot_in_float32(x, w, (COLUMNS, ROWS), aux.group_sizes)
    elif config.gradient_matmul is not None:
        y = run_gradient_matmul(config, config.gradient_matmul, x, w, aux)
    else:
        # The probe of a monitor or of delayed scaling is only for `attach_report`.
        y = differentiable_matmul(config, x, w, aux._replace(probe=None))
    return attach_report(config, y, x, w, aux).astype(config.result_dtype)
