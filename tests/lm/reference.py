"""Small models in Hugging Face's layout, and a float64 reference for their logits."""

import functools
import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

LETTERS = "abcdefghij"
CONFIG = {
    "model_type": "llama",
    "vocab_size": len(LETTERS) + 1,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}
TOKENIZER = {
    "model": {
        "type": "WordLevel",
        "vocab": {letter: index for index, letter in enumerate(LETTERS + "?")},
        "unk_token": "?",
    },
    "pre_tokenizer": {"type": "Whitespace"},
}


def make_random_tensors(config, biased=()):
    hidden_size, mlp_size = config["hidden_size"], config["intermediate_size"]
    head_dim = config.get("head_dim", hidden_size // config["num_attention_heads"])
    query_size = head_dim * config["num_attention_heads"]
    key_size = head_dim * config["num_key_value_heads"]
    embedding_shape = config["vocab_size"], hidden_size
    layer_shapes = {
        "self_attn.q_proj": (query_size, hidden_size),
        "self_attn.k_proj": (key_size, hidden_size),
        "self_attn.v_proj": (key_size, hidden_size),
        "self_attn.o_proj": (hidden_size, query_size),
        "mlp.gate_proj": (mlp_size, hidden_size),
        "mlp.up_proj": (mlp_size, hidden_size),
        "mlp.down_proj": (hidden_size, mlp_size),
        "input_layernorm": (hidden_size,),
        "post_attention_layernorm": (hidden_size,),
    }
    shapes = {"model.embed_tokens.weight": embedding_shape, "model.norm.weight": (hidden_size,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = embedding_shape
    for index in range(config["num_hidden_layers"]):
        for name, shape in layer_shapes.items():
            shapes[f"model.layers.{index}.{name}.weight"] = shape
            if name.partition(".")[2].removesuffix("_proj") in biased:
                shapes[f"model.layers.{index}.{name}.bias"] = shape[:1]
    rng = np.random.default_rng(0)
    return {name: rng.normal(0, 0.5, shape).astype("f4") for name, shape in shapes.items()}


def write_model(directory, config=CONFIG, tensors=None, tokenizer=TOKENIZER):
    directory.mkdir(exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer))
    save_file(tensors or make_random_tensors(CONFIG), directory / "model.safetensors")
    return directory


LLAMA_2_PIECES = ["<unk>", "▁", "a", "b", "▁a", "▁b", "<", "u", "n", "k", ">"]
# Tokenizer settings, and the pieces into which transformers 5.27 splits "a <unk> b" under them.
LLAMA_2_CASES = [
    ({"legacy": False}, "▁a ▁ <unk> ▁b"),
    ({"add_prefix_space": False}, "a ▁ <unk> ▁b"),
    ({"split_special_tokens": True}, "▁a ▁ < u n k > ▁b"),
]


def write_llama_2_tokenizer(directory, settings):
    vocabulary = {piece: index for index, piece in enumerate(LLAMA_2_PIECES)}
    merges = [("▁", "a"), ("▁", "b")]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.add_special_tokens(["<unk>"])
    tokenizer.save(str(directory / "tokenizer.json"))
    settings = settings | {"tokenizer_class": "LlamaTokenizer"}
    (directory / "tokenizer_config.json").write_text(json.dumps(settings))


@functools.cache
def train_tokenizer(is_byte_level):
    """Return a BPE like SmolLM2's or like Llama 2's, which adds a start token and an end token."""
    special_tokens = ["<unk>", "<s>", "</s>", "<|endoftext|>"]
    if is_byte_level:
        tokenizer, alphabet = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
        steps = [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    else:
        tokenizer, alphabet = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True)), []
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    trainer = trainers.BpeTrainer(
        special_tokens=special_tokens, initial_alphabet=alphabet, show_progress=False
    )
    words = ["he", "ing", "on", "the thing", "on the", "isn't", "12", "12345", "café", "a" * 8]
    tokenizer.train_from_iterator([*words, "   \n\n", "<unk></s>"], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    return tokenizer


LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def _generate_rope_frequencies(config, count):
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    theta = rope.get("rope_theta", config.get("rope_theta", 1e4))
    for frequency in theta ** -(np.arange(count) / count):
        unscaled_weight = 0
        if "low_freq_factor" in rope:
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            cycles = rope["original_max_position_embeddings"] / (2 * np.pi / frequency)
            unscaled_weight = min(max((cycles - low) / (high - low), 0), 1)
        scaled = frequency / rope.get("factor", 1)
        yield unscaled_weight * frequency + (1 - unscaled_weight) * scaled


def exact_matmul(name, x, weight):
    return x @ weight.T


def compute_reference_logits(config, tensors, tokens, matmul=exact_matmul):
    """Compute the logits of one sequence by Llama's definition, a head and a position at a time."""
    head_count, key_head_count = config["num_attention_heads"], config["num_key_value_heads"]
    head_dim = config.get("head_dim", config["hidden_size"] // head_count)
    frequencies = np.array([*_generate_rope_frequencies(config, head_dim // 2)])

    def linear(x, name):
        weight = np.float64(tensors[f"{name}.weight"])
        return matmul(name, x, weight) + tensors.get(f"{name}.bias", 0)

    def rms_norm(x, name):
        rms = np.sqrt((x**2).mean(-1, keepdims=True) + config.get("rms_norm_eps", 1e-6))
        return x / rms * tensors[f"{name}.weight"]

    def apply_rope(vector, position):
        real, imaginary = np.split(vector, 2)
        return (real + 1j * imaginary) * np.exp(1j * position * frequencies)

    def attention(x, name):
        q, k, v = (linear(x, f"{name}.{p}_proj").reshape(len(x), -1, head_dim) for p in "qkv")
        output = np.zeros_like(q)
        for t, head in np.ndindex(q.shape[:2]):
            key_head, query = head * key_head_count // head_count, apply_rope(q[t, head], t)
            scores = [np.vdot(query, apply_rope(k[s, key_head], s)).real for s in range(t + 1)]
            weights = np.exp(np.array(scores) / np.sqrt(head_dim))
            output[t, head] = weights @ v[: t + 1, key_head] / weights.sum()
        return linear(output.reshape(len(x), -1), f"{name}.o_proj")

    def feed_forward(x, name):
        gate, up = linear(x, f"{name}.gate_proj"), linear(x, f"{name}.up_proj")
        return linear(gate / (1 + np.exp(-gate)) * up, f"{name}.down_proj")

    x = np.float64(tensors["model.embed_tokens.weight"][tokens])
    for layer in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        x = x + attention(rms_norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn")
        x = x + feed_forward(rms_norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp")
    head_name = "model.embed_tokens" if config.get("tie_word_embeddings") else "lm_head"
    return linear(rms_norm(x, "model.norm"), head_name)


def log_softmax(logits):
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def compute_reference_loss(tokens):
    """Return the mean next-token loss of the model that `write_model` writes by default."""
    logits = compute_reference_logits(CONFIG, make_random_tensors(CONFIG), tokens[:-1])
    return -log_softmax(logits)[range(len(logits)), tokens[1:]].mean()
