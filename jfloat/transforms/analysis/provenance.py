"""What an array of a jaxpr is computed from."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from jax.extend import core

from jfloat import jaxpr_utils
from jfloat.jaxpr_utils import MeshAxes, get_shape
from jfloat.matmuls import LazyWeight
from jfloat.tiling import Shape
from jfloat.transforms.analysis.axes import Axes
from jfloat.transforms.packed_weights import Packing

type BitSet = int
"""A set of matmuls or of inputs, by index. A residual stream depends on hundreds of them."""


class Kind(IntEnum):
    """The provenance classes."""

    CONSTANT = 0  # Computed from scalars and `iota`.
    PARAMETER = 1  # Computed from parameters and constants.
    MIXED = 2  # A parameter that data masks, scales, shifts or indexes.
    DATA = 3  # Any other array that depends on an argument or a closure.


class Stage(IntEnum):
    """How far into the model an array is. The early stages of data may be a frozen weight."""

    OTHER = 0
    INPUT = 1  # An argument or a closure, before any layer.
    PROJECTED = 2  # Data that has only passed through layers without a bias or a nonlinearity.
    ACTIVATION = 3  # The output of any other layer, or of a matmul without a weight.


class Sources(NamedTuple):
    """The matmuls whose results reach an array without passing through another matmul."""

    direct: BitSet = 0
    exponentiated: BitSet = 0
    indirect: BitSet = 0
    """Through a reduction, a comparison, a lookup, or a sum with another weight."""

    @property
    def all(self) -> BitSet:
        """The union of the three."""
        return self.direct | self.exponentiated | self.indirect

    def to_indirect(self) -> Sources:
        """Return the same matmuls as indirect sources."""
        return Sources(indirect=self.all)


class Provenance(NamedTuple):
    """What is known about one array."""

    kind: Kind
    axes: Axes = Axes()
    stage: Stage = Stage.OTHER
    is_embedding: bool = False
    """Whether it is mixed as a model's input is: vectors that data looks up, shifts or extends."""
    path: str = ""
    """The path of the weight, or if it is none, of the most recent weight that it depends on."""
    component_paths: frozenset[str] = frozenset()
    """The paths of the weights that it is concatenated or selected from."""
    last_matmul: int = 0
    """The 1-based index of the most recent matmul that it depends on, or 0."""
    sources: Sources = Sources()
    inputs: BitSet = 0
    """The data inputs that it depends on, other than through a weight or a random key."""
    packing: Packing | None = None
    """Set for a packed weight of which at most the layout or the dtype has changed."""
    varying_axes: MeshAxes = frozenset()
    """The mesh axes over which it differs between devices."""
    is_gradient: bool = False
    """Whether it depends on a cotangent, in a custom derivative's backward rule."""

    @classmethod
    def from_input(cls, parameter_path: str | None, x: object) -> Provenance:
        """Return the provenance of a jaxpr's input, which is a parameter if it has a path."""
        shape: Shape = getattr(x, "shape", ())
        axes = frozenset(range(len(shape)))
        if parameter_path is None:
            return cls(Kind.DATA, Axes(axes), Stage.INPUT)
        # As in a position embedding of shape [1, T, D], such an axis is there to be broadcast.
        axes -= {0} if shape[:-2][:1] == (1,) else set()
        packing = Packing(x.packed.quantizer, x.packed.axis) if isinstance(x, LazyWeight) else None
        return cls(Kind.PARAMETER, Axes(axes, axes), path=parameter_path, packing=packing)

    @classmethod
    def from_activation(cls, atom: jaxpr_utils.Atom) -> Provenance:
        """Return the provenance of an activation of which nothing else is known."""
        return cls(Kind.DATA, Axes(frozenset(range(len(get_shape(atom))))), Stage.ACTIVATION)

    @property
    def has_parameter(self) -> bool:
        """Whether it is a parameter or mixed."""
        return self.kind in (Kind.PARAMETER, Kind.MIXED)

    @property
    def is_activation(self) -> bool:
        """Whether it is data that has passed through a matmul."""
        return self.kind == Kind.DATA and self.stage >= Stage.PROJECTED

    @property
    def is_weight_like(self) -> bool:
        """Whether it is a parameter, or a mixed matrix to which the data has added no axis."""
        axes = self.axes
        is_matrix = len(axes.parameter) > 1 and axes.parameter == axes.spanned
        return self.kind == Kind.PARAMETER or (
            self.kind == Kind.MIXED and is_matrix and not self.is_embedding
        )

    @property
    def is_probability(self) -> bool:
        """Whether it is the softmax of a matmul's result, and so weights an average."""
        return bool(self.sources.exponentiated and not self.sources.direct)

    def detach(self) -> Provenance:
        """Drop the indices, which mean nothing in another jaxpr."""
        return self._replace(last_matmul=0, sources=Sources(), inputs=0)

    def merge_context(self, operands: Sequence[Provenance]) -> Provenance:
        """Set the fields that are the union of those of `operands`, whatever the equation."""
        if not any(x.varying_axes or x.is_gradient for x in operands):
            return self
        return self._replace(
            varying_axes=frozenset[str]().union(*(x.varying_axes for x in operands)),
            is_gradient=any(x.is_gradient for x in operands),
        )


CONSTANT = Provenance(Kind.CONSTANT)


def align_operands(
    eqn: core.JaxprEqn, operands: Sequence[Provenance], result_index: int = 0
) -> list[Provenance]:
    """Return the `operands` of `eqn`, with their axes numbered as those of one of its results."""
    return [x._replace(axes=x.axes.align(eqn, i, result_index)) for i, x in enumerate(operands)]


def find_most_recent(operands: Sequence[Provenance]) -> Provenance:
    """Return the operand that depends on the most recent matmul, preferring one with a path."""
    return max(operands, key=lambda x: (x.last_matmul, bool(x.path)), default=CONSTANT)
