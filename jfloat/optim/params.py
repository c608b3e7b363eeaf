"""`round_params`: parameters that are always representable in a quantizer."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jfloat import cast, float32 as f32
from jfloat.formats import FP32
from jfloat.optim.seeds import advance_seed_array, create_seed_array, derive_leaf_seed
from jfloat.pytrees import (
    PyTree,
    format_path,
    infer_contracting_axis,
    is_float_array,
    promote_to_float32,
)
from jfloat.quantization import (
    Blocks,
    QuantizedArray,
    Quantizer,
    QuantizerLike,
    RangePolicy,
    compute_amax,
    compute_quantized_values,
    compute_scales,
    get_calibrated_amax,
    is_quantized,
    normalize_axis,
    override_rounding,
    split_into_tiles,
)
from jfloat.quantization.ranges import check_signed
from jfloat.rounding import Rounding, Seed, Stochastic, fold_in, generate_random_bits
from jfloat.sharding import get_sharding, run_with_sharding


class RoundParamsState(NamedTuple):
    """The state of `round_params`.

    Args:
        seed: two uint32 words, from which the next step's random bits are derived.

    Example:
        >>> jf.optim.round_params("bf16", key=jax.random.key(0)).init({}).seed.shape
        (2,)
    """

    seed: Array


def round_params(
    quantizer: QuantizerLike,
    *,
    key: Array | None = None,
    rounding: Rounding | None = "stochastic",
    axis: int | None = None,
) -> optax.GradientTransformation:
    """Adjust each update so that the updated parameter is a value of `quantizer`.

    Args:
        quantizer: a `Quantizer` with a signed format, or its name. It applies to every float
            parameter.
        key: the JAX random key for stochastic rounding.
        rounding: the rounding to use instead of the quantizer's. `None` keeps the quantizer's.
        axis: the axis along which a matrix's blocks and channels run. The default is the
            contracting axis of a Flax `kernel`, and the last axis of any other parameter.

    Returns:
        A transformation that goes last in an `optax.chain`.

    Example:
        >>> rounder = jf.optim.round_params("e2m1:unscaled", rounding=None)
        >>> params = jnp.array([1.0, 2.0])
        >>> updates, _ = rounder.update(jnp.array([0.4, 0.4]), rounder.init(params), params)
        >>> (params + updates).tolist()
        [1.5, 2.0]
    """
    quantizer = override_rounding(quantizer, rounding)
    check_signed(quantizer, "an updated parameter")
    initial_seed = create_seed_array(quantizer, key, stream=0)

    def init(params: PyTree) -> RoundParamsState:
        for key_path, parameter in jax.tree.leaves_with_path(params, is_quantized):
            _check_parameter(format_path(key_path), parameter, quantizer)
        return RoundParamsState(jnp.copy(initial_seed))  # The caller may donate the state.

    def update(
        updates: PyTree, state: RoundParamsState, params: PyTree = None
    ) -> tuple[PyTree, RoundParamsState]:
        if params is None:
            raise ValueError("round_params needs the parameters: pass params to update")
        seeds = (derive_leaf_seed(state.seed, index) for index in itertools.count())

        def round_update(key_path: jax.tree_util.KeyPath, update: Array, parameter: Array) -> Array:
            if not is_float_array(parameter):
                return update
            _check_parameter(path := format_path(key_path), parameter, quantizer)
            leaf_axis = infer_contracting_axis(path, parameter.ndim) if axis is None else axis
            leaf_axis = normalize_axis(parameter.shape, leaf_axis if parameter.ndim > 1 else -1)
            # The update is float32, so that adding it to a narrower parameter is exact.
            parameter, update = promote_to_float32((parameter, update))
            return (
                _round_without_bias(parameter + update, quantizer, leaf_axis, next(seeds))
                - parameter
            )

        updates = jax.tree.map_with_path(round_update, updates, params)
        return updates, RoundParamsState(advance_seed_array(state.seed))

    return optax.GradientTransformation(init, update)


def _check_parameter(path: str, parameter: Array | QuantizedArray, quantizer: Quantizer) -> None:
    if is_quantized(parameter) or jnp.iscomplexobj(parameter):
        raise TypeError(
            f"round_params needs real arrays; got the packed or complex parameter {path!r}: "
            "exclude it from the optimizer"
        )
    if is_float_array(parameter) and quantizer.get_result_dtype(parameter.dtype) != parameter.dtype:
        raise ValueError(
            f"the parameter {path!r} is {parameter.dtype}, which does not represent every value of "
            f"{quantizer.name} and would round it again: keep it in float32, or use a quantizer "
            "with no scale or with power-of-two scales, such as 'mxfp8'"
        )


@jax.jit(static_argnames=("quantizer", "axis"))
def _round_without_bias(x: Array, quantizer: Quantizer, axis: int, seed: Seed) -> Array:
    """Return the values of `fake_quantize`, but unbiased even where a block's scale would clip."""

    def compute_values(x: Array, seed: Seed) -> Array:
        scaling = quantizer.scaling
        if quantizer.is_stochastic and isinstance(scaling, Blocks) and _can_clip(scaling):
            x = _round_clipped_elements(x, quantizer, scaling, axis, fold_in(seed, 0))
        return compute_quantized_values(x, quantizer, axis, fold_in(seed, 1))

    return run_with_sharding(get_sharding(x), compute_values, x, seed).astype(x.dtype)


def _can_clip(scaling: Blocks) -> bool:
    is_rounded_to_nearest = scaling.rule in ("nearest", "te") and scaling.scale_format != FP32
    return is_rounded_to_nearest or scaling.rule in ("floor", "even")


def _round_clipped_elements(
    x: Array, quantizer: Quantizer, scaling: Blocks, axis: int, seed: Seed
) -> Array:
    """Round each element beyond its block's range stochastically, to the limit or the next one.

    If it were clipped instead, a block's largest element could decrease but never increase.
    """
    format, policy = quantizer.format, RangePolicy.NATIVE
    tiles, tiling = split_into_tiles(x, scaling, axis)
    amax = compute_amax(tiles, tiling, quantizer, get_calibrated_amax(quantizer))
    tensor_scale = compute_scales(amax, quantizer, policy).tensor if scaling.tensor_scale else None
    ratio = f32.from_bits(amax.tile) / (1 if tensor_scale is None else tensor_scale)
    if scaling.rule in ("nearest", "te"):
        below, above = (
            cast.round(ratio / format.max, scaling.scale_format, rounding=mode)
            for mode in ("down", "up")
        )
        low, high = (
            format.max * policy.combine_scales(scale, tensor_scale) for scale in (below, above)
        )
        min_scale = 0 if scaling.rule == "te" else scaling.scale_format.smallest_normal
        has_gap = (below >= min_scale) & (below < above)
    else:
        binade = policy.combine_scales(
            f32.from_bits(f32.to_bits(ratio) & f32.EXPONENT_MASK), tensor_scale
        )
        max_significand, _ = f32.frexp(jnp.int32(f32.scalar_to_bits(format.max)))
        low, high, has_gap = binade * max_significand, binade * 2, binade > 0
    noise = generate_random_bits(Stochastic(), seed, tiling.shape)
    assert noise is not None
    uniform = (tiling.split(noise).astype(jnp.float32) + 0.5) / 2 ** Stochastic().width
    excess = jnp.abs(tiles) - low
    limit = jnp.copysign(jnp.where(excess > uniform * (high - low), high, low), tiles)
    rounded = jnp.where(has_gap & (excess > 0) & jnp.isfinite(high), limit, tiles)
    return tiling.merge(rounded).reshape(x.shape)
