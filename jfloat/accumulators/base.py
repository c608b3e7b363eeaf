"""The interface of accumulators, and how scales and promotion split a sum into partial sums."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jfloat import arithmetic, cast, float32 as f32
from jfloat.accumulators.terms import Terms, fold_chunks
from jfloat.cast import ExactInput, as_exact_input, round_to_float32
from jfloat.formats import FP32, Format, FormatLike, as_format
from jfloat.rounding import Seed, as_seed, fold_in
from jfloat.scaled_array import ScaledArray
from jfloat.sharding import get_sharding, run_with_sharding
from jfloat.validation import check_integer, is_broadcastable

type FormatPair = tuple[Format, Format]


class Accumulator(ABC):
    """A way to sum the products of a matmul. It is immutable and hashable."""

    promote_every: int | None = None
    """After this many products, the running sum is added to a float32 and restarts from zero."""

    @property
    @abstractmethod
    def name(self) -> str:
        """The name that `as_accumulator` parses."""

    @property
    def is_stochastic(self) -> bool:
        """Whether it needs a key."""
        return False

    def check_formats(self, formats: FormatPair) -> None:  # noqa: B027
        """Raise if the accumulator cannot multiply operands of these formats."""

    def disable_saturation(self) -> Accumulator:
        """Return the accumulator whose sums are the same, except that any overflow is nonfinite."""
        return self

    @abstractmethod
    def sum_products(
        self, terms: Terms, addend: Array | None, formats: FormatPair, seed: Seed | None
    ) -> Array:
        """Return the [M, N] float32 sums of at least one product, starting from `addend`."""

    def mma(
        self,
        a: ArrayLike,
        b: ArrayLike,
        c: ArrayLike | None = None,
        formats: tuple[FormatLike, FormatLike] = ("e4m3", "e4m3"),
        *,
        key: Array | None = None,
    ) -> Array:
        """Compute `a @ b + c` with this accumulator.

        Args:
            a: an [M, K] array, which is first rounded to `formats[0]` with no scale.
            b: a [K, N] array, which is first rounded to `formats[1]` with no scale.
            c: the initial sums, which broadcast to [M, N].
            formats: the formats of `a` and `b`.
            key: the JAX random key, if the accumulator rounds stochastically.

        Returns:
            An [M, N] float32 array.

        Example:
            >>> jf.FormatAccumulator("bf16").mma(np.ones((1, 300)), np.ones((300, 1)))
            Array([[256.]], dtype=float32)
        """
        if not isinstance(formats, tuple | list) or len(formats) != 2:
            raise TypeError(f"formats must be a pair such as ('e4m3', 'e5m2'); got {formats!r}")
        pair = as_format(formats[0]), as_format(formats[1])
        self.check_formats(pair)
        addend = None if c is None else as_exact_input(c)
        return _mma(self, pair, as_exact_input(a), as_exact_input(b), addend, key)

    def matmul(
        self, lhs: ScaledArray, rhs: ScaledArray, addend: Array | None, seed: Seed | None
    ) -> Array:
        """Sum the products of the elements, and multiply each partial sum by its tile scales.

        Args:
            lhs, rhs: float32 elements of [K, M] and [K, N], in tiles that are one column wide.
        """
        if self.is_stochastic and seed is None:
            raise ValueError(f"{self.name} rounds stochastically, which needs a key: pass key=")
        formats, operands = (lhs.format or FP32, rhs.format or FP32), (lhs, rhs)
        terms = Terms(
            lhs.merge_tiles(lhs.elements)[:, :, None], rhs.merge_tiles(rhs.elements)[:, None]
        )
        block_lengths = [x.tiling.tile_shape[0] for x in operands if x.tiling]
        length = self.get_partial_sum_length(block_lengths, terms.length)
        start = terms.broadcast_to_sums(jnp.float32(0) if addend is None else addend, seed)
        if not (terms.length and start.size):
            return start

        def add_partial_sum(total: Array, chunk: Terms, index: Array) -> Array:
            partial_sum = self.sum_products(chunk, None, formats, fold_in(seed, index))
            scales = (_get_block_scales(x, index * length) for x in operands)
            return arithmetic.add(total, _multiply_scales(partial_sum, *scales))

        if length < terms.length or self.promote_every:
            sums = fold_chunks(add_partial_sum, start, terms, length)
        else:
            sums = self.sum_products(terms, None if addend is None else start, formats, seed)
        bits = f32.to_bits(_multiply_scales(sums, *map(_get_column_scales, operands)))
        return f32.from_bits(jnp.where(bits == f32.SIGN_MASK, 0, bits))  # -0 becomes +0.

    def get_partial_sum_length(self, block_lengths: Sequence[int], product_count: int) -> int:
        """Return how many of `product_count` products are summed before a promotion to float32."""
        candidates = (*block_lengths, self.promote_every or product_count)
        lengths = sorted({length for length in candidates if length < product_count})
        if any(length % lengths[0] for length in lengths):
            raise ValueError(
                "the sum is promoted to float32 after each block and after promote_every products, "
                f"so the shortest of those lengths must divide the others; got {lengths}"
            )
        return min(lengths, default=product_count)

    def _format_name(self, kind: str, options: list[str]) -> str:
        options = options + [f"promote{self.promote_every}"] * bool(self.promote_every)
        return f"{kind}:{','.join(options)}" if options else kind


def check_promote_every(promote_every: int | None) -> int | None:
    """Validate an accumulator's `promote_every` argument."""
    return (
        None if promote_every is None else check_integer("promote_every", promote_every, 1, 2**30)
    )


def get_row_scales(x: ScaledArray, rows: Array | int) -> Array:
    """Return the scales that apply to `rows` of an operand of `Accumulator.matmul`."""
    assert x.scales is not None
    assert x.tiling is not None
    return x.scales.reshape(x.tiling.tile_counts)[rows // x.tiling.tile_shape[0]]


def _get_block_scales(x: ScaledArray, row: Array) -> Array | None:
    """Return the scales of `row` if they change along the rows, and otherwise `None`."""
    return get_row_scales(x, row) if x.tiling and x.tiling.tile_counts[0] > 1 else None


def _get_column_scales(x: ScaledArray) -> Array | None:
    """Return the scales if they are the same for all rows, and otherwise `None`."""
    return get_row_scales(x, 0) if x.tiling and x.tiling.tile_counts[0] == 1 else None


def _multiply_scales(sums: Array, lhs_scales: Array | None, rhs_scales: Array | None) -> Array:
    # An XOR with an opaque zero stops XLA from reassociating the products or forming an FMA.
    zero = lax.optimization_barrier(jnp.int32(0))
    for scales, axis in ((lhs_scales, 1), (rhs_scales, 0)):
        if scales is not None:
            sums = f32.from_bits(f32.to_bits(sums * jnp.expand_dims(scales, axis)) ^ zero)
    return sums


@jax.jit(static_argnames=("accumulator", "formats"))
def _mma(
    accumulator: Accumulator,
    formats: FormatPair,
    a: ExactInput,
    b: ExactInput,
    c: ExactInput | None,
    key: Array | None,
) -> Array:
    if (len(a.shape), len(b.shape)) != (2, 2) or a.shape[1] != b.shape[0]:
        raise ValueError(
            f"mma: a and b must have shapes [M, K] and [K, N]; got {a.shape} and {b.shape}: use "
            "jax.vmap for stacks of matrices"
        )
    if c is not None and not is_broadcastable(c.shape, (a.shape[0], b.shape[1])):
        raise ValueError(f"c must broadcast to {a.shape[0], b.shape[1]}; got shape {c.shape}")
    kernel = functools.partial(_round_and_accumulate, accumulator, formats)
    return run_with_sharding(get_sharding(a), kernel, a, b, c, as_seed(key))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _round_and_accumulate(
    accumulator: Accumulator,
    formats: FormatPair,
    a: ArrayLike,
    b: ArrayLike,
    c: ExactInput | None,
    seed: Seed | None,
) -> Array:
    lhs = ScaledArray(round_to_float32(cast.round(a, formats[0])).T, format=formats[0])
    rhs = ScaledArray(round_to_float32(cast.round(b, formats[1])), format=formats[1])
    return accumulator.matmul(lhs, rhs, None if c is None else round_to_float32(c), seed)


@_round_and_accumulate.defjvp
def _reject_differentiation(*args: object) -> NoReturn:
    # JAX would otherwise differentiate the bit manipulation to zero, with no error.
    raise TypeError("mma has no derivative: use jfloat.matmul, with this accumulator in a Recipe")
