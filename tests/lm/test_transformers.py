"""Compare with the transformers library. Only the SmolLM2 test needs a download."""

import json

import huggingface_hub
import jax
import numpy as np
import pytest

import jfloat as jf
from jfloat.lm.hf_tokenizer import read_tokenizer
from tests.lm.reference import (
    CONFIG,
    LLAMA_2_CASES,
    LLAMA_3_ROPE,
    make_random_tensors,
    train_tokenizer,
    write_llama_2_tokenizer,
    write_model,
)

# scripts/test installs these, except in the environment for an older JAX.
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def compute_logits(model, tokens):
    with jax.default_matmul_precision("highest"):
        return np.asarray(jax.jit(jf.lm.Llama(model.config).apply)(model.variables, tokens[None]))


@pytest.mark.skipif(
    huggingface_hub.is_offline_mode()
    and not huggingface_hub.try_to_load_from_cache(SMOLLM2, "model.safetensors"),
    reason=f"HF_HUB_OFFLINE is set, and {SMOLLM2} is not in the cache",
)
def test_smollm2_tokens_logits_and_perplexity_match():
    text = jf.lm.python_documentation() + " naïve <|endoftext|>  123"
    model = jf.lm.load_pretrained(SMOLLM2)
    reference_tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    assert model.tokenize(text).tolist() == reference_tokenizer(text).input_ids

    tokens = model.tokenize(text, 1024)
    input_ids = torch.tensor(tokens)[None].long()
    reference = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    with torch.no_grad():
        expected = reference(input_ids, labels=input_ids)
    assert np.abs(compute_logits(model, tokens) - expected.logits.numpy()).max() < 2e-3
    (score,) = jf.lm.evaluate(model, tokens, ["fp32"])
    assert score.perplexity == pytest.approx(expected.loss.exp().item(), rel=1e-4)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"attention_bias": True, "head_dim": 12}),
        ("llama", {"mlp_bias": True, "rope_parameters": LLAMA_3_ROPE}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 70.0}}),
        ("mistral", {"sliding_window": 40}),
        ("qwen2", {"rms_norm_eps": 0.01}),
    ],
)
def test_logits_match_for_each_model_type_and_setting(tmp_path, model_type, settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES, **settings)
    reference = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for parameter in reference.parameters():
        parameter.normal_(0, 0.5)
    reference.save_pretrained(tmp_path, max_shard_size="40kB")
    word_level = {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}
    (tmp_path / "tokenizer.json").write_text(json.dumps({"model": word_level}))
    tokens = np.random.default_rng(0).integers(0, 50, 40)
    expected = reference(torch.tensor(tokens)[None]).logits
    actual = compute_logits(jf.lm.load_pretrained(tmp_path), tokens)
    np.testing.assert_allclose(actual, expected, atol=1e-4, equal_nan=False)


def assert_directory_logits_match(directory):
    tokens = np.random.default_rng(0).integers(0, CONFIG["vocab_size"], 40)
    reference = transformers.AutoModelForCausalLM.from_pretrained(directory).requires_grad_(False)
    expected = reference(torch.tensor(tokens)[None]).logits
    actual = compute_logits(jf.lm.load_pretrained(directory), tokens)
    np.testing.assert_allclose(actual, expected, atol=1e-4, equal_nan=False)


ORIGINAL_LENGTH = "original_max_position_embeddings"
SHORT_LLAMA_3_ROPE = {name: x for name, x in LLAMA_3_ROPE.items() if name != ORIGINAL_LENGTH}


@pytest.mark.parametrize(
    "settings",
    [
        {"attention_dropout": 0.5, "resid_pdrop": 0.5, ORIGINAL_LENGTH: 16},
        {"rope_scaling": {"type": "dynamic", "factor": 4.0}, "max_position_embeddings": 40},
        {"rope_scaling": SHORT_LLAMA_3_ROPE},
        {"rope_scaling": LLAMA_3_ROPE, ORIGINAL_LENGTH: 16},
        {"rope_scaling": LLAMA_3_ROPE | {"high_freq_factor": 1.0}},
        {"rope_scaling": {"rope_type": "default", "factor": 4.0}},
        {"model_type": "mistral", "sliding_window": None},
        {
            "model_type": "qwen2",
            "use_sliding_window": True,
            "sliding_window": 40,
            "max_window_layers": 1,
        },
    ],
    ids=str,
)
def test_logits_match_for_config_that_transformers_did_not_write(tmp_path, settings):
    biased = ["q", "k", "v"] if settings.get("model_type") == "qwen2" else []
    write_model(tmp_path, CONFIG | settings, make_random_tensors(CONFIG, biased))
    assert_directory_logits_match(tmp_path)


@pytest.mark.parametrize("stored", ["head", "embedding", "both, equal", "both, different"])
def test_tied_logits_match_whichever_tensors_are_stored(tmp_path, stored):
    tensors, embedding, head = (
        make_random_tensors(CONFIG),
        "model.embed_tokens.weight",
        "lm_head.weight",
    )
    if stored == "both, equal":
        tensors[head] = tensors[embedding].copy()
    tensors.pop({"head": embedding, "embedding": head}.get(stored), None)
    assert_directory_logits_match(
        write_model(tmp_path, CONFIG | {"tie_word_embeddings": True}, tensors)
    )
    assert jf.lm.load_pretrained(tmp_path).config.tie_word_embeddings == ("different" not in stored)


STRIPPING_TOKEN = {"content": "<unk>", "lstrip": True, "rstrip": True, "special": True}
TOKENIZER_FILES = [
    {},
    {"tokenizer_config.json": {"legacy": True, "add_prefix_space": True, "add_bos_token": False}},
    {"tokenizer_config.json": {"add_prefix_space": False, "split_special_tokens": True}},
    {"tokenizer_config.json": {"added_tokens_decoder": {"0": STRIPPING_TOKEN}, "pad_token": "ing"}},
    {"tokenizer_config.json": {"additional_special_tokens": ["he"], "image_token": "on"}},
    {
        "tokenizer_config.json": {
            "extra_special_tokens": {"image_token": "he"},
            "additional_special_tokens": ["on"],
        }
    },
    {
        "tokenizer_config.json": {
            "added_tokens_decoder": {"0": STRIPPING_TOKEN},
            "unk_token": "<unk>",
        }
    },
    {"special_tokens_map.json": {"pad_token": {"content": "he", "lstrip": True}}},
]


@pytest.mark.parametrize("is_byte_level", [False, True])
@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2"])
@pytest.mark.parametrize(
    "class_name",
    [None, "PreTrainedTokenizerFast", "LlamaTokenizerFast", "GPT2Tokenizer", "Qwen2Tokenizer"],
)
def test_tokens_match_for_each_class_and_setting(tmp_path, class_name, model_type, is_byte_level):
    text = "the thing <unk> on  12345 the<s>cafe\u0301 isn't\n\n  <|endoftext|> 漢 </s>"
    for index, files in enumerate(TOKENIZER_FILES):
        (directory := tmp_path / str(index)).mkdir()
        train_tokenizer(is_byte_level).save(str(directory / "tokenizer.json"))
        config = CONFIG | {"model_type": model_type}
        settings = files.get("tokenizer_config.json", {})
        if class_name:  # Without tokenizer_config.json, config.json may name the class.
            config, settings = (
                (config, settings | {"tokenizer_class": class_name})
                if files
                else (config | {"tokenizer_class": class_name}, {})
            )
        for name, contents in (
            files | {"config.json": config, "tokenizer_config.json": settings}
        ).items():
            (directory / name).write_text(json.dumps(contents))
        expected = transformers.AutoTokenizer.from_pretrained(directory)(text).input_ids
        assert read_tokenizer(directory).encode(text).ids == expected, files


@pytest.mark.parametrize(("settings", "pieces"), LLAMA_2_CASES)
def test_recorded_llama_2_pieces_match(tmp_path, settings, pieces):
    write_llama_2_tokenizer(write_model(tmp_path), settings)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer.tokenize("a <unk> b") == pieces.split()
