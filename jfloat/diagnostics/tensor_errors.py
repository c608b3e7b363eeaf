"""`error_stats`: the quantization error of a tensor or a tree."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jfloat.pytrees import PyTree
from jfloat.quantization import (
    ErrorStats,
    Quantizer,
    as_quantizer,
    compare_with_quantized,
    is_quantized,
    quantize,
)


def error_stats(
    x: PyTree, quantized: PyTree, *, axis: int = -1, key: Array | None = None
) -> ErrorStats:
    """Measure the error of quantizing an array, or all the float arrays of a tree together.

    Args:
        x: an array or a tree.
        quantized: a quantizer or its name, to apply to `x`. Or the result of quantizing `x`: a
            `QuantizedArray`, or a tree like `x` of which only the `QuantizedArray`s are measured.
        axis, key: with a quantizer, as in `quantize`. In a tree, vectors use their only axis.

    Returns:
        An `ErrorStats` of Python numbers, so this function cannot run under `jit`.

    Example:
        >>> stats = jf.error_stats([0.125, 1.0, 2.0, 8.0], "e2m1:unscaled")
        >>> round(stats.sqnr, 1), stats.underflow, stats.saturated
        (12.4, 0.25, 0.25)
    """
    if isinstance(x, list) and all(isinstance(leaf, int | float) for leaf in jax.tree.leaves(x)):
        x = np.asarray(x, np.float64)
    is_quantizer = isinstance(quantized, str | Quantizer)
    if not is_quantizer and any(
        map(is_quantized, jax.tree.leaves(quantized, is_leaf=is_quantized))
    ):
        leaf_stats = jax.tree.map(
            lambda packed, original: (
                compare_with_quantized(original, packed) if is_quantized(packed) else None
            ),
            quantized,
            x,
            is_leaf=is_quantized,
        )
        return sum(jax.tree.leaves(leaf_stats), ErrorStats())

    if isinstance(quantized, Array | np.ndarray):
        raise TypeError(
            "quantized must be a quantizer or a result of jfloat.quantize; got an array of values"
        )
    quantizer, leaves = as_quantizer(quantized), jax.tree.leaves(x, is_leaf=is_quantized)
    if len(leaves) == 1:
        return compare_with_quantized(leaves[0], quantize(leaves[0], quantizer, axis=axis, key=key))
    floats = [
        leaf for leaf in leaves if jnp.issubdtype(getattr(leaf, "dtype", type(leaf)), jnp.floating)
    ]
    if not floats:
        raise ValueError("x must have at least one float array to measure; got a tree with none")
    total = ErrorStats()
    for index, leaf in enumerate(floats):
        leaf_key = None if key is None else jax.random.fold_in(key, index)
        leaf_axis = axis if len(getattr(leaf, "shape", ())) > 1 else -1
        total += compare_with_quantized(
            leaf, quantize(leaf, quantizer, axis=leaf_axis, key=leaf_key)
        )
    return total
