"""The matmul of two quantized operands, summed by a recipe's accumulator."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from jfloat import float32 as f32
from jfloat.accumulators import Accumulator
from jfloat.backends import ROWS, MatmulAxes
from jfloat.cast import round_to_float32
from jfloat.rounding import Seed, fold_in
from jfloat.scaled_array import ScaledArray, multiply_tensor_scales
from jfloat.sharding import unify_varying_axes
from jfloat.tiling import Tiling

type _Arrays = tuple[Array, Array | None]
"""Elements of [..., K, columns], and any scales of [..., blocks, columns]. `vmap` can map these."""


@jax.jit(static_argnames=("accumulator", "axes"))
def accumulate_matmul(
    accumulator: Accumulator,
    lhs: ScaledArray,
    rhs: ScaledArray,
    axes: MatmulAxes,
    group_sizes: Array | None,
    seed: Seed | None,
) -> Array:
    """`backends.scaled_matmul`, with the sums of `accumulator`."""
    left, right = _move_contracting_axis(lhs, axes[0]), _move_contracting_axis(rhs, axes[1])
    left_block, right_block = _get_block_length(lhs, axes[0]), _get_block_length(rhs, axes[1])

    def multiply(left: _Arrays, right: _Arrays, index: Array | int) -> Array:
        operands = _retile(lhs, left, left_block), _retile(rhs, right, right_block)
        return accumulator.matmul(*operands, None, fold_in(seed, index))

    if group_sizes is None and left[0].ndim == 2:
        return multiply_tensor_scales(multiply(left, right, 0), lhs, rhs)
    if group_sizes is None:
        sums = jax.vmap(multiply)(left, right, jnp.arange(len(left[0])))
        return multiply_tensor_scales(sums, lhs, rhs)

    # The sizes of a ragged matmul's groups are data, so each group takes a pass over all the rows.
    starts = jnp.cumsum(group_sizes, dtype=group_sizes.dtype) - group_sizes

    def contract_group(index: Array) -> Array:
        rows = starts[index], group_sizes[index]
        return multiply(
            _extract_rows(left, left_block, *rows), _extract_rows(right, right_block, *rows), index
        )

    def update_group(index: Array, sums: Array) -> Array:
        offsets = jnp.arange(len(sums), dtype=starts.dtype)[:, None] - starts[index]
        group_sums = multiply(left, jax.tree.map(lambda x: x[index], right), index)
        return jnp.where((offsets >= 0) & (offsets < group_sizes[index]), group_sums, sums)

    if axes[0] == ROWS:
        sums = lax.map(contract_group, jnp.arange(len(group_sizes)))
    else:
        zeros = jnp.zeros((left[0].shape[-1], right[0].shape[-1]), jnp.float32)
        zeros, *_ = unify_varying_axes(zeros, *jax.tree.leaves((left, right, group_sizes, seed)))
        sums = lax.fori_loop(0, len(group_sizes), update_group, zeros)
    return multiply_tensor_scales(sums, lhs, rhs)


def _get_block_length(x: ScaledArray, axis: int) -> int:
    return x.tiling.tile_shape[axis] if x.tiling else 1


def _move_contracting_axis(x: ScaledArray, axis: int) -> _Arrays:
    """Move `axis` to the rows, and repeat the scales along all other axes."""
    if x.elements.dtype.itemsize > 4:
        raise TypeError(
            f"an accumulator needs operands of at most float32; got {x.elements.dtype}: convert "
            "them, or give each a quantizer"
        )
    elements = x.merge_tiles(x.decode_elements()) if x.format else round_to_float32(x.elements)
    elements = jnp.moveaxis(elements, axis, ROWS)
    if x.scales is None or x.tiling is None or not elements.size:
        return elements, None
    scales = f32.from_dtype(x.scales).reshape(x.tiling.tile_counts)
    for free_axis, (length, tile_length) in enumerate(zip(*x.tiling, strict=True)):
        if free_axis != scales.ndim + axis:
            repeated = jnp.repeat(scales, tile_length, free_axis)
            scales = lax.slice_in_dim(repeated, 0, length, axis=free_axis)
    return elements, jnp.moveaxis(scales, axis, ROWS)


def _retile(x: ScaledArray, arrays: _Arrays, block_length: int) -> ScaledArray:
    """Return one matrix of `x` in the layout that `Accumulator.matmul` takes."""
    elements, scales = arrays
    if scales is None:
        return ScaledArray(elements, format=x.format)
    tiling = Tiling.from_lengths(elements.shape, {0: block_length})
    return replace(x, elements=tiling.split(elements), scales=tiling.align(scales), tiling=tiling)


def _extract_rows(arrays: _Arrays, block_length: int, start: Array, count: Array) -> _Arrays:
    """Move `count` rows from `start` to the top, above zeros. Blocks divide `start` and `count`."""

    def move_to_top(rows: Array, stride: int, fill_value: float) -> Array:
        is_in_group = jnp.arange(len(rows), dtype=count.dtype)[:, None] * stride < count
        return jnp.where(is_in_group, jnp.roll(rows, -(start // stride), 0), fill_value)

    elements, scales = arrays
    if scales is not None and len(scales) > 1:
        scales = move_to_top(scales, block_length, 1)
    return move_to_top(elements, 1, 0), scales
