"""The Hadoop properties with which a lab's ResourceManager resembles the recorded one.

A cluster file is untrusted, so only its numbers and plain names become properties.
"""

import re
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from yarnsniff.lab.configuration import RM, SCHEDULERS
from yarnsniff.lab.specification import Properties
from yarnsniff.replay.cluster.locations import assign_loopback_hosts
from yarnsniff.replay.cluster.model import DEFAULT_QUEUE, ClusterSession, Queue, get_queue_path
from yarnsniff.replay.cluster.planning import ClusterPlan
from yarnsniff.replay.cluster.scheduler_file import read_capacity_properties
from yarnsniff.replay.planning import cluster_features
from yarnsniff.replay.planning.cluster_features import CAPACITY, LABEL
from yarnsniff.yarn.decoding.records import decode_resource
from yarnsniff.yarn.protocols import Fields

_SCHEDULER_PACKAGE = "org.apache.hadoop.yarn.server.resourcemanager.scheduler"
_AM_LIMIT = "maximum-am-resource-percent"
_PREEMPTION = f"{RM}.monitor.capacity.preemption"
_QUEUE_PATH = re.compile(r"root(?:\.[\w-]{1,255}){1,20}", re.ASCII)
_RACK = re.compile(r"(?:/[\w.-]+)+", re.ASCII)
_UNLIMITED_USER_FACTOR = 1000
_MIN_EXPIRY = 5.0  # seconds, at any speed


def build_lab_properties(
    plan: ClusterPlan, directory: Path, scheduler_file: Path | None, user_properties: Mapping[str, object]
) -> Properties:
    """Return the properties for `plan`, which `user_properties` override. Files go to `directory`."""
    session = plan.session
    properties = _build_limit_properties(plan) | _build_rack_properties(session, directory)
    if list_labels(session, include_added=True):
        properties |= cluster_features.LABEL_PROPERTIES
    properties |= cluster_features.build_feature_properties(
        step for each in session.applications for attempt in each.attempts for step in attempt.steps
    )
    properties |= cluster_features.build_resource_type_properties(
        name for node in session.nodes for name, _ in decode_resource(node.resource).others
    )
    if scheduler_file:
        properties |= _read_scheduler_file(scheduler_file, directory)
    else:
        has_am_limit = f"{CAPACITY}.{_AM_LIMIT}" in user_properties
        labels = list_labels(session, include_added=True)
        properties |= _build_queue_properties(session.queues, labels, has_am_limit)
        if session.scheduler.counts_vcores:
            properties |= cluster_features.DOMINANT_RESOURCE_PROPERTIES
    properties |= user_properties
    return _build_preemption_properties(plan, str(properties.get(f"{RM}.scheduler.class"))) | properties


def list_labels(session: ClusterSession, include_added: bool = False) -> list[str]:
    """Return the node labels that existed at the start, and with `include_added` those that a call adds."""
    labels = {request.get("node_label_expression", "") for request in _iter_resource_requests(session)}
    labels |= {label for node in session.nodes for label in node.labels}
    added_labels = set()
    for step in (call.step for call in session.calls if call.step.may_have_succeeded):
        labels |= {
            label for entry in step.request.get("nodeToLabels", ()) for label in entry.get("nodeLabels", ())
        }
        if step.method == "addToClusterNodeLabels":
            added_labels |= {label.get("name", "") for label in step.request.get("nodeLabels", ())}
    return sorted(filter(LABEL.fullmatch, labels | added_labels if include_added else labels - added_labels))


def _iter_resource_requests(session: ClusterSession) -> Iterator[Fields]:
    """Yield the asks and submissions that the ResourceManager may have accepted."""
    for application in session.applications:
        if application.submission.step.may_have_succeeded:
            yield from (application.context, *application.context.get("am_container_resource_request", ()))
        for step in (step for attempt in application.attempts for step in attempt.steps):
            if step.may_have_succeeded:
                yield from step.request.get("ask", ())


def _build_limit_properties(plan: ClusterPlan) -> Properties:
    settings, nodes, speed = plan.session.scheduler, plan.session.nodes, plan.options.speed
    max_memory, max_vcores = (
        max((node.resource.get(name, 0) for node in nodes), default=0) for name in ("memory", "virtual_cores")
    )
    node_expiry_ms, container_expiry_ms = (
        seconds and round(1000 * max(seconds / speed, _MIN_EXPIRY))
        for seconds in (settings.node_expiry, settings.container_expiry)
    )
    interval = max((node.heartbeat_interval for node in nodes), default=0)
    values = {
        "yarn.scheduler.minimum-allocation-mb": settings.min_allocation_mb,
        "yarn.scheduler.maximum-allocation-mb": settings.max_allocation_mb or max_memory,
        "yarn.scheduler.maximum-allocation-vcores": settings.max_allocation_vcores or max_vcores,
        "yarn.cluster.max-application-priority": settings.max_priority,
        "yarn.nm.liveness-monitor.expiry-interval-ms": node_expiry_ms,
        f"{RM}.rm.container-allocation.expiry-interval-ms": container_expiry_ms,
        f"{RM}.nodemanagers.heartbeat-interval-ms": round(1000 * interval),
    }
    return {name: value for name, value in values.items() if value}


def _build_preemption_properties(plan: ClusterPlan, scheduler_class: str) -> Properties:
    if (wait := plan.session.scheduler.preemption_wait) is None:
        return {}
    wait_ms = round(1000 * wait / plan.options.speed)
    if scheduler_class.endswith(SCHEDULERS["fair"]):
        return {"yarn.scheduler.fair.preemption": True, "yarn.scheduler.fair.waitTimeBeforeKill": wait_ms}
    return {
        f"{RM}.scheduler.monitor.enable": True,
        f"{_PREEMPTION}.monitoring_interval": 1000,
        f"{_PREEMPTION}.max_wait_before_kill": wait_ms,
        f"{_PREEMPTION}.total_preemption_per_round": 1,
        f"{_PREEMPTION}.natural_termination_factor": 1,
    }


def _build_rack_properties(session: ClusterSession, directory: Path) -> Properties:
    hosts = assign_loopback_hosts(session.nodes)
    racks = {hosts[node.host]: node.rack for node in session.nodes if _RACK.fullmatch(node.rack or "")}
    if not racks:
        return {}
    (table := directory / "racks.txt").write_text("".join(f"{host} {rack}\n" for host, rack in racks.items()))
    return {
        "net.topology.node.switch.mapping.impl": "org.apache.hadoop.net.TableMapping",
        "net.topology.table.file.name": table,
    }


def _read_scheduler_file(path: Path, directory: Path) -> Properties:
    """Return the properties for a capacity-scheduler.xml, or for a Fair scheduler's allocations."""
    if (properties := read_capacity_properties(path)) is not None:
        return {f"{CAPACITY}.{_AM_LIMIT}": 0.1, **properties}  # Hadoop's default, not the lab's
    return {
        f"{RM}.scheduler.class": f"{_SCHEDULER_PACKAGE}.{SCHEDULERS['fair']}",
        "yarn.scheduler.fair.allocation.file": shutil.copyfile(path, directory / "allocations.xml"),
    }


def _build_queue_properties(queues: Sequence[Queue], labels: Sequence[str], has_am_limit: bool) -> Properties:
    """Return the Capacity scheduler's properties. `has_am_limit` means that -D sets the AM limit."""
    known = {queue.path: queue for queue in queues if _QUEUE_PATH.fullmatch(queue.path)}
    children: dict[str, dict[str, Queue]] = defaultdict(dict)  # by parent path, then by name
    for path in known or [get_queue_path(DEFAULT_QUEUE)]:
        while path != "root":
            parent, _, name = path.rpartition(".")
            children[parent][name], path = known.get(path, Queue(path)), parent
    properties: Properties = {
        f"{CAPACITY}.root.accessible-node-labels.{label}.capacity": 100 for label in labels
    }
    fractions = {"root": 1.0}  # of the cluster, by queue path
    for parent, siblings in sorted(children.items()):
        properties[f"{CAPACITY}.{parent}.queues"] = ",".join(siblings)
        for queue, capacity in zip(
            siblings.values(), _compute_capacities(list(siblings.values())), strict=True
        ):
            fractions[queue.path] = fractions[parent] * capacity / 100
            values = {
                "capacity": capacity,
                "maximum-capacity": queue.max_capacity and max(queue.max_capacity, capacity),
                "user-limit-factor": _compute_user_limit_factor(queue, fractions[queue.path]),
                _AM_LIMIT: queue.max_am_percent / 100 if queue.max_am_percent and not has_am_limit else None,
                **{f"accessible-node-labels.{label}.capacity": capacity for label in labels},
            }
            properties |= {
                f"{CAPACITY}.{queue.path}.{name}": value
                for name, value in values.items()
                if value is not None
            }
    return properties


def _compute_user_limit_factor(queue: Queue, cluster_fraction: float) -> float:
    """Return the factor that gives the recorded AM limit of a user, or else one that limits nothing."""
    if not (queue.max_user_am_percent and queue.max_am_percent and cluster_fraction > 0):
        return _UNLIMITED_USER_FACTOR
    return round(queue.max_user_am_percent / queue.max_am_percent / cluster_fraction, 6)


def _compute_capacities(siblings: Sequence[Queue]) -> list[float]:
    """Return percentages that sum to 100. Queues of unknown capacity share what the others leave."""
    known = [queue.capacity for queue in siblings if queue.capacity is not None]
    share = max(100 - sum(known), 1) / max(len(siblings) - len(known), 1)
    weights = [share if queue.capacity is None else max(queue.capacity, 0.001) for queue in siblings]
    percentages = [round(100 * weight / sum(weights), 4) for weight in weights]
    return [round(100 - sum(percentages[1:]), 4), *percentages[1:]]
