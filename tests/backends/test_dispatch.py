"""A program depends on the platform that it is lowered for, and not on the host that traces it."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

import jfloat as jf

CPU_ONLY_OPERATIONS = {"case", "if", "optimization_barrier", "sort", "convolution"}
RECIPES = ["bf16", "fp8", "fp8_delayed", "fp8_blockwise", "mxfp4", "nvfp4", "af8", "int8:channel"]
KEY = jax.random.key(0)


def lower_to_operations(function, platform, *args):
    """Return the name and the result types of each operation that computes something."""
    lowered = jax.jit(function).trace(*args).lower(lowering_platforms=(platform,))
    operations = walk_operations(lowered.compiler_ir().operation)
    return [
        (op.name.removeprefix("stablehlo."), [str(result.type) for result in op.results])
        for op in operations
        if not is_inert(op)
    ]


def walk_operations(parent):
    for region in parent.regions:
        for block in region.blocks:
            for child in block.operations:
                yield child.operation
                yield from walk_operations(child.operation)


def is_inert(op):
    """JAX 0.11 wraps a platform's code in a one-branch `case`, indexed by a `case` of constants."""
    if op.name == "stablehlo.case":
        return len(op.regions) == 1 or all(map(is_inert, walk_operations(op)))
    # Unused constants remain from the branches of other platforms.
    return op.name in ("stablehlo.constant", "stablehlo.return")


def get_names(operations):
    return {name for name, _ in operations}


def compute_loss(params, images):
    features = lax.conv_general_dilated(
        images, params["conv"], (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    return (jnp.tanh(features) @ params["dense"]).sum()


def lower_training_step(recipe, platform):
    """A monitored step with packed moments, on bfloat16 shapes that blocks do not divide."""
    params = {
        "conv": jnp.ones((3, 3, 32, 40), "bfloat16"),
        "dense": jnp.ones((40, 300), "bfloat16"),
    }
    images, loss = jnp.ones((2, 5, 5, 32), "bfloat16"), jf.transform(compute_loss, recipe)
    optimizer = jf.optim.quantize_state(optax.trace(0.9), "mxfp8", key=KEY)
    state = {"rounding_monitor": jf.monitor(loss, params, images)}
    if "delayed" in recipe:
        state["scaling_state"] = jf.scaling_state(loss, params, images)

    def run_step(params, optimizer_state, images, state):
        gradients = jax.grad(loss, (0, 1))(params, images, rounding_key=KEY, **state)
        return optimizer.update(gradients[0], optimizer_state), gradients[1]

    optimizer_state = jax.eval_shape(optimizer.init, params)
    return lower_to_operations(run_step, platform, params, optimizer_state, images, state)


@pytest.mark.parametrize("recipe", RECIPES)
def test_training_step_has_cpu_tuning_only_on_cpu(recipe):
    cpu_operations = get_names(lower_training_step(recipe, "cpu"))
    assert {"case", "optimization_barrier"} <= cpu_operations
    for platform in ("cuda", "tpu"):
        operations = get_names(lower_training_step(recipe, platform))
        assert "dot_general" in operations
        assert not operations & CPU_ONLY_OPERATIONS


@pytest.mark.parametrize("quantizer", ["e4m3", "mxfp4", "nvfp4", "nf4", "int8:channel"])
def test_quantizers_have_cpu_tuning_only_on_cpu(quantizer):
    def quantize(x):
        packed = jf.quantize(x, quantizer, axis=0)
        return jf.fake_quantize(x, quantizer), jf.dequantize(packed), jf.matmul(x.T, packed, "bf16")

    x = jnp.ones((300, 300), "bfloat16")
    assert "case" in get_names(lower_to_operations(quantize, "cpu", x))
    assert not get_names(lower_to_operations(quantize, "cuda", x)) & CPU_ONLY_OPERATIONS


@pytest.mark.parametrize("accumulator", ["h100", "fp16:pairwise", "exact"])
def test_accumulators_have_cpu_tuning_only_on_cpu(accumulator):
    mma, x = jf.as_accumulator(accumulator).mma, jnp.ones((128, 128))
    assert "sort" in get_names(lower_to_operations(mma, "cpu", x, x))
    assert not get_names(lower_to_operations(mma, "cuda", x, x)) & {"case", "if", "sort"}


def test_cuda_program_does_not_depend_on_host_device_count():
    script = (
        "from tests.backends.test_dispatch import lower_training_step\n"
        "print(*lower_training_step('fp8', 'cuda'), sep='\\n')"
    )
    one_device, eight_devices = (
        subprocess.check_output(
            [sys.executable, "-c", script],
            text=True,
            cwd=Path(__file__).parents[2],
            env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": device_count},
        )
        for device_count in ("1", "8")
    )
    assert "dot_general" in one_device
    assert one_device.splitlines() == eight_devices.splitlines()


@pytest.mark.parametrize("recipe", ["fp8", "int8:channel"])
def test_audit_lists_nested_quantized_matmul_once(recipe):
    layer = jf.transform(lambda w, x: jf.matmul(x, w, recipe), {"*": None})
    assert [row.flops for row in jf.audit(layer, jnp.ones((3, 5)), jnp.ones((2, 3)))] == [60]
