import numpy as np
import pytest

import jfloat as jf
from tests.oracle import NAN, assert_bits_equal
from tests.quantization import reference

SAMPLES = [
    np.random.default_rng(row_count).laplace(size=(row_count, 32)).astype(np.float32)
    for row_count in (40, 24)
]
CONCATENATED = np.concatenate(SAMPLES)
AMAX = np.abs(CONCATENATED).max()


def fake_quantize_int4(x, amax):
    return reference.fake_quantize_integers(x, 4, amax)


def compute_int4_squared_error(x, amax):
    return ((fake_quantize_int4(x, amax) - x) ** 2).sum()


def assert_minimizes_int4_squared_error(x, amax, rtol):
    grid_errors = [compute_int4_squared_error(x, candidate) for candidate in np.arange(1, 9, 0.01)]
    assert compute_int4_squared_error(x, amax) <= (1 + rtol) * min(grid_errors)


def test_amax_of_samples_sets_scale_of_other_tensors():
    quantizer = jf.calibrate(iter(SAMPLES), "int4")
    assert quantizer == jf.Quantizer("int4", jf.PerTensor(AMAX))
    x = CONCATENATED[:3] * 5
    expected = fake_quantize_int4(x, AMAX)
    assert_bits_equal(jf.fake_quantize(x, quantizer), expected)
    assert_bits_equal(jf.dequantize(jf.quantize(x, quantizer)), expected)
    y = jf.matmul(x, np.eye(32, dtype=np.float32), jf.Recipe(activation=quantizer))
    np.testing.assert_allclose(y, expected, rtol=1e-6)


def test_percentile_is_taken_over_magnitudes_of_all_samples():
    samples = [np.arange(0, 50), -np.arange(50, 101)]
    assert jf.calibrate(samples, "e4m3", method="percentile", percentile=90).scaling.amax == 90


@pytest.mark.parametrize("magnitude", [1, 1e-25, 1e30])
def test_mse_method_minimizes_squared_error(magnitude):
    quantizer = jf.calibrate([x * np.float32(magnitude) for x in SAMPLES], "int4", method="mse")
    assert_minimizes_int4_squared_error(CONCATENATED, quantizer.scaling.amax / magnitude, 0.002)


@pytest.mark.parametrize("method", ["max", "percentile", "mse"])
def test_channels_are_calibrated_independently(method):
    quantizer = jf.calibrate(SAMPLES, "int4:channel", method=method, axis=0)
    amax, channel = np.array(quantizer.scaling.amax), CONCATENATED[:, 5]
    assert amax.shape == (1, 32)
    assert amax[0, 5] == jf.calibrate(channel, "int4", method=method).scaling.amax
    if method == "mse":
        # The error of only 64 elements varies more between the search's candidates.
        assert_minimizes_int4_squared_error(channel, amax[0, 5], 0.01)
    else:
        assert amax[0, 5] == np.percentile(np.abs(channel), 100 if method == "max" else 99.99)
    x = CONCATENATED[:7] * 2
    assert_bits_equal(jf.fake_quantize(x, quantizer, axis=0), fake_quantize_int4(x, amax))
    with pytest.raises(ValueError, match="calibrated amax must broadcast to the channels' shape"):
        jf.fake_quantize(CONCATENATED[:32], quantizer, axis=1)


def test_nvfp4_calibrates_tensor_scale_and_keeps_block_scales_dynamic():
    quantizer = jf.calibrate(CONCATENATED, "nvfp4")
    expected = reference.fake_quantize(CONCATENATED, "nvfp4")
    assert_bits_equal(jf.fake_quantize(CONCATENATED[:2], quantizer), expected[:2])
    np.testing.assert_allclose(jf.fake_quantize(np.float32([3e38]), quantizer), AMAX, rtol=1e-6)
    mse_quantizer = jf.calibrate(SAMPLES, "nvfp4", method="mse")
    values = np.concatenate([jf.fake_quantize(x, mse_quantizer) for x in SAMPLES])
    assert ((values - CONCATENATED) ** 2).sum() < ((expected - CONCATENATED) ** 2).sum()


@pytest.mark.parametrize("scaling", [jf.PerTensor(1), jf.PerChannel(1)])
def test_calibrated_scale_propagates_nan(scaling):
    quantizer = jf.Quantizer("int8", scaling)
    assert_bits_equal(jf.dequantize(jf.quantize([1.0, 0.0], quantizer)), [1, 0])
    assert np.isnan(jf.dequantize(jf.quantize([1, NAN], quantizer))[1])


def test_channel_calibrated_on_zeros_saturates_near_zero():
    quantizer = jf.calibrate(np.float32([[0, 127]]), "int8:channel", axis=0)
    values = jf.fake_quantize(np.float32([[100, 100], [0, 0]]), quantizer, axis=0)
    np.testing.assert_allclose(values, [[0, 100], [0, 0]], atol=1e-42)


def test_gradient_quantizer_does_not_inherit_calibrated_amax():
    assert jf.as_recipe(jf.Quantizer("e4m3", jf.PerTensor(2))).gradient.scaling == jf.PerTensor()


@pytest.mark.parametrize(
    ("samples", "quantizer", "options", "message"),
    [
        (CONCATENATED, "mxfp4", {}, "a calibrated amax needs tensor_scale=True"),
        (CONCATENATED, "af8", {}, "must have a scale to calibrate; got af8"),
        ([], "e4m3", {}, "samples must have at least one element"),
        ([CONCATENATED, [NAN]], "e4m3", {}, "samples must be finite; got nan in sample 1"),
        (CONCATENATED, "e4m3", {"percentile": 99}, "got percentile=99 and method='max'"),
        (
            CONCATENATED,
            "e4m3",
            {"method": "percentile", "percentile": 0},
            "percentile must be above 0 .*; got percentile=0",
        ),
        (SAMPLES, "e4m3:channel", {}, "samples must have the same channels"),
        (CONCATENATED, "e4m3:tensor:stochastic", {"method": "mse"}, "rounding needs a key"),
        (np.eye(1, 10**5), "int8", {"method": "percentile"}, "of these sparse samples is 0"),
    ],
)
def test_invalid_argument_raises(samples, quantizer, options, message):
    with pytest.raises(ValueError, match=message):
        jf.calibrate(samples, quantizer, **options)
