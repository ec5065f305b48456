"""Renders protobuf bodies as JSON.

Sub-messages repeat in cluster traffic, so a message is parsed one level deep and each field's bytes are
looked up in a JSON cache. Only a cache miss is parsed further. A frequent type gets a function compiled for
the fields seen so far, which falls back to the generic renderer for any other message.
"""

from collections import Counter
from functools import cache
from typing import Any

import orjson
from google.protobuf.descriptor import Descriptor, FieldDescriptor

from yarnsniff.schema import secrets
from yarnsniff.schema.encoding import (
    LENGTH_DELIMITED,
    START_GROUP,
    UNKNOWN_FIELD_KEYS,
    VARINT,
    WIRE_TYPES,
    read_fields,
)
from yarnsniff.schema.json_codec.compiler import FieldLayout, compile_renderer
from yarnsniff.schema.json_codec.field_converter import FLOAT_CONVERTERS, FieldConverter, JsonConverter
from yarnsniff.schema.json_codec.scalars import encode_base64
from yarnsniff.schema.reused_fields import ReusedField, get_reused_field
from yarnsniff.schema.views import get_flat_class

COMPILE_INTERVAL = 300  # generic renderings; that many take about as long as one compilation


class JsonRenderer:
    """Renders one message type. Raises DecodeError or BodyError for invalid input.

    The `render` attribute is replaced on each compilation, so callers must not store it.
    """

    def __init__(self, message: Descriptor, show_secrets: bool) -> None:
        self.render: JsonConverter = self._render_generic
        self.message = message
        self.show_secrets = show_secrets
        self._parse = get_flat_class(message).FromString
        self._converters: dict[int, FieldConverter] = {}
        self._render_count = 0
        self._cache_hit_balance: Counter[FieldConverter] = Counter()
        self._compiled_layout: FieldLayout = ()

    def __call__(self, data: bytes) -> bytes:
        return self.render(data)

    def split_fields(self, data: bytes) -> list[Any] | None:
        """Return each field of `data` with the value for its converter, or None if `data` is irregular."""
        flat, is_regular = self._parse_flat(data)
        return flat.ListFields() if is_regular else None

    def get_converter(self, number: int) -> FieldConverter:
        return self._converters.get(number) or self._add_converter(number)

    def _parse_flat(self, data: bytes) -> tuple[Any, bool]:
        """Return the known top-level fields of `data`, and whether they are all that it contains."""
        flat = self._parse(data)
        flat.DiscardUnknownFields()
        return flat, flat.SerializeToString() == data

    def _render_generic(self, data: bytes) -> bytes:
        flat, is_regular = self._parse_flat(data)
        unknown = b"" if is_regular else self._process_irregular_fields(flat, data)
        parts = []
        for field, value in flat.ListFields():
            converter = self.get_converter(field.number)
            if converter.is_plain_message:
                self._cache_hit_balance[converter] += 1 if value in (converter.cache or ()) else -1
            parts.append(converter.convert(value))
        self._render_count += 1
        if (
            self._render_count % COMPILE_INTERVAL == 0
            and (layout := self._get_layout()) != self._compiled_layout
        ):
            self.render, self._compiled_layout = (
                compile_renderer(self.message, layout, self._render_generic),
                layout,
            )
        first_member, *other_members = *parts, unknown
        return b"".join([b"{", memoryview(first_member)[1:], *other_members, b"}"])

    def _add_converter(self, number: int) -> FieldConverter:
        field = self.message.fields_by_number[number]
        inner = get_renderer(field.message_type, self.show_secrets).__call__ if field.message_type else None
        converter = self._converters[number] = FieldConverter(field, self.show_secrets, inner)
        return converter

    def _get_layout(self) -> FieldLayout:
        """Return the layout of the fields seen so far."""
        return tuple(
            (converter, self._get_inlined_layout(converter))
            for _, converter in sorted(self._converters.items())
        )

    def _get_inlined_layout(self, converter: FieldConverter) -> FieldLayout | None:
        """Return the layout of a sub-message if it should be inlined: it rarely repeats, or has a float."""
        if not converter.is_plain_message:
            return None
        layout = get_renderer(converter.field.message_type, self.show_secrets)._get_layout()
        return (
            layout
            if layout and (self._cache_hit_balance[converter] < 0 or _has_float_field(layout))
            else None
        )

    def _process_irregular_fields(self, flat: Any, data: bytes) -> bytes:
        """Merge singular sub-messages that occur twice into `flat`. Return the JSON of unknown fields."""
        unknown: dict[int, list[Any]] = {}
        occurrences: dict[str, list[Any]] = {}
        for number, wire_type, value in read_fields(data):
            field = self.message.fields_by_number.get(number)
            if field is None or not _matches_wire_type(field, wire_type):
                unknown.setdefault(number, []).append(
                    _convert_unknown_value(wire_type, value, self.show_secrets)
                )
            elif field.message_type and not field.is_repeated:
                occurrences.setdefault(field.name, []).append(value)
        for name, values in occurrences.items():
            setattr(flat, name, b"".join(values))
        return b"".join(
            b',"%d":%b' % (number, orjson.dumps(values if len(values) > 1 else values[0]))
            for number, values in unknown.items()
        )


class _ReusedFieldRenderer(JsonRenderer):
    """Renders a type with a reused field number, and shows the former field under its own name."""

    def __init__(self, message: Descriptor, show_secrets: bool, reused_field: ReusedField) -> None:
        super().__init__(message, show_secrets)
        self._reused_field = reused_field
        self._current_renderer = JsonRenderer(message, show_secrets)
        self.render = self._render_with_reused_field

    def split_fields(self, data: bytes) -> None:
        return None

    def _render_with_reused_field(self, data: bytes) -> bytes:
        rest, values = self._reused_field.split(data)
        json = self._current_renderer(rest)
        if not values:
            return json
        json_value: Any = bool(values[-1])
        if self._reused_field.message_type_name:
            render_item = get_renderer(
                self.message.file.pool.FindMessageTypeByName(self._reused_field.message_type_name),
                self.show_secrets,
            )
            json_value = [orjson.Fragment(render_item(value)) for value in values]
        return orjson.dumps(orjson.loads(json) | {self._reused_field.name: json_value})


@cache
def get_renderer(message: Descriptor, show_secrets: bool) -> JsonRenderer:
    reused_field = get_reused_field(message)
    return (
        _ReusedFieldRenderer(message, show_secrets, reused_field)
        if reused_field
        else JsonRenderer(message, show_secrets)
    )


def _has_float_field(layout: FieldLayout) -> bool:
    return any(
        converter.field.cpp_type in FLOAT_CONVERTERS or _has_float_field(inner or ())
        for converter, inner in layout
    )


def _matches_wire_type(field: FieldDescriptor, wire_type: int) -> bool:
    """Return True if `field` can be encoded with `wire_type`, including the packed encoding."""
    return wire_type == WIRE_TYPES.get(field.type, VARINT) or (
        field.is_repeated and wire_type == LENGTH_DELIMITED
    )


def _convert_unknown_value(wire_type: int, value: int | bytes, show_secrets: bool) -> Any:
    """Return the JSON value of an unknown field. Length-delimited values and groups are masked."""
    json_value: Any = value
    if isinstance(value, bytes) and wire_type in (LENGTH_DELIMITED, START_GROUP):
        json_value = encode_base64(value) if show_secrets else secrets.mask_value(encode_base64(value))
    elif isinstance(value, bytes):
        json_value = int.from_bytes(value, "little")
    return {UNKNOWN_FIELD_KEYS[wire_type]: json_value} if wire_type in UNKNOWN_FIELD_KEYS else json_value
