"""Save and load pytrees of quantized and ordinary arrays, in native and third-party layouts."""

from jfloat.checkpoint.api import (
    Checkpoint,
    export,
    list_output_files,
    load,
    open_checkpoint,
    open_stored,
    save,
    write_checkpoint,
)
from jfloat.checkpoint.atomic_files import open_atomic
from jfloat.checkpoint.conversion import SourceModel, open_source_model
from jfloat.checkpoint.lazy_tree import (
    ArraySpec,
    LazyLeaf,
    LazyTree,
    Leaf,
    LeafPath,
    TaggedArray,
    format_path,
    get_leaf_shape,
    infer_quantized_spec,
    list_leaves,
    map_leaves,
)

__all__ = [
    "ArraySpec",
    "Checkpoint",
    "LazyLeaf",
    "LazyTree",
    "Leaf",
    "LeafPath",
    "SourceModel",
    "TaggedArray",
    "export",
    "format_path",
    "get_leaf_shape",
    "infer_quantized_spec",
    "list_leaves",
    "list_output_files",
    "load",
    "map_leaves",
    "open_atomic",
    "open_checkpoint",
    "open_source_model",
    "open_stored",
    "save",
    "write_checkpoint",
]
