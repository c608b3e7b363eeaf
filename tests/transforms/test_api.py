"""A transformed function equals the same function written with `jf.matmul`."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType

import jfloat as jf
from tests.transforms.helpers import (
    KEY,
    PARAMS,
    RECIPE,
    STACK,
    STOCHASTIC_RECIPE,
    W,
    X,
    assert_trees_close,
    assert_trees_equal,
    quantized_matmul,
    sample_normal,
)

MASK = np.tri(40, dtype=np.float32)


def apply_scanned_stack(params, x, dot, **scan_options):
    def apply_layer(hidden, w):
        return jnp.tanh(dot(hidden, w) + params["bias"][None]), hidden.sum()

    hidden, sums = lax.scan(apply_layer, x, params["stack"], **scan_options)
    return hidden * sums[0]


def apply_nested_calls(params, x, dot):
    apply_layer = jax.checkpoint(jax.jit(lambda hidden: jnp.tanh(dot(hidden, params["w"]))))
    return lax.fori_loop(0, 2, lambda _, hidden: apply_layer(apply_layer(hidden)), x)


MODELS = {
    "mlp": lambda params, x, dot: dot(
        jax.nn.relu(dot(x, params["w"]) + params["bias"][None]), params["stack"][1]
    ),
    "closed_over_batch": lambda params, x, dot: dot(X, params["w"]) * x,
    "mask_by_multiply": lambda params, x, dot: dot(x, params["w"] * MASK),
    "mask_by_where": lambda params, x, dot: dot(x, jnp.where(MASK > 0, params["w"], 0)),
    "merged_adapter": lambda params, x, dot: dot(x, params["w"] + params["a"] @ params["b"]),
    "separate_adapter": lambda params, x, dot: (
        dot(x, params["w"]) + dot(dot(x, params["a"]), params["b"])
    ),
    "tied_embedding": lambda params, x, dot: dot(params["w"][x.argmax(1)], params["w"].T),
    "position_embedding": lambda params, x, dot: dot(
        params["w"][x.argmax(1)] + params["w"][:6], params["stack"][0]
    ),
    "scan": apply_scanned_stack,
    "reversed_scan": functools.partial(apply_scanned_stack, reverse=True, unroll=2),
    "jit_in_remat_in_scan": apply_nested_calls,
}


@pytest.mark.parametrize("name", MODELS)
def test_value_and_gradients_match_explicit_matmuls(name):
    def compute_loss(params, x, dot=jnp.matmul):
        return jnp.sin(MODELS[name](params, x, dot)).sum()

    reference = functools.partial(compute_loss, dot=quantized_matmul)
    expected_loss, expected_gradients = jax.jit(jax.value_and_grad(reference, (0, 1)))(PARAMS, X)
    transformed = jf.transform(compute_loss, RECIPE)
    actual = jax.jit(jax.value_and_grad(transformed, (0, 1)))(PARAMS, X)
    assert_trees_close(actual, (expected_loss, expected_gradients))
    np.testing.assert_allclose(transformed(PARAMS, X), expected_loss, rtol=1e-4)
    assert abs(compute_loss(PARAMS, X) - expected_loss) > 1e-2


def test_weight_can_be_left_operand():
    transformed = jf.transform(lambda w, x: jnp.sin(w @ x.T).sum(), RECIPE)
    reference = lambda w, x: jnp.sin(quantized_matmul(x, w.T)).sum()
    assert_trees_close(
        jax.value_and_grad(transformed, (0, 1))(W, X), jax.value_and_grad(reference, (0, 1))(W, X)
    )


def test_batched_einsum_and_inner_vmap_are_quantized():
    x = sample_normal(3, 6, 40)
    for function in (functools.partial(jnp.einsum, "ekn,emk->emn"), jax.vmap(lambda w, x: x @ w)):
        assert_trees_close(jf.transform(function, RECIPE)(STACK, x), quantized_matmul(x, STACK))


def test_transformed_function_supports_vmap():
    transformed = jf.transform(lambda w, x: x @ w, RECIPE)
    actual = jax.vmap(transformed, (0, None))(STACK, X)
    assert_trees_close(actual, jnp.stack([quantized_matmul(X, w) for w in STACK]))


def test_shared_jitted_function_gets_recipe_of_each_call_site():
    jitted_matmul = jax.jit(jnp.matmul)
    transformed = jf.transform(
        lambda params, x: [jitted_matmul(x, params[name]) for name in "uvw"],
        {"u": "af8", "v": None, "w": RECIPE},
    )
    expected = [jf.matmul(X, W, "af8"), X @ W, quantized_matmul(X, W)]
    assert_trees_close(transformed(dict.fromkeys("uvw", W), X), expected)


def test_matmuls_calls_and_scan_iterations_use_independent_random_bits():
    jitted_matmul = jax.jit(jnp.matmul)

    def run_eight_matmuls(w, x):
        run_iteration = lambda _, __: (None, jnp.stack([x @ w, jitted_matmul(x, w)]))
        _, iterations = lax.scan(run_iteration, None, length=2)
        top_level = [x @ w, x @ w, jitted_matmul(x, w), jitted_matmul(x, w)]
        return jnp.stack([*top_level, *iterations[0], *iterations[1]]).reshape(8, -1)

    transformed = jf.transform(run_eight_matmuls, STOCHASTIC_RECIPE)
    args = jnp.eye(64), jnp.full((64, 64), 5.0)
    samples = transformed(*args, rounding_key=KEY)
    other_key_samples = transformed(*args, rounding_key=jax.random.key(1))
    assert np.abs(np.corrcoef(samples, other_key_samples) - np.eye(16)).max() < 0.08
    assert_trees_equal(jax.jit(transformed)(*args, rounding_key=KEY), samples)


def test_rounding_key_determines_gradients():
    loss = jf.transform(lambda params, x: apply_scanned_stack(params, x, jnp.matmul).sum(), "mxfp4")
    gradient, same_key_gradient, other_key_gradient = (
        jax.grad(loss)(PARAMS, X, rounding_key=jax.random.key(seed))["stack"] for seed in (0, 0, 1)
    )
    assert_trees_equal(same_key_gradient, gradient)
    assert (jnp.abs(other_key_gradient - gradient) > 0).mean() > 0.5
    with pytest.raises(ValueError, match=r"needs a key: .*rounding_key= to a transformed function"):
        jax.grad(loss)(PARAMS, X)


def test_signature_docstring_and_static_arguments_are_preserved():
    def apply_model(x, params, activation="relu", *, layer_count=1):
        """The original docstring."""
        for _ in range(layer_count):
            x = getattr(jax.nn, activation)(x @ params)
        return {"x": x, "activation": activation}

    transformed = jf.transform(apply_model, RECIPE, param_argnums=1)
    names = ["x", "params", "activation", "rounding_key", "rounding_monitor", "layer_count"]
    assert list(inspect.signature(transformed).parameters) == names
    assert transformed.__doc__ == "The original docstring."
    result = transformed(X, params=W, activation="tanh", layer_count=2)
    assert result["activation"] == "tanh"
    assert_trees_close(result["x"], jnp.tanh(quantized_matmul(jnp.tanh(quantized_matmul(X, W)), W)))


def test_preferred_element_type_is_preserved():
    x, w = X.astype(jnp.bfloat16), W.astype(jnp.bfloat16)
    to_float32 = jf.transform(
        lambda w, x: jnp.dot(x, w, preferred_element_type=jnp.float32), RECIPE
    )
    expected = quantized_matmul(x.astype(jnp.float32), w.astype(jnp.float32))
    assert_trees_close(to_float32(w, x), expected)
    assert jf.transform(lambda w, x: x @ w, RECIPE)(w, x).dtype == jnp.bfloat16


@pytest.mark.multi_device
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_sharded_batch_gives_unsharded_gradient(axis_type):
    loss = jf.transform(lambda w, x: jnp.sin(x @ w).sum(), "mxfp4")
    compute_gradient, x = jax.jit(jax.grad(loss)), sample_normal(128, 40)
    expected = compute_gradient(W, x, rounding_key=KEY)
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (axis_type,))):
        actual = compute_gradient(W, jax.device_put(x, jax.P("data")), rounding_key=KEY)
    assert_trees_close(actual, expected)


@pytest.mark.multi_device
def test_out_sharding_is_preserved():
    transformed = jf.transform(lambda w, x: jnp.dot(x, w, out_sharding=jax.P("data")), RECIPE)
    expected = quantized_matmul(X, W)
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (AxisType.Explicit,))):
        y = jax.jit(transformed)(W, X)
    assert y.sharding.spec[0] == "data"
    assert_trees_close(y, expected)


@pytest.mark.multi_device
def test_weight_gradient_inside_shard_map_is_summed_over_devices():
    loss = jf.transform(lambda w, x: jnp.sin(x @ w).sum(), RECIPE)
    mesh, x = jax.sharding.Mesh(jax.devices()[:2], ("data",)), sample_normal(128, 40)
    specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P()}
    total_loss = jax.shard_map(lambda w, x: lax.psum(loss(w, x), "data"), mesh=mesh, **specs)
    expected = jax.grad(lambda w: jnp.sin(quantized_matmul(x, w)).sum())(W)
    assert_trees_close(jax.jit(jax.grad(total_loss))(W, x), expected)
