"""Join codes and the scales that multiply them into a `QuantizedArray`.

The dtypes give the formats, and the shapes give the tiles. This one reader serves gpt-oss,
ModelOpt, DeepSeek, compressed-tensors' 8-bit layouts and their variants.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jfloat.checkpoint.lazy_tree import ArraySpec, LazyLeaf
from jfloat.checkpoint.model_config import ModelConfig
from jfloat.checkpoint.safetensors_io import FLOAT32, UINT8
from jfloat.checkpoint.weight_axes import AxisInference
from jfloat.checkpoint.weight_groups import MXFP4_BLOCK_BYTES, WeightGroup
from jfloat.formats import DTYPES, E8M0, FP32, Format, as_format
from jfloat.pytrees import PyTree
from jfloat.quantization import Blocks, PerChannel, PerTensor, QuantizedArray, Quantizer
from jfloat.tiling import Shape

_E2M1, _E4M3, _INT8 = map(as_format, ("e2m1", "e4m3", "int8"))
_MX_BLOCK_LENGTH, _NVFP4_BLOCK_LENGTH = 32, 16
_DEEPSEEK_TILE_SHAPE = (128, 128)
# Other libraries also store pairs of 4-bit codes as int8.
_METHODS_WITH_INT8_CODES = ("compressed-tensors", "modelopt")


class _Layout(NamedTuple):
    quantizer: Quantizer
    axis: int
    scale_shape: Shape
    """The shape of the scales, or of the tensor scale if the quantizer has no others."""


def join_scaled_weight(
    group: WeightGroup,
    leaves: Mapping[str, LazyLeaf],
    specs: Mapping[str, ArraySpec],
    config: ModelConfig,
    axes: AxisInference,
) -> LazyLeaf | None:
    """Return the weight, or `None` if its layout is unknown. Raise if it is inconsistent."""
    assert group.scale is not None
    code_spec, scale_spec = specs[group.codes], specs[group.scale]
    if group.has_block_axis:
        *leading_shape, block_count, _ = code_spec.shape
        code_spec = ArraySpec(UINT8, (*leading_shape, block_count * MXFP4_BLOCK_BYTES))
    if (formats := _infer_formats(group, code_spec, scale_spec, config)) is None:
        return None
    format, scale_format = formats
    if format == _E2M1:
        layouts = _list_fp4_layouts(code_spec.shape, scale_format, group.has_block_axis)
        layout = next((item for item in layouts if item.scale_shape == scale_spec.shape), None)
    else:
        if scale_spec.size > 1 and len(scale_spec.shape) < len(code_spec.shape):
            input_axes = axes.find_known_axes(group.codes)
            shapes = _list_broadcast_shapes(scale_spec.shape, code_spec.shape, input_axes)
            if not shapes and len(code_spec.shape) > 2:  # The axes of a stack are only inferred.
                shapes = _list_broadcast_shapes(scale_spec.shape, code_spec.shape, ())
            if len(shapes) > 1:
                return None
            scale_spec = ArraySpec(scale_spec.dtype, shapes[0]) if shapes else scale_spec
        declared = _list_declared_tile_shapes(config)
        layout = _infer_8_bit_layout(format, scale_format, code_spec.shape, scale_spec, declared)
    stack_shape = _infer_stack_shape(specs.get(group.tensor_scale or ""), code_spec.shape)
    if layout is None or stack_shape is None:
        if not (group.has_block_axis or group.tensor_scale or group.scale.endswith("_scale_inv")):
            return None  # Many layouts use the other names.
        scales = ", ".join(f"{specs[name]}" for name in (group.scale, group.tensor_scale) if name)
        raise ValueError(
            f"the scales of {group.name!r} must have one entry for each tile of its codes, which "
            f"are {specs[group.codes]}; got {scales}. Tiles of an unusual size need "
            "quantization_config.weight_block_size in config.json"
        )
    quantizer, axis, scale_shape = layout
    scale_name, row_shape = group.scale, (code_spec.shape[axis] * 8 // format.bits,)
    has_float32_scales = quantizer.scale_format in (None, FP32)
    scale_dtype = FLOAT32 if has_float32_scales else scale_format.code_dtype

    def build_weight(codes: PyTree, scales: PyTree, tensor_scale: PyTree) -> QuantizedArray:
        if quantizer.scale_format is None:
            scales, tensor_scale = None, scales
        tensor_scale = tensor_scale if quantizer.has_tensor_scale else None
        return QuantizedArray(codes, scales, tensor_scale, quantizer, FLOAT32, axis, row_shape)

    def read_array(name: str, shape: Shape) -> np.ndarray:
        return leaves[name].read_arrays()[0].reshape(shape)

    def read_weight() -> QuantizedArray:
        scales, name = read_array(scale_name, scale_shape), group.tensor_scale
        return build_weight(
            read_array(group.codes, code_spec.shape).view(UINT8),
            scales.astype(FLOAT32) if has_float32_scales else scales.view(scale_dtype),
            read_array(name, stack_shape).astype(FLOAT32) if name else np.float32(1),
        )

    spec = build_weight(
        ArraySpec(UINT8, code_spec.shape),
        ArraySpec(scale_dtype, scale_shape),
        ArraySpec(FLOAT32, stack_shape),
    )
    return LazyLeaf(spec, read_weight)


def _infer_formats(
    group: WeightGroup, codes: ArraySpec, scale: ArraySpec, config: ModelConfig
) -> tuple[Format, Format] | None:
    """Return the formats of the elements and of the scales."""
    scale_format = E8M0 if scale.dtype == UINT8 else DTYPES.get(scale.dtype.name)
    has_float_scale = scale.dtype.name in ("float32", "bfloat16", "float16")
    if group.tensor_scale:
        is_nvfp4 = (codes.dtype, scale_format) == (UINT8, _E4M3)
        return (_E2M1, _E4M3) if is_nvfp4 else None
    if scale_format is None or not (has_float_scale or scale_format == E8M0):
        return None
    if codes.dtype.name.startswith("float8"):
        return DTYPES[codes.dtype.name], scale_format
    if codes.dtype == UINT8:
        return None if has_float_scale else (_E2M1, E8M0)
    if codes.dtype != np.int8:
        return None
    # DeepSeek's names stand for pairs of E2M1 codes in int8, and "weight_scale" for integers.
    assert group.scale is not None
    if not group.scale.endswith("_scale"):
        return None if has_float_scale else (_E2M1, E8M0)
    methods = config.find_values("quant_method")
    is_int8 = has_float_scale and all(method in _METHODS_WITH_INT8_CODES for method in methods)
    return (_INT8, scale_format) if is_int8 else None


def _list_fp4_layouts(
    code_shape: Shape, scale_format: Format, has_block_axis: bool
) -> Iterator[_Layout]:
    """Yield MXFP4's or NVFP4's layouts. Fused experts may have their inputs on axis -2."""
    scalings = [Blocks(_MX_BLOCK_LENGTH)]
    if scale_format != E8M0:
        scalings = [
            Blocks(length, _E4M3, tensor_scale=True, reciprocal=True)
            for length in (_NVFP4_BLOCK_LENGTH, _MX_BLOCK_LENGTH)
        ]
    for axis in (-1, -2) if len(code_shape) > 2 and not has_block_axis else (-1,):
        for scaling in scalings:
            scale_shape = list(code_shape)
            scale_shape[axis], remainder = divmod(2 * code_shape[axis], scaling.tile_shape[1])
            if not remainder:
                yield _Layout(Quantizer(_E2M1, scaling), axis, tuple(scale_shape))


def _list_broadcast_shapes(
    scale_shape: Shape, code_shape: Shape, input_axes: tuple[int, ...]
) -> list[Shape]:
    """Return each way to give a scale the rank of its codes, without varying along the inputs."""
    lengths = tuple(length for length in scale_shape if length != 1)
    all_axes = range(-len(code_shape), 0)
    return [
        tuple(code_shape[axis] if axis in kept_axes else 1 for axis in all_axes)
        for kept_axes in itertools.combinations(set(all_axes) - set(input_axes), len(lengths))
        if tuple(code_shape[axis] for axis in sorted(kept_axes)) == lengths
    ]


@functools.lru_cache(maxsize=1024)  # A model may have many thousands of equal experts.
def _infer_8_bit_layout(
    format: Format,
    scale_format: Format,
    shape: Shape,
    scale: ArraySpec,
    declared: tuple[tuple[int, int], ...],
) -> _Layout | None:
    rank, scale_shape = len(shape), scale.shape
    if rank == 2 and len(scale_shape) == 4 and scale_shape[1::2] == (1, 1):
        scale_shape = scale_shape[::2]  # ModelOpt keeps the axes that it reduced.

    def try_tiles(*tile_shapes: tuple[int, int]) -> _Layout | None:
        for scaling in (Blocks(tile_shape, scale_format) for tile_shape in tile_shapes):
            if scaling.get_tiling(shape, rank - 1).tile_counts == scale_shape:
                return _Layout(Quantizer(format, scaling), -1, scale_shape)
        return None

    # Only these sizes may leave a partial tile at the edge, which the shapes alone cannot show.
    if layout := try_tiles(*declared, *[(1, _MX_BLOCK_LENGTH)] * (scale_format == E8M0)):
        return layout
    if scale.size != 1 and len(scale_shape) < rank:
        return None
    if scale_format != E8M0:
        if (stack_shape := _infer_stack_shape(scale, shape)) is not None:
            return _Layout(Quantizer(format, PerTensor()), -1, stack_shape)
        for axis in range(-1, -rank - 1, -1):
            if scale_shape == (*shape[:axis], 1, *shape[rank + axis + 1 :]):
                return _Layout(Quantizer(format, PerChannel()), axis, scale_shape)
    scale_shape = (1,) * rank if scale.size == 1 else scale_shape
    if len(scale_shape) != rank or not (scale.size and math.prod(shape)):
        return None
    lengths, counts = (1, *shape)[-2:], (1, *scale_shape)[-2:]
    if lengths[0] % counts[0] or lengths[1] % counts[1]:
        return None
    return try_tiles((lengths[0] // counts[0], lengths[1] // counts[1]))


def _list_declared_tile_shapes(config: ModelConfig) -> tuple[tuple[int, int], ...]:
    sizes = config.find_values("weight_block_size", "block_structure") or [_DEEPSEEK_TILE_SHAPE]
    tile_shapes = []
    for size in *sizes, *((1, length) for length in config.find_values("group_size")):
        match size:
            case [int(row_count), int(column_count)] if row_count > 0 and column_count > 0:
                tile_shapes.append((row_count, column_count))
    return tuple(tile_shapes)


def _infer_stack_shape(scale: ArraySpec | None, code_shape: Shape) -> Shape | None:
    """Return the leading axes over which a scale varies, if it is constant in each matrix."""
    if scale is None or scale.size == 1:
        return ()
    for rank in range(1, len(code_shape) - 1):
        if scale.shape[:rank] == code_shape[:rank] and scale.size == math.prod(code_shape[:rank]):
            return code_shape[:rank]
    return None
