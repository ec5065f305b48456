"""Applies Wireshark display filters and converts other capture formats, with the tshark that pyshark finds.

pyshark's capture classes would dissect every packet to XML and parse it. Only the packet bytes are needed, so
tshark writes pcapng to a pipe instead.
"""

import subprocess
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryFile
from threading import Thread
from typing import IO

from pyshark.tshark.tshark import TSharkNotFoundException, get_process_path

from yarnsniff.capture.chunks import ChunkGenerator, ChunkReader, CorruptCaptureError, TruncatedCaptureError
from yarnsniff.errors import YarnsniffError

_EMPTY_PCAP = bytes.fromhex("d4c3b2a1 02000400 00000000 00000000 00000400 01000000")


@cache
def find_tshark() -> str | None:
    try:
        return str(get_process_path())
    except TSharkNotFoundException:
        return None


def _build_command(path: str, display_filter: str | None) -> list[str]:
    filter_options = ["-Y", display_filter] if display_filter else []
    return [str(find_tshark()), "-n", "-l", "-r", path, *filter_options, "-F", "pcapng", "-w", "-"]


def validate_display_filter(display_filter: str) -> None:
    """Raise YarnsniffError if tshark is not installed or rejects `display_filter`."""
    if find_tshark() is None:
        raise YarnsniffError("a display filter needs Wireshark's tshark, which is not installed")
    result = subprocess.run(_build_command("-", display_filter), input=_EMPTY_PCAP, capture_output=True)
    if result.returncode:
        message = result.stderr.decode(errors="replace").rpartition("tshark: ")[2].partition("\n")[0]
        raise YarnsniffError(f"display filter {display_filter!r}: {message}")


def convert_to_pcapng(
    source: Path | Iterable[bytes], display_filter: str | None, read_chunks: ChunkReader
) -> ChunkGenerator:
    """Yield, as pcapng, the packets of `source` that match `display_filter`."""
    command = _build_command(str(source.absolute()) if isinstance(source, Path) else "-", display_filter)
    errors: list[Exception] = []
    with TemporaryFile() as stderr_file:
        tshark = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=stderr_file)
        assert tshark.stdout
        chunks = () if isinstance(source, Path) else source
        Thread(target=_write_chunks, args=[tshark.stdin, chunks, errors], daemon=True).start()
        try:
            yield from read_chunks(tshark.stdout)
            if tshark.wait():
                stderr_file.seek(0)
                is_truncated = b"cut short" in stderr_file.read()
                errors.append(TruncatedCaptureError() if is_truncated else CorruptCaptureError())
        finally:
            tshark.kill()
            tshark.wait()
    if errors:
        raise errors[0]


def _write_chunks(pipe: IO[bytes], chunks: Iterable[bytes], errors: list[Exception]) -> None:
    """Write `chunks` to `pipe` and close it. Read errors are appended to `errors`."""
    with suppress(BrokenPipeError), pipe:
        try:
            for chunk in chunks:
                pipe.write(chunk)
                pipe.flush()
        except BrokenPipeError:
            pass  # tshark has exited, and its exit status is checked
        except (CorruptCaptureError, OSError) as error:
            errors.append(error)
