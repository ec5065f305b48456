"""Finds capture directories on any pyarrow file system. Each directory is one stream."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pyarrow import ArrowException, fs

from yarnsniff.errors import YarnsniffError
from yarnsniff.export.s3a import SCHEME_PREFIX, resolve_s3a_location
from yarnsniff.schema.secrets import MASK

_HIDDEN_PREFIXES = (".", "_")  # as in Spark and Hadoop: checksums, markers and unfinished files
_URI_CREDENTIALS = re.compile(r"(?<=://)[^/:@\s]*:\S*(?=@)")  # a secret key may contain slashes


@dataclass
class CaptureDirectory:
    filesystem: Any
    path: str
    sizes: dict[str, int] = field(default_factory=dict)  # of its files, by path
    head_checksums: dict[str, int] = field(default_factory=dict)  # by path; set if several tasks read it

    @property
    def total_size(self) -> int:
        return sum(self.sizes.values())


def find_capture_directories(
    locations: Iterable[str], filesystem: Any, s3a_properties: Mapping[str, str]
) -> list[CaptureDirectory]:
    """Return the directories under `locations` that contain files, largest first.

    A location is a path or URI of a directory or of one file. If `filesystem` is not None, it is a path on
    that pyarrow file system.
    """
    directories: dict[tuple[str, str], CaptureDirectory] = {}
    for location in locations:
        try:
            location_filesystem, path = (
                (filesystem, location) if filesystem else _resolve_location(location, s3a_properties)
            )
            files = _list_files(location_filesystem, path)
        except (OSError, ValueError, ArrowException) as error:
            raise YarnsniffError(_URI_CREDENTIALS.sub(MASK, f"{location}: {error}")) from None
        authority = "/".join(location.split("/")[:3]) if "://" in location else ""
        for file in files:
            parent = file.path.rpartition("/")[0]
            directories.setdefault((authority, parent), CaptureDirectory(location_filesystem, parent)).sizes[
                file.path
            ] = file.size
    return sorted(directories.values(), key=lambda directory: -directory.total_size)


def _resolve_location(location: str, s3a_properties: Mapping[str, str]) -> Any:
    """Return the pyarrow file system and the path of `location`."""
    if location.lower().startswith(SCHEME_PREFIX):
        return resolve_s3a_location(location, s3a_properties)
    if "://" in location or location.startswith("file:/"):
        return fs.FileSystem.from_uri(location)
    return fs.LocalFileSystem(), Path(os.path.abspath(location)).as_posix()


def _list_files(filesystem: Any, path: str) -> list[Any]:
    """Return the FileInfo of the file `path`, or of each non-hidden file below the directory `path`.

    Raise FileNotFoundError if there is none.
    """
    root = filesystem.get_file_info(path)
    is_directory = root.type == fs.FileType.Directory
    files = [
        entry
        for entry in (
            filesystem.get_file_info(fs.FileSelector(path, recursive=True)) if is_directory else [root]
        )
        if entry.is_file
        and not any(
            name.startswith(_HIDDEN_PREFIXES) for name in entry.path.removeprefix(root.path).split("/")
        )
    ]
    if not files:
        raise FileNotFoundError("no files found")
    return files
