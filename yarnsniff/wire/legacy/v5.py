"""RPC version 5: Hadoop 0.23. YARN sends protobuf in an envelope; HDFS and MapReduce tasks use Writables.

Version 4 has the same frames with other payloads.
"""

import re
from typing import ClassVar

from yarnsniff.schema import encoding
from yarnsniff.schema.byte_reader import (
    ByteReader,
    IncompleteDataError,
    encode_blob,
    encode_int32,
    encode_string,
    encode_vint,
    get_bytes_field,
    get_string_field,
    parse_raw_fields,
)
from yarnsniff.wire import dialects
from yarnsniff.wire.codec import MAGIC, WireError
from yarnsniff.wire.events import (
    AVRO,
    WRITABLE,
    ConnectionContext,
    MethodSignature,
    Request,
    Response,
    ResponseStatus,
)
from yarnsniff.wire.legacy import writable
from yarnsniff.wire.legacy.codec import (
    EXCEPTION_CLASS_PATTERN,
    HEADER_SCHEMA_ERA,
    LegacyCodec,
    mark_error_response,
    read_error_response,
)
from yarnsniff.wire.legacy.frame_search import FramePatterns
from yarnsniff.wire.legacy.remote_exception import ExceptionCause, format_exception_chain
from yarnsniff.wire.legacy.sasl_state import SIMPLE_AUTH_CODE
from yarnsniff.wire.spans import MessageType, SpanKind, SpanReader

_STATUSES: dict[int, ResponseStatus] = {0: "SUCCESS", 1: "ERROR", -1: "FATAL"}
_ENGINE_VERSION = (1).to_bytes(8, "big")  # before the method of a Writable call, from 0.22 on
_REQUEST_ENVELOPE_TYPE = MessageType(HEADER_SCHEMA_ERA, "ProtoSpecificRpcRequest")
_RESPONSE_ENVELOPE_TYPE = MessageType(HEADER_SCHEMA_ERA, "ProtoSpecificRpcResponse")


class Version5(LegacyCodec):
    PREAMBLE_SIZE = 6
    VERSION = 5
    REQUEST_PATTERNS: ClassVar[FramePatterns] = (
        (dialects.ENVELOPE_PATTERN, 12),
        (dialects.INVOCATION_PATTERN, 15),
    )
    RESPONSE_PATTERN = re.compile(
        rb"[\x00-\x7f]...\x00\x00\x00(?:\x00(?:\x00...(?:\x0a|\x10\x01\x1a)|%b)|\x01%b)|\xff{8}%b"
        % (writable.VALUE_PATTERN, EXCEPTION_CLASS_PATTERN, EXCEPTION_CLASS_PATTERN),
        re.DOTALL,
    )
    name = "5"

    def read_context(self, reader: ByteReader) -> ConnectionContext:
        protocol = reader.read_vint_blob().decode(errors="replace")
        user = reader.read_utf() if reader.read_int(1) else None
        real_user = reader.read_utf() if user is not None and reader.read_int(1) else None
        return ConnectionContext(protocol or None, user, real_user)

    def read_request(self, reader: ByteReader, end: int) -> Request:
        call_id = reader.read_int()
        if reader.peek(4) == encode_int32(end - reader.offset - 4):
            envelope = reader.read_fields(reader.read_int())
            method = get_string_field(envelope, 1)
            if method is None:
                raise IncompleteDataError(len(reader.data) + 1)
            return Request(call_id, 0, self.resolve_signature(None, method), get_bytes_field(envelope, 2), 0)
        if reader.peek(2) == b"\0\0" and reader.read_bytes(8) != _ENGINE_VERSION:
            raise WireError("a Writable request has an unknown engine version")
        return self.read_invocation(reader, call_id, writable.read_name(reader), end)

    def read_invocation(self, reader: ByteReader, call_id: int, method: str, end: int) -> Request:
        """Parse the arguments of a Writable call to `method`, in a frame that ends at `end`."""
        return Request(call_id, 0, MethodSignature(self.protocol, method, WRITABLE), None, 0)

    def read_response(self, reader: ByteReader) -> Response:
        call_id, status = reader.read_int(), _STATUSES.get(reader.read_int())
        if status is None or (call_id < 0 and status != "FATAL"):
            raise WireError("a response has no call id or status")
        if status != "SUCCESS":
            return read_error_response(reader, call_id, status)
        if writable.is_writable_value(reader):
            return self.read_writable_response(reader, call_id)
        size = reader.read_length()
        if size and not _is_envelope(ByteReader(reader.data, reader.offset), size):
            raise WireError("a response's envelope does not parse")
        envelope = reader.read_fields(size)
        if envelope.get(2):
            causes = _parse_exception_causes(get_bytes_field(envelope, 3))
            exception = causes[0].exception if causes else None
            return Response(call_id, 0, "ERROR", None, 0, exception, format_exception_chain(causes))
        if reader.is_past_end and 1 not in envelope:
            raise IncompleteDataError(len(reader.data) + 1)  # the error flag may still follow
        return Response(call_id, 0, "SUCCESS", get_bytes_field(envelope, 1), 0)

    @classmethod
    def mark_context(cls, reader: SpanReader) -> None:
        reader.mark_bytes(4)
        reader.mark_bytes(reader.mark_vint(), SpanKind.TEXT)
        for _ in range(2):  # the user and the real user, each after a presence flag
            if not reader.mark_unsigned(1):
                return
            reader.mark_bytes(reader.mark_unsigned(2), SpanKind.TEXT)

    @classmethod
    def mark_request(cls, reader: SpanReader, signature: MethodSignature) -> None:
        reader.mark_bytes(4)  # call id
        if signature.era != WRITABLE and not signature.era.startswith(AVRO):
            return reader.mark_envelope(reader.mark_unsigned(4), _REQUEST_ENVELOPE_TYPE, body_field_number=2)
        if reader.data.startswith(b"\0\0", reader.offset):
            reader.mark_bytes(len(_ENGINE_VERSION))
        reader.mark_java_name()
        cls.mark_invocation(reader, signature)

    @classmethod
    def mark_invocation(cls, reader: SpanReader, signature: MethodSignature) -> None:
        """Mark the spans of what `read_invocation` parses."""
        reader.mark_writable_body()

    @classmethod
    def mark_response(
        cls, reader: SpanReader, status: ResponseStatus, signature: MethodSignature | None
    ) -> None:
        reader.mark_bytes(4)  # call id
        if reader.mark_unsigned(4):  # the frame's status, which is SUCCESS for an ERROR in an envelope
            mark_error_response(reader)
        elif writable.is_writable_value(reader):
            cls.mark_writable_response(reader, signature)
        else:
            reader.mark_envelope(reader.mark_unsigned(4), _RESPONSE_ENVELOPE_TYPE, body_field_number=1)


def _is_envelope(reader: ByteReader, size: int) -> bool:
    """Return whether one result or exception field fills the next `size` bytes, apart from the error flag.

    This check keeps a frame search from accepting a misaligned match.
    """
    if reader.peek(1) == b"\x10":
        reader.read_bytes(2)  # the error flag
        if size == reader.bytes_read:
            return True
    if reader.read_bytes(1) not in (b"\x0a", b"\x1a"):
        return False
    return size - (reader.read_varint() + reader.bytes_read) in (0, 2)  # the flag may also follow a result


def _parse_exception_causes(exception: bytes | None) -> list[ExceptionCause]:
    """Return the cause chain of the encoded YarnRemoteExceptionProto `exception`, outermost first."""
    causes: list[ExceptionCause] = []
    while exception is not None and len(causes) < encoding.MAX_NESTING_DEPTH:
        fields = parse_raw_fields(exception)
        causes.append(
            ExceptionCause(
                get_string_field(fields, 3), get_string_field(fields, 1), get_string_field(fields, 2)
            )
        )
        exception = get_bytes_field(fields, 4)
    return causes


def write_preamble() -> bytes:
    return MAGIC + bytes([5, SIMPLE_AUTH_CODE])


def write_context(context: ConnectionContext) -> bytes:
    protocol = (context.protocol or "").encode()
    content = encode_vint(len(protocol)) + protocol
    for name in (context.user, context.real_user):
        if not name:
            return encode_blob(content + b"\0")
        content += b"\1" + len(name.encode()).to_bytes(2, "big") + name.encode()
    return encode_blob(content)


def write_request(call_id: int, protocol: str, method: str, body: bytes) -> bytes:
    """Encode a request. `protocol` is unused, and accepted for symmetry with the other dialects."""
    return encode_blob(
        encode_int32(call_id)
        + encode_blob(
            encoding.encode_delimited_field(1, method.encode()) + encoding.encode_delimited_field(2, body)
        )
    )


def write_response(response: Response) -> bytes:
    """Encode `response`. An ERROR is sent in the envelope of a SUCCESS frame, as Hadoop's server sends it."""
    if response.status == "FATAL":
        return (
            encode_int32(response.call_id)
            + encode_int32(-1)
            + encode_string(response.exception)
            + encode_string(response.error)
        )
    envelope = encoding.encode_delimited_field(1, response.body or b"")
    if response.status == "ERROR":
        text_fields = ((1, response.error), (3, response.exception))
        failure = b"".join(
            encoding.encode_delimited_field(number, text.encode()) for number, text in text_fields if text
        )
        envelope = b"\x10\x01" + encoding.encode_delimited_field(3, failure)
    return encode_int32(response.call_id) + encode_int32(0) + encode_blob(envelope)
