"""Decides when the flight recorder saves an incident."""

from collections.abc import Callable, Collection, Hashable

from yarnsniff.analyze.rules.errors import is_normal_error
from yarnsniff.dissect import CallFilter, CallOrNotice, Notice, NoticeKind
from yarnsniff.dissect.call import CAPTURE_ENDED
from yarnsniff.live.monitor import MonitorUpdate
from yarnsniff.live.recorder import FlightRecorder


class RecorderObserver:
    """Feeds each update to the recorder, and triggers a save for the results that `triggers` selects."""

    def __init__(
        self,
        recorder: FlightRecorder,
        triggers: Collection[str],
        slow_threshold: float,
        match_normal_errors: bool = True,
    ) -> None:
        self._recorder = recorder
        predicates: dict[str, Callable[[CallOrNotice], bool]] = {
            "error": _is_failure,
            "slow": CallFilter(slower_than=slow_threshold),
            "match": lambda result: (
                match_normal_errors or isinstance(result, Notice) or not is_normal_error(result)
            ),
        }
        self._predicates = {kind: predicate for kind, predicate in predicates.items() if kind in triggers}
        self._triggers_on_findings = "finding" in triggers
        self._is_save_requested = False

    def request_save(self) -> None:
        """Save at the next update. This can be called from a signal handler."""
        self._is_save_requested = True

    def __call__(self, update: MonitorUpdate) -> None:
        self._recorder.feed(update.batch, update.results)
        if self._is_save_requested:
            self._is_save_requested = False
            self._recorder.trigger("request", "requested by SIGUSR1", update.batch.current_time)
        for finding in update.findings if self._triggers_on_findings else ():
            self._recorder.trigger(
                finding.finding_type.name,
                finding.example.summary,
                finding.first_time,
                finding.finding_type.name,
            )
        results = [
            result for result in (*update.selected_results, *update.overdue_calls) if not _is_routine(result)
        ]
        for kind, predicate in self._predicates.items():
            first_results: dict[Hashable, CallOrNotice] = {}
            for result in filter(predicate, results):
                first_results.setdefault((kind, _get_cause(result)), result)
            for cause, result in first_results.items():
                self._recorder.trigger(kind, _describe_result(result), result.time, cause)


def _is_routine(result: CallOrNotice) -> bool:
    """Return True for refused or encrypted connections, and calls that the end of the capture cut off."""
    if isinstance(result, Notice):
        return result.kind in (NoticeKind.REFUSED, NoticeKind.ENCRYPTED)
    return result.problem == CAPTURE_ENDED


def _is_failure(result: CallOrNotice) -> bool:
    return isinstance(result, Notice) or (result.status in ("ERROR", "FATAL") and not is_normal_error(result))


def _get_cause(result: CallOrNotice) -> Hashable:
    """Return the key that repeats of one failure share."""
    return result.kind if isinstance(result, Notice) else result.method, result.exception


def _describe_result(result: CallOrNotice) -> str:
    addresses = f"from {result.client} to {result.server}"
    if isinstance(result, Notice):
        return f"{result.kind} {addresses}"
    outcome = result.exception or result.status
    return f"{result.method or 'a call'} {addresses}: {outcome} after {result.waited:.3f}s"
