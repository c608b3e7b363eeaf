"""Which of a number's two representable neighbours each rounding mode selects."""

from dataclasses import dataclass, fields
from typing import Any

import jax.numpy as jnp
from jax import Array

from jfloat.validation import check_choice, check_integer, init_fields

MODES = ("nearest_even", "nearest_away", "toward_zero", "up", "down", "odd", "stochastic")
SOURCES = ("hash", "lfsr")

# A float32 fraction has 24 bits, of which 22 are exact if it was rounded to odd.
MAX_RANDOM_BITS = 22
# The most that fit in a float32 mantissa below FP8's four bits. The bias is at most 2^-20 ulp.
DEFAULT_RANDOM_BITS = 19


@dataclass(frozen=True)
class Stochastic:
    """Stochastic rounding: away from zero with a probability equal to the discarded fraction.

    Args:
        bits: the number of random bits for each rounding, from 1 to 22. `None` means 19.
        variant: how the fraction is reduced to `bits` bits. "A" truncates it, which is biased if
            `bits` is small. "B" truncates it and adds half a unit. "C" rounds it to nearest even.
        shared: the number of consecutive elements, in row-major order, that share random bits.
        source: "hash" hashes the key and the element's index. "lfsr" takes the upper bits of a
            32-bit Galois shift register, as AetherFloat does.

    Example:
        >>> rounding = jf.Stochastic(bits=2)
        >>> jf.round(np.full(4, 1.125), "e2m1", rounding=rounding, random_bits=np.arange(4))
        Array([1. , 1. , 1. , 1.5], dtype=float32)
    """

    bits: int | None = None
    variant: str = "C"
    shared: int = 1
    source: str = "hash"

    def __post_init__(self) -> None:
        if self.bits is not None:
            init_fields(self, bits=check_integer("bits", self.bits, 1, MAX_RANDOM_BITS))
        init_fields(
            self,
            variant=check_choice("variant", self.variant, ("A", "B", "C")),
            shared=check_integer("shared", self.shared, 1, 2**31 - 1),
            source=check_choice("source", self.source, SOURCES),
        )

    @property
    def name(self) -> str:
        """The name that `as_rounding` parses, such as "stochastic,bits=8,source=lfsr"."""
        changed = [field for field in fields(self) if getattr(self, field.name) != field.default]
        options = [f"{field.name}={getattr(self, field.name)}" for field in changed]
        return ",".join(["stochastic", *options]).lower()

    @property
    def width(self) -> int:
        """`bits`, with the default filled in."""
        return self.bits or DEFAULT_RANDOM_BITS


type Rounding = str | Stochastic


def as_rounding(rounding: Rounding) -> Rounding:
    """Validate `rounding`, and return a `Stochastic` or the lower-case name of another mode."""
    if isinstance(rounding, Stochastic):
        return rounding
    mode, *options = rounding.lower().split(",") if isinstance(rounding, str) else [rounding]
    mode = check_choice("rounding", mode, MODES)
    parameters = [field.name for field in fields(Stochastic)] if mode == "stochastic" else []
    arguments: dict[str, Any] = {}
    for option in options:
        parameter, _, value = option.partition("=")
        if parameter not in parameters or parameter in arguments or not value:
            expected = (
                "=, ".join(parameters) + "=, each at most once" if parameters else "no options"
            )
            raise ValueError(
                f"the rounding {mode} takes {expected}; got {option!r} in {rounding!r}"
            )
        arguments[parameter] = int(value) if value.isdecimal() else value
    try:
        return Stochastic(**arguments) if mode == "stochastic" else mode
    except TypeError as error:
        raise ValueError(f"in the rounding {rounding!r}, {error}") from None


def get_rounding_name(rounding: Rounding) -> str:
    """Return the name that `as_rounding` converts to `rounding`."""
    return rounding if isinstance(rounding, str) else rounding.name


def is_directed(rounding: Rounding) -> bool:
    """Return whether an arbitrarily small fraction can make `rounding` round away from zero."""
    return rounding in ("up", "down", "odd")


def is_truncating(rounding: Rounding, is_negative: Array) -> Array | None:
    """Return where `rounding` never increases a magnitude, or `None` if it does so nowhere."""
    if rounding == "toward_zero":
        return jnp.ones_like(is_negative)
    if rounding in ("up", "down"):
        return is_negative if rounding == "up" else ~is_negative
    return None


def compute_threshold(rounding: Stochastic, noise: Array) -> tuple[Array, Array]:
    """Return the fraction above which `noise` rounds away from zero, and whether a tie does too."""
    level_count = 2**rounding.width
    level = level_count - noise
    threshold = (level.astype(jnp.float32) - (0 if rounding.variant == "A" else 0.5)) / level_count
    return threshold, (level & 1) == 0 if rounding.variant == "C" else jnp.bool_(True)


def should_round_away(
    rounding: Rounding, fraction: Array, is_odd: Array, is_negative: Array, noise: Array | None
) -> Array:
    """Return where a number rounds to its neighbour of larger magnitude.

    Args:
        fraction: the position of the magnitude between its two neighbours, in [0, 1).
        is_odd: whether the neighbour of smaller magnitude has an odd code.
        is_negative: the sign of the number.
        noise: for stochastic rounding, integers of `rounding.width` random bits.
    """
    if isinstance(rounding, Stochastic):
        assert noise is not None
        threshold, is_inclusive = compute_threshold(rounding, noise)
        return (fraction > threshold) | ((fraction == threshold) & is_inclusive)
    if rounding == "nearest_even":
        return (fraction > 0.5) | ((fraction == 0.5) & is_odd)
    if rounding == "nearest_away":
        return fraction >= 0.5
    truncates = is_odd if rounding == "odd" else is_truncating(rounding, is_negative)
    assert truncates is not None
    return (fraction > 0) & ~truncates
