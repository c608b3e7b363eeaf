"""What all commands share: error messages, tables, JSON and progress bars."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import NoReturn

import typer
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table

_MIN_WRAPPED_COLUMN_WIDTH = 12
_COLUMN_GAP = 3


def exit_with_error(message: str) -> NoReturn:
    typer.echo(f"error: {escape_control_characters(message)}", err=True)
    raise typer.Exit(1)


@contextlib.contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Report a `ValueError` or `OSError` from the library in one line, with exit status 1."""
    try:
        yield
    except ValueError as error:
        exit_with_error(str(error))
    except OSError as error:
        has_path = bool(error.filename)
        exit_with_error(
            f"{error.filename}: {str(error.strerror).lower()}" if has_path else str(error)
        )


def escape_control_characters(text: str) -> str:
    """Escape what a terminal would interpret, for text that comes from a file."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def create_table(*headers: str, text_columns: int = 1) -> Table:
    """Create a table in which the first `text_columns` hold text, and the others numbers."""
    columns = [Column(header, overflow="fold") for header in headers[:text_columns]]
    columns += [Column(header, justify="right", no_wrap=True) for header in headers[text_columns:]]
    return Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False)


def print_table(table: Table) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = 10_000  # In a pipe, each row stays on one line.
    if _compute_min_width(table) <= console.width:
        console.print(table)
        return
    # A truncated or wrapped number would be misread, so each row becomes headers and values.
    for row in zip(*(column.cells for column in table.columns), strict=True):
        cells = zip(table.columns, row, strict=True)
        console.print(
            ", ".join(f"{column.header} {cell}".strip() for column, cell in cells if cell)
        )


def _compute_min_width(table: Table) -> int:
    """Return the table's width when its text columns are wrapped."""
    total = -1
    for column in table.columns:
        width = max(cell_len(str(cell)) for cell in (column.header, *column.cells))
        total += _COLUMN_GAP + (width if column.no_wrap else min(width, _MIN_WRAPPED_COLUMN_WIDTH))
    return total


def print_json(contents: Mapping[str, object]) -> None:
    typer.echo(format_json(contents))


def format_json(contents: Mapping[str, object]) -> str:
    """Serialize `contents` with null for Inf and NaN, which JSON cannot represent."""
    return json.dumps(json.loads(json.dumps(contents), parse_constant=lambda _: None))


@contextlib.contextmanager
def show_progress(quiet: bool = False) -> Iterator[Progress]:
    """Show progress bars on standard error, if it is a terminal."""
    console = Console(stderr=True, highlight=False, markup=False, quiet=quiet)
    is_visible = console.is_terminal and not quiet
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(table_column=Column(no_wrap=True)),
    )
    with Progress(*columns, console=console, transient=True, disable=not is_visible) as progress:
        if is_visible:
            console.show_cursor()  # Ctrl-C ends the process before a hidden cursor is restored.
        yield progress
