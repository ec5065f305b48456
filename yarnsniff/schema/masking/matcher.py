"""Finds known values in text, however they are quoted, escaped or capitalised, in constant memory.

Values are stored in a Bloom filter, so none is ever evicted: an overfull filter masks too much, never too
little. The result does not depend on the order in which values were added.
"""

import mmap
import re
import struct
from array import array
from base64 import b64encode, urlsafe_b64encode
from collections.abc import Iterator, Sequence
from enum import IntEnum
from hashlib import blake2b
from itertools import compress, count

MIN_LENGTH = 4  # also the length of the prefix that the index uses
MAX_LENGTH = 32  # a longer value is stored in chunks of this length
_FILTER_BITS = 1 << 26
_PREFIX_BUCKETS = 262_139  # a prime
_QUOTING = b"\\'\"+ \t\r\n"
_IS_RETAINED = bytes(code not in _QUOTING for code in range(256))
_ESCAPE = re.compile(
    rb"%(?P<url>[0-9a-fA-F]{2})|\\x(?P<byte>[0-9a-fA-F]{2})"
    rb"|(?P<unicode>(?:\\u[0-9a-fA-F]{4}){1,2})|(?P<entity>&#?\w{2,7};)|\\[\\nrt]"
)
_MAX_ESCAPE_DEPTH = 2
_WORD_BEFORE = re.compile(rb"(?:[^\W_]|\w\.)\Z")
_WORD_AFTER = re.compile(rb"[^\W_]|\.\w")
_unpack_hashes = struct.Struct("<6I").unpack


class ValueKind(IntEnum):
    """How a value is matched."""

    SECRET = 1  # anywhere
    SECRET_WORD = 2  # as a whole word
    PRIVATE = 3  # anywhere, unless the value is also PUBLIC
    PRIVATE_WORD = 4  # as a whole word, unless the value is also PUBLIC
    PUBLIC = 5  # a user, queue, application or program name


type ClassifiedValue = tuple[ValueKind, bytes]


class SecretMatcher:
    def __init__(self) -> None:
        self._bits = _allocate_zeros(_FILTER_BITS // 8)
        # For each prefix bucket, a bit mask of the lengths of its values.
        self._lengths = memoryview(_allocate_zeros(4 * _PREFIX_BUCKETS)).cast("I")

    def add_value(self, kind: ValueKind, value: bytes) -> bool:
        """Stores `value` and its encodings. Returns whether any of them was new."""
        is_new = False
        for pattern in _list_patterns(kind, value):
            for position in _hash_pattern(kind, pattern):
                is_new |= not self._bits[position >> 3] >> (position & 7) & 1
                self._bits[position >> 3] |= 1 << (position & 7)
            if kind is not ValueKind.PUBLIC:
                bucket = array("I", pattern[:MIN_LENGTH])[0] % _PREFIX_BUCKETS
                self._lengths[bucket] |= 1 << (len(pattern) - MIN_LENGTH)
        return is_new

    def find_spans(self, text: bytes) -> Iterator[tuple[int, int]]:
        """Yields the start and end offset of each occurrence. Spans may overlap."""
        offsets: Sequence[int] = range(len(text) + 1)
        for depth in count():
            yield from ((offsets[start], offsets[end]) for start, end in self._find_literal_spans(text))
            if depth == _MAX_ESCAPE_DEPTH or not _ESCAPE.search(text):
                return
            text, offsets = _decode_escapes(text, offsets)

    def _find_literal_spans(self, text: bytes) -> Iterator[tuple[int, int]]:
        normalized, offsets = _normalize(text), array("I")
        for index, lengths in self._find_prefixes(normalized):
            offsets = offsets or array("I", compress(count(), text.translate(_IS_RETAINED)))
            for extra_length in range(lengths.bit_length()):
                end_index = index + MIN_LENGTH + extra_length
                if lengths >> extra_length & 1 and end_index <= len(normalized):
                    start, end = offsets[index], offsets[end_index - 1] + 1
                    if self._is_match(normalized[index:end_index], text, start, end):
                        yield start, end

    def _find_prefixes(self, text: bytes) -> Iterator[tuple[int, int]]:
        """Yields each index at which a value may start, with the bit mask of the possible lengths."""
        table = self._lengths
        for shift in range(min(MIN_LENGTH, len(text))):
            prefixes = array("I", text[shift : len(text) - (len(text) - shift) % MIN_LENGTH])
            lengths = [table[prefix % _PREFIX_BUCKETS] for prefix in prefixes]
            yield from zip(compress(count(shift, MIN_LENGTH), lengths), filter(None, lengths), strict=True)

    def _is_match(self, pattern: bytes, text: bytes, start: int, end: int) -> bool:
        is_word = not (_WORD_BEFORE.search(text[max(start - 2, 0) : start]) or _WORD_AFTER.match(text, end))
        if self._contains(ValueKind.SECRET, pattern) or (
            is_word and self._contains(ValueKind.SECRET_WORD, pattern)
        ):
            return True
        return (
            self._contains(ValueKind.PRIVATE, pattern)
            or (is_word and self._contains(ValueKind.PRIVATE_WORD, pattern))
        ) and not self._contains(ValueKind.PUBLIC, pattern)

    def _contains(self, kind: ValueKind, pattern: bytes) -> bool:
        return all(
            self._bits[position >> 3] >> (position & 7) & 1 for position in _hash_pattern(kind, pattern)
        )


def _allocate_zeros(size: int) -> mmap.mmap:
    """Returns a private buffer whose pages cost neither time nor memory until they are written."""
    return mmap.mmap(-1, size, access=mmap.ACCESS_COPY)


def _normalize(text: bytes) -> bytes:
    return text.translate(None, _QUOTING).lower()


def _hash_pattern(kind: ValueKind, pattern: bytes) -> list[int]:
    digest = blake2b(pattern, digest_size=24, salt=bytes([kind])).digest()
    return [number % _FILTER_BITS for number in _unpack_hashes(digest)]


def _list_patterns(kind: ValueKind, value: bytes) -> set[bytes]:
    forms = {value, _ESCAPE.sub(_decode_escape, value)}
    if kind in (ValueKind.SECRET, ValueKind.PRIVATE):
        forms |= {value.hex().encode(), value.decode(errors="replace").upper().encode(), b64encode(value)}
        # Inside a longer base64 text, the value starts at any of three alignments.
        for start in range(3):
            aligned = value[start : len(value) - (len(value) - start) % 3]
            if len(aligned) >= 6:
                forms |= {b64encode(aligned), urlsafe_b64encode(aligned)}
    patterns = set()
    for form in map(_normalize, forms):
        if len(form) >= MIN_LENGTH:
            starts = range(0, len(form) - MAX_LENGTH, MAX_LENGTH)
            patterns |= {form[-MAX_LENGTH:], *(form[start : start + MAX_LENGTH] for start in starts)}
    return patterns


def _decode_escapes(text: bytes, offsets: Sequence[int]) -> tuple[bytes, Sequence[int]]:
    """Returns the decoded text, and the original offset of each of its bytes and of its end."""
    decoded, decoded_offsets, position = bytearray(), array("I"), 0
    for escape in _ESCAPE.finditer(text):
        replacement = _decode_escape(escape)
        decoded += text[position : escape.start()] + replacement
        decoded_offsets.extend(offsets[position : escape.start()])
        decoded_offsets.extend([offsets[escape.start()]] * len(replacement))
        position = escape.end()
    decoded_offsets.extend(offsets[position:])
    return bytes(decoded + text[position:]), decoded_offsets


def _decode_escape(escape: re.Match[bytes]) -> bytes:
    if digits := escape["url"] or escape["byte"]:
        return bytes([int(digits, 16)])
    if escape["unicode"]:
        return bytes.fromhex(escape[0].decode().replace("\\u", "")).decode("utf-16-be", "replace").encode()
    if escape["entity"]:
        import html  # slow to import

        return html.unescape(escape[0].decode()).encode()
    return b" "
