"""Encodes the JSON form of a body as protobuf. Users edit that form, so each error names the field."""

import binascii
import difflib
import marshal
import math
from functools import cache
from typing import Any, NamedTuple

from google.protobuf.descriptor import Descriptor, EnumDescriptor, FieldDescriptor
from google.protobuf.message import Message

from yarnsniff.bounded_cache import BoundedCache
from yarnsniff.schema.encoding import (
    END_GROUP,
    FIXED_SIZES,
    MAX_NESTING_DEPTH,
    START_GROUP,
    UNKNOWN_FIELD_KEYS,
    VARINT,
    BodyError,
    encode_delimited_field,
    encode_tag,
    encode_varint,
)
from yarnsniff.schema.reused_fields import ReusedField, get_reused_field
from yarnsniff.schema.secrets import MASK
from yarnsniff.schema.views import get_flat_class

_NON_FINITE_VALUES = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_WIRE_TYPES_BY_KEY = {type_key: wire_type for wire_type, type_key in UNKNOWN_FIELD_KEYS.items()}
_MARSHAL_VERSION = 2  # later versions depend on which objects are shared

_encoded_messages = BoundedCache[tuple[Descriptor, int, bytes], bytes](max_count=1024)


class _Field(NamedTuple):
    """The attributes of a FieldDescriptor, which are slow to read."""

    name: str
    type: int
    is_repeated: bool
    message_type: Descriptor | None
    enum_type: EnumDescriptor | None


def encode_message(message: Descriptor, fields: Any, path: str = "", depth: int = 0) -> bytes:
    """Encode `fields` as `message`. `path` locates `fields` in the enclosing body, for error messages.

    Required fields may be missing, an enum may be any integer, and a numeric key is an unknown field.
    """
    if not isinstance(fields, dict):
        raise BodyError(f"{path or message.name}: expected an object, not {_describe_type(fields)}")
    if depth > MAX_NESTING_DEPTH:
        raise BodyError(f"{path.partition('.')[0]}: messages are nested too deeply")
    flat_class, known_fields, reused_field = _describe_message(message)
    flat, unknown_fields = flat_class(), []
    for key, value in fields.items():
        name = str(key)
        field_path = f"{path}.{name}" if path else name
        try:
            if field := known_fields.get(name):
                if value is not None:
                    _set_field(flat, field, value, field_path, depth)
            elif name.isascii() and name.isdigit():
                items = value if isinstance(value, list) else [value]
                unknown_fields += [_encode_unknown_field(int(name), item) for item in items]
            elif reused_field and reused_field.message_type_name and name == reused_field.name:
                item_type = message.file.pool.FindMessageTypeByName(reused_field.message_type_name)
                items = _require_type(value, "a list", list)
                unknown_fields += [
                    encode_delimited_field(reused_field.number, encode_message(item_type, item, field_path))
                    for item in items
                ]
            else:
                raise ValueError(
                    f"{message.name} has no such field{_format_suggestion(name, message.fields_by_name)}"
                )
        except (ValueError, OverflowError) as error:
            raise BodyError(f"{field_path}: {error}") from error
    return b"".join([flat.SerializeToString(), *unknown_fields])


@cache
def _describe_message(message: Descriptor) -> tuple[type[Message], dict[str, _Field], ReusedField | None]:
    """Return the flat class of `message`, its fields by name, and its reused field."""
    fields = {
        field.name: _Field(field.name, field.type, field.is_repeated, field.message_type, field.enum_type)
        for field in message.fields
    }
    return get_flat_class(message), fields, get_reused_field(message)


def _encode_nested_message(message: Descriptor, fields: Any, path: str, depth: int) -> bytes:
    """Encode a sub-message. Small ones repeat, such as resources and ids, and are cached."""
    try:
        content = marshal.dumps(fields, _MARSHAL_VERSION)  # unlike equality, it distinguishes 1, 1.0 and True
    except ValueError:
        return encode_message(message, fields, path, depth)
    if (encoded := _encoded_messages.get(key := (message, depth, content))) is None:
        return _encoded_messages.put(key, encode_message(message, fields, path, depth), len(content))
    return encoded


def _set_field(flat: Any, field: _Field, value: Any, path: str, depth: int) -> None:
    if not field.is_repeated:
        setattr(flat, field.name, _convert_value(field, value, path, depth))
        return
    for index, item in enumerate(_require_type(value, "a list", list)):
        try:
            getattr(flat, field.name).append(_convert_value(field, item, f"{path}[{index}]", depth))
        except (ValueError, OverflowError) as error:
            raise BodyError(f"{path}[{index}]: {error}") from error


def _convert_value(field: _Field, value: Any, path: str, depth: int) -> Any:
    """Validate `value`, and convert it to what the flat class stores in `field`."""
    if field.message_type:
        return _encode_nested_message(field.message_type, value, path, depth + 1)
    if field.enum_type and isinstance(value, str):
        names = field.enum_type.values_by_name
        if value not in names:
            raise ValueError(f"{value} is not one of {', '.join(names)}")
        return names[value].number
    if field.type == FieldDescriptor.TYPE_BYTES:
        return _decode_base64(value)
    if field.type == FieldDescriptor.TYPE_STRING:
        return _require_type(value, "a string", str).encode()
    if field.type == FieldDescriptor.TYPE_BOOL:
        return _require_type(value, "true or false", bool)
    if field.type in (FieldDescriptor.TYPE_FLOAT, FieldDescriptor.TYPE_DOUBLE):
        number = _NON_FINITE_VALUES.get(value, value) if isinstance(value, str) else value
        return float(_require_type(number, "a number", int, float))
    return _require_type(value, "an integer", int)


def _encode_unknown_field(number: int, value: Any) -> bytes:
    """Encode an unknown field from an integer, a base64 string, or an object that names its wire type."""
    if not 0 < number < 1 << 29:
        raise ValueError(f"field numbers must be from 1 to {(1 << 29) - 1}")
    if isinstance(value, str):
        return encode_delimited_field(number, _decode_base64(value))
    if not isinstance(value, dict):
        if not -(1 << 63) <= _require_type(value, "an integer or base64", int) < 1 << 64:
            raise ValueError(f"Value out of range: {value}")
        return encode_tag(number, VARINT) + encode_varint(value)
    if len(value) != 1 or not value.keys() <= _WIRE_TYPES_BY_KEY.keys():
        raise ValueError(f"expected one key of {', '.join(_WIRE_TYPES_BY_KEY)}")
    [(type_key, item)] = value.items()
    wire_type = _WIRE_TYPES_BY_KEY[type_key]
    if wire_type == START_GROUP:
        return encode_tag(number, START_GROUP) + _decode_base64(item) + encode_tag(number, END_GROUP)
    integer: int = _require_type(item, "an integer", int)
    return encode_tag(number, wire_type) + integer.to_bytes(FIXED_SIZES[wire_type], "little")


def _decode_base64(value: Any) -> bytes:
    if _require_type(value, "a base64 string", str) == MASK:
        raise ValueError("the value is masked; specify it in base64, or remove the field")
    text = "".join(value.split())
    data = binascii.a2b_base64(text + "==")
    if binascii.b2a_base64(data, newline=False).decode().rstrip("=") != text.rstrip("="):
        raise ValueError("expected a base64 string")
    return data


def _require_type(value: Any, description: str, *types: type) -> Any:
    """Return `value` if its type is exactly one of `types`, and raise ValueError otherwise."""
    if type(value) not in types:
        raise ValueError(f"expected {description}, not {_describe_type(value)}")
    return value


def _describe_type(value: Any) -> str:
    """Describe the JSON type of `value`. The value itself may be a secret, so errors never include it."""
    descriptions = {
        dict: "an object",
        list: "a list",
        str: "a string",
        bool: "true or false",
        float: "a float",
    }
    return "null" if value is None else descriptions.get(type(value), "a number")


def _format_suggestion(name: str, names: Any) -> str:
    return "".join(f"; did you mean {match}?" for match in difflib.get_close_matches(name, list(names), 1))
