"""The form that a pytree has between memory and a file.

A lazy tree is made of dicts and lists. The shapes and dtypes of its arrays are known up front, and
their data is read on demand, so a checkpoint can be validated and converted one tensor at a time.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import jax
import numpy as np
from jax import Array
from jax.tree_util import DictKey, FlattenedIndexKey, GetAttrKey, SequenceKey

from jfloat.formats import DTYPES
from jfloat.pytrees import PyTree
from jfloat.quantization import QuantizedArray, Quantizer, check_fields, quantize

type AnyArray = Array | np.ndarray
type Leaf = LazyLeaf | bool | int | float | str
type LazyTree = Leaf | list[LazyTree] | dict[Hashable, LazyTree] | None
type LeafPath = tuple[Hashable, ...]
"""The dict keys and list indices that lead from the root of a tree to a leaf."""

LITERAL_TYPES = (bool, int, float, str)
"""The Python types of the leaves that are stored as JSON and not as tensors."""
WEAK_TAG = "weak"
_SUPPORTED_DTYPES = {*DTYPES, "bool", "float64", "complex64", "complex128"}
_SUPPORTED_DTYPES |= {"int32", "uint32", "int64", "uint64"}


@dataclass(frozen=True)
class ArraySpec:
    """The dtype and shape of an array."""

    dtype: np.dtype
    shape: tuple[int, ...]

    @classmethod
    def from_array(cls, array: AnyArray | QuantizedArray | ArraySpec) -> Self:
        return cls(np.dtype(array.dtype).newbyteorder("="), tuple(array.shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TaggedArray[Data]:
    """A random key or a weakly typed scalar, whose JAX type its bytes and dtype do not give."""

    data: Data
    tag: str = field(metadata={"static": True})
    """The name of the key's PRNG implementation, or `WEAK_TAG`."""

    @property
    def is_key(self) -> bool:
        return self.tag != WEAK_TAG


@dataclass(frozen=True)
class LazyLeaf:
    """An array, `TaggedArray` or `QuantizedArray` that is in memory only while it is in use."""

    spec: ArraySpec | TaggedArray[ArraySpec] | QuantizedArray
    """The value that `read` returns, with an `ArraySpec` in place of each array."""
    read: Callable[[], PyTree]

    @property
    def array_specs(self) -> list[ArraySpec]:
        return jax.tree.leaves(self.spec)

    def read_arrays(self) -> list[np.ndarray]:
        return [np.asarray(array) for array in jax.tree.leaves(self.read())]


@functools.lru_cache(maxsize=1024)
def infer_quantized_spec(spec: ArraySpec, quantizer: Quantizer, axis: int) -> QuantizedArray:
    """Return the result of `quantize` for an input of `spec`, with an `ArraySpec` for each part."""

    def quantize_input(x: Array) -> QuantizedArray:
        key = jax.random.key(0) if quantizer.is_stochastic else None
        return quantize(x, quantizer, axis=axis, key=key)

    abstract_input = jax.ShapeDtypeStruct(spec.shape, jax.dtypes.canonicalize_dtype(spec.dtype))
    return jax.tree.map(ArraySpec.from_array, jax.eval_shape(quantize_input, abstract_input))


def get_leaf_shape(leaf: Leaf) -> tuple[int, ...]:
    if not isinstance(leaf, LazyLeaf):
        return ()
    if not isinstance(leaf.spec, TaggedArray):
        return leaf.spec.shape
    return leaf.spec.data.shape[:-1] if leaf.spec.is_key else leaf.spec.data.shape


def transpose_weight(leaf: LazyLeaf) -> LazyLeaf:
    """Swap the last two axes of a weight that has 1-D blocks along one of them."""

    def transpose_part(part: PyTree) -> PyTree:
        if len(shape := part.shape) < 2:
            return part
        if isinstance(part, ArraySpec):
            return ArraySpec(part.dtype, (*shape[:-2], shape[-1], shape[-2]))
        return np.asarray(part).mT

    def transpose(weight: PyTree) -> QuantizedArray:
        return replace(jax.tree.map(transpose_part, weight), axis=-3 - weight.axis)

    return LazyLeaf(transpose(leaf.spec), lambda: transpose(leaf.read()))


def to_lazy_tree(tree: PyTree, path: LeafPath = ()) -> LazyTree:
    """Convert a pytree. A sequence becomes a list, and any other container a dict."""
    if tree is None or type(tree) in LITERAL_TYPES:
        return tree
    # JAX would sort the keys, and a file keeps a dict's own order.
    if isinstance(tree, dict):
        return {key: to_lazy_tree(child, (*path, key)) for key, child in tree.items()}
    if is_quantized_leaf(tree) or jax.tree_util.all_leaves([tree]):
        return to_lazy_leaf(tree, format_path(path))
    entries, _ = jax.tree.flatten_with_path(tree, is_leaf=lambda node: node is not tree)
    is_sequence = all(isinstance(entry, SequenceKey) for (entry,), _ in entries)
    if is_sequence and (entries or isinstance(tree, list | tuple)):
        return [to_lazy_tree(child, (*path, index)) for index, (_, child) in enumerate(entries)]
    return to_lazy_tree({get_path_key(entry): child for (entry,), child in entries}, path)


def to_lazy_leaf(value: object, name: str) -> LazyLeaf:
    """Wrap a value that is in memory, after checking that it can be saved and loaded again."""
    if isinstance(value, jax.Ref):
        value = value[...]
    if isinstance(value, Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = TaggedArray(jax.random.key_data(value), str(jax.random.key_impl(value)))
    elif isinstance(value, Array) and value.weak_type and value.size == 1:
        value = TaggedArray(value, WEAK_TAG)
    for part in jax.tree.leaves(value):
        is_array = isinstance(part, Array | np.ndarray | np.generic)
        if not (is_array and part.dtype.name in _SUPPORTED_DTYPES):
            actual = f"an array of {part.dtype}" if is_array else f"a {type(part).__name__}"
            raise TypeError(
                f"leaf {name!r} must be a numeric array, a QuantizedArray, a random key, a real "
                f"number or a string; got {actual}. Convert it, or remove it from `tree`"
            )
    if isinstance(value, QuantizedArray):
        try:
            check_fields(value)
        except ValueError as error:
            raise ValueError(f"leaf {name!r} is not a valid QuantizedArray: {error}") from None
    return LazyLeaf(jax.tree.map(ArraySpec.from_array, value), lambda: value)


def is_quantized_leaf(node: object) -> bool:
    """Whether `node` is a `QuantizedArray` of arrays. One of NNX variables is a container."""
    return isinstance(node, QuantizedArray) and jax.tree_util.all_leaves([node.codes])


def get_path_key(entry: object) -> Hashable:
    """Return the index, attribute name or dict key in one entry of a JAX key path."""
    if isinstance(entry, SequenceKey):
        return entry.idx
    if isinstance(entry, GetAttrKey):
        return entry.name
    return entry.key if isinstance(entry, DictKey | FlattenedIndexKey) else str(entry)


def map_leaves(
    function: Callable[[LeafPath, Leaf], object], tree: LazyTree, path: LeafPath = ()
) -> PyTree:
    """Replace each leaf by `function(path, leaf)`. Unlike `jax.tree.map`, keep the dicts' order."""
    if isinstance(tree, dict):
        return {key: map_leaves(function, child, (*path, key)) for key, child in tree.items()}
    if isinstance(tree, list):
        return [map_leaves(function, child, (*path, index)) for index, child in enumerate(tree)]
    return None if tree is None else function(path, tree)


def list_leaves(tree: LazyTree) -> list[tuple[LeafPath, Leaf]]:
    leaves: list[tuple[LeafPath, Leaf]] = []
    map_leaves(lambda path, leaf: leaves.append((path, leaf)), tree)
    return leaves


def format_path(path: LeafPath, separator: str = "/") -> str:
    """Join a path into a tensor name. A tree that is a single leaf has the name "array"."""
    parts = (format_path(key, separator) if isinstance(key, tuple) else str(key) for key in path)
    return separator.join(parts) if path else "array"


def reserve_unique_name(name: str, suffixes: Sequence[str], used_names: set[str]) -> str:
    """Return `name`, numbered if it collides with `used_names` under any of `suffixes`.

    The result is added to `used_names` with each of the suffixes.
    """
    candidate, number = name, len(used_names)
    while not used_names.isdisjoint(candidate + suffix for suffix in suffixes):
        candidate, number = f"{name}_{number}", number + 1
    used_names.update(candidate + suffix for suffix in suffixes)
    return candidate
