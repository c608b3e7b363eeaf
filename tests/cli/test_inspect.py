import json
from pathlib import Path

import numpy as np
import pytest

import jfloat as jf
from tests.checkpoint.raw_safetensors import write_raw
from tests.cli.helpers import assert_one_line_error, invoke, run_command


def test_json_lists_each_tensor_and_total():
    x = np.ones((64, 96), np.float32)
    jf.save("model", {"kernel": jf.quantize(x, "mxfp4"), "bias": x[0], "step": 3})
    kernel = {"name": "kernel", "shape": [64, 96], "type": "mxfp4", "axis": -1}
    bias = {"name": "bias", "shape": [96], "type": "float32", "axis": None}
    kernel_bytes = x.size // 2 + x.size // 32
    assert json.loads(run_command("inspect model --json")) == {
        "version": 1,
        "tensors": [
            kernel | {"elements": x.size, "bytes": kernel_bytes},
            bias | {"elements": 96, "bytes": 4 * 96},
        ],
        "total": {"elements": x.size + 96, "bytes": kernel_bytes + 4 * 96},
    }


def test_file_of_another_type_prints_one_line():
    Path("text").write_text("this is a text file")
    assert_one_line_error("inspect text", "not a safetensors file")


@pytest.mark.parametrize(
    ("name", "tensor", "metadata", "expected_type", "cause"),
    [
        ("w", ("F6_E2M3", [2, 4], bytes(6)), None, "float6_e2m3fn", "cannot read tensor 'w'"),
        ("w", ("F4", [2, 3], bytes(3)), None, "float4_e2m1fn", "cannot read tensor 'w'"),
        ("w_blocks", ("U8", [1, 16], bytes(16)), None, "uint8", "'w_scales' is missing"),
        ("w", ("F32", [1], bytes(4)), {"jfloat_version": "9"}, "float32", "upgrade jfloat"),
    ],
)
def test_valid_file_that_cannot_load_is_listed(name, tensor, metadata, expected_type, cause):
    write_raw(Path("file"), {name: tensor, "z": ("F32", [], bytes(4))}, metadata)
    result = invoke("inspect file --json")
    record, _ = json.loads(result.stdout)["tensors"]
    assert (record["name"], record["type"]) == (name, expected_type)
    assert (record["shape"], record["bytes"]) == (tensor[1], len(tensor[2]))
    assert cause in result.stderr
    assert_one_line_error("unpack file out", cause)
