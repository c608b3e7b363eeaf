"""jfloat's own layout, which docs/files.md specifies: tensors, and their tree as JSON metadata.

Every JSON key that is written is a literal in this module, and their order is part of the format.
"""

import contextlib
import functools
import json
import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, override

import jax
import numpy as np
from jax import Array

from jfloat import validation
from jfloat.checkpoint.lazy_tree import (
    LITERAL_TYPES,
    WEAK_TAG,
    ArraySpec,
    LazyLeaf,
    LazyTree,
    LeafPath,
    TaggedArray,
    format_path,
    reserve_unique_name,
)
from jfloat.checkpoint.safetensors_io import (
    HEADER_NAME_BY_DTYPE,
    METADATA_KEY,
    UINT8,
    StoredTensor,
    TensorGroup,
    get_dtype,
)
from jfloat.formats import (
    DTYPES,
    Cast,
    CodebookFormat,
    Format,
    TableFormat,
    as_format,
    look_up_codes,
)
from jfloat.pytrees import PyTree
from jfloat.quantization import (
    Blocks,
    PerChannel,
    PerTensor,
    QuantizedArray,
    Quantizer,
    check_fields,
)
from jfloat.rounding import Stochastic

type UncheckedJson = Any
"""Parsed from a file. `deserialize_tree` reports the errors that a wrong type or value causes."""

FORMAT_VERSION = 1
VERSION_KEY, TREE_KEY = "jfloat_version", "jfloat_tree"
_PART_SUFFIXES = (".codes", ".scales", ".tensor_scale")
_TAGS = (WEAK_TAG, "threefry2x32", "rbg", "unsafe_rbg")
_SCALING_CLASSES = {"tensor": PerTensor, "channel": PerChannel, "blocks": Blocks}
_UNSIGNED_NAME = re.compile(r"(?P<widths>ue[45]m3)(?P<bias>b-?\d+)?(?=$|_nosub|_nozero)")
_VERSION_1_SPECIALS = {"ue4m3": "none", "ue5m3": "ieee"}
_VERSION_1_NAMES = {"ue8m0": "ue8m0_fn", "e4m3_fnuz": "e4m3b7_fnuz", "e5m2_fnuz": "e5m2b15_fnuz"}
"""With `_VERSION_1_SPECIALS`, the names that mean another format in a file than in `as_format`."""


def serialize_tree(tree: LazyTree) -> tuple[list[TensorGroup], dict[str, str]]:
    """Return the tensors and the metadata of a file that holds `tree`."""
    groups: list[TensorGroup] = []
    quantizer_indices: dict[Quantizer, int] = {}
    used_names = {METADATA_KEY}

    def add_tensors(leaf: LazyLeaf, path: LeafPath, spec_by_suffix: dict[str, ArraySpec]) -> str:
        name = reserve_unique_name(format_path(path), list(spec_by_suffix), used_names)
        specs = {name + suffix: spec for suffix, spec in spec_by_suffix.items()}
        groups.append(TensorGroup(specs, leaf.read_arrays))
        return name

    def serialize_quantized(leaf: LazyLeaf, spec: PyTree, path: LeafPath) -> object:
        parts = zip(_PART_SUFFIXES, (spec.codes, spec.scales, spec.tensor_scale), strict=True)
        return {
            "quantized": add_tensors(leaf, path, {suffix: part for suffix, part in parts if part}),
            "dtype": spec.dtype.name,
            "axis": spec.axis,
            "row": spec.row,
            "quantizer": quantizer_indices.setdefault(spec.quantizer, len(quantizer_indices)),
        }

    def serialize_array(leaf: LazyLeaf, path: LeafPath) -> object:
        (spec,), fields = leaf.array_specs, {}
        if isinstance(leaf.spec, TaggedArray):
            if leaf.spec.tag not in _TAGS:
                raise TypeError(
                    f"leaf {format_path(path)!r} must be a key of a built-in PRNG implementation; "
                    f"got {leaf.spec.tag}. Save its jax.random.key_data instead"
                )
            fields["mark"] = leaf.spec.tag
        if spec.dtype not in HEADER_NAME_BY_DTYPE:
            fields["dtype"] = spec.dtype.name
            spec = ArraySpec(UINT8, (*spec.shape, spec.dtype.itemsize))
        return {"array": add_tensors(leaf, path, {"": spec}), **fields}

    def serialize_node(node: LazyTree, path: LeafPath) -> object:
        if isinstance(node, dict):
            items = node.items()
            return {"dict": [[_parse_key(k), serialize_node(v, (*path, k))] for k, v in items]}
        if isinstance(node, list):
            return [serialize_node(child, (*path, index)) for index, child in enumerate(node)]
        if not isinstance(node, LazyLeaf):
            return node
        if isinstance(node.spec, QuantizedArray):
            return serialize_quantized(node, node.spec, path)
        return serialize_array(node, path)

    contents = {"tree": serialize_node(tree, ())}
    contents["quantizers"] = [serialize_quantizer(quantizer) for quantizer in quantizer_indices]
    tree_json = json.dumps(contents, separators=(",", ":"))
    return groups, {VERSION_KEY: str(FORMAT_VERSION), TREE_KEY: tree_json}


def serialize_quantizer(quantizer: Quantizer) -> dict[str, object]:
    rounding: object = quantizer.rounding
    if isinstance(rounding, Stochastic):
        rounding = {
            "bits": rounding.bits,
            "variant": rounding.variant,
            "shared": rounding.shared,
            "source": rounding.source,
        }
    return {
        "format": _serialize_format(quantizer.format),
        "scaling": _serialize_scaling(quantizer.scaling),
        "rounding": rounding,
    }


def _serialize_scaling(scaling: object) -> dict[str, object] | None:
    # Exact types, because a subclass would be loaded as its base and lose its behaviour.
    if scaling is None:
        return None
    if type(scaling) is PerTensor:
        return {"kind": "tensor", "amax": scaling.amax}
    if type(scaling) is PerChannel:
        return {"kind": "channel", "amax": scaling.amax}
    if type(scaling) is Blocks:
        return {
            "kind": "blocks",
            "size": scaling.size,
            "scale_format": _serialize_format(scaling.scale_format),
            "rule": scaling.rule,
            "tensor_scale": scaling.tensor_scale,
            "reciprocal": scaling.reciprocal,
            "amax": scaling.amax,
            "min_amax": scaling.min_amax,
        }
    raise TypeError(
        "the scaling of a saved array must be PerTensor, PerChannel, Blocks or None; got "
        f"{type(scaling).__name__}. Save the dequantized values instead"
    )


def _serialize_format(format: Format) -> object:
    """Return the format's name if `as_format` maps the name back to it, and else its values."""
    with contextlib.suppress(ValueError):
        if as_format(format.name) == format:
            # With explicit specials, a name means the same to every reader of version 1.
            return _UNSIGNED_NAME.sub(r"\g<0>_fn", format.name)
    if type(format) is CodebookFormat:
        return {"codebook": format.entries}
    if format.bits > 16:
        raise ValueError(
            f"a custom format is saved as a table of values, so it must have at most 16 bits; "
            f"{format.name} has {format.bits}. Save the dequantized values instead"
        )
    boundaries = None
    if isinstance(format, StoredFormat):
        boundaries = format.boundaries
    elif isinstance(format, TableFormat):
        boundaries = tuple(
            format.compute_exact_boundary(*pair) for pair in format.list_adjacent_codes()
        )
    return {
        "name": format.name,
        "values": [repr(value) for value in np.asarray(format.values(), np.float32).tolist()],
        "boundaries": boundaries
        and [[*point.as_integer_ratio(), code] for point, code in boundaries],
    }


def _parse_key(key: object) -> Hashable:
    """Validate a dict key. JSON represents a tuple as a list."""
    if isinstance(key, tuple | list):
        return tuple(map(_parse_key, key))
    if not isinstance(key, str | int):
        raise TypeError(f"a dict key must be a string, an integer or a tuple of them; got {key!r}")
    return key


def deserialize_tree(
    source: str, tensors: Mapping[str, StoredTensor], metadata: Mapping[str, str]
) -> LazyTree:
    """Return the tree in the file `source`, after validating it against the file's tensors."""
    version = metadata.get(VERSION_KEY, "")
    if version.isdecimal() and (len(version) > 9 or int(version) > FORMAT_VERSION):
        raise ValueError(
            f"{source} has format version {version[:20]}, which is newer than version "
            f"{FORMAT_VERSION} that this release reads: upgrade jfloat"
        )
    unused_tensors = dict(tensors)
    try:
        if version != str(FORMAT_VERSION):
            raise ValueError(f"its format version is {version[:20]!r}")
        contents = json.loads(metadata[TREE_KEY])
        quantizers = [_deserialize_quantizer(fields) for fields in contents["quantizers"]]
        tree = _deserialize_node(contents["tree"], quantizers, unused_tensors)
        if unused_tensors:
            raise ValueError(f"its tree does not refer to tensor {min(unused_tensors)!r}")
    except KeyError as error:
        raise ValueError(f"{source} is inconsistent: {error} is missing") from None
    except (ValueError, TypeError, IndexError, ArithmeticError, RecursionError) as error:
        raise ValueError(f"{source} is inconsistent: {error}") from None
    return tree


def _deserialize_node(
    node: UncheckedJson, quantizers: list[Quantizer], unused_tensors: dict[str, StoredTensor]
) -> LazyTree:
    """Build the subtree of `node`, and remove its tensors from `unused_tensors`."""
    if node is None or type(node) in LITERAL_TYPES:
        return node
    if isinstance(node, list):
        return [_deserialize_node(child, quantizers, unused_tensors) for child in node]
    if "dict" in node:
        children = {
            _parse_key(key): _deserialize_node(child, quantizers, unused_tensors)
            for key, child in node["dict"]
        }
        if len(children) != len(node["dict"]):
            raise ValueError("a dict has a duplicate key")
        return children
    if "quantized" in node:
        index = validation.check_integer(
            "quantizer index", node["quantizer"], 0, len(quantizers) - 1
        )
        return _deserialize_quantized(node, quantizers[index], unused_tensors)
    return _deserialize_array(node, unused_tensors.pop(node["array"]))


def _deserialize_array(node: UncheckedJson, tensor: StoredTensor) -> LazyLeaf:
    spec, tag = tensor.spec, node.get("mark")
    if "dtype" in node:
        dtype = get_dtype(validation.check_choice("dtype", node["dtype"], [*DTYPES, "complex128"]))
        if spec.dtype != UINT8 or spec.shape[-1] != dtype.itemsize:
            raise ValueError(
                f"tensor {node['array']!r} holds the bytes of {dtype}, so it must be uint8 with a "
                f"last axis of {dtype.itemsize}; got {spec}"
            )
        spec = ArraySpec(dtype, spec.shape[:-1])
    if tag is None:
        return LazyLeaf(spec, lambda: tensor.read(spec))
    if validation.check_choice("mark", tag, _TAGS) != WEAK_TAG:
        # This raises if the dtype or shape is wrong for the PRNG implementation.
        key_data = jax.ShapeDtypeStruct(spec.shape, spec.dtype)
        jax.eval_shape(functools.partial(jax.random.wrap_key_data, impl=tag), key_data)
    return LazyLeaf(TaggedArray(spec, tag), lambda: TaggedArray(tensor.read(spec), tag))


def _deserialize_quantized(
    node: UncheckedJson, quantizer: Quantizer, unused_tensors: dict[str, StoredTensor]
) -> LazyLeaf:
    name = node["quantized"]
    dtype = get_dtype(validation.check_choice("dtype", node["dtype"], [*DTYPES, "float64"]))
    row_shape = tuple(
        validation.check_integer("row length", length, 0, 2**62) for length in node["row"]
    )
    axis = validation.check_integer("axis", node["axis"], -64, -1)
    has_parts = True, quantizer.scale_format is not None, quantizer.has_tensor_scale
    parts: PyTree = [
        unused_tensors.pop(f"{name}{suffix}") if has_part else None
        for suffix, has_part in zip(_PART_SUFFIXES, has_parts, strict=True)
    ]
    codes, scales, tensor_scale = parts
    stored = QuantizedArray(codes, scales, tensor_scale, quantizer, dtype, axis, row_shape)
    spec = jax.tree.map(lambda tensor: tensor.spec, stored)
    try:
        check_fields(spec)
    except ValueError as error:
        raise ValueError(f"in {name!r}, {error}") from None
    return LazyLeaf(spec, lambda: jax.tree.map(StoredTensor.read, stored))


def _deserialize_quantizer(fields: UncheckedJson) -> Quantizer:
    """The fields of a scaling and of a rounding are the documented keywords of their classes."""
    scaling, rounding = fields["scaling"], fields["rounding"]
    if scaling is not None:
        keywords = dict(scaling)
        if "scale_format" in keywords:
            keywords["scale_format"] = _deserialize_format(keywords["scale_format"])
        kind = validation.check_choice("scaling", keywords.pop("kind"), _SCALING_CLASSES)
        scaling = _SCALING_CLASSES[kind](**keywords)
    if isinstance(rounding, dict):
        rounding = Stochastic(**rounding)
    return Quantizer(_deserialize_format(fields["format"]), scaling, rounding)


def _deserialize_format(fields: UncheckedJson) -> Format:
    if isinstance(fields, str):
        name = _UNSIGNED_NAME.sub(lambda m: f"{m[0]}_{_VERSION_1_SPECIALS[m['widths']]}", fields)
        return as_format(_VERSION_1_NAMES.get(name, name))
    if "codebook" in fields:
        return CodebookFormat(fields["codebook"])
    values = np.array([float(value) for value in fields["values"]], np.float32)
    boundaries = tuple(
        (Fraction(numerator, denominator), int(code))
        for numerator, denominator, code in fields["boundaries"] or ()
    )
    format = StoredFormat(str(fields["name"]), values.tobytes(), boundaries or None)
    expected_count = len(format.list_adjacent_codes())
    if boundaries and len(boundaries) != expected_count:
        raise ValueError(
            f"format {format.name} must have {expected_count} boundaries; got {len(boundaries)}"
        )
    return format


@dataclass(frozen=True, repr=False)
class StoredFormat(TableFormat):
    """A user-defined format that was loaded from a file, which has its values but not its class."""

    stored_name: str
    value_bytes: bytes
    """The float32 value of each code. Bytes are hashable, and compare equal for NaN."""
    boundaries: tuple[tuple[Fraction, int], ...] | None
    """In ascending order. `None` if the original was not a `TableFormat`: this one only decodes."""

    @property
    @override
    def name(self) -> str:
        return self.stored_name

    def __repr__(self) -> str:
        return f"StoredFormat({self.stored_name!r})"

    @override
    def values(self) -> np.ndarray:
        return np.frombuffer(self.value_bytes, np.float32).copy()

    @override
    def _get_roundable_values(self) -> np.ndarray:
        return np.where(np.isinf(self.values()), np.nan, self.values())

    @functools.cached_property
    def _boundary_by_codes(self) -> dict[tuple[int, int], tuple[Fraction, int]]:
        return dict(zip(self.list_adjacent_codes(), self.boundaries or (), strict=True))

    @override
    def boundary(self, lower: int, upper: int) -> tuple[Fraction, int]:
        return self._boundary_by_codes[lower, upper]

    @override
    def _select_entries(self, x: Array, cast: Cast, entries: np.ndarray) -> Array:
        if self.boundaries is None:
            raise ValueError(
                f"format {self.name} was loaded from a file, which stores its values but not its "
                "rounding: quantize with the original format, or pass a tree that uses it to "
                "`load` as `like`"
            )
        return super()._select_entries(x, cast, entries)

    @override
    def decode(self, codes: Array) -> Array:
        return look_up_codes(self.values(), self.bits, codes)
