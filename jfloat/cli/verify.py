"""`jfloat verify`: compare the casts on JAX's default device with those of ml_dtypes."""

import functools
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import typer
from jax import Array, lax

from jfloat import cast
from jfloat.cli.terminal import (
    create_table,
    exit_on_user_error,
    exit_with_error,
    print_table,
    show_progress,
)
from jfloat.formats import DTYPES, Format, IntFormat, as_format

_CHUNK_SIZE = 2**20
_CHUNK_COUNT = 2**32 // _CHUNK_SIZE
_SIGN_BIT = np.uint32(2**31)


class _CheckResult(NamedTuple):
    input_count: int
    mismatch_count: int
    first_mismatch: str = ""


def run_verify(names: list[str], exhaustive: bool) -> None:
    with exit_on_user_error():
        formats = [as_format(name) for name in names]
    formats = formats or [format for name, format in DTYPES.items() if hasattr(ml_dtypes, name)]
    for format in formats:
        if cast.find_dtype(format) is None:
            exit_with_error(
                f"ml_dtypes has no type for {format.name}: run `jfloat verify` without FORMAT to "
                "check the types that it has"
            )

    table, failures = create_table("format", "type", "codes", "inputs", "differences"), []
    with show_progress() as progress, ThreadPoolExecutor(4) as pool:
        for format in dict.fromkeys(formats):
            dtype = np.dtype(cast.find_dtype(format))
            is_exhaustive = exhaustive and not isinstance(format, IntFormat)
            chunks = range(_CHUNK_COUNT) if is_exhaustive else [None]
            task = progress.add_task(format.name, total=len(chunks))
            results = pool.map(functools.partial(_check_round_and_encode, format, dtype), chunks)
            rounding = _merge_results(progress.track(results, len(chunks), task_id=task))
            decoding = _check_decode(format, dtype)
            total = _merge_results([decoding, rounding])
            counts = decoding.input_count, rounding.input_count, total.mismatch_count
            table.add_row(format.name, dtype.name, *(f"{count:,}" for count in counts))
            if total.mismatch_count:
                failures.append(f"{format.name}: {total.first_mismatch}")
            progress.remove_task(task)
    print_table(table)
    reference = f"ml_dtypes {ml_dtypes.__version__} on {jax.devices()[0].device_kind}"
    if failures:
        exit_with_error(f"jfloat differs from {reference}. {'; '.join(failures)}")
    typer.echo(f"jfloat agrees with {reference}, under JAX {jax.__version__}.")


def _merge_results(results: Iterable[_CheckResult]) -> _CheckResult:
    input_counts, mismatch_counts, examples = zip(*results, strict=True)
    return _CheckResult(sum(input_counts), sum(mismatch_counts), next(filter(None, examples), ""))


def _enumerate_codes(format: Format) -> np.ndarray:
    """Return every code, or 2^16 evenly spaced codes if the format has more than 16 bits."""
    codes = np.arange(2 ** min(format.bits, 16), dtype=format.code_dtype)
    return codes if format.bits <= 16 else codes * np.uint32(2**16 + 1)


@np.errstate(all="ignore")
def _check_decode(format: Format, dtype: np.dtype) -> _CheckResult:
    codes = _enumerate_codes(format)
    actual, expected = cast.decode(codes, format), codes.view(dtype).astype(np.float32)
    mismatches = np.flatnonzero(_find_mismatches(actual, jnp.asarray(expected)))
    if not mismatches.size:
        return _CheckResult(codes.size, 0)
    index = mismatches[0]
    example = f"code {codes[index]:#x} decodes to {actual[index]}; expected {expected[index]}"
    return _CheckResult(codes.size, mismatches.size, example)


def _sample_inputs(format: Format, dtype: np.dtype) -> np.ndarray:
    """Return each value and midpoint with its float32 neighbours, and then random bit patterns."""
    values = _enumerate_codes(format).view(dtype).astype(np.float64)
    if isinstance(format, IntFormat):  # ml_dtypes truncates and wraps any other input.
        return values.astype(np.float32)
    grid = np.unique(np.abs(values[np.isfinite(values)]))
    grid = np.append(grid, [2 * grid[-1] - grid[-2], 2 * grid[-1]])
    points = np.concatenate([grid, (grid[:-1] + grid[1:]) / 2, [0, np.inf]]).astype(np.float32)
    neighbours = (points.view(np.uint32)[:, None] + np.arange(-1, 2).astype(np.uint32)).ravel()
    patterns = np.random.default_rng(0).integers(0, 2**32, _CHUNK_SIZE, np.uint32)
    patterns[: 2 * neighbours.size] = np.concatenate([neighbours, neighbours ^ _SIGN_BIT])
    return patterns.view(np.float32)


@np.errstate(all="ignore")
def _check_round_and_encode(format: Format, dtype: np.dtype, chunk: int | None) -> _CheckResult:
    """Check one chunk of all float32 bit patterns, or a sample if `chunk` is `None`."""
    if chunk is None:
        x = _sample_inputs(format, dtype)
    else:
        patterns = np.arange(_CHUNK_SIZE, dtype=np.uint32) + np.uint32(chunk * _CHUNK_SIZE)
        x = patterns.view(np.float32)
    expected = x.astype(dtype)
    expected_codes, expected_values = cast.view_codes(expected), expected.astype(np.float32)
    codes, values, is_mismatch = _cast_and_compare(x, expected_codes, expected_values, format)
    mismatches = np.flatnonzero(is_mismatch)
    if not mismatches.size:
        return _CheckResult(x.size, 0)
    index = mismatches[0]
    example = (
        f"{float(x[index]).hex()} rounds to {values[index]} (code {int(codes[index]):#x}); "
        f"expected {expected_values[index]} (code {int(expected_codes[index]):#x})"
    )
    return _CheckResult(x.size, mismatches.size, example)


@jax.jit(static_argnames="format")
def _cast_and_compare(
    x: Array, expected_codes: Array, expected_values: Array, format: Format
) -> tuple[Array, Array, Array]:
    codes = cast.encode(x, format, overflow="nonfinite")
    values = cast.round(x, format, overflow="nonfinite")
    # A NaN only has to stay NaN. ml_dtypes may keep its payload, or give zero if there is no NaN.
    loses_nan = ~jnp.isnan(values)
    if format.has_nan:
        loses_nan |= ~jnp.isnan(cast.decode(codes, format))
    is_mismatch = (codes != expected_codes) | _find_mismatches(values, expected_values)
    return codes, values, jnp.where(jnp.isnan(x), loses_nan, is_mismatch)


@jax.jit
def _find_mismatches(actual: Array, expected: Array) -> Array:
    """Compare float32 arrays bit for bit, except that all NaNs are equal."""
    actual_bits, expected_bits = (
        lax.bitcast_convert_type(x, jnp.int32) for x in (actual, expected)
    )
    return (actual_bits != expected_bits) & ~(jnp.isnan(actual) & jnp.isnan(expected))
