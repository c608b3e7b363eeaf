import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jfloat as jf
from tests import oracle
from tests.oracle import TABLES, assert_bits_equal
from tests.quantization import reference
from tests.quantization.reference import sample_normal

# One quantizer for each layout of `scales` and `tensor_scale`.
QUANTIZERS = ["af8", "e2m1:unscaled", "e4m3", "int4:channel", "mxfp6", "nvfp4", "e2m1:block4x4"]


def map_with_scan(function, xs):
    return jax.lax.scan(lambda _, x: (None, function(x)), None, xs)[1]


@pytest.mark.parametrize(
    ("quantizer", "bits_per_element"),
    [("mxfp4", 4.25), ("mxfp6", 6.25), ("mxint8", 8.25), ("nf4", 4.5), ("af8", 8), ("tf32", 19)],
)
@pytest.mark.parametrize("axis", [0, 1])
def test_nbytes_counts_packed_codes_and_scales(quantizer, bits_per_element, axis):
    packed = jax.eval_shape(lambda: jf.quantize(jnp.ones((64, 128)), quantizer, axis=axis))
    assert (packed.shape, packed.dtype) == ((64, 128), jnp.float32)
    assert packed.nbytes == 64 * 128 * bits_per_element / 8


@pytest.mark.parametrize("quantizer", QUANTIZERS)
@pytest.mark.parametrize("shape", [(), (3, 0), (0, 5)])
def test_scalars_and_empty_arrays_round_trip(quantizer, shape):
    x = np.full(shape, -3, np.float32)
    assert_bits_equal(jf.dequantize(jf.quantize(x, quantizer)), x)
    assert_bits_equal(jf.fake_quantize(x, quantizer), x)


@pytest.mark.parametrize("quantizer", QUANTIZERS)
def test_quantized_array_supports_jit_vmap_and_scan(quantizer):
    x = sample_normal((3, 10, 21)) * np.float32([1, 100, 1e-3])[:, None, None]
    expected = np.stack([reference.fake_quantize(matrix, quantizer, axis=0) for matrix in x])
    assert_bits_equal([jf.fake_quantize(matrix, quantizer, axis=0) for matrix in x], expected)
    stacked = jax.jit(jax.vmap(lambda matrix: jf.quantize(matrix, quantizer, axis=0)))(x)
    assert stacked.shape == x.shape
    assert_bits_equal(jf.dequantize(stacked), expected)
    values, restacked = map_with_scan(lambda packed: (jf.dequantize(packed), packed), stacked)
    assert_bits_equal(values, expected)
    assert_bits_equal(jax.vmap(jf.dequantize)(restacked), expected)


def test_tiles_do_not_extend_along_axis_added_by_vmap():
    x = sample_normal((6, 9))
    rows = jax.vmap(lambda row: jf.quantize(row, "e2m1:block4x4"))(x)
    assert_bits_equal(jf.dequantize(rows), oracle.fake_quantize_tiles(TABLES["e2m1"], x, {1: 4}))
    scalars = jax.vmap(lambda scalar: jf.quantize(scalar, "mxfp4"))(x[0])
    assert scalars.shape == (9,)
    assert_bits_equal(jf.dequantize(scalars), oracle.fake_quantize_mx(TABLES["e2m1"], x[0], size=1))


def test_scan_slices_leading_axis_of_block_scaled_array():
    x = sample_normal((3, 40, 4))
    values = map_with_scan(jf.dequantize, jf.quantize(x, "mxfp4", axis=1))
    assert_bits_equal(values, oracle.fake_quantize_mx(TABLES["e2m1"], x, axis=1))


def test_dequantize_raises_for_inconsistent_field_shapes():
    packed = jf.quantize(sample_normal((64, 64)), "mxfp4", axis=0)
    message = "must match rows of 64 along axis -2; .* only along leading axes"
    with pytest.raises(ValueError, match=message):
        jf.dequantize(jax.tree.map(lambda leaf: leaf[0], packed))
    with pytest.raises(ValueError, match=message):
        jax.vmap(jf.dequantize, in_axes=1)(packed)


def test_repr_summarizes_fields_and_implicit_conversion_raises():
    packed = jf.quantize(jnp.ones((64, 3), jnp.bfloat16), "mxfp4", axis=0)
    assert repr(packed) == (
        "QuantizedArray(mxfp4, shape=(64, 3), dtype=bfloat16, axis=-2, 102 bytes, "
        "4.25 bits an element)"
    )
    assert repr(jax.tree.map(lambda _: "a", packed)) == "QuantizedArray(mxfp4, ['a', 'a'])"
    with pytest.raises(TypeError, match=r"holds codes: call jfloat\.dequantize"):
        jf.quantize(packed, "nf4")
