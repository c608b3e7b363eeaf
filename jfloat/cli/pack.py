"""`jfloat pack`: quantize a checkpoint, with one tensor in memory at a time."""

import math
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import typer

from jfloat import validation
from jfloat.checkpoint import (
    ArraySpec,
    LazyLeaf,
    LazyTree,
    Leaf,
    LeafPath,
    SourceModel,
    format_path,
    infer_quantized_spec,
    map_leaves,
    open_source_model,
)
from jfloat.cli.conversion import (
    check_keep_globs,
    matches_any,
    summarize_names,
    summarize_unknown_weights,
    write_converted,
)
from jfloat.cli.inspect import (
    describe_tensors,
    format_storage,
    sum_sizes,
    summarize_tensors,
)
from jfloat.cli.terminal import (
    create_table,
    escape_control_characters,
    exit_on_user_error,
    print_json,
    print_table,
)
from jfloat.diagnostics import error_stats
from jfloat.quantization import (
    Blocks,
    ErrorStats,
    QuantizedArray,
    Quantizer,
    as_quantizer,
    dequantize,
    get_tiling,
    quantize,
)
from jfloat.quantization.ranges import clips_negative_values
from jfloat.tiling import Shape

_AXIS_NAMES = {"first": 0, "last": -1}
_ERROR_METRICS = ("sqnr", "mse", "max_error", "underflow", "saturated")


def run_pack(
    input_path: Path,
    output_path: Path,
    *,
    quantizer_name: str,
    keep_globs: list[str],
    layout: str,
    axis_option: str | None,
    include_vectors: bool,
    seed: int,
    as_json: bool,
) -> None:
    errors: dict[LeafPath, ErrorStats] = {}

    def quantize_leaf(path: LeafPath, leaf: LazyLeaf, spec: QuantizedArray) -> QuantizedArray:
        x = dequantize(leaf.read())
        if clips_negative_values(quantizer) and (np.asarray(x) < 0).any():
            format = quantizer.format
            raise ValueError(
                f"tensor {format_path(path)!r} has negative values, which {quantizer.name} would "
                f"clip, because its format is from {format.min:.3g} to {format.max:.3g}: choose a "
                "symmetric signed format, or exclude the tensor with --keep"
            )
        x = jax.device_put(x) if x.dtype.itemsize < 8 else x  # JAX would round a float64.
        # The key depends on the path, so a tensor's noise does not depend on which others are kept.
        key = jax.random.fold_in(jax.random.key(seed), zlib.crc32(ascii(path).encode()))
        rows = x.reshape(get_tiling(spec).shape) if spec.row[1:] else x
        packed = quantize(
            rows, quantizer, axis=spec.axis, key=key if quantizer.is_stochastic else None
        )
        packed = replace(packed, row=spec.row)
        errors[path] = error_stats(x, packed)
        if errors[path].nonfinite:
            raise ValueError(
                f"tensor {format_path(path)!r} has NaN or Inf, or values that overflow "
                f"{quantizer.name}: exclude it with --keep"
            )
        return packed

    def convert_leaf(path: LeafPath, leaf: Leaf) -> Leaf:
        spec = packed_specs.get(name := format_path(path))
        if spec is None or not isinstance(leaf, LazyLeaf) or leaf is not model.leaves[name]:
            return leaf
        return LazyLeaf(spec, lambda: quantize_leaf(path, leaf, spec))

    with exit_on_user_error():
        quantizer, requested_axis = as_quantizer(quantizer_name), _parse_axis(axis_option)
        with open_source_model(input_path) as model:
            packed_specs = {
                name: spec
                for name in _select_weights(model, keep_globs, layout.lower(), include_vectors)
                if (spec := _plan_weight(model, name, quantizer, requested_axis, layout.lower()))
            }
            stale_scales = model.list_activation_scales(
                [name for name in packed_specs if _changes_format(model.leaves[name], quantizer)]
            )
            tree = map_leaves(convert_leaf, model.omit_tensors(stale_scales))
            message = write_converted(input_path, model, output_path, tree, layout, as_json)
    if as_json:
        _print_json_report(tree, errors)
        return
    _print_table_report(tree, errors)
    if model.unknown_weights:
        names = summarize_unknown_weights(model)
        typer.echo(f"Kept whole, as quantized in a layout that jfloat does not read: {names}.")
    if stale_scales:
        names = summarize_names(stale_scales)
        typer.echo(f"Dropped the activation scales of the previous format: {names}.")
    typer.echo(message)


def _parse_axis(text: str | None) -> int | None:
    if text is None:
        return None
    try:
        return _AXIS_NAMES[text.lower()] if text.lower() in _AXIS_NAMES else int(text)
    except ValueError:
        raise ValueError(f"--axis must be first, last or an integer; got {text!r}") from None


def _select_weights(
    model: SourceModel, keep_globs: list[str], layout: str, include_vectors: bool
) -> list[str]:
    check_keep_globs(keep_globs, model.leaves)
    weights = model.list_weights(layout, include_vectors)
    if names := [name for name in weights if not matches_any(name, keep_globs)]:
        return names
    cause = f". {model.unknown_weights[0].reason}" if model.unknown_weights else ""
    raise ValueError(
        "there is nothing to quantize: pack selects the float matrices that no --keep matches, "
        f"and vectors only with --vectors{cause}"
    )


def _plan_weight(
    model: SourceModel, name: str, quantizer: Quantizer, requested_axis: int | None, layout: str
) -> QuantizedArray | None:
    """Return the spec of the packed weight, or `None` if it is packed in that way already."""
    stored = model.leaves[name].spec
    assert isinstance(stored, ArraySpec | QuantizedArray)
    shape, rank = stored.shape, len(stored.shape)
    if requested_axis is None or rank == 1:
        axis, *kernel_axes = model.infer_axes(name, layout)
    else:
        label = f"--axis, for {name!r} of shape {shape},"
        axis = validation.check_integer(label, requested_axis, -rank, rank - 1) % rank - rank
        kernel_axes = []
    model.check_axis(name, axis, layout)
    row_shape: Shape = (shape[axis],)
    # Blocks run along a convolution's input channels if they divide them, as in `transform`.
    # Otherwise each filter is one row, so that few channels do not give short blocks.
    block_size = quantizer.scaling.size if isinstance(quantizer.scaling, Blocks) else None
    if kernel_axes and not (isinstance(block_size, int) and shape[axis] % block_size == 0):
        start, axis = min(axis, *kernel_axes), max(axis, *kernel_axes)
        row_shape = shape[start : rank + axis + 1]
        shape = (*shape[:start], math.prod(row_shape), *shape[rank + axis + 1 :])
    if isinstance(stored, QuantizedArray):
        stored_row = stored.row[-len(row_shape) :]  # bitsandbytes' row may be the whole tensor.
        if (stored.quantizer, stored.axis, stored_row) == (quantizer, axis, row_shape):
            return None
    spec = infer_quantized_spec(ArraySpec(stored.dtype, shape), quantizer, axis)
    return replace(spec, row=row_shape)


def _changes_format(leaf: LazyLeaf, quantizer: Quantizer) -> bool:
    return isinstance(leaf.spec, QuantizedArray) and leaf.spec.quantizer.format != quantizer.format


def _print_json_report(tree: LazyTree, errors: Mapping[LeafPath, ErrorStats]) -> None:
    def get_metrics(stats: ErrorStats | None) -> dict[str, float]:
        return {} if stats is None else {name: getattr(stats, name) for name in _ERROR_METRICS}

    tensors = describe_tensors(tree)
    records = [{**tensor, **get_metrics(errors.get(path))} for path, tensor in tensors.items()]
    total = sum_sizes(list(tensors.values())) | get_metrics(sum(errors.values(), ErrorStats()))
    print_json({"tensors": records, "total": total})


def _print_table_report(tree: LazyTree, errors: Mapping[LeafPath, ErrorStats]) -> None:
    def format_errors(stats: ErrorStats) -> list[str]:
        fractions = (f"{fraction:.1%}" for fraction in (stats.underflow, stats.saturated))
        return [f"{stats.sqnr:.1f}", f"{stats.max_error:.3g}", *fractions]

    tensors = describe_tensors(tree)
    table = create_table("tensor", "size", "bits", "SQNR dB", "max error", "zeroed", "clipped")
    for path, tensor in tensors.items():
        status = "kept" if tensor["axis"] is None else "as packed"
        table.add_row(
            escape_control_characters(tensor["name"]),
            *format_storage(tensor["bytes"], tensor["elements"]),
            *(format_errors(errors[path]) if path in errors else [status]),
        )
    if errors:
        total = sum(errors.values(), ErrorStats())
        table.add_section()
        storage = format_storage(total.nbytes, int(total.size))
        table.add_row("all that were quantized", *storage, *format_errors(total))
    print_table(table)
    typer.echo(f"{summarize_tensors(list(tensors.values()))}.")
