import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jfloat as jf
from tests import oracle
from tests.oracle import TABLES

pytestmark = pytest.mark.multi_device
KEY = jax.random.key(0)


def sample_normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def map_over_devices(function, device_count=8, **options):
    """Return `function` under `shard_map`. Each argument and result gains a leading device axis."""
    mesh = jax.sharding.Mesh(jax.devices()[:device_count], "data")

    def run_on_device(*args):
        results = function(*jax.tree.map(lambda x: x[0], args))
        return jax.tree.map(lambda x: x[None], results)

    return jax.jit(
        jax.shard_map(run_on_device, mesh=mesh, in_specs=P("data"), out_specs=P("data"), **options)
    )


@pytest.mark.parametrize(("device_count", "check_vma"), [(8, True), (3, False)])
def test_elements_are_rounded_then_summed_in_float32_then_rounded(device_count, check_vma):
    shapes = {"scalar": (), "padded": (5, 7), "whole_rows": (24, 32), "empty": (0, 3)}
    tree = {name: sample_normal(device_count, *shape) for name, shape in shapes.items()}
    tree["bfloat16"] = jnp.asarray(tree["padded"], jnp.bfloat16)

    def compute_means(tree):
        return jf.all_reduce(tree, "data", "e5m2:unscaled", rounding=None, mean=True)

    results = map_over_devices(compute_means, device_count, check_vma=check_vma)(tree)
    assert results.keys() == tree.keys()
    for name, result in results.items():
        total = oracle.round_array(TABLES["e5m2"], np.float32(tree[name])).sum(0)
        expected = oracle.round_array(TABLES["e5m2"], total / device_count)
        np.testing.assert_allclose(result, np.broadcast_to(expected, result.shape), rtol=2e-7)
        assert (np.asarray(result) == np.asarray(result[0])).all()
        assert result.dtype == jnp.float32


def test_blocks_run_along_last_axis():
    x = np.float32(sample_normal(8, 16, 40) * 4.0 ** np.arange(16)[:, None])
    result = map_over_devices(lambda x: jf.all_reduce(x, "data", "mxfp4", rounding=None))(x)
    expected = oracle.fake_quantize_mx(
        TABLES["e2m1"], oracle.fake_quantize_mx(TABLES["e2m1"], x).sum(0)
    )
    np.testing.assert_array_equal(result[5], expected)


@pytest.mark.parametrize("quantizer", ["e5m2", "mxfp4"])
def test_stochastic_sum_is_unbiased(quantizer):
    row, sample_count = np.float32([7.5, *sample_normal(31)]), 4096
    x = np.broadcast_to(row, (8, sample_count, 32))
    compute_sum = map_over_devices(lambda x: jf.all_reduce(x, "data", quantizer, key=KEY))
    samples = np.float64(compute_sum(x)[0])
    standard_error = samples.std(0) / math.sqrt(sample_count)
    assert (np.abs(samples.mean(0) - 8 * row) <= 4 * standard_error + 1e-5).all()


def test_devices_and_leaves_derive_independent_random_bits_from_one_key():
    # Each of four devices rounds 0.25 to 0 or to 0.5, so twice the sum is binomial.
    midpoints = np.full((4, 4096), 0.25, np.float32)
    compute_sums = map_over_devices(
        lambda x: jf.all_reduce([x, x], "data", "e2m1:unscaled", key=KEY), device_count=4
    )
    first, second = (np.asarray(leaf[0]) for leaf in compute_sums(midpoints))
    fractions = [(first == round_up_count / 2).mean() for round_up_count in range(5)]
    np.testing.assert_allclose(fractions, np.array([1, 4, 6, 4, 1]) / 16, atol=0.03)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.06


@pytest.mark.parametrize("mean", [False, True], ids=["sum", "mean"])
def test_feedback_compensates_rounding_error_and_stays_finite(mean):
    x, step_count = sample_normal(8, 300), 50

    @map_over_devices
    def run_step(x, feedback):
        result, error = jf.all_reduce(
            x, "data", "e2m1", rounding=None, mean=mean, feedback=feedback
        )
        return result * (8 if mean else 1), error

    feedback, total = np.zeros_like(x), 0
    for _ in range(step_count):
        result, feedback = run_step(x, np.asarray(feedback))
        total += np.float64(result[0])
    np.testing.assert_allclose(total + np.sum(feedback, 0), step_count * x.sum(0), atol=1e-3)
    error_without_feedback = np.abs(run_step(x, np.zeros_like(x))[0][0] - x.sum(0)).max()
    assert np.abs(total / step_count - x.sum(0)).max() < error_without_feedback / 10

    x[3, 7] = np.inf
    result, feedback = run_step(x, np.asarray(feedback))
    assert np.isnan(result[:, 7]).all()
    assert np.isfinite(feedback).all()


@pytest.mark.parametrize(
    ("quantizer", "term", "expected"),
    [
        ("fp16", 4096, 32768),
        ("fp16", -8192, -math.inf),
        ("e4m3:unscaled", 64, math.nan),
        ("int8:unscaled", -16, -128),
        ("int8:unscaled", 16, math.nan),
        ("e2m1:block16,e4m3", 384, math.nan),
    ],
)
def test_sum_beyond_fixed_range_is_not_finite(quantizer, term, expected):
    compute_sum = map_over_devices(lambda x: jf.all_reduce(x, "data", quantizer, key=KEY))
    np.testing.assert_array_equal(compute_sum(np.full((8, 8), term, np.float32)), expected)


def count_bytes_sent(function, device_count, tree):
    """Count what each device sends in the compiled program.

    An all-reduce counts twice, as a reduce-scatter and an all-gather.
    """
    hlo_text = map_over_devices(function, device_count).lower(tree).compile().as_text()
    collectives = "all-to-all|all-gather|all-reduce|reduce-scatter|collective-permute"
    total = 0
    for result_types, name in re.findall(rf" = (.*) ({collectives})(?:-start)?\(", hlo_text):
        for bit_width, shape in re.findall(r"[a-z](\d+)\[([\d,]*)\]", result_types):
            byte_count = math.prod(map(int, re.findall(r"\d+", shape))) * int(bit_width) / 8
            remote_fraction = (device_count - 1) / device_count
            total += byte_count * remote_fraction * (2 if name == "all-reduce" else 1)
    return total


@pytest.mark.parametrize("device_count", [2, 8])
def test_e5m2_sends_quarter_of_psum_bytes(device_count):
    shapes = [(64, 256), (9, 999), (100,)]
    tree = [jax.ShapeDtypeStruct((device_count, *shape), jnp.float32) for shape in shapes]
    packed_bytes = count_bytes_sent(lambda x: jf.all_reduce(x, "data", key=KEY), device_count, tree)
    psum_bytes = count_bytes_sent(lambda x: jax.lax.psum(x, "data"), device_count, tree)
    assert 0.25 <= packed_bytes / psum_bytes < 0.255


def test_sum_over_two_mesh_axes_has_replicated_type():
    mesh, x = jax.make_mesh((2, 4), ("a", "b")), np.arange(8, dtype=np.float32)
    compute_sum = lambda x: jf.all_reduce(x, ("a", "b"), "bf16", key=KEY)
    with jax.set_mesh(mesh):
        assert jax.shard_map(compute_sum, out_specs=P())(jax.device_put(x, P(("a", "b")))) == 28


def test_invalid_arguments_raise():
    x = np.ones((8, 4), np.float32)
    with pytest.raises(ValueError, match=r"must vary between devices; .* replicated over 'data'"):
        map_over_devices(lambda x: jf.all_reduce(jax.lax.psum(x, "data"), "data", key=KEY))(x)
    with pytest.raises(ValueError, match="needs a zero point"):
        map_over_devices(lambda x: jf.all_reduce(x, "data", "uint8", key=KEY))(x)
    calibrated = jf.Quantizer("e5m2", jf.PerTensor(1.0))
    with pytest.raises(ValueError, match="clips at a calibrated amax"):
        map_over_devices(lambda x: jf.all_reduce(x, "data", calibrated, key=KEY))(x)
    with pytest.raises(ValueError, match="stochastic rounding needs a key"):
        map_over_devices(lambda x: jf.all_reduce(x, "data"))(x)
    with pytest.raises(TypeError, match=r"the leaf \['count'\] must be floats; got int32"):
        map_over_devices(lambda x: jf.all_reduce({"count": x}, "data", key=KEY))(np.int32(x))
    with pytest.raises(ValueError, match="feedback must have the shapes of one device's tree"):
        map_over_devices(lambda x: jf.all_reduce(x, "data", key=KEY, feedback=x[None]))(x)
