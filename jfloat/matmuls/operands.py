"""The two steps of every quantized matmul: `quantize_operand`, and then `scaled_matmul`."""

import functools
from dataclasses import replace
from typing import NamedTuple, NoReturn

import jax
from jax import Array

from jfloat import backends, float32 as f32
from jfloat.backends import COLUMNS, ROWS, MatmulAxes
from jfloat.matmuls.accumulation import accumulate_matmul
from jfloat.matmuls.config import MatmulAuxInputs, MatmulConfig, derive_seed
from jfloat.matmuls.hadamard import apply_hadamard
from jfloat.matmuls.lazy_weight import LazyWeight, MatmulInput, dequantize_if_lazy
from jfloat.matmuls.recipe import TENSORS, get_tensor
from jfloat.quantization import (
    Delayed,
    Output,
    OverflowPolicy,
    Quantizer,
    RangePolicy,
    run_pipeline,
)
from jfloat.rounding import Seed
from jfloat.scaled_array import ScaledArray
from jfloat.sharding import is_partitioned

CONTRACTING_AXES = frozendict(
    activation=COLUMNS,
    weight=ROWS,
    dgrad_gradient=COLUMNS,
    dgrad_weight=COLUMNS,
    wgrad_activation=ROWS,
    wgrad_gradient=ROWS,
)
"""The axis (-2 or -1) that each matmul contracts, for x [M, K], W [K, N] and dy [M, N]."""

type Operand = ScaledArray | LazyWeight
"""A quantized operand. A packed weight that the recipe does not quantize again stays lazy."""


class PipelineInputs(NamedTuple):
    """The arrays that the pipeline takes for one operand."""

    x: Array
    seed: Seed | None
    delayed_amax: Array | None


def quantize_operand(
    config: MatmulConfig,
    operand: str,
    x: MatmulInput,
    aux: MatmulAuxInputs,
    is_residual: bool = False,
    axis: int | None = None,
) -> Operand:
    """Quantize `x` as the recipe's `operand`, such as "activation" or "wgrad_gradient".

    Args:
        is_residual: whether the result is saved for the backward pass, and so must be small.
        axis: the contracting axis, if `x` is transposed from that of `CONTRACTING_AXES`.
    """
    axis = CONTRACTING_AXES[operand] if axis is None else axis
    quantizer = config.recipe.operands[operand]
    if isinstance(x, LazyWeight) and quantizer is None and not config.recipe.uses_hadamard(operand):
        return x
    inputs = prepare_operand(config, operand, dequantize_if_lazy(x), axis, aux)
    if quantizer is None:
        return ScaledArray(inputs.x)
    config.recipe.check_signed_operand(operand)
    overflow_policy = config.recipe.get_overflow_policy(operand)
    quantize = functools.partial(
        _run_operand_pipeline, quantizer, x.ndim + axis, overflow_policy, inputs=inputs
    )
    # An accumulator reads each element several times, so its operands are stored too.
    if not (is_residual or config.recipe.accumulator):
        return quantize(is_stored=False)
    if operand == "weight" and is_partitioned(inputs.x) and not config.recipe.accumulator:
        # XLA would all-gather the weight once for each pass that expands its codes.
        return backends.materialize(lambda: quantize(is_stored=False).expand())
    return backends.materialize(lambda: quantize(is_stored=True))


def prepare_operand(
    config: MatmulConfig, operand: str, x: Array, axis: int, aux: MatmulAuxInputs
) -> PipelineInputs:
    """Apply what the recipe does to `operand` before quantization, and look up its other inputs."""
    recipe, tensor, seed, delayed_amax = config.recipe, get_tensor(operand), None, None
    if recipe.uses_hadamard(operand):
        # The backward rule receives dy as float32, whatever dtype it has in the model.
        is_cotangent = tensor == "gradient" and config.gradient_matmul is None
        x = apply_hadamard(x, axis, config.result_dtype if is_cotangent else x.dtype)
    if (quantizer := recipe.operands[operand]) is None:
        return PipelineInputs(x, None, None)
    if quantizer.is_stochastic:
        seed = derive_seed(config, aux, operand, quantizer.format.name)
    if isinstance(quantizer.scaling, Delayed) and aux.delayed_amax is not None:
        delayed_amax = aux.delayed_amax[TENSORS.index(tensor)]
    return PipelineInputs(x, seed, delayed_amax)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2, 3))
@jax.jit(static_argnames=("quantizer", "axis", "overflow_policy", "is_stored"))
def _run_operand_pipeline(
    quantizer: Quantizer,
    axis: int,
    overflow_policy: OverflowPolicy,
    is_stored: bool,
    inputs: PipelineInputs,
) -> ScaledArray:
    # A stored operand takes a byte for each element, provided that a code or a scale can be NaN.
    can_encode = quantizer.format.bits <= 8 and (quantizer.scaling or quantizer.format.has_nan)
    output = Output.CODES if is_stored and can_encode else Output.ELEMENTS
    x, seed, delayed_amax = inputs
    result = run_pipeline(
        x,
        quantizer,
        axis,
        seed,
        RangePolicy.NORMALIZED,
        output,
        amax_override=delayed_amax,
        overflow_policy=overflow_policy,
    )
    if not is_stored:
        return result
    narrow = functools.partial(f32.to_dtype, dtype=result.compute_dtype)
    elements = result.elements if result.is_encoded else narrow(result.elements)
    return replace(result, elements=elements, scales=jax.tree.map(narrow, result.scales))


@_run_operand_pipeline.defjvp
def _reject_second_derivative(*args: object) -> NoReturn:
    # JAX would otherwise differentiate the bit manipulation to zero, with no error.
    raise NotImplementedError(
        "a quantized matmul in a function with a custom derivative has reverse-mode first "
        "derivatives only: remove the custom rule, or give its matmuls the rule None"
    )


def scaled_matmul(
    config: MatmulConfig,
    matmul: str,
    lhs: Operand,
    rhs: Operand,
    axes: MatmulAxes,
    aux: MatmulAuxInputs,
) -> Array:
    """Multiply two quantized operands as "forward", "dgrad" or "wgrad". The result is float32."""
    assert isinstance(lhs, ScaledArray)
    if isinstance(rhs, LazyWeight):
        rhs = rhs.to_operand(lhs.compute_dtype)
    if patches := config.get_implicit_patches(matmul):
        return backends.scaled_convolution(lhs, rhs, matmul, patches)
    if (accumulator := config.recipe.get_accumulator(matmul)) is None:
        return backends.scaled_matmul(lhs, rhs, axes, aux.group_sizes)
    config.recipe.check_accumulator(matmul)
    seed = derive_seed(config, aux, matmul, accumulator.name) if accumulator.is_stochastic else None
    return accumulate_matmul(accumulator, lhs, rhs, axes, aux.group_sizes, seed)
