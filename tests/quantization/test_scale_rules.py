"""Power-of-two block scales, as in OCP MX, under each scale rule."""

import gfloat
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gfloat import formats as gfloat_formats

import jfloat as jf
from tests import oracle
from tests.oracle import INF, NAN, TABLES, assert_bits_equal

MX_FORMATS = ["e4m3", "e5m2", "e3m2", "e2m3", "e2m1"]
RULES = ["floor", "ceil", "even", "rceil"]


def create_mx_quantizer(name, rule="floor", size=32, rounding=None):
    return jf.Quantizer(name, jf.Blocks(size, rule=rule), rounding)


def sample_rows(exponents, column_count=32):
    """Return a row for each of `exponents`, with magnitudes up to 2^exponent."""
    samples = np.random.default_rng(0).uniform(-1, 1, (len(exponents), column_count)) ** 3
    return (samples * 2.0 ** np.array(exponents)[:, None]).astype(np.float32)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("name", MX_FORMATS)
def test_values_and_scales_match_torchao(peers, name, rule):
    recorded, quantizer = np.load(peers / "mx.npz"), create_mx_quantizer(name, rule)
    assert_bits_equal(jf.fake_quantize(recorded["x"], quantizer), recorded[f"{name}_{rule}_values"])
    packed = jf.quantize(recorded["x"], quantizer)
    np.testing.assert_array_equal(packed.scales, recorded[f"{name}_{rule}_scales"])
    assert_bits_equal(jf.dequantize(packed), recorded[f"{name}_{rule}_values"])


@pytest.mark.parametrize(
    ("name", "gfloat_name"),
    [
        ("mxfp8", "mxfp8_e4m3"),
        ("mxfp8_e5m2", "mxfp8_e5m2"),
        ("mxfp6", "mxfp6_e2m3"),
        ("mxfp6_e3m2", "mxfp6_e3m2"),
        ("MXFP4", "mxfp4_e2m1"),
        ("mxint8", "mxint8"),
    ],
)
def test_preset_matches_gfloat(name, gfloat_name):
    x, info = sample_rows(range(-20, 20, 3)), getattr(gfloat_formats, f"format_info_{gfloat_name}")
    rows = x.astype(float)
    expected = [gfloat.quantize_block(info, row, gfloat.compute_scale_amax) for row in rows]
    np.testing.assert_array_equal(jf.fake_quantize(x, name), expected)
    packed = jf.quantize(x, name)
    for row, codes, scale_codes in zip(rows, packed.codes, packed.scales, strict=True):
        scale = gfloat.compute_scale_amax(info.etype.emax, row)
        expected_scale_code, *expected_codes = gfloat.encode_block(info, scale, row / scale)
        assert scale_codes.tolist() == [expected_scale_code]
        assert codes.tolist() == oracle.pack_codes(expected_codes, info.element_bits)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("name", ["e4m3", "e2m1", "e0m3"])
def test_rule_matches_oracle_at_thresholds_and_over_float32_range(name, rule):
    table, quantizer = TABLES[name], create_mx_quantizer(name, rule)
    # The amaxes at which the scale doubles: for "floor" and "ceil", for "rceil", and for "even".
    thresholds = np.float32([1, table.max / 4, (table.max + table.magnitudes[-1]) / 8])
    threshold_rows = sample_rows([-4] * 9)
    threshold_rows[:, 0] = [
        np.nextafter(amax, direction) for amax in thresholds for direction in (0, amax, INF)
    ]
    for x in (threshold_rows, sample_rows([*range(-149, -85, 3), 0, 124, 125, 126, 127])):
        assert_bits_equal(
            jf.fake_quantize(x, quantizer), oracle.fake_quantize_mx(table, x, rule=rule), x
        )


@pytest.mark.parametrize("mode", oracle.DETERMINISTIC_MODES)
def test_rounding_mode_applies_to_elements(mode):
    x = sample_rows([-130, -3, 0, 100])
    x[:, 1:4] = [1e-45, -1e-45, 0]
    expected = oracle.fake_quantize_mx(TABLES["e2m1"], x, mode=mode)
    assert_bits_equal(jf.fake_quantize(x, create_mx_quantizer("e2m1", rounding=mode)), expected, x)


@pytest.mark.parametrize(
    ("shape", "axis", "size"),
    [((70,), 0, 32), ((3, 33), -1, 32), ((40, 5), 0, 32), ((2, 9, 4), 1, 4), ((2, 5), 1, 1000)],
)
def test_blocks_extend_along_axis_and_may_be_partial(shape, axis, size):
    x = np.exp(np.random.default_rng(0).normal(0, 2, shape)).astype(np.float32)
    expected = oracle.fake_quantize_mx(TABLES["e2m1"], x, axis, size=size)
    assert_bits_equal(
        jf.fake_quantize(x, create_mx_quantizer("e2m1", size=size), axis=axis), expected, x
    )


def test_floor_rule_clips_amax():
    assert jf.fake_quantize(np.float32([960, 957]), "mxfp8").tolist() == [896, 896]


def test_block_does_not_span_rows():
    assert jf.fake_quantize(np.float32([[1, 1e6], [1, 1.5]]), "mxfp4")[1].tolist() == [1, 1.5]


def test_scale_code_is_0_for_zero_block_and_255_for_nonfinite_block():
    x = np.float32([[0, 0], [NAN, 1], [INF, 1], [1e-40, 0], [3e38, 1]])
    assert jf.quantize(x, "mxfp4").scales.ravel().tolist() == [0, 255, 255, 0, 252]


@pytest.mark.parametrize("rule", RULES)
def test_input_near_float32_max_stays_finite(rule):
    values = jf.fake_quantize(np.float32([3.4e38, -3e38]), create_mx_quantizer("e2m1", rule))
    assert values.tolist() == [1.5 * 2.0**127, -1.5 * 2.0**127]


def test_float64_input_is_rounded_once():
    x = np.array([[6, 2.5 + 1e-12, 3.5 - 1e-12], [8 - 1e-12, 0.5, 0.5]])
    assert jf.fake_quantize(x, "mxfp4").tolist() == [[6, 3, 3], [6, 0.5, 0.5]]


@pytest.mark.parametrize(
    ("dtype", "exponents"), [(jnp.bfloat16, [-130, -5, 0, 60]), (jnp.float16, [-20, -5, 0, 15])]
)
def test_16_bit_float_dtype_is_preserved_without_extra_rounding(dtype, exponents):
    x = sample_rows(exponents, column_count=40).astype(dtype)
    x[1, 35] = NAN
    expected = oracle.fake_quantize_mx(TABLES["e4m3"], np.nan_to_num(np.float32(x)))
    expected[1, 32:] = NAN
    for values in jf.fake_quantize(x, "mxfp8"), jf.dequantize(jf.quantize(x, "mxfp8")):
        assert values.dtype == dtype
        assert_bits_equal(values, expected)


def test_stochastic_rounding_under_rceil_is_unbiased():
    row = np.float32([7.3, -0.1, 2.2, 0.9])
    quantizer = create_mx_quantizer("e2m1", "rceil", rounding="stochastic")
    values = np.asarray(
        jf.fake_quantize(np.tile(row, (2**16, 1)), quantizer, key=jax.random.key(0))
    )
    assert np.isin(np.abs(values) / 2, TABLES["e2m1"].magnitudes[:-1]).all()
    assert (np.abs(values.mean(0, float) - row) < 4 * values.std(0) / 2**8).all()
