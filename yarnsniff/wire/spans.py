"""The byte ranges of a frame and what each holds, for code that rewrites a frame without resizing it."""

import re
from enum import Enum, auto
from typing import NamedTuple

from yarnsniff.schema.byte_reader import ByteReader
from yarnsniff.schema.encoding import LENGTH_DELIMITED, BodyError, read_field
from yarnsniff.wire.events import MethodSignature, RpcEvent

_JAVA_NAME = re.compile(rb"[\w$.;\[]{0,512}")


class SpanKind(Enum):
    FRAMING = auto()  # lengths, ids, flags, Java names and Avro schemas: no user data
    MESSAGE = auto()  # a protobuf header or envelope
    TEXT = auto()
    OPAQUE = auto()
    SASL_TOKEN = auto()
    PROTOBUF_BODY = auto()
    WRITABLE_BODY = auto()
    AVRO_BUFFER = auto()  # the buffers of a frame, concatenated, are one Avro message
    AVRO_REQUEST = auto()
    AVRO_RESPONSE = auto()
    AVRO_ERROR = auto()


class MessageType(NamedTuple):
    era: str
    name: str


class FrameSpan(NamedTuple):
    """A range of a frame. It overrides earlier spans that it overlaps; only a body can end past the frame."""

    kind: SpanKind
    start: int
    end: int
    message_type: MessageType | None = None  # set for MESSAGE


class FrameInfo(NamedTuple):
    """What the layout of a frame depends on, apart from its bytes."""

    event: RpcEvent
    from_client: bool
    signature: MethodSignature | None  # of the call's request, if it was captured
    has_body_schema: bool


class SpanReader(ByteReader):
    """A reader whose `mark_*` methods advance over a part of the frame and append it to `spans`."""

    def __init__(self, frame: bytes) -> None:
        super().__init__(frame)
        self.spans: list[FrameSpan] = []

    def mark_bytes(
        self, size: int, kind: SpanKind = SpanKind.FRAMING, message_type: MessageType | None = None
    ) -> bytes:
        value = self.read_bytes(size)
        self.spans.append(FrameSpan(kind, self.offset - size, self.offset, message_type))
        return value

    def mark_unsigned(self, size: int) -> int:
        return int.from_bytes(self.mark_bytes(size), "big")

    def mark_varint(self) -> int:
        start = self.offset
        return self._mark_framing(start, self.read_varint())

    def mark_zigzag(self) -> int:
        start = self.offset
        return self._mark_framing(start, self.read_zigzag())

    def mark_vint(self) -> int:
        start = self.offset
        return self._mark_framing(start, self.read_vint())

    def mark_blob(self, kind: SpanKind, message_type: MessageType | None = None) -> None:
        """Mark a 32-bit length and its bytes. A negative length is a null or a signal, and has no bytes."""
        size = self.mark_unsigned(4)
        if size < 1 << 31:
            self.mark_bytes(size, kind, message_type)

    def mark_delimited_message(self, message_type: MessageType) -> None:
        self.mark_bytes(self.mark_varint(), SpanKind.MESSAGE, message_type)

    def mark_java_name(self) -> bytes:
        """Mark and return a class or method name with a 16-bit length. Raise BodyError for other text."""
        name = self.mark_bytes(self.mark_unsigned(2))
        if not _JAVA_NAME.fullmatch(name):
            raise BodyError("a Java class or method name has invalid characters")
        return name

    def mark_body(self, size: int, kind: SpanKind = SpanKind.PROTOBUF_BODY) -> None:
        """Mark a body of `size` bytes, which may extend past the end of a truncated frame."""
        self.spans.append(FrameSpan(kind, self.offset, self.offset + size))
        self.offset += size

    def mark_writable_body(self) -> None:
        self.mark_body(self.remaining_bytes, SpanKind.WRITABLE_BODY)

    def mark_writable_invocation(self) -> None:
        """Mark a WritableRpcEngine call of version 7 or later."""
        self.mark_bytes(8)  # engine version
        self.mark_java_name()  # protocol
        self.mark_java_name()  # method
        self.mark_writable_body()

    def mark_envelope(self, size: int, message_type: MessageType, body_field_number: int) -> None:
        """Mark a protobuf message of `size` bytes whose field `body_field_number` is the call's body."""
        start, offset = self.offset, 0
        envelope = self.mark_bytes(size, SpanKind.MESSAGE, message_type)
        while offset < size:
            number, wire_type, value, offset = read_field(envelope, offset, 0)
            if (number, wire_type) == (body_field_number, LENGTH_DELIMITED) and isinstance(value, bytes):
                self.spans.append(
                    FrameSpan(SpanKind.PROTOBUF_BODY, start + offset - len(value), start + offset)
                )

    def _mark_framing(self, start: int, value: int) -> int:
        self.spans.append(FrameSpan(SpanKind.FRAMING, start, self.offset))
        return value
