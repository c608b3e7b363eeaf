"""Forward-mode and second derivatives, against the same model written with `fake_quantize`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import jfloat as jf
from tests.transforms.helpers import (
    KEY,
    assert_trees_close,
    measure_cpu_scratch_bytes,
    sample_normal,
)

RECIPE = jf.Recipe("e4m3:mx4", "e2m1:block4")
X, W = sample_normal(5, 8), sample_normal(8, 8) / 3
GROUP_SIZES = np.int32([2, 3])


def quantize_operand(x, quantizer, axis):
    return x if quantizer is None else jf.fake_quantize(x, quantizer, axis=axis)


def multiply_reference(x, w, recipe=RECIPE):
    return quantize_operand(x, recipe.activation, -1) @ quantize_operand(w, recipe.weight, -2)


def compute_derivatives(function, *args):
    """Return a JVP, the gradient, and Hessian-vector products in all four orders of the modes."""
    loss = lambda args: jnp.sin(function(*args).astype(jnp.float32)).sum()
    vector = jax.tree.map(lambda x: sample_normal(*x.shape, seed=1).astype(x.dtype), args)
    compute_slope = lambda args: jax.jvp(loss, (args,), (vector,))[1]
    compute_gradient = jax.jit(jax.grad(loss))

    @jax.jit
    def run_all(args):
        return (
            jax.jvp(function, args, vector),
            jax.jvp(compute_gradient, (args,), (vector,)),
            jax.vjp(compute_gradient, args)[1](vector),
            jax.grad(compute_slope)(args),
            jax.jvp(compute_slope, (args,), (vector,)),
        )

    with jax.default_matmul_precision("highest"):
        return run_all(args)


def assert_same_derivatives(function, reference, *args, tolerance=1e-4):
    actual, expected = (compute_derivatives(f, *args) for f in (function, reference))
    assert_trees_close(actual, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    "recipe",
    [RECIPE, jf.Recipe(weight="nvfp4"), jf.Recipe("e4m3", "bf16:unscaled", backward="requantize")],
    ids=str,
)
def test_matmul_has_straight_through_derivatives(recipe):
    assert_same_derivatives(
        lambda x, w: jf.matmul(x, w, recipe), lambda x, w: multiply_reference(x, w, recipe), X, W
    )


def test_hessian_of_bilinear_loss_has_mixed_term():
    """dy is constant, so the only second derivative passes through the saved operands."""
    hessian = jax.hessian(lambda x, w: jf.matmul(x, w, RECIPE).sum(), (0, 1))(X, W)
    assert_trees_close(hessian, jax.hessian(lambda x, w: (x @ w).sum(), (0, 1))(X, W))


def test_jacfwd_and_linearize_of_batched_dot_general():
    x, w = sample_normal(2, 3, 8), sample_normal(2, 8, 4)
    function = lambda x, w: jf.dot_general(x, w, (((2,), (1,)), ((0,), (0,))), RECIPE)
    actual, expected = (
        (jax.jacfwd(f, (0, 1))(x, w), jax.linearize(f, x, w)[1](-x, w * w))
        for f in (function, multiply_reference)
    )
    assert_trees_close(actual, expected)


def test_tangent_and_hessian_vector_product_have_operand_dtype():
    x, w = X.astype(jnp.bfloat16), W.astype(jnp.bfloat16)
    function = lambda x, w: jf.matmul(x, w, RECIPE)
    actual = jax.eval_shape(lambda: compute_derivatives(function, x, w))
    assert actual == jax.eval_shape(lambda: compute_derivatives(jnp.matmul, x, w))


def test_stochastic_operand_has_same_noise_in_tangent():
    recipe = jf.Recipe(weight=jf.Quantizer("e2m1", None, "stochastic"))
    y, tangent = jax.jvp(lambda x: jf.matmul(x, W, recipe, key=KEY), (X,), (X,))
    assert_trees_close(tangent, y)


def test_transformed_scan_checkpoint_and_vmap():
    def run_model(multiply, stack, x):
        layer = jax.checkpoint(lambda hidden, w: (jnp.tanh(multiply(hidden, w)), None))
        return lax.scan(layer, x, stack)[0]

    model = jf.transform(functools.partial(run_model, jnp.matmul), RECIPE)
    assert_same_derivatives(
        jax.vmap(model, (None, 0)),
        functools.partial(run_model, multiply_reference),
        sample_normal(2, 8, 8) / 3,
        sample_normal(2, 5, 8),
    )


@pytest.mark.parametrize("group_count", [1, 2])
def test_transformed_convolution(group_count):
    def convolve(w, x):
        numbers = ("NWC", "WIO", "NWC")
        return lax.conv_general_dilated(x, w, (1,), "SAME", None, None, numbers, group_count)

    def convolve_reference(w, x):
        return convolve(quantize_operand(w, RECIPE.weight, 1), jf.fake_quantize(x, "e4m3:mx4"))

    w, x = sample_normal(3, 4, 6) / 3, sample_normal(2, 5, 4 * group_count)
    assert_same_derivatives(jf.transform(convolve, RECIPE), convolve_reference, w, x)


def test_transformed_ragged_dot():
    def multiply_groups(w, x):
        return jnp.concatenate([multiply_reference(x[:2], w[0]), multiply_reference(x[2:], w[1])])

    model = jf.transform(lambda w, x: lax.ragged_dot(x, w, GROUP_SIZES), RECIPE)
    w = sample_normal(2, 8, 3) / 3
    assert_same_derivatives(model, multiply_groups, w, X)
    actual, expected = (
        jax.jit(jax.hessian(lambda w, x, f=f: jnp.sin(f(w, x)).sum(), (0, 1)))(w, X)
        for f in (model, multiply_groups)
    )
    assert_trees_close(actual, expected, atol=1e-4)


def test_transformed_packed_weight():
    packed = jf.quantize(W, "nf4", axis=0)
    model = jf.transform(lambda params, x: jnp.tanh(x @ params["a"]) @ params["base"], RECIPE)

    def run_reference(a, x):
        hidden = jnp.tanh(multiply_reference(x, a))
        return jf.fake_quantize(hidden, RECIPE.activation) @ jf.dequantize(packed)

    assert_same_derivatives(lambda a, x: model({"a": a, "base": packed}, x), run_reference, W, X)


@pytest.mark.parametrize("recipe", [RECIPE, jf.Recipe(accumulator="exact")], ids=str)
def test_gradient_of_nested_vmaps_inside_shard_map(recipe):
    """Each operand is shared by one `vmap`, and mapped by the other along an inner axis."""
    mesh = jax.sharding.Mesh(jax.devices()[:1], "data")
    x, w = sample_normal(4, 3, 8), sample_normal(8, 2, 5)

    def compute_gradients(multiply):
        multiply = jax.vmap(jax.vmap(multiply, (1, None), 1), (None, 1), 2)
        sharded = jax.shard_map(multiply, mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data"))
        return jax.jit(jax.grad(lambda x, w: jnp.sin(sharded(x, w)).sum(), (0, 1)))(x, w)

    with jax.default_matmul_precision("highest"):
        expected = compute_gradients(lambda x, w: multiply_reference(x, w, recipe))
    assert_trees_close(compute_gradients(lambda x, w: jf.matmul(x, w, recipe)), expected, atol=1e-4)


def test_delayed_scales_are_read_by_jvp_and_updated_once_by_hessian_vector_product():
    model = jf.transform(lambda w, x: x @ w, jf.Recipe("e4m3:delayed4", "e4m3:delayed4"))
    unscaled = jf.Recipe("e4m3:unscaled", "e4m3:unscaled")  # A delayed scale starts at 1.

    def differentiate(function, mode):
        loss = lambda w: jnp.sin(function(w)).sum()
        if mode == "reverse_over_reverse":
            return jax.vjp(jax.grad(loss), W)[1](W)
        return jax.jvp(loss if mode == "jvp" else jax.grad(loss), (W,), (W,))

    for mode, update_count in [
        ("jvp", 0),
        ("forward_over_reverse", 1),
        ("reverse_over_reverse", 1),
    ]:
        state = jf.scaling_state(model, W, X)
        run = lambda state, mode=mode: differentiate(
            lambda w: model(w, X, scaling_state=state), mode
        )
        expected = differentiate(lambda w: multiply_reference(X, w, unscaled), mode)
        assert_trees_close((run if mode == "jvp" else jax.jit(run))(state), expected, atol=1e-4)
        assert jnp.count_nonzero(state["arg0"]["weight"][1:]) == update_count


def test_delayed_recipe_with_quantized_gradients_raises():
    model = jf.transform(lambda w, x: x @ w, "fp8_delayed")
    state = jf.scaling_state(model, W, X)
    with pytest.raises(NotImplementedError, match="only the forward pass; got 'fp8_delayed'"):
        jax.jvp(lambda w: model(w, X, scaling_state=state), (W,), (W,))


@pytest.mark.parametrize(
    "recipe",
    [
        "bf16",
        jf.Recipe(gradient="e5m2"),
        jf.Recipe("mxfp4", "mxfp4", backward="requantize"),
        jf.Recipe(hadamard=True),
        jf.Recipe(accumulator="bf16"),
    ],
    ids=str,
)
def test_recipe_that_changes_backward_pass_raises(recipe):
    model = jf.transform(lambda w, x: x @ w, recipe)
    loss = lambda w: jnp.sin(model(w, X)).sum()
    for differentiate in [
        lambda: jax.jvp(loss, (W,), (W,)),
        lambda: jax.jacfwd(loss)(W),
        lambda: jax.hessian(loss)(W),
        lambda: jax.grad(lambda w: jax.grad(loss)(w).sum())(W),
        lambda: jax.jacfwd(lambda x: jax.grad(lambda w: model(w, x).sum())(W))(X),
        lambda: jax.jacrev(lambda dy: jax.vjp(loss, W)[1](dy))(1.0),
    ]:
        with pytest.raises(NotImplementedError, match="quantizes only the forward pass; got"):
            jax.jit(differentiate).lower()


@pytest.mark.parametrize("is_scanned", [False, True], ids=["unrolled", "scanned"])
def test_compiled_gradient_does_not_store_unquantized_operands(is_scanned):
    def compute_loss(weights, x):
        if is_scanned:
            return (lax.scan(lambda h, w: (h @ w, None), x, jnp.stack(weights))[0] ** 2).sum()
        return (functools.reduce(jnp.matmul, weights, x) ** 2).sum()

    compute_gradients = jax.grad(jf.transform(compute_loss, jf.Recipe("mxfp4", "mxfp4")))
    w, x = (jax.ShapeDtypeStruct((row_count, 32), jnp.float32) for row_count in (32, 4096))
    six_layer_bytes, ten_layer_bytes = (
        measure_cpu_scratch_bytes(compute_gradients, [w] * count, x) for count in (6, 10)
    )
    assert (ten_layer_bytes - six_layer_bytes) / 4 <= x.size * x.dtype.itemsize / 3
