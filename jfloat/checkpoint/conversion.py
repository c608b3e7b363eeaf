"""A checkpoint as `pack` and `unpack` see it: the weights of a model, and what belongs to them."""

import contextlib
import re
from collections.abc import Callable, Iterator

from jfloat.checkpoint.api import Checkpoint, PathLike, open_stored
from jfloat.checkpoint.lazy_tree import (
    ArraySpec,
    LazyLeaf,
    LazyTree,
    format_path,
    get_leaf_shape,
    list_leaves,
    transpose_weight,
)
from jfloat.checkpoint.model_config import ModelConfig
from jfloat.checkpoint.tensor_names import (
    get_layer_prefix,
    has_quantization_word,
    has_weight_name,
    is_activation_scale,
    is_bias,
    is_smoothing_scale,
    split_name,
)
from jfloat.checkpoint.third_party_layouts import LAYOUTS
from jfloat.checkpoint.third_party_reader import (
    UnknownWeight,
    describe_group,
    get_stored_specs,
    join_weights,
)
from jfloat.checkpoint.weight_axes import AxisInference, infer_expert_axis, is_fused_experts
from jfloat.checkpoint.weight_groups import find_weight_groups, is_wide_float
from jfloat.pytrees import PyTree, split_path
from jfloat.quantization import QuantizedArray

# `pack` sets this metadata key if it keeps a weight in an unknown layout, so that `unpack` can tell
# its tensors from the arrays of a tree that `save` wrote.
_UNKNOWN_LAYOUT_KEY = "jfloat_unknown_layout"
_OPENAI_EXPERTS = re.compile(r".*mlp[12]_weight")
_NOT_A_LINEAR_LAYER = re.compile(
    r"(^|.*\.)(\w*embed\w*|wte|wpe|shared|lm_head|gate|router|relative_attention_bias)\.weight"
)


class SourceModel:
    """The tensors of an open checkpoint, with each quantized weight as one leaf.

    A weight has the axes of its unquantized form. The methods take and return the names that
    `format_path` gives.
    """

    def __init__(self, checkpoint: Checkpoint, is_ordinary: Callable[[str], bool]) -> None:
        self.checkpoint, self.config = checkpoint, ModelConfig(checkpoint.files[0])
        tree: PyTree = checkpoint.tree
        is_flat = isinstance(tree, dict) and all(
            isinstance(name, str) and isinstance(leaf, LazyLeaf) for name, leaf in tree.items()
        )
        stored = _get_leaves_by_name(tree)
        candidates = {name: leaf for name, leaf in stored.items() if not is_ordinary(name)}
        self.unknown_weights: list[UnknownWeight]
        self._removable = candidates if is_flat else {}
        if is_flat:  # A file that `pack` wrote may have other libraries' weights too.
            joined, self.unknown_weights = join_weights(
                candidates, checkpoint.files[0], for_conversion=True
            )
            joined = _transpose_gpt_oss_experts(joined, stored)
            tree = {
                name: joined.get(name, leaf)
                for name, leaf in stored.items()
                if name in joined or name not in candidates
            } | joined
        else:
            specs = get_stored_specs(candidates)
            groups = (group for group in find_weight_groups(specs) if group.scale or group.others)
            self.unknown_weights = [describe_group(group, specs) for group in groups]
        self.tree: LazyTree = tree
        self.leaves = _get_leaves_by_name(tree)
        self._shapes = {name: get_leaf_shape(leaf) for name, leaf in self.leaves.items()}
        self._axes = AxisInference(self._shapes, self.config)

    def list_unreadable_weights(self) -> list[UnknownWeight]:
        """Return the unknown weights that are not just ordinary arrays of a saved tree.

        `save` stores any arrays side by side, so in its files the shapes alone show nothing.
        """
        if self.checkpoint.version is None or _UNKNOWN_LAYOUT_KEY in self.checkpoint.metadata:
            return self.unknown_weights

        def is_named_as_quantized(codes: str, *parts: str) -> bool:
            spec = self.leaves[codes].array_specs[0]
            is_weight = spec.dtype.name.startswith("float") or has_weight_name(codes)
            return is_weight and not is_wide_float(spec) and any(map(has_quantization_word, parts))

        return [item for item in self.unknown_weights if is_named_as_quantized(*item.tensor_names)]

    def get_output_metadata(self) -> dict[str, str]:
        """Return the metadata of a file that has this model's unknown weights."""
        marker = {_UNKNOWN_LAYOUT_KEY: "true"} if self.list_unreadable_weights() else {}
        return self.checkpoint.metadata | marker

    def omit_tensors(self, names: list[str]) -> LazyTree:
        """Return the tree without `names`, which only a flat dict can have."""
        omitted, tree = set(names), self.tree
        if not (omitted and isinstance(tree, dict)):
            return tree
        return {name: leaf for name, leaf in tree.items() if name not in omitted}

    def list_weights(self, layout: str, include_vectors: bool) -> list[str]:
        """Return the tensors that can be quantized, and that the readers of `layout` dequantize."""
        excluded = {name for weight in self.unknown_weights for name in weight.tensor_names}
        names = []
        for name, leaf in self.leaves.items():
            is_float = isinstance(leaf.spec, QuantizedArray) or (
                isinstance(leaf.spec, ArraySpec)
                and is_wide_float(leaf.spec)
                and not (is_activation_scale(name, leaf.spec) or is_smoothing_scale(name))
            )
            # The biases of attention and of experts, and stacked Flax norms, have two axes.
            is_vector = is_bias(name) or split_path(name)[-1] == "scale"
            rank = min(len(self._shapes[name]), 1 if is_vector else 2)
            if is_float and name not in excluded and rank >= (1 if include_vectors else 2):
                names.append(name)
        if layout == "gpt-oss" and (experts := list(filter(self._is_gpt_oss_experts, self.leaves))):
            return [name for name in names if name in experts]
        if layout in LAYOUTS and self.config.find_values("model_type"):
            return [name for name in names if self._is_linear_layer_or_packed(name)]
        return names

    def _is_gpt_oss_experts(self, name: str) -> bool:
        return is_fused_experts(name, self._shapes[name]) or bool(_OPENAI_EXPERTS.fullmatch(name))

    def _is_linear_layer_or_packed(self, name: str) -> bool:
        if isinstance(self.leaves[name].spec, QuantizedArray):
            return True
        if is_fused_experts(name, shape := self._shapes[name]):
            return True
        is_matrix = len(shape) == 2 and split_name(name)[1] == "weight"
        return is_matrix and not _NOT_A_LINEAR_LAYER.fullmatch(name)

    def infer_axes(self, name: str, layout: str) -> tuple[int, ...]:
        """Return the contracted axes of a weight, as in `AxisInference.infer_axes`."""
        spec, shape = self.leaves[name].spec, self._shapes[name]
        if layout == "gpt-oss" and is_fused_experts(name, shape):
            return (infer_expert_axis(name, self._shapes) or -2,)
        axes = self._axes.infer_axes(name)
        # The last axis is only the default, and a packed weight may record another.
        if axes == (-1,) and isinstance(spec, QuantizedArray) and len(spec.row) == 1:
            return (spec.axis,)
        return axes

    def check_axis(self, name: str, axis: int, layout: str) -> None:
        """Raise if a reader of `layout` would transpose a weight that has blocks along `axis`."""
        if layout == "gpt-oss" and is_fused_experts(name, self._shapes[name]) and axis != -2:
            raise ValueError(
                f"layout 'gpt-oss' needs {name!r} as [experts, in, out], with blocks along axis 1; "
                f"got shape {self._shapes[name]} and axis {axis}. Use another --layout or --axis"
            )

    def list_activation_scales(self, weight_names: list[str]) -> list[str]:
        """Return the scales that were calibrated for the inputs of quantized weights."""
        modules = {split_name(name)[0] for name in weight_names}
        return [
            name
            for name in self._list_scales()
            if get_layer_prefix(name) in modules and not name.endswith(("k_scale", "v_scale"))
        ]

    def list_calibration_scales(self) -> list[str]:
        """Return the scales of activations and caches that a dequantized model does not use."""
        weights = [n for n, leaf in self.leaves.items() if isinstance(leaf.spec, QuantizedArray)]
        # Those of the key and value caches come in pairs.
        scales = set(self._list_scales())
        pairs = [
            (name, re.sub(r"\bk_(proj|scale)", r"v_\1", name))
            for name in sorted(scales)
            if split_name(name)[1] == "k_scale" and weights
        ]
        cache_scales = [name for pair in pairs if pair[1] in scales for name in pair]
        return self.list_activation_scales(weights) + cache_scales

    def _list_scales(self) -> list[str]:
        return [
            name
            for name, leaf in self._removable.items()
            if isinstance(leaf.spec, ArraySpec) and is_activation_scale(name, leaf.spec)
        ]

    def find_smoothing_scales(self) -> dict[str, tuple[str, int]]:
        """Return, by weight, the vector that multiplies the inputs of its layer, and their axis."""
        scales: dict[str, tuple[str, int]] = {}
        for name in filter(is_smoothing_scale, self._removable):
            weight_names = [get_layer_prefix(name) + leaf for leaf in ("weight", "kernel")]
            weight_name = next(filter(self.leaves.__contains__, weight_names), weight_names[0])
            weight_shape, shape = self._shapes.get(weight_name, ()), self._shapes[name]
            if weight_name not in self._removable and weight_name in self.leaves:
                continue  # It is copied as it is stored, so it still needs the scale.
            axis = self._axes.infer_axes(weight_name)[0] if len(weight_shape) == 2 else None
            if axis is None or shape not in ((weight_shape[axis],), (1, weight_shape[axis])):
                raise ValueError(
                    f"{name!r} must have an entry for each input of the matrix {weight_name!r}; "
                    f"got shapes {shape} and {weight_shape}"
                )
            if weight_name in scales:
                raise ValueError(
                    f"{weight_name!r} must have one scale for its inputs; got "
                    f"{scales[weight_name][0]!r} and {name!r}. Exclude one with --keep"
                )
            scales[weight_name] = name, axis
        return scales


@contextlib.contextmanager
def open_source_model(
    path: PathLike, is_ordinary: Callable[[str], bool] = lambda _: False
) -> Iterator[SourceModel]:
    """Open a checkpoint to convert. `is_ordinary` names tensors that belong to no weight."""
    with open_stored(path) as checkpoint:
        yield SourceModel(checkpoint, is_ordinary)


def _get_leaves_by_name(tree: LazyTree) -> dict[str, LazyLeaf]:
    leaves = list_leaves(tree)
    return {format_path(path): leaf for path, leaf in leaves if isinstance(leaf, LazyLeaf)}


def _transpose_gpt_oss_experts(
    leaves: dict[str, LazyLeaf], stored: dict[str, LazyLeaf]
) -> dict[str, LazyLeaf]:
    """Give experts that were stored as blocks, [experts, out, in], the axes of plain ones."""
    shapes = {name: get_leaf_shape(leaf) for name, leaf in leaves.items()}

    def is_from_blocks(name: str, spec: object) -> bool:
        if not (isinstance(spec, QuantizedArray) and is_fused_experts(name, spec.shape)):
            return False
        # `load` keeps the stored axes, and `save` then drops the suffix. Only models whose plain
        # experts are [experts, in, out] have these biases.
        was_saved = f"{name}_bias" in stored and infer_expert_axis(name, shapes) == -1
        is_mxfp4 = (spec.quantizer.name, spec.axis) == ("mxfp4", -1)
        return f"{name}_blocks" in stored or (was_saved and is_mxfp4)

    return {
        name: transpose_weight(leaf) if is_from_blocks(name, leaf.spec) else leaf
        for name, leaf in leaves.items()
    }
