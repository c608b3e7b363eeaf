"""An optimizer's `update` and `apply_updates` alone, against optax's AdamW in float32."""

from collections.abc import Iterator

import jax
import optax

import jfloat as jf
from benchmarks.timing import Comparison, Job, time_jobs
from benchmarks.workloads import KEY, TRANSFORMERS
from jfloat.pytrees import PyTree

ADAMW = optax.adamw(1e-3)


def _create_step_job(
    optimizer: optax.GradientTransformation, params: PyTree, should_donate: bool
) -> Job:
    def apply_step(params: PyTree, state: PyTree, gradients: PyTree) -> tuple[PyTree, PyTree]:
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    jitted_step = jax.jit(apply_step, donate_argnums=(0, 1) if should_donate else ())
    state = [jax.tree.map(jax.numpy.copy, params), optimizer.init(params)]

    def run_step() -> PyTree:
        state[:] = jitted_step(*state, params)
        return state

    return run_step


def benchmark_optimizers() -> Iterator[Comparison]:
    trees = {
        workload.name: jax.jit(workload.module.init)(KEY, workload.inputs)
        for workload in TRANSFORMERS
    }
    trees["1024x1024"] = jax.random.normal(KEY, (1024, 1024))
    trees["8 of 3072x1280"] = list(jax.random.normal(KEY, (8, 3072, 1280)))
    packed_optimizers = {
        quantizer: jf.optim.quantize_state(ADAMW, quantizer, key=KEY)
        for quantizer in ("e4m3", "mxfp8")
    }
    for tree_name, params in trees.items():
        for should_donate in (False, True):
            optimizers = {"optax": ADAMW, **packed_optimizers}
            if should_donate:
                optimizers["params"] = optax.chain(ADAMW, jf.optim.round_params("bf16", key=KEY))
            seconds = time_jobs(
                {
                    name: _create_step_job(optimizer, params, should_donate)
                    for name, optimizer in optimizers.items()
                },
                9,
            )
            reference_name = "optax" + ", in place" * should_donate
            for name in packed_optimizers:
                yield Comparison(
                    f"{name} state, {tree_name}",
                    reference_name,
                    seconds[name],
                    seconds["optax"],
                    max_ratio=1.5,
                )
            if should_donate:
                yield Comparison(
                    f"round_params bf16, {tree_name}",
                    reference_name,
                    seconds["params"],
                    seconds["optax"],
                )
