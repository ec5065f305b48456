"""The on-disk cache of jars, compiled classes and class archives."""

import fcntl
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from yarnsniff.lab.errors import LabError


def get_cache_directory() -> Path:
    """Return $YARNSNIFF_LAB_CACHE, or the default cache directory of the current user."""
    default = "/var/cache/yarnsniff-lab" if os.getuid() == 0 else "~/.cache/yarnsniff-lab"
    return Path(os.environ.get("YARNSNIFF_LAB_CACHE") or default).expanduser().absolute()


def find_entry(name: str) -> Path | None:
    """Return the directory of the cache entry `name`, or None if it does not exist."""
    directory = get_cache_directory() / name
    return directory if os.path.exists(directory) else None


def get_or_create_entry(name: str, populate: Callable[[Path], object]) -> Path:
    """Return the directory of the cache entry `name`, calling `populate(directory)` if it is missing.

    The entry appears atomically, and a file lock lets only one process populate it.
    """
    if existing := find_entry(name):
        return existing
    directory = get_cache_directory() / name
    try:
        directory.parent.mkdir(parents=True, exist_ok=True)
        lock_file = directory.with_name(f".{directory.name}.lock").open("w")
    except OSError as error:
        raise LabError(
            f"cannot write to {directory.parent}: {error.strerror} (see YARNSNIFF_LAB_CACHE)"
        ) from None
    with lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        if not directory.exists():
            with tempfile.TemporaryDirectory(prefix=".", dir=directory.parent) as temporary_directory:
                partial = Path(temporary_directory, "partial")
                partial.mkdir()
                populate(partial)
                partial.rename(directory)
    return directory
