import pytest

from jfloat import cast
from jfloat.cli import verify
from tests.cli.helpers import assert_one_line_error, invoke, parse_table, run_command


def test_casts_match_ml_dtypes():
    assert parse_table(run_command("verify e4m3 int4")) == [
        ["e4m3", "float8_e4m3fn", "256", "1,048,576", "0"],
        ["int4", "int4", "16", "16", "0"],
    ]


@pytest.mark.parametrize("function_name", ["round", "encode", "decode"])
def test_injected_fault_is_detected(monkeypatch, request, function_name):
    original = getattr(cast, function_name)

    def faulty_cast(x, format, **options):
        if function_name == "decode":
            return original(x ^ 1, format)
        return original(x, format, rounding="nearest_away")

    monkeypatch.setattr(cast, function_name, faulty_cast)
    verify._cast_and_compare.clear_cache()
    request.addfinalizer(verify._cast_and_compare.clear_cache)
    result = invoke("verify e2m1")
    assert result.exit_code == 1
    assert "jfloat differs from ml_dtypes" in result.stderr


def test_format_without_ml_dtypes_type_prints_one_line():
    assert_one_line_error("verify af8", "ml_dtypes has no type for af8")
