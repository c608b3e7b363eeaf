"""The inputs and assertions that the tests of `save` and `load` share."""

import jax
import jax.numpy as jnp
import numpy as np

import jfloat as jf

X = np.random.default_rng(0).normal(size=(6, 40)).astype(np.float32)


def save_and_load(path, tree, like=None):
    jf.save(path, tree)
    return jf.load(path, like)


def assert_trees_identical(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        if jnp.issubdtype(a.dtype, jax.dtypes.prng_key):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes()
