"""The page's timelines: each application's states, pending requests and containers over time."""

from dataclasses import dataclass, field
from typing import Any

import orjson

from yarnsniff.analyze.diagnosis import Diagnosis
from yarnsniff.analyze.event_reader import get_position
from yarnsniff.analyze.formatting import summarize_diagnostics
from yarnsniff.analyze.rules.containers import is_failed_exit
from yarnsniff.analyze.rules.rule import on
from yarnsniff.analyze.timeline import PHASE_LABELS, AttemptTimeline, compute_timelines, format_span
from yarnsniff.dissect import Call
from yarnsniff.yarn import events
from yarnsniff.yarn.applications import get_reported_state
from yarnsniff.yarn.containers import ContainerHistory
from yarnsniff.yarn.ids import get_application_id
from yarnsniff.yarn.state import ClusterState, Retention

MAX_APPLICATION_COUNT = 5_000
MAX_CONTAINER_COUNT = 200_000
MAX_POINT_COUNT = 5_000  # for each series of one application

_MARKER_LABELS: dict[type[events.Event], str] = {
    events.KillRequested: "kill requested",
    events.AmRegistered: "AM registered",
    events.AmFinished: "AM finished",
}


@dataclass(slots=True)
class ApplicationTimeline:
    """What the page draws of one application, besides its state."""

    first_time: float
    last_time: float
    markers: list[tuple[float, str]] = field(default_factory=list)
    pending_counts: list[tuple[float, int]] = field(default_factory=list)


def _append_change[Value](series: list[tuple[float, Value]], time: float, value: Value) -> None:
    """Append `value` if it differs from the last value of `series`, up to MAX_POINT_COUNT points."""
    if (series[-1][1] != value if series else value) and len(series) < MAX_POINT_COUNT:
        series.append((time, value))


class TimelineBuilder:
    """Builds the timelines from its own `ClusterState`, which receives only the selected events.

    Phases and pending counts are read from the state of `diagnosis`, so a filter does not change them.
    """

    def __init__(self, diagnosis: Diagnosis) -> None:
        self._is_selected = diagnosis.matches_filter
        self._unfiltered_state = diagnosis.state
        self._state = ClusterState(Retention(MAX_CONTAINER_COUNT, max_diagnostics_length=20_000))
        self._has_omitted_applications = False
        self.applications: dict[str, ApplicationTimeline] = {}

    @property
    def is_truncated(self) -> bool:
        return self._has_omitted_applications or self._state.containers.evicted_count > 0

    @on(events.ApplicationSubmitted, events.KillRequested)
    def on_client_call(self, event: events.ApplicationSubmitted | events.KillRequested, call: Call) -> None:
        self._apply_event(event, call, event.application_id)

    @on(events.ApplicationReported)
    def on_application_reported(self, event: events.ApplicationReported, call: Call) -> None:
        report = event.report
        application = self._state.applications.get(report.application_id)
        # A query about an application that has ended does not extend its timeline.
        if not report.has_ended or (
            application.state != get_reported_state(report) if application else not event.is_listed
        ):
            self._apply_event(event, call, report.application_id)

    @on(events.AmRegistered, events.AmFinished)
    def on_am_call(self, event: events.AttemptEvent, call: Call) -> None:
        self._apply_event(event, call, call.application)

    @on(events.Allocation)
    def on_allocation(self, event: events.Allocation, call: Call) -> None:
        application_id = call.application
        application = self._state.applications.get(application_id or "")
        has_grants = event.response and event.response.allocated_containers
        if has_grants or event.request.released_ids or not (application and application.state):
            timeline = self._apply_event(event, call, application_id)
        else:  # most heartbeats change no container
            timeline = self._extend_timeline(call, application_id)
        if timeline:
            pending = self._unfiltered_state.attempts[event.attempt_key].list_pending_requests()
            _append_change(
                timeline.pending_counts, call.time, sum(request.pending_count for request in pending)
            )

    @on(events.ContainerCall, events.ContainerStatusReported, events.LocalizerHeartbeat)
    def on_container_event(self, event: events.ContainerEvent, call: Call) -> None:
        self._apply_event(event, call, get_application_id(event.container_id))

    def to_records(self) -> list[dict[str, Any]]:
        """Return one record for each application, as `timelines.js` reads them."""
        containers: dict[str | None, list[ContainerHistory]] = {}
        for container in sorted(self._state.containers.values(), key=lambda history: history.first_seen):
            if container.exists or container.released or container.first_running:
                containers.setdefault(get_application_id(container.id), []).append(container)
        attempts: dict[str, list[dict[str, Any]]] = {}
        for attempt in compute_timelines(self._unfiltered_state):
            if any(attempt.phases.values()):
                attempts.setdefault(attempt.application.id, []).append(_build_attempt_record(attempt))
        records = []
        for application_id, timeline in self.applications.items():
            application = self._state.get_application(application_id)
            attributes = self._unfiltered_state.applications.get(application_id) or application
            records.append(
                {
                    "id": application_id,
                    "first_time": timeline.first_time,
                    "last_time": timeline.last_time,
                    "name": attributes.name,
                    "user": attributes.user,
                    "queue": attributes.queue,
                    "states": [(position.timestamp, state) for position, state in application.transitions],
                    "attempts": attempts.get(application_id, []),
                    "markers": timeline.markers,
                    "pending_counts": timeline.pending_counts,
                    "containers": _encode_containers(containers.get(application_id, [])),
                }
            )
        return records

    def _apply_event(
        self, event: events.Event, call: Call, application_id: str | None
    ) -> ApplicationTimeline | None:
        """Apply `event` if its application has a timeline, and return that timeline."""
        if timeline := self._extend_timeline(call, application_id):
            self._state.apply_events([event], get_position(call))
            if label := _MARKER_LABELS.get(type(event)):
                _append_change(timeline.markers, call.time, label)
        return timeline

    def _extend_timeline(self, call: Call, application_id: str | None) -> ApplicationTimeline | None:
        """Return the application's timeline extended to `call`, or None if it is filtered out or omitted."""
        if not application_id or not self._is_selected(call, application_id):
            return None
        if application_id not in self.applications:
            if len(self.applications) >= MAX_APPLICATION_COUNT:
                self._has_omitted_applications = True
                return None
            self.applications[application_id] = ApplicationTimeline(call.time, call.time)
        timeline = self.applications[application_id]
        timeline.last_time = max(timeline.last_time, call.time)
        return timeline


def _build_attempt_record(attempt: AttemptTimeline) -> dict[str, Any]:
    """Return the id of `attempt`, and the phases that the capture shows."""
    phases = [
        {"name": name, "label": PHASE_LABELS[name], "duration": format_span(span), **span._asdict()}
        for name, span in attempt.phases.items()
        if span
    ]
    return {"id": attempt.attempt_id, "phases": phases}


def _encode_containers(containers: list[ContainerHistory]) -> orjson.Fragment:
    """Return the records of `containers` by id as JSON, which takes a fraction of the memory of dicts."""
    return orjson.Fragment(orjson.dumps({each.id: _build_container_record(each) for each in containers}))


def _build_container_record(container: ContainerHistory) -> dict[str, Any]:
    """Return the timestamps and the result of `container`. A failed exit takes precedence over others."""
    failure = next(
        (
            exit_report
            for exit_report in container.exits
            if is_failed_exit(exit_report.status, exit_report.diagnostics)
        ),
        None,
    )
    shown_exit, localization = failure or container.exit, container.localization
    positions = {
        "granted": container.grant.position if container.grant else None,
        "started": container.started,
        "localization_start": localization.first_download,
        "localization_end": localization.last_download,
        "running": container.first_running,
        "released": container.released,
        "exited": container.exit.position if container.exit else None,
    }
    return {
        "id": container.id,
        "node": container.node_id,
        "resource": str(container.grant.resource) if container.grant else None,
        **{name: position and position.timestamp for name, position in positions.items()},
        "is_localization_incomplete": localization.is_incomplete,
        "exit_status": shown_exit and shown_exit.status,
        "failed": failure is not None,
        "diagnostics": summarize_diagnostics(shown_exit.diagnostics) if shown_exit else "",
    }
