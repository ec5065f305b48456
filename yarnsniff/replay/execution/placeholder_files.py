"""The constant content of the resources that a replay serves. A node selects an unpacker by file suffix."""

import gzip
import io
import tarfile
import zipfile
from functools import cache

_TEXT = b"A placeholder from yarnsniff replay.\n"
_ENTRY_NAME = "x"  # one character, which bounds the time that a resource's `pattern` takes to match it


def get_placeholder_content(file_name: str) -> bytes:
    """Return a valid archive with one entry if `file_name` has an archive's suffix, or else text."""
    name = file_name.lower()
    return next((content for suffix, content in _build_archives().items() if name.endswith(suffix)), _TEXT)


@cache
def _build_archives() -> dict[str, bytes]:
    """Return an archive for each suffix that a node unpacks."""
    zip_buffer, tar_buffer = io.BytesIO(), io.BytesIO()
    with zipfile.ZipFile(zip_buffer, "w") as zip_file:
        zip_file.writestr(_ENTRY_NAME, _TEXT)
    with tarfile.open(fileobj=tar_buffer, mode="w") as tar_file:
        entry = tarfile.TarInfo(_ENTRY_NAME)
        entry.size = len(_TEXT)
        tar_file.addfile(entry, io.BytesIO(_TEXT))
    return {
        **dict.fromkeys((".jar", ".zip"), zip_buffer.getvalue()),
        **dict.fromkeys((".tar.gz", ".tgz"), gzip.compress(tar_buffer.getvalue())),
        ".tar": tar_buffer.getvalue(),
    }
