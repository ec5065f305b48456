"""The reports of a cluster replay: its plan, and its verdict with the waiting time of each queue."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from yarnsniff.analyze.formatting import format_count, format_duration
from yarnsniff.replay.cluster.description import describe_cluster, format_cluster_counts
from yarnsniff.replay.cluster.differences import ClusterDifference, compute_scheduling_time
from yarnsniff.replay.cluster.outcome import LATE_THRESHOLD, ClusterOutcome
from yarnsniff.replay.cluster.planning import ClusterPlan
from yarnsniff.replay.cluster.verdict import ClusterVerdict, compare_clusters, describe_restart
from yarnsniff.replay.cluster.waiting_changes import (
    WaitChange,
    WaitPair,
    classify_change,
    iter_blocker_lines,
    iter_change_lines,
    iter_unlaunched_lines,
)
from yarnsniff.replay.cluster.waiting_time import WaitingTimes, measure_waiting_times
from yarnsniff.replay.reports.common import (
    build_list_section,
    iter_difference_lines,
    iter_truncated_lines,
    list_failure_messages,
)
from yarnsniff.replay.reports.model import (
    Conclusion,
    JsonRecord,
    JUnitCase,
    JUnitSuite,
    ReplayReport,
    ReportBlock,
    ReportLine,
    ReportSection,
    ReportStatus,
    ReportTable,
    indent_line,
)


@dataclass
class ClusterPlanReport(ReplayReport):
    """What a replay would create, for `--dry-run`."""

    plan: ClusterPlan

    def build_blocks(self) -> Iterator[ReportBlock]:
        session = self.plan.session
        yield ReportSection(None, [f"Would replay {describe_cluster(session)}."])
        rows = [
            (each.id, each.submission.user or "", each.queue, "managed" if each.is_managed else "unmanaged")
            for each in session.applications
        ]
        yield ReportTable(("Application", "User", "Queue", "AM"), rows, ())
        yield build_list_section("Assumed", session.assumptions)
        yield build_list_section("Not tested", list(map(describe_restart, session.restarts)))

    def build_records(self) -> Iterator[JsonRecord]:
        session = self.plan.session
        yield {
            "type": "plan",
            "nodes": [node.id for node in session.nodes],
            "applications": [each.id for each in session.applications],
            "assumptions": session.assumptions,
        }


@dataclass
class ClusterReport(ReplayReport):
    """The comparison of `actual` with `expected`, which is the recording or the run on another target."""

    plan: ClusterPlan
    expected: ClusterOutcome
    actual: ClusterOutcome

    @cached_property
    def verdict(self) -> ClusterVerdict:
        return compare_clusters(self.plan, self.expected, self.actual)

    @property
    def _labels(self) -> tuple[str, str]:
        if self.expected is self.plan.recorded:
            return "recorded", "live"
        return self.expected.label, self.actual.label

    @cached_property
    def waiting_times(self) -> dict[tuple[str, str], WaitPair]:
        """The expected and the actual waits, by queue and by what was awaited."""
        left, right = (measure_waiting_times(self.plan, each) for each in (self.expected, self.actual))
        keys = sorted(left.keys() | right.keys(), key=lambda key: (key[0], key[1].lower()))
        return {key: (left[key], right[key]) for key in keys}

    @cached_property
    def wait_changes(self) -> dict[tuple[str, str], WaitChange | None]:
        """How each of `waiting_times` changed. Activation is measured in recorded time at any speed."""
        scheduling_time, speed = compute_scheduling_time(self.plan), self.plan.options.speed
        speeds = (1 if self.expected is self.plan.recorded else speed, speed)
        return {
            (queue, kind): classify_change(waits, scheduling_time, (1, 1) if kind == "activation" else speeds)
            for (queue, kind), waits in self.waiting_times.items()
        }

    def build_blocks(self) -> Iterator[ReportBlock]:
        session, actual, verdict = self.plan.session, self.actual, self.verdict
        runs = [side for side in self._sides if side is not self.plan.recorded]
        labels, duration = " and ".join(run.label for run in runs), sum(run.duration for run in runs)
        title = f"Replayed {describe_cluster(session)} on {labels}, in {format_duration(duration)}."
        yield ReportSection(None, [title])
        yield build_list_section("Assumed", session.assumptions)
        yield ReportSection("Differences", list(iter_truncated_lines(verdict.differences, self._iter_lines)))
        rows = [
            (queue, kind, *map(_format_waits, sides)) for (queue, kind), sides in self.waiting_times.items()
        ]
        yield ReportTable(("Waiting time", "for", *self._labels), rows, ())
        change_lines = iter_change_lines(self.waiting_times, self.wait_changes)
        blocker_lines = iter_blocker_lines(self.plan, self.expected, actual)
        yield ReportSection(f"Compared with {self._labels[0]}", [*change_lines, *blocker_lines])
        yield build_list_section(f"No AM launched on {actual.label}", iter_unlaunched_lines(actual))
        states = [
            (
                "applications",
                *(_count_states(e.state for e in side.applications.values()) for side in self._sides),
            ),
            ("nodes", *(_count_states(each.state for each in side.nodes.values()) for side in self._sides)),
        ]
        yield ReportTable(("Final states", *self._labels), states, ())
        yield build_list_section("Notes", (*verdict.notes, *self._iter_timing_notes()))
        yield build_list_section("Not tested", verdict.inconclusive_reasons)

    @property
    def _sides(self) -> tuple[ClusterOutcome, ClusterOutcome]:
        return self.expected, self.actual

    def _iter_timing_notes(self) -> Iterator[str]:
        actual = self.actual
        if self.plan.options.speed != 1:
            yield "Waiting times are comparable only at --speed 1."
        if actual.late_call_count > actual.sent_call_count / 100:
            yield (
                f"{actual.late_call_count:,} of {actual.sent_call_count:,} calls and heartbeats were sent "
                f"more than {format_duration(LATE_THRESHOLD)} late."
            )

    def _iter_lines(self, difference: ClusterDifference) -> Iterator[ReportLine]:
        line = f", line {difference.line}" if difference.line else ""
        yield f"{difference.owner}{line}: {difference.subject}"
        yield from map(indent_line, iter_difference_lines(difference, self._labels))

    def build_conclusion(self) -> Conclusion:
        verdict, status = self.verdict, ReportStatus(self.verdict.status)
        counts = format_cluster_counts(self.plan.session, verdict.compared_call_count)
        summary = f"{format_count(len(verdict.differences), 'difference')} in {counts}"
        if status is ReportStatus.INCONCLUSIVE:
            summary = f"{verdict.inconclusive_reasons[0]} ({summary})"
        return Conclusion(status, summary)

    def build_records(self) -> Iterator[JsonRecord]:
        expected, actual, verdict = self.expected, self.actual, self.verdict
        for each in verdict.differences:
            location = {"scope": each.scope, "owner": each.owner, "line": each.line, "subject": each.subject}
            yield {
                "type": "difference",
                **location,
                "recorded": each.expected._asdict(),
                "live": each.actual._asdict(),
            }
        for (queue, kind), sides in self.waiting_times.items():
            recorded, live = map(_build_waits_record, sides)
            waits = {"recorded": recorded, "live": live, "change": self.wait_changes[queue, kind]}
            yield {"type": "waiting_time", "queue": queue, "for": kind, **waits}
        for key, application in actual.applications.items():
            states = {"recorded": expected.applications[key].state, "live": application.state}
            details = {"live_id": application.id, **states, "diagnostics": application.diagnostics}
            yield {"type": "application", "id": key, **details}
        for key, node in actual.nodes.items():
            states = {"recorded": expected.nodes[key].state, "live": node.state}
            yield {"type": "node", "id": key, "live_id": node.address, **states}
        yield {
            "type": "summary",
            "verdict": verdict.status,
            "baseline": expected.label,
            "target": actual.label,
            "duration": round(actual.duration, 3),
            "compared_calls": verdict.compared_call_count,
            "sent_calls": actual.sent_call_count,
            "late_calls": actual.late_call_count,
            "assumptions": self.plan.session.assumptions,
            "notes": verdict.notes,
            "inconclusive_reasons": verdict.inconclusive_reasons,
        }

    def build_suite(self) -> JUnitSuite:
        differences = defaultdict(list)
        for difference in self.verdict.differences:
            differences[difference.owner].append(difference)
        cases = [
            JUnitCase(owner, list_failure_messages(differences[owner], self._labels))
            for owner in dict.fromkeys((*self.actual.applications, *self.actual.nodes, *differences))
        ]
        if reasons := self.verdict.inconclusive_reasons:
            cases.append(JUnitCase("verdict", error="; ".join(reasons)))
        return JUnitSuite("cluster", cases, self.actual.duration)

    def list_cleanup_warnings(self) -> Iterable[str]:
        return (*self.expected.cleanup_warnings, *self.actual.cleanup_warnings)


def _count_states(states: Iterable[str | None]) -> str:
    counts = Counter(state or "unknown" for state in states)
    return ", ".join(f"{count:,} {state}" for state, count in sorted(counts.items())) or "-"


def _format_waits(times: WaitingTimes) -> str:
    if not times.count:
        return "-"
    unserved = f", {times.unserved_count:,} unserved" if times.unserved_count else ""
    return f"{times.count:,}: mean {times.mean:.1f} s, max {times.maximum:.1f} s{unserved}"


def _build_waits_record(times: WaitingTimes) -> JsonRecord:
    mean, maximum = round(times.mean, 3), round(times.maximum, 3)
    return {"count": times.count, "unserved": times.unserved_count, "mean": mean, "max": maximum}
