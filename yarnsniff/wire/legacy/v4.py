"""RPC version 4: the frames of version 5 with Writable calls, through which branch MR-279 tunnels Avro."""

import re
from contextlib import suppress
from typing import ClassVar

from yarnsniff.schema import BodyError
from yarnsniff.schema.byte_reader import ByteReader, IncompleteDataError
from yarnsniff.wire import dialects, v9
from yarnsniff.wire.codec import WireError
from yarnsniff.wire.events import AVRO, WRITABLE, AvroResult, MethodSignature, Request, Response
from yarnsniff.wire.legacy import writable
from yarnsniff.wire.legacy.frame_search import FramePatterns
from yarnsniff.wire.legacy.v5 import Version5
from yarnsniff.wire.spans import FrameSpan, SpanKind, SpanReader

TUNNEL_PROTOCOL = "org.apache.hadoop.ipc.AvroRpcEngine$TunnelProtocol"
GET_PROTOCOL_VERSION = MethodSignature(TUNNEL_PROTOCOL, "getProtocolVersion", f"{AVRO}::")
PROTOCOL_UNKNOWN_TO_SERVER = (
    "the server did not know the client's Avro protocol, and asked for it instead of running the call"
)

# The declared and the actual class of an ObjectWritable that holds Avro buffers.
_BUFFER_LIST = b"\x00\x36org.apache.hadoop.ipc.AvroRpcEngine$BufferListWritable" * 2
_GET_PROTOCOL_VERSION_PREFIX = b"\0\0\0\2\x00\x10java.lang.String\x00\x32" + TUNNEL_PROTOCOL.encode()
_LONG_CLASS = b"\x00\x04long"
# Too common a pattern to detect the dialect, but sufficient to resynchronize a known connection.
_WRITABLE_CALL = re.compile(
    rb"\x00[\x03-\x40][a-z]\w{2,63}\x00\x00\x00(?:\x00|[\x01-\x20]%b)" % writable.VALUE_PATTERN
)
_MAX_BUFFER_COUNT = 4096
_MAX_BUFFER_LENGTH = 16 << 20
_HASH_SIZE = 16
_HANDSHAKE_MATCH_NONE = 2


class Version4(Version5):
    VERSION = 4
    REQUEST_PATTERNS: ClassVar[FramePatterns] = ((dialects.AVRO_TUNNEL_PATTERN, 10),)
    name = "4"

    def resolve_signature(self, protocol: str | None, method: str) -> MethodSignature:
        """Return the signature of a call in version 5's envelope, which the branch adopted later.

        No release has the schema of those messages.
        """
        return MethodSignature(self.protocol, method, v9.ERA if self.protocol else WRITABLE)

    def get_request_patterns(self) -> FramePatterns:
        return (*self.REQUEST_PATTERNS, (_WRITABLE_CALL, 8)) if self.protocol else self.REQUEST_PATTERNS

    def read_invocation(self, reader: ByteReader, call_id: int, method: str, end: int) -> Request:
        if method == GET_PROTOCOL_VERSION.method and _is_next(reader, _GET_PROTOCOL_VERSION_PREFIX, end):
            return Request(call_id, 0, GET_PROTOCOL_VERSION, reader.read_available(end - reader.offset), 0)
        if method != "call" or not _is_next(reader, b"\0\0\0\1" + _BUFFER_LIST, end):
            return super().read_invocation(reader, call_id, method, end)
        reader.offset += 4
        message = ByteReader(_join_buffers(reader, requires_all_lengths=False))
        try:
            client_hash = message.read_bytes(_HASH_SIZE)
            self._register_protocol(message)
            server_hash = message.read_bytes(_HASH_SIZE)
            if _read_is_present(message):
                _skip_map(message)
            _skip_map(message)
            method = _read_bytes(message).decode(errors="replace")
        except IncompleteDataError:
            raise IncompleteDataError(end) from None
        era = f"{AVRO}:{self._format_known_hash(client_hash)}:{self._format_known_hash(server_hash)}"
        return Request(
            call_id, 0, MethodSignature(TUNNEL_PROTOCOL, method, era), _get_remaining_bytes(message), 0
        )

    def read_writable_response(self, reader: ByteReader, call_id: int) -> Response:
        if reader.data.startswith(_LONG_CLASS, reader.offset):  # possibly the result of getProtocolVersion
            return Response(call_id, 0, "SUCCESS", reader.read_available(len(_LONG_CLASS) + 8), 0)
        if not _is_next(reader, _BUFFER_LIST):
            return super().read_writable_response(reader, call_id)
        message = ByteReader(_join_buffers(reader, requires_all_lengths=True))
        try:
            return self._read_result(message, call_id)
        except IncompleteDataError:
            if reader.is_past_end:
                raise IncompleteDataError(reader.offset) from None
            raise WireError("an Avro handshake does not parse") from None

    @classmethod
    def mark_invocation(cls, reader: SpanReader, signature: MethodSignature) -> None:
        if signature.era == WRITABLE:
            return super().mark_invocation(reader, signature)
        reader.mark_bytes(4)  # argument count
        if signature != GET_PROTOCOL_VERSION:
            return _mark_buffers(reader)
        for _ in range(3):  # the class of the protocol name, the name, and the class of the version
            reader.mark_java_name()
        reader.mark_bytes(8)

    @classmethod
    def mark_writable_response(cls, reader: SpanReader, signature: MethodSignature | None) -> None:
        if reader.data.startswith(_BUFFER_LIST, reader.offset):
            _mark_buffers(reader)
        elif signature == GET_PROTOCOL_VERSION:
            reader.mark_java_name()
            reader.mark_bytes(8)
        else:
            super().mark_writable_response(reader, signature)

    def _read_result(self, message: ByteReader, call_id: int) -> Response:
        """Parse the handshake response and the result in the Avro `message`."""
        handshake_match = message.read_zigzag()
        self._register_protocol(message)
        server_hash = (
            self._format_known_hash(message.read_bytes(_HASH_SIZE)) if _read_is_present(message) else None
        )
        if _read_is_present(message):
            _skip_map(message)
        if handshake_match == _HANDSHAKE_MATCH_NONE:
            return Response(call_id, 0, "SUCCESS", None, 0, decode_error=PROTOCOL_UNKNOWN_TO_SERVER)
        _skip_map(message)
        if message.read_int(1):
            return Response(
                call_id,
                0,
                "ERROR",
                None,
                0,
                avro_result=AvroResult(server_hash, _get_remaining_bytes(message)),
            )
        return Response(
            call_id, 0, "SUCCESS", _get_remaining_bytes(message), 0, avro_result=AvroResult(server_hash, None)
        )

    def _register_protocol(self, message: ByteReader) -> None:
        """Read the optional protocol JSON of a handshake, and register it for all connections."""
        if _read_is_present(message):
            protocol_json = _read_bytes(message)
            with suppress(BodyError):  # its calls are then reported with an unknown protocol
                self.shared_state.avro_protocols.register(protocol_json)

    def _format_known_hash(self, md5: bytes) -> str:
        """Return `md5` in hex if its protocol is registered, and otherwise an empty string."""
        return md5.hex() if self.shared_state.avro_protocols.get(md5) else ""


def _is_next(reader: ByteReader, expected: bytes, end: int | None = None) -> bool:
    """Return whether `expected` is next and ends by `end`. Do not advance.

    Raise IncompleteDataError only if the available bytes are a proper prefix of `expected`.
    """
    if end is not None and reader.offset + len(expected) > end:
        return False
    available = reader.data[reader.offset : reader.offset + len(expected)]
    return expected.startswith(available) and reader.peek(len(expected)) == expected


def _join_buffers(reader: ByteReader, requires_all_lengths: bool) -> bytes:
    """Read a BufferListWritable and return its concatenated buffers. The last buffer may be truncated.

    With `requires_all_lengths`, raise IncompleteDataError if a length is missing, because only the last one
    determines the end of a response.
    """
    reader.offset += len(_BUFFER_LIST)
    buffers = []
    try:
        for _ in range(reader.read_length(_MAX_BUFFER_COUNT)):
            buffers.append(reader.read_available(reader.read_length(_MAX_BUFFER_LENGTH)))
    except IncompleteDataError:
        if requires_all_lengths:
            raise
    return b"".join(buffers)


def _read_bytes(message: ByteReader) -> bytes:
    return message.read_bytes(message.read_zigzag())


def _read_is_present(message: ByteReader) -> bool:
    """Read the branch index of a union whose first branch is null, and return whether a value follows."""
    return message.read_zigzag() != 0


def _skip_map(message: ByteReader) -> None:
    while count := message.read_zigzag():
        if count < 0:
            message.read_zigzag()  # the block's size in bytes
        for _ in range(2 * abs(count)):
            _read_bytes(message)


def _get_remaining_bytes(message: ByteReader) -> bytes:
    return message.data[message.offset :]


def _mark_buffers(reader: SpanReader) -> None:
    reader.mark_java_name()  # declared class
    reader.mark_java_name()  # actual class
    for _ in range(reader.mark_unsigned(4)):
        reader.mark_bytes(reader.mark_unsigned(4), SpanKind.AVRO_BUFFER)


def find_avro_spans(message: bytes, from_client: bool) -> list[FrameSpan]:
    """Return the spans of `message`, which is the concatenation of a frame's AVRO_BUFFER spans."""
    reader = SpanReader(message)
    (_mark_avro_request if from_client else _mark_avro_response)(reader)
    return reader.spans


def _mark_avro_request(reader: SpanReader) -> None:
    reader.mark_bytes(_HASH_SIZE)
    _mark_protocol(reader)
    reader.mark_bytes(_HASH_SIZE)
    if reader.mark_zigzag():
        _mark_map(reader)
    _mark_map(reader)
    reader.mark_bytes(reader.mark_zigzag(), SpanKind.TEXT)  # method name
    reader.mark_body(reader.remaining_bytes, SpanKind.AVRO_REQUEST)


def _mark_avro_response(reader: SpanReader) -> None:
    handshake_match = reader.mark_zigzag()
    _mark_protocol(reader)
    if reader.mark_zigzag():
        reader.mark_bytes(_HASH_SIZE)
    if reader.mark_zigzag():
        _mark_map(reader)
    if handshake_match != _HANDSHAKE_MATCH_NONE:
        _mark_map(reader)
        kind = SpanKind.AVRO_ERROR if reader.mark_unsigned(1) else SpanKind.AVRO_RESPONSE
        reader.mark_body(reader.remaining_bytes, kind)


def _mark_protocol(reader: SpanReader) -> None:
    """Mark the optional protocol JSON as framing. It must not change, because its hash identifies it."""
    if reader.mark_zigzag():
        reader.mark_bytes(reader.mark_zigzag())


def _mark_map(reader: SpanReader) -> None:
    while count := reader.mark_zigzag():
        if count < 0:
            reader.mark_zigzag()  # the block's size in bytes
        for _ in range(2 * abs(count)):
            reader.mark_bytes(reader.mark_zigzag(), SpanKind.OPAQUE)
