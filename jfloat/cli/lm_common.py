"""What `compare` and `eval` share: their recipes, text and model, and the output of --diagnose."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from rich.table import Table

from jfloat import lm
from jfloat.accumulators import as_accumulator
from jfloat.cli.terminal import create_table, exit_on_user_error, exit_with_error
from jfloat.diagnostics import TABLE_HEADER, Diagnosis
from jfloat.lm.rules import check_signed_operands
from jfloat.lm.text import TextError, strip_trailing_whitespace
from jfloat.matmuls import Recipe, as_recipe

_DIAGNOSIS_ROW_COUNT = 6


def parse_recipes(names: list[str], accumulator_name: str | None) -> dict[str, Recipe]:
    """Return each recipe by its lower-case name, with the given accumulator."""
    recipes = {}
    with exit_on_user_error():
        accumulator = None if accumulator_name is None else as_accumulator(accumulator_name)
        for name in names:
            recipe = as_recipe(name)
            check_signed_operands(recipe)
            if accumulator and recipe.accumulator:
                exit_with_error(f"{name} has its own accumulator: omit --accumulator")
            try:
                recipes[name.lower()] = recipe.replace(
                    accumulator=accumulator or recipe.accumulator
                )
            except ValueError as error:
                exit_with_error(f"{name} cannot use --accumulator {accumulator_name}: {error}")
    return recipes


@contextlib.contextmanager
def exit_on_input_error(text_path: Path | None) -> Iterator[None]:
    """Act as `exit_on_user_error`, and name `text_path` in an error about the text."""
    with exit_on_user_error():
        try:
            yield
        except TextError as error:
            name = repr(str(text_path)) if text_path else "the default text"
            exit_with_error(f"cannot use {name}: {error}")


def load_text(path: Path | None) -> str:
    return strip_trailing_whitespace(
        lm.python_documentation() if path is None else lm.read_text(path)
    )


def load_model(name: str, quiet: bool) -> lm.Pretrained:
    if quiet or not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    return lm.load_pretrained(name)


def serialize_diagnosis(diagnosis: Diagnosis) -> list[dict[str, object]]:
    rows = diagnosis.rows()
    return [row._asdict() | {"quantizer": row.quantizer and row.quantizer.name} for row in rows]


def tabulate_diagnosis(diagnosis: Diagnosis) -> Table:
    """List the worst operands. To fit a terminal, omit the quantizers, which the recipe implies."""
    name_header, operand_header, _, *metric_headers = TABLE_HEADER
    table = create_table(name_header, operand_header, *metric_headers, text_columns=2)
    table.padding = 0
    for row in diagnosis.rows()[:_DIAGNOSIS_ROW_COUNT]:
        name, operand, _, *metrics = row.format_cells()
        table.add_row(name.replace("/kernel", ""), operand, *metrics)
    return table
