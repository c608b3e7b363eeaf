import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jfloat as jf
from tests.transforms.helpers import (
    KEY,
    PARAMS,
    RECIPE,
    STOCHASTIC_RECIPE,
    W,
    X,
    assert_trees_close,
    compute_loss_and_gradients,
)


def multiply_with_doubled_vjp(x, w):
    """The rule returns twice the true derivative, so the gradient shows whether it ran."""

    def run_backward(residuals, dy):
        x, w = residuals
        return 2 * (dy @ w.T), 2 * (x.T @ dy)

    multiply = jax.custom_vjp(lambda x, w: x @ w)
    multiply.defvjp(lambda x, w: (multiply(x, w), (x, w)), run_backward)
    return multiply(x, w)


def multiply_with_doubled_jvp(x, w):
    def compute_jvp(primals, tangents):
        (x, w), (dx, dw) = primals, tangents
        return x @ w, 2 * (dx @ w + x @ dw)

    multiply = jax.custom_jvp(lambda x, w: x @ w)
    multiply.defjvp(compute_jvp)
    return multiply(x, w)


@pytest.mark.parametrize(
    "recipe",
    [RECIPE, jf.Recipe("mxfp6", "mxfp4"), jf.Recipe("nvfp4", "mxfp4", "e4m3", hadamard=True)],
    ids=["requantize", "reuse", "hadamard"],
)
@pytest.mark.parametrize(
    "multiply", [multiply_with_doubled_vjp, multiply_with_doubled_jvp], ids=["vjp", "jvp"]
)
def test_custom_rule_runs_with_quantized_matmuls(multiply, recipe):
    def apply_model(w, x):
        return lax.scan(lambda _, __: (None, multiply(x, w)), None, length=1)[1][0]

    loss, (dw, dx) = compute_loss_and_gradients(lambda w, x: jf.matmul(x, w, recipe), W, X)
    transformed = jf.transform(apply_model, recipe)
    assert_trees_close(compute_loss_and_gradients(transformed, W, X), (loss, (2 * dw, 2 * dx)))
    assert_trees_close(transformed(W, X), jf.matmul(X, W, recipe))


def create_custom_layer(multiply, kind):
    """Return a layer whose rule calls the layer again, and is not the layer's true derivative."""
    if kind == "jvp":
        layer = jax.custom_jvp(lambda x, w: jnp.tanh(multiply(x, w)))

        @layer.defjvp
        def compute_jvp(primals, tangents):
            y = layer(*primals)
            return y, (2 - y**2) * jax.jvp(multiply, primals, tangents)[1]

        return layer

    def run_forward(x, w):
        z, vjp = jax.vjp(multiply, x, w)
        return jnp.tanh(z), (jnp.tanh(z), vjp)

    layer = jax.custom_vjp(lambda x, w: jnp.tanh(multiply(x, w)))
    layer.defvjp(run_forward, lambda residuals, dy: residuals[1]((2 - residuals[0] ** 2) * dy))
    return layer


DERIVATIVES = {
    "jvp": lambda f: jax.jvp(f, (W, X), (W.T, X[::-1])),
    "vmap_of_jvp": lambda f: jax.vmap(lambda dw: jax.jvp(f, (W, X), (dw, X)))(jnp.stack([W, W.T])),
    "jvp_of_grad": lambda f: jax.jvp(jax.grad(f, (0, 1)), (W, X), (W.T, X[::-1])),
    "grad_of_grad": lambda f: jax.grad(lambda w: jnp.vdot(jax.grad(f, 1)(w, X), X))(W),
}


@pytest.mark.parametrize(
    ("kind", "name"),
    [*(("jvp", name) for name in DERIVATIVES), ("vjp", "jvp_of_grad"), ("vjp", "grad_of_grad")],
)
def test_forward_only_recipe_has_higher_derivatives_through_custom_rule(kind, name):
    def multiply_fake_quantized(x, w):
        return jf.fake_quantize(x, "mxfp6", axis=-1) @ jf.fake_quantize(w, "mxfp4", axis=0)

    def create_loss(multiply):
        layer = create_custom_layer(multiply, kind)
        return lambda w, x: (layer(x, w) ** 2).mean()

    transformed = jf.transform(create_loss(jnp.matmul), jf.Recipe("mxfp6", "mxfp4"))
    differentiate = jax.jit(DERIVATIVES[name], static_argnums=0)
    assert_trees_close(
        differentiate(transformed), differentiate(create_loss(multiply_fake_quantized))
    )


@pytest.mark.multi_device
def test_custom_jvp_has_forward_mode_inside_shard_map():
    mesh, rows = jax.sharding.Mesh(jax.devices()[:2], "data"), jax.P("data")
    layer = jax.shard_map(
        lambda w, x: multiply_with_doubled_jvp(x, w),
        mesh=mesh,
        in_specs=(jax.P(), rows),
        out_specs=rows,
    )
    transformed = jf.transform(layer, jf.Recipe(weight="mxfp4"))
    _, tangent = jax.jit(lambda: jax.jvp(lambda x: transformed(W, x), (X,), (X,)))()
    assert_trees_close(tangent, 2 * X @ jf.fake_quantize(W, "mxfp4", axis=0))


@pytest.mark.parametrize(("kind", "name"), [("jvp", "jvp"), ("vjp", "jvp_of_grad")])
def test_other_recipe_raises_for_forward_mode_through_custom_rule(kind, name):
    layer = create_custom_layer(jnp.matmul, kind)
    with pytest.raises(NotImplementedError, match="quantizes only the forward pass"):
        DERIVATIVES[name](jf.transform(lambda w, x: layer(x, w).sum(), RECIPE))


def test_forward_and_backward_rules_use_independent_random_bits():
    multiply = jax.custom_vjp(jnp.matmul)
    # The backward rule repeats the forward matmul, and returns its result as dx.
    multiply.defvjp(
        lambda x, w: (x @ w, (x, w)), lambda residuals, _: (jnp.matmul(*residuals), None)
    )
    transformed = jf.transform(lambda w, x: multiply(x, w), STOCHASTIC_RECIPE)
    y, vjp = jax.vjp(lambda x: transformed(jnp.eye(64), x, KEY), jnp.full((64, 64), 5.0))
    assert 0.45 < (y == vjp(y)[0]).mean() < 0.55


def test_backward_rule_gets_key_with_integer_and_unused_outputs():
    @jax.custom_vjp
    def apply_layer(x, w, count):
        return x @ w, count + 1, x

    def run_backward(w, cotangents):
        dy, _, dx = cotangents
        return dy @ w.T + dx, None, None

    apply_layer.defvjp(lambda x, w, count: ((x @ w, count + 1, x), w), run_backward)
    recipe = jf.Recipe(gradient=STOCHASTIC_RECIPE.activation)
    loss = jf.transform(lambda w, x: 5 * apply_layer(x, w, 1)[0].sum(), recipe)
    dx = jax.grad(loss, 1)(jnp.eye(40), X, rounding_key=KEY)
    assert set(np.unique(dx)) == {4, 6}


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"w": "fp8", "*": None}, "'w' and 'a' are in one function with a custom derivative"),
        ("fp8_delayed", "custom derivative, where delayed scaling is not supported"),
    ],
    ids=["two_recipes", "delayed_scaling"],
)
def test_unsupported_rules_raise(rules, message):
    apply_layers = jax.custom_jvp(lambda x, params: x @ params["w"] @ params["a"])
    apply_layers.defjvp(lambda primals, tangents: jax.jvp(apply_layers.fun, primals, tangents))
    with pytest.raises(NotImplementedError, match=message):
        jf.transform(lambda params, x: apply_layers(x, params), rules)(PARAMS, X)


@pytest.mark.parametrize(
    "multiply", [multiply_with_doubled_vjp, multiply_with_doubled_jvp], ids=["vjp", "jvp"]
)
def test_diagnostics_mark_matmul_in_custom_derivative_as_not_measured(multiply):
    params = {"first": W, "inner": W, "last": W}
    loss = jf.transform(
        lambda params, x: (multiply(x @ params["first"], params["inner"]) @ params["last"]).sum(),
        RECIPE,
    )
    monitor = jf.monitor(loss, params, X)
    gradients = jax.grad(loss)(params, X, rounding_monitor=monitor)
    assert_trees_close(gradients, jax.grad(loss)(params, X))
    for diagnosis in (jf.diagnose(loss, params, X), monitor.read()):
        assert np.any(diagnosis.measured, 1).tolist() == [True, False, True]
        assert "Not measured, since no backward pass reported: inner" in diagnosis.table()


@pytest.mark.parametrize(
    "multiply",
    [multiply_with_doubled_vjp, lambda x, w: jax.checkpoint(lambda x: x @ w)(x)],
    ids=["custom_vjp", "checkpoint"],
)
def test_second_eager_call_compiles_nothing(multiply, caplog):
    loss = jf.transform(lambda w, x: multiply(x, w).sum(), RECIPE)
    for function in (loss, jax.grad(loss)):
        jax.clear_caches()
        compile_counts = []
        for _ in range(2):
            caplog.clear()
            with jax.log_compiles():
                function(W, X)
            compile_counts.append(caplog.text.count("Compiling "))
        assert compile_counts[0] > compile_counts[1] == 0


def test_layer_on_learned_input_is_quantized_in_forward_rule():
    def apply_model(params, x, multiply):
        return x + jnp.tanh(multiply(params["latents"], params["w"]))

    params = {"latents": X, "w": W}
    reference = lambda params, x: apply_model(params, x, lambda x, w: jf.matmul(x, w, RECIPE))
    model = lambda params, x: apply_model(params, x, multiply_with_doubled_vjp)
    loss, _ = compute_loss_and_gradients(jf.transform(model, RECIPE), params, X)
    assert_trees_close(loss, compute_loss_and_gradients(reference, params, X)[0])
