"""Metrics of the cluster's state: findings, container exits, and pending requests by queue."""

from collections import Counter
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Gauge, Histogram
from prometheus_client import Counter as CounterMetric

from yarnsniff.analyze.diagnosis import Diagnosis
from yarnsniff.analyze.event_reader import get_position
from yarnsniff.analyze.findings import Finding
from yarnsniff.analyze.rules.rule import on
from yarnsniff.dissect import Call
from yarnsniff.live.metrics.labels import BoundedLabel
from yarnsniff.live.monitor import MonitorUpdate
from yarnsniff.lru_dict import LruDict
from yarnsniff.yarn.events import Allocation, AmFinished, ContainerStatusReported
from yarnsniff.yarn.exit_status import ContainerExitStatus, SignalExitStatus

MAX_QUEUE_COUNT = 200
AM_IDLE_TIMEOUT = 60.0  # seconds without a heartbeat, after which an attempt's requests no longer count
_REFRESH_INTERVAL = 0.5
_WAIT_BUCKETS = (1, 2.5, 5, 15, 60, 300, 900, 3600)
_EXIT_KINDS = {status.value: status.name.lower() for status in (*ContainerExitStatus, *SignalExitStatus)}


class _PendingRequests(NamedTuple):
    queue: str
    container_count: int
    oldest_request_time: float
    heartbeat_time: float


class ClusterMetrics:
    """Reads the state and the findings of `diagnosis`, which must be updated before this observer runs."""

    def __init__(self, registry: CollectorRegistry, diagnosis: Diagnosis) -> None:
        finding_labels = ["finding", "severity"]
        self._findings = CounterMetric(
            "yarnsniff_findings", "Occurrences of each finding.", finding_labels, registry=registry
        )
        self._finding_times = Gauge(
            "yarnsniff_last_finding_timestamp_seconds",
            "When each finding was last reported.",
            finding_labels,
            registry=registry,
        )
        self._exits = CounterMetric(
            "yarnsniff_container_exits", "Completed containers.", ["kind"], registry=registry
        )
        self._pending_containers = Gauge(
            "yarnsniff_pending_containers", "Containers that AMs wait for.", ["queue"], registry=registry
        )
        self._oldest_requests = Gauge(
            "yarnsniff_oldest_pending_request_age_seconds",
            "Age of the oldest request that is not satisfied.",
            ["queue"],
            registry=registry,
        )
        self._wait_times = Histogram(
            "yarnsniff_container_wait_seconds",
            "Time from a container's request to its grant.",
            ["queue"],
            registry=registry,
            buckets=_WAIT_BUCKETS,
        )
        self._diagnosis, self._state = diagnosis, diagnosis.state
        self._queues = BoundedLabel(MAX_QUEUE_COUNT)
        self._published_queues: set[str] = set()
        self._pending = LruDict[str, _PendingRequests]()  # by attempt key
        self._published_counts: dict[Finding, int] = {}
        self._refresh_time = 0.0
        diagnosis.register_handlers(self)

    def __call__(self, update: MonitorUpdate) -> None:
        now = update.batch.current_time
        if update.findings or update.is_last or abs(now - self._refresh_time) >= _REFRESH_INTERVAL:
            self._refresh_time = now
            self._publish_findings(now)
            self._publish_pending_requests(now)

    @on(ContainerStatusReported)
    def on_container_status(self, event: ContainerStatusReported, call: Call) -> None:
        """Count a container's first exit, since its node and its AM both report it."""
        status, container_exit = event.status.exit_status, self._state.get_exit(event.container_id)
        if status is not None and container_exit and container_exit.position == get_position(call):
            self._exits.labels(_EXIT_KINDS.get(status, "failed")).inc()

    @on(Allocation)
    def on_allocation(self, event: Allocation, call: Call) -> None:
        attempt = self._state.get_attempt(event.attempt_key)
        application = self._state.applications.get(call.application or "")
        queue = self._queues.admit(application.queue if application else None)
        self._published_queues.add(queue)
        for grant in (
            attempt.last_allocation.grants.values() if event.response and attempt.last_allocation else ()
        ):
            if grant.request_position:
                self._wait_times.labels(queue).observe(call.time - grant.request_position.timestamp)
        if pending := attempt.list_pending_requests():
            container_count = sum(request.pending_count for request in pending)
            oldest_time = min(request.position.timestamp for request in pending)
            self._pending.put(
                event.attempt_key, _PendingRequests(queue, container_count, oldest_time, call.time)
            )
        else:
            self._pending.pop(event.attempt_key, None)

    @on(AmFinished)
    def on_am_finished(self, event: AmFinished, call: Call) -> None:
        self._pending.pop(event.attempt_key, None)

    def _publish_findings(self, now: float) -> None:
        """Add each finding's new occurrences, also of those that the diagnosis has evicted since."""
        counts = {finding: finding.count for finding in self._diagnosis.get_findings()}
        for finding in counts.keys() | self._published_counts.keys():
            if (new_count := finding.count - self._published_counts.get(finding, 0)) > 0:
                labels = finding.finding_type.name, finding.finding_type.severity.name.lower()
                self._findings.labels(*labels).inc(new_count)
                self._finding_times.labels(*labels).set(now)
        self._published_counts = counts

    def _publish_pending_requests(self, now: float) -> None:
        container_counts, ages = Counter[str](), dict.fromkeys(self._published_queues, 0.0)
        for attempt_key, pending in list(self._pending.items()):
            if now - pending.heartbeat_time > AM_IDLE_TIMEOUT:
                del self._pending[attempt_key]
            else:
                container_counts[pending.queue] += pending.container_count
                ages[pending.queue] = max(ages[pending.queue], now - pending.oldest_request_time)
        for queue, age in ages.items():
            self._pending_containers.labels(queue).set(container_counts[queue])
            self._oldest_requests.labels(queue).set(age)
