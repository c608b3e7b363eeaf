"""Interleaved timing, and the comparison of a cost of jfloat's with a reference."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

type Job = Callable[[], object]
type Jobs = dict[str, Job]

_ROW_FORMAT = "{:<52} {:<22} {:>9} {:>9}  {:<15} {:<14} {}"
HEADER = _ROW_FORMAT.format("job", "against", "jfloat", "other", "ratio", "target", "").rstrip()
JFLOAT_EXECUTABLE = Path(sys.executable).with_name("jfloat")
# A small process starts the command, because a child's peak memory includes its parent's.
_MEASURE_PROGRAM = """
import os, subprocess, sys, time
start = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
print(time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
sys.exit(bool(status))
"""


class ProcessCost(NamedTuple):
    seconds: float
    peak_bytes: int


def measure_process(*command: object) -> ProcessCost:
    output = subprocess.check_output([sys.executable, "-c", _MEASURE_PROGRAM, *map(str, command)])
    seconds, peak_bytes = output.split()
    return ProcessCost(float(seconds), int(peak_bytes))


def jit_job(function: Callable[..., object], *args: object) -> Job:
    return partial(jax.jit(function), *args)


def check_results_match(jobs: Jobs) -> Jobs:
    """Assert that each job gives the result of the one named "jfloat", and return `jobs`."""
    for name, job in jobs.items():
        np.testing.assert_array_equal(np.float32(job()), jobs["jfloat"](), f"{name} differs")
    return jobs


def double_values(x: Array) -> Array:
    return x * 2


def _time_calls(job: Job, call_count: int) -> float:
    if call_count > 1:  # Otherwise a short job pays for the caches that the previous job evicted.
        jax.block_until_ready(job())
    start = time.perf_counter()
    for _ in range(call_count):
        jax.block_until_ready(job())
    return (time.perf_counter() - start) / call_count


def time_jobs(
    jobs: Mapping[str, Job], rounds: int = 21, sample_seconds: float = 0.02
) -> dict[str, float]:
    """Return each job's median seconds per call. Interleaving exposes all to the same noise."""
    call_counts = {}
    for name, job in jobs.items():
        _time_calls(job, 1)  # The first call compiles.
        is_slow = _time_calls(job, 1) > sample_seconds
        call_counts[name] = 1 if is_slow else max(round(sample_seconds / _time_calls(job, 3)), 1)
    samples = [
        {name: _time_calls(job, call_counts[name]) for name, job in jobs.items()}
        for _ in range(rounds)
    ]
    return {name: statistics.median(sample[name] for sample in samples) for name in jobs}


class Comparison(NamedTuple):
    """One row of the report. Its target, if any, is `min_speedup` or `max_ratio`."""

    label: str
    reference_name: str
    jfloat_cost: float
    reference_cost: float
    min_speedup: float | None = None
    max_ratio: float | None = None
    """The largest acceptable `jfloat_cost / reference_cost`."""
    unit: str = "s"
    is_alternative_met: bool = False
    """Whether another target is met that is acceptable in place of this one."""

    @property
    def cost_over_target(self) -> float:
        allowed_cost = self.reference_cost * (self.max_ratio or 1) / (self.min_speedup or 1)
        return self.jfloat_cost / allowed_cost

    @property
    def is_met(self) -> bool | None:
        """`None` if there is no target, or if only its alternative is met."""
        if self.min_speedup is None and self.max_ratio is None:
            return None
        if self.cost_over_target <= 1:
            return True
        return None if self.is_alternative_met else False

    def __str__(self) -> str:
        if self.min_speedup:
            ratio = f"{self.reference_cost / self.jfloat_cost:.2f}x faster"
            target = f"{self.min_speedup:g}x or more"
        else:
            ratio = f"{self.jfloat_cost / self.reference_cost:.2f}x the cost"
            target = f"{self.max_ratio:.2g}x or less" if self.max_ratio else ""
        statuses = {True: "met", False: "MISSED", None: "other one met" * self.is_alternative_met}
        costs = self._format_cost(self.jfloat_cost), self._format_cost(self.reference_cost)
        cells = self.label, self.reference_name, *costs, ratio, target, statuses[self.is_met]
        return _ROW_FORMAT.format(*cells).rstrip()

    def _format_cost(self, cost: float) -> str:
        for factor, prefix in (1e6, "M"), (1, ""), (1e-3, "m"):
            if cost >= factor:
                return f"{cost / factor:.3g} {prefix}{self.unit}"
        return f"{cost / 1e-6:.3g} u{self.unit}"
