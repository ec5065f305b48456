"""The report of one replay, compared with its recording."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from statistics import median

from yarnsniff.analyze.formatting import format_count, format_duration
from yarnsniff.replay.api import ReplayResult
from yarnsniff.replay.comparison.failures import Failure, find_reproduced_failures
from yarnsniff.replay.comparison.verdict import Difference, VerdictStatus
from yarnsniff.replay.execution.target_runner import RECORDED_TARGET_LABEL
from yarnsniff.replay.planning.planner import get_line_number
from yarnsniff.replay.reports import common, verdicts
from yarnsniff.replay.reports.descriptions import (
    describe_request,
    format_line_numbers,
    list_plan_notes,
    list_unsent_notes,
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
    StyledText,
    TextStyle,
    indent_line,
)
from yarnsniff.replay.reports.plan import build_call_records, build_response_record
from yarnsniff.yarn.protocols import Role


@dataclass
class SingleRunReport(ReplayReport):
    """Reports the differences, reproduced failures and latencies of `result`."""

    result: ReplayResult

    def __post_init__(self) -> None:
        self._plan, self._outcome, self._verdict = self.result.plan, self.result.outcome, self.result.verdict

    def build_conclusion(self) -> Conclusion:
        compared = f"{format_count(self._verdict.compared_call_count, 'call')} compared"
        if self._verdict.status is VerdictStatus.INCONCLUSIVE:
            reason = self._verdict.inconclusive_reasons[0]
            return Conclusion(ReportStatus.INCONCLUSIVE, f"{reason} ({compared})")
        if self._verdict.same:
            finding = f"; {self._verdict.findings[0]}" if self._verdict.findings else ""
            return Conclusion(ReportStatus.SAME, f"the target behaved as recorded ({compared}){finding}")
        differences = format_count(len(self._verdict.differences), "difference")
        return Conclusion(
            ReportStatus.DIFFERENT, f"the target did not behave as recorded ({differences}, {compared})"
        )

    def list_cleanup_warnings(self) -> list[str | None]:
        return [self._outcome.cleanup_warning]

    def build_blocks(self) -> Iterator[ReportBlock]:
        yield self._build_summary_section()
        if differences := self._verdict.differences:
            yield self._build_first_divergence_section(differences[0])
            yield self._build_differences_section(differences[1:])
        yield self._build_reproduced_section()
        yield verdicts.build_simulations_section(self._plan)
        yield from verdicts.iter_verdict_sections([self._verdict])
        yield self._build_latency_table()
        yield common.build_notes_section(self._list_notes())

    def build_records(self) -> Iterator[JsonRecord]:
        plan, outcome, verdict = self._plan, self._outcome, self._verdict
        yield {
            **verdicts.build_verdict_record([verdict]),
            "attempt": plan.session.attempt,
            "target": outcome.label,
            "real_cluster": outcome.label != RECORDED_TARGET_LABEL,
            "application": outcome.application,
            "seconds": round(outcome.duration, 3),
            "compared_calls": verdict.compared_call_count,
            "extra_calls": outcome.extra_call_count,
            "differences": [
                common.build_difference_record(plan, difference) for difference in verdict.differences
            ],
            "happened_again": [
                common.build_failure_record(plan, failure) for failure in self._find_reproduced_failures()
            ],
            "simulated": [verdicts.build_simulation_record(plan, each) for each in plan.simulations],
            "observations": asdict(outcome.observations)
            | {"launch_counts": dict(outcome.observations.launch_counts)},
            "notes": self._list_notes(),
            "cleanup_warning": outcome.cleanup_warning,
            "containers": dict(outcome.container_id_pairs),
            "calls": list(self._iter_call_records()),
        }

    def build_suite(self) -> JUnitSuite:
        return JUnitSuite(self._plan.session.attempt or "session", self._iter_cases(), self._outcome.duration)

    def _find_reproduced_failures(self) -> list[Failure]:
        return list(find_reproduced_failures(self._plan, self._outcome, self._verdict.differences))

    def _list_notes(self) -> list[str]:
        unsent_notes = list_unsent_notes(self._plan, self._outcome)
        return [*unsent_notes, *self._verdict.notes, *list_plan_notes(self._plan)]

    def _format_location(self, group: Sequence[Difference | Failure]) -> str:
        """Return the subject that the entries of `group` share, and their line numbers."""
        lines = format_line_numbers(get_line_number(self._plan, entry.call_index) for entry in group)
        return f"{group[0].subject}, {lines}"

    def _build_summary_section(self) -> ReportSection:
        outcome = self._outcome
        calls = format_count(sum(result.answer is not None for result in outcome.results), "call")
        if outcome.extra_call_count:
            calls += f" and {outcome.extra_call_count:,} more while waiting for the target"
        lines = [
            f"Replayed {self._plan.session.attempt or 'the session'}"
            f" on {outcome.label} as {outcome.application}",
            f"{calls}, in {format_duration(outcome.duration)}",
        ]
        if outcome.label == RECORDED_TARGET_LABEL:
            lines.append(common.RECORDED_TARGET_NOTE)
        return ReportSection(None, lines)

    def _build_first_divergence_section(self, difference: Difference) -> ReportSection:
        call = self._plan.planned_calls[difference.call_index]
        lines = list(common.iter_difference_lines(difference))
        if difference.kind == "call" and (request := describe_request(self._plan, call)):
            lines.insert(0, f"sent      {request}")
        title = f"First divergence: {self._format_location([difference])}, at {call.step.at:.3f} s"
        return ReportSection(title, lines)

    def _build_differences_section(self, differences: Sequence[Difference]) -> ReportSection:
        """Return `differences`, grouped by subject and values."""

        def iter_lines(group: list[Difference]) -> Iterator[ReportLine]:
            yield self._format_location(group)
            yield from map(indent_line, common.iter_difference_lines(group[0]))

        groups = defaultdict(list)
        for difference in differences:
            key = (difference.subject_key, difference.expected_value, difference.actual_value)
            groups[key].append(difference)
        lines = common.iter_truncated_lines(
            list(groups.values()), iter_lines, count_omitted=lambda omitted: sum(map(len, omitted))
        )
        return ReportSection("Further differences", list(lines))

    def _build_reproduced_section(self) -> ReportSection:
        def iter_lines(group: list[Failure]) -> Iterator[ReportLine]:
            summary = group[0].summary
            yield [f"{self._format_location(group)}: ", StyledText(summary.text, TextStyle.ACTUAL)]
            if summary.detail:
                yield indent_line([StyledText(summary.detail, TextStyle.DETAIL)])

        groups = defaultdict(list)
        for failure in self._find_reproduced_failures():
            groups[failure.subject, failure.summary.text].append(failure)
        return ReportSection(
            "Reproduced", list(common.iter_truncated_lines(list(groups.values()), iter_lines))
        )

    def _build_latency_table(self) -> ReportTable:
        """Return each method's recorded and live latencies, over the recorded calls that were sent."""
        plan, call_counts = self._plan, Counter[str]()
        recorded_latencies, live_latencies = (
            defaultdict[str, list[float]](list),
            defaultdict[str, list[float]](list),
        )
        for call, recorded, live in zip(
            plan.planned_calls, plan.recorded.results, self._outcome.results, strict=True
        ):
            if call.role == Role.CLIENT or call.synthetic_reason or not live.answer:
                continue
            call_counts[call.step.method] += 1
            for latencies, answer in ((recorded_latencies, recorded.answer), (live_latencies, live.answer)):
                if answer and answer.latency is not None:
                    latencies[call.step.method].append(answer.latency)
        rows = [
            (
                method,
                f"{call_count:,}",
                *_format_median_and_max(recorded_latencies[method]),
                *_format_median_and_max(live_latencies[method]),
            )
            for method, call_count in call_counts.items()
        ]
        return ReportTable(
            ("Latency", "calls", "recorded median", "max", "live median", "max"), rows, range(1, 6)
        )

    def _iter_call_records(self) -> Iterator[JsonRecord]:
        plan, differences = self._plan, self._verdict.differences
        differing_indexes = {
            difference.call_index for difference in differences if difference.subject_key.method
        }
        records = build_call_records(plan)
        for index, (call, result) in enumerate(zip(plan.planned_calls, self._outcome.results, strict=True)):
            yield records[index] | {
                "live": build_response_record(plan, call, result.answer),
                "unsent_reason": result.unsent_reason,
                "same": index not in differing_indexes if call.is_compared and result.answer else None,
                "late": round(result.send_delay, 6),
                "waited": round(result.target_delay, 6),
            }

    def _iter_cases(self) -> Iterator[JUnitCase]:
        """Yield a case for each recorded call, and one for everything that is compared across the session."""
        calls = self._plan.planned_calls
        call_differences, session_differences = defaultdict(list), []
        for difference in self._verdict.differences:
            if difference.subject_key.method and not calls[difference.call_index].synthetic_reason:
                call_differences[difference.call_index].append(difference)
            else:
                session_differences.append(difference)
        for index, (call, result) in enumerate(zip(calls, self._outcome.results, strict=True)):
            if call.synthetic_reason:
                continue
            failures = common.list_failure_messages(call_differences[index])
            is_compared = failures or (call.is_compared and result.answer)
            yield JUnitCase(
                f"line {call.step.line}: {call.step.method}",
                failures,
                skip_reason=None
                if is_compared
                else call.skip_reason or result.unsent_reason or "not compared",
                duration=(result.answer and result.answer.latency) or 0.0,
            )
        yield JUnitCase(
            "grants, updates and exits",
            common.list_failure_messages(session_differences),
            verdicts.get_inconclusive_message(self._verdict),
        )


def _format_median_and_max(latencies: list[float]) -> tuple[str, str]:
    return (format_duration(median(latencies)), format_duration(max(latencies))) if latencies else ("-", "-")
