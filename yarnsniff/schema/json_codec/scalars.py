"""Formats numbers, strings and bytes for JSON, as Hadoop's Java classes do."""

import math
import struct
from binascii import b2a_base64

import orjson

_NON_FINITE_JSON = {"nan": b'"NaN"', "inf": b'"Infinity"', "-inf": b'"-Infinity"'}
_pack_float = struct.Struct("<f").pack


def decode_utf8(value: bytes) -> str:
    return value.decode(errors="replace")


def encode_base64(value: bytes) -> str:
    return b2a_base64(value, newline=False).decode()


def format_json_double(value: float) -> bytes:
    return orjson.dumps(value) if math.isfinite(value) else _NON_FINITE_JSON[str(value)]


def format_json_float(value: float) -> bytes:
    """Format a 32-bit float with the fewest digits, from 7 to 9, that parse to the same bits."""
    if not -3.4e38 < value < 3.4e38:  # rounding to 7 digits could overflow a 32-bit float
        return format_json_double(float(b"%.8g" % value))
    bits = _pack_float(value)
    rounded = float(b"%.7g" % value)
    if _pack_float(rounded) != bits:
        rounded = float(b"%.8g" % value)
        if _pack_float(rounded) != bits:
            rounded = float(b"%.9g" % value)
    return orjson.dumps(rounded)
