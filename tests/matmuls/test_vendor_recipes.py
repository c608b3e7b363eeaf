"""The operands of each recipe that is named for a vendor, against that vendor's definition."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jfloat as jf
from tests import transformer_engine as te
from tests.oracle import assert_bits_equal

SIZE = 144
CONTRACTING_AXES = {
    "activation": 1,
    "weight": 0,
    "dgrad_gradient": 1,
    "dgrad_weight": 1,
    "wgrad_activation": 0,
    "wgrad_gradient": 0,
}
NVFP4 = jf.as_recipe("nvfp4")


@functools.partial(jax.jit, static_argnums=(0, 1))
def extract_operand(recipe, operand, values):
    """Return the values of one operand, from its product with an identity matrix.

    Stochastic rounding is replaced by rounding to nearest, because the random bits are jfloat's.
    """
    original = recipe.operands[operand]
    quantizers = dict.fromkeys(CONTRACTING_AXES)
    quantizers[operand] = jf.Quantizer(original.format, original.scaling)
    isolated = jf.Recipe(**quantizers, hadamard=recipe.hadamard)
    matmul, _, tensor = operand.rpartition("_")
    # The other operand of wgrad is the inverse of the Hadamard transform, which is its transpose.
    identity = np.eye(len(values), dtype=np.float32)
    other = te.apply_hadamard(identity).T if isolated.uses_hadamard(operand) else identity
    x, w, dy = (
        values if tensor == name else other for name in ("activation", "weight", "gradient")
    )
    if tensor == "gradient":  # A bfloat16 dy needs a bfloat16 result, so dx and dW are bfloat16.
        x, w = x.astype(values.dtype), w.astype(values.dtype)
    y, vjp = jax.vjp(lambda x, w: jf.matmul(x, w, isolated), jnp.asarray(x), jnp.asarray(w))
    dx, dw = vjp(jnp.asarray(dy, y.dtype))
    result = {"": y, "dgrad": dx, "wgrad": dw}[matmul]
    return result.T if matmul and tensor != "gradient" else result


def sample_matrix(seed, dtype=np.float32, shape=(SIZE, SIZE)):
    """Return elements of 8 bits, which have many ties, in 16x16 tiles that span 24 binades.

    Their Hadamard transform is exact in float32, in any order of summation.
    """
    rng = np.random.default_rng(seed)
    exponents = np.kron(rng.integers(-24, 1, [-(-n // 16) for n in shape]), np.ones((16, 16), int))
    exponents = exponents[: shape[0], : shape[1]] + rng.integers(-3, 1, shape)
    matrix = np.ldexp(rng.integers(-255, 256, shape), exponents)
    matrix[:16, 16:32] = 0
    return matrix.astype(dtype)


def get_block_shape(operand, length):
    return (1, length) if CONTRACTING_AXES[operand] == 1 else (length, 1)


def compute_nvfp4_operand(operand, values):
    values = te.apply_hadamard(values) if operand.startswith("wgrad") else values
    block_shape = (16, 16) if operand.endswith("weight") else get_block_shape(operand, 16)
    elements, scales, tensor_scale = te.quantize_nvfp4(values, block_shape)
    return elements * scales * tensor_scale


def assert_values_equal(actual, expected):
    """A sum of products loses the sign of a zero."""
    assert_bits_equal(np.asarray(actual, np.float32) + 0, np.asarray(expected, np.float32) + 0)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("operand", CONTRACTING_AXES)
def test_nvfp4_operand_matches_transformer_engine(operand, dtype):
    for seed, factor in enumerate([1, 1, 1, 2.0**-70, 2.0**110, 0]):
        values = (sample_matrix(seed) * np.float32(factor)).astype(dtype)
        actual = extract_operand(NVFP4, operand, values)
        assert_values_equal(actual, compute_nvfp4_operand(operand, values).astype(actual.dtype))


def test_nvfp4_recipe_keeps_row_that_quantizer_nvfp4_flushes():
    x = np.zeros((2, 16), np.float32)
    x[0, 0], x[1, :8] = 2688, np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6]) * 2.0**-9
    assert_bits_equal(jf.matmul(x, np.eye(16, dtype=np.float32) * 2688, "nvfp4"), x * 2688)
    assert jf.fake_quantize(x, "nvfp4")[1, 1] == 0  # torchao's scale is at least 2^-6.


def test_nvfp4_operand_with_one_partial_block_matches_transformer_engine():
    rows = np.random.default_rng(0).normal(size=(2000, 1, 7)).astype(jnp.bfloat16)
    multiply = jax.jit(lambda x: jf.matmul(x, jnp.eye(7), jf.Recipe(NVFP4.activation)))
    expected = [compute_nvfp4_operand("activation", row) for row in rows]
    assert_values_equal([multiply(row) for row in rows], expected)


def test_nvfp4_operand_limits_multiplier_to_float32_max():
    # 2688 / amax overflows, so the largest block gets the scale 56 instead of 448.
    values = np.zeros((SIZE, SIZE), np.float32)
    values[0, :3] = 1e-36, 7e-37, -3e-37
    expected = compute_nvfp4_operand("activation", values)
    assert expected[0, 0] == 6 * 56 * 2.0**-128
    np.testing.assert_allclose(extract_operand(NVFP4, "activation", values), expected, rtol=2e-7)


@pytest.mark.parametrize("factor", [1, 2.0**-112, 2.0**-124, 2.0**-145, 2.0**119, 0])
def test_rule_te_gives_codes_and_scales_of_transformer_engine(factor):
    values = np.float32(sample_matrix(0, float, (40, 72)) * factor)
    elements, scales, tensor_scale = te.quantize_nvfp4(values, (1, 16))
    packed = jf.quantize(values, NVFP4.activation)
    codes = np.stack([packed.codes & 15, packed.codes >> 4], -1).reshape(values.shape)
    assert_bits_equal(codes.view(te.E2M1), elements)
    assert_bits_equal(np.asarray(packed.scales).view(te.E4M3), scales[:, ::16])
    assert_bits_equal(packed.tensor_scale, tensor_scale)
    for actual in (jf.dequantize(packed), jf.fake_quantize(values, NVFP4.activation)):
        assert_bits_equal(actual, elements * (scales * tensor_scale))


@pytest.mark.parametrize("nonfinite_value", [np.nan, np.inf])
def test_nvfp4_operand_with_nonfinite_element_is_nan(nonfinite_value):
    values = sample_matrix(0)
    values[3, 5] = nonfinite_value
    assert np.isnan(extract_operand(NVFP4, "activation", values)).all()


def test_block_with_zero_scale_counts_as_underflow():
    x = np.zeros((2, 16), np.float32)
    x[0], x[1] = 2688, 2.0**-9
    stats = jf.error_stats(x, NVFP4.activation)
    assert (stats.underflow, stats.saturated) == (0.5, 0)


def test_packed_second_moment_never_gets_zero_scale():
    gradient = np.full((64, 256), 1e-4, np.float32)
    gradient[0, 0] = 1
    optimizer = jf.optim.quantize_state(optax.scale_by_rms(), NVFP4.activation, rounding=None)
    with jax.numpy_dtype_promotion("standard"):
        _, state = optimizer.update(gradient, optimizer.init(jnp.asarray(gradient)))
    (moment,) = (leaf for leaf in jax.tree.leaves(jf.dequantize(state)) if leaf.ndim == 2)
    assert (moment > 0).all()


def test_round_params_is_unbiased_under_rule_te():
    # The scale of these blocks rounds down from 1.05 to 1, so their largest element would clip.
    params = jnp.zeros((4096, 16)).at[:, 0].set(6.3).at[0, 0].set(2688)
    rounder = jf.optim.round_params(NVFP4.activation, key=jax.random.key(0))
    updates, _ = rounder.update(jnp.zeros_like(params), rounder.init(params), params)
    assert (params + updates)[1:, 0].mean() == pytest.approx(6.3, abs=0.02)


def test_rule_te_survives_save_and_load(tmp_path):
    jf.save(tmp_path / "w.safetensors", jf.quantize(sample_matrix(0), NVFP4.weight))
    assert jf.load(tmp_path / "w.safetensors").quantizer == NVFP4.weight


@pytest.mark.parametrize("operand", CONTRACTING_AXES)
def test_mxfp8_operand_matches_transformer_engine(operand):
    values = sample_matrix(0)
    # The scale doubles between these amaxes, where a rounded amax / 448 could misplace the step.
    steps = np.float32(448) + np.arange(-2, 3, dtype=np.float32) * np.spacing(np.float32(448))
    values[range(0, SIZE, 32), range(0, SIZE, 32)] = steps
    values[range(1, SIZE, 32), range(0, SIZE, 32)] = 2.0**-9
    values[range(0, SIZE, 32), range(1, SIZE, 32)] = 2.0**-9
    expected = te.fake_quantize_mxfp8(values, get_block_shape(operand, 32))
    assert_values_equal(extract_operand(jf.as_recipe("mxfp8"), operand, values), expected)


@pytest.mark.parametrize("operand", CONTRACTING_AXES)
def test_fp8_blockwise_operand_matches_deepseek(operand):
    """`act_quant_kernel` of DeepSeek-V3 divides by amax / 448, with an amax of at least 1e-4."""
    values = sample_matrix(0) * np.float32(2.0**-16)
    block_shape = (128, 128) if operand.endswith("weight") else get_block_shape(operand, 128)
    min_amax = 1e-4 if operand.endswith("activation") else 1e-30
    scales = np.maximum(te.compute_block_amaxes(values, block_shape), min_amax) / np.float32(448)
    expected = te.cast_saturating(values / scales, te.E4M3) * scales
    assert_values_equal(extract_operand(jf.as_recipe("fp8_blockwise"), operand, values), expected)
