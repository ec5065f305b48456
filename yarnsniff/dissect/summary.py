"""The table of fields that the one-line summary of a call shows, by method.

Paths use the field names of RPC version 9, and `list_path_variants` supplies those of earlier eras. A row
whose path an era lacks is skipped. Fields that may contain a secret are never listed, and free text is
masked.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from yarnsniff.schema.secrets import mask_text
from yarnsniff.wire.fields import as_text
from yarnsniff.yarn import ids
from yarnsniff.yarn.protocols import Method
from yarnsniff.yarn.tokens import parse_token_identifier

# In a serialized ContainerStatusProto: state C_COMPLETE, then the tag of `diagnostics`.
COMPLETED_STATUS_MARKER = b"\x10\x03\x1a"
_ANY_LOCATION = "*"  # as in yarn.records, whose import would slow the start-up of `read`
_COMPLETE_STATE = 3  # C_COMPLETE, in every era
_STATUS_PATHS = ("container_id", "state", "exit_status")
_MAX_ITEM_COUNT = 3
_MAX_TEXT_LENGTH = 160
# Up to 2.0, a YarnRemoteException prints these headings before its message.
_TRACE_HEADINGS = re.compile(r"\ARemoteTrace:\s*(?:at LocalTrace:\s*\S*YarnRemoteExceptionPBImpl: )?")

ValueFormatter = Callable[[Any], str]


class SummaryField(NamedTuple):
    """One field of a summary, and how it is formatted."""

    path: str  # starts with "request." or "response."
    formatter: Callable[..., str]  # given an enum's name rather than its number
    empty_text: str = ""  # the text for a value that is absent, zero or empty
    is_raw: bool = False  # messages stay bytes, which is enough to count them
    extra_path: str = ""  # a second repeated field, whose items follow those of `path`
    item_paths: tuple[str, ...] = ()  # if any, only these fields of each message are parsed
    # Reads a message that recurs, once. Its result is the text, or an item of the formatter's list.
    item_reader: Callable[[Any], Any] | None = None
    # The field is skipped unless the body contains these bytes; at most one for each body. The formatter then
    # takes a function that parses and reads an item, and the items as bytes.
    marker: bytes = b""


def list_legacy_paths(path: str) -> list[str]:
    """Return `path`, which is in version 9's names, and the forms that it had in earlier eras."""
    # Deferred: importing the decoders takes a tenth of the start-up, and version 9 does not need them.
    from yarnsniff.yarn.decoding.legacy import list_path_variants

    return list_path_variants(path)


def format_first_line(text: str | bytes) -> str:
    """Return the first line of `text`, masked and truncated to _MAX_TEXT_LENGTH characters."""
    line = _TRACE_HEADINGS.sub("", mask_text(as_text(text)).strip()).partition("\n")[0]
    return line if len(line) <= _MAX_TEXT_LENGTH else line[: _MAX_TEXT_LENGTH - 3] + "..."


def describe_failure(exception: str | None, message: str | None) -> str:
    """Return the simple class name of `exception` and the first line of `message`."""
    name, line = (exception or "").rpartition(".")[2], format_first_line(message or "")
    line = line.removeprefix(f"{exception}: ")
    return f"{name}: {line}" if name and line else name or line


def format_file_name(path: str) -> str:
    return format_first_line(path.rpartition("/")[2])


def format_counted_list(label: str, items: Sequence[Any], formatter: ValueFormatter = str) -> str:
    """Return `label`, the number of `items` and the first few of them."""
    return f"{label} {len(items)} ({_join_first_items(items, formatter)})" if items else f"{label} 0"


def format_requested_containers(sizes: Iterable[tuple[int, int]]) -> str:
    """Return the total and the first few of `sizes`, which are pairs of container count and memory in MB."""
    nonzero = [size for size in sizes if size[0]]
    text = _join_first_items(nonzero, lambda size: "{} x {} MB".format(*size))
    return f"asked {sum([count for count, _ in nonzero])} ({text})" if nonzero else "asked 0"


def _join_first_items(items: Sequence[Any], formatter: ValueFormatter) -> str:
    if len(items) == 1:
        return formatter(items[0])
    ellipsis = ", ..." if len(items) > _MAX_ITEM_COUNT else ""
    return ", ".join(map(formatter, items[:_MAX_ITEM_COUNT])) + ellipsis


def _make_value_field(
    path: str, label: str = "", formatter: ValueFormatter = str, omitted_value: Any = None
) -> SummaryField:
    return SummaryField(path, lambda value: "" if value == omitted_value else label + formatter(value))


def _make_text_field(path: str, label: str = "") -> SummaryField:
    return _make_value_field(path, label, format_first_line)


def _make_count_field(path: str, label: str, show_empty: bool = True) -> SummaryField:
    return SummaryField(
        path, lambda items: f"{label} {len(items)}", f"{label} 0" if show_empty else "", is_raw=True
    )


def _make_list_field(
    path: str, label: str, formatter: ValueFormatter, show_empty: bool = False
) -> SummaryField:
    return SummaryField(
        path,
        lambda items: format_counted_list(label, items, formatter),
        f"{label} 0" if show_empty else "",
    )


def _make_message_field(path: str, formatter: ValueFormatter) -> SummaryField:
    return SummaryField(path, str, item_reader=formatter)


def _format_node_id(node: Any) -> str:
    return f"{as_text(node.host)}:{node.port}"


def _format_memory(resource: Any) -> str:
    return f"{resource.memory} MB"


def _get_enum_name(message: Any, name: str) -> str:
    if not message.HasField(name):
        return "?"
    return str(
        message.DESCRIPTOR.fields_by_name[name].enum_type.values_by_number[getattr(message, name)].name
    )


def _format_container_status(status: Any) -> str:
    if status.state == _COMPLETE_STATE:
        return f"{ids.format_container_id(status.container_id)} exit {status.exit_status}"
    return (
        f"{ids.format_container_id(status.container_id)} {_get_enum_name(status, 'state').removeprefix('C_')}"
    )


def _format_exit(status: Any) -> str:
    return _format_container_status(status) if status.state == _COMPLETE_STATE else ""


def _format_exits(format_exit: Callable[[bytes], str], bodies: Sequence[bytes]) -> str:
    """Return the exits among the serialized statuses `bodies`. A slice and `rfind` scan fastest."""
    exits = [
        text for body in bodies[:] if body.rfind(COMPLETED_STATUS_MARKER) >= 0 and (text := format_exit(body))
    ]
    return format_counted_list("completed", exits) if exits else ""


def _get_ask_size(ask: Any) -> tuple[int, int]:
    """Return the container count and memory. Asks for hosts and racks only refine the ask for `*`."""
    location = getattr(ask, "resource_name", None)
    if location is None:
        if hasattr(ask, "resourceSizing"):
            return ask.resourceSizing.numAllocations, ask.resourceSizing.resources.memory
        location = next(
            getattr(ask, name) for name in list_legacy_paths("resource_name") if hasattr(ask, name)
        )
    return (ask.num_containers, ask.capability.memory) if location == _ANY_LOCATION else (0, 0)


def _format_allocated_container(container: Any) -> str:
    return ids.format_container_id(container.id)


def _format_start_request(request: Any) -> str:
    return parse_token_identifier(request.container_token.identifier).container or "?"


def _format_failed_request(failure: Any) -> str:
    return f"{ids.format_container_id(failure.container_id)}: {format_first_line(failure.exception.message)}"


def _format_fetch_status(status: Any) -> str:
    file_name = format_file_name(as_text(status.resource.resource.file))
    failure = f": {format_first_line(status.exception.message)}" if status.HasField("exception") else ""
    return f"{file_name} {_get_enum_name(status, 'status')}{failure}"


def _format_percent(progress: float) -> str:
    return f"{progress:.0%}"


_FAILED_REQUESTS = _make_list_field("response.failed_requests", "failed", _format_failed_request)
_NODE_ACTION_FIELDS = [
    _make_value_field("response.nodeAction", omitted_value="NORMAL"),
    _make_text_field("response.diagnostics_message"),
]

SUMMARY_FIELDS: dict[str, list[SummaryField]] = {
    Method.ALLOCATE: [
        SummaryField(
            "request.ask",
            format_requested_containers,
            "asked 0",
            extra_path="request.scheduling_requests",
            item_reader=_get_ask_size,
        ),
        _make_list_field("request.release", "released", ids.format_container_id, show_empty=True),
        _make_count_field("request.update_requests", "updates", show_empty=False),
        _make_list_field(
            "response.allocated_containers", "granted", _format_allocated_container, show_empty=True
        )._replace(item_paths=("id",)),
        _make_list_field(
            "response.completed_container_statuses", "completed", _format_container_status, show_empty=True
        )._replace(item_paths=_STATUS_PATHS),
        _make_value_field("response.reboot", formatter=lambda _: "reboot"),
    ],
    Method.REGISTER_AM: [
        _make_text_field("request.host", "on "),
        _make_text_field("response.queue", "queue "),
        _make_value_field("response.maximumCapability.memory", "at most ", "{} MB".format),
    ],
    Method.FINISH_AM: [
        _make_value_field("request.final_application_status"),
        _make_text_field("request.diagnostics"),
    ],
    Method.SUBMIT_APPLICATION: [
        _make_text_field("request.application_submission_context.application_name"),
        _make_text_field("request.application_submission_context.queue", "queue "),
        _make_value_field(
            "request.application_submission_context.unmanaged_am", formatter=lambda _: "unmanaged"
        ),
    ],
    Method.GET_APPLICATION_REPORT: [
        _make_value_field("response.application_report.yarn_application_state"),
        _make_value_field(
            "response.application_report.final_application_status", omitted_value="APP_UNDEFINED"
        ),
        _make_value_field("response.application_report.progress", formatter=_format_percent),
        _make_text_field("response.application_report.diagnostics"),
    ],
    Method.KILL_APPLICATION: [_make_text_field("request.diagnostics")],
    Method.GET_APPLICATIONS: [_make_count_field("response.applications", "applications")],
    "getAllApplications": [_make_count_field("response.applications", "applications")],
    "getApplicationAttempts": [_make_count_field("response.application_attempts", "attempts")],
    "getContainers": [_make_count_field("response.containers", "containers")],
    "getContainerReport": [_make_message_field("request.container_id", ids.format_container_id)],
    Method.GET_CLUSTER_NODES: [_make_count_field("response.nodeReports", "nodes")],
    "getClusterMetrics": [_make_value_field("response.cluster_metrics.num_node_managers", "nodes ")],
    "getQueueInfo": [_make_text_field("request.queueName", "queue ")],
    Method.REGISTER_NODE: [
        _make_message_field("request.node_id", _format_node_id),
        _make_message_field("request.resource", _format_memory),
        _make_text_field("request.nm_version", "version "),
        *_NODE_ACTION_FIELDS,
    ],
    Method.UNREGISTER_NODE: [_make_message_field("request.node_id", _format_node_id)],
    Method.NODE_HEARTBEAT: [
        _make_message_field("request.node_status.node_id", _format_node_id),
        _make_count_field("request.node_status.containersStatuses", "containers"),
        SummaryField(
            "request.node_status.containersStatuses",
            _format_exits,
            marker=COMPLETED_STATUS_MARKER,
            item_paths=_STATUS_PATHS,
            item_reader=_format_exit,
        ),
        _make_text_field("request.node_status.nodeHealthStatus.health_report", "health: "),
        _make_count_field("response.containers_to_cleanup", "clean up", show_empty=False),
        *_NODE_ACTION_FIELDS,
    ],
    Method.START_CONTAINERS: [
        _make_list_field("request.start_container_request", "start", _format_start_request),
        _FAILED_REQUESTS,
    ],
    Method.STOP_CONTAINERS: [
        _make_list_field("request.container_id", "stop", ids.format_container_id),
        _FAILED_REQUESTS,
    ],
    Method.GET_CONTAINER_STATUSES: [
        _make_list_field("response.status", "statuses", _format_container_status),
        _FAILED_REQUESTS,
    ],
    "startContainer": [
        _make_message_field("request.container_launch_context.container_id", ids.format_container_id)
    ],
    "stopContainer": [_make_message_field("request.container_id", ids.format_container_id)],
    "getContainerStatus": [_make_message_field("response.status", _format_container_status)],
    Method.LOCALIZER_HEARTBEAT: [
        _make_text_field("request.localizer_id"),
        _make_list_field("request.resources", "reported", _format_fetch_status),
        _make_value_field("response.action"),
        _make_count_field("response.resources", "to fetch", show_empty=False),
    ],
    "getJobReport": [_make_value_field("response.job_report.job_state")],
    "getServiceStatus": [_make_value_field("response.state")],
}
DEFAULT_SUMMARY_FIELDS = [
    _make_text_field("request.src"),
    _make_text_field("request.dst", "to "),
    _make_text_field("request.path"),
]
