"""The Avro protocols of branch MR-279, looked up by their handshake hash or parsed from a handshake."""

import hashlib
import itertools
import os
import struct
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import orjson
from fastavro import parse_schema
from fastavro.schema import SchemaParseException

from yarnsniff.lru_dict import LruDict
from yarnsniff.schema import secrets
from yarnsniff.schema.byte_reader import ByteReader
from yarnsniff.schema.encoding import MAX_NESTING_DEPTH, BodyError
from yarnsniff.schema.json_codec.scalars import (
    decode_utf8,
    encode_base64,
    format_json_double,
    format_json_float,
)

MAX_PROTOCOL_SIZE = 256 << 10  # Hadoop's largest protocol is 8 kB
MAX_CACHED_PROTOCOLS = 64
MAX_VALUES_PER_BYTE = 16  # nulls and empty records take no bytes, so the value count needs its own limit
DECODE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)


class AvroBodyType:
    """The parameters, result or error of one Avro method, with the JSON interface of `BodyType`."""

    def __init__(self, name: str, schema: Any, types: dict[str, Any], key: str = "value") -> None:
        self.name = name
        self._schema = schema
        self._types = types
        self._key = key

    def to_json(self, body: bytes, show_secrets: bool = False) -> bytes:
        """Return `body` as a JSON object. Null becomes `{}`, and any other non-record is nested under one
        key.
        """
        decoder = AvroDecoder(body, self._types, show_secrets)
        try:
            value = decoder.read_value(self._schema, ("", ""), 0)
            if decoder.offset != len(body):
                raise ValueError(f"{decoder.remaining_bytes} trailing bytes")
            return orjson.dumps(
                value if isinstance(value, dict) else {} if value is None else {self._key: value}
            )
        except (*DECODE_ERRORS, BodyError) as error:
            raise BodyError(f"not a valid {self.name}") from error

    def to_dict(self, body: bytes, show_secrets: bool = False) -> dict[str, Any]:
        fields: dict[str, Any] = orjson.loads(self.to_json(body, show_secrets))
        return fields

    def decode_exception_class(self, body: bytes) -> str | None:
        """Return the Java class of the error `body`, or None for a runtime exception, which is a string."""
        try:
            branch = _select_choice(self._schema, AvroDecoder(body, self._types, False).read_zigzag())
            name = branch if isinstance(branch, str) else str(branch["name"])  # an inline definition
        except (*DECODE_ERRORS, BodyError) as error:
            raise BodyError(f"not a valid {self.name}") from error
        return None if name == "string" else name


class AvroMethod(NamedTuple):
    name: str
    request_type: AvroBodyType
    response_type: AvroBodyType
    error_type: AvroBodyType


class AvroProtocol:
    """The methods of the protocol definition `json`. Raises BodyError if it is invalid."""

    def __init__(self, json: bytes) -> None:
        self.definition = json
        try:
            self._parse_protocol(orjson.loads(json))
        except (*DECODE_ERRORS, SchemaParseException) as error:
            raise BodyError("not a valid Avro protocol") from error

    def _parse_protocol(self, protocol: dict[str, Any]) -> None:
        self._namespace = protocol.get("namespace") or ""
        self.name: str = f"{self._namespace}.{protocol['protocol']}".lstrip(".")
        self._types: dict[str, Any] = {}
        for named_type in protocol.get("types", ()):
            self._resolve_names(named_type)
        self._methods = {
            name: self._parse_method(name, message) for name, message in protocol["messages"].items()
        }

    def get_method(self, name: str) -> AvroMethod | None:
        return self._methods.get(name)

    def _parse_method(self, name: str, message: dict[str, Any]) -> AvroMethod:
        parameters = [
            {"name": parameter["name"], "type": self._resolve_names(parameter["type"])}
            for parameter in message["request"]
        ]
        request = {"type": "record", "name": name, "fields": parameters}
        errors = ["string", *map(self._resolve_names, message.get("errors", ()))]
        return AvroMethod(
            name,
            AvroBodyType(f"{name} request", request, self._types),
            AvroBodyType(f"{name} response", self._resolve_names(message["response"]), self._types),
            AvroBodyType(f"{name} error", errors, self._types, key="message"),
        )

    def _resolve_names(self, schema: Any) -> Any:
        """Return `schema` with full names. It is wrapped in a record to give fastavro the namespace."""
        fields = [{"name": "value", "type": schema}]
        wrapper = {"type": "record", "name": "_", "namespace": self._namespace, "fields": fields}
        parsed: Any = parse_schema(wrapper, self._types)
        return parsed["fields"][0]["type"]


class AvroProtocolRegistry:
    """The bundled protocols and those most recently seen in a capture, by MD5 hash."""

    def __init__(self) -> None:
        self._registered = LruDict[bytes, AvroProtocol](MAX_CACHED_PROTOCOLS)

    def get(self, md5: bytes) -> AvroProtocol | None:
        return _get_bundled_protocol(md5) if md5 in _load_bundled_definitions() else self._registered.get(md5)

    def register(self, json: bytes) -> AvroProtocol:
        """Parse and cache the protocol in a handshake. Raise BodyError if it is invalid or too large.

        `json` must be the exact bytes from the wire, because their hash identifies the protocol.
        """
        if len(json) > MAX_PROTOCOL_SIZE:
            raise BodyError(f"an Avro protocol of {len(json)} bytes exceeds {MAX_PROTOCOL_SIZE >> 10} KiB")
        md5 = hashlib.md5(json, usedforsecurity=False).digest()
        protocol = self.get(md5)
        if protocol is None:
            protocol = self._registered.put(md5, AvroProtocol(json))
        return protocol


@cache
def _load_bundled_definitions() -> dict[bytes, bytes]:
    with open(os.path.join(os.path.dirname(__file__), "eras", "avro.jsonl"), "rb") as file:
        return {bytes.fromhex(entry["md5"]): entry["json"].encode() for entry in map(orjson.loads, file)}


@cache
def _get_bundled_protocol(md5: bytes) -> AvroProtocol:
    return AvroProtocol(_load_bundled_definitions()[md5])


def _select_choice(choices: list[Any], index: int) -> Any:
    """Return `choices[index]`, but raise IndexError for a negative `index`."""
    if index < 0:
        raise IndexError(index)
    return choices[index]


class AvroDecoder(ByteReader):
    """Decodes Avro values to their JSON form.

    fastavro's reader is not used, because it has no limits, and masking needs the field of each value.
    """

    def __init__(self, body: bytes, types: dict[str, Any], show_secrets: bool) -> None:
        super().__init__(body)
        self.types = types
        self.show_secrets = show_secrets
        self.remaining_value_count = MAX_VALUES_PER_BYTE * (len(body) + 1)

    def read_text(self) -> str:
        return decode_utf8(self.read_bytes(self.read_zigzag()))

    def read_value(
        self, schema: Any, field: tuple[str, str], depth: int, mask: Callable[[str], str] | None = None
    ) -> Any:
        """Read one value of `schema`. `field` is its record and field name, which select how it is masked."""
        self.remaining_value_count -= 1
        if depth > MAX_NESTING_DEPTH or self.remaining_value_count < 0:
            raise ValueError("too many values, or nested too deeply")
        if isinstance(schema, list):
            return self.read_value(_select_choice(schema, self.read_zigzag()), field, depth, mask)
        schema = self.types.get(schema, {"type": schema}) if isinstance(schema, str) else schema
        match schema["type"]:
            case "record" | "error":
                return self._read_record(schema, depth + 1)
            case "array":
                return self._read_array(schema["items"], field, depth + 1)
            case "map":
                return dict(
                    self._read_map_entry(schema["values"], field, depth + 1) for _ in self._iter_items()
                )
            case "enum":
                return _select_choice(schema["symbols"], self.read_zigzag())
            case "string":
                return (
                    self.read_text()
                    if self.show_secrets
                    else (mask or secrets.get_text_masker(*field))(self.read_text())
                )
            case "bytes" | "fixed":
                data = self.read_bytes(schema["size"] if schema["type"] == "fixed" else self.read_zigzag())
                is_public = self.show_secrets or secrets.is_public_bytes_field(*field)
                return encode_base64(data) if is_public else secrets.mask_value(encode_base64(data))
        return _PRIMITIVE_READERS[schema["type"]](self)

    def _read_record(self, schema: Any, depth: int) -> dict[str, Any]:
        name = schema["name"].rpartition(".")[2]
        values = {
            field["name"]: self.read_value(field["type"], (name, field["name"]), depth)
            for field in schema["fields"]
        }
        return {key: value for key, value in values.items() if value is not None}

    def _read_array(self, items: Any, field: tuple[str, str], depth: int) -> list[Any]:
        if field in secrets.COMMAND_FIELDS and items == "string" and not self.show_secrets:
            return secrets.mask_commands([self.read_text() for _ in self._iter_items()])
        return [self.read_value(items, field, depth) for _ in self._iter_items()]

    def _read_map_entry(self, values: Any, field: tuple[str, str], depth: int) -> tuple[str, Any]:
        key = self.read_text()
        return key, self.read_value(values, field, depth, partial(secrets.get_key_value_masker(*field), key))

    def _iter_items(self) -> Iterator[None]:
        """Yield once per item of an array or map, consuming the block headers. The caller reads each item."""
        while count := self.read_zigzag():
            if count < 0:
                self.read_zigzag()  # the block's size in bytes
            yield from itertools.repeat(None, abs(count))


_PRIMITIVE_READERS: dict[str, Callable[[AvroDecoder], Any]] = {
    "null": lambda decoder: None,
    "boolean": lambda decoder: decoder.read_bytes(1) != b"\0",
    "int": AvroDecoder.read_zigzag,
    "long": AvroDecoder.read_zigzag,
    "float": lambda decoder: orjson.Fragment(format_json_float(*struct.unpack("<f", decoder.read_bytes(4)))),
    "double": lambda decoder: orjson.Fragment(
        format_json_double(*struct.unpack("<d", decoder.read_bytes(8)))
    ),
}
