"""Time jfloat on a GPU, and compare the H100 tensor core model with the device's own matmuls.

Run it in an environment that has JAX's CUDA build: `python scripts/measure_gpu.py [GROUP...]`.
"""

import argparse
import functools
import importlib.util
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from jax import Array

import jfloat as jf

KEY = jax.random.key(0)
RECIPES = ("bf16", "af8", "fp8", "mxfp8", "mxfp4", "nvfp4", "int8:channel", "fp8_blockwise")
ROUND_COUNT = 5
CALLS_PER_ROUND = 10


class FeedForwardBlock(nn.Module):
    """RMSNorm, two projections around a GELU, and a residual, in bfloat16."""

    dot_general_cls: type[nn.Module] | None = None

    @nn.compact
    def __call__(self, x: Array) -> Array:
        dtypes = {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16}
        dense = functools.partial(
            nn.Dense, use_bias=False, dot_general_cls=self.dot_general_cls, **dtypes
        )
        hidden = nn.gelu(dense(4 * x.shape[-1])(nn.RMSNorm(**dtypes)(x)))
        return x + dense(x.shape[-1])(hidden)


def lower_gradient(model: nn.Module, x: Array, **kwargs: object) -> tuple:
    """Lower the gradient of a loss with respect to the variables and `x`."""

    def compute_loss(variables: dict, x: Array, key: Array, kwargs: dict) -> Array:
        y = model.apply(variables, x, rngs={"rounding": key}, **kwargs)
        return (y.astype(jnp.float32) ** 2).mean()

    return lower(jax.grad(compute_loss, (0, 1)), model.init(KEY, x), x, KEY, kwargs)


def lower(function: Callable[..., object], *args: object) -> tuple:
    """Return the lowered function and its arguments."""
    return jax.jit(function).lower(*args), args


def print_timings(title: str, jobs: dict[str, tuple]) -> None:
    """Compile `jobs`, time them in turns, and print each median relative to the first job's."""
    with ThreadPoolExecutor() as executor:
        executables = list(executor.map(lambda job: job[0].compile(), jobs.values()))
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(ROUND_COUNT + 1):
        for (name, (_, args)), executable in zip(jobs.items(), executables, strict=True):
            start = time.perf_counter()
            for _ in range(CALLS_PER_ROUND):
                result = executable(*args)
            jax.block_until_ready(result)
            seconds[name].append((time.perf_counter() - start) / CALLS_PER_ROUND)
    medians = [statistics.median(times[1:]) for times in seconds.values()]
    print(f"\n{title:<32}{'ms':>9}{'ratio':>8}{'scratch GB':>12}")
    for name, median, executable in zip(jobs, medians, executables, strict=True):
        scratch = executable.memory_analysis().temp_size_in_bytes / 1e9
        print(f"{name:<32}{1e3 * median:9.3f}{median / medians[0]:8.2f}{scratch:12.2f}", flush=True)


def measure_steps() -> None:
    """The gradient of a 2048 -> 8192 -> 2048 block on 16,384 tokens."""
    x, block = jax.random.normal(KEY, (16384, 2048), jnp.bfloat16), FeedForwardBlock()
    jobs = {"stock bfloat16": lower_gradient(block, x)}
    jobs |= {recipe: lower_gradient(jf.transform(block, recipe), x) for recipe in RECIPES}
    model = jf.transform(block, "fp8")
    monitor = jf.monitor(model, model.init(KEY, x), x)
    jobs["fp8 with a monitor"] = lower_gradient(model, x, rounding_monitor=monitor)
    jobs["Flax FP8"] = lower_gradient(FeedForwardBlock(nn.Fp8DirectDotGeneralOp), x)
    if importlib.util.find_spec("qwix"):
        jobs["qwix mxfp4"] = lower_gradient(quantize_with_qwix(block, "mxfp4", 32), x)
    print_timings("training step", jobs)


def quantize_with_qwix(model: nn.Module, qtype: str, tile_size: int) -> nn.Module:
    """Return `model` with all six operands of each matmul quantized by qwix."""
    qwix = importlib.import_module("qwix")
    jax.clear_caches()  # qwix patches JAX while it traces, which leaks through the caches.
    rule = qwix.QtRule(
        weight_qtype=qtype,
        act_qtype=qtype,
        bwd_qtype=qtype,
        tile_size=tile_size,
        bwd_weight_grad_tile_size=tile_size,
        additional_qt_config={"dlhs_tile_size": tile_size},
    )
    return qwix.quantize_model(model, qwix.QtProvider([rule]))


def measure_convolutions() -> None:
    """The gradient of one 3 x 3 convolution of 128 channels on 128 images of 56 x 56."""
    x = jax.random.normal(KEY, (128, 56, 56, 128), jnp.bfloat16)
    conv = nn.Conv(128, (3, 3), dtype=jnp.bfloat16, param_dtype=jnp.bfloat16)
    jobs = {"stock bfloat16": lower_gradient(conv, x)}
    jobs |= {recipe: lower_gradient(jf.transform(conv, recipe), x) for recipe in ("fp8", "mxfp4")}
    print_timings("convolution", jobs)


def measure_quantizers() -> None:
    """Casts and quantizers on 16,384 x 8192 float32 values."""
    x = jax.random.normal(KEY, (16384, 8192))
    jobs = {
        "x * 2": lower(lambda x: x * 2, x),
        "round e4m3": lower(lambda x: jf.round(x, "e4m3"), x),
    }
    for name in ("e4m3", "mxfp4", "nvfp4", "nf4"):
        for function in (jf.fake_quantize, jf.quantize):
            jobs[f"{function.__name__} {name}"] = lower(
                functools.partial(function, quantizer=name), x
            )
        jobs[f"dequantize {name}"] = lower(jf.dequantize, jf.quantize(x, name))
    print_timings("quantizer", jobs)


def measure_optimizers() -> None:
    """AdamW's update of eight 4096 x 4096 parameters."""
    params = list(jax.random.normal(KEY, (8, 4096, 4096)))
    optimizers = {"float32 moments": optax.adamw(1e-3)}
    for name in ("e4m3", "mxfp8"):
        optimizers[f"{name} moments"] = jf.optim.quantize_state(optax.adamw(1e-3), name, key=KEY)
    jobs = {
        n: lower(o.update, params, jax.jit(o.init)(params), params) for n, o in optimizers.items()
    }
    print_timings("optimizer", jobs)


def compare_tensor_cores() -> None:
    """The fraction of the device's 256 x 256 sums that equal the model's, bit for bit."""
    cases = [
        (jnp.bfloat16, "default", "h100"),
        (jnp.float8_e4m3fn, "default", "h100"),
        (jnp.float8_e4m3fn, "highest", "h100:promote128"),
    ]
    lengths = (32, 256, 1024, 4096, 16384)
    print(f"\n{'equal sums, for K of':<40}", *(f"{length:>7}" for length in lengths))
    for dtype, precision, accumulator in cases:
        fractions = []
        for length in lengths:
            a, b = jax.random.normal(KEY, (2, 256, length)).astype(dtype)
            dot = functools.partial(
                jnp.dot, precision=precision, preferred_element_type=jnp.float32
            )
            actual = jax.jit(lambda a, b, dot=dot: dot(a, b.T))(a, b)
            expected = jf.as_accumulator(accumulator).mma(a, b.T, formats=(dtype, dtype))
            fractions.append(np.mean(np.asarray(actual) == np.asarray(expected)))
        name = f"{jf.as_format(dtype).name}, {precision} precision, {accumulator}"
        print(f"{name:<40}", *(f"{fraction:7.1%}" for fraction in fractions), flush=True)


GROUPS = {
    "steps": measure_steps,
    "convolutions": measure_convolutions,
    "quantizers": measure_quantizers,
    "optimizers": measure_optimizers,
    "tensor-cores": compare_tensor_cores,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "groups", nargs="*", choices=GROUPS, metavar="GROUP", help=", ".join(GROUPS)
    )
    groups = parser.parse_args().groups or GROUPS
    if (device := jax.devices()[0]).platform != "gpu":
        parser.error(f"JAX's default device must be a GPU; got {device}: install 'jax[cuda13]'")
    print(f"{device.device_kind}, JAX {jax.__version__}")
    for group in groups:
        GROUPS[group]()
