"""Each recipe's three matmuls against a NumPy implementation of its definition.

A reference quantizer is a function from a matrix and its contracting axis to float64 values.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jfloat as jf
from jfloat.matmuls.recipe import PRESETS
from tests import oracle, transformer_engine as te
from tests.oracle import TABLES

KEY = jax.random.key(0)


def keep_unquantized(x, axis):
    return x.astype(float)


def quantize_tf32(x, axis):
    significand, exponent = np.frexp(x.astype(float))
    return np.ldexp(np.rint(significand * 2**11), exponent - 11)


def quantize_nf4(x, axis):
    rows, codebook = np.moveaxis(x, axis, 1), jf.as_format("nf4").values()
    starts = range(0, rows.shape[1], 64)
    blocks = [oracle.quantize_nf4(codebook, rows[:, start : start + 64]) for start in starts]
    values = np.hstack([codebook[codes] * amax for codes, amax in blocks])
    return np.moveaxis(values, 1, axis).astype(float)


def create_unscaled_reference(format_name):
    table = TABLES[format_name]
    return lambda x, axis: oracle.round_array(table, x, overflow="quantizer").astype(float)


def create_per_tensor_reference(format_name):
    return lambda x, axis: np.multiply(
        *oracle.quantize_per_tensor(TABLES[format_name], x), dtype=float
    )


def create_mx_reference(format_name, rule):
    return lambda x, axis: oracle.fake_quantize_mx(TABLES[format_name], x, axis, rule)


def create_tiled_reference(format_name, contracting_length, free_length=1, min_amax=0, **options):
    def quantize(x, axis):
        lengths = {axis: contracting_length, 1 - axis: free_length}
        values = oracle.fake_quantize_tiles(
            TABLES[format_name], x, lengths, min_amax=min_amax, **options
        )
        return values.astype(float)

    return quantize


def create_nvfp4_reference(free_length):
    def quantize(x, axis):
        block_shape = (free_length, 16) if axis == 1 else (16, free_length)
        elements, scales, tensor_scale = te.quantize_nvfp4(x, block_shape)
        return elements * scales * np.float64(tensor_scale)

    return quantize


# The reference for x and W, and that for dy, which rounds to nearest instead of stochastically.
REFERENCES = {
    "fp32": (keep_unquantized, keep_unquantized),
    "bf16": (create_unscaled_reference("bf16"), create_unscaled_reference("bf16")),
    "fp16": (create_unscaled_reference("fp16"), create_unscaled_reference("fp16")),
    "fp8": (create_per_tensor_reference("e4m3"), create_per_tensor_reference("e5m2")),
    "mxfp8": (create_mx_reference("e4m3", "rceil"), create_mx_reference("e4m3", "rceil")),
    "mxfp4": (create_mx_reference("e2m1", "floor"), create_mx_reference("e2m1", "rceil")),
    "tf32": (quantize_tf32, quantize_tf32),
    "nf4": (quantize_nf4, quantize_nf4),
    "af8": (create_unscaled_reference("af8"), create_unscaled_reference("af16")),
    "af16": (create_unscaled_reference("af16"), create_unscaled_reference("af16")),
    "mxfp6": (create_mx_reference("e2m3", "floor"), create_mx_reference("e2m3", "rceil")),
    "e3m0": (create_per_tensor_reference("e3m0"), create_per_tensor_reference("e3m0")),
}
STOCHASTIC_RECIPE_NAMES = ["fp8", "mxfp4", "af8", "af16", "mxfp6", "e3m0"]


def sample_tensors(m=70, k=45, n=37):
    """Return x, W and dy, with heavy-tailed elements."""
    rng = np.random.default_rng(0)
    return [
        (rng.normal(size=shape) * np.exp(rng.normal(size=shape))).astype(np.float32)
        for shape in [(m, k), (k, n), (m, n)]
    ]


def run_reference_matmuls(quantize, quantize_gradient, x, w, dy):
    return (
        quantize(x, 1) @ quantize(w, 0),
        quantize_gradient(dy, 1) @ quantize(w, 1).T,
        quantize(x, 0).T @ quantize_gradient(dy, 0),
    )


def run_matmuls(recipe, x, w, dy, key=None):
    """Return y, dx and dW."""
    y, vjp = jax.vjp(lambda x, w: jf.matmul(x, w, recipe, key=key), x, w)
    return y, *vjp(dy)


def assert_results_close(actual_results, expected_results):
    """The tolerance covers only the unspecified order of a float32 sum."""
    for actual, expected in zip(actual_results, expected_results, strict=True):
        tolerance = 2e-6 * np.abs(expected).max()
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False)


@pytest.mark.parametrize("shape", [(70, 45, 37), (128, 64, 96)], ids=["padded", "aligned"])
@pytest.mark.parametrize("name", REFERENCES)
def test_forward_and_gradient_matmuls_match_reference(name, shape):
    recipe, tensors = jf.as_recipe(name), sample_tensors(*shape)
    if name in (*STOCHASTIC_RECIPE_NAMES, "nf4"):
        deterministic_gradient = jf.Quantizer(recipe.gradient.format, recipe.gradient.scaling)
        recipe = jf.Recipe(recipe.activation, recipe.weight, deterministic_gradient)
    expected = run_reference_matmuls(*REFERENCES[name], *tensors)
    assert_results_close(run_matmuls(recipe, *tensors), expected)


def test_fp8_blockwise_applies_min_amax_to_activations_only():
    x, w, dy = sample_tensors(140, 200, 130)
    x[:70], dy = x[:70] * np.float32(1e-9), dy * np.float32(1e-9)
    quantize_x = create_tiled_reference("e4m3", 128, min_amax=1e-4)
    quantize_w = create_tiled_reference("e4m3", 128, 128)
    quantize_dy = create_tiled_reference("e4m3", 128)
    expected_y = quantize_x(x, 1) @ quantize_w(w, 0)
    expected_dx = quantize_dy(dy, 1) @ quantize_w(w, 1).T
    expected_dw = quantize_x(x, 0).T @ quantize_dy(dy, 0)
    y, dx, dw = run_matmuls("fp8_blockwise", x, w, dy)
    # The small rows of y are compared separately, so that they get a smaller tolerance.
    assert_results_close(
        [y[:70], y[70:], dx, dw], [expected_y[:70], expected_y[70:], expected_dx, expected_dw]
    )


def test_nvfp4_uses_square_weight_blocks_and_hadamard_transform():
    # The transform of multiples of 2^-8 is exact, in any order of summation.
    x, w, dy = (np.rint(tensor * 256) / np.float32(256) for tensor in sample_tensors())
    preset = jf.as_recipe("nvfp4")
    assert preset.gradient == jf.Quantizer("e2m1", preset.activation.scaling, "stochastic")
    deterministic = preset.replace(gradient=preset.activation)
    quantize, quantize_w = create_nvfp4_reference(1), create_nvfp4_reference(16)
    expected = (
        quantize(x, 1) @ quantize_w(w, 0),
        quantize(dy, 1) @ quantize_w(w, 1).T,
        quantize(te.apply_hadamard(x), 0).T @ quantize(te.apply_hadamard(dy), 0),
    )
    assert_results_close(run_matmuls(deterministic, x, w, dy), expected)


def test_each_of_six_operands_accepts_its_own_quantizer():
    x, w, dy = sample_tensors()
    overrides = {"dgrad_gradient": "e5m2", "dgrad_weight": None, "wgrad_activation": "af8"}
    recipe = jf.Recipe("mxfp8", "mxfp4", wgrad_gradient="mxfp6", **overrides)
    expected = (
        oracle.fake_quantize_mx(TABLES["e4m3"], x, 1)
        @ oracle.fake_quantize_mx(TABLES["e2m1"], w, 0),
        create_per_tensor_reference("e5m2")(dy, 1) @ w.T,
        create_unscaled_reference("af8")(x, 0).T @ oracle.fake_quantize_mx(TABLES["e2m3"], dy, 0),
    )
    assert_results_close(run_matmuls(recipe, x, w, dy), expected)
    assert recipe.name == (
        "mxfp8 / mxfp4 / -; dgrad_gradient e5m2:tensor; dgrad_weight -; wgrad_activation "
        "af8:unscaled; wgrad_gradient mxfp6"
    )
    with pytest.raises(ValueError, match=r"backward='reuse' .* conflicts with"):
        jf.Recipe(backward="reuse", **overrides)


@pytest.mark.parametrize("name", STOCHASTIC_RECIPE_NAMES)
def test_stochastic_gradients_are_unbiased(name):
    tensors, sample_count = sample_tensors(40, 6, 36), 4096
    keys = jax.random.split(KEY, sample_count)
    gradient_samples = jax.vmap(lambda key: run_matmuls(name, *tensors, key)[1:])(keys)
    expected_means = run_reference_matmuls(REFERENCES[name][0], keep_unquantized, *tensors)[1:]
    for samples, expected_mean in zip(gradient_samples, expected_means, strict=True):
        samples = np.asarray(samples, float)
        z_scores = (samples.mean(0) - expected_mean) / (samples.std(0) / np.sqrt(sample_count))
        assert np.abs(z_scores).max() < 5
        assert 0.6 < z_scores.std() < 1.4


def test_dgrad_and_wgrad_use_independent_random_bits():
    recipe = jf.Recipe(gradient=jf.Quantizer("e2m1", None, "stochastic"))
    _, dx, dw = run_matmuls(recipe, jnp.eye(64), jnp.eye(64), jnp.full((64, 64), 5.0), KEY)
    assert 0.45 < (dx == dw).mean() < 0.55


def test_requantized_activation_uses_independent_random_bits():
    recipe = jf.Recipe(jf.Quantizer("e2m1", None, "stochastic"), backward="requantize")
    y, _, dw = run_matmuls(recipe, jnp.full((64, 64), 5.0), jnp.eye(64), jnp.eye(64), KEY)
    assert 0.45 < (y == dw.T).mean() < 0.55


def test_operand_with_nine_significant_bits_is_not_rounded_to_bfloat16():
    x = np.float32([[15.5 * 1.875]])  # E3M4's largest value, times an E4M3 scale.
    assert jf.matmul(x, x, "float8_e3m4:block2,e4m3") == x * x


def test_af8_gradient_shares_random_bits_among_16_lanes():
    dy = jnp.full((32, 32), 1 + 2.0**-7)
    _, dx, _ = run_matmuls("af8", jnp.eye(32), jnp.eye(32), dy, KEY)
    vectors = np.asarray(dx).reshape(-1, 16)
    assert (vectors == vectors[:, :1]).all()
    assert set(vectors[:, 0].tolist()) == {1, 1 + 2.0**-6}


def test_recipe_without_gradient_quantizer_reuses_forward_operands():
    x, w, dy = sample_tensors()
    quantized_x = oracle.fake_quantize_mx(TABLES["e2m1"], x, 1)
    quantized_w = oracle.fake_quantize_mx(TABLES["e2m1"], w, 0)
    expected = quantized_x @ quantized_w, dy @ quantized_w.T, quantized_x.T @ dy
    recipe = jf.Recipe(activation="mxfp4", weight="mxfp4")
    assert_results_close(run_matmuls(recipe, x, w, dy), expected)


def test_weight_only_recipe_requantizes_weight_for_dgrad():
    x, w, dy = sample_tensors()
    quantize_w = create_mx_reference("e2m1", "floor")
    expected = x @ quantize_w(w, 0), dy @ quantize_w(w, 1).T, x.astype(float).T @ dy
    recipe = jf.Recipe(weight="mxfp4", backward="requantize")
    assert_results_close(run_matmuls(recipe, x, w, dy), expected)


def test_fp8_requires_key_only_in_backward_pass():
    x, w, dy = sample_tensors()
    assert np.isfinite(jf.matmul(x, w, "fp8")).all()
    with pytest.raises(ValueError, match=r"wgrad_gradient \(e5m2\) needs a key"):
        run_matmuls("fp8", x, w, dy)


@pytest.mark.parametrize("nonfinite_value", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["fp8", "mxfp4", "af8"])
def test_nonfinite_element_propagates_only_to_dependent_results(name, nonfinite_value):
    x, w, dy = sample_tensors()
    nonfinite_x, nonfinite_dy = x.copy(), dy.copy()
    nonfinite_x[0, 0] = nonfinite_dy[5, 5] = nonfinite_value

    def find_nonfinite_elements(tensor):
        # A tensor scale spreads NaN to every element. A block lies within one dot product.
        mask = ~np.isfinite(tensor)
        return np.full_like(mask, mask.any()) if name == "fp8" else mask

    for x_input, dy_input in [(nonfinite_x, dy), (x, nonfinite_dy), (nonfinite_x, nonfinite_dy)]:
        x_mask, dy_mask = find_nonfinite_elements(x_input), find_nonfinite_elements(dy_input)
        expected_masks = (
            x_mask.any(1, keepdims=True),
            dy_mask.any(1, keepdims=True),
            np.logical_or.outer(x_mask.any(0), dy_mask.any(0)),
        )
        results = run_matmuls(name, x_input, w, dy_input, KEY)
        for result, mask in zip(results, expected_masks, strict=True):
            np.testing.assert_array_equal(~np.isfinite(result), np.broadcast_to(mask, result.shape))


@pytest.mark.parametrize("name", ["fp8", "mxfp4"])
def test_tiny_activation_scale_times_huge_weight_scale_stays_in_range(name):
    x, w, dy = sample_tensors()
    x, w = x * np.float32(1e-25), w * np.float32(1e25)
    expected_y, _, _ = run_reference_matmuls(*REFERENCES[name], x, w, dy)
    assert_results_close([jf.matmul(x, w, name)], [expected_y])


def test_unknown_recipe_error_suggests_closest_name():
    with pytest.raises(ValueError, match="unknown recipe 'mxpf8'; did you mean mxfp8"):
        jf.as_recipe("mxpf8")


def test_dtype_name_selects_preset_of_its_format():
    assert jf.as_recipe("bfloat16") == jf.Recipe("bf16", "bf16", "bf16")
    assert jf.as_recipe("float32") == jf.Recipe()


@pytest.mark.parametrize("name", ["bf16", "fp16", "af8", "af16", "bfloat16"])
def test_rounding_in_name_of_preset_format_takes_effect(name):
    table = TABLES["bf16" if name == "bfloat16" else name]
    x, one = np.full((4096, 1), 1 + 2.0**-12, np.float32), np.ones((1, 1), np.float32)
    above = oracle.round_scalar(table, x[0].item(), "up")
    assert (jf.matmul(x, one, f"{name}:unscaled:up") == above).all()
    values = jf.matmul(x, one, f"{name}:unscaled:stochastic", key=KEY)
    assert set(np.unique(values).tolist()) == {1, above}


def test_replace_keeps_unspecified_fields():
    original = jf.Recipe("e4m3", "e4m3", "e5m2", backward="reuse", wgrad_gradient=None)
    expected = jf.Recipe("e4m3", "mxfp4", "af8", backward="reuse", wgrad_gradient=None)
    assert original.replace(weight="mxfp4", gradient="af8") == expected
    assert jf.Recipe(weight="nf4").replace(gradient="e5m2") == jf.Recipe(None, "nf4", "e5m2")
    assert jf.as_recipe("nvfp4").replace(saturate_gradients=True).name == "nvfp4; saturating"


@pytest.mark.parametrize("name", PRESETS)
def test_preset_repr_has_its_name_and_is_under_100_characters(name):
    text = repr(jf.as_recipe(name))
    assert name in text
    assert len(text) < 100


def test_name_can_replace_quantizer_of_tensor():
    assert jf.as_recipe("fp8; weight mxfp4") == jf.Recipe("e4m3", "mxfp4", "e5m2:tensor:stochastic")
    assert jf.as_recipe("bf16; activation -; gradient e5m2") == jf.Recipe(None, "bf16", "e5m2")
    expected = jf.Recipe("bf16", "mxfp4", "bf16", dgrad_weight="fp16")
    assert jf.as_recipe("bf16; dgrad_weight fp16; weight mxfp4") == expected
    with pytest.raises(ValueError, match="takes one weight; got two"):
        jf.as_recipe("mxfp8 / mxfp8 / -; weight mxfp4")
