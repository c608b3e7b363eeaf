"""How matmuls are named, which rule each one gets, and which calls are rejected."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import pallas as pl

import jfloat as jf

X, W = jnp.ones((4, 8)), jnp.ones((8, 8))
VARIABLES = {"params": {"blocks": [{"q": W, "k": W}], "head": jnp.ones((8, 2))}}


def apply_attention(variables, x):
    params = variables["params"]
    scores = (x @ params["blocks"][0]["q"]) @ (x @ params["blocks"][0]["k"]).T
    return scores.sum() * x @ params["head"]


def list_recipes(function, rules, *args, **options):
    """Return the name of each matmul, with the name of its recipe or `None`."""
    rows = jf.audit(jf.transform(function, rules, **options), *args)
    return [(row.name, row.recipe and row.recipe.name) for row in rows]


def test_first_matching_rule_applies_and_weightless_matmul_is_unquantized():
    rules = {"*head*": None, "*/q": "af8", "*": "fp8"}
    assert list_recipes(apply_attention, rules, VARIABLES, X) == [
        ("blocks/0/q", "af8"),
        ("blocks/0/k", "fp8"),
        ("@blocks/0/k:0", None),
        ("head", None),
    ]


def test_glob_with_at_sign_matches_weightless_matmul():
    transformed = jf.transform(apply_attention, {"@*": "e2m1:unscaled", "*": None})
    assert jf.audit(transformed, VARIABLES, X)[2].recipe == jf.as_recipe("e2m1:unscaled")
    # Queries and keys of 8 saturate at 6.
    assert transformed(VARIABLES, X)[0, 0] == 16 * (8 * 6 * 6) * 8


def test_audit_table_shows_flop_fraction_of_each_matmul():
    transformed = jf.transform(apply_attention, {"head": None, "*": "fp8"})
    assert str(jf.audit(transformed, VARIABLES, X)).splitlines() == [
        "matmul         recipe  why          FLOPs",
        "blocks/0/q     fp8     rule '*'     36.4%",
        "blocks/0/k     fp8     rule '*'     36.4%",
        "@blocks/0/k:0  none    no weight    18.2%",
        "head           none    rule 'head'   9.1%",
        "2 of 4 matmuls have a recipe: 72.7% of the FLOPs",
    ]


def test_audit_counts_flops_of_every_scan_iteration():
    def apply_stack(params, x):
        return lax.scan(lambda hidden, w: (hidden @ w, None), x, params["stack"])[0]

    (row,) = jf.audit(jax.jit(jf.transform(apply_stack, "fp8")), {"stack": jnp.ones((5, 8, 8))}, X)
    assert (row.name, row.flops) == ("stack", 5 * 2 * 4 * 8 * 8)


def test_audit_recipe_name_distinguishes_scalings():
    recipe = jf.Recipe("e2m3:unscaled", "mxfp6", jf.Quantizer("e2m3", jf.PerTensor(), "up"))
    assert list_recipes(lambda w, x: x @ w, recipe, W, X) == [
        ("arg0", "e2m3:unscaled / mxfp6 / e2m3:tensor:up")
    ]


def test_matmul_of_two_weights_is_exempt():
    def apply_lora(params, x):
        return x @ (params["a"] @ params["b"] + params["w"])

    def apply_dora(params, x):
        w = params["w"] + 2 * (params["a"] @ params["b"])
        return x @ (w / jnp.maximum(jnp.linalg.norm(w, axis=0), 1e-6)[None])

    for model in (apply_lora, apply_dora):
        assert list_recipes(model, "fp8", dict.fromkeys("abw", W), X) == [("a", None), ("w", "fp8")]


@pytest.mark.parametrize(
    "nonlinearity",
    [jax.nn.relu, jax.nn.gelu, jax.nn.silu, None],
    ids=["relu", "gelu", "silu", "bias_only"],
)
def test_layers_on_learned_input_are_not_exempt(nonlinearity):
    def score_items(params, x):
        hidden = params["items"] @ params["first"]
        hidden = nonlinearity(hidden) if nonlinearity else hidden + params["bias"][None]
        return x @ (hidden @ params["second"]).T

    params = dict.fromkeys(["items", "first", "second"], W) | {"bias": W[0]}
    assert list_recipes(score_items, {"second": "af8", "*": "fp8"}, params, X) == [
        ("first", "fp8"),
        ("second", "af8"),
        ("items", "fp8"),
    ]


def test_layer_on_learned_initial_state_is_not_exempt():
    def apply_cell(params, x):
        return jnp.tanh(params["state"] @ params["u"] + x @ params["w"])

    params = {"state": X, "u": W, "w": W}
    assert list_recipes(apply_cell, "fp8", params, X) == [("u", "fp8"), ("w", "fp8")]


def test_gathered_expert_matrices_are_weights():
    def apply_experts(params, x):
        return jnp.einsum("tk,tkn->tn", x, params["experts"][(x @ params["router"]).argmax(1)])

    params = {"router": W, "experts": jnp.ones((8, 8, 3))}
    assert list_recipes(apply_experts, "fp8", params, X) == [("router", "fp8"), ("experts", "fp8")]


def test_frozen_weight_must_be_listed_in_param_argnums():
    model = lambda params, frozen, x: x @ params["w"] @ frozen["w0"]
    args = {"w": W}, {"w0": W}, X
    with pytest.raises(ValueError, match="list it in param_argnums"):
        list_recipes(model, "fp8", *args)
    assert list_recipes(model, "fp8", *args, param_argnums=(0, 1)) == [("w", "fp8"), ("w0", "fp8")]


def compute_hidden_state(params, tokens):
    return params["table"][tokens] @ params["table"]


FROZEN_WEIGHT_MODELS = {
    "after_embedding": lambda params, w, tokens: params["table"][tokens] @ w,
    "after_position_embedding": lambda params, w, tokens: (X + params["table"][:4]) @ w,
    "learned_gain": lambda params, w, tokens: (
        compute_hidden_state(params, tokens) @ (w * params["gain"][None])
    ),
    "zero_point_and_scale": lambda params, w, tokens: (
        compute_hidden_state(params, tokens) @ ((w.astype(jnp.int8) - 8).astype(jnp.float32) * 0.1)
    ),
    "normalized": lambda params, w, tokens: (
        compute_hidden_state(params, tokens) @ (w / jnp.linalg.norm(w, axis=0)[None])
    ),
}


@pytest.mark.parametrize("name", FROZEN_WEIGHT_MODELS)
def test_unlisted_frozen_weight_is_detected(name):
    params = {"table": W, "gain": W[0]}
    with pytest.raises(ValueError, match="list it in param_argnums"):
        list_recipes(FROZEN_WEIGHT_MODELS[name], "fp8", params, W, jnp.arange(4))


def test_concatenated_weights_require_same_recipe():
    model = lambda params, x: x @ jnp.concatenate([params["q"], params["v"]], 1)
    params = {"q": W, "v": W}
    assert list_recipes(model, {"v": "fp8", "q": "fp8"}, params, X) == [("q", "fp8")]
    with pytest.raises(ValueError, match="'q' and 'v' are concatenated"):
        list_recipes(model, {"v": None, "*": "fp8"}, params, X)


@pytest.mark.parametrize(
    "select",
    [jnp.where, lambda predicate, u, v: lax.cond(predicate, lambda: u, lambda: v)],
    ids=["where", "cond"],
)
def test_selected_weights_require_same_recipe(select):
    model = lambda params, x: x @ select(x[0, 0] > 0, params["u"], params["v"])
    with pytest.raises(ValueError, match="'v' and 'u' are concatenated or selected between"):
        jf.transform(model, {"v": None, "*": "fp8"})({"u": W, "v": W}, X)


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"*Head*": None, "*": "fp8"}, r"'\*Head\*' matches no matmul.*closest names are head"),
        ({"*": "fp8", "head": None}, "'head' applies to no matmul, because earlier rules match"),
        ({"blocks/*": "fp8"}, "no rule matches the weight 'head'"),
        ({}, "rules must map globs to recipes"),
        ({"*": "fp88"}, "unknown recipe 'fp88'; did you mean fp8"),
    ],
    ids=["unmatched_rule", "shadowed_rule", "unmatched_weight", "empty", "unknown_recipe"],
)
def test_invalid_rules_raise(rules, message):
    with pytest.raises(ValueError, match=message):
        jf.transform(apply_attention, rules)(VARIABLES, X)


def test_function_without_matmul_raises():
    with pytest.raises(ValueError, match="no matmul to quantize"):
        jf.transform(jnp.multiply, "fp8")(W, W)


def test_complex_matmul_error_names_weight_and_dtypes():
    message = "'arg0' cannot be quantized: its operands are float32 and complex64"
    with jax.numpy_dtype_promotion("standard"), pytest.raises(NotImplementedError, match=message):
        jf.audit(jf.transform(lambda w, x: x @ (w * 1j), "fp8"), W, X)


def multiply_with_pallas(x, w):
    def run_kernel(x_ref, w_ref, y_ref):
        y_ref[...] = x_ref[...] @ w_ref[...]

    return pl.pallas_call(run_kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x, w)


multiply_with_custom_vmap = jax.custom_batching.custom_vmap(lambda x, w: x @ w)
multiply_with_custom_vmap.def_vmap(lambda _, __, x, w: (x @ w, True))


def multiply_with_batched_ragged_dot(x, w):
    return jax.vmap(lax.ragged_dot)(x[None], w[None, None], jnp.array([[4]]))[0]


@pytest.mark.parametrize(
    ("multiply", "error_type", "reason", "glob"),
    [
        (multiply_with_pallas, ValueError, "inside pallas_call", "@*"),
        (multiply_with_custom_vmap, ValueError, "inside custom_vmap_call", "@*"),
        (multiply_with_batched_ragged_dot, NotImplementedError, "a ragged_dot_general", "second"),
    ],
    ids=["pallas_call", "custom_vmap", "batched_ragged_dot"],
)
def test_unsupported_matmul_raises_unless_its_rule_is_none(multiply, error_type, reason, glob):
    def apply_model(params, x):
        return multiply(x @ params["first"], params["second"])

    params = {"first": W * 1.1, "second": W}
    with pytest.raises(error_type, match=f"cannot be quantized: it is {reason}"):
        jf.transform(apply_model, "fp8")(params, X)
    y = jf.transform(apply_model, {glob: None, "*": "af8"})(params, X)
    assert (y == apply_model({"first": W, "second": W}, X)).all()  # af8 rounds 1.1 to 1.


def test_transforming_gradient_function_raises():
    compute_gradient = jax.grad(lambda w, x: jnp.sin(x @ w).sum())
    with pytest.raises(ValueError, match="transform must come before grad"):
        jf.transform(compute_gradient, "fp8")(W, X)


def test_transforming_twice_raises():
    transformed = jf.transform(lambda w, x: x @ w, "bf16")
    with pytest.raises(ValueError, match="function_or_model is already transformed"):
        jf.transform(transformed, "fp8")
    with pytest.raises(NotImplementedError, match="cannot be quantized: it already has a recipe"):
        jf.transform(lambda w, x: transformed(w, x), "fp8")(W, X)
