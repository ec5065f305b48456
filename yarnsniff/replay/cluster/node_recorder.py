"""Reduces the calls of NodeManagers to nodes and their changes. It retains no heartbeat."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from yarnsniff.analyze.formatting import format_count
from yarnsniff.replay.cluster.model import DEFAULT_HEARTBEAT_INTERVAL, Node, NodeChange, NodeChangeKind
from yarnsniff.replay.session.model import Step
from yarnsniff.yarn.decoding.records import decode_node_id
from yarnsniff.yarn.protocols import Fields

_DEFAULT_RESOURCE = {"memory": 8192, "virtual_cores": 8}  # of yarn-default.xml
_MISSED_HEARTBEAT_COUNT = 5  # after which a node is silent
_MIN_SILENCE = 5.0  # seconds
_MIN_HEARTBEAT_INTERVAL = 0.01


@dataclass(slots=True)
class _NodeRecord:
    node: Node
    changes: list[NodeChange] = field(default_factory=list)
    last_call_time: float | None = None  # None unless it is registered
    ordered_interval: float = DEFAULT_HEARTBEAT_INTERVAL
    interval_sum: float = 0.0
    interval_count: int = 0
    is_healthy: bool = True
    is_resyncing: bool = False
    lost_time: float | None = None  # when a response first showed it as lost

    def is_silent(self, at: float) -> bool:
        max_gap = max(_MISSED_HEARTBEAT_COUNT * self.ordered_interval, _MIN_SILENCE)
        return self.last_call_time is not None and at - self.last_call_time > max_gap

    def add_silence(self, at: float) -> bool:
        """Append the change to silence and return True, if the node has been silent until `at`."""
        if is_silent := self.is_silent(at):
            self.changes.append(NodeChange(self.last_call_time or 0.0, NodeChangeKind.SILENT))
        return is_silent


class NodeRecorder:
    """Collects the nodes of one capture. Each `at` is in seconds since its start."""

    def __init__(self) -> None:
        self._records: dict[str, _NodeRecord] = {}
        self._reports: dict[str, Fields] = {}  # the first NodeReportProto of each node
        self._relabelled_hosts: set[str | None] = set()
        self._granting_node_ids: set[str] = set()
        self.expiry_times: list[float] = []  # seconds from a node's last heartbeat until it was shown as lost

    def _ensure_record(self, node_id: str) -> _NodeRecord:
        if node_id not in self._records:
            self._records[node_id] = _NodeRecord(Node(node_id, {}))
        return self._records[node_id]

    def add_registration(self, at: float, request: Fields) -> None:
        """Add a registration. One that obeys a RESYNC is no change, since a simulated node obeys it too."""
        record = self._ensure_record(decode_node_id(request.get("node_id", {})))
        resource = request.get("resource", {})
        if not record.node.resource:
            labels = tuple(
                label["name"]
                for label in request.get("nodeLabels", {}).get("nodeLabels", ())
                if "name" in label
            )
            record.node = replace(
                record.node, resource=resource, version=request.get("nm_version"), labels=labels
            )
        if not record.is_resyncing:
            record.add_silence(at)
            keeps_containers = bool(request.get("container_statuses") or request.get("runningApplications"))
            new_resource = None if resource == record.node.resource else resource
            record.changes.append(
                NodeChange(at, NodeChangeKind.REGISTER, None, new_resource, keeps_containers)
            )
            record.is_healthy = True
        record.last_call_time, record.is_resyncing, record.lost_time = at, False, None

    def add_heartbeat(
        self, at: float, node_id: str, interval: float | None, health_report: str | None
    ) -> None:
        """Add a heartbeat. `health_report` is None if the node is healthy."""
        record = self._ensure_record(node_id)
        if record.add_silence(at):
            record.changes.append(NodeChange(at, NodeChangeKind.RESUME))
        elif record.last_call_time is not None:
            record.interval_sum += at - record.last_call_time
            record.interval_count += 1
        record.last_call_time, record.ordered_interval = at, interval or record.ordered_interval
        if record.is_healthy != (health_report is None):
            record.is_healthy = health_report is None
            kind = NodeChangeKind.HEALTHY if record.is_healthy else NodeChangeKind.UNHEALTHY
            record.changes.append(NodeChange(at, kind, health_report))

    def add_command(self, at: float, node_id: str, action: str) -> None:
        record = self._ensure_record(node_id)
        record.node = replace(record.node, commands=tuple(sorted({*record.node.commands, action})))
        if action == "SHUTDOWN":
            record.changes.append(NodeChange(at, NodeChangeKind.SILENT))
            record.last_call_time = None
        else:
            record.is_resyncing = True

    def add_unregistration(self, at: float, node_id: str) -> None:
        record = self._ensure_record(node_id)
        record.changes.append(NodeChange(at, NodeChangeKind.UNREGISTER))
        record.last_call_time = None

    def add_loss(self, at: float, node_id: str) -> None:
        """Note that a response at `at` showed the node as lost."""
        record = self._records.get(node_id)
        if record and record.last_call_time is not None and record.lost_time is None:
            record.lost_time = at
            self.expiry_times.append(at - record.last_call_time)

    def add_report(self, report: Fields) -> None:
        node_id = report.get("nodeId", {})
        if node_id.get("host") in self._relabelled_hosts:  # it does not show the node's labels at the start
            report = report | {"node_labels": []}
        self._reports.setdefault(decode_node_id(node_id), report)

    def add_label_change(self, request: Fields) -> None:
        """Add a successful replaceLabelsOnNodes."""
        self._relabelled_hosts.update(
            each.get("nodeId", {}).get("host") for each in request.get("nodeToLabels", ())
        )

    def add_grants(self, steps: Iterable[Step]) -> None:
        """Note the nodes of the containers in an AM's `steps`."""
        for step in steps:
            for container in step.response.get("allocated_containers", ()):
                if "nodeId" in container:
                    self._granting_node_ids.add(decode_node_id(container["nodeId"]))

    def build_nodes(self, duration: float, assumptions: list[str]) -> tuple[Node, ...]:
        """Return the nodes, and append what had to be assumed to `assumptions`."""
        for node_id, report in self._reports.items():
            if report.get("node_state") == "NS_RUNNING":
                self._ensure_record(node_id)
        if not self._records:  # the capture lacks the nodes' calls
            for node_id in self._granting_node_ids:
                self._ensure_record(node_id)
        nodes = list(self._iter_nodes(duration))
        if early_count := sum(node.is_registered_at_start for node in nodes):
            assumptions.append(f"{format_count(early_count, 'node')} registered before the recording.")
        resources = {repr(node.resource): node.resource for node in nodes if node.resource}
        counts = Counter(repr(node.resource) for node in nodes if node.resource)
        resource = resources[counts.most_common(1)[0][0]] if counts else _DEFAULT_RESOURCE
        if unknown_count := len(nodes) - counts.total():
            assumptions.append(
                f"No registration or report has the size of {format_count(unknown_count, 'node')}; each has "
                f"{resource.get('memory', 0)} MB and {resource.get('virtual_cores', 0)} vcores."
            )
        return tuple(node if node.resource else replace(node, resource=resource) for node in nodes)

    def _iter_nodes(self, duration: float) -> Iterator[Node]:
        for node_id, record in sorted(self._records.items()):
            node, report = record.node, self._reports.get(node_id, {})
            state: str | None = "RUNNING" if record.is_healthy else "UNHEALTHY"
            if record.add_silence(duration):
                state = None if record.lost_time is None else "LOST"
            elif "SHUTDOWN" in node.commands and record.last_call_time is None:
                state = None
            elif record.changes and record.changes[-1].kind is NodeChangeKind.UNREGISTER:
                state = "SHUTDOWN"
            interval = record.interval_sum / record.interval_count if record.interval_count > 2 else None
            yield replace(
                node,
                resource=node.resource or report.get("capability", {}),
                rack=report.get("rackName"),
                labels=node.labels or tuple(filter(None, report.get("node_labels", ()))),
                heartbeat_interval=max(
                    round(interval or record.ordered_interval, 2), _MIN_HEARTBEAT_INTERVAL
                ),
                changes=tuple(record.changes),
                state=state,
            )
