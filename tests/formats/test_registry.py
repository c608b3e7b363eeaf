import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jfloat as jf


def test_name_dtype_and_constructor_give_equal_formats():
    aliases = ["e4m3", "E4M3", "float8_e4m3fn", jnp.float8_e4m3fn, ml_dtypes.float8_e4m3fn]
    assert {jf.as_format(alias) for alias in aliases} == {jf.FloatFormat(4, 3)}
    assert jf.as_format("AF8") == jf.AetherFormat(4, 3, 7)
    assert jf.as_format("e8m7").name == "bf16"


@pytest.mark.parametrize(
    ("name", "max_value", "has_inf"),
    [
        ("e4m3", 448, False),
        ("float8_e4m3", 240, True),
        ("e3m0", 16, False),
        ("e1m2", 3.5, False),
        ("e0m3", 1.75, False),
        ("e3m3", 30, False),
        ("e3m4", 15.5, True),
    ],
)
def test_name_determines_max_and_has_inf(name, max_value, has_inf):
    format = jf.as_format(name)
    assert (format.max, format.has_inf) == (max_value, has_inf)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("ue5m3", ml_dtypes.float8_e5m3fnu),
        ("ue4m3", ml_dtypes.float8_e4m3fn),  # The codes whose sign bit is 0.
        ("ue8m0", ml_dtypes.float8_e8m0fnu),
        ("e4m3_fnuz", ml_dtypes.float8_e4m3fnuz),
        ("e5m2_fnuz", ml_dtypes.float8_e5m2fnuz),
    ],
)
def test_vendor_name_has_values_of_vendor_format(name, dtype):
    expected = np.arange(128 if name == "ue4m3" else 256, dtype=np.uint8).view(dtype)
    np.testing.assert_array_equal(jf.as_format(name).values(), expected.astype(np.float32))


@pytest.mark.parametrize(
    "format",
    [
        jf.FloatFormat(5, 3, signed=False, specials="ieee"),
        jf.FloatFormat(4, 3, signed=False, specials="none"),
        jf.FloatFormat(8, 0, signed=False),
        jf.FloatFormat(4, 3, specials="fnuz"),
        jf.FloatFormat(5, 2, specials="fnuz"),
    ],
    ids=repr,
)
def test_name_of_variant_of_vendor_format_round_trips(format):
    assert jf.as_format(format.name) == format


def test_unknown_name_raises_with_closest_match():
    with pytest.raises(ValueError, match="unknown format 'af88'; did you mean af8"):
        jf.as_format("af88")


@pytest.mark.parametrize("format", [None, 8, dict])
def test_argument_of_other_type_raises(format):
    with pytest.raises(TypeError, match=f"format must be a name such as .*; got {format!r}"):
        jf.as_format(format)


@pytest.mark.parametrize("dtype", [ml_dtypes.complex32, np.float64])
def test_dtype_that_does_not_fit_in_float32_raises(dtype):
    with pytest.raises(ValueError, match=f"must be real and fit in float32; got {np.dtype(dtype)}"):
        jf.as_format(dtype)
