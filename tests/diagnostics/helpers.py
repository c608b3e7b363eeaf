"""A linear model whose weights differ in magnitude, and so in their effect on the loss."""

import jax
import numpy as np

import jfloat as jf

_RNG = np.random.default_rng(0)
X, W = np.float32(_RNG.normal(size=(8, 32))), np.float32(_RNG.normal(size=(32, 32)))
# The brackets in a name must be escaped in a glob.
PARAMS = {"large": 9 * W, "stack": np.stack([W / 3, 3 * W]), "tied[0]": W, "head": W}
MXFP4_WEIGHTS, MXFP8_WEIGHTS = jf.Recipe(weight="mxfp4"), jf.Recipe(weight="mxfp8")


def compute_losses(params, x):
    """Return a loss for each row of `x`. The last term adds a weightless matmul with no effect."""
    y, _ = jax.lax.scan(lambda y, w: (y + x @ w, None), x @ params["large"], params["stack"])
    y += x @ params["tied[0]"] + x @ params["tied[0]"] + x @ params["head"]
    return y.sum(1) + 0 * (y @ y.T).sum()
