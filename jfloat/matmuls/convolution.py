"""A convolution as the matmul of its patches with its kernel, as matrix units compute it."""

import math
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding

from jfloat.backends import Patches
from jfloat.matmuls.config import MatmulAuxInputs, MatmulConfig, is_position_independent
from jfloat.matmuls.lazy_weight import MatmulInput, dequantize_if_lazy
from jfloat.matmuls.quantized_matmul import jfloat_dot_general, quantized_matmul
from jfloat.quantization import Blocks, Quantizer
from jfloat.sharding import run_with_sharding


class ConvParams(NamedTuple):
    """The parameters of `lax.conv_general_dilated`, under its names."""

    window_strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    lhs_dilation: tuple[int, ...]
    rhs_dilation: tuple[int, ...]
    dimension_numbers: lax.ConvDimensionNumbers
    feature_group_count: int
    batch_group_count: int


@jax.jit(static_argnames=("config", "params", "out_sharding"))
def jfloat_conv_general_dilated(
    lhs: MatmulInput,
    rhs: MatmulInput,
    aux: MatmulAuxInputs,
    config: MatmulConfig,
    params: ConvParams,
    out_sharding: NamedSharding | None,
) -> Array:
    """`lax.conv_general_dilated` under a recipe.

    The contracting axis is the kernel's positions by its input channels, which vary fastest.
    """
    lhs_spec, rhs_spec, out_spec = params.dimension_numbers
    group_count = params.feature_group_count * params.batch_group_count

    def convolve(lhs: MatmulInput, rhs: MatmulInput, aux: MatmulAuxInputs) -> Array:
        x = dequantize_if_lazy(lhs).transpose(lhs_spec[0], *lhs_spec[2:], lhs_spec[1])
        w = rhs.transpose((*rhs_spec[2:], rhs_spec[1], rhs_spec[0]))
        *kernel_shape, channel_count, feature_count = w.shape
        batch_size = x.shape[0] // params.batch_group_count
        patches = Patches(batch_size, x.shape[1:-1], tuple(kernel_shape), *params[:4])
        patch_length = math.prod(kernel_shape) * channel_count
        if group_count == 1:
            x = x.reshape(patches.pixel_count, channel_count)
            w = w.reshape((patch_length, feature_count))
            y = _multiply_patches(x, w, aux, config, patches)
        else:
            x = x.reshape(*x.shape[:-1], params.feature_group_count, channel_count)
            x = jnp.moveaxis(x, -2, 0).reshape(group_count, patches.pixel_count, channel_count)
            w = w.reshape((patch_length, group_count, feature_count // group_count))
            y = _multiply_patches(x, w.transpose((1, 0, 2)), aux, config, patches).swapaxes(0, 1)
        y = y.reshape(batch_size, *patches.output_shape, feature_count)
        return jnp.moveaxis(y, range(y.ndim), (out_spec[0], *out_spec[2:], out_spec[1]))

    return run_with_sharding(out_sharding, convolve, lhs, rhs, aux)


def _multiply_patches(
    x: Array, w: MatmulInput, aux: MatmulAuxInputs, config: MatmulConfig, patches: Patches
) -> Array:
    """Quantize the input instead of its much larger patches, if that gives the same bits."""
    supports_implicit_patches = not (
        config.recipe.accumulator or config.gradient_matmul or config.is_weight_on_left
    )
    if (
        supports_implicit_patches
        and patches.covers_input
        and _is_per_pixel(config.recipe.activation, x.shape[-1])
    ):
        return quantized_matmul(config._replace(patches=patches), x, w, aux)
    batch_axes = tuple(range(x.ndim - 2))
    dimension_numbers = ((x.ndim - 1,), (w.ndim - 2,)), (batch_axes, batch_axes)
    return jfloat_dot_general(patches.extract(x), w, aux, config, dimension_numbers)


def _is_per_pixel(quantizer: Quantizer | None, channel_count: int) -> bool:
    """Return whether `quantizer` gives a pixel the same values in every patch that contains it."""
    if quantizer is None or not isinstance(quantizer.scaling, Blocks):
        return is_position_independent(quantizer)
    free_length, contracting_length = quantizer.scaling.tile_shape
    is_within_pixel = free_length == 1 and channel_count % contracting_length == 0
    return is_within_pixel and is_position_independent(replace(quantizer, scaling=None))
