"""Infer which axes of a stored weight its layer contracts."""

import re
from collections.abc import Mapping

from jfloat.checkpoint.model_config import ModelConfig
from jfloat.checkpoint.tensor_names import split_name
from jfloat.pytrees import infer_contracting_axis
from jfloat.tiling import Shape

# transformers' `Conv1D` is a linear layer whose weight is [in, out].
_CONV1D_WEIGHT = re.compile(r"(^|.*[./])(c_attn|q_attn|c_fc|c_proj)[./]weight")
_CONV1D_MODEL_TYPES = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp_decoder")
# Their experts are [experts, in, out], and those of other models [experts, out, in].
_TRANSPOSED_EXPERTS_MODEL_TYPES = (
    "gpt_oss", "llama4_text", "aria_text", "openai_privacy_filter", "ergo",
)  # fmt: skip
_TRANSPOSED_CONVOLUTION = re.compile(r"deconv|conv_?t(r|\d|_|\b)|transposed?_?conv", re.IGNORECASE)
_MAX_UNNAMED_KERNEL_WIDTH = 31


class AxisInference:
    """The contracted axes of the weights of one model, from their shapes and its config."""

    def __init__(self, shapes: Mapping[str, Shape], config: ModelConfig) -> None:
        self._shapes, self._config = shapes, config
        conv1d_names = filter(_CONV1D_WEIGHT.fullmatch, shapes)
        self._conv1d_axes = {self._infer_axis_from_bias(name) for name in conv1d_names} - {None}

    def infer_axes(self, name: str) -> tuple[int, ...]:
        """Return negative axes. A convolution has several, and its input channels are the first."""
        return self.find_known_axes(name) or (-1,)

    def find_known_axes(self, name: str) -> tuple[int, ...]:
        """Return the axes as in `infer_axes`, or none if only its default would apply."""
        shape, leaf_name = self._shapes[name], split_name(name)[1]
        rank = len(shape)
        if (flax_axis := infer_contracting_axis(name, rank)) != -1 or rank < 2:
            is_flax_convolution = flax_axis == -2 and rank <= 4 and "conv" in name.lower()
            return (-2, *range(-rank, -2)) if is_flax_convolution else (flax_axis,)
        if _is_convolution(name, shape):
            axis = self._infer_axis_from_bias(name)
            is_transposed = axis == -rank or (axis is None and _TRANSPOSED_CONVOLUTION.search(name))
            return (-rank,) if is_transposed else tuple(range(1 - rank, 0))
        axis = None
        if rank == 2:
            axis = self._infer_axis_from_bias(name)
            if axis is None and _CONV1D_WEIGHT.fullmatch(name):
                # A square matrix is stored like the model's other layers.
                axis = next(iter(self._conv1d_axes)) if len(self._conv1d_axes) == 1 else None
                axis = axis or self._infer_axis_from_config(_CONV1D_MODEL_TYPES)
            elif axis is None and leaf_name.endswith("weight"):
                axis = -1
        elif rank == 3 and leaf_name.endswith("_proj"):
            axis = infer_expert_axis(name, self._shapes)
            axis = axis or self._infer_axis_from_config(_TRANSPOSED_EXPERTS_MODEL_TYPES)
        return (axis,) if axis else ()

    def _infer_axis_from_bias(self, name: str) -> int | None:
        """Return which of the first two axes has the inputs, if only the other fits the bias."""
        module, leaf_name = split_name(name)
        shape, bias_shape = self._shapes[name], self._shapes.get(module + "bias")
        if leaf_name != "weight" or len(shape) < 2 or shape[0] == shape[1]:
            return None
        return {shape[:1]: 1 - len(shape), shape[1:2]: -len(shape)}.get(bias_shape or ())

    def _infer_axis_from_config(self, transposed_model_types: tuple[str, ...]) -> int | None:
        if not (model_types := self._config.find_values("model_type")):
            return None
        return -2 if any(name in transposed_model_types for name in model_types) else -1


def _is_convolution(name: str, shape: Shape) -> bool:
    """Whether a tensor is PyTorch's [out, in, *kernel], and not a stack of matrices."""
    leaf_name = split_name(name)[1]
    if len(shape) < 3 or not re.match(r"weight|original1$|.*conv", leaf_name):
        return False
    is_narrow = shape[-1] <= _MAX_UNNAMED_KERNEL_WIDTH and not re.search("expert|moe", name)
    return len(shape) > 3 or "conv" in name.lower() or is_narrow


def is_fused_experts(name: str, shape: Shape) -> bool:
    """Whether a tensor is one of the two stacks of gated experts, as transformers names them."""
    return len(shape) == 3 and split_name(name)[1] in ("gate_up_proj", "down_proj")


def infer_expert_axis(name: str, shapes: Mapping[str, Shape]) -> int | None:
    """Return the input axis of fused experts, if the shapes in their module show it."""
    module = split_name(name)[0]
    match shapes.get(module + "gate_up_proj"), shapes.get(module + "down_proj"):
        # The first has twice as many outputs as the second has inputs.
        case (_, hidden, doubled), (_, width, outputs) if (hidden, doubled) == (outputs, 2 * width):
            return -2
        case (_, doubled, hidden), (_, outputs, width) if (hidden, doubled) == (outputs, 2 * width):
            return -1
    *_, row_count, column_count = shapes[name]
    bias_shape = shapes.get(name + "_bias")
    if not bias_shape or row_count == column_count:
        return None
    return {column_count: -2, row_count: -1}.get(bias_shape[-1])
