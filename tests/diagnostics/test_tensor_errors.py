import math

import jax
import numpy as np
import pytest

import jfloat as jf
from tests import oracle
from tests.oracle import TABLES


def test_metrics_match_their_definitions():
    stats = jf.error_stats([0.0, 0.1, -2.25, 6.0, 8.0, -9.0], "e2m1:unscaled")
    signal, noise = 0.1**2 + 2.25**2 + 6**2 + 8**2 + 9**2, 0.1**2 + 0.25**2 + 2**2 + 3**2
    assert (stats.max_error, stats.underflow, stats.saturated) == (3, 1 / 6, 2 / 6)
    assert stats.mse == pytest.approx(noise / 6)
    assert stats.sqnr == pytest.approx(10 * math.log10(signal / noise))


def test_errors_match_published_tiny_fp8_demo():
    stats = jf.error_stats((np.arange(384) - 192) * 0.02, "e4m3:unscaled")
    assert (round(stats.max_error, 6), round(stats.mse, 5)) == (0.12, 0.00282)
    assert stats.bits_per_element == 8


@pytest.mark.parametrize("magnitude", [2.0**-135, 1e-25, 1, 1e37])
def test_squared_errors_neither_underflow_nor_overflow(magnitude):
    x = np.float32(np.random.default_rng(0).normal(size=(3, 64)) * magnitude)
    errors = oracle.fake_quantize_mx(TABLES["e4m3"], x).astype(np.float32).astype(float) - x
    stats = jf.error_stats(x, "mxfp8")
    assert stats.mse == pytest.approx((errors**2).mean(), rel=1e-5, abs=0)
    assert stats.max_error == pytest.approx(np.abs(errors).max(), rel=1e-6, abs=0)
    assert stats.bits_per_element == 8.25


def test_small_error_is_exact_next_to_huge_element():
    stats = jf.error_stats(np.float32([2.0**120, 1 + 2.0**-9]), "bf16")
    assert (stats.max_error, stats.mse) == (2.0**-9, 2.0**-19)


def test_float64_input_is_measured_without_conversion_to_float32():
    stats = jf.error_stats(np.array([1e100, 0]), "e4m3")
    assert (stats.max_error, stats.saturated) == (1e100, 0.5)


def test_counts_include_every_chunk_of_large_tensor():
    x = np.resize(np.float32([0.1, 7, 1]), 3 * 50021)
    stats = jf.error_stats(x, "e2m1:unscaled")
    assert (stats.size, stats.underflow_count, stats.saturated_count) == (x.size, 50021, 50021)


def test_saturation_limit_depends_on_scale_of_each_tile():
    x = np.random.default_rng(0).normal(size=(200, 40)).astype(np.float32)
    assert jf.error_stats(x, "e4m3:channel").saturated == 0
    assert jf.error_stats(x, "uint8").saturated == (x < 0).mean()
    limits = 6 * 2.0 ** (np.floor(np.log2(np.abs(x).max(0))) - 2)
    assert jf.error_stats(x, "e2m1:mx200", axis=0).saturated == (np.abs(x) > limits).mean()


def test_statistics_of_tree_merge_its_float_leaves():
    tree = {"a": np.float32([7, 1]), "b": [np.float32([0.1] * 6)], "step": np.int32(99)}
    stats = jf.error_stats(tree, "e2m1:unscaled", axis=-2)
    assert (stats.size, stats.max_error, stats.saturated, stats.underflow) == (8, 1, 1 / 8, 6 / 8)
    packed = tree | {"a": jf.quantize(tree["a"], "e2m1:unscaled")}
    assert jf.error_stats(tree, packed).mse == 0.5


def test_nonfinite_values_are_counted_and_make_error_metrics_nan():
    stats = jf.error_stats([[np.nan, 1], [2, 4]], "mxfp4") + jf.error_stats(1.0, "mxfp4")
    assert stats.nonfinite == 2 / 5
    assert np.isnan([stats.sqnr, stats.mse, stats.max_error]).all()


def test_sqnr_without_error_is_infinite():
    assert jf.error_stats(np.zeros(3), "nf4").sqnr == jf.error_stats([], "nf4").sqnr == math.inf


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match=r"must have the same shape; got \(3,\) and \(2,\)"):
        jf.error_stats(np.ones(3), jf.quantize(np.ones(2), "e4m3"))
    with pytest.raises(TypeError, match="cannot run under jit"):
        jax.jit(lambda x: jf.error_stats(x, "e4m3").mse)(np.ones(2))
