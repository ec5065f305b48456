"""Caches that map encoded field values to their JSON, and share one memory limit."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

MAX_TOTAL_SIZE = 24 << 20
MAX_ENTRY_SIZE = 4 << 10  # larger values rarely repeat, and their sub-messages are cached separately
MAX_TEXT_ENTRY_SIZE = 256 << 10  # containers share long class paths, which are slow to mask
ENTRY_OVERHEAD = 160


class JsonCache(dict[Any, bytes]):
    """Maps a value to `prefix + convert(value)`. A hit is one dict lookup, and runs no Python code."""

    __slots__ = ("convert", "max_entry_size", "prefix", "size")

    def __init__(
        self, convert: Callable[[Any], bytes], prefix: bytes = b"", max_entry_size: int = MAX_ENTRY_SIZE
    ) -> None:
        self.convert = convert
        self.prefix = prefix
        self.max_entry_size = max_entry_size
        self.size = 0

    def __missing__(self, value: Any) -> bytes:
        global _total_size
        json = self.prefix + self.convert(value)
        size = len(json) + len(value) + ENTRY_OVERHEAD if type(value) is bytes else 2 * ENTRY_OVERHEAD
        if size < self.max_entry_size:
            if not self.size:
                _nonempty_caches.append(self)
            self[value] = json
            self.size += size
            _total_size += size
            if _total_size > MAX_TOTAL_SIZE:
                _evict_largest_caches()
        return json


_nonempty_caches: list[JsonCache] = []
_total_size = 0


def _evict_largest_caches() -> None:
    """Clear the largest caches, whose values repeat least, until a quarter of the limit is free."""
    global _total_size
    _nonempty_caches.sort(key=attrgetter("size"))
    _total_size = sum(cache.size for cache in _nonempty_caches)
    while _total_size > MAX_TOTAL_SIZE * 3 // 4 and _nonempty_caches:
        cache = _nonempty_caches.pop()
        cache.clear()
        _total_size -= cache.size
        cache.size = 0
