"""Each experiment's quick run, and the harness that they share."""

import ast
import importlib
import json
import math
import os
import runpy
import signal
import sys
from pathlib import Path

import pytest

import jfloat as jf
from tests.cli.helpers import assert_plot_has_data, fail_plot_write
from tests.lm.reference import CONFIG, make_random_tensors, write_model

EXPERIMENT_DIRECTORY = Path(__file__).parent.parent / "experiments"


@pytest.fixture
def run_experiment(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXPERIMENT_DIRECTORY)

    def run_quick(name, *options):
        """Run an experiment with --quick, and return its tables."""
        monkeypatch.setattr(sys, "argv", [name, "--quick", "--out", str(tmp_path), *options])
        runpy.run_path(str(EXPERIMENT_DIRECTORY / f"{name}.py"), run_name="__main__")
        assert_plot_has_data(tmp_path / f"{name}-quick.png")
        return json.loads((tmp_path / f"{name}-quick.json").read_text())["tables"]

    return run_quick


def test_precision_af16_loses_three_decibels_to_bf16(run_experiment):
    # Half of the magnitudes lose a bit, which is 6.02 dB and four times the power.
    (by_sample, _), (by_power, _) = run_experiment("precision")["loss"][
        "af16 against bf16"
    ].values()
    assert by_sample == pytest.approx(20 * math.log10(2) / 2, abs=0.15)
    assert by_power == pytest.approx(10 * math.log10((1 + 4) / 2), abs=0.15)


def test_post_training_quantized_activations_add_divergence(run_experiment):
    tables = run_experiment("post_training")
    with_activations, weights = tables["with_activations"]["AF8"], tables["weights_only"]["AF8"]
    assert with_activations["bits"] == weights["bits"] == 8
    assert 0 < weights["KL"][0] < with_activations["KL"][0]
    assert tables["range"]["AF8: activations"]["matmuls that saturate"] == 0


def test_quantization_aware_training_reduces_af8_loss(run_experiment):
    bf16, af8 = run_experiment("quantization_aware")["recipe"].values()
    assert af8["loss after"][0] < af8["loss before"]
    assert 0 < abs(af8["loss before"] - bf16["loss before"]) < 1
    assert 0 < abs(af8["fine-tuned in BF16"][0]) < 1
    gain = af8["fine-tuned in BF16"][0] - af8["fine-tuned in the format"][0]
    assert af8["gain from awareness"][0] == pytest.approx(gain)


def test_stochastic_rounding_with_shared_bits_has_predicted_noise(run_experiment):
    shared = run_experiment("stochastic_rounding")["rounding"]["16-lane, lfsr"]
    # One draw gives 16 uniform values a variance of 16/6 + 16 * 15/12, and there are 16 draws.
    assert shared["noise in a sum, steps"] == pytest.approx(math.sqrt(16 * (16 / 6 + 20)), rel=0.05)
    assert abs(shared["bias, steps"]) < 0.005
    assert shared["loss"][0] < math.log(256)


def test_four_bits_reports_size_error_and_loss(run_experiment):
    tables = run_experiment("four_bits")
    assert tables["weights"]["E2M1"]["bits"] == 4 + 32 / 16  # A row has only 16 elements.
    assert 15 < tables["weights"]["E2M1"]["SQNR, dB"] < 25
    assert 0 < abs(tables["training"]["E2M1"]["added"][0]) < 1


def test_cancellation_error_exceeds_float32_bound_only_in_aether_mac(run_experiment):
    table = run_experiment("cancellation")["relative_error"]
    for condition in 65, 4097:
        float32, aether = (table[f"AF16: {name}"] for name in ("float32", "AetherFloat, 16 bits"))
        column = f"K 16, condition {condition}"
        assert 0 < float32[column] < 16 * condition * 2**-24 < aether[column]


def test_microcontroller_archive_has_one_byte_per_weight(run_experiment):
    tables = run_experiment("microcontroller")
    weights, biases = 9 * 16 + 9 * 16 * 32 + 128 * 64 + 64 * 10, 16 + 32 + 64 + 10
    assert tables["archive"]["INT8"]["raw file"] == weights
    assert tables["archive"]["INT8"]["bytes"] == weights + 4 * biases + 4 * 4
    assert tables["archive"]["E4M3"]["accuracy, %"][0] > 50


def test_run_resumes_and_rejects_changed_settings(run_experiment, tmp_path, capsys):
    expected_tables, path = run_experiment("precision"), tmp_path / "precision-quick.json"
    saved = json.loads(path.read_text())
    del saved["cells"]["af16"], saved["tables"]
    path.write_text(json.dumps(saved))
    capsys.readouterr()
    assert run_experiment("precision") == expected_tables
    assert capsys.readouterr().err.split()[2:] == ["af16"]
    previous_contents = path.read_bytes()
    with pytest.raises(SystemExit, match="made with samples = 500, not 501"):
        run_experiment("precision", "--samples", "501")
    assert path.read_bytes() == previous_contents


def test_failed_or_terminated_write_keeps_previous_plot(run_experiment, tmp_path, monkeypatch):
    run_experiment("precision")
    expected = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: signal.raise_signal(signal.SIGTERM))
        with pytest.raises(SystemExit, match="130"):
            run_experiment("precision")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == expected
    fail_plot_write(monkeypatch)
    with pytest.raises(SystemExit, match="No space left"):
        run_experiment("precision")
    assert set(tmp_path.iterdir()) == expected.keys()
    assert (path := tmp_path / "precision-quick.png").read_bytes() == expected[path]


def test_failed_run_is_not_resumed_and_changed_model_is_rejected(run_experiment, tmp_path):
    with pytest.raises(SystemExit, match="no such directory"):
        run_experiment("post_training", "--model", "./missing")
    options = "--model", str(write_model(tmp_path / "model")), "--windows", "1000000"
    with pytest.raises(SystemExit, match="windows of 32 tokens in the text; got 1000000"):
        run_experiment("post_training", *options)
    path = tmp_path / "post_training-quick.json"
    setting = json.loads(path.read_text())["setting"]
    path.write_text(json.dumps({"setting": setting, "seconds": 1, "cells": {"window 0": {}}}))
    write_model(
        tmp_path / "model", tensors={n: 3 * x for n, x in make_random_tensors(CONFIG).items()}
    )
    with pytest.raises(SystemExit, match="made with checkpoint"):
        run_experiment("post_training", *options)


def test_missing_text_error_names_file_and_option(run_experiment):
    with pytest.raises(SystemExit, match=r"missing.txt: no such file.*--train-text"):
        run_experiment("stochastic_rounding", "--train-text", "missing.txt")


def test_confidence_interval_uses_students_t(monkeypatch):
    monkeypatch.syspath_prepend(EXPERIMENT_DIRECTORY)
    estimate_mean = importlib.import_module("harness").estimate_mean

    assert estimate_mean([1, 2, 3]) == pytest.approx((2, 4.303 / math.sqrt(3)), rel=1e-3)
    assert math.isnan(estimate_mean([1, None]).mean)


def test_experiments_use_only_public_names():
    paths = list(EXPERIMENT_DIRECTORY.glob("*.py"))
    assert paths
    public_names = {"jf": jf.__all__, "jf.lm": jf.lm.__all__}
    for path in paths:
        source = path.read_text()
        assert "from jfloat" not in source
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) in public_names:
                assert node.attr in public_names[ast.unparse(node.value)]
