"""Decodes the events of captured calls. Only the fields that a method's decoder lists are parsed."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from google.protobuf.message import DecodeError

from yarnsniff.dissect.call import Call, Operation
from yarnsniff.dissect.connection import Connection
from yarnsniff.dissect.projection import MAX_CACHED_SIZE, FieldProjection, serialize_known_fields
from yarnsniff.schema import BodyType
from yarnsniff.schema.field_access import resolve_field_path
from yarnsniff.yarn.decoding import DECODERS, CallFields, decode_events
from yarnsniff.yarn.decoding.legacy import AVRO_ERA, CURRENT_ERA, expand_paths
from yarnsniff.yarn.decoding.records import CONTAINER_STATUS_FIELDS, decode_status_events
from yarnsniff.yarn.events import Event, NodeHeartbeat, StatusSource
from yarnsniff.yarn.ids import format_container_id
from yarnsniff.yarn.protocols import Fields, Method, Status

_NODE_STATUSES_PATH = "node_status.containersStatuses"
_MAX_CACHED_HEARTBEATS = 16384

# Given a heartbeat's connection, its node id and its serialized container statuses, returns those to decode.
type StatusSelector = Callable[[Connection, str, list[bytes]], list[bytes]]
type _CallDecoder = Callable[[Call], list[Event]]


class EventDecoder:
    """Decodes calls to events, with one cached decoder for each operation.

    Each node heartbeat repeats the status of every container, so `select_statuses` chooses among them.
    """

    def __init__(self, select_statuses: StatusSelector) -> None:
        self._get_decoder = lru_cache(maxsize=1024)(partial(_build_decoder, select_statuses))

    def read_events(self, call: Call) -> list[Event]:
        """Return the events of `call`. Its attempt is identified by its connection."""
        decode = self._get_decoder(call.operation)
        return decode(call) if decode else []


def _build_decoder(select_statuses: StatusSelector, operation: Operation) -> _CallDecoder | None:
    """Return the decoder for calls of `operation`, or None if they have no events."""
    decoder = DECODERS.get(operation.method or "")
    request_type, response_type = operation.request_type, operation.response_type
    if not (decoder and request_type and response_type):
        return None
    if operation.era == AVRO_ERA:
        return lambda call: _decode_call(call, call.request, call.response)
    expand = list if operation.era == CURRENT_ERA else expand_paths
    request_paths = expand(decoder.request_paths)
    project_request = FieldProjection(request_type, request_paths)
    project_response = FieldProjection(response_type, expand(decoder.response_paths))
    status_field = resolve_field_path(request_type.descriptor, _NODE_STATUSES_PATH)
    if status_field and status_field.message_type and operation.method == Method.NODE_HEARTBEAT:
        return _HeartbeatDecoder(
            operation.era,
            request_type.view(*request_paths, raw=[_NODE_STATUSES_PATH]).FromString,
            project_request,
            project_response,
            _build_status_projection(BodyType(status_field.message_type)),
            select_statuses,
        ).read_events
    return lambda call: _decode_call(
        call,
        project_request(call.masked_request_body),
        project_response(call.masked_response_body),
    )


def _build_status_projection(status_type: BodyType) -> Callable[[bytes], Fields | None]:
    """Return a projection of a container status, with its id as text. The rest repeats, so it is cached."""
    projection = FieldProjection(status_type, CONTAINER_STATUS_FIELDS.split())

    def project_status(body: bytes) -> Fields | None:
        try:
            message = projection.parse(body)
        except DecodeError:
            return None
        container_id = format_container_id(message.container_id)
        message.ClearField("container_id")
        fields = projection.decode_message(message)
        return None if fields is None else fields | {"container_id": container_id}

    return project_status


def _decode_call(call: Call, request: Fields | None, response: Fields | None) -> list[Event]:
    if request is None:
        return []
    operation, connection, application = call.operation, call.connection, call.application
    fields = CallFields(
        operation.method or "",
        request,
        *_get_result(response, call.status),
        connection.attempt or application or connection.client,
        application,
        call.user,
        connection.client,
        connection.server,
    )
    return list(decode_events(fields, operation.era))


def _get_result(response: Fields | None, status: Status) -> tuple[Fields, Status]:
    """Return the `response` and `status` of `CallFields`. A truncated or malformed body shows nothing."""
    if status != "SUCCESS":
        return {}, status
    return ({}, "NO_RESPONSE") if response is None else (response, status)


class _HeartbeatDecoder:
    """Decodes node heartbeats, which are most of a cluster's calls.

    Without its statuses, a heartbeat nearly always repeats the node's previous one, so its events are cached.
    """

    def __init__(
        self,
        era: str,
        parse_request: Callable[[bytes], Any],
        project_request: FieldProjection,
        project_response: FieldProjection,
        project_status: Callable[[bytes], Fields | None],
        select_statuses: StatusSelector,
    ) -> None:
        self._era, self._parse_request, self._select_statuses = era, parse_request, select_statuses
        self._project_request, self._project_response = project_request, project_response
        self._project_status = project_status
        self._decode_cached = lru_cache(maxsize=_MAX_CACHED_HEARTBEATS)(self._decode_node_events)

    def read_events(self, call: Call) -> list[Event]:
        try:
            message = self._parse_request(call.masked_request_body or b"")
        except DecodeError:
            return []
        status_field = message.node_status.containersStatuses
        if statuses := status_field[:]:
            del status_field[:]
        request = serialize_known_fields(message)
        response = self._project_response.select_fields(call.masked_response_body)
        is_small = len(request) + len(response or b"") <= MAX_CACHED_SIZE
        events = (self._decode_cached if is_small else self._decode_node_events)(
            request, response, call.status
        )
        if not events or type(heartbeat := events[0]) is not NodeHeartbeat:
            return []
        if not (statuses := self._select_statuses(call.connection, heartbeat.node_id, statuses)):
            return events.copy()
        fields = list(filter(None, map(self._project_status, statuses)))
        return [*events, *decode_status_events(fields, StatusSource.NODE_HEARTBEAT, heartbeat.node_id)]

    def _decode_node_events(
        self, request_body: bytes, response_body: bytes | None, status: Status
    ) -> list[Event]:
        request = self._project_request.decode_fields(request_body) or {}
        result = _get_result(self._project_response.decode_fields(response_body), status)
        return list(decode_events(CallFields(Method.NODE_HEARTBEAT, request, *result), self._era))
