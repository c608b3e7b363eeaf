"""The portable implementation of each backend operation: straight-line code for XLA to fuse."""

import math
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jfloat import arithmetic
from jfloat.backends.patches import Patches
from jfloat.pytrees import PyTree
from jfloat.scaled_array import ScaledArray, multiply_tensor_scales
from jfloat.sharding import unify_varying_axes
from jfloat.tiling import Shape

ROWS, COLUMNS = -2, -1

type MatmulAxes = tuple[int, int]
"""The contracting axis of each operand: `ROWS` or `COLUMNS`."""
type MagnitudeRange = tuple[Sequence[Array], float, float]
"""Arrays of magnitude bits, and the interval in which their nonzero entries should lie."""
type StateUpdate[State] = Callable[[list[State]], tuple[list[State], PyTree]]
"""Maps a list of arrays or packed arrays to their successors and other results."""


def prevent_bitcast_folding(x: Array, use_index: int = 0) -> Array:
    """Return `x`, safe to bitcast. XLA folds the bitcast of a transposed constant incorrectly.

    Args:
        use_index: different for each consumer of `x`, or XLA would merge the results into a copy.
    """
    # This identity gets the default layout in XLA, and LLVM then removes it.
    constant = lax.full_like(x, 1 + use_index)
    return lax.select(x == constant, constant, x)


def reduce_max(magnitudes: Array, axes: tuple[int, ...]) -> Array:
    """Return the maximum of non-negative integers over `axes`, which are kept with length 1."""
    return magnitudes.max(axes, keepdims=True, initial=0)


def divide(a: Array, b: Array) -> Array:
    """Return a / b correctly rounded, for a positive `b`. Subnormals may be flushed to zero."""
    return arithmetic.divide(a, b)


def multiply_exactly(a: Array, b: Array, exponent: Array | None = None) -> Array:
    """Return a * b * 2^exponent as `arithmetic.multiply` does, for a non-negative `exponent`.

    If a * 2^exponent overflows, it may be replaced by the largest float32.
    """
    return arithmetic.multiply(a, b, 0 if exponent is None else exponent)


def select_arithmetic[T](
    native_range: MagnitudeRange, run_native: Callable[[], T], run_exact: Callable[[], T]
) -> T:
    """Return `run_exact()`. If `native_range` holds, `run_native()` gives the same result."""
    return run_exact()


@jax.jit(static_argnames="axes")
def scaled_matmul(
    lhs: ScaledArray, rhs: ScaledArray, axes: MatmulAxes, group_sizes: Array | None
) -> Array:
    """Multiply two matrices, or stacks of them, without rounding them again. Sums are float32.

    Tile scales multiply the elements, and tensor scales multiply the sums.

    Args:
        group_sizes: for a ragged matmul, the number of rows of `lhs` in each group.
    """
    sums = dot(lhs.multiply_tile_scales(), rhs.multiply_tile_scales(), axes, group_sizes)
    return multiply_tensor_scales(sums, lhs, rhs)


def dot(lhs: Array, rhs: Array, axes: MatmulAxes, group_sizes: Array | None = None) -> Array:
    """Multiply in the operands' dtype if they share one of 16 bits, and in float32 otherwise."""
    if not (lhs.dtype == rhs.dtype and lhs.dtype in (jnp.bfloat16, jnp.float16)):
        lhs, rhs = promote_operands(lhs, rhs)
    contracting_axes = (lhs.ndim + axes[0],), (rhs.ndim + axes[1],)
    # Any lower precision would let the device round float32 operands to TF32 or bfloat16.
    options = lax.Precision.HIGHEST, jnp.float64 if lhs.dtype == jnp.float64 else jnp.float32
    if group_sizes is None:
        batch_axes = tuple(range(lhs.ndim - 2))
        return lax.dot_general(lhs, rhs, (contracting_axes, (batch_axes, batch_axes)), *options)
    group_axes = (0,) * (rhs.ndim - 2)
    numbers = lax.RaggedDotDimensionNumbers((contracting_axes, ((), ())), (0,), group_axes)
    return lax.ragged_dot_general(lhs, rhs, group_sizes, numbers, *options)


def dot_in_float32(
    lhs: Array, rhs: Array, axes: MatmulAxes, group_sizes: Array | None = None
) -> Array:
    """`dot`, with 16-bit operands converted to float32 first."""
    return dot(*promote_operands(lhs, rhs), axes, group_sizes)


def promote_operands(lhs: Array, rhs: Array) -> tuple[Array, Array]:
    """Convert both operands to float32, or to float64 if either has that dtype."""
    dtype = jnp.float64 if jnp.float64 in (lhs.dtype, rhs.dtype) else jnp.float32
    return lhs.astype(dtype), rhs.astype(dtype)


@jax.jit(static_argnames=("matmul", "patches"))
def scaled_convolution(lhs: ScaledArray, rhs: ScaledArray, matmul: str, patches: Patches) -> Array:
    """`scaled_matmul` for a convolution whose input x was quantized before its patches were made.

    It multiplies explicit patches, because a library's convolution may transform its operands.

    Args:
        matmul: "forward" for the operands (x, W), "dgrad" for (dy, W) or "wgrad" for (x, dy).
    """
    a, b = lhs.multiply_tile_scales(), rhs.multiply_tile_scales()
    if matmul == "dgrad":
        input_shape = get_input_shape(patches, b)
        sums = transpose_linear(patches.extract, input_shape, dot(a, b, (COLUMNS, COLUMNS)))
    else:
        sums = dot(patches.extract(a), b, (COLUMNS if matmul == "forward" else ROWS, ROWS))
    return multiply_tensor_scales(sums, lhs, rhs)


def get_input_shape(patches: Patches, kernel: Array) -> Shape:
    """Return the shape of the convolution input that goes with `kernel`."""
    channel_count = kernel.shape[ROWS] // math.prod(patches.kernel_shape)
    return (*kernel.shape[:ROWS], patches.pixel_count, channel_count)


def transpose_linear(
    function: Callable[[Array], Array], input_shape: Shape, cotangent: Array, *constants: Array
) -> Array:
    """Apply the transpose of a linear `function`, which closes over `constants`, to `cotangent`."""
    zeros, *_ = unify_varying_axes(jnp.zeros(input_shape, cotangent.dtype), cotangent, *constants)
    return jax.vjp(function, zeros)[1](cotangent)[0]


def run_row_accumulation(
    accumulate: Callable[[Array, Array], Array], rows: Array, sums: Array, rows_per_step: int
) -> Array:
    """Return `accumulate(rows, sums)`: a loop over `rows`, in which the columns are independent."""
    return accumulate(rows, sums)


def fold_leading_axis[State, Chunk](
    step: Callable[[State, Chunk, Array], State], state: State, chunks: Chunk
) -> State:
    """Call `step(state, chunk, index)` for each index along the first axis of the tree `chunks`."""

    def run_iteration(index: Array, state: State) -> State:
        return step(state, jax.tree.map(lambda x: x[index], chunks), index)

    count = len(jax.tree.leaves(chunks)[0])
    return lax.fori_loop(jnp.int32(0), jnp.int32(count), run_iteration, state)


def map_rows(function: Callable[[PyTree], PyTree], rows: PyTree) -> PyTree:
    """Apply `function` to each of a tree's `rows`, which are long."""
    return jax.vmap(function)(rows)


def count_occurrences(indices: Array, bin_count: int) -> Array:
    """Return how often each integer below `bin_count` occurs in `indices`, as uint32."""
    return jnp.zeros(bin_count, jnp.uint32).at[indices.ravel()].add(1, mode="promise_in_bounds")


def sum_errors(errors: Array, categories: Array) -> list[Array]:
    """Return the sum of squared `errors`, and then how many `categories` are 1, 2 and 3."""
    return sum_in_one_pass(errors**2, *(categories == category for category in (1, 2, 3)))


def sum_in_one_pass(*terms: Array) -> list[Array]:
    """Sum arrays of floats or booleans to float32, in one pass over their common inputs."""
    terms = tuple(term.astype(jnp.int32) if term.dtype == bool else term for term in terms)
    zeros = tuple(jnp.zeros((), term.dtype) for term in terms)
    axes = range(1, terms[0].ndim)
    row_sums = lax.reduce(terms, zeros, lambda a, b: jax.tree.map(operator.add, a, b), axes)
    return list(jnp.stack([sums.astype(jnp.float32) for sums in row_sums]).sum(1))


def materialize[T](function: Callable[[], T]) -> T:
    """Return `function()`, which is worth storing instead of fusing into its consumers."""
    return function()


def prevent_reduction_merging(x: Array) -> Array:
    """Return `x`, a reduction whose result is both used and reduced further."""
    return x


def add_control_dependency[T](dependency: Array, tree: T) -> T:
    """Return `tree`, which is best not expanded before `dependency` has been computed."""
    return tree


def run_state_update[State](
    update: StateUpdate[State], states: list[State]
) -> tuple[list[State], PyTree]:
    """Return `update(states)`, which unpacks each state, changes it, and packs it again."""
    return update(states)
