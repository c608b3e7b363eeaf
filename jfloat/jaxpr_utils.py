"""What jfloat assumes about JAX's primitives, whose parameters change between releases."""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import jax
import numpy as np
from jax import lax
from jax.extend import core, source_info_util

from jfloat.tiling import Shape

type Atom = core.Var | core.Literal
type MeshAxes = frozenset[str]

DOT = core.primitives.dot_general_p.name
CONV = core.primitives.conv_general_dilated_p.name
RAGGED_DOT = "ragged_dot_general"
JIT = core.primitives.jit_p.name
REMAT = core.primitives.remat_p.name
SCAN = core.primitives.scan_p.name
COND = core.primitives.cond_p.name
WHILE = core.primitives.while_p.name
SHARD_MAP = "shard_map"
BARRIER = "optimization_barrier"
EXPORTED_CALL = "call_exported"
REF_WRITES = ("swap", "addupdate")
CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")
_SINGLE_BODY_CALLS = (JIT, REMAT, SHARD_MAP, "closed_call", *CUSTOM_DERIVATIVES)
REWRITABLE_CALLS = (*_SINGLE_BODY_CALLS, SCAN, COND, WHILE)

# The names of fused and sparse contractions start with these.
_MATMUL_PREFIXES = (
    *("dot_", "scaled_dot", "scaled_matmul", "symmetric_product", "bcoo_dot", "bcoo_spdot"),
    *("bcsr_dot", "coo_mat", "coo_spm", "csr_mat", "csr_spm"),
)
# What any other primitive computes is unknown. A solve applies the inverse of a weight.
_KNOWN_PRIMITIVES = frozenset(
    value.name
    for module in (core.primitives, lax, lax.linalg)
    for value in vars(module).values()
    if isinstance(value, core.Primitive)
) - {"triangular_solve"}
_TRANSPOSE_SCOPE = source_info_util.new_name_stack().transform("transpose").stack[0]
# Collectives whose result is replicated over their mesh axes, and those whose result varies.
_REPLICATING_COLLECTIVES = ("psum", "pmax", "pmin", "all_gather")
_VARYING_COLLECTIVES = ("axis_index", "reduce_scatter", "all_to_all", "ppermute")


class Body(NamedTuple):
    """A jaxpr inside an equation."""

    jaxpr: core.Jaxpr
    operand_indices: Sequence[int] | None
    """For each of its inputs, the index of the equation's operand, if that is known."""
    carry_indices: range = range(0)
    """The inputs to which a loop feeds back the first outputs."""
    produces_results: bool = True
    """Whether its outputs are the equation's."""
    is_loop: bool = False


def create_ref(value: jax.Array) -> jax.Ref:
    """Create a `jax.Ref` that a backward rule can write to, and that has no gradient."""
    if jax.__version_info__ < (0, 12, 2):
        return jax.new_ref(value)
    return jax.new_ref(value, grad=False)


def get_shape(atom: Atom) -> Shape:
    """Return the shape of `atom`, or () if it is not an array."""
    return tuple(getattr(atom.aval, "shape", ()))


def get_array_type(atom: Atom) -> jax.core.ShapedArray:
    """Return the type of an `atom` that is an array, or of the array in a ref."""
    aval: object = getattr(atom.aval, "inner_aval", atom.aval)
    return cast(jax.core.ShapedArray, aval)


def get_dtype(atom: Atom) -> np.dtype:
    """Return the dtype of an `atom` that is an array or a ref."""
    return get_array_type(atom).dtype


def is_inexact(atom: Atom) -> bool:
    """Return whether `atom` holds floating-point or complex numbers."""
    dtype = getattr(get_array_type(atom), "dtype", bool)
    return jax.dtypes.issubdtype(dtype, np.inexact)


def is_ref(atom: Atom) -> bool:
    """Return whether `atom` is a `jax.Ref`."""
    return hasattr(atom.aval, "inner_aval")


def is_dense_matmul(eqn: core.JaxprEqn) -> bool:
    """Return whether `eqn` is a dot or a convolution, which multiplies its first two operands."""
    return eqn.primitive.name in (DOT, CONV, RAGGED_DOT)


def is_opaque_matmul(eqn: core.JaxprEqn) -> bool:
    """Return whether `eqn` is a fused, sparse or exported contraction."""
    if eqn.primitive.name == EXPORTED_CALL:
        module = eqn.params["exported"].mlir_module()
        return any(name in module for name in ("stablehlo.dot", "stablehlo.convolution", "_dot"))
    return eqn.primitive.name != DOT and eqn.primitive.name.startswith(_MATMUL_PREFIXES)


def is_black_box(eqn: core.JaxprEqn) -> bool:
    """Return whether `eqn` may contract arrays unseen, as a callback or a user's primitive can."""
    return eqn.primitive.name not in _KNOWN_PRIMITIVES and not get_bodies(eqn)


def is_quantized_matmul(eqn: core.JaxprEqn) -> bool:
    """Return whether `eqn` calls one of jfloat's own matmuls, whose names have this prefix."""
    return eqn.primitive.name == JIT and eqn.params["name"].startswith("jfloat_")


def is_in_backward_pass(eqn: core.JaxprEqn) -> bool:
    """Return whether `grad` produced `eqn`."""
    # A user's `named_scope` of the same name is an equal tuple of another type.
    scopes = eqn.source_info.name_stack.stack
    return any(x == _TRANSPOSE_SCOPE and type(x) is type(_TRANSPOSE_SCOPE) for x in scopes)


def is_standard_ragged_dot(eqn: core.JaxprEqn) -> bool:
    """Return whether `eqn` is [M, K] by [groups, K, N] or [groups, N, K], with M in groups."""
    numbers = eqn.params["ragged_dot_dimension_numbers"]
    axes = tuple(numbers.lhs_ragged_dimensions), tuple(numbers.rhs_group_dimensions)
    ranks = [len(get_shape(atom)) for atom in eqn.invars]
    return (ranks, axes, len(get_contracting_axes(eqn) or ())) == ([2, 3, 1], ((0,), (0,)), 1)


def get_contracting_axes(eqn: core.JaxprEqn, operand_index: int = 0) -> Sequence[int] | None:
    """Return the contracting axes of one operand of a matmul, or `None` for a fused kernel."""
    name = eqn.primitive.name
    if name == CONV:
        return eqn.params["dimension_numbers"][operand_index][1:]
    if name == RAGGED_DOT:
        return eqn.params["ragged_dot_dimension_numbers"].dot_dimension_numbers[0][operand_index]
    return eqn.params["dimension_numbers"][0][operand_index] if name == DOT else None


def get_batch_axes(eqn: core.JaxprEqn, operand_index: int) -> Sequence[int]:
    """Return the axes along which one operand of a matmul is a stack of matrices."""
    if eqn.primitive.name == RAGGED_DOT:
        return (0,) * operand_index
    return eqn.params["dimension_numbers"][1][operand_index] if eqn.primitive.name == DOT else ()


def map_matmul_axes(eqn: core.JaxprEqn, operand_index: int) -> list[list[int]]:
    """For each axis of one operand of a dense matmul, return the result's axis, if it has one."""
    ranks = [len(get_shape(atom)) for atom in eqn.invars]
    if eqn.primitive.name == CONV:
        *specs, result_spec = eqn.params["dimension_numbers"]
        spatial = dict(zip(specs[0][2:], result_spec[2:], strict=True))
        targets = {specs[operand_index][0]: result_spec[operand_index]}
        targets |= spatial if operand_index == 0 else {}
    else:
        batch = get_batch_axes(eqn, operand_index)
        others = {*batch, *(get_contracting_axes(eqn, operand_index) or ())}
        free = [axis for axis in range(ranks[operand_index]) if axis not in others]
        batch = batch if eqn.primitive.name == DOT else ()
        start = len(get_shape(eqn.outvars[0])) - len(free) if operand_index else len(batch)
        targets = {axis: i for i, axis in [*enumerate(batch), *enumerate(free, max(start, 0))]}
    return [[targets[axis]] if axis in targets else [] for axis in range(ranks[operand_index])]


def count_flops(eqn: core.JaxprEqn) -> int:
    """Count two for each multiply-add of a dense matmul."""
    axes = get_contracting_axes(eqn, 1) or ()
    contracting_length = math.prod(get_shape(eqn.invars[1])[axis] for axis in axes)
    return 2 * contracting_length * math.prod(get_shape(eqn.outvars[0]))


def propagate_varying_axes(eqn: core.JaxprEqn, operand_axes: MeshAxes) -> MeshAxes:
    """Return the mesh axes over which the results of `eqn` differ between devices.

    JAX's own types cannot be used, because they mark a replicated operand of a matmul as varying.
    """
    name = eqn.primitive.name
    is_collective = name.startswith((*_REPLICATING_COLLECTIVES, *_VARYING_COLLECTIVES))
    if not is_collective or eqn.params.get("axis_index_groups"):
        return operand_axes
    axes = frozenset(jax.tree.leaves(eqn.params.get("axes", eqn.params.get("axis_name"))))
    return operand_axes | axes if name in _VARYING_COLLECTIVES else operand_axes - axes


def get_sharded_axes(eqn: core.JaxprEqn) -> list[MeshAxes]:
    """Return the mesh axes over which a `shard_map` splits each of its operands."""
    return [frozenset(jax.tree.leaves(tuple(spec))) for spec in eqn.params["in_specs"]]


def get_bodies(eqn: core.JaxprEqn) -> list[Body]:
    """Return the jaxprs inside `eqn`."""
    name, indices = eqn.primitive.name, range(len(eqn.invars))
    if name == SCAN:
        return [Body(eqn.params["jaxpr"], indices, find_scan_carry(eqn), is_loop=True)]
    if name == COND:
        return [Body(branch, indices[1:]) for branch in eqn.params["branches"]]
    if name == WHILE:
        cond_count, body_count = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
        cond_indices = [*indices[:cond_count], *indices[cond_count + body_count :]]
        carry_indices = range(body_count, len(indices) - cond_count)
        return [
            Body(eqn.params["cond_jaxpr"], cond_indices, produces_results=False),
            Body(eqn.params["body_jaxpr"], indices[cond_count:], carry_indices, is_loop=True),
        ]
    if name in _SINGLE_BODY_CALLS:
        return [Body(eqn.params["call_jaxpr" if "call_jaxpr" in eqn.params else "jaxpr"], indices)]
    jaxprs = core.jaxprs_in_params(eqn.params)
    return [Body(jaxpr, None, produces_results=False) for jaxpr in jaxprs]


def find_scan_carry(eqn: core.JaxprEqn) -> range:
    """Return the indices of a scan's carry among its operands.

    The parameters hold them in a private type, so they are inferred from the ranks: a scanned
    input or a stacked output has one axis more outside the body than inside.
    """

    def count_unstacked(outer: Sequence[Atom], inner: Sequence[Atom]) -> int:
        pairs = zip(outer, inner, strict=True)
        return sum(len(get_shape(a)) == len(get_shape(b)) for a, b in pairs)

    body = eqn.params["jaxpr"]
    end = count_unstacked(eqn.invars, body.invars)
    return range(end - count_unstacked(eqn.outvars, body.outvars), end)
