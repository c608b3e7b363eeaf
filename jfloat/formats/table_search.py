"""Exact rounding among a sorted list of values: the search, and the stochastic decision."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction

import jax.numpy as jnp
import numpy as np
from jax import Array

from jfloat import float32 as f32
from jfloat.arithmetic import two_sum
from jfloat.formats.base import Cast
from jfloat.rounding import Stochastic, compute_threshold

# Below this many boundaries, a search selects among constants, and needs no memory access.
_MAX_SELECTED_BOUNDARIES = 32
# A longer search starts from a table that is indexed by this many leading bits of a sort key.
_BUCKET_BITS = 16

# If values lie within 2^±56, every term of the stochastic decision except x is a multiple of
# 2^-102. No term is then subnormal, and all x below `_MIN_MAGNITUDE` round alike.
_MAX_STOCHASTIC_EXPONENT = 56
_MIN_MAGNITUDE = 2.0**-104
_HALF_SIGNIFICAND_BITS = 12  # The product of two numbers of this many bits is exact.

type Lookup = Callable[[np.ndarray], Array]
"""Maps a table with an entry for each interval to the entry of each input element."""
type Comparison = Callable[[Lookup], Array]
"""Returns where the input is at or above the boundary that a `Lookup` selects."""


def take_in_bounds(table: np.ndarray, index: Array) -> Array:
    """Return `table[index]`, without bounds checks."""
    return jnp.asarray(table).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def look_up_codes(values: np.ndarray, bits: int, codes: Array) -> Array:
    """Index `values` by the low `bits` bits of `codes`. An index beyond the end gives NaN."""
    table = np.pad(values, (0, 2**bits - values.size), constant_values=np.nan)
    return take_in_bounds(table, codes & (2**bits - 1))


def to_sort_key(point: Fraction) -> int:
    """Return an integer that sorts like `point`: its float32 bits, followed by its tail."""
    magnitude = abs(point)
    binade = max(math.floor(magnitude * 2**-f32.MIN_EXPONENT).bit_length() - 1, 0)
    width = f32.MANTISSA_BITS + f32.TAIL_BITS
    units = magnitude * Fraction(2) ** (width - f32.MIN_EXPONENT - binade)
    key = (binade << width) + (math.floor(units) | (units.denominator > 1))
    return key if point > 0 else -key


def find_intervals(x: Array, tail: Array | None, boundaries: Sequence[int]) -> Lookup:
    """Locate `x` among intervals. `boundaries` has the lowest sort key of each but the first."""
    is_negative, magnitude = f32.to_bits(x) < 0, jnp.minimum(f32.to_magnitude_bits(x), f32.INF)
    # A sort key takes two int32 words. Unreachable padding lets a search step beyond the end.
    unit, count = 1 << f32.TAIL_BITS, len(boundaries)
    keys = np.array([*boundaries] + [f32.MAGNITUDE_MASK * unit] * (count + 1), np.int64)
    high = jnp.where(is_negative, -magnitude, magnitude)
    if tail is None:
        high_keys = (-(-keys // unit)).astype(np.int32)
        # Floats compare in fewer operations, and correctly unless a boundary is subnormal.
        compares_floats = (
            count < _MAX_SELECTED_BOUNDARIES and np.abs(high_keys).min() > f32.SMALLEST_NORMAL
        )
        floats = np.copysign(np.abs(high_keys).view(np.float32), high_keys, dtype=np.float32)

        def is_at_or_above(lookup: Lookup) -> Array:
            return x >= lookup(floats) if compares_floats else high >= lookup(high_keys)
    else:
        low = jnp.where(is_negative, -tail, tail)
        high, low = high + (low >> f32.TAIL_BITS), low & (unit - 1)
        high_keys, low_keys = (words.astype(np.int32) for words in np.divmod(keys, unit))

        def is_at_or_above(lookup: Lookup) -> Array:
            return high >= lookup(high_keys) + (low < lookup(low_keys)).astype(jnp.int32)

    if count < _MAX_SELECTED_BOUNDARIES:
        return _search_by_selection(is_at_or_above, count)
    return _search_by_buckets(is_at_or_above, high, high_keys[:count])


def _search_by_selection(is_at_or_above: Comparison, boundary_count: int) -> Lookup:
    """Compare with every boundary in order, which for a few of them is fastest."""

    def lookup(table: np.ndarray) -> Array:
        if _is_identity_table(table):
            return _search_index(is_at_or_above, boundary_count)
        result = table[0]
        for index, entry in enumerate(table[1:]):
            result = jnp.where(is_at_or_above(operator.itemgetter(index)), entry, result)
        return result

    return lookup


def _search_index(is_at_or_above: Comparison, boundary_count: int) -> Array:
    """A binary search without gathers: earlier comparisons select the next boundary."""
    index_bits: list[Array] = []

    def select_boundary(table: np.ndarray, level: int) -> Array:
        entries: list[Array] = [*table[2**level - 1 :: 2 << level][: 2 ** len(index_bits)]]
        for bit in reversed(index_bits):
            pairs = zip(entries[::2], entries[1::2], strict=True)
            entries = [jnp.where(bit, upper, lower) for lower, upper in pairs]
        return entries[0]

    for level in reversed(range(boundary_count.bit_length())):
        index_bits.append(is_at_or_above(functools.partial(select_boundary, level=level)))
    return functools.reduce(lambda i, bit: 2 * i + bit.astype(jnp.int32), index_bits, jnp.int32(0))


def _search_by_buckets(is_at_or_above: Comparison, high: Array, high_keys: np.ndarray) -> Lookup:
    """A binary search among only the boundaries that have the input's leading bits."""
    shift, offset = 32 - _BUCKET_BITS, 2 ** (_BUCKET_BITS - 1)
    starts = np.searchsorted(high_keys, np.arange(-offset, offset + 1) << shift).astype(np.int32)
    index = take_in_bounds(starts, (high >> shift) + offset)
    for level in reversed(range(int(np.diff(starts).max()).bit_length())):
        midpoint = functools.partial(take_in_bounds, index=index + (2**level - 1))
        index += jnp.where(is_at_or_above(midpoint), 2**level, 0)
    return lambda table: index if _is_identity_table(table) else take_in_bounds(table, index)


def _is_identity_table(table: np.ndarray) -> bool:
    """Return whether each entry equals its index, as the codes of a sorted codebook do."""
    return table.dtype == np.int32 and np.array_equal(table, np.arange(table.size))


def should_round_up(x: Array, cast: Cast, values: np.ndarray, lookup: Lookup) -> Array:
    """Return where `x` rounds stochastically to the upper end of its interval of sorted `values`.

    It rounds away from zero if |x| - |inner end| - threshold * width is positive. That is split
    into terms that are exact in float32, and its sign comes from an error-free summation.
    """
    assert isinstance(cast.rounding, Stochastic)
    assert cast.noise is not None
    magnitudes, limit = np.abs(values[values != 0]), _MAX_STOCHASTIC_EXPONENT
    if not 2.0**-limit <= magnitudes.min() <= magnitudes.max() <= 2.0**limit:
        raise ValueError(
            f"stochastic rounding needs nonzero table values from 2^-{limit} to 2^{limit}; got "
            f"{magnitudes.min():.3g} to {magnitudes.max():.3g}: rescale them"
        )
    terms = _split_magnitude(x, cast)
    is_negative = (f32.to_bits(x) < 0) & (terms[0] != 0)
    terms.append(jnp.where(is_negative, lookup(values[1:]), -lookup(values[:-1])))

    threshold, is_inclusive = compute_threshold(cast.rounding, cast.noise)
    threshold_parts, upper_half_mask = [threshold], -(1 << _HALF_SIGNIFICAND_BITS)
    if cast.rounding.width >= _HALF_SIGNIFICAND_BITS:
        upper_half = f32.from_bits(f32.to_bits(threshold) & upper_half_mask)
        threshold_parts = [upper_half, threshold - upper_half]
    for widths in two_sum(values[1:], -values[:-1]):
        upper_halves = (widths.view(np.int32) & upper_half_mask).view(np.float32)
        width_parts = [lookup(half) for half in (upper_halves, widths - upper_halves) if half.any()]
        terms += [-first * second for first in threshold_parts for second in width_parts]
    excess = _compute_leading_component(terms)
    return is_negative != ((excess > 0) | ((excess == 0) & is_inclusive))


def _split_magnitude(x: Array, cast: Cast) -> list[Array]:
    """Return floats whose sum is |x|, clamped so that no term overflows or is flushed."""
    magnitude = f32.to_magnitude_bits(x)
    limits = map(f32.scalar_to_bits, (_MIN_MAGNITUDE, 2.0 ** (_MAX_STOCHASTIC_EXPONENT + 1)))
    clamped = jnp.clip(magnitude, *limits)
    head = f32.from_bits(jnp.where(cast.is_zero(x), 0, clamped))
    if cast.tail is None:
        return [head]
    exponent = (clamped >> f32.MANTISSA_BITS) - (f32.BIAS + f32.MANTISSA_BITS + f32.TAIL_BITS)
    tail = cast.tail.astype(jnp.float32) * f32.exp2(jnp.maximum(exponent, f32.MIN_EXPONENT))
    return [head, jnp.where(clamped == magnitude, tail, 0)]


def _compute_leading_component(terms: list[Array]) -> Array:
    """Return a float that has the sign of the exact sum of `terms`."""
    # The components sum to the terms so far, increase in magnitude, and do not overlap.
    components: list[Array] = []
    for total in terms:
        for index, component in enumerate(components):
            total, components[index] = two_sum(total, component)
        components.append(total)
    return functools.reduce(lambda lower, upper: jnp.where(upper != 0, upper, lower), components)
