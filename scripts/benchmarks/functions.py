"""The other public functions, against a peer or, if none has one, an unquantized equivalent."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import qwix
from jax import Array, lax

import jfloat as jf
from benchmarks.casts import KEY, X
from benchmarks.quantizers import quantize_with_qwix
from benchmarks.timing import Comparison, Job, double_values, jit_job, time_jobs
from benchmarks.workloads import TRANSFORMERS
from jfloat.pytrees import PyTree


def _compare_jobs(
    label: str,
    jfloat_job: Job,
    reference_name: str,
    reference_job: Job,
    rounds: int = 7,
    min_speedup: float | None = None,
) -> Comparison:
    seconds = time_jobs({"jfloat": jfloat_job, "reference": reference_job}, rounds)
    return Comparison(label, reference_name, seconds["jfloat"], seconds["reference"], min_speedup)


def benchmark_functions() -> Iterator[Comparison]:
    yield from _compare_matmuls()
    yield from _compare_array_functions()
    yield from _compare_model_functions()
    # The device count must be set before JAX starts, so this needs another process.
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    output = subprocess.check_output([sys.executable, "-m", __name__], env=environment)
    yield Comparison("all_reduce e5m2, 2 CPU devices", "psum", *map(float, output.split()))


def _compare_matmuls() -> Iterator[Comparison]:
    dimension_numbers = ((1,), (0,)), ((), ())

    def run_qwix_matmul(name: str, x: Array, weight: Array | qwix.QArray) -> Array:
        if isinstance(weight, Array):
            weight = quantize_with_qwix(weight, name, axis=0)
        return qwix.dot_general(quantize_with_qwix(x, name, axis=1), weight, dimension_numbers)

    for row_count, name in (16, "mxfp4"), (1024, "mxfp4"), (16, "e4m3"), (1024, "e4m3"):
        x, qwix_matmul = X[:row_count], partial(run_qwix_matmul, name)
        yield _compare_jobs(
            f"matmul {name}, {row_count}x1024x1024",
            jit_job(partial(jf.matmul, recipe=name), x, X),
            "qwix",
            jit_job(qwix_matmul, x, X),
            min_speedup=2,
        )
        dot_general = partial(jf.dot_general, dimension_numbers=dimension_numbers, recipe=name)
        yield _compare_jobs(
            f"dot_general {name}, packed, {row_count} rows",
            jit_job(dot_general, x, jf.quantize(X, name, axis=0)),
            "qwix",
            jit_job(qwix_matmul, x, quantize_with_qwix(X, name, axis=0)),
            min_speedup=2,
        )


def _compare_array_functions() -> Iterator[Comparison]:
    numpy_x, codes, double_job = np.asarray(X), jf.encode(X, "e4m3"), jit_job(double_values, X)
    viewed = jf.view_as(codes, "e4m3")
    yield _compare_jobs("view_as", partial(jf.view_as, codes, "e4m3"), "x * 2", double_job)
    yield _compare_jobs("view_codes", partial(jf.view_codes, viewed), "x * 2", double_job)
    lfsr_job = jit_job(partial(jf.lfsr_states, count=X.size), KEY)
    yield _compare_jobs(
        "lfsr_states",
        lfsr_job,
        "jax.random.bits",
        jit_job(partial(jax.random.bits, shape=X.shape), KEY),
    )
    fake_quantize_job = partial(jf.fake_quantize, X, "int8")
    for method in "max", "percentile", "mse":
        job = partial(jf.calibrate, X, "int8", method=method)
        yield _compare_jobs(f"calibrate int8, {method}", job, "fake_quantize", fake_quantize_job, 3)

    def compute_sqnr_in_numpy() -> float:
        x = numpy_x.astype(np.float64)
        return np.square(x).sum() / np.square(x - np.asarray(fake_quantize_job())).sum()

    yield _compare_jobs(
        "error_stats int8",
        partial(jf.error_stats, X, "int8"),
        "SQNR in NumPy",
        compute_sqnr_in_numpy,
    )
    with tempfile.TemporaryDirectory() as directory:
        for layout, name in ("gpt-oss", "mxfp4"), ("c", "e4m3"):
            tree, path = {"w": jf.quantize(X, name)}, Path(directory, "w")
            job = partial(jf.export, path, tree, layout)
            yield _compare_jobs(f"export {layout}", job, "save", partial(jf.save, path, tree), 3)


def _compare_model_functions() -> Iterator[Comparison]:
    """Compare calls that trace the model each time with its gradient outside `jit`."""
    _, module, tokens, _ = TRANSFORMERS[0]
    variables = jax.jit(module.init)(KEY, tokens)

    def compute_loss(variables: PyTree) -> Array:
        return jnp.square(module.apply(variables, tokens)).mean()

    fp8, delayed = (jf.transform(compute_loss, recipe) for recipe in ("fp8", "fp8_delayed"))
    stock_job = partial(jax.grad(compute_loss), variables)
    jobs = {
        "transform fp8, eager grad": partial(jax.grad(fp8), variables, rounding_key=KEY),
        "audit": partial(jf.audit, fp8, variables),
        "scaling_state": partial(jf.scaling_state, delayed, variables),
        "diagnose": partial(jf.diagnose, fp8, variables, rounding_key=KEY),
        "sensitivity": partial(jf.sensitivity, fp8, variables),
    }
    for label, job in jobs.items():
        yield _compare_jobs(label, job, "stock eager grad", stock_job, 1)


def _time_all_reduce() -> tuple[float, float]:
    mesh = jax.make_mesh((2,), ("devices",))
    x = jax.device_put(jnp.tile(X, (2, 1)), jax.NamedSharding(mesh, jax.P("devices")))
    shard_over_devices = partial(
        jax.shard_map, mesh=mesh, in_specs=jax.P("devices"), out_specs=jax.P()
    )
    jobs = {
        "jfloat": jit_job(shard_over_devices(lambda x: jf.all_reduce(x, "devices", key=KEY)), x),
        "psum": jit_job(shard_over_devices(lambda x: lax.psum(x, "devices")), x),
    }
    seconds = time_jobs(jobs)
    return seconds["jfloat"], seconds["psum"]


if __name__ == "__main__":
    print(*_time_all_reduce())
