"""A cache for small values that recur, such as serialized ids and resources."""


class BoundedCache[Key, Value](dict[Key, Value]):
    """Is cleared when it is full. Unlike with an `LruDict`, a hit runs no Python code."""

    def __init__(self, max_count: int, max_key_size: int = 512) -> None:
        self._max_count, self._max_key_size = max_count, max_key_size

    def put(self, key: Key, value: Value, key_size: int) -> Value:
        """Store `value` unless `key_size` exceeds `max_key_size`, and return it."""
        if key_size <= self._max_key_size:
            if len(self) >= self._max_count:
                self.clear()
            self[key] = value
        return value
