"""Whether a matmul is a layer, a product of weights or neither, and what its result is."""

from enum import Enum, IntEnum, auto
from typing import NamedTuple

from jax.extend import core

from jfloat import jaxpr_utils
from jfloat.jaxpr_utils import get_shape
from jfloat.transforms.analysis.axes import Axes, AxisSet
from jfloat.transforms.analysis.provenance import (
    BitSet,
    Kind,
    Provenance,
    Sources,
    Stage,
    align_operands,
    find_most_recent,
)

_WEIGHT_NAMES = ("kernel", "weight")


class Role(Enum):
    """What a matmul does in its model."""

    LAYER = auto()  # It applies a weight to an input.
    WEIGHT_PRODUCT = auto()  # It multiplies two weights.
    WEIGHT_STATISTIC = auto()  # It measures a weight for that weight's own sake.
    WEIGHTLESS = auto()


class Ambiguity(Enum):
    """Why a matmul in which no weight was found may still be a layer."""

    FROZEN = auto()  # An operand is an input.
    PROJECTED = auto()  # An operand is a product of a parameter and an unrelated input.
    GENERATED = auto()  # An operand is a matrix that a layer produced.


class Priority(IntEnum):
    """What an operand is. Of two, that of higher priority is the weight."""

    NONE = 0  # A constant or data.
    EMBEDDING = 1  # A mixed array that is looked up, shifted or broadcast by data.
    LAYER_OUTPUT = 2  # The output of a layer on a learned input.
    PRODUCT = 3  # A product of weights.
    MASKED = 4  # A parameter matrix that data masks, scales or selects.
    PARAMETER = 5


class Classification(NamedTuple):
    """A role, and the operand that is the weight, or that may be one."""

    role: Role
    weight_index: int = 1
    ambiguity: Ambiguity | None = None


class Operand(NamedTuple):
    """One side of a matmul."""

    provenance: Provenance
    contracting_axes: tuple[int, ...]
    batch_axes: AxisSet
    free_axes: AxisSet

    @property
    def is_spanned_by_parameter(self) -> bool:
        """Whether parameter axes are both contracted and kept, as a weight's are."""
        axes = self.provenance.axes.parameter
        is_kept = bool(axes & self.free_axes) or axes >= self.free_axes | self.batch_axes
        return is_kept and not axes.isdisjoint(self.contracting_axes)

    @property
    def priority(self) -> Priority:
        """How likely it is to be the weight."""
        x = self.provenance
        if not x.is_weight_like:
            is_candidate = x.kind == Kind.MIXED and self.is_spanned_by_parameter
            return Priority.EMBEDDING if is_candidate else Priority.NONE
        if x.kind == Kind.PARAMETER and x.stage == Stage.ACTIVATION:
            return Priority.LAYER_OUTPUT
        if x.sources.direct and x.stage < Stage.PROJECTED:
            return Priority.PRODUCT
        return Priority.PARAMETER if x.kind == Kind.PARAMETER else Priority.MASKED


class Matmul(NamedTuple):
    """A contraction with known axes."""

    eqn: core.JaxprEqn
    operands: tuple[Operand, Operand]
    has_attention_operand: tuple[bool, bool]
    """Whether each operand is the softmax of matmuls that have no weight."""

    @classmethod
    def create(
        cls, eqn: core.JaxprEqn, provenances: list[Provenance], weightless: BitSet
    ) -> Matmul:
        """Describe `eqn`, which follows the `weightless` matmuls."""

        def create_operand(index: int) -> Operand:
            contracting = tuple(jaxpr_utils.get_contracting_axes(eqn, index) or ())
            batch = frozenset(jaxpr_utils.get_batch_axes(eqn, index))
            free = frozenset(range(len(get_shape(eqn.invars[index])))) - batch - {*contracting}
            return Operand(provenances[index], contracting, batch, free)

        def is_attention(x: Provenance) -> bool:
            return x.is_probability and not x.sources.exponentiated & ~weightless

        operands = create_operand(0), create_operand(1)
        return cls(eqn, operands, (is_attention(provenances[0]), is_attention(provenances[1])))

    @property
    def provenances(self) -> tuple[Provenance, Provenance]:
        """The provenance of each operand."""
        return self.operands[0].provenance, self.operands[1].provenance

    def classify(self, role: Role | None = None) -> Classification:
        """Classify the matmul by its operands, and by the `role` that its uses have shown."""
        lhs, rhs = self.provenances
        priorities = [operand.priority for operand in self.operands]
        if role == Role.WEIGHT_STATISTIC:
            return Classification(role)
        if role == Role.WEIGHTLESS or not any(priorities):
            return self._find_ambiguity(is_attention=role == Role.WEIGHTLESS)
        are_factors = all(
            x.kind == Kind.CONSTANT or priority >= Priority.PRODUCT
            for x, priority in zip((lhs, rhs), priorities, strict=True)
        )
        if are_factors and role is None:
            return Classification(Role.WEIGHT_PRODUCT)

        ranks = [
            (priority, x.path.endswith(_WEIGHT_NAMES), len(x.axes.spanned) == len(get_shape(atom)))
            for x, priority, atom in zip((lhs, rhs), priorities, self.eqn.invars, strict=False)
        ]
        index = int(ranks[1] >= ranks[0])
        weight, other = self.operands[index], self.provenances[1 - index]
        is_symmetric = priorities[0] == priorities[1] and (
            lhs.path == rhs.path or priorities[0] in (Priority.LAYER_OUTPUT, Priority.PRODUCT)
        )
        # An embedding, or the output of a layer on a learned input, is a weight only by default.
        is_input_like = weight.priority <= Priority.LAYER_OUTPUT
        is_averaged = rhs.kind == Kind.CONSTANT or self.has_attention_operand[1 - index]
        if is_symmetric or (is_input_like and is_averaged):
            return Classification(Role.WEIGHTLESS)
        if index == 0 and weight.priority == Priority.EMBEDDING and other.stage == Stage.INPUT:
            return Classification(Role.WEIGHTLESS, 1, Ambiguity.FROZEN)
        return Classification(Role.LAYER, index)

    def _find_ambiguity(self, is_attention: bool) -> Classification:
        for index in (1, 0):
            for ambiguity in [Ambiguity.FROZEN] if is_attention else Ambiguity:
                if self._is_ambiguous(ambiguity, self.operands[index], self.operands[1 - index]):
                    return Classification(Role.WEIGHTLESS, index, ambiguity)
        return Classification(Role.WEIGHTLESS)

    def _is_ambiguous(self, ambiguity: Ambiguity, operand: Operand, other: Operand) -> bool:
        x, y = operand.provenance, other.provenance
        if ambiguity == Ambiguity.FROZEN:
            # A constant filters or resizes a batch, unless it is the input of a frozen matrix.
            is_right_matrix = operand is self.operands[1] and len(operand.free_axes) < 2
            is_filtered = y.kind == Kind.CONSTANT and not is_right_matrix
            return x.stage == Stage.INPUT and not (operand.priority or is_filtered)
        # Probabilities average the values or the experts' outputs of their own example.
        is_averaged = y.is_probability and (x.axes.rows or not other.free_axes)
        is_self_product = x.sources == y.sources and len(x.axes.parameter) == len(y.axes.parameter)
        if y.kind == Kind.CONSTANT or is_averaged or is_self_product:
            return False
        if ambiguity == Ambiguity.PROJECTED:
            return x.stage == Stage.PROJECTED and not x.inputs & y.inputs
        contracts_features = any(
            axis in x.axes.parameter or (axis in x.axes.rows and other_axis in y.axes.parameter)
            for axis, other_axis in zip(
                operand.contracting_axes, other.contracting_axes, strict=False
            )
        )
        return contracts_features and not x.axes.parameter.isdisjoint(operand.free_axes)

    def infer_result(self, classification: Classification, index: int) -> Provenance:
        """Return the provenance of the result, if this is the matmul with `index`."""
        role, weight_index, ambiguity = classification
        aligned = align_operands(self.eqn, self.provenances)
        (lhs, rhs), weight, other = aligned, aligned[weight_index], aligned[1 - weight_index]
        spanned = lhs.axes.spanned | rhs.axes.spanned
        kind = max(lhs.kind, rhs.kind)
        if kind == Kind.MIXED and role != Role.WEIGHT_PRODUCT:
            kind = Kind.DATA
        if role == Role.WEIGHT_PRODUCT:
            axes = Axes(spanned, spanned, rows=lhs.axes.spanned - rhs.axes.spanned)
            path = max(self.provenances, key=lambda x: min(len(x.axes.parameter), 2)).path
            result = Provenance(kind, axes, path=path, last_matmul=index + 1)
            result = result._replace(inputs=lhs.inputs | rhs.inputs)
        elif role == Role.LAYER:
            rows = other.axes.spanned - weight.axes.parameter
            is_projected = other.kind >= Kind.MIXED and other.stage < Stage.ACTIVATION
            result = Provenance(
                kind,
                Axes(spanned, weight.axes.parameter, rows),
                Stage.PROJECTED if is_projected else Stage.ACTIVATION,
                path=other.path if other.kind == kind == Kind.PARAMETER else weight.path,
                last_matmul=index + 1,
                inputs=other.inputs,
            )
        else:
            is_linear = (
                Kind.CONSTANT in (lhs.kind, rhs.kind) or lhs.stage == rhs.stage == Stage.INPUT
            )
            latest = find_most_recent(aligned)
            result = Provenance(
                kind,
                Axes(spanned, rows=lhs.axes.rows | rhs.axes.rows),
                max(lhs.stage, rhs.stage) if is_linear else Stage.ACTIVATION,
                path=latest.path,
                last_matmul=latest.last_matmul,
                inputs=other.inputs | (0 if ambiguity else weight.inputs),
            )
        if kind == Kind.PARAMETER:
            result = result._replace(axes=result.axes._replace(parameter=spanned))
        return result.merge_context(aligned)._replace(sources=Sources(direct=1 << index))
