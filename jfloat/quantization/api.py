"""`fake_quantize` and `quantize`."""

import functools
from typing import NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jfloat.cast import ExactInput, apply_straight_through, as_exact_input
from jfloat.formats import FP32, Cast
from jfloat.quantization.arrays import QuantizedArray
from jfloat.quantization.bit_packing import pack_codes
from jfloat.quantization.pipeline import Output, compute_quantized_values, run_pipeline
from jfloat.quantization.quantizer import Quantizer
from jfloat.quantization.registry import QuantizerLike, as_quantizer
from jfloat.quantization.scale_rules import RangePolicy
from jfloat.rounding import Seed, as_seed
from jfloat.scaled_array import ScaledArray
from jfloat.sharding import get_sharding, run_with_sharding
from jfloat.tiling import Shape
from jfloat.validation import check_integer


def fake_quantize(
    x: ArrayLike, quantizer: QuantizerLike, *, axis: int = -1, key: Array | None = None
) -> Array:
    """Quantize `x` and dequantize it again. The gradient is straight-through.

    Args:
        x: real floats or integers.
        quantizer: a `Quantizer` or its name.
        axis: the axis that a matmul would contract. Blocks and channels run along it.
        key: the JAX random key for stochastic rounding.

    Returns:
        An array of `x`'s dtype if that represents every possible result, and float32 otherwise.

    Example:
        >>> jf.fake_quantize([96.0, 20.0, -7.0], "mxfp4").tolist()
        [96.0, 16.0, -8.0]
    """
    return _fake_quantize(as_exact_input(x), key, as_quantizer(quantizer), axis)


def quantize(
    x: ArrayLike, quantizer: QuantizerLike, *, axis: int = -1, key: Array | None = None
) -> QuantizedArray:
    """Quantize `x` to bit-packed codes and scales.

    Args:
        x, quantizer, axis, key: as in `fake_quantize`.

    Returns:
        A `QuantizedArray`, which `dequantize` converts to the result of `fake_quantize`.

    Example:
        >>> jf.quantize(jnp.ones(64), "mxfp4")
        QuantizedArray(mxfp4, shape=(64,), dtype=float32, axis=-1, 34 bytes, 4.25 bits an element)
    """
    return _quantize(as_exact_input(x), key, as_quantizer(quantizer), axis)


def normalize_axis(shape: Shape, axis: int) -> int:
    """Validate `axis`, and return it as a non-negative index. A scalar counts as a vector."""
    rank = max(len(shape), 1)
    return check_integer(f"axis, for an array of shape {shape},", axis, -rank, rank - 1) % rank


def pack_scaled_array(
    scaled: ScaledArray, x: ExactInput, quantizer: Quantizer, axis: int
) -> QuantizedArray:
    """Bit-pack the codes and scales that the pipeline made of `x`."""
    codes, scales = jnp.atleast_1d(scaled.merge_tiles(scaled.elements)), scaled.scales
    if scales is not None and scaled.tiling and (scale_format := quantizer.scale_format):
        if scale_format != FP32:
            cast = Cast(scale_format.default_rounding, scale_format.saturating_overflow)
            scales = scale_format.mask_codes(scale_format.encode(scales, cast))
        scales = scales.reshape(scaled.tiling.tile_counts)
    arrays = pack_codes(codes, quantizer.format, axis), scales, scaled.tensor_scale
    dtype, row = quantizer.get_result_dtype(x.dtype), x.shape[axis : axis + 1]
    return QuantizedArray(*arrays, quantizer, dtype, axis - codes.ndim, row)


@jax.jit(static_argnames=("quantizer", "axis"))
def _fake_quantize(x: ExactInput, key: Array | None, quantizer: Quantizer, axis: int) -> Array:
    axis = normalize_axis(x.shape, axis)

    def compute_values(x: ExactInput, seed: Seed | None) -> Array:
        return compute_quantized_values(x, quantizer, axis, seed)

    kernel = functools.partial(apply_straight_through, compute_values)
    return run_with_sharding(get_sharding(x), kernel, x, as_seed(key))


@jax.jit(static_argnames=("quantizer", "axis"))
def _quantize(x: ExactInput, key: Array | None, quantizer: Quantizer, axis: int) -> QuantizedArray:
    kernel = functools.partial(_compute_packed, quantizer, normalize_axis(x.shape, axis))
    return run_with_sharding(get_sharding(x), kernel, x, as_seed(key))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _compute_packed(
    quantizer: Quantizer, axis: int, x: ExactInput, seed: Seed | None
) -> QuantizedArray:
    scaled = run_pipeline(x, quantizer, axis, seed, RangePolicy.EXACT, Output.CODES)
    return pack_scaled_array(scaled, x, quantizer, axis)


@_compute_packed.defjvp
def _reject_differentiation(*args: object) -> NoReturn:
    # JAX would otherwise differentiate the codes to zero, with no error.
    raise TypeError(
        "quantize returns integer codes, which have no gradient: use fake_quantize to train "
        "through a quantizer, or apply jax.lax.stop_gradient to x"
    )
