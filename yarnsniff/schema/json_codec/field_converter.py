"""Converts the value of one field, as parsed by a flat class, to JSON, and masks its secrets."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import orjson
from google.protobuf.descriptor import Descriptor, FieldDescriptor

from yarnsniff.schema import secrets
from yarnsniff.schema.encoding import MAX_NESTING_DEPTH, BodyError
from yarnsniff.schema.json_codec.json_cache import MAX_ENTRY_SIZE, MAX_TEXT_ENTRY_SIZE, JsonCache
from yarnsniff.schema.json_codec.scalars import (
    decode_utf8,
    encode_base64,
    format_json_double,
    format_json_float,
)
from yarnsniff.schema.views import find_nested_types, get_flat_class

JsonConverter = Callable[[Any], bytes]

_MAX_NESTED_BYTES = 512 << 20  # limits memory: each level of a recursive type copies all deeper levels
_INTEGER_TYPES = {
    FieldDescriptor.CPPTYPE_INT32,
    FieldDescriptor.CPPTYPE_INT64,
    FieldDescriptor.CPPTYPE_UINT32,
    FieldDescriptor.CPPTYPE_UINT64,
}
FLOAT_CONVERTERS: dict[int, JsonConverter] = {
    FieldDescriptor.CPPTYPE_FLOAT: format_json_float,
    FieldDescriptor.CPPTYPE_DOUBLE: format_json_double,
}

_depth = ContextVar("depth", default=0)


class FieldConverter:
    """`convert(value)` returns `,"name":JSON`, through `cache` or `template` if either is set."""

    def __init__(
        self, field: FieldDescriptor, show_secrets: bool, render_message: JsonConverter | None
    ) -> None:
        self.field = field
        self.json_prefix = b',"%b":' % field.name.encode()
        self.cache: JsonCache | None = None
        self.template: bytes | None = None
        self.convert: JsonConverter
        is_recursive = _is_recursive(field)
        convert_value = render_message or _create_scalar_converter(field, show_secrets)
        if (
            not show_secrets
            and field.message_type
            and (names := get_key_value_field_names(field.message_type))
        ):
            convert_value = _add_entry_masking(convert_value, field, *names)
        if is_recursive:
            convert_value = _add_depth_limit(convert_value)
        self.is_nested_message = convert_value is render_message  # with no masking or limit of its own
        self.is_plain_message = self.is_nested_message and not field.is_repeated
        # 0.0 and -0.0 would share a cache key, and a cached sub-message would bypass the depth limit.
        is_cacheable = field.cpp_type not in FLOAT_CONVERTERS and not is_recursive
        if is_command_field(field) and not show_secrets:
            self.convert = self._convert_command
        elif field.is_repeated:
            max_entry_size = MAX_ENTRY_SIZE if self.is_nested_message else MAX_TEXT_ENTRY_SIZE
            self.convert = self._create_repeated_converter(
                JsonCache(convert_value, b"", max_entry_size).__getitem__ if is_cacheable else convert_value
            )
        else:
            self.convert = self._create_singular_converter(convert_value, is_cacheable)

    def _create_singular_converter(self, convert: JsonConverter, is_cacheable: bool) -> JsonConverter:
        prefix = self.json_prefix
        if self.field.cpp_type in _INTEGER_TYPES:
            self.template = prefix + b"%d"
            return self.template.__mod__
        if is_cacheable:
            self.cache = JsonCache(convert, prefix)
            return self.cache.__getitem__
        return lambda value: prefix + convert(value)

    def _create_repeated_converter(self, convert: JsonConverter) -> JsonConverter:
        prefix = self.json_prefix + b"["

        def convert_items(values: Any) -> bytes:
            items = list(map(convert, values[:]))  # never empty
            items[0] = prefix + items[0]  # so that a long list is copied once
            items[-1] += b"]"
            return b",".join(items)

        return convert_items

    def _convert_command(self, parts: Any, /) -> bytes:
        return self.json_prefix + orjson.dumps(secrets.mask_commands([decode_utf8(part) for part in parts]))


def get_field_key(field: FieldDescriptor) -> tuple[str, str]:
    """Return the (message, field) key of the `secrets` tables, without the importer's `__FILE` suffix."""
    *_, message, name = field.full_name.split(".")
    return message.partition("__")[0], name


def is_command_field(field: FieldDescriptor) -> bool:
    is_string_list = field.is_repeated and field.type == FieldDescriptor.TYPE_STRING
    return is_string_list and get_field_key(field) in secrets.COMMAND_FIELDS


def _create_scalar_converter(field: FieldDescriptor, show_secrets: bool) -> JsonConverter:
    field_key = get_field_key(field)
    if field.enum_type:
        names = {value.number: value.name for value in field.enum_type.values}
        return lambda number: orjson.dumps(names.get(number, number))
    if field.type == FieldDescriptor.TYPE_STRING:
        mask = str if show_secrets else secrets.get_text_masker(*field_key)
        return lambda value: orjson.dumps(mask(decode_utf8(value)))
    if field.type == FieldDescriptor.TYPE_BYTES:
        mask = str if show_secrets or secrets.is_public_bytes_field(*field_key) else secrets.mask_value
        return lambda value: orjson.dumps(mask(encode_base64(value)))
    return FLOAT_CONVERTERS.get(field.cpp_type, orjson.dumps)


def get_key_value_field_names(message: Descriptor) -> tuple[str, str] | None:
    """Return the names of the key and value fields if `message` is an entry of a string map, or None."""
    string_fields = {
        field.name
        for field in message.fields
        if field.type == FieldDescriptor.TYPE_STRING and not field.is_repeated
    }
    return next((pair for pair in secrets.KEY_VALUE_FIELD_NAMES if string_fields.issuperset(pair)), None)


def _add_entry_masking(
    convert: JsonConverter, field: FieldDescriptor, key_name: str, value_name: str
) -> JsonConverter:
    """Wrap `convert` so that the value of a map entry is masked according to its key."""
    parse = get_flat_class(field.message_type).FromString
    mask = secrets.get_key_value_masker(*get_field_key(field))

    def convert_entry(data: bytes) -> bytes:
        json, pair = convert(data), parse(data)
        if not pair.HasField(value_name):
            return json
        masked = mask(decode_utf8(getattr(pair, key_name)), decode_utf8(getattr(pair, value_name)))
        return orjson.dumps(orjson.loads(json) | {value_name: masked})

    return convert_entry


def _is_recursive(field: FieldDescriptor) -> bool:
    """Return True if the type of `field` contains, at any depth, the message that declares `field`."""
    return field.message_type is not None and field.containing_type in find_nested_types(field.message_type)


def _add_depth_limit(convert: JsonConverter) -> JsonConverter:
    """Wrap `convert` so that it raises BodyError above the nesting depth or memory limit."""

    def convert_nested(data: bytes) -> bytes:
        depth = _depth.get() + 1
        if depth > MAX_NESTING_DEPTH or depth * len(data) > _MAX_NESTED_BYTES:
            raise BodyError("messages are nested too deeply")
        token = _depth.set(depth)
        try:
            return convert(data)
        finally:
            _depth.reset(token)

    return convert_nested
