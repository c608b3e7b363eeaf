"""Other libraries' files: ones that they wrote, and minimal ones built from their definitions."""

import json
from typing import NamedTuple

import jax
import numpy as np
import pytest

import jfloat as jf
from tests.checkpoint.layout_examples import SCALED_LAYOUTS
from tests.checkpoint.raw_safetensors import read_raw, write_arrays, write_raw
from tests.oracle import assert_bits_equal

NF4 = jf.as_format("nf4").values()
E2M1_PAIRS = bytes([0x21, 0xF7] * 8)  # 0.5, 1, 6, -6
ROW = np.float32([0.5, 1, 6, -6] * 8)


class Example(NamedTuple):
    tensors: dict
    values: object


EXAMPLES = {
    "gpt-oss": Example(
        {"w_blocks": ("U8", [1, 1, 16], E2M1_PAIRS), "w_scales": ("U8", [1, 1], b"\x7e")},
        ROW[None] / 2,
    ),
    "modelopt": Example(
        {
            "w": ("U8", [1, 16], E2M1_PAIRS),
            "w_scale": ("F8_E4M3", [1, 2], b"\x38\x44"),
            "w_scale_2": ("F32", [], np.float32(0.25)),
        },
        ROW[None] * np.repeat([1, 3], 16) / 4,
    ),
    "deepseek": Example(
        {
            "w": ("F8_E4M3", [1, 130], b"\xc4" * 130),
            "w_scale_inv": ("F32", [1, 2], np.float32([2, 5])),
        },
        [[-6] * 128 + [-15] * 2],
    ),
}


def make_nf4_tensors(shape=(2, 3), **state_overrides):
    state = json.dumps(
        {"blocksize": 4, "shape": shape, "dtype": "bfloat16"} | state_overrides
    ).encode()
    return {
        "w": ("U8", [3, 1], bytes([0x0F, 0x78, 0xF0])),
        "w.absmax": ("F32", [2], np.float32([2, 3])),
        "w.quant_map": ("F32", [16], NF4),
        "w.quant_state.bitsandbytes__nf4": ("U8", [len(state)], state),
    }


@pytest.mark.parametrize("name", [*EXAMPLES, "bitsandbytes-nf4", "bitsandbytes-nf4-nested"])
def test_recorded_checkpoint_loads_and_exports_byte_for_byte(peers, path, name):
    (source,) = peers.glob(f"{name}.safetensors" if "-nf4" in name else f"{name}*.safetensors")
    tree, expected = jf.load(source), np.load(source.with_suffix(".expected.npz"))
    assert set(tree) == set(expected)
    assert sum(isinstance(leaf, jf.QuantizedArray) for leaf in tree.values()) == 2
    jf.save(path, tree)
    for key, values in jf.dequantize(tree := jf.load(path)).items():
        np.testing.assert_array_equal(np.float32(values), expected[key])
    if name in EXAMPLES:
        jf.export(path, tree, name)
        assert path.read_bytes() == source.read_bytes()


@pytest.mark.parametrize("layout", EXAMPLES)
def test_load_and_export_match_layout_definition(path, layout):
    tensors, expected = EXAMPLES[layout]
    original = read_raw(write_raw(path, tensors | {"input_scale": ("F32", [], np.float32(9))}))[0]
    tree = jf.load(path)
    assert list(tree) == ["input_scale", "w"]
    assert_bits_equal(jf.dequantize(tree["w"]), expected)
    jf.export(path, tree, layout)
    assert read_raw(path) == (original, {"format": "pt"})


@pytest.mark.parametrize(
    ("layout", "quantizer", "axis"),
    [
        ("gpt-oss", "e2m1:mx32,rceil", -1),
        ("modelopt", "nvfp4", -1),
        ("deepseek", "e4m3:block128x128", 1),
        ("deepseek", "e4m3:block128x128,bf16", 2),
        ("deepseek", "e4m3:mx128x128", 2),
    ],
)
def test_export_joins_paths_with_dots(path, layout, quantizer, axis):
    x = np.random.default_rng(0).normal(size=(2, 130, 160)).astype(np.float32)
    packed = jf.quantize(x, quantizer, axis=axis)
    jf.export(path, {"mlp": [{"up_weight": packed}], "step": 3}, layout)
    tree = jf.load(path)
    loaded = jf.dequantize(tree["mlp.0.up_weight"])
    assert np.isfinite(loaded).all()
    assert_bits_equal(loaded, jf.dequantize(packed))
    assert ("mlp.0.up_weight.blocks" in read_raw(path)[0]) == (layout == "gpt-oss")
    assert jf.load(path, like={"mlp": [{"up_weight": packed}], "step": 0})["step"] == 3


def test_bitsandbytes_blocks_cross_rows_and_start_in_high_nibble(path):
    weight = jf.load(write_raw(path, make_nf4_tensors()))["w"]
    assert_bits_equal(jf.dequantize(weight), [[-2, 2, 0], [2 * NF4[8], 3, -3]])
    assert weight.nbytes == 11


def test_bitsandbytes_nested_scales_are_expanded(path):
    nested = make_nf4_tensors(nested_offset=0.5, nested_blocksize=1) | {
        "w.absmax": ("U8", [2], bytes([4, 1])),
        "w.nested_quant_map": ("F32", [256], np.arange(256, dtype="f4")),
        "w.nested_absmax": ("F32", [2], np.float32([2, 10])),
    }
    assert jf.load(write_raw(path, nested))["w"].scales.tolist() == [8.5, 10.5]


def test_tensors_outside_known_layouts_load_unchanged(path):
    tensors = {
        "fp8": ("F8_E4M3", [1], b"\x44"),
        "fp4": ("F4", [1, 32], E2M1_PAIRS),
        "layer": ("F32", [], np.float32(1)),
        "layer_scale_2": ("F32", [], np.float32(4)),
        "res_blocks": ("I8", [], b"\5"),
    }
    tree = jf.dequantize(jf.load(write_raw(path, tensors)))
    assert_bits_equal(tree.pop("fp4"), ROW[None])
    assert [array.item() for array in tree.values()] == [3, 1, 4, 5]


def omit_tensor(tensors, name):
    return {key: tensor for key, tensor in tensors.items() if key != name}


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (omit_tensor(EXAMPLES["gpt-oss"].tensors, "w_scales"), "'w_scales' is missing"),
        (omit_tensor(EXAMPLES["modelopt"].tensors, "w_scale"), "'w_scale' is missing"),
        (EXAMPLES["gpt-oss"].tensors | {"w_scales": ("U8", [1, 2], b"ab")}, r"got uint8 \[1, 2\]"),
        (EXAMPLES["gpt-oss"].tensors | {"w": ("F32", [], bytes(4))}, "two tensors named 'w'"),
        (
            EXAMPLES["deepseek"].tensors | {"w_scale_inv": ("F32", [1, 3], bytes(12))},
            r"each tile of its codes, .* got float32 \[1, 3\]",
        ),
        (omit_tensor(make_nf4_tensors(), "w.absmax"), "'w.absmax' is missing"),
        (make_nf4_tensors(shape=[10**6, 10**6]), "4 bits for each element"),
        (make_nf4_tensors(blocksize=0), "quant_state of 'w'"),
        (make_nf4_tensors() | {"w.quant_map": ("F32", [16], -NF4)}, "NF4 is the only"),
        ({"w": ("F6_E2M3", [4], b"abc")}, "cannot read tensor 'w'"),
    ],
)
def test_incomplete_or_inconsistent_weight_raises(path, tensors, message):
    with pytest.raises(ValueError, match=message):
        jf.load(write_raw(path, tensors))


@pytest.mark.parametrize(
    ("make_leaf", "message"),
    [
        (lambda: jf.quantize(ROW, "mxfp4"), "stores nvfp4; 'w' is mxfp4"),
        (lambda: jf.quantize(np.ones((16, 16)), "nvfp4", axis=0), "transpose it before"),
        (lambda: jf.quantize(ROW[:20], "nvfp4"), "multiple of 16"),
        (lambda: jax.vmap(lambda x: jf.quantize(x, "nvfp4"))(ROW.reshape(2, 16)), "vmap"),
        (lambda: jax.random.key(0), "only arrays"),
    ],
)
def test_export_of_unsupported_leaf_raises(path, make_leaf, message):
    with pytest.raises(ValueError, match=message):
        jf.export(path, {"w": make_leaf()}, "modelopt")
    assert not path.exists()


def test_export_with_duplicate_tensor_name_raises(path):
    with pytest.raises(ValueError, match="duplicate tensor name 'w_scale'"):
        jf.export(path, {"w": jf.quantize(ROW, "nvfp4"), "w_scale": ROW}, "modelopt")


def test_export_of_experts_with_blocks_along_outputs_raises(path):
    shapes = {"gate_up_proj": (2, 32, 128), "down_proj": (2, 64, 32)}
    tree = {name: jf.quantize(np.ones(shape), "mxfp4") for name, shape in shapes.items()}
    with pytest.raises(ValueError, match="inputs, which are axis -2 of 'gate_up_proj'"):
        jf.export(path, tree, "gpt-oss")


def test_exported_weight_with_other_tensors_in_its_layer_loads(path):
    jf.export(path, {"layer": {"weight": jf.quantize(ROW[None], "nvfp4"), "gain": ROW}}, "modelopt")
    np.testing.assert_allclose(jf.dequantize(jf.load(path))["layer.weight"], ROW[None], rtol=1e-6)


@pytest.mark.parametrize("tensor_scale", [np.float32(0.5), np.float32([0.5, 3])])
def test_fused_nvfp4_experts_export_byte_for_byte(path, tensor_scale):
    tensors = SCALED_LAYOUTS["llama-4 experts"][0] | {"down_proj_weight_scale_2": tensor_scale}
    expected = read_raw(write_arrays(path, tensors))[0]
    jf.export(path, jf.load(path), "modelopt")
    assert read_raw(path)[0] == expected
