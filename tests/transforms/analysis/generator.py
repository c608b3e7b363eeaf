"""Small random models whose layers are known by construction.

A model is a stem, some blocks and a head. Every layer goes through `Builder.apply_layer`, and no
other matmul does, so the same model can be written with `@` or with `fake_quantize`.
"""

import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jfloat as jf

WIDTH, TOKEN_COUNT, HEAD_COUNT, RANK = 32, 4, 2, 2
ACTIVATION_QUANTIZER, WEIGHT_QUANTIZER = "mxfp8", "mxfp4"
RECIPE = jf.Recipe(ACTIVATION_QUANTIZER, WEIGHT_QUANTIZER)
MASK = np.float32(np.random.default_rng(0).random((WIDTH, WIDTH)) < 0.8)


class Builder:
    """One run of the model with `seed`. It creates any parameter that `params` lacks."""

    def __init__(self, seed, params, is_quantized=False):
        self.random, self.params, self.is_quantized = random.Random(seed), params, is_quantized
        self.seed, self.parameter_count, self.layer_count, self.parts = seed, 0, 0, []

    def choose(self, functions):
        function = self.random.choice(functions)
        self.parts.append(function.__name__)
        return function

    def get_parameter(self, *shape):
        self.parameter_count += 1
        name = f"p{self.parameter_count}"
        if name not in self.params:
            values = np.random.default_rng([self.seed, self.parameter_count]).normal(size=shape)
            self.params[name] = np.float32(values / WIDTH**0.5)
        return jnp.asarray(self.params[name])

    def get_matrix(self):
        return self.get_parameter(WIDTH, WIDTH)

    def apply_layer(self, x, weight_functions=None):
        w = self.choose(weight_functions or WEIGHTS)(self, x)
        self.layer_count += 1
        if self.is_quantized:
            x = jf.fake_quantize(x, ACTIVATION_QUANTIZER, axis=-1)
            w = jf.fake_quantize(w, WEIGHT_QUANTIZER, axis=0)
        y = self.choose(PRODUCTS)(x, w)
        return y + self.get_parameter(WIDTH) if self.random.random() < 0.4 else y

    def run(self, x):
        hidden = self.choose(STEMS)(self, jnp.asarray(x))
        for _ in range(self.random.randint(1, 2)):
            hidden = self.choose(BLOCKS)(self, hidden)
        return self.apply_layer(hidden)


def multiply_with_operator(x, w):
    return x @ w


def multiply_with_weight_on_left(x, w):
    return jnp.einsum("nk,...k->...n", w.T, x)


def multiply_flattened(x, w):
    return (x.reshape(-1, WIDTH) @ w).reshape(x.shape)


def multiply_under_vmap(x, w):
    return jax.vmap(lambda example: example @ w)(x)


def multiply_under_jit(x, w):
    return jax.jit(jnp.dot)(x, w)


PRODUCTS = [
    *(multiply_with_operator, multiply_with_weight_on_left, multiply_flattened),
    *(multiply_under_vmap, multiply_under_jit),
]


def create_plain_weight(b, x):
    return b.get_matrix()


def create_sliced_weight(b, x):
    return b.get_parameter(2, WIDTH, WIDTH)[1].T


def create_lora_weight(b, x):
    return b.get_matrix() + b.get_parameter(WIDTH, RANK) @ b.get_parameter(RANK, WIDTH)


def create_svd_weight(b, x):
    return b.get_matrix() + b.get_matrix() @ jnp.diag(b.get_parameter(WIDTH)) @ b.get_matrix()


def create_rotated_weight(b, x):
    return (jnp.eye(WIDTH) + b.get_matrix() @ b.get_matrix()) @ b.get_matrix()


def create_triangular_weight(b, x):
    return jnp.tril(b.get_matrix()) @ jnp.triu(b.get_matrix())


def create_smoothed_weight(b, x):
    return jnp.tri(WIDTH) @ b.get_matrix() / 4


def create_masked_weight(b, x):
    return b.get_matrix() * MASK


def create_masked_factor_weight(b, x):
    return b.get_matrix() @ jnp.where(MASK > 0, b.get_matrix(), 0)


def create_normalized_weight(b, x):
    w = b.get_matrix()
    return w / jnp.linalg.norm(w, axis=0, keepdims=True)


def create_modulated_weight(b, x):
    return b.get_matrix() * (1 + x.reshape(-1, WIDTH).mean(0)[:, None])


def create_pruned_weight(b, x):
    w = b.get_matrix()
    return w * (jnp.abs(w) * jnp.abs(x).reshape(-1, WIDTH).max(0)[:, None] > 0.01).astype(w.dtype)


STATIC_WEIGHTS = [create_plain_weight, create_sliced_weight, create_lora_weight, create_svd_weight]
WEIGHTS = [
    *STATIC_WEIGHTS,
    *(create_rotated_weight, create_triangular_weight, create_smoothed_weight),
    *(create_masked_weight, create_masked_factor_weight, create_normalized_weight),
    *(create_modulated_weight, create_pruned_weight),
]


def embed_unchanged(b, x):
    return x


def embed_features(b, x):
    return x[..., 0, None] * b.get_parameter(TOKEN_COUNT, WIDTH)


def embed_tokens(b, x):
    return b.get_matrix()[x.argmax(-1)] + b.get_parameter(TOKEN_COUNT, WIDTH)


def embed_positions(b, x):
    return x + b.get_parameter(1, TOKEN_COUNT, WIDTH)


def embed_mask_token(b, x):
    return jnp.where(x[..., :1] > 0, b.get_parameter(WIDTH), x)


def embed_class_token(b, x):
    token = jnp.tile(b.get_parameter(1, 1, WIDTH), (len(x), 1, 1))
    return jnp.concatenate([token, x[:, 1:]], 1)


STEMS = [
    *(embed_unchanged, embed_features, embed_tokens),
    *(embed_positions, embed_mask_token, embed_class_token),
]


def apply_mlp(b, x):
    return x + b.apply_layer(jnp.tanh(b.apply_layer(x)))


def apply_layer_norm(b, x):
    centered = x - x.mean(-1, keepdims=True)
    return centered * lax.rsqrt(centered.var(-1, keepdims=True) + 1e-6) * b.get_parameter(WIDTH)


def attend(b, queries, x):
    keys, values = b.apply_layer(x), b.apply_layer(x)
    q, k, v = (y.reshape(*y.shape[:2], HEAD_COUNT, -1) for y in (queries, keys, values))
    probabilities = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k))
    return b.apply_layer(jnp.einsum("bhqk,bkhd->bqhd", probabilities, v).reshape(queries.shape))


def apply_attention(b, x):
    return x + attend(b, b.apply_layer(x), x)


def apply_latent_attention(b, x):
    latents = jnp.broadcast_to(b.get_parameter(TOKEN_COUNT, WIDTH), x.shape)
    return attend(b, b.apply_layer(latents, STATIC_WEIGHTS), x)


def apply_multi_query_attention(b, x):
    q = b.apply_layer(x).reshape(*x.shape[:2], HEAD_COUNT, -1).swapaxes(1, 2)
    k, v = jnp.split(b.apply_layer(x)[:, None], HEAD_COUNT, -1)
    return x + (jax.nn.softmax(q @ k.mT) @ v).swapaxes(1, 2).reshape(x.shape)


def apply_linear_attention(b, x):
    q, k, v = (jnp.tanh(b.apply_layer(x)) for _ in range(3))
    return x + q @ (k.mT @ v) / WIDTH


def apply_dense_experts(b, x):
    gates = jax.nn.softmax(b.apply_layer(x)[..., :2])
    outputs = jnp.stack([b.apply_layer(x), b.apply_layer(x)], 2)
    return jnp.einsum("bte,bted->btd", gates, outputs)


BLOCKS = [
    *(apply_mlp, apply_layer_norm, apply_attention, apply_latent_attention),
    *(apply_multi_query_attention, apply_linear_attention, apply_dense_experts),
]
