import pytest

from tests.cli.helpers import invoke


@pytest.mark.parametrize("columns", [30, 40, 60, 80])
def test_narrow_terminal_does_not_wrap_numbers(columns):
    environment = {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": str(columns)}
    output = invoke("formats", env=environment).stdout
    assert {"-448", "57344", "-65504"} <= set(output.replace(",", " ").split())
