"""Corrupt files and sharded directories."""

import json

import numpy as np
import pytest

import jfloat as jf
from tests.checkpoint.helpers import X
from tests.checkpoint.raw_safetensors import write_raw
from tests.oracle import assert_bits_equal


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:40], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: data + b"\0", "inconsistent"),
        (lambda data: b"\xff" * 8 + data[8:], "truncated"),
        (lambda data: b"PK\3\4" + bytes(99), "not a safetensors file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_corrupt_file_raises(path, corrupt, message):
    jf.save(path, X)
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        jf.load(path)


@pytest.fixture
def index_path(tmp_path):
    """The index of a directory that has a DeepSeek weight and its scale in different shards."""
    tensors = {"w": ("F8_E4M3", [1, 1], b"\xc4"), "w_scale_inv": ("F32", [1, 1], np.float32(2))}
    weight_map = {
        "w": "model-00001-of-00002.safetensors",
        "w_scale_inv": "model-00002-of-00002.safetensors",
    }
    for name, shard_name in weight_map.items():
        write_raw(tmp_path / shard_name, {name: tensors[name]})
    path = tmp_path / "model.safetensors.index.json"
    index_json = json.dumps({"metadata": {}, "weight_map": weight_map}, indent=1)
    path.write_text(index_json, "utf-8-sig", newline="\r\n")
    return path


def test_shards_load_as_one_checkpoint(index_path):
    for source in (index_path.parent, str(index_path)):
        assert_bits_equal(jf.dequantize(jf.load(source))["w"], [[-3 * 2]])


@pytest.mark.parametrize(
    ("index", "error", "message"),
    [
        (None, ValueError, "add the index"),
        ("{", ValueError, "must be JSON with a weight_map"),
        ({"w": "missing.safetensors"}, FileNotFoundError, "which is missing"),
        ({"w": "../other.safetensors"}, ValueError, "must be in the same directory"),
        ({"v": "model-00001-of-00002.safetensors"}, ValueError, "'v' is not in"),
    ],
)
def test_missing_or_invalid_index_raises(index_path, index, error, message):
    if index is None:
        index_path.unlink()
    else:
        index_path.write_text(
            index if isinstance(index, str) else json.dumps({"weight_map": index})
        )
    with pytest.raises(error, match=message):
        jf.load(index_path.parent)
