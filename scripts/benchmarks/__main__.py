"""Run the benchmark groups that the arguments name, or all of them."""

import argparse
import os
import platform
from importlib.metadata import version

import jax

from benchmarks import (
    accumulators,
    casts,
    commands,
    evaluation,
    families,
    files,
    functions,
    optimizers,
    proposals,
    quantizers,
    sizes,
    steps,
)
from benchmarks.timing import HEADER

GROUPS = {
    "casts": casts.benchmark_casts,
    "stochastic": casts.benchmark_stochastic,
    "modes": families.benchmark_modes,
    "families": families.benchmark_families,
    "quantizers": quantizers.benchmark_quantizers,
    "sizes": sizes.benchmark_sizes,
    "functions": functions.benchmark_functions,
    "commands": commands.benchmark_commands,
    "files": files.benchmark_files,
    "eager": casts.benchmark_eager,
    "steps": steps.benchmark_steps,
    "classifiers": steps.benchmark_classifiers,
    "evaluation": evaluation.benchmark_evaluation,
    "accumulators": accumulators.benchmark_accumulators,
    "monitors": steps.benchmark_monitors,
    "optimizers": optimizers.benchmark_optimizers,
    "proposals": proposals.benchmark_proposals,
    "memory": steps.benchmark_memory,
    "tracing": steps.benchmark_tracing,
}


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench", description="Time jfloat and its peers.")
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(GROUPS)}")
    groups = parser.parse_args().groups or list(GROUPS)
    if unknown := set(groups) - set(GROUPS):
        parser.error(f"unknown group {unknown.pop()!r}; choose from {', '.join(GROUPS)}")

    packages = "jax", "ml_dtypes", "qwix", "gfloat", "pychop"
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    print(
        f"{jax.devices()[0].device_kind}, {platform.machine()}, {os.cpu_count()} cores; {versions}"
    )
    print(HEADER)
    comparisons = []
    for group in groups:
        for comparison in GROUPS[group]():
            print(comparison, flush=True)
            comparisons.append(comparison)
    met = [comparison for comparison in comparisons if comparison.is_met]
    missed = [comparison for comparison in comparisons if comparison.is_met is False]
    missed.sort(key=lambda comparison: -comparison.cost_over_target)
    print(f"\n{len(met)} targets met, {len(missed)} missed")
    if missed:
        print("The furthest from their targets:", *missed[:20], sep="\n")


if __name__ == "__main__":
    main()
