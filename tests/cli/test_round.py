import pytest

from tests.cli.helpers import assert_one_line_error, parse_table, run_command


@pytest.mark.parametrize(
    ("arguments", "result", "code"),
    [
        ("-1e-3 --to e5m2", "-0.0009765625", "0x94"),
        ("\N{MINUS SIGN}2.5 --to e2m1", "-2", "0xC"),
        ("-0x.8p-1 --to e4m3", "-0.25", "0xA8"),
        ("-0 --to e4m3", "-0", "0x80"),
        ("1.0625000000000000000000001 --to e4m3", "1.125", "0x39"),
        ("0x1.100000000000000001 --to e4m3", "1.125", "0x39"),
        ("1e999999999 --to e4m3", "448", "0x7E"),
        ("1e-999999999 --to e2m1 --rounding up", "0.5", "0x1"),
        ("0e999999999 --to e2m1 --rounding up", "+0", "0x0"),
        ("-INF --to af8", "-inf", "0x87"),
        ("465 --to e4m3 --overflow nonfinite", "nan", "0x7F"),
        ("-nan --to e2m1", "nan", "-"),
    ],
)
def test_numbers_are_parsed_exactly_and_rounded_once(arguments, result, code):
    (row,) = parse_table(run_command(f"round {arguments}"))
    assert row[1:3] == [result, code]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("1,5 --to e4m3", "'1,5' is not a number"),
        ("1 --rouding up --to e4m3", "not an option"),
        ("1 --to e4m3 --rounding nearest_evn", "did you mean nearest_even"),
    ],
)
def test_invalid_arguments_print_one_line(arguments, message):
    assert_one_line_error(f"round {arguments}", message)
