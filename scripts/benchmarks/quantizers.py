"""Quantizers, against qwix and, if they are installed, torchao and bitsandbytes.

The peers' scale rules differ from jfloat's in some cases, so the results are not compared here.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import numpy as np
import qwix
from jax import Array

import jfloat as jf
from benchmarks.timing import Comparison, Jobs, double_values, jit_job, time_jobs

# qwix's qtype and block size for each quantizer.
QWIX_TYPES = {
    "e4m3": (jnp.float8_e4m3fn, None),
    "mxfp8": ("mxfp8", 32),
    "mxfp4": ("mxfp4", 32),
    "nvfp4": ("nvfp4", 16),
    "nf4": ("nf4", 64),
}
SHAPES = ((1024, 1024), (192, 576), (5760, 2880))
HAS_TORCH = all(map(find_spec, ("torch", "torchao", "bitsandbytes")))
if HAS_TORCH:
    lazy import torch
    lazy from bitsandbytes.functional import dequantize_4bit, quantize_4bit
    lazy from torchao.prototype.mx_formats.mx_tensor import MXTensor
    lazy from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
    lazy from torchao.quantization import Float8Tensor, PerTensor


def quantize_with_qwix(x: Array, name: str, axis: int) -> qwix.QArray:
    """Quantize a matrix as the jfloat quantizer `name` does along `axis`."""
    qtype, block_size = QWIX_TYPES[name]
    axes = {"channelwise_axes": [1 - axis], "tiled_axes": {axis: block_size}} if block_size else {}
    return qwix.quantize(x, qtype, **axes)


def benchmark_quantizers() -> Iterator[Comparison]:
    if not HAS_TORCH:
        print("Skipping torchao and bitsandbytes: install the extra bench-torch.", file=sys.stderr)
    for shape in SHAPES:
        x = jax.random.normal(jax.random.key(0), shape)
        for name in QWIX_TYPES:
            for axis in (1, 0):
                yield from _compare_quantizer(x, name, axis)
        job = jit_job(jf.dequantize, jf.quantize(x, "mxfp4"))
        seconds = time_jobs({"jfloat": job, "x * 2": jit_job(double_values, x)}, 7)
        yield Comparison(
            "dequantize mxfp4 {}x{}, 1".format(*shape), "x * 2", seconds["jfloat"], seconds["x * 2"]
        )
    x = jax.random.normal(jax.random.key(0), SHAPES[0])
    fake_quantize = partial(jf.fake_quantize, quantizer="mxfp4")
    seconds = time_jobs(
        {"padded": jit_job(fake_quantize, x[:, :1000]), "aligned": jit_job(fake_quantize, x)}
    )
    yield Comparison(
        "fake_quantize mxfp4, rows of 1000", "rows of 1024", seconds["padded"], seconds["aligned"]
    )


def _compare_quantizer(x: Array, name: str, axis: int) -> Iterator[Comparison]:
    qwix_quantize = partial(quantize_with_qwix, name=name, axis=axis)
    jfloat_quantize = partial(jf.quantize, quantizer=name, axis=axis)
    jobs = {
        "fake_quantize": {
            "jfloat": jit_job(partial(jf.fake_quantize, quantizer=name, axis=axis), x),
            "qwix": jit_job(lambda x: qwix.dequantize(qwix_quantize(x)), x),
        },
        "quantize": {"jfloat": jit_job(jfloat_quantize, x), "qwix": jit_job(qwix_quantize, x)},
        "dequantize": {
            "jfloat": jit_job(jf.dequantize, jfloat_quantize(x)),
            "qwix": jit_job(qwix.dequantize, qwix_quantize(x)),
        },
    }
    rounds = 11 if x.size <= 2**20 else 3
    torch_jobs = _create_torch_jobs(np.array(x), name, axis) if HAS_TORCH else {}
    for function_name, jax_jobs in jobs.items():
        # torch is timed separately, because its threads keep spinning after a call.
        seconds = time_jobs(torch_jobs.get(function_name, {}), 3) | time_jobs(jax_jobs, rounds)
        fastest_peer = min(seconds.keys() - {"jfloat"}, key=seconds.__getitem__)
        label = f"{function_name} {name} {x.shape[0]}x{x.shape[1]}, {axis}"
        yield Comparison(
            label,
            fastest_peer,
            seconds["jfloat"],
            seconds[fastest_peer],
            min_speedup=4 if function_name == "fake_quantize" else 2,
        )


def _create_torch_jobs(numpy_x: np.ndarray, name: str, axis: int) -> dict[str, Jobs]:
    # These peers have blocks only along the last axis. Transposing a result back is free.
    x, (peer, pack, unpack) = torch.from_numpy(numpy_x), _get_torch_peer(name)
    pack_along_axis = pack if axis == 1 or name == "e4m3" else lambda x: pack(x.t().contiguous())
    jobs: dict[str, Jobs] = {}
    for function_name, function, argument in (
        ("quantize", pack_along_axis, x),
        ("dequantize", unpack, pack_along_axis(x)),
    ):
        jobs[function_name] = {peer: partial(function, argument)}
        # Inductor has no E8M0 on a CPU, and bitsandbytes is not meant to be compiled.
        if not name.startswith(("mx", "nf")):
            torch.compiler.reset()
            jobs[function_name][f"{peer}, compiled"] = partial(torch.compile(function), argument)
    return jobs


def _get_torch_peer(name: str) -> tuple[str, Callable[..., object], Callable[..., object]]:
    """Return the name of the peer for the quantizer `name`, and its pack and unpack functions."""
    if name == "nf4":
        pack = partial(quantize_4bit, blocksize=64, quant_type="nf4")
        return "bitsandbytes", pack, lambda pair: dequantize_4bit(*pair)

    def pack_nvfp4(x: torch.Tensor) -> NVFP4Tensor:
        return NVFP4Tensor.to_nvfp4(x, per_tensor_scale=per_tensor_amax_to_scale(x.abs().max()))

    packers = {
        "e4m3": partial(Float8Tensor.from_hp, granularity=PerTensor()),
        "mxfp8": partial(MXTensor.to_mx, elem_dtype=torch.float8_e4m3fn),
        "mxfp4": partial(MXTensor.to_mx, elem_dtype=torch.float4_e2m1fn_x2),
        "nvfp4": pack_nvfp4,
    }
    return "torchao", packers[name], lambda packed: packed.dequantize(torch.float32)
