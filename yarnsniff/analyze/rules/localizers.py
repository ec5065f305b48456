"""The rule for localizers that make no progress."""

from yarnsniff.analyze.findings import FindingType, Occurrence, Severity
from yarnsniff.analyze.formatting import format_duration
from yarnsniff.analyze.rules.rule import PendingEntry, PendingTracker, Rule, on
from yarnsniff.analyze.stats import get_host
from yarnsniff.dissect import Call
from yarnsniff.yarn.events import ContainerCall, ContainerStatusReported, LocalizerHeartbeat
from yarnsniff.yarn.protocols import Method

LOCALIZATION_STALLED = FindingType(
    "localization-stalled",
    Severity.ERROR,
    "Localization stalled",
    "Check the file's size, read it from that node as the user, and take the localizer's jstack.",
    is_wait=True,
)

STALL_TIMEOUT = 20.0
STOPPED_IDLE_TIMEOUT = 4.0  # for an idle localizer whose container was then stopped


class StalledLocalizerRule(Rule):
    """Reports a localizer that fetches one file for too long, or stays alive with nothing to fetch."""

    def initialize(self) -> None:
        self._pending = PendingTracker[tuple[str, str | None]](self, self._evaluate_entry)
        self._last_stopped_id: str | None = None

    @on(LocalizerHeartbeat)
    def on_localizer_heartbeat(self, event: LocalizerHeartbeat, call: Call) -> None:
        pending_file = next(
            (fetch.resource.file for fetch in event.fetches if fetch.status == "FETCH_PENDING"), None
        )
        detail, entry = (event.container_id, pending_file), self._pending.entries.get(event.container_id)
        is_idle = event.action == "LIVE" and not (event.assigned_resources or call.connection.gap_count)
        if entry and entry.detail != detail:
            self._pending.discard(event.container_id)
        if pending_file or is_idle:
            self._pending.update(event.container_id, call, detail)
        else:
            self._pending.discard(event.container_id)

    @on(ContainerStatusReported)
    def on_container_status(self, event: ContainerStatusReported, call: Call) -> None:
        if event.status.exit_status == 0:
            self._pending.discard(event.container_id)

    @on(ContainerCall)
    def on_container_call(self, event: ContainerCall, call: Call) -> None:
        if event.method == Method.STOP_CONTAINERS and call.status == "SUCCESS":
            self._last_stopped_id = event.container_id
            self._pending.mark_failed(event.container_id)

    def _evaluate_entry(self, entry: PendingEntry[tuple[str, str | None]]) -> Occurrence | None:
        """Return an occurrence if `entry` has timed out. Its file is None for an idle localizer."""
        container, url = entry.detail
        if entry.duration < (
            STOPPED_IDLE_TIMEOUT if container == self._last_stopped_id and not url else STALL_TIMEOUT
        ):
            return None
        location = f"{container} on {get_host(entry.last_call.server)}"
        if url:
            finding_type = LOCALIZATION_STALLED
            summary = (
                f"{location} was still fetching {url}"
                f" after {format_duration(entry.duration)} (FETCH_PENDING)."
            )
        else:
            advice = (
                "It waits for another download, or the node dropped a resource: read the NodeManager's log."
            )
            finding_type = LOCALIZATION_STALLED.with_advice(advice)
            summary = (
                f"The localizer of {location} waited {format_duration(entry.duration)} with nothing to fetch."
            )
        return Occurrence(
            finding_type, summary, entry.evidence, deduplication_key=container, container=container
        )
