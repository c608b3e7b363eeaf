"""The side channel out of the backward pass, for delayed scales and monitors.

A backward rule can only return gradients. So a matmul takes an extra input of zeros, the *probe*,
and returns its `Report` as the probe's gradient. `transforms/state.py` reads it.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jfloat import float32 as f32
from jfloat.matmuls.config import MatmulAuxInputs, MatmulConfig, Report
from jfloat.matmuls.lazy_weight import LazyWeight, MatmulInput, dequantize_if_lazy
from jfloat.matmuls.operands import CONTRACTING_AXES, prepare_operand
from jfloat.matmuls.recipe import OPERANDS, TENSORS, get_tensor
from jfloat.matmuls.tangent import Tangents, apply_linear_map, drop_zeros
from jfloat.pytrees import PyTree
from jfloat.quantization import (
    STATISTICS_LENGTH,
    add_quantization_errors,
    compute_tensor_amax,
    measure_tensor,
    merge_statistics,
)
from jfloat.sharding import unify_varying_axes

type _Measurements = tuple[dict[str, Array], dict[str, Array]]
"""The amax of each tensor, and the statistics of each operand."""
type _Residuals = tuple[_Measurements, MatmulAuxInputs]


def attach_report(
    config: MatmulConfig, y: Array, x: Array, w: MatmulInput, aux: MatmulAuxInputs
) -> Array:
    """Return `y`, which is x @ w, so that its backward pass also reports to `aux.probe`."""
    if aux.probe is None:
        return y
    has_wgrad = not isinstance(w, LazyWeight)
    operands = tuple(name for name in OPERANDS if has_wgrad or not name.startswith("wgrad"))
    x, w = lax.stop_gradient((x, dequantize_if_lazy(w)))
    return _report_in_backward_pass(_Reporter(config, operands), y, x, w, aux)


class _Reporter(NamedTuple):
    """The `LinearMap` from the tangents of y and of the probe's fields to the tangent of y."""

    config: MatmulConfig
    operands: tuple[str, ...]

    def apply(self, residuals: _Residuals, tangents: Tangents) -> Array | None:
        return tangents[0]

    def transpose(
        self, residuals: _Residuals, dy: Array, is_needed: Sequence[bool], is_shared: Sequence[bool]
    ) -> Tangents:
        if any(is_shared[1:]):  # Their sum over the examples would turn an amax into a mean.
            raise NotImplementedError(
                "scaling_state and rounding_monitor cannot be updated under vmap, because each "
                "is an unbatched array reference: put the vmap inside the transformed function"
            )
        report = self._create_report(residuals, lax.stop_gradient(dy))
        return dy, *report

    def _create_report(self, residuals: _Residuals, dy: Array) -> Report:
        (amaxes, statistics), aux = residuals
        gradient_amax, gradient_statistics = _measure_tensors(*self, {"gradient": dy}, aux)
        amaxes, statistics = amaxes | gradient_amax, statistics | gradient_statistics
        # JAX may sum a report over the devices of a `shard_map`, so it is made equal on all.
        report = Report(jnp.float32(1), None, None)
        mesh_axes = jax.sharding.get_abstract_mesh().manual_axes
        if amaxes:
            bits = jnp.stack([amaxes[tensor] for tensor in TENSORS])
            report = report._replace(
                amax=f32.from_bits(lax.pmax(bits, mesh_axes) if mesh_axes else bits)
            )
        if statistics:
            empty = jnp.zeros(STATISTICS_LENGTH, jnp.float32)
            vectors = jnp.stack([statistics.get(operand, empty) for operand in OPERANDS])
            if mesh_axes:
                vectors, _ = unify_varying_axes(vectors, lax.axis_index(mesh_axes))
                vectors = merge_statistics(lax.all_gather(vectors, mesh_axes, to="invarying"))
            report = report._replace(statistics=vectors)
        return report


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _report_in_backward_pass(
    reporter: _Reporter, y: Array, x: Array, w: Array, aux: MatmulAuxInputs
) -> Array:
    return y


@functools.partial(_report_in_backward_pass.defjvp, symbolic_zeros=True)
def _measure_in_forward_pass(
    reporter: _Reporter, primals: Sequence[PyTree], tangents: Sequence[PyTree]
) -> tuple[Array, Array]:
    y, x, w, aux = primals
    dy, *probe_tangents = drop_zeros((tangents[0], *tangents[3].probe))
    dy = jnp.zeros_like(y) if dy is None else dy
    if all(tangent is None for tangent in probe_tangents):
        return y, dy
    aux = lax.stop_gradient(aux)
    residuals = _measure_tensors(*reporter, {"activation": x, "weight": w}, aux), aux
    return y, apply_linear_map(reporter, residuals, (dy, *probe_tangents), like=y)


def _measure_tensors(
    config: MatmulConfig, operands: tuple[str, ...], tensors: dict[str, Array], aux: MatmulAuxInputs
) -> _Measurements:
    """Measure what the probe requests."""
    assert aux.probe is not None
    amaxes, statistics = dict[str, Array](), dict[str, Array]()
    for tensor, x in tensors.items():
        if aux.probe.amax is not None:
            amaxes[tensor] = compute_tensor_amax(x.astype(jnp.float32), ignores_nan=True)
        if aux.probe.statistics is not None:
            names = [operand for operand in operands if get_tensor(operand) == tensor]
            statistics |= _measure_operands(config, tensor, names, x, aux)
    return amaxes, statistics


def _measure_operands(
    config: MatmulConfig, tensor: str, operands: list[str], x: Array, aux: MatmulAuxInputs
) -> dict[str, Array]:
    """Return the statistics of the `operands` that are made from one tensor."""
    recipe, vectors = config.recipe, dict[str, Array]()
    if tensor == "activation" and config.patches:
        x = config.patches.extract(x)
    padding_size = 0 if tensor == "weight" else config.padding_row_count * x.shape[-1]
    unquantized = measure_tensor(x)
    unquantized = unquantized._replace(size=unquantized.size - padding_size)
    for operand in operands:
        if tensor in vectors and recipe.reuses_forward_operand(tensor):
            vectors[operand] = vectors[tensor]
            continue
        axis = CONTRACTING_AXES[operand]
        prepared, seed, delayed_amax = prepare_operand(config, operand, x, axis, aux)
        statistics = measure_tensor(prepared) if recipe.uses_hadamard(operand) else unquantized
        if quantizer := recipe.operands[operand]:
            arguments = prepared, quantizer, x.ndim + axis, seed, delayed_amax
            overflow_policy = recipe.get_overflow_policy(operand)
            statistics = add_quantization_errors(statistics, *arguments, overflow_policy)
        vectors[operand] = statistics.to_vector()
    return vectors
