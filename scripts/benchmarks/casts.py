"""Casts of 2^20 float32 values. Each peer is first checked to give jfloat's result."""

from collections.abc import Iterator
from functools import partial

import gfloat
import jax
import jax.numpy as jnp
import numpy as np
from gfloat.formats import format_info_ocp_e2m1, format_info_ocp_e4m3, format_info_ocp_e5m2
from jax import Array, lax
from pychop.jx.lightchop import LightChop_

import jfloat as jf
from benchmarks.timing import (
    Comparison,
    Job,
    check_results_match,
    double_values,
    jit_job,
    time_jobs,
)

X = jax.random.normal(jax.random.key(0), (1024, 1024))
KEY = jax.random.key(1)
FORMATS = {
    "e4m3": (jnp.float8_e4m3fn, format_info_ocp_e4m3),
    "e5m2": (jnp.float8_e5m2, format_info_ocp_e5m2),
    "e2m1": (jnp.float4_e2m1fn, format_info_ocp_e2m1),
}


def create_round_job(
    format: jf.Format | str, rounding: jf.Stochastic | str | None = None, x: Array = X
) -> Job:
    return jit_job(lambda x, key: jf.round(x, format, rounding=rounding, key=key), x, KEY)


def benchmark_casts() -> Iterator[Comparison]:
    for name in FORMATS:
        yield from _compare_round(name)
    for name in ("af8", "af16", "bf16"):
        seconds = time_jobs(
            {"jfloat": jit_job(partial(jf.round, format=name), X), "x": jit_job(double_values, X)}
        )
        yield Comparison(f"round {name}", "x * 2", seconds["jfloat"], seconds["x"])
    for name in FORMATS:
        yield from _compare_encode_and_decode(name)


def _compare_round(name: str) -> Iterator[Comparison]:
    (dtype, info), numpy_x = FORMATS[name], np.asarray(X)
    jobs = {
        "jfloat": jit_job(partial(jf.round, format=name), X),
        "XLA's cast and back": jit_job(lambda x: x.astype(dtype).astype(jnp.float32), X),
        "ml_dtypes": lambda: numpy_x.astype(dtype).astype(np.float32),
        "gfloat under jit": jit_job(lambda x: gfloat.round_ndarray(info, x, sat=True), X),
    }
    seconds = time_jobs(check_results_match(jobs) | {"x * 2": jit_job(double_values, X)})
    yield Comparison(f"round {name}", "x * 2", seconds["jfloat"], seconds["x * 2"], max_ratio=1.2)
    for peer, min_speedup in zip(list(jobs)[1:], (3, 40, 40), strict=True):
        yield Comparison(
            f"round {name}", peer, seconds["jfloat"], seconds[peer], min_speedup=min_speedup
        )


def _compare_encode_and_decode(name: str) -> Iterator[Comparison]:
    dtype, codes = FORMATS[name][0], jf.encode(X, name)
    encoders = {
        "jfloat": jit_job(partial(jf.encode, format=name), X),
        "cast": jit_job(lambda x: x.astype(dtype), X),
        "copy": jit_job(lambda x: lax.bitcast_convert_type(x, jnp.uint32).astype(jnp.uint8), X),
    }
    decoders = {
        "jfloat": jit_job(partial(jf.decode, format=name), codes),
        "cast": jit_job(lambda x: x.astype(jnp.float32), X.astype(dtype)),
        "copy": jit_job(lambda codes: codes.astype(jnp.float32), codes),
    }
    check_results_match({"jfloat": decoders["jfloat"], "cast": decoders["cast"]})
    for label, jobs in ((f"encode {name}", encoders), (f"decode {name}", decoders)):
        seconds = time_jobs(jobs)
        cast_comparison = Comparison(
            label, "XLA's cast", seconds["jfloat"], seconds["cast"], min_speedup=2
        )
        copy_comparison = Comparison(
            label, "touching the memory", seconds["jfloat"], seconds["copy"], max_ratio=1.2
        )
        yield cast_comparison._replace(is_alternative_met=bool(copy_comparison.is_met))
        yield copy_comparison._replace(is_alternative_met=bool(cast_comparison.is_met))


def benchmark_stochastic() -> Iterator[Comparison]:
    e4m3, e5m2 = jf.FloatFormat(4, 3), jf.FloatFormat(5, 2)
    for format, x in ((e4m3, X), (e5m2, X), (e4m3, X.ravel())):
        pychop_round = LightChop_(format.exponent_bits, format.mantissa_bits, rmode=5)
        jobs = {
            "jfloat": create_round_job(format, "stochastic", x),
            "pychop under jit": jit_job(pychop_round, x),
            "jax.random.bits": jit_job(partial(jax.random.bits, shape=x.shape), KEY),
        }
        seconds = time_jobs(jobs)
        label = f"stochastic round {format.name}, {x.ndim}-D"
        for peer in list(jobs)[1:]:
            yield Comparison(label, peer, seconds["jfloat"], seconds[peer], min_speedup=10)


def benchmark_eager() -> Iterator[Comparison]:
    x, codes = X[0, :128], jf.encode(X[0, :128], "e4m3")
    packed = jf.quantize(x, "mxfp4")
    operands = x.reshape(8, 16), x.reshape(16, 8)
    jobs = {
        "round": lambda: jf.round(x, "e4m3"),
        "stochastic round": lambda: jf.round(x, "e4m3", rounding="stochastic", key=KEY),
        "encode": lambda: jf.encode(x, "e4m3"),
        "decode": lambda: jf.decode(codes, "e4m3"),
        "fake_quantize": lambda: jf.fake_quantize(x, "mxfp4"),
        "quantize": lambda: jf.quantize(x, "mxfp4"),
        "dequantize": lambda: jf.dequantize(packed),
        "matmul": lambda: jf.matmul(*operands, "mxfp4"),
    }
    jobs["x * 2"] = jit_job(double_values, x)
    jax.block_until_ready([job() for job in jobs.values()])
    with jax.no_tracing():
        seconds = time_jobs(jobs)
    for name in list(jobs)[:-1]:
        yield Comparison(
            f"eager {name}, 128 values",
            "jitted x * 2",
            seconds[name],
            seconds["x * 2"],
            max_ratio=3,
        )
