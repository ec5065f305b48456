"""The report of `replay --against`."""

from collections.abc import Iterator
from dataclasses import dataclass

from yarnsniff.analyze.formatting import format_count
from yarnsniff.replay.execution.target_comparison import DifferenceGroup, TargetComparison
from yarnsniff.replay.execution.target_runner import RECORDED_TARGET_LABEL
from yarnsniff.replay.reports import common, verdicts
from yarnsniff.replay.reports.descriptions import format_line_numbers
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
    StyledText,
    TextStyle,
)

_MAX_EXAMPLE_COUNT = 3


@dataclass
class TargetComparisonReport(ReplayReport):
    """Reports the groups of differences between two targets, across all sessions."""

    comparison: TargetComparison

    def __post_init__(self) -> None:
        self._sessions, self._labels = self.comparison.sessions, self.comparison.labels
        self._groups = self.comparison.group_differences()
        self._verdicts = [result.verdict for result in self._sessions if result.verdict]

    def build_conclusion(self) -> Conclusion:
        completed = [result for result in self._sessions if not result.error]
        calls = format_count(sum(result.call_count for result in completed), "call")
        compared = f"({format_count(len(completed), 'session')} and {calls} compared)"
        error_count = len(self._sessions) - len(completed)
        if verdicts.combine_statuses(self._verdicts) is ReportStatus.INCONCLUSIVE:
            reasons = [each.inconclusive_reasons[0] for each in self._verdicts if not each.same]
            summary = f"in {format_count(len(reasons), 'session')}, {reasons[0]} {compared}"
            return Conclusion(ReportStatus.INCONCLUSIVE, summary, error_count)
        if not self._groups:
            return Conclusion(ReportStatus.SAME, f"the two targets behaved alike {compared}", error_count)
        kinds = format_count(len(self._groups), "kind")
        sessions = format_count(sum(bool(result.differences) for result in completed), "session")
        return Conclusion(
            ReportStatus.DIFFERENT, f"{kinds} of difference, in {sessions} {compared}", error_count
        )

    def list_cleanup_warnings(self) -> list[str]:
        return [warning for result in self._sessions for warning in result.cleanup_warnings]

    def build_blocks(self) -> Iterator[ReportBlock]:
        yield ReportSection(None, [f"Replayed on {self._labels[0]} and on {self._labels[1]}"])
        if set(self._labels) == {RECORDED_TARGET_LABEL}:
            yield ReportSection(None, [common.RECORDED_TARGET_NOTE])
        yield from map(self._build_group_section, self._groups)
        yield from verdicts.iter_verdict_sections(self._verdicts)
        for title, results in (("Errors", self._sessions), ("Skipped", self.comparison.skipped_sessions)):
            yield common.build_errors_section(title, ((result.session, result.error) for result in results))

    def build_records(self) -> Iterator[JsonRecord]:
        yield {
            **verdicts.build_verdict_record(self._verdicts),
            "target": self._labels[0],
            "against": self._labels[1],
            "groups": [_build_group_record(group) for group in self._groups],
            "sessions": [
                {
                    "session": result.session,
                    "same": result.verdict and result.verdict.same,
                    "verdict": result.verdict and result.verdict.status,
                    "inconclusive_reasons": result.verdict.inconclusive_reasons if result.verdict else (),
                    "compared_calls": result.call_count,
                    "applications": result.applications,
                    "error": result.error,
                    "cleanup_warnings": result.cleanup_warnings,
                }
                for result in self._sessions
            ],
            "skipped_sessions": [
                {"session": result.session, "reason": result.error}
                for result in self.comparison.skipped_sessions
            ],
        }

    def build_suite(self) -> JUnitSuite:
        cases = (
            JUnitCase(
                result.session,
                common.list_failure_messages(
                    (difference for _, difference in result.differences), self._labels
                ),
                result.error or verdicts.get_inconclusive_message(result.verdict),
            )
            for result in self._sessions
        )
        return JUnitSuite("against", cases)

    def _build_group_section(self, group: DifferenceGroup) -> ReportSection:
        def build_example_lines(example: tuple[str, list[int]]) -> list[ReportLine]:
            session, line_numbers = example
            return [[StyledText(f"{session}, {format_line_numbers(line_numbers)}", TextStyle.DETAIL)]]

        examples = list(group.lines_by_session.items())
        differences = format_count(len(group.examples), "difference")
        lines = [
            *common.iter_difference_lines(group.examples[0][2], self._labels),
            *common.iter_truncated_lines(examples, build_example_lines, _MAX_EXAMPLE_COUNT),
        ]
        return ReportSection(
            f"{group.subject}: {differences} in {format_count(len(examples), 'session')}", lines
        )


def _build_group_record(group: DifferenceGroup) -> JsonRecord:
    return {
        "subject": group.subject,
        "kind": group.examples[0][2].kind,
        "sessions": len(group.lines_by_session),
        "differences": [
            {
                "session": session,
                "line": line_number,
                "subject": difference.subject,
                "target": difference.expected._asdict(),
                "against": difference.actual._asdict(),
            }
            for session, line_number, difference in group.examples
        ],
    }
