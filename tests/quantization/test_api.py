"""The shapes, dtypes, derivatives, sharding and errors of `fake_quantize` and `quantize`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jfloat as jf
from tests.oracle import assert_bits_equal
from tests.quantization import reference
from tests.quantization.reference import sample_heavy_tailed, sample_normal

# No scale, a tensor scale, and block scales.
QUANTIZERS = ["af8", "e4m3", "mxfp4"]


def shard_columns(x):
    mesh = jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Explicit,))
    return jax.device_put(x, jax.NamedSharding(mesh, jax.P(None, "model")))


@pytest.mark.parametrize("quantizer", QUANTIZERS)
@pytest.mark.parametrize("shape", [(), (0,), (4, 0), (0, 4), (2, 40)])
def test_zeros_of_any_shape_are_preserved(quantizer, shape):
    assert_bits_equal(jf.fake_quantize(jnp.zeros(shape), quantizer), np.zeros(shape))


@pytest.mark.parametrize("quantizer", QUANTIZERS)
def test_fake_quantize_gradient_is_straight_through(quantizer):
    compute_loss = lambda x: jf.fake_quantize(x, quantizer) @ jnp.arange(3.0)
    assert jax.grad(compute_loss)(jnp.array([0.3, 9.1, -7])).tolist() == [0, 1, 2]


def test_differentiating_quantize_raises():
    with pytest.raises(TypeError, match="quantize returns integer codes, which have no gradient"):
        jax.grad(lambda x: jf.dequantize(jf.quantize(x, "e4m3")).sum())(jnp.ones(3))


def test_vmap_computes_tensor_scale_for_each_batch_element():
    x = np.float32([[1, 0.3], [1e-38, 3e-39], [500, 7]])
    expected = [reference.fake_quantize(row, "e4m3") for row in x]
    assert_bits_equal(jax.vmap(lambda row: jf.fake_quantize(row, "e4m3"))(x), expected)


@pytest.mark.multi_device
@pytest.mark.parametrize("quantizer", QUANTIZERS)
def test_fake_quantize_preserves_explicit_sharding(quantizer):
    x = sample_normal((40, 80))
    sharded = shard_columns(x)
    values = jf.fake_quantize(sharded, quantizer)
    assert values.sharding == sharded.sharding
    assert_bits_equal(values, reference.fake_quantize(x, quantizer))


@pytest.mark.multi_device
@pytest.mark.parametrize("quantizer", ["nvfp4", "int8:channel"])
def test_codes_and_dequantized_values_preserve_explicit_sharding(quantizer):
    x = sample_normal((8, 64))
    sharded = shard_columns(x)
    packed = jf.quantize(sharded, quantizer)
    assert packed.codes.sharding == jf.dequantize(packed).sharding == sharded.sharding
    assert_bits_equal(jf.dequantize(packed), reference.fake_quantize(x, quantizer))


def test_fake_quantize_returns_float32_for_bfloat16_input_under_tensor_scale():
    x = jnp.asarray(sample_normal(50), jnp.bfloat16)
    values = jf.fake_quantize(x, "e4m3")
    assert values.dtype == jnp.float32
    assert_bits_equal(values, reference.fake_quantize(x, "e4m3"))


@pytest.mark.parametrize("quantizer", ["nvfp4", "nf4", "int8:channel"])
def test_dequantized_values_of_bfloat16_input_are_not_rounded_to_bfloat16(quantizer):
    x = jnp.asarray(sample_heavy_tailed((4, 64)), jnp.bfloat16)
    expected = reference.fake_quantize(x, quantizer)
    assert (np.float32(expected.astype(jnp.bfloat16)) != expected).any()
    values = jf.dequantize(jf.quantize(x, quantizer))
    assert values.dtype == jnp.float32
    assert_bits_equal(values, expected)
    assert_bits_equal(jf.fake_quantize(np.float32(x), quantizer), expected)


@pytest.mark.parametrize("function", [jf.quantize, jf.fake_quantize])
def test_nf4_temporary_memory_is_proportional_to_input_size(function):
    x = jax.ShapeDtypeStruct((512, 1024), jnp.float32)
    memory = jax.jit(lambda x: function(x, "nf4")).lower(x).compile().memory_analysis()
    assert memory.temp_size_in_bytes <= 1.5 * x.dtype.itemsize * x.size


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: jf.fake_quantize(1.0, jf.FloatFormat(4, 3)),
            TypeError,
            r"needs a scaling; got only the format e4m3: .* PerTensor\(\)",
        ),
        (lambda: jf.fake_quantize(1.0, "mxpf4"), ValueError, "'mxpf4'; did you mean mxfp4"),
        (
            lambda: jf.fake_quantize(jnp.ones(3), "mxfp4", axis=1),
            ValueError,
            "axis, .* must be from -1 to 0; got 1",
        ),
        (
            lambda: jf.fake_quantize(1.0, jf.Quantizer("e4m3", jf.PerTensor(), "stochastic")),
            ValueError,
            "stochastic rounding needs a key",
        ),
        (lambda: jf.quantize(1.0, "e4m3:delayed"), ValueError, "needs jfloat.transform"),
    ],
)
def test_invalid_argument_raises(call, error, message):
    with pytest.raises(error, match=message):
        call()
