"""The main loop of `live`: turns each batch of packets into an update for its observers."""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from yarnsniff.analyze.diagnosis import Diagnosis
from yarnsniff.analyze.findings import Finding
from yarnsniff.capture import Batch
from yarnsniff.dissect import Call, CallFilter, CallOrNotice, Dissector

if TYPE_CHECKING:
    from yarnsniff.capture.live import LiveCapture

_OVERDUE_CHECK_INTERVAL = 1.0
_DROP_WARNING_INTERVAL = 60.0
_FINDING_RETENTION = 600.0  # after which a repeat of a finding is reported again


@dataclass(slots=True)
class MonitorUpdate:
    """The results of one batch of packets."""

    batch: Batch
    results: list[CallOrNotice]
    selected_results: list[CallOrNotice]
    overdue_calls: list[Call]  # snapshots of the selected calls that became overdue
    overdue_count: int  # including those of earlier updates
    drop_count: int  # since the start
    is_last: bool
    findings: list[Finding] = field(default_factory=list)  # new ones, set by the diagnosis observer


MonitorObserver = Callable[[MonitorUpdate], None]


class LiveMonitor:
    """Dissects an interface's packets, and tracks the calls that wait longer than `overdue_after` seconds."""

    def __init__(
        self,
        source: LiveCapture,
        dissector: Dissector,
        call_filter: CallFilter,
        overdue_after: float,
        max_call_count: int | None,
        log: Callable[[str], None],
    ) -> None:
        self._source, self._dissector, self._call_filter = source, dissector, call_filter
        self._overdue_after, self._max_call_count = overdue_after, max_call_count
        self._log = log
        self._overdue_calls: set[Call] = set()
        self._last_check_time = self._last_warning_time = 0.0
        self._reported_drop_count = 0
        self.selected_count = 0

    def iter_updates(self) -> Iterator[MonitorUpdate]:
        batch = Batch([], 0.0, 0)
        for batch in self._source:
            yield (update := self._build_update(batch, self._dissector.feed(batch)))
            if update.is_last:
                return
            self._warn_of_drops(batch.current_time)
        yield self._build_update(
            Batch([], batch.current_time, batch.last_packet_number), self._dissector.finish(), is_last=True
        )

    def _build_update(
        self, batch: Batch, results: list[CallOrNotice], is_last: bool = False
    ) -> MonitorUpdate:
        selected = list(filter(self._call_filter, results)) if self._call_filter else results
        call_indexes = [index for index, result in enumerate(selected) if type(result) is Call]
        if self._max_call_count and self.selected_count + len(call_indexes) >= self._max_call_count:
            del call_indexes[self._max_call_count - self.selected_count :]
            selected = selected[: call_indexes[-1] + 1]
        self.selected_count += len(call_indexes)
        overdue = self._find_new_overdue_calls(batch.current_time)
        is_last = is_last or self.selected_count == self._max_call_count
        return MonitorUpdate(
            batch, results, selected, overdue, len(self._overdue_calls), self._source.drop_count, is_last
        )

    def _find_new_overdue_calls(self, now: float) -> list[Call]:
        if abs(now - self._last_check_time) < _OVERDUE_CHECK_INTERVAL:
            return []
        self._last_check_time, overdue_calls, new_calls = now, set(), []
        for call in self._dissector.iter_pending_calls():
            if call in self._overdue_calls:
                overdue_calls.add(call)
            elif now - call.time >= self._overdue_after:
                snapshot = copy(call)
                snapshot.mark_no_response(now, f"no response after {now - call.time:.0f}s")
                if self._call_filter(
                    snapshot
                ):  # a call that does not yet pass --slower-than is checked again
                    overdue_calls.add(call)
                    new_calls.append(snapshot)
        self._overdue_calls = overdue_calls
        return new_calls

    def _warn_of_drops(self, now: float) -> None:
        drop_count = self._source.drop_count
        if drop_count > self._reported_drop_count and now - self._last_warning_time >= _DROP_WARNING_INTERVAL:
            new_count = drop_count - self._reported_drop_count
            self._log(f"{new_count:,} packets dropped by the kernel: narrow --filter or raise --buffer")
            self._reported_drop_count, self._last_warning_time = drop_count, now


def create_diagnosis(call_filter: CallFilter | None) -> Diagnosis:
    return Diagnosis(call_filter, retention_seconds=_FINDING_RETENTION)


def create_diagnosis_observer(diagnosis: Diagnosis) -> MonitorObserver:
    """Return an observer that sets each update's `findings`, for the observers after it."""

    def observe(update: MonitorUpdate) -> None:
        diagnosis.is_capture_complete = not update.drop_count
        update.findings = diagnosis.feed(
            [*update.results, *update.overdue_calls],
            update.batch.current_time if update.batch.is_idle else None,
        )
        if update.is_last:
            update.findings += diagnosis.finish(update.batch.current_time)

    return observe
