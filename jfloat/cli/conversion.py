"""What `pack` and `unpack` share: globs over tensor names, and writing the result."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

import jax

from jfloat.checkpoint import (
    LazyLeaf,
    LazyTree,
    Leaf,
    LeafPath,
    SourceModel,
    format_path,
    list_leaves,
    list_output_files,
    map_leaves,
    write_checkpoint,
)
from jfloat.cli.inspect import format_size
from jfloat.cli.terminal import escape_control_characters, show_progress
from jfloat.pytrees import PyTree


def matches_any(name: str, globs: Iterable[str]) -> bool:
    return any(name == glob or fnmatchcase(name, glob) for glob in globs)


def check_keep_globs(globs: list[str], names: Iterable[str]) -> None:
    for glob in globs:
        if not any(matches_any(name, [glob]) for name in names):
            raise ValueError(
                f"--keep {glob!r} matches no tensor: a glob must match a whole name, as '*embed*' "
                "does. Run jfloat inspect to list the names"
            )


def summarize_names(names: list[str]) -> str:
    others = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return escape_control_characters(f"{names[0]!r}{others}")


def summarize_unknown_weights(model: SourceModel) -> str:
    """Name each tensor of the first unknown weight, and count the other weights."""
    (codes, *parts), count = model.unknown_weights[0].tensor_names, len(model.unknown_weights)
    summary = f"{codes!r} with {', '.join(map(repr, parts))}" if parts else repr(codes)
    others = f", and {count - 1} more weights" if count > 1 else ""
    return escape_control_characters(summary + others)


def write_converted(
    input_path: Path,
    model: SourceModel,
    output_path: Path,
    tree: LazyTree,
    layout: str,
    quiet: bool = False,
) -> str:
    """Write `tree`, converted from `model`, and return a message that lists the new files."""
    output_files = list_output_files(output_path, layout)
    for file in output_files:
        is_in_input = input_path.is_dir() and file.parent.resolve() == input_path.resolve()
        replaces_input = file.exists() and (
            is_in_input or any(map(file.samefile, model.checkpoint.files))
        )
        if replaces_input or (is_in_input and file.name == "model.safetensors"):
            raise ValueError(
                f"{file} would replace or shadow part of the input: choose another OUT"
            )

    def track_leaf(path: LeafPath, leaf: Leaf) -> Leaf:
        if not isinstance(leaf, LazyLeaf):
            return leaf

        def read_with_progress() -> PyTree:
            name = escape_control_characters(format_path(path))
            progress.update(task, description=f"{name[-36:]:>36}")
            value = jax.block_until_ready(leaf.read())
            progress.advance(task)
            return value

        return LazyLeaf(leaf.spec, read_with_progress)

    with show_progress(quiet) as progress:
        tensor_count = sum(isinstance(leaf, LazyLeaf) for _, leaf in list_leaves(tree))
        task = progress.add_task("", total=tensor_count)
        write_checkpoint(
            output_path, map_leaves(track_leaf, tree), layout, model.get_output_metadata()
        )
    descriptions = (f"{file} ({format_size(file.stat().st_size)})" for file in output_files)
    return escape_control_characters(f"Wrote {' and '.join(descriptions)}.")
