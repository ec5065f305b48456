"""Writes output files atomically, and never over an input or a capture."""

import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from yarnsniff.capture import CaptureFiles
from yarnsniff.cli.options import ReadOptions
from yarnsniff.errors import YarnsniffError


@contextmanager
def open_output_file(
    name: str, options: ReadOptions, markers: tuple[bytes, ...] = (), *, is_session: bool = False
) -> Iterator[IO[bytes]]:
    """Open `name`, or standard output for `-`. With `options.show_secrets`, the file has mode 0600.

    An existing file with one of `markers` near its start is an earlier export, and may be replaced.
    A session file is replaced only if the output `is_session`.
    """
    if name == "-":
        if sys.stdout.isatty():
            raise YarnsniffError("standard output is a terminal: name a file, or pipe it")
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()  # before the caller reports success
        return
    path = Path(name)
    if path.is_file() and any(os.path.samestat(path.stat(), each) for each in _iter_input_stats(options)):
        raise YarnsniffError(f"{name}: it is an input, and would be overwritten")
    if path.is_file() and _is_capture(path, markers):  # `--html *.pcap` takes the first one for the output
        raise YarnsniffError(f"{name}: it is a capture, and would be overwritten; name a new file")
    if path.is_file() and not is_session and _is_session_file(path):
        raise YarnsniffError(f"{name}: it is a session file, and would be overwritten; name a new file")
    if path.exists() and not path.is_file():  # a device or a pipe, which must not be replaced
        with path.open("wb") as file:
            yield file
        return
    path = path.resolve()
    with _interrupt_on_termination(), _make_temporary_directory(path.parent, name) as directory:
        temporary_path = Path(directory, path.name)
        with temporary_path.open("wb") as file:
            yield file
        if options.show_secrets:
            temporary_path.chmod(0o600)
        elif path.exists():
            shutil.copymode(path, temporary_path)
        os.replace(temporary_path, path)


def _make_temporary_directory(parent: Path, output_name: str) -> tempfile.TemporaryDirectory[str]:
    try:
        return tempfile.TemporaryDirectory(dir=parent, prefix=".yarnsniff-")
    except OSError as error:
        raise YarnsniffError(f"{output_name}: {error.strerror}") from None


@contextmanager
def _interrupt_on_termination() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into KeyboardInterrupt, so that they clean up as SIGINT does.

    A signal that is ignored, as under `nohup`, or that has a handler is left alone.
    """
    signals = [
        number
        for number in signal.Signals
        if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) is signal.SIG_DFL
    ]
    for number in signals:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in signals:
            signal.signal(number, signal.SIG_DFL)


def _is_session_file(path: Path) -> bool:
    """Return True if `path` is a session file. An empty file or a report is not, whatever its name."""
    from yarnsniff.replay.session.file_format import is_session_file

    with path.open("rb") as file:
        return is_session_file(path) and file.read(1) not in (b"", b"<")


def _is_capture(path: Path, markers: tuple[bytes, ...]) -> bool:
    with path.open("rb") as file:
        prefix = file.read(64)
    if any(marker in prefix for marker in markers):
        return False
    try:
        next(iter(CaptureFiles([path])), None)
    except YarnsniffError:
        return False
    return True


def _iter_input_stats(options: ReadOptions) -> Iterator[os.stat_result]:
    for name in filter(None, [*options.captures, *options.keytabs, options.schema]):
        path = Path(name)
        if name == "-" and sys.stdin:
            yield os.fstat(sys.stdin.fileno())
        else:
            yield from (
                each.stat() for each in (path.rglob("*") if path.is_dir() else [path]) if each.exists()
            )
