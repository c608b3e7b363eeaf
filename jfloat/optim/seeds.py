"""The seed in a transformation's state: an array of two uint32, which any checkpoint can store."""

import jax.numpy as jnp
from jax import Array

from jfloat.quantization import Quantizer
from jfloat.rounding import Seed, fold_in, require_seed


def create_seed_array(quantizer: Quantizer, key: Array | None, stream: int) -> Array:
    """Return the first seed. Transformations that share a key use different values of `stream`."""
    return jnp.stack(fold_in(require_seed(quantizer.rounding, key), -1 - stream))


def advance_seed_array(seed_array: Array) -> Array:
    """Return the seed of the next step."""
    return jnp.stack(derive_leaf_seed(seed_array, -1))


def derive_leaf_seed(seed_array: Array, leaf_index: Array | int) -> Seed:
    """Return the seed of one leaf in the current step."""
    return fold_in((seed_array[0], seed_array[1]), leaf_index + 1)
