"""`unpack` of other libraries' files. test_pack.py checks round trips through `pack`."""

from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import jfloat as jf
from tests.checkpoint.layout_examples import FP8, SCALED_LAYOUTS, UNKNOWN_LAYOUTS, make_scales
from tests.checkpoint.raw_safetensors import read_raw, write_arrays
from tests.cli.helpers import assert_one_line_error, run_command
from tests.oracle import assert_bits_equal


@pytest.mark.parametrize(
    ("dtype", "message"), [("float16", "overflows float16"), ("int8", "unknown --dtype")]
)
def test_invalid_dtype_prints_one_line_and_keeps_output_file(dtype, message):
    jf.save("large", jf.quantize(1e6, "e4m3"))
    Path("out").write_text("previous contents")
    assert_one_line_error(f"unpack large out --dtype {dtype}", message)


def write_layer(tensors, other_tensors=None, file_name="model.safetensors"):
    layer = {f"attn.k_proj.{name}": x for name, x in tensors.items()}
    return write_arrays(Path(file_name), layer | (other_tensors or {}))


def test_weights_are_scaled_and_activation_scales_are_dropped():
    tensors, expected = SCALED_LAYOUTS["fp8 scalar"]
    scale = np.float32(3)
    others = {"attn.k_scale": scale, "attn.v_scale": scale, "norm.input_scale": scale}
    write_layer(tensors | {"input_scale": scale, "bias": expected[0]}, others)
    assert "'attn.k_proj.input_scale' and 2 more" in run_command("unpack . out")
    unpacked = load_file("out")
    assert set(unpacked) == {"attn.k_proj.weight", "attn.k_proj.bias", "norm.input_scale"}
    assert_bits_equal(unpacked["attn.k_proj.weight"], expected)


@pytest.mark.parametrize("is_packed_first", [False, True])
def test_pre_quant_scale_is_folded_into_weight(is_packed_first):
    tensors, weight = SCALED_LAYOUTS["nvfp4"]
    scale = make_scales(weight.shape[1], dtype=np.float16)
    write_layer(tensors | {"pre_quant_scale": scale, "input_scale": np.float32(3)})
    if is_packed_first:
        run_command("pack . packed --to nvfp4 --vectors")
    run_command(f"unpack {'packed' if is_packed_first else '.'} out")
    (unpacked,) = load_file("out").values()
    # Each row of the identity is an input, which the quantized layer scales first.
    assert_bits_equal(unpacked.T + 0, np.diag(np.float32(scale)) @ weight.T + 0)


@pytest.mark.parametrize(
    ("tensors", "file_name", "message"),
    [
        ({"weight": FP8}, "model-00001-of-00002.safetensors", "but no scale"),
        ({"scales": make_scales(4, 4)}, "model-00002-of-00002.safetensors", "there are no codes"),
        ({"weight": FP8.view(np.int8)}, "file", "but no scale"),
        ({"weight": np.float16(FP8), "weight_scale": make_scales()}, "file", "there are no codes"),
        (SCALED_LAYOUTS["nvfp4"][0] | {"pre_quant_scale": make_scales(3)}, "file", "each input"),
    ],
)
def test_incomplete_weight_prints_one_line(tensors, file_name, message):
    write_layer(tensors, file_name=file_name)
    assert_one_line_error(f"unpack {file_name} out", message)


def test_fp8_without_scale_is_copied_unless_config_says_it_is_quantized():
    expected = read_raw(write_layer({"weight": FP8, "bias": FP8[0]}))[0]
    run_command("unpack . out")
    assert read_raw(Path("out"))[0] == expected
    Path("config.json").write_text('{"quantization_config": {"quant_method": "fp8"}}')
    assert_one_line_error("unpack . other", "but no scale")


def test_keep_option_copies_tensors_as_stored():
    expected = read_raw(write_layer(UNKNOWN_LAYOUTS["hqq"]))[0]
    run_command("unpack . out --keep '*k_proj*'")
    assert read_raw(Path("out"))[0] == expected


@pytest.mark.parametrize("scale_name", ["pre_quant_scale", "input_quantizer._pre_quant_scale"])
@pytest.mark.parametrize(
    ("weight_name", "input_axis"), [("q.weight", 1), ("c_proj.weight", 0), ("dense.kernel", 0)]
)
def test_pre_quant_scale_is_folded_along_inputs(scale_name, weight_name, input_axis):
    module, scale = weight_name.split(".")[0], make_scales(8)
    tensors = {weight_name: FP8[:, :8], f"{weight_name}_scale": np.float32(2)}
    tensors |= {f"{module}.{scale_name}": scale, f"{module}.input_quantizer._amax": np.float32(3)}
    write_arrays(Path("model.safetensors"), tensors)
    Path("config.json").write_text('{"model_type": "gpt2"}')
    run_command("unpack . out")
    (unpacked,) = load_file("out").values()
    assert_bits_equal(unpacked, 2 * np.float32(FP8[:, :8]) * np.expand_dims(scale, 1 - input_axis))


def test_adapter_in_submodule_is_separate_layer():
    tensors, expected = SCALED_LAYOUTS["fp8 scalar"]
    write_layer(tensors | {"lora_A.weight": make_scales(2, 64)})
    run_command("unpack . out")
    assert_bits_equal(load_file("out")["attn.k_proj.weight"], expected)


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(
    "arrays",
    [
        {"tokens": np.ones((8, 64), np.int32), "weights": make_scales(8)},
        {"keys": np.ones((4, 2), np.uint32), "count": make_scales(4)},
        {"observations": np.ones((8, 64), np.uint8), "rewards": make_scales(8)},
        {"mask": np.ones((8, 64), np.int8), "loss_scale": make_scales()},
        {"activations": FP8, "loss": make_scales()},
        {"weight": make_scales(8, 8), "weight_scale": make_scales(8)},
    ],
    ids=" ".join,
)
def test_ordinary_arrays_of_saved_tree_are_copied(arrays, is_nested):
    tree = {"state": arrays} if is_nested else arrays
    values = np.float32([[0.5, 1, 6, -6] * 8])
    jf.save("saved", tree | {"packed": jf.quantize(values, "mxfp4")})
    run_command("unpack saved out")
    unpacked = jf.load("out")
    assert_bits_equal(unpacked.pop("packed"), values)
    actual, expected = (jax.tree.map(lambda x: x.tobytes(), item) for item in (unpacked, tree))
    assert actual == expected


def test_saved_weight_with_named_scales_is_refused():
    jf.save("saved", UNKNOWN_LAYOUTS["hqq"])
    assert_one_line_error("unpack saved out", "'W_q' is quantized in a layout")
