"""Resolves input arguments to files, and reads each as blocks of packets, in any format and compression."""

import io
import os
import stat
import sys
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import IO, Any, cast

from yarnsniff.capture.chunks import (
    CHUNK_SIZE,
    ChunkGenerator,
    ChunkReader,
    CorruptCaptureError,
    FixedSizeFile,
    NonClosingFile,
    TruncatedCaptureError,
    read_file_chunks,
    read_pipe_chunks,
)
from yarnsniff.capture.formats import (
    MAGIC_SIZE,
    UnsupportedFormatError,
    is_pcap_or_pcapng,
    read_packet_blocks,
)
from yarnsniff.capture.segment import CaptureCounters
from yarnsniff.capture.source import IDLE_BLOCK, PacketBlock
from yarnsniff.errors import YarnsniffError

CaptureInput = str | os.PathLike[str] | IO[bytes]

SKIPPED_FILE_PROBLEM = "files skipped because they are not captures"
UNREADABLE_ENTRY_PROBLEM = "directory entries that cannot be read (permission denied or a broken link)"
ARCHIVE_HEAD_SIZE = 512

_NOT_A_CAPTURE = "not a capture file"
_TEXT_BYTES = bytes(range(32, 256)) + b"\t\n\r"
_UTF16_MARKS = (b"\xff\xfe", b"\xfe\xff")


class NotACaptureError(YarnsniffError):
    """The input is not in a readable capture format."""


@dataclass(frozen=True)
class InputFile:
    """One capture: a file, a stream, or a part of a concatenated file."""

    name: str
    source: Path | IO[bytes]
    size: int | None  # None for a stream, which can be read only once
    is_directory_entry: bool = False  # found in a directory, not named by the user
    start: int = 0  # the offset of this capture in `source`, if `source` is a concatenation
    time_shift: float = 0.0  # seconds that are added to every timestamp
    temporary_directory: object = field(default=None, compare=False)  # holds `source` while referenced

    def open_stored(self) -> IO[bytes]:
        """Open the bytes as they are stored, which may be compressed."""
        if not isinstance(self.source, Path):
            return cast(IO[bytes], NonClosingFile(self.source))
        return (
            io.FileIO(self.source) if self.size is None else FixedSizeFile(self.source, self.size, self.start)
        )

    def iter_packet_blocks(
        self, counters: CaptureCounters, display_filter: str | None = None, chunk_size: int = CHUNK_SIZE
    ) -> Generator[PacketBlock]:
        """Yield the packets that match `display_filter`, with `time_shift` applied.

        Corruption after the first packet, and any truncation, are counted in `counters`. Raise
        NotACaptureError if the format is not recognised.
        """
        has_packets = False
        try:
            with closing(self._iter_pcap_chunks(counters, display_filter, chunk_size)) as chunks:
                for block in read_packet_blocks(chunks, counters.problems):
                    has_packets = has_packets or block is not IDLE_BLOCK
                    yield (
                        _adjust_timestamps(block, self.time_shift)
                        if self.time_shift and block.records
                        else block
                    )
        except OSError as error:
            raise YarnsniffError(f"{self.name}: {error.strerror or error}") from None
        except UnsupportedFormatError as error:
            raise NotACaptureError(f"{self.name}: {error}") from None
        except CorruptCaptureError as error:
            if not has_packets and not isinstance(error, TruncatedCaptureError):
                raise NotACaptureError(f"{self.name}: {error.reason} before its first packet") from None
            counters.problems[error.problem] += 1

    def _iter_pcap_chunks(
        self, counters: CaptureCounters, display_filter: str | None, chunk_size: int
    ) -> ChunkGenerator:
        """Yield the input in pcap or pcapng format, through tshark if it must be converted or filtered."""
        file = self.open_stored()
        source = file if isinstance(self.source, Path) else self.source
        is_streaming = self.size is None and not source.seekable()

        def read_chunks(file: IO[bytes], counters: CaptureCounters | None = None) -> ChunkGenerator:
            counters = counters or CaptureCounters()
            return (
                read_pipe_chunks(file, counters)
                if is_streaming
                else read_file_chunks(file, counters, chunk_size)
            )

        chunks, head = read_chunks(file, counters), b""
        for chunk in chunks:
            head += chunk
            if len(head) >= MAGIC_SIZE:
                break
            yield b""
        all_chunks = chain([head], chunks)
        if not is_pcap_or_pcapng(head):
            _reject_non_capture(head)
            yield from _convert_with_tshark(
                self._get_uncompressed_path(head) or all_chunks, display_filter, read_chunks
            )
        elif display_filter:
            from yarnsniff.capture import wireshark

            yield from wireshark.convert_to_pcapng(all_chunks, display_filter, read_chunks)
        else:
            yield from all_chunks

    def _get_uncompressed_path(self, head: bytes) -> Path | None:
        """Return the path if it is a regular, uncompressed file, because tshark must seek in some formats."""
        if self.size is None or not isinstance(self.source, Path) or not self.source.is_file():
            return None
        with self.source.open("rb") as file:
            return self.source if file.read(MAGIC_SIZE) == head[:MAGIC_SIZE] else None


class InputFiles(list[InputFile]):
    """The listed inputs. Readers of one list share `plan`, so that the files are scanned once."""

    def __init__(self) -> None:
        super().__init__()
        self.problems = Counter[str]()
        self.plan: Any = None


def _adjust_timestamps(block: PacketBlock, seconds: float) -> PacketBlock:
    records = [(round(time + seconds, 6), start, end, length) for time, start, end, length in block.records]
    return PacketBlock(block.link_type, block.data, records)


def detect_archive(head: bytes) -> str | None:
    """Return "zip" or "tar" if `head`, after decompression, is the start of such an archive."""
    if head.startswith(b"PK\3\4"):
        return "zip"
    return "tar" if head.startswith(b"ustar", 257) and not is_pcap_or_pcapng(head) else None


def _reject_non_capture(head: bytes) -> None:
    """Raise UnsupportedFormatError for empty input, archives and text, which avoids starting tshark."""
    if not head:
        raise UnsupportedFormatError("empty (0 bytes), so not a capture file")
    if archive := detect_archive(head):
        raise UnsupportedFormatError(
            f"{_NOT_A_CAPTURE} but a {archive} archive with no readable capture, or in a pipe"
        )
    if head.startswith(_UTF16_MARKS):
        raise UnsupportedFormatError(
            f"{_NOT_A_CAPTURE} but UTF-16 text (PowerShell's `>` does this to a capture)"
        )
    if b'"yarnsniff_session"' in head[:1024]:
        raise UnsupportedFormatError(
            f"{_NOT_A_CAPTURE} but a session file (`replay --dry-run` lists its calls)"
        )
    if not head[:1024].translate(None, _TEXT_BYTES):
        raise UnsupportedFormatError(f"{_NOT_A_CAPTURE} but text (tcpdump writes a capture with -w)")


def _convert_with_tshark(
    source: Path | Iterable[bytes], display_filter: str | None, read_chunks: ChunkReader
) -> ChunkGenerator:
    """Yield `source` converted to pcapng. Raise UnsupportedFormatError if tshark is missing or cannot read
    it.
    """
    from yarnsniff.capture import wireshark

    if wireshark.find_tshark() is None:
        raise UnsupportedFormatError(
            f"{_NOT_A_CAPTURE} in pcap or pcapng format; "
            "others (snoop, ERF, NetMon) need Wireshark's tshark, which is not installed"
        )
    converted = wireshark.convert_to_pcapng(source, display_filter, read_chunks)
    try:
        yield next(filter(None, converted))
    except CorruptCaptureError, StopIteration:
        raise UnsupportedFormatError(_NOT_A_CAPTURE) from None
    yield from converted


def resolve_input_files(inputs: Iterable[CaptureInput | InputFile]) -> InputFiles:
    """Return the distinct files of `inputs`. Directories are listed recursively."""
    if isinstance(inputs, InputFiles):
        return inputs
    result = InputFiles()
    files = [file for capture_input in inputs for file in _expand_input(capture_input, result.problems)]
    result.extend({_get_identity(file.source): file for file in files}.values())
    return result


def _get_identity(source: Path | IO[bytes]) -> object:
    return source.resolve() if isinstance(source, Path) else source


def _expand_input(capture_input: CaptureInput | InputFile, problems: Counter[str]) -> Iterator[InputFile]:
    if isinstance(capture_input, InputFile):
        yield capture_input
    elif capture_input == "-":
        if sys.stdin is None or sys.stdin.isatty():
            raise YarnsniffError("standard input is not a pipe or a file: try `tcpdump -U -w - | ...`")
        # Unbuffered: a thread that waits in a buffered read would hold its lock while Python exits.
        yield InputFile("standard input", getattr(sys.stdin.buffer, "raw", sys.stdin.buffer), None)
    elif isinstance(capture_input, str | os.PathLike):
        try:
            yield from _list_path_files(Path(capture_input), problems)
        except OSError as error:
            raise YarnsniffError(f"{os.fspath(capture_input)}: {error.strerror}") from None
    else:
        yield InputFile(str(getattr(capture_input, "name", "input stream")), capture_input, None)


def _list_path_files(path: Path, problems: Counter[str]) -> list[InputFile]:
    if not path.is_dir():
        size = path.stat().st_size
        return [InputFile(str(path), path, size if path.is_file() else None)]
    files = list(_walk_directory(path, problems))
    if not files:
        raise YarnsniffError(f"{path}: the directory contains no files")
    return files


def _walk_directory(root: Path, problems: Counter[str]) -> Iterator[InputFile]:
    """Yield the regular files under `root`. Symbolic links are followed, each directory at most once."""
    visited, pending = set[Path](), [root]
    while pending:
        path = pending.pop()
        try:
            status = path.stat()
            if stat.S_ISREG(status.st_mode):
                yield InputFile(str(path), path, status.st_size, is_directory_entry=True)
            elif not stat.S_ISDIR(status.st_mode):
                problems[SKIPPED_FILE_PROBLEM] += 1
            elif (resolved := path.resolve()) not in visited:
                visited.add(resolved)
                # A link to an ancestor of `root` is a loop too, and must not pull in its other children.
                if path == root or resolved not in root.resolve().parents:
                    pending += sorted(path.iterdir(), reverse=True)
        except OSError:
            if path == root:
                raise
            problems[UNREADABLE_ENTRY_PROBLEM] += 1
