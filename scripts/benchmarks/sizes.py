"""The six array functions from 10^2 to 10^8 elements, in both dtypes, on aligned and odd shapes.

Each call is timed both eagerly and under `jit`, against the fastest jitted peer and `x * 2`.
"""

from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import qwix
from jax import Array
from jax.typing import DTypeLike

import jfloat as jf
from benchmarks.timing import Comparison, Jobs, double_values, jit_job, time_jobs

E4M3, BLOCK_SIZE = jnp.float8_e4m3fn, 32
SHAPES = (4, 32), (96, 96), (1024, 1024), (12_800, 8192)
ODD_SHAPES = (1001, 999), (1_000_003,)


def benchmark_sizes() -> Iterator[Comparison]:
    for shape in (*SHAPES, *ODD_SHAPES):
        for dtype in np.dtype(jnp.float32), np.dtype(jnp.bfloat16):
            x = jax.random.normal(jax.random.key(0), shape, dtype)
            label = f"{'x'.join(map(str, shape))} {dtype}"
            yield from _compare_casts(x, label)
            for axis in range(x.ndim) if shape[0] >= BLOCK_SIZE else [1]:
                yield from _compare_quantizers(x, axis, f"{label}, {axis}")


def _compare_function(
    label: str,
    x: Array,
    function: Callable[..., object],
    argument: object,
    peers: Jobs,
    min_speedup: float,
) -> Iterator[Comparison]:
    jobs = {
        "jit": jit_job(function, argument),
        "eager": partial(function, argument),
        "x * 2": jit_job(double_values, x),
        **peers,
    }
    seconds = time_jobs(jobs, rounds=7 if x.size < 10**7 else 1, sample_seconds=0.01)
    peer = min(peers, key=seconds.__getitem__)
    yield Comparison(label, peer, seconds["jit"], seconds[peer], min_speedup=min_speedup)
    yield Comparison(f"{label}, eager", "jitted x * 2", seconds["eager"], seconds["x * 2"])


def _compare_casts(x: Array, label: str) -> Iterator[Comparison]:
    numpy_x, codes = np.asarray(x), jf.encode(x, "e4m3")
    casts = {
        "round": (partial(jf.round, format="e4m3"), x, numpy_x, [E4M3, x.dtype], 3),
        "encode": (partial(jf.encode, format="e4m3"), x, numpy_x, [E4M3], 2),
        "decode": (
            partial(jf.decode, format="e4m3", dtype=x.dtype),
            codes,
            np.asarray(codes).view(E4M3),
            [x.dtype],
            2,
        ),
    }
    for name, (function, argument, peer_input, dtypes, min_speedup) in casts.items():
        peers = {"XLA's cast": jit_job(partial(_cast_through, dtypes), jnp.asarray(peer_input))}
        if x.size < 10**5:  # NumPy is never faster on larger arrays.
            peers["ml_dtypes"] = partial(_cast_through, dtypes, peer_input)
        yield from _compare_function(
            f"{name} e4m3 {label}", x, function, argument, peers, min_speedup
        )


def _cast_through(dtypes: list[DTypeLike], x: Array | np.ndarray) -> Array | np.ndarray:
    return _cast_through(dtypes[1:], x.astype(dtypes[0])) if dtypes else x


def _compare_quantizers(x: Array, axis: int, label: str) -> Iterator[Comparison]:
    def quantize_with_qwix(x: Array) -> qwix.QArray:
        """Pad first, because qwix accepts only whole blocks."""
        padding = [
            (0, -length % BLOCK_SIZE * (index == axis)) for index, length in enumerate(x.shape)
        ]
        other_axes = [index for index in range(x.ndim) if index != axis]
        axes = {"channelwise_axes": other_axes, "tiled_axes": {axis: BLOCK_SIZE}}
        return qwix.quantize(jnp.pad(x, padding), "mxfp4", **axes)

    def dequantize_with_qwix(packed: qwix.QArray) -> Array:
        return jax.lax.slice_in_dim(qwix.dequantize(packed), 0, x.shape[axis], axis=axis)

    quantize = partial(jf.quantize, quantizer="mxfp4", axis=axis)
    jobs = {
        "fake_quantize": (
            (partial(jf.fake_quantize, quantizer="mxfp4", axis=axis), x),
            jit_job(lambda x: dequantize_with_qwix(quantize_with_qwix(x)), x),
        ),
        "quantize": ((quantize, x), jit_job(quantize_with_qwix, x)),
        "dequantize": (
            (jf.dequantize, quantize(x)),
            jit_job(dequantize_with_qwix, jit_job(quantize_with_qwix, x)()),
        ),
    }
    for name, ((function, argument), peer) in jobs.items():
        min_speedup = 4 if name == "fake_quantize" else 2
        yield from _compare_function(
            f"{name} mxfp4 {label}", x, function, argument, {"qwix": peer}, min_speedup
        )
