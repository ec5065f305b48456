"""Decodes the calls of NodeManagers to the ResourceManager, and its node reports."""

from collections.abc import Iterator

from yarnsniff.yarn import events
from yarnsniff.yarn.decoding.decoder import CallFields, Decoder, join_paths
from yarnsniff.yarn.decoding.records import (
    CONTAINER_STATUS_FIELDS,
    NODE_REPORT_FIELDS,
    decode_node_id,
    decode_node_report,
    decode_status_events,
    get_text,
)
from yarnsniff.yarn.events import Event, StatusSource
from yarnsniff.yarn.protocols import Fields, Method

_ACTION_PATHS = ("nodeAction", "diagnostics_message")


def _decode_action(node_id: str, response: Fields) -> Iterator[Event]:
    if (action := get_text(response, "nodeAction")) not in ("", "NORMAL"):
        yield events.NodeActionReceived(node_id, action, get_text(response, "diagnostics_message"))


def _decode_heartbeat(call: CallFields) -> Iterator[Event]:
    if (status := call.request.get("node_status")) is None:
        return
    node_id, health = decode_node_id(status.get("node_id", {})), status.get("nodeHealthStatus", {})
    interval_ms = call.response.get("nextHeartBeatInterval")
    yield events.NodeHeartbeat(node_id, interval_ms and interval_ms / 1000)
    if health.get("is_node_healthy") is False:
        yield events.NodeStateReported(node_id, "UNHEALTHY", get_text(health, "health_report"))
    yield from _decode_action(node_id, call.response)
    yield from decode_status_events(
        status.get("containersStatuses", []), StatusSource.NODE_HEARTBEAT, node_id
    )


def _decode_registration(call: CallFields) -> Iterator[Event]:
    if "node_id" in call.request:
        node_id = decode_node_id(call.request["node_id"])
        yield events.NodeStateReported(node_id, "NEW")
        yield from _decode_action(node_id, call.response)
        statuses = call.request.get("container_statuses", [])
        yield from decode_status_events(statuses, StatusSource.NODE_HEARTBEAT, node_id)


def _decode_unregistration(call: CallFields) -> Iterator[Event]:
    yield events.NodeStateReported(decode_node_id(call.request.get("node_id", {})), "SHUTDOWN")


def _decode_node_reports(call: CallFields) -> Iterator[Event]:
    return (decode_node_report(report, is_listed=True) for report in call.response.get("nodeReports", ()))


DECODERS: dict[str, Decoder] = {
    Method.NODE_HEARTBEAT: Decoder(  # `EventDecoder` adds the selected container statuses
        _decode_heartbeat,
        ["node_status.node_id", *join_paths("node_status.nodeHealthStatus", "is_node_healthy health_report")],
        ["nextHeartBeatInterval", *_ACTION_PATHS],
    ),
    Method.REGISTER_NODE: Decoder(
        _decode_registration,
        ["node_id", *join_paths("container_statuses", CONTAINER_STATUS_FIELDS)],
        _ACTION_PATHS,
    ),
    Method.UNREGISTER_NODE: Decoder(_decode_unregistration, ["node_id"]),
    Method.GET_CLUSTER_NODES: Decoder(
        _decode_node_reports, response_paths=join_paths("nodeReports", NODE_REPORT_FIELDS)
    ),
}
