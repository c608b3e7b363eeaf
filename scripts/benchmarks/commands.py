"""Whole commands, including Python's startup. The group `files` has those on checkpoints."""

import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.timing import JFLOAT_EXECUTABLE, Comparison, measure_process


def _time_command(*command: object, rounds: int = 5) -> float:
    return statistics.median(measure_process(*command).seconds for _ in range(rounds))


def benchmark_commands() -> Iterator[Comparison]:
    yield Comparison(
        "jfloat --help", "the limit", _time_command(JFLOAT_EXECUTABLE, "--help"), 0.3, max_ratio=1
    )
    startup_seconds, jax_seconds = (
        _time_command(sys.executable, "-c", code) for code in ("pass", "import jax")
    )
    added_seconds = _time_command(sys.executable, "-c", "import jfloat") - startup_seconds
    yield Comparison("import jfloat", "the limit", max(added_seconds, 0), 0.2, max_ratio=1)
    for name in "round", "quantize", "transform":
        import_seconds = _time_command(sys.executable, "-c", f"from jfloat import {name}")
        yield Comparison(f"from jfloat import {name}", "import jax", import_seconds, jax_seconds)
    for command in "formats", "show e4m3", "round 0.3 --to e4m3":
        yield Comparison(
            f"jfloat {command}",
            "import jax",
            _time_command(JFLOAT_EXECUTABLE, *command.split()),
            jax_seconds,
        )
    yield Comparison(
        "jfloat verify",
        "import jax",
        _time_command(JFLOAT_EXECUTABLE, "verify", rounds=1),
        jax_seconds,
    )
    with tempfile.TemporaryDirectory() as directory:
        seconds = _time_command(
            JFLOAT_EXECUTABLE, "compare", "--out", Path(directory, "runs"), rounds=1
        )
    yield Comparison("jfloat compare", "import jax", seconds, jax_seconds)
