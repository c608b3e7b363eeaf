"""transformers reads what `pack` and `unpack` write, and shows which axes are the inputs."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import jfloat as jf
from tests import oracle
from tests.cli.helpers import run_command
from tests.oracle import TABLES, assert_bits_equal

# scripts/test installs these, except in the environment for an older JAX.
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


def save_model(model_type, **sizes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, vocab_size=64, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_()
    model.save_pretrained("model")
    return model


def get_arrays(model):
    return {name: parameter.detach().numpy() for name, parameter in model.named_parameters()}


def load_arrays(file_name, **options):
    """Return the parameters that transformers loads from a file, with the model's config."""
    directory = Path(shutil.copytree("model", f"{file_name}-model"))
    shutil.copy(file_name, directory / "model.safetensors")
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        directory, dtype=torch.float32, output_loading_info=True, **options
    )
    assert not any(report.values())
    return get_arrays(model)


def assert_same_arrays(actual, expected):
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(actual[name], values, name)


def test_gpt2_blocks_run_along_inputs_of_each_conv1d():
    model = save_model("gpt2", n_embd=32, n_layer=1, n_head=2, n_positions=8)
    expected = get_arrays(model)
    for name, module in model.transformer.named_modules(prefix="transformer"):
        if (weight := expected.get(f"{name}.weight")) is not None and weight.ndim == 2:
            axis = 0 if isinstance(module, transformers.pytorch_utils.Conv1D) else 1
            expected[f"{name}.weight"] = oracle.fake_quantize_mx(TABLES["e2m1"], weight, axis)
    run_command("pack model packed --to mxfp4")
    run_command("unpack packed unpacked")
    assert_same_arrays(load_arrays("unpacked"), expected)


def test_gpt_oss_experts_match_transformers_through_every_conversion():
    # As in the released models, `down_proj` is square, so its shape cannot show a transposition.
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_experts_per_tok": 1}
    expected = get_arrays(save_model("gpt_oss", num_local_experts=2, **sizes, **heads))
    for name, weight in expected.items():
        if weight.ndim == 3:
            expected[name] = oracle.fake_quantize_mx(TABLES["e2m1"], weight, 1)

    run_command("pack model blocks --to mxfp4 --layout gpt-oss")
    config = transformers.AutoConfig.from_pretrained("model")
    config.quantization_config = {"quant_method": "mxfp4", "dequantize": True}
    assert_same_arrays(load_arrays("blocks", config=config), expected)

    run_command("pack blocks native --to mxfp4 --keep '*.weight'")
    run_command("pack native blocks-again --to mxfp4 --layout gpt-oss")
    assert_same_arrays(load_file("blocks-again"), load_file("blocks"))
    jf.save("saved", jf.load("blocks"))
    for source in ("blocks", "native", "saved"):
        run_command(f"unpack {source} unpacked")
        for name, values in load_file("unpacked").items():
            assert_bits_equal(values, expected[name])
    assert_same_arrays(load_arrays("unpacked"), expected)
