"""NVIDIA's tensor cores, after Khattak and Mikaitis, "Accurate Models of NVIDIA Tensor Cores"."""

from dataclasses import dataclass

from jax import Array

from jfloat import float32 as f32
from jfloat.accumulators.aligned import AlignedAdder, sum_aligned
from jfloat.accumulators.base import Accumulator, FormatPair, check_promote_every
from jfloat.accumulators.terms import Terms
from jfloat.formats import FloatFormat
from jfloat.rounding import Seed
from jfloat.validation import check_choice, check_integer, init_fields

_16_BIT, _TF32, _FP8 = ("fp16", "bf16"), ("tf32",), ("e4m3", "e5m2")
type _Modes = dict[tuple[str, ...], AlignedAdder]
"""The adder for each family of operand formats."""
_AMPERE: _Modes = {_16_BIT: AlignedAdder(8, 24, 23, -132), _TF32: AlignedAdder(4, 24, 23, -132)}
_HOPPER: _Modes = {_16_BIT: AlignedAdder(16, 25, 23, -133), _TF32: AlignedAdder(8, 25, 23, -133)}
GPUS: frozendict[str, _Modes] = frozendict(
    {
        "v100": {("fp16",): AlignedAdder(4, 23, 23, -132)},
        "a100": _AMPERE,
        "ada": _AMPERE | {_FP8: AlignedAdder(16, 13, 13, -132)},
        "h100": _HOPPER | {_FP8: AlignedAdder(32, 13, 13, -133)},
        "b200": _HOPPER,  # Its FP8 results do not fit this model.
    }
)
_LIMITS = {
    "products": (1, 128),
    "fraction_bits": (0, 28),
    "output_bits": (0, f32.MANTISSA_BITS),
    "min_exponent": (-298, 0),
}


@dataclass(frozen=True, init=False)
class TensorCore(Accumulator):
    """A tensor core. It aligns several exact products to the largest, truncates and adds them.

    Args:
        gpu: "v100", "a100", "ada", "h100" or "b200", whose parameters depend on the operands'
            formats. The next four arguments override those. Without `gpu`, three are required.
        products: the number of products that are added at once.
        fraction_bits: the number of bits that each term keeps below the largest exponent.
        output_bits: the number of fraction bits that the sum keeps.
        min_exponent: a lower bound on that exponent. Without `gpu`, it defaults to the H100's -133.
        promote_every: the number of products after which the running sum is added to a float32.

    Example:
        >>> a, b = [[256.0, 1.0]], [[256.0], [1.0]]
        >>> jf.TensorCore("h100").mma(a, b).item()  # Its FP8 mode drops the second product.
        65536.0
    """

    gpu: str | None
    parameters: tuple[tuple[str, int], ...]
    promote_every: int | None

    def __init__(
        self,
        gpu: str | None = None,
        *,
        products: int | None = None,
        fraction_bits: int | None = None,
        output_bits: int | None = None,
        min_exponent: int | None = None,
        promote_every: int | None = None,
    ) -> None:
        arguments = zip(_LIMITS, (products, fraction_bits, output_bits, min_exponent), strict=True)
        init_fields(
            self,
            gpu=None if gpu is None else check_choice("GPU", gpu, GPUS),
            parameters=tuple(
                (name, check_integer(name, value, *_LIMITS[name]))
                for name, value in arguments
                if value is not None
            ),
            promote_every=check_promote_every(promote_every),
        )
        if gpu is None and None in (products, fraction_bits, output_bits):
            raise TypeError(
                f"TensorCore needs either gpu ({', '.join(GPUS)}), or all of products, "
                "fraction_bits and output_bits"
            )

    @property
    def name(self) -> str:
        return self._format_name(
            self.gpu or "core", [f"{name}{value}" for name, value in self.parameters]
        )

    def check_formats(self, formats: FormatPair) -> None:
        self._get_adder(formats)

    def _get_adder(self, formats: FormatPair) -> AlignedAdder:
        names, overrides = [format.name for format in formats], dict(self.parameters)
        if self.gpu is None:
            is_float = all(isinstance(format, FloatFormat) for format in formats)
            if not is_float or sum(format.precision for format in formats) > f32.SIGNIFICAND_BITS:
                raise ValueError(
                    "TensorCore needs two binary floats with at most 24 significant bits in total; "
                    f"got {names[0]} and {names[1]}: use other formats, or a FormatAccumulator"
                )
            return AlignedAdder(**{"min_exponent": -133} | overrides)
        for family, adder in GPUS[self.gpu].items():
            if all(name in family for name in names):
                return adder._replace(**overrides)
        families = "; ".join(" and ".join(family) for family in GPUS[self.gpu])
        raise ValueError(
            f"the {self.gpu} model needs both formats from one of its modes ({families}); got "
            f"{names[0]} and {names[1]}: use other formats, or pass the parameters without gpu"
        )

    def sum_products(
        self, terms: Terms, addend: Array | None, formats: FormatPair, seed: Seed | None
    ) -> Array:
        return sum_aligned(self._get_adder(formats), terms, addend, formats)
