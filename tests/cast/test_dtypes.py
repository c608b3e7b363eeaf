import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jfloat as jf
from tests import oracle
from tests.oracle import TABLES, assert_bits_equal

ML_DTYPE_NAMES = [
    name for name in ml_dtypes.__all__ if name.startswith(("float", "bfloat", "int", "uint"))
]
HOST_ONLY_DTYPE_NAMES = ("float6_e2m3fn", "float6_e3m2fn", "float8_e5m3fnu", "int1", "uint1")

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in cast")


@pytest.mark.parametrize(
    ("x", "name", "expected"),
    [
        (-431.99999999999994, "e4m3", -416),
        (np.float64(-431.99999999999994), "e4m3", -416),
        (16973823, "bf16", 16908288),
        (np.int32(16973823), "bf16", 16908288),
        (np.float32(1.0625 + 2**-20), "e4m3", 1.125),
        (1e300, "e4m3", 448),
    ],
)
def test_wide_input_is_rounded_once(x, name, expected):
    assert jf.round(x, name) == expected


@pytest.mark.parametrize("mode", oracle.DETERMINISTIC_MODES)
@pytest.mark.parametrize("name", ["e4m3", "bf16", "af8", "af16"])
def test_float64_input_matches_oracle(name, mode):
    x = oracle.generate_boundary_inputs(TABLES[name], sample_count=100, dtype=np.float64)
    x = np.append(x, [1e300, -1e300, 1e-300, -5e-324])
    assert_bits_equal(
        jf.round(x, name, rounding=mode), oracle.round_array(TABLES[name], x, mode), x
    )


def test_float64_to_fp32_matches_numpy():
    rng = np.random.default_rng(0)
    x = rng.normal(size=20_000) * 2.0 ** rng.integers(-160, 135, 20_000)
    assert_bits_equal(jf.round(x, "fp32"), x.astype(np.float32), x)


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.uint32, np.int64, np.uint64])
def test_integer_input_matches_oracle(dtype):
    info = np.iinfo(dtype)
    # 257 has one significant bit more than bfloat16, so it is a tie at every shift.
    ties = [sign * (257 << shift) for shift in range(56) for sign in (1, -1)]
    integers = [0, info.min, info.max, *(tie + offset for tie in ties for offset in (-1, 0, 1))]
    x = np.array([integer for integer in integers if info.min <= integer <= info.max], dtype)
    for mode in ("nearest_even", "up"):
        expected = oracle.round_array(TABLES["bf16"], x, mode)
        assert_bits_equal(jf.round(x, "bf16", rounding=mode), expected, x)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("name", ["e4m3", "af16"])
def test_every_16_bit_float_input_matches_oracle(dtype, name):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    assert_bits_equal(jf.round(x, name), oracle.round_array(TABLES[name], x.astype(np.float32)), x)


@pytest.mark.parametrize(
    ("input_dtype", "name", "expected_dtype"),
    [
        (jnp.bfloat16, "e4m3", jnp.bfloat16),
        (jnp.bfloat16, "af16", jnp.bfloat16),
        (jnp.bfloat16, "fp16", jnp.float32),
        (jnp.float16, "af8", jnp.float16),
        (jnp.float16, "bf16", jnp.float32),
        (jnp.int32, "e2m1", jnp.float32),
    ],
)
def test_input_dtype_is_preserved_if_it_represents_every_value(input_dtype, name, expected_dtype):
    assert jf.round(jnp.ones(2, input_dtype), name).dtype == expected_dtype


def test_x64_mode_returns_float64_without_flushing_subnormals():
    x = oracle.generate_boundary_inputs(TABLES["bf16"], sample_count=100, dtype=np.float64)
    with jax.enable_x64():
        rounded = jax.jit(lambda x: jf.round(x, "bf16"))(x)
        assert rounded.dtype == np.float64
        assert_bits_equal(rounded, oracle.round_array(TABLES["bf16"], x), x)


def test_float8_dtype_of_numpy_input_is_preserved():
    rounded = jf.round(np.float32([1.25, 7]).astype(ml_dtypes.float8_e5m2), "e2m1")
    assert (rounded.dtype, rounded.tolist()) == (jnp.float8_e5m2, [1, 6])


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_constant_folding_of_transposed_input_preserves_element_order(dtype):
    x = jnp.asarray(np.random.default_rng(0).normal(size=(9, 10)), dtype)
    transposed = np.float32(x).T
    # A tied embedding contracts the weight's last axis. Its input is float32 for either `dtype`.
    project = jf.transform(
        lambda w, x: jax.lax.dot_general(
            x, w, (((1,), (1,)), ((), ())), preferred_element_type=jnp.float32
        ),
        "bf16",
    )
    cases = [
        (lambda x: jf.round(x, "e4m3"), oracle.round_array(TABLES["e4m3"], transposed)),
        (
            lambda x: jf.fake_quantize(x, "mxfp4"),
            oracle.fake_quantize_mx(TABLES["e2m1"], transposed),
        ),
        (lambda w: project(w, jnp.eye(9)).T, oracle.round_array(TABLES["bf16"], transposed)),
        (jax.jit(lambda x: jf.decode(jf.view_codes(x), jf.as_format(dtype))), transposed),
    ]
    # JAX does not evaluate a jitted transpose while tracing, so XLA constant-folds it.
    transpose = jax.jit(jnp.transpose)
    for function, expected in cases:
        assert_bits_equal(jax.jit(lambda function=function: function(transpose(x)))(), expected)


def list_codes_and_values(name):
    dtype = getattr(ml_dtypes, name)
    bits = (ml_dtypes.finfo if "float" in name else ml_dtypes.iinfo)(dtype).bits
    codes = np.arange(2**bits).astype(np.uint8 if bits <= 8 else np.uint16)
    return codes, codes.view(dtype)


@pytest.mark.parametrize("name", ML_DTYPE_NAMES)
def test_views_of_numpy_array_preserve_every_code(name):
    codes, values = list_codes_and_values(name)
    np.testing.assert_array_equal(jf.view_codes(values), codes, strict=True)
    view = jf.view_as(codes, values.dtype)
    assert (view.dtype, view.tobytes()) == (values.dtype, codes.tobytes())
    assert_bits_equal(jf.round(values, "fp32"), values)


@pytest.mark.parametrize(
    "name", [name for name in ML_DTYPE_NAMES if name not in HOST_ONLY_DTYPE_NAMES]
)
def test_views_of_jax_array_preserve_every_code(name):
    codes, values = list_codes_and_values(name)
    np.testing.assert_array_equal(jax.jit(jf.view_codes)(jnp.asarray(values)), codes, strict=True)
    view = np.asarray(jax.jit(lambda codes: jf.view_as(codes, name))(codes))
    assert (view.dtype, view.tobytes()) == (values.dtype, codes.tobytes())
    assert_bits_equal(jf.round(jnp.asarray(values), "fp32"), values)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jf.view_as([1], "af8"), ValueError, "af8 has no dtype"),
        (lambda: jf.view_as(jnp.uint8([1]), "e2m3"), ValueError, "JAX has no arrays of float6"),
        (lambda: jf.view_as([16], "e2m1"), ValueError, "e2m1 must be from 0 to 15; got 16"),
        (
            lambda: jf.decode(np.zeros(2, ml_dtypes.float8_e5m2), "e5m2"),
            TypeError,
            "got dtype float8_e5m2: .* jfloat.view_codes",
        ),
    ],
)
def test_invalid_view_raises(call, error, message):
    with pytest.raises(error, match=message):
        call()
