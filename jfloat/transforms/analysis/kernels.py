"""Contractions that cannot be rewritten, but that `audit` must list and a rule must exempt."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jax.extend import core

from jfloat import jaxpr_utils
from jfloat.jaxpr_utils import Atom, get_shape
from jfloat.transforms.analysis.provenance import (
    Kind,
    Provenance,
    Stage,
    align_operands,
    find_most_recent,
)
from jfloat.transforms.analysis.roles import Ambiguity, Classification, Role

_SCALINGS = ("mul", "div", "neg", "convert_element_type")


class Kernel(NamedTuple):
    """A contraction in an equation that is not a dot or a convolution."""

    description: str
    operands: tuple[Provenance, Provenance]
    classification: Classification
    flops: int
    may_hold_weights: bool = False


def find_kernel(eqn: core.JaxprEqn, operands: Sequence[Provenance]) -> Kernel | None:
    """Return the contraction in `eqn`, if it has one or hides what it does with a weight."""
    is_contraction = jaxpr_utils.is_opaque_matmul(eqn)
    if not (is_contraction or jaxpr_utils.is_black_box(eqn)):
        return None
    pairs = [
        (x, atom)
        for x, atom in zip(operands, eqn.invars, strict=True)
        if x.axes.spanned and jaxpr_utils.is_inexact(atom)
    ]
    weights = [x for x, _ in pairs if x.is_weight_like]
    data = [(x, atom) for x, atom in pairs if x.kind >= Kind.MIXED and not x.is_weight_like]
    weight = max(weights, key=lambda x: len(x.axes.parameter), default=None)
    if not (is_contraction or (eqn.outvars and data and weight and len(weight.axes.parameter) > 1)):
        return None

    other = find_most_recent([x for x, _ in data] or operands)
    if weight is not None:
        is_product = all(x.kind <= Kind.PARAMETER for x in operands)
        classification = Classification(Role.WEIGHT_PRODUCT if is_product else Role.LAYER)
    else:
        weight = next((x for x, _ in data if x.stage == Stage.INPUT), None)
        classification = Classification(Role.WEIGHTLESS, 1, weight and Ambiguity.FROZEN)
    # This is an estimate: a dense product over the last axis of the input of the highest rank.
    shape = max((get_shape(atom) for _, atom in data or pairs), key=len, default=(1,))
    length = shape[-1]
    if "lhs_spinfo" in eqn.params:
        (axes, _), _ = eqn.params["dimension_numbers"]
        length = math.prod(eqn.params["lhs_spinfo"].shape[axis] for axis in axes)
    flops = 2 * length * sum(math.prod(get_shape(atom)) for atom in eqn.outvars[:1])
    name = eqn.primitive.name
    return Kernel(
        f"a {name}, which transform does not support",
        (other, weight or other),
        classification,
        flops,
        may_hold_weights=name == jaxpr_utils.EXPORTED_CALL,
    )


def find_summed_product(
    eqn: core.JaxprEqn,
    producers: Mapping[core.Var, core.JaxprEqn],
    read_provenance: Callable[[Atom], Provenance],
) -> Kernel | None:
    """Return the layer that `eqn` completes, if it is the sum in (x[..., None] * w).sum(-2)."""
    if eqn.primitive.name != "reduce_sum":
        return None
    summed_axes, shape = frozenset(eqn.params["axes"]), get_shape(eqn.invars[0])
    terms = [atom for atom in eqn.invars if isinstance(atom, core.Var)]
    for term in terms:
        product = producers.get(term)
        if product is None or product.primitive.name not in _SCALINGS:
            continue
        # The product may have been scaled or masked before the sum.
        operands = [x for x in product.invars if isinstance(x, core.Var) and x not in terms]
        terms += [x for x in operands if get_shape(x) == shape]
        factors = [read_provenance(x) for x in product.invars if product.primitive.name == "mul"]
        for weight, other in itertools.permutations(align_operands(product, factors), 2):
            is_input = other.kind >= Kind.MIXED and not other.is_weight_like
            axes, input_axes = weight.axes.parameter, other.axes.spanned
            is_contraction = axes & input_axes & summed_axes and axes - input_axes - summed_axes
            if weight.is_weight_like and is_input and is_contraction:
                return Kernel(
                    "a multiplication and a sum, where transform needs einsum or @",
                    (other, weight),
                    Classification(Role.LAYER),
                    2 * math.prod(shape),
                )
    return None
