"""`dequantize`: from packed codes and scales to values."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jfloat import arithmetic, backends, float32 as f32
from jfloat.cast import round_to_float32
from jfloat.formats import DTYPES, E8M0, FP32, Cast, Format, Overflow
from jfloat.pytrees import PyTree
from jfloat.quantization import bit_packing
from jfloat.quantization.arrays import QuantizedArray, check_fields, get_tiling, is_quantized
from jfloat.quantization.scale_rules import RangePolicy
from jfloat.sharding import get_sharding, run_with_sharding
from jfloat.tiling import Shape, Tiling, merge_axis

type Multiply = Callable[[Array, Array], Array]


def dequantize(quantized: PyTree, dtype: DTypeLike | None = None) -> PyTree:
    """Convert packed arrays to their values.

    Args:
        quantized: a `QuantizedArray`, or a tree that contains some. Other leaves are unchanged.
        dtype: a float dtype to which the values are rounded, to nearest. The default is each
            array's own `dtype`, which involves no rounding.

    Returns:
        An array, or a tree of the same structure.

    Example:
        >>> jf.dequantize(jf.quantize([96.0, 20.0, -7.0], "mxfp4")).tolist()
        [96.0, 16.0, -8.0]
    """
    if isinstance(quantized, QuantizedArray):
        return _dequantize(quantized, dtype)
    return jax.tree.map(
        lambda leaf: _dequantize(leaf, dtype) if is_quantized(leaf) else leaf,
        quantized,
        is_leaf=is_quantized,
    )


@jax.jit(static_argnames="dtype")
def _dequantize(quantized: QuantizedArray, dtype: DTypeLike | None) -> Array:
    check_fields(quantized)
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(quantized.dtype if dtype is None else dtype))
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be a float dtype; got {dtype}: convert the result instead")
    return unpack_values(quantized, dtype, RangePolicy.EXACT)


def unpack_values(quantized: QuantizedArray, dtype: np.dtype, policy: RangePolicy) -> Array:
    """Return the values as `dtype`, which rounds them unless it is `quantized.dtype`."""

    def compute_values(quantized: QuantizedArray) -> Array:
        return _compute_values(quantized, dtype, policy).reshape(quantized.shape)

    return run_with_sharding(get_sharding(quantized.codes), compute_values, quantized)


@jax.jit
def decode_scales(quantized: QuantizedArray) -> Array:
    """Return the float32 product of all levels of scale, for each tile."""
    scales = RangePolicy.EXACT.combine_scales(*_decode_scale_levels(quantized))
    return jnp.broadcast_to(scales, get_tiling(quantized).tile_counts)


def _compute_values(quantized: QuantizedArray, dtype: np.dtype, policy: RangePolicy) -> Array:
    format, axis = quantized.quantizer.format, quantized.codes.ndim + quantized.axis
    tiling, row_length = get_tiling(quantized), math.prod(quantized.row)

    def convert(values: Array) -> Array:
        return (
            _round_to_dtype(values, dtype)
            if dtype != quantized.dtype
            else f32.to_dtype(values, dtype)
        )

    if quantized.scales is None and quantized.tensor_scale is None:
        elements = format.decode_low_bits(bit_packing.unpack_codes(quantized.codes, format, axis))
        return convert(merge_axis(elements, axis, row_length))

    # If no period spans two tiles, unpacking fuses with scaling, and only the bytes are padded.
    period_tiling = _split_tiling_into_periods(tiling, format, axis)
    if period_tiling:
        codes = bit_packing.pad_packed_codes(
            quantized.codes, format, axis, period_tiling.padded_shape
        )
    else:
        codes = merge_axis(
            bit_packing.unpack_codes(quantized.codes, format, axis), axis, row_length
        )
        codes = tiling.split(codes).astype(format.code_dtype)
    layout = period_tiling or tiling

    def multiply_tiles(multiply: Multiply, scales: Array) -> Array:
        tiles = codes
        if period_tiling:
            padded = period_tiling._replace(shape=period_tiling.padded_shape)
            tiles = padded.split(bit_packing.unpack_codes(codes, format, axis))
        scales = layout.align(jnp.broadcast_to(scales, tiling.tile_counts))
        return convert(multiply(format.decode_low_bits(tiles), scales))

    if policy is RangePolicy.EXACT:
        tiles = _multiply_exactly(quantized, multiply_tiles)
    else:
        tiles = multiply_tiles(
            jnp.multiply, policy.combine_scales(*_decode_scale_levels(quantized))
        )
    return (
        merge_axis(layout.merge(tiles), axis, row_length) if period_tiling else layout.merge(tiles)
    )


def _multiply_exactly(
    quantized: QuantizedArray, multiply_tiles: Callable[[Multiply, Array], Array]
) -> Array:
    """Call `multiply_tiles` with the scales, and with a multiplication that is exact for them."""
    scale_format, (tile, tensor) = quantized.quantizer.scale_format, _decode_scale_levels(quantized)
    # Native arithmetic is exact if the outermost scale is in range for all possible inner factors.
    inner_formats = [quantized.quantizer.format]
    inner_formats += [scale_format] if scale_format and tensor is not None else []
    low = 2.0**-125 / math.prod(min(inner.smallest_subnormal, 1) for inner in inner_formats)
    high = 2.0**127 / math.prod(max(inner.max, -inner.min, 1) for inner in inner_formats)
    if scale_format == E8M0 and (codes := quantized.scales) is not None:
        # The codes are float32 exponent fields, so decoding is a shift inside each kernel.
        def to_float32_bits() -> Array:
            return codes.astype(jnp.int32) << f32.MANTISSA_BITS

        return backends.select_arithmetic(
            ([to_float32_bits() | 1], low, high),  # The last bit puts the code 0 out of range.
            lambda: multiply_tiles(jnp.multiply, f32.from_bits(to_float32_bits())),
            lambda: multiply_tiles(arithmetic.multiply_by_e8m0, codes),
        )
    outermost = tile if tensor is None else tensor
    assert outermost is not None
    # Computed here, or each scale would be decoded again for every element.
    native_scales, exact = RangePolicy.NATIVE.combine_scales(tile, tensor), RangePolicy.EXACT
    return backends.select_arithmetic(
        ([f32.to_magnitude_bits(outermost)], low, high),
        lambda: multiply_tiles(jnp.multiply, native_scales),
        lambda: multiply_tiles(exact.multiply, exact.combine_scales(tile, tensor)),
    )


def _split_tiling_into_periods(tiling: Tiling, format: Format, axis: int) -> Tiling | None:
    """Return `tiling` for the shape that `unpack_codes` gives, unless a period spans two tiles."""
    period, (shape, tile_shape) = bit_packing.get_period(format), tiling
    if tile_shape[axis] % period and tile_shape[axis] < shape[axis]:
        return None

    def split_shape(lengths: Shape) -> Shape:
        return (*lengths[:axis], -(-lengths[axis] // period), period, *lengths[axis + 1 :])

    return Tiling(split_shape(shape), split_shape(tile_shape))


def _decode_scale_levels(quantized: QuantizedArray) -> tuple[Array | None, Array | None]:
    """Return the float32 tile scales and tensor scale, which broadcast to the tile counts."""
    scale_format = quantized.quantizer.scale_format
    tile, tensor = quantized.scales, quantized.tensor_scale
    if tile is not None and scale_format is not None:
        tile = (
            round_to_float32(tile) if scale_format == FP32 else scale_format.decode_low_bits(tile)
        )
    if tensor is not None:
        tensor = tensor.reshape(tensor.shape + (1,) * (quantized.codes.ndim - tensor.ndim))
    return lax.stop_gradient((tile, tensor))


def _round_to_dtype(values: Array, dtype: np.dtype) -> Array:
    """Round float32 to nearest in `dtype`. Overflow gives Inf, or NaN if `dtype` has no Inf."""
    if dtype.itemsize < 4:
        format = DTYPES[dtype.name]
        overflow = math.inf if format.has_inf else math.nan
        values = format.round(values, Cast(format.default_rounding, Overflow(overflow, overflow)))
    return f32.to_dtype(values, dtype)
