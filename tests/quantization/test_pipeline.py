"""The pipeline under each range policy, for each family of formats, and for non-finite inputs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jfloat as jf
from jfloat.quantization import Output, RangePolicy, run_pipeline
from tests import oracle
from tests.oracle import INF, NAN, TABLES, assert_bits_equal
from tests.quantization import reference
from tests.quantization.reference import sample_heavy_tailed, sample_normal

CODEBOOKS = {
    "int4": oracle.create_integer_codebook(4),
    "int8": oracle.create_integer_codebook(8),
    "uint4": oracle.create_integer_codebook(4, signed=False),
    "nf4": oracle.Codebook(oracle.NF4_VALUES),
}
ZERO_FREE_VALUES = [-3, -1, 1, 3]


def create_format_and_oracle(name_or_values):
    if isinstance(name_or_values, str):
        return name_or_values, CODEBOOKS[name_or_values]
    return jf.CodebookFormat(name_or_values), oracle.Codebook(np.float32(name_or_values))


@pytest.mark.parametrize("name", ["e4m3", "int8:channel", "mxfp4", "nvfp4", "nf4"])
def test_every_range_policy_matches_oracle_for_in_range_inputs(name):
    quantizer = jf.as_quantizer(name)

    @jax.jit
    def compute_values_by_policy(x):
        values = {}
        for policy in RangePolicy:
            result = run_pipeline(x, quantizer, 1, None, policy, Output.VALUES)
            values[policy.name] = result.merge_tiles(result.elements)
        return values

    for magnitude in (1e-12, 1, 1e25):
        x = sample_heavy_tailed((6, 80)) * np.float32(magnitude)  # 80 leaves a partial block.
        expected, values = reference.fake_quantize(x, name), compute_values_by_policy(x)
        for policy_name in ("EXACT", "NATIVE", "NORMALIZED", "LOWER_BOUNDED"):
            assert_bits_equal(values[policy_name], expected, x)


@pytest.mark.parametrize(
    ("quantizer", "format"), [("af8", "af8"), ("bf16", "bf16"), ("e4m3:unscaled", "e4m3")]
)
def test_unscaled_quantizer_saturates_finite_inputs(quantizer, format):
    x = oracle.generate_boundary_inputs(TABLES[format], sample_count=100)
    expected = oracle.round_array(TABLES[format], x, overflow="quantizer")
    assert_bits_equal(jf.fake_quantize(x, quantizer), expected, x)


@pytest.mark.parametrize("name_or_values", ["int8", "uint4", "nf4", [-2, -0.3, 0.1, 1.5]], ids=str)
def test_integers_and_codebooks_match_oracle_under_tensor_scale(name_or_values):
    format, codebook = create_format_and_oracle(name_or_values)
    x = sample_normal((5, 40))
    scale = np.abs(x).max() / np.float32(codebook.values[-1])
    elements = np.float32(
        [codebook.round(value, "nearest") for value in (x / scale).ravel().tolist()]
    )
    quantizer = jf.Quantizer(format, jf.PerTensor())
    assert_bits_equal(jf.fake_quantize(x, quantizer), elements.reshape(x.shape) * scale)
    assert np.isnan(jf.fake_quantize(np.float32([1, INF]), quantizer)).all()


@pytest.mark.parametrize("mode", ["nearest_away", "down"])
@pytest.mark.parametrize("name", ["hif8", "binary4p2ue", "e4m3_nosub"])
def test_non_mx_floats_match_oracle_under_block_scales(name, mode):
    row_exponents = np.array([-120, -9, 0, 3, 50, 120])[:, None]
    x = np.float32(np.random.default_rng(0).normal(size=(6, 20)) * 2.0**row_exponents)
    expected = oracle.fake_quantize_mx(TABLES[name], x, size=8, mode=mode)
    assert_bits_equal(jf.fake_quantize(x, jf.Quantizer(name, jf.Blocks(8), mode)), expected, x)


@pytest.mark.parametrize("mode", ["nearest_away", "up"])
@pytest.mark.parametrize("name_or_values", ["int4", "nf4", ZERO_FREE_VALUES], ids=str)
def test_integers_and_codebooks_match_oracle_under_block_scales(name_or_values, mode):
    format, codebook = create_format_and_oracle(name_or_values)
    row_exponents = np.array([-90, 0, 7, 120])[:, None]
    x = np.float32(np.random.default_rng(0).normal(size=(4, 8)) * 2.0**row_exponents)
    amax = np.abs(x).max(1, keepdims=True)
    scales = 2.0 ** (np.frexp(amax)[1] - np.frexp(codebook.values[-1])[1])
    expected = np.vectorize(codebook.round)(x / scales, mode) * scales
    assert_bits_equal(jf.fake_quantize(x, jf.Quantizer(format, jf.Blocks(8), mode)), expected, x)


@pytest.mark.parametrize("scaling", [jf.PerTensor(), jf.Blocks(2)])
def test_zeros_stay_near_zero_in_format_without_zero(scaling):
    quantizer = jf.Quantizer(jf.CodebookFormat(ZERO_FREE_VALUES), scaling)
    assert np.abs(jf.fake_quantize(np.zeros(2), quantizer)).max() < 1e-37
    compute_loss = lambda w: 0 * jf.matmul(jnp.ones(2), w, quantizer, key=jax.random.key(0))
    assert np.abs(jax.grad(compute_loss)(jnp.ones(2))).max() < 1e-36


@pytest.mark.parametrize("scaling", [jf.PerTensor(), jf.Blocks(2)])
@pytest.mark.parametrize("x", [-3e38, -3e37])
def test_asymmetric_codebook_saturates_at_float32_min(scaling, x):
    quantizer = jf.Quantizer(jf.CodebookFormat([-64, 0, 1]), scaling, "down")
    assert jf.fake_quantize(np.float32([x, 1]), quantizer)[0] == np.finfo(np.float32).min


def test_scaled_int8_min_can_exceed_range_of_float16_input():
    x = jnp.array([-65504, 1], jnp.float16)
    assert jf.fake_quantize(x, jf.Quantizer("int8", jf.Blocks(2))).tolist() == [-65536, 0]


@pytest.mark.parametrize("nonfinite", [NAN, INF])
@pytest.mark.parametrize("quantizer", ["af8", "e4m3", "mxfp4", "e2m1:unscaled", "e2m1"])
def test_nonfinite_input_gives_nonfinite_output(quantizer, nonfinite):
    x = np.ones((100, 100), np.float32)
    assert np.isfinite(jf.fake_quantize(x, quantizer)).all()
    x[57, 3] = nonfinite
    assert not np.isfinite(jf.fake_quantize(x, quantizer)[57, 3])


@pytest.mark.parametrize("nonfinite", [NAN, INF, -INF])
@pytest.mark.parametrize("fill_value", [1.0, 2.0**-130])
def test_nonfinite_input_sets_only_its_block_to_nan(nonfinite, fill_value):
    x = np.full((64, 64), fill_value, np.float32)
    x[3, 40] = nonfinite
    expected = x.copy()
    expected[3, 32:] = NAN
    assert_bits_equal(jf.fake_quantize(x, "mxfp8"), expected)
    assert_bits_equal(jf.fake_quantize(x.T, "mxfp8", axis=0), expected.T)


@pytest.mark.parametrize("nonfinite", [NAN, -INF])
@pytest.mark.parametrize(
    ("quantizer", "nan_count"),
    [
        *(("mxfp4", 32), ("nf4", 64), ("int8:channel", 128), ("e2m1:block16,e4m3", 16)),
        *(("nvfp4", 256), ("int4", 256), ("e2m1:block16,e3m2", 256)),
    ],
)
def test_nonfinite_input_sets_all_values_that_share_its_scale_to_nan(
    quantizer, nan_count, nonfinite
):
    x = np.ones((2, 128), np.float32)
    for value, expected_count in ((1, 0), (nonfinite, nan_count)):
        x[0, 3] = value
        for values in (jf.fake_quantize(x, quantizer), jf.dequantize(jf.quantize(x, quantizer))):
            np.testing.assert_array_equal(np.isnan(values).ravel(), np.arange(256) < expected_count)


@pytest.mark.parametrize("nonfinite", [NAN, INF])
def test_nonfinite_input_sets_tensor_to_nan_if_unscaled_format_has_no_nan_code(nonfinite):
    assert np.isnan(jf.dequantize(jf.quantize([1, nonfinite], "int8:unscaled"))).all()
    assert_bits_equal(jf.dequantize(jf.quantize([1, nonfinite], "e5m2:unscaled")), [1, nonfinite])
    assert jf.dequantize(jf.quantize([1, 1e300], "int8:unscaled")).tolist() == [1, 127]
