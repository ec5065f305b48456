"""The parts of Hadoop's Writable RPC that can be parsed without Java classes: names and primitive values."""

import re

from yarnsniff.schema.byte_reader import ByteReader
from yarnsniff.wire.codec import WireError
from yarnsniff.wire.spans import SpanReader

UNKNOWN_VALUE_LENGTH = "only its Java class knows where the value ends"
# The start of a value: the length and the name of its declared class.
VALUE_PATTERN = (
    rb"\x00(?:\x03int|\x04(?:void|long|byte|char)|\x05(?:short|float)|\x06double|\x07boolean|\x02\[[A-Z]"
)
VALUE_PATTERN += rb"|[\x08-\xff](?:\[+L)?(?:org|java|com)\.[a-z])"

_VALUE = re.compile(VALUE_PATTERN)
_NAME = re.compile(r"[\w$.]+", re.ASCII)
_PRIMITIVE_SIZES = {
    "boolean": 1,
    "byte": 1,
    "char": 2,
    "short": 2,
    "int": 4,
    "float": 4,
    "long": 8,
    "double": 8,
}
_NULL_CLASS = "org.apache.hadoop.io.ObjectWritable$NullInstance"


def read_name(reader: ByteReader) -> str:
    """Read a protocol or method name. Raise WireError if it is not a Java identifier."""
    if reader.peek(1) != b"\0" or not _NAME.fullmatch(name := reader.read_utf()):
        raise WireError("a Writable call has no name")
    return name


def is_writable_value(reader: ByteReader) -> bool:
    """Return whether a Writable value is next, and not the length of a protobuf body. Do not advance.

    Such a length is under 64 KiB, or does not continue like a class name.
    """
    prefix = reader.peek(4)
    if prefix[0] or not prefix[1] or not (prefix[2:3].islower() or prefix[2:3] == b"["):
        return False
    reader.peek(min(2 + prefix[1], 16))
    return bool(_VALUE.match(reader.data, reader.offset))


def skip_value(reader: ByteReader) -> bool:
    """Skip a value and return True. If its length is unknown, skip its class name and return False."""
    declared_class = reader.read_utf()
    if declared_class in _PRIMITIVE_SIZES:
        reader.read_available(_PRIMITIVE_SIZES[declared_class])
    elif declared_class == "java.lang.String":
        reader.read_available(reader.read_unsigned(2))
    elif declared_class == "org.apache.hadoop.io.Writable" and reader.read_utf() == _NULL_CLASS:
        reader.read_utf()
    else:
        return declared_class == "void"
    return True


def mark_value(reader: SpanReader) -> None:
    """Mark the spans of a value. All that `skip_value` needs is framing, since a response has no length."""
    declared_class = reader.mark_java_name()
    if declared_class == b"java.lang.String":
        reader.mark_bytes(2)
    while declared_class == b"org.apache.hadoop.io.Writable" and reader.remaining_bytes:
        reader.mark_java_name()  # the actual class, or the declared class of a null
    reader.mark_writable_body()
