"""Parse a Hugging Face config.json, and reject any setting that `Llama` would ignore."""

import json
import math
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from jfloat.lm.hub import read_json_object
from jfloat.lm.llama import LlamaConfig, RopeScaling


class _ModelType(NamedTuple):
    architecture: str
    defaults: dict[str, int]
    """The defaults in transformers that differ between model types."""


_MODEL_TYPES = {
    "llama": _ModelType("LlamaForCausalLM", {"max_position_embeddings": 2048}),
    "mistral": _ModelType(
        "MistralForCausalLM",
        {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    ),
    "qwen2": _ModelType(
        "Qwen2ForCausalLM",
        {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096},
    ),
}
_QKV_PROJECTIONS = ("q_proj", "k_proj", "v_proj")
_MLP_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_MAX_SIZE = 2**24 - 1
_SUPPORTED_VALUES = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1,),
    "is_causal": (True,),
}
_IGNORED_SETTINGS = """
    _* *_token_id *_version *dtype use_cache pretraining_tp is_llama_config unsloth* output_*
    transformers.js_config return_dict chunk_size_feed_forward id2label label2id max_window_layers
    max_length max_sequence_length num_beam* num_return_sequences temperature top_k top_p typical_p
    do_sample length_penalty repetition_penalty gradient_checkpointing name_or_path
    *dropout *_pdrop tokenizer_class num_labels problem_type finetuning_task task_specific_params
    min_length early_stopping *no_repeat_ngram_size *suppress_tokens bad_words_ids
""".split()  # noqa: SIM905
"""Globs over the settings that do not affect the logits. Dropout is off in evaluation."""
_ROPE_TYPES = ("default", "linear", "dynamic", "llama3")


class _UnreadSettings(dict[str, object]):
    """Settings are removed as they are read, so those that remain are not implemented."""

    def pop_size(self, name: str, default: int | None = None) -> int:
        value = self._pop_or_default(name, default)
        if type(value) is not int or not 1 <= value <= _MAX_SIZE:
            raise _create_value_error(name, f"an integer from 1 to {_MAX_SIZE}", value)
        return value

    def pop_number(self, name: str, default: float | None = None) -> float:
        value = self._pop_or_default(name, default)
        if isinstance(value, bool) or not (isinstance(value, int | float) and 0 < value < math.inf):
            raise _create_value_error(name, "a positive number", value)
        return value

    def pop_flag(self, name: str) -> bool:
        if (value := self.pop(name, None)) not in (None, True, False):
            raise _create_value_error(name, "true or false", value)
        return bool(value)

    def check_remaining(self) -> None:
        """Raise for a setting that may affect the logits, unless it is false, zero or empty."""
        for name, value in self.items():
            if name in _SUPPORTED_VALUES:
                is_supported = value in _SUPPORTED_VALUES[name]
            else:
                is_supported = not value or any(fnmatchcase(name, g) for g in _IGNORED_SETTINGS)
            if not is_supported:
                fix = "if it does not affect the logits, remove it from a copy of config.json"
                raise create_unsupported_error(name, value, fix)

    def _pop_or_default(self, name: str, default: object) -> object:
        value = self.pop(name, None)
        return default if value is None else value


def _create_value_error(name: str, expected: str, value: object) -> ValueError:
    return ValueError(f"{name} must be {expected}; got {json.dumps(value)}")


def create_unsupported_error(name: str, value: object, fix: str) -> ValueError:
    return ValueError(f"jfloat does not implement {name} = {json.dumps(value)[:100]}: {fix}")


def read_config(directory: Path) -> tuple[LlamaConfig, int]:
    """Return a model's config, and the longest context in which `Llama` reproduces the model."""
    if (directory / "adapter_config.json").exists():
        raise ValueError(
            "jfloat does not apply the adapter in adapter_config.json: merge it into the weights"
        )
    settings = _UnreadSettings(read_json_object(directory / "config.json"))
    model_type = _pop_model_type(settings)
    settings = _UnreadSettings({**_MODEL_TYPES[model_type].defaults, **settings})
    if quantization_config := settings.get("quantization_config"):
        fix = "pass the unquantized model, which recipes are compared with"
        raise create_unsupported_error("quantization_config", quantization_config, fix)
    head_count, rope = settings.pop_size("num_attention_heads"), _pop_rope_settings(settings)
    trained_length = settings.pop_size("max_position_embeddings")
    window = _pop_sliding_window(settings, model_type)
    # Up to these lengths, a window masks nothing and dynamic rotary scaling changes no frequency.
    max_context = min(trained_length, window or trained_length)
    max_length = max_context if rope["rope_type"] == "dynamic" else window
    config = LlamaConfig(
        vocab_size=settings.pop_size("vocab_size"),
        hidden_size=(hidden_size := settings.pop_size("hidden_size")),
        intermediate_size=settings.pop_size("intermediate_size"),
        num_hidden_layers=settings.pop_size("num_hidden_layers"),
        num_attention_heads=head_count,
        num_key_value_heads=settings.pop_size("num_key_value_heads", head_count),
        head_dim=settings.pop_size("head_dim", hidden_size // head_count),
        rms_norm_eps=settings.pop_number("rms_norm_eps", 1e-6),
        rope_theta=float(rope.pop_number("rope_theta", settings.pop_number("rope_theta", 10_000))),
        rope_scaling=_pop_rope_scaling(rope, settings, trained_length),
        tie_word_embeddings=settings.pop_flag("tie_word_embeddings"),
        initializer_range=settings.pop_number("initializer_range", 0.02),
        biased_projections=_pop_biased_projections(settings, model_type),
        scan_layers=True,
        max_length=max_length,
    )
    rope.check_remaining()
    settings.check_remaining()
    if head_count % config.num_key_value_heads:
        expected = f"a divisor of num_attention_heads ({head_count})"
        raise _create_value_error("num_key_value_heads", expected, config.num_key_value_heads)
    if config.resolved_head_dim % 2:
        raise _create_value_error("head_dim", "even", config.resolved_head_dim)
    return config, max_context


def _pop_model_type(settings: _UnreadSettings) -> str:
    model_type = settings.pop("model_type", None)
    architectures = settings.pop("architectures", None)
    if not isinstance(model_type, str) or model_type not in _MODEL_TYPES:
        fix = f"use one of {', '.join(_MODEL_TYPES)}"
        if architectures and isinstance(architectures, list):
            fix += f" instead of {architectures[0]}"
        raise create_unsupported_error("model_type", model_type, fix)
    expected = _MODEL_TYPES[model_type].architecture
    # The comparison ignores case, because the first Llama checkpoints spell it LLaMA.
    if architectures and str(architectures).lower() != str([expected]).lower():
        raise create_unsupported_error("architectures", architectures, f"use {expected}")
    return model_type


def _pop_biased_projections(settings: _UnreadSettings, model_type: str) -> tuple[str, ...]:
    if model_type != "llama":
        return _QKV_PROJECTIONS if model_type == "qwen2" else ()
    attention = (*_QKV_PROJECTIONS, "o_proj") if settings.pop_flag("attention_bias") else ()
    return attention + (_MLP_PROJECTIONS if settings.pop_flag("mlp_bias") else ())


def _pop_sliding_window(settings: _UnreadSettings, model_type: str) -> int | None:
    """Return the length of the attention window, if any layer may have one."""
    window = None
    if model_type != "llama":
        is_enabled = model_type == "mistral" or settings.pop_flag("use_sliding_window")
        if is_enabled and settings["sliding_window"] is not None:
            window = settings.pop_size("sliding_window")
        settings.pop("sliding_window", None)
    kinds = ["full_attention", *["sliding_attention"] * bool(window)]
    layer_types = settings.get("layer_types")
    if isinstance(layer_types, list) and all(kind in kinds for kind in layer_types):
        del settings["layer_types"]
    return window


def _pop_rope_settings(settings: _UnreadSettings) -> _UnreadSettings:
    # The setting is rope_scaling in transformers 4, and rope_parameters in transformers 5.
    name = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    value = settings.pop(name, None) or {}
    rope = _UnreadSettings(value if isinstance(value, dict) else {"type": value})
    rope.setdefault("rope_type", rope.pop("type", "default"))
    if rope["rope_type"] not in _ROPE_TYPES:
        raise create_unsupported_error(
            name, value, f"use one of the types {', '.join(_ROPE_TYPES)}"
        )
    return rope


def _pop_rope_scaling(
    rope: _UnreadSettings, settings: _UnreadSettings, trained_length: int
) -> RopeScaling | None:
    rope_type, name = rope.pop("rope_type"), "original_max_position_embeddings"
    # Only llama3 uses it, and transformers prefers the one outside the rotary settings.
    original_length = settings.pop_number(name, rope.pop_number(name, trained_length))
    if rope_type in ("default", "dynamic"):
        rope.pop("factor", None)
        return None
    factor = rope.pop_number("factor")
    if rope_type == "linear":
        return RopeScaling(factor)
    low, high = rope.pop_number("low_freq_factor"), rope.pop_number("high_freq_factor")
    if low > high:
        raise _create_value_error("low_freq_factor", f"at most high_freq_factor ({high})", low)
    return RopeScaling(factor, low, high, original_length)
