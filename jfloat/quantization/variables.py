"""Packed arrays in the state of an `nnx.Optimizer`, whose variables must hold plain arrays.

That state omits a packed array's static fields. The variable of the codes therefore has their
encoding as metadata, which is not a leaf and so does not change the tensors of a checkpoint.
"""

import json
from collections.abc import Mapping
from dataclasses import replace

import jax

from jfloat.pytrees import PyTree, format_path
from jfloat.quantization.arrays import is_quantized
from jfloat.quantization.name_syntax import get_format_name
from jfloat.quantization.quantizer import Quantizer
from jfloat.quantization.scaling import Blocks

_VARIABLE_KEY, _FILE_KEY = "jfloat_encoding", "jfloat_encodings"


def move_variables_inside(tree: PyTree) -> PyTree:
    """Move each `nnx.Variable` from a packed array to its codes."""

    def move_inside(node: PyTree) -> PyTree:
        if not (_is_variable(node) and is_quantized(packed := node.get_raw_value())):
            return node
        variable = jax.tree.map(lambda x: x.codes, node, is_leaf=is_quantized)
        variable.set_metadata(_VARIABLE_KEY, _describe_encoding(packed.quantizer))
        return replace(packed, codes=variable)

    return jax.tree.map(
        move_inside, tree, is_leaf=lambda node: _is_variable(node) or is_quantized(node)
    )


def move_variables_outside(tree: PyTree) -> PyTree:
    """Invert `move_variables_inside`."""

    def move_outside(node: PyTree) -> PyTree:
        if not (is_quantized(node) and _is_variable(node.codes)):
            return node
        variable = jax.tree.map(lambda codes: replace(node, codes=codes), node.codes)
        variable.del_metadata(_VARIABLE_KEY)
        return variable

    return jax.tree.map(move_outside, tree, is_leaf=is_quantized)


def serialize_encodings(tree: PyTree) -> dict[str, str] | None:
    """Return the file metadata that `check_encodings` needs, if `tree` has variables of codes."""
    encodings = _find_encodings(tree)
    return {_FILE_KEY: json.dumps(encodings)} if encodings else None


def check_encodings(source: str, metadata: Mapping[str, str], like: PyTree) -> None:
    """Raise if the `metadata` of the file `source` gives any codes of `like` another encoding."""
    saved_encodings = json.loads(metadata.get(_FILE_KEY, "{}"))
    for path, expected in _find_encodings(like).items():
        if (saved := saved_encodings.get(path, expected)) != expected:
            raise ValueError(
                f"load: `like` must have the same quantizers as the file; {path!r} is {saved} in "
                f"{source} and {expected} in `like`: pass quantize_state the saved quantizer"
            )


def _is_variable(node: object) -> bool:
    """Return whether `node` is an `nnx.Variable`, without importing Flax."""
    return hasattr(node, "get_raw_value")


def _describe_encoding(quantizer: Quantizer) -> str:
    """Return the settings that decoding depends on, other than those in the arrays' shapes."""
    name, scaling = get_format_name(quantizer.format), quantizer.scaling
    if not isinstance(scaling, Blocks):
        return name
    row_count, column_count = scaling.tile_shape
    return f"{name} under {row_count}x{column_count} {get_format_name(scaling.scale_format)} scales"


def _find_encodings(tree: PyTree, key_path: jax.tree_util.KeyPath = ()) -> dict[str, str]:
    """Return the encoding of each variable of codes, by path."""
    if _is_variable(tree):
        encoding = tree.get_metadata().get(_VARIABLE_KEY)
        return {format_path(key_path): encoding} if encoding else {}
    if isinstance(tree, dict):  # JAX would sort the keys, which may have several types.
        children = [((jax.tree_util.DictKey(key),), child) for key, child in tree.items()]
    else:
        children = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree)
    encodings: dict[str, str] = {}
    for keys, child in children:
        encodings |= _find_encodings(child, (*key_path, *keys)) if keys else {}
    return encodings
