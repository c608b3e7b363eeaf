"""Run `jfloat` commands in the test process, and check their output."""

import errno
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.image import imread
from typer.testing import CliRunner

from jfloat.cli.main import app

ENTRY_POINT = [sys.executable, "-c", "from jfloat.cli.main import main; main()"]


def invoke(command, **options):
    return CliRunner().invoke(app, command, catch_exceptions=False, **options)


def run_command(command):
    """Return the standard output of a command that must succeed."""
    result = invoke(command)
    assert result.exit_code == 0, result.output
    return result.stdout


def parse_table(output):
    """Return the words of each row of the tables in `output`, without the first header."""
    rows = [line.split() for line in output.splitlines() if line.startswith(" ") and line.strip()]
    return rows[2:]


def assert_one_line_error(command, message):
    """Check that a command exits with status 1, prints only `message`, and changes no file."""
    files_before = _read_files()
    result = invoke(command)
    assert (result.exit_code, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    assert message in line
    assert _read_files() == files_before


def _read_files():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def assert_plot_has_data(path):
    """Axes and labels are grey, so a plot without data has no coloured pixel."""
    assert np.ptp(imread(path)[..., :3], axis=-1).max() > 0.2


def fail_plot_write(monkeypatch):
    """Make each plot fail after its first bytes, as on a full disk."""

    def write_prefix(self, destination, **options):
        write = destination.write_bytes if isinstance(destination, Path) else destination.write
        write(b"\x89PNG")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Figure, "savefig", write_prefix)
