"""Write the layouts of gpt-oss, ModelOpt and DeepSeek: a `QuantizedArray` under other names."""

from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from jfloat.cast import find_dtype
from jfloat.checkpoint.lazy_tree import (
    ArraySpec,
    LazyLeaf,
    LazyTree,
    Leaf,
    TaggedArray,
    format_path,
    get_leaf_shape,
    infer_quantized_spec,
    list_leaves,
    to_lazy_leaf,
    transpose_weight,
)
from jfloat.checkpoint.safetensors_io import (
    FLOAT32,
    HEADER_NAME_BY_DTYPE,
    METADATA_KEY,
    UINT8,
    TensorGroup,
)
from jfloat.checkpoint.weight_axes import infer_expert_axis, is_fused_experts
from jfloat.checkpoint.weight_groups import MXFP4_BLOCK_BYTES
from jfloat.quantization import Blocks, QuantizedArray, Quantizer, as_quantizer
from jfloat.tiling import Shape


class WeightLayout(NamedTuple):
    """How another library stores the codes and scales of one quantized weight."""

    name: str
    quantizers: tuple[str, ...]
    """The usual quantizer, followed by any variants that have another scale format."""
    suffix_variants: tuple[tuple[str, ...], ...]
    """For each naming convention, what the codes and the scales append to the weight's name."""
    row_multiple: int = 1
    """The length of the quantized axis must be a multiple of this."""
    has_block_axis: bool = False
    """Whether all tensors are uint8, and the codes have a last axis for the bytes of a block."""
    expert_suffixes: tuple[str, ...] = ()
    """The suffixes of fused experts, if these may have blocks along either of their last axes."""

    def get_tensor_names(self, weight_name: str, shape: Shape) -> list[str]:
        # OpenAI's files have "mlp1_weight.blocks", and those for transformers have "proj_blocks".
        suffixes = self.suffix_variants[-1 if weight_name.endswith("_weight") else 0]
        if self.expert_suffixes and is_fused_experts(weight_name, shape):
            suffixes = self.expert_suffixes
        return [weight_name + suffix for suffix in suffixes]

    def get_tensor_specs(self, weight: QuantizedArray) -> list[ArraySpec]:
        codes, scales, *tensor_scale = jax.tree.leaves(weight)
        if self.has_block_axis:
            return [ArraySpec(UINT8, (*scales.shape, MXFP4_BLOCK_BYTES)), scales]
        format, scale_format = weight.quantizer.format, weight.quantizer.scale_format
        assert scale_format is not None
        code_dtype = np.dtype(find_dtype(format)) if format.bits == 8 else UINT8
        scale_dtype = np.dtype(find_dtype(scale_format))
        specs = [ArraySpec(code_dtype, codes.shape), ArraySpec(scale_dtype, scales.shape)]
        return specs + tensor_scale


LAYOUTS = {
    layout.name: layout
    for layout in (
        WeightLayout(
            "gpt-oss",
            quantizers=("mxfp4",),
            suffix_variants=(("_blocks", "_scales"), (".blocks", ".scales")),
            row_multiple=32,
            has_block_axis=True,
        ),
        WeightLayout(
            "modelopt",
            quantizers=("nvfp4",),
            suffix_variants=(("", "_scale", "_scale_2"),),
            row_multiple=16,
            expert_suffixes=("", "_weight_scale", "_weight_scale_2"),
        ),
        WeightLayout(
            "deepseek",
            quantizers=("e4m3:block128x128", "e4m3:block128x128,bf16", "e4m3:mx128x128"),
            suffix_variants=(("", "_scale_inv"),),
        ),
    )
}


def serialize_tree(tree: LazyTree, layout_name: str) -> list[TensorGroup]:
    """Return the tensors of `tree`, named by their paths joined with dots, as in PyTorch."""
    named_leaves = [(format_path(path, "."), leaf) for path, leaf in list_leaves(tree)]
    groups, shapes = [], {name: get_leaf_shape(leaf) for name, leaf in named_leaves}
    for name, original_leaf in named_leaves:
        leaf = to_exportable_leaf(original_leaf, name, layout_name)
        if layout_name == "gpt-oss" and is_fused_experts(name, shapes[name]):
            leaf = _orient_experts(leaf, name, infer_expert_axis(name, shapes))
        names, specs = [name], leaf.array_specs
        if isinstance(leaf.spec, QuantizedArray):
            layout = LAYOUTS[layout_name]
            _check_weight_fits_layout(leaf.spec, name, layout)
            names = layout.get_tensor_names(name, shapes[name])
            specs = layout.get_tensor_specs(leaf.spec)
        groups.append(TensorGroup(dict(zip(names, specs, strict=True)), leaf.read_arrays))
    return groups


def _orient_experts(leaf: LazyLeaf, name: str, input_axis: int | None) -> LazyLeaf:
    """transformers has plain experts as [experts, in, out], and blocks as [experts, out, in]."""
    if not isinstance(leaf.spec, QuantizedArray):
        return leaf
    if input_axis not in (None, leaf.spec.axis):
        raise ValueError(
            f"layout 'gpt-oss' needs blocks along the inputs, which are axis {input_axis} of "
            f"{name!r}; got axis {leaf.spec.axis}. Quantize it along axis {input_axis}"
        )
    return transpose_weight(leaf) if leaf.spec.axis == -2 else leaf


def has_exportable_quantizer(weight: LazyLeaf) -> bool:
    """Whether some layout stores the quantizer of `weight`."""
    assert isinstance(weight.spec, QuantizedArray)
    return any(_is_supported(weight.spec.quantizer, layout) for layout in LAYOUTS.values())


def _is_supported(quantizer: Quantizer, layout: WeightLayout) -> bool:
    supported = [_get_decoding_parameters(as_quantizer(spec)) for spec in layout.quantizers]
    return _get_decoding_parameters(quantizer) in supported


def is_flat_tensor_dict(tree: LazyTree) -> bool:
    """Whether `tree` maps names to arrays of safetensors dtypes, and so needs no metadata."""
    return isinstance(tree, dict) and all(
        isinstance(name, str)
        and name != METADATA_KEY
        and isinstance(leaf, LazyLeaf)
        and isinstance(leaf.spec, ArraySpec)
        and leaf.spec.dtype in HEADER_NAME_BY_DTYPE
        for name, leaf in tree.items()
    )


def to_exportable_leaf(leaf: Leaf, name: str, layout_name: str) -> LazyLeaf:
    """Convert a Python number to an array, and reject a leaf that other tools cannot read."""
    if isinstance(leaf, int | float):
        leaf = to_lazy_leaf(np.asarray(leaf), name)
    if isinstance(leaf, str):
        actual = "a string"
    elif isinstance(leaf.spec, TaggedArray) and leaf.spec.is_key:
        actual = "a random key"
    elif (dtype := leaf.array_specs[0].dtype) not in HEADER_NAME_BY_DTYPE:
        actual = f"an array of {dtype}"
    else:
        return leaf
    raise ValueError(
        f"layout {layout_name!r} stores only arrays of safetensors dtypes; {name!r} is {actual}. "
        "Remove it from the tree, or use layout 'jfloat'"
    )


def _check_weight_fits_layout(weight: QuantizedArray, name: str, layout: WeightLayout) -> None:
    if not _is_supported(weight.quantizer, layout):
        raise ValueError(
            f"layout {layout.name!r} stores {layout.quantizers[0]}; {name!r} is "
            f"{weight.quantizer.name}. Quantize it to {layout.quantizers[0]}, or use another layout"
        )
    scaling = weight.quantizer.scaling
    assert isinstance(scaling, Blocks)
    # Square tiles of one-byte codes have the same bytes along either axis.
    has_square_tiles = not isinstance(scaling.size, int)
    is_expert_stack = bool(layout.expert_suffixes) and len(weight.shape) == 3
    supported_axes = (-1, -2) if has_square_tiles or is_expert_stack else (-1,)
    alternatives = "Use layout 'jfloat', or leave the tensor unquantized (jfloat pack --keep)"
    if weight.axis not in supported_axes or len(weight.row) != 1:
        raise ValueError(
            f"layout {layout.name!r} needs blocks along the last axis; {name!r} has shape "
            f"{weight.shape} and blocks along axis {weight.axis}, in rows of shape {weight.row}. "
            f"{alternatives}, or quantize its last axis (jfloat pack --axis last, or transpose it "
            "before calling `quantize`)"
        )
    if weight.shape[weight.axis] % layout.row_multiple:
        raise ValueError(
            f"layout {layout.name!r} needs whole blocks, so the length of axis {weight.axis} must "
            f"be a multiple of {layout.row_multiple}; {name!r} has shape {weight.shape}. "
            f"{alternatives}"
        )
    unmapped = infer_quantized_spec(ArraySpec(FLOAT32, weight.shape), weight.quantizer, weight.axis)
    if is_expert_stack and weight.tensor_scale == ArraySpec(FLOAT32, weight.shape[:1]):
        unmapped = replace(unmapped, tensor_scale=weight.tensor_scale)
    if jax.tree.leaves(unmapped) != jax.tree.leaves(weight):
        raise ValueError(
            f"layout {layout.name!r} cannot store the batched scales that vmap gave {name!r}: "
            "quantize the stack without vmap, or export each of its matrices separately"
        )


def _get_decoding_parameters(quantizer: Quantizer) -> tuple[object, ...]:
    """Return what determines the values of stored codes. The scale rule and rounding do not."""
    scaling = quantizer.scaling
    if not isinstance(scaling, Blocks):
        return (quantizer.format,)
    return quantizer.format, scaling.size, scaling.scale_format, scaling.tensor_scale
