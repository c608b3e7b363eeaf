"""The jaxpr interpreter. A handler decides what each equation does."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend import core, source_info_util

type Address = tuple[int, ...]
"""The path to an equation. Each enclosing call adds its own index and the index of its body."""
type Value = Any
"""What a variable holds: an array, a ref, a literal, or whatever a handler returns instead."""
type Handler = Callable[[int, core.JaxprEqn, list[Value]], Sequence[Value]]
"""Maps an equation's index, the equation and its operands to its results."""


def bind_equation(eqn: core.JaxprEqn, operands: Sequence[Value]) -> Sequence[Value]:
    """Evaluate `eqn` unchanged, and return its results."""
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]


def evaluate_jaxpr(
    jaxpr: core.Jaxpr, inputs: Sequence[Value], handler: Handler | None = None
) -> list[Value]:
    """Evaluate the equations of `jaxpr` in order, through `handler` if given."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*jaxpr.consts, *inputs], strict=True))
    uses = [eqn.invars for eqn in jaxpr.eqns] + [jaxpr.outvars]
    last_uses = {v: i for i, atoms in enumerate(uses) for v in atoms if isinstance(v, core.Var)}

    def read_value(atom: core.Var | core.Literal) -> Value:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for index, eqn in enumerate(jaxpr.eqns):
        operands = [read_value(atom) for atom in eqn.invars]
        # The equation keeps its source line and name scopes, for error messages and profiles.
        scopes = source_info_util.current_name_stack() + eqn.source_info.name_stack
        source = source_info_util.user_context(eqn.source_info.traceback, name_stack=scopes)
        with source, eqn.ctx.manager:
            results = handler(index, eqn, operands) if handler else bind_equation(eqn, operands)
        values.update(zip(eqn.outvars, results, strict=True))
        # Outside jit, every intermediate array would otherwise stay allocated until the end.
        for atom in eqn.invars:
            if isinstance(atom, core.Var) and last_uses[atom] == index:
                values.pop(atom, None)
    return [read_value(atom) for atom in jaxpr.outvars]
