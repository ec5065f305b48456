"""Decodes the records that several methods carry. Any field may be absent."""

import posixpath
from collections.abc import Iterator
from typing import Any

from yarnsniff.yarn import ids
from yarnsniff.yarn.events import ContainerStatusReported, NodeStateReported, StatusSource
from yarnsniff.yarn.exit_status import ContainerExitStatus
from yarnsniff.yarn.protocols import Fields
from yarnsniff.yarn.records import (
    ANY_LOCATION,
    AllocatedContainer,
    ContainerStatus,
    LocalResource,
    Resource,
    ResourceLocation,
    ResourceRequest,
    SchedulerRequestKey,
    SerializedException,
)

CONTAINER_STATUS_FIELDS = (
    "container_id state exit_status container_exit_status container_state container_sub_state diagnostics"
)
NODE_REPORT_FIELDS = "nodeId node_state health_report node_health_status.health_report"
EXCEPTION_FIELDS = "class_name message trace"

# The units of Hadoop's UnitsConversionUtil. A request and a response can use different ones.
_UNIT_FACTORS = {
    **{unit: 1000**power for power, unit in enumerate("kMGTP", 1)},
    **{f"{unit}i": 1024**power for power, unit in enumerate("KMGTP", 1)},
}


def get_text(fields: Fields, name: str) -> str:
    """Return the field `name`, or "" if it is absent or is not valid text."""
    value = fields.get(name)
    return value if isinstance(value, str) else ""


def get_list(fields: Fields, name: str) -> list[Any]:
    """Return the values of the field `name`, which is repeated in some methods and singular in others."""
    value = fields.get(name, [])
    return value if isinstance(value, list) else [value]


def decode_container_id(value: Any) -> str:
    """Return the text form of a container id that is in either form."""
    return value if isinstance(value, str) else ids.format_container_id(value or {})


def decode_node_id(fields: Fields) -> str:
    return f"{get_text(fields, 'host')}:{fields.get('port', 0)}"


def decode_resource(fields: Fields) -> Resource:
    others = [
        (get_text(entry, "key"), entry["value"] * _UNIT_FACTORS.get(get_text(entry, "units"), 1))
        for entry in fields.get("resource_value_map", ())
        if entry.get("key") not in ("memory-mb", "vcores") and entry.get("value")
    ]
    return Resource(fields.get("memory", 0), fields.get("virtual_cores", 0), tuple(sorted(others)))


def decode_request_key(fields: Fields) -> SchedulerRequestKey:
    """Return the key of an ask, a scheduling request or an allocated container."""
    request_id = fields.get("allocation_request_id") or fields.get("allocationRequestId", 0)
    return SchedulerRequestKey(fields.get("priority", {}).get("priority", 0), max(request_id, 0))


def decode_resource_requests(request: Fields) -> Iterator[ResourceRequest]:
    """Yield what an `allocate` requests. Asks for hosts and racks only refine the ask for any location."""
    asks = request.get("ask", ())
    for ask in asks:
        if ask.get("resource_name") == ANY_LOCATION:
            key = decode_request_key(ask)
            yield ResourceRequest(
                key,
                decode_resource(ask.get("capability", {})),
                ask.get("num_containers", 0),
                get_text(ask, "node_label_expression"),
                _list_strict_locations(asks, key) if ask.get("relax_locality") is False else None,
            )
    for scheduling_request in request.get("scheduling_requests", ()):
        sizing = scheduling_request.get("resourceSizing", {})
        resource = decode_resource(sizing.get("resources", {}))
        yield ResourceRequest(
            decode_request_key(scheduling_request), resource, sizing.get("numAllocations", 0)
        )


def _list_strict_locations(asks: list[Fields], key: SchedulerRequestKey) -> tuple[str, ...]:
    allowed = (ask for ask in asks if ask.get("relax_locality", True) and decode_request_key(ask) == key)
    return tuple(name for ask in allowed if (name := get_text(ask, "resource_name")) != ANY_LOCATION)


def decode_allocated_container(fields: Fields) -> AllocatedContainer:
    return AllocatedContainer(
        decode_container_id(fields.get("id")),
        decode_request_key(fields),
        decode_resource(fields.get("resource", {})),
        decode_node_id(fields["nodeId"]) if "nodeId" in fields else "",
        has_priority="priority" in fields,
        has_request_id="allocation_request_id" in fields,
    )


def decode_container_status(fields: Fields, default_state: str | None = None) -> ContainerStatus:
    """Decode a ContainerStatus or an NMContainerStatus."""
    exit_status = None
    if fields.get("state", fields.get("container_state", default_state)) == "C_COMPLETE":
        exit_status = fields.get(
            "exit_status", fields.get("container_exit_status", ContainerExitStatus.INVALID.value)
        )
    return ContainerStatus(
        decode_container_id(fields.get("container_id")),
        exit_status,
        get_text(fields, "diagnostics"),
        decode_resource(fields["capability"]) if "capability" in fields else None,
        get_text(fields, "container_sub_state").removeprefix("CSS_"),
    )


def decode_status_events(
    statuses: list[Fields], source: StatusSource, node_id: str | None = None
) -> Iterator[ContainerStatusReported]:
    for fields in statuses:
        status = decode_container_status(fields, "C_COMPLETE" if source is StatusSource.ALLOCATE else None)
        yield ContainerStatusReported(status.container_id, status, source, node_id)


def decode_node_report(report: Fields, is_listed: bool = False) -> NodeStateReported:
    health_report = get_text(report.get("node_health_status", report), "health_report")
    state = get_text(report, "node_state").removeprefix("NS_")
    return NodeStateReported(decode_node_id(report.get("nodeId", {})), state, health_report, is_listed)


def decode_exception(fields: Fields) -> SerializedException:
    message = get_text(fields, "message") or get_text(fields, "trace")
    return SerializedException(get_text(fields, "class_name") or None, message)


def decode_resource_location(local_resource: Fields) -> ResourceLocation:
    url = local_resource.get("resource", {})
    return ResourceLocation(
        get_text(url, "host"), posixpath.normpath("/" + get_text(url, "file").lstrip("/"))
    )


def decode_local_resource(fields: Fields) -> LocalResource:
    return LocalResource(
        decode_resource_location(fields), get_text(fields.get("resource", {}), "file"), fields
    )
