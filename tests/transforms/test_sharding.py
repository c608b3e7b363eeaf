"""Sharded programs: on eight CPU devices, in two processes, and lowered for accelerators."""

import math
import re
import socket
import subprocess
import sys
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax
from jax.sharding import AxisType, NamedSharding

import jfloat as jf
from tests.optim.helpers import allow_dtype_promotion
from tests.oracle import assert_bits_equal
from tests.transforms.helpers import (
    KEY,
    RECIPE,
    STOCHASTIC_RECIPE,
    assert_trees_close,
    assert_trees_equal,
    override_cpu_bfloat16_dot,
    quantized_matmul,
    sample_normal,
)

pytestmark = pytest.mark.multi_device
PARAMS = {"up": sample_normal(128, 256) / 11, "down": sample_normal(256, 128) / 16}
X = sample_normal(24, 16, 128)  # Each of eight devices gets 48 rows, which is 1.5 blocks of 32.
ALL_AXES = ("data", "model")
# The partition specs of `PARAMS` and of `X`.
PARTITION_SPECS = {
    "data_parallel": ({"up": P(), "down": P()}, P(ALL_AXES)),
    "fully_sharded": ({"up": P(ALL_AXES), "down": P(None, ALL_AXES)}, P(ALL_AXES)),
    "tensor_parallel": ({"up": P(None, "model"), "down": P("model")}, P("data")),
}
COLLECTIVE_PATTERN = re.compile(
    r"= (\(.*?\)|\S+) (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)\("
)


def compute_mlp_loss(params, x, out_sharding=None):
    hidden = jnp.tanh(x @ params["up"])
    return jnp.sin(jnp.dot(hidden, params["down"], out_sharding=out_sharding)).sum()


def create_mesh(axis_type=AxisType.Auto):
    return jax.make_mesh((2, 4), ALL_AXES, (axis_type,) * 2)


def create_shardings(specs):
    return jax.tree.map(lambda spec: NamedSharding(create_mesh(), spec), specs)


def count_collective_elements(compiled):
    """Count the result elements of each kind of collective, except int32 all-reduces of amax."""
    counts = Counter()
    for result_types, kind in COLLECTIVE_PATTERN.findall(compiled.as_text()):
        for dtype, shape in re.findall(r"(\w+)\[([\d,]*)\]", result_types):
            if (kind, dtype) != ("all-reduce", "s32"):
                counts[kind] += math.prod(int(length) for length in shape.split(",") if length)
    return counts


def assert_small_relative_error(actual_tree, expected_tree):
    """Sharding changes the last bits of sums, so a few later operands round differently."""
    pairs = zip(jax.tree.leaves(actual_tree), jax.tree.leaves(expected_tree), strict=True)
    for actual, expected in pairs:
        assert np.linalg.norm(np.asarray(actual) - expected) < 0.02 * np.linalg.norm(expected)


@pytest.mark.parametrize("recipe", ["fp8", "nvfp4"])
@pytest.mark.parametrize("strategy", PARTITION_SPECS)
def test_jit_preserves_shardings_and_adds_only_amax_reductions(strategy, recipe):
    def create_sgd_step(loss):
        return jax.jit(
            lambda params, x: jax.tree.map(jnp.subtract, params, jax.grad(loss)(params, x))
        )

    args = jax.device_put((PARAMS, X), create_shardings(PARTITION_SPECS[strategy]))
    transformed = jf.transform(compute_mlp_loss, recipe)
    run_quantized_step = create_sgd_step(lambda params, x: transformed(params, x, rounding_key=KEY))
    quantized = run_quantized_step.lower(*args).compile()
    unquantized = create_sgd_step(compute_mlp_loss).lower(*args).compile()
    assert quantized.output_shardings == unquantized.output_shardings
    assert (
        Counter() < count_collective_elements(quantized) <= count_collective_elements(unquantized)
    )
    assert_small_relative_error(quantized(*args), run_quantized_step(PARAMS, X))


def test_set_mesh_lets_both_passes_share_one_all_gather():
    shardings = create_shardings(PARTITION_SPECS["fully_sharded"])
    loss = jf.transform(compute_mlp_loss, "fp8")
    compute_gradients = jax.jit(
        lambda params, x: jax.grad(loss, (0, 1))(params, x, rounding_key=KEY),
        in_shardings=shardings,
        out_shardings=shardings,
    )
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (PARAMS, X))
    with jax.set_mesh(create_mesh()):
        counts = count_collective_elements(compute_gradients.lower(*shapes).compile())
    assert counts["all-gather"] == sum(parameter.size for parameter in PARAMS.values())


def test_gradients_keep_explicit_shardings():
    compute_gradients = jax.jit(
        jax.grad(jf.transform(compute_mlp_loss, "nvfp4")), static_argnames="out_sharding"
    )
    expected = compute_gradients(PARAMS, X, rounding_key=KEY)
    with jax.set_mesh(create_mesh(AxisType.Explicit)):
        params, x = jax.device_put((PARAMS, X), PARTITION_SPECS["tensor_parallel"])
        gradients = compute_gradients(params, x, out_sharding=P("data"), rounding_key=KEY)
    for name, parameter in params.items():
        assert gradients[name].sharding.is_equivalent_to(parameter.sharding, 2)
    assert_small_relative_error(gradients, expected)


@pytest.mark.parametrize("quantizer", ["e4m3", "int8:channel", "nvfp4", "e2m1:mx32x32:stochastic"])
def test_sharded_tensor_quantizes_to_same_bits(quantizer):
    x = sample_normal(70, 200)
    sharded = jax.device_put(x, create_shardings(P("data", "model")))
    assert_trees_equal(jf.quantize(sharded, quantizer, key=KEY), jf.quantize(x, quantizer, key=KEY))
    multiply = jax.jit(jf.transform(lambda w, x: x @ w, jf.Recipe(quantizer)))
    y = multiply(jnp.eye(200), sharded, KEY)
    assert np.isfinite(y).all()
    assert_bits_equal(y, multiply(jnp.eye(200), x, KEY))


@pytest.mark.parametrize("check_vma", [True, False])
def test_inner_shard_map_matches_explicit_matmuls_and_adds_no_collectives(check_vma):
    def compute_loss(params, x, dot=jnp.matmul):
        @jax.shard_map(
            mesh=create_mesh(),
            in_specs=(P("data", "model"), P("model"), P("data")),
            out_specs=P("data"),
            check_vma=check_vma,
        )
        def apply_mlp(up, down, x):
            up = lax.all_gather(up, "data", tiled=True)
            return lax.psum(dot(jnp.tanh(dot(x, up)), down), "model")

        return jnp.sin(apply_mlp(params["up"], params["down"], x)).sum()

    def compile_gradient(loss):
        return jax.jit(jax.grad(loss)).lower(PARAMS, X).compile()

    transformed = compile_gradient(jf.transform(compute_loss, RECIPE))
    reference = compile_gradient(lambda params, x: compute_loss(params, x, quantized_matmul))
    assert_trees_close(transformed(PARAMS, X), reference(PARAMS, X), rtol=1e-7, atol=1e-4)
    expected_counts = count_collective_elements(compile_gradient(compute_loss))
    assert expected_counts.total() > 0
    assert count_collective_elements(transformed) == expected_counts


def test_convolution_inside_shard_map_sums_kernel_gradient_once():
    def compute_gradients(convolve):
        loss = jf.transform(lambda w, x: jnp.sin(convolve(w, x)).sum(), "bf16")
        return jax.jit(jax.grad(loss, (0, 1)))(sample_normal(5, 3, 2), sample_normal(4, 3, 7))

    convolve = lambda w, x: lax.conv(x, w, (1,), "SAME")
    convolve_shards = jax.shard_map(
        convolve, mesh=create_mesh(), in_specs=(P(), P("data")), out_specs=P("data")
    )
    assert_small_relative_error(compute_gradients(convolve_shards), compute_gradients(convolve))


@pytest.mark.parametrize("check_vma", [True, False])
def test_random_bits_vary_only_over_varying_mesh_axes_of_operand(check_vma):
    multiply = jax.shard_map(
        lambda w, x: x @ w,
        mesh=create_mesh(),
        in_specs=(P(None, "model"), P("data")),
        out_specs=P("data", "model"),
        check_vma=check_vma,
    )
    w, x = jnp.tile(jnp.eye(32), 4), jnp.full((64, 32), 5.0)
    y = jax.jit(jf.transform(multiply, STOCHASTIC_RECIPE))(w, x, KEY)
    y = np.asarray(y).reshape(2, 32, 4, 32)  # The axes are "data", rows, "model" and columns.
    assert (y == y[:, :, :1]).all()
    assert 0.4 < (y[0] == y[1]).mean() < 0.6


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("recipe", ["fp8", "nvfp4", "fp8_blockwise"])
def test_sharded_step_lowers_for_accelerators(recipe, platform):
    loss = jf.transform(lambda params, x: compute_mlp_loss(params, x), recipe)
    in_shardings = *create_shardings(PARTITION_SPECS["tensor_parallel"]), None
    step = jax.jit(jax.grad(loss, (0, 1)), in_shardings=in_shardings)
    exported = jax.export.export(step, platforms=[platform])(PARAMS, X, KEY)
    matmuls = re.findall(r"stablehlo\.dot_general.*", exported.mlir_module())
    assert exported.nr_devices == 8
    assert len(matmuls) >= 6
    assert all("[HIGHEST, HIGHEST]" in matmul for matmul in matmuls)


WORKER_SCRIPT = """
import sys

import jax
import numpy as np

address, process_index, directory = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", 1)
options = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
jax.distributed.initialize(address, 2, int(process_index), **options)

import jfloat as jf

x, w = np.load(f"{directory}/inputs.npz").values()
row_sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("data",)), jax.P("data"))
x = jax.make_array_from_callback(x.shape, row_sharding, x.__getitem__)
loss = jf.transform(lambda w, x: jax.numpy.sin(x @ w).sum(), "fp8")
compute_gradient = jax.jit(jax.grad(loss), out_shardings=row_sharding.update(spec=jax.P()))
np.save(f"{directory}/gradient{process_index}.npy", compute_gradient(w, x, np.uint32([0, 0])))
"""


def test_two_processes_give_single_process_gradient(tmp_path):
    # Only the second process has the row that determines the amax.
    x, w = sample_normal(16, 8).at[-1].multiply(30), sample_normal(8, 4)
    np.savez(tmp_path / "inputs.npz", x=x, w=w)
    with socket.create_server(("127.0.0.1", 0)) as server:  # This finds an unused port.
        address = f"127.0.0.1:{server.getsockname()[1]}"
    processes = [
        subprocess.Popen([sys.executable, "-c", WORKER_SCRIPT, address, str(index), tmp_path])
        for index in range(2)
    ]
    try:
        assert [process.wait(timeout=120) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    expected = jax.grad(jf.transform(lambda w, x: jnp.sin(x @ w).sum(), "fp8"))(w, x, KEY)
    for index in range(2):
        actual = np.load(tmp_path / f"gradient{index}.npy")
        assert_trees_close(actual, expected, rtol=1e-7, atol=1e-4)


@pytest.mark.parametrize(
    "mode",
    ["auto", "explicit", "inner_shard_map", "inner_shard_map_without_check_vma", "outer_shard_map"],
)
def test_monitor_measures_whole_sharded_batch(mode):
    recipe, x, w = jf.Recipe("e2m1:unscaled", gradient="e2m1:unscaled"), X[:8, 0], PARAMS["up"]
    check_vma = not mode.endswith("without_check_vma")
    compute_loss = lambda w, x: jnp.sin(x @ w).sum()
    expected = jf.diagnose(jf.transform(compute_loss, recipe), w, x)

    @jax.shard_map(in_specs=(P(), P("data")), out_specs=P(), check_vma=check_vma)
    def sum_device_losses(w, x):
        return lax.psum(compute_loss(w, x), "data")

    with jax.set_mesh(create_mesh(AxisType.Auto if mode == "auto" else AxisType.Explicit)):
        loss = jf.transform(sum_device_losses if mode.startswith("inner") else compute_loss, recipe)

        def run_step(w, x):
            monitor = jf.monitor(loss, w, x)
            jax.grad(loss)(w, x, rounding_monitor=monitor)
            return monitor.read()

        step = jax.shard_map(run_step, out_specs=P()) if mode == "outer_shard_map" else run_step
        actual = jax.jit(step)(*jax.device_put((w, x), (P(), P("data"))))
    # Without check_vma, JAX divides dy among its replicas, so only the forward operands agree.
    columns = slice(None) if check_vma else slice(2)
    for name in ("sqnr", "underflow", "amax", "histogram"):
        assert_trees_close(
            np.asarray(getattr(actual, name))[:, columns],
            np.asarray(getattr(expected, name))[:, columns],
            rtol=1e-3,
            atol=2e-3,
        )


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_packed_moments_keep_parameter_sharding_without_all_gather(axis_type):
    adam = jf.optim.quantize_state(allow_dtype_promotion(optax.adam(0.1)), "mxfp8", key=KEY)
    optimizer = optax.chain(adam, jf.optim.round_params("mxfp8", key=KEY))
    run_step = jax.jit(lambda w, state: optimizer.update(w, state, w))
    expected = run_step(PARAMS["up"], optimizer.init(PARAMS["up"]))
    w = jax.device_put(PARAMS["up"], NamedSharding(create_mesh(axis_type), P("data", "model")))
    initial_state = optimizer.init(w)
    updates, next_state = run_step(w, initial_state)
    assert_trees_equal((updates, next_state), expected)
    for state in (initial_state, next_state):
        assert state[0].inner_state[0].nu.codes.sharding.is_equivalent_to(w.sharding, 2)
    compiled = run_step.lower(w, initial_state).compile()
    assert count_collective_elements(compiled).total() < w.size / 8


@pytest.mark.parametrize("accumulator", ["h100:promote8", "exact", "bf16:stochastic,pairwise"])
def test_accumulator_gives_same_bits_when_sharded(accumulator):
    recipe = jf.Recipe("e4m3:unscaled", "e4m3:unscaled", "e5m2:unscaled", accumulator)
    w, x = PARAMS["up"][:16, :8], X[:8, 0, :16]

    def create_gradient_function(multiply):
        transformed = jf.transform(multiply, recipe)
        return jax.grad(lambda w, x: (transformed(w, x, KEY) ** 2).sum())

    multiply = lambda w, x: x @ w
    compute_gradient = create_gradient_function(multiply)
    expected = compute_gradient(w, x)
    assert np.isfinite(expected).all()
    with jax.set_mesh(create_mesh()):
        sharded_args = jax.device_put((w, x), (P("model"), P("data")))
        assert_bits_equal(jax.jit(compute_gradient)(*sharded_args), expected)
        # Under `shard_map`, each device accumulates its own rows, and JAX adds the results.
        multiply_shards = jax.shard_map(multiply, in_specs=(P(), P("data")), out_specs=P("data"))
        actual = jax.jit(create_gradient_function(multiply_shards))(w, x)
        assert_small_relative_error(actual, expected)


@pytest.mark.parametrize("is_weight_on_left", [False, True], ids=["weight_right", "weight_left"])
@pytest.mark.parametrize("has_bfloat16_dot", [True, False], ids=["bfloat16_dot", "float32_dot"])
def test_fully_sharded_scanned_stack_matches_unsharded(has_bfloat16_dot, is_weight_on_left):
    def compute_loss(stack, x):
        def apply_layer(hidden, w):
            return jnp.tanh((w @ hidden.T).T if is_weight_on_left else hidden @ w), None

        return (lax.scan(apply_layer, x, stack)[0] ** 2).sum()

    args = sample_normal(3, 128, 128) / 11, X.reshape(-1, 128)
    sharded_args = jax.device_put(args, create_shardings((P(None, ALL_AXES), P(ALL_AXES))))
    run_step = jax.jit(jax.value_and_grad(jf.transform(compute_loss, "fp8"), (0, 1)))
    with override_cpu_bfloat16_dot(has_bfloat16_dot):
        assert_small_relative_error(run_step(*sharded_args, KEY), run_step(*args, KEY))
