"""Evaluate a jaxpr with some equations replaced, at any depth of calls, loops and branches.

A `Rewrite` may replace any equation. A call that contains no rewrite is bound unchanged, and one
that does is rebuilt through JAX's public function for it. Packed weights stay packed on the way.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from jfloat import jaxpr_utils
from jfloat.interpreter import Address, Value, bind_equation, evaluate_jaxpr
from jfloat.pytrees import PyTree
from jfloat.rounding import Seed, fold_in
from jfloat.transforms.packed_weights import defer_equation, prepare_for_scan, to_model_value

type Values = Sequence[Value]
type Primal = Callable[[Seed | None, Values], Values]
"""A function with a custom derivative, from a seed and its operands to its results."""


class Rewrite(Hashable, Protocol):
    """A replacement for one equation. It is static under `jit`."""

    def apply(
        self, eqn: core.JaxprEqn, seed: Seed | None, inputs: PyTree, operands: Values
    ) -> Values:
        """Return the results of `eqn`. `inputs` is this rewrite's entry of `Context.inputs`."""

    def wrap_custom_derivative(self, eqn: core.JaxprEqn, primal: Primal) -> Primal:
        """Give `primal`, the rewritten body of the enclosing `eqn`, a rewritten derivative rule."""


type Rewrites = tuple[tuple[Address, Rewrite], ...]


class Context(NamedTuple):
    """The arrays that accompany a tuple of rewrites."""

    seed: Seed | None
    inputs: Sequence[PyTree]
    """For each rewrite, arrays with a leading axis for each scan that it is still inside."""


def evaluate_with_rewrites(
    jaxpr: core.Jaxpr,
    rewrites: Rewrites,
    context: Context,
    inputs: Values,
    is_differentiable: bool = True,
) -> list[Value]:
    """Return the outputs of `jaxpr`. Each rewrite gets its own seed in each iteration of a loop.

    Args:
        inputs: arrays or `LazyWeight`s. The outputs may also be either.
        is_differentiable: if false, the rules of custom derivatives are dropped.
    """
    indices_by_equation = _group_by_first_index(rewrites)

    def handle_equation(index: int, eqn: core.JaxprEqn, operands: Values) -> Values:
        if index not in indices_by_equation:
            return defer_equation(eqn, operands) or bind_equation(
                eqn, [*map(to_model_value, operands)]
            )
        inner_rewrites, inner = _select_inner_rewrites(
            rewrites, context, indices_by_equation[index], index
        )
        remaining_address, rewrite = inner_rewrites[0]
        if not remaining_address:
            return rewrite.apply(eqn, inner.seed, inner.inputs[0], operands)
        params = tuple(eqn.params.items())
        call = _RewrittenCall(eqn, eqn.primitive, params, inner_rewrites, is_differentiable)
        # JAX does not compile these either. Their bodies may be new in every trace.
        is_inlined = eqn.primitive.name in (jaxpr_utils.REMAT, *jaxpr_utils.CUSTOM_DERIVATIVES)
        return (_evaluate_call if is_inlined else _evaluate_jitted_call)(call, inner, operands)

    return evaluate_jaxpr(jaxpr, inputs, handle_equation)


def _group_by_first_index(rewrites: Rewrites) -> dict[int, list[int]]:
    """Map the first component of each address to the indices of the rewrites that have it."""
    groups = defaultdict(list)
    for index, (address, _) in enumerate(rewrites):
        groups[address[0]].append(index)
    return groups


def _select_inner_rewrites(
    rewrites: Rewrites, context: Context, indices: Sequence[int], stream: Array | int
) -> tuple[Rewrites, Context]:
    """Select some rewrites, remove the first component of their addresses, and derive a seed."""
    selected = tuple((rewrites[index][0][1:], rewrites[index][1]) for index in indices)
    return selected, Context(
        fold_in(context.seed, stream), [context.inputs[index] for index in indices]
    )


@dataclass(frozen=True)
class _RewrittenCall:
    """An equation with bodies. Equal calls compare equal, so `jit` traces them only once."""

    eqn: core.JaxprEqn = field(compare=False)
    primitive: core.Primitive
    params: tuple[tuple[str, object], ...]
    rewrites: Rewrites
    is_differentiable: bool


type _RunBody = Callable[[int, Array | int, Context, Values], Values]
"""Maps the index of a body, that of a loop's iteration, a context and inputs to the outputs."""


def _evaluate_call(call: _RewrittenCall, context: Context, operands: Values) -> Values:
    eqn, indices_by_body = call.eqn, _group_by_first_index(call.rewrites)
    bodies = jaxpr_utils.get_bodies(eqn)
    is_custom = eqn.primitive.name in jaxpr_utils.CUSTOM_DERIVATIVES
    is_differentiable = call.is_differentiable and not is_custom

    def run_body(index: int, iteration: Array | int, context: Context, inputs: Values) -> Values:
        stream = iteration * len(bodies) + index
        rewrites, context = _select_inner_rewrites(
            call.rewrites, context, indices_by_body[index], stream
        )
        outputs = evaluate_with_rewrites(
            bodies[index].jaxpr, rewrites, context, inputs, is_differentiable
        )
        return [to_model_value(x) for x in outputs]

    def run_primal(seed: Seed | None, inputs: Values) -> Values:
        # A monitor's probes are left out, because the function's own rule gives them no gradient.
        return run_body(0, 0, Context(seed, [None] * len(call.rewrites)), inputs)

    if is_custom and call.is_differentiable:
        _, rewrite = call.rewrites[0]
        return rewrite.wrap_custom_derivative(eqn, run_primal)(
            context.seed, [*map(to_model_value, operands)]
        )
    if rebuild := _REBUILDERS.get(eqn.primitive.name):
        return rebuild(eqn, run_body, context, operands)
    return run_body(0, 0, context, operands)


_evaluate_jitted_call = jax.jit(_evaluate_call, static_argnames="call")


def _rebuild_jit(
    eqn: core.JaxprEqn, run_body: _RunBody, context: Context, operands: Values
) -> Values:
    def constrain(values: Values, shardings: Sequence[object]) -> Values:
        return [
            lax.with_sharding_constraint(to_model_value(x), s)
            if isinstance(s, jax.sharding.Sharding)
            else x
            for x, s in zip(values, shardings, strict=True)
        ]

    results = run_body(0, 0, context, constrain(operands, eqn.params["in_shardings"]))
    return constrain(results, eqn.params["out_shardings"])


def _rebuild_remat(
    eqn: core.JaxprEqn, run_body: _RunBody, context: Context, operands: Values
) -> Values:
    prevent_cse = any(jax.tree.leaves(eqn.params["prevent_cse"]))
    body = jax.checkpoint(
        lambda *args: run_body(0, 0, *args), policy=eqn.params["policy"], prevent_cse=prevent_cse
    )
    return body(context, operands)


def _rebuild_scan(
    eqn: core.JaxprEqn, run_body: _RunBody, context: Context, operands: Values
) -> Values:
    carry_indices, params = jaxpr_utils.find_scan_carry(eqn), eqn.params
    constants = operands[: carry_indices.start]

    def run_iteration(
        carry: list[Value], xs: tuple[Array, Sequence[PyTree], Values]
    ) -> tuple[list[Value], Values]:
        iteration, inputs, slices = xs
        outputs = run_body(
            0, iteration, context._replace(inputs=inputs), [*constants, *carry, *slices]
        )
        return list(outputs[: len(carry)]), outputs[len(carry) :]

    carry = [to_model_value(operands[index]) for index in carry_indices]
    stacks = [prepare_for_scan(x) for x in operands[carry_indices.stop :]]
    xs = lax.iota("uint32", params["length"]), context.inputs, stacks
    carry, ys = lax.scan(
        run_iteration, carry, xs, reverse=params["reverse"], unroll=params["unroll"]
    )
    return [*carry, *ys]


def _rebuild_cond(
    eqn: core.JaxprEqn, run_body: _RunBody, context: Context, operands: Values
) -> Values:
    branch_count = len(eqn.params["branches"])
    branches = [functools.partial(run_body, index, 0) for index in range(branch_count)]
    if not (platforms := eqn.params.get("branches_platforms")):
        return lax.switch(operands[0], branches, context, operands[1:])
    pairs = zip(platforms, branches, strict=True)
    by_platform = {name: branch for names, branch in pairs for name in names or ["default"]}
    return lax.platform_dependent(context, operands[1:], **by_platform)


def _rebuild_while(
    eqn: core.JaxprEqn, run_body: _RunBody, context: Context, operands: Values
) -> Values:
    cond_end = eqn.params["cond_nconsts"]
    body_end = cond_end + eqn.params["body_nconsts"]
    context = lax.stop_gradient(context)  # This loop has no backward pass.

    def should_continue(state: tuple[Array, Values]) -> Array:
        iteration, carry = state
        return run_body(0, iteration, context, [*operands[:cond_end], *carry])[0]

    def run_iteration(state: tuple[Array, Values]) -> tuple[Array, Values]:
        iteration, carry = state
        return iteration + 1, run_body(
            1, iteration, context, [*operands[cond_end:body_end], *carry]
        )

    carry: Values = [to_model_value(x) for x in operands[body_end:]]
    return lax.while_loop(should_continue, run_iteration, (jnp.uint32(0), carry))[1]


def _rebuild_shard_map(
    eqn: core.JaxprEqn, run_body: _RunBody, context: Context, operands: Values
) -> Values:
    return jax.shard_map(
        lambda context, *inputs: tuple(run_body(0, 0, context, inputs)),
        mesh=eqn.params["mesh"],
        in_specs=(jax.P(), *eqn.params["in_specs"]),
        out_specs=tuple(eqn.params["out_specs"]),
        axis_names=eqn.params["newly_manual_axes"],
        check_vma=eqn.params["check_vma"],
    )(context, *map(to_model_value, operands))


_REBUILDERS = {
    jaxpr_utils.JIT: _rebuild_jit,
    jaxpr_utils.REMAT: _rebuild_remat,
    jaxpr_utils.SCAN: _rebuild_scan,
    jaxpr_utils.COND: _rebuild_cond,
    jaxpr_utils.WHILE: _rebuild_while,
    jaxpr_utils.SHARD_MAP: _rebuild_shard_map,
}
