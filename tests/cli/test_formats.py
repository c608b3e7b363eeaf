from tests.cli.helpers import parse_table, run_command


def test_table_lists_limits_and_specials():
    cells = {name: rest for name, *rest in parse_table(run_command("formats"))}
    assert cells["e4m3"] == ["8", "4", "-448", "448", "0.0019531", "NaN", "-0"]
    assert cells["hif8"] == ["8", "4", "-32768", "32768", "2.3842e-07", "Inf", "NaN"]
    assert cells["int4"] == ["4", "3", "-8", "7", "1", "none"]
