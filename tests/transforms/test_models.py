"""`transform` on five unmodified models, and its cost as a model gains layers."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax import lax
from jax.extend import core

import jfloat as jf
from tests.optim.helpers import allow_dtype_promotion
from tests.transforms.helpers import (
    KEY,
    RECIPE,
    assert_trees_close,
    measure_cpu_scratch_bytes,
    quantized_matmul,
    sample_normal,
)

X = sample_normal(16, 4, 16)
LABELS = (X.sum(1)[:, :2] > 0).astype(jnp.float32)


class Transformer(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = x + linen.MultiHeadDotProductAttention(2)(linen.LayerNorm()(x))
        return linen.Dense(2)(linen.gelu(linen.Dense(16)(x)).mean(1))


class MixtureOfExperts(linen.Module):
    @linen.compact
    def __call__(self, x):
        tokens = x.reshape(-1, 16)
        gates = linen.softmax(linen.Dense(3, name="router")(tokens))
        order, group_sizes = gates.argmax(1).argsort(), jnp.bincount(gates.argmax(1), length=3)
        experts = self.param("experts", linen.initializers.normal(0.1), (3, 16, 2))
        y = lax.ragged_dot(tokens[order], experts, group_sizes)[order.argsort()]
        return (y * gates.max(1, keepdims=True)).reshape(16, 4, 2).sum(1)


class Lstm(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dense(2)(linen.RNN(linen.OptimizedLSTMCell(8))(x).sum(1))


class Cnn(nnx.Module):
    def __init__(self, rngs):
        self.conv = nnx.Conv(4, 8, (3, 3), strides=2, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(32, 2, rngs=rngs)

    def __call__(self, x):
        hidden = nnx.relu(self.norm(self.conv(x.reshape(16, 4, 4, 4))))
        return self.head(self.dropout(hidden).reshape(16, -1))


def create_linen_model(module):
    return module.init(KEY, X), module.apply


def create_nnx_cnn():
    graph, params, other_state = nnx.split(Cnn(nnx.Rngs(0)), nnx.Param, ...)
    return params, lambda params, x: nnx.merge(graph, params, other_state, copy=True)(x)


def create_equinox_mlp():
    params, static = eqx.partition(eqx.nn.MLP(64, 2, 16, 1, key=KEY), eqx.is_array)
    return params, lambda params, x: jax.vmap(eqx.combine(params, static))(x.reshape(16, 64))


# Each returns the parameters, and a function from the parameters and a batch to the logits.
MODEL_FACTORIES = {
    "transformer": lambda: create_linen_model(Transformer()),
    "cnn": create_nnx_cnn,
    "mixture_of_experts": lambda: create_linen_model(MixtureOfExperts()),
    "lstm": lambda: create_linen_model(Lstm()),
    "equinox_mlp": create_equinox_mlp,
}


@functools.cache
def create_params_and_loss(name):
    params, compute_logits = MODEL_FACTORIES[name]()

    def compute_loss(params, x):
        return optax.sigmoid_binary_cross_entropy(compute_logits(params, x), LABELS).mean()

    return params, compute_loss


def count_matmuls(jaxpr):
    primitive_names = ("dot_general", "conv_general_dilated", "ragged_dot_general")
    bodies = (body for eqn in jaxpr.eqns for body in core.jaxprs_in_params(eqn.params))
    top_level_count = sum(eqn.primitive.name in primitive_names for eqn in jaxpr.eqns)
    return top_level_count + sum(map(count_matmuls, bodies))


@pytest.mark.parametrize("name", MODEL_FACTORIES)
def test_fp32_recipe_preserves_results_and_audit_lists_every_matmul(name):
    params, loss = create_params_and_loss(name)
    transformed = jf.transform(loss, "fp32")
    assert_trees_close(
        jax.jit(jax.value_and_grad(transformed))(params, X),
        jax.jit(jax.value_and_grad(loss))(params, X),
    )
    rows = jf.audit(transformed, params, X)
    assert len(rows) == count_matmuls(jax.make_jaxpr(loss)(params, X).jaxpr)
    weightless_count = 2 if name == "transformer" else 0
    assert sum(row.recipe is None for row in rows) == weightless_count


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        *((name, "fp8") for name in MODEL_FACTORIES),
        ("cnn", "nvfp4"),
        ("mixture_of_experts", "nvfp4"),
    ],
)
def test_quantized_training_reduces_loss(name, recipe):
    params, unquantized_loss = create_params_and_loss(name)
    loss = jf.transform(unquantized_loss, recipe)
    optimizer = allow_dtype_promotion(optax.adam(0.03))

    def run_step(carry, key):
        params, state = carry
        value, gradients = jax.value_and_grad(loss)(params, X, rounding_key=key)
        updates, state = optimizer.update(gradients, state)
        return (optax.apply_updates(params, updates), state), value

    _, losses = lax.scan(run_step, (params, optimizer.init(params)), jax.random.split(KEY, 60))
    assert 1e-6 < abs(losses[0] - unquantized_loss(params, X)) < 0.1
    assert losses[-1] < losses[0] / 3


def test_transformed_equinox_module_supports_filtered_transformations():
    mlp, x = eqx.nn.MLP(16, 2, 8, 1, use_bias=False, use_final_bias=False, key=KEY), X[0, 0]
    model = jf.transform(mlp, RECIPE)
    assert [row.name for row in jf.audit(model, x)] == ["layers/0/weight", "layers/1/weight"]

    def compute_reference_loss(mlp):
        first, second = (layer.weight.T for layer in mlp.layers)
        return quantized_matmul(jax.nn.relu(quantized_matmul(x, first)), second).sum()

    gradients = eqx.filter_jit(eqx.filter_grad(lambda model: model(x).sum()))(model)
    assert_trees_close(gradients.original, eqx.filter_grad(compute_reference_loss)(mlp))


@pytest.mark.parametrize(
    ("recipe", "is_scanned"),
    [("fp8", False), ("mxfp4", False), ("nvfp4", True)],
    ids=["fp8-unrolled", "mxfp4-unrolled", "nvfp4-scanned"],
)
def test_cpu_residuals_take_under_third_of_float32_memory(recipe, is_scanned):
    def compute_loss(weights, x):
        if is_scanned:
            y, _ = lax.scan(lambda hidden, w: (hidden @ w, None), x, jnp.stack(weights))
        else:
            y = functools.reduce(jnp.matmul, weights, x)
        return (y**2).sum()

    compute_gradients = jax.grad(jf.transform(compute_loss, recipe))
    w, x = (jax.ShapeDtypeStruct((row_count, 32), jnp.float32) for row_count in (32, 4096))
    six_layer_bytes, ten_layer_bytes = (
        measure_cpu_scratch_bytes(compute_gradients, [w] * layer_count, x, KEY)
        for layer_count in (6, 10)
    )
    assert (ten_layer_bytes - six_layer_bytes) / 4 <= x.size * x.dtype.itemsize / 3


def test_jaxpr_size_is_linear_in_layer_count():
    def count_equations_and_bodies(layer_count):
        loss = lambda weights, x: functools.reduce(jnp.matmul, weights, x).sum()
        weights = [np.ones((16, 16), np.float32)] * layer_count
        jaxpr = jax.make_jaxpr(jax.grad(jf.transform(loss, "nvfp4")))(weights, X[0], KEY)
        return len(jaxpr.eqns), len({id(eqn.params.get("jaxpr")) for eqn in jaxpr.eqns})

    shallow_equation_count, shallow_body_count = count_equations_and_bodies(10)
    deep_equation_count, deep_body_count = count_equations_and_bodies(100)
    assert deep_equation_count <= 10 * shallow_equation_count
    # All layers share the jaxpr of each jitted kernel.
    assert deep_body_count == shallow_body_count
