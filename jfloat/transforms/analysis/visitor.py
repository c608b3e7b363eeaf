"""Walk a jaxpr, at any depth, to find and name its matmuls."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from jax.extend import core

from jfloat import jaxpr_utils
from jfloat.interpreter import Address
from jfloat.jaxpr_utils import Atom, get_shape
from jfloat.transforms.analysis import kernels, propagation, provenance
from jfloat.transforms.analysis.axes import Axes
from jfloat.transforms.analysis.propagation import cross_boundary
from jfloat.transforms.analysis.provenance import CONSTANT, BitSet, Kind, Provenance
from jfloat.transforms.analysis.roles import Matmul, Role
from jfloat.transforms.analysis.sites import EquationLocation, MatmulSite
from jfloat.transforms.analysis.uses import Roles, find_roles


def find_matmul_sites(
    jaxpr: core.Jaxpr, inputs: Sequence[Provenance], is_derivative_rule: bool = False
) -> tuple[list[MatmulSite], list[Provenance]]:
    """Return the matmuls of `jaxpr` in order, and the provenance of its outputs."""
    roles: Roles = {}
    indices: dict[Address, int] = {}
    # A corrected role changes the provenance of all that follows, so the jaxpr is visited again.
    while True:
        visitor = _Visitor(roles, indices)
        numbered = [visitor.number_input(i, x) for i, x in enumerate(inputs)]
        location = EquationLocation(is_derivative_rule=is_derivative_rule)
        outputs = visitor.visit_jaxpr(jaxpr, numbered, location)
        matmuls = dict(sorted(visitor.matmuls.items()))
        if (roles := find_roles(matmuls, visitor.layer_outputs, roles)) == visitor.roles:
            break
    counters: dict[str, itertools.count[int]] = defaultdict(itertools.count)
    sites = [
        site if site.has_weight else site._replace(name=f"{site.name}:{next(counters[site.name])}")
        for _, site in sorted(visitor.sites.items())
    ]
    return sites, [x.detach() for x in outputs]


@dataclass
class _Visitor:
    roles: Roles
    indices: dict[Address, int]
    """The index of each matmul, which is the same in every visit."""
    sites: dict[Address, MatmulSite] = field(default_factory=dict)
    matmuls: dict[int, Matmul] = field(default_factory=dict)
    layer_outputs: BitSet = 0
    weightless: BitSet = 0
    input_indices: dict[int, int] = field(default_factory=dict)

    def number_input(self, key: int, x: Provenance) -> Provenance:
        """Give an array that holds data a bit of its own in `inputs`."""
        if x.kind < Kind.MIXED or not x.axes.spanned:
            return x
        return x._replace(inputs=1 << self.input_indices.setdefault(key, len(self.input_indices)))

    def _read_closure(self, value: object) -> Provenance:
        return self.number_input(id(value), Provenance.from_input(None, value))

    def visit_jaxpr(
        self, jaxpr: core.Jaxpr, inputs: list[Provenance], location: EquationLocation
    ) -> list[Provenance]:
        """Return the provenance of the outputs. Update those of `inputs` that are written refs."""
        environment = dict(zip(jaxpr.invars, inputs, strict=True))
        environment |= zip(jaxpr.constvars, map(self._read_closure, jaxpr.consts), strict=True)
        producers: dict[core.Var, core.JaxprEqn] = {}

        def read(atom: Atom) -> Provenance:
            if isinstance(atom, core.Var):
                return environment[atom]
            return self._read_closure(atom.val) if get_shape(atom) else CONSTANT

        for index, eqn in enumerate(jaxpr.eqns):
            operands = [read(atom) for atom in eqn.invars]
            summed_product = kernels.find_summed_product(eqn, producers, read)
            results = self._visit_equation(eqn, operands, summed_product, location, index)
            for atom, operand in zip(eqn.invars, operands, strict=True):
                if isinstance(atom, core.Var) and jaxpr_utils.is_ref(atom):
                    environment[atom] = operand
            environment |= zip(eqn.outvars, results, strict=True)
            producers |= dict.fromkeys(eqn.outvars, eqn)
        inputs[:] = map(read, jaxpr.invars)
        return [read(atom) for atom in jaxpr.outvars]

    def _visit_equation(
        self,
        eqn: core.JaxprEqn,
        operands: list[Provenance],
        summed_product: kernels.Kernel | None,
        parent: EquationLocation,
        index: int,
    ) -> list[Provenance]:
        self.sites.pop((*parent.address, index), None)  # From an earlier visit of a loop.
        if jaxpr_utils.is_dense_matmul(eqn):
            return [self._visit_matmul(eqn, operands, parent.enter(index, eqn, operands))]
        if kernel := summed_product or kernels.find_kernel(eqn, operands):
            return self._visit_kernel(eqn, kernel, operands, parent.enter(index, eqn, operands))
        if bodies := jaxpr_utils.get_bodies(eqn):
            return self._visit_call(eqn, bodies, operands, parent.enter(index, eqn, operands))
        if eqn.primitive.name == jaxpr_utils.BARRIER:
            return operands
        results = self._infer_results(eqn, operands)
        if eqn.primitive.name in jaxpr_utils.REF_WRITES:
            operands[0] = propagation.infer_written_ref(eqn, operands)
        return results

    def _infer_results(self, eqn: core.JaxprEqn, operands: list[Provenance]) -> list[Provenance]:
        results = []
        for index in range(len(eqn.outvars)):
            result, layer_outputs = propagation.infer_result(eqn, operands, index)
            self.layer_outputs |= layer_outputs
            results.append(result)
        return results

    def _get_index(self, location: EquationLocation) -> int:
        return self.indices.setdefault(location.address, len(self.indices))

    def _visit_matmul(
        self, eqn: core.JaxprEqn, operands: list[Provenance], location: EquationLocation
    ) -> Provenance:
        index = self._get_index(location)
        if not jaxpr_utils.get_contracting_axes(eqn):
            (result,) = self._infer_results(eqn, operands)
            self.sites[location.address] = MatmulSite.from_outer_product(
                location, eqn, operands, result
            )
            return result
        matmul = self.matmuls[index] = Matmul.create(eqn, operands, self.weightless)
        classification = matmul.classify(self.roles.get(index))
        result = matmul.infer_result(classification, index)
        self.weightless &= ~(1 << index)
        self.weightless |= (classification.role == Role.WEIGHTLESS) << index
        self.sites[location.address] = MatmulSite.create(
            location, eqn, matmul.provenances, classification, result, jaxpr_utils.count_flops(eqn)
        )
        return result

    def _visit_kernel(
        self,
        eqn: core.JaxprEqn,
        kernel: kernels.Kernel,
        operands: list[Provenance],
        location: EquationLocation,
    ) -> list[Provenance]:
        index, (other, weight) = self._get_index(location), kernel.operands
        if kernel.classification.role == Role.WEIGHT_PRODUCT:
            results = self._infer_results(eqn, operands)
        else:
            named = weight._replace(last_matmul=index + 1) if weight.has_parameter else other
            results = [
                propagation.infer_opaque_result(atom, named, operands) for atom in eqn.outvars
            ]
        location = location._replace(
            unsupported_reason=location.unsupported_reason or f"it is {kernel.description}",
            is_opaque=location.is_opaque or kernel.may_hold_weights,
        )
        self.sites[location.address] = MatmulSite.create(
            location, eqn, kernel.operands, kernel.classification, results[0], kernel.flops
        )
        return results

    def _visit_call(
        self,
        eqn: core.JaxprEqn,
        bodies: list[jaxpr_utils.Body],
        operands: list[Provenance],
        location: EquationLocation,
    ) -> list[Provenance]:
        if all(body.operand_indices is None for body in bodies):
            return self._visit_opaque_call(eqn, bodies, operands, location)
        results_by_body, manual_axes = [], frozenset[str]()
        inner_operands = operands
        if eqn.primitive.name == jaxpr_utils.SHARD_MAP:
            pairs = zip(operands, jaxpr_utils.get_sharded_axes(eqn), strict=True)
            inner_operands = [x._replace(varying_axes=x.varying_axes | axes) for x, axes in pairs]
            manual_axes = eqn.params["newly_manual_axes"]
        if location.is_in_own_matmul and eqn.params.get("branches_platforms"):
            bodies = bodies[-1:]  # Each backend has the same matmul, which is listed once.
        for index, body in enumerate(bodies):
            assert body.operand_indices is not None
            bindings = list(zip(body.operand_indices, body.jaxpr.invars, strict=True))
            inputs = [
                cross_boundary(inner_operands[i], eqn.invars[i], atom) for i, atom in bindings
            ]
            inner = location._replace(address=(*location.address, index))
            results = self._visit_to_fixed_point(body, inputs, inner)
            for (i, atom), x in zip(bindings, inputs, strict=True):
                if jaxpr_utils.is_ref(atom):
                    operands[i] = propagation.join_provenances(
                        operands[i], cross_boundary(x, atom, eqn.invars[i])
                    )
            if body.produces_results:
                triples = zip(results, body.jaxpr.outvars, eqn.outvars, strict=True)
                results = [cross_boundary(*triple) for triple in triples]
                results_by_body.append(
                    [x._replace(varying_axes=x.varying_axes - manual_axes) for x in results]
                )
        alternatives = zip(*results_by_body, strict=True)
        return [functools.reduce(propagation.join_provenances, results) for results in alternatives]

    def _visit_opaque_call(
        self,
        eqn: core.JaxprEqn,
        bodies: list[jaxpr_utils.Body],
        operands: list[Provenance],
        location: EquationLocation,
    ) -> list[Provenance]:
        """Visit bodies whose inputs cannot be matched with the operands, such as a kernel's."""
        latest, site_count = provenance.find_most_recent(operands), len(self.sites)
        has_data = any(x.kind >= Kind.MIXED for x in operands)
        for index, body in enumerate(bodies):
            inputs = [
                propagation.infer_opaque_result(atom, latest, operands)
                if has_data
                else latest._replace(axes=Axes(), sources=latest.sources.to_indirect())
                for atom in body.jaxpr.invars
            ]
            inner = location._replace(address=(*location.address, index), is_opaque=has_data)
            self.visit_jaxpr(body.jaxpr, inputs, inner)
        if has_data and len(self.sites) > site_count:
            return [propagation.infer_opaque_result(atom, latest, operands) for atom in eqn.outvars]
        return self._infer_results(eqn, operands)

    def _visit_to_fixed_point(
        self, body: jaxpr_utils.Body, inputs: list[Provenance], location: EquationLocation
    ) -> list[Provenance]:
        """Visit `body` until its carry repeats, which it must, as it has finitely many values."""
        visited = []
        while True:
            visited.append(list(inputs))
            results = self.visit_jaxpr(body.jaxpr, inputs, location)
            for index, result in zip(body.carry_indices, results, strict=False):
                inputs[index] = propagation.join_provenances(inputs[index], result)
            if not body.is_loop or inputs in visited:
                return results
