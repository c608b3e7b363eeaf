"""`jfloat unpack`: dequantize a checkpoint, with one tensor in memory at a time."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import typer
from jax import Array

from jfloat import validation
from jfloat.cast import find_dtype
from jfloat.checkpoint import (
    ArraySpec,
    LazyLeaf,
    Leaf,
    LeafPath,
    format_path,
    get_leaf_shape,
    list_leaves,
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
from jfloat.cli.inspect import count_quantized, describe_tensors
from jfloat.cli.terminal import exit_on_user_error
from jfloat.formats import as_format
from jfloat.quantization import QuantizedArray, dequantize

_DTYPE_NAMES = ("float32", "bfloat16", "float16", "fp32", "bf16", "fp16")


def run_unpack(
    input_path: Path, output_path: Path, dtype_name: str | None, keep_globs: list[str]
) -> None:
    def dequantize_leaf(name: str, leaf: LazyLeaf) -> Array | np.ndarray:
        packed = leaf.read()
        values: Array | np.ndarray
        if name in smoothing_scales:
            # The layer computes (x * scale) @ w.T, which is x @ (w * scale).T.
            scale_name, axis = smoothing_scales[name]
            (scale,) = model.leaves[scale_name].read_arrays()
            scale = scale.reshape((1, -1) if axis == -1 else (-1, 1))
            exact = np.asarray(dequantize(packed), np.float32) * scale.astype(np.float32)
            with np.errstate(over="ignore"):
                values = exact.astype(dtype or np.float32)
        else:
            values = dequantize(packed, dtype)
            exact = values if dtype is None else dequantize(packed)
        if dtype is not None and _count_nonfinite(values) > _count_nonfinite(exact):
            raise ValueError(f"tensor {name!r} overflows {dtype}: choose a wider --dtype")
        return values

    def convert_leaf(path: LeafPath, leaf: Leaf) -> Leaf:
        name = format_path(path)
        if not isinstance(leaf, LazyLeaf) or is_kept(name):
            return leaf
        if name in smoothing_scales:
            default_dtype = np.dtype(np.float32)
        elif isinstance(leaf.spec, QuantizedArray):
            default_dtype = leaf.spec.dtype
        else:
            return leaf
        spec = ArraySpec(
            jax.dtypes.canonicalize_dtype(dtype or default_dtype), get_leaf_shape(leaf)
        )
        return LazyLeaf(spec, lambda: dequantize_leaf(name, leaf))

    def is_kept(name: str) -> bool:
        return matches_any(name, keep_globs)

    with exit_on_user_error():
        dtype = None
        if dtype_name is not None:
            dtype = find_dtype(
                as_format(validation.check_choice("--dtype", dtype_name, _DTYPE_NAMES))
            )
        with open_source_model(input_path, is_kept) as model:
            stored_leaves = list_leaves(model.checkpoint.tree)
            check_keep_globs(keep_globs, [format_path(path) for path, _ in stored_leaves])
            if unreadable := model.list_unreadable_weights():
                raise ValueError(
                    f"cannot unpack {input_path}: {unreadable[0].reason}. Dequantize it "
                    "with the library that wrote it, or copy its tensors with --keep"
                )
            smoothing_scales = model.find_smoothing_scales()
            folded = [name for name, _ in smoothing_scales.values()]
            dropped = model.list_calibration_scales()
            tree = map_leaves(convert_leaf, model.omit_tensors([*dropped, *folded]))
            message = write_converted(input_path, model, output_path, tree, "jfloat")
    tensors = describe_tensors(model.tree).values()
    unpacked_count = count_quantized(tensor for tensor in tensors if not is_kept(tensor["name"]))
    tensor_count = len(describe_tensors(tree))
    typer.echo(f"Unpacked {unpacked_count} of {tensor_count} tensors, and copied the rest.")
    if model.unknown_weights:
        names = summarize_unknown_weights(model)
        typer.echo(f"Copied as saved, but they may be codes and scales: {names}.")
    if folded:
        typer.echo(f"Folded into the weights: {summarize_names(folded)}.")
    if dropped:
        typer.echo(f"Dropped the scales of quantized activations: {summarize_names(dropped)}.")
    typer.echo(message)


@jax.jit
def _count_nonfinite(x: Array | np.ndarray) -> Array:
    return jnp.sum(~jnp.isfinite(x), dtype=jnp.int32)
