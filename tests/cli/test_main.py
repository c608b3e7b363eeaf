"""What the entry point does for every command."""

import os
import signal
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import jax.numpy as jnp
import pytest

from jfloat.cli import main
from tests.cli.helpers import ENTRY_POINT, invoke, run_command

# SIGINT arrives in a garbage collection callback, where Python discards exceptions.
INTERRUPTED_PROGRAM = """
import contextlib, gc, pathlib, signal, time
from jfloat.checkpoint import open_atomic
from jfloat.cli import main
signal.signal(signal.SIGINT, signal.default_int_handler)

def run_interrupted_command():
    with open_atomic([pathlib.Path("out")]) if {is_writing} else contextlib.nullcontext():
        gc.callbacks.append(lambda *_: (gc.callbacks.pop(), signal.raise_signal(signal.SIGINT)))
        gc.collect()
        time.sleep(5)

main.run_formats = run_interrupted_command
main.main()
"""


@pytest.mark.parametrize("is_writing", [False, True])
def test_sigint_during_garbage_collection_ends_process_and_leaves_no_file(tmp_path, is_writing):
    command = [sys.executable, "-c", INTERRUPTED_PROGRAM.format(is_writing=is_writing), "formats"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (-signal.SIGINT, "", "")
    assert not list(tmp_path.iterdir())


def test_characters_outside_terminal_encoding_are_escaped():
    command = [*ENTRY_POINT, "show", "e2m1", "--plot", "\u56fe.png"]
    stdout = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert stdout.rstrip().endswith(rb"\u56fe.png")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_full_disk_prints_one_line():
    with Path("/dev/full").open("w") as full_device:
        result = subprocess.run(
            [*ENTRY_POINT, "formats"], stdout=full_device, stderr=subprocess.PIPE, text=True
        )
    assert (result.returncode, result.stderr) == (1, "error: [Errno 28] No space left on device\n")


def test_out_of_memory_prints_one_line(monkeypatch):
    monkeypatch.setattr(main, "run_formats", lambda: jnp.ones(2**45).block_until_ready())
    result = invoke("formats")
    assert result.exit_code == 1
    assert result.output.startswith("error: out of memory")


def test_version_option_prints_installed_version():
    assert run_command("--version").startswith(f"jfloat {version('jfloat')}, ")


def test_help_of_every_command_does_not_import_jax():
    program = """
import sys
from typer.testing import CliRunner
from jfloat.cli.main import app
commands = "compare eval formats show round verify pack unpack inspect".split()
for arguments in ["--help", *(f"{command} --help" for command in commands)]:
    assert CliRunner().invoke(app, arguments).exit_code == 0
print({"jax", "flax", "numpy"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"
