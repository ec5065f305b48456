"""scapy fields for the protobuf headers and the body of a version 9 frame."""

from contextlib import suppress
from copy import deepcopy
from functools import lru_cache
from typing import Any

from scapy.fields import Field
from scapy.packet import Packet
from scapy.volatile import RandBin, RandNum

from yarnsniff.schema.encoding import (
    VARINT,
    BodyError,
    encode_delimited_field,
    encode_tag,
    encode_varint,
    read_field,
)
from yarnsniff.schema.secrets import mask_text
from yarnsniff.text import escape_unprintable
from yarnsniff.wire.v9 import STATUSES, to_signed_int32

# The value and the encoding, with its tag, of each field of a header, by field number.
Header = dict[int, tuple[int | bytes, bytes]]

_UINT32_MASK = 0xFFFFFFFF
_MAX_INT32 = 0x7FFFFFFF


@lru_cache(maxsize=256)  # method headers repeat
def parse_header(data: bytes) -> Header:
    """Return the fields of the message `data`, up to the first one that is truncated or invalid."""
    header, offset = {}, 0
    with suppress(BodyError):
        while offset < len(data):
            number, _, value, end = read_field(data, offset, 0)
            header[number], offset = (value, data[offset:end]), end
    return header


class DerivedField(Field[Any, Any]):
    """A field that the layer encodes itself, or that selects the layout. `fuzz` does not change it."""

    def i2repr(self, pkt: Packet | None, x: Any) -> str:
        return escape_unprintable(str(x))

    def randval(self) -> Any:
        return None


class BodyField(DerivedField):
    """A protobuf message as a dict, or its encoding as bytes."""

    def do_copy(self, x: Any) -> Any:
        return deepcopy(x)


class HeaderField(DerivedField):
    """A varint or length-delimited protobuf field, which is omitted if its value is None.

    `numbers` has its field number in a request and in a response, or None where it does not exist.
    """

    __slots__ = ["numbers"]

    def __init__(
        self, name: str, default: Any, request: int | None = None, response: int | None = None
    ) -> None:
        super().__init__(name, default)
        self.numbers = (request, response)

    def i2m(self, pkt: Packet | None, x: Any) -> Any:
        return x

    def addfield(self, pkt: Packet, s: bytes, val: Any) -> bytes:
        number = self.numbers[bool(pkt.is_response)]
        if number is None or val is None:
            return s
        value = self.i2m(pkt, val)
        if isinstance(value, int):
            return s + encode_tag(number, VARINT) + encode_varint(value)
        return s + encode_delimited_field(number, value)


class UnsignedField(HeaderField):
    def randval(self) -> Any:
        return RandNum(0, _MAX_INT32)


class ZigZagField(UnsignedField):
    """A `sint32`."""

    def i2m(self, pkt: Packet | None, x: Any) -> Any:
        return (x << 1 ^ x >> 31) & _UINT32_MASK

    def m2i(self, pkt: Packet | None, x: Any) -> Any:
        return x >> 1 ^ -(x & 1) if isinstance(x, int) else x


class CallIdField(ZigZagField):
    """A `sint32` in a request, and a `uint32` in a response."""

    def i2m(self, pkt: Packet | None, x: Any) -> Any:
        return x & _UINT32_MASK if pkt and pkt.fields.get("is_response") else super().i2m(pkt, x)

    def m2i(self, pkt: Packet | None, x: Any) -> Any:
        return to_signed_int32(x) if pkt and pkt.fields.get("is_response") else super().m2i(pkt, x)


class ClientIdField(HeaderField):
    def i2repr(self, pkt: Packet | None, x: Any) -> str:
        return x.hex() if isinstance(x, bytes) else repr(x)

    def randval(self) -> Any:
        return RandBin(16)


class TextField(HeaderField):
    def i2m(self, pkt: Packet | None, x: Any) -> Any:
        return x.encode() if isinstance(x, str) else x

    def m2i(self, pkt: Packet | None, x: Any) -> Any:
        return x.decode(errors="replace") if isinstance(x, bytes) else x


class CallerContextField(TextField):
    """The text in field 1 of an RPCCallerContextProto. Its signature is a secret, and is not shown."""

    def i2m(self, pkt: Packet | None, x: Any) -> Any:
        return encode_delimited_field(1, super().i2m(pkt, x))

    def m2i(self, pkt: Packet | None, x: Any) -> Any:
        context = parse_header(x).get(1) if isinstance(x, bytes) else None
        return context and mask_text(str(super().m2i(pkt, context[0])))


class StatusField(HeaderField):
    """The name of a status, or any number."""

    def i2m(self, pkt: Packet | None, x: Any) -> Any:
        return STATUSES.index(x) if isinstance(x, str) else x

    def m2i(self, pkt: Packet | None, x: Any) -> Any:
        return STATUSES[x] if x in range(len(STATUSES)) else x
