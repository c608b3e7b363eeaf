import numpy as np
import pytest
from tokenizers import Tokenizer

from jfloat.lm import tokenization
from tests.lm.reference import train_tokenizer

PIECES = ["the thing", " on", " ", "\n", "12345", "café", "漢", "<unk>", "a", "isn't"]
TEXTS = {
    "mixed": "".join(np.random.default_rng(0).choice(PIECES, 3000)),
    "one_word": "a" * 5001,
    "long_runs": "on" + " " * 999 + "a" * 1001 + "漢" * 700 + " the",
    "empty": "",
}


@pytest.mark.parametrize("is_byte_level", [False, True])
@pytest.mark.parametrize("name", TEXTS)
def test_chunks_give_tokens_of_whole_text(monkeypatch, name, is_byte_level):
    monkeypatch.setattr(tokenization, "_CHUNK_LENGTH", 201)
    monkeypatch.setattr(tokenization, "_OVERLAP_LENGTH", 64)
    tokenizer, text = train_tokenizer(is_byte_level), TEXTS[name]
    expected = tokenizer.encode(text).ids
    for limit in None, 0, 1, 128, len(expected) - 1, len(expected) + 1:
        assert tokenization.tokenize_text(tokenizer, text, limit).tolist() == expected[:limit]


class RecordingTokenizer:
    truncation = padding = None

    def __init__(self, tokenizer):
        self.tokenizer, self.input_lengths = tokenizer, []

    def encode(self, text):
        self.input_lengths.append(len(text))
        return self.tokenizer.encode(text)


@pytest.mark.parametrize("is_byte_level", [False, True])
@pytest.mark.parametrize("unit", ["the thing ", "a"])
def test_input_to_tokenizer_follows_limit_and_not_text_length(unit, is_byte_level):
    recorder = RecordingTokenizer(train_tokenizer(is_byte_level))
    assert len(tokenization.tokenize_text(recorder, unit * (10**7 // len(unit)), 128)) == 128
    assert sum(recorder.input_lengths) < 10**5


@pytest.mark.parametrize("option", ["truncation", "padding"])
def test_truncating_or_padding_tokenizer_raises(option):
    tokenizer = Tokenizer.from_str(train_tokenizer(True).to_str())
    tokenizer.enable_truncation(3) if option == "truncation" else tokenizer.enable_padding(length=9)
    with pytest.raises(ValueError, match="must not truncate or pad"):
        tokenization.tokenize_text(tokenizer, "the thing", None)
