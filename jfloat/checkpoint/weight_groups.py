"""Find the tensors that belong to each quantized weight of another library.

A weight is its codes, which are narrow integers or floats of at most 8 bits, and the other tensors
of its layer. Dtypes, shapes and the module hierarchy decide this, so that a layout with unknown
names is found too. Known names only give a tensor its role, or show that it is a buffer or
another weight.
"""

import bisect
import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import jax.numpy as jnp

from jfloat.checkpoint.lazy_tree import ArraySpec
from jfloat.checkpoint.safetensors_io import UINT8
from jfloat.checkpoint.tensor_names import (
    has_buffer_name,
    has_quantization_word,
    has_weight_name,
    is_activation_scale,
    is_bias,
    is_smoothing_scale,
    split_name,
    split_words,
)

MXFP4_BLOCK_BYTES = 16
_LAYER_WEIGHT_NAMES = ("weight", "kernel", "qweight")
# The names of a scale that multiplies the codes: after the weight's name, or in its module.
_SCALE_SUFFIXES = ("_scale", "_scale_inv", "_weight_scale")
_MODULE_SCALE_NAMES = ("scale", "scale_weight", "qscale_weight")
_PART_OF_WEIGHT = re.compile(r"(?P<weight>.*\bweight)(_packed$|[./])")
_ZERO_POINT_OR_GROUP_INDEX = re.compile(r"q?zeros?(_points?)?|zp|g_idx")


@dataclass
class WeightGroup:
    """The names of the tensors of one quantized weight."""

    name: str
    codes: str
    scale: str | None = None
    tensor_scale: str | None = None
    others: list[str] = field(default_factory=list)
    """The tensors whose role is unknown."""

    @property
    def tensor_names(self) -> list[str]:
        return [*filter(None, (self.codes, self.scale, self.tensor_scale)), *self.others]

    @property
    def has_block_axis(self) -> bool:
        """Whether the codes have a last axis for the bytes of a block, as in gpt-oss."""
        return self.codes[len(self.name) + 1 :] == "blocks"


def is_wide_float(spec: ArraySpec) -> bool:
    return spec.dtype.itemsize > 1 and jnp.issubdtype(spec.dtype, jnp.floating)


def find_weight_groups(specs: Mapping[str, ArraySpec]) -> list[WeightGroup]:
    """Return a group for each tensor that may be codes, even if no other tensor belongs to it."""
    search = _PartSearch(specs)
    # bitsandbytes may store codes in a float dtype, with their state as "weight.absmax" and so on.
    candidates = [
        name
        for name, spec in specs.items()
        if _may_be_codes(spec) or (name.endswith("weight") and f"{name}." in search.names_by_module)
    ]
    # The largest come first, because scales and zero points may have the dtype of codes.
    candidates.sort(key=lambda name: (-specs[name].nbytes, len(name)))
    unassigned, groups = search.unassigned, {}
    # Scales with known names are assigned first, so that no other weight takes them.
    for codes in candidates:
        groups[codes] = group = _create_group(codes, specs)
        if group.scale and unassigned.issuperset(group.tensor_names):
            unassigned.difference_update(group.tensor_names)
        elif codes in unassigned:
            group.scale = group.tensor_scale = None
        else:
            del groups[codes]
    for codes, group in list(groups.items()):
        if not (group.scale or codes in unassigned):
            del groups[codes]
            continue
        group.others = search.find_parts(group)
        if group.others:
            unassigned.difference_update(group.tensor_names)
    return [
        group
        for group in groups.values()
        if group.scale or group.others or group.codes in unassigned
    ]


class _PartSearch:
    """An index of the tensors of a checkpoint, and those that belong to no weight so far."""

    def __init__(self, specs: Mapping[str, ArraySpec]) -> None:
        self._specs, self._sorted_names, self.unassigned = specs, sorted(specs), set(specs)
        self.names_by_module: dict[str, list[str]] = defaultdict(list)
        for name in self._sorted_names:
            self.names_by_module[split_name(name)[0]].append(name)

    def find_parts(self, group: WeightGroup) -> list[str]:
        """Return the unassigned tensors that may affect the values of `group`."""
        specs, codes = self._specs, group.codes
        module, weight_name = split_name(group.name)
        siblings = self._filter_parts(self.names_by_module[module], codes)
        parts = [
            name
            for separator in "._/"
            for name in self._list_parts_with_prefix(group.name + separator, codes)
        ]
        is_matrix = len(specs[codes].shape) > 1 and not is_bias(codes)
        if is_matrix and weight_name in _LAYER_WEIGHT_NAMES:
            parts += [
                name
                for name in siblings
                if not (specs[name].dtype.name == "int64" and name.endswith("_ids"))
            ]
            parts += self._list_submodule_parts(module, codes, not (group.scale or parts))
        else:
            parts = [
                name
                for name in parts
                if specs[name].size < specs[codes].size or has_quantization_word(name[len(codes) :])
            ]
            if group.scale or parts:
                parts += [
                    name
                    for name in siblings
                    if _ZERO_POINT_OR_GROUP_INDEX.fullmatch(split_name(name)[1])
                ]
            elif is_matrix:
                parts = _select_parts_by_shape(codes, siblings, specs)
        if is_matrix and not group.scale:
            # The siblings may include the codes of other weights.
            all_codes = [
                codes,
                *(name for name in parts if specs[name].dtype == specs[codes].dtype),
            ]
            parts += [part for name in all_codes for part in self._list_parallel_parts(name)]
        return sorted(set(parts) - {codes})

    def _filter_parts(self, names: list[str], codes: str) -> list[str]:
        return [
            name
            for name in names
            if name in self.unassigned
            and name != codes
            and not _is_unquantized_bias(name, self._specs[name])
            and not is_smoothing_scale(name)
            and not is_activation_scale(name, self._specs[name])
        ]

    def _list_parts_with_prefix(self, prefix: str, codes: str) -> list[str]:
        names = self._sorted_names
        start, end = (bisect.bisect(names, prefix + suffix) for suffix in ("", "\U0010ffff"))
        return self._filter_parts(names[start:end], codes)

    def _list_submodule_parts(self, module: str, codes: str, include_layers: bool) -> list[str]:
        """Return the tensors of submodules. One with a weight, such as an adapter, is a layer."""

        def is_part(name: str) -> bool:
            submodule = split_name(name)[0]
            is_layer = any(submodule + leaf in self._specs for leaf in _LAYER_WEIGHT_NAMES)
            if not module:  # Every module is a submodule of the top level.
                return not is_layer and has_quantization_word(name)
            return submodule != module and (include_layers or not is_layer)

        return list(filter(is_part, self._list_parts_with_prefix(module, codes)))

    def _list_parallel_parts(self, codes: str) -> list[str]:
        """Return the scales whose names differ by one word, as "scales.q" and "weights.q" do."""
        words, code_spec = split_words(codes), self._specs[codes]
        is_likely_codes = code_spec.dtype.itemsize == 1 and not _is_buffer(codes, code_spec)
        keys = [words, *(key for _, key in _omit_each_word(words))]
        names = [
            name
            for key in keys
            for word, name in self._names_by_remaining_words.get(key, ())
            if _may_be_scale(self._specs[name], code_spec)
            and (has_quantization_word(word) or (is_likely_codes and not has_weight_name(name)))
        ]
        return self._filter_parts(names, codes)

    @functools.cached_property
    def _names_by_remaining_words(self) -> dict[tuple[str, ...], list[tuple[str, str]]]:
        """Each omitted word and its tensor, by the other words of the name."""
        names_by_words = defaultdict(list)
        for name in self.unassigned:
            words = split_words(name)
            for index, key in _omit_each_word(words):
                # Any two siblings differ in their last word.
                if index < len(words) - 1 or has_quantization_word(words[index]):
                    names_by_words[key].append((words[index], name))
        return names_by_words


def _omit_each_word(words: tuple[str, ...]) -> Iterator[tuple[int, tuple[str, ...]]]:
    for index in range(len(words)) if len(words) > 1 else ():
        yield index, words[:index] + words[index + 1 :]


def _may_be_codes(spec: ArraySpec) -> bool:
    if spec.dtype.itemsize == 1:
        return bool(spec.shape) and spec.dtype.name not in ("bool", "float8_e8m0fnu")
    return spec.dtype.kind in "iu" and spec.dtype.itemsize <= 4 and len(spec.shape) > 1


def _is_buffer(name: str, spec: ArraySpec) -> bool:
    return spec.dtype.kind in "iu" and has_buffer_name(name)


def _is_unquantized_bias(name: str, spec: ArraySpec) -> bool:
    # Integer inference stores a bias as int32 codes, whose scale may be implicit.
    is_quantized = spec.dtype.name == "int32" or has_quantization_word(split_name(name)[1])
    return is_bias(name) and not (is_quantized or name.endswith("weight_bias"))


def _create_group(codes: str, specs: Mapping[str, ArraySpec]) -> WeightGroup:
    """Return the group of `codes`, with the scales that have known names."""
    spec = specs[codes]
    has_block_bytes = spec.dtype == UINT8 and spec.shape[1:][-1:] == (MXFP4_BLOCK_BYTES,)
    if has_block_bytes and codes.endswith(("_blocks", ".blocks")):
        name, scale_names = codes[: -len("_blocks")], [codes.removesuffix("blocks") + "scales"]
    elif match := _PART_OF_WEIGHT.match(codes):
        name, scale_names = match["weight"], []
    else:
        name, scale_names = codes, [codes + suffix for suffix in _SCALE_SUFFIXES]
        module, weight_name = split_name(codes)
        if weight_name == "weight":
            scale_names += [module + scale_name for scale_name in _MODULE_SCALE_NAMES]
    scale = next((scale_name for scale_name in scale_names if scale_name in specs), None)
    return WeightGroup(name, codes, scale, f"{scale}_2" if f"{scale}_2" in specs else None)


def _may_be_scale(spec: ArraySpec, code_spec: ArraySpec) -> bool:
    # In a model that was only cast to FP8, every tensor has the dtype of the codes.
    is_float = jnp.issubdtype(spec.dtype, jnp.floating) and spec.dtype != code_spec.dtype
    if not (is_float or spec.dtype == UINT8) or not 0 < spec.size < code_spec.size:
        return False
    if spec.size == 1:
        return code_spec.dtype.itemsize == 1
    # A grid of scales divides the codes along some axis, or the reverse if that is packed.
    return any(max(a, b) % min(a, b) == 0 for a in spec.shape for b in code_spec.shape)


def _select_parts_by_shape(
    codes: str, siblings: list[str], specs: Mapping[str, ArraySpec]
) -> list[str]:
    """Return the siblings that belong to `codes`, or none if it is a buffer such as a mask."""
    code_spec, (module, _) = specs[codes], split_name(codes)
    leaf_names = {name: split_name(name)[1] for name in siblings}
    named_parts = [name for name in siblings if has_quantization_word(leaf_names[name])]
    has_other_weight = any(name in _LAYER_WEIGHT_NAMES for name in leaf_names.values())
    if (has_other_weight or _is_buffer(codes, code_spec)) and not named_parts:
        return []

    def is_part(name: str) -> bool:
        spec = specs[name]
        if is_wide_float(spec) and len(spec.shape) > 1 and has_weight_name(name):
            return False
        if module or name in named_parts:
            return True
        # Top-level tensors are often unrelated, so only much smaller ones count there.
        is_small = 4 * spec.size <= code_spec.size
        return is_small and (len(spec.shape) > 1 or code_spec.dtype.itemsize == 1)

    parts = list(filter(is_part, siblings))
    return parts if any(_may_be_scale(specs[name], code_spec) for name in parts) else []
