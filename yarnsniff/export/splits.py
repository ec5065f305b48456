"""Splits the rows of one capture directory into consecutive ranges, one for each Spark task.

A row depends on all earlier traffic: its connection's handshake, its application's owner, and the secrets
that it may repeat. So each task dissects the stream from its start, decodes the bodies of its own range only,
which is most of the work, and stops at the end of that range. All tasks see the same batches and results.
"""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import pairwise
from math import inf
from zlib import crc32

from yarnsniff.capture import CaptureCounters
from yarnsniff.capture.chunks import CorruptCaptureError, read_file_chunks
from yarnsniff.capture.formats import is_pcap_or_pcapng
from yarnsniff.dissect import CallOrNotice, CallReader, limits
from yarnsniff.errors import YarnsniffError
from yarnsniff.export.directories import CaptureDirectory
from yarnsniff.export.stored_files import HEAD_SIZE, StoredFile, list_stored_files

_BODY_SHARE = 0.65  # of a row's CPU time; a task saves it for each row before its range
_MAX_DEFAULT_SPLIT_COUNT = 6  # a further split would gain under 3%
_MIN_SPLIT_SIZE = 16 << 20
_PROBE_THREAD_COUNT = 16


class SplitReadError(YarnsniffError):
    """A task could not read data that the other tasks of its directory may have read."""


@dataclass(frozen=True)
class DirectorySplit:
    """The results of the batches that start from `start` to before `end`, as fractions of all bytes."""

    directory: CaptureDirectory
    start: float = 0.0
    end: float = inf

    @property
    def is_last(self) -> bool:
        return self.end == inf

    def iter_results(self, reader: CallReader, read_errors: list[str]) -> Iterator[CallOrNotice]:
        """Yield this split's results. `reader` reads the directory, and appends to `read_errors`."""
        counters, is_whole_directory = reader.source.counters, self.is_last and not self.start
        # The oldest is the start of the batch whose results leave the reorder window.
        positions = deque([0.0], maxlen=limits.REORDER_WINDOW_BATCHES + 2)
        for batch, results in reader.iter_batches():
            # The results could duplicate or omit rows of other tasks, or show a secret of the unread data.
            if read_errors and not is_whole_directory:
                raise SplitReadError(read_errors[0])
            positions.append(counters.bytes_read / (counters.bytes_total or 1))
            position = positions[0] if batch else 1.0
            if position >= self.end:
                return
            if position >= self.start:
                yield from results


def choose_split_count(directory_size: int, total_size: int, core_count: int) -> int:
    """Return the directory's share of `core_count`, because further splits would only repeat work."""
    core_share = round(core_count * directory_size / (total_size or 1))
    return max(1, min(core_share, directory_size // _MIN_SPLIT_SIZE, _MAX_DEFAULT_SPLIT_COUNT))


def split_directory(directory: CaptureDirectory, split_count: int) -> list[DirectorySplit]:
    """Return `split_count` splits of equal cost, or one if a file cannot be read by several tasks."""
    if split_count == 1 or (head_checksums := _probe_files(directory)) is None:
        return [DirectorySplit(directory)]
    directory = replace(directory, head_checksums=head_checksums)
    # The split from a to b costs b - _BODY_SHARE * a, so the lengths form a geometric series.
    starts = [(1 - _BODY_SHARE**index) / (1 - _BODY_SHARE**split_count) for index in range(split_count)]
    return [DirectorySplit(directory, start, end) for start, end in pairwise([*starts, inf])]


def _probe_files(directory: CaptureDirectory) -> dict[str, int] | None:
    """Return the head checksum of each file by path, or None if a file is unreadable or needs conversion."""
    files = list_stored_files(directory)
    with ThreadPoolExecutor(_PROBE_THREAD_COUNT) as executor:
        checksums = {
            file.name: checksum
            for file, checksum in zip(files, executor.map(_probe_file, files), strict=True)
            if checksum is not None
        }
    return checksums if len(checksums) == len(files) and not files[0].read_errors else None


def _probe_file(file: StoredFile) -> int | None:
    """Return the head checksum of `file` if it is pcap, pcapng, text or corrupt, and otherwise None.

    The batches of a format that tshark converts depend on timing, and an archive may contain such a format.
    """
    try:
        with file.open_stored() as stream:
            checksum = crc32(stream.read(HEAD_SIZE))
        with closing(read_file_chunks(file.open_stored(), CaptureCounters(), HEAD_SIZE)) as chunks:
            head = next(chunks, b"")
    except OSError:
        return None
    except CorruptCaptureError:
        return checksum
    is_text = head.isascii() and b"\0" not in head
    return checksum if is_pcap_or_pcapng(head) or is_text else None
