"""The protobuf wire format, for what the protobuf library omits: unknown fields and schemaless bodies."""

from collections.abc import Iterator

from google.protobuf.descriptor import FieldDescriptor

from yarnsniff.errors import YarnsniffError

VARINT, FIXED64, LENGTH_DELIMITED, START_GROUP, END_GROUP, FIXED32 = range(6)
FIXED_SIZES = {FIXED64: 8, FIXED32: 4}
WIRE_TYPES = {  # every other type is a varint
    FieldDescriptor.TYPE_DOUBLE: FIXED64,
    FieldDescriptor.TYPE_FIXED64: FIXED64,
    FieldDescriptor.TYPE_SFIXED64: FIXED64,
    FieldDescriptor.TYPE_FLOAT: FIXED32,
    FieldDescriptor.TYPE_FIXED32: FIXED32,
    FieldDescriptor.TYPE_SFIXED32: FIXED32,
    FieldDescriptor.TYPE_STRING: LENGTH_DELIMITED,
    FieldDescriptor.TYPE_BYTES: LENGTH_DELIMITED,
    FieldDescriptor.TYPE_MESSAGE: LENGTH_DELIMITED,
}
# The JSON key under which the value of an unknown field is rendered, by wire type.
UNKNOWN_FIELD_KEYS = {FIXED32: "fixed32", FIXED64: "fixed64", START_GROUP: "group"}
MAX_NESTING_DEPTH = 100  # the recursion limit of Java's parser
_UINT64_MASK = (1 << 64) - 1


class BodyError(YarnsniffError):
    """Bytes cannot be parsed as the expected type, or fields cannot be encoded as a body."""


class IncompleteDataError(BodyError):
    """The data is truncated. A retry can make progress once its length is `required_length`."""

    def __init__(self, required_length: int, message: str = "the data is truncated") -> None:
        super().__init__(message)
        self.required_length = required_length


def encode_varint(value: int) -> bytes:
    """Encode `value` as a varint. A negative value is encoded as its 64-bit two's complement."""
    value &= _UINT64_MASK
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def encode_tag(number: int, wire_type: int) -> bytes:
    return encode_varint(number << 3 | wire_type)


def encode_delimited_field(number: int, data: bytes) -> bytes:
    return encode_tag(number, LENGTH_DELIMITED) + encode_varint(len(data)) + data


def read_varint(data: bytes, offset: int) -> tuple[int, int]:
    """Return the unsigned value and the end offset of the varint at `offset`.

    Raise IncompleteDataError if `data` ends inside it, and BodyError if it is longer than 10 bytes.
    """
    try:
        value = data[offset]
        if value < 0x80:
            return value, offset + 1
        offset += 1
        if (byte := data[offset]) < 0x80:  # as in the length of most bodies
            return value - 0x80 + byte * 0x80, offset + 1
        value, shift = value & 0x7F, 7
        while (byte := data[offset]) > 0x7F:
            value |= (byte & 0x7F) << shift
            shift += 7
            offset += 1
            if shift > 63:
                raise BodyError("a varint is longer than 10 bytes")
    except IndexError:
        raise IncompleteDataError(offset + 1, "a varint is truncated") from None
    return (value | byte << shift) & _UINT64_MASK, offset + 1


def read_fields(data: bytes) -> Iterator[tuple[int, int, int | bytes]]:
    """Yield the number, wire type and value of each field of the message `data`.

    The value of a varint is an int. Any other value is bytes; that of a group is its raw contents.
    """
    offset = 0
    while offset < len(data):
        number, wire_type, value, offset = read_field(data, offset, 0)
        if wire_type == END_GROUP:
            raise BodyError("an end-group tag has no start-group tag")
        yield number, wire_type, value


def read_field(data: bytes, offset: int, depth: int) -> tuple[int, int, int | bytes, int]:
    """Return the number, wire type, value and end offset of the field at `offset`.

    `depth` is the number of enclosing groups. Raise IncompleteDataError if `data` ends inside the field.
    """
    tag, offset = read_varint(data, offset)
    number, wire_type = tag >> 3, tag & 7
    if not 0 < number < 1 << 29 or wire_type > FIXED32 or depth > MAX_NESTING_DEPTH:
        raise BodyError("a field has no valid tag")
    if wire_type == VARINT:
        return number, wire_type, *read_varint(data, offset)
    if wire_type == END_GROUP:
        return number, wire_type, b"", offset
    if wire_type == START_GROUP:
        end = offset
        while (member := read_field(data, end, depth + 1))[:2] != (number, END_GROUP):
            end = member[3]
        return number, wire_type, data[offset:end], member[3]
    size, offset = (
        read_varint(data, offset) if wire_type == LENGTH_DELIMITED else (FIXED_SIZES[wire_type], offset)
    )
    if offset + size > len(data):
        raise IncompleteDataError(offset + size, f"field {number} is truncated")
    return number, wire_type, data[offset : offset + size], offset + size
