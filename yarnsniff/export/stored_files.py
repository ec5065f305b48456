"""Reads the files of a capture directory from its pyarrow file system."""

import io
from collections import Counter
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, cast
from zlib import crc32

from pyarrow import ArrowException

from yarnsniff.capture import CaptureCounters, CaptureFiles
from yarnsniff.capture.chunks import CHUNK_SIZE
from yarnsniff.capture.inputs import InputFile
from yarnsniff.capture.source import PacketBlock
from yarnsniff.errors import YarnsniffError
from yarnsniff.export.directories import CaptureDirectory

HEAD_SIZE = 4096
_MAX_READ_AHEAD_SIZE = 4 << 20


@dataclass(frozen=True)
class StoredFile(InputFile):
    """A capture file on a pyarrow file system. An error is counted in `problems` and ends the file."""

    filesystem: Any = None
    head_checksum: int | None = None  # the expected CRC-32 of the first HEAD_SIZE bytes
    problems: Counter[str] = field(default_factory=Counter)
    # Errors of the file system, recorded here because a decompressor reports them as corruption.
    read_errors: list[str] = field(default_factory=list)

    def open_stored(self) -> IO[bytes]:
        return cast(IO[bytes], _ReadAheadFile(self))

    def iter_packet_blocks(
        self, counters: CaptureCounters, display_filter: str | None = None, chunk_size: int = CHUNK_SIZE
    ) -> Generator[PacketBlock]:
        file_counters = CaptureCounters(problems=self.problems)
        try:
            for block in super().iter_packet_blocks(file_counters, display_filter, chunk_size):
                counters.bytes_read += file_counters.bytes_read
                file_counters.bytes_read = 0
                yield block
        except (YarnsniffError, OSError) as error:
            self.problems[str(error).removeprefix(f"{self.name}: ")] += 1


class _ReadAheadFile(io.RawIOBase):
    """Reads `file` in ranges that double in size, because each range costs a request to an object store."""

    def __init__(self, file: StoredFile) -> None:
        self._file = file
        self._native_file: Any = None
        self._offset, self._end = file.start, file.start + (file.size or 0)
        self._buffer, self._range_size = io.BytesIO(), CHUNK_SIZE

    def read(self, size: int = -1) -> bytes:
        """Return `size` bytes, or fewer only at the end of the file."""
        data = self._buffer.read(size)
        while len(data) != size and self._offset < self._end:
            self._buffer = io.BytesIO(self._read_range(min(self._range_size, self._end - self._offset)))
            self._range_size = min(2 * self._range_size, _MAX_READ_AHEAD_SIZE)
            data += self._buffer.read(size - len(data))
        return data

    def close(self) -> None:
        if self._native_file is not None:
            self._native_file.close()
        super().close()

    def _read_range(self, size: int) -> bytes:
        try:
            if self._native_file is None:
                self._native_file = self._file.filesystem.open_input_file(self._file.name)
            data: bytes = self._native_file.read_at(size, self._offset)
            checksum = self._file.head_checksum if self._offset == 0 else None
            if not data or (checksum is not None and checksum != crc32(data[:HEAD_SIZE])):
                raise OSError("the file was overwritten after it was listed")
        except (OSError, ArrowException) as error:
            self._file.read_errors.append(f"{self._file.name}: {error}")
            raise OSError(str(error)) from None
        self._offset += len(data)
        return data


def list_stored_files(directory: CaptureDirectory) -> list[StoredFile]:
    """Return the files of `directory`, which share one `read_errors` list."""
    read_errors: list[str] = []
    return [
        StoredFile(
            path,
            Path(path),
            size,
            filesystem=directory.filesystem,
            head_checksum=directory.head_checksums.get(path),
            read_errors=read_errors,
        )
        for path, size in sorted(directory.sizes.items())
    ]


class DirectoryCaptureFiles(CaptureFiles):
    """The files of a CaptureDirectory as one capture source."""

    def __init__(self, directory: CaptureDirectory) -> None:
        self._stored_files = list_stored_files(directory)
        self.read_errors = self._stored_files[0].read_errors
        super().__init__(self._stored_files)

    def iter_file_problems(self) -> Iterator[tuple[str, str]]:
        """Return the path and the description of each problem in a file. Call it after reading the stream."""
        return ((file.name, problem) for file in self._stored_files for problem in file.problems)
