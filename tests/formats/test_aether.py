import ml_dtypes
import numpy as np
import pytest
from flax import linen as nn
from hypothesis import assume, given, strategies as st
from numpy.testing import assert_array_equal

import jfloat as jf
from tests import oracle
from tests.oracle import TABLES, assert_bits_equal


def find_canonical_codes(table, values):
    """Return the canonical code of each finite value, complemented if the value is negative."""
    codes = np.array(table.codes)[np.searchsorted(table.magnitudes, np.abs(values))]
    return np.where(np.signbit(values), len(table.values_by_code) - 1 - codes, codes)


@pytest.mark.parametrize("name", ["af8", "af16"])
def test_decode_matches_oracle_for_every_code(name):
    table = TABLES[name]
    assert_bits_equal(jf.decode(np.arange(len(table.values_by_code)), name), table.values_by_code)


@pytest.mark.parametrize("name", ["af8", "af16"])
def test_round_and_encode_match_oracle_at_every_boundary(name):
    table = TABLES[name]
    x = oracle.generate_boundary_inputs(table)
    expected = oracle.round_array(table, x)
    assert_bits_equal(jf.round(x, name), expected, x)
    is_finite = np.isfinite(expected)
    codes = np.asarray(jf.encode(x, name))
    assert_array_equal(codes[is_finite], find_canonical_codes(table, expected[is_finite]))


@pytest.mark.parametrize(
    ("name", "max_value", "codes"),
    [
        ("af8", 57344, [0x3A, 0x77, 0x78, 0x7F, 0x7F, 0xC5, 0xFF]),
        ("af16", 255 * 2.0**120, [0x3F40, 0x7EFF, 0x7F00, 0x7FFF, 0x7FFF, 0xC0BF, 0xFFFF]),
    ],
)
def test_one_max_and_special_values_have_expected_codes(name, max_value, codes):
    assert jf.as_format(name).max == max_value
    x = np.float32([1, max_value, np.inf, np.nan, -np.nan, -1, -0.0])
    assert jf.encode(x, name).tolist() == codes


def test_af8_is_subset_of_e5m2_with_171_finite_values():
    values = jf.as_format("af8").values()
    finite_values = np.unique(values[np.isfinite(values)])
    assert len(finite_values) == 171
    assert_bits_equal(finite_values.astype(ml_dtypes.float8_e5m2), finite_values)
    assert jf.round([61439.0, 61440.0, 2.0**-14], "af8").tolist() == [57344, np.inf, 0]


@pytest.mark.parametrize(("name", "signed_dtype"), [("af8", np.int8), ("af16", np.int16)])
def test_signed_codes_are_monotonic_in_value(name, signed_dtype):
    x = oracle.generate_boundary_inputs(TABLES[name])
    codes = np.asarray(jf.encode(np.sort(x[~np.isnan(x) & (x != 0)]), name)).view(signed_dtype)
    assert (codes[:-1] <= codes[1:]).all()
    # Each finite magnitude and Inf, in both signs.
    assert len(np.unique(codes)) == 2 * len(TABLES[name].magnitudes)


@given(
    st.integers(2, 7),
    st.integers(2, 6),
    st.integers(-5, 75),
    st.sampled_from(oracle.DETERMINISTIC_MODES),
)
def test_arbitrary_widths_and_bias_match_oracle(exponent_bits, mantissa_bits, bias, mode):
    table = oracle.create_aether_table(exponent_bits, mantissa_bits, bias)
    assume(table.max < 2.0**128 and table.magnitudes[1] >= 2.0**-149)
    format = jf.AetherFormat(exponent_bits, mantissa_bits, bias)
    assert_bits_equal(format.values(), table.values_by_code)
    x = oracle.generate_boundary_inputs(table, sample_count=100)
    expected = oracle.round_array(table, x, mode)
    assert_bits_equal(jf.round(x, format, rounding=mode), expected, x)
    is_finite = np.isfinite(expected)
    codes = np.asarray(jf.encode(x, format, rounding=mode))
    assert_array_equal(codes[is_finite], find_canonical_codes(table, expected[is_finite]))


@pytest.mark.parametrize("parameters", [(4, 3, 7), (3, 2, 3), (5, 6, 15)])
def test_relu_maximum_and_max_pool_of_codes_match_float_operations(parameters):
    format, table = jf.AetherFormat(*parameters), oracle.create_aether_table(*parameters)
    values, max_code = np.float32(table.values_by_code), len(table.values_by_code) - 1
    inf_and_nan_codes = np.flatnonzero(~np.isfinite(values))[:2]
    positive_codes = [*table.codes[:-1], *inf_and_nan_codes]
    negative_codes = [max_code - code for code in positive_codes]
    a, b = np.random.default_rng(0).choice(positive_codes + negative_codes, (2, 3, 9, 8, 20))
    assert_array_equal(values[format.relu(a)], np.maximum(values[a], 0))
    assert_array_equal(values[format.maximum(a, b)], np.maximum(values[a], values[b]))
    assert format.relu(a).dtype == np.min_scalar_type(max_code)
    windows = values[a][:, :8].reshape(3, 4, 2, 4, 2, 20)
    assert_array_equal(values[format.max_pool(a, (2, 2), (2, 2))], windows.max((2, 4)))
    a[np.isnan(values[a])] = 0
    for options in [((3, 2), None, "SAME"), ((2, 1), (3, 1), [(2, 1), (0, 0)])]:
        assert_array_equal(values[format.max_pool(a, *options)], nn.max_pool(values[a], *options))
    with pytest.raises(TypeError, match="window_shape and strides must have a length for each"):
        format.max_pool(a, 2)


def test_32_bit_codes_are_monotonic_and_round_trip():
    format, x = jf.AetherFormat(7, 24), np.float32([-3e38, -1.5, -1e-30, 0, 2**-146, 1, 3e38])
    assert (np.diff(np.asarray(jf.encode(x, format)).view(np.int32).astype(int)) > 0).all()
    representable = np.float32([-1.5, 0, 1])
    assert_bits_equal(jf.decode(jf.encode(representable, format), format), representable)
