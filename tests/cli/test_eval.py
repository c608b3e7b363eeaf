import json

import numpy as np
import pytest

from tests.cli.helpers import assert_one_line_error, invoke, run_command
from tests.lm.reference import LETTERS, compute_reference_loss, write_model

TOKENS = np.random.default_rng(0).integers(0, 10, 700)
PERPLEXITY = np.exp(compute_reference_loss(TOKENS[:12]))


@pytest.fixture(autouse=True)
def _write_model_and_text(tmp_path):
    write_model(tmp_path / "model")
    (tmp_path / "text.txt").write_text("\n".join(LETTERS[token] for token in TOKENS))


def test_json_option_prints_only_json():
    result = invoke("eval model FP32 af8 --text text.txt --tokens 12 --json")
    assert (result.exit_code, result.stderr) == (0, "")
    fp32, af8 = json.loads(result.stdout)["runs"]
    assert fp32["perplexity"] == pytest.approx(PERPLEXITY, rel=1e-4)
    assert 1 < af8.pop("perplexity") != fp32["perplexity"]
    assert af8.pop("kl_divergence") > 0
    assert af8.pop("top1_agreement") > 0
    assert af8 == {
        "recipe": "af8",
        "bits_per_weight": 8,
        "unquantized_perplexity": fp32["perplexity"],
        "weight": "af8:unscaled",
        "activation": "af8:unscaled",
        "tokens": 12,
        "context": 12,
        "weights_only": False,
        "rules": [],
        "accumulator": None,
        "seed": 0,
    }


def test_table_is_followed_by_legend_and_diagnosis():
    options = "--text text.txt --tokens 12 --weights-only --rule '*mlp* = NONE' --diagnose"
    lines = [line.split() for line in run_command(f"eval model af8 {options}").splitlines()]
    assert float(lines[3][1]) == pytest.approx(PERPLEXITY, rel=1e-4)
    assert (lines[4][0], lines[4][-1]) == ("af8", "24.00")  # A third has 8 bits, and the rest 32.
    assert "Quantized: the weights of the layers' projections." in map(" ".join, lines)
    diagnosis_rows = [line for line in lines if line and line[0].startswith("layers/")]
    operands = [(name.split("/")[1], operand) for name, operand, *_ in diagnosis_rows]
    assert operands == [("self_attn", "weight")] * 6


def test_recipe_of_rule_may_contain_equals_sign():
    recipe, options = "int8:tensor,amax=3", "--text text.txt --tokens 12 --json"
    # Both commands give the MLPs `recipe`, and attention's projections af8.
    actual, expected = (
        json.loads(run_command(f"eval model {arguments} {options}"))["runs"][0]["perplexity"]
        for arguments in (f"af8 --rule '*mlp*={recipe}'", f"{recipe} --rule '*self_attn*=af8'")
    )
    assert actual == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model mxpf4", "mxfp4"),
        ("model uint4:block32,fp16", "an unsigned format, here from 0 to 15, needs a zero point"),
        ("model fp8 --rule '*mlp*=uint8'", "needs a zero point"),
        ("./missing fp8", "no such directory"),
        ("text.txt fp8", "it is a file"),
        (". fp8", "no config.json"),
        ("model fp8 --rule fp8", "GLOB=RECIPE"),
        ("model fp8 --rule a=fp8 --rule a=none", "two rules"),
        ("model fp8 --rule '*dwon*=none'", "matches no matmul"),
        ("model fp8 --context 65", "at most 64"),
        ("model fp8 --weights-only --accumulator h100", "without a quantizer is fp32"),
    ],
)
def test_invalid_arguments_print_one_line(arguments, message):
    assert_one_line_error(f"eval {arguments} --text text.txt", message)
