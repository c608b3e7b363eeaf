"""A failed or terminated write leaves all the previous files, and no other."""

import errno
import itertools
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import pytest

import jfloat as jf
from tests.checkpoint.helpers import X
from tests.oracle import assert_bits_equal


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_failed_write_leaves_only_previous_file(path):
    jf.save(path, X)
    deleted = jnp.ones(3)
    deleted.delete()
    with pytest.raises(RuntimeError, match="deleted"):
        jf.save(path, [X, deleted])
    assert list(path.parent.iterdir()) == [path]
    assert_bits_equal(jf.load(path), X)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX resource limits and signals")
def test_process_killed_during_write_keeps_previous_file(path):
    jf.save(path, X)
    program = """
import resource, signal, sys, numpy, jfloat
save = jfloat.save
save(sys.argv[1] + ".warm-up", [numpy.ones(1)])  # Imports may write bytecode files.
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
save(sys.argv[1], [numpy.ones(1000), numpy.ones(1000)])
"""
    assert subprocess.run([sys.executable, "-c", program, path]).returncode == -signal.SIGXFSZ
    assert len(list(path.parent.glob(".jfloat-*.partial"))) == 1  # It was killed while writing.
    assert_bits_equal(jf.load(path), X)


def test_save_preserves_permissions_and_symlinks(path):
    jf.save(path, 1)
    path.chmod(0o600)
    (link := path.with_name("latest")).symlink_to(path)
    jf.save(link, 2)
    assert (jf.load(path), path.stat().st_mode & 0o777, link.is_symlink()) == (2, 0o600, True)


def test_save_to_directory_raises(tmp_path):
    with pytest.raises(ValueError, match="is a directory"):
        jf.save(tmp_path, 3)


@pytest.mark.parametrize("has_previous_files", [True, False])
@pytest.mark.parametrize("failing_call", [0, 1])
@pytest.mark.parametrize("function_name", ["fsync", "replace"])
def test_failed_raw_export_changes_neither_file(
    path, monkeypatch, function_name, failing_call, has_previous_files
):
    if has_previous_files:
        jf.export(path, jf.quantize(X, "e4m3"), "raw")
    expected, call_counter = read_files(path.parent), itertools.count()
    function = getattr(os, function_name)

    def fail_once(*args):
        if next(call_counter) == failing_call:
            raise OSError(errno.EIO, "Input/output error")
        return function(*args)

    monkeypatch.setattr(os, function_name, fail_once)
    with pytest.raises(OSError, match="Input/output error"):
        jf.export(path, jf.quantize(-2 * X, "e4m3"), "raw")
    assert read_files(path.parent) == expected


# The signal arrives just after the first call of a function of `os`.
SIGNALLED_PROGRAM = """
import faulthandler, os, signal, sys, jfloat
path, function_name, signal_number = sys.argv[1], sys.argv[2], int(sys.argv[3])
signal.signal(signal_number, signal.SIG_DFL)
{setup}
function = getattr(os, function_name)
def call_and_signal(*args):
    setattr(os, function_name, function)
    function(*args)
    signal.raise_signal(signal_number)
setattr(os, function_name, call_and_signal)
jfloat.export(path, jfloat.quantize([1.0], "e4m3:unscaled"), "raw")
signal.raise_signal(signal_number)
"""


def run_signalled_export(path, function_name, signal_number, setup=""):
    program = SIGNALLED_PROGRAM.format(setup=setup)
    command = [sys.executable, "-c", program, path, function_name, str(int(signal_number))]
    return subprocess.run(command, capture_output=True).returncode


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize(("function_name", "name"), [("fsync", "SIGHUP"), ("replace", "SIGTERM")])
def test_signal_ends_process_and_leaves_only_previous_files(path, function_name, name):
    jf.export(path, jf.quantize(X, "e4m3"), "raw")
    expected, signal_number = read_files(path.parent), signal.Signals[name]
    assert run_signalled_export(path, function_name, signal_number) == -signal_number
    assert read_files(path.parent) == expected


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_signal_handler_of_c_extension_is_preserved(path):
    setup = "faulthandler.register(signal_number)"
    assert run_signalled_export(path, "fsync", signal.SIGTERM, setup) == 0
    assert path.read_bytes() == b"\x38"


def test_save_restores_signal_handlers_and_works_in_any_thread(path):
    expected = signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)
    jf.save(path, 1)
    assert (signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)) == expected
    with ThreadPoolExecutor(1) as executor:
        executor.submit(jf.save, path, 2).result()
    assert jf.load(path) == 2
