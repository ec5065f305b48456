"""Splits archives and concatenated captures into the captures that they contain."""

import io
import re
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from itertools import count, pairwise
from pathlib import Path
from typing import IO

from yarnsniff.capture.chunks import (
    CHUNK_SIZE,
    ChunkGenerator,
    CorruptCaptureError,
    is_compressed,
    read_file_chunks,
)
from yarnsniff.capture.formats import (
    MAGIC_SIZE,
    MAGICS,
    SECTION_HEADER_BLOCK,
    find_last_packet,
    is_file_header,
    is_pcap_or_pcapng,
)
from yarnsniff.capture.inputs import ARCHIVE_HEAD_SIZE, SKIPPED_FILE_PROBLEM, InputFile, detect_archive
from yarnsniff.capture.segment import CaptureCounters
from yarnsniff.errors import YarnsniffError

CORRUPT_ARCHIVE = "archives that are truncated, corrupt or encrypted, and were read in part"
MAX_ARCHIVE_DEPTH = 3

# These bound what an ordinary file pays for the search for a second file header.
_MAX_DECOMPRESSED_SEARCH_BYTES = 16 << 20
_MAX_MIXED_FORMAT_SEARCH_BYTES = 4 << 20
_SIGNATURE_SIZE = 16

# The start of a gzip, bzip2, xz or zstd stream, by its first byte.
_STREAM_HEADERS = {
    pattern[0]: re.compile(pattern, re.DOTALL)
    for pattern in (b"\x1f\x8b\x08[\0\x08]....[\0\2\4]", b"BZh.1AY&SY", b"\xfd7zXZ\0")
} | {0x28: re.compile(re.escape(b"\x28\xb5\x2f\xfd"))}

_WIRESHARK_SUFFIXES = (".cap", ".erf", ".pcap", ".snoop")


class _ExtractionDirectory:
    """A directory with mode 0700 that is deleted when this object is garbage collected, or at exit."""

    def __init__(self) -> None:
        import shutil  # slow to import, like tempfile
        from tempfile import mkdtemp

        self.path = Path(mkdtemp(prefix="yarnsniff-"))
        self._available_bytes = shutil.disk_usage(self.path).free // 2
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)

    def reserve_bytes(self, size: int) -> None:
        self._available_bytes -= size
        if self._available_bytes < 0:
            raise OSError("its contents exceed half of the free space there")


class Unpacker:
    """Extracts to a private temporary directory, which is deleted with the last `InputFile` in it."""

    def __init__(self, problems: Counter[str]) -> None:
        self._problems = problems
        self._serial_numbers = count()

    def unpack_file(self, file: InputFile, depth: int = 0) -> list[InputFile]:
        """Return the captures in `file`, which is `[file]` for an ordinary capture."""
        try:
            head = _read_head(file)
            if (archive_format := detect_archive(head)) and depth < MAX_ARCHIVE_DEPTH:
                return self._unpack_archive(file, archive_format, depth)
            if not is_pcap_or_pcapng(head) or not _has_second_header(file, head):
                return [file]
            if _is_stored_compressed(file):
                file = self._write_file(
                    file.name, _iter_chunks(file, self._problems), file.is_directory_entry
                )
            return _split_concatenation(file)
        except OSError:
            return [file]  # reading it reports the error

    def copy_stream(self, file: InputFile, always: bool) -> InputFile:
        """Return a copy of a seekable file object if it is a container, or `always`; otherwise `file`."""
        stream = file.source
        if not isinstance(stream, io.BytesIO | io.FileIO | io.BufferedReader) or not stream.seekable():
            return file
        position = stream.tell()
        head = _read_head(file)
        stream.seek(position)
        needs_copy = always or _is_container(file, head)
        stream.seek(position)
        return self._write_file(file.name, _iter_stored(stream), listed=False) if needs_copy else file

    def _unpack_archive(self, archive: InputFile, archive_format: str, depth: int) -> list[InputFile]:
        from yarnsniff.capture import archives  # slow to import

        members, errors, skipped_count = [], list[Exception](), 0
        if archive_format == "zip":
            # zipfile seeks from the end, which a compressed or remote file does not support.
            copy = self._write_file(
                archive.name, _iter_chunks(archive, self._problems), archive.is_directory_entry
            )
            streams = archives.iter_zip_members(copy)
        else:
            streams = archives.iter_tar_members(_iter_chunks(archive))
        try:
            for name, stream in streams:
                head = stream.read(ARCHIVE_HEAD_SIZE)
                is_candidate = is_pcap_or_pcapng(head) or is_compressed(head) or detect_archive(head)
                if is_candidate or name.endswith(_WIRESHARK_SUFFIXES):
                    chunks = archives.iter_member_chunks(head, stream, errors)
                    members.append(self._write_file(f"{archive.name}/{name}", chunks, listed=True))
                else:
                    skipped_count += 1
        except archives.ARCHIVE_ERRORS as error:
            errors.append(error)
        if not members:
            return [archive]  # reading it reports that it is not a capture
        self._problems += Counter({SKIPPED_FILE_PROBLEM: skipped_count, CORRUPT_ARCHIVE: min(len(errors), 1)})
        members.sort(key=lambda member: member.name)
        return [capture for member in members for capture in self.unpack_file(member, depth + 1)]

    @cached_property
    def _directory(self) -> _ExtractionDirectory:
        return _ExtractionDirectory()

    def _write_file(self, name: str, chunks: Iterable[bytes], listed: bool) -> InputFile:
        """Copy `chunks` to a numbered file. `name` comes from an archive, and is never used as a path."""
        try:
            path = self._directory.path / str(next(self._serial_numbers))
            with path.open("wb") as output:
                for chunk in chunks:
                    self._directory.reserve_bytes(len(chunk))
                    output.write(chunk)
                return InputFile(name, path, output.tell(), listed, temporary_directory=self._directory)
        except OSError as error:
            raise YarnsniffError(f"{name}: cannot extract it to TMPDIR: {error.strerror or error}") from None


def is_container(file: InputFile) -> bool:
    """Return True if the regular `file` is an archive, or may be a concatenation of captures."""
    return _is_container(file, _read_head(file))


def _is_container(file: InputFile, head: bytes) -> bool:
    return bool(detect_archive(head)) or (is_pcap_or_pcapng(head) and _has_second_header(file, head))


def _iter_stored(stream: IO[bytes]) -> Iterator[bytes]:
    return iter(partial(stream.read, CHUNK_SIZE), b"")


def _iter_chunks(
    file: InputFile, problems: Counter[str] | None = None, size: int = CHUNK_SIZE
) -> ChunkGenerator:
    """Yield the decompressed bytes of `file`, up to any corruption, which is counted in `problems`."""
    try:
        yield from read_file_chunks(file.open_stored(), CaptureCounters(), size)
    except CorruptCaptureError as damage:
        if problems is not None:
            problems[damage.problem] += 1


def _read_head(file: InputFile) -> bytes:
    with closing(_iter_chunks(file, size=ARCHIVE_HEAD_SIZE)) as chunks:
        return next(chunks, b"")


def _is_stored_compressed(file: InputFile) -> bool:
    with file.open_stored() as stream:
        return is_compressed(stream.read(_SIGNATURE_SIZE))


def _has_second_header(file: InputFile, head: bytes) -> bool:
    """Return True if the bytes of a file header occur again in `file`, if only in a packet's payload."""
    is_bounded = file.size is not None and _is_stored_compressed(file) and not _has_second_stream(file)
    # A pcapng header has its length in bytes 4 to 8. A long needle makes the search several times faster.
    signature = (
        head[8:_SIGNATURE_SIZE]
        if int.from_bytes(head[:MAGIC_SIZE]) == SECTION_HEADER_BLOCK
        else head[:_SIGNATURE_SIZE]
    )
    with closing(_iter_chunks(file)) as chunks:
        for window_offset, window in _iter_windows(chunks):
            if is_bounded and window_offset > _MAX_DECOMPRESSED_SEARCH_BYTES:
                break
            if window_offset > _MAX_MIXED_FORMAT_SEARCH_BYTES:
                if window.rfind(signature) >= 0:
                    return True
            elif _find_header(window, 0 if window_offset else 1) is not None:
                return True
    return False


def _has_second_stream(file: InputFile) -> bool:
    """Return True if `file` may be a concatenation of compressed files."""
    with file.open_stored() as stream:
        pattern = _STREAM_HEADERS[stream.read(1)[0]]
        return any(pattern.search(window) for _, window in _iter_windows(_iter_stored(stream)))


def _iter_windows(chunks: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
    """Yield each chunk, prefixed with the end of the previous one, and the offset at which that starts."""
    window, window_offset = b"", 0
    for chunk in chunks:
        overlap = window[-_SIGNATURE_SIZE:]
        window_offset += len(window) - len(overlap)
        window = overlap + chunk
        yield window_offset, window


def _find_header(data: bytes, min_offset: int = 0) -> int | None:
    """Return the offset of the first file header in `data`."""
    offsets = []
    for magic in MAGICS:
        offset = data.find(magic, min_offset)
        while offset >= 0 and not is_file_header(data, offset):
            offset = data.find(magic, offset + 1)
        if offset >= 0:
            offsets.append(offset)
    return min(offsets, default=None)


def _split_concatenation(file: InputFile) -> list[InputFile]:
    """Return one `InputFile` for each capture in `file`, which is not compressed."""
    assert file.size is not None
    boundaries = [0]
    while boundaries[-1] < file.size:
        start = boundaries[-1]
        with replace(file, start=start, size=file.size - start).open_stored() as stream:
            start += find_last_packet(_iter_stored(stream))
        with replace(file, start=start, size=file.size - start).open_stored() as stream:
            header_offsets = (
                start + window_offset + offset
                for window_offset, window in _iter_windows(_iter_stored(stream))
                if (offset := _find_header(window)) is not None
            )
            boundaries.append(next(header_offsets, file.size))
    if len(boundaries) == 2:
        return [file]
    return [
        replace(file, start=start, size=end - start, is_directory_entry=True)
        for start, end in pairwise(boundaries)
    ]
