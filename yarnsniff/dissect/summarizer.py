"""Compiles the `SummaryField` rows of one method into a function that parses only those fields."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError

from yarnsniff.bounded_cache import BoundedCache
from yarnsniff.dissect.call import Call, Operation
from yarnsniff.dissect.summary import (
    DEFAULT_SUMMARY_FIELDS,
    SUMMARY_FIELDS,
    SummaryField,
    ValueFormatter,
    list_legacy_paths,
)
from yarnsniff.schema import BodyError, BodyType
from yarnsniff.schema.field_access import MAX_CACHED_BODY_SIZE, resolve_field_path
from yarnsniff.schema.message_pool import MessagePool
from yarnsniff.wire.v9 import ERA

_MAX_CACHED_ITEM_COUNT = 16384

_BodySummarizer = Callable[[bytes], str]
# The getter of a value, its formatter, and the text for a value that is zero or empty.
_CompiledField = tuple[Callable[[Any], Any], ValueFormatter, str]


def build_summarizer(operation: Operation) -> Callable[[Call], str]:
    """Return a function that summarizes the bodies of a call of `operation`."""
    rows = SUMMARY_FIELDS.get(operation.method or "", DEFAULT_SUMMARY_FIELDS)
    if operation.era != ERA:
        rows = [row for current_row in rows for row in _list_legacy_rows(current_row)]
    summarize_request, summarize_small_request = _compile_summarizers(
        operation.request_type, "request.", rows
    )
    summarize_response, summarize_small_response = _compile_summarizers(
        operation.response_type, "response.", rows
    )

    def summarize(call: Call) -> str:
        request, response, request_text, response_text = call.rpc_request, call.rpc_response, "", ""
        try:
            if request and (body := request.body) is not None:
                if call.masked_bodies:
                    body = call.masked_bodies[0] or body
                request_text = (
                    summarize_request(body)
                    if len(body) > MAX_CACHED_BODY_SIZE
                    else summarize_small_request(body)
                )
            if response and (body := response.body) is not None:
                if call.masked_bodies:
                    body = call.masked_bodies[1] or body
                response_text = (
                    summarize_response(body)
                    if len(body) > MAX_CACHED_BODY_SIZE
                    else summarize_small_response(body)
                )
        except DecodeError:
            call.record_decode_error(BodyError("it is not valid protobuf"))
        return (
            f"{request_text}, {response_text}"
            if request_text and response_text
            else request_text or response_text
        )

    return summarize


def _compile_summarizers(
    body_type: BodyType | None, prefix: str, rows: Iterable[SummaryField]
) -> tuple[_BodySummarizer, _BodySummarizer]:
    """Return an uncached and a cached summarizer for `body_type`, from the rows under `prefix`."""
    if body_type is None:
        return _summarize_nothing, _summarize_nothing
    fields = dict(_resolve_rows(body_type, prefix, rows))
    if not fields:
        return _summarize_nothing, _summarize_nothing
    raw_paths = [row.path for row in fields if row.is_raw or row.item_reader]
    paths = [path for row in fields for path in _list_parsed_paths(row) if path not in raw_paths]
    pool = MessagePool(body_type.view(*paths, raw=raw_paths))
    # Each access to a sub-message builds a Python object, so the one that has all fields is accessed once.
    parent = _find_common_parent([path for row in fields for path in (row.path, row.extra_path) if path])
    all_fields = [_compile_field(_remove_parent(row, parent), field) for row, field in fields.items()]
    unmarked_fields = [compiled for row, compiled in zip(fields, all_fields, strict=True) if not row.marker]
    marker = next((row.marker for row in fields if row.marker), None)

    def summarize_body(body: bytes) -> str:
        root, summary = pool.parse(body), ""
        message = getattr(root, parent) if parent else root
        compiled_fields = all_fields if marker and body.rfind(marker) >= 0 else unmarked_fields
        for get_value, formatter, empty_text in compiled_fields:
            value = get_value(message)
            if text := formatter(value) if value else empty_text:
                summary = f"{summary}, {text}" if summary else text
        pool.release(root)
        return summary

    return summarize_body, lru_cache(maxsize=1024)(summarize_body)


def _list_parsed_paths(row: SummaryField) -> list[str]:
    """Return the paths that the view of a body needs for `row`."""
    if row.item_paths and not row.item_reader:
        return [f"{row.path}.{path}" for path in row.item_paths]
    return [row.path, row.extra_path] if row.extra_path else [row.path]


def _find_common_parent(paths: list[str]) -> str:
    """Return the top-level field that all `paths` lead into, or "" if there is none."""
    name = paths[0].partition(".")[0]
    return name if all(path.startswith(f"{name}.") for path in paths) else ""


def _remove_parent(row: SummaryField, parent: str) -> SummaryField:
    prefix = f"{parent}."
    return row._replace(path=row.path.removeprefix(prefix), extra_path=row.extra_path.removeprefix(prefix))


def _list_legacy_rows(row: SummaryField) -> list[SummaryField]:
    """Return a copy of `row` for each path that its field has in any era."""
    body_name, _, path = row.path.partition(".")
    return [row._replace(path=f"{body_name}.{variant}") for variant in list_legacy_paths(path)]


def _resolve_rows(
    body_type: BodyType, prefix: str, rows: Iterable[SummaryField]
) -> Iterator[tuple[SummaryField, FieldDescriptor]]:
    """Yield the rows under `prefix` that `body_type` has, with their paths relative to it."""
    for row in rows:
        if not row.path.startswith(prefix):
            continue
        extra_path = row.extra_path.removeprefix(prefix)
        if not resolve_field_path(body_type.descriptor, extra_path):
            extra_path = ""
        path = row.path.removeprefix(prefix)
        if field := resolve_field_path(body_type.descriptor, path):
            yield row._replace(path=path, extra_path=extra_path), field


def _summarize_nothing(body: bytes) -> str:
    return ""


class _ItemCache(BoundedCache[bytes, Any]):
    """Maps a serialized message to the result of `read` for it."""

    def __init__(self, read: Callable[[bytes], Any]) -> None:
        super().__init__(_MAX_CACHED_ITEM_COUNT)
        self._read = read

    def __missing__(self, body: bytes) -> Any:
        return self.put(body, self._read(body), len(body))


def _compile_field(row: SummaryField, field: FieldDescriptor) -> _CompiledField:
    if row.item_reader and field.message_type:
        return _compile_message_field(row, field)
    if field.enum_type:
        return _compile_enum_field(row, field)
    return attrgetter(row.path), row.formatter, row.empty_text


def _compile_message_field(row: SummaryField, field: FieldDescriptor) -> _CompiledField:
    """Compile a row with an `item_reader`, whose messages the view leaves as bytes."""
    assert row.item_reader and field.message_type
    get_value, read_message, item_type = attrgetter(row.path), row.item_reader, BodyType(field.message_type)
    parse = (item_type.view(*row.item_paths) if row.item_paths else item_type.message_class).FromString

    def read_item(body: bytes) -> Any:
        return read_message(parse(body))

    if row.marker:  # such an item is reported once, so it is not cached
        return get_value, partial(row.formatter, read_item), row.empty_text
    read_cached_item = _ItemCache(read_item).__getitem__
    if not field.is_repeated:
        return get_value, read_cached_item, row.empty_text
    get_extra = attrgetter(row.extra_path) if row.extra_path else lambda message: ()

    def read_items(message: Any) -> list[Any]:
        items, extra_items = get_value(message), get_extra(message)
        if not (items or extra_items):
            return []
        return [*map(read_cached_item, items[:]), *map(read_message, extra_items[:])]

    return read_items, row.formatter, row.empty_text


def _compile_enum_field(row: SummaryField, field: FieldDescriptor) -> _CompiledField:
    assert field.enum_type
    texts = {value.number: row.formatter(value.name) for value in field.enum_type.values}
    if not texts.get(field.default_value):
        return attrgetter(row.path), texts.__getitem__, texts.get(0, "")
    *parents, name = row.path.split(".")

    def get_text_if_present(message: Any) -> str:
        """Return "" for an absent enum, which protobuf would read as its default value."""
        for parent in parents:
            message = getattr(message, parent)
        return texts[getattr(message, name)] if message.HasField(name) else ""

    return get_text_if_present, str, ""
