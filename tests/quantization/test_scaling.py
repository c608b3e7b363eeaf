"""Float scales for tensors, channels, blocks and 2-D tiles, including NVFP4 and NF4."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jfloat as jf
from tests import oracle
from tests.oracle import NF4_VALUES, TABLES, assert_bits_equal
from tests.quantization import reference
from tests.quantization.reference import sample_heavy_tailed

KEY = jax.random.key(0)


def assert_quantizes_to(expected, x, quantizer, axis=-1):
    """Check both `fake_quantize` and the round trip through a `QuantizedArray`."""
    assert_bits_equal(jf.fake_quantize(x, quantizer, axis=axis), expected, x)
    assert_bits_equal(jf.dequantize(jf.quantize(x, quantizer, axis=axis)), expected, x)


@pytest.mark.parametrize("name", ["e4m3", "e5m2", "e2m1"])
@pytest.mark.parametrize("shape", [(7,), (40, 33), (3, 9, 50)])
def test_format_name_selects_tensor_scale(name, shape):
    rng = np.random.default_rng(0)
    for magnitude in (1e-25, 1e-3, 1, 3.7, 1e4, 1e30, 5e37):
        x = (rng.normal(size=shape) * magnitude).astype(np.float32)
        elements, scale = oracle.quantize_per_tensor(TABLES[name], x)
        assert_bits_equal(jf.fake_quantize(x, name), elements * scale, x)


def test_ties_under_tensor_scale_match_ieee_division():
    x = oracle.generate_boundary_inputs(TABLES["e4m3"])
    x = x[np.abs(x) <= 448] * np.float32(0.0123)
    assert_bits_equal(jf.fake_quantize(x, "e4m3"), reference.fake_quantize(x, "e4m3"), x)


@pytest.mark.parametrize("quantizer", ["e4m3:channel", "e4m3:block2000", "e4m3"])
def test_ties_match_ieee_division_under_vmap(quantizer):
    ties = oracle.generate_boundary_inputs(TABLES["e4m3"])
    x = ties[np.abs(ties) <= 448] * np.float32([[0.0123], [77.7]])
    expected = oracle.fake_quantize_tiles(TABLES["e4m3"], x, {1: 2000})
    assert_bits_equal(jax.vmap(lambda row: jf.fake_quantize(row, quantizer))(x), expected, x)


@pytest.mark.parametrize("amax", [1e-40, 3e-38, 3e38])
def test_tensor_scale_matches_oracle_at_limits_of_float32(amax):
    x = np.float32([amax, -amax / 2, amax / 7, 0])
    assert_bits_equal(jf.fake_quantize(x, "e4m3"), reference.fake_quantize(x, "e4m3"), x)


@pytest.mark.parametrize("amax", [0, 1e-40, 3e-38, 3e38])
def test_channel_scales_match_oracle_at_limits_of_float32(amax):
    x = np.float32([[amax, -amax / 2, amax / 7, 0], [1, 2, 3, 4]])
    assert_quantizes_to(oracle.fake_quantize_tiles(TABLES["e4m3"], x, {1: 4}), x, "e4m3:channel")


@pytest.mark.parametrize(
    ("scaling", "shape", "axis", "tile_lengths"),
    [
        ("channel", (5, 300), -1, {1: 300}),
        ("channel", (72, 3, 2), 0, {0: 72}),
        ("block32", (3, 70), 1, {1: 32}),
        ("block3", (2, 10, 4), 1, {1: 3}),
        ("block16x16", (40, 33), -1, {0: 16, 1: 16}),
        ("block2x8", (3, 17, 5), 1, {1: 8, 2: 2}),
        ("block2x8", (2, 5, 17), 2, {1: 2, 2: 8}),
        ("block4x4", (9,), 0, {0: 4}),
    ],
)
def test_float32_tile_scales_match_oracle(scaling, shape, axis, tile_lengths):
    x = sample_heavy_tailed(shape)
    expected = oracle.fake_quantize_tiles(TABLES["e2m1"], x, tile_lengths)
    assert_quantizes_to(expected, x, f"e2m1:{scaling}", axis)


@pytest.mark.parametrize(
    ("format", "scale_format", "rule", "tensor_scale"),
    [
        ("e2m1", "e4m3", "nearest", False),
        ("e2m1", "e4m3", "rceil", True),
        ("e2m3", "e5m2", "floor", True),
        ("e3m0", "e3m2", "nearest", True),
        ("e4m3", "fp16", "nearest", False),
        ("af8", "bf16", "rceil", False),
        ("hif8", "e4m3", "ceil", False),
        ("e2m1", "af8", "nearest", False),
    ],
)
def test_combination_of_element_and_scale_formats_matches_oracle(
    format, scale_format, rule, tensor_scale
):
    x = sample_heavy_tailed((6, 20)) * np.float32([[0], [1e-6], [1e-3], [1], [50], [1e5]])
    expected = oracle.fake_quantize_tiles(
        TABLES[format], x, {1: 8}, TABLES[scale_format], rule, tensor_scale
    )
    scaling = jf.Blocks(8, scale_format, rule, tensor_scale=tensor_scale)
    assert_quantizes_to(expected, x, jf.Quantizer(format, scaling))


def test_nvfp4_matches_torchao(peers):
    recorded = np.load(peers / "nvfp4.npz")
    assert_quantizes_to(recorded["values"], recorded["x"], "nvfp4")
    packed = jf.quantize(recorded["x"], "nvfp4")
    assert_bits_equal(packed.tensor_scale, recorded["tensor_scale"].reshape(()))
    np.testing.assert_array_equal(packed.scales, recorded["scales"])
    assert packed.codes.tolist() == [oracle.pack_codes(row, 4) for row in recorded["codes"]]


def test_nf4_matches_bitsandbytes(peers):
    recorded = np.load(peers / "nf4.npz")
    assert_quantizes_to(recorded["values"], recorded["x"], "nf4")
    packed = jf.quantize(recorded["x"], "nf4")
    assert_bits_equal(packed.scales, recorded["absmax"])
    assert packed.codes.tolist() == [oracle.pack_codes(row, 4) for row in recorded["codes"]]


@pytest.mark.parametrize("amax", [1e-32, 1e-20, 1, 1e30, 3e38])
def test_nvfp4_matches_oracle(amax):
    x = sample_heavy_tailed((8, 48))
    x[1, :16], x[2] = 0, x[2] * 1e-7  # A block of zeros, and blocks whose scales are clamped.
    x = np.float32(x / np.abs(x).max() * np.float64(amax))
    assert_quantizes_to(reference.fake_quantize(x, "nvfp4"), x, "nvfp4")


@pytest.mark.parametrize("amax", [1e-36, 1e-40])
def test_nvfp4_preserves_elements_when_reciprocal_scale_overflows_float32(amax):
    elements = np.float32([[6, -3, 1.5, 0]])
    x = np.float32(np.float64(elements) / 6 * amax)
    tensor_scale = np.abs(x).max() / np.float32(6 * 448)
    block_scale = np.float32(oracle.round_scalar(TABLES["e4m3"], float(x.max() / 6 / tensor_scale)))
    assert_quantizes_to(elements * (block_scale * tensor_scale), x, "nvfp4")


@pytest.mark.parametrize("amax", [0, 1e-40, 1.1e-38, 1e-30, 1, 0.37, 3e38])
def test_nf4_matches_oracle_at_every_boundary(amax):
    midpoints = (NF4_VALUES[:-1] + NF4_VALUES[1:]) / 2
    neighbours = [np.nextafter(midpoints, direction) for direction in (-1, 1)]
    row = np.concatenate([[1], NF4_VALUES, midpoints, *neighbours])
    x = (row.astype(np.float32) * np.float32(amax))[None]
    codes, scales = oracle.quantize_nf4(NF4_VALUES, x)
    assert_quantizes_to(NF4_VALUES[codes] * scales, x, "nf4")
    assert_bits_equal(jf.quantize(x, "nf4").scales, scales)


@pytest.mark.parametrize("quantizer", ["nvfp4", "nf4", "e4m3:block2x2", "mxint8"])
def test_outlier_does_not_degrade_other_tiles(quantizer):
    x = np.float32([[1, 6e3], [1, 1], [1.5, -1.5]])
    np.testing.assert_allclose(jf.fake_quantize(x, quantizer)[2], [1.5, -1.5], rtol=0.07)


def test_stochastic_rounding_is_biased_only_if_scale_rule_clips():
    # 4.3 / 6 lies just above the E4M3 value 0.6875, so the nearest scale clips 4.3.
    x = np.tile(np.float32([4.3, -0.1, 2.2]), (2**15, 1))
    means = {}
    for rule in ("nearest", "rceil"):
        quantizer = jf.Quantizer("e2m1", jf.Blocks(4, "e4m3", rule), "stochastic")
        means[rule] = np.asarray(jf.fake_quantize(x, quantizer, key=KEY)).mean(0, float)
    assert means["nearest"][0] == 6 * 0.6875
    np.testing.assert_allclose(means["rceil"], x[0], atol=0.015)
    assert jf.as_recipe("e2m1:block4,e4m3").gradient.scaling.rule == "rceil"


@pytest.mark.parametrize("magnitude", [1e-33, 1, 1e30])
def test_matmul_tiles_each_operand_along_its_contracting_axis(magnitude):
    """The blocks divide the forward matmul's 32 features, but not wgrad's 21 tokens."""
    x = sample_heavy_tailed((21, 32)) * np.float32(magnitude)
    w, dy = np.split(sample_heavy_tailed((53, 5)), [32])
    quantizer = jf.Quantizer("e2m1", jf.Blocks(16, "e4m3", tensor_scale=True, reciprocal=True))
    recipe = jf.Recipe(quantizer, "e2m1:block16", "e4m3:channel")
    y, vjp = jax.vjp(lambda x, w: jf.matmul(x, w, recipe), x, w)

    def quantize_blocks(operand, format, axis, block_length):
        return np.float64(oracle.fake_quantize_tiles(TABLES[format], operand, {axis: block_length}))

    expected_results = [
        reference.fake_quantize(x, "nvfp4") @ quantize_blocks(w, "e2m1", 0, 16),
        quantize_blocks(dy, "e4m3", 1, 5) @ quantize_blocks(w, "e2m1", 1, 16).T,
        reference.fake_quantize(x.T, "nvfp4") @ quantize_blocks(dy, "e4m3", 0, 21),
    ]
    for actual, expected in zip((y, *vjp(dy)), expected_results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jf.Blocks(0), r"size must be from 1 to \d+; got 0"),
        (lambda: jf.Blocks((1, 2, 3)), "size must be an integer or a pair"),
        (lambda: jf.Blocks(16, tensor_scale=True), "needs a scale_format whose range .*; got e8m0"),
        (lambda: jf.Blocks(16, "e2m1b5"), "scale_format must have a max of at least 1"),
        (lambda: jf.PerTensor(-1), "amax must be a finite, non-negative float32; got -1"),
        (lambda: jf.PerTensor(jnp.ones(2)), r"amax must be one number; got shape \(2,\)"),
    ],
)
def test_invalid_argument_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()
