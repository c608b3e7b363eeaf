"""`pack`, and round trips through `inspect` and `unpack`."""

import json
import tracemalloc

import jax
import ml_dtypes
import numpy as np
import pytest
from flax import linen
from safetensors.numpy import load_file, save_file

import jfloat as jf
from tests import oracle
from tests.checkpoint.layout_examples import FP8, UNKNOWN_LAYOUTS, make_scales
from tests.checkpoint.raw_safetensors import read_raw, write_arrays
from tests.cli.helpers import assert_one_line_error, parse_table, run_command
from tests.oracle import TABLES, assert_bits_equal

X = np.random.default_rng(0).normal(size=(64, 96)).astype(np.float32)
MODEL = {"embed.weight": X, "up.weight": X * 3, "norm.weight": X[0], "ids": np.ones((2, 2), "i8")}


@pytest.fixture(autouse=True)
def _write_model(tmp_path):
    save_file(MODEL, tmp_path / "model.safetensors", {"licence": "mine"})


def get_rows_by_name(output):
    return {name: cells for name, *cells in parse_table(output)}


@pytest.mark.parametrize("layout", ["jfloat", "gpt-oss"])
def test_pack_inspect_unpack_round_trip(tmp_path, layout):
    report = get_rows_by_name(
        run_command(f"pack . packed --to mxfp4 --keep 'embed*' --layout {layout}")
    )
    expected = oracle.fake_quantize_mx(TABLES["e2m1"], X * 3)
    sqnr = 10 * np.log10(((X * 3) ** 2).sum() / ((expected - X * 3) ** 2).sum())
    assert report["up.weight"][:4] == ["3.3", "kB", "4.25", f"{sqnr:.1f}"]
    assert report["embed.weight"][-1] == report["norm.weight"][-1] == "kept"
    assert get_rows_by_name(run_command("inspect packed"))["up.weight"] == [
        "64x96",
        "mxfp4",
        "-1",
        "3.3",
        "kB",
        "4.25",
    ]

    assert "Unpacked 1 of 4" in run_command("unpack packed unpacked")
    tensors = load_file("unpacked")
    assert_bits_equal(tensors.pop("up.weight"), expected)
    copied = {name: x.tobytes() for name, x in MODEL.items() if name != "up.weight"}
    assert {name: x.tobytes() for name, x in tensors.items()} == copied
    assert read_raw(tmp_path / "unpacked")[1] == {"format": "pt", "licence": "mine"}


def test_e4m3_file_is_quarter_of_float32_size(tmp_path):
    save_file({"w": np.tile(X, (8, 8))}, "big")
    total = json.loads(run_command("pack big small --to e4m3 --json"))["total"]
    assert total["bytes"] == 64 * X.size + 4
    assert (tmp_path / "small").stat().st_size < 0.251 * (tmp_path / "big").stat().st_size


@pytest.mark.parametrize(
    ("option", "axes"), [("", [0, 1]), ("--axis first", [0, 0]), ("--axis 1", [1, 1])]
)
def test_contracted_axis_is_first_for_flax_kernel_and_otherwise_last(option, axes):
    key = jax.random.key(3)
    jf.save("flax", {"dense": {"kernel": X, "bias": X[0]}, "embedding": X, "key": key, "step": 5})
    run_command(f"pack flax packed --to mxfp4 --vectors {option}")
    run_command("unpack packed unpacked --dtype bf16")
    tree = jf.load("unpacked")
    for values, axis in zip((tree["dense"]["kernel"], tree["embedding"]), axes, strict=True):
        assert values.dtype == "bfloat16"
        assert_bits_equal(values, oracle.fake_quantize_mx(TABLES["e2m1"], X, axis))
    assert_bits_equal(tree["dense"]["bias"], oracle.fake_quantize_mx(TABLES["e2m1"], X[0]))
    assert (tree["key"], tree["step"]) == (key, 5)


def test_flax_attention_is_contracted_along_inputs_and_biases_are_kept():
    jf.save("flax", linen.MultiHeadDotProductAttention(4).init(jax.random.key(0), X[None]))
    tensors = json.loads(run_command("pack flax packed --to int8:channel --json"))["tensors"]
    axes = {tensor["name"].removeprefix("params/"): tensor["axis"] for tensor in tensors}
    assert [axes[name] for name in ("query/kernel", "out/kernel", "query/bias")] == [-3, -2, None]


def test_layout_conversion_does_not_requantize(tmp_path):
    run_command("pack . first --to nvfp4 --layout modelopt")
    run_command("pack first native --to nvfp4")
    run_command("pack native second --to nvfp4 --layout modelopt")
    assert read_raw(tmp_path / "first") == read_raw(tmp_path / "second")
    run_command("pack native other --to mxfp4")
    expected = oracle.fake_quantize_mx(TABLES["e2m1"], jf.dequantize(jf.load("first"))["up.weight"])
    assert_bits_equal(jf.dequantize(jf.load("other"))["up.weight"], expected)


def test_stochastic_noise_depends_on_seed_and_tensor_name():
    save_file({"a": X, "b": X}, "duplicates")
    for name, seed in (("first", 1), ("same_seed", 1), ("other_seed", 2)):
        run_command(f"pack duplicates {name} --to e2m1:tensor:stochastic --seed {seed}")
    first, same_seed, other_seed = map(load_file, ("first", "same_seed", "other_seed"))
    assert (first["a.codes"] == same_seed["a.codes"]).all()
    assert (first["a.codes"] != first["b.codes"]).any()
    assert (first["a.codes"] != other_seed["a.codes"]).any()


@pytest.mark.parametrize("layout_name", UNKNOWN_LAYOUTS)
def test_weight_in_unknown_layout_is_kept_whole_and_never_unpacked(tmp_path, layout_name):
    layer = {f"layer.{name}": x for name, x in UNKNOWN_LAYOUTS[layout_name].items()}
    expected = read_raw(write_arrays(tmp_path / "mixed", layer | {"up.weight": X}))[0]
    del expected["up.weight"]
    assert "Kept whole" in run_command("pack mixed packed --to e4m3 --vectors")
    run_command("pack packed repacked --to int8 --vectors")
    tensors = read_raw(tmp_path / "repacked")[0]
    assert {name: tensors.pop(name) for name in expected} == expected
    assert set(tensors) == {"up.weight.codes", "up.weight.tensor_scale"}
    for source in ("mixed", "packed"):
        assert_one_line_error(f"unpack {source} out", f"'{next(iter(layer))}'")


@pytest.mark.parametrize(
    "tensors",
    [
        {"w_q": FP8.view(np.int8), "w_s": make_scales(8)},
        {"w": FP8, "s": make_scales()},
        {"W_q": FP8.view(np.uint8), "scale": make_scales(16, 1), "zero": make_scales(16, 1)},
        {"weights.q": FP8, "scales.q": make_scales(8, 2)},
        {"a.key": FP8, "a.q": FP8, "b.key": make_scales(8, 2), "b.q": make_scales(8, 2)},
        {"layers.0.q.weight": FP8, "scales.layers.0.q": make_scales()},
        {"params.q.weight": FP8, "scales.q.weight": make_scales(8, 2)},
        {"attn.q.weight": FP8, "attn.q_scale": make_scales(8, 2)},
        {"weight": FP8, "weight_scale": make_scales(), "quant.zero": make_scales(8, 2)},
        {"q.weight": np.float16(FP8), "q.weight_scale_inv": make_scales(1, 1)},
    ],
    ids=" ".join,
)
def test_parts_outside_module_of_codes_are_kept_whole_and_never_unpacked(tmp_path, tensors):
    expected = read_raw(write_arrays(tmp_path / "mixed", tensors | {"up.weight": X}))[0]
    del expected["up.weight"]
    assert "Kept whole" in run_command("pack mixed packed --to nf4 --vectors")
    stored = read_raw(tmp_path / "packed")[0]
    assert {name: stored.get(name) for name in expected} == expected
    assert "up.weight.codes" in stored
    for source in ("mixed", "packed"):
        assert_one_line_error(f"unpack {source} out", "cannot unpack")


@pytest.mark.parametrize("name", ["expert_ids", "routing"])
def test_float_weights_beside_integer_matrix_are_quantized(tmp_path, name):
    tensors = {f"moe.{name}": np.ones((128, 96), np.int32), "moe.w1": X, "moe.w2": X}
    write_arrays(tmp_path / "moe", tensors)
    assert "2 of 3 tensors are quantized" in run_command("pack moe packed --to nf4")
    assert "Unpacked 2 of 3" in run_command("unpack packed unpacked")


def test_report_names_each_tensor_of_weight_that_is_kept_whole(tmp_path):
    write_arrays(tmp_path / "hqq", UNKNOWN_LAYOUTS["hqq"] | {"up.weight": X})
    assert "'W_q' with 'scale', 'zero'." in run_command("pack hqq packed --to nf4")


def test_modelopt_layout_has_blocks_along_inputs_of_fused_experts(tmp_path):
    shapes = {"experts.down_proj": (2, 16, 64), "experts.gate_up_proj": (2, 64, 32)}
    weights = {name: np.resize(X, shape) for name, shape in shapes.items()}
    save_file(weights, "experts")
    run_command("pack experts packed --to nvfp4 --layout modelopt")
    tensors = read_raw(tmp_path / "packed")[0]
    assert list(tensors["experts.gate_up_proj"][1]) == [2, 32, 32]
    assert list(tensors["experts.gate_up_proj_weight_scale"][1]) == [2, 4, 32]
    save_file({name: w.mT.copy() for name, w in weights.items()}, "transposed")
    run_command("pack transposed reference --to nvfp4 --axis last")
    for name, expected in jf.dequantize(jf.load("reference")).items():
        assert_bits_equal(jf.dequantize(jf.load("packed")[name]), expected.mT)


@pytest.mark.parametrize("fix", ["--keep '*c_proj*'", "--axis last", "--layout jfloat"])
def test_layout_error_for_conv1d_names_options_that_work(tmp_path, fix):
    save_file({"attn.c_proj.weight": X, "up.weight": X}, "model.safetensors")
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    command = "pack . out --to nvfp4 --layout modelopt"
    assert_one_line_error(command, "(jfloat pack --keep), or quantize its last axis (jfloat pack")
    assert "Wrote out" in run_command(f"{command} {fix}")


def test_codes_and_scales_in_nested_tree_are_kept_whole():
    scale = X[:, :2]
    jf.save(
        "nested",
        {"dense": {"kernel": X.astype(np.int8), "scale": scale, "step": scale}, "embedding": X},
    )
    run_command("pack nested packed --to e4m3")
    assert_bits_equal(jf.load("packed")["dense"]["step"], scale)
    assert_one_line_error("unpack packed out", "'dense/kernel' is quantized in a layout")


def test_integer_buffers_and_their_neighbours_are_ordinary_tensors(tmp_path):
    buffers = {
        "attn.bias": np.ones((1, 1, 64, 64), np.uint8),
        "attn.masked_bias": np.float32(-1e4),
        "window.position_index": np.ones((49, 49), np.int32),
        "gate.token_to_expert": np.ones((9600, 2), np.int32),
        "embeddings.position_ids": np.ones((1, 9600), np.int64),
    }
    names = ["window.table", "gate.weight", "embeddings.patches", "decoder.up_scale"]
    weights = dict.fromkeys(names, X) | {"window.table": X[:13, :3].copy()}
    write_arrays(tmp_path / "buffers", buffers | weights)
    tensors = json.loads(run_command("pack buffers packed --to e4m3 --json"))["tensors"]
    assert {tensor["name"] for tensor in tensors if tensor["axis"]} == set(names)
    assert "Unpacked 4 of 9" in run_command("unpack packed unpacked")


def test_scaled_fp8_is_requantized_from_its_values_and_loses_its_input_scale(tmp_path):
    codes, scale = X.astype(ml_dtypes.float8_e4m3fn), np.float32(1 / 64)
    write_arrays(
        tmp_path / "fp8", {"q.weight": codes, "q.weight_scale": scale, "q.input_scale": scale}
    )
    assert "'q.input_scale'" in run_command("pack fp8 packed --to mxfp4")
    (values,) = jf.dequantize(jf.load("packed")).values()
    assert_bits_equal(values, oracle.fake_quantize_mx(TABLES["e2m1"], np.float32(codes) / 64))


@pytest.mark.parametrize("shape", [(64, 64, 3, 3), (64, 64, 1, 1), (8, 64, 3), (8, 4, 4, 4)])
def test_pytorch_convolution_has_whole_blocks(shape):
    save_file({"layer.weight": np.resize(X, shape)}, "conv")
    total = json.loads(run_command("pack conv packed --to nf4 --json"))["total"]
    assert 8 * total["bytes"] / total["elements"] == 4.5
    assert "as packed" in run_command("pack packed repacked --to nf4")


@pytest.mark.parametrize(("channel_count", "axis"), [(32, 1), (3, None)])
def test_convolution_blocks_run_along_channels_or_whole_filter(channel_count, axis):
    w = np.resize(X, (8, channel_count, 3, 3)) * np.float32([1, 16, 256])
    save_file({"conv.weight": w}, "conv")
    run_command("pack conv packed --to mxfp4")
    rows = w if axis else w.reshape(8, -1)
    expected = oracle.fake_quantize_mx(TABLES["e2m1"], rows, 1).reshape(w.shape)
    params, x = jf.load("packed"), np.ones((1, channel_count, 3, 3), np.float32)
    assert_bits_equal(jf.dequantize(params)["conv.weight"], expected)
    layer = jf.transform(
        lambda params, x: jax.lax.conv(x, params["conv.weight"], (1, 1), "VALID"),
        jf.Recipe(weight="mxfp4"),
    )
    np.testing.assert_allclose(layer(params, x).ravel(), expected.sum((1, 2, 3)), rtol=1e-5)


def test_flax_convolution_with_few_channels_has_blocks_along_whole_filter():
    w = np.resize(X, (3, 3, 3, 8)) * np.float32([1, 16, 256])[:, None, None]
    jf.save("flax", {"Conv_0": {"kernel": w}})
    run_command("pack flax packed --to mxfp4")
    expected = oracle.fake_quantize_mx(TABLES["e2m1"], w.reshape(27, 8), 0).reshape(w.shape)
    assert_bits_equal(jf.dequantize(jf.load("packed"))["Conv_0"]["kernel"], expected)


@pytest.mark.parametrize(("name", "tile"), [("conv.weight", "1,4,3,2"), ("conv.kernel", "8,4,3,1")])
def test_c_header_of_convolution_has_its_shape_and_scale_for_each_filter(tmp_path, name, tile):
    save_file({name: np.resize(X, (8, 4, 3, 2))}, "conv")
    run_command("pack conv conv.h --to int8:channel --layout c")
    header = "".join((tmp_path / "conv.h").read_text().split())
    assert "_shape[]={8,4,3,2,}" in header
    assert f"_tile[]={{{tile},}}" in header


@pytest.mark.parametrize(
    ("shapes", "model_type", "expected_axis"),
    [
        ({"attn.c_proj.weight": (32, 32)}, "gpt2", -2),
        ({"attn.c_proj.weight": (32, 32)}, "gpt_bigcode", -1),
        ({"wte.weight": (32, 32)}, "gpt2", -1),
        ({"a.c_proj.weight": (32, 32), "c_fc.weight": (32, 64), "c_fc.bias": (64,)}, None, -2),
        ({"a.c_proj.weight": (32, 32), "c_fc.weight": (64, 32), "c_fc.bias": (64,)}, "gpt2", -1),
        ({"experts.down_proj": (2, 32, 32), "experts.gate_up_proj": (2, 32, 64)}, None, -2),
        ({"experts.down_proj": (2, 32, 32), "experts.gate_up_proj": (2, 64, 32)}, None, -1),
        ({"experts.up_proj": (2, 32, 64)}, "ergo", -2),
        ({"moe.input_linear.weight": (2, 32, 32)}, None, -1),
        ({"up.weight": (32, 64, 2, 2), "up.bias": (64,)}, None, -4),
        ({"deconv1.weight": (32, 32, 2, 2)}, None, -4),
    ],
)
def test_contracted_axis_follows_shapes_and_config(tmp_path, shapes, model_type, expected_axis):
    save_file({name: np.resize(X, shape) for name, shape in shapes.items()}, "model.safetensors")
    if model_type:
        config = {"model_type": "encoder-decoder", "decoder": {"model_type": model_type}}
        (tmp_path / "config.json").write_text(json.dumps(config))
    run_command("pack . packed --to mxfp4")
    assert jf.load("packed")[next(iter(shapes))].axis == expected_axis


def test_layout_of_model_directory_quantizes_only_linear_layers(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    tensors = json.loads(run_command("pack . out --to nvfp4 --layout modelopt --json"))["tensors"]
    assert [tensor["name"] for tensor in tensors if tensor["axis"]] == ["up.weight"]


def test_gpt_oss_layout_rejects_experts_that_transformers_would_transpose():
    shapes = {"experts.down_proj": (2, 32, 32), "experts.gate_up_proj": (2, 64, 32)}
    save_file({name: np.resize(X, shape) for name, shape in shapes.items()}, "experts")
    assert_one_line_error("pack experts out --to mxfp4 --layout gpt-oss", "[experts, in, out]")


def test_control_characters_in_tensor_names_are_escaped():
    save_file({"[red]a\x1b[2J\n:smile:": X}, "escapes")
    for command in ("pack escapes out --to e4m3 --layout raw", "inspect escapes"):
        assert r"[red]a\x1b[2J\n:smile:" in run_command(command)
    assert (
        json.loads(run_command("inspect escapes --json"))["tensors"][0]["name"]
        == "[red]a\x1b[2J\n:smile:"
    )


def test_peak_memory_follows_largest_tensor():
    big = np.tile(X, (8, 8))
    save_file({str(i): big for i in range(40)}, "big")
    for command in ("pack big small --to e4m3", "unpack small unpacked"):
        run_command(command)  # The first run also allocates memory to compile.
        tracemalloc.start()
        run_command(command)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 4 * big.nbytes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model.safetensors out --to mxpf4", "did you mean mxfp4"),
        (". text --to e4m3", "part of the input"),
        ("missing out --to e4m3", "missing: no such file"),
        (". no/out --to e4m3", "directory does not exist"),
        (". model.safetensors --to e4m3", "part of the input"),
        ("model.safetensors out --to e4m3 --keep embed", "matches no tensor"),
        ("model.safetensors out --to e4m3 --keep '*'", "nothing to quantize"),
        ("model.safetensors out --to e4m3 --axis 2", "must be from -2 to 1"),
        ("model.safetensors out --to e4m3 --axis rows", "first, last or an integer"),
        ("model.safetensors out --to e4m3 --layout gguf", "unknown layout"),
        ("model.safetensors out --to e4m3 --layout deepseek", "stores e4m3:block128x128"),
        ("model.safetensors out --to uint4:block32", "has negative values"),
        ("model.safetensors out --to 'codebook[-0.1 0 0.5 1]:tensor'", "has negative values"),
        ("mask out --to e4m3", "'mask' has NaN or Inf"),
    ],
)
def test_invalid_arguments_print_one_line_and_change_no_file(tmp_path, arguments, message):
    save_file({"a": X, "mask": X - np.inf}, "mask")
    for name in ("out", "text"):
        (tmp_path / name).write_text("previous contents")
    assert_one_line_error(f"pack {arguments}", message)
