import math

import numpy as np
import pytest

from jfloat.lm import text
from jfloat.lm.text import Corpus, TextError

LINES = "A naïve café — ½ price.\nSecond line.\n"


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_read_text_normalizes_line_endings_and_byte_order_mark(tmp_path, encoding, ending):
    (path := tmp_path / "text.txt").write_bytes(LINES.replace("\n", ending).encode(encoding))
    assert text.read_text(path) == LINES


def test_file_over_size_limit_raises(tmp_path):
    with (path := tmp_path / "huge.txt").open("wb") as file:
        file.truncate(2**31 + 1)
    with pytest.raises(TextError, match="larger than 2 GiB"):
        text.read_text(path)


def test_last_tenth_is_validation_set():
    corpus, rng = Corpus.of("a" * 900 + "é" * 50), np.random.default_rng(0)
    assert set(corpus.sample_train_batch(rng, 5000, 64).flat) == {ord("a")}
    assert set(corpus.get_validation_batches(12, 64).flat) == set("é".encode())


def test_windows_are_contiguous_and_cover_all_tokens():
    corpus = Corpus(np.arange(200, dtype=np.uint8), np.arange(100, dtype=np.uint8))
    train = corpus.sample_train_batch(np.random.default_rng(0), 3000, 8)
    validation = corpus.get_validation_batches(4, 8)
    assert (train.shape, validation.shape) == ((3000, 9), (3, 4, 9))
    for batch, last_token in ((train, 199), (validation, 99)):
        assert (np.diff(batch) == 1).all()
        assert (batch.min(), batch.max()) == (0, last_token)


def test_bigram_loss_equals_entropy_of_markov_chain():
    # Half of the bytes are one of two letters at random, and the others are always "-".
    corpus = Corpus.of("-".join(np.random.default_rng(0).choice(list("ht"), 50_000)))
    loss = corpus.compute_bigram_loss(corpus.get_validation_batches(12, 64))
    assert loss == pytest.approx(math.log(2) / 2, abs=1e-3)


def test_default_text_has_no_repeated_paragraph():
    paragraphs = [p for p in text.python_documentation().split("\n\n") if len(p) > 200]
    assert len(set(paragraphs)) == len(paragraphs) > 300
