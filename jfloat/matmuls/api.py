"""`matmul` and `dot_general`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jfloat import cast
from jfloat.cast import as_exact_input
from jfloat.matmuls.config import MatmulAuxInputs, MatmulConfig
from jfloat.matmuls.lazy_weight import LazyWeight, MatmulInput, check_block_axis
from jfloat.matmuls.quantized_matmul import DimensionNumbers, jfloat_dot_general
from jfloat.matmuls.recipe import Recipe, RecipeLike, as_recipe
from jfloat.matmuls.shared_gradients import create_cond_marker, reject_batched_cond
from jfloat.quantization import QuantizedArray, Quantizer, fake_quantize
from jfloat.quantization.ranges import check_signed
from jfloat.rounding import as_seed


def matmul(
    x: ArrayLike,
    weight: ArrayLike | QuantizedArray,
    recipe: RecipeLike,
    *,
    key: Array | None = None,
) -> Array:
    """Compute `x @ weight` under a recipe, in the forward pass and in both gradient matmuls.

    Args:
        x: the activations, of shape [..., K].
        weight: an array of shape [..., K, N]. A `QuantizedArray` is not rounded again for y.
        recipe: a `Recipe`, a quantizer, or the name of either.
        key: the JAX random key. It is needed only where stochastic rounding runs, which for the
            named recipes is under `grad`.

    Returns:
        An array with the shape and dtype of the unquantized matmul.

    Example:
        >>> jf.matmul(jnp.array([[1.0, 2.6]]), jnp.array([[4.0], [0.7]]), "mxfp4")
        Array([[5.5]], dtype=float32)
    """
    recipe = as_recipe(recipe)
    return _check_gradient(_matmul(*_convert_inputs(x, weight, recipe), key, recipe), recipe)


def dot_general(
    x: ArrayLike,
    weight: ArrayLike | QuantizedArray,
    dimension_numbers: lax.DotDimensionNumbers,
    recipe: RecipeLike,
    *,
    key: Array | None = None,
) -> Array:
    """Compute `jax.lax.dot_general` under a recipe.

    Args:
        x, weight, recipe, key: as in `matmul`.
        dimension_numbers: as in `jax.lax.dot_general`. Several contracting axes are flattened into
            one, in the given order, before blocks are formed.

    Returns:
        An array with the shape and dtype of the unquantized result.

    Example:
        >>> x, weight = jnp.array([[1.0, 2.6]]), jnp.array([[4.0, 0.7]])
        >>> jf.dot_general(x, weight, (((1,), (1,)), ((), ())), "mxfp4")
        Array([[5.5]], dtype=float32)
    """
    (x_contracting, w_contracting), (x_batch, w_batch) = dimension_numbers
    numbers = (tuple(x_contracting), tuple(w_contracting)), (tuple(x_batch), tuple(w_batch))
    recipe = as_recipe(recipe)
    y = _dot_general(*_convert_inputs(x, weight, recipe), key, numbers, recipe)
    return _check_gradient(y, recipe)


def _check_gradient(y: Array, recipe: Recipe) -> Array:
    """This must run outside `jit`, which would hide the marker from an enclosing `cond`."""
    return reject_batched_cond(recipe, y, create_cond_marker()) if recipe.accumulator else y


def _convert_inputs(
    x: ArrayLike, weight: ArrayLike | QuantizedArray, recipe: Recipe
) -> tuple[Array, MatmulInput]:
    if recipe.is_unsigned:
        # A single quantizer also applies to dy, so it does not imply an intended clip at zero.
        _check_nonnegative("x", x, recipe.activation)
        _check_nonnegative("weight", weight, recipe.weight)
    if isinstance(weight, QuantizedArray):
        return _as_float_array(x, recipe.activation), LazyWeight(weight)
    return _as_float_array(x, recipe.activation), _as_float_array(weight, recipe.weight)


def _check_nonnegative(
    parameter: str, x: ArrayLike | QuantizedArray, quantizer: Quantizer | None
) -> None:
    """Raise if `x` is concrete and has a negative value, which `quantizer` would clip."""
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(x))
    if quantizer is None or is_traced or isinstance(x, QuantizedArray):
        return
    with jax.ensure_compile_time_eval():
        if ((x if isinstance(x, Array) else np.asarray(x)) < 0).any():
            check_signed(quantizer, f"the argument {parameter}")


def _as_float_array(x: ArrayLike, quantizer: Quantizer | None) -> Array:
    """Convert `x` to JAX floats that `quantizer` rounds as it would `x`, however wide `x` is."""
    exact = as_exact_input(x)
    if isinstance(exact, Array) and jnp.issubdtype(exact.dtype, jnp.floating):
        return exact
    if quantizer is None:
        return jnp.asarray(x, float)
    if quantizer.scaling is None and not quantizer.is_stochastic:
        return cast.round(x, quantizer.format, rounding=quantizer.rounding)
    rounding = quantizer.scaling.input_rounding if quantizer.scaling else "odd"
    return fake_quantize(x, Quantizer("fp32", None, rounding))


@jax.jit(static_argnames="recipe")
def _matmul(x: Array, weight: MatmulInput, key: Array | None, recipe: Recipe) -> Array:
    if not (x.ndim and weight.ndim) or x.shape[-1] != weight.shape[max(weight.ndim - 2, 0)]:
        raise ValueError(
            f"matmul: x and weight must have shapes [..., K] and [..., K, N]; got {x.shape} and "
            f"{weight.shape}: transpose one, or use dot_general"
        )
    if min(x.ndim, weight.ndim) == 1:
        numbers = ((x.ndim - 1,), (max(weight.ndim - 2, 0),)), ((), ())
        return _dot_general(x, weight, key, numbers, recipe)

    # Axes of length 1 are removed instead of broadcast, because the gradient of a broadcast would
    # be summed outside the gradient matmul.
    batch_shape = jnp.broadcast_shapes(x.shape[:-2], weight.shape[:-2])
    rank = len(batch_shape)
    x_axes, weight_axes = (
        [axis for axis, n in enumerate(array.shape[:-2], rank + 2 - array.ndim) if n != 1]
        for array in (x, weight)
    )
    shared_axes = [axis for axis in x_axes if axis in weight_axes]
    x = x.reshape((*(batch_shape[axis] for axis in x_axes), *x.shape[-2:]))
    weight = weight.reshape((*(batch_shape[axis] for axis in weight_axes), *weight.shape[-2:]))
    batch_axes = tuple(map(x_axes.index, shared_axes)), tuple(map(weight_axes.index, shared_axes))
    y = _dot_general(x, weight, key, (((x.ndim - 1,), (weight.ndim - 2,)), batch_axes), recipe)
    result_axes = [*dict.fromkeys([*shared_axes, *x_axes, rank, *weight_axes, rank + 1])]
    y = y.transpose(sorted(range(y.ndim), key=result_axes.__getitem__))
    return y.reshape(*batch_shape, *y.shape[-2:])


@jax.jit(static_argnames=("numbers", "recipe"))
def _dot_general(
    x: Array, weight: MatmulInput, key: Array | None, numbers: DimensionNumbers, recipe: Recipe
) -> Array:
    if isinstance(weight, LazyWeight):
        contracting_axes = [axis - weight.ndim for axis in numbers[0][1]]
        check_block_axis("weight", weight.packed.quantizer, weight.packed.axis in contracting_axes)
        recipe = recipe.adapt_to_packed_weight()
    with jax.numpy_dtype_promotion("standard"):  # The operands may differ in dtype, as in `lax`.
        config = MatmulConfig(recipe, jnp.result_type(x.dtype, weight.dtype))
    return jfloat_dot_general(x, weight, MatmulAuxInputs(as_seed(key)), config, numbers)
