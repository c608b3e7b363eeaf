"""A Llama-style decoder in plain Flax, with no quantization code.

Its settings, module names and rotary layout are those of Hugging Face's Llama, so weights in that
layout only need to be transposed.
"""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import Array

from jfloat.pytrees import PyTree


class RopeScaling(NamedTuple):
    """Divides rotary frequencies by `factor`: all, or only the low ones as in Llama 3."""

    factor: float
    low_freq_factor: float | None = None
    high_freq_factor: float = 4.0
    original_max_position_embeddings: float = 8192

    def scale_frequencies(self, frequencies: np.ndarray) -> np.ndarray:
        if self.low_freq_factor is None:
            return frequencies / self.factor
        cycles_per_context = self.original_max_position_embeddings * frequencies / (2 * np.pi)
        bounds = self.low_freq_factor, self.high_freq_factor
        return frequencies * np.interp(cycles_per_context, bounds, (1 / self.factor, 1))


@dataclass(frozen=True)
class LlamaConfig:
    """The architecture of a `Llama`. The defaults are the small model of `jfloat compare`.

    Args:
        vocab_size: the number of distinct tokens.
        hidden_size: the width of the residual stream.
        intermediate_size: the width of the feed-forward layers.
        num_hidden_layers: the number of decoder layers.
        num_attention_heads: the number of query heads.
        num_key_value_heads: the number of key and value heads. It must divide the previous one.
        head_dim: the width of a head. `None` is `hidden_size // num_attention_heads`.
        rms_norm_eps: the epsilon of each RMS normalization.
        rope_theta: the base of the rotary frequencies.
        rope_scaling: the scaling of the rotary frequencies, which `load_pretrained` sets.
        tie_word_embeddings: whether the output head uses the embedding matrix.
        initializer_range: the standard deviation of the initial weights.
        biased_projections: the names of the projections that have a bias, such as "q_proj".
        scan_layers: whether the layers are one stack named "layers", which is compiled once,
            instead of "layers_0", "layers_1" and so on.
        remat_layers: whether the backward pass recomputes each layer from its input.
        query_block_size: how many queries attend at once. Each block skips the keys after it.
            `None` is all of them.
        max_length: the longest input, beyond which a loaded model would need its sliding window or
            its dynamic rotary scaling. `None` is no limit.

    Returns:
        An immutable, hashable configuration.

    Example:
        >>> config = jf.lm.LlamaConfig(hidden_size=64, num_hidden_layers=1)
        >>> config.vocab_size, config.num_attention_heads
        (256, 4)
    """

    vocab_size: int = 256
    hidden_size: int = 128
    intermediate_size: int = 384
    num_hidden_layers: int = 2
    num_attention_heads: int = 4
    num_key_value_heads: int = 4
    head_dim: int | None = None
    rms_norm_eps: float = 1e-5
    rope_theta: float = 10_000.0
    rope_scaling: RopeScaling | None = None
    tie_word_embeddings: bool = False
    initializer_range: float = 0.02
    biased_projections: tuple[str, ...] = ()
    scan_layers: bool = False
    remat_layers: bool = False
    query_block_size: int | None = None
    max_length: int | None = None

    @property
    def resolved_head_dim(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads


def _create_projection(config: LlamaConfig, features: int, name: str) -> nn.Dense:
    kernel_init = nn.initializers.normal(config.initializer_range)
    use_bias = name in config.biased_projections
    return nn.Dense(features, use_bias=use_bias, kernel_init=kernel_init, name=name)


def _apply_rope(x: Array, config: LlamaConfig) -> Array:
    """Rotate [batch, heads, length, head_dim], pairing feature i with i + head_dim / 2."""
    length, head_dim = x.shape[-2:]
    frequencies = config.rope_theta ** -(np.arange(0, head_dim, 2) / head_dim)
    if config.rope_scaling:
        frequencies = config.rope_scaling.scale_frequencies(frequencies)
    angles = np.outer(np.arange(length), frequencies)
    cos, sin = jnp.asarray(np.cos(angles), x.dtype), jnp.asarray(np.sin(angles), x.dtype)
    first, second = jnp.split(x, 2, axis=-1)

    # Each factor is broadcast separately. A matmul's stochastic rounding noise depends on the index
    # of its equation, so another number of operations here would change every seeded result.
    def multiply(half: Array, factor: Array) -> Array:
        return half * jnp.expand_dims(factor, (0, 1))

    rotated_first = multiply(first, cos) - multiply(second, sin)
    rotated_second = multiply(second, cos) + multiply(first, sin)
    return jnp.concatenate([rotated_first, rotated_second], axis=-1)


class Attention(nn.Module):
    config: LlamaConfig

    @nn.compact
    def __call__(self, x: Array) -> Array:
        config, (batch_size, length, _) = self.config, x.shape
        head_dim = config.resolved_head_dim

        def project_heads(head_count: int, name: str) -> Array:
            heads = _create_projection(config, head_count * head_dim, name)(x)
            heads = heads.reshape(batch_size, length, head_count, head_dim).swapaxes(1, 2)
            return jnp.repeat(heads, config.num_attention_heads // head_count, axis=1)

        query = _apply_rope(project_heads(config.num_attention_heads, "q_proj"), config)
        key = _apply_rope(project_heads(config.num_key_value_heads, "k_proj"), config)
        value = project_heads(config.num_key_value_heads, "v_proj")

        def attend_block(start: int, end: int) -> Array:
            scores = query[:, :, start:end] @ key[:, :, :end].mT * head_dim**-0.5
            causal_mask = np.tri(end - start, end, start, dtype=bool)[None, None]
            return jax.nn.softmax(jnp.where(causal_mask, scores, -jnp.inf)) @ value[:, :, :end]

        bounds = [*range(0, length, config.query_block_size or length), length]
        blocks = [attend_block(start, end) for start, end in itertools.pairwise(bounds)]
        output = jnp.concatenate(blocks, 2).swapaxes(1, 2).reshape(batch_size, length, -1)
        return _create_projection(config, config.hidden_size, "o_proj")(output)


class FeedForward(nn.Module):
    config: LlamaConfig

    @nn.compact
    def __call__(self, x: Array) -> Array:
        config = self.config
        gate = _create_projection(config, config.intermediate_size, "gate_proj")(x)
        up = _create_projection(config, config.intermediate_size, "up_proj")(x)
        return _create_projection(config, config.hidden_size, "down_proj")(jax.nn.silu(gate) * up)


class DecoderLayer(nn.Module):
    config: LlamaConfig

    @nn.compact
    def __call__(self, x: Array) -> Array:
        epsilon = self.config.rms_norm_eps
        normalized = nn.RMSNorm(epsilon, name="input_layernorm")(x)
        x = x + Attention(self.config, name="self_attn")(normalized)
        normalized = nn.RMSNorm(epsilon, name="post_attention_layernorm")(x)
        return x + FeedForward(self.config, name="mlp")(normalized)


class Llama(nn.Module):
    """A Llama-style causal language model, as an unquantized Linen module.

    Args:
        config: the architecture.
        parent, name: as in every Linen module.

    Returns:
        A module that maps tokens [batch, length] to next-token logits [batch, length, vocab_size].

    Example:
        >>> model = jf.lm.Llama(jf.lm.LlamaConfig(256, 16, 16, 1))
        >>> tokens = jnp.zeros((2, 5), jnp.int32)
        >>> variables = jax.jit(model.init)(jax.random.key(0), tokens)
        >>> jax.jit(model.apply)(variables, tokens).shape
        (2, 5, 256)
    """

    config: LlamaConfig

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        config = self.config
        if config.max_length is not None and tokens.shape[-1] > config.max_length:
            raise ValueError(
                f"`tokens` must have a length of at most {config.max_length}, because jfloat does "
                "not implement the model's sliding_window or dynamic rope_scaling beyond it; got "
                f"{tokens.shape[-1]}: use a shorter context"
            )
        embedding = nn.Embed(
            config.vocab_size,
            config.hidden_size,
            embedding_init=nn.initializers.normal(config.initializer_range),
            name="embed_tokens",
        )
        x = embedding(tokens)
        layer_class = nn.remat(DecoderLayer) if config.remat_layers else DecoderLayer
        if config.scan_layers:
            x, _ = nn.scan(
                lambda layer, x: (layer(x), None),
                variable_axes={"params": 0},
                split_rngs={"params": True},
                length=config.num_hidden_layers,
            )(layer_class(config, name="layers"), x)
        else:
            for index in range(config.num_hidden_layers):
                x = layer_class(config, name=f"layers_{index}")(x)
        x = nn.RMSNorm(config.rms_norm_eps, name="norm")(x)
        if config.tie_word_embeddings:
            return embedding.attend(x)
        return _create_projection(config, config.vocab_size, "lm_head")(x)


def infer_abstract_variables(config: LlamaConfig) -> PyTree:
    """Return the variables of `Llama(config)` with a `jax.ShapeDtypeStruct` for each array."""
    return jax.eval_shape(Llama(config).init, jax.random.key(0), np.zeros((1, 1), np.int32))
