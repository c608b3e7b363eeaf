"""AetherFloat's multiply-accumulate unit."""

from dataclasses import dataclass

from jax import Array

from jfloat import float32 as f32
from jfloat.accumulators.aligned import AlignedAdder, sum_aligned
from jfloat.accumulators.base import Accumulator, FormatPair, check_promote_every
from jfloat.accumulators.terms import Terms
from jfloat.formats import AetherFormat
from jfloat.rounding import Seed
from jfloat.validation import check_integer, init_fields

_DEFAULT_MANTISSA_BITS = 16


@dataclass(frozen=True, init=False)
class AetherMAC(Accumulator):
    """AetherFloat's unit. It aligns each exact product in steps of two bits, truncates and adds it.

    Args:
        mantissa_bits: the width of the running sum's mantissa, which has an exponent of base 4 and
            no hidden bit. The default is the width of a product of two AF16 mantissas.
        promote_every: the number of products after which the running sum is added to a float32.

    Example:
        >>> jf.AetherMAC(4).mma(np.ones((1, 40)), np.ones((40, 1)), formats=("af8", "af8"))
        Array([[16.]], dtype=float32)
    """

    mantissa_bits: int
    promote_every: int | None

    def __init__(
        self, mantissa_bits: int = _DEFAULT_MANTISSA_BITS, *, promote_every: int | None = None
    ) -> None:
        init_fields(
            self,
            mantissa_bits=check_integer("mantissa_bits", mantissa_bits, 2, 24),
            promote_every=check_promote_every(promote_every),
        )

    @property
    def name(self) -> str:
        options = [f"mantissa_bits{self.mantissa_bits}"] * (
            self.mantissa_bits != _DEFAULT_MANTISSA_BITS
        )
        return self._format_name("aether", options)

    def check_formats(self, formats: FormatPair) -> None:
        is_aether = all(isinstance(format, AetherFormat) for format in formats)
        if not is_aether or sum(format.precision for format in formats) > f32.SIGNIFICAND_BITS:
            raise ValueError(
                "AetherMAC needs two AetherFloat formats with at most 24 mantissa bits in total; "
                f"got {formats[0].name} and {formats[1].name}: use af8 or af16"
            )

    def sum_products(
        self, terms: Terms, addend: Array | None, formats: FormatPair, seed: Seed | None
    ) -> Array:
        fraction_bits = self.mantissa_bits - 2
        adder = AlignedAdder(1, fraction_bits, fraction_bits, f32.MIN_EXPONENT, exponent_step=2)
        return sum_aligned(adder, terms, addend, formats)
