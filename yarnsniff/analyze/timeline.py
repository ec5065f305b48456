"""Computes where each application attempt spent its time, from a `ClusterState`."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

from yarnsniff.analyze.formatting import format_duration
from yarnsniff.analyze.percentiles import PERCENTILES, compute_percentile
from yarnsniff.yarn import ids
from yarnsniff.yarn.applications import ApplicationState
from yarnsniff.yarn.attempts import AttemptState
from yarnsniff.yarn.containers import ContainerHistory
from yarnsniff.yarn.exit_status import ContainerExitStatus
from yarnsniff.yarn.position import Position
from yarnsniff.yarn.state import ClusterState

PHASE_LABELS = {
    "am_scheduling": "AM scheduling",
    "am_localization": "AM localization",
    "am_startup": "AM startup",
    "first_container_wait": "first container wait",
    "running": "running",
}
PHASE_NAMES = tuple(PHASE_LABELS)
GROUP_KEYS = ("queue", "user", "node", "type")


class Span(NamedTuple):
    """An interval in epoch seconds. Without `is_complete`, it lasted at least until `end`."""

    start: float
    end: float
    is_complete: bool

    @property
    def seconds(self) -> float:
        return round(max(self.end - self.start, 0.0), 3)


class ContainerTimeline(NamedTuple):
    """The spans of one container. One that the capture does not show is None."""

    history: ContainerHistory
    is_am: bool
    wait: Span | None
    localization: Span | None
    run_time: Span | None

    @property
    def exit_status(self) -> int | None:
        """None if no exit was reported, or if it had only the default status, as all have in Avro."""
        report = self.history.exit
        if report is None or (report.status == ContainerExitStatus.INVALID and not report.diagnostics):
            return None
        return report.status

    def to_dict(self) -> dict[str, Any]:
        history = self.history
        return {
            "container": history.id,
            "is_am": self.is_am,
            "node": history.node_id or None,
            "wait": get_duration(self.wait),
            "localization": get_duration(self.localization),
            "run_time": get_duration(self.run_time),
            "exit_status": self.exit_status,
        }


@dataclass(frozen=True, slots=True)
class AttemptTimeline:
    application: ApplicationState
    attempt_id: str | None  # None if no call shows it
    start: Position  # the first call about it
    end: Position | None
    node_id: str | None  # of the AM
    phases: dict[str, Span | None]  # by PHASE_NAMES
    containers: list[ContainerTimeline]

    def get_attributes(self) -> dict[str, str | None]:
        """Return the values of GROUP_KEYS."""
        application = self.application
        values = (application.queue, application.user, self.node_id, application.type)
        return {key: value or None for key, value in zip(GROUP_KEYS, values, strict=True)}

    def to_dict(self) -> dict[str, Any]:
        """Return the record that `timeline --json` prints."""
        return {
            "application": self.application.id,
            "attempt": self.attempt_id,
            "name": self.application.name or None,
            **self.get_attributes(),
            "start_time": self.start.timestamp,
            "phases": {name: get_duration(span) for name, span in self.phases.items()},
            "unfinished_phases": {
                name: span.seconds for name, span in self.phases.items() if span and not span.is_complete
            },
            "containers": [container.to_dict() for container in self.containers],
        }


@dataclass(slots=True)
class _AttemptHistory:
    attempt: AttemptState = field(default_factory=AttemptState)
    containers: list[ContainerHistory] = field(default_factory=list)  # in the order of their first calls


def get_duration(span: Span | None) -> float | None:
    """Return the seconds of `span`, or None unless the capture shows both of its ends."""
    return span.seconds if span and span.is_complete else None


def format_span(span: Span | None) -> str:
    """Return the duration of `span`, as a lower bound if it is incomplete."""
    if span is None:
        return "-"
    return ("" if span.is_complete else "> ") + format_duration(span.seconds)


def compute_timelines(state: ClusterState) -> list[AttemptTimeline]:
    """Return the timeline of each attempt in `state`, by application and then by attempt."""
    histories = _group_by_attempt(state)
    timelines = []
    for application_id, attempts in sorted(histories.items()):
        application = state.applications.get(application_id) or ApplicationState(application_id)
        ready, previous_number = application.submitted, 0
        attempt_ids = sorted(attempts, key=str) or [None]
        for attempt_id in attempt_ids:
            number = int(attempt_id.rpartition("_")[2]) if attempt_id else 1
            timeline = _compute_timeline(
                state,
                application,
                attempt_id,
                attempts[attempt_id],
                ready if number == previous_number + 1 else None,
                is_last=attempt_id == attempt_ids[-1],
            )
            ready, previous_number = timeline.end, number
            timelines.append(timeline)
    return timelines


def compute_phase_percentiles(
    timelines: Iterable[AttemptTimeline], group_by: Sequence[str]
) -> list[dict[str, Any]]:
    """Return the records of `timeline --by`, for the GROUP_KEYS in `group_by`, the largest group first."""
    groups: defaultdict[tuple[str | None, ...], list[AttemptTimeline]] = defaultdict(list)
    for timeline in timelines:
        attributes = timeline.get_attributes()
        groups[tuple(attributes[key] for key in group_by)].append(timeline)
    return [
        {
            **dict(zip(group_by, key, strict=True)),
            "attempts": len(members),
            "phases": {name: _summarize_spans(each.phases[name] for each in members) for name in PHASE_NAMES},
        }
        for key, members in sorted(groups.items(), key=lambda item: (-len(item[1]), str(item[0])))
    ]


def _summarize_spans(spans: Iterable[Span | None]) -> dict[str, float | None]:
    durations = sorted(span.seconds for span in spans if span and span.is_complete)
    return {"count": len(durations)} | {
        name: compute_percentile(durations, percent) if durations else None
        for name, percent in PERCENTILES.items()
    }


def _group_by_attempt(state: ClusterState) -> dict[str, defaultdict[str | None, _AttemptHistory]]:
    """Return what `state` has on each attempt, by application id and attempt id."""
    histories: defaultdict[str, defaultdict[str | None, _AttemptHistory]]
    histories = defaultdict(lambda: defaultdict(_AttemptHistory))
    for application in state.applications.values():
        if application.submitted:
            histories[application.id] = defaultdict(_AttemptHistory)
    for container in sorted(state.containers.values(), key=lambda each: each.first_seen):
        if (container.exists or container.first_running) and (key := ids.get_application_id(container.id)):
            histories[key][ids.get_attempt_id(container.id)].containers.append(container)
    # Sorted so that attempt ids precede application ids, which are the keys of AMs without a known attempt.
    for attempt_key, attempt in sorted(state.attempts.items()):
        if attempt.first_seen and (key := ids.get_application_id(attempt_key)):
            attempts = histories[key]
            history = attempts[attempt_key if attempt_key != key else _find_attempt_id(attempt, attempts)]
            if history.attempt.first_seen is None:
                history.attempt = attempt
    return histories


def _find_attempt_id(attempt: AttemptState, histories: dict[str | None, _AttemptHistory]) -> str | None:
    """Return the last of `histories` whose containers precede the calls of `attempt`, otherwise the first."""
    until = attempt.first_grant.position if attempt.first_grant else attempt.first_seen
    assert until
    earlier_ids = [
        attempt_id
        for attempt_id, history in histories.items()
        if history.containers and history.containers[0].first_seen <= until
    ]
    return max(earlier_ids, key=str) if earlier_ids else min(histories, key=str, default=None)


def _compute_timeline(
    state: ClusterState,
    application: ApplicationState,
    attempt_id: str | None,
    history: _AttemptHistory,
    ready: Position | None,
    is_last: bool,
) -> AttemptTimeline:
    """`ready` is when the attempt could first be scheduled: the submission, or the previous attempt's end."""
    attempt, containers = history.attempt, history.containers
    am = _find_am_container(attempt, containers)
    registered = attempt.registered
    if registered and any(each is not am and each.first_seen < registered for each in containers):
        registered = None  # it registered again after a failover
    end = _get_first(
        attempt.finished, application.kill_requested if is_last else None, am.ended if am else None
    )
    phases: dict[str, Span | None] = dict.fromkeys(PHASE_NAMES)
    if am:
        phases["am_scheduling"] = _make_span(ready, am.start_requested)
        phases["am_localization"] = _compute_localization(state, am)
        if am.launched and (registered or not attempt.first_seen):
            launched = _get_first(am.launched, registered)
            phases["am_startup"] = _make_span(launched, registered, end or _get_last_report(state, am))
    elif not (attempt.first_seen or containers):
        phases["am_scheduling"] = _make_span(ready, None, application.last_unscheduled)
    if registered:
        phases["first_container_wait"], phases["running"] = _compute_registered_phases(attempt, end)
    start = _get_first(ready, attempt.first_seen, containers[0].first_seen if containers else None)
    assert start
    return AttemptTimeline(
        application,
        attempt_id,
        start,
        end,
        am.node_id if am else None,
        phases,
        [
            _compute_container_timeline(state, each, each is am)
            for each in sorted(containers, key=attrgetter("id"))
        ],
    )


def _compute_registered_phases(
    attempt: AttemptState, end: Position | None
) -> tuple[Span | None, Span | None]:
    """Return the wait for the first container, and the span from that grant to `end`."""
    grant, last_seen = attempt.first_grant, end or attempt.last_heartbeat
    if grant and not grant.request_position:  # a missed response may have carried an earlier grant
        return None, None
    if grant:
        return _make_span(attempt.first_request, grant.position), _make_span(grant.position, end, last_seen)
    if attempt.first_request:
        return _make_span(attempt.first_request, None, last_seen), None
    return None, _make_span(attempt.registered, end, last_seen)


def _find_am_container(attempt: AttemptState, containers: list[ContainerHistory]) -> ContainerHistory | None:
    """Return the container that was not granted to the AM, and has number 1 or started before it registered.

    The scheduler skips numbers when it reserves a node.
    """
    candidates = [each for each in containers if each.grant is None]
    if first := next((each for each in candidates if each.id.endswith("_000001")), None):
        return first
    registered = attempt.registered
    return next(
        (each for each in candidates if each.started and registered and each.started < registered), None
    )


def _compute_container_timeline(
    state: ClusterState, history: ContainerHistory, is_am: bool
) -> ContainerTimeline:
    grant = history.grant
    return ContainerTimeline(
        history,
        is_am,
        _make_span(grant.request_position, grant.position) if grant else None,
        _compute_localization(state, history),
        _make_span(history.launched, history.ended, _get_last_report(state, history)),
    )


def _compute_localization(state: ClusterState, container: ContainerHistory) -> Span | None:
    """Return the span from the start to the launch, if a localizer or a node heartbeat shows any of it."""
    last_download = container.localization.last_download
    if not (last_download or container.last_scheduled):
        return None
    last_seen = container.localization.failure or container.ended
    if last_seen is None:
        last_seen = _get_last_report(state, container) if container.last_scheduled else last_download
    return _make_span(container.start_requested, container.launched, last_seen)


def _get_last_report(state: ClusterState, container: ContainerHistory) -> Position:
    """Return the last call that shows `container` alive. Heartbeats that repeat its status are not events."""
    node = state.nodes.get(container.node_id or "") if container.first_running else None
    return (
        max(container.last_seen, node.last_heartbeat) if node and node.last_heartbeat else container.last_seen
    )


def _make_span(
    start: Position | None, end: Position | None, last_seen: Position | None = None
) -> Span | None:
    """Return the span from `start` to `end` or, without `end`, an incomplete one to `last_seen`."""
    last = end or last_seen
    return Span(start.timestamp, last.timestamp, end is not None) if start and last else None


def _get_first(*positions: Position | None) -> Position | None:
    return min(filter(None, positions), default=None)
