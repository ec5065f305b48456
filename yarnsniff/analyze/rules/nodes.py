"""Rules for nodes that are unhealthy, lost, missing heartbeats, or ordered to resync or shut down."""

from itertools import takewhile
from typing import NamedTuple

from yarnsniff.analyze.findings import FindingType, Occurrence, Severity
from yarnsniff.analyze.formatting import format_duration
from yarnsniff.analyze.rules.rule import MAX_ENTRY_COUNT, CausePattern, Rule, match_cause, on
from yarnsniff.analyze.stats import get_host
from yarnsniff.dissect import Call
from yarnsniff.lru_dict import LruDict
from yarnsniff.yarn.events import NodeActionReceived, NodeHeartbeat, NodeStateReported

UNHEALTHY = FindingType(
    "node-unhealthy",
    Severity.CRITICAL,
    "Node unhealthy",
    "Run the node's health script manually, and read its NodeManager's log.",
)
LOST = FindingType(
    "node-lost",
    Severity.CRITICAL,
    "Node lost",
    "Check that the host is up and its NodeManager runs; read the end of its log for long GC pauses.",
)
RESYNC = FindingType(
    "node-resync",
    Severity.WARNING,
    "Node resync",
    "The RM restarted, failed over or had expired the node. Without recovery, the node kills its containers.",
)
REFUSED = FindingType(
    "node-refused",
    Severity.CRITICAL,
    "Node rejected by ResourceManager",
    "Search the ResourceManager's log for the node's name.",
)

_HEALTH_CAUSES = (
    CausePattern(
        r"(local|log)-dirs",
        UNHEALTHY.with_advice(
            "Free or repair those disks: by default one that is 90% full counts as failed."
        ),
    ),
    CausePattern("", UNHEALTHY),
)
_ACTION_CAUSES = (
    CausePattern(r"is ready to be decommissioned", None, "nodes that were decommissioned gracefully"),
    CausePattern(
        r"Disallowed NodeManager Version",
        REFUSED.with_advice("Upgrade the node, or lower yarn.resourcemanager.nodemanager.minimum.version."),
        "its version is below the minimum",
    ),
    CausePattern(
        r"hostname cannot be resolved",
        REFUSED.with_advice("Check the forward and reverse DNS records of the node."),
        "its host name cannot be resolved",
    ),
    CausePattern(
        r"Disallowed NodeManager",
        REFUSED.with_advice("Check the files of yarn.resourcemanager.nodes.include-path and exclude-path."),
        "it is not an allowed host",
    ),
    CausePattern(
        r"satisfy minimum allocations",
        REFUSED.with_advice(
            "Raise its yarn.nodemanager.resource.memory-mb or cpu-vcores to the scheduler's minimum."
        ),
        "it is smaller than the minimum allocation",
    ),
    CausePattern(r"^SHUTDOWN", REFUSED, "it is refused"),
    CausePattern(
        r"Too far behind",
        RESYNC.with_advice(
            "Look for two NodeManagers with one node id, or heartbeats that timed out and were repeated."
        ),
        "its heartbeat has a wrong response id",
    ),
    CausePattern("", RESYNC, "it does not know the node"),
)

HEARTBEAT_TIMEOUT = 30.0
DISCONNECTED_TIMEOUT = 15.0
MIN_MISSED_INTERVALS = 10
_MAX_RESPONSE_GAP = 5.0


class NodeStateRule(Rule):
    """Reports the states UNHEALTHY and LOST, and the ResourceManager's RESYNC and SHUTDOWN actions."""

    def initialize(self) -> None:
        self._live_nodes = LruDict[str, None]()

    @on(NodeStateReported)
    def on_node_state(self, event: NodeStateReported, call: Call) -> None:
        if event.state != "LOST":
            self._live_nodes.put(event.node_id, None)
        elif event.is_listed and not (
            event.node_id in self._live_nodes or self.state.nodes[event.node_id].last_heartbeat
        ):
            return  # it may have been lost long before the capture
        if event.state == "UNHEALTHY":
            finding_type, summary = (
                match_cause(event.health_report, _HEALTH_CAUSES).finding_type,
                f"{event.node_id} reports that it is unhealthy.",
            )
        elif event.state == "LOST":
            finding_type, summary = LOST, f"The ResourceManager has declared {event.node_id} LOST."
        else:
            return
        assert finding_type
        self.report(
            Occurrence(
                finding_type,
                summary,
                [call],
                deduplication_key=event.node_id,
                weight=1e9,
                node=event.node_id,
                diagnostics=event.health_report,
            )
        )

    @on(NodeActionReceived)
    def on_node_action(self, event: NodeActionReceived, call: Call) -> None:
        cause = match_cause(f"{event.action} {event.message}", _ACTION_CAUSES)
        if cause.finding_type is None:
            self.context.record_ignored(cause.summary, call)
            return
        summary = f"The ResourceManager sent {event.action} to {event.node_id}: {cause.summary}."
        self.report(
            Occurrence(cause.finding_type, summary, [call], node=event.node_id, diagnostics=event.message)
        )


class _ServerActivity(NamedTuple):
    observed_seconds: float = 0.0  # the total time during which the server was seen responding
    last_time: float = 0.0


class _LastHeartbeat(NamedTuple):
    call: Call
    interval: float
    observed_seconds: float  # its server's observed seconds at that time


class MissingHeartbeatRule(Rule):
    """Reports nodes that stop sending heartbeats.

    Time counts only while the capture shows the same ResourceManager responding to other calls.
    """

    def initialize(self) -> None:
        self._heartbeats = LruDict[str, _LastHeartbeat](MAX_ENTRY_COUNT)
        self._server_activity = LruDict[str, _ServerActivity]()  # by server host

    @on(Call)
    def on_call(self, call: Call) -> None:
        host = get_host(call.connection.server)
        if not (call.rpc_response and (activity := self._server_activity.get(host))):
            return
        if call.end_time < activity.last_time - _MAX_RESPONSE_GAP:  # the clock stepped back
            self._server_activity[host] = activity._replace(last_time=call.time)
        elif call.time > activity.last_time:
            elapsed = min(call.time - activity.last_time, _MAX_RESPONSE_GAP)
            self._server_activity[host] = _ServerActivity(activity.observed_seconds + elapsed, call.time)

    @on(NodeHeartbeat)
    def on_node_heartbeat(self, event: NodeHeartbeat, call: Call) -> None:
        previous = self._heartbeats.get(event.node_id)
        host = get_host(call.connection.server)
        observed_seconds, _ = self._server_activity.get(host) or self._server_activity.put(
            host, _ServerActivity(0.0, call.time)
        )
        self._heartbeats.put(event.node_id, _LastHeartbeat(call, event.interval or 1.0, observed_seconds))
        if (
            previous
            and previous.call.connection is call.connection
            and (seconds := self._measure_silence(previous, HEARTBEAT_TIMEOUT))
        ):
            pause = format_duration(max(call.time - previous.call.end_time, seconds))
            self._report_lost_node(
                event.node_id, f"{event.node_id} sent no heartbeat for {pause}.", [previous.call, call]
            )

    @on(NodeStateReported, NodeActionReceived)
    def on_node_transition(self, event: NodeStateReported | NodeActionReceived, call: Call) -> None:
        if type(event) is NodeActionReceived or (
            type(event) is NodeStateReported and event.state in ("NEW", "SHUTDOWN")
        ):
            self._heartbeats.pop(event.node_id, None)

    def on_tick(self, now: float) -> None:
        overdue = takewhile(
            lambda item: abs(now - item[1].call.time) >= DISCONNECTED_TIMEOUT, self._heartbeats.items()
        )
        for node, heartbeat in list(overdue):
            if heartbeat.call.connection.is_closed_by_server:  # the node has probably failed over
                del self._heartbeats[node]
                continue
            is_disconnected = heartbeat.call.connection.close_time is not None
            min_seconds = DISCONNECTED_TIMEOUT if is_disconnected else HEARTBEAT_TIMEOUT
            seconds = self._measure_silence(heartbeat, min_seconds)
            # The capture that had the node's heartbeats may have ended before the other captures.
            if seconds and self.context.is_observed(heartbeat.call, min_seconds):
                symptom = (
                    "closed its connection without unregistering"
                    if is_disconnected
                    else "stopped its heartbeats"
                )
                summary = (
                    f"{node} {symptom}, and sent nothing for {format_duration(seconds)}"
                    " while the RM served other clients."
                )
                self._report_lost_node(node, summary, [heartbeat.call])
                del self._heartbeats[node]

    def finish(self, now: float) -> None:
        self.on_tick(now)

    def _measure_silence(self, heartbeat: _LastHeartbeat, min_seconds: float) -> float:
        """Return the observed seconds since `heartbeat`, or 0 if they are too few or uncertain."""
        call = heartbeat.call
        activity = self._server_activity.get(get_host(call.server)) or _ServerActivity()
        seconds = activity.observed_seconds - heartbeat.observed_seconds - call.waited
        if seconds < max(min_seconds, MIN_MISSED_INTERVALS * heartbeat.interval):
            return 0.0
        return seconds if call.status == "SUCCESS" and not call.connection.gap_count else 0.0

    def _report_lost_node(self, node: str, summary: str, evidence: list[Call]) -> None:
        self.report(Occurrence(LOST, summary, evidence, deduplication_key=node, node=node))
