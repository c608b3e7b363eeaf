import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st

import jfloat as jf
from tests import oracle
from tests.oracle import INF, TABLES, assert_bits_equal
from tests.quantization.reference import sample_normal

KEY = jax.random.key(0)
SCALINGS = [
    *("unscaled", "tensor", "channel", "mx3", "mx4x8,ceil", "mx8,nearest", "block5x2"),
    *("block8,e4m3,tensor", "block8,e2m3,reciprocal", "block8,bf16,rceil", "block8,int8"),
]


@given(
    format=st.sampled_from(["e2m1", "e3m2", "e5m2", "int3", "uint4", "nf4", "af8", "fp16"]),
    scaling=st.sampled_from(SCALINGS),
    rounding=st.sampled_from(["", ":up", ":stochastic"]),
    shape=st.lists(st.integers(1, 19), max_size=3),
    dtype=st.sampled_from([np.float32, np.float64, jnp.bfloat16]),
    data=st.data(),
)
def test_dequantize_of_quantize_equals_fake_quantize(format, scaling, rounding, shape, dtype, data):
    quantizer = f"{format}:{scaling}{rounding}"
    options = {"axis": data.draw(st.integers(-max(len(shape), 1), -1)), "key": KEY}
    samples = sample_normal(shape) ** 2 * np.sign(sample_normal(shape, seed=1)) / 4
    for magnitude in (1, 1e-39, 1e-30, 3e37):
        x = np.asarray(samples * magnitude).astype(dtype)
        expected = jf.fake_quantize(x, quantizer, **options)
        assert np.isfinite(np.float32(expected)).all()
        packed = jf.quantize(x, quantizer, **options)
        assert (packed.shape, packed.dtype) == (expected.shape, expected.dtype)
        assert jf.dequantize(packed).dtype == expected.dtype
        assert_bits_equal(jf.dequantize(packed), expected, x)


def test_dequantize_of_tree_returns_other_leaves_unchanged():
    tree = {"weight": jf.quantize([1.1, 3], "mxfp8"), "other": [jnp.arange(2), "text"]}
    values = jf.dequantize(tree, jnp.bfloat16)
    assert (values["weight"].dtype, values["weight"].tolist()) == (jnp.bfloat16, [1.125, 3])
    assert values["other"][0] is tree["other"][0]


def test_dequantize_to_narrower_dtype_rounds_once_and_overflows_to_inf():
    x = np.float32([1.00390625 + 2**-20, 3e-40, 1e5])
    packed = jf.quantize(x, "fp32")
    assert_bits_equal(jf.dequantize(packed, "bfloat16"), oracle.round_array(TABLES["bf16"], x))
    assert jf.dequantize(packed, jnp.float16)[2] == INF
    with pytest.raises(TypeError, match="dtype must be a float dtype; got int32"):
        jf.dequantize(packed, jnp.int32)
