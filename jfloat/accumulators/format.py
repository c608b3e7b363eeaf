"""An accumulator in any format, which rounds after each addition."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from jfloat import float32 as f32
from jfloat.accumulators.base import Accumulator, FormatPair, check_promote_every
from jfloat.accumulators.terms import Terms, fold_chunks
from jfloat.arithmetic import add_round_to_odd, fused_multiply_add
from jfloat.cast import OVERFLOW_RULES, resolve_overflow
from jfloat.formats import Cast, Format, FormatLike, IntFormat, UlpFormat, as_format
from jfloat.quantization import OverflowPolicy, can_kernel_detect_overflow, get_format_name
from jfloat.rounding import (
    Rounding,
    Seed,
    Stochastic,
    fold_in,
    generate_random_bits,
    get_rounding_name,
    is_directed,
)
from jfloat.validation import check_boolean, check_choice, check_integer, init_fields

type MultiplyAdd = Callable[[Array, Array, Array, Seed | None], Array]
"""Maps c, a, b and a seed to c + a * b, rounded to the accumulator's format."""


@dataclass(frozen=True, init=False)
class FormatAccumulator(Accumulator):
    """A running sum in any format. Each exact product is added with one rounding.

    Args:
        format: the format of the running sum.
        rounding, overflow: as in `round`.
        chunk: if given, each `chunk` products are summed from zero, and then those sums in order.
        pairwise: whether each product is rounded, and then summed in a binary tree.
        promote_every: the number of products after which the running sum is added to a float32.

    Example:
        >>> a, b = np.ones((1, 512)), np.ones((512, 1))
        >>> [jf.FormatAccumulator("bf16", chunk=n).mma(a, b).item() for n in (None, 64)]
        [256.0, 512.0]
    """

    format: Format
    rounding: Rounding
    overflow: str
    chunk: int | None
    pairwise: bool
    promote_every: int | None

    def __init__(
        self,
        format: FormatLike,
        rounding: Rounding | None = None,
        *,
        overflow: str = "auto",
        chunk: int | None = None,
        pairwise: bool = False,
        promote_every: int | None = None,
    ) -> None:
        format = as_format(format)
        init_fields(
            self,
            format=format,
            rounding=format.resolve_rounding(rounding),
            overflow=check_choice("overflow rule", overflow, OVERFLOW_RULES),
            chunk=None if chunk is None else check_integer("chunk", chunk, 1, 2**30),
            pairwise=check_boolean("pairwise", pairwise),
            promote_every=check_promote_every(promote_every),
        )
        if not format.has_zero:
            raise ValueError(
                f"format must have a zero for the sum to start from; got {format.name}"
            )
        if chunk and pairwise:
            raise ValueError("chunk and pairwise are mutually exclusive; got both: pass only one")

    @property
    def name(self) -> str:
        options = {
            get_rounding_name(self.rounding): self.rounding != self.format.default_rounding,
            self.overflow: self.overflow != "auto",
            f"chunk{self.chunk}": self.chunk,
            "pairwise": self.pairwise,
        }
        return self._format_name(
            get_format_name(self.format), [name for name, is_set in options.items() if is_set]
        )

    @property
    def is_stochastic(self) -> bool:
        return isinstance(self.rounding, Stochastic)

    def disable_saturation(self) -> Accumulator:
        return _NonSaturatingAccumulator(**vars(self))

    def sum_products(
        self, terms: Terms, addend: Array | None, formats: FormatPair, seed: Seed | None
    ) -> Array:
        add = functools.partial(self._multiply_add, addend is None and self._fits_float32(formats))
        start, one = terms.create_zero_sums(seed) if addend is None else addend, jnp.float32(1)
        if self.pairwise:
            total = _sum_pairwise(add, terms, fold_in(seed, 0))
            return total if addend is None else add(addend, total, one, fold_in(seed, 1))
        if self.chunk is None:
            return _sum_sequentially(add, start, terms, seed)

        def add_chunk(total: Array, chunk: Terms, index: Array) -> Array:
            zeros = chunk.create_zero_sums(seed)
            chunk_sum = _sum_sequentially(add, zeros, chunk, fold_in(seed, 2 * index))
            return add(total, chunk_sum, one, fold_in(seed, 2 * index + 1))

        return fold_chunks(add_chunk, start, terms, self.chunk)

    def _fits_float32(self, formats: FormatPair) -> bool:
        """Return whether products are exact in float32, and a sum rounded to odd there suffices."""
        is_in_range = all(f.smallest_subnormal >= 2.0**-40 and f.max < 2.0**40 for f in formats)
        is_exact = is_in_range and sum(f.precision for f in formats) <= f32.SIGNIFICAND_BITS
        # A sum that is rounded away from zero repeatedly can grow without bound.
        is_bounded = self.format.has_narrow_range or not is_directed(self.rounding)
        has_guard_bits = (
            self.format.precision + 2 <= f32.SIGNIFICAND_BITS and not self.is_stochastic
        )
        return (
            is_exact
            and is_bounded
            and has_guard_bits
            and isinstance(self.format, UlpFormat | IntFormat)
        )

    def _multiply_add(
        self, fits_float32: bool, c: Array, a: Array, b: Array, seed: Seed | None
    ) -> Array:
        head, tail = (
            (add_round_to_odd(c, a * b), None) if fits_float32 else fused_multiply_add(a, b, c)
        )
        noise = generate_random_bits(self.rounding, seed, head.shape)
        return self._round_sum(head, tail, noise)

    def _round_sum(self, head: Array, tail: Array | None, noise: Array | None) -> Array:
        overflow = resolve_overflow(self.overflow, self.format)
        return self.format.round(head, Cast(self.rounding, overflow, noise, tail))


class _NonSaturatingAccumulator(FormatAccumulator):
    """Applies `OverflowPolicy.NONFINITE` to each addition, whatever its `overflow` rule is."""

    def _round_sum(self, head: Array, tail: Array | None, noise: Array | None) -> Array:
        format = self.format
        overflow = OverflowPolicy.NONFINITE.resolve_overflow(format)
        rounded = format.round(head, Cast(self.rounding, overflow, noise, tail))
        if can_kernel_detect_overflow(format, self.rounding):
            return rounded
        return jnp.where((head > format.max) | (head < format.min), head * jnp.inf, rounded)


def _sum_sequentially(add: MultiplyAdd, start: Array, terms: Terms, seed: Seed | None) -> Array:
    def add_product(total: Array, chunk: Terms, index: Array) -> Array:
        a, b = chunk.select(0)
        return add(total, a, b, fold_in(seed, index))

    return fold_chunks(add_product, start, terms, 1)


def _sum_pairwise(add: MultiplyAdd, terms: Terms, seed: Seed | None) -> Array:
    """Level i of a stack holds a sum of 2^i products, until its sibling in the tree is complete."""
    zeros, one = terms.create_zero_sums(seed), jnp.float32(1)

    def add_levels(
        stack: Array, total: Array, level_count: Array | int, seed: Seed | None
    ) -> Array:
        def add_level(level: Array, total: Array) -> Array:
            return add(stack[level], total, one, fold_in(seed, level))

        return lax.fori_loop(0, level_count, add_level, total)

    def push_product(stack: Array, chunk: Terms, index: Array) -> Array:
        a, b = chunk.select(0)
        product = add(zeros, a, b, fold_in(seed, 2 * index))
        # As in a binary counter, each trailing 1 of the index carries.
        carry_count = lax.population_count(index ^ (index + 1)) - 1
        total = add_levels(stack, product, carry_count, fold_in(seed, 2 * index + 1))
        return stack.at[carry_count].set(total)

    level_count = terms.length.bit_length()
    stack = fold_chunks(
        push_product, jnp.broadcast_to(zeros, (level_count, *zeros.shape)), terms, 1
    )
    pending_levels = [level for level in range(level_count) if terms.length >> level & 1]
    return add_levels(
        stack[jnp.array(pending_levels)], zeros, len(pending_levels), fold_in(seed, -1)
    )
