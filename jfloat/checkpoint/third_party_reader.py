"""Turn the tensors of another library's checkpoint into weights, and list those that are none."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jfloat.checkpoint import bitsandbytes
from jfloat.checkpoint.lazy_tree import ArraySpec, LazyLeaf, get_leaf_shape
from jfloat.checkpoint.model_config import ModelConfig
from jfloat.checkpoint.safetensors_io import FLOAT32, StoredTensor, UnsupportedSpec
from jfloat.checkpoint.scaled_weights import join_scaled_weight
from jfloat.checkpoint.tensor_names import split_name
from jfloat.checkpoint.third_party_layouts import has_exportable_quantizer
from jfloat.checkpoint.weight_axes import AxisInference
from jfloat.checkpoint.weight_groups import WeightGroup, find_weight_groups
from jfloat.pytrees import PyTree
from jfloat.quantization import QuantizedArray, Quantizer

_UNSCALED_FP4, _FP4_DTYPE = Quantizer("e2m1", None), np.dtype(jnp.float4_e2m1fn)
_WEIGHT_SCALE = re.compile(
    r"(?P<weight>.*weight)_(global_)?(scale|zero_point)(?P<variant>_inv|_2)?"
)
_SCALE_IN_SHARD = re.compile(r"scale|zero|biases")
_SHARD_HINT = "If the file is one of several shards, pass their directory"


class UnknownWeight(NamedTuple):
    """A quantized weight whose values jfloat cannot compute."""

    tensor_names: list[str]
    reason: str
    """A sentence that names the weight."""


def wrap_tensors(tensors: Mapping[str, StoredTensor]) -> dict[str, LazyLeaf]:
    """Return each tensor as it is stored. An F4 tensor becomes unscaled E2M1."""
    return {name: _wrap_tensor(tensor) for name, tensor in tensors.items()}


def _wrap_tensor(tensor: StoredTensor) -> LazyLeaf:
    if not tensor.is_fp4:
        return LazyLeaf(tensor.spec, tensor.read)

    def build_weight(codes: PyTree, tensor_scale: PyTree) -> QuantizedArray:
        row_shape = (2 * tensor.spec.shape[-1],)
        return QuantizedArray(codes, None, tensor_scale, _UNSCALED_FP4, FLOAT32, -1, row_shape)

    spec = build_weight(tensor.spec, ArraySpec(FLOAT32, ()))
    return LazyLeaf(spec, lambda: build_weight(tensor.read(), np.float32(1)))


def join_weights(
    stored: Mapping[str, LazyLeaf], file: Path, *, for_conversion: bool
) -> tuple[dict[str, LazyLeaf], list[UnknownWeight]]:
    """Make the tensors of each weight one leaf. Those of an unknown weight stay as they are.

    Args:
        stored: the tensors by name.
        file: the safetensors file or the shard index that they are from.
        for_conversion: whether the caller reports the unknown weights. If not, a weight that
            `export` may have written is joined even if its layer has other tensors, and an
            unsupported bitsandbytes type is an error.

    Raises:
        ValueError: if a weight in a known layout is incomplete or inconsistent.
    """
    try:
        return _join_weights(stored, file, for_conversion)
    except ValueError as error:
        raise ValueError(f"{file} is inconsistent or has an unsupported layout: {error}") from None


def _join_weights(
    stored: Mapping[str, LazyLeaf], file: Path, for_conversion: bool
) -> tuple[dict[str, LazyLeaf], list[UnknownWeight]]:
    for name, leaf in stored.items():
        if isinstance(leaf.spec, UnsupportedSpec):
            raise ValueError(f"cannot read tensor {name!r}: {leaf.spec} is not supported")
    leaves, config = dict(stored), ModelConfig(file)
    weights = bitsandbytes.pop_weights(leaves, skip_other_types=for_conversion)
    specs, unknown_weights = get_stored_specs(leaves), []
    is_shard = file.match("*-of-[0-9]*.safetensors")
    axes = AxisInference({name: get_leaf_shape(leaf) for name, leaf in leaves.items()}, config)
    for group in find_weight_groups(specs):
        is_fp4 = isinstance(leaves[group.codes].spec, QuantizedArray)
        code_spec = replace(specs[group.codes], dtype=_FP4_DTYPE) if is_fp4 else specs[group.codes]
        if not group.scale and not _needs_scale(group, code_spec, is_shard, config):
            continue
        weight = join_scaled_weight(group, stored, specs, config, axes) if group.scale else None
        # Symmetric compressed-tensors checkpoints may store zero points, all of which are zero.
        zero_points = [f"{group.name}_zero_point"], [f"{split_name(group.name)[0]}zero_point"]
        if (
            weight
            and group.others in zero_points
            and not _has_nonzero_byte(leaves[group.others[0]])
        ):
            del leaves[group.others.pop()]
        if weight and group.others and not for_conversion and has_exportable_quantizer(weight):
            group.others.clear()
        if weight and not group.others:
            weights[group.name] = weight
            for name in group.tensor_names:
                del leaves[name]
        else:
            unknown_weights.append(describe_group(group, specs))
    if duplicates := weights.keys() & leaves.keys():
        raise ValueError(f"it has two tensors named {min(duplicates)!r}")
    grouped_names = {name for weight in unknown_weights for name in weight.tensor_names}
    for name in sorted(leaves.keys() & specs.keys() - grouped_names):
        match = _WEIGHT_SCALE.fullmatch(name)
        if match and match["variant"] and match["weight"] not in stored:
            raise _create_missing_part_error(match["weight"])
        is_matrix_in_shard = is_shard and len(specs[name].shape) > 1
        if match or (is_matrix_in_shard and _SCALE_IN_SHARD.search(split_name(name)[1])):
            reason = f"{name!r} is a scale or a zero point, but there are no codes. {_SHARD_HINT}"
            # The codes may have been cast to a wider float dtype.
            names = [match["weight"], name] if match and match["weight"] in leaves else [name]
            unknown_weights.append(UnknownWeight(names, reason))
    return dict(sorted((leaves | weights).items())), unknown_weights


def get_stored_specs(leaves: Mapping[str, LazyLeaf]) -> dict[str, ArraySpec]:
    """Return the spec of each leaf that is one tensor. Those of F4 tensors describe the bytes."""
    return {
        name: leaf.array_specs[0]
        for name, leaf in leaves.items()
        if isinstance(leaf.spec, ArraySpec)
        or (isinstance(leaf.spec, QuantizedArray) and _is_fp4_tensor(leaf.spec))
    }


def _is_fp4_tensor(spec: QuantizedArray) -> bool:
    return spec.quantizer == _UNSCALED_FP4 and spec.axis == -1 and len(spec.row) == 1


def describe_group(group: WeightGroup, specs: Mapping[str, ArraySpec]) -> UnknownWeight:
    module = split_name(group.codes)[0]
    tensors = ", ".join(f"{name.removeprefix(module)} {specs[name]}" for name in group.tensor_names)
    reason = f"{group.codes!r} is quantized in a layout that jfloat does not read ({tensors})"
    if len(group.tensor_names) == 1:
        reason = f"{group.codes!r} has codes ({specs[group.codes]}) but no scale. {_SHARD_HINT}"
    return UnknownWeight(group.tensor_names, reason)


def _needs_scale(group: WeightGroup, codes: ArraySpec, is_shard: bool, config: ModelConfig) -> bool:
    """Whether codes without a known scale are a quantized weight, and not values or a buffer."""
    if group.has_block_axis:
        raise _create_missing_part_error(group.codes.removesuffix("blocks") + "scales")
    if f"{group.name}_scale_2" in group.others and group.name == group.codes:
        raise _create_missing_part_error(f"{group.name}_scale")
    if group.others or len(codes.shape) < 2:
        return bool(group.others)
    if jnp.issubdtype(codes.dtype, jnp.floating):
        return is_shard or bool(config.find_values("quantization_config"))
    return group.name.endswith("weight")


def _has_nonzero_byte(leaf: LazyLeaf) -> bool:
    return bool(leaf.read_arrays()[0].reshape(-1).view(np.uint8).any())


def _create_missing_part_error(name: str) -> ValueError:
    return ValueError(f"it has part of a quantized weight, but {name!r} is missing. {_SHARD_HINT}")
