"""Decides whether a query saw the same state of an idle cluster in the recording and in a run."""

import math
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from yarnsniff.replay.cluster.allowlist import EFFECTS_BY_METHOD, CallEffect
from yarnsniff.replay.cluster.differences import ComparisonContext
from yarnsniff.replay.cluster.model import NodeChangeKind
from yarnsniff.replay.cluster.outcome import ClusterOutcome
from yarnsniff.replay.cluster.planning import ClusterPlan

_QUERY_DURATION = 0.2  # seconds after a query in which a later event may still overtake it


class IdlePeriods:
    """Holds the times of all events that change the RM's state. Each list is built on first use."""

    def __init__(self, context: ComparisonContext) -> None:
        self._context, self._plan = context, context.plan

    def is_idle(self, at: float, send_times: Sequence[float]) -> bool:
        """Return True if both sides had settled after the same events, for the query recorded at `at`.

        `send_times` has the time of the query on each outcome's clock.
        """
        window, speed = self._context.scheduling_time, self._plan.options.speed
        if at > self._first_silence_time or math.isinf(speed):
            return False
        if _count_settled_events(self._timeline_times, at, window, max(speed, 1)) is None:
            return False
        left, right = (
            _count_settled_events(times, send_time, window)
            for times, send_time in zip(self._am_times, send_times, strict=True)
        )
        return left is not None and left == right

    @cached_property
    def _first_silence_time(self) -> float:
        """The moment at which a silent node expires differs in every run."""
        changes = (change for node in self._plan.session.nodes for change in node.changes)
        return min((each.at for each in changes if each.kind is NodeChangeKind.SILENT), default=math.inf)

    @cached_property
    def _timeline_times(self) -> Sequence[float]:
        return _sort_times(_iter_timeline_times(self._plan))

    @cached_property
    def _am_times(self) -> list[Sequence[float]]:
        window = self._context.scheduling_time
        return [_sort_times(_iter_am_times(outcome, window)) for outcome in self._context.outcomes]


def _sort_times(times: Iterable[float]) -> Sequence[float]:
    return array("d", sorted(times))


def _count_settled_events(times: Sequence[float], at: float, window: float, speed: float = 1) -> int | None:
    """Return the number of `times` before `at`, or None if one is so close that it may race with a query."""
    count = bisect_left(times, at - window * speed)
    return count if count == bisect_right(times, at + _QUERY_DURATION * speed) else None


def _iter_timeline_times(plan: ClusterPlan) -> Iterator[float]:
    """Yield the recorded times of the events that a run sends on the same schedule as its queries."""
    for call in plan.calls:
        if EFFECTS_BY_METHOD[call.step.method] is not CallEffect.NONE:
            yield call.step.at
    yield from (change.at for node in plan.session.nodes for change in node.changes)
    for application in plan.session.applications:
        yield from (run.ended for run in application.containers if run.ended is not None)


def _iter_am_times(outcome: ClusterOutcome, window: float) -> Iterator[float]:
    """Yield the times of the events that AMs cause or receive. A received one may be `window` older."""
    for application in outcome.applications.values():
        yield from (time - age for time in application.am_event_times for age in (0, window))
        for attempt in application.attempts.values():
            state = attempt.outcome.state
            attempt_state = state.get_attempt()
            sent = [attempt_state.registered, attempt_state.finished]
            sent += (request.position for request in attempt_state.requests.values())
            for history in state.containers.values():
                sent.append(history.released)
                for event in filter(None, (history.grant, history.exit, *history.updates)):
                    yield from (event.position.timestamp, event.position.timestamp - window)
            yield from (position.timestamp for position in sent if position)
