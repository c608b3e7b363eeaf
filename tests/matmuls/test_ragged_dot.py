import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jfloat as jf
from tests.transforms.helpers import (
    RECIPE,
    STACK,
    assert_trees_close,
    compute_loss_and_gradients,
    sample_normal,
)


@pytest.mark.parametrize(
    "recipe",
    [RECIPE, jf.Recipe("e4m3:mx4x8", "mxfp4", "e2m1:block8", hadamard=True)],
    ids=["mx", "2d_blocks_and_hadamard"],
)
def test_each_group_is_quantized_as_separate_matmul(recipe):
    x = sample_normal(45, 40).at[43].set(np.nan)  # This row is in no group.

    def multiply_each_group(w, x):
        results = [jf.matmul(x[:5], w[0], recipe), jf.matmul(x[5:42], w[2], recipe)]
        return jnp.concatenate([*results, jnp.zeros((3, 40))])

    transformed = jf.transform(lambda w, x: lax.ragged_dot(x, w, jnp.array([5, 0, 37])), recipe)
    assert_trees_close(
        compute_loss_and_gradients(transformed, STACK, x),
        compute_loss_and_gradients(multiply_each_group, STACK, x),
    )
