import json
import sys

import jax
import ml_dtypes
import numpy as np
import pytest

import jfloat as jf
from tests.lm.reference import (
    CONFIG,
    LLAMA_2_CASES,
    LLAMA_2_PIECES,
    LLAMA_3_ROPE,
    TOKENIZER,
    compute_reference_logits,
    make_random_tensors,
    write_llama_2_tokenizer,
    write_model,
)

Q_PROJ = "model.layers.1.self_attn.q_proj.weight"


@pytest.mark.parametrize(
    ("settings", "biased"),
    [
        ({"tie_word_embeddings": True, "rope_theta": 50, "rope_scaling": None}, ""),
        ({"attention_bias": True, "rope_scaling": {"type": "linear", "factor": 3}}, "q k v o"),
        (
            {"mlp_bias": True, "head_dim": 12, "rope_parameters": LLAMA_3_ROPE},
            "gate up down",
        ),
        ({"model_type": "qwen2", "rms_norm_eps": 0.1, "sliding_window": 2}, "q k v"),
    ],
)
def test_logits_match_reference(tmp_path, settings, biased):
    config = CONFIG | settings
    tensors = make_random_tensors(config, biased.split())
    stored = {name: x.astype(ml_dtypes.bfloat16) for name, x in tensors.items()}
    model = jf.lm.load_pretrained(write_model(tmp_path, config, stored))
    tokens = np.random.default_rng(0).integers(0, 11, 9)
    with jax.default_matmul_precision("highest"):
        (logits,) = jax.jit(jf.lm.Llama(model.config).apply)(model.variables, tokens[None])
    expected = compute_reference_logits(
        config, {n: np.float32(x) for n, x in stored.items()}, tokens
    )
    np.testing.assert_allclose(logits, expected, atol=1e-4, equal_nan=False)


@pytest.mark.parametrize(
    ("settings", "overrides", "message"),
    [
        ({}, {Q_PROJ: None}, f"{Q_PROJ} is missing"),
        ({}, {Q_PROJ: np.zeros((16, 8), "f4")}, r"must have shape \[16, 16\] .*got \[16, 8\]"),
        ({}, {Q_PROJ: np.zeros((16, 16), "i1")}, "got int8"),
        ({}, {Q_PROJ.replace("weight", "bias"): np.zeros(16, "f4")}, "q_proj.bias is not part of"),
        ({"num_hidden_layers": 1}, {}, "model.layers.1.* is not part of"),
        ({}, {"lm_head.weight": None}, "lm_head.weight is missing"),
        ({}, {"model.embed_tokens.weight": None}, "embed_tokens.weight is missing"),
    ],
)
def test_tensors_that_mismatch_config_raise(tmp_path, settings, overrides, message):
    tensors = {
        name: x for name, x in (make_random_tensors(CONFIG) | overrides).items() if x is not None
    }
    with pytest.raises(ValueError, match=message):
        jf.lm.load_pretrained(write_model(tmp_path, CONFIG | settings, tensors))


def test_tokenize_adds_one_start_token_and_never_truncates(tmp_path):
    post_processor = {
        "type": "TemplateProcessing",
        "single": [
            {"SpecialToken": {"id": "?", "type_id": 0}},
            {"Sequence": {"id": "A", "type_id": 0}},
        ],
        "pair": [],
        "special_tokens": {"?": {"id": "?", "ids": [10], "tokens": ["?"]}},
    }
    truncation = {"max_length": 3, "stride": 0, "strategy": "LongestFirst", "direction": "Right"}
    tokenizer = TOKENIZER | {"post_processor": post_processor, "truncation": truncation}
    model = jf.lm.load_pretrained(write_model(tmp_path, tokenizer=tokenizer))
    assert model.tokenize("a b c d e f g h i j").tolist() == [10, *range(10)]
    assert model.tokenize("a b c d e f g h i j", 6).tolist() == [10, *range(5)]


@pytest.mark.parametrize(("settings", "pieces"), LLAMA_2_CASES)
def test_tokenizer_config_is_applied(tmp_path, settings, pieces):
    write_llama_2_tokenizer(write_model(tmp_path), settings)
    tokens = jf.lm.load_pretrained(tmp_path).tokenize("a <unk> b")
    assert [LLAMA_2_PIECES[token] for token in tokens] == pieces.split()


@pytest.mark.parametrize(
    ("file", "settings", "message"),
    [
        ("tokenizer_config.json", {"tokenizer_class": "CodeLlamaTokenizer"}, "tokenizer_class"),
        ("tokenizer_config.json", {"auto_map": {"AutoTokenizer": ["own.Class", None]}}, "auto_map"),
        ("tokenizer_config.json", {"added_tokens_decoder": ["<x>"]}, "must map each id"),
        ("added_tokens.json", {"<x>": 11}, "<x>"),
        ("tokenizer_config.json", {"added_tokens_decoder": {"11": {"content": "<x>"}}}, "<x>"),
        ("adapter_config.json", {}, "merge it"),
    ],
)
def test_unsupported_tokenizer_config_or_adapter_raises(tmp_path, file, settings, message):
    (write_model(tmp_path) / file).write_text(json.dumps(settings))
    with pytest.raises(ValueError, match=message):
        jf.lm.load_pretrained(tmp_path)


@pytest.mark.parametrize("vocab_size", [128, 49152])
def test_tokenize_without_tokenizer_raises_unless_vocabulary_is_bytes(vocab_size):
    with pytest.raises(ValueError, match=f"vocab_size must be 256; got {vocab_size}"):
        jf.lm.Pretrained(jf.lm.LlamaConfig(vocab_size), {}).tokenize("text")
    model = jf.lm.Pretrained(jf.lm.LlamaConfig(256), {})
    assert model.tokenize("aé").tolist() == [0x61, 0xC3, 0xA9]
    with pytest.raises(ValueError, match="limit must be from 0"):
        model.tokenize("text", -1)


@pytest.mark.parametrize("package", ["tokenizers", "huggingface_hub"])
def test_missing_optional_package_raises_with_install_command(monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ValueError, match=f"{package} is not installed.*pip install"):
        jf.lm.load_pretrained("some/model")
