import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import P

import jfloat as jf
from tests.transforms.helpers import STOCHASTIC_RECIPE, assert_trees_equal

# The first 64 outputs are the rounding of 5 to 4 or 6. The last row only distinguishes batches.
BATCHES = np.stack([np.float32([[5] * 64, [index] * 64]) for index in range(4)])


def create_model(recipe=STOCHASTIC_RECIPE):
    initialize = lambda *_: jnp.eye(64)
    linear = nnx.Linear(64, 64, kernel_init=initialize, rngs=nnx.Rngs(0))
    return jf.transform(linear, recipe, rngs=nnx.Rngs(rounding=1))


def count_distinct_rows(rows):
    return len(np.unique(np.stack(list(rows)), axis=0))


def test_step_that_discards_count_gets_new_key_from_new_parameters():
    @jax.jit
    def run_step(model):
        def compute_loss(model):
            y = model(BATCHES[0])[0]
            return y.mean(), y > 5

        gradients, noise = jax.grad(compute_loss, has_aux=True, allow_int=True)(model)
        model.bias[...] -= gradients.bias[...]
        return model, noise

    model, noises = create_model(), []
    for _ in range(4):
        model, noise = run_step(model)
        noises.append(noise)
    assert model.rounding_stream.count[...] == 0
    assert count_distinct_rows(noises) == 4


def test_call_that_discards_count_gets_new_key_from_new_batch_eagerly_and_under_jit():
    model = create_model()
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    apply = lambda params, rest, x: nnx.merge(graph, params, rest, copy=True)(x)[0]
    eager = jnp.stack([apply(params, rest, x) for x in BATCHES])
    assert count_distinct_rows(eager) == 4
    assert_trees_equal(jnp.stack([jax.jit(apply)(params, rest, x) for x in BATCHES]), eager)
    scan = nnx.scan(lambda model, x: model(x)[0], in_axes=(None, 0), out_axes=0)
    assert_trees_equal(scan(model, BATCHES), eager)


def test_key_does_not_depend_on_lowest_bits_of_argument():
    x = BATCHES[1].copy()
    x[1] = np.nextafter(x[1], np.float32(0))
    assert_trees_equal(create_model()(x)[0], create_model()(BATCHES[1])[0])


def test_examples_of_vmap_share_key():
    rows = nnx.vmap(lambda model, x: model(x)[0], in_axes=(None, 0))(create_model(), BATCHES)
    assert count_distinct_rows(rows) == 1


def test_saved_state_resumes_with_same_keys(tmp_path):
    model, restored = create_model(), create_model()
    model(BATCHES[0])
    jf.save(tmp_path / "model.safetensors", nnx.state(model))
    nnx.update(restored, jf.load(tmp_path / "model.safetensors", like=nnx.state(restored)))
    assert_trees_equal(restored(BATCHES[1]), model(BATCHES[1]))


@pytest.mark.multi_device
@pytest.mark.parametrize("check_vma", [True, False])
def test_devices_round_replicated_weight_with_one_key(check_vma):
    model = create_model(jf.Recipe(weight=STOCHASTIC_RECIPE.activation))
    model.kernel[...] = jnp.full((64, 64), 5.0)
    mesh = jax.sharding.Mesh(jax.devices()[:2], "data")

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data"), check_vma=check_vma)
    def apply(model, x):
        return model(x)[:1]

    assert count_distinct_rows(apply(model, BATCHES[:2].reshape(4, 64))) == 1


@pytest.mark.multi_device
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharded_batch_gives_same_key_without_all_gather(axis_type):
    x, apply = np.tile(BATCHES.reshape(8, 64), (5, 1)), jax.jit(lambda model, x: model(x))
    model, expected = create_model(), create_model()(x)
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (axis_type,))):
        sharded = jax.device_put(x, P("data"))
        assert_trees_equal(apply(model, sharded), expected)
        assert "all-gather" not in apply.lower(model, sharded).compile().as_text()
