"""Build the tokenizer that `AutoTokenizer` in transformers 5 builds from a model's files."""

import json
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from jfloat.lm.hf_config import create_unsupported_error
from jfloat.lm.hub import read_json_object

# It is optional, and `load_pretrained` reports that it is missing.
if find_spec("tokenizers"):
    lazy import tokenizers

# A dataclass evaluates its annotations, and an alias keeps that from importing the package.
type Tokenizer = tokenizers.Tokenizer
type JsonObject = dict[str, Any]


class _TokenizerClass(NamedTuple):
    """A class in transformers that replaces parts of tokenizer.json with its own."""

    is_byte_level: bool
    default_special_tokens: dict[str, str]
    normalizer: JsonObject | None = None
    split_pattern: str | None = None
    """The regular expression that splits words, if it is not GPT-2's."""
    resets_token_flags: bool = False
    """Whether its special tokens lose flags such as `lstrip`."""


_END_OF_TEXT = "<|endoftext|>"
_GPT2_TOKENS = dict.fromkeys(("bos_token", "eos_token", "unk_token"), _END_OF_TEXT)
_QWEN2_TOKENS = dict.fromkeys(("eos_token", "unk_token", "pad_token"), _END_OF_TEXT)
_LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_QWEN2_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_CLASSES = {
    "LlamaTokenizer": _TokenizerClass(False, _LLAMA_TOKENS),
    "GPT2Tokenizer": _TokenizerClass(True, _GPT2_TOKENS),
    "Qwen2Tokenizer": _TokenizerClass(
        True, _QWEN2_TOKENS, {"type": "NFC"}, _QWEN2_PATTERN, resets_token_flags=True
    ),
}
_GENERIC_CLASSES = ("PreTrainedTokenizer", "TokenizersBackend")
"""These use tokenizer.json as it is."""
_UNSUPPORTED_SETTINGS = ("auto_map", "fast_tokenizer_files", "fix_mistral_regex")
_SPECIAL_TOKEN_NAMES = [
    f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
]
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_RESAVE_FIX = "save the tokenizer again with transformers, so that tokenizer.json includes it"


def read_tokenizer(directory: Path) -> Tokenizer:
    """Read tokenizer.json, and apply its class and the settings of the other files to it."""
    definition = read_json_object(directory / "tokenizer.json")
    _parse_definition(definition)  # The code below relies on its structure.
    settings = _read_optional_file(directory / "tokenizer_config.json")
    for name in filter(settings.get, _UNSUPPORTED_SETTINGS):
        fix = "if tokenizer.json defines the tokens, remove it from a copy of tokenizer_config.json"
        raise create_unsupported_error(name, settings[name], fix)
    file_tokens = definition.get("added_tokens") or []
    if "added_tokens_decoder" in settings:
        added_tokens = _list_decoder_tokens(settings["added_tokens_decoder"])
        required_tokens = [token["content"] for token in added_tokens]
    else:  # Only then does transformers read the two older files.
        added_tokens = file_tokens
        required_tokens = list(_read_optional_file(directory / "added_tokens.json"))
        token_map = _read_optional_file(directory / "special_tokens_map.json")
        if "additional_special_tokens" in settings:
            token_map.pop("additional_special_tokens", None)
        settings |= token_map
    known_tokens = {token["content"] for token in file_tokens}
    for content in required_tokens:
        if content not in known_tokens and content not in definition["model"]["vocab"]:
            raise create_unsupported_error("the added token", content, _RESAVE_FIX)

    config = read_json_object(directory / "config.json")
    if tokenizer_class := _select_class(config, settings, definition):
        definition = _apply_class(tokenizer_class, definition, settings)
        settings = tokenizer_class.default_special_tokens | settings
    # Some files were saved with truncation or padding enabled.
    tokenizer = _parse_definition(definition | {"truncation": None, "padding": None})
    tokenizer.encode_special_tokens = bool(settings.get("split_special_tokens"))
    resets_flags = tokenizer_class is not None and tokenizer_class.resets_token_flags
    _add_tokens(tokenizer, added_tokens, settings, resets_flags)
    return tokenizer


def _read_optional_file(path: Path) -> JsonObject:
    return read_json_object(path) if path.exists() else {}


def _parse_definition(definition: JsonObject) -> Tokenizer:
    try:
        return tokenizers.Tokenizer.from_str(json.dumps(definition))
    except Exception as error:  # The library raises plain `Exception`.
        raise ValueError(f"tokenizer.json is not a valid tokenizer: {error}") from None


def _list_decoder_tokens(decoder: Any) -> list[JsonObject]:
    """Return the tokens of `added_tokens_decoder` in the order of their ids."""
    if not isinstance(decoder, dict) or not all(map(_is_token_object, decoder.values())):
        raise ValueError("added_tokens_decoder must map each id to an object with a content")
    return [decoder[token_id] for token_id in sorted(decoder, key=int)]


def _is_token_object(value: object) -> bool:
    return isinstance(value, dict) and isinstance(value.get("content"), str)


def _select_class(
    config: JsonObject, settings: JsonObject, definition: JsonObject
) -> _TokenizerClass | None:
    """Return the class that `AutoTokenizer` uses, or `None` to use tokenizer.json as it is."""
    declared_name = settings.get("tokenizer_class") or config.get("tokenizer_class")
    name = str(declared_name or _GENERIC_CLASSES[0]).removesuffix("Fast")
    # These two model types have their own class, whichever one the files declare.
    name = {"mistral": _GENERIC_CLASSES[0], "qwen2": "Qwen2Tokenizer"}.get(
        config["model_type"], name
    )
    if name in _GENERIC_CLASSES:
        return None
    if name not in _CLASSES:
        fix = "to use tokenizer.json as it is, set it to PreTrainedTokenizerFast in a copy"
        raise create_unsupported_error("tokenizer_class", declared_name, fix)
    is_mislabelled = name == "LlamaTokenizer" and '"ByteLevel"' in json.dumps(definition)
    # Each class is a BPE, and would discard the definition of any other kind of model.
    return None if is_mislabelled or "merges" not in definition["model"] else _CLASSES[name]


def _apply_class(
    tokenizer_class: _TokenizerClass, definition: JsonObject, settings: JsonObject
) -> JsonObject:
    """Keep only the vocabulary, the merges and the post-processor of `definition`."""
    add_prefix_space, pattern = settings.get("add_prefix_space"), tokenizer_class.split_pattern
    if tokenizer_class.is_byte_level:
        step: JsonObject = {"type": "ByteLevel", "trim_offsets": True, "use_regex": not pattern}
        step["add_prefix_space"] = bool(add_prefix_space)
    else:
        scheme = "always" if settings.get("legacy") else "first"
        step = {"type": "Metaspace", "replacement": "▁", "split": False}
        step["prepend_scheme"] = "never" if add_prefix_space is False else scheme
    split = {
        "type": "Split",
        "pattern": {"Regex": pattern},
        "behavior": "Isolated",
        "invert": False,
    }
    model = {name: definition["model"][name] for name in ("vocab", "merges")}
    return definition | {
        "added_tokens": [],
        "normalizer": tokenizer_class.normalizer,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, step]} if pattern else step,
        "model": {"type": "BPE", "byte_fallback": not tokenizer_class.is_byte_level, **model},
    }


def _add_tokens(
    tokenizer: Tokenizer, added_tokens: list[JsonObject], settings: JsonObject, resets_flags: bool
) -> None:
    """Add `added_tokens`, and then each other special token that `settings` names."""
    # A token that is not in the vocabulary gets the next id, so the order is that of transformers.
    names = [*_SPECIAL_TOKEN_NAMES, *(name for name in settings if name.endswith("_token"))]
    named_tokens = _list_token_objects(map(settings.get, names))
    extra = settings.get("extra_special_tokens")
    if isinstance(extra, dict):
        named_tokens, extra = named_tokens + _list_token_objects(extra.values()), None
    extra_tokens = _list_token_objects(extra or settings.get("additional_special_tokens") or [])

    named_contents = {token["content"] for token in named_tokens}
    tokenizer.add_tokens(
        [_create_token(token, token["content"] in named_contents) for token in added_tokens]
    )
    contents = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    for token in named_tokens + extra_tokens:
        content = token["content"]
        if resets_flags or content not in contents:
            tokenizer.add_tokens(
                [_create_token({"content": content} if resets_flags else token, True)]
            )


def _list_token_objects(values: Iterable[Any]) -> list[JsonObject]:
    """Return those `values` that are tokens, which a setting gives as a string or an object."""
    objects = ({"content": value} if isinstance(value, str) else value for value in values)
    return list(filter(_is_token_object, objects))


def _create_token(token: JsonObject, is_special: bool) -> tokenizers.AddedToken:
    flags = {flag: bool(token[flag]) for flag in _TOKEN_FLAGS if flag in token}
    if is_special:
        flags["special"] = True
    return tokenizers.AddedToken(token["content"], **flags)
