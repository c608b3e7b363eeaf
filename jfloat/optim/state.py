"""`quantize_state`: an optimizer whose moments are stored packed."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jfloat import backends
from jfloat.cast import round_to_float32
from jfloat.interpreter import evaluate_jaxpr
from jfloat.optim.seeds import advance_seed_array, create_seed_array, derive_leaf_seed
from jfloat.optim.state_analysis import (
    ANY_DIVISOR,
    Usage,
    find_moments,
    infer_nonnegative_outputs,
    infer_usages,
)
from jfloat.pytrees import PyTree, format_path, promote_to_float32
from jfloat.quantization import (
    Blocks,
    Output,
    PerTensor,
    QuantizedArray,
    Quantizer,
    QuantizerLike,
    RangePolicy,
    check_fields,
    is_quantized,
    override_rounding,
    pack_scaled_array,
    run_pipeline,
    unpack_values,
)
from jfloat.quantization.ranges import (
    check_not_calibrated,
    check_signed,
    clips_negative_values,
    get_amax_range,
)
from jfloat.quantization.variables import move_variables_inside, move_variables_outside
from jfloat.rounding import Rounding
from jfloat.sharding import get_sharding, run_with_sharding

_MIN_ROW_LENGTH = 32
# A moment's size is that of a gradient or of its square, which can be almost any float32.
_MIN_AMAX, _MAX_AMAX = 2.0**-99, 2.0**99
# The ratio of max to the smallest value below which a format is too narrow for one tensor scale.
# E4M3 is just above it. Under int8, gradients 11 times below the largest would take short steps.
_MIN_TENSOR_RANGE = 2.0**17


class QuantizedState(NamedTuple):
    """The state of `quantize_state`.

    Args:
        inner_state: the wrapped optimizer's state, with a `QuantizedArray` for each moment.
        seed: two uint32 words, from which the next step's random bits are derived.

    Example:
        >>> import optax
        >>> optimizer = jf.optim.quantize_state(optax.trace(0.9), "mxfp8", key=jax.random.key(0))
        >>> optimizer.init(jnp.ones(64)).inner_state.trace.nbytes
        66
    """

    inner_state: PyTree
    seed: Array


def quantize_state(
    optimizer: optax.GradientTransformation,
    quantizer: QuantizerLike,
    *,
    key: Array | None = None,
    rounding: Rounding | None = "stochastic",
) -> optax.GradientTransformationExtraArgs:
    """Store the moments of `optimizer` packed between steps. Each step is computed in float32.

    Counters, scalars, constants and copies of the parameters are not quantized. In a moment that
    the optimizer divides by, such as Adam's second, no positive element is rounded to zero.

    Args:
        optimizer: any optax transformation.
        quantizer: a `Quantizer` or its name. Its range must follow the moments, through a scale or
            an exponent as wide as float32's. The bare name of an unscaled format such as "af8" or
            "fp16", or of one with less range than E4M3 such as "int8", gets MX scales.
        key: the JAX random key for stochastic rounding.
        rounding: the rounding to use instead of the quantizer's. `None` keeps the quantizer's. A
            slowly changing moment that is rounded to nearest does not change at all.

    Returns:
        A transformation whose state is a `QuantizedState`.

    Raises:
        ValueError: for a quantizer with a fixed, narrow range. `update` raises for an unsigned
            format if a moment can be negative, and for an optimizer that divides by a difference.

    Example:
        >>> import optax
        >>> optimizer = jf.optim.quantize_state(optax.trace(0.5), "e4m3", key=jax.random.key(0))
        >>> gradients = jnp.array([448.0, 2.0])
        >>> _, state = optimizer.update(gradients, optimizer.init(gradients))
        >>> optimizer.update(gradients, state)[0].tolist()
        [672.0, 3.0]
    """
    quantizer = _resolve_quantizer(quantizer, rounding).prevent_clipping_bias()
    initial_seed = create_seed_array(quantizer, key, stream=1)
    inner = optax.with_extra_args_support(optimizer)

    def init(params: PyTree) -> QuantizedState:
        leaves, structure = jax.tree.flatten(inner.init(params := promote_to_float32(params)))
        for index in find_moments(inner, params):
            # On any platform, XLA would otherwise spend minutes on constant-folding the packing.
            moment = lax.optimization_barrier(leaves[index])
            leaves[index] = _pack_moment(moment, quantizer, initial_seed, index, is_divisor=False)
        inner_state = move_variables_inside(jax.tree.unflatten(structure, leaves))
        return QuantizedState(inner_state, advance_seed_array(initial_seed))

    def update(
        updates: PyTree, state: QuantizedState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, QuantizedState]:
        leaves, structure = jax.tree.flatten(
            move_variables_outside(state.inner_state), is_quantized
        )

        def run_inner_update(leaves: list[Array]) -> tuple[PyTree, PyTree]:
            inner_state = jax.tree.unflatten(structure, leaves)
            new_updates, inner_state = inner.update(
                promote_to_float32(updates), inner_state, promote_to_float32(params), **extra_args
            )
            # The updates of optax.lookahead have another structure than its gradients.
            if len(set(map(jax.tree.structure, (updates, new_updates)))) == 1:
                new_updates = optax.tree.cast_like(new_updates, updates)
            return inner_state, new_updates

        inner_state, new_updates = _run_with_packed_moments(
            run_inner_update, leaves, quantizer, state.seed
        )
        return new_updates, QuantizedState(
            move_variables_inside(inner_state), advance_seed_array(state.seed)
        )

    return optax.GradientTransformationExtraArgs(init, update)


def _resolve_quantizer(quantizer: QuantizerLike, rounding: Rounding | None) -> Quantizer:
    """Return a quantizer that neither clips nor flushes a moment, whatever the gradients' size."""
    resolved = override_rounding(quantizer, rounding)
    format, scaling = resolved.format, resolved.scaling
    check_not_calibrated(resolved, "a moment")
    if format.min > 0:
        raise ValueError(
            f"a moment starts at zero; got {resolved.name}, whose values are all positive: use a "
            "signed format, as in 'mxfp8'"
        )
    low, high = get_amax_range(resolved)
    follows_amax = low <= _MIN_AMAX and high >= _MAX_AMAX
    is_scalable = format.has_narrow_range and format.max >= 1
    is_narrow = format.max < _MIN_TENSOR_RANGE * format.smallest_subnormal
    needs_blocks = not follows_amax or (is_narrow and isinstance(scaling, PerTensor))
    if needs_blocks and is_scalable and isinstance(quantizer, str) and ":" not in quantizer:
        return replace(resolved, scaling=Blocks(32))
    if follows_amax:
        return resolved
    fix = f"'{format.name}:mx32' or '{format.name}:block32'" if is_scalable else "'mxfp8' or 'bf16'"
    raise ValueError(
        f"quantize_state: the range of `quantizer` must follow the moments; got {resolved.name}, "
        f"{'whose scales limit it to' if scaling else 'which has only'} the range from {low:.3g} "
        f"to {high:.3g}. A moment outside that changes the step size: use {fix}"
    )


def _run_with_packed_moments(
    update: Callable[[list[Array]], tuple[PyTree, PyTree]],
    leaves: list[PyTree],
    quantizer: Quantizer,
    seed_array: Array,
) -> tuple[PyTree, PyTree]:
    """Return the state and the updates from `update(leaves)`, which sees unpacked leaves."""
    leaf_types = [jax.eval_shape(_unpack_moment, x) if is_quantized(x) else x for x in leaves]
    jaxpr, output_types = jax.make_jaxpr(update, return_shape=True)(leaf_types)
    if len(jax.tree.leaves(output_types[0])) != len(leaves):
        raise ValueError("quantize_state needs an optimizer whose state keeps its structure")
    indices = [i for i, leaf in enumerate(leaves) if is_quantized(leaf)]
    usages = infer_usages(jaxpr)
    if any(usages[index] == Usage.SUBTRAHEND for index in indices):
        raise ValueError(
            "the optimizer divides by one moment minus the square of another, as centered RMSProp "
            "does, or by another difference, as L-BFGS does. Rounding can make that negative, so "
            "those moments cannot be packed: omit quantize_state. For RMSProp, pass "
            "centered=False, or use optax.adabelief, which stores the variance itself"
        )
    if clips_negative_values(quantizer):
        # By induction: if no moment is negative before a step, none may be after it.
        assumptions = [is_quantized(leaf) or not np.shape(leaf) for leaf in leaves]
        is_nonnegative = infer_nonnegative_outputs(jaxpr, assumptions)
        for index, (key_path, _) in enumerate(jax.tree.leaves_with_path(output_types[0])):
            if index in indices and not is_nonnegative[index]:
                check_signed(quantizer, f"the moment {format_path(key_path)!r}")

    def update_moments(moments: list[QuantizedArray]) -> tuple[list[QuantizedArray], PyTree]:
        values = dict(zip(indices, map(_unpack_moment, moments), strict=True))
        outputs = evaluate_jaxpr(jaxpr, [values.get(i, leaf) for i, leaf in enumerate(leaves)])
        moments = [
            _pack_moment(outputs[i], quantizer, seed_array, i, bool(usages[i] & ANY_DIVISOR))
            for i in indices
        ]
        other_leaves = {i: outputs[i] for i in range(len(leaves)) if i not in values}
        return moments, (outputs[len(leaves) :], other_leaves)

    moments, (updates, other_leaves) = backends.run_state_update(
        update_moments, [leaves[i] for i in indices]
    )
    new_leaves = other_leaves | dict(zip(indices, moments, strict=True))
    outputs = [*(new_leaves[index] for index in range(len(leaves))), *updates]
    return jax.tree.unflatten(jax.tree.structure(output_types), outputs)


@jax.jit(static_argnames=("quantizer", "is_divisor"))
def _pack_moment(
    moment: Array, quantizer: Quantizer, seed_array: Array, leaf_index: int, is_divisor: bool
) -> QuantizedArray:
    """Quantize along the last axis, or along the longest if the last is short."""
    axis = moment.ndim - 1 if moment.shape[-1] >= _MIN_ROW_LENGTH else int(np.argmax(moment.shape))
    if moment.dtype != jnp.float32:
        moment = round_to_float32(
            moment, quantizer.scaling.input_rounding if quantizer.scaling else "nearest_even"
        )

    def compute_packed(moment: Array, seed_array: Array) -> QuantizedArray:
        seed = derive_leaf_seed(seed_array, leaf_index)
        # The lower bound lets the next step unpack the moment with native arithmetic.
        scaled = run_pipeline(
            moment,
            quantizer,
            axis,
            seed,
            RangePolicy.LOWER_BOUNDED,
            Output.CODES,
            prevents_underflow=is_divisor,
        )
        return pack_scaled_array(scaled, moment, quantizer, axis)

    return backends.materialize(
        lambda: run_with_sharding(get_sharding(moment), compute_packed, moment, seed_array)
    )


@jax.jit
def _unpack_moment(moment: QuantizedArray) -> Array:
    check_fields(moment)
    return unpack_values(moment, np.dtype(np.float32), RangePolicy.NATIVE)
