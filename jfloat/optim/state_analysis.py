"""What each leaf of an optimizer's state is for, inferred from its traced `init` and `update`."""

import enum
import functools
import math
import operator
from collections import defaultdict
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend import core

from jfloat.jaxpr_utils import Atom, get_bodies, get_dtype, get_shape, is_inexact
from jfloat.pytrees import PyTree, is_float_array

# The state fields of optax's `inject_hyperparams`, `MultiSteps`, `apply_every`, line searches and
# `galore` that start as one number, but are not moments.
_NON_MOMENT_FIELDS = ("hyperparams", "acc_grads", "grad_acc", "grad", "projector")
_NON_MOMENT_KEYS = frozenset(map(jax.tree_util.GetAttrKey, _NON_MOMENT_FIELDS))

_NONNEGATIVE_PRIMITIVES = ("abs", "sqrt", "rsqrt", "exp", "logistic")
# The result of these is nonnegative if every float operand is.
_SIGN_PRESERVING_PRIMITIVES = (
    *("add", "div", "dot_general", "integer_pow", "min", "mul", "real", "select_n"),
    *("broadcast_in_dim", "convert_element_type", "copy", "pvary", "reshape", "reshard", "squeeze"),
    *("reduce_max", "reduce_min", "reduce_sum", "sharding_constraint", "transpose"),
)


def find_moments(optimizer: optax.GradientTransformation, params: PyTree) -> list[int]:
    """Return the indices of the state's float arrays that are initialized to one repeated number.

    That excludes copies of the parameters, and tables of constants such as Muon's coefficients.
    """
    jaxpr, state = jax.make_jaxpr(optimizer.init, return_shape=True)(params)
    nonuniform = {*jaxpr.invars, *filter(_has_several_elements, jaxpr.constvars)}

    def is_nonuniform(atom: Atom) -> bool:
        return atom in nonuniform if isinstance(atom, core.Var) else _has_several_elements(atom)

    for eqn in jaxpr.eqns:
        builds_table = eqn.primitive.name in ("iota", "concatenate", "stack")
        if builds_table or any(map(is_nonuniform, eqn.invars)):
            nonuniform.update(eqn.outvars)
    leaves = zip(jax.tree.leaves_with_path(state), jaxpr.outvars, strict=True)
    return [
        index
        for index, ((key_path, leaf), atom) in enumerate(leaves)
        if is_float_array(leaf)
        and _has_several_elements(atom)
        and not is_nonuniform(atom)
        and _NON_MOMENT_KEYS.isdisjoint(key_path)
    ]


def _has_several_elements(atom: Atom) -> bool:
    return math.prod(get_shape(atom)) > 1


class Usage(enum.Flag):
    """How an array affects a division in the optimizer's update."""

    NONE = 0
    DIVISOR = enum.auto()
    """Something is divided by it, its root or its magnitude, but not only by its square."""
    REDUCED_DIVISOR = enum.auto()
    """Something is divided by its sum or its maximum."""
    SUBTRAHEND = enum.auto()
    """It, or its square, is subtracted from a divisor."""


ANY_DIVISOR = Usage.DIVISOR | Usage.REDUCED_DIVISOR


def infer_usages(jaxpr: core.Jaxpr, output_usages: Sequence[Usage] = ()) -> list[Usage]:
    """Return the usage of each input, by propagating usages backward through `jaxpr`."""
    usages: dict[Atom, Usage] = defaultdict(lambda: Usage.NONE)

    def add_usages(atoms: Sequence[Atom], new_usages: Sequence[Usage]) -> None:
        for atom, usage in zip(atoms, new_usages, strict=False):
            if isinstance(atom, core.Var) and jnp.issubdtype(get_dtype(atom), jnp.floating):
                usages[atom] |= usage

    add_usages(jaxpr.outvars, output_usages)
    for eqn in reversed(jaxpr.eqns):
        result_usages = [usages[var] for var in eqn.outvars]
        bodies = [body for body in get_bodies(eqn) if body.operand_indices is not None]
        for body in bodies:
            operands = [eqn.invars[index] for index in body.operand_indices or ()]
            add_usages(operands, infer_usages(body.jaxpr, result_usages * body.produces_results))
        if not bodies:
            result_usage = functools.reduce(operator.or_, result_usages, Usage.NONE)
            add_usages(eqn.invars, _infer_operand_usages(eqn, result_usage))
    return [usages[var] for var in jaxpr.invars]


def _infer_operand_usages(eqn: core.JaxprEqn, usage: Usage) -> list[Usage]:
    name, operand_count, power = eqn.primitive.name, len(eqn.invars), _get_power(eqn)
    subtrahend, is_divisor = usage & Usage.SUBTRAHEND, usage & ANY_DIVISOR
    if power < 0:
        return [usage | Usage.DIVISOR]
    if power % 2 == 0:
        return [subtrahend] * operand_count
    if name == "div":
        return [usage, usage | Usage.DIVISOR]
    if name in ("sub", "neg") and is_divisor:
        return [usage, Usage.SUBTRAHEND][-operand_count:]
    if name == "abs":  # Dividing by a norm does not need each element to be nonzero.
        return [usage & ~Usage.REDUCED_DIVISOR]
    if name.startswith("reduce_") and is_divisor:
        return [Usage.REDUCED_DIVISOR | subtrahend]
    return [] if name == "sign" else [usage] * operand_count


def infer_nonnegative_outputs(jaxpr: core.Jaxpr, inputs: Sequence[bool]) -> list[bool]:
    """Return which outputs cannot be negative, given which `inputs` cannot.

    An integer is taken to be a step count, a scalar constant a positive hyperparameter, and a
    difference of two nonnegative scalars a weight such as 1 - decay.
    """
    known = {var: not get_shape(var) for var in jaxpr.constvars}
    known |= zip(jaxpr.invars, inputs, strict=True)

    def is_nonnegative(atom: Atom) -> bool:
        if isinstance(atom, core.Literal):
            return bool(np.all(atom.val >= 0))
        return known[atom] or not is_inexact(atom)

    for eqn in jaxpr.eqns:
        name, operands = eqn.primitive.name, [is_nonnegative(atom) for atom in eqn.invars]
        bodies = get_bodies(eqn)
        if bodies and all(body.produces_results and not body.carry_indices for body in bodies):
            branches = [
                infer_nonnegative_outputs(
                    body.jaxpr, [operands[i] for i in body.operand_indices or ()]
                )
                for body in bodies
            ]
            known |= zip(eqn.outvars, map(all, zip(*branches, strict=True)), strict=True)
            continue
        is_weight = name == "sub" and not get_shape(eqn.outvars[0])
        result = (
            name in _NONNEGATIVE_PRIMITIVES
            or (name != "dot_general" and _get_power(eqn) % 2 == 0)
            or (name == "pow" and operands[0])
            or (name == "max" and any(operands))
            or ((name in _SIGN_PRESERVING_PRIMITIVES or is_weight) and all(operands))
        )
        known |= dict.fromkeys(eqn.outvars, bool(result))
    return [is_nonnegative(atom) for atom in jaxpr.outvars]


def _get_power(eqn: core.JaxprEqn) -> float:
    """Return the power to which `eqn` raises its first operand. An unknown power gives -1."""
    name = eqn.primitive.name
    if name == "integer_pow":
        return eqn.params["y"]
    if name == "pow" and isinstance(exponent := eqn.invars[1], core.Literal):
        return exponent.val
    if name in ("pow", "rsqrt"):
        return -1
    is_square = name == "square" or (
        name in ("mul", "dot_general") and eqn.invars[0] is eqn.invars[1]
    )
    return 2 if is_square else 1
