"""Formats that are defined by a list of values: codebooks, and the families that users add."""

import functools
import itertools
import math
from abc import abstractmethod
from dataclasses import dataclass
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jfloat import float32 as f32
from jfloat.formats.base import Cast, Format
from jfloat.formats.table_search import find_intervals, look_up_codes, should_round_up, to_sort_key
from jfloat.rounding import Rounding, Stochastic
from jfloat.validation import init_fields

MAX_TABLE_SIZE = 2**16
MAX_CODEBOOK_SIZE = 256


class TableFormat(Format):
    """The base class for a custom family: a frozen dataclass with a `name` and `values()`.

    Finite inputs beyond the range clamp. The format's own rounding, "nearest", follows `boundary`.
    The standard modes choose between an input's two neighbours by value. "nearest_float32" is
    bitsandbytes' mode: it rounds each midpoint to float32, and rounds ties down.

    Example:
        >>> import dataclasses
        >>> @dataclasses.dataclass(frozen=True)
        ... class Squares(jf.TableFormat):
        ...     name = "squares"
        ...
        ...     def values(self):
        ...         return np.arange(8, dtype=np.float32) ** 2
        >>> jf.round([5.0, 14.0], Squares()).tolist()
        [4.0, 16.0]
    """

    default_rounding = "nearest"
    has_inf = False

    @abstractmethod
    def values(self) -> np.ndarray:
        """Return the value of each code: up to 65536 finite float32 values or NaN, in any order."""

    def boundary(self, lower: int, upper: int) -> tuple[float | Fraction, int]:
        """Return the point where "nearest" switches from code `lower` to `upper`, and its code.

        The default is the midpoint of their values, which rounds to the smaller code.
        """
        return self._compute_midpoint(lower, upper), min(lower, upper)

    def list_adjacent_codes(self) -> list[tuple[int, int]]:
        """Return the codes of each pair of adjacent values, in ascending order of value."""
        return list(itertools.pairwise(self._sorted_codes.tolist()))

    def compute_exact_boundary(self, lower: int, upper: int) -> tuple[Fraction, int]:
        """Return `boundary` as an exact fraction, after validating it."""
        low, high = self._values_by_code[[lower, upper]].tolist()
        with jax.ensure_compile_time_eval():
            point, code = self.boundary(lower, upper)
        point, code = point if isinstance(point, Fraction) else float(point), int(code)
        is_inside = low < point < high and code in (lower, upper)
        if not is_inside and (point, code) not in ((low, lower), (high, upper)):
            raise ValueError(
                f"boundary({lower}, {upper}) of {self.name} must lie between their values, each "
                f"of which must keep its own code; got {point} and code {code}"
            )
        return Fraction(point), code

    def _get_roundable_values(self) -> np.ndarray:
        return self.values()

    @functools.cached_property
    def _values_by_code(self) -> np.ndarray:
        with jax.ensure_compile_time_eval():
            original = np.asarray(self._get_roundable_values(), np.float64)
        with np.errstate(over="ignore"):
            table = original.astype(np.float32)
        invalid = original[np.isinf(table) | ((table != original) & ~np.isnan(original))]
        if invalid.size:
            raise ValueError(
                f"each value of {self.name} must be a finite float32 or NaN; got {invalid[0]}: "
                "round its values to float32"
            )
        distinct_count = np.unique(table[~np.isnan(table)]).size
        if table.ndim != 1 or table.size > MAX_TABLE_SIZE or distinct_count < 2:
            raise ValueError(
                f"{self.name} must list from 2 to {MAX_TABLE_SIZE} distinct values in one "
                f"dimension; got {distinct_count}, in shape {table.shape}"
            )
        return table

    @functools.cached_property
    def _sorted_codes(self) -> np.ndarray:
        """The first code of each distinct value, in ascending order of value."""
        values, codes = np.unique(self._values_by_code, return_index=True)
        return codes[~np.isnan(values)].astype(np.int32)

    @property
    def _sorted_values(self) -> np.ndarray:
        return self._values_by_code[self._sorted_codes]

    @property
    def bits(self) -> int:
        return (self._values_by_code.size - 1).bit_length()

    @property
    def max(self) -> float:
        return float(self._values_by_code[self._sorted_codes[-1]])

    @property
    def min(self) -> float:
        return float(self._values_by_code[self._sorted_codes[0]])

    @property
    def smallest_normal(self) -> float:
        return float(np.abs(self._sorted_values[self._sorted_values != 0]).min())

    @property
    def smallest_subnormal(self) -> float:
        return self.smallest_normal

    @property
    def precision(self) -> int:
        fractions = np.frexp(self._sorted_values.astype(np.float64))[0]
        return max(Fraction(value).denominator for value in fractions).bit_length() - 1

    @property
    def has_nan(self) -> bool:
        return bool(np.isnan(self._values_by_code).any())

    @property
    def has_zero(self) -> bool:
        return 0 in self._sorted_values

    def resolve_rounding(self, rounding: Rounding | None) -> Rounding:
        is_table_mode = isinstance(rounding, str) and rounding.lower() in (
            "nearest",
            "nearest_float32",
        )
        return str(rounding).lower() if is_table_mode else super().resolve_rounding(rounding)

    def is_subnormal_sensitive(self, rounding: Rounding) -> bool:
        if isinstance(rounding, Stochastic):
            return not self.has_zero
        smallest_normal = to_sort_key(Fraction(2) ** f32.MIN_EXPONENT)
        return any(abs(key) <= smallest_normal for key in self._compute_boundary_keys(rounding))

    def round(self, x: Array, cast: Cast) -> Array:
        # The values are selected as integers, so that no platform flushes a subnormal.
        bits = self._select_entries(x, cast, self._sorted_values.view(np.int32))
        return f32.from_bits(jnp.where(cast.gives_nan(x), f32.NAN, bits))

    def encode(self, x: Array, cast: Cast) -> Array:
        codes = self._select_entries(x, cast, self._sorted_codes)
        if self.has_nan:
            return jnp.where(cast.gives_nan(x), int(np.isnan(self._values_by_code).argmax()), codes)
        return jnp.where(f32.is_nan(x), self._sorted_codes[-1], codes)

    def decode(self, codes: Array) -> Array:
        return look_up_codes(self._values_by_code, self.bits, codes)

    def _select_entries(self, x: Array, cast: Cast, entries: np.ndarray) -> Array:
        """Round `x`, and return the entry at the index of its result among the sorted values."""
        if math.isnan(cast.overflow.finite):
            raise ValueError(
                f"overflow must be 'auto' or 'saturate' for {self.name}, which is a table of "
                "values and always clamps; got 'nonfinite'"
            )
        if not isinstance(cast.rounding, Stochastic):
            return find_intervals(x, cast.tail, self._compute_boundary_keys(cast.rounding))(entries)
        lookup = find_intervals(x, cast.tail, self._compute_boundary_keys("down")[:-1])
        rounds_up = should_round_up(x, cast, self._sorted_values, lookup)
        return jnp.where(rounds_up, lookup(entries[1:]), lookup(entries[:-1]))

    def _compute_boundary_keys(self, mode: str) -> list[int]:
        """For each value but the lowest, return the sort key of the lowest input rounded to it."""
        pairs = self.list_adjacent_codes()
        if mode == "toward_zero" and self.min < 0 < self.max and not self.has_zero:
            raise ValueError(f"{self.name} has no zero to round toward: use 'up' or 'down'")
        if mode in ("nearest_even", "odd") and any((a - b) % 2 == 0 for a, b in pairs):
            raise ValueError(
                f"rounding {mode!r} needs adjacent values to have codes of alternating parity, "
                f"which {self.name} lacks: sort its values, or use another mode"
            )
        boundaries = [self._compute_mode_boundary(mode, lower, upper) for lower, upper in pairs]
        return [
            to_sort_key(Fraction(point)) + (code == lower)
            for (point, code), (lower, _) in zip(boundaries, pairs, strict=True)
        ]

    def _compute_mode_boundary(
        self, mode: str, lower: int, upper: int
    ) -> tuple[float | Fraction, int]:
        low, high = self._values_by_code[[lower, upper]].tolist()
        if mode == "nearest":
            return self.compute_exact_boundary(lower, upper)
        if mode == "nearest_float32":
            # The sum is exact in float64 unless one value is too small to matter in float32.
            point = float(np.float32((low + high) / 2))
            return (point, upper if point == high else lower)
        if mode.startswith("nearest"):
            ties_up = upper % 2 == 0 if mode == "nearest_even" else high >= -low
            return self._compute_midpoint(lower, upper), upper if ties_up else lower
        rounds_up = {"up": True, "down": False, "toward_zero": high <= 0, "odd": upper % 2 == 1}
        return (low, lower) if rounds_up[mode] else (high, upper)

    def _compute_midpoint(self, lower: int, upper: int) -> Fraction:
        low, high = map(Fraction, self._values_by_code[[lower, upper]].tolist())
        return (low + high) / 2


@dataclass(frozen=True, init=False, repr=False)
class CodebookFormat(TableFormat):
    """A list of values, in which a code is an index.

    Its own rounding is to the nearest value, and a tie goes to the smaller code.

    Args:
        values: from 2 to 256 distinct finite numbers. Each is rounded to float32.

    Example:
        >>> jf.encode([0.2, -7.0], jf.CodebookFormat([-1.0, 0.0, 0.25, 1.0])).tolist()
        [2, 0]
    """

    entries: tuple[float, ...]

    def __init__(self, values: ArrayLike) -> None:
        original = np.asarray(values)
        if (
            original.ndim != 1
            or not 2 <= original.size <= MAX_CODEBOOK_SIZE
            or np.iscomplexobj(original)
        ):
            raise ValueError(
                f"values must be a list of 2 to {MAX_CODEBOOK_SIZE} real numbers; got "
                f"{original.dtype} with shape {original.shape}"
            )
        with np.errstate(over="ignore"):
            table = original.astype(np.float32)
        if not np.isfinite(table).all():
            invalid = original[~np.isfinite(table)][0]
            raise ValueError(f"values must be finite in float32; got {invalid}")
        unique, counts = np.unique(table, return_counts=True)
        if unique.size < table.size:
            raise ValueError(
                f"values must be distinct in float32; got a duplicate of "
                f"{unique[counts.argmax()]}: list it once"
            )
        # Adding zero turns -0 into +0, to which it compares equal.
        init_fields(self, entries=tuple(value + 0.0 for value in table.tolist()))

    @property
    def name(self) -> str:
        return "nf4" if self.entries == NF4_VALUES else f"codebook{len(self.entries)}"

    def values(self) -> np.ndarray:
        return np.array(self.entries, np.float32)


NF4_VALUES = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
