"""What the name of a stored tensor says about its role."""

import re

from jfloat.checkpoint.lazy_tree import ArraySpec

_ACTIVATION_SCALE = re.compile(
    r"(^|[._])(input_(global_)?scale|input_zero_point|activation_scale|qscale_act|scale_input"
    r"|[kv]_scale|input_quantizer\._amax)$"
)
_WEIGHT = re.compile(
    r"(.*_)?(q?weights?|kernel|embedding|proj|w[\dqkvio]?|w_(in|out|up|down|gate|[qkvo]))"
    r"|weight_packed|codes",
    re.IGNORECASE,
)
_QUANTIZATION_WORD = re.compile(r"q?(scale|zero)s?|zp|scb|absmax|codebooks?|centroids")
_BUFFER_WORD = re.compile(r"ids?|index|indices|(token|key|mask|label|position|image)s?")


def split_name(name: str) -> tuple[str, str]:
    """Return the module's prefix, which includes its separator, and the last component."""
    start = max(name.rfind("."), name.rfind("/")) + 1
    return name[:start], name[start:]


def split_words(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^./_]+", name.lower()))


def get_layer_prefix(name: str) -> str:
    """Return the module's prefix, without ModelOpt's submodule for the layer's inputs."""
    return split_name(name)[0].removesuffix("input_quantizer.")


def _get_leaf_name(name: str) -> str:
    return split_name(name.removesuffix("/value"))[1]


def is_bias(name: str) -> bool:
    """Whether a tensor is added to a layer's output, as "bias" and "down_proj_bias" are."""
    words = _get_leaf_name(name).split("_")
    return "bias" in (words[0], words[-1])


def is_activation_scale(name: str, spec: ArraySpec) -> bool:
    """Whether a tensor is a calibrated scale of activations, which does not affect any weight."""
    is_per_expert = len(spec.shape) == 1 and "expert" in name
    return bool(_ACTIVATION_SCALE.search(name)) and (spec.size == 1 or is_per_expert)


def is_smoothing_scale(name: str) -> bool:
    """Whether a tensor multiplies the inputs of a layer, as in AWQ and SmoothQuant."""
    return split_name(name)[1] in ("pre_quant_scale", "_pre_quant_scale")


def has_quantization_word(name: str) -> bool:
    """Whether any word of `name` denotes a scale, a zero point or a codebook."""
    return any(map(_QUANTIZATION_WORD.fullmatch, split_words(name)))


def has_weight_name(name: str) -> bool:
    """Whether the last component is a usual name for a weight, such as "kernel" or "w1"."""
    leaf_name = _get_leaf_name(name)
    return bool(_WEIGHT.fullmatch(leaf_name)) and not has_quantization_word(leaf_name)


def has_buffer_name(name: str) -> bool:
    """Whether the last component denotes integers that are not codes, such as "expert_ids"."""
    words = split_words(_get_leaf_name(name))
    return any(map(_BUFFER_WORD.fullmatch, words)) and not has_weight_name(name)
