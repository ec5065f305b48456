"""Standard streams whose failures become one error message, and never a traceback or exit code 120."""

import io
import os
import sys
from collections.abc import Buffer

_STDOUT, _STDERR = 1, 2


class StandardStream(io.FileIO):
    """A raw stream that raises its first write error, and discards all later writes."""

    def __init__(self, descriptor: int, label: str) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self._label = label
        self.error: OSError | None = None

    def write(self, data: Buffer) -> int:
        if self.error:
            return memoryview(data).nbytes
        try:
            return super().write(data)
        except OSError as error:
            error.filename, self.error = self._label, error
            raise


def replace_stdout() -> None:
    """Put a `StandardStream` under `sys.stdout`."""
    if not _is_replaceable(sys.stdout, sys.__stdout__):
        return
    if sys.stdout is None:
        _open_null_device(_STDOUT, os.O_RDONLY)  # a write fails with EBADF, as on a closed descriptor
    raw = StandardStream(_STDOUT, "standard output")
    sys.stdout = _wrap_stream(raw, sys.__stdout__, line_buffering=raw.isatty())


def flush_stdout() -> None:
    """Flush `sys.stdout`, and raise the error of any earlier write, even one that was caught."""
    sys.stdout.flush()
    raw = getattr(sys.stdout.buffer, "raw", None)
    if isinstance(raw, StandardStream) and raw.error:
        raise raw.error


def replace_stderr() -> None:
    """Put a `StandardStream` under `sys.stderr`. Messages to a closed descriptor are discarded."""
    if not _is_replaceable(sys.stderr, sys.__stderr__):
        return
    if sys.stderr is None:
        _open_null_device(_STDERR, os.O_WRONLY)
    sys.stderr = _wrap_stream(StandardStream(_STDERR, "standard error"), sys.__stderr__, line_buffering=True)


def _is_replaceable(stream: object, original: io.TextIOWrapper | None) -> bool:
    """Return False for a stream that the caller has redirected, and for the Windows console."""
    return stream is original and not (sys.platform == "win32" and original and original.isatty())


def _open_null_device(descriptor: int, flags: int) -> None:
    """Occupy the closed `descriptor`, so that no output file or socket gets its number."""
    opened = os.open(os.devnull, flags)
    if opened != descriptor:
        os.dup2(opened, descriptor)
        os.close(opened)


def _wrap_stream(
    raw: StandardStream, original: io.TextIOWrapper | None, line_buffering: bool
) -> io.TextIOWrapper:
    # Buffered even under PYTHONUNBUFFERED, since a raw write may be partial.
    encoding = original.encoding if original else "utf-8"
    return io.TextIOWrapper(
        io.BufferedWriter(raw), encoding, "backslashreplace", line_buffering=line_buffering
    )
