import ml_dtypes
import numpy as np
import pytest

import jfloat as jf
from tests import oracle
from tests.oracle import assert_bits_equal


@pytest.mark.parametrize(
    "mode", [*oracle.DETERMINISTIC_MODES, ("A", 3, 5), ("B", 22, 2**21), ("C", 2, 1)]
)
@pytest.mark.parametrize(("bits", "signed"), [(1, True), (1, False), (4, False), (8, True)])
def test_round_and_encode_match_oracle_and_clamp(bits, signed, mode):
    format, codebook = jf.IntFormat(bits, signed), oracle.create_integer_codebook(bits, signed)
    options = {"rounding": mode}
    if isinstance(mode, tuple):
        variant, bit_count, random_bits = mode
        options = {"rounding": jf.Stochastic(bit_count, variant), "random_bits": random_bits}
    for dtype, overflow in ((np.float32, "auto"), (np.float64, "saturate")):
        x = codebook.generate_boundary_inputs(8, dtype)
        expected = [codebook.round(value, mode, overflow) for value in x.tolist()]
        assert_bits_equal(jf.round(x, format, overflow=overflow, **options), expected, x)
    x = x[~np.isnan(x)]
    expected_codes = [codebook.encode(value, mode) for value in x.tolist()]
    assert jf.encode(x, format, overflow="saturate", **options).tolist() == expected_codes


@pytest.mark.parametrize("name", ["int1", "int2", "int4", "uint1", "uint2", "uint4"])
def test_limits_and_codes_match_ml_dtypes(name):
    dtype = getattr(ml_dtypes, name)
    format, info = jf.as_format(dtype), ml_dtypes.iinfo(dtype)
    assert (format.bits, format.min, format.max) == (info.bits, info.min, info.max)
    assert_bits_equal(format.values(), np.arange(2**info.bits, dtype=np.uint8).view(dtype))


def test_24_bit_integers_round_exactly_and_wider_ones_raise():
    x = [2**24 - 1.5, 2**23 + 0.5, -(2**23) - 0.75, 1e300]
    assert jf.round(x, "uint24").tolist() == [2**24 - 2, 2**23, 0, 2**24 - 1]
    assert jf.round(np.float32(x[:3]), "int24").tolist() == [2**23 - 1, 2**23 - 1, -(2**23)]
    with pytest.raises(ValueError, match="bits must be from 1 to 24; got 32"):
        jf.as_format(np.int32)


@pytest.mark.parametrize("mode", ["nearest_even", "up"])
def test_fixed_point_matches_integers_divided_by_power_of_two(mode):
    format, codebook = jf.as_format("int8/64"), oracle.Codebook(np.arange(256).astype(np.int8) / 64)
    assert format == jf.IntFormat(8, fraction_bits=6)
    assert_bits_equal(format.values(), codebook.values_by_code)
    x = codebook.generate_boundary_inputs()
    expected = [codebook.round(value, mode) for value in x.tolist()]
    assert_bits_equal(jf.round(x, format, rounding=mode), expected, x)
    x = x[np.isfinite(x)]
    expected_codes = [codebook.encode(value, mode) for value in x.tolist()]
    assert jf.encode(x, format, rounding=mode).tolist() == expected_codes
    with pytest.raises(ValueError, match=r"divisor .* must be a power of two; got int8/100"):
        jf.as_format("int8/100")
