import json

import numpy as np
import pytest

import jfloat as jf
from tests.lm.reference import CONFIG, make_random_tensors, write_model


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "gemma"},
        {"model_type": None},
        {"architectures": ["LlamaForSequenceClassification"]},
        {"hidden_act": "gelu"},
        {"rope_scaling": {"rope_type": "yarn", "factor": 4}},
        {"rope_parameters": {"type": "longrope", "factor": 4}},
        {"rope_interleaved": True},
        {"partial_rotary_factor": 0.5},
        {"is_causal": False},
        {"sliding_window": 8},
        {"use_sliding_window": True},
        {"transformers_weights": "other.safetensors"},
        {"attention_bias": True, "model_type": "mistral"},
        {"layer_types": ["full_attention", "sliding_attention"]},
        {"quantization_config": {"quant_method": "gptq"}},
        {"auto_map": {"AutoModel": "own.Model"}},
        {"final_logit_softcapping": 30},
        {"hidden_size": "16"},
        {"vocab_size": None},
        {"num_key_value_heads": 3},
        {"tie_word_embeddings": "false"},
    ],
    ids=str,
)
def test_unsupported_setting_raises_with_its_name(tmp_path, settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        jf.lm.load_pretrained(write_model(tmp_path, CONFIG | settings))


def test_unsupported_rope_setting_raises_with_its_name(tmp_path):
    rope = {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}}
    with pytest.raises(ValueError, match="partial_rotary_factor"):
        jf.lm.load_pretrained(write_model(tmp_path, CONFIG | rope))


def test_settings_that_do_not_affect_logits_are_ignored(tmp_path):
    ignored = {"bos_token_id": 1, "torch_dtype": "bfloat16", "pretraining_tp": 2, "mlp_bias": False}
    config = CONFIG | ignored | {"model_type": "mistral", "sliding_window": 20}
    tensors = make_random_tensors(CONFIG) | {"model.rotary_emb.inv_freq": np.ones(2, "f4")}
    write_model(tmp_path, config, tensors)
    (tmp_path / "config.json").write_text(json.dumps(config), "utf-8-sig")
    model = jf.lm.load_pretrained(tmp_path)
    assert model.resolve_context(None, 1024) == 20
    with pytest.raises(ValueError, match=r"at most 20, .*got 21"):
        model.resolve_context(21, 1024)


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "mistral", "sliding_window": 20},
        {"model_type": "qwen2", "sliding_window": 20, "use_sliding_window": True},
        {"max_position_embeddings": 20, "rope_scaling": {"type": "dynamic", "factor": 2}},
    ],
    ids=str,
)
def test_input_beyond_window_or_dynamic_rope_length_raises(tmp_path, settings):
    biased = "qkv" if settings.get("model_type") == "qwen2" else ""
    tensors = make_random_tensors(CONFIG, list(biased))
    model = jf.lm.load_pretrained(write_model(tmp_path, CONFIG | settings, tensors))
    assert model.max_context == 20
    with pytest.raises(ValueError, match=r"at most 20, .*got 21"):
        jf.lm.Llama(model.config).apply(model.variables, np.zeros((1, 21), np.int32))
