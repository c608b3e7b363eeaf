"""NVIDIA's random Hadamard transform, which spreads an outlier over 16 tokens."""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jfloat.pytrees import promote_to_float32
from jfloat.tiling import split_axis

HADAMARD_SIZE = 16
_SIGNS = np.array([1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1])
_SYLVESTER_MATRIX = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 4)
_MATRIX = _SIGNS[:, None] * _SYLVESTER_MATRIX / math.sqrt(HADAMARD_SIZE)


def apply_hadamard(x: Array, axis: int, model_dtype: np.dtype) -> Array:
    """Transform `axis`, padded to a multiple of 16. That preserves dot products along it.

    Args:
        model_dtype: the dtype of `x` in the model. If it is bfloat16, the float32 sums are rounded
            to it, as in Transformer Engine, whose kernels take no other.
    """
    axis %= x.ndim
    chunks = split_axis(promote_to_float32(x), axis, HADAMARD_SIZE)
    rows = chunks.reshape(*chunks.shape[: axis + 2], math.prod(x.shape[axis + 1 :]))
    matrix = _MATRIX.astype(rows.dtype)
    result = jnp.einsum("ij,...ik->...jk", matrix, rows, precision=lax.Precision.HIGHEST)
    if model_dtype == jnp.bfloat16:
        result = result.astype(model_dtype)
    return result.reshape(*x.shape[:axis], chunks.shape[axis] * HADAMARD_SIZE, *x.shape[axis + 1 :])
