"""scapy layers for the frames of Hadoop RPC. Importing this module binds them to YARN's default ports."""

from contextlib import suppress
from typing import Any, NamedTuple, Self

import orjson
from scapy.config import conf
from scapy.fields import ByteEnumField, ByteField, ConditionalField, StrFixedLenField
from scapy.layers.inet import TCP
from scapy.packet import Packet, bind_bottom_up, bind_top_down

from yarnsniff.dissect.context import DissectionContext
from yarnsniff.dissect.operations import OperationCatalog
from yarnsniff.dissect.scapy_fields import (
    BodyField,
    CallerContextField,
    CallIdField,
    ClientIdField,
    DerivedField,
    Header,
    HeaderField,
    StatusField,
    TextField,
    UnsignedField,
    ZigZagField,
    parse_header,
)
from yarnsniff.errors import YarnsniffError
from yarnsniff.schema import BodyError, BodyType, MethodSchema, Schema, load_era
from yarnsniff.schema.encoding import read_varint
from yarnsniff.schema.secrets import mask_text
from yarnsniff.text import escape_unprintable
from yarnsniff.wire import dialects, v9
from yarnsniff.wire.codec import MAGIC, MAX_FRAME_SIZE, WireError
from yarnsniff.wire.events import WRITABLE, MethodSignature, Request, Response, RpcEvent
from yarnsniff.wire.legacy import v5, v7
from yarnsniff.wire.varint import add_length_prefix
from yarnsniff.yarn.protocols import DefaultPort

_LEGACY_WRITERS = {"5": v5, "7": v7, "8": v7, "7 or 8": v7}
_PREAMBLE_START = MAGIC + b"\x09"
_LENGTH_SIZE = 4
_CONTROL_BODY_TYPES = {
    v9.CONTEXT_ID: "hadoop.common.IpcConnectionContextProto",
    v9.SASL_ID: "hadoop.common.RpcSaslProto",
}

# The fields of RpcRequestHeaderProto and RpcResponseHeaderProto, and then those of RequestHeaderProto.
_RPC_HEADER_FIELDS = [
    HeaderField("rpc_kind", v9.PROTOBUF_KIND, request=1),
    HeaderField("rpc_op", 0, request=2),
    CallIdField("call_id", 0, request=3, response=1),
    ClientIdField("client_id", bytes(16), request=4, response=7),
    ZigZagField("retry_count", 0, request=5, response=8),
    CallerContextField("caller_context", None, request=7),
    StatusField("status", "SUCCESS", response=2),
    HeaderField("server_version", 9, response=3),
    TextField("exception", None, response=4),
    TextField("error", None, response=5),
    HeaderField("error_code", None, response=6),
]
_METHOD_HEADER_FIELDS = [
    TextField("protocol", None, request=2),
    TextField("method", None, request=1),
    UnsignedField("protocol_version", 1, request=3),
]
_HEADER_FIELDS = (_RPC_HEADER_FIELDS, _METHOD_HEADER_FIELDS)
# The name, number and decoder of each field, by direction (True from a client) and header.
_HEADER_DECODERS = {
    from_client: [
        [(field.name, number, field.m2i) for field in fields if (number := field.numbers[not from_client])]
        for fields in _HEADER_FIELDS
    ]
    for from_client in (False, True)
}


def _make_conditional(field: HeaderField) -> Any:
    """Return `field`, hidden in the direction that lacks it. A response has the names of its request."""
    if None not in field.numbers or field.name in ("protocol", "method"):
        return field
    return ConditionalField(field, lambda layer: field.numbers[bool(layer.is_response)] is not None)


class _Original(NamedTuple):
    """The frame that a layer was decoded from. Rebuilding copies from it all that was not edited."""

    frame: bytes = b""
    headers: tuple[Header, ...] = ()  # empty for a legacy dialect
    body_offset: int = 0  # of the body's length prefix, or of a Writable
    body: bytes | None = None  # unmasked
    values: dict[str, Any] = {}  # noqa: RUF012  (the decoded fields, without `body`)
    body_json: bytes = b"null"  # the decoded, masked `body`
    body_type: BodyType | None = None


class _StreamLayer(Packet):
    """The base of the layers. Each is followed by the next one in the TCP stream."""

    def guess_payload_class(self, payload: bytes) -> type[Packet]:
        return HadoopRPC

    @classmethod
    def tcp_reassemble(cls, data: bytes, metadata: Any, session: Any) -> Packet | None:
        """For `StreamSocket`: return the first frame and the rest as padding, or None if it is incomplete."""
        is_preamble = data.startswith(MAGIC)
        size = (
            v9.Version9.PREAMBLE_SIZE if is_preamble else _LENGTH_SIZE + int.from_bytes(data[:_LENGTH_SIZE])
        )
        if size > MAX_FRAME_SIZE:
            return conf.raw_layer(data)
        if len(data) < size:
            return None
        packet = HadoopRPC(data[:size])
        if len(data) > size:
            packet.add_payload(conf.padding_layer(data[size:]))
        return packet


class HadoopRPCPreamble(_StreamLayer):
    """The first 7 bytes that a client sends."""

    name = "Hadoop RPC preamble"
    fields_desc = [  # noqa: RUF012
        StrFixedLenField("magic", MAGIC, len(MAGIC)),
        ByteField("rpc_version", 9),
        ByteField("service_class", 0),
        ByteEnumField("auth_protocol", 0, {0: "NONE", v9.SASL_AUTH_PROTOCOL: "SASL"}),
    ]


class _FrameLayer(_StreamLayer):
    """A 32-bit length, delimited protobuf headers, and a body."""

    __slots__ = ["original_frame"]

    def __init__(self, *args: Any, **fields: Any) -> None:
        self.original_frame = _Original()
        super().__init__(*args, **fields)

    def copy(self) -> Self:
        clone = super().copy()
        clone.original_frame = self.original_frame
        return clone

    def clone_with(self, payload: Any = None, **fields: Any) -> Any:
        clone = super().clone_with(payload, **fields)
        clone.original_frame = self.original_frame
        return clone

    def load_frame(self, frame: bytes, event: RpcEvent, from_client: bool, **values: Any) -> None:
        """Set the fields from `frame`, which was parsed into `event`, and then from `values`."""
        fields, offset = self.fields, _LENGTH_SIZE
        fields["is_response"] = not from_client
        headers = []
        if values.get("dialect", v9.Version9.name) == v9.Version9.name:
            fields["length"] = int.from_bytes(frame[:_LENGTH_SIZE])
            has_method_header = isinstance(event, Request) and event.signature.era != WRITABLE
            for decoders in _HEADER_DECODERS[from_client][: 1 + has_method_header]:
                data, offset = _read_delimited(frame, offset)
                headers.append(header := parse_header(data))
                for name, number, decode in decoders:
                    fields[name] = decode(self, header[number][0]) if number in header else None
        if isinstance(event, Request):
            fields.update(
                call_id=event.call_id, protocol=event.signature.protocol, method=event.signature.method
            )
        elif isinstance(event, Response):
            error = event.error and mask_text(event.error)
            fields.update(call_id=event.call_id, status=event.status, exception=event.exception, error=error)
        fields.update(values)
        body = event.body if isinstance(event, Request | Response) else _read_delimited(frame, offset)[0]
        self.original_frame = _Original(frame, tuple(headers), offset, body, dict(fields))
        self.explicit = 1

    def load_body(self, body_type: BodyType | None, body_json: bytes | None) -> None:
        """Set `body` to `body_json`, the masked decoding of the original frame's body as `body_type`."""
        if body_json is not None:
            self.fields["body"] = orjson.loads(body_json)
            self.original_frame = self.original_frame._replace(body_json=body_json, body_type=body_type)

    def _decode_body(self, body_type: BodyType | None) -> None:
        if body_type and (body := self.original_frame.body) is not None:
            with suppress(BodyError):
                self.load_body(body_type, body_type.to_json(body))

    def _get_unmasked_body(self) -> Any:
        """Return `body`, with the original value of each masked field that was not edited."""
        original = self.original_frame
        if original.body_type is None or original.body is None:
            return self.body or {}
        unmasked = original.body_type.to_dict(original.body, show_secrets=True)
        return _restore_masked_values(self.body or {}, orjson.loads(original.body_json), unmasked)

    def _is_edited(self, name: str) -> bool:
        """Return whether field `name` differs from its decoded value. A new layer's fields all do."""
        original, value = self.original_frame, self.getfieldval(name)
        if not original.frame:
            return True
        if name == "body":
            return not isinstance(value, dict | None) or value != orjson.loads(original.body_json)
        return bool(value != original.values.get(name, self.get_field(name).default))

    def self_build(self) -> bytes:
        if any(self._is_edited(field.name) for field in self.fields_desc):
            return self._build_frame()
        return self.original_frame.frame

    def _build_frame(self) -> bytes:
        content = self._build_header(0) + self._build_content()
        length = self.length if self._is_edited("length") else None
        return (len(content) if length is None else length).to_bytes(_LENGTH_SIZE) + content

    def _build_content(self) -> bytes:
        """Return the part of the frame that follows the first header."""
        raise NotImplementedError

    def _build_header(self, index: int, **values: Any) -> bytes:
        """Return header `index` with its length. Fields that the layer lacks are kept from the original."""
        headers = () if self._is_edited("is_response") else self.original_frame.headers[index : index + 1]
        encodings = {number: encoding for header in headers for number, (_, encoding) in header.items()}
        for field in _HEADER_FIELDS[index]:
            number = field.numbers[bool(self.is_response)]
            if number and (not headers or self._is_edited(field.name)):
                encodings[number] = field.addfield(
                    self, b"", values.get(field.name, self.getfieldval(field.name))
                )
        return add_length_prefix(b"".join(encodings[number] for number in sorted(encodings)))

    def _build_body(self) -> bytes:
        """Return the body with its length."""
        original, body = self.original_frame, self.body
        if not self._is_edited("body"):
            return original.frame[original.body_offset :]
        if isinstance(body, bytes):
            return add_length_prefix(body)
        return add_length_prefix(self._encode_body(self._get_unmasked_body()))

    def _encode_body(self, body: dict[str, Any]) -> bytes:
        raise NotImplementedError


class HadoopRPCControl(_FrameLayer):
    """A frame with a reserved call id: the connection context (-3), a ping (-4) or SASL (-33)."""

    name = "Hadoop RPC control"
    fields_desc = [  # noqa: RUF012
        DerivedField("length", None),
        DerivedField("is_response", False),
        *map(_make_conditional, _RPC_HEADER_FIELDS),
        BodyField("body", None),
    ]

    def __init__(self, *args: Any, **fields: Any) -> None:
        super().__init__(*args, **fields)
        self.default_fields = self.default_fields | {"call_id": v9.CONTEXT_ID, "retry_count": -1}

    def do_dissect(self, s: bytes) -> bytes:
        _, end, event, from_client = _parse_frame(s)
        self.load_frame(s[:end], event, from_client)
        self._decode_body(self._get_body_type())
        return s[end:]

    def _get_body_type(self) -> BodyType | None:
        name = _CONTROL_BODY_TYPES.get(self.call_id)
        return load_era(v9.ERA).type(name) if name else None

    def _build_content(self) -> bytes:
        return self._build_body() if self._get_body_type() or isinstance(self.body, bytes) else b""

    def _encode_body(self, body: dict[str, Any]) -> bytes:
        return load_era(v9.ERA).type(_CONTROL_BODY_TYPES[self.call_id]).from_dict(body)


class HadoopRPC(_FrameLayer):
    """One request or response. `body` is a dict as in `read --json`; `bytes()` gives the frame."""

    name = "Hadoop RPC"
    fields_desc = [  # noqa: RUF012
        DerivedField("length", None),
        DerivedField("is_response", False),
        *map(_make_conditional, _RPC_HEADER_FIELDS + _METHOD_HEADER_FIELDS),
        BodyField("body", None),
        DerivedField("dialect", v9.Version9.name),
        DerivedField("era", None),
    ]

    @classmethod
    def dispatch_hook(cls, _pkt: bytes = b"", *args: Any, **fields: Any) -> type[Packet]:
        """Return the layer for the start of `_pkt`: Raw unless it is a complete preamble or frame."""
        if not _pkt:
            return cls
        if _pkt.startswith(_PREAMBLE_START) and len(_pkt) >= v9.Version9.PREAMBLE_SIZE:
            return HadoopRPCPreamble
        try:
            return cls if isinstance(_parse_frame(bytes(_pkt))[2], Request | Response) else HadoopRPCControl
        except WireError:
            return conf.raw_layer

    def do_dissect(self, s: bytes) -> bytes:
        """Decode one frame, and return the rest of `s`. A response names no method, so it has no `body`."""
        dialect, end, event, from_client = _parse_frame(s)
        self.load_frame(s[:end], event, from_client, dialect=dialect)
        if isinstance(event, Request):
            self._decode_body(_CATALOG[event.signature].request_type)
        return s[end:]

    def answers(self, other: Packet) -> int:
        """Return whether this is the response to a request in `other`. If so, decode `body` by its method."""
        if not self.is_response:
            return 0
        for request in other.iterpayloads():
            if isinstance(request, HadoopRPC) and not request.is_response and self._is_response_to(request):
                if self.method is None:
                    self._load_method(request)
                return 1
        return 0

    def _is_response_to(self, request: HadoopRPC) -> bool:
        if self.status == "FATAL":  # it fails every call of the connection, and has the id of none
            return True
        return bool(self.call_id == request.call_id and self.client_id in (request.client_id, b"", None))

    def _load_method(self, request: HadoopRPC) -> None:
        names = {"protocol": request._resolve_protocol(), "method": request.method}
        self.fields.update(names)
        original = self.original_frame = self.original_frame._replace(
            values=self.original_frame.values | names
        )
        if original.headers and self.status == "SUCCESS":
            operation = _CATALOG[MethodSignature(names["protocol"], request.method, v9.ERA)]
            self._decode_body(None if request.rpc_kind != v9.PROTOBUF_KIND else operation.response_type)

    def mysummary(self) -> str:
        kind = f"response {self.status} {self.exception or ''}" if self.is_response else "request"
        return escape_unprintable(f"HadoopRPC {self.method or '?'} #{self.call_id} {kind}".strip())

    def _build_frame(self) -> bytes:
        if self.dialect == v9.Version9.name:
            return super()._build_frame()
        if not (writer := _LEGACY_WRITERS.get(self.dialect)):
            raise YarnsniffError(f"frames of dialect {self.dialect} can be read, but not built")
        if not self.is_response:
            body = self._encode_body(self._get_unmasked_body())
            return bytes(writer.write_request(self.call_id, self._resolve_protocol(), self.method, body))
        response = Response(self.call_id, 0, self.status, None, 0, self.exception, self.error)
        if self.status == "SUCCESS":
            response.body = self._encode_body(self._get_unmasked_body())
        return bytes(writer.write_response(response))

    def _build_content(self) -> bytes:
        if self.is_response:
            return self._build_body() if self.status == "SUCCESS" else b""
        if len(self.original_frame.headers) == 1 and not self._is_edited("is_response"):
            if any(map(self._is_edited, ("protocol", "method", "body"))):
                raise YarnsniffError("the protocol, method and body of a Writable call cannot be edited")
            return self._build_body()
        return self._build_header(1, protocol=self._resolve_protocol()) + self._build_body()

    def _resolve_protocol(self) -> Any:
        """Return the full name of the method's protocol, or `protocol` if no schema has the method."""
        methods = _find_methods(self.dialect, self.era, self.protocol, self.method)
        return methods[0][0] if methods else self.protocol

    def _encode_body(self, body: dict[str, Any]) -> bytes:
        """Encode `body` with the first era of the dialect whose type accepts its fields."""
        original_type = self.original_frame.body_type
        if original_type and self.dialect == v9.Version9.name and not self._is_edited("method"):
            return original_type.from_dict(body)  # which may be from an imported schema
        if self.method is None and not body:
            return b""
        methods = _find_methods(self.dialect, self.era, self.protocol, self.method)
        if not methods:
            raise YarnsniffError(f"{self.protocol or 'the schema'} has no method {self.method}")
        *others, last = (
            method.response_type if self.is_response else method.request_type for _, method in methods
        )
        for body_type in others:
            with suppress(BodyError):
                return body_type.from_dict(body)
        return last.from_dict(body)


_CATALOG = OperationCatalog(DissectionContext())

for _port in map(int, DefaultPort):
    bind_bottom_up(TCP, HadoopRPC, dport=_port)
    bind_bottom_up(TCP, HadoopRPC, sport=_port)
for _layer in (HadoopRPC, HadoopRPCControl, HadoopRPCPreamble):
    bind_top_down(TCP, _layer, dport=int(DefaultPort.CLIENT))


def _read_delimited(data: bytes, offset: int) -> tuple[bytes, int]:
    """Return the delimited message at `offset`, as far as `data` contains it, and its end offset."""
    try:
        size, start = read_varint(data, offset)
    except BodyError:
        return b"", len(data)
    return data[start : start + size], start + size


def _parse_frame(data: bytes) -> tuple[str, int, RpcEvent, bool]:
    """Return the dialect, end offset, event and direction (True from a client) of the first frame of `data`.

    Raise WireError if `data` does not start with a complete frame.
    """
    codec_class, start, from_client = dialects.detect_dialect(data, 0, None)
    if codec_class is None or start or codec_class is v9.Version9:
        codec_class = v9.Version9
        header = parse_header(_read_delimited(data, _LENGTH_SIZE)[0])
        # Field 4 is a request's client id, or the exception of a response whose status (field 2) is not 0.
        from_client = 4 in header and (2 not in header or header[2][0] == 0)
    codec = codec_class()
    end, event = codec.read_client_frame(data, 0) if from_client else codec.read_server_frame(data, 0)
    if event is None or (codec_class is not v9.Version9 and not isinstance(event, Request)):
        raise WireError("the data does not start with a complete frame")
    return codec.name, end, event, from_client


def _restore_masked_values(edited: Any, masked: Any, unmasked: Any) -> Any:
    """Return `edited`, with each part that is the same in `masked` replaced by that part of `unmasked`."""
    if edited == masked:
        return unmasked
    if isinstance(edited, dict) and isinstance(masked, dict) and isinstance(unmasked, dict):
        return {
            key: _restore_masked_values(value, masked[key], unmasked[key])
            if key in masked and key in unmasked
            else value
            for key, value in edited.items()
        }
    if isinstance(edited, list) and isinstance(masked, list) and isinstance(unmasked, list):
        if len(edited) == len(masked) == len(unmasked):
            return list(map(_restore_masked_values, edited, masked, unmasked, strict=True))
        return [unmasked[masked.index(item)] if item in masked else item for item in edited]
    return edited


def _find_methods(dialect: str, era: str | None, protocol: Any, name: Any) -> list[tuple[str, MethodSchema]]:
    """Return the protocol and schema of method `name` in `era` or, if None, in each era of `dialect`."""
    if not isinstance(name, str) or not isinstance(protocol, str | None):
        return []
    eras = dialects.ERAS_BY_DIALECT.get(dialect, (v9.ERA,))
    eras = (era,) if era in eras else eras
    return [method for era in eras for method in _find_in_schema(load_era(era), dialect, protocol, name)]


def _find_in_schema(
    schema: Schema, dialect: str, protocol: str | None, name: str
) -> list[tuple[str, MethodSchema]]:
    """Return the method `name` in `schema`.

    `protocol` may be None or a suffix, if only one protocol matches.
    """
    candidates = (
        [protocol] if protocol in schema.get_protocols() else dialects.list_dialect_protocols(schema, dialect)
    )
    methods = [
        (candidate, method)
        for candidate in candidates
        if candidate and candidate.endswith(protocol or "") and (method := schema.get_method(candidate, name))
    ]
    if len(methods) > 1:
        raise YarnsniffError(
            f"protocol is required, because {name} is in: {', '.join(name for name, _ in methods)}"
        )
    return methods
