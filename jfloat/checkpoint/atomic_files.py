"""Replace a set of files so that either all of them change or none does."""

import contextlib
import ctypes
import os
import secrets
import shutil
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NoReturn

_TERMINATION_SIGNALS = [s for s in signal.Signals if s.name in ("SIGHUP", "SIGINT", "SIGTERM")]


class _Replacement:
    """One output file, the temporary file of its new contents, and a copy of its old contents."""

    def __init__(self, path: Path) -> None:
        self.path, self.target = path, Path(os.path.realpath(path))
        self.had_target = self.target.exists()
        if self.had_target and not self.target.is_file():
            raise ValueError(f"{path} is a directory or a device: pass the path of a file to write")
        if not self.target.parent.is_dir():
            raise FileNotFoundError(f"cannot write {path}: its directory does not exist. Create it")
        self.partial = self.target.with_name(f".jfloat-{secrets.token_hex(8)}.partial")
        self.backup = self.partial.with_suffix(".previous")

    def roll_back(self) -> None:
        """Undo the rename of `partial`, if it took place. A second call does nothing."""
        if self.partial.exists():
            return
        if not self.had_target:
            self.target.unlink(missing_ok=True)
        elif self.backup.exists():
            self.backup.replace(self.target)


@contextlib.contextmanager
def open_atomic(paths: Sequence[Path]) -> Iterator[list[BinaryIO]]:
    """Open temporary files that replace `paths`, or their links' targets, once all are synced.

    After an exception or a termination signal, all previous files are intact and no temporary file
    remains. Each previous file but the last is copied for the rollback, so list the largest last.
    """
    replacements = [_Replacement(path) for path in paths]
    *earlier, last = replacements
    is_renaming = False

    def clean_up() -> None:
        # The last rename is the commit point.
        if is_renaming and last.partial.exists():
            for replacement in earlier:
                replacement.roll_back()
        for replacement in reversed(replacements):
            replacement.partial.unlink(missing_ok=True)
            replacement.backup.unlink(missing_ok=True)

    with _run_before_termination(clean_up):
        try:
            with contextlib.ExitStack() as stack:
                files: list[BinaryIO] = []
                for replacement in replacements:
                    files.append(stack.enter_context(replacement.partial.open("xb")))
                    if replacement.had_target:
                        shutil.copymode(replacement.target, replacement.partial)
                yield files
                for file in files:
                    file.flush()
                    os.fsync(file.fileno())
            for replacement in earlier:
                if replacement.had_target:
                    shutil.copy2(replacement.target, replacement.backup)
            is_renaming = True
            for replacement in replacements:
                replacement.partial.replace(replacement.target)
        except OSError as error:
            output_paths = {str(r.partial): str(r.path) for r in replacements}
            error.filename = output_paths.get(error.filename, error.filename or str(last.path))
            raise
        finally:
            clean_up()


@contextlib.contextmanager
def _run_before_termination(clean_up: Callable[[], None]) -> Iterator[None]:
    """Within the context, call `clean_up` before a signal's default action ends the process.

    A signal that the program handles or ignores is not touched.
    """

    def terminate(signal_number: int, _: object) -> NoReturn:
        # This may run in a garbage collection callback, where Python discards exceptions.
        try:
            clean_up()
        finally:
            signal.signal(signal_number, signal.SIG_DFL)
            signal.raise_signal(signal_number)
        raise SystemExit(128 + signal_number)  # Process 1 of a container ignores the signal.

    # `signal.getsignal` misses handlers set in C, such as jax.distributed's for preemption.
    get_handler_address = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int)(
        ("PyOS_getsig", ctypes.pythonapi)
    )
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # Only it can set a handler.
            for signal_number in _TERMINATION_SIGNALS:
                if get_handler_address(signal_number) == signal.SIG_DFL:
                    stack.callback(signal.signal, signal_number, signal.SIG_DFL)
                    signal.signal(signal_number, terminate)
        yield
