"""Formats a call and its bodies as a tree.

Traffic repeats its sub-messages, so a body is split one level at a time, and each part's lines are cached.
Every value comes from the JSON renderer, which masks it.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache, partial
from typing import Any

import orjson
from google.protobuf.message import DecodeError

from yarnsniff.cli.formatters.json_tree import ID_FORMATTERS, TreeLevel, format_id
from yarnsniff.dissect import Call
from yarnsniff.schema import BodyError, BodyType
from yarnsniff.schema.json_codec.field_converter import FLOAT_CONVERTERS
from yarnsniff.schema.json_codec.json_cache import JsonCache
from yarnsniff.schema.json_codec.renderer import JsonRenderer, get_renderer
from yarnsniff.schema.views import find_nested_types

_MAX_CACHED_LIST_LENGTH, _MAX_CACHED_ITEM_SIZE = 128, 16 << 10

_FieldFormatter = Callable[[Any], bytes]  # returns the lines of a field's value


class _MessageFormatter:
    """Formats the messages of one type at one level, as `label` and the text that follows it."""

    def __init__(self, renderer: JsonRenderer, level: TreeLevel, label: bytes = b"") -> None:
        self._renderer, self._level, self._label = renderer, level, label
        is_id = any(names <= set(renderer.message.fields_by_name) for names in ID_FORMATTERS)
        self._id_texts = _get_id_texts(renderer) if is_id else None
        self._get_field_formatter = cache(partial(self._create_field_formatter, False))
        self._get_last_field_formatter = cache(partial(self._create_field_formatter, True))

    def format_message(self, data: bytes) -> bytes:
        if self._id_texts is not None and (id_text := self._id_texts[data]):
            return self._label + id_text
        fields = self._renderer.split_fields(data) if self._id_texts is None else None
        if not fields:
            return self._label + self._level.format_value(orjson.loads(self._renderer(data)))
        (last_field, last_value), get_formatter = fields.pop(), self._get_field_formatter
        lines = [get_formatter(field)(value) for field, value in fields]
        return b"".join([self._label, b"\n", *lines, self._get_last_field_formatter(last_field)(last_value)])

    def _create_field_formatter(self, is_last: bool, field: Any) -> _FieldFormatter:
        converter, level = self._renderer.get_converter(field.number), self._level
        field = converter.field  # with its original type
        label = level.format_label(field.name, is_last)
        if converter.template:
            return (label + b": %d\n").__mod__
        if not field.is_repeated and (convert_float := FLOAT_CONVERTERS.get(field.cpp_type)):
            return lambda value: b"%b: %b\n" % (label, str(orjson.loads(convert_float(value))).encode())
        if not converter.is_nested_message:
            lines = JsonCache(lambda member: level.format_fields(orjson.loads(b"{%b}" % member[1:]), is_last))
            return lambda value: lines[converter.convert(value)]
        renderer = get_renderer(field.message_type, self._renderer.show_secrets)
        if field.is_repeated:
            return _create_list_formatter(renderer, level, field.name, is_last)
        return _create_message_formatter(renderer, level, field.name, is_last)


def _create_message_formatter(
    renderer: JsonRenderer, level: TreeLevel, name: str, is_last: bool
) -> _FieldFormatter:
    """Return the formatter of a singular message field. A message with a float rarely repeats."""
    label = level.format_label(name, is_last)
    format_message = _MessageFormatter(renderer, level.get_child_level(is_last), label).format_message
    fields = (field for message in find_nested_types(renderer.message) for field in message.fields)
    has_float = any(field.cpp_type in FLOAT_CONVERTERS for field in fields)
    return format_message if has_float else JsonCache(format_message).__getitem__


def _create_list_formatter(
    renderer: JsonRenderer, level: TreeLevel, name: str, is_last: bool
) -> _FieldFormatter:
    """Return the formatter of a repeated message field."""

    def create_texts(is_last_item: bool) -> JsonCache:
        formatter = _MessageFormatter(renderer, level.get_child_level(is_last_item))
        return JsonCache(formatter.format_message, max_entry_size=_MAX_CACHED_ITEM_SIZE)

    texts = create_texts(False)
    last_texts = create_texts(True) if is_last else texts

    @lru_cache(maxsize=_MAX_CACHED_LIST_LENGTH)
    def build_parts(length: int) -> list[bytes]:
        """Return the label of each item, followed by a placeholder for its text."""
        parts = [b""] * (2 * length)
        parts[::2] = [
            level.format_label(f"{name}[{index}]", is_last and index == length - 1) for index in range(length)
        ]
        return parts

    def format_items(values: Any) -> bytes:
        *items, last_item = values[:]
        length = len(values)
        parts = (build_parts if length <= _MAX_CACHED_LIST_LENGTH else build_parts.__wrapped__)(length).copy()
        parts[1::2] = [*map(texts.__getitem__, items), last_texts[last_item]]
        return b"".join(parts)

    return format_items


@cache
def _get_id_texts(renderer: JsonRenderer) -> JsonCache:
    """Return the text after the label of each id of one type, at any level. It is empty if it is no id."""

    def format_text(data: bytes) -> bytes:
        text = format_id(orjson.loads(renderer(data)))
        return f": {text}\n".encode() if text else b""

    return JsonCache(format_text)


class CallTreeFormatter:
    """Formats the lines that follow the line of a call."""

    def __init__(self, use_color: bool) -> None:
        self._level = level = TreeLevel("  ", use_color)
        self._call_id_line = level.format_label("call_id", False) + b": %d\n"
        self._text_lines = JsonCache(lambda field: level.format_fields(_omit_none(dict([field])), False))
        self._get_body_formatter = cache(self._create_body_formatter)

    def format_call(self, call: Call) -> bytes:
        header = (
            self._text_lines["protocol", call.protocol]
            + self._call_id_line % call.call_id
            + self._text_lines["user", call.user]
        )
        if call.problem is None and call.status == "SUCCESS":
            with suppress(DecodeError, BodyError, RecursionError):  # `call.request` records it below
                if bodies := self._format_protobuf_bodies(call):
                    return b"".join((header, *bodies))
        names = ("protocol", "call_id", "user", "request", "response", "exception", "error", "problem")
        return self._level.format_fields(_omit_none({name: getattr(call, name) for name in names}))

    def _format_protobuf_bodies(self, call: Call) -> tuple[bytes, bytes] | None:
        """Return the lines of the request and the response, or None unless both are protobuf messages."""
        request_type, response_type = call.request_type, call.response_type
        show_secrets = call.operation.context.show_secrets
        request = call.request_body if show_secrets else call.masked_request_body
        response = call.response_body if show_secrets else call.masked_response_body
        if (
            request is None
            or response is None
            or not (request_type and response_type and request_type.is_protobuf)
        ):
            return None
        return (
            self._get_body_formatter("request", request_type, show_secrets)(request),
            self._get_body_formatter("response", response_type, show_secrets)(response),
        )

    def _create_body_formatter(self, name: str, body_type: BodyType, show_secrets: bool) -> _FieldFormatter:
        renderer = get_renderer(body_type.descriptor, show_secrets)
        return _create_message_formatter(renderer, self._level, name, is_last=name == "response")


def _omit_none(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
