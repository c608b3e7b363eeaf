import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jfloat as jf
from tests import oracle
from tests.oracle import INF, NAN, TABLES, assert_bits_equal


@pytest.mark.parametrize("mode", oracle.DETERMINISTIC_MODES)
@pytest.mark.parametrize("name", TABLES)
def test_round_and_encode_match_oracle_under_every_overflow_rule(name, mode):
    table = TABLES[name]
    x = oracle.generate_boundary_inputs(table, sample_count=150)
    for overflow in ("auto", "saturate", "nonfinite"):
        expected = oracle.round_array(table, x, mode, overflow)
        assert_bits_equal(jf.round(x, name, rounding=mode, overflow=overflow), expected, x)
        has_code = table.has_nan | ~np.isnan(expected)
        codes = jf.encode(np.where(has_code, x, 1), name, rounding=mode, overflow=overflow)
        assert_bits_equal(
            np.float32(table.values_by_code)[codes][has_code], expected[has_code], x[has_code]
        )


@pytest.mark.parametrize(
    ("name", "overflow", "expected"),
    [
        ("e4m3", "auto", [448, 448, 448, NAN, NAN]),
        ("e4m3", "saturate", [448, 448, 448, -448, NAN]),
        ("e4m3", "nonfinite", [448, NAN, NAN, NAN, NAN]),
        ("e5m2", "auto", [448, 448, INF, -INF, NAN]),
        ("e5m2", "saturate", [448, 448, 57344, -57344, NAN]),
        ("e2m1", "auto", [6, 6, 6, NAN, NAN]),
        ("e2m1", "nonfinite", [6, 6, 6, -6, NAN]),
    ],
)
def test_overflow_rule_applies_after_rounding(name, overflow, expected):
    assert_bits_equal(
        jf.round(np.float32([464, 465, 1e9, -INF, NAN]), name, overflow=overflow), expected
    )


def test_ties_round_to_even_by_default():
    x = np.float32([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    assert jf.round(x, "e2m1").tolist() == [0, 1, 1, 2, 2, 4, 4]


@pytest.mark.parametrize("convert", [list, np.float32, np.float64, jnp.bfloat16, jnp.asarray])
@pytest.mark.parametrize("name", ["e2m1", "uint4", "nf4"])
@pytest.mark.parametrize("value", [NAN, -INF])
def test_encode_raises_for_concrete_input_without_code(value, name, convert):
    x = convert([1.0, value, value])
    for encode in lambda: jf.encode(x, name), jax.jit(lambda: jf.encode(x, name)):
        with pytest.raises(ValueError, match=rf"x\[1\] = {value} rounds to NaN, and {name} has no"):
            encode()


def test_encode_without_nan_code_saturates_where_round_does():
    assert jf.encode([1e300, -1e300], "e2m1").tolist() == [7, 15]
    assert jf.encode([-3.0, 99.0], "uint4").tolist() == [0, 15]
    for overflow in "saturate", "nonfinite":
        assert jf.encode([INF, -INF], "e2m1", overflow=overflow).tolist() == [7, 15]
        with pytest.raises(ValueError, match="x = nan rounds to NaN"):
            jf.encode(NAN, "e2m1", overflow=overflow, rounding="stochastic", key=jax.random.key(0))


def test_format_without_nan_encodes_traced_nonfinite_input_as_max():
    encode = jax.jit(lambda x: jf.encode(x, "e2m1"))
    assert encode(np.float32([NAN, -NAN, INF, -INF])).tolist() == [7, 7, 7, 15]


def test_fnuz_rounds_negative_underflow_to_positive_zero():
    assert_bits_equal(jf.round(np.float32(-1e-7), "float8_e4m3fnuz"), 0.0)
    assert jf.encode(np.float32(-1e-7), "float8_e4m3fnuz") == 0


@pytest.mark.parametrize("name", ["e4m3", "af16"])
def test_casts_match_oracle_under_jit_and_vmap(name):
    x = oracle.generate_boundary_inputs(TABLES[name], sample_count=100).reshape(2, -1)
    expected = oracle.round_array(TABLES[name], x)
    assert_bits_equal(jax.jit(jax.vmap(lambda row: jf.round(row, name)))(x), expected)
    assert_bits_equal(jax.jit(lambda: jf.decode(jf.encode(x, name), name))(), expected)


def test_kernels_use_neither_callbacks_nor_narrow_float_dtypes():
    @jax.jit(static_argnames="name")
    def run_casts(x, name):
        return jf.round(x, name), jf.decode(jf.encode(x, name), name)

    for name in TABLES:
        stablehlo = run_casts.lower(jnp.ones(8), name).as_text()
        for forbidden in ("callback", "reduce_precision", "xf8E", "xf4E", "xf16", "xbf16"):
            assert forbidden not in stablehlo


def test_gradient_is_straight_through():
    x = jnp.array([0.3, 1e9, -7.0])
    value, gradient = jax.value_and_grad(lambda x: jf.round(x, "e2m1") @ jnp.arange(3.0))(x)
    assert value == 6 - 12
    assert gradient.tolist() == [0, 1, 2]


def test_repeated_eager_call_with_equal_format_is_not_retraced():
    x = jnp.ones(5)
    jf.round(x, jf.FloatFormat(3, 4, bias=5))
    with jax.no_tracing():
        assert jf.round(x, jf.FloatFormat(3, 4, bias=5)).tolist() == [1] * 5


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2)])
def test_scalars_and_empty_arrays_round_trip(shape):
    assert_bits_equal(jf.decode(jf.encode(np.ones(shape), "af8"), "af8"), np.ones(shape))


def test_encode_returns_smallest_unsigned_dtype():
    dtypes = [jf.encode(1.0, name).dtype for name in ("e2m1", "af8", "af16", "tf32")]
    assert dtypes == [np.uint8, np.uint8, np.uint16, np.uint32]


def test_out_of_range_code_raises_on_host_and_decodes_to_nan_on_device():
    with pytest.raises(ValueError, match="codes of e2m1 must be from 0 to 15; got 16"):
        jf.decode([1, 16], "e2m1")
    assert_bits_equal(jf.decode(jnp.array([1, 16, -1]), "e2m1"), [0.5, NAN, NAN])
    # A signed integer of the format's width is a bit pattern, so it is never out of range.
    assert jf.decode(np.int8(-59), "af8") == -1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: jf.round(1.0, "e4m3", rounding="nearest"),
            ValueError,
            "unknown rounding 'nearest'; did you mean nearest_",
        ),
        (
            lambda: jf.round(1.0, "e4m3", overflow="saturated"),
            ValueError,
            "unknown overflow rule 'saturated'; did you mean saturate",
        ),
        (
            lambda: jf.round({"w": jnp.ones(2)}, "e4m3"),
            TypeError,
            "got a mapping: use jax.tree.map",
        ),
        (lambda: jf.round(1.0, "fp8"), ValueError, "ambiguous: choose e4m3 or e5m2"),
        (lambda: jf.round(1.0, "mxfp4"), ValueError, "a quantizer and not a format"),
        (lambda: jf.round(1j, "e4m3"), TypeError, "x must be real .*; got dtype complex128"),
        (lambda: jf.round("1.5", "e4m3"), TypeError, "x must be real .*; got dtype <U3"),
        (
            lambda: jf.decode(jnp.ones(2), "e4m3"),
            TypeError,
            "codes must be integers .*; got dtype float32",
        ),
        (lambda: jf.decode([1], "af16", jnp.float16), ValueError, "decode never rounds"),
    ],
)
def test_invalid_argument_raises(call, error, message):
    with pytest.raises(error, match=message):
        call()
