"""The secrets seen in one capture, which stay masked wherever a later string repeats them.

A repetition is overwritten in the body's bytes with `HIDDEN`, which `mask_text` displays as `<masked>`.
Caches are keyed by those bytes, so none of them needs to be invalidated when a secret is added.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from yarnsniff.schema.body import BodyType
from yarnsniff.schema.encoding import BodyError
from yarnsniff.schema.masking.contents import classify_fields, read_contents
from yarnsniff.schema.masking.matcher import MIN_LENGTH, ClassifiedValue, SecretMatcher, ValueKind
from yarnsniff.schema.masking.scanner import rewrite_strings
from yarnsniff.schema.masking.values import classify_text
from yarnsniff.schema.text_masking.free_text import HIDDEN, mask_text

_MAX_CACHE_SIZE = 4 << 20
_CACHE_ENTRY_OVERHEAD = 150
_MAX_RECENT_VALUES = 20_000


def find_values(body_type: BodyType, bodies: Sequence[bytes]) -> set[ClassifiedValue]:
    """Returns the values that are masked in `bodies`, for `KnownSecrets.add_values`."""
    if body_type.is_protobuf:
        return read_contents(body_type.descriptor, bodies).values
    found: set[ClassifiedValue] = set()
    for body in set(bodies):
        with suppress(BodyError):
            found.update(classify_fields(body_type.to_dict(body, show_secrets=True)))
    return found


class KnownSecrets:
    def __init__(self) -> None:
        self._matcher: SecretMatcher | None = None
        self._recent_values: set[ClassifiedValue] = set()
        self._cache: dict[bytes, bytes] = {}
        self._cache_size = 0
        self.is_empty = True

    def add_body_secrets(self, body_type: BodyType, body: bytes) -> None:
        self.add_values(find_values(body_type, [body]))

    def add_text_secrets(self, text: str) -> None:
        self.add_values(classify_text(text))

    def add_values(self, values: Iterable[ClassifiedValue]) -> None:
        if len(self._recent_values) > _MAX_RECENT_VALUES:
            self._recent_values.clear()
        for kind, value in set(values) - self._recent_values:
            self._matcher = self._matcher or SecretMatcher()
            if len(value) < _CACHE_ENTRY_OVERHEAD:
                self._recent_values.add((kind, value))
            if self._matcher.add_value(kind, value):
                self._clear_cache()
            self.is_empty &= kind is ValueKind.PUBLIC

    def mask_text(self, text: str) -> str:
        """Masks the known secrets in `text`, and all that `mask_text` recognises without context."""
        return mask_text(self.replace_in_text(text))

    def replace_in_text(self, text: str) -> str:
        return self.replace_in_bytes(text.encode(errors="replace")).decode(errors="replace")

    def replace_in_bytes(self, data: bytes) -> bytes:
        """Returns `data` at the same length, with `HIDDEN` in place of each byte of a known secret."""
        if self.is_empty or self._matcher is None or len(data) < MIN_LENGTH:
            return data
        if (cached := self._cache.get(data)) is not None:
            return cached
        buffer = bytearray(data)
        for start, end in self._matcher.find_spans(data):
            buffer[start:end] = HIDDEN.encode() * (end - start)
        if self._cache_size > _MAX_CACHE_SIZE:
            self._clear_cache()
        self._cache_size += len(data) + _CACHE_ENTRY_OVERHEAD
        result = self._cache[data] = data if buffer == data else bytes(buffer)
        return result

    def is_repeated_in(self, body_type: BodyType, bodies: Sequence[bytes]) -> bool:
        """Returns whether a displayed string of any of `bodies` repeats a known secret."""
        if self.is_empty:
            return False
        strings = read_contents(body_type.descriptor, bodies).strings if body_type.is_protobuf else bodies
        return any(self.replace_in_bytes(string) != string for string in strings)

    def replace_in_body(self, body_type: BodyType, body: bytes) -> bytes:
        """Returns a body of the same length and structure, whose strings repeat no known secret."""
        if not self.is_repeated_in(body_type, [body]):
            return body
        if body_type.is_protobuf:
            with suppress(BodyError):
                return rewrite_strings(body_type.descriptor, body, self.replace_in_bytes)
        return self.replace_in_bytes(body)

    def _clear_cache(self) -> None:
        self._cache.clear()
        self._cache_size = 0
