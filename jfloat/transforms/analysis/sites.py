"""A matmul equation, where it is, and why a rule may not apply to it."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from jfloat import jaxpr_utils
from jfloat.interpreter import Address
from jfloat.tiling import Shape
from jfloat.transforms.analysis.provenance import CONSTANT, Kind, Provenance, Stage
from jfloat.transforms.analysis.roles import Ambiguity, Classification, Role

_BACKWARD_PASS_REASON = "it is part of a gradient, and transform must come before grad"
_ALREADY_QUANTIZED_REASON = "it already has a recipe, from jfloat.matmul or another transform"
_EXEMPTION_REASONS = frozendict(
    {Role.WEIGHT_PRODUCT: "a product of weights", Role.WEIGHT_STATISTIC: "a statistic of a weight"}
)
_AMBIGUITY_REASONS = frozendict(
    {
        Ambiguity.FROZEN: "comes directly from a constant or from an argument without parameters. "
        "If that is a frozen weight, pass it as an argument and list it in param_argnums",
        Ambiguity.PROJECTED: "is a product of a parameter and an array that may be a constant or a "
        "batch. If that array is part of a weight, pass it as an argument and list it in "
        "param_argnums",
        Ambiguity.GENERATED: "is a matrix that is computed from parameters and data, as the weight "
        "of a hypernetwork or of merged experts is",
    }
)


class Loop(NamedTuple):
    """A scan around a matmul."""

    length: int
    is_stack: bool
    """Whether each iteration is a layer with its own weights."""


class EquationLocation(NamedTuple):
    """Where an equation is, and what encloses it."""

    address: Address = ()
    loops: tuple[Loop, ...] = ()
    unsupported_reason: str | None = None
    """Why a matmul here cannot be rewritten."""
    is_opaque: bool = False
    """Whether the provenance of the arrays here is unknown."""
    custom_derivative_address: Address | None = None
    """The outermost enclosing function that has a custom derivative."""
    custom_derivative_inputs: tuple[Provenance, ...] = ()
    is_derivative_rule: bool = False
    """Whether this is a custom derivative's own code, where a backward pass is expected."""

    @property
    def is_in_own_matmul(self) -> bool:
        """Whether this is inside a matmul that jfloat has already quantized."""
        return self.unsupported_reason == _ALREADY_QUANTIZED_REASON

    @property
    def stack_shape(self) -> Shape:
        """The number of layers in each enclosing scan over a stack."""
        return tuple(loop.length for loop in self.loops if loop.is_stack)

    @property
    def iteration_shape(self) -> Shape:
        """The length of each enclosing scan."""
        return tuple(loop.length for loop in self.loops)

    def broadcast_to_iterations(self, per_layer: Array | np.ndarray) -> Array:
        """Broadcast the leading axes of `per_layer` from `stack_shape` to `iteration_shape`."""
        entry_shape = per_layer.shape[len(self.stack_shape) :]
        lengths = [loop.length if loop.is_stack else 1 for loop in self.loops]
        return jnp.broadcast_to(
            per_layer.reshape(*lengths, *entry_shape), self.iteration_shape + entry_shape
        )

    def enter(
        self, index: int, eqn: core.JaxprEqn, operands: Sequence[Provenance]
    ) -> EquationLocation:
        """Return the location of `eqn`, which has `index` in the jaxpr at this location."""
        name, address = eqn.primitive.name, (*self.address, index)
        is_backward = jaxpr_utils.is_in_backward_pass(eqn) and not self.is_derivative_rule
        location = self._replace(address=address, is_opaque=self.is_opaque or is_backward)
        if name == jaxpr_utils.SCAN:
            scanned = operands[jaxpr_utils.find_scan_carry(eqn).stop :]
            is_stack = any(operand.is_weight_like for operand in scanned)
            location = location._replace(loops=(*self.loops, Loop(eqn.params["length"], is_stack)))
        if name in jaxpr_utils.CUSTOM_DERIVATIVES and self.custom_derivative_address is None:
            inputs = tuple(operand.detach() for operand in operands)
            location = location._replace(
                custom_derivative_address=address, custom_derivative_inputs=inputs
            )
        reason = _BACKWARD_PASS_REASON if is_backward else _find_unsupported_reason(eqn)
        return location._replace(unsupported_reason=self.unsupported_reason or reason)


def _find_unsupported_reason(eqn: core.JaxprEqn) -> str | None:
    name, is_matmul = eqn.primitive.name, jaxpr_utils.is_dense_matmul(eqn)
    if jaxpr_utils.is_quantized_matmul(eqn):
        return _ALREADY_QUANTIZED_REASON
    dtypes = [jaxpr_utils.get_dtype(atom) for atom in eqn.invars[:2]] if is_matmul else []
    if not all(jnp.issubdtype(dtype, jnp.floating) for dtype in dtypes):
        return "its operands are {} and {}, and a recipe needs real floats".format(*dtypes)
    if name == jaxpr_utils.RAGGED_DOT and not jaxpr_utils.is_standard_ragged_dot(eqn):
        return "it is a ragged_dot_general whose dimension numbers differ from ragged_dot's"
    if is_matmul or name in jaxpr_utils.REWRITABLE_CALLS or not jaxpr_utils.get_bodies(eqn):
        return None
    return f"it is inside {name}, which transform does not support"


class MatmulSite(NamedTuple):
    """One matmul equation."""

    name: str
    location: EquationLocation
    eqn: core.JaxprEqn
    operands: tuple[Provenance, Provenance]
    is_weight_on_left: bool
    exemption_reason: str | None
    """Why no rule applies to it."""
    ambiguity_reason: str | None
    """Why it may have a weight, although none was found."""
    flops: int
    """The FLOPs of the forward matmul, over all iterations of the enclosing scans."""

    @classmethod
    def create(
        cls,
        location: EquationLocation,
        eqn: core.JaxprEqn,
        operands: tuple[Provenance, Provenance],
        classification: Classification,
        result: Provenance,
        flops: int,
    ) -> MatmulSite:
        """Name a matmul, without the number of one that has no weight."""
        role, weight_index, ambiguity = classification
        name = result.path if role == Role.WEIGHT_PRODUCT else f"@{result.path}"
        name = operands[weight_index].path if role == Role.LAYER else name
        ambiguity_reason = None
        if role == Role.WEIGHTLESS and location.is_opaque:
            ambiguity_reason = f"cannot be quantized: {location.unsupported_reason}"
        elif ambiguity is not None:
            is_dense = jaxpr_utils.is_dense_matmul(eqn)
            shape = f" of shape {jaxpr_utils.get_shape(eqn.invars[weight_index])}" * is_dense
            ambiguity_reason = (
                f"has no weight, but its operand{shape} {_AMBIGUITY_REASONS[ambiguity]}"
            )
        return cls(
            name,
            location,
            eqn,
            operands,
            weight_index == 0 and ambiguity != Ambiguity.FROZEN,
            _EXEMPTION_REASONS.get(role),
            ambiguity_reason,
            flops * math.prod(location.iteration_shape),
        )

    @classmethod
    def from_outer_product(
        cls,
        location: EquationLocation,
        eqn: core.JaxprEqn,
        operands: Sequence[Provenance],
        result: Provenance,
    ) -> MatmulSite:
        """Describe a dot that contracts no axis."""
        role = Classification(Role.WEIGHT_PRODUCT if result.has_parameter else Role.WEIGHTLESS)
        flops = jaxpr_utils.count_flops(eqn)
        site = cls.create(location, eqn, (operands[0], operands[1]), role, result, flops)
        return site._replace(exemption_reason="contracts no axis")

    @property
    def has_weight(self) -> bool:
        """Whether either operand is a weight."""
        return not self.name.startswith("@")

    @property
    def weight_index(self) -> int:
        """The index of the operand that a recipe treats as the weight."""
        return 0 if self.is_weight_on_left else 1

    @property
    def weight(self) -> Provenance:
        """The provenance of its weight, or of a constant if it has none."""
        return self.operands[self.weight_index] if self.has_weight else CONSTANT

    @property
    def custom_derivative_inputs(self) -> tuple[Provenance, ...]:
        """Those of `location`. The rule alone would not show that a learned input is no weight."""
        other = self.operands[1 - self.weight_index]
        is_learned = self.has_weight and other.path != self.weight.path and other.kind != Kind.DATA
        return tuple(
            x._replace(kind=Kind.DATA, stage=Stage.ACTIVATION)
            if is_learned and (x.kind, x.path) == (other.kind, other.path)
            else x
            for x in self.location.custom_derivative_inputs
        )

    @property
    def weight_matrices(self) -> jax.ShapeDtypeStruct:
        """The type of its weight as a stack of [K, N] matrices."""
        weight = self.eqn.invars[self.weight_index]
        shape = jaxpr_utils.get_shape(weight)
        contracting_axes = jaxpr_utils.get_contracting_axes(self.eqn, self.weight_index) or ()
        row_count = math.prod(shape[axis] for axis in contracting_axes)
        batch_size = math.prod(
            shape[axis] for axis in jaxpr_utils.get_batch_axes(self.eqn, self.weight_index)
        )
        column_count = math.prod(shape) // max(row_count * batch_size, 1)
        return jax.ShapeDtypeStruct(
            (batch_size, row_count, column_count), jaxpr_utils.get_dtype(weight)
        )


def assign_unique_names(sites: Iterable[MatmulSite]) -> dict[Address, str]:
    """Name each matmul. The second that uses a weight "w" is "w (2)"."""
    names, use_counts = dict[Address, str](), Counter[str]()
    for site in sites:
        if site.location.address not in names:
            use_counts[site.name] += 1
            count = use_counts[site.name]
            names[site.location.address] = site.name if count == 1 else f"{site.name} ({count})"
    return names
