"""What the experiments share: command-line options, resumable results, tables and plots."""

import argparse
import hashlib
import inspect
import io
import json
import math
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from scipy import stats

import jfloat as jf

type Json = Any
type OptionValue = int | float | str | Path | None
type Table = dict[str, dict[str, object]]
"""Rows by name, each with its values by column."""


class Option(NamedTuple):
    """A command-line option. By the type of `default`, a positive number, a name or a text file."""

    default: OptionValue
    quick_default: OptionValue
    help: str


class _Results(TypedDict, total=False):
    """The contents of a results file."""

    setting: dict[str, Json]
    seconds: float
    cells: dict[str, Json]
    """The result of each `compute_once`, by name."""
    tables: Json


class Experiment:
    """One run of an experiment. Options are attributes, and that of a text file is its text."""

    def __init__(self, path: Path, options: dict[str, OptionValue], texts: dict[str, str]) -> None:
        self._path, self._options = path, options | texts
        digests = {name: hashlib.sha256(text.encode()).hexdigest() for name, text in texts.items()}
        settings = options | digests | {"backend": jax.default_backend()}
        settings |= {package: version(package) for package in ("jax", "jfloat")}
        self._results = self._load_results() or _Results(setting={}, seconds=0.0, cells={})
        self._start_time = time.monotonic() - self._results["seconds"]
        # A result's name includes its seed, so more seeds only add results.
        settings.pop("seeds", None)
        self.record_settings(**settings)

    def __getattr__(self, name: str) -> Json:
        return self._options[name]

    def _load_results(self) -> _Results | None:
        if not self._path.exists():
            return None
        try:
            results = json.loads(self._path.read_bytes())
            types = {"setting": dict, "seconds": float, "cells": dict}
            results |= {key: convert(results[key]) for key, convert in types.items()}
        except ValueError, LookupError, TypeError:
            raise ValueError(f"{self._path} is not a results file: pass another --out") from None
        return results if results["cells"] else None

    def record_settings(self, **settings: object) -> None:
        """Save what the results depend on. Raise if the saved results used other values."""
        for name, value in settings.items():
            if (saved := self._results["setting"].setdefault(name, value)) != value:
                raise ValueError(
                    f"{self._path} was made with {name} = {saved}, not {value}: pass another "
                    "--out, or remove the file"
                )
        self._save_results()

    def compute_once[*Args](
        self, name: str, function: Callable[[*Args], object], *args: *Args
    ) -> Json:
        """Return `function(*args)` as JSON, or its saved result. Inf and NaN become `None`."""
        saved = self._results["cells"]
        if name not in saved:
            saved[name] = _to_json(function(*args))
            self._save_results()
            print(f"{self._results['seconds']:5.0f} s  {name}", file=sys.stderr, flush=True)
        return saved[name]

    def _save_results(self, figure: Figure | None = None) -> None:
        """Write the results and any figure to a temporary directory, and then rename them."""
        self._results["seconds"] = round(time.monotonic() - self._start_time, 1)
        contents = {self._path: json.dumps(self._results).encode()}
        if figure is not None:
            figure.savefig(image := io.BytesIO(), format="png")
            contents[self._path.with_suffix(".png")] = image.getvalue()
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".jfloat-", dir=self._path.parent) as directory:
            for path, data in contents.items():
                with Path(directory, path.name).open("wb") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
            # The results come last: an interrupted run draws the figure again when it resumes.
            for path in reversed(contents):
                Path(directory, path.name).replace(path)

    def write_report(self, figure: Figure, **tables: Table) -> None:
        """Save the figure and the tables, and print the tables."""
        self._results["tables"] = _to_json(tables)
        self._save_results(figure)
        for title, table in tables.items():
            _print_table(title.replace("_", " "), table)
        print(f"Saved {self._path} and {self._path.with_suffix('.png')}")


def main(run_experiment: Callable[[Experiment], None], **options: Option) -> None:
    script_path = Path(inspect.getfile(run_experiment))
    description = run_experiment.__globals__["__doc__"]
    parser = argparse.ArgumentParser(script_path.name, description=description)
    parser.add_argument("--quick", action="store_true", help="a small run that needs no data")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: jfloat-results")
    for name, (default, _, help_text) in options.items():
        parse = _create_positive_parser(type(default)) if isinstance(default, int | float) else str
        default_text = default.name if isinstance(default, Path) else default
        parser.add_argument(
            _to_flag(name), type=parse, help=f"{help_text} (default: {default_text})"
        )
    arguments = parser.parse_args()
    is_quick, output_directory = arguments.quick, arguments.out or Path("jfloat-results")
    values = {
        name: getattr(arguments, name) or (option.quick_default if is_quick else option.default)
        for name, option in options.items()
    }
    # SIGTERM raises KeyboardInterrupt too, so that temporary files are removed.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        text_options = [name for name in options if isinstance(options[name].default, Path)]
        texts = {name: _load_text(name, values[name]) for name in text_options}
        texts["script"] = script_path.read_text("utf-8")
        path = output_directory / f"{script_path.stem}{'-quick' if is_quick else ''}.json"
        run_experiment(Experiment(path, values | {"quick": is_quick}, texts))
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("Interrupted. Run the same command to resume.", file=sys.stderr)
        sys.exit(130)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _to_flag(option_name: str) -> str:
    return "--" + option_name.replace("_", "-")


def _create_positive_parser(number_type: type[float]) -> Callable[[str], float]:
    def parse_positive(text: str) -> float:
        if not 0 < number_type(text) < math.inf:
            raise ValueError
        return number_type(text)

    parse_positive.__name__ = f"positive {number_type.__name__}"  # argparse's error quotes it.
    return parse_positive


def _load_text(option_name: str, path: OptionValue) -> str:
    try:
        return (
            jf.lm.python_documentation() if path is None else jf.lm.read_text(str(path))
        ).rstrip()
    except ValueError as error:
        flag = _to_flag(option_name)
        raise ValueError(f"cannot use {path}: {error}. Pass a text file with {flag}") from None


def _to_json(value: object) -> Json:
    text = json.dumps(value, default=lambda array: np.asarray(array).tolist())
    return json.loads(text, parse_constant=lambda _: None)


class ConfidenceInterval(NamedTuple):
    """A mean, and half the width of its 95% confidence interval."""

    mean: float
    margin: float


def estimate_mean(samples: ArrayLike) -> ConfidenceInterval:
    """Return the interval by Student's t. It is NaN if any sample is missing."""
    samples = np.asarray(samples, float)
    if len(samples) < 2:
        return ConfidenceInterval(samples.mean(), math.nan)
    margin = stats.t.ppf(0.975, len(samples) - 1) * stats.sem(samples)
    return ConfidenceInterval(samples.mean(), margin)


def _print_table(title: str, table: Table) -> None:
    columns = list(dict.fromkeys(column for row in table.values() for column in row))
    lines = [[title, *columns]]
    lines += [[name, *(_format_value(row.get(c)) for c in columns)] for name, row in table.items()]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print(
            "  ".join(text.ljust(width) for text, width in zip(line, widths, strict=True)).rstrip()
        )
    print()


def _format_value(value: object) -> str:
    if isinstance(value, ConfidenceInterval):
        decimals = 4
        if value.margin > 0:  # Show two significant digits of the margin.
            decimals = min(max(1 - math.floor(math.log10(value.margin)), 0), 6)
        return f"{value.mean:.{decimals}f} ± {value.margin:.{decimals}f}"
    return "-" if value is None else f"{value:.5g}" if isinstance(value, float) else str(value)


def create_panels(*titles: str, height: float = 4) -> tuple[Figure, Sequence[Axes]]:
    figure = Figure(figsize=(12, height), dpi=100, layout="constrained")
    panels = figure.subplots(1, len(titles), squeeze=False)[0]
    for panel, title in zip(panels, titles, strict=True):
        panel.set_title(title, fontsize=11)
        panel.grid(alpha=0.3)
    return figure, panels


def plot_intervals(panel: Axes, table: Table, columns: Sequence[str], unit: str) -> None:
    """Plot error bars, with a y position for each row of `table` and a colour for each column."""
    for index, column in enumerate(columns):
        values = [row.get(column, math.nan) for row in table.values()]
        intervals = [x if isinstance(x, ConfidenceInterval) else (x, 0) for x in values]
        means, margins = np.array(intervals, float).T
        y = np.arange(len(table)) + 0.25 * (index - (len(columns) - 1) / 2)
        panel.errorbar(means, y, xerr=margins, fmt="o", markersize=4, capsize=2, label=column)
    panel.set_yticks(range(len(table)), table)
    panel.set(xlabel=unit, ylim=(len(table) - 0.5, -0.5))
    if len(columns) > 1:
        panel.legend(fontsize=9)
