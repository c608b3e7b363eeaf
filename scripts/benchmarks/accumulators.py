"""Emulated accumulators, against a float32 matmul and, if it is installed, APyTypes."""

import functools
import operator
import sys
from collections.abc import Iterator
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import numpy as np

import jfloat as jf
from benchmarks.timing import Comparison, Job, check_results_match, jit_job, time_jobs
from benchmarks.workloads import KEY, TRANSFORMERS

HAS_APYTYPES = find_spec("apytypes") is not None
if HAS_APYTYPES:
    lazy import apytypes

H100_FP8_MAX_RATIO = 15
ACCUMULATORS_AND_FORMATS = [
    ("h100", "e4m3"),
    ("h100:promote128", "e4m3"),
    ("h100", "bf16"),
    ("v100", "fp16"),
    ("aether", "af8"),
    ("fp16", "e4m3"),
    ("fp16:pairwise", "e4m3"),
    ("exact", "e4m3"),
    ("fp16:stochastic", "e4m3"),
    ("bf16", "fp32"),
    ("exact", "fp32"),
]


def _generate_operands(m: int, k: int, n: int) -> list[jax.Array]:
    shapes = (m, k), (k, n)
    return [jax.random.normal(jax.random.key(i), shape) for i, shape in enumerate(shapes)]


def _create_mma_job(name: str, format: str, a: jax.Array, b: jax.Array) -> Job:
    mma = functools.partial(jf.as_accumulator(name).mma, formats=(format, format), key=KEY)
    return jit_job(mma, a, b)


def _compare_with_float32() -> Iterator[Comparison]:
    for shape, cases in [
        ((512,) * 3, ACCUMULATORS_AND_FORMATS),
        ((96, 200, 300), ACCUMULATORS_AND_FORMATS[:1]),
        ((1000, 2048, 768), ACCUMULATORS_AND_FORMATS[:1]),
    ]:
        a, b = _generate_operands(*shape)
        for name, format in cases:
            seconds = time_jobs(
                {
                    "jfloat": _create_mma_job(name, format, a, b),
                    "float32": jit_job(jnp.matmul, a, b),
                },
                5,
            )
            max_ratio = H100_FP8_MAX_RATIO if name.startswith("h100") and format == "e4m3" else None
            label = f"{name} {format}, {'x'.join(map(str, shape))}"
            yield Comparison(
                label, "float32", seconds["jfloat"], seconds["float32"], max_ratio=max_ratio
            )


def _compare_with_apytypes() -> Iterator[Comparison]:
    """APyTypes rounds each product before adding it, so these operands have exact products."""
    for size, (name, exponent_bits, mantissa_bits) in [
        (64, ("fp16", 5, 10)),
        (256, ("bf16", 8, 7)),
    ]:
        a, b = (jf.round(x, "e4m3") for x in _generate_operands(size, size, size))
        apy_operands = [
            apytypes.APyFloatArray.from_float(np.float64(x), exponent_bits, mantissa_bits)
            for x in (a, b)
        ]
        jobs = {
            "jfloat": _create_mma_job(name, "e4m3", a, b),
            "APyTypes": functools.partial(operator.matmul, *apy_operands),
        }
        seconds = time_jobs(check_results_match(jobs), 5)
        yield Comparison(
            f"{name} e4m3, {size}x{size}x{size}",
            "APyTypes",
            seconds["jfloat"],
            seconds["APyTypes"],
            min_speedup=2,
        )


def _compare_steps() -> Iterator[Comparison]:
    workload = TRANSFORMERS[0]
    stock = workload.compile_step(workload.module)
    for recipe, name in [("fp8", "h100"), ("fp8_blockwise", "h100"), ("af8", "aether")]:
        step = workload.compile_step(
            workload.apply_recipe(jf.as_recipe(recipe).replace(accumulator=name))
        )
        seconds = time_jobs({"jfloat": step.job, "stock": stock.job}, 7, sample_seconds=0.1)
        max_ratio = H100_FP8_MAX_RATIO if name == "h100" else None
        yield Comparison(
            f"step {recipe}, {name}",
            "stock float32",
            seconds["jfloat"],
            seconds["stock"],
            max_ratio=max_ratio,
        )
        yield Comparison(
            "compile that", "stock float32", step.compile_seconds, stock.compile_seconds
        )


def benchmark_accumulators() -> Iterator[Comparison]:
    yield from _compare_with_float32()
    if HAS_APYTYPES:
        yield from _compare_with_apytypes()
    else:
        print("Skipping APyTypes, which is not installed.", file=sys.stderr)
    yield from _compare_steps()
