"""Inputs and assertions that the tests of transformed functions share."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jfloat as jf
from jfloat.backends import cpu

KEY = jax.random.key(0)
# It is deterministic, and each tensor has another quantizer, so swapped operands change the result.
RECIPE = jf.Recipe("mxfp8", "mxfp4", "mxfp6")
# It rounds an activation of 5 to 4 or to 6, with equal probability.
STOCHASTIC_RECIPE = jf.Recipe(activation=jf.Quantizer("e2m1", None, "stochastic"))

quantized_matmul = functools.partial(jf.matmul, recipe=RECIPE)


def quantized_dot_general(x, w, dimension_numbers, precision=None, **_):
    """A `dot_general` for a Flax layer, which quantizes the layer without `transform`."""
    return jf.dot_general(x, w, dimension_numbers, RECIPE)


def sample_normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng([seed, *shape]).normal(size=shape), jnp.float32)


X, W, STACK = sample_normal(6, 40), sample_normal(40, 40) / 6, sample_normal(3, 40, 40) / 6
PARAMS = {
    "w": W,
    "stack": STACK,
    "a": sample_normal(40, 2),
    "b": sample_normal(2, 40),
    "bias": sample_normal(40),
}


def compute_loss_and_gradients(function, params, x):
    """Return a nonlinear loss of the result of `function`, and its gradients for both arguments."""
    loss = lambda params, x: jnp.sin(function(params, x)).sum()
    return jax.jit(jax.value_and_grad(loss, (0, 1)))(params, x)


def assert_trees_close(actual, expected, rtol=1e-5, atol=1e-5):
    """Compare the leaves of two trees. Unlike in NumPy's default, NaN does not equal NaN."""
    compare = functools.partial(np.testing.assert_allclose, rtol=rtol, atol=atol, equal_nan=False)
    jax.tree.map(compare, actual, expected)


def assert_leaves_close(actual, expected):
    """Compare two trees whose static parts may differ."""
    assert_trees_close(jax.tree.leaves(actual), jax.tree.leaves(expected), rtol=1e-7)


def assert_trees_equal(actual, expected):
    """Assert that the leaves of two trees are equal and finite."""
    jax.tree.map(np.testing.assert_array_equal, actual, expected)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(actual))


def measure_cpu_scratch_bytes(function, *args):
    """Compile `function` for the CPU, whatever the default device, and return its scratch size."""
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes


@contextlib.contextmanager
def override_cpu_bfloat16_dot(is_supported):
    """Trace matmuls as if the CPU had, or lacked, instructions for bfloat16 dot products."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu, "_HAS_BFLOAT16_DOT", is_supported)
        jax.clear_caches()
        try:
            yield
        finally:
            jax.clear_caches()
