"""`save`, `export` and `load`, and the streaming functions that the commands use."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, Sharding

from jfloat import validation
from jfloat.cast import DTYPES_WITHOUT_JAX_ARRAYS
from jfloat.checkpoint import c_header, native, third_party_layouts
from jfloat.checkpoint.lazy_tree import (
    AnyArray,
    LazyLeaf,
    LazyTree,
    Leaf,
    LeafPath,
    TaggedArray,
    format_path,
    get_leaf_shape,
    get_path_key,
    is_quantized_leaf,
    list_leaves,
    map_leaves,
    to_lazy_tree,
)
from jfloat.checkpoint.safetensors_io import open_tensors, write_tensors
from jfloat.checkpoint.third_party_reader import join_weights, wrap_tensors
from jfloat.jaxpr_utils import create_ref
from jfloat.pytrees import PyTree
from jfloat.quantization import QuantizedArray
from jfloat.quantization.variables import check_encodings, serialize_encodings
from jfloat.sharding import fit_sharding

type PathLike = str | os.PathLike[str]

_LAYOUTS = ("jfloat", *third_party_layouts.LAYOUTS, *c_header.LAYOUTS)


def save(path: PathLike, tree: PyTree) -> None:
    """Write a pytree to one safetensors file.

    The write is atomic: if it fails, any previous file at `path` is intact.

    Args:
        path: the file to write. Its directory must exist.
        tree: a pytree of arrays, `QuantizedArray`s, random keys, Python numbers and strings.

    Returns:
        None.

    Example:
        >>> jf.save("state.safetensors", {"kernel": jf.quantize(jnp.ones(32), "mxfp4"), "step": 7})
        >>> jf.load("state.safetensors")["step"]
        7
    """
    export(path, tree, "jfloat")


def export(path: PathLike, tree: PyTree, layout: str) -> None:
    """Write a pytree in the layout of another tool.

    Args:
        path: the file to write. Its directory must exist.
        tree: a pytree of arrays, and of `QuantizedArray`s in the quantizer of `layout`.
        layout: "gpt-oss" for MXFP4, "modelopt" for NVFP4, or "deepseek" for E4M3 in tiles of
            128 by 128. For 8-bit formats, "c" writes a C header, and "raw" writes only the codes
            to `path` and everything else to a C header at `path` + ".h".

    Returns:
        None.

    Example:
        >>> weight = jf.quantize(jnp.ones((8, 32)), "nvfp4")
        >>> jf.export("model.safetensors", {"up": {"weight": weight}}, "modelopt")
        >>> from safetensors import safe_open
        >>> safe_open("model.safetensors", "numpy").keys()
        ['up.weight', 'up.weight_scale', 'up.weight_scale_2']
    """
    write_checkpoint(Path(path), to_lazy_tree(tree), layout, serialize_encodings(tree))


def load(path: PathLike, like: PyTree = None) -> PyTree:
    """Read a file that `save` wrote, another library's safetensors file, or a model directory.

    Args:
        path: a safetensors file, or a Hugging Face model directory with or without shards.
        like: a pytree with the same leaves and shapes as the file, such as optax or NNX state.
            The result has its structure and shardings. Its leaves may be abstract.

    Returns:
        The pytree. Without `like`, it has nested dicts and lists if `save` wrote the file, and is
        otherwise a flat dict by tensor name.

    Example:
        >>> state = (jnp.arange(3), "text")
        >>> jf.save("state.safetensors", state)
        >>> jf.load("state.safetensors")
        [Array([0, 1, 2], dtype=int32), 'text']
        >>> jf.load("state.safetensors", like=state)
        (Array([0, 1, 2], dtype=int32), 'text')
    """
    with open_checkpoint(path) as checkpoint:
        if like is None:
            return map_leaves(lambda _, leaf: _load_leaf(leaf), checkpoint.tree)
        return _load_like(str(path), checkpoint, like)


class Checkpoint(NamedTuple):
    """An open file or directory, whose headers are validated and whose tensors are not yet read."""

    tree: LazyTree
    metadata: dict[str, str]
    """The safetensors metadata, without jfloat's own keys."""
    version: int | None
    """The version of jfloat's layout, or `None` if another library wrote the file."""
    files: list[Path]


@contextlib.contextmanager
def open_stored(path: PathLike, *, ignore_native_tree: bool = False) -> Iterator[Checkpoint]:
    """Open a checkpoint whose tree is jfloat's own, or else a flat dict of the stored tensors."""
    with contextlib.ExitStack() as stack:
        index = open_tensors(Path(path), stack)
        native_keys = index.metadata.keys() & {native.VERSION_KEY, native.TREE_KEY}
        metadata = {key: index.metadata[key] for key in sorted(index.metadata.keys() - native_keys)}
        tree: PyTree
        if native_keys and not ignore_native_tree:
            tree = native.deserialize_tree(str(path), index.tensors, index.metadata)
            version = int(index.metadata[native.VERSION_KEY])
        else:
            tree, version = wrap_tensors(index.tensors), None
        yield Checkpoint(tree, metadata, version, index.files)


@contextlib.contextmanager
def open_checkpoint(path: PathLike) -> Iterator[Checkpoint]:
    """Open a checkpoint whose tree is the one that `load` returns."""
    with open_stored(path) as checkpoint:
        tree: PyTree = checkpoint.tree
        if checkpoint.version is None:
            tree, _ = join_weights(tree, checkpoint.files[0], for_conversion=False)
        yield checkpoint._replace(tree=tree)


def write_checkpoint(
    path: Path, tree: LazyTree, layout: str, source_metadata: Mapping[str, str] | None = None
) -> None:
    """Write `tree`, with one leaf in memory at a time.

    Args:
        source_metadata: the metadata of the checkpoint that `tree` was converted from. If it is
            given and `tree` is a flat dict of ordinary arrays, jfloat's own metadata is omitted, so
            that other tools can shard and edit the file.
    """
    layout = validation.check_choice("layout", layout, _LAYOUTS)
    # transformers rejects a file whose metadata does not name a framework.
    metadata = {"format": "pt", **(source_metadata or {})}
    if layout in c_header.LAYOUTS:
        c_header.write_tree(path, tree, layout)
    elif layout in third_party_layouts.LAYOUTS or (
        source_metadata is not None and third_party_layouts.is_flat_tensor_dict(tree)
    ):
        write_tensors(path, third_party_layouts.serialize_tree(tree, layout), metadata)
    else:
        groups, native_metadata = native.serialize_tree(tree)
        write_tensors(path, groups, metadata | native_metadata)


def list_output_files(path: Path, layout: str) -> list[Path]:
    """Return the files that `write_checkpoint` creates."""
    is_raw = validation.check_choice("layout", layout, _LAYOUTS) == "raw"
    return [path, c_header.get_header_path(path)] if is_raw else [path]


def _load_like(source: str, checkpoint: Checkpoint, like: PyTree) -> PyTree:
    """Load the leaves into the structure of `like`. No data is read unless all of them match."""
    check_encodings(source, checkpoint.metadata, like)
    entries, treedef = jax.tree.flatten_with_path(like, is_leaf=is_quantized_leaf)
    templates: dict[LeafPath, PyTree] = {
        tuple(map(get_path_key, key_path)): template for key_path, template in entries
    }
    if checkpoint.version is None:  # Other libraries name a tensor by its path, joined with dots.
        templates = {(format_path(path, "."),): template for path, template in templates.items()}
    leaves = dict(list_leaves(checkpoint.tree))

    differences = []
    for owner, actual, expected in (source, leaves, templates), ("`like`", templates, leaves):
        if missing := [path for path in expected if path not in actual]:
            others = f" or {len(missing) - 1} more" if len(missing) > 1 else ""
            differences.append(f"{owner} has no {format_path(missing[0])!r}{others}")
    if differences:
        raise ValueError(
            f"load: `like` must have the same leaves as the file; {', and '.join(differences)}"
        )
    for path, template in templates.items():
        stored_shape, like_shape = (
            get_leaf_shape(leaves[path]),
            tuple(getattr(template, "shape", ())),
        )
        if stored_shape != like_shape:
            raise ValueError(
                f"load: `like` must have the same shapes as the file; {format_path(path)!r} has "
                f"{stored_shape} in {source} and {like_shape} in `like`"
            )
    values = [_load_leaf(leaves[path], template) for path, template in templates.items()]
    return jax.tree.unflatten(treedef, values)


def _load_leaf(leaf: Leaf, template: PyTree = None) -> PyTree:
    """Read a leaf, and shard it like `template`, which is the corresponding leaf of `like`."""
    if not isinstance(leaf, LazyLeaf):
        return leaf
    if isinstance(template, jax.Ref):
        return create_ref(_load_leaf(leaf, template[...]))
    value = leaf.read()
    if isinstance(value, TaggedArray):
        if value.is_key:
            return _device_put_like(jax.random.wrap_key_data(value.data, impl=value.tag), template)
        value = value.data
        if value.size == 1 and _is_jax_dtype(value.dtype):
            # Only a Python scalar creates a weakly typed array.
            value = jnp.full(value.shape, value.item())
    if isinstance(value, QuantizedArray) and isinstance(template, QuantizedArray):
        # A user-defined format is loaded as a table. Use the template's class if they match.
        if value.quantizer != template.quantizer and (
            native.serialize_quantizer(value.quantizer)
            == native.serialize_quantizer(template.quantizer)
        ):
            value = replace(value, quantizer=template.quantizer)
        if (value.quantizer, value.dtype, value.axis) == (
            template.quantizer,
            template.dtype,
            template.axis,
        ):
            return jax.tree.map(_device_put_like, value, template)
        template = template.codes
    return jax.tree.map(lambda array: _device_put_like(array, template), value)


def _is_jax_dtype(dtype: np.dtype) -> bool:
    return (
        dtype.name not in DTYPES_WITHOUT_JAX_ARRAYS
        and jax.dtypes.canonicalize_dtype(dtype) == dtype
    )


def _device_put_like(array: AnyArray, template: PyTree) -> AnyArray:
    if not isinstance(array, Array) and not _is_jax_dtype(array.dtype):
        return array  # JAX would round it.
    sharding: Sharding | None = getattr(template, "sharding", None)
    # An uncommitted array must stay uncommitted, so that `jit` can move it to other devices.
    if not getattr(template, "committed", True):
        sharding = None
    if isinstance(sharding, NamedSharding) and array.shape != template.shape:
        sharding = fit_sharding(sharding, array.shape)
    return jax.device_put(array, sharding)
