"""The structure, types and shardings of what `load` returns."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest
from flax import nnx

import jfloat as jf
from tests.checkpoint.helpers import X, assert_trees_identical, save_and_load
from tests.oracle import INF


def test_dtypes_that_jax_would_round_load_as_numpy_arrays(path):
    tree = [np.array([0.1]), np.int64(2**40), np.ones(2, ml_dtypes.float6_e2m3fn), np.array(1j)]
    assert_trees_identical(save_and_load(path, tree), tree)
    assert save_and_load(path, np.arange(3, dtype=">i4")).tolist() == [0, 1, 2]


def test_containers_load_as_dicts_and_lists_without_like(path):
    tree = {"z": (1, 2.5, None), 3: {"name": "é", ("a", 0): True}, "empty": {}, "inf": -INF}
    assert list(save_and_load(path, tree).items()) == list((tree | {"z": [1, 2.5, None]}).items())
    state = save_and_load(path, optax.adam(0.1).init({"w": jnp.ones(1)}))
    assert jax.tree.map(lambda x: x.tolist(), state) == [
        {"count": 0, "mu": {"w": [0]}, "nu": {"w": [0]}},
        [],
    ]


def test_weakly_typed_scalar_stays_weak(path):
    loaded = save_and_load(path, jnp.asarray(0.5))
    assert (loaded * jnp.ones(1, jnp.bfloat16)).dtype == jnp.bfloat16


def test_like_restores_nnx_and_optax_state(path):
    def create_state(seed):
        model = nnx.Sequential(
            nnx.Linear(2, 3, rngs=nnx.Rngs(seed)), nnx.Dropout(0.5, rngs=nnx.Rngs(seed))
        )
        optimizer = optax.MultiSteps(optax.adamw(0.1), 2).init(nnx.state(model, nnx.Param))
        return {"model": nnx.state(model), "optimizer": optimizer}

    state = create_state(0)
    assert_trees_identical(save_and_load(path, state, like=create_state(1)), state)
    assert_trees_identical(jf.load(path, jax.eval_shape(lambda: create_state(1))), state)


@pytest.mark.multi_device
def test_like_sets_shardings(path):
    mesh = jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Auto,))
    by_column = jax.NamedSharding(mesh, jax.P(None, "model"))
    sharded = jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=by_column)
    array, packed, uncommitted = save_and_load(
        path, [X, jf.quantize(X, "nvfp4"), X], like=[sharded, sharded, jnp.asarray(X)]
    )
    assert array.sharding == packed.codes.sharding == by_column
    assert packed.scales.sharding.is_fully_replicated  # Two devices do not divide three blocks.
    assert not uncommitted.committed
    assert save_and_load(path, packed, like=packed).codes.sharding == by_column


@pytest.mark.parametrize(
    ("like", "message"),
    [
        ({"w": X}, "`like` has no 'b'"),
        ({"w": X, "b": X[0], "c": X}, "safetensors has no 'c'"),
        ({"w": X.T, "b": X[0]}, r"'w' has \(6, 40\)"),
    ],
)
def test_mismatched_like_raises(path, like, message):
    with pytest.raises(ValueError, match=message):
        save_and_load(path, {"w": jf.quantize(X, "nf4"), "b": X[0]}, like)
