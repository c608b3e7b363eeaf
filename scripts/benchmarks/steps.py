"""Whole training steps: loss, gradients and AdamW."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import Array

import jfloat as jf
from benchmarks.timing import Comparison, time_jobs
from benchmarks.workloads import CLASSIFIERS, KEY, QWIX_TYPES, TRANSFORMERS, Workload
from jfloat.lm import Llama, LlamaConfig
from jfloat.lm.rules import transform_llama
from jfloat.lm.training import compute_loss

RECIPES = ("fp32", *QWIX_TYPES, "fp8_delayed", "af8")


def benchmark_steps() -> Iterator[Comparison]:
    for workload in TRANSFORMERS:
        yield from _compare_steps(workload, (*RECIPES, "af16", "bf16", "fp16", "tf32"))


def benchmark_classifiers() -> Iterator[Comparison]:
    for workload in CLASSIFIERS:
        yield from _compare_steps(workload, RECIPES)


def _compare_steps(workload: Workload, recipes: Sequence[str]) -> Iterator[Comparison]:
    peers = workload.create_peer_models()
    models = {"stock": workload.module}
    models |= {recipe: workload.apply_recipe(recipe) for recipe in recipes}
    models |= {f"{peer} {recipe}": model for recipe, (peer, model) in peers.items()}
    steps = {name: workload.compile_step(model) for name, model in models.items()}
    seconds = time_jobs(
        {name: step.job for name, step in steps.items()}, rounds=7, sample_seconds=0.1
    )
    for recipe in recipes:
        label = f"step {recipe}, {workload.name}"
        if recipe in peers:
            peer = peers[recipe][0]
            yield Comparison(
                label, peer, seconds[recipe], seconds[f"{peer} {recipe}"], min_speedup=2
            )
        yield Comparison(label, "stock float32", seconds[recipe], seconds["stock"], max_ratio=1)
    for recipe in recipes if workload is not TRANSFORMERS[1] else ():
        costs = steps[recipe].compile_seconds, steps["stock"].compile_seconds
        yield Comparison(
            f"compile {recipe}, {workload.name}", "stock float32", *costs, max_ratio=1.5
        )


def benchmark_monitors() -> Iterator[Comparison]:
    """Compare a step that measures and reads every operand with one that does not."""
    for workload, recipe in itertools.product(TRANSFORMERS, ("fp8", "mxfp4")):
        model, name = workload.apply_recipe(recipe), workload.name
        off, on = (workload.compile_step(model, is_monitored) for is_monitored in (False, True))
        seconds = time_jobs({"off": off.job, "on": on.job}, rounds=9, sample_seconds=0.1)
        yield Comparison(
            f"monitored step {recipe}, {name}",
            "without",
            seconds["on"],
            seconds["off"],
            max_ratio=1.3,
        )
        yield Comparison(
            f"compile that, {name}", "without", on.compile_seconds, off.compile_seconds
        )


def benchmark_memory() -> Iterator[Comparison]:
    """Compare the temporary memory of eight more layers of 4096 tokens by 256 features."""

    def apply_layers(weights: list[Array], x: Array) -> Array:
        return (functools.reduce(jnp.matmul, weights, x) ** 2).sum()

    def measure_memory_growth(function: Callable[..., Array]) -> int:
        w, x = (jax.ShapeDtypeStruct((rows, 256), jnp.float32) for rows in (256, 4096))
        steps = (jax.jit(jax.grad(function)).lower([w] * n, x).compile() for n in (8, 16))
        small, large = (step.memory_analysis().temp_size_in_bytes for step in steps)
        return large - small

    float32_bytes = measure_memory_growth(apply_layers)
    for recipe in ("fp8", "fp8_blockwise", "mxfp8", "mxfp4", "nvfp4", "af8"):
        recipe_bytes = measure_memory_growth(
            functools.partial(jf.transform(apply_layers, recipe), rounding_key=KEY)
        )
        yield Comparison(
            f"backward memory, {recipe}",
            "float32",
            recipe_bytes,
            float32_bytes,
            max_ratio=1 / 3,
            unit="B",
        )


def benchmark_tracing() -> Iterator[Comparison]:
    def time_tracing(layer_count: int) -> float:
        config = LlamaConfig(num_hidden_layers=layer_count)
        tokens = jnp.zeros((2, 17), jnp.int32)
        variables = jax.eval_shape(Llama(config).init, KEY, tokens)
        start = time.perf_counter()
        loss = functools.partial(compute_loss, transform_llama(config, "nvfp4"))
        jax.make_jaxpr(jax.grad(loss))(variables, tokens, KEY, {})
        return time.perf_counter() - start

    time_tracing(1)  # This fills the trace caches of the kernels.
    baseline_seconds = time_tracing(10)
    yield Comparison(
        "trace nvfp4, 100 layers", "10 layers", time_tracing(100), baseline_seconds, max_ratio=12
    )
