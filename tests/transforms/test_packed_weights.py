import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax

import jfloat as jf
from tests import oracle
from tests.oracle import TABLES
from tests.transforms.helpers import (
    STACK,
    W,
    X,
    assert_trees_close,
    assert_trees_equal,
    measure_cpu_scratch_bytes,
    sample_normal,
)


def apply_scanned_stack(stack, x):
    return lax.scan(lambda hidden, w: (jnp.tanh(hidden @ w), None), x, stack)[0]


# A weight, the axis that its matmul contracts, and the model.
MODELS = {
    "matmul": (W, 0, lambda w, x: x @ w),
    "transposed": (W, 1, lambda w, x: jax.jit(lambda w: x @ w.T)(w)),
    "left_operand": (W, 1, lambda w, x: w @ x.T),
    "merged_heads": (W.reshape(40, 5, 8), 0, lambda w, x: x @ w.reshape(40, 40)),
    "indexed_stack": (STACK, 1, lambda w, x: x @ w[1]),
    "scanned_stack": (STACK, 1, apply_scanned_stack),
    "tied_embedding": (W, 1, lambda w, x: (w[x.argmax(1)] + x) @ w.T),
    "convolution": (STACK.T, 1, lambda w, x: lax.conv(x.T[None], w, (1,), "SAME")),
    "ragged_dot": (STACK, 1, lambda w, x: lax.ragged_dot(x, w, jnp.array([1, 2, 3]))),
}


@pytest.mark.parametrize("name", MODELS)
def test_packed_weight_is_not_quantized_again(name):
    w, axis, model = MODELS[name]
    packed = jf.quantize(w, "nvfp4", axis=axis)

    def compute_loss_and_input_gradient(recipe, w):
        transformed = jf.transform(model, recipe)
        return jax.jit(jax.value_and_grad(lambda x, w: jnp.sin(transformed(w, x)).sum()))(X, w)

    assert_trees_close(
        compute_loss_and_input_gradient(jf.Recipe("mxfp8", "e2m1"), packed),
        compute_loss_and_input_gradient(jf.Recipe("mxfp8"), jf.dequantize(packed)),
    )


@pytest.mark.parametrize(
    "transpose",
    [
        lambda w: lax.broadcast_in_dim(w, (4, 2), (1, 0)),
        lambda w: lax.reshape(w, (4, 2), dimensions=(1, 0)),
    ],
    ids=["broadcast_in_dim", "reshape"],
)
def test_layout_change_that_permutes_axes_transposes_packed_weight(transpose):
    w = np.float32([[0.5, 1, 1.5, 6], [-2, -3, -4, -6]])  # Each value is exact in mxfp4.
    model = jf.transform(lambda w, x: (transpose(w), x @ transpose(w)), "bf16")
    values, matmul_result = model(jf.quantize(w, "mxfp4", axis=1), jnp.eye(4))
    np.testing.assert_array_equal(values, w.T, strict=True)
    np.testing.assert_array_equal(matmul_result, w.T, strict=True)


def test_audit_reports_packed_weight():
    model = jf.transform(lambda params, x: x @ params["w"], "fp8")
    (row,) = jf.audit(model, {"w": jf.quantize(W, "nf4", axis=0)}, X)
    assert (row.reason, row.recipe.weight) == ("rule '*', packed as nf4", None)


def test_blocks_along_free_axis_raise_unless_rule_is_none():
    model, packed = lambda params, x: x @ params["w"], jf.quantize(W, "nf4", axis=1)
    message = "must have its blocks along the contracting axis; got nf4"
    with pytest.raises(ValueError, match=f"the weight 'w' {message}"):
        jf.transform(model, "fp8")({"w": packed}, X)
    with pytest.raises(ValueError, match=f"weight {message}"):
        jf.matmul(X, packed, "fp8")
    assert_trees_close(
        jf.transform(model, {"w": None})({"w": packed}, X), X @ jf.dequantize(packed)
    )


def test_debug_callback_receives_dequantized_weight():
    received = []

    def apply_model(w, x):
        jax.debug.callback(received.append, w)
        return x @ w

    jf.transform(apply_model, "fp32")(jf.quantize(W, "mxfp4", axis=0), X)
    jax.effects_barrier()
    assert_trees_close(received, [oracle.fake_quantize_mx(TABLES["e2m1"], W, 0)])


def test_matmul_requantizes_packed_weight_only_for_dgrad():
    packed, dy = jf.quantize(W, "mxfp4", axis=0), sample_normal(6, 40, seed=1)
    recipe = jf.Recipe(weight="mxfp6", backward="requantize")
    y, vjp = jax.vjp(lambda x: jf.matmul(x, packed, recipe), X)
    values = oracle.fake_quantize_mx(TABLES["e2m1"], W, 0)
    expected = (
        np.asarray(X) @ values,
        np.asarray(dy) @ oracle.fake_quantize_mx(TABLES["e2m3"], values, 1).T,
    )
    assert_trees_close((y, *vjp(dy)), expected)


def test_bfloat16_model_does_not_round_packed_weight_again():
    packed = jf.quantize(W, "nf4", axis=0)
    model = jf.transform(linen.Dense(40, use_bias=False, dtype=jnp.bfloat16), "fp32")
    y = model.apply({"params": {"kernel": packed}}, X)
    x, w = np.asarray(X.astype(jnp.bfloat16), float), np.asarray(jf.dequantize(packed), float)
    assert_trees_equal(y, (x @ w).astype(jnp.bfloat16))


def test_nnx_lora_gradient_keeps_base_weight_packed():
    def create_layer(kernel):
        layer = nnx.LoRALinear(40, 40, lora_rank=2, rngs=nnx.Rngs(0))
        layer.kernel.set_raw_value(kernel)
        return layer

    packed = jf.quantize(W, "nf4", axis=0)
    model = jf.transform(create_layer(packed), "fp32")
    reference = create_layer(jf.dequantize(packed))
    loss = lambda model: jnp.sin(model(X)).sum()
    compute_gradients = nnx.jit(nnx.grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam)))
    assert_trees_close(compute_gradients(model), compute_gradients(reference))
    assert isinstance(model.kernel.get_raw_value(), jf.QuantizedArray)


@pytest.mark.parametrize("is_scanned", [False, True], ids=["unrolled", "scanned"])
def test_cpu_lora_step_does_not_dequantize_all_layers_at_once(is_scanned):
    layer_count, width = 16, 256

    def compute_loss(adapter, base, x):
        def apply_layer(hidden, w):
            return jnp.tanh(hidden @ w + hidden @ adapter["a"] @ adapter["b"]), None

        if is_scanned:
            return lax.scan(apply_layer, x, base)[0].sum()
        for w in base:
            x, _ = apply_layer(x, w)
        return x.sum()

    shape = (layer_count, width, width) if is_scanned else (width, width)
    packed = jax.eval_shape(lambda: jf.quantize(jnp.ones(shape), "nf4", axis=-2))
    base = packed if is_scanned else [packed] * layer_count
    adapter = {"a": jnp.ones((width, 2)), "b": jnp.ones((2, width))}
    step = jax.grad(jf.transform(compute_loss, "fp32", param_argnums=(0, 1)))
    float32_bytes = layer_count * width * width * 4
    assert measure_cpu_scratch_bytes(step, adapter, base, jnp.ones((4, width))) < float32_bytes / 3
