"""A reader of Java DataInput values, Hadoop VInts and protobuf messages, and the matching encoders.

The data may be a prefix of a stream. A read past its end raises IncompleteDataError, and a malformed value
raises BodyError, which is the base class of that error.
"""

from contextlib import suppress

from yarnsniff.schema.encoding import (
    END_GROUP,
    START_GROUP,
    BodyError,
    IncompleteDataError,
    read_field,
    read_varint,
)

__all__ = [
    "MAX_BLOB_LENGTH",
    "ByteReader",
    "IncompleteDataError",
    "RawFields",
    "encode_blob",
    "encode_int32",
    "encode_string",
    "encode_vint",
    "get_bytes_field",
    "get_string_field",
    "parse_raw_fields",
]

MAX_BLOB_LENGTH = 512 << 20

RawFields = dict[int, int | bytes | None]  # the last value of each field number; None if it is truncated


class ByteReader:
    """Reads consecutive values from `data`, starting at `offset`. Fixed-size integers are big-endian."""

    def __init__(self, data: bytes, offset: int = 0) -> None:
        self.data, self.start_offset, self.offset = data, offset, offset

    @property
    def bytes_read(self) -> int:
        return self.offset - self.start_offset

    @property
    def remaining_bytes(self) -> int:
        return len(self.data) - self.offset

    @property
    def is_past_end(self) -> bool:
        """Whether `offset` is beyond the data, which means that a value was returned truncated."""
        return self.offset > len(self.data)

    def peek(self, size: int) -> bytes:
        """Return the next `size` bytes without advancing."""
        if size < 0:
            raise BodyError(f"length {size} is negative")
        if self.offset + size > len(self.data):
            raise IncompleteDataError(self.offset + size)
        return self.data[self.offset : self.offset + size]

    def read_bytes(self, size: int) -> bytes:
        value = self.peek(size)
        self.offset += size
        return value

    def read_available(self, size: int) -> bytes:
        """Advance by `size` bytes, even past the end of the data, and return those that are present."""
        self.offset += size
        return self.data[self.offset - size : self.offset]

    def read_int(self, size: int = 4) -> int:
        return int.from_bytes(self.read_bytes(size), "big", signed=True)

    def read_unsigned(self, size: int) -> int:
        return int.from_bytes(self.read_bytes(size), "big")

    def read_length(self, max_length: int = MAX_BLOB_LENGTH) -> int:
        """Read a 32-bit length. Raise BodyError if it is negative or exceeds `max_length`."""
        length = self.read_int()
        if not 0 <= length <= max_length:
            raise BodyError("a length is negative or over its limit")
        return length

    def read_blob(self, max_length: int = MAX_BLOB_LENGTH) -> bytes:
        """Read a 32-bit length and that many bytes."""
        return self.read_bytes(self.read_length(max_length))

    def read_string(self, max_length: int = MAX_BLOB_LENGTH) -> str | None:
        """Read a string written by `WritableUtils.writeString`. Return None if it is null or truncated."""
        if self.peek(4) == b"\xff\xff\xff\xff":
            self.offset += 4
            return None
        encoded = self.read_available(self.read_length(max_length))
        return None if self.is_past_end else encoded.decode(errors="replace")

    def read_utf(self, errors: str = "replace") -> str:
        """Read a string written by `DataOutput.writeUTF`. `errors` is passed to `bytes.decode`."""
        return self.read_bytes(self.read_unsigned(2)).decode(errors=errors)

    def read_vint(self) -> int:
        """Read an integer written by `WritableUtils.writeVInt` or `writeVLong`."""
        first_byte = self.read_int(1)
        if first_byte >= -112:
            return first_byte
        if first_byte >= -120:
            return self.read_unsigned(-112 - first_byte)
        return ~self.read_unsigned(-120 - first_byte)

    def read_vint_blob(self) -> bytes:
        """Read a VInt length and that many bytes, which is the format of Hadoop's `Text`."""
        return self.read_bytes(self.read_vint())

    def read_varint(self) -> int:
        """Read an unsigned protobuf varint."""
        value, self.offset = read_varint(self.data, self.offset)
        return value

    def read_zigzag(self) -> int:
        """Read a zigzag-encoded varint, which is the format of Avro's `int` and `long`."""
        encoded = self.read_varint()
        return encoded >> 1 ^ -(encoded & 1)

    def read_fields(self, size: int) -> RawFields:
        """Read a protobuf message of `size` bytes, and return the fields that start within the data.

        Raise BodyError if a field extends past the message, or is a group, which Hadoop never sends.
        """
        end = self.offset + size
        available_end = min(end, len(self.data))
        fields: RawFields = {}
        try:
            while self.offset < available_end:
                if self.data[self.offset] & 7 in (START_GROUP, END_GROUP):
                    raise BodyError("a message contains a group")
                number, _, fields[number], self.offset = read_field(self.data, self.offset, 0)
        except IncompleteDataError as error:
            with suppress(IncompleteDataError):  # the tag may be truncated too
                fields[self.read_varint() >> 3] = None
            self.offset = error.required_length
        if self.offset > end:
            raise BodyError("a field does not fit its message")
        self.offset = end
        return fields


def parse_raw_fields(message: bytes) -> RawFields:
    """Return the fields of the complete protobuf `message`, without using a schema."""
    return ByteReader(message).read_fields(len(message))


def get_bytes_field(fields: RawFields, number: int) -> bytes | None:
    value = fields.get(number)
    return value if isinstance(value, bytes) else None


def get_string_field(fields: RawFields, number: int) -> str | None:
    value = get_bytes_field(fields, number)
    return None if value is None else value.decode(errors="replace")


def encode_int32(value: int) -> bytes:
    return value.to_bytes(4, "big", signed=True)


def encode_vint(value: int) -> bytes:
    """Encode `value` as `WritableUtils.writeVLong` does."""
    if -112 <= value <= 127:
        return value.to_bytes(1, signed=True)
    magnitude, marker = (~value, -120) if value < 0 else (value, -112)
    size = (magnitude.bit_length() + 7) // 8
    return (marker - size).to_bytes(1, signed=True) + magnitude.to_bytes(size, "big")


def encode_blob(data: bytes) -> bytes:
    """Return `data` prefixed with its 32-bit length."""
    return encode_int32(len(data)) + data


def encode_string(text: str | None) -> bytes:
    """Encode `text` as `WritableUtils.writeString` does. None is encoded as the length -1."""
    return encode_int32(-1) if text is None else encode_blob(text.encode())
