"""Protobuf messages that are prefixed with a varint length, as Java's `writeDelimitedTo` writes them."""

from contextlib import suppress

from yarnsniff.schema.encoding import BodyError, encode_varint, read_field, read_varint


def add_length_prefix(message: bytes) -> bytes:
    return encode_varint(len(message)) + message


def read_complete_fields(data: bytes, offset: int) -> tuple[bytes, int]:
    """Return the complete leading fields of the delimited message at `offset`, and its declared end offset.

    The message may be truncated, but its length prefix may not.
    """
    size, start = read_varint(data, offset)
    message = data[start : start + size]
    complete_length = 0
    with suppress(BodyError):
        while complete_length < len(message):
            complete_length = read_field(message, complete_length, 0)[3]
    return message[:complete_length], start + size
