"""Load the tokenizer and weights of a Llama-family model from a directory or Hugging Face."""

import os
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from jfloat.checkpoint import load
from jfloat.lm.hf_config import read_config
from jfloat.lm.hf_tokenizer import Tokenizer, read_tokenizer
from jfloat.lm.hub import fetch_settings, require_package
from jfloat.lm.llama import LlamaConfig, infer_abstract_variables
from jfloat.lm.text import BYTE_VOCAB_SIZE, tokenize_bytes, validate_tokens
from jfloat.lm.tokenization import tokenize_text
from jfloat.pytrees import PyTree
from jfloat.validation import check_integer

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True, eq=False)
class Pretrained:
    """A trained `Llama` and its tokenizer.

    Args:
        config: the architecture.
        variables: the variables of `Llama(config)`, as float32 or packed arrays.
        tokenizer: a `tokenizers.Tokenizer`. Without one, `tokenize` gives UTF-8 bytes, and needs a
            vocabulary of 256.
        max_context: the maximum number of tokens in a window.
        revision: the commit on Hugging Face that it was loaded from, if any.

    Returns:
        A model that `evaluate` and `diagnose` accept.

    Example:
        >>> config = jf.lm.LlamaConfig(256, 16, 16, 1)
        >>> init = jax.jit(jf.lm.Llama(config).init)
        >>> model = jf.lm.Pretrained(config, init(jax.random.key(0), jnp.zeros((1, 1), int)))
        >>> model.tokenize("abcd", limit=3).tolist()
        [97, 98, 99]
    """

    config: LlamaConfig
    variables: PyTree = field(repr=False)
    tokenizer: Tokenizer | None = field(default=None, repr=False)
    max_context: int = 2**31
    revision: str | None = None

    def tokenize(self, text: str, limit: int | None = None) -> np.ndarray:
        """Return the first `limit` tokens of `text` as int32, or all if `limit` is `None`."""
        limit = None if limit is None else check_integer("limit", limit, 0, 2**63 - 1)
        vocab_size = self.config.vocab_size
        if self.tokenizer is not None:
            return validate_tokens(tokenize_text(self.tokenizer, text, limit), vocab_size)
        if vocab_size != BYTE_VOCAB_SIZE:
            raise ValueError(
                f"without a `tokenizer`, the tokens are bytes, so vocab_size must be "
                f"{BYTE_VOCAB_SIZE}; got {vocab_size}: pass the model's tokenizer to Pretrained, "
                "or pass your own tokens to evaluate"
            )
        return tokenize_bytes(text[:limit])[:limit].astype(np.int32)

    def resolve_context(self, context: int | None, default: int) -> int:
        """Return `context` if the model supports it. For `None`, limit `default` to the model's."""
        if context is None:
            return min(default, self.max_context)
        if context > self.max_context:
            raise ValueError(
                f"`context` must be at most {self.max_context}, the model's "
                f"max_position_embeddings or sliding_window; got {context}"
            )
        return context


def load_pretrained(
    name_or_folder: str | os.PathLike[str], *, revision: str | None = None
) -> Pretrained:
    """Load a Llama, Mistral or Qwen2 model. This needs the `hub` extra.

    Args:
        name_or_folder: a directory with config.json, tokenizer.json and safetensors weights. If
            there is no such directory, a name on Hugging Face such as "HuggingFaceTB/SmolLM2-135M",
            which may end in "@" and a revision.
        revision: a branch, tag or commit on Hugging Face. `None` is the main branch. Every file
            comes from the same commit.

    Returns:
        A `Pretrained` with float32 variables and `scan_layers=True`.

    Raises:
        ValueError: for any other architecture, and any setting or tensor that `Llama` would ignore.

    Example:
        >>> import json, pathlib
        >>> pathlib.Path("tiny").mkdir()
        >>> sizes = dict(vocab_size=2, hidden_size=2, intermediate_size=2, num_hidden_layers=1)
        >>> config = dict(model_type="llama", num_attention_heads=1, **sizes)
        >>> tokenizer = {"model": {"type": "BPE", "vocab": {"a": 0, "b": 1}, "merges": []}}
        >>> for name, contents in ("config.json", config), ("tokenizer.json", tokenizer):
        ...     _ = pathlib.Path("tiny", name).write_text(json.dumps(contents))
        >>> matrix, vector = {"weight": jnp.eye(2)}, {"weight": jnp.ones(2)}
        >>> layer = dict(input_layernorm=vector, post_attention_layernorm=vector)
        >>> layer["self_attn"] = {f"{name}_proj": matrix for name in "qkvo"}
        >>> layer["mlp"] = {f"{name}_proj": matrix for name in ("gate", "up", "down")}
        >>> body = {"embed_tokens": matrix, "layers": [layer], "norm": vector}
        >>> jf.export("tiny/model.safetensors", {"model": body, "lm_head": matrix}, "modelopt")
        >>> jf.lm.load_pretrained("tiny").tokenize("abba").tolist()
        [0, 1, 1, 0]
    """
    name = os.fspath(name_or_folder)
    try:
        require_package("tokenizers")
        # The settings are checked first, so that an error does not wait for gigabytes of weights.
        files = fetch_settings(name, revision)
        config, max_context = read_config(files.directory)
        tokenizer = read_tokenizer(files.directory)
        tensors = load(files.fetch_weights())
        config = _resolve_tied_embedding(config, tensors)
        variables = _convert_weights(config, tensors)
    except (ValueError, FileNotFoundError) as error:
        raise ValueError(f"cannot load {name!r}: {error}") from None
    return Pretrained(config, variables, tokenizer, max_context, files.commit)


def _resolve_tied_embedding(config: LlamaConfig, tensors: dict[str, object]) -> LlamaConfig:
    """Leave a tied matrix in `tensors` only as the embedding, whichever names it was stored under.

    As in transformers, the head is untied if both are stored and they differ.
    """
    if not (config.tie_word_embeddings and _HEAD in tensors):
        return config
    tensors.setdefault(_EMBEDDING, tensors[_HEAD])
    shape = config.vocab_size, config.hidden_size
    head, embedding = (
        _check_weight(name, tensors[name], shape).astype(jnp.float32)
        for name in (_HEAD, _EMBEDDING)
    )
    if not jnp.array_equal(head, embedding, equal_nan=True):
        return replace(config, tie_word_embeddings=False)
    del tensors[_HEAD]
    return config


def _convert_weights(config: LlamaConfig, tensors: dict[str, object]) -> PyTree:
    """Convert Hugging Face tensors to the variables of `Llama(config)`. This empties `tensors`."""
    params = {}
    abstract_params = flatten_dict(infer_abstract_variables(config)["params"])
    for (*modules, param_name), expected in abstract_params.items():
        name = ".".join([*modules, "bias" if param_name == "bias" else "weight"])
        name = name if name.startswith("lm_head") else f"model.{name}"
        names, shape = [name], expected.shape
        if modules[0] == "layers":
            names = [name.replace("layers.", f"layers.{index}.") for index in range(shape[0])]
            shape = shape[1:]
        is_transposed = param_name == "kernel"
        stored_shape = shape[::-1] if is_transposed else shape
        weights = [_check_weight(name, tensors.pop(name, None), stored_shape) for name in names]
        with jax.numpy_dtype_promotion("standard"):  # The layers' dtypes may differ.
            stack = jnp.stack(weights).astype(jnp.float32)
        params[*modules, param_name] = (stack.mT if is_transposed else stack).reshape(
            expected.shape
        )
    # Old checkpoints store the rotary frequencies, which transformers also recomputes.
    if unused := [name for name in tensors if not name.endswith("rotary_emb.inv_freq")]:
        raise ValueError(f"tensor {unused[0]} is not part of the model that config.json describes")
    return {"params": unflatten_dict(params)}


def _check_weight(name: str, tensor: object, shape: tuple[int, ...]) -> Array:
    if tensor is None:
        raise ValueError(f"tensor {name} is missing")
    if not isinstance(tensor, Array | np.ndarray):
        raise ValueError(
            f"tensor {name} is already quantized: pass the original model, or run jfloat unpack"
        )
    if not jnp.issubdtype(tensor.dtype, jnp.floating) or tensor.dtype.itemsize < 2:
        raise ValueError(f"tensor {name} must be a float of 16 bits or more; got {tensor.dtype}")
    if tensor.shape != shape:
        raise ValueError(
            f"tensor {name} must have shape {list(shape)} to match config.json; got "
            f"{list(tensor.shape)}"
        )
    return jnp.asarray(tensor)
