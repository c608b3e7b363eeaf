"""Overflow of a matmul's operands, which dynamic loss scaling must be able to detect."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.training.dynamic_scale import DynamicScale

import jfloat as jf
from tests import oracle
from tests.oracle import TABLES, assert_bits_equal

KEY = jax.random.key(0)


def quantize_gradients(recipe, dy):
    """Return each element of the vector `dy` as dgrad and as wgrad quantize it."""
    ones = jnp.ones((len(dy), 1, 1))
    _, vjp = jax.vjp(lambda x, w: jf.matmul(x, w, recipe, key=KEY), ones, ones)
    return np.stack([gradient.ravel() for gradient in vjp(jnp.float32(dy).reshape(ones.shape))])


@pytest.mark.parametrize(
    ("recipe", "max_scale"),
    [("fp16", 2.0**41), ("e4m3:unscaled", 2.0**34), ("e5m2:unscaled", 2.0**41)],
)
def test_dynamic_scale_converges_below_overflow_and_prevents_underflow(recipe, max_scale):
    """`max_scale` times 2^-26 is the largest power of two in the format."""
    transformed = jf.transform(lambda w: 2.0**-26 * (jnp.ones((1, 2)) @ w).sum(), recipe)
    loss, w = lambda w: transformed(w, rounding_key=KEY), jnp.ones((2, 2))
    assert (jax.grad(loss)(w) == 0).all()
    run_step = jax.jit(lambda scaler: scaler.value_and_grad(loss)(w))
    for initial_scale in (2.0**20, 2.0**50):
        scaler = DynamicScale(growth_interval=0, scale=initial_scale)
        for _ in range(30):
            scaler, is_finite, _, gradient = run_step(scaler)
        assert scaler.scale in (max_scale, 2 * max_scale)
        assert is_finite == (scaler.scale == 2 * max_scale)
        assert (run_step(scaler.replace(scale=max_scale)).grad == 2.0**-26).all()
        assert is_finite == np.isfinite(gradient).all()


@pytest.mark.parametrize("mode", ["nearest_even", "toward_zero"])
@pytest.mark.parametrize("name", ["fp16", "bf16", "e5m2", "af8", "e4m3", "e2m1"])
def test_unscaled_activation_and_weight_overflow_as_in_round(name, mode):
    table = TABLES[name]
    x = oracle.generate_boundary_inputs(table, 4)
    x = x[~(np.abs(x) < 1)]
    quantizer, ones = jf.Quantizer(name, None, mode), np.ones((1, 1), np.float32)
    expected = oracle.round_array(table, x, mode)
    assert_bits_equal(jf.matmul(x[:, None], ones, jf.Recipe(activation=quantizer))[:, 0], expected)
    # Under `vjp`, the operand is stored for the backward pass, as codes if it has 8 bits.
    y, _ = jax.vjp(lambda w: jf.matmul(ones, w, jf.Recipe(weight=quantizer)), x[None])
    assert_bits_equal(y[0], expected)


@pytest.mark.parametrize(
    ("quantizer", "largest_finite_input", "max_value"),
    [
        ("fp16", 65519, 65504),  # The midpoint 65520 rounds to Inf.
        ("e4m3:unscaled", 464, 448),  # This midpoint rounds to the even code.
        ("e2m1:unscaled", 6.99, 6),
        ("fp16:unscaled:toward_zero", 65504, 65504),
        ("e5m2:unscaled:down", 57344, 57344),
        ("int8/64:unscaled", 127 / 64, 127 / 64),
        ("nf4:unscaled", 1, 1),
        ("e2m1:block16,e4m3", 2688, 2688),
        ("e2m1:block16,e2m3", 45, 45),  # Neither format has NaN.
    ],
)
def test_gradient_overflow_is_nonfinite_unless_saturated(
    quantizer, largest_finite_input, max_value
):
    recipe = jf.Recipe(gradient=quantizer)
    assert (quantize_gradients(recipe, [largest_finite_input, max_value]) == max_value).all()
    dy = [largest_finite_input * 1.0001 + 0.01, -1e30]
    assert not np.isfinite(quantize_gradients(recipe, dy)).any()
    saturated = quantize_gradients(recipe.replace(saturate_gradients=True), dy)
    assert (saturated[:, 0] == max_value).all()
    assert np.isfinite(saturated).all()


@pytest.mark.parametrize(
    "recipe",
    ["af8", "af16", "int8:unscaled", "fp16; summed by h100", "e4m3:unscaled; summed by h100"],
)
def test_gradient_overflow_is_nonfinite_under_named_recipe(recipe):
    gradients = quantize_gradients(recipe, [1, np.finfo(np.float32).max])
    assert (gradients[:, 0] == 1).all()
    assert not np.isfinite(gradients[:, 1]).any()


def test_saturate_gradients_does_not_affect_forward_pass():
    recipe = jf.as_recipe("fp16").replace(saturate_gradients=True)
    assert jf.matmul(jnp.float32([[1e6]]), jnp.ones((1, 1)), recipe) == np.inf


@pytest.mark.parametrize("recipe", ["fp16", "fp16:unscaled:stochastic", "af8", "e5m2:unscaled"])
def test_python_number_overflows_to_inf(recipe):
    assert jf.matmul([[1e6]], [[1]], recipe, key=KEY) == np.inf
    assert jf.matmul([[1]], [[-(10**6)]], recipe, key=KEY) == -np.inf


def test_monitor_counts_overflow_as_nonfinite():
    loss = jf.transform(lambda w, x: (x @ w * jnp.float32([[1e6, 1]])).sum(), "fp16")
    w, x = jnp.ones((4, 2)), jnp.float32([[1e6, 1, 1, 1]])
    monitor = jf.monitor(loss, w, x)
    jax.grad(loss)(w, x, rounding_monitor=monitor)
    metrics = monitor.read().scalars()
    assert metrics["arg0/activation/nonfinite"] == 0.25
    assert metrics["arg0/wgrad_gradient/nonfinite"] == 0.5


def sum_gradients(recipe, terms):
    """Return the sum of `terms` as dgrad and as wgrad accumulate it."""
    dy = jnp.zeros((len(terms),) * 2).at[0].set(jnp.float32(terms))
    x, w = jnp.ones((len(terms), 1)), jnp.ones((1, len(terms)))
    _, vjp = jax.vjp(lambda x, w: jf.matmul(x, w, recipe, key=KEY), x, w)
    return np.float32([vjp(dy)[0][0, 0], vjp(dy.T)[1][0, 0]])


@pytest.mark.parametrize(
    ("accumulator", "max_value"),
    [
        ("e4m3", 448),
        ("e4m3:pairwise", 448),
        ("e4m3:chunk2", 448),
        ("e4m3:stochastic", 448),
        ("e2m1", 6),
        ("fp16:saturate", 65504),
        ("fp16:toward_zero", 65504),
        ("bf16:down", 255 * 2.0**120),
        ("int8", 127),
        ("nf4", 1),
    ],
)
def test_accumulator_overflow_in_gradient_is_nonfinite_unless_saturated(accumulator, max_value):
    recipe = jf.Recipe(accumulator=accumulator)
    assert (sum_gradients(recipe, [max_value, 0, 0]) == max_value).all()
    # The last term would bring a clamped sum back into range.
    assert not np.isfinite(sum_gradients(recipe, [max_value, max_value, -max_value])).any()
    terms = [max_value, max_value, 0]
    assert (sum_gradients(recipe.replace(saturate_gradients=True), terms) == max_value).all()
    assert jf.matmul(jnp.float32(terms), jnp.ones(3), recipe, key=KEY) == max_value


@pytest.mark.parametrize(
    ("recipe", "terms"),
    [
        ("e4m3:unscaled; summed by e4m3", [96] * 16),
        ("fp32; summed by int8", [-128, -128]),
        ("fp32; summed by uint8", [-1, 0]),
        ("fp32; summed by ue4m3", [-1, 0]),
        ("fp32; summed by exact", [2.0**127] * 2),
        ("bf16; summed by h100", [2.0**127] * 2),
        ("af16; summed by aether", [2.0**126] * 4),
    ],
)
def test_gradient_sum_beyond_accumulator_range_is_nonfinite(recipe, terms):
    assert not np.isfinite(sum_gradients(recipe, terms)).any()


@pytest.mark.parametrize(
    ("recipe", "tensor"),
    [
        ("uint4:block32,fp16", "wgrad_gradient"),
        ("fp8; wgrad_gradient ue4m3:unscaled; saturating", "wgrad_gradient"),
        ("- / - / codebook[-0.5 0 1]:tensor", "wgrad_gradient"),
        ("uint8 / int8 / int8; hadamard", "Hadamard transform of wgrad_activation"),
    ],
)
def test_backward_pass_that_clips_negative_values_raises(recipe, tensor):
    loss, w = jf.transform(lambda w: (jnp.ones((1, 2)) @ w).sum(), recipe), jnp.ones((2, 2))
    assert loss(w) == pytest.approx(4, rel=1e-3)
    with pytest.raises(ValueError, match=f"{tensor} can be negative, .* needs a zero point"):
        jax.grad(loss)(w, rounding_key=KEY)


def test_unsigned_activation_and_weight_have_signed_gradients():
    gradients = quantize_gradients("uint8:unscaled / uint8:unscaled / int8:unscaled", [-3])
    assert (gradients == -3).all()
