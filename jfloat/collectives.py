"""An all-reduce that sends packed codes."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jfloat.cast import round_to_float32
from jfloat.pytrees import PyTree
from jfloat.quantization import (
    QuantizedArray,
    Quantizer,
    QuantizerLike,
    dequantize,
    override_rounding,
    quantize,
    replace_overflow_with_inf,
)
from jfloat.quantization.ranges import check_not_calibrated, check_signed
from jfloat.rounding import Rounding, Seed, fold_in, require_seed
from jfloat.tiling import Shape
from jfloat.validation import check_boolean

_MIN_ROW_LENGTH = 32
_MAX_PADDING_FRACTION = 1 / 16


def all_reduce(
    tree: PyTree,
    axis_name: str | tuple[str, ...],
    quantizer: QuantizerLike = "e5m2",
    *,
    key: Array | None = None,
    rounding: Rounding | None = "stochastic",
    mean: bool = False,
    feedback: PyTree = None,
) -> PyTree:
    """Inside `shard_map`, compute `jax.lax.psum` of a tree of floats, sent as quantized codes.

    Each device sums its chunk of every array in float32, and sends the sum to all the others. So
    each element is rounded twice for any number of devices, and all devices get the same result.

    Args:
        tree: float arrays that vary over `axis_name`.
        axis_name: the mesh axis or axes to sum over.
        quantizer: a `Quantizer` with a signed format, or its name. A value beyond its range, as
            of a format without a scale, makes the result Inf or NaN.
        key: the JAX random key for stochastic rounding. The devices may share one.
        rounding: the rounding to use instead of the quantizer's. `None` keeps the quantizer's.
        mean: whether to divide the sum by the number of devices.
        feedback: this device's rounding error from the previous call, which is added to `tree`.
            For the first call, pass zeros like `tree`.

    Returns:
        The float32 sums, in the structure of `tree`. With `feedback`, a pair of the sums and the
        next call's feedback.

    Example:
        >>> mesh = jax.sharding.Mesh(jax.devices()[:1], "data")
        >>> @jax.shard_map(mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P())
        ... def sum_gradients(x):
        ...     return jf.all_reduce(x, "data", "e5m2:unscaled", rounding=None)
        >>> sum_gradients(jnp.array([1.1, 3.3])).tolist()
        [1.0, 3.5]
    """
    quantizer = override_rounding(quantizer, rounding).prevent_clipping_bias()
    check_signed(quantizer, "a term of all_reduce")
    check_not_calibrated(quantizer, "a sum")
    mesh_axes = tuple(jax.tree.leaves(axis_name))
    tree = jax.tree.map_with_path(functools.partial(_check_leaf, mesh_axes), tree)
    tree = tree if feedback is None else jax.tree.map(_add_feedback, tree, feedback)
    leaves, structure = jax.tree.flatten(tree)
    seed = require_seed(quantizer.rounding, key)
    sums, errors = _all_reduce(leaves, seed, quantizer, mesh_axes, check_boolean("mean", mean))
    result = jax.tree.unflatten(structure, sums)
    return result if feedback is None else (result, jax.tree.unflatten(structure, errors))


def _check_leaf(mesh_axes: tuple[str, ...], key_path: jax.tree_util.KeyPath, leaf: Array) -> Array:
    """Validate a leaf, and return it as float32."""
    name = f"the leaf {jax.tree_util.keystr(key_path)}" if key_path else "the array"
    if not jnp.issubdtype(dtype := jnp.result_type(leaf), jnp.floating):
        raise TypeError(f"all_reduce: {name} must be floats; got {dtype}: use jax.lax.psum for it")
    checked_axes = jax.typeof(lax.axis_index(mesh_axes)).manual_axis_type.varying
    if replicated := sorted(checked_axes - jax.typeof(leaf).manual_axis_type.varying):
        raise ValueError(
            f"all_reduce: {name} must vary between devices; got one that is replicated over "
            f"{replicated[0]!r}. JAX has already summed the gradient of a replicated parameter, in "
            f"float32: differentiate at jax.lax.pcast(params, {replicated[0]!r}, to='varying')"
        )
    return round_to_float32(jnp.asarray(leaf))


def _add_feedback(leaf: Array, error: Array) -> Array:
    if jnp.shape(error) != leaf.shape:
        raise ValueError(
            f"feedback must have the shapes of one device's tree; expected {leaf.shape}, got "
            f"{jnp.shape(error)}"
        )
    return leaf + error


@jax.jit(static_argnames=("quantizer", "mesh_axes", "mean"))
def _all_reduce(
    leaves: list[Array], seed: Seed, quantizer: Quantizer, mesh_axes: tuple[str, ...], mean: bool
) -> tuple[list[Array], list[Array]]:
    """Reduce-scatter and then all-gather. Return the sums, and this device's rounding errors."""
    device_count, device_index = lax.axis_size(mesh_axes), lax.axis_index(mesh_axes)
    seed = fold_in(seed, device_index)

    def quantize_chunks(chunks: Array, stream: int) -> QuantizedArray:
        """Give each chunk along the first axis its own scales."""
        # `quantize` saturates, which would hide an overflow from the caller or a loss scaler.
        chunks = replace_overflow_with_inf(chunks, quantizer)
        keys = jnp.stack(fold_in(fold_in(seed, stream), jnp.arange(len(chunks))), -1)
        return jax.vmap(lambda chunk, key: quantize(chunk, quantizer, key=key))(chunks, keys)

    chunks = [_split_into_chunks(leaf, device_count) for leaf in leaves]
    sent = [quantize_chunks(x, 2 * index) for index, x in enumerate(chunks)]
    received = _exchange_bytes(lambda data: lax.all_to_all(data, mesh_axes, 0, 0, tiled=True), sent)
    # The mean is taken before quantizing, because it may fit a format that the sum overflows.
    divisor = device_count if mean else 1
    sums = [dequantize(x).sum(0, keepdims=True) / divisor for x in received]
    sent_sums = [quantize_chunks(x, 2 * index + 1) for index, x in enumerate(sums)]
    gathered = _exchange_bytes(
        lambda data: lax.all_gather(data, mesh_axes, tiled=True, to="invarying"), sent_sums
    )

    results, errors = [], []
    for index, leaf in enumerate(leaves):
        results.append(_merge_chunks(dequantize(gathered[index]), leaf.shape))
        sum_error = divisor * (sums[index] - dequantize(sent_sums[index]))[0]
        error = (chunks[index] - dequantize(sent[index])).at[device_index].add(sum_error)
        error = _merge_chunks(error, leaf.shape)
        # NaN is visible in this step's sum, and must not affect the steps after a skipped one.
        errors.append(jnp.where(jnp.isfinite(error), error, 0))
    return results, errors


def _split_into_chunks(x: Array, chunk_count: int) -> Array:
    """Split `x` along a new first axis: into whole rows, unless those are short or too few."""
    row_count = math.prod(x.shape[:-1])
    has_little_padding = -row_count % chunk_count <= row_count * _MAX_PADDING_FRACTION
    keeps_rows = x.ndim > 1 and x.shape[-1] >= _MIN_ROW_LENGTH and has_little_padding
    x = x.reshape(row_count, x.shape[-1]) if keeps_rows else x.ravel()
    chunk_length = max(-(-len(x) // chunk_count), 1)
    padding = [(0, chunk_count * chunk_length - len(x)), *[(0, 0)] * (x.ndim - 1)]
    return jnp.pad(x, padding).reshape(chunk_count, chunk_length, *x.shape[1:])


def _merge_chunks(chunks: Array, shape: Shape) -> Array:
    return chunks.ravel()[: math.prod(shape)].reshape(shape)


def _exchange_bytes(
    collective: Callable[[Array], Array], packed: Sequence[QuantizedArray]
) -> Sequence[QuantizedArray]:
    """Send all codes and scales in one `collective`. The first axis of each is the device."""
    leaves, structure = jax.tree.flatten(packed)
    if not leaves:
        return packed
    byte_arrays = [lax.bitcast_convert_type(leaf, jnp.uint8) for leaf in leaves]
    ends = np.cumsum([math.prod(array.shape[1:]) for array in byte_arrays])
    data = collective(jnp.concatenate([array.reshape(len(array), -1) for array in byte_arrays], 1))
    segments = zip(jnp.split(data, ends[:-1], 1), byte_arrays, leaves, strict=True)
    received = [
        lax.bitcast_convert_type(segment.reshape(len(data), *array.shape[1:]), leaf.dtype)
        for segment, array, leaf in segments
    ]
    return jax.tree.unflatten(structure, received)
