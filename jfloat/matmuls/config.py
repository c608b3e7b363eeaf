"""What a quantized matmul takes besides its two tensors: a static part, and some arrays."""

from typing import NamedTuple

import numpy as np
from jax import Array, lax

from jfloat.backends import Patches
from jfloat.matmuls.recipe import TENSORS, Recipe, get_tensor
from jfloat.quantization import Quantizer
from jfloat.rounding import Seed, fold_in

# An index here selects a stream of random bits, so reordering them would change results.
_RANDOM_STREAMS = (
    *("activation", "weight", "wgrad_activation", "dgrad_weight", "dgrad_gradient"),
    *("wgrad_gradient", "forward", "dgrad", "wgrad"),
)


class MatmulConfig(NamedTuple):
    """The settings of a quantized matmul that are fixed when it is traced."""

    recipe: Recipe
    result_dtype: np.dtype
    is_weight_on_left: bool = False
    gradient_matmul: str | None = None
    """For a matmul in a custom derivative, "dgrad" or "wgrad". Its x is then the gradient."""
    varying_axes: tuple[tuple[str, ...], tuple[str, ...]] = ((), ())
    """The mesh axes of a `shard_map` over which x varies, and those over which W does."""
    padding_row_count: int = 0
    """The number of rows of x that are a ragged matmul's padding."""
    patches: Patches | None = None
    """For a convolution whose x is its input, because that quantizes as its patches would."""

    def get_implicit_patches(self, matmul: str) -> Patches | None:
        """Return `patches`, unless `matmul` is a wgrad that must quantize explicit patches."""
        recipe = self.recipe
        can_skip_patches = recipe.reuses_forward_operand("activation") or (
            is_position_independent(recipe.wgrad_activation) and not recipe.hadamard
        )
        return self.patches if matmul != "wgrad" or can_skip_patches else None

    def get_varying_axes(self, name: str) -> tuple[str, ...]:
        """Return the mesh axes over which the operand, or the matmul's result, `name` varies."""
        tensor, (x_axes, w_axes) = get_tensor(name), self.varying_axes
        if self.gradient_matmul is not None and tensor in TENSORS:
            return x_axes if tensor == "gradient" else w_axes
        if tensor in ("activation", "weight"):
            return x_axes if tensor == "activation" else w_axes
        return tuple(sorted({*x_axes, *w_axes}))


class Report(NamedTuple):
    """What a matmul observed in one backward pass. A field that was not requested is `None`."""

    pass_count: Array
    """1. If JAX sums equal reports over devices, it is their number, and if none ran it is 0."""
    amax: Array | None
    """For delayed scaling, the amax of each of `TENSORS`."""
    statistics: Array | None
    """For a monitor, the `OperandStatistics` vector of each of `OPERANDS`."""


class MatmulAuxInputs(NamedTuple):
    """The arrays that a quantized matmul may need besides its operands."""

    seed: Seed | None = None
    delayed_amax: Array | None = None
    """For each of `TENSORS`, the amax that sets its delayed scale."""
    probe: Report | None = None
    """Zeros. Their gradient is the report, which is how it leaves the backward pass."""
    group_sizes: Array | None = None
    """For a ragged matmul, the number of rows of x that each weight of the stack multiplies."""


def derive_seed(config: MatmulConfig, aux: MatmulAuxInputs, name: str, format_name: str) -> Seed:
    """Return the seed of an operand or a matmul. It differs between devices where the data does."""
    if aux.seed is None:
        raise ValueError(
            f"stochastic rounding of {name} ({format_name}) needs a key: "
            "pass key= to matmul, rounding_key= to a transformed function, rngs={'rounding': key} "
            "to a Linen module's apply, or rngs= to transform with an NNX module. That module "
            "counts its keys in its state, so pass it as an argument to nnx.grad and nnx.jit "
            "instead of closing over it. Its submodules have no keys: to call them directly, "
            "transform the loss function instead"
        )
    seed, mesh_axes = fold_in(aux.seed, _RANDOM_STREAMS.index(name)), config.get_varying_axes(name)
    return fold_in(seed, lax.axis_index(mesh_axes)) if mesh_axes else seed


def is_position_independent(quantizer: Quantizer | None) -> bool:
    """Return whether equal elements of a tensor stay equal, and padding zeros stay zero."""
    if quantizer is None:
        return True
    return quantizer.format.has_zero and not (quantizer.is_stochastic or quantizer.scale_format)
