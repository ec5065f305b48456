"""Collections whose items are on disk, so that memory does not grow with the length of a recording.

All share one temporary SQLite database, which has no name in the file system and ends with the last of them.
An item must not be changed, since an access returns a copy.
"""

import itertools
import pickle
import sqlite3
import threading
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, overload

from yarnsniff.replay.errors import ReplayError

_MIN_COMPRESSED_SIZE = 4096  # bytes; a smaller item takes longer to compress than to pickle
_MAX_PENDING_SIZE, _ITEM_OVERHEAD = 1 << 20, 512  # bytes
_PICKLE_PREFIX = b"\x80"
_SORT_STATEMENT = """
    INSERT INTO items SELECT ?, row_number() OVER (ORDER BY sort_key, position) - 1, NULL, value
    FROM items WHERE list = ?
"""


class _Database:
    def __init__(self) -> None:
        self._connection = sqlite3.connect("", check_same_thread=False, autocommit=True)
        weakref.finalize(self, self._connection.close)
        self._lock = threading.Lock()
        self.list_ids = itertools.count()
        self.execute("PRAGMA journal_mode = OFF")
        self.execute("CREATE TABLE items (list, position, sort_key, value, PRIMARY KEY (list, position))")
        self.execute("BEGIN")

    def __reduce__(self) -> tuple[Callable[[], _Database], tuple[()]]:
        """Pickle by reference, so that an item can contain a spooled collection."""
        return _get_database, ()

    def execute(self, statement: str, *parameters: object) -> Any:
        """Return the first row of the result, or None."""
        try:
            with self._lock:
                return self._connection.execute(statement, parameters).fetchone()
        except sqlite3.Error as error:
            raise ReplayError(f"cannot use a temporary file: {error}; set TMPDIR to another disk") from error


_databases = weakref.WeakValueDictionary[None, _Database]()


def _get_database() -> _Database:
    return _databases.get(None) or _databases.setdefault(None, _Database())


_loaded_items = ContextVar[dict[tuple[int, int], Any] | None]("loaded_items", default=None)


@contextmanager
def cache_loaded_items() -> Iterator[None]:
    """Keep each loaded item until the block ends, for code that iterates over one attempt repeatedly."""
    with _loaded_items.set({}):
        yield


class _LazySequence[Item](Sequence[Item]):
    """Equals any sequence with equal items. A slice is a tuple."""

    def _load_item(self, index: int) -> Item:
        raise NotImplementedError

    @overload
    def __getitem__(self, index: int) -> Item: ...

    @overload
    def __getitem__(self, index: slice) -> tuple[Item, ...]: ...

    def __getitem__(self, index: int | slice) -> Item | tuple[Item, ...]:
        indexes = range(len(self))
        if isinstance(index, slice):
            return tuple(map(self._load_item, indexes[index]))
        return self._load_item(indexes[index])

    def __iter__(self) -> Iterator[Item]:
        return map(self._load_item, range(len(self)))

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Sequence)
            and len(self) == len(other)
            and all(left == right for left, right in zip(self, other, strict=True))
        )

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self)}>"


class SpooledList[Item](_LazySequence[Item]):
    def __init__(self, items: Iterable[Item] = ()) -> None:
        self._database = _get_database()
        self._id, self._length = next(self._database.list_ids), 0
        self._default: Any = None
        for item in items:
            self.append(item)

    @classmethod
    def from_default(cls, default: Item, length: int) -> SpooledList[Item]:
        """Return the equivalent of `[default] * length`, in constant time."""
        result = cls()
        result._default, result._length = default, length
        return result

    @classmethod
    def from_unsorted(cls, items: Iterable[Item], key: Callable[[Item], float]) -> SpooledList[Item]:
        """Return the equivalent of `sorted(items, key=key)`."""
        unsorted = cls()
        for item in items:
            unsorted.append(item, key(item))
        return unsorted.to_sorted()

    def to_sorted(self) -> SpooledList[Item]:
        """Move the items to a new list, in the order of the `sort_key` that each was appended with."""
        result = SpooledList[Item]()
        self._database.execute(_SORT_STATEMENT, result._id, self._id)
        self._database.execute("DELETE FROM items WHERE list = ?", self._id)
        result._length, self._length = self._length, 0
        return result

    def __len__(self) -> int:
        return self._length

    def __setitem__(self, index: int, item: Item) -> None:
        self._store_item(range(self._length)[index], item)

    def append(self, item: Item, sort_key: float | None = None) -> None:
        self._store_item(self._length, item, sort_key)
        self._length += 1

    def _store_item(self, index: int, item: Item, sort_key: float | None = None) -> None:
        value = pickle.dumps(item, pickle.HIGHEST_PROTOCOL)
        if len(value) >= _MIN_COMPRESSED_SIZE:
            value = zlib.compress(value, 1)
        self._database.execute("REPLACE INTO items VALUES (?, ?, ?, ?)", self._id, index, sort_key, value)

    def _load_item(self, index: int) -> Item:
        cache: dict[tuple[int, int], Item] | None = _loaded_items.get()
        if cache is None:
            return self._read_item(index)
        if (key := (self._id, index)) not in cache:
            cache[key] = self._read_item(index)
        return cache[key]

    def _read_item(self, index: int) -> Item:
        row = self._database.execute(
            "SELECT value FROM items WHERE list = ? AND position = ?", self._id, index
        )
        item: Item = self._default
        if row:
            item = pickle.loads(row[0] if row[0].startswith(_PICKLE_PREFIX) else zlib.decompress(row[0]))
        return item


class SpooledGroups[Key, Item]:
    """Lists that are only appended to and iterated over. Their items are stored many at once."""

    def __init__(self) -> None:
        self._pages: dict[Key, SpooledList[list[Item]]] = defaultdict(SpooledList)
        self._pending_items: dict[Key, list[Item]] = defaultdict(list)
        self._pending_size = 0

    def append(self, key: Key, item: Item, size: int = 0) -> None:
        """Append `item`, whose content takes about `size` bytes, to the list `key`."""
        self._pending_items[key].append(item)
        self._pending_size += size + _ITEM_OVERHEAD
        if self._pending_size >= _MAX_PENDING_SIZE:
            for pending_key, items in self._pending_items.items():
                self._pages[pending_key].append(items)
            self._pending_items.clear()
            self._pending_size = 0

    def iter_items(self, key: Key) -> Iterator[Item]:
        return itertools.chain(
            itertools.chain.from_iterable(self._pages.get(key, ())), self._pending_items.get(key, ())
        )


class MappedSequence[Source, Item](_LazySequence[Item]):
    """A view of `items` that calls `convert` on each access."""

    def __init__(self, convert: Callable[[Source], Item], items: Sequence[Source]) -> None:
        self._convert, self._items = convert, items

    def __len__(self) -> int:
        return len(self._items)

    def _load_item(self, index: int) -> Item:
        return self._convert(self._items[index])


class SpooledDict[Key, Value](Mapping[Key, Value]):
    """Keeps its keys in memory. A key gives the same object while any reference to that object exists."""

    def __init__(self) -> None:
        self._indexes: dict[Key, int] = {}
        self._values = SpooledList[Value]()
        self._loaded = weakref.WeakValueDictionary[Key, Value]()

    def __setitem__(self, key: Key, value: Value) -> None:
        self._indexes[key], self._loaded[key] = len(self._values), value
        self._values.append(value)

    def __getitem__(self, key: Key) -> Value:
        if (value := self._loaded.get(key)) is None:
            value = self._loaded[key] = self._values[self._indexes[key]]
        return value

    def __contains__(self, key: object) -> bool:
        return key in self._indexes

    def __iter__(self) -> Iterator[Key]:
        return iter(self._indexes)

    def __len__(self) -> int:
        return len(self._indexes)


class MappedDict[Key, Source, Value](Mapping[Key, Value]):
    """A view of `entries` that calls `convert` on each access of a value."""

    def __init__(self, convert: Callable[[Source], Value], entries: Mapping[Key, Source]) -> None:
        self._convert, self._entries = convert, entries

    def __getitem__(self, key: Key) -> Value:
        return self._convert(self._entries[key])

    def __iter__(self) -> Iterator[Key]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)
