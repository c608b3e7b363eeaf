"""The provenance of the results of equations that contract nothing. No rule compares sizes."""

import functools
import operator
from collections.abc import Iterable, Sequence

import numpy as np
from jax.extend import core

from jfloat import jaxpr_utils
from jfloat.jaxpr_utils import Atom, get_shape, is_inexact
from jfloat.transforms.analysis.axes import Axes, AxisSet
from jfloat.transforms.analysis.provenance import (
    BitSet,
    Kind,
    Provenance,
    Sources,
    Stage,
    align_operands,
    find_most_recent,
)

_SUMS = ("add", "add_any", "sub")
_MERGES = ("concatenate", "stack", "select_n", "dynamic_update_slice", "scatter", "scatter-add")
_LOOKUPS = ("gather", "dynamic_slice", "get")
_EXPONENTIALS = ("exp", "exp2")
_NONLINEARITIES = (*_EXPONENTIALS, "tanh", "logistic", "erf", "erfc", "expm1", "sin", "cos")


def _unite[T](sets: Iterable[frozenset[T]]) -> frozenset[T]:
    return functools.reduce(operator.or_, sets, frozenset())


def _unite_bits(sets: Iterable[BitSet]) -> BitSet:
    return functools.reduce(operator.or_, sets, 0)


def combine_provenances(
    operands: Sequence[Provenance], addends: Sequence[Provenance] = ()
) -> Provenance:
    """Return the provenance of an elementwise function of `operands`, whose axes are aligned.

    Args:
        addends: those of `operands` that are added, concatenated or selected between.
    """
    if len(operands) == 1 and (operands[0].kind != Kind.MIXED or operands[0].axes.parameter):
        return operands[0]
    weights = [x for x in operands if x.has_parameter]
    parameter_axes = _unite(x.axes.parameter for x in weights)
    # A scalar, such as a temperature, does not turn a matrix into data.
    is_matrix = len(parameter_axes) > 1
    data = [x for x in operands if x.kind >= Kind.MIXED and (x.axes.spanned or not is_matrix)]
    spanned = _unite(x.axes.spanned for x in operands)
    axes = Axes(spanned, parameter_axes, _unite(x.axes.rows for x in operands))
    # A parameter that an activation covers is its bias, its gain or its position embedding.
    is_absorbed = any(x.is_activation and x.axes.spanned >= parameter_axes for x in data)
    if weights and not is_absorbed and (parameter_axes or not data):
        result = _combine_weights(weights, addends, axes)
        result = result._replace(kind=Kind.MIXED) if data else result
    else:
        covering = [x for x in addends if x.is_activation and x.axes.spanned >= parameter_axes]
        rows = _unite(x.axes.rows for x in covering)
        widest = max((x.axes.parameter - rows for x in operands), key=len, default=frozenset[int]())
        latest = find_most_recent(operands)
        kind = Kind.DATA if data else Kind.CONSTANT
        result = Provenance(
            kind, axes._replace(parameter=widest), path=latest.path, last_matmul=latest.last_matmul
        )
    return result.merge_context(operands)._replace(
        stage=_combine_stages(data, spanned) if data else result.stage,
        sources=Sources(*map(_unite_bits, zip(*(x.sources for x in operands), strict=True))),
        inputs=_unite_bits(x.inputs for x in data),
    )


def _combine_weights(
    weights: Sequence[Provenance], addends: Sequence[Provenance], axes: Axes
) -> Provenance:
    # The result is named after a matrix rather than a scale or bias, and after W in W + A @ B.
    def rank_name(x: Provenance) -> tuple[bool, bool, int]:
        is_product = x.last_matmul > 0 and x.stage < Stage.ACTIVATION
        return len(x.axes.parameter) > 1, not is_product, len(x.axes.parameter)

    primary = max(weights, key=rank_name)
    covering = [x for x in weights if x.axes.parameter == axes.parameter]
    is_added_to_input = not primary.last_matmul and any(
        x.stage == Stage.INPUT and not x.is_weight_like and x.axes.spanned >= axes.parameter
        for x in addends
    )
    is_added_to_input |= any(x.is_activation and x.axes.spanned for x in addends)
    return primary._replace(
        axes=axes,
        stage=max((x.stage for x in covering), default=Stage.OTHER),
        is_embedding=is_added_to_input or any(x.is_embedding for x in covering),
        component_paths=_unite(x.component_paths for x in weights),
        packing=None,
    )


def _combine_stages(data: Sequence[Provenance], spanned: AxisSet) -> Stage:
    """The operands that cover the result determine its stage. The others only scale or shift it."""
    stage = max((x.stage for x in data if x.axes.spanned == spanned), default=Stage.OTHER)
    has_activation = any(x.stage >= Stage.PROJECTED for x in data)
    return Stage.ACTIVATION if stage == Stage.OTHER and has_activation else stage


def join_provenances(first: Provenance, second: Provenance) -> Provenance:
    """Return the provenance of an array that may be either, such as a loop's carry."""
    if first == second:
        return first
    result = _add_component_paths(
        combine_provenances([first, second], [first, second]), [first, second]
    )
    return result._replace(packing=first.packing if first.packing == second.packing else None)


def _add_component_paths(result: Provenance, components: Sequence[Provenance]) -> Provenance:
    paths = {x.path for x in components if x.is_weight_like and len(x.axes.parameter) > 1}
    is_composite = result.has_parameter and len(paths) > 1
    return (
        result._replace(component_paths=result.component_paths | paths) if is_composite else result
    )


def infer_result(
    eqn: core.JaxprEqn, operands: Sequence[Provenance], result_index: int
) -> tuple[Provenance, BitSet]:
    """Return the provenance of one result of an equation that contracts nothing.

    Also return the matmuls whose result the equation treats as a layer's output: it adds a bias,
    applies a nonlinearity, or combines it with an activation.
    """
    name, output = eqn.primitive.name, eqn.outvars[result_index]
    if name == "reshape" and (x := operands[0]).kind == Kind.MIXED:
        # An axis of the data may be merged into a parameter's, which would make it look like one.
        has_batch_axis = x.axes.spanned != x.axes.parameter
        operands = [x._replace(is_embedding=x.is_embedding or has_batch_axis), *operands[1:]]
    operands = align_operands(eqn, operands, result_index)
    addends = operands[name == "select_n" :] if name in (*_SUMS, *_MERGES) else []
    result = (
        _infer_lookup(eqn, operands) if name in _LOOKUPS else combine_provenances(operands, addends)
    )
    if name in _MERGES:
        result = _add_component_paths(result, addends)
        if result.kind == Kind.MIXED and any(x.kind == Kind.DATA for x in addends):
            result = result._replace(is_embedding=True)  # Such as a learned prefix.

    products = result.sources.direct
    offsets = [
        x for x in addends if name in _SUMS and x.has_parameter and not x.sources.all & products
    ]
    is_adapter = result.has_parameter and any(
        _spans_both_factors(x, result, output) for x in offsets
    )
    is_layer_output = (offsets and not is_adapter) or _is_nonlinearity(eqn, operands)
    meets_activation = result.is_activation or any(x.is_activation for x in addends)
    layers = products if is_layer_output or meets_activation else 0
    if is_layer_output and result.stage == Stage.PROJECTED:
        result = result._replace(stage=Stage.ACTIVATION)

    is_reduced = (
        name.startswith("reduce_") or not result.axes.spanned
    ) and not result.is_probability
    if is_adapter or is_reduced or not is_inexact(output):
        result = result._replace(sources=result.sources.to_indirect())
    elif name in _EXPONENTIALS:
        direct, exponentiated, indirect = result.sources
        result = result._replace(sources=Sources(0, direct | exponentiated, indirect))
    if name in ("iota", "random_bits"):
        result = result._replace(axes=Axes(frozenset(range(len(get_shape(output))))), inputs=0)
    # Neither noise nor a mask that is computed from token indices is a frozen weight.
    is_index_mask = name in ("eq", "ne") and not is_inexact(eqn.invars[0])
    if result.stage == Stage.INPUT and (name == "random_bits" or is_index_mask):
        result = result._replace(stage=Stage.OTHER)
    packing = operands[0].packing if operands else None
    return result._replace(
        packing=packing and packing.propagate(eqn),
        varying_axes=jaxpr_utils.propagate_varying_axes(eqn, result.varying_axes),
    ), layers


def _spans_both_factors(offset: Provenance, product: Provenance, atom: Atom) -> bool:
    """Return whether `offset` is a matrix, as in W + A @ B, and not a bias."""
    shape = get_shape(atom)
    axes = offset.axes.parameter | {axis for axis in offset.axes.spanned if shape[axis] != 1}
    is_whole = len(axes) > 1 and axes >= product.axes.parameter
    return is_whole or bool(axes & product.axes.rows and axes - product.axes.rows)


def _is_nonlinearity(eqn: core.JaxprEqn, operands: Sequence[Provenance]) -> bool:
    if eqn.primitive.name not in ("max", "gt", "ge", "lt", "le"):
        return eqn.primitive.name in _NONLINEARITIES
    # A rectifier compares with zero or a multiple of itself, unlike clipping or pruning a weight.
    has_zero = any(isinstance(x, core.Literal) and not np.any(x.val) for x in eqn.invars)
    return has_zero or all(x.sources.direct for x in operands)


def _infer_lookup(eqn: core.JaxprEqn, operands: Sequence[Provenance]) -> Provenance:
    table, indices = operands[0], [x for x in operands[1:] if x.kind >= Kind.MIXED]
    if not table.has_parameter:
        result = combine_provenances(operands)
        return result._replace(stage=table.stage) if table.kind == Kind.DATA else result
    axes = table.axes._replace(
        spanned=_unite(x.axes.spanned for x in operands), rows=_unite(x.axes.rows for x in operands)
    )
    result = table.merge_context(operands)._replace(axes=axes)
    if not indices:
        return result
    indexed_count = len(indices)
    if eqn.primitive.name == "gather":
        numbers = eqn.params["dimension_numbers"]
        # `vmap` turns the constant starts of a `dynamic_slice` into indices too.
        sliced = {axis for axis in numbers.start_index_map if eqn.params["slice_sizes"][axis] == 1}
        indexed_count = len({*sliced, *numbers.operand_batching_dims})
    return result._replace(
        kind=Kind.MIXED,
        stage=Stage.ACTIVATION
        if any(x.stage >= Stage.PROJECTED for x in operands)
        else Stage.OTHER,
        is_embedding=table.is_embedding or len(get_shape(eqn.invars[0])) - indexed_count == 1,
        sources=Sources(indirect=_unite_bits(x.sources.all for x in operands)),
        inputs=_unite_bits(x.inputs for x in operands),
    )


def infer_written_ref(eqn: core.JaxprEqn, operands: Sequence[Provenance]) -> Provenance:
    """Return the provenance of a ref after `eqn` has written a value to a part of it."""
    (ref, value, *_), (ref_rank, value_rank) = operands, (len(get_shape(x)) for x in eqn.invars[:2])
    # Indexing usually removes the leading axes.
    axis_map = [[max(axis + ref_rank - value_rank, 0)] for axis in range(value_rank)]
    return join_provenances(ref, value._replace(axes=value.axes.move(axis_map)))


def infer_opaque_result(
    atom: Atom, named: Provenance, operands: Sequence[Provenance]
) -> Provenance:
    """Return an activation that depends on all `operands`, and has the path of `named`."""
    merged = combine_provenances([x._replace(axes=Axes()) for x in operands])
    return (
        Provenance.from_activation(atom)
        .merge_context(operands)
        ._replace(
            path=named.path,
            last_matmul=named.last_matmul,
            sources=Sources(indirect=merged.sources.all),
            inputs=merged.inputs,
        )
    )


def cross_boundary(x: Provenance, source: Atom, target: Atom) -> Provenance:
    """Move `x` into or out of a body. A scan removes the leading axis, or adds one."""
    rank = len(get_shape(source))
    if not (shift := len(get_shape(target)) - rank):
        return x
    axes = x.axes.move([[axis + shift] if axis + shift >= 0 else [] for axis in range(rank)])
    if shift > 0 and x.kind != Kind.CONSTANT:
        axes = axes._replace(
            spanned=axes.spanned | {0},
            parameter=axes.parameter | {0} if x.is_weight_like else axes.parameter,
            rows=axes.rows if x.is_weight_like else axes.rows | {0},
        )
    return x._replace(axes=axes)
