"""`load` joins codes to the scales that multiply them, whatever their tiles."""

import json

import numpy as np
import pytest

import jfloat as jf
from tests.checkpoint.helpers import save_and_load
from tests.checkpoint.layout_examples import FP8, SCALED_LAYOUTS, UNKNOWN_LAYOUTS, make_scales
from tests.checkpoint.raw_safetensors import write_arrays
from tests.oracle import assert_bits_equal


@pytest.mark.parametrize("layout_name", SCALED_LAYOUTS)
def test_weight_has_values_of_layout_definition(path, layout_name):
    tensors, expected = SCALED_LAYOUTS[layout_name]
    (weight,) = jf.load(
        write_arrays(path, {f"wo.{name}": x for name, x in tensors.items()})
    ).values()
    assert_bits_equal(jf.dequantize(save_and_load(path, weight)), expected)


@pytest.mark.parametrize("layout_name", ["hqq", "asymmetric int8", "compressed-tensors nvfp4"])
def test_unknown_layout_loads_as_stored(path, layout_name):
    tensors = UNKNOWN_LAYOUTS[layout_name]
    loaded = jf.load(write_arrays(path, tensors))
    assert {name: np.asarray(x).tobytes() for name, x in loaded.items()} == {
        name: x.tobytes() for name, x in tensors.items()
    }


def test_config_gives_size_of_partial_tiles(path):
    scales = make_scales(2, 2)
    write_arrays(path, {"w": FP8, "w_scale_inv": scales})
    config = {"text_config": {"quantization_config": {"weight_block_size": [5, 48]}}}
    path.with_name("config.json").write_text(json.dumps(config), "utf-8-sig")
    expected = np.float32(FP8) * scales.repeat(5, 0).repeat(48, 1)[:8, :64]
    assert_bits_equal(jf.dequantize(jf.load(path.parent)["w"]), expected)
    path.with_name("config.json").write_text("{")
    with pytest.raises(ValueError, match=r"config\.json must be valid JSON"):
        jf.load(path.parent)


def test_scale_that_fits_both_axes_of_square_experts_is_not_joined(path):
    tensors = {"w": np.stack([FP8[:, :8]] * 2), "w_scale": make_scales(2, 8)}
    assert set(jf.load(write_arrays(path, tensors))) == set(tensors)


@pytest.mark.parametrize(
    ("name", "shape", "model_type", "scale_axes"),
    [
        ("dense.kernel", (8, 8), None, [1]),
        ("dense/kernel", (4, 8), None, [1]),
        ("query/kernel", (4, 4, 8), None, [1, 2]),
        ("attn.c_proj.weight", (8, 8), "gpt2", [1]),
        ("attn.c_proj.weight", (8, 8), "gpt_bigcode", [0]),
        ("experts.down_proj", (2, 8, 8), "llama4_text", [0, 2]),
        ("experts.down_proj", (2, 8, 8), "qwen3_moe", [0, 1]),
        ("conv.weight", (8, 8, 2, 2), None, [0]),
    ],
)
def test_scale_without_reduced_axes_runs_along_outputs(path, name, shape, model_type, scale_axes):
    codes, scales = np.resize(FP8, shape), make_scales(*(shape[axis] for axis in scale_axes))
    write_arrays(path, {name: codes, f"{name}_scale": scales})
    if model_type:
        path.with_name("config.json").write_text(json.dumps({"model_type": model_type}))
    axes = list(range(len(shape)))
    expected = np.float32(codes) * np.expand_dims(scales, [a for a in axes if a not in scale_axes])
    assert_bits_equal(jf.dequantize(jf.load(path)[name]), expected)


@pytest.mark.parametrize(
    ("name", "shape"), [("w", (8, 8)), ("attn.c_proj.weight", (8, 8)), ("dense.kernel", (8, 4, 8))]
)
def test_vector_that_fits_several_axes_is_not_joined(path, name, shape):
    tensors = {name: np.resize(FP8, shape), f"{name}_scale": make_scales(8)}
    assert set(jf.load(write_arrays(path, tensors))) == set(tensors)
