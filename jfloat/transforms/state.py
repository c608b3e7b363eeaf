"""The state that a call's backward pass updates: delayed scales and a monitor.

Inside the call everything is pure: each matmul returns a `Report` as the gradient of a probe (see
`matmuls/reports.py`). One backward rule at the start of the call receives all the reports, and
writes them to refs. The state is therefore never part of the parameters or their gradients.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jfloat import float32 as f32
from jfloat.interpreter import Address
from jfloat.matmuls import (
    TENSORS,
    MatmulAuxInputs,
    Report,
    Tangents,
    apply_linear_map,
    drop_zeros,
)
from jfloat.pytrees import PyTree
from jfloat.quantization import merge_statistics
from jfloat.transforms.analysis import EquationLocation
from jfloat.transforms.delayed_scaling import (
    HistoryRefs,
    advance_history,
    find_histories,
    read_amaxes,
)
from jfloat.transforms.monitor_state import STATISTICS_SHAPE, Reports, find_monitor
from jfloat.transforms.rules import Decision, Rules

SCALING_KEYWORD, MONITOR_KEYWORD = "scaling_state", "rounding_monitor"


class CallState(NamedTuple):
    """The state arguments of a call, as the user passed them."""

    scaling: object
    monitor: object


def pop_call_state(kwargs: dict[str, Any], rules: Rules) -> CallState:
    """Remove the state arguments from `kwargs`."""
    scaling = kwargs.pop(SCALING_KEYWORD, None) if rules.is_delayed else None
    return CallState(scaling, kwargs.pop(MONITOR_KEYWORD, None))


def connect_state(
    decisions: Sequence[Decision], state: CallState, inputs: PyTree
) -> dict[Address, MatmulAuxInputs]:
    """Return the delayed amaxes and the probe of each matmul that needs them, for every iteration.

    The state is updated whenever a gradient with respect to any of `inputs` is computed.
    """
    histories = find_histories(decisions, state.scaling)
    layout, monitor_ref = find_monitor(decisions, state.monitor)
    locations = {
        address: location for address, (location, _) in histories.items()
    } | layout.locations
    if not locations:
        return {}

    def create_probes() -> Reports:
        return {
            address: create_probe(location, address in histories, address in layout.locations)
            for address, location in locations.items()
        }

    def write_reports(
        refs: tuple[dict[Address, HistoryRefs], jax.Ref | None], reports: Reports
    ) -> None:
        history_refs, monitor_ref = refs
        reports = {
            address: merge_iterations(locations[address], r) for address, r in reports.items()
        }
        for address, tensor_refs in history_refs.items():
            for tensor, ref in tensor_refs.items():
                ref[...] = advance_history(ref[...], reports[address], TENSORS.index(tensor))
        if monitor_ref is not None:
            monitor_ref[...] = merge_statistics(
                jnp.stack([monitor_ref[...], layout.gather_rows(reports)])
            )

    refs = {address: tensor_refs for address, (_, tensor_refs) in histories.items()}, monitor_ref
    floats = [
        x for x in jax.tree.leaves(inputs) if jnp.issubdtype(jnp.result_type(x), jnp.floating)
    ]
    probes = _attach_probes(_ProbeSource(create_probes, write_reports), refs, floats)
    return {
        address: MatmulAuxInputs(
            delayed_amax=read_amaxes(*histories[address]) if address in histories else None,
            probe=probe,
        )
        for address, probe in probes.items()
    }


def create_probe(location: EquationLocation, has_amax: bool, has_statistics: bool) -> Report:
    """Create the zeros that request a report from every iteration of the matmul at `location`."""

    def create_zeros(*shape: int) -> Array:
        return jnp.zeros(location.iteration_shape + shape, jnp.float32)

    amax = create_zeros(len(TENSORS)) if has_amax else None
    return Report(create_zeros(), amax, create_zeros(*STATISTICS_SHAPE) if has_statistics else None)


def merge_iterations(location: EquationLocation, report: Report) -> Report:
    """Reduce a probe's gradient from `iteration_shape` to `stack_shape`."""
    axes = [axis for axis, loop in enumerate(location.loops) if not loop.is_stack]
    count = math.prod(location.iteration_shape[a] for a in axes)
    (pass_count, amax, statistics) = report
    replica_count = jnp.maximum(pass_count, 1)[..., None]
    if amax is not None:
        amax = f32.from_bits(f32.to_magnitude_bits(amax / replica_count).max(axes, initial=0))
    if statistics is not None:
        statistics = jnp.moveaxis(statistics / replica_count[..., None], axes, range(len(axes)))
        statistics = statistics.reshape(count, *location.stack_shape, *STATISTICS_SHAPE)
        statistics = statistics[0] if count == 1 else merge_statistics(statistics)
    return Report(pass_count.sum(axes), amax, statistics)


class _ProbeSource(NamedTuple):
    """The `LinearMap` from the tangents of a call's inputs to those of its probes, which are 0."""

    create_probes: Callable[[], Reports]
    write_reports: Callable[[PyTree, Reports], None]

    def apply(self, refs: PyTree, tangents: Tangents) -> Reports:
        return self.create_probes()

    def transpose(
        self, refs: PyTree, reports: Reports, is_needed: Sequence[bool], is_shared: Sequence[bool]
    ) -> Tangents:
        self.write_reports(refs, reports)
        return [None] * len(is_needed)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _attach_probes(source: _ProbeSource, refs: PyTree, inputs: list[Array]) -> Reports:
    """Return the probes, as if they depended on `inputs`. Their gradient is written to `refs`."""
    return source.create_probes()


@functools.partial(_attach_probes.defjvp, symbolic_zeros=True)
def _differentiate_probes(
    source: _ProbeSource, primals: Sequence[PyTree], tangents: Sequence[PyTree]
) -> tuple[Reports, Reports]:
    # These probes depend on nothing, so a second derivative does not update the state again.
    probes = source.create_probes()
    return probes, apply_linear_map(source, primals[0], drop_zeros(tangents[1]), like=probes)
