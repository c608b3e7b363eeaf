"""Rewrite the rule of a function with a custom derivative, which `grad` would run unchanged.

`jax.vjp` exposes the rule as a forward and a backward jaxpr, even that of a `custom_jvp`. That
backward jaxpr is linear, so its transpose is the rule's forward mode.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax import Array
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero, custom_vjp_primal_tree_values
from jax.extend import core
from jax.interpreters import ad

from jfloat import jaxpr_utils
from jfloat.interpreter import Value, bind_equation
from jfloat.matmuls import (
    Recipe,
    Tangents,
    apply_linear_map,
    drop_zeros,
    is_forward_only,
    raise_unsupported_derivative,
)
from jfloat.pytrees import PyTree
from jfloat.rounding import Seed, fold_in
from jfloat.transforms.analysis import MatmulSite, Provenance, find_matmul_sites
from jfloat.transforms.rewriting import Context, Primal, Rewrites, Values, evaluate_with_rewrites


@jax.tree_util.register_static
class _StaticProvenances(tuple[Provenance, ...]):
    """The provenances of the forward rule's outputs and then of its residuals."""


type _Residuals = tuple[Seed | None, Callable[[Values], Values], _StaticProvenances]


def rewrite_custom_derivative(
    eqn: core.JaxprEqn,
    primal: Primal,
    recipe: Recipe,
    input_provenances: Sequence[Provenance],
    create_rewrites: Callable[[Sequence[MatmulSite]], Rewrites],
) -> Primal:
    """Return `primal` with the derivative rule of `eqn`, in which `create_rewrites` is applied."""
    constant_count = eqn.params["num_consts"]
    input_indices = [i for i in _find_inexact_indices(eqn.invars) if i >= constant_count]
    output_indices = _find_inexact_indices(eqn.outvars)

    def linearize(*operands: Value) -> tuple[Values, Callable[[Values], Values]]:
        def run_original(*differentiated: Array) -> tuple[Values, Values]:
            replacements = dict(zip(input_indices, differentiated, strict=True))
            outputs = bind_equation(eqn, [replacements.get(i, x) for i, x in enumerate(operands)])
            return [outputs[i] for i in output_indices], list(outputs)

        _, vjp, outputs = jax.vjp(run_original, *(operands[i] for i in input_indices), has_aux=True)
        return outputs, vjp

    def evaluate_rule(
        jaxpr: core.Jaxpr, provenances: Sequence[Provenance], seed: Seed | None, inputs: Values
    ) -> tuple[Values, list[Provenance]]:
        sites, output_provenances = find_matmul_sites(jaxpr, provenances, is_derivative_rule=True)
        rewrites = create_rewrites(sites)
        context = Context(seed, [None] * len(rewrites))
        # A second derivative uses the rules of the functions that this rule calls.
        outputs = evaluate_with_rewrites(jaxpr, rewrites, context, inputs, is_forward_only(recipe))
        return outputs, output_provenances

    def run_forward(
        seed: Seed | None, operands: Values, is_perturbed: Sequence[bool]
    ) -> tuple[Values, _Residuals]:
        if any(is_perturbed[:constant_count]):
            raise ValueError(
                "a function with a custom derivative closes over a value that is being "
                "differentiated, and its rule has no gradient for that: pass it as an argument"
            )
        jaxpr, output_types = jax.make_jaxpr(linearize, return_shape=True)(*operands)
        leaves, provenances = evaluate_rule(jaxpr, input_provenances, seed, operands)
        outputs, vjp = jax.tree.unflatten(jax.tree.structure(output_types), leaves)
        return outputs, (seed, vjp, _StaticProvenances(provenances))

    def run_backward(residuals: _Residuals, cotangents: Values) -> Values:
        seed, vjp, provenances = residuals
        jaxpr = jax.make_jaxpr(lambda vjp, cotangents: vjp(cotangents))(vjp, cotangents)
        rule_provenances = list(provenances[len(eqn.outvars) :]) + [
            Provenance.from_activation(eqn.outvars[i])._replace(
                varying_axes=provenances[i].varying_axes, is_gradient=True
            )
            for i in output_indices
        ]
        inputs = jax.tree.leaves((vjp, cotangents))
        return evaluate_rule(jaxpr, rule_provenances, fold_in(seed, 1), inputs)[0]

    rule = _Rule(recipe, run_forward, run_backward, input_indices, output_indices, len(eqn.invars))
    is_custom_jvp = eqn.primitive is core.primitives.custom_jvp_call_p
    return (_create_custom_jvp if is_custom_jvp else _create_custom_vjp)(primal, rule)


class _Rule(NamedTuple):
    """A rewritten derivative rule."""

    recipe: Recipe
    run_forward: Callable[[Seed | None, Values, Sequence[bool]], tuple[Values, _Residuals]]
    run_backward: Callable[[_Residuals, Values], Values]
    """Maps the cotangents at `output_indices` to the gradients at `input_indices`."""
    input_indices: Sequence[int]
    output_indices: Sequence[int]
    input_count: int


def _create_custom_vjp(primal: Primal, rule: _Rule) -> Primal:
    def run_forward(seed: PyTree, primals: Sequence[CustomVJPPrimal]) -> tuple[Values, _Residuals]:
        seed, operands = custom_vjp_primal_tree_values((seed, primals))
        return rule.run_forward(seed, operands, [x.perturbed for x in primals])

    def run_backward(residuals: _Residuals, all_cotangents: Values) -> tuple[None, Values]:
        cotangents = [_instantiate_zeros(all_cotangents[i]) for i in rule.output_indices]
        gradients = rule.run_backward(residuals, cotangents)
        by_index = dict(zip(rule.input_indices, gradients, strict=True))
        return None, [by_index.get(index) for index in range(rule.input_count)]

    function = jax.custom_vjp(primal)
    function.defvjp(run_forward, run_backward, symbolic_zeros=True)
    return function


def _create_custom_jvp(primal: Primal, rule: _Rule) -> Primal:
    function = jax.custom_jvp(primal)

    @functools.partial(function.defjvp, symbolic_zeros=True)
    def differentiate(primals: Sequence[PyTree], tangents: Sequence[PyTree]) -> PyTree:
        (seed, operands), nonzero = primals, drop_zeros(tangents[1])
        outputs, residuals = rule.run_forward(seed, operands, [x is not None for x in nonzero])
        leaves, structure = jax.tree.flatten(residuals)
        inexact_outputs = [outputs[i] for i in rule.output_indices]
        linear_map = _RuleTangent(
            rule.recipe,
            lambda leaves, dy: rule.run_backward(jax.tree.unflatten(structure, leaves), dy),
            tuple(map(jax.typeof, inexact_outputs)),
        )
        input_tangents, by_index = [nonzero[i] for i in rule.input_indices], {}
        if any(x is not None for x in input_tangents):
            results = apply_linear_map(linear_map, leaves, input_tangents, like=inexact_outputs)
            by_index = dict(zip(rule.output_indices, results, strict=True))
        zeros = [SymbolicZero(jax.typeof(y).to_tangent_aval()) for y in outputs]
        return outputs, [by_index.get(index, zero) for index, zero in enumerate(zeros)]

    return function


class _RuleTangent(NamedTuple):
    """The `LinearMap` of a `custom_jvp` rule."""

    recipe: Recipe
    run_backward: Callable[[Values, Values], Values]
    output_types: tuple[Value, ...]

    def apply(self, residuals: Values, tangents: Tangents) -> Values:
        if not is_forward_only(self.recipe):
            raise_unsupported_derivative(self.recipe)

        def compute_gradients(cotangents: Values) -> Tangents:
            return self.transpose(residuals, cotangents, [x is not None for x in tangents], ())

        zeros = [ad.zeros_like_aval(output_type) for output_type in self.output_types]
        return jax.vjp(compute_gradients, zeros)[1](list(tangents))[0]

    def transpose(
        self,
        residuals: Values,
        cotangent: Values,
        is_needed: Sequence[bool],
        is_shared: Sequence[bool],
    ) -> Tangents:
        pairs = zip(self.run_backward(residuals, cotangent), is_needed, strict=True)
        return [gradient if keep else None for gradient, keep in pairs]


def _find_inexact_indices(atoms: Sequence[jaxpr_utils.Atom]) -> list[int]:
    return [i for i, atom in enumerate(atoms) if jaxpr_utils.is_inexact(atom)]


def _instantiate_zeros(cotangent: Value) -> Array:
    aval: Value = cotangent.aval if isinstance(cotangent, SymbolicZero) else None
    return cotangent if aval is None else ad.zeros_like_aval(aval)
