"""The state of delayed scaling: a `jax.Ref` with a history of amaxes for each tensor."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jfloat import float32 as f32
from jfloat.interpreter import Address
from jfloat.matmuls import TENSORS, Report
from jfloat.pytrees import PyTree
from jfloat.sharding import create_zeros_ref
from jfloat.tiling import Shape
from jfloat.transforms.analysis import EquationLocation, assign_unique_names
from jfloat.transforms.rules import Decision

USE_TENSOR_AMAX = -1
"""As a delayed amax, this means the amax of the current tensor."""

type HistoryRefs = dict[str, jax.Ref]
"""For each tensor: the current amax (0 for a scale of 1), and then the history, newest first."""
type ScalingState = dict[str, HistoryRefs]


class _HistoryLayout(NamedTuple):
    name: str
    location: EquationLocation
    shapes: dict[str, Shape]
    """The shape of each tensor's ref: the layers of any stacks, and then 1 + the history."""


def create_scaling_state(decisions: Sequence[Decision], arguments: PyTree) -> ScalingState:
    """Create a ref for each delayed scale."""
    return {
        layout.name: {
            tensor: create_zeros_ref(shape, arguments) for tensor, shape in layout.shapes.items()
        }
        for layout in _list_history_layouts(decisions)
    }


def _list_history_layouts(decisions: Sequence[Decision]) -> list[_HistoryLayout]:
    delayed = [
        (d.site, lengths)
        for d in decisions
        if d.recipe and (lengths := d.recipe.get_history_lengths())
    ]
    names = assign_unique_names(site for site, _ in delayed)
    layouts = dict[Address, _HistoryLayout]()
    for site, lengths in delayed:
        address = site.location.address
        layout = layouts.setdefault(address, _HistoryLayout(names[address], site.location, {}))
        for tensor, length in lengths.items():
            shape = (*site.location.stack_shape, 1 + length)
            if layout.shapes.setdefault(tensor, shape) != shape:
                raise ValueError(
                    f"all layers of {site.name!r} must have the same Delayed.history; got "
                    f"{layout.shapes[tensor][-1] - 1} and {length}"
                )
    return list(layouts.values())


def find_histories(
    decisions: Sequence[Decision], state: object
) -> dict[Address, tuple[EquationLocation, HistoryRefs]]:
    """Validate the user's `scaling_state`, and return the refs of each matmul."""
    histories = {}
    for name, location, shapes in _list_history_layouts(decisions):
        if not isinstance(state, Mapping):
            raise ValueError(
                "delayed scaling needs its state: create it once with jfloat.scaling_state("
                "transformed, *args), and pass it to each call as scaling_state="
            )
        entry = state[name] if isinstance(state.get(name), Mapping) else {}
        refs: HistoryRefs = {}
        for tensor in shapes:
            ref = entry.get(tensor)
            if not isinstance(ref, jax.Ref) or ref.shape != shapes[tensor]:
                kind = "a ref" if isinstance(ref, jax.Ref) else "an array"
                actual = "none" if ref is None else f"{kind} of shape {jnp.shape(ref)}"
                raise ValueError(
                    f"scaling_state must have a jax.Ref of shape {shapes[tensor]} for the {tensor} "
                    f"of {name!r}; got {actual}: create it with jfloat.scaling_state for this "
                    "call, and restore it with jfloat.load(path, like=state)"
                )
            refs[tensor] = ref
        histories[location.address] = location, refs
    return histories


# JAX saves the result of a custom derivative that reads a ref. `jax.checkpoint` would repeat a
# plain read in the backward pass, after a later call has changed the scales.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def read_amaxes(location: EquationLocation, refs: HistoryRefs) -> Array:
    """Return the current amax of each of `TENSORS`, for every iteration at `location`."""
    zeros = jnp.zeros(location.stack_shape, jnp.float32)
    amaxes = [refs[tensor][..., 0] if tensor in refs else zeros for tensor in TENSORS]
    return location.broadcast_to_iterations(jnp.stack(amaxes, -1))


read_amaxes.defvjp(lambda *args: (read_amaxes(*args), None), lambda *args: (None,))


@jax.jit(static_argnames="tensor_index")
def advance_history(state: Array, report: Report, tensor_index: int) -> Array:
    """Return the next contents of a ref, from the amax of one tensor in `report`."""
    assert report.amax is not None
    bits, amax = f32.to_bits(state), f32.to_bits(report.amax[..., tensor_index, None])
    history = jnp.concatenate([amax, bits[..., 1:-1]], -1)
    # As in Transformer Engine, the maximum ignores NaN, and one of 0 or Inf keeps the scale.
    largest = jnp.where(history > f32.INF, 0, history).max(-1, keepdims=True)
    current = jnp.where((largest > 0) & (largest < f32.INF), largest, bits[..., :1])
    advanced = f32.from_bits(jnp.concatenate([current, history], -1))
    # A layer behind stop_gradient never reports, and would otherwise keep the scale 1 forever.
    return jnp.where(
        report.pass_count[..., None] > 0, advanced, state.at[..., 0].set(USE_TENSOR_AMAX)
    )
