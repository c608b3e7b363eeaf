"""`jfloat inspect`, and the description of a checkpoint's tensors that `pack` also prints."""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import TypedDict

import typer

from jfloat.checkpoint import (
    LazyLeaf,
    LazyTree,
    LeafPath,
    TaggedArray,
    format_path,
    list_leaves,
    open_checkpoint,
    open_stored,
)
from jfloat.cli.terminal import (
    create_table,
    escape_control_characters,
    exit_on_user_error,
    print_json,
    print_table,
)
from jfloat.quantization import QuantizedArray


class TensorInfo(TypedDict):
    """The JSON object of one tensor."""

    name: str
    shape: list[int]
    type: str
    axis: int | None
    """The contracted axis, or `None` if the tensor is not quantized."""
    elements: int
    bytes: int


def run_inspect(input_path: Path, as_json: bool) -> None:
    with exit_on_user_error(), contextlib.ExitStack() as stack:
        try:
            checkpoint = stack.enter_context(open_checkpoint(input_path))
        except ValueError as error:
            checkpoint = stack.enter_context(open_stored(input_path, ignore_native_tree=True))
            cause = escape_control_characters(str(error))
            typer.echo(f"warning: listing the tensors as stored, because {cause}", err=True)
        tensors = list(describe_tensors(checkpoint.tree).values())
    if as_json:
        print_json({"version": checkpoint.version, "tensors": tensors, "total": sum_sizes(tensors)})
        return
    table = create_table("tensor", "shape", "type", "axis", "size", "bits")
    for tensor in tensors:
        table.add_row(
            escape_control_characters(tensor["name"]),
            "x".join(map(str, tensor["shape"])) or "scalar",
            escape_control_characters(tensor["type"]),
            "" if tensor["axis"] is None else str(tensor["axis"]),
            *format_storage(tensor["bytes"], tensor["elements"]),
        )
    print_table(table)
    version = f"; jfloat's format version {checkpoint.version}" if checkpoint.version else ""
    typer.echo(f"{summarize_tensors(tensors)}{version}.")


def describe_tensors(tree: LazyTree) -> dict[LeafPath, TensorInfo]:
    tensors = {}
    for path, leaf in list_leaves(tree):
        if isinstance(leaf, LazyLeaf):
            spec = leaf.spec.data if isinstance(leaf.spec, TaggedArray) else leaf.spec
            tensors[path] = TensorInfo(
                name=format_path(path),
                shape=list(spec.shape),
                type=spec.quantizer.short_name
                if isinstance(spec, QuantizedArray)
                else spec.dtype.name,
                axis=spec.axis if isinstance(spec, QuantizedArray) else None,
                elements=spec.size,
                bytes=spec.nbytes,
            )
    return tensors


def count_quantized(tensors: Iterable[TensorInfo]) -> int:
    return sum(tensor["axis"] is not None for tensor in tensors)


def sum_sizes(tensors: list[TensorInfo]) -> dict[str, int]:
    return {
        "elements": sum(tensor["elements"] for tensor in tensors),
        "bytes": sum(tensor["bytes"] for tensor in tensors),
    }


def summarize_tensors(tensors: list[TensorInfo]) -> str:
    total = sum_sizes(tensors)
    summary = (
        f"{count_quantized(tensors)} of {len(tensors)} tensors are quantized: "
        f"{format_size(total['bytes'])} in all"
    )
    if not total["elements"]:
        return summary
    return f"{summary}, {total['bytes'] / total['elements'] / 4:.1%} of float32's size"


def format_storage(byte_count: int, element_count: int) -> tuple[str, str]:
    """Return the table cells of a size and of its bits per element."""
    bits_per_element = f"{8 * byte_count / element_count:.2f}" if element_count else "-"
    return format_size(byte_count), bits_per_element


def format_size(byte_count: int) -> str:
    for factor, unit in (10**9, "GB"), (10**6, "MB"), (10**3, "kB"):
        if byte_count >= factor:
            return f"{byte_count / factor:.1f} {unit}"
    return f"{byte_count} B"
