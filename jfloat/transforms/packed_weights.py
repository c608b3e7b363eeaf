"""Follow a packed parameter through a jaxpr's changes of layout, without dequantizing it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jfloat import jaxpr_utils
from jfloat.interpreter import Value
from jfloat.matmuls import LayoutOperation, LazyWeight, check_block_axis
from jfloat.quantization import Quantizer

_IDENTITIES = ("convert_element_type", "copy", "stop_gradient")
# These also keep every axis, but they are evaluated on the dequantized values.
_AXIS_PRESERVING = ("dynamic_slice", "name", "pvary", "reshard", "rev", "sharding_constraint")


class _LayoutChange(NamedTuple):
    """What an equation does to its first operand, if it only moves or converts elements."""

    result_axes: Sequence[int | None]
    """For each axis of the operand, the axis of the result along which it runs, if there is one."""
    operations: tuple[LayoutOperation, ...] | None
    """The same change for a `LazyWeight`, if it can be deferred."""


def _parse_layout_change(eqn: core.JaxprEqn) -> _LayoutChange | None:
    name, params = eqn.primitive.name, eqn.params
    if not eqn.invars or len(eqn.outvars) != 1:
        return None
    shape, result_shape = map(jaxpr_utils.get_shape, (eqn.invars[0], eqn.outvars[0]))
    if name in (*_IDENTITIES, *_AXIS_PRESERVING):
        is_float = jnp.issubdtype(jaxpr_utils.get_dtype(eqn.outvars[0]), jnp.floating)
        return (
            _LayoutChange(range(len(shape)), () if name in _IDENTITIES else None)
            if is_float
            else None
        )
    if name == "slice":
        limits = params["start_indices"], params["limit_indices"], params["strides"]
        return _LayoutChange(range(len(shape)), ((lax.slice, limits),))
    if name == "transpose":
        permutation = params["permutation"]
        return _LayoutChange(np.argsort(permutation).tolist(), ((lax.transpose, (permutation,)),))
    if name == "broadcast_in_dim":
        result_axes = params["broadcast_dimensions"]
        reshape = lax.reshape, (result_shape, tuple(np.argsort(result_axes).tolist()))
        return _LayoutChange(
            result_axes, (reshape,) if math.prod(shape) == math.prod(result_shape) else None
        )
    if name in ("reshape", "squeeze"):
        order = tuple((params["dimensions"] if name == "reshape" else None) or range(len(shape)))
        # An axis runs along the first axis of the result that has the same stride.
        by_stride = {
            math.prod(result_shape[axis + 1 :]): axis for axis in reversed(range(len(result_shape)))
        }
        strides = (
            math.prod(shape[a] for a in order[order.index(axis) + 1 :])
            for axis in range(len(shape))
        )
        return _LayoutChange(
            [by_stride.get(stride) for stride in strides], ((lax.reshape, (result_shape, order)),)
        )
    return None


class Packing(NamedTuple):
    """How a weight is packed."""

    quantizer: Quantizer
    axis: int | None
    """The axis of its blocks, where the last is -1. `None` if a reshape has merged that axis."""

    def propagate(self, eqn: core.JaxprEqn) -> Packing | None:
        """Return the packing of the result of `eqn`, whose first operand has this one."""
        if (change := _parse_layout_change(eqn)) is None:
            return None
        if self.axis is None or self.axis < -len(change.result_axes):
            return self._replace(axis=None)
        axis = change.result_axes[self.axis]
        rank = len(jaxpr_utils.get_shape(eqn.outvars[0]))
        return self._replace(axis=None if axis is None else axis - rank)

    def check_matmul(self, name: str, eqn: core.JaxprEqn, operand_index: int) -> None:
        """Raise unless the matmul `eqn` contracts this weight along its blocks."""
        rank = len(jaxpr_utils.get_shape(eqn.invars[operand_index]))
        axes = [axis - rank for axis in jaxpr_utils.get_contracting_axes(eqn, operand_index) or ()]
        check_block_axis(f"the weight {name!r}", self.quantizer, self.axis in axes)


def defer_equation(eqn: core.JaxprEqn, operands: Sequence[Value]) -> list[LazyWeight] | None:
    """Return the result of `eqn` as a `LazyWeight`, if it only changes one's layout or dtype."""
    if len(operands) != 1 or not isinstance(weight := operands[0], LazyWeight):
        return None
    if (change := _parse_layout_change(eqn)) is None or change.operations is None:
        return None
    if eqn.primitive.name == "convert_element_type":
        weight = replace(weight, requested_dtype=jaxpr_utils.get_dtype(eqn.outvars[0]))
    return [weight.defer(*change.operations) if change.operations else weight]


def to_model_value(x: Value) -> Value:
    """Return `x` as the model expects it: a `LazyWeight` is dequantized and converted."""
    return x.dequantize().astype(x.dtype) if isinstance(x, LazyWeight) else x


def prepare_for_scan(x: Value) -> Value:
    """Return a stack that `scan` can slice. It stays packed unless a scale or byte spans layers."""
    if not isinstance(x, LazyWeight):
        return x
    packed, stack_shape = x.packed, x.packed.codes.shape[:1]
    has_shared_scales = packed.scales is not None and packed.scales.shape[:1] != stack_shape
    if x.operations or has_shared_scales or -packed.axis == packed.codes.ndim:
        return to_model_value(x)
    if packed.tensor_scale is not None and not packed.tensor_scale.ndim:
        packed = replace(packed, tensor_scale=jnp.broadcast_to(packed.tensor_scale, stack_shape))
    return replace(x, packed=packed)
