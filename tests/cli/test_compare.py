import json
import math

import pytest

from jfloat.cli import compare
from jfloat.lm import LlamaConfig, Run, Settings, Trainer
from tests.cli.helpers import (
    assert_one_line_error,
    assert_plot_has_data,
    fail_plot_write,
    invoke,
    run_command,
)
from tests.lm.reference import compute_reference_loss, write_model

TEXT = "A naïve café sells coffee at half price.\n" * 40


@pytest.fixture
def stub_losses(monkeypatch):
    """Replace training by a stub that returns the validation losses in this list, in order."""
    losses = []

    def run_stub(self, seed, on_step):
        loss = losses.pop(0)
        return Run(seed, loss, 10.0 + seed, [5.0, 4.0] if loss else [5.0])

    monkeypatch.setattr(Trainer, "run", run_stub)
    return losses


def test_json_option_prints_only_json(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    result = invoke("compare AF8 --text text.txt --steps 8 --json --out a/b")
    assert (result.exit_code, result.stderr) == (0, "")
    runs = json.loads(result.stdout)["runs"]
    assert [(run["recipe"], run["seed"], run["steps"]) for run in runs] == [
        ("af8", 0, 8),
        ("af8", 1, 8),
    ]
    for run in runs:
        assert 0 < run["validation_loss"] < math.log(256) - 0.5
        assert run["step_ms"] > 0
    saved = json.loads((tmp_path / "a/b/runs.json").read_text())["runs"]
    assert [len(run.pop("train_losses")) for run in saved] == [8, 8]
    assert saved == runs
    assert_plot_has_data("a/b/loss.png")


def test_table_has_row_for_each_default_recipe(tmp_path, stub_losses):
    stub_losses += [2.0, 2.2, 2.1, 2.31, None, 3.3, None, None]
    result = invoke("compare")
    assert [line.split() for line in result.stdout.splitlines()[3:7]] == [
        ["fp32", "2.1000", "-", "0.1414", "10.5"],
        ["fp8", "2.2050", "+5.00%", "0.1485", "10.5"],
        ["mxfp4", "3.3000", "(1", "of", "2", "diverged)", "+50.00%", "-", "10.5"],
        ["af8", "diverged", "-", "-", "10.5"],
    ]
    assert "mxfp4, seed 0: diverged" in result.stderr
    assert result.exit_code == 0
    (plot,) = tmp_path.glob("jfloat-results/*/loss.png")
    assert str(plot.parent.relative_to(tmp_path)) in result.stdout


def test_table_always_includes_fp32_baseline(stub_losses):
    stub_losses += [2.0, 1.9]
    rows = run_command("compare e3m2 E3M2 --seeds 1").splitlines()[3:5]
    assert [row.split()[:3] for row in rows] == [
        ["fp32", "2.0000", "-"],
        ["e3m2", "1.9000", "-5.00%"],
    ]


def test_diverged_run_has_null_loss_and_does_not_stop_others(stub_losses):
    stub_losses += [None, 2.0]
    runs = json.loads(run_command("compare fp8 bf16 --seeds 1 --json"))["runs"]
    assert [(run["validation_loss"], run["diverged"]) for run in runs] == [
        (None, True),
        (2.0, False),
    ]


def test_options_apply_to_named_recipes_and_not_to_baseline(stub_losses):
    stub_losses += [2.0, 2.2]
    result = invoke("compare fp32 --seeds 1 --params BF16 --loss-scale 4096")
    assert [" ".join(line.split()) for line in result.stdout.splitlines()[3:5]] == [
        "fp32 2.0000 - - 10.0",
        "fp32, params bf16, loss scale 4096 2.2000 +10.00% - 10.0",
    ]


def test_diagnosis_is_printed_plotted_and_saved(tmp_path, monkeypatch):
    model = LlamaConfig(hidden_size=16, intermediate_size=16, num_hidden_layers=1)
    monkeypatch.setattr(compare, "_PRETRAINING_DEFAULTS", Settings(2, model, validation_batches=1))
    result = invoke("compare e4m3:unscaled --seeds 1 --diagnose --out .")
    baseline, run = json.loads((tmp_path / "runs.json").read_text())["runs"]
    worst = run["diagnosis"][0]
    assert worst["operand"].endswith("gradient")
    assert worst["underflow"] > 0.9
    name, operand = result.stdout.split("amax")[1].split()[1:3]
    assert (f"{name}/kernel", operand) == (worst["name"], worst["operand"])
    assert "diagnosis" not in baseline
    for plot in ("sqnr", "histogram"):
        assert_plot_has_data(f"e4m3-unscaled-{plot}.png")


def test_from_option_starts_every_run_from_model_weights(tmp_path):
    write_model(tmp_path / "model")
    (tmp_path / "text.txt").write_text("c " * 600)
    options = "--text text.txt --steps 20 --context 3 --learning-rate 0.05 --out ."
    output = run_command(f"compare fp32 --from model {options}")
    runs = json.loads((tmp_path / "runs.json").read_text())["runs"]
    initial_loss = compute_reference_loss([2] * 4)
    assert [run["train_losses"][0] for run in runs] == pytest.approx([initial_loss] * 2, rel=1e-4)
    assert all(run["validation_loss"] < initial_loss / 2 for run in runs)
    _, rest = output.split("Nats per token after step 20. The model before fine-tuning gets")
    assert float(rest[:7]) == pytest.approx(initial_loss, abs=1e-3)


@pytest.mark.parametrize(("name", "nearest"), [("mxpf4", "mxfp4"), ("bf61", "bf16")])
def test_misspelt_recipe_prints_nearest_name(name, nearest):
    assert_one_line_error(f"compare fp8 {name}", nearest)


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--params", "bf61", "bf16"),
        ("--moments", "e4m3:delayed", "earlier steps"),
        ("--moments", "e4m3:unscaled", "must follow the moments"),
        ("--params", "uint8", "needs a zero point"),
        ("--accumulator", "h10", "h100"),
        ("--accumulator", "aether", "fp32 cannot use --accumulator aether"),
        ("--loss-scale", "0", "dynamic or a number"),
        ("--loss-scale", "nan", "dynamic or a number"),
        ("--learning-rate", "nan", "above 0"),
        ("--context", "200", "validation set has 139 tokens"),
        ("--from", "./missing", "no such directory"),
        ("--from", "model --context 65", "at most 64"),
    ],
)
def test_invalid_option_prints_one_line_before_training(
    tmp_path, stub_losses, option, value, message
):
    write_model(tmp_path / "model")
    (tmp_path / "text.txt").write_text("c " * 700)
    assert_one_line_error(f"compare --text text.txt {option} {value}", message)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no such file"),
        (b"", "empty"),
        (b" \r\n", "empty"),
        (b"Too little.", "too short: 11 bytes"),
        (TEXT.encode("cp1252"), "not UTF-8 (byte 0xef)"),
        (TEXT.encode("utf-16"), "not UTF-8"),
        (("plain " * 200).encode("utf-16-le"), "UTF-16"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_text_prints_one_line(tmp_path, content, message):
    if content is not None:
        (tmp_path / "text.txt").write_bytes(content)
    assert_one_line_error("compare --text text.txt", message)


def test_unwritable_output_directory_prints_one_line_before_training(tmp_path, stub_losses):
    (tmp_path / "file").write_text("previous contents")
    assert_one_line_error("compare --out file", "cannot write to 'file'")


def test_failed_plot_write_keeps_all_previous_results(tmp_path, monkeypatch, stub_losses):
    expected = dict.fromkeys(["loss.png", "runs.json"], "previous contents")
    for name, text in expected.items():
        (tmp_path / name).write_text(text)
    stub_losses.append(2.0)
    fail_plot_write(monkeypatch)
    result = invoke("compare fp32 --seeds 1 --out .")
    assert result.exit_code == 1
    assert "no space left" in result.stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == expected
