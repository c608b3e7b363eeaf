"""Every rounding mode of the floats, and the other format families against their fastest peers."""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from types import ModuleType

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import qwix
from jax import Array
from jax.typing import ArrayLike, DTypeLike

import jfloat as jf
from benchmarks.casts import KEY, X, create_round_job
from benchmarks.timing import (
    Comparison,
    Jobs,
    check_results_match,
    double_values,
    jit_job,
    time_jobs,
)

HAS_EN_DTYPES = find_spec("en_dtypes") is not None
if HAS_EN_DTYPES:
    lazy from en_dtypes import hifloat8

MODES = ("nearest_away", "toward_zero", "up", "down", "odd")
STOCHASTIC_ROUNDINGS = {
    "stochastic A": jf.Stochastic(variant="A"),
    "stochastic B, 8 bits": jf.Stochastic(8, "B"),
    "stochastic C": jf.Stochastic(),
    "lfsr, shared by 16": jf.Stochastic(shared=16, source="lfsr"),
    "lfsr": jf.Stochastic(source="lfsr"),
}


def benchmark_modes() -> Iterator[Comparison]:
    """XLA casts only to nearest even, so its E4M3 cast is the reference for every mode."""
    reference_jobs = {
        # If it were last, freeing its memory would slow the first job of the next round.
        "bits": jit_job(partial(jax.random.bits, shape=X.shape), KEY),
        "cast": jit_job(lambda x: x.astype(jnp.float8_e4m3fn).astype(jnp.float32), X),
        "x * 2": jit_job(double_values, X),
    }
    for name in ("e4m3", "af8", "e3m0", "binary8p4se", "e8m0", "af16"):
        mode_jobs = {mode: create_round_job(name, mode) for mode in ("nearest_even", *MODES)}
        stochastic_jobs = {
            label: create_round_job(name, STOCHASTIC_ROUNDINGS[label])
            for label in STOCHASTIC_ROUNDINGS
            if name in ("e4m3", "af8", "af16")
        }
        seconds = time_jobs(mode_jobs | stochastic_jobs | reference_jobs, rounds=11)
        for mode in mode_jobs:
            yield Comparison(
                f"round {name}, {mode}", "x * 2", seconds[mode], seconds["x * 2"], max_ratio=1.2
            )
            yield Comparison(
                f"round {name}, {mode}",
                "XLA's cast and back",
                seconds[mode],
                seconds["cast"],
                min_speedup=3,
            )
        for label in stochastic_jobs:
            yield Comparison(
                f"round {name}, {label}",
                "jax.random.bits",
                seconds[label],
                seconds["bits"],
                min_speedup=10,
            )


def _compare_with_fastest_peer(label: str, jobs: Jobs) -> Comparison:
    seconds = time_jobs(jobs, rounds=11)
    peer = min(jobs.keys() - {"jfloat"}, key=seconds.__getitem__)
    return Comparison(label, peer, seconds["jfloat"], seconds[peer], min_speedup=2)


def benchmark_families() -> Iterator[Comparison]:
    yield from _compare_integers()
    yield from _compare_codebooks()
    if HAS_EN_DTYPES:
        yield from _compare_hif8()


def _compare_integers() -> Iterator[Comparison]:
    for name, dtype, x in (("int8", np.int8, X * 40), ("int4", ml_dtypes.int4, X * 3)):
        numpy_x, format = np.asarray(x), jf.as_format(name)

        def round_and_cast(
            numpy: ModuleType, x: ArrayLike, dtype: DTypeLike = dtype, format: jf.Format = format
        ) -> Array | np.ndarray:
            return numpy.clip(numpy.rint(x), format.min, format.max).astype(dtype)

        jfloat_job = jit_job(partial(jf.encode, format=name), x)
        assert (jf.view_codes(round_and_cast(np, numpy_x)) == jfloat_job()).all()
        jobs = {"jfloat": jfloat_job, "NumPy": partial(round_and_cast, np, numpy_x)}
        yield _compare_with_fastest_peer(f"encode {name}", jobs)
        jobs = {
            "jfloat": jfloat_job,
            "XLA's round and cast": jit_job(partial(round_and_cast, jnp), x),
        }
        yield _compare_with_fastest_peer(f"encode {name}", jobs)


def _compare_codebooks() -> Iterator[Comparison]:
    # With a largest magnitude of 1, qwix's scale is 1.
    x = jnp.clip(X / 3, -1, 1)
    jobs = {"jfloat": jit_job(partial(jf.encode, format="nf4"), x)}
    jobs["qwix"] = jit_job(
        lambda x: qwix.quantize(x, "nf4", calibration_method="fixed,-1,1").qvalue, x
    )
    yield _compare_with_fastest_peer("encode nf4", jobs)
    yield _compare_with_fastest_peer(
        "encode nf4",
        {"jfloat": jobs["jfloat"]} | _create_search_jobs(jf.as_format("nf4").values(), x),
    )
    for size in (32, 256):
        values = np.tanh(np.linspace(-2, 2, size, dtype=np.float32))
        jfloat_job = jit_job(partial(jf.encode, format=jf.CodebookFormat(values)), x)
        yield _compare_with_fastest_peer(
            f"encode a codebook of {size}", {"jfloat": jfloat_job} | _create_search_jobs(values, x)
        )
    seconds = time_jobs(
        {
            "jfloat": create_round_job("nf4", "stochastic", x),
            "nearest": create_round_job("nf4", None, x),
        }
    )
    yield Comparison("stochastic round nf4", "its nearest", seconds["jfloat"], seconds["nearest"])


def _create_search_jobs(values: np.ndarray, x: Array) -> Jobs:
    midpoints = (values[:-1] + values[1:]) / 2
    return {
        f"searchsorted {method}": jit_job(partial(jnp.searchsorted, midpoints, method=method), x)
        for method in ("scan", "scan_unrolled", *["compare_all"] * (values.size <= 32))
    }


def _compare_hif8() -> Iterator[Comparison]:
    numpy_x, codes = np.asarray(X), jf.encode(X, "hif8")
    hif8_array = np.asarray(codes).view(hifloat8)
    pairs = {
        "round": (create_round_job("hif8"), lambda: numpy_x.astype(hifloat8).astype(np.float32)),
        "encode": (
            jit_job(partial(jf.encode, format="hif8"), X),
            lambda: numpy_x.astype(hifloat8).view(np.uint8),
        ),
        "decode": (
            jit_job(partial(jf.decode, format="hif8"), codes),
            lambda: hif8_array.astype(np.float32),
        ),
    }
    for name, (jfloat_job, peer_job) in pairs.items():
        yield _compare_with_fastest_peer(
            f"{name} hif8", check_results_match({"jfloat": jfloat_job, "en-dtypes": peer_job})
        )
