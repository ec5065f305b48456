"""Attributes each call to an application, and each application to a user."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from yarnsniff.dissect.call import Call, CallHook
from yarnsniff.schema import BodyType
from yarnsniff.schema.field_access import (
    MAX_CACHED_BODY_SIZE,
    iter_typed_paths,
    read_field_values,
    resolve_field_path,
)
from yarnsniff.wire.fields import as_text
from yarnsniff.yarn import ids
from yarnsniff.yarn.protocols import Method
from yarnsniff.yarn.tokens import parse_token_identifier

_FieldReaders = dict[str, Callable[[Any], str | None]]  # by field path; each returns an application id


def _parse_text_application(text: str | bytes) -> str | None:
    return ids.get_application_id(as_text(text))


def _get_container_application(container: Any) -> str | None:
    return ids.get_application_id(ids.format_container_id(container))


def _parse_token_application(identifier: bytes) -> str | None:
    return parse_token_identifier(identifier).application


# The request fields that identify the application, besides singular ApplicationIdProto fields.
_REQUEST_PATHS: dict[str, _FieldReaders] = {
    Method.LOCALIZER_HEARTBEAT: {"localizer_id": _parse_text_application},
    Method.START_CONTAINERS: {"start_container_request.container_token.identifier": _parse_token_application},
    Method.STOP_CONTAINERS: {"container_id": _get_container_application},
    Method.GET_CONTAINER_STATUSES: {"container_id": _get_container_application},
    "startContainer": {"container_launch_context.container_id": _get_container_application},
    "stopContainer": {"container_id": _get_container_application},
    "getContainerStatus": {"container_id": _get_container_application},
    "updateContainer": {"update_container_token.identifier": _parse_token_application},
    "increaseContainersResource": {"increase_containers.identifier": _parse_token_application},
}

# An allocate response lists only the AM's own containers, whereas a request may name any container.
_OWN_CONTAINER_PATHS = ("allocated_containers.id", "completed_container_statuses.container_id")
_TOKEN_PATH = "start_container_request.container_token.identifier"


def build_application_finder(
    method: str, request_type: BodyType, response_type: BodyType
) -> Callable[[Call], str | None]:
    """Return a function that returns the application id in a call of `method`, or None unless there is
    exactly one.
    """
    read_request = _build_application_reader(request_type, _REQUEST_PATHS.get(method, {}))
    read_response = _build_application_reader(response_type, {})
    if read_request is None and read_response is None:
        return lambda call: None

    def find_application(call: Call) -> str | None:
        application_ids = read_request(call.request_body) if read_request else None
        if not application_ids and read_response:
            application_ids = read_response(call.response_body)
        return application_ids[0] if application_ids and len(application_ids) == 1 else None

    return find_application


def _build_application_reader(
    body_type: BodyType, field_readers: _FieldReaders
) -> Callable[[bytes | None], list[str | None]] | None:
    """Return a function that lists the application ids in a body, or None if `body_type` can contain none."""
    readers = {
        path: read for path, read in field_readers.items() if resolve_field_path(body_type.descriptor, path)
    }
    readers |= dict.fromkeys(
        iter_typed_paths(body_type.descriptor, "ApplicationIdProto"), ids.format_application_id
    )

    def read_applications(body: bytes | None) -> list[str | None]:
        for path, read in readers.items():
            if application_ids := {read(value) for value in read_field_values(body_type, body, path)}:
                return list(application_ids)
        return []

    read_cached = lru_cache(maxsize=1024)(read_applications)
    return (
        (
            lambda body: (
                read_applications(body) if body and len(body) > MAX_CACHED_BODY_SIZE else read_cached(body)
            )
        )
        if readers
        else None
    )


def _identify_am_connection(call: Call) -> None:
    """Set the application and attempt of a mid-stream AM connection, whose token was not captured."""
    connection, response_type = call.connection, call.response_type
    if connection.application or response_type is None:
        return
    for path in _OWN_CONTAINER_PATHS:
        if resolve_field_path(response_type.descriptor, path):
            for container in read_field_values(response_type, call.response_body, path):
                connection.application = _get_container_application(container)
                if path == _OWN_CONTAINER_PATHS[0]:  # completions may be of an earlier attempt
                    connection.attempt = ids.format_attempt_id(container.app_attempt_id)
                return


def _record_submitter(call: Call) -> None:
    if call.status == "SUCCESS":
        call.operation.context.record_owner(call.packet_number, call.application, call.connection.user)


def _record_reported_owner(call: Call) -> None:
    context, application = call.operation.context, call.application
    if call.response_type and application not in context.application_owners:
        for user in read_field_values(call.response_type, call.response_body, "application_report.user"):
            context.record_owner(call.packet_number, application, as_text(user))


def _record_token_owner(call: Call) -> None:
    for identifier in (
        read_field_values(call.request_type, call.request_body, _TOKEN_PATH) if call.request_type else ()
    ):
        identity = parse_token_identifier(identifier)
        call.operation.context.record_owner(call.packet_number, identity.application, identity.user)


CALL_HOOKS: dict[str, CallHook] = {
    Method.ALLOCATE: _identify_am_connection,
    Method.SUBMIT_APPLICATION: _record_submitter,
    Method.GET_APPLICATION_REPORT: _record_reported_owner,
    Method.START_CONTAINERS: _record_token_owner,
}
