"""Builds a copy of a frame that has the same length and no secrets.

The copy starts as zeros and receives only the spans that the frame's codec marks, each sanitized according
to its kind. Bytes whose meaning is unknown therefore never reach the output.
"""

from collections.abc import Callable, Iterable
from functools import cache, lru_cache

from yarnsniff.dissect import Call, CapturedMessage
from yarnsniff.export.pcapng.sasl_sanitizer import sanitize_sasl_token
from yarnsniff.schema import BodyError, BodyType, load_era
from yarnsniff.schema.encoding import read_varint
from yarnsniff.schema.masking.known import KnownSecrets
from yarnsniff.schema.masking.overwrite import get_overwriter, mask_bytes, overwrite_text
from yarnsniff.wire import v9
from yarnsniff.wire.dialects import get_dialect_codec_class
from yarnsniff.wire.events import AVRO, Preamble, Request, Response
from yarnsniff.wire.spans import FrameInfo, FrameSpan, MessageType, SpanKind, SpanReader

Sanitizer = Callable[[bytes], bytes]  # preserves the length

_SANITIZERS: dict[SpanKind, Sanitizer] = {
    SpanKind.FRAMING: bytes,
    SpanKind.TEXT: overwrite_text,
    SpanKind.OPAQUE: mask_bytes,
    SpanKind.SASL_TOKEN: sanitize_sasl_token,
}


class SanitizeError(Exception):
    """The frame must be omitted from the export. The text completes the counter name "messages ..."."""


class SanitizedFrame:
    """The sanitized copy, in `data`, of the frame `original`."""

    def __init__(self, original: bytes) -> None:
        self.original = original
        self.data = bytearray(len(original))
        self.zeroed_reason: str | None = None  # why the body is left as zeros; completes "bodies ..."

    def copy_spans(self, spans: Iterable[FrameSpan], call: Call | None, from_client: bool) -> None:
        """Copy `spans`, sanitized. Raise BodyError if a span other than a body cannot be sanitized."""
        avro_buffers = []
        for span in spans:
            if sanitizer := _SANITIZERS.get(span.kind):
                self._copy_span(span, sanitizer)
            elif span.message_type:
                self._copy_span(span, _get_message_sanitizer(span.message_type))
            elif span.kind is SpanKind.WRITABLE_BODY:
                self.zeroed_reason = "that are Java Writables"
            elif span.kind is SpanKind.AVRO_BUFFER:
                avro_buffers.append(span)
            else:
                self._copy_body(span, _get_body_sanitizer(call, span.kind, from_client))
        if avro_buffers:
            self._copy_avro_buffers(avro_buffers, call, from_client)

    def _copy_span(self, span: FrameSpan, sanitizer: Sanitizer) -> None:
        sanitized = sanitizer(self.original[span.start : span.end])
        assert len(sanitized) == span.end - span.start
        self.data[span.start : span.end] = sanitized

    def _copy_body(self, span: FrameSpan, sanitizer: Sanitizer | None) -> None:
        """Copy a body, or leave it as zeros and set `zeroed_reason`. The frame still identifies its call."""
        if span.end > len(self.original):
            self.zeroed_reason = "that are truncated in the capture"
            return
        self.data[span.start : span.end] = bytes(span.end - span.start)  # it may be inside a copied envelope
        if sanitizer is None:
            self.zeroed_reason = "that no schema describes"
            return
        try:
            self._copy_span(span, sanitizer)
        except BodyError:
            self.zeroed_reason = "that do not parse"

    def _copy_avro_buffers(self, buffers: list[FrameSpan], call: Call | None, from_client: bool) -> None:
        """Copy `buffers`, sanitized as one message, since Avro can split a message at any offset."""
        from yarnsniff.wire.legacy.v4 import find_avro_spans

        content = b"".join(self.original[span.start : span.end] for span in buffers)
        message = SanitizedFrame(
            call.operation.context.secrets.replace_in_bytes(content) if call else content
        )
        message.copy_spans(find_avro_spans(message.original, from_client), call, from_client)
        self.zeroed_reason, offset = message.zeroed_reason, 0
        for span in buffers:
            size = span.end - span.start
            self.data[span.start : span.end] = message.data[offset : offset + size]
            offset += size


def sanitize_frame(message: CapturedMessage, call: Call | None, secrets: KnownSecrets) -> SanitizedFrame:
    """Return the sanitized frame of `message`, or raise SanitizeError. A wrapped token is fully masked.

    The repeats of `secrets` are masked in the text of an error.
    """
    frame = SanitizedFrame(_mask_known_secrets(message, call or message.call, secrets))
    if type(message.event) is Preamble:
        frame.data[:] = frame.original
        return frame
    codec_class = get_dialect_codec_class(message.connection.dialect)
    if codec_class is None:
        raise SanitizeError(f"of dialect {message.connection.dialect}, which cannot be sanitized")
    signature = call.rpc_request.signature if call and call.rpc_request else None
    has_body_schema = _get_body_sanitizer(call, SpanKind.PROTOBUF_BODY, message.from_client) is not None
    reader = SpanReader(frame.original)
    try:
        codec_class.mark_spans(
            reader, FrameInfo(message.event, message.from_client, signature, has_body_schema)
        )
        frame.copy_spans(reader.spans, call, message.from_client)
    except (BodyError, IndexError) as error:
        raise SanitizeError("whose headers are truncated or malformed") from error
    return frame


def sanitize_plain_frame(message: CapturedMessage, call: Call) -> bytes | None:
    """Return the data of `sanitize_frame`, faster, for a frame of version 9 with a valid protobuf body.

    `message` is the request or response of `call`. Return None for any other frame.
    The codec has checked the lengths of a frame that has a body.
    """
    frame, operation, from_client = message.frame, call.operation, message.from_client
    if from_client:
        body, body_type, sanitize_header = call.request_body, operation.request_type, _sanitize_request_header
    else:
        body, body_type, sanitize_header = (
            call.response_body,
            operation.response_type,
            _sanitize_response_header,
        )
    is_v9 = operation.era == v9.ERA and message.connection.dialect == v9.Version9.name
    if body is None or body_type is None or not is_v9 or call.masked_bodies or frame[4] > 0x7F:
        return None
    header_end = 5 + frame[4]
    prefix = frame[header_end : len(frame) - len(body)]
    try:
        return b"".join(
            (
                frame[:5],
                sanitize_header(frame[5:header_end]),
                _sanitize_body_prefix(prefix) if from_client else prefix,
                _get_protobuf_sanitizer(body_type)(body),
            )
        )
    except BodyError:
        return None


@lru_cache(maxsize=4096)
def _sanitize_body_prefix(prefix: bytes) -> bytes:
    """Sanitize the delimited method header and the body length of a request."""
    size, start = read_varint(prefix, 0)
    end = start + size
    return prefix[:start] + _get_v9_sanitizer("RequestHeader")(prefix[start:end]) + prefix[end:]


def _mask_known_secrets(message: CapturedMessage, call: Call | None, secrets: KnownSecrets) -> bytes:
    """Return the frame of `message` with the occurrences of already known secret values overwritten."""
    event = message.event
    if isinstance(event, Response) and event.error:
        return secrets.replace_in_bytes(message.frame)
    if call is None or not isinstance(event, (Request, Response)):
        return message.frame
    masked_body = call.masked_request_body if message.from_client else call.masked_response_body
    if event.body and masked_body and masked_body != event.body:
        return message.frame.replace(event.body, masked_body)
    return message.frame


@cache
def _get_message_sanitizer(message_type: MessageType) -> Sanitizer:
    return get_overwriter(load_era(message_type.era).type(message_type.name).descriptor)


@lru_cache(maxsize=1024)
def _get_protobuf_sanitizer(body_type: BodyType) -> Sanitizer:
    return get_overwriter(body_type.descriptor)


def _get_v9_sanitizer(name: str) -> Sanitizer:
    return _get_message_sanitizer(MessageType(v9.ERA, f"hadoop.common.{name}Proto"))


_sanitize_request_header = _get_v9_sanitizer("RpcRequestHeader")
_sanitize_response_header = _get_v9_sanitizer("RpcResponseHeader")


def _get_body_sanitizer(call: Call | None, kind: SpanKind, from_client: bool) -> Sanitizer | None:
    """Return the sanitizer of a body of `kind` in `call`, or None if no schema describes it."""
    if kind is not SpanKind.PROTOBUF_BODY:
        from yarnsniff.export.pcapng.avro_sanitizer import get_avro_body_sanitizer  # imports fastavro

        return get_avro_body_sanitizer(call, kind)
    if call is None or call.operation.era == AVRO:
        return None
    body_type = call.request_type if from_client else call.response_type
    return _get_protobuf_sanitizer(body_type) if body_type else None
