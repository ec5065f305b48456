"""The base codec of RPC versions 4 to 8.

After the preamble and SASL, a client sends a connection context and then requests, each with a 32-bit length
prefix. A length of -1 is a ping. Responses have no length prefix, so each must be parsed to find the next.
"""

import re
from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import ClassVar

from yarnsniff.lru_dict import LruDict
from yarnsniff.schema import BodyError, load_era
from yarnsniff.schema.byte_reader import ByteReader, IncompleteDataError
from yarnsniff.wire.codec import (
    MAX_FRAME_SIZE,
    Codec,
    FrameTooLargeError,
    ReadResult,
    SearchResult,
    SharedCodecState,
    WireError,
)
from yarnsniff.wire.dialects import ERAS_BY_DIALECT, MAX_FRAME_PREFIX_LENGTH, list_dialect_protocols
from yarnsniff.wire.events import (
    TRUNCATED_MESSAGE,
    WRITABLE,
    ConnectionContext,
    MethodSignature,
    Ping,
    Preamble,
    Request,
    Response,
    ResponseContinuation,
    ResponseStatus,
    RpcEvent,
    SaslMessage,
    WrappedMessage,
)
from yarnsniff.wire.legacy import writable
from yarnsniff.wire.legacy.frame_search import (
    FrameCandidate,
    FramePatterns,
    find_frame_or_token,
    iter_frame_candidates,
)
from yarnsniff.wire.legacy.sasl_state import AUTHS_BY_CODE, KERBEROS_AUTH, MAX_TOKEN_LENGTH, LegacySaslState
from yarnsniff.wire.sasl.digest_layer import TRAILER_SIZE
from yarnsniff.wire.spans import FrameInfo, SpanKind, SpanReader

PING = b"\xff\xff\xff\xff"
# The length and the first characters of the exception class name in an error response.
EXCEPTION_CLASS_PATTERN = rb"\x00\x00[\x00\x01].[a-z]{2,9}\.[a-z]"
HEADER_SCHEMA_ERA = "2.0.2"  # its schema has the headers and envelopes of all legacy versions

_VERSION_MISMATCH = b"\xff" * 8  # call id -1 and status FATAL in version 5's layout, from any server
_SASL_FAILURE = b"\0\0\0\1"
_MAX_CLASS_NAME_LENGTH = 1024
_MAX_CONTEXT_LENGTH = 64 << 10
_MAX_INT32 = (1 << 31) - 1
_MAX_PENDING_COUNT = 1024
_MAX_CALL_ID_GAP = 1 << 16


class LegacyCodec(Codec):
    """Handles SASL, pings and resynchronization. Subclasses parse contexts, requests and responses."""

    NEEDS_REQUEST_TO_DETECT = True
    VERSION: ClassVar[int]
    KERBEROS_REPLY_COUNT: ClassVar[int] = 2
    REQUEST_PATTERNS: ClassVar[FramePatterns]
    RESPONSE_PATTERN: ClassVar[re.Pattern[bytes]]

    def __init__(self, shared_state: SharedCodecState | None = None) -> None:
        super().__init__(shared_state)
        self.protocol: str | None = None
        self._sasl_states = LegacySaslState(), LegacySaslState()  # indexed by `from_client`
        self._is_context_expected = False
        self._inner_codec: LegacyCodec | None = None
        self._pending_writable_ids: LruDict[int, None] = LruDict(_MAX_PENDING_COUNT)
        self._max_writable_id = -1

    @abstractmethod
    def read_context(self, reader: ByteReader) -> ConnectionContext:
        """Parse a connection context. `reader` holds only its content, without the length prefix."""

    @abstractmethod
    def read_request(self, reader: ByteReader, end: int) -> Request:
        """Parse a possibly truncated request from after its length to `end`. The caller sets `size`."""

    @abstractmethod
    def read_response(self, reader: ByteReader) -> Response:
        """Parse a possibly truncated response. The caller sets `size`."""

    @classmethod
    @abstractmethod
    def mark_context(cls, reader: SpanReader) -> None:
        """Mark the spans of a connection context, from its length prefix on."""

    @classmethod
    @abstractmethod
    def mark_request(cls, reader: SpanReader, signature: MethodSignature) -> None:
        """Mark the spans of a request after its length prefix."""

    @classmethod
    @abstractmethod
    def mark_response(
        cls, reader: SpanReader, status: ResponseStatus, signature: MethodSignature | None
    ) -> None:
        """Mark the spans of a response to a request with `signature`, which is None if unknown."""

    @classmethod
    def find_frame(cls, data: bytes, offset: int) -> SearchResult:
        start, _ = next(cls()._iter_candidates(data, offset, from_client=True), (None, None))
        return (max(offset, len(data) - MAX_FRAME_PREFIX_LENGTH), None) if start is None else (start, True)

    def resynchronize(self, data: bytes, offset: int, from_client: bool | None) -> SearchResult:
        state = self._sasl_states[bool(from_client)]
        start = find_frame_or_token(
            data, offset, self._iter_candidates(data, offset, bool(from_client)), state
        )
        if start is None:
            return max(offset, len(data) - MAX_FRAME_PREFIX_LENGTH), None
        state.auth, state.remaining_token_count = None, 0
        if from_client:
            self._is_context_expected = False
        else:
            self.is_response_unterminated = False
        return start, from_client

    def get_inner_codec(self) -> LegacyCodec:
        if self._inner_codec is None:
            self._inner_codec = type(self)(self.shared_state)
            self._inner_codec._is_context_expected = self._is_context_expected
            self._inner_codec._sasl_states = (
                LegacySaslState(is_wrapping=False),
                LegacySaslState(is_wrapping=False),
            )
        return self._inner_codec

    def strip_trailer(self, token: bytes) -> bytes | None:
        return token[:-TRAILER_SIZE] if any(state.is_signed for state in self._sasl_states) else None

    def read_preamble(self, preamble: bytes) -> Preamble:
        auth = AUTHS_BY_CODE.get(preamble[5])
        if auth is None:
            self._sasl_states = LegacySaslState(is_wrapping=False), LegacySaslState(is_wrapping=False)
        elif auth is KERBEROS_AUTH:
            self._sasl_states = LegacySaslState(auth, self.KERBEROS_REPLY_COUNT), LegacySaslState(auth, 3)
        else:
            self._sasl_states = LegacySaslState(auth, 2), LegacySaslState(auth, 2)
        self._is_context_expected = True
        return Preamble(self.VERSION, uses_sasl=auth is not None)

    def read_client_frame(self, data: bytes, offset: int) -> ReadResult:
        return _read_complete_frame(self._parse_client_frame, ByteReader(data, offset))

    def read_server_frame(self, data: bytes, offset: int) -> ReadResult:
        return _read_complete_frame(self._parse_server_frame, ByteReader(data, offset))

    def read_truncated_frame(self, prefix: bytes, from_client: bool) -> tuple[int | None, RpcEvent | None]:
        state, reader = self._sasl_states[from_client], ByteReader(prefix)
        if state.remaining_token_count or state.is_wrapping or (from_client and self._is_context_expected):
            return None, None
        if self.is_response_unterminated and not from_client:
            return None, ResponseContinuation()
        try:
            event = self._parse_request(reader) if from_client else self._parse_response(reader)
        except BodyError, WireError:
            return None, None
        event.body, event.decode_error = None, TRUNCATED_MESSAGE
        return event.size, event

    @classmethod
    def mark_spans(cls, reader: SpanReader, frame: FrameInfo) -> None:
        match frame.event:
            case Ping():
                reader.mark_bytes(len(PING))
            case WrappedMessage():
                reader.mark_blob(SpanKind.OPAQUE)
            case SaslMessage():
                reader.mark_bytes(0 if frame.from_client else 4)  # a server's token follows a status
                reader.mark_blob(SpanKind.SASL_TOKEN)
            case ConnectionContext():
                cls.mark_context(reader)
            case Request(signature=signature):
                reader.mark_bytes(4)
                cls.mark_request(reader, signature)
            case Response(call_id=-1) if reader.data.startswith(_SASL_FAILURE):
                reader.mark_bytes(len(_SASL_FAILURE))
                mark_error_response(reader)
            case Response() if reader.data.startswith(_VERSION_MISMATCH):
                reader.mark_bytes(len(_VERSION_MISMATCH))
                mark_error_response(reader)
            case Response(status=status):
                cls.mark_response(reader, status, frame.signature)

    @classmethod
    def mark_writable_response(cls, reader: SpanReader, signature: MethodSignature | None) -> None:
        writable.mark_value(reader)

    def resolve_signature(self, protocol: str | None, method: str) -> MethodSignature:
        """Return the signature of a protobuf call.

        If the protocol is unknown, infer it from `method` when exactly one protocol has that method.
        """
        signature = _lookup_signature(self.name, protocol or self.protocol, method)
        self.protocol = self.protocol or signature.protocol
        return signature

    def get_request_patterns(self) -> FramePatterns:
        return self.REQUEST_PATTERNS

    def read_writable_response(self, reader: ByteReader, call_id: int) -> Response:
        """Parse the value of a successful Writable call.

        Only a primitive or a string has a known length. Any other value extends to the next response.
        """
        response = Response(call_id, 0, "SUCCESS", None, 0)
        if not writable.skip_value(reader):
            response.decode_error = writable.UNKNOWN_VALUE_LENGTH
        return response

    def _parse_client_frame(self, reader: ByteReader) -> RpcEvent:
        state = self._sasl_states[True]
        if reader.peek(4) == PING:
            reader.offset += 4
            return Ping()
        if state.remaining_token_count:
            if event := state.parse_client_token(reader.read_blob(MAX_TOKEN_LENGTH)):
                return event
            reader.offset = reader.start_offset
        if state.detect_wrapping(reader, from_client=True):
            return WrappedMessage(reader.read_blob())
        if self._is_context_expected:
            return self._parse_context(reader.read_blob(_MAX_CONTEXT_LENGTH))
        request = self._parse_request(reader)
        if request.signature.era == WRITABLE and not reader.is_past_end:
            self._pending_writable_ids.put(request.call_id, None)
            self._max_writable_id = max(self._max_writable_id, request.call_id)
        return request

    def _parse_context(self, content: bytes) -> ConnectionContext:
        try:
            context = self.read_context(ByteReader(content))
        except IncompleteDataError:
            raise WireError("a context does not parse") from None
        self._is_context_expected, self.protocol = False, context.protocol
        return context

    def _parse_request(self, reader: ByteReader) -> Request:
        size = reader.read_length(max_length=_MAX_INT32)
        end = reader.offset + size
        try:
            request = self.read_request(reader, end)
        except IncompleteDataError as error:
            if error.required_length <= end and end > len(reader.data):
                raise
            raise WireError("a request does not fit its frame") from None
        if reader.offset > end:
            raise WireError("a request does not fit its frame")
        if size > MAX_FRAME_SIZE:
            raise FrameTooLargeError(4 + size)
        reader.offset, request.size = end, 4 + size
        return request

    def _parse_server_frame(self, reader: ByteReader) -> RpcEvent:
        state = self._sasl_states[False]
        if self.is_response_unterminated and self._skip_unterminated_response(reader):
            return ResponseContinuation()
        if reader.peek(1) == b"\xff" and reader.peek(8) == _VERSION_MISMATCH:
            return self._parse_response(reader)
        if state.remaining_token_count:
            if reader.peek(4) != _SASL_FAILURE:
                return state.read_server_token(reader)
            reader.offset += 4
            return _set_size(read_error_response(reader, -1, "FATAL"), reader)
        if state.detect_wrapping(reader, from_client=False):
            return WrappedMessage(reader.read_blob())
        response = self._parse_response(reader)
        if not reader.is_past_end:
            self._pending_writable_ids.pop(response.call_id, None)
            self.is_response_unterminated = response.decode_error == writable.UNKNOWN_VALUE_LENGTH
            if self.is_response_unterminated:
                response.decode_error = None
                response.size = (self._find_next_response(reader) or len(reader.data)) - reader.start_offset
        return response

    def _parse_response(self, reader: ByteReader) -> Response:
        if reader.data.startswith(_VERSION_MISMATCH, reader.offset):
            reader.offset += len(_VERSION_MISMATCH)
            return _set_size(read_error_response(reader, -1, "FATAL"), reader)
        return _set_size(self.read_response(reader), reader)

    def _skip_unterminated_response(self, reader: ByteReader) -> bool:
        """Advance to the next response, and return whether any bytes were skipped.

        If none is found, stop MAX_FRAME_PREFIX_LENGTH bytes before the end, since one may start there.
        """
        start = self._find_next_response(reader)
        if start is None:
            start = len(reader.data) - MAX_FRAME_PREFIX_LENGTH
            if start <= reader.offset:
                raise IncompleteDataError(len(reader.data) + 1)
        else:
            self.is_response_unterminated = False
        reader.offset = start
        return start > reader.start_offset

    def _find_next_response(self, reader: ByteReader) -> int | None:
        """Return the offset of the next response whose call is pending, or may not have been captured yet."""
        for start, response in self._iter_candidates(reader.data, reader.offset, from_client=False):
            if response is None:
                continue
            call_id = response.call_id
            is_upcoming = self._max_writable_id < 0 or 0 < call_id - self._max_writable_id < _MAX_CALL_ID_GAP
            if call_id in self._pending_writable_ids or call_id == -1 or is_upcoming:
                return start
        return None

    def _iter_candidates(self, data: bytes, offset: int, from_client: bool) -> Iterator[FrameCandidate]:
        patterns = self.get_request_patterns() if from_client else ((self.RESPONSE_PATTERN, 0),)
        return iter_frame_candidates(
            data, offset, patterns, lambda start: self._probe_frame(data, start, from_client)
        )

    def _probe_frame(self, data: bytes, start: int, from_client: bool) -> Request | Response | None:
        """Parse a possible frame at `start`, or return None if it is incomplete.

        A new codec parses it, so that a false match does not change the state of this one.
        """
        codec, reader = type(self)(self.shared_state), ByteReader(data, start)
        try:
            return codec._parse_request(reader) if from_client else codec._parse_response(reader)
        except IncompleteDataError:
            return None


def read_error_response(reader: ByteReader, call_id: int, status: ResponseStatus) -> Response:
    """Parse the exception class name and the message that follow the status of a failed call."""
    exception = reader.read_string(_MAX_CLASS_NAME_LENGTH)
    return Response(call_id, 0, status, None, 0, exception, reader.read_string())


def mark_error_response(reader: SpanReader) -> None:
    """Mark the spans of what `read_error_response` parses."""
    reader.mark_blob(SpanKind.TEXT)
    reader.mark_blob(SpanKind.TEXT)


def _read_complete_frame(read: Callable[[ByteReader], RpcEvent], reader: ByteReader) -> ReadResult:
    """Call `read`, and convert its outcome to a ReadResult or a WireError."""
    try:
        event = read(reader)
    except IncompleteDataError as error:
        return error.required_length, None
    except BodyError as error:
        raise WireError(str(error)) from error
    return reader.offset, None if reader.is_past_end else event


def _set_size(response: Response, reader: ByteReader) -> Response:
    response.size = reader.bytes_read
    return response


@lru_cache(maxsize=1024)
def _lookup_signature(dialect: str, protocol: str | None, method: str) -> MethodSignature:
    """Return the signature of `method` in the first era of `dialect` that defines it."""
    for era in ERAS_BY_DIALECT[dialect]:
        schema = load_era(era)
        names = [protocol] if protocol else list_dialect_protocols(schema, dialect)
        matching_protocols = [name for name in names if schema.get_method(name, method)]
        if matching_protocols:
            return MethodSignature(
                matching_protocols[0] if len(matching_protocols) == 1 else None, method, era
            )
    return MethodSignature(protocol, method, ERAS_BY_DIALECT[dialect][0])
