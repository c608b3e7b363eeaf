"""The rounding key of each call of a transformed NNX module.

A JAX transformation can discard the update to the stream's count, and the call cannot detect that.
So the key also depends on a sample of the parameters and arguments, which differ between steps.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.errors import TraceContextError
from jax import Array, lax

from jfloat.pytrees import PyTree
from jfloat.rounding import fold_in
from jfloat.sharding import get_sharding, run_with_sharding

_SAMPLES_PER_AXIS = 8
_SAMPLED_PARAMETER_COUNT = 8  # Each adds kernels to a step, and a collective if it is sharded.


def draw_key(module: nnx.Module, arguments: PyTree) -> Array | None:
    """Return `None` if there is no key, so that only an operation that needs one raises."""
    stream = vars(module).get("rounding_stream")
    if stream is None:
        return None
    is_count_constant = not isinstance(stream.count.get_raw_value(), jax.core.Tracer)
    try:
        key = stream()
    except TraceContextError:  # A module that a jitted function closes over cannot be updated.
        return None
    # A count that is a constant of a traced function can never advance.
    if is_count_constant and isinstance(stream.count.get_raw_value(), jax.core.Tracer):
        return None
    parameters = [x for _, x in nnx.iter_graph(module, graph=True) if isinstance(x, nnx.Param)]
    stride = max(-(-len(parameters) // _SAMPLED_PARAMETER_COUNT), 1)
    arrays = filter(_can_sample, jax.tree.leaves((parameters[::-stride], arguments)))
    # Sampling a NumPy array here avoids copying all of it to the device.
    return _fold_in_arrays(key, [_sample_array(x) if type(x) is np.ndarray else x for x in arrays])


def _can_sample(x: object) -> bool:
    """Scalars are excluded, because a Python number is an array only under `jit`."""
    if not isinstance(x, Array | np.ndarray) or not x.ndim or not x.size:
        return False
    return any(jax.dtypes.issubdtype(x.dtype, kind) for kind in (np.floating, np.integer, np.bool))


def _sample_array(x: Any) -> Any:
    """Return a grid over the first and last axes. Edges are avoided, since padding is constant."""
    counts = [_SAMPLES_PER_AXIS if axis in (0, x.ndim - 1) else 1 for axis in range(x.ndim)]
    strides = [-(-length // count) for length, count in zip(x.shape, counts, strict=True)]
    return x[*(slice(stride // 2, None, stride) for stride in strides)]


def _sample_bits(x: Array) -> Array:
    sample = _sample_array(x).ravel()
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return sample.astype(jnp.uint32)
    # The low bits of a computed array depend on fusion, so they differ under `jit` and `remat`.
    rounded = lax.reduce_precision(sample.astype(jnp.float32), exponent_bits=8, mantissa_bits=7)
    return lax.bitcast_convert_type(rounded, jnp.uint32)


def _hash_array(index: int, x: Array) -> Array:
    def compute_hash(x: Array) -> Array:
        words = _sample_bits(x)
        hashes, _ = fold_in((words, jnp.uint32(index)), lax.iota(np.uint32, words.size))
        return hashes.sum(dtype=jnp.uint32)

    return run_with_sharding(get_sharding(x), compute_hash, x)


@jax.jit
def _fold_in_arrays(key: Array, arrays: list[Array]) -> Array:
    hashes = (_hash_array(index, x) for index, x in enumerate(lax.stop_gradient(arrays)))
    total = _sum_over_vmaps(sum(hashes, jnp.uint32(0)))
    # The devices of a `shard_map` need one key, to round a replicated weight in the same way.
    return jax.random.fold_in(key, lax.psum(total, jax.sharding.get_abstract_mesh().manual_axes))


@jax.custom_batching.custom_vmap
def _sum_over_vmaps(word: Array) -> Array:
    """With a key for each example, a weight that a `vmap` shares would be quantized for each."""
    return word


_sum_over_vmaps.def_vmap(lambda _, __, words: (_sum_over_vmaps(words.sum(dtype=jnp.uint32)), False))
