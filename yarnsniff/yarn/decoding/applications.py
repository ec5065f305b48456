"""Decodes the calls of clients and ApplicationMasters to the ResourceManager."""

from collections.abc import Iterator

from yarnsniff.yarn import events, ids
from yarnsniff.yarn.decoding.decoder import CallFields, Decoder, join_paths
from yarnsniff.yarn.decoding.records import (
    CONTAINER_STATUS_FIELDS,
    NODE_REPORT_FIELDS,
    decode_allocated_container,
    decode_container_id,
    decode_node_report,
    decode_resource,
    decode_resource_requests,
    decode_status_events,
    get_list,
    get_text,
)
from yarnsniff.yarn.events import Event
from yarnsniff.yarn.protocols import KILL_METHODS, Fields, Method
from yarnsniff.yarn.records import AllocateRequest, AllocateResponse, ApplicationReport, ContainerUpdate

_REPORT_FIELDS = (
    "applicationId name queue user yarn_application_state final_application_status diagnostics"
    " currentApplicationAttemptId.attemptId startTime applicationType"
)
_ASK_FIELDS = (
    "priority resource_name num_containers relax_locality node_label_expression allocation_request_id"
    " capability"
)
_CONTAINER_FIELDS = "id nodeId priority allocation_request_id resource"
_EMPTY_REQUEST = AllocateRequest()


def has_am_command(response: Fields) -> bool:
    """Return True if `response` has `a_m_command`, with which old RMs reject a call under status SUCCESS."""
    return "a_m_command" in response


def decode_allocate_request(request: Fields) -> AllocateRequest:
    if not any(request.values()):  # most heartbeats
        return _EMPTY_REQUEST
    blacklist = request.get("blacklist_request", {})
    updates = (*request.get("update_requests", ()), *request.get("increase_request", ()))
    return AllocateRequest(
        tuple(decode_resource_requests(request)),
        tuple(map(decode_container_id, request.get("release", ()))),
        tuple(dict.fromkeys(decode_container_id(update.get("container_id")) for update in updates)),
        tuple(map(str, blacklist.get("blacklist_additions", ()))),
        tuple(map(str, blacklist.get("blacklist_removals", ()))),
    )


def decode_allocate_response(response: Fields) -> AllocateResponse:
    return AllocateResponse(
        response.get("response_id"),
        tuple(map(decode_allocated_container, response.get("allocated_containers", ()))),
        tuple(_decode_updates(response)),
        decode_resource(response["limit"]) if "limit" in response else None,
        response.get("num_cluster_nodes"),
    )


def _decode_updates(response: Fields) -> Iterator[ContainerUpdate]:
    for update in response.get("updated_containers", ()):
        container = decode_allocated_container(update.get("container", {}))
        yield ContainerUpdate(container.container_id, str(update.get("update_type")), container.resource)
    for error in response.get("update_errors", ()):
        container_id = decode_container_id(error.get("update_request", {}).get("container_id"))
        yield ContainerUpdate(container_id, error=get_text(error, "reason"))


def _decode_allocate(call: CallFields) -> Iterator[Event]:
    request, response = decode_allocate_request(call.request), call.response
    yield from map(events.ContainerReferenced, (*request.released_ids, *request.updated_ids))
    if has_am_command(response):
        yield events.AmCommandReceived(call.attempt_key, str(response["a_m_command"]))
    elif call.status is None:
        yield events.Allocation(call.attempt_key, call.client, request, None)
    elif call.has_succeeded:
        yield events.Allocation(call.attempt_key, call.client, request, decode_allocate_response(response))
        statuses = response.get("completed_container_statuses", [])
        yield from decode_status_events(statuses, events.StatusSource.ALLOCATE)
        yield from map(decode_node_report, response.get("updated_nodes", ()))
        for rejection in (
            *response.get("update_errors", ()),
            *response.get("rejected_scheduling_requests", ()),
        ):
            yield events.RequestRejected(call.attempt_key, get_text(rejection, "reason"))
        for name in ("strictContract", "contract"):
            for container in response.get("preempt", {}).get(name, {}).get("container", ()):
                yield events.PreemptionRequested(decode_container_id(container.get("id")))


def _decode_final_status(fields: Fields) -> str:
    return get_text(fields, "final_application_status").removeprefix("APP_") or "UNDEFINED"


def _decode_submission(call: CallFields) -> Iterator[Event]:
    context = call.request.get("application_submission_context", {})
    if call.has_succeeded and call.application_id:
        name, queue = get_text(context, "application_name"), get_text(context, "queue")
        application_type = get_text(context, "applicationType")
        yield events.ApplicationSubmitted(call.application_id, name, queue, call.user or "", application_type)


def _decode_reports(call: CallFields) -> Iterator[Event]:
    is_listed = call.method != Method.GET_APPLICATION_REPORT
    for fields in get_list(call.response, "applications" if is_listed else "application_report"):
        application_id = fields.get("applicationId", {})
        attempt_id = fields.get("currentApplicationAttemptId", {})
        report = ApplicationReport(
            ids.format_application_id(application_id),
            name=get_text(fields, "name"),
            queue=get_text(fields, "queue"),
            user=get_text(fields, "user"),
            state=get_text(fields, "yarn_application_state"),
            final_status=_decode_final_status(fields),
            diagnostics=get_text(fields, "diagnostics"),
            attempt_number=attempt_id.get("attemptId", 0),
            start_time=fields.get("startTime", 0) / 1000,
            application_type=get_text(fields, "applicationType"),
        )
        yield events.ApplicationReported(report, is_listed)


def _decode_kill(call: CallFields) -> Iterator[Event]:
    if call.has_succeeded and call.application_id:
        yield events.KillRequested(call.application_id, get_text(call.request, "diagnostics"))


def _decode_am_registration(call: CallFields) -> Iterator[Event]:
    if call.has_succeeded:
        yield events.AmRegistered(call.attempt_key, get_text(call.response, "queue"))


def _decode_am_finish(call: CallFields) -> Iterator[Event]:
    final_status = _decode_final_status(call.request)
    yield events.AmFinished(call.attempt_key, final_status, get_text(call.request, "diagnostics"))


_LIST_DECODER = Decoder(_decode_reports, response_paths=join_paths("applications", _REPORT_FIELDS))

DECODERS: dict[str, Decoder] = {
    Method.SUBMIT_APPLICATION: Decoder(
        _decode_submission,
        join_paths("application_submission_context", "application_name queue applicationType"),
    ),
    Method.GET_APPLICATION_REPORT: Decoder(
        _decode_reports, response_paths=join_paths("application_report", _REPORT_FIELDS)
    ),
    Method.GET_APPLICATIONS: _LIST_DECODER,
    "getAllApplications": _LIST_DECODER,  # before 2.1
    **dict.fromkeys(KILL_METHODS, Decoder(_decode_kill, ["diagnostics"])),
    Method.REGISTER_AM: Decoder(_decode_am_registration, response_paths=["queue"]),
    Method.FINISH_AM: Decoder(_decode_am_finish, ["final_application_status", "diagnostics"]),
    Method.ALLOCATE: Decoder(
        _decode_allocate,
        request_paths=[
            *join_paths("ask", _ASK_FIELDS),
            *join_paths("scheduling_requests", "priority allocationRequestId resourceSizing"),
            *("release", "blacklist_request", "update_requests.container_id"),
        ],
        response_paths=[
            *join_paths("allocated_containers", _CONTAINER_FIELDS),
            *join_paths("completed_container_statuses", CONTAINER_STATUS_FIELDS),
            *join_paths("updated_nodes", NODE_REPORT_FIELDS),
            "limit",
            *join_paths("preempt", "strictContract contract.container"),
            *join_paths("update_errors", "reason update_request.container_id"),
            *("response_id", "num_cluster_nodes", "a_m_command", "rejected_scheduling_requests.reason"),
        ],
    ),
}
