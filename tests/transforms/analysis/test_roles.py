"""Which matmuls are layers, which are left alone, and which need a rule."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn, nnx
from jax import lax

import jfloat as jf
from tests.transforms.helpers import KEY, assert_trees_close, sample_normal

PARAMS = {name: sample_normal(32, 32, seed=i) / 6 for i, name in enumerate("wauvqk")} | {
    "s": sample_normal(32),
    "experts": sample_normal(4, 32, 32) / 6,
    "generator": sample_normal(32, 1024) / 32,
}
EYE = np.eye(32, dtype=np.float32)
INDICES = np.arange(32)
BATCH_SIZES = 1, 32, 65


@pytest.fixture(autouse=True)
def _allow_promotion():
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def list_layers(model, *args):
    return [row.name for row in jf.audit(jf.transform(model, "mxfp4"), *args) if row.recipe]


def multiply_fake_quantized(x, w):
    return jf.fake_quantize(x, "mxfp8") @ jf.fake_quantize(w, "mxfp4", axis=0)


WEIGHTS = {
    "svd": lambda p, h: p["w"] + p["u"] @ jnp.diag(p["s"]) @ p["v"],
    "rotated": lambda p, h: (jnp.eye(32) + p["u"] @ p["v"]) @ p["w"],
    "rotated_with_closed_over_identity": lambda p, h: (EYE + p["u"] @ p["v"]) @ p["w"],
    "triangular": lambda p, h: jnp.tril(p["w"]) @ jnp.triu(p["a"]),
    "constant_factor": lambda p, h: p["w"] @ jnp.cos(jnp.arange(32.0)[:, None] * jnp.arange(32.0)),
    "masked_factor": lambda p, h: p["u"] @ (p["w"] * (1 - EYE)) @ p["v"],
    "dropout_of_factor": lambda p, h: (
        p["w"] + p["u"] * jax.random.bernoulli(KEY, shape=32) @ p["v"]
    ),
    "cayley": lambda p, h: jnp.linalg.solve(jnp.eye(32) + p["a"] - p["a"].T, p["w"]),
    "exponential": lambda p, h: jax.scipy.linalg.expm(p["a"] - p["a"].T) @ p["w"],
    "toeplitz_factor": lambda p, h: p["w"] @ p["s"][np.abs(INDICES[:, None] - INDICES)],
    "low_rank_plus_diagonal": lambda p, h: p["u"] @ p["v"] + jnp.diag(p["s"]),
    "low_rank_plus_scaled_identity": lambda p, h: p["u"] @ p["v"] + p["s"][0] * jnp.eye(32),
    "shared_base": lambda p, h: (p["w"] + p["experts"] @ p["experts"].mT)[1],
    "kronecker": lambda p, h: jnp.kron(p["u"][:4, :4], p["v"][:8, :8]),
    "outer_product": lambda p, h: p["w"] + jnp.einsum("k,n->kn", p["s"], p["s"]),
    "scaled_by_data_scalar": lambda p, h: (p["u"] * h.std()) @ p["v"],
    "modulated": lambda p, h: p["w"] * h.mean(0)[:, None],
    "pruned_by_activations": lambda p, h: jnp.where(
        jnp.abs(p["w"]) * jnp.abs(h).max(0)[:, None] > 0.1, p["w"], 0
    ),
    "selected_adapter": lambda p, h: p["experts"][h.argmax() % 4] @ p["experts"][h.argmin() % 4],
    "fake_quantized": lambda p, h: jf.fake_quantize(p["u"] @ p["v"], "nf4"),
    "packed_and_unpacked": lambda p, h: jf.dequantize(jf.quantize(p["w"], "nf4")),
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_layer_is_quantized_and_its_weight_is_built_exactly(name):
    def apply_model(params, x, multiply=jnp.matmul):
        hidden = jnp.tanh(multiply(x, params["q"]))
        return multiply(hidden, WEIGHTS[name](params, hidden))

    x = sample_normal(5, 32)
    transformed = jf.transform(apply_model, jf.Recipe("mxfp8", "mxfp4"))
    assert_trees_close(transformed(PARAMS, x), apply_model(PARAMS, x, multiply_fake_quantized))
    for batch_size in BATCH_SIZES:
        x = sample_normal(batch_size, 32)
        assert len(list_layers(apply_model, PARAMS, x)) == 2
        assert len(list_layers(lambda p, x: x @ WEIGHTS[name](p, x), PARAMS, x)) == 1


# Each maps the parameters and activations of shape [batch, 32] to a result.
AMBIGUOUS_MODELS = {
    "merged_experts": lambda p, h: h @ jnp.tensordot(jax.nn.softmax(h[0, :4]), p["experts"], 1),
    "merged_experts_per_example": lambda p, h: jnp.einsum(
        "bk,bkn->bn", h, jnp.einsum("be,ekn->bkn", jax.nn.softmax(h[:, :4]), p["experts"])
    ),
    "hypernetwork": lambda p, h: h @ (h.mean(0) @ p["generator"]).reshape(32, 32),
    "hypernetwork_per_example": lambda p, h: h[:, None] @ (h @ p["generator"]).reshape(-1, 32, 32),
    "hypernetwork_delta": lambda p, h: h @ (p["w"] + (h[:1] @ p["generator"]).reshape(32, 32)),
    "hypernetwork_convolution": lambda p, h: lax.conv(
        h.reshape(-1, 8, 4), (h[0] @ p["generator"]).reshape(64, 8, 2), (1,), "SAME"
    ),
    "hypernetwork_of_rows": lambda p, h: h @ (jnp.tanh(p["a"] + h.mean(0)) @ p["w"]),
    "hypernetwork_on_probabilities": lambda p, h: (
        jax.nn.softmax(h) @ (h.mean(0)[None] @ p["generator"]).reshape(32, 32)
    ),
    "mask_from_covariance": lambda p, h: h @ (p["w"] * (h.T @ h > 0)),
    "closed_over_factor_on_left": lambda p, h: h @ (EYE @ p["w"]),
    "closed_over_factor_on_right": lambda p, h: h @ (p["w"] @ EYE),
    "closed_over_middle_factor": lambda p, h: h @ (p["w"] + p["u"] @ EYE @ p["v"]),
    "closed_over_addend": lambda p, h: h @ ((EYE + p["a"]) @ p["w"]),
    "permuted_factor": lambda p, h: h @ (p["w"] @ p["a"][INDICES[::-1]].T),
    "clipped_frozen_weight": lambda p, h: h @ jnp.tanh(EYE),
    "modulated_frozen_weight": lambda p, h: h @ (EYE * h.mean(0)[:, None]),
}


@pytest.mark.parametrize("name", AMBIGUOUS_MODELS)
def test_ambiguous_matmul_raises_and_names_rule_that_resolves_it(name):
    def apply_model(params, x):
        return AMBIGUOUS_MODELS[name](params, jnp.tanh(x @ params["q"]))

    for x in (sample_normal(batch_size, 32) for batch_size in BATCH_SIZES):
        with pytest.raises(ValueError, match=r"add the rule \{'@\w+:\d': None\}") as error:
            list_layers(apply_model, PARAMS, x)
        glob = str(error.value).split("'")[1]
        for recipe in (None, "bf16"):
            last = jf.audit(jf.transform(apply_model, {glob: recipe, "*": "fp8"}), PARAMS, x)[-1]
            assert (last.name, last.recipe) == (glob, recipe and jf.as_recipe(recipe))


def test_rule_quantizes_generated_left_operand_as_weight():
    def apply_model(params, x):
        return jnp.einsum(
            "kn,bk->nb", (x[0] @ params["generator"]).reshape(32, 32), x @ params["w"]
        )

    x = sample_normal(5, 32)
    transformed = jf.transform(apply_model, {"@*": jf.Recipe("mxfp8", "mxfp4"), "*": None})
    w = (x[0] @ PARAMS["generator"]).reshape(32, 32)
    assert_trees_close(transformed(PARAMS, x).T, multiply_fake_quantized(x @ PARAMS["w"], w))


def attend(q, k, v):
    return jax.nn.softmax(q @ k.mT) @ v


def attend_by_head(*operands):
    return attend(*(x.reshape(32, 4, 8).swapaxes(0, 1) for x in operands))


def run_recurrent_attention(p, x):
    def run_step(state, inputs):
        q, k, v = inputs
        state = state + k[:, :, None] * v[:, None]
        return state, jnp.einsum("bk,bkn->bn", q, state)

    inputs = [(x @ p[name]).swapaxes(0, 1) for name in "qkv"]
    return lax.scan(run_step, jnp.zeros((len(x), 32, 32)), inputs)[1]


def attend_to_embeddings(p, x):
    embedded = p["w"][x.argmax(-1)] + p["a"][:3]
    return attend(embedded @ p["q"], embedded, embedded)


def pool_after_position_embedding(p, x):
    hidden = x @ p["w"] + p["a"][:3]
    return jnp.einsum("bt,btd->bd", jnp.float32(x.argmax(-1) != 0), hidden)


def attend_to_prefix(p, x):
    tokens = jnp.concatenate([jnp.tanh(p["a"] @ p["u"]) @ p["w"], x[0]])
    return attend(x[0] @ p["q"], tokens @ p["k"], tokens @ p["v"])


def attend_to_cache(p, x):
    q, k, v = (x[:, 0] @ p[name] for name in "qkv")
    return attend(q[:, None], x.at[:, 2].set(k), x.at[:, 2].set(v))


def apply_top_k_experts(p, x):
    probabilities, indices = lax.top_k(jax.nn.softmax(x @ p["w"][:, :4]), 2)
    gates = (jax.nn.one_hot(indices, 4) * probabilities[..., None]).sum(-2)
    return jnp.einsum("bte,bted->btd", gates, jnp.einsum("btk,ekd->bted", x, p["experts"]))


# Each has the names of its layers, and takes a batch of shape [batch, 3, 32].
MODELS_WITH_WEIGHTLESS_MATMULS = {
    "cross_attention": ("qkv", lambda p, x: attend(x @ p["q"], EYE @ p["k"], EYE @ p["v"])),
    "learned_queries": ("qkv", lambda p, x: attend(p["a"] @ p["q"], x @ p["k"], x @ p["v"])),
    "learned_query": ("qkv", lambda p, x: attend(p["s"] @ p["q"], x[0] @ p["k"], x[0] @ p["v"])),
    "learned_keys": ("qkv", lambda p, x: attend(x @ p["q"], p["a"] @ p["k"], p["a"] @ p["v"])),
    "learned_prefix": ("uwqkv", attend_to_prefix),
    "cache_written_by_index": ("qkv", attend_to_cache),
    "permuted_weight": (
        "qw",
        lambda p, x: attend(x @ p["q"], p["w"][INDICES[::-1]], jnp.ones((32, 4))),
    ),
    "adapter_per_example": (
        "qw",
        lambda p, x: x @ p["q"] @ (p["w"] + (a := p["experts"][x[:, 0].argmax(1) % 4]) @ a.mT),
    ),
    "feature_interaction": ("w", lambda p, x: (z := (x[:, 0] @ p["w"]).reshape(-1, 4, 8)) @ z.mT),
    "leaky_learned_mlp": (
        "uvw",
        lambda p, x: (jax.nn.leaky_relu(p["a"] @ p["u"]) @ p["v"], x @ p["w"]),
    ),
    "constant_batch_and_shifted_weight": ("w", lambda p, x: jnp.ones((2, 32)) @ (p["w"] + EYE)),
    "latent_self_attention": (
        "qkvw",
        lambda p, x: x[:, :1] + attend(*(p["a"] @ p[name] for name in "qkv")) @ p["w"],
    ),
    "latents_only": ("qkv", lambda p, x: attend_by_head(*(p["a"] @ p[name] for name in "qkv"))),
    "features_of_one_example": (
        "qkv",
        lambda p, x: attend_by_head(*((x[0, 0, :, None] * p["a"]) @ p[name] for name in "qkv")),
    ),
    "grouped_queries": (
        "qkv",
        lambda p, x: jax.nn.dot_product_attention(
            (x @ p["q"]).reshape(-1, 3, 8, 4),
            *((x @ p[n]).reshape(-1, 3, 2, 16)[..., :4] for n in "kv"),
        ),
    ),
    "recurrent_attention": ("qkv", run_recurrent_attention),
    "attention_to_embeddings": ("q", attend_to_embeddings),
    "masked_pooling": ("w", pool_after_position_embedding),
    "dense_experts": (
        ["w", "experts"],
        lambda p, x: jnp.einsum(
            "bte,bted->btd",
            jax.nn.softmax(x @ p["w"][:, :4]),
            jnp.einsum("btk,ekd->bted", x, p["experts"]),
        ),
    ),
    "top_k_experts": (["w", "experts"], apply_top_k_experts),
    "two_towers": (
        "qk",
        lambda p, x: jnp.tanh(x[:, 0] @ p["q"]) @ jnp.tanh(EYE @ p["k"]).T,
    ),
    "resize": ("w", lambda p, x: jax.image.resize(x, (len(x), 5, 32), "linear") @ p["w"]),
    "orthogonality_penalty": (
        "w",
        lambda p, x: (x @ p["w"]).sum() + jnp.abs(p["w"].T @ p["w"] - jnp.eye(32)).sum(),
    ),
    "constant_batch": ("wa", lambda p, x: jnp.ones((2, 32)) @ p["w"] @ p["a"]),
    "random_batch": ("w", lambda p, x: jax.random.normal(KEY, (2, 32)) @ p["w"]),
    "zero_initial_state": ("uw", lambda p, x: jnp.zeros((3, 32)) @ p["u"] + x @ p["w"]),
    "learned_prompt": ("uvw", lambda p, x: (p["a"][:3] @ p["u"] @ p["v"] + x) @ p["w"]),
}


@pytest.mark.parametrize("name", MODELS_WITH_WEIGHTLESS_MATMULS)
def test_only_layers_are_quantized_without_extra_rule(name):
    expected, model = MODELS_WITH_WEIGHTLESS_MATMULS[name]
    for batch_size in BATCH_SIZES:
        assert list_layers(model, PARAMS, sample_normal(batch_size, 3, 32)) == list(expected)


class Attention(nn.Module):
    stem: str

    @nn.compact
    def __call__(self, x):
        queries = None
        if self.stem == "features":
            x = nn.LayerNorm()(x[..., 0, None] * self.param("w", nn.initializers.ones, (10, 64)))
        elif self.stem == "mask_token":
            x = jnp.where(x[..., :1] > 0, self.param("token", nn.initializers.ones, (64,)), x)
        elif self.stem == "memory":
            memory = self.param("memory", nn.initializers.ones, (6, 64))
            queries, x = x, jnp.broadcast_to(memory, (len(x), 6, 64))
        else:
            latents = self.param("latents", nn.initializers.ones, (6, 64))
            queries = jnp.broadcast_to(latents, (len(x), 6, 64))
        attention = nn.MultiHeadDotProductAttention(4, use_bias=self.stem != "latents", name="a")
        return attention(x if queries is None else queries, x)


@pytest.mark.parametrize("stem", ["features", "mask_token", "memory", "latents"])
def test_flax_attention_has_four_layers_at_any_batch_size(stem):
    variables = jax.eval_shape(Attention(stem).init, KEY, jnp.ones((2, 10, 64)))
    variables = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), variables)
    for batch_size in (1, 64, 65):
        names = list_layers(Attention(stem), variables, np.ones((batch_size, 10, 64), np.float32))
        assert names == [f"a/{name}/kernel" for name in ("query", "key", "value", "out")]


@pytest.mark.parametrize("step_count", [1, 3])
def test_power_iteration_of_linen_spectral_norm_is_exact(step_count):
    class Normalized(nn.Module):
        dot_general: object = None

        @nn.compact
        def __call__(self, x):
            dense = nn.Dense(32, dot_general=self.dot_general)
            layer = nn.SpectralNorm(dense, n_steps=step_count)
            return layer(jnp.tanh(layer(x, update_stats=True)), update_stats=True)

    x = sample_normal(5, 32)
    variables = Normalized().init(KEY, x)
    reference = Normalized(lambda x, w, *_, **__: multiply_fake_quantized(x, w))
    model = jf.transform(Normalized(), jf.Recipe("mxfp8", "mxfp4"))
    assert_trees_close(
        model.apply(variables, x, mutable="batch_stats"),
        reference.apply(variables, x, mutable="batch_stats"),
    )
    rows = jf.audit(model, variables, x, mutable="batch_stats")
    assert {row.reason for row in rows if not row.recipe} == {"a statistic of a weight"}


def test_power_iteration_of_nnx_spectral_norm_is_not_quantized():
    model = nnx.SpectralNorm(nnx.Linear(32, 32, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(1))
    assert list_layers(model, sample_normal(5, 32)) == ["layer_instance/kernel"]


def test_layer_whose_output_scales_its_own_weight_is_quantized():
    def apply_model(params, x):
        return x @ (params["w"] / (x @ params["w"]).std())

    assert list_layers(apply_model, PARAMS, sample_normal(5, 32)) == ["w", "w"]


def test_learned_input_is_quantized_as_activation_of_left_weight():
    def apply_model(params, x):
        return x + jax.vmap(lambda latent: params["weight"] @ latent)(params["latents"])

    params, x = {"weight": PARAMS["w"], "latents": PARAMS["a"]}, sample_normal(32, 32)
    transformed = jf.transform(
        lambda p, x: apply_model(p, x @ p["weight"]), jf.Recipe("mxfp8", "mxfp4")
    )
    expected = multiply_fake_quantized(x, PARAMS["w"]) + multiply_fake_quantized(
        PARAMS["a"], PARAMS["w"].T
    )
    assert_trees_close(transformed(params, x), expected)


@pytest.mark.parametrize("scope", ["transpose(w)", "transpose", "transpose(jvp(f))"])
def test_named_scope_is_not_mistaken_for_backward_pass(scope):
    model = jax.named_scope(scope)(lambda params, x: x @ params["w"])
    assert list_layers(model, PARAMS, sample_normal(5, 32)) == ["w"]


def test_locally_connected_layer_is_quantized():
    model, x = nn.ConvLocal(4, (2,), padding="VALID", use_bias=False), sample_normal(3, 5, 16)
    variables = model.init(KEY, x)
    # Flax orders a patch by channel, and then by tap.
    patches = jnp.stack([x[:, :-1], x[:, 1:]], -1).reshape(3, 4, 32)
    multiply = jax.vmap(multiply_fake_quantized, (1, 0), 1)
    actual = jf.transform(model, jf.Recipe("mxfp8", "mxfp4")).apply(variables, x)
    assert_trees_close(actual, multiply(patches, variables["params"]["kernel"]))


def read_copied_ref(w):
    ref = jax.new_ref(jnp.zeros((32, 32)))
    lax.fori_loop(0, 32, lambda i, _: ref.__setitem__(i, w[i]), None)
    return ref[...]


@pytest.mark.parametrize(
    ("wrap", "read"),
    [(jax.new_ref, lambda ref: ref[...]), (jnp.asarray, read_copied_ref)],
    ids=["argument", "written_in_loop"],
)
def test_weight_in_ref_is_quantized(wrap, read):
    model = jf.transform(lambda params, x: x @ read(params["w"]), jf.Recipe("mxfp8", "mxfp4"))
    x, params = sample_normal(5, 32), {"w": wrap(PARAMS["w"])}
    assert_trees_close(model(params, x), multiply_fake_quantized(x, PARAMS["w"]))
    assert [row.name for row in jf.audit(model, params, x)] == ["w"]
