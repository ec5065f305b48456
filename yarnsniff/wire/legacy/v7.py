"""RPC version 7: Hadoop 2.0.0 to 2.0.2. Headers are protobuf, but responses still have no length."""

import re

from yarnsniff.schema import encoding
from yarnsniff.schema.byte_reader import (
    ByteReader,
    IncompleteDataError,
    RawFields,
    encode_blob,
    encode_string,
    get_bytes_field,
    get_string_field,
    parse_raw_fields,
)
from yarnsniff.wire import dialects
from yarnsniff.wire.codec import MAGIC, WireError
from yarnsniff.wire.events import (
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
from yarnsniff.wire.legacy.sasl_state import SIMPLE_AUTH_CODE
from yarnsniff.wire.spans import MessageType, SpanKind, SpanReader
from yarnsniff.wire.varint import add_length_prefix

_STATUSES: tuple[ResponseStatus, ...] = ("SUCCESS", "ERROR", "FATAL")
_WRITABLE_KIND, _PROTOBUF_KIND = 1, 2
_MAX_HEADER_LENGTH = 1024  # vendors add tracing to it
_UINT32_MASK = 0xFFFFFFFF
_CALL_ID_PATTERN = rb"[\x80-\xff]{0,4}[\x00-\x7f]"
_CONTEXT_TYPE = MessageType(HEADER_SCHEMA_ERA, "IpcConnectionContextProto")
_REQUEST_HEADER_TYPE = MessageType(HEADER_SCHEMA_ERA, "RpcPayloadHeaderProto")
_REQUEST_ENVELOPE_TYPE = MessageType(HEADER_SCHEMA_ERA, "HadoopRpcRequestProto")
_RESPONSE_HEADER_TYPE = MessageType(HEADER_SCHEMA_ERA, "RpcResponseHeaderProto")


class Version7(LegacyCodec):
    PREAMBLE_SIZE = 7
    VERSION = 7
    REQUEST_PATTERNS = ((dialects.PAYLOAD_HEADER_PATTERN, 7),)
    RESPONSE_PATTERN = re.compile(
        rb"[\x04-\x0a]\x08%b\x10(?:\x00(?:\x00\x00\x00\x00|\x00...[\x08-\x7f]|%b)|\x01%b|\x02\x18[\x07\x08]%b)"
        % (_CALL_ID_PATTERN, writable.VALUE_PATTERN, EXCEPTION_CLASS_PATTERN, EXCEPTION_CLASS_PATTERN),
        re.DOTALL,
    )
    name = "7"

    def read_context(self, reader: ByteReader) -> ConnectionContext:
        context = parse_raw_fields(reader.data)
        user = parse_raw_fields(get_bytes_field(context, 2) or b"")
        return ConnectionContext(
            get_string_field(context, 3), get_string_field(user, 1), get_string_field(user, 2)
        )

    def read_request(self, reader: ByteReader, end: int) -> Request:
        header = _read_header(reader)
        kind, call_id = header.get(1), _get_call_id(header, 3)
        if kind == _WRITABLE_KIND:
            reader.read_bytes(8)  # the engine's version
            protocol, name = writable.read_name(reader), writable.read_name(reader)
            return Request(call_id, 0, MethodSignature(protocol, name, WRITABLE), None, 0)
        if kind != _PROTOBUF_KIND:
            raise WireError("a request has an unknown rpcKind")
        size = reader.read_varint()
        if reader.offset + size != end:
            raise WireError("a request does not fit its frame")
        envelope = reader.read_fields(size)
        method = get_string_field(envelope, 1)
        if method is None:
            raise IncompleteDataError(len(reader.data) + 1)
        return Request(
            call_id,
            0,
            self.resolve_signature(get_string_field(envelope, 3), method),
            get_bytes_field(envelope, 2),
            0,
        )

    def read_response(self, reader: ByteReader) -> Response:
        header = _read_header(reader)
        call_id, status = _get_call_id(header, 1), header.get(2)
        if not isinstance(status, int) or status >= len(_STATUSES):
            raise WireError("a response has no call id or status")
        if status:
            return read_error_response(reader, call_id, _STATUSES[status])
        if writable.is_writable_value(reader):
            return self.read_writable_response(reader, call_id)
        size = reader.read_length()
        return Response(call_id, 0, "SUCCESS", reader.read_available(size), 0)

    @classmethod
    def mark_context(cls, reader: SpanReader) -> None:
        reader.mark_blob(SpanKind.MESSAGE, _CONTEXT_TYPE)

    @classmethod
    def mark_request(cls, reader: SpanReader, signature: MethodSignature) -> None:
        reader.mark_delimited_message(_REQUEST_HEADER_TYPE)
        if signature.era == WRITABLE:
            reader.mark_writable_invocation()
        else:
            reader.mark_envelope(reader.mark_varint(), _REQUEST_ENVELOPE_TYPE, body_field_number=2)

    @classmethod
    def mark_response(
        cls, reader: SpanReader, status: ResponseStatus, signature: MethodSignature | None
    ) -> None:
        reader.mark_delimited_message(_RESPONSE_HEADER_TYPE)
        if status != "SUCCESS":
            mark_error_response(reader)
        elif writable.is_writable_value(reader):
            cls.mark_writable_response(reader, signature)
        else:
            reader.mark_body(reader.mark_unsigned(4))


def _read_header(reader: ByteReader) -> RawFields:
    size = reader.read_varint()
    if size > _MAX_HEADER_LENGTH or reader.peek(1) != b"\x08":
        raise WireError("a frame has no header")
    return parse_raw_fields(reader.read_bytes(size))


def _get_call_id(header: RawFields, number: int) -> int:
    """Return the uint32 field `number` of `header` as a signed call id. Raise WireError if it is invalid."""
    call_id = header.get(number)
    if not isinstance(call_id, int) or call_id > _UINT32_MASK:
        raise WireError("a header has no call id")
    return call_id - (1 << 32) if call_id > _UINT32_MASK >> 1 else call_id


def write_preamble() -> bytes:
    return MAGIC + bytes([7, SIMPLE_AUTH_CODE, 0])


def write_context(context: ConnectionContext) -> bytes:
    user = _encode_string_fields({1: context.user, 2: context.real_user})
    return encode_blob(
        (user and encoding.encode_delimited_field(2, user)) + _encode_string_fields({3: context.protocol})
    )


def write_request(call_id: int, protocol: str, method: str, body: bytes) -> bytes:
    header = _encode_uint32_fields({1: _PROTOBUF_KIND, 2: 0, 3: call_id})
    envelope = (
        _encode_string_fields({1: method})
        + encoding.encode_delimited_field(2, body)
        + _encode_string_fields({3: protocol})
        + _encode_uint32_fields({4: 1})
    )
    return encode_blob(add_length_prefix(header) + add_length_prefix(envelope))


def write_response(response: Response) -> bytes:
    header = add_length_prefix(
        _encode_uint32_fields({1: response.call_id, 2: _STATUSES.index(response.status)})
    )
    if response.status == "SUCCESS":
        return header + encode_blob(response.body or b"")
    return header + encode_string(response.exception) + encode_string(response.error)


def _encode_string_fields(fields: dict[int, str | None]) -> bytes:
    return b"".join(
        encoding.encode_delimited_field(number, text.encode()) for number, text in fields.items() if text
    )


def _encode_uint32_fields(fields: dict[int, int]) -> bytes:
    return b"".join(
        encoding.encode_tag(number, encoding.VARINT) + encoding.encode_varint(value & _UINT32_MASK)
        for number, value in fields.items()
    )
