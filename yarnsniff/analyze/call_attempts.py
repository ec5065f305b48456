"""Finds the application attempt that a call belongs to."""

from collections.abc import Iterator, Sequence
from typing import Any

from yarnsniff.analyze.event_reader import EventSource
from yarnsniff.dissect import Call
from yarnsniff.schema.field_access import read_field_values, resolve_field_path
from yarnsniff.yarn import ids
from yarnsniff.yarn.decoding.legacy import AVRO_ERA
from yarnsniff.yarn.events import AmCommandReceived, ContainerEvent, ContainerStatusReported
from yarnsniff.yarn.protocols import Method
from yarnsniff.yarn.tokens import parse_token_identifier

# Request fields that no event carries.
_ATTEMPT_ID_PATHS = ("application_attempt_id", "applicationAttemptId")  # before 2.1
_CONTAINER_ID_PATHS = ("container_id",)  # of a status query, whose events come from its response
_TOKEN_PATHS = (  # events are decoded from masked bodies
    "start_container_request.container_token.identifier",
    "update_container_token.identifier",
    "increase_containers.identifier",
)


def find_attempt_id(call: Call, read_events: EventSource) -> str | None:
    """Return the attempt of the connection's token, otherwise the first attempt that `call` names.

    Avro has no attempts, so its calls give the application id. A localizer has its container's attempt.
    """
    if call.operation.era == AVRO_ERA:
        return call.application
    if call.attempt and call.method != Method.LOCALIZER_HEARTBEAT:
        return call.attempt
    return next(_iter_attempt_ids(call, read_events), None)


def is_accepted(call: Call, read_events: EventSource) -> bool:
    """Return True if the ResourceManager accepted `call`. A rejected call may name another AM's attempt."""
    return call.status == "SUCCESS" and not any(
        type(event) is AmCommandReceived for event in read_events(call)
    )


def _iter_attempt_ids(call: Call, read_events: EventSource) -> Iterator[str | None]:
    """Yield the attempt ids that `call` names, the most reliable first."""
    yield from map(ids.format_attempt_id, _iter_request_values(call, _ATTEMPT_ID_PATHS))
    events = [event for event in read_events(call) if isinstance(event, ContainerEvent)]
    # A status comes from the server, whereas a request can name any container.
    for event in sorted(events, key=lambda event: type(event) is not ContainerStatusReported):
        yield ids.get_attempt_id(event.container_id)
    for container_id in _iter_request_values(call, _CONTAINER_ID_PATHS):
        yield ids.get_attempt_id(ids.format_container_id(container_id))
    for identifier in _iter_request_values(call, _TOKEN_PATHS):
        yield parse_token_identifier(identifier).attempt


def _iter_request_values(call: Call, paths: Sequence[str]) -> Iterator[Any]:
    request_type = call.request_type
    for path in paths:
        if request_type and resolve_field_path(request_type.descriptor, path):
            yield from read_field_values(request_type, call.request_body, path)
