"""Reads the members of tar and zip archives."""

import io
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import IO

from yarnsniff.capture.chunks import CHUNK_SIZE, ChunkGenerator
from yarnsniff.capture.inputs import InputFile

ARCHIVE_ERRORS = (
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    OSError,
    RuntimeError,
    ValueError,
)


def iter_member_chunks(head: bytes, stream: IO[bytes], errors: list[Exception]) -> Iterator[bytes]:
    """Yield a member's bytes up to the first error, so that a truncated archive loses only its tail."""
    yield head
    try:
        yield from iter(partial(stream.read, CHUNK_SIZE), b"")
    except ARCHIVE_ERRORS as error:
        errors.append(error)


def iter_zip_members(archive: InputFile) -> Iterator[tuple[str, IO[bytes]]]:
    with zipfile.ZipFile(archive.source) as reader:
        for member in reader.infolist():
            if not member.is_dir():
                with reader.open(member) as stream:
                    yield member.filename, stream


class _ChunkStream(io.RawIOBase):
    """A file object for tarfile's stream mode, which accepts reads of any length."""

    def __init__(self, chunks: ChunkGenerator) -> None:
        self._chunks = chunks

    def read(self, size: int = -1) -> bytes:
        return next(self._chunks, b"")


def iter_tar_members(chunks: ChunkGenerator) -> Iterator[tuple[str, IO[bytes]]]:
    with (
        closing(chunks),
        tarfile.open(fileobj=_ChunkStream(chunks), mode="r|", errors="replace") as reader,
    ):
        for member in reader:
            if member.isfile() and (stream := reader.extractfile(member)):
                yield member.name, stream
