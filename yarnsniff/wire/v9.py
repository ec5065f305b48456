"""RPC version 9: Hadoop 2.2 and later.

A frame is a 32-bit length, a delimited header and then, by call id, a call, SASL or the connection context.
"""

import re
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from google.protobuf.message import DecodeError

from yarnsniff.schema import load_era
from yarnsniff.schema.byte_reader import ByteReader, IncompleteDataError
from yarnsniff.schema.encoding import BodyError, read_varint
from yarnsniff.wire import kudu
from yarnsniff.wire.codec import (
    MAGIC,
    MAX_FRAME_SIZE,
    Codec,
    ForeignProtocolError,
    FrameTooLargeError,
    ReadResult,
    SearchResult,
    SharedCodecState,
    WireError,
)
from yarnsniff.wire.events import (
    TRUNCATED_MESSAGE,
    WRITABLE,
    ConnectionContext,
    MethodSignature,
    Ping,
    Preamble,
    Request,
    Response,
    ResponseStatus,
    RpcEvent,
    SaslAuth,
    SaslMessage,
    WrappedMessage,
)
from yarnsniff.wire.fields import get_optional_text
from yarnsniff.wire.spans import FrameInfo, MessageType, SpanKind, SpanReader
from yarnsniff.wire.varint import add_length_prefix, read_complete_fields

ERA = "v9"
SASL_ID, CONTEXT_ID, PING_ID, AUTHORIZATION_FAILED_CALL_ID = -33, -3, -4, -1
SASL_AUTH_PROTOCOL = 0xDF
_WRITABLE_KIND, PROTOBUF_KIND = 1, 2
_UINT32_MASK = 0xFFFFFFFF
STATUSES: tuple[ResponseStatus, ...] = ("SUCCESS", "ERROR", "FATAL")
_SASL_STATES = ("SUCCESS", "NEGOTIATE", "INITIATE", "CHALLENGE", "RESPONSE", "WRAP")
_BODY_LENGTH_MISMATCH = "the body length does not match the frame length"
_MAX_BUFFERED_HEADER_LENGTH = 16 << 10
_MAX_SCRATCH_SIZE = 256  # a longer header is parsed into a message of its own

_MESSAGE_TYPES = [
    MessageType(ERA, f"hadoop.common.{name}Proto")
    for name in ("RpcRequestHeader", "RequestHeader", "RpcResponseHeader", "IpcConnectionContext", "RpcSasl")
]
_REQUEST_HEADER_TYPE, _METHOD_HEADER_TYPE, _RESPONSE_HEADER_TYPE, _CONTEXT_TYPE, _SASL_TYPE = _MESSAGE_TYPES
_RequestHeader, _MethodHeader, _ResponseHeader, _Context, _Sasl = list[Any](
    load_era(era).type(name).message_class for era, name in _MESSAGE_TYPES
)
_parse_request_header = _RequestHeader.FromString
_parse_response_header = _ResponseHeader.FromString
# Unbound, because looking up a method on a message is slow.
_parse_into_request_header = _RequestHeader.ParseFromString
_parse_into_response_header = _ResponseHeader.ParseFromString
# Returns the frame length and the first byte of the header length.
_unpack_lengths: Callable[[bytes, int], tuple[int, int]] = struct.Struct(">IB").unpack_from
_unpack_length: Callable[[bytes, int], tuple[int]] = struct.Struct(">I").unpack_from

# The start of a request header (group 1), a response header, or a server's WRAP header (no version field).
_HEADER_START = re.compile(
    rb"\x08(?:([\x01\x02]\x10\x00\x18[\x80-\xff]{0,4}[\x00-\x7f]\x22[\x00\x10])"
    rb"|[\x80-\xff]{0,4}[\x00-\x7f]\x10[\x00-\x02]\x18\x09|\xdf\xff\xff\xff\x0f\x10\x00)"
)
_MAX_START_LENGTH = 4 + 3 + 12  # length, header length, and the pattern
_ANY_HEADER = re.compile(rb"[\x80-\xff]{0,3}[\x00-\x7f]\x08[\x80-\xff]{0,4}[\x00-\x7f][\x10\x18]")
# Any prefix of a frame length below MAX_FRAME_SIZE, a header length, and the tag of the call id.
_RESPONSE_PREFIX = re.compile(
    rb"[\x00-\x1f](?:.{0,3}\Z|...[\x80-\xff]{0,3}(?:\Z|[\x01-\x7f](?:\Z|\x08)))", re.DOTALL
)


class Version9(Codec):
    PREAMBLE_SIZE = 7
    name = "9"

    def __init__(self, shared_state: SharedCodecState | None = None) -> None:
        super().__init__(shared_state)
        self._request_headers = self.shared_state.get_scratch_messages(_RequestHeader)
        self._response_headers = self.shared_state.get_scratch_messages(_ResponseHeader)

    @classmethod
    def find_frame(cls, data: bytes, offset: int) -> SearchResult:
        retain_offset = max(offset, len(data) - _MAX_START_LENGTH)
        for match in _HEADER_START.finditer(data, offset):
            from_client = match[1] is not None
            # The header length takes 1 to 3 bytes, so try each possible frame start.
            for start in range(match.start() - 5, max(offset, match.start() - 7) - 1, -1):
                is_frame_start = _is_frame_start(data, start, match.start(), from_client)
                if is_frame_start:
                    return start, from_client
                if is_frame_start is None:
                    retain_offset = min(retain_offset, start)
        return retain_offset, None

    def is_response_prefix(self, data: bytes) -> bool:
        return _RESPONSE_PREFIX.match(data) is not None

    def read_preamble(self, preamble: bytes) -> Preamble:
        return Preamble(9, uses_sasl=preamble[6] == SASL_AUTH_PROTOCOL)

    def read_client_frame(self, data: bytes, offset: int) -> ReadResult:
        end, start, header_end = _find_frame_bounds(data, offset)
        if not start:
            return end, None
        header = next(self._request_headers) if header_end - start < _MAX_SCRATCH_SIZE else _RequestHeader()
        try:
            _parse_into_request_header(header, data[start:header_end])
            call_id = header.callId
            if call_id < 0:
                _reject_kudu_frame(data, offset)
                return end, _parse_control_frame(call_id, data[header_end:end])
            if header.rpcKind != PROTOBUF_KIND:
                signature = _parse_writable_signature(data[header_end : min(end, header_end + 1024)], header)
                return end, Request(call_id, header.retryCount, signature, None, end - offset)
            size, start = read_varint(data, header_end)
            header_end = start + size
            signature = _parse_signature(data[start:header_end])
            size, start = read_varint(data, header_end)
        except (DecodeError, BodyError) as error:
            raise WireError("a request's header does not parse") from error
        if start + size != end:
            return end, Request(
                call_id, header.retryCount, signature, None, end - offset, _BODY_LENGTH_MISMATCH
            )
        return end, Request(call_id, header.retryCount, signature, data[start:end], end - offset)

    def read_server_frame(self, data: bytes, offset: int) -> ReadResult:
        end, start, header_end = _find_frame_bounds(data, offset)
        if not start:
            return end, None
        header = next(self._response_headers) if header_end - start < _MAX_SCRATCH_SIZE else _ResponseHeader()
        try:
            _parse_into_response_header(header, data[start:header_end])
            call_id = header.callId
            if header.status or header_end == end:
                return end, _build_bodiless_response(header, end - offset)
            if call_id > 0x7FFFFFFF:
                _reject_kudu_frame(data, offset)
                return end, _parse_control_frame(to_signed_int32(call_id), data[header_end:end])
            size, start = read_varint(data, header_end)
        except (DecodeError, BodyError) as error:
            raise WireError("a response's header does not parse") from error
        # A Writable response has no length prefix, and only its request identifies it as a Writable.
        body = data[start:end] if start + size == end else None
        return end, Response(call_id, header.retryCount, "SUCCESS", body, end - offset)

    def read_truncated_frame(self, prefix: bytes, from_client: bool) -> tuple[int | None, RpcEvent | None]:
        if not _ANY_HEADER.match(prefix, 4):
            return None, None
        size = 4 + _unpack_length(prefix, 0)[0]
        try:
            return size, _parse_truncated_request(prefix, size) if from_client else _parse_truncated_response(
                prefix, size
            )
        except DecodeError, BodyError, WireError:
            return size, None

    @classmethod
    def mark_spans(cls, reader: SpanReader, frame: FrameInfo) -> None:
        reader.mark_bytes(4)
        reader.mark_delimited_message(_REQUEST_HEADER_TYPE if frame.from_client else _RESPONSE_HEADER_TYPE)
        match frame.event:
            case Request(signature=signature) if signature.era == WRITABLE:
                reader.mark_writable_invocation()
            case Request():
                reader.mark_delimited_message(_METHOD_HEADER_TYPE)
                reader.mark_body(reader.mark_varint())
            case Response(status="SUCCESS") if reader.remaining_bytes:
                if frame.signature and frame.signature.era == WRITABLE:
                    reader.mark_writable_body()
                else:  # without a schema it may be a Writable, which has no length prefix
                    reader.mark_body(
                        reader.mark_varint() if frame.has_body_schema else reader.remaining_bytes
                    )
            case ConnectionContext():
                reader.mark_delimited_message(_CONTEXT_TYPE)
            case WrappedMessage():
                reader.mark_delimited_message(_SASL_TYPE)
            case SaslMessage(token=token):
                reader.mark_delimited_message(_SASL_TYPE)
                if token:
                    reader.offset = reader.data.index(token)
                    reader.mark_bytes(len(token), SpanKind.SASL_TOKEN)


def _reject_kudu_frame(data: bytes, offset: int) -> None:
    if kudu.is_kudu_frame(data, offset):
        raise ForeignProtocolError(kudu.DESCRIPTION)


def _find_frame_bounds(data: bytes, offset: int) -> tuple[int, int, int]:
    """Return the frame end, header start and header end of the frame at `offset`.

    If the frame is incomplete, return the required data length, 0 and 0.
    """
    start = offset + 5
    try:
        size, header_size = _unpack_lengths(data, offset)
    except struct.error:
        return start, 0, 0
    end = offset + 4 + size
    if end > len(data):
        return _compute_required_length(data, offset, end), 0, 0
    if header_size > 0x7F:
        header_size, start = read_varint(data[offset + 4 : offset + 9] + b"\0", 0)
        start += offset + 4
    header_end = start + header_size
    if not start < header_end <= end:
        raise WireError("a header does not fit its frame")
    return end, start, header_end


def _compute_required_length(data: bytes, offset: int, end: int) -> int:
    """Return the data length required to parse the incomplete frame from `offset` to `end`.

    Raise WireError if no header follows the length. Stray bytes would otherwise be read as a long frame,
    which would consume the valid frames after them.
    """
    if not _ANY_HEADER.match(data, offset + 4):
        if len(data) < offset + _MAX_START_LENGTH:
            return len(data) + 1
        raise WireError("a frame has no header")
    if end - offset > MAX_FRAME_SIZE:
        raise FrameTooLargeError(end - offset)
    return end


def _is_frame_start(data: bytes, start: int, header_start: int, from_client: bool) -> bool | None:
    """Return whether a frame with its header at `header_start` starts at `start`; None if data is lacking."""
    header_size, size_end = read_varint(data, start + 4)
    header_end, end = header_start + header_size, start + 4 + _unpack_length(data, start)[0]
    if size_end != header_start or not header_end <= end <= start + MAX_FRAME_SIZE:
        return False
    if header_end == end and not from_client:
        return True  # an error response, whose header with the stack trace fills the frame
    if header_end > len(data):
        return None if header_size <= _MAX_BUFFERED_HEADER_LENGTH else False
    try:
        header = (_parse_request_header if from_client else _parse_response_header)(
            data[header_start:header_end]
        )
    except DecodeError:
        return False
    return bool(
        header.IsInitialized() and (len(header.clientId) == 16 or to_signed_int32(header.callId) == SASL_ID)
    )


def to_signed_int32(call_id: int) -> int:
    return call_id - (1 << 32) if call_id > 0x7FFFFFFF else call_id


@lru_cache(maxsize=1024)
def _parse_signature(method_header: bytes) -> MethodSignature:
    header = _MethodHeader.FromString(method_header)
    return MethodSignature(
        get_optional_text(header, "declaringClassProtocolName"), get_optional_text(header, "methodName"), ERA
    )


def _parse_writable_signature(invocation: bytes, header: Any) -> MethodSignature:
    """Return the protocol and method names of the Writable `invocation`, which may be truncated."""
    if header.rpcKind != _WRITABLE_KIND:
        raise WireError("a request has an unknown rpcKind")
    reader = ByteReader(invocation, 8)  # after the engine version
    protocol = method = None
    with suppress(IncompleteDataError):
        protocol = reader.read_utf()
        method = reader.read_utf()
    return MethodSignature(protocol, method, WRITABLE)


def _parse_control_frame(call_id: int, payload: bytes) -> RpcEvent:
    """Parse the `payload` after the header of a frame with a reserved `call_id`: ping, context or SASL."""
    if call_id == PING_ID:
        return Ping()
    size, start = read_varint(payload, 0)
    if start + size != len(payload):
        raise WireError(_BODY_LENGTH_MISMATCH)
    if call_id == CONTEXT_ID:
        context = _Context.FromString(payload[start:])
        user = context.userInfo
        return ConnectionContext(
            get_optional_text(context, "protocol"),
            get_optional_text(user, "effectiveUser"),
            get_optional_text(user, "realUser"),
        )
    if call_id != SASL_ID:
        raise WireError("a frame has a reserved call id")
    sasl = _Sasl.FromString(payload[start:])
    state = _SASL_STATES[sasl.state]
    if state == "WRAP":
        return WrappedMessage(sasl.token)
    auths = tuple(
        SaslAuth(
            get_optional_text(auth, "method") or "",
            get_optional_text(auth, "mechanism") or "",
            get_optional_text(auth, "protocol"),
            get_optional_text(auth, "serverId"),
            auth.challenge or None,
        )
        for auth in sasl.auths
    )
    return SaslMessage(state, sasl.token if sasl.HasField("token") else None, auths)


def _build_bodiless_response(header: Any, size: int, decode_error: str | None = None) -> Response:
    if not header.IsInitialized():
        raise WireError("a response has no call id or status")
    exception, error = get_optional_text(header, "exceptionClassName"), get_optional_text(header, "errorMsg")
    status = STATUSES[header.status]
    return Response(
        to_signed_int32(header.callId), header.retryCount, status, None, size, exception, error, decode_error
    )


def _parse_truncated_request(prefix: bytes, size: int) -> Request | None:
    fields, header_end = read_complete_fields(prefix, 4)
    header = _parse_request_header(fields)
    if not header.HasField("callId") or header.callId < 0:
        return None
    if header.rpcKind != PROTOBUF_KIND:
        signature = _parse_writable_signature(prefix[header_end:], header)
    else:
        signature = _parse_signature(
            read_complete_fields(prefix, header_end)[0] if len(prefix) > header_end + 1 else b""
        )
    return Request(header.callId, header.retryCount, signature, None, size, TRUNCATED_MESSAGE)


def _parse_truncated_response(prefix: bytes, size: int) -> Response | None:
    response = _build_bodiless_response(
        _parse_response_header(read_complete_fields(prefix, 4)[0]), size, TRUNCATED_MESSAGE
    )
    return response if response.call_id >= 0 or response.status == "FATAL" else None


def write_preamble(sasl: bool) -> bytes:
    return MAGIC + bytes([9, 0, SASL_AUTH_PROTOCOL if sasl else 0])


def write_request(
    call_id: int, client_id: bytes, protocol: str, method: str, body: bytes, retry_count: int = 0
) -> bytes:
    names = _MethodHeader(methodName=method, declaringClassProtocolName=protocol, clientProtocolVersion=1)
    return _encode_frame(
        _encode_request_header(call_id, client_id, retry_count), names.SerializeToString(), body
    )


def write_response(response: Response, client_id: bytes = b"") -> bytes:
    """Encode `response`. Hadoop's client requires `client_id` to be its own id or empty."""
    header = _ResponseHeader(
        callId=response.call_id & _UINT32_MASK,
        status=STATUSES.index(response.status),
        serverIpcVersionNum=9,
        exceptionClassName=response.exception,
        errorMsg=response.error,
        errorDetail={"ERROR": "ERROR_APPLICATION", "FATAL": "FATAL_UNKNOWN"}.get(response.status),
        clientId=client_id,
        retryCount=response.retry_count,
    ).SerializeToString()
    return _encode_frame(header) if response.body is None else _encode_frame(header, response.body)


def write_context(client_id: bytes, context: ConnectionContext) -> bytes:
    user = {"effectiveUser": context.user, "realUser": context.real_user} if context.user else None
    message = _Context(protocol=context.protocol, userInfo=user)
    return _encode_frame(_encode_request_header(CONTEXT_ID, client_id), message.SerializeToString())


def write_ping(client_id: bytes) -> bytes:
    return _encode_frame(_encode_request_header(PING_ID, client_id))


def write_sasl(event: SaslMessage | WrappedMessage, from_client: bool) -> bytes:
    """Encode a SASL handshake message or a wrapped token, as a request if `from_client`, else a response."""
    sasl = SaslMessage("WRAP", event.token) if isinstance(event, WrappedMessage) else event
    names = ("method", "mechanism", "protocol", "serverId", "challenge")
    auths = [dict(zip(names, auth, strict=True)) for auth in sasl.auths]
    body = _Sasl(state=sasl.state, token=sasl.token, auths=auths).SerializeToString()
    if from_client:
        return _encode_frame(_encode_request_header(SASL_ID, b""), body)
    return write_response(Response(SASL_ID, -1, "SUCCESS", body, 0))


def _encode_request_header(call_id: int, client_id: bytes, retry_count: int = -1) -> bytes:
    header: bytes = _RequestHeader(
        rpcKind=PROTOBUF_KIND, rpcOp=0, callId=call_id, clientId=client_id, retryCount=retry_count
    ).SerializeToString()
    return header


def _encode_frame(*messages: bytes) -> bytes:
    """Return `messages`, each prefixed with a varint length, prefixed with their total 32-bit length."""
    content = b"".join(map(add_length_prefix, messages))
    return len(content).to_bytes(4, "big") + content
