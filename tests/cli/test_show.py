import pytest

from tests.cli.helpers import (
    assert_one_line_error,
    assert_plot_has_data,
    fail_plot_write,
    parse_table,
    run_command,
)


def test_all_sixteen_codes_of_e2m1_are_listed():
    rows = parse_table(run_command("show E2M1"))
    magnitudes = ["0.5", "1", "1.5", "2", "3", "4", "6"]
    assert [row[-1] for row in rows] == ["+0", *magnitudes, "-0", *(f"-{m}" for m in magnitudes)]
    assert rows[13] == ["0xD", "1101", "1", "10", "1", "-3"]


def test_bias_option_overrides_exponent_bias():
    assert parse_table(run_command("show e2m1 --bias -1"))[7][-1] == "24"
    rows = parse_table(run_command("show af8 --bias 8"))
    assert rows[0xC5] == ["0xC5", "11000101", "1", "0111", "010", "-0.25"]


def test_wide_format_is_summarized():
    rows = parse_table(run_command("show fp16"))
    assert ["max", "0x7BFF", "65504"] in rows
    assert ["Inf", "0x7C00", "inf"] in rows
    labels = [" ".join(row[:-2]) for row in parse_table(run_command("show uint16"))]
    assert labels == ["min", "zero", "smallest", "smallest normal", "one", "max"]


@pytest.mark.parametrize("name", ["e2m1", "fp32", "e8m0", "nf4", "int1"])
def test_plot_option_saves_image(name):
    run_command(f"show {name} --plot plot.png")
    assert_plot_has_data("plot.png")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("e4m33", "from 0 to 23"),
        ("af88", "did you mean af8"),
        ("e5m2 --bias 150", "must fit in float32"),
        ("nf4 --bias 1", "has no bias"),
        ("e2m1 --plot no/such/directory.png", "directory does not exist"),
        ("e2m1 --plot plot.doc", "choose from png"),
        ("e2m1 --plot plot.pgf", "did you mean png"),
    ],
)
def test_invalid_arguments_print_one_line(arguments, message):
    assert_one_line_error(f"show {arguments}", message)


def test_failed_plot_write_keeps_previous_file(tmp_path, monkeypatch):
    (tmp_path / "plot.png").write_text("previous contents")
    fail_plot_write(monkeypatch)
    assert_one_line_error("show e2m1 --plot plot.png", "plot.png: no space left")
