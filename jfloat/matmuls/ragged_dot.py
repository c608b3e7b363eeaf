"""`ragged_dot`: rows in groups of any sizes, each group with its own weight."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding

from jfloat.matmuls.config import MatmulAuxInputs, MatmulConfig
from jfloat.matmuls.hadamard import HADAMARD_SIZE
from jfloat.matmuls.lazy_weight import MatmulInput, dequantize_if_lazy
from jfloat.matmuls.quantized_matmul import quantized_matmul
from jfloat.matmuls.recipe import Recipe, get_tensor
from jfloat.quantization import Blocks
from jfloat.sharding import run_with_sharding


@jax.jit(static_argnames=("config", "out_sharding"))
def jfloat_ragged_dot(
    x: MatmulInput,
    w: MatmulInput,
    aux: MatmulAuxInputs,
    config: MatmulConfig,
    out_sharding: NamedSharding | None,
) -> Array:
    """`lax.ragged_dot` of [M, K] by [groups, K, N] under a recipe.

    Each group is padded with zeros, so that no block or Hadamard transform mixes two groups' rows.
    """
    alignment = _get_row_alignment(config.recipe)

    def multiply(x: MatmulInput, w: MatmulInput, aux: MatmulAuxInputs) -> Array:
        assert aux.group_sizes is not None
        x, sizes = dequantize_if_lazy(x), aux.group_sizes.astype(jnp.int32)
        rows, padded_sizes = jnp.arange(len(x), dtype=jnp.int32), -(-sizes // alignment) * alignment
        padded_length = (len(x) + sizes.size * (alignment - 1)) // alignment * alignment
        group_ends = jnp.cumsum(sizes, dtype=jnp.int32)
        groups = jnp.searchsorted(group_ends, rows, "right", method="compare_all")
        offsets = jnp.cumsum(padded_sizes - sizes, dtype=jnp.int32) - (padded_sizes - sizes)
        # A row beyond the last group is dropped, so it affects no scale and its result is zero.
        indices = rows + offsets.at[groups].get(mode="fill", fill_value=padded_length)
        padded = jnp.zeros((padded_length, x.shape[1]), x.dtype).at[indices].set(x, mode="drop")
        padded_config = config._replace(padding_row_count=padded_length - len(x))
        y = quantized_matmul(padded_config, padded, w, aux._replace(group_sizes=padded_sizes))
        return y.at[indices].get(mode="fill", fill_value=0)

    return run_with_sharding(out_sharding, multiply, x, w, aux)


def _get_row_alignment(recipe: Recipe) -> int:
    """Return the least common multiple of every block's extent along the rows of x and dy."""
    lengths = [HADAMARD_SIZE] * recipe.hadamard
    for operand, quantizer in recipe.operands.items():
        tensor = get_tensor(operand)
        if quantizer and isinstance(quantizer.scaling, Blocks) and tensor != "weight":
            free_length, contracting_length = quantizer.scaling.tile_shape
            is_requantized = recipe.backward == "requantize" or tensor == "gradient"
            contracts_rows = operand.startswith("wgrad") and is_requantized
            lengths.append(contracting_length if contracts_rows else free_length)
    return math.lcm(*lengths)
