"""The lines, records and JUnit messages that several kinds of report share."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

from yarnsniff.analyze.formatting import normalize_message
from yarnsniff.replay.comparison.failures import Failure
from yarnsniff.replay.comparison.results import ResultSummary
from yarnsniff.replay.comparison.verdict import Difference
from yarnsniff.replay.planning.planner import Plan, get_line_number
from yarnsniff.replay.reports.descriptions import join_abbreviated
from yarnsniff.replay.reports.model import JsonRecord, ReportLine, ReportSection, StyledText, TextStyle

RECORDED_TARGET_NOTE = "No real cluster was involved: all responses came from the recording."
_DEFAULT_LABELS = ("recorded", "live")
_MAX_ENTRY_COUNT = 12
_MIN_LABEL_WIDTH = 8


class DisplayedDifference(Protocol):
    """The display fields of a difference, in one session or in a cluster."""

    @property
    def subject(self) -> str: ...

    @property
    def expected(self) -> ResultSummary: ...

    @property
    def actual(self) -> ResultSummary: ...


def iter_truncated_lines[Entry](
    entries: Sequence[Entry],
    build_lines: Callable[[Entry], Iterable[ReportLine]],
    max_count: int = _MAX_ENTRY_COUNT,
    count_omitted: Callable[[Sequence[Entry]], int] = len,
) -> Iterator[ReportLine]:
    """Yield the lines of the first `max_count` entries, and then a line that counts the omitted ones."""
    for entry in entries[:max_count]:
        yield from build_lines(entry)
    if omitted_count := count_omitted(entries[max_count:]):
        yield f"and {omitted_count:,} more; see --json"


def build_list_section(title: str, texts: Iterable[str]) -> ReportSection:
    """Return a section with one line for each distinct text."""
    return ReportSection(title, list(iter_truncated_lines(list(dict.fromkeys(texts)), lambda text: [text])))


def build_notes_section(notes: Sequence[str]) -> ReportSection:
    return build_list_section("Notes", notes)


def build_errors_section(title: str, errors: Iterable[tuple[str, str | None]]) -> ReportSection:
    """Return one line for each distinct message in the (name, error) pairs, with the names it applies to."""
    groups = defaultdict(list)
    for name, error in errors:
        if error:
            groups[normalize_message(error)].append((name, error))
    lines = [f"{join_abbreviated([name for name, _ in group])}: {group[0][1]}" for group in groups.values()]
    return ReportSection(title, lines)


def iter_difference_lines(
    difference: DisplayedDifference, labels: tuple[str, str] = _DEFAULT_LABELS
) -> Iterator[ReportLine]:
    """Yield the expected and the actual result, each after its label."""
    width = max(_MIN_LABEL_WIDTH, *map(len, labels))
    summaries = (difference.expected, difference.actual)
    for label, summary, style in zip(labels, summaries, (TextStyle.EXPECTED, TextStyle.ACTUAL), strict=True):
        yield [f"{label:<{width}}  ", StyledText(summary.text, style)]
        if summary.detail:
            yield [f"{'':<{width}}  ", StyledText(summary.detail, TextStyle.DETAIL)]


def list_failure_messages(
    differences: Iterable[DisplayedDifference], labels: tuple[str, str] = _DEFAULT_LABELS
) -> list[str]:
    """Return a one-line JUnit failure message for each difference."""
    return [
        f"{difference.subject}: {labels[0]} {_format_summary(difference.expected)},"
        f" {labels[1]} {_format_summary(difference.actual)}"
        for difference in differences
    ]


def _format_summary(summary: ResultSummary) -> str:
    return f"{summary.text} ({summary.detail})" if summary.detail else summary.text


def build_difference_record(plan: Plan, difference: Difference) -> JsonRecord:
    return {
        "line": get_line_number(plan, difference.call_index),
        "kind": difference.kind,
        "subject": difference.subject,
        "recorded": difference.expected._asdict(),
        "live": difference.actual._asdict(),
    }


def build_failure_record(plan: Plan, failure: Failure) -> JsonRecord:
    line = get_line_number(plan, failure.call_index)
    return {"line": line, "subject": failure.subject, **failure.summary._asdict()}
