"""Run one traced call for diagnostics, without changing any state."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from jfloat import jaxpr_utils
from jfloat.interpreter import Address, Value
from jfloat.matmuls import TENSORS, MatmulAuxInputs, Recipe
from jfloat.rounding import Seed
from jfloat.transforms.call import Call, MatmulRewrite, PerIterationInputs, create_rewrites
from jfloat.transforms.delayed_scaling import USE_TENSOR_AMAX
from jfloat.transforms.monitor_state import MonitorLayout, Reports
from jfloat.transforms.packed_weights import to_model_value
from jfloat.transforms.rewriting import Context, Rewrites, evaluate_with_rewrites
from jfloat.transforms.rules import Decision, LayerIndex
from jfloat.transforms.state import (
    CallState,
    connect_state,
    create_probe,
    merge_iterations,
)
from jfloat.transforms.tracing import Trace

type LayerAddress = tuple[Address, LayerIndex]
"""A matmul, in one layer of the stacks around it."""
type _Arrays = tuple[Sequence[Value], Sequence[Value], Seed | None]
"""The constants and inputs of the jaxpr, and the seed."""


class TracedCall(NamedTuple):
    """A call, its jaxpr, and the decisions of its rules."""

    call: Call
    trace: Trace
    decisions: list[Decision]
    seed: Seed | None

    @property
    def _arrays(self) -> _Arrays:
        """These are arguments of `jit`, because XLA would fold a constant batch as it compiles."""
        return self.trace.jaxpr.consts, self.trace.inputs, self.seed

    def _compute_first_result(
        self,
        arrays: _Arrays,
        rewrites: Rewrites,
        rewrite_inputs: Sequence[PerIterationInputs],
        is_differentiable: bool,
    ) -> Array:
        constants, inputs, seed = arrays
        jaxpr = core.ClosedJaxpr(self.trace.jaxpr, constants)
        context = Context(seed, rewrite_inputs)
        return to_model_value(
            evaluate_with_rewrites(jaxpr, rewrites, context, inputs, is_differentiable)[0]
        )

    def collect_statistics(self) -> tuple[MonitorLayout, Array]:
        """Return the statistics of one backward pass from the first result, which is a loss."""
        loss = jaxpr_utils.get_array_type(self.trace.jaxpr.outvars[0])
        if loss.shape or not jnp.issubdtype(loss.dtype, jnp.floating):
            raise ValueError(
                f"the call's first result must be a scalar float loss; got {loss.str_short()}: "
                "transform the loss function, or use jfloat.monitor"
            )
        layout = MonitorLayout.from_decisions(self.decisions)
        # With no inputs to differentiate, the delayed scales are read and never updated.
        delayed = connect_state(self.decisions, CallState(self.call.state.scaling, None), [])

        def compute_loss(
            probes: Reports, arrays: _Arrays, delayed: dict[Address, MatmulAuxInputs]
        ) -> Array:
            aux_inputs = {
                address: delayed.get(address, MatmulAuxInputs())._replace(probe=probe)
                for address, probe in probes.items()
            }
            return self._compute_first_result(
                arrays, *create_rewrites(self.decisions, aux_inputs), is_differentiable=True
            )

        @jax.jit
        def compute_statistics(arrays: _Arrays, delayed: dict[Address, MatmulAuxInputs]) -> Array:
            locations = layout.locations
            probes = {
                address: create_probe(location, has_amax=False, has_statistics=True)
                for address, location in locations.items()
            }
            reports = jax.grad(compute_loss)(probes, arrays, delayed)
            return layout.gather_rows(
                {address: merge_iterations(locations[address], r) for address, r in reports.items()}
            )

        return layout, compute_statistics(self._arrays, delayed)

    def compile_recipe_sweep(
        self, candidates: Mapping[LayerAddress, Sequence[Recipe]]
    ) -> Callable[[Mapping[LayerAddress, Recipe]], Array]:
        """Return a function from a selection among `candidates` to the call's first result.

        It compiles once. A layer that is not selected gets its first candidate, and a delayed scale
        is taken from its tensor.
        """
        sites = {decision.site.location.address: decision.site for decision in self.decisions}
        defaults = {
            (decision.site.location.address, layer): decision.effective_recipe
            for decision in self.decisions
            for layer in decision.layer_indices
        } | {layer: recipes[0] for layer, recipes in candidates.items()}
        options: dict[Address, list[Recipe | None]] = defaultdict(list)
        for (address, layer), default in defaults.items():
            options[address] = [
                *dict.fromkeys([*options[address], default, *candidates.get((address, layer), ())])
            ]
        options = {address: recipes for address, recipes in options.items() if any(recipes)}
        rewrites = tuple(
            (address, MatmulRewrite.from_site(sites[address], recipes))
            for address, recipes in options.items()
        )

        @jax.jit
        def compute_result(indices: dict[Address, Array], arrays: _Arrays) -> Array:
            inputs = []
            for address, recipes in options.items():
                location = sites[address].location
                index = (
                    location.broadcast_to_iterations(indices[address]) if len(recipes) > 1 else None
                )
                amax = jnp.full(
                    (*location.iteration_shape, len(TENSORS)), USE_TENSOR_AMAX, jnp.float32
                )
                inputs.append(PerIterationInputs(index, MatmulAuxInputs(delayed_amax=amax)))
            return self._compute_first_result(arrays, rewrites, inputs, is_differentiable=False)

        def run_selection(selection: Mapping[LayerAddress, Recipe]) -> Array:
            indices = {
                address: np.zeros(sites[address].location.stack_shape, np.int32)
                for address in options
            }
            for (address, layer), recipe in {**defaults, **selection}.items():
                if address in options:
                    indices[address][layer] = options[address].index(recipe)
            return compute_result(indices, self._arrays)

        return run_selection
