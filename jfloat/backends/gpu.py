"""NVIDIA GPUs. Each function overrides its namesake in `xla`."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jfloat import float32 as f32

_MAX = np.finfo(np.float32).max


def multiply_exactly(a: Array, b: Array, exponent: Array | None = None) -> Array:
    """The hardware's multiplication keeps subnormals, so only overflow needs handling."""
    if exponent is not None:
        # The exponent may exceed 127, so it is applied in two halves.
        half = exponent >> 1
        a = multiply_exactly(multiply_exactly(a, f32.exp2(half)), f32.exp2(exponent - half))
    product = a * b
    return jnp.where(jnp.isfinite(a) & jnp.isfinite(b), jnp.clip(product, -_MAX, _MAX), product)
