"""The products of a matmul, and a loop over them in which neither memory nor code grows with K."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jfloat import backends
from jfloat.pytrees import PyTree
from jfloat.rounding import Seed
from jfloat.sharding import unify_varying_axes


class Terms(NamedTuple):
    """The factors of the K products: arrays of [K, M, 1] and [K, 1, N], or trees of such arrays."""

    lhs: PyTree
    rhs: PyTree

    @property
    def length(self) -> int:
        """K, the number of products in each sum."""
        return len(jax.tree.leaves(self)[0])

    def select(self, index: Array | int | slice) -> Terms:
        """Index every array along its first axis."""
        return jax.tree.map(lambda x: x[index], self)

    def pad_to_multiple(self, chunk_length: int) -> Terms:
        """Append zeros up to a whole number of chunks, so that a step is compiled only once."""
        padding = (0, -self.length % chunk_length), (0, 0), (0, 0)
        return jax.tree.map(lambda x: jnp.pad(x, padding), self)

    def broadcast_to_sums(self, x: Array, seed: Seed | None = None) -> Array:
        """Give `x` the shape and the varying mesh axes of the sums, as a loop's carry needs."""
        leaves = jax.tree.leaves(self)
        shape = jnp.broadcast_shapes(*(leaf.shape[1:] for leaf in leaves))
        return unify_varying_axes(jnp.broadcast_to(x, shape), *leaves, *(seed or ()))[0]

    def create_zero_sums(self, seed: Seed | None = None, dtype: DTypeLike = jnp.float32) -> Array:
        """Return [M, N] zeros that can start a loop."""
        return self.broadcast_to_sums(jnp.zeros((), dtype), seed)


def fold_chunks[State](
    step: Callable[[State, Terms, Array], State], state: State, terms: Terms, chunk_length: int
) -> State:
    """Call `step(state, chunk, chunk_index)` for each chunk of `terms`. The last may be shorter."""
    if chunk_count := terms.length // chunk_length:
        end = chunk_count * chunk_length
        chunks = jax.tree.map(
            lambda x: x[:end].reshape(chunk_count, chunk_length, *x.shape[1:]), terms
        )
        # With jit, `step` is traced once for all backends.
        state = backends.fold_leading_axis(jax.jit(step), state, chunks)
    if terms.length % chunk_length:
        remainder = terms.select(slice(chunk_count * chunk_length, None))
        state = step(state, remainder, jnp.int32(chunk_count))
    return state
