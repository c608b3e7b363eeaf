"""All tuning for XLA's CPU compiler. Each public function overrides its namesake in `xla`."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from jfloat import float32 as f32, jaxpr_utils
from jfloat.backends import xla
from jfloat.backends.patches import Patches
from jfloat.backends.xla import COLUMNS, ROWS, MagnitudeRange, MatmulAxes, StateUpdate
from jfloat.interpreter import Value, bind_equation, evaluate_jaxpr
from jfloat.pytrees import PyTree
from jfloat.scaled_array import ScaledArray, multiply_tensor_scales
from jfloat.tiling import split_axis

_VECTOR_LANES = 8
# XLA stores the whole input of a longer reduction before it starts.
_MAX_FUSED_REDUCTION_LENGTH = 32
# More than this many rows, at a stride of a multiple of this many floats, evict each other.
_CACHE_WAYS, _CACHE_ALIASING_STRIDE = 4, 128
_CACHE_LINE_LENGTH = 16
# Smaller parameters share a stage of an optimizer's step, so that every core has work.
_STAGE_ELEMENT_COUNT = 2**19

_CPU_INFO = Path("/proc/cpuinfo")
# With these instructions a bfloat16 matmul takes half of float32's time, and without them more.
_HAS_BFLOAT16_DOT = _CPU_INFO.exists() and b"avx512_bf16" in _CPU_INFO.read_bytes()
# Earlier releases run a bfloat16 kernel only if the left operand's last axis is contracted.
_CAN_CONTRACT_LHS_ROWS = jax.__version_info__ >= (0, 12)
# Earlier releases also replace a quotient of two broadcasts by a multiplication.
_INVERTS_BROADCAST_QUOTIENTS = jax.__version_info__ < (0, 12, 1)


def _may_be_sharded() -> bool:
    """Return whether there are several CPU devices. Under `jit`, shardings cannot be inspected."""
    try:
        return len(jax.devices("cpu")) > 1
    except RuntimeError:  # JAX_PLATFORMS excludes the CPU, so this branch will be discarded.
        return True


# Quantization.


def prevent_bitcast_folding(x: Array, use_index: int = 0) -> Array:
    """A select would convert a 16-bit array to float32 and back."""
    if x.dtype.itemsize < 4:
        return lax.optimization_barrier(x)
    return xla.prevent_bitcast_folding(x, use_index)


def reduce_max(magnitudes: Array, axes: tuple[int, ...]) -> Array:
    """Reduce first along the axis that vectorizes best, in chunks that XLA still fuses."""
    if not axes or magnitudes.size == 0:
        return xla.reduce_max(magnitudes, axes)
    outer_axes = [axis for axis in axes[:-1] if magnitudes.shape[axis] >= _VECTOR_LANES]
    axis = (outer_axes or axes)[-1]
    length = magnitudes.shape[axis]
    chunk_length = _choose_chunk_length(length, is_last_axis=axis == magnitudes.ndim - 1)
    if len(axes) == 1 and chunk_length == length:
        return jnp.expand_dims(_reduce_short_axis(magnitudes, axis), axis)
    if _may_be_sharded():  # A chunk that spans two devices would make XLA move its elements.
        return xla.reduce_max(magnitudes, axes)
    chunk_maxima = _reduce_short_axis(split_axis(magnitudes, axis, chunk_length), axis + 1)
    return prevent_reduction_merging(chunk_maxima).max(axes, keepdims=True)


def _choose_chunk_length(length: int, is_last_axis: bool) -> int:
    """Return a length that XLA reduces in one fusion, and if possible one that divides `length`."""
    if length <= _MAX_FUSED_REDUCTION_LENGTH:
        return length
    max_length = _MAX_FUSED_REDUCTION_LENGTH * (_VECTOR_LANES if is_last_axis else 1)
    divisors = (n for n in range(max_length, 0, -_VECTOR_LANES) if length % n == 0)
    return next(divisors, _MAX_FUSED_REDUCTION_LENGTH)


def _reduce_short_axis(x: Array, axis: int) -> Array:
    """Return `x.max(axis)`, in a form that XLA vectorizes."""
    if x.shape[axis] <= _VECTOR_LANES or x.shape[axis] % _VECTOR_LANES:
        return x.max(axis)
    if axis == x.ndim - 1:
        lane_maxima = x.reshape(*x.shape[:axis], -1, _VECTOR_LANES).max(axis)
        return prevent_reduction_merging(lane_maxima).max(axis)
    # The columns vectorize only if the reduction is short enough to be unrolled.
    half_maxima = x.reshape(*x.shape[:axis], 2, -1, *x.shape[axis + 1 :]).max(axis + 1)
    return jnp.maximum(*jnp.unstack(half_maxima, axis=axis))


def divide(a: Array, b: Array) -> Array:
    """The hardware's division is correctly rounded, provided that XLA does not rewrite it."""
    # XLA multiplies by the rounded reciprocal of a constant or broadcast divisor, and merges
    # consecutive divisions. Copying the dividend's sign to the divisor prevents both.
    if _INVERTS_BROADCAST_QUOTIENTS:
        a = lax.optimization_barrier(a)
    return f32.apply_sign(a, f32.to_bits(a / f32.apply_sign(a, f32.to_bits(b))))


def select_arithmetic[T](
    native_range: MagnitudeRange, run_native: Callable[[], T], run_exact: Callable[[], T]
) -> T:
    """Exact arithmetic costs several times as much as native, and a conditional costs little."""
    arrays, low, high = native_range
    low_bits, high_bits = f32.scalar_to_bits(low), f32.scalar_to_bits(high)
    # In unsigned arithmetic, a magnitude below the range wraps around to above it.
    width = np.uint32(max(high_bits - low_bits, 0))
    outliers = [((bits - low_bits).astype(jnp.uint32) >= width) & (bits != 0) for bits in arrays]
    # XLA vectorizes a sum of floats but not `any`, and its maximum of uint8s is incorrect.
    outlier_count = sum((mask.astype(jnp.float32).sum() for mask in outliers), jnp.float32(0))
    # A batched predicate would make `vmap` run both branches.
    return lax.cond(_unvmap_max((outlier_count != 0).astype(jnp.int32)) == 0, run_native, run_exact)


@jax.custom_batching.custom_vmap
def _unvmap_max(x: Array) -> Array:
    """Return `x`. Under `vmap`, return its unbatched maximum over the batch."""
    return x


@_unvmap_max.def_vmap
def _batch_unvmap_max(axis_size: int, is_batched: list[bool], x: Array) -> tuple[Array, bool]:
    return _unvmap_max(x.max(0, initial=0) if is_batched[0] else x), False


# Matmuls and loops.


@jax.jit(static_argnames="axes")
def scaled_matmul(
    lhs: ScaledArray, rhs: ScaledArray, axes: MatmulAxes, group_sizes: Array | None
) -> Array:
    """Multiply in bfloat16 only with hardware support. XLA's other 16-bit kernels are slow."""
    a, b = lhs.multiply_tile_scales(), rhs.multiply_tile_scales()
    is_bfloat16 = a.dtype == b.dtype == jnp.bfloat16 and group_sizes is None
    is_materialized = rhs.format is not None and rhs.elements.dtype == jnp.bfloat16
    if is_bfloat16 and is_materialized and not rhs.is_compressed and _may_be_sharded():
        # Two matmuls share one all-gather only if neither converts `b` or puts a barrier on it.
        sums = lax.optimization_barrier(xla.dot(lax.optimization_barrier(a), b, axes))
    elif is_bfloat16 and _HAS_BFLOAT16_DOT:
        sums = _dot_in_bfloat16(a, b, axes)
    else:
        sums = xla.dot_in_float32(a, b, axes, group_sizes)
    return multiply_tensor_scales(sums, lhs, rhs)


def _dot_in_bfloat16(lhs: Array, rhs: Array, axes: MatmulAxes) -> Array:
    if axes[0] == ROWS and not _CAN_CONTRACT_LHS_ROWS:
        if lhs.shape[COLUMNS] > rhs.shape[COLUMNS]:
            return _dot_in_bfloat16(rhs, lhs, (axes[1], axes[0])).mT
        transposed = lhs.mT
        # Fused into the rounding, the transpose would prevent its vectorization.
        if not _may_be_sharded():  # XLA would all-gather an array in order to flatten it.
            transposed = materialize(lambda: lhs.mT.ravel()).reshape(lhs.mT.shape)
        return _dot_in_bfloat16(transposed, rhs, (COLUMNS, axes[1]))
    # XLA selects the kernel first and folds transposes into the dot afterwards, which can leave a
    # dot that no kernel implements. The barriers prevent the folding.
    lhs, rhs = lax.optimization_barrier((lhs, rhs))
    return lax.optimization_barrier(xla.dot(lhs, rhs, axes))


@jax.jit(static_argnames=("matmul", "patches"))
def scaled_convolution(lhs: ScaledArray, rhs: ScaledArray, matmul: str, patches: Patches) -> Array:
    """Convolve directly, because extracting the patches takes longer than multiplying them."""

    def convolve(x: Array, kernel: Array) -> Array:
        rank, channel_count, feature_count = len(patches.input_shape), x.shape[1], kernel.shape[1]
        image_spec, kernel_spec = (0, rank + 1, *range(1, rank + 1)), (rank + 1, rank, *range(rank))
        y = lax.conv_general_dilated(
            x.reshape(patches.batch_size, *patches.input_shape, channel_count),
            kernel.reshape(*patches.kernel_shape, channel_count, feature_count),
            *(patches.strides, patches.padding, patches.input_dilation, patches.kernel_dilation),
            dimension_numbers=lax.ConvDimensionNumbers(image_spec, kernel_spec, image_spec),
            precision=lax.Precision.HIGHEST,
        )
        return y.reshape(math.prod(y.shape[:-1]), feature_count)

    def multiply_group(a: Array, b: Array) -> Array:
        if matmul == "forward":
            return convolve(a, b)
        if matmul == "dgrad":
            input_shape = xla.get_input_shape(patches, b)
            return xla.transpose_linear(lambda x: convolve(x, b), input_shape, a, b)
        kernel_shape = math.prod(patches.kernel_shape) * a.shape[1], b.shape[1]
        return xla.transpose_linear(lambda kernel: convolve(a, kernel), kernel_shape, b, a)

    a, b = xla.promote_operands(lhs.multiply_tile_scales(), rhs.multiply_tile_scales())
    sums = (multiply_group if a.ndim == 2 else jax.vmap(multiply_group))(a, b)
    return multiply_tensor_scales(sums, lhs, rhs)


def run_row_accumulation(
    accumulate: Callable[[Array, Array], Array], rows: Array, sums: Array, rows_per_step: int
) -> Array:
    """Pad the rows if those of one step would map to the same cache sets."""
    column_count = rows.shape[-1]
    if rows_per_step <= _CACHE_WAYS or column_count % _CACHE_ALIASING_STRIDE or _may_be_sharded():
        return accumulate(rows, sums)
    padded = (jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, _CACHE_LINE_LENGTH)]) for x in (rows, sums))
    return accumulate(*padded)[..., :column_count]


def fold_leading_axis[State, Chunk](
    step: Callable[[State, Chunk, Array], State], state: State, chunks: Chunk
) -> State:
    """Prefetch the next chunk, because a slice that is fused into `step` prevents vectorization."""
    count = len(jax.tree.leaves(chunks)[0])

    def run_iteration(index: Array, carry: tuple[State, Chunk]) -> tuple[State, Chunk]:
        # XLA runs a whole loop on one core, unless its body has an operation such as a sort.
        candidates = jnp.stack([index + 1, count - 1])
        next_index = candidates.min() if _may_be_sharded() else lax.sort(candidates)[0]
        return step(*carry, index), jax.tree.map(lambda x: x[next_index], chunks)

    carry = state, jax.tree.map(lambda x: x[0], chunks)
    return lax.fori_loop(jnp.int32(0), jnp.int32(count), run_iteration, carry)[0]


def map_rows(function: Callable[[PyTree], PyTree], rows: PyTree) -> PyTree:
    """One row fits in the cache. For all rows at once, XLA stores several copies of them."""
    return lax.map(function, rows)


# Statistics.


def count_occurrences(indices: Array, bin_count: int) -> Array:
    """XLA would store an array of ones to scatter, so each element adds its own index instead."""
    # The indices are made odd, so that they can be divided out again modulo 2^32.
    odd_indices = (2 * indices + 1).astype(jnp.uint32).ravel()
    numbers = lax.ScatterDimensionNumbers((), (0,), (0,))
    zeros = jnp.zeros(2 * bin_count, jnp.uint32)
    sums = lax.scatter_add(
        zeros, odd_indices[:, None], odd_indices, numbers, mode="promise_in_bounds"
    )
    return sums[1::2] * _compute_odd_inverses(bin_count)


@functools.cache
def _compute_odd_inverses(count: int) -> np.ndarray:
    return np.array([pow(odd, -1, 2**32) for odd in range(1, 2 * count, 2)], np.uint32)


def sum_errors(errors: Array, categories: Array) -> list[Array]:
    """XLA vectorizes only kernels with one output, so a category replaces its error's last bits."""
    category_mask = 0b11
    words = (f32.to_bits(errors) & ~category_mask) | categories
    return materialize(lambda: xla.sum_errors(f32.from_bits(words), words & category_mask))


# Scheduling. XLA's CPU scheduler ignores barriers, and expands packed arrays long before their use.


def materialize[T](function: Callable[[], T]) -> T:
    """A conditional is the only boundary that fusion does not cross."""
    if _may_be_sharded():  # A conditional would obstruct the propagation of shardings.
        return lax.optimization_barrier(function())
    output_types = jax.eval_shape(function)
    always = lax.optimization_barrier(jnp.bool_(True))
    return lax.cond(
        always, function, lambda: jax.tree.map(lambda x: lax.full_like(x, 0), output_types)
    )


def prevent_reduction_merging(x: Array) -> Array:
    """XLA would merge the two reductions into one, which reads the whole input again."""
    return lax.optimization_barrier(x)


def add_control_dependency[T](dependency: Array, tree: T) -> T:
    """Select `tree` by a condition on `dependency` that is always true, unknown to XLA."""
    # With several devices, that condition would have to be communicated.
    if dependency.size == 0 or _may_be_sharded():
        return tree
    first = lax.stop_gradient(dependency)[(0,) * dependency.ndim].astype(jnp.float32)
    # An int32 that is shifted right by one is always below 2^30.
    zero = _unvmap_max((f32.to_bits(first) >> 1 == 2**30).astype(jnp.int32))
    return jax.tree.map(lambda x: jnp.where(zero == 0, x, jnp.zeros_like(x)), tree)


def run_state_update[State](
    update: StateUpdate[State], states: list[State]
) -> tuple[list[State], PyTree]:
    """Run a few parameters at a time, each stage after the previous one has packed its states.

    XLA would otherwise unpack every state before it packs any, which takes as much memory as
    float32 states, and three times as long.
    """
    if _may_be_sharded():
        return update(states)
    inputs = jax.tree.leaves(states)
    jaxpr, outputs = jax.make_jaxpr(update, return_shape=True)(states)
    jaxpr = jax.make_jaxpr(functools.partial(evaluate_jaxpr, jaxpr, handler=_inline_jit))(inputs)
    stages = _assign_stages(jaxpr, len(inputs))
    # The sort is stable, so the equations remain in topological order.
    order = sorted(range(len(jaxpr.eqns)), key=stages.__getitem__)
    old_state_vars = set(jaxpr.invars)
    new_state_vars = set(filter(_is_var, jaxpr.outvars[: len(inputs)]))
    packed_by_stage: dict[int, list[Array]] = {}

    @functools.cache
    def get_dependency(stage: int) -> Array:
        firsts = [x[(0,) * x.ndim].astype(jnp.float32) for x in packed_by_stage[stage]]
        return jnp.stack(firsts).sum()

    def run_in_stage(index: int, eqn: core.JaxprEqn, operands: list[Value]) -> Sequence[Value]:
        stage = stages[order[index]]
        earlier_stages = [earlier for earlier in packed_by_stage if earlier < stage]
        if earlier_stages and not old_state_vars.isdisjoint(filter(_is_var, eqn.invars)):
            operands = add_control_dependency(get_dependency(earlier_stages[-1]), operands)
        results = bind_equation(eqn, operands)
        pairs = zip(eqn.outvars, results, strict=True)
        if packed := [result for var, result in pairs if var in new_state_vars]:
            packed_by_stage.setdefault(stage, []).append(packed[0])
        return results

    sorted_jaxpr = jaxpr.replace(eqns=[jaxpr.eqns[index] for index in order])
    results = evaluate_jaxpr(sorted_jaxpr, inputs, run_in_stage)
    return jax.tree.unflatten(jax.tree.structure(outputs), results)


def _is_var(atom: object) -> TypeGuard[core.Var]:
    return isinstance(atom, core.Var)


def _inline_jit(index: int, eqn: core.JaxprEqn, operands: list[Value]) -> Sequence[Value]:
    """Inline a jitted function of a whole tree, which would put every parameter in one stage."""
    if eqn.primitive.name == jaxpr_utils.JIT and len(eqn.outvars) > 1:
        return evaluate_jaxpr(eqn.params["jaxpr"], operands, _inline_jit)
    return bind_equation(eqn, operands)


def _assign_stages(jaxpr: core.Jaxpr, state_count: int) -> list[int]:
    """Return the stage of each equation: that of the first result, after the states, to need it.

    An equation that only a new state needs runs as soon as its operands exist.
    """
    results = jaxpr.outvars[state_count:]
    sizes = (math.prod(jaxpr_utils.get_shape(atom)) for atom in results)
    deadlines: dict[jaxpr_utils.Atom, int] = {}

    def require(atoms: Sequence[jaxpr_utils.Atom], stage: int) -> None:
        deadlines.update({v: min(deadlines.get(v, stage), stage) for v in filter(_is_var, atoms)})

    for atom, offset in zip(results, itertools.accumulate(sizes, initial=0), strict=False):
        require([atom], offset // _STAGE_ELEMENT_COUNT)
    for eqn in reversed(jaxpr.eqns):
        if needed := [deadlines[var] for var in eqn.outvars if var in deadlines]:
            require([*eqn.invars, *eqn.outvars], min(needed))
    stages = []
    for eqn in jaxpr.eqns:
        earliest = max((deadlines.get(var, 0) for var in filter(_is_var, eqn.invars)), default=0)
        stages.append(next((deadlines[var] for var in eqn.outvars if var in deadlines), earliest))
        require(eqn.outvars, stages[-1])
    return stages
