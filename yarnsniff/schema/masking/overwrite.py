"""Overwrites the secrets in a protobuf body without changing any length, by the same rules as its JSON."""

import re
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any, ClassVar, NamedTuple

from google.protobuf.descriptor import Descriptor, FieldDescriptor

from yarnsniff.schema import secrets
from yarnsniff.schema.encoding import (
    END_GROUP,
    FIXED32,
    FIXED64,
    LENGTH_DELIMITED,
    MAX_NESTING_DEPTH,
    START_GROUP,
    VARINT,
    BodyError,
    read_field,
    read_varint,
)
from yarnsniff.schema.json_codec.field_converter import (
    get_field_key,
    get_key_value_field_names,
    is_command_field,
)
from yarnsniff.schema.json_codec.scalars import decode_utf8
from yarnsniff.schema.reused_fields import get_reused_field

FILLER = b"*"
_MAX_CACHED_MESSAGE_SIZE, _MAX_CACHED_TEXT_SIZE = 512, 16 << 10
_MAX_TOTAL_CACHE_SIZE = 8 << 20
_CACHE_ENTRY_OVERHEAD = 100
_GROUP_ERROR = "the body contains a group, which Hadoop never sends"
_VARINT_TAGS = frozenset(range(8, 128, 8))  # those of one byte
# Consecutive varint, 64-bit and 32-bit fields with tags of one or two bytes.
_NUMERIC_FIELDS = re.compile(
    b"(?:%b){1,64}"
    % b"|".join(
        rb"(?:[%b]|[%b][\x01-\x7f])%b"
        % (
            re.escape(bytes(range(8 | wire_type, 128, 8))),
            re.escape(bytes(range(128 | wire_type, 256, 8))),
            value,
        )
        for wire_type, value in (
            (VARINT, rb"[\x80-\xff]{0,9}[\x00-\x7f]"),
            (FIXED64, b".{8}"),
            (FIXED32, b".{4}"),
        )
    ),
    re.DOTALL,
)
_DELIMITED_TAGS = frozenset(range(8 | LENGTH_DELIMITED, 128, 8))  # those of one byte
_MASK_SEPARATOR = re.compile(f"{re.escape(secrets.MASK)}|\N{REPLACEMENT CHARACTER}")

_EntryMasker = Callable[[str, str], str]


def mask_bytes(data: bytes) -> bytes:
    return FILLER * len(data)


def overwrite_text(data: bytes, mask: Callable[[str], str] = secrets.mask_text) -> bytes:
    """Return `data` at the same length, with the parts that `mask` masks overwritten."""
    return align_masked_text(mask(decode_utf8(data)), data)


def align_masked_text(masked_text: str, data: bytes) -> bytes:
    """Expand `masked_text` to the length of its original, `data`.

    Every byte of the result is `FILLER`, a space, or a byte of `masked_text`.
    """
    if masked_text.encode() == data:
        return data
    result, offset = bytearray(mask_bytes(data)), 0
    parts = [part.encode() for part in _MASK_SEPARATOR.split(masked_text)]
    if parts[-1] and len(parts) > 1 and data.endswith(parts[-1]):
        suffix = parts.pop()
        result[-len(suffix) :], data = suffix, data[: -len(suffix)]
    for part in parts:
        # Masking collapses the whitespace of a command, so fall back to matching word by word.
        for word in [part] if data.find(part, offset) >= 0 else re.findall(rb"\S+|\s", part):
            if (word_offset := data.find(word, offset)) >= 0:
                result[offset : word_offset + len(word)] = _mask_gap(data[offset:word_offset]) + word
                offset = word_offset + len(word)
    result[offset : len(data)] = _mask_gap(data[offset:])
    return bytes(result)


def _mask_gap(data: bytes) -> bytes:
    return b" " * len(data) if data.isspace() else mask_bytes(data)


def overwrite_secrets(message: Descriptor, data: bytes) -> bytes:
    """Return the body `data` with all that `read` masks overwritten. Raise BodyError if it is invalid."""
    return get_overwriter(message)(data)


def get_overwriter(message: Descriptor) -> Callable[[bytes], bytes]:
    """Return `overwrite_secrets` for the bodies of type `message`."""
    return _get_message_overwriter(message, None, 0).overwrite


class _ValueCache(dict[bytes, bytes | None]):
    """Maps a field's value to its overwritten copy, or to None if they are equal. Most values repeat."""

    _filled_caches: ClassVar[list[_ValueCache]] = []
    _total_size: ClassVar[list[int]] = [0]  # of all caches, in a list because that is faster to update

    def __init__(self, overwrite: Callable[[bytes], bytes], max_value_size: int) -> None:
        self._overwrite, self._max_value_size = overwrite, max_value_size

    def __missing__(self, value: bytes) -> bytes | None:
        overwritten = self._overwrite(value)
        result = None if overwritten == value else overwritten
        if len(value) <= self._max_value_size:
            total_size = self._total_size
            if total_size[0] > _MAX_TOTAL_CACHE_SIZE:
                while self._filled_caches:
                    self._filled_caches.pop().clear()
                total_size[0] = 0
            if not self:
                self._filled_caches.append(self)
            total_size[0] += len(value) + _CACHE_ENTRY_OVERHEAD
            self[value] = result
        return result


class _FieldRule(NamedTuple):
    """How the length-delimited values of one field are overwritten."""

    singular_bit: int  # unique in its message; 0 if the field may repeat
    value_cache: _ValueCache | None  # None if the values are public or `needs_context`
    needs_context: bool = False  # it is a command, or the key or value of a map entry


class _MessageOverwriter:
    """Overwrites the messages of one type at one depth. `mask_entry` is set for the entries of a map."""

    def __init__(self, message: Descriptor, mask_entry: _EntryMasker | None, depth: int) -> None:
        self._message, self._mask_entry, self._depth = message, mask_entry, depth
        self._rules: dict[int, tuple[int, _ValueCache | None, bool]] = {}  # by tag; filled on first use

    def overwrite(self, data: bytes) -> bytes:
        """Overwrite the message `data`. The common encodings are inlined, because this loop is hot."""
        result, rules = None, self._rules
        offset, size, seen_bits, needs_context = 0, len(data), 0, False
        try:
            while offset < size:
                field_start, tag = offset, data[offset]
                if tag in _VARINT_TAGS:
                    offset += 2
                    while data[offset - 1] > 0x7F:
                        offset += 1
                    if offset - field_start > 11:
                        raise BodyError("a varint is longer than 10 bytes")
                    continue
                if tag in _DELIMITED_TAGS:
                    length, start = data[offset + 1], offset + 2
                    if length > 0x7F:
                        length, start = read_varint(data, offset + 1)
                    offset = start + length
                    if offset > size:
                        raise BodyError("a field is truncated")
                elif numeric_fields := _NUMERIC_FIELDS.match(data, offset):
                    offset = numeric_fields.end()
                    continue
                else:
                    number, wire_type, value, offset = read_field(data, offset, 0)
                    if wire_type in (START_GROUP, END_GROUP):
                        raise BodyError(_GROUP_ERROR)
                    if wire_type != LENGTH_DELIMITED or not isinstance(value, bytes):
                        continue
                    tag, start = number << 3 | LENGTH_DELIMITED, offset - len(value)
                singular_bit, value_cache, is_contextual = rules.get(tag) or self._add_rule(tag)
                if seen_bits & singular_bit:  # each part would be masked without its context
                    raise BodyError(f"{self._message.fields_by_number[tag >> 3].name} occurs twice")
                seen_bits |= singular_bit
                if value_cache is None:
                    needs_context |= is_contextual
                elif overwritten := value_cache[data[start:offset]]:
                    result = result or bytearray(data)
                    result[start:offset] = overwritten
        except IndexError:
            raise BodyError("a field is truncated") from None
        if needs_context:
            result = result or bytearray(data)
            self._overwrite_in_context(data, result)
        return bytes(result) if result else data

    def _overwrite_in_context(self, data: bytes, result: bytearray) -> None:
        spans = find_delimited_fields(data)
        for number, field_spans in spans.items():
            if (field := self._message.fields_by_number.get(number)) and self._needs_context(field):
                masked_texts = _mask_strings(field, data, spans, self._mask_entry)
                for span, masked_text in zip(field_spans, masked_texts, strict=True):
                    result[span] = align_masked_text(masked_text, data[span])

    def _needs_context(self, field: Any) -> bool:
        return field.type == FieldDescriptor.TYPE_STRING and bool(self._mask_entry or is_command_field(field))

    def _add_rule(self, tag: int) -> _FieldRule:
        field: Any = self._message.fields_by_number.get(tag >> 3)
        if field is None:
            return _UNKNOWN_FIELD_RULE
        singular_bit = 0 if field.is_repeated else 1 << field.index
        if self._needs_context(field):
            rule = _FieldRule(singular_bit, None, needs_context=True)
        else:
            rule = _FieldRule(singular_bit, _create_value_cache(field, self._depth + 1))
        self._rules[tag] = rule[:]  # a plain tuple unpacks faster
        return rule


_UNKNOWN_FIELD_RULE = _FieldRule(0, _ValueCache(mask_bytes, 0))


@lru_cache(maxsize=4096)
def _get_message_overwriter(
    message: Descriptor, mask_entry: _EntryMasker | None, depth: int
) -> _MessageOverwriter:
    if depth > MAX_NESTING_DEPTH:
        raise BodyError("messages are nested too deeply")
    return _MessageOverwriter(message, mask_entry, depth)


def _create_value_cache(field: Any, depth: int) -> _ValueCache | None:
    """Return the cache that overwrites the values of `field`, or None if they are public."""
    if field.message_type:
        return _ValueCache(_get_submessage_overwriter(field, depth), _MAX_CACHED_MESSAGE_SIZE)
    if field.type == FieldDescriptor.TYPE_STRING:
        mask = secrets.get_text_masker(*get_field_key(field))
        return _ValueCache(partial(overwrite_text, mask=mask), _MAX_CACHED_TEXT_SIZE)
    return None if _is_public(field) else _UNKNOWN_FIELD_RULE.value_cache


def _get_submessage_overwriter(field: Any, depth: int) -> Callable[[bytes], bytes]:
    message = field.message_type
    mask_entry = _get_entry_masker(field) if get_key_value_field_names(message) else None
    overwrite = _get_message_overwriter(message, mask_entry, depth).overwrite
    reused_field = get_reused_field(field.containing_type)
    if not (reused_field and reused_field.message_type_name and reused_field.number == field.number):
        return overwrite
    former_message = message.file.pool.FindMessageTypeByName(reused_field.message_type_name)
    overwrite_former = _get_message_overwriter(former_message, mask_entry, depth).overwrite
    return lambda value: (overwrite_former if reused_field.matches(LENGTH_DELIMITED, value) else overwrite)(
        value
    )


@cache
def _get_entry_masker(field: Any) -> _EntryMasker:
    return secrets.get_key_value_masker(*get_field_key(field))


def find_delimited_fields(data: bytes) -> dict[int, list[slice]]:
    """Return the spans of the length-delimited values in `data`, by field number. Only these are masked."""
    spans: dict[int, list[slice]] = {}
    offset, size = 0, len(data)
    while offset < size:
        tag = data[offset]
        if tag in _DELIMITED_TAGS:
            length, start = read_varint(data, offset + 1)
            if start + length <= size:  # otherwise `read_field` raises the error
                offset = start + length
                spans.setdefault(tag >> 3, []).append(slice(start, offset))
                continue
        if numeric_fields := _NUMERIC_FIELDS.match(data, offset):
            offset = numeric_fields.end()
            continue
        number, wire_type, value, offset = read_field(data, offset, 0)
        if wire_type == LENGTH_DELIMITED and isinstance(value, bytes):
            spans.setdefault(number, []).append(slice(offset - len(value), offset))
        elif wire_type in (START_GROUP, END_GROUP):
            raise BodyError(_GROUP_ERROR)
    return spans


def _is_public(field: Any) -> bool:
    """Return True if `field` is a public bytes field or a packed numeric field."""
    is_bytes = field.type == FieldDescriptor.TYPE_BYTES
    return secrets.is_public_bytes_field(*get_field_key(field)) if is_bytes else bool(field.is_repeated)


def _mask_strings(
    field: Any, data: bytes, spans: dict[int, list[slice]], mask_entry: _EntryMasker | None
) -> list[str]:
    """Return the masked text of each occurrence of the string field `field` in `data`."""
    message, texts = field.containing_type, [decode_utf8(data[span]) for span in spans[field.number]]
    if is_command_field(field):
        return secrets.mask_commands(texts)
    if mask_entry and (names := get_key_value_field_names(message)) and field.name == names[1]:
        key: slice = spans.get(message.fields_by_name[names[0]].number, [slice(0)])[-1]
        return [mask_entry(decode_utf8(data[key]), value) for value in texts]
    return list(map(secrets.get_text_masker(*get_field_key(field)), texts))
