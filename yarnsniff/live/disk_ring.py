"""The flight recorder's files: a ring of recent packets, and the incident captures copied from it.

The ring consists of short pcapng sections. Sections can be concatenated, so saving an incident is a copy.
A write either ends on a block boundary or is rolled back, so the files are valid whenever the process stops.
"""

import errno
import fcntl
import io
import os
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from yarnsniff.capture.segment import Packet
from yarnsniff.capture.writer import PcapngWriter
from yarnsniff.errors import YarnsniffError

SECTION_SECONDS = 5.0
_MAX_SECTION_BYTES = 4 << 20
_RING_FILE_COUNT = 16
_MAX_COPY_BYTES = 16 << 20  # for each batch, so that saving does not delay the capture
_FILE_NAME_PATTERN = "[0-9]" * 12 + ".pcapng"


class QuotaExceededError(OSError):
    def __init__(self) -> None:
        super().__init__(errno.EDQUOT, "the saved captures have reached their size limit")


class PrivateFile:
    """A new file that only its owner can read, since raw packets hold secrets."""

    def __init__(self, path: Path) -> None:
        self.path, self.size = path, 0
        self._file = io.FileIO(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), "r+")

    def append(self, data: bytes) -> None:
        """Append all of `data`, or nothing if the write fails."""
        written = 0
        try:
            while written < len(data):
                written += os.pwrite(self._file.fileno(), data[written:], self.size + written)
        except OSError:
            self._file.truncate(self.size)
            raise
        self.size += written

    def read(self, start: int, end: int) -> bytes:
        return os.pread(self._file.fileno(), end - start, start)

    def __del__(self) -> None:
        # A ring file may be deleted while a save still has to copy from it, so its last user closes it.
        if hasattr(self, "_file"):
            self._file.close()


@dataclass(slots=True)
class FileExtent:
    file: PrivateFile
    start: int
    end: int


@dataclass(slots=True)
class RingSection(FileExtent):
    start_time: float
    first_packet_number: int  # of the first packet of its first batch


def encode_pcapng(packets: Iterable[Packet], comment: str) -> bytes:
    buffer = io.BytesIO()
    writer = PcapngWriter(buffer, [comment])
    for packet in packets:
        writer.write(packet)
    return buffer.getvalue()


class DiskRing:
    def __init__(self, directory: Path, max_size: int, retention: float) -> None:
        """Lock `directory`. `retention` is the age in seconds of the oldest section that can be saved."""
        directory.mkdir(mode=0o700, exist_ok=True)
        self._lock = os.open(directory, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._lock)
            raise YarnsniffError(f"{directory.parent}: another yarnsniff is recording there") from None
        self._directory, self._max_size, self._retention = directory, max_size, retention
        self._full_files = deque(
            (path, path.stat().st_size) for path in sorted(directory.glob(_FILE_NAME_PATTERN))
        )
        self._file_number = int(self._full_files[-1][0].stem) if self._full_files else 0
        self._file = self._create_file()
        self._sections: deque[RingSection] = deque()
        self.dropped_until = float("-inf")  # start of the newest section that the size limit removed
        self._buffer = io.BytesIO()
        self._writer: PcapngWriter | None = None

    def write(self, packets: list[Packet], now: float, first_packet_number: int) -> FileExtent:
        if self._file.size >= self._max_size // _RING_FILE_COUNT:
            successor = self._create_file()
            self._full_files.append((self._file.path, self._file.size))
            self._file, self._writer = successor, None
        if self._writer is None or self._is_section_full(self._sections[-1], now):
            self._writer = PcapngWriter(self._buffer)
            self._sections.append(
                RingSection(self._file, self._file.size, self._file.size, now, first_packet_number)
            )
        for packet in packets:
            self._writer.write(packet)
        data, start = self._buffer.getvalue(), self._file.size
        self._buffer.seek(0)
        self._buffer.truncate()
        while (
            self._full_files
            and sum(size for _, size in self._full_files) + start + len(data) > self._max_size
        ):
            self._drop_oldest()
        try:
            self._file.append(data)
        except OSError:
            self._writer = None
            if self._full_files:  # the disk is smaller than the ring, so new packets replace old ones sooner
                self._drop_oldest()
            raise
        finally:
            while self._sections[0].start_time < now - self._retention - SECTION_SECONDS:
                self._sections.popleft()
        self._sections[-1].end = self._file.size
        return FileExtent(self._file, start, self._file.size)

    def get_sections_since(self, time: float) -> list[RingSection]:
        """Return the sections that have the packets from `time` on, and end the current section."""
        self._writer = None
        return [section for section in self._sections if section.start_time + SECTION_SECONDS >= time]

    def close(self) -> None:
        if not self._file.size:
            self._file.path.unlink(missing_ok=True)
        os.close(self._lock)

    @staticmethod
    def _is_section_full(section: RingSection, now: float) -> bool:
        return (
            now - section.start_time >= SECTION_SECONDS or section.end - section.start >= _MAX_SECTION_BYTES
        )

    def _create_file(self) -> PrivateFile:
        self._file_number += 1
        return PrivateFile(self._directory / f"{self._file_number:012}.pcapng")

    def _drop_oldest(self) -> None:
        path, _ = self._full_files.popleft()
        path.unlink(missing_ok=True)
        while self._sections and self._sections[0].file.path == path:
            self.dropped_until = self._sections.popleft().start_time


class IncidentWriter:
    """Copies an incident from the ring: the earlier sections, then each new write until `end_time`."""

    def __init__(
        self, file: PrivateFile, past_extents: Iterable[FileExtent], start_time: float, end_time: float
    ) -> None:
        self.file, self.start_time, self.end_time = file, start_time, end_time
        self.pending_extents = deque(past_extents)
        self.is_complete = False  # nothing more will be added to `pending_extents`

    def copy_pending_extents(self, quota: int) -> int:
        """Copy some pending extents, and return their size. Raise QuotaExceededError above `quota`."""
        copied_bytes = 0
        while self.pending_extents and copied_bytes < _MAX_COPY_BYTES:
            extent = self.pending_extents.popleft()
            copied_bytes += extent.end - extent.start
            if copied_bytes > quota:
                raise QuotaExceededError
            self.file.append(extent.file.read(extent.start, extent.end))
        return copied_bytes
