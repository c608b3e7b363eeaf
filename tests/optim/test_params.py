import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jfloat as jf
from tests import oracle
from tests.optim.helpers import compute_trajectory
from tests.oracle import TABLES

KEY = jax.random.key(0)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("quantizer", ["e4m3:unscaled", "mxfp8", "mxfp4"])
def test_parameters_are_representable_after_every_step(quantizer, dtype):
    rng = np.random.default_rng(0)
    initial = jnp.asarray(rng.normal(size=(3, 40)), dtype)
    gradients = jnp.asarray(rng.normal(size=(30, 3, 40)), dtype)
    optimizer = optax.chain(optax.sgd(0.2), jf.optim.round_params(quantizer, key=KEY))
    params = compute_trajectory(optimizer, initial, gradients)
    assert params.dtype == dtype
    params, table = np.float32(params), TABLES["e2m1" if quantizer == "mxfp4" else "e4m3"]
    rounded = (
        oracle.fake_quantize_mx(table, params)
        if "mx" in quantizer
        else oracle.round_array(table, params)
    )
    tolerance = 0 if dtype == jnp.bfloat16 else 2**-22
    np.testing.assert_allclose(params, rounded, rtol=0, atol=tolerance, equal_nan=False)
    assert np.abs(params[-1] - params[0]).mean() > 0.5


def test_float32_error_of_applying_updates_does_not_accumulate():
    updates = np.float32(np.random.default_rng(0).normal(size=(2000, 50)) / 10)
    params = compute_trajectory(jf.optim.round_params("int8", key=KEY), jnp.ones(50), updates)[-1]
    elements = np.float64(params) * 127 / np.abs(params).max()
    np.testing.assert_allclose(elements, np.rint(elements), atol=1e-4, equal_nan=False)


def test_small_updates_accumulate_with_stochastic_rounding_but_not_nearest():
    initial, updates = jnp.ones(4096, jnp.bfloat16), jnp.full((500, 4096), -1e-3, jnp.bfloat16)
    nearest = jf.optim.round_params("bf16", rounding="nearest_even")
    assert (compute_trajectory(nearest, initial, updates)[-1] == 1).all()
    stochastic = jf.optim.round_params("bf16", key=KEY)
    final = np.float64(compute_trajectory(stochastic, initial, updates)[-1])
    assert final.mean() == pytest.approx(1 + 500 * float(updates[0, 0]), abs=3e-3)
    assert final.std() > 0.01


@pytest.mark.parametrize("quantizer", ["mxfp8", "nvfp4", "e2m1:mx16,even"])
def test_block_maximum_increases_without_clipping_bias(quantizer):
    """These scale rules clip, which would cancel each small increase of a block's maximum."""
    initial = np.ones((2000, 16), np.float32) * np.float32([1.5] + [0.5] * 15)
    initial[0, 0] = 48  # It is never updated, so it keeps a tensor scale constant.
    updates = np.zeros((60, 2000, 16), np.float32)
    updates[:, 1:, 0] = 0.02
    final = compute_trajectory(jf.optim.round_params(quantizer, key=KEY), initial, updates)[-1]
    np.testing.assert_allclose(final[1:].mean(0), initial[1] + updates[:, 1].sum(0), atol=0.06)
    np.testing.assert_allclose(jf.fake_quantize(final, quantizer), final, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("axis", "embedding_axis"), [(None, 1), (0, 0)])
def test_blocks_run_along_contracting_axis_unless_axis_is_given(axis, embedding_axis):
    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(size=(32, 32)) * 2.0 ** rng.integers(-4, 4, 32))
    params = {"kernel": x, "embedding": x, "bias": x[0], "step_count": np.int32(3)}
    optimizer = jf.optim.round_params("mxfp4", rounding=None, axis=axis)
    zeros = jax.tree.map(np.zeros_like, params)
    updates, _ = optimizer.update(zeros, optimizer.init(params), params)
    rounded = optax.apply_updates(params, updates)
    for name, block_axis in {"kernel": 0, "embedding": embedding_axis, "bias": 0}.items():
        expected = oracle.fake_quantize_mx(TABLES["e2m1"], params[name], block_axis)
        np.testing.assert_allclose(rounded[name], expected, atol=1e-6)
    assert rounded["step_count"] == 3


def test_parameters_and_steps_use_independent_random_bits_and_nan_propagates():
    midpoints = np.full((2, 200), 0.25, np.float32)
    midpoints[1, 0] = np.nan
    optimizer = jf.optim.round_params("e2m1:unscaled", key=KEY)
    first, second = compute_trajectory(optimizer, [jnp.zeros(200)] * 2, [midpoints] * 2)
    assert 0.3 < (first[0] == second[0]).mean() < 0.7
    assert 0.3 < (first[1] == 2 * first[0]).mean() < 0.7
    assert np.isnan(first[1, 0])


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match="stochastic rounding needs a key"):
        jf.optim.round_params("bf16")
    with pytest.raises(ValueError, match="has its own rounding, which conflicts with rounding="):
        jf.optim.round_params("e4m3:unscaled:toward_zero", key=KEY)
    with pytest.raises(ValueError, match="takes its scale from earlier steps"):
        jf.optim.round_params("e4m3:delayed", key=KEY)
    with pytest.raises(ValueError, match=r"parameter can be negative, .* needs a zero point"):
        jf.optim.round_params("uint8", key=KEY)
    optimizer, params = jf.optim.round_params("e4m3", key=KEY), {"w": jnp.ones(2)}
    with pytest.raises(ValueError, match="'w' is bfloat16, which does not represent every value"):
        optimizer.init(optax.tree.cast(params, jnp.bfloat16))
    with pytest.raises(ValueError, match="round_params needs the parameters"):
        optimizer.update(params, optimizer.init(params))
