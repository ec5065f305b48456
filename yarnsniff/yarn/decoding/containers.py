"""Decodes the calls of ApplicationMasters and localizers to NodeManagers."""

from base64 import b64decode
from collections.abc import Iterator

from yarnsniff.yarn import events
from yarnsniff.yarn.decoding.decoder import CallFields, Decoder, join_paths
from yarnsniff.yarn.decoding.records import (
    CONTAINER_STATUS_FIELDS,
    EXCEPTION_FIELDS,
    decode_container_id,
    decode_exception,
    decode_local_resource,
    decode_resource,
    decode_status_events,
    get_list,
    get_text,
)
from yarnsniff.yarn.events import Event
from yarnsniff.yarn.protocols import Fields, Method
from yarnsniff.yarn.records import ContainerToken, FetchStatus
from yarnsniff.yarn.tokens import parse_token_identifier

# Before 2.1, each call was about one container.
_SINGULAR_METHODS: dict[str, Method] = {
    "startContainer": Method.START_CONTAINERS,
    "stopContainer": Method.STOP_CONTAINERS,
    "getContainerStatus": Method.GET_CONTAINER_STATUSES,
}
_OTHER_METHODS = (
    "updateContainer increaseContainersResource signalToContainer localize reInitializeContainer"
    " restartContainer rollbackLastReInitialization commitLastReInitialization"
)
_FAILURE_PATHS = ["failed_requests.container_id", *join_paths("failed_requests.exception", EXCEPTION_FIELDS)]


def _decode_token(stub: Fields) -> ContainerToken:
    """Decode the stub that replaces a container token in a session."""
    priority = stub.get("priority", {}).get("priority")
    is_am = stub.get("containerType") == "APPLICATION_MASTER"
    return ContainerToken(decode_resource(stub.get("resource", {})), priority, is_am)


def _iter_subjects(request: Fields) -> Iterator[tuple[str, ContainerToken | None, list[Fields]]]:
    """Yield each container that `request` names, with its token and its local resources."""
    context = request.get("container_launch_context", {})
    resources = [*request.get("local_resources", ()), *context.get("localResources", ())]
    for container_id in get_list(request, "container_id") + get_list(context, "container_id"):
        yield decode_container_id(container_id), None, resources
    for start in request.get("start_container_request", ()):
        if container_id := (stub := start.get("container_token", {})).get("container"):
            resources = start.get("container_launch_context", {}).get("localResources", [])
            yield container_id, _decode_token(stub), resources
    for stub in (*request.get("update_container_token", ()), *request.get("increase_containers", ())):
        if container_id := stub.get("container"):
            yield container_id, _decode_token(stub), []


def _decode_container_call(call: CallFields) -> Iterator[Event]:
    failures = [
        events.ContainerCallFailed(
            decode_container_id(failure.get("container_id")), decode_exception(failure.get("exception", {}))
        )
        for failure in call.response.get("failed_requests", ())
    ]
    failed_ids = {failure.container_id for failure in failures}
    subjects = list(_iter_subjects(call.request))
    if not subjects:  # a capture's tokens are masked, so only the response names the containers
        subjects = [
            (decode_container_id(each), None, []) for each in call.response.get("succeeded_requests", ())
        ]
    method = _SINGULAR_METHODS.get(call.method, call.method)
    for container_id, token, resources in subjects:
        is_accepted = not call.has_failed and container_id not in failed_ids
        yield events.ContainerCall(container_id, method, is_accepted, token, tuple(resources))
    yield from decode_status_events(get_list(call.response, "status"), events.StatusSource.NODE_QUERY)
    yield from failures


def _decode_start(call: CallFields) -> Iterator[Event]:
    for start in call.request.get("start_container_request", ()):
        try:
            identifier = b64decode(get_text(start.get("container_token", {}), "identifier"))
        except ValueError:  # it is masked
            continue
        words = start.get("container_launch_context", {}).get("command", ())
        if identifier and (container_id := parse_token_identifier(identifier, "ContainerToken").container):
            yield events.LaunchRequested(container_id, " ".join(map(str, words)))
    yield from _decode_container_call(call)


def _decode_localizer_heartbeat(call: CallFields) -> Iterator[Event]:
    fetches = tuple(
        FetchStatus(
            decode_local_resource(fetch.get("resource", {})),
            get_text(fetch, "status"),
            decode_exception(fetch.get("exception", {})),
        )
        for fetch in call.request.get("resources", ())
    )
    assigned = tuple(
        decode_local_resource(spec.get("resource", {})) for spec in call.response.get("resources", ())
    )
    if container_id := get_text(call.request, "localizer_id"):
        action = get_text(call.response, "action") if call.has_succeeded else None
        yield events.LocalizerHeartbeat(
            container_id, call.server, not call.has_failed, fetches, assigned, action
        )


DECODERS: dict[str, Decoder] = {
    Method.START_CONTAINERS: Decoder(
        _decode_start,
        join_paths("start_container_request", "container_token.identifier container_launch_context.command"),
        ["succeeded_requests", *_FAILURE_PATHS],
    ),
    **dict.fromkeys(
        ("startContainer", *_OTHER_METHODS.split()),
        Decoder(
            _decode_container_call,
            ["container_id", "container_launch_context.container_id"],
            ["succeeded_requests", *_FAILURE_PATHS],
        ),
    ),
    **dict.fromkeys(
        (Method.STOP_CONTAINERS, "stopContainer", Method.GET_LOCALIZATION_STATUSES),
        Decoder(_decode_container_call, ["container_id"], _FAILURE_PATHS),
    ),
    **dict.fromkeys(
        (Method.GET_CONTAINER_STATUSES, "getContainerStatus"),
        Decoder(
            _decode_container_call, (), [*join_paths("status", CONTAINER_STATUS_FIELDS), *_FAILURE_PATHS]
        ),
    ),
    Method.LOCALIZER_HEARTBEAT: Decoder(
        _decode_localizer_heartbeat,
        [
            "localizer_id",
            *join_paths("resources", "status resource.resource"),
            *join_paths("resources.exception", EXCEPTION_FIELDS),
        ],
        ["action", "resources.resource.size", "resources.resource.file"],
    ),
}
