"""The validation of a tree's leaves before anything is written."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jfloat as jf
from tests.checkpoint.helpers import X
from tests.oracle import assert_bits_equal


@pytest.mark.parametrize("leaf", [print, np.array(["text"]), np.array([None])])
def test_unsupported_leaf_raises_and_keeps_previous_file(path, leaf):
    jf.save(path, X)
    with pytest.raises(TypeError, match="leaf 'b/0' must be a numeric array"):
        jf.save(path, {"a": X, "b": [leaf]})
    assert_bits_equal(jf.load(path), X)


def test_invalid_quantized_array_raises_and_keeps_previous_file(path):
    jf.save(path, X)
    packed = jf.quantize(X, "nf4")
    for corrupt in (lambda part: part.astype(jnp.bfloat16), lambda part: part[:, :8]):
        with pytest.raises(ValueError, match="not a valid QuantizedArray"):
            jf.save(path, jax.tree.map(corrupt, packed))
    assert_bits_equal(jf.load(path), X)
