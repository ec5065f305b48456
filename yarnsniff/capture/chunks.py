"""Reads a file or pipe in large chunks, and decompresses it if necessary."""

import io
from collections.abc import Callable, Generator, Iterator
from importlib import import_module
from pathlib import Path
from typing import IO, Any

from yarnsniff.capture.segment import CaptureCounters

CHUNK_SIZE = 64 << 10  # fits in the CPU cache, and the allocator reuses blocks of this size
IDLE_SECONDS = 0.2
_PIPE_BACKLOG = 16  # chunks

_COMPRESSIONS = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bz2",
    b"\xfd7zXZ\0": "lzma",
    b"\x28\xb5\x2f\xfd": "compression.zstd",
}
_MAGIC_SIZE = max(map(len, _COMPRESSIONS))

ChunkGenerator = Generator[bytes]
ChunkReader = Callable[[IO[bytes]], ChunkGenerator]


class CorruptCaptureError(Exception):
    """The remainder of the input cannot be read."""

    reason = "corrupt"

    @property
    def problem(self) -> str:
        return f"{self.reason} files, read up to the error"


class TruncatedCaptureError(CorruptCaptureError):
    """The input ends inside a header, a packet or a compressed stream."""

    reason = "truncated"


def is_compressed(head: bytes) -> bool:
    return head.startswith(tuple(_COMPRESSIONS))


class _CountingReader:
    """Wraps a file to expose its magic bytes as `head` and to count the bytes read. Reads may be short."""

    def __init__(self, file: IO[bytes], counters: CaptureCounters) -> None:
        self._read = getattr(file, "read1", file.read)
        self._counters = counters
        self.head = b""
        while len(self.head) < _MAGIC_SIZE and (data := self._read(_MAGIC_SIZE)):
            self.head += data

    def read(self, size: int) -> bytes:
        data, self.head = self.head[:size], self.head[size:]
        data = data or self._read(size)
        self._counters.bytes_read += len(data)
        return data


def _iter_decompressed(file: IO[bytes], counters: CaptureCounters) -> Iterator[bytes]:
    """Yield the data of `file` as it becomes available, decompressed according to its magic bytes."""
    reader = _CountingReader(file, counters)
    module_name = next((name for magic, name in _COMPRESSIONS.items() if reader.head.startswith(magic)), None)
    if module_name is None:
        yield from iter(lambda: reader.read(CHUNK_SIZE), b"")
        return
    try:
        # read1 returns all data before a truncation, which read would discard when it raises.
        with import_module(module_name).open(reader) as decompressed:
            yield from iter(lambda: decompressed.read1(CHUNK_SIZE), b"")
    except EOFError:
        raise TruncatedCaptureError from None
    except Exception as error:  # each decompressor has its own exception type
        raise CorruptCaptureError from error


def read_file_chunks(file: IO[bytes], counters: CaptureCounters, size: int = CHUNK_SIZE) -> ChunkGenerator:
    """Yield chunks of at least `size` bytes, and then the remainder.

    `file` is closed before the last chunk is yielded, so that merging many small files needs few descriptors.
    """
    buffered: list[bytes] = []
    buffered_size = 0
    try:
        with file:
            for piece in _iter_decompressed(file, counters):
                buffered.append(piece)
                buffered_size += len(piece)
                if buffered_size >= size:
                    yield b"".join(buffered)
                    buffered, buffered_size = [], 0
    except CorruptCaptureError:
        yield from filter(None, [b"".join(buffered)])
        raise
    yield from filter(None, [b"".join(buffered)])


def read_pipe_chunks(file: IO[bytes], counters: CaptureCounters) -> ChunkGenerator:
    """Yield the data of `file` as it arrives, and an empty chunk periodically while no data arrives."""
    from queue import Empty, Queue
    from threading import Thread

    queue: Queue[bytes | Exception | None] = Queue(_PIPE_BACKLOG)

    def fill_queue() -> None:
        try:
            with file:
                for piece in _iter_decompressed(file, counters):
                    queue.put(piece)
            queue.put(None)
        except Exception as error:
            queue.put(error)

    # Decompressors have no non-blocking mode, so a thread does the blocking reads.
    Thread(target=fill_queue, daemon=True).start()
    timeout = IDLE_SECONDS
    while True:
        try:
            item = queue.get(timeout=timeout)
        except Empty:
            item = b""
        if item is None:
            return
        if isinstance(item, Exception):
            raise item
        timeout = IDLE_SECONDS / 20 if item else IDLE_SECONDS
        yield item


class FixedSizeFile(io.FileIO):
    """Reads at most `size` bytes from offset `start`, so that all readers of a growing file get the same
    data.
    """

    def __init__(self, path: Path, size: int, start: int = 0) -> None:
        super().__init__(path)
        self.seek(start)
        self._end = start + size

    def read(self, size: int | None = -1, /) -> bytes:
        remaining_size = self._end - self.tell()
        return super().read(remaining_size if size is None or size < 0 else min(size, remaining_size))


class NonClosingFile(io.RawIOBase):
    """Wraps a caller's file object, which stays open when the wrapper is closed."""

    def __init__(self, file: IO[bytes]) -> None:
        self._read = getattr(file, "read1", file.read)

    def read(self, size: int = -1) -> Any:
        return self._read(size)
