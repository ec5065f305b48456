"""A mapping with a bounded size, for state that must not grow while `live` runs for weeks."""

from collections import OrderedDict

DEFAULT_MAX_SIZE = 50_000


class LruDict[Key, Value](OrderedDict[Key, Value]):
    """Evicts the least recently `put` entry above `max_size`. With None, it keeps the insertion order."""

    def __init__(self, max_size: int | None = DEFAULT_MAX_SIZE) -> None:
        super().__init__()
        self.max_size = max_size
        self.evicted_count = 0

    def put(self, key: Key, value: Value) -> Value:
        """Store `value` as the most recent entry, and return it."""
        self[key] = value
        if self.max_size is not None:
            self.move_to_end(key)
            if len(self) > self.max_size:
                self.popitem(last=False)
                self.evicted_count += 1
        return value
