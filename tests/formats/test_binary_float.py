import ml_dtypes
import numpy as np
import pytest
from hypothesis import assume, given, settings, strategies as st

import jfloat as jf
from tests import oracle
from tests.oracle import assert_bits_equal

DTYPES = [
    ml_dtypes.float8_e4m3fn,
    ml_dtypes.float8_e5m2,
    ml_dtypes.float4_e2m1fn,
    ml_dtypes.float6_e2m3fn,
    ml_dtypes.float6_e3m2fn,
    ml_dtypes.float8_e3m4,
    ml_dtypes.float8_e4m3,
    ml_dtypes.float8_e4m3fnuz,
    ml_dtypes.float8_e4m3b11fnuz,
    ml_dtypes.float8_e5m2fnuz,
    ml_dtypes.bfloat16,
    np.float16,
    ml_dtypes.float8_e5m3fnu,
    ml_dtypes.float8_e8m0fnu,
]

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in cast")


def list_codes(dtype):
    bits = ml_dtypes.finfo(dtype).bits
    return np.arange(2**bits).astype(np.uint8 if bits <= 8 else np.uint16)


@pytest.mark.parametrize("dtype", DTYPES)
def test_decode_matches_ml_dtypes_for_every_code(dtype):
    codes = list_codes(dtype)
    assert_bits_equal(jf.decode(codes, dtype), codes.view(dtype), codes)
    assert_bits_equal(jf.as_format(dtype).values(), codes.view(dtype), codes)


@pytest.mark.parametrize("dtype", DTYPES)
def test_round_and_encode_match_ml_dtypes_at_every_boundary(dtype):
    values = list_codes(dtype).view(dtype).astype(np.float64)
    magnitudes = np.unique(np.abs(values[np.isfinite(values)]))
    first_overflow = 2 * magnitudes[-1] - magnitudes[-2]
    x = oracle.generate_boundary_inputs(oracle.FloatTable([], [*magnitudes, first_overflow], []))
    x = x[~np.isnan(x)]
    expected = x.astype(dtype)
    assert_bits_equal(jf.round(x, dtype, overflow="nonfinite"), expected, x)
    codes = jf.encode(x, dtype, overflow="nonfinite")
    np.testing.assert_array_equal(codes, expected.view(codes.dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_limits_match_finfo(dtype):
    format, info = jf.as_format(dtype), ml_dtypes.finfo(dtype)
    for attribute in ("bits", "max", "smallest_normal", "smallest_subnormal"):
        assert getattr(format, attribute) == float(getattr(info, attribute))


@settings(max_examples=100)
@given(
    exponent_bits=st.integers(0, 8),
    mantissa_bits=st.integers(0, 5),
    bias=st.one_of(st.integers(-3, 20), st.integers(-126, 150)),
    specials=st.one_of(
        st.sampled_from(["ieee", "fn", "fnuz", "none"]),
        st.builds(jf.Specials, st.integers(0, 3), st.booleans(), st.booleans()),
    ),
    signed=st.sampled_from([True, True, False]),
    options=st.sampled_from([{}, {}, {"subnormals": False}, {"zero": False}]),
    mode=st.sampled_from(oracle.DETERMINISTIC_MODES),
    overflow=st.sampled_from(["auto", "saturate", "nonfinite"]),
    dtype=st.sampled_from([np.float32, np.float32, np.float64]),
)
def test_arbitrary_format_matches_oracle(
    exponent_bits, mantissa_bits, bias, specials, signed, options, mode, overflow, dtype
):
    assume(specials != "ieee" or (exponent_bits and mantissa_bits))
    is_negative_zero_nan = specials == "fnuz" or not getattr(specials, "negative_zero", True)
    has_zero = options.get("zero", True)
    signed &= has_zero
    assume(signed or not is_negative_zero_nan)
    assume(getattr(specials, "nans", 1) + 2 < 2 ** (exponent_bits + mantissa_bits))
    table = oracle.create_binary_table(
        exponent_bits, mantissa_bits, bias, specials, signed, **options
    )
    assume(len(table.magnitudes) > 2 and table.max < 2.0**128)
    assume(has_zero - bias - mantissa_bits >= -149)
    assume(table.max == max(value for value in table.values_by_code if value < np.inf))
    format = jf.FloatFormat(
        exponent_bits, mantissa_bits, bias, specials=specials, signed=signed, **options
    )
    assert jf.as_format(format.name) == format
    assert_bits_equal(format.values(), table.values_by_code)
    x = oracle.generate_boundary_inputs(table, sample_count=100, dtype=dtype)
    expected = oracle.round_array(table, x, mode, overflow)
    assert_bits_equal(jf.round(x, format, rounding=mode, overflow=overflow), expected, x)
    has_code = table.has_nan | ~np.isnan(expected)
    codes = jf.encode(np.where(has_code, x, table.max), format, rounding=mode, overflow=overflow)
    decoded = np.float32(table.values_by_code)[codes]
    assert_bits_equal(decoded[has_code], expected[has_code], x[has_code])


@pytest.mark.parametrize(
    ("x", "mode", "expected"),
    [
        ([1.125, 1.25, 5], "up", [2, 2, 8]),
        ([1.5, 3, 1e-45, 0, -1], None, [2, 4, 2.0**-127, np.nan, np.nan]),
    ],
)
def test_e8m0_rounds_to_positive_power_of_two_or_nan(x, mode, expected):
    assert_bits_equal(jf.round(x, "e8m0", rounding=mode), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"zero": False}, "zero=False needs an unsigned format"),
        ({"signed": False, "specials": "fnuz"}, "has no -0 to use as NaN"),
    ],
)
def test_conflicting_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        jf.FloatFormat(3, 2, **options)


def test_fp32_casts_preserve_every_bit():
    x = np.random.default_rng(0).integers(0, 2**32, 10_000, np.uint32).view(np.float32)
    x = np.append(x[~np.isnan(x)], np.float32([3.0, np.inf, -0.0, 1e-45]))
    for mode in oracle.DETERMINISTIC_MODES:
        assert_bits_equal(jf.round(x, "fp32", rounding=mode), x)
    np.testing.assert_array_equal(jf.encode(x, "fp32"), x.view(np.uint32))
    assert_bits_equal(jf.decode(x.view(np.uint32), "fp32"), x)


def test_tf32_matches_oracle():
    table = oracle.create_binary_table(8, 10, 127, "ieee")
    x = oracle.generate_boundary_inputs(table, sample_count=300)
    assert_bits_equal(jf.round(x, "tf32"), oracle.round_array(table, x), x)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((9, 3), ValueError, "exponent_bits must be from 0 to 8; got 9"),
        ((4.0, 3), TypeError, "exponent_bits must be an integer; got 4.0"),
        ((8, 3, 1), ValueError, r"must fit in float32, .*; got e8m3b1, .* below 2\^254"),
        ((8, 23, 150), ValueError, r"must fit in float32, .*; got e8m23b150, from 2\^-172"),
        ((0, 0), ValueError, "needs a positive value; got e0m0"),
        ((7, 0), ValueError, "specials='ieee' needs an exponent bit and a mantissa bit; got e7m0"),
    ],
)
def test_invalid_widths_or_bias_raise(arguments, error, message):
    with pytest.raises(error, match=message):
        jf.FloatFormat(*arguments)
