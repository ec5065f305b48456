"""Formats the phases and containers of application attempts, and their percentiles, as text."""

from collections.abc import Iterator, Sequence
from typing import Any

from yarnsniff.analyze.formatting import format_duration, format_time
from yarnsniff.analyze.percentiles import PERCENTILES
from yarnsniff.analyze.timeline import PHASE_LABELS, AttemptTimeline, ContainerTimeline, Span, format_span
from yarnsniff.text import escape_unprintable
from yarnsniff.text_table import format_table
from yarnsniff.yarn.exit_status import describe_exit_status

_BAR_WIDTH = 50
_CONTAINER_COLUMNS = ("container", "node", "wait", "localization", "run time", "exit")


def format_timelines(timelines: Sequence[AttemptTimeline]) -> Iterator[str]:
    """Yield a heading, a bar for each phase and a table of containers for each attempt."""
    for index, timeline in enumerate(timelines):
        if index:
            yield ""
        yield _format_heading(timeline)
        yield from (f"  {line}" for line in _format_phases(timeline.phases))
        if timeline.containers:
            rows = [_CONTAINER_COLUMNS, *map(_format_container, timeline.containers)]
            yield ""
            yield from (f"  {line}" for line in format_table(rows, right_aligned=range(2, 5)))


def format_percentiles(groups: Sequence[dict[str, Any]], group_by: Sequence[str]) -> list[str]:
    """Return a table with one row for each phase of each group."""
    rows = [[*group_by, "phase", "attempts", *PERCENTILES]]
    for group in groups:
        for name, summary in group["phases"].items():
            durations = [
                "-" if summary[key] is None else format_duration(summary[key]) for key in PERCENTILES
            ]
            labels = [group[key] or "-" for key in group_by]
            rows.append([*labels, PHASE_LABELS[name], f"{summary['count']:,}", *durations])
    return format_table(rows, right_aligned=range(len(group_by) + 1, len(rows[0])))


def _format_heading(timeline: AttemptTimeline) -> str:
    application = timeline.application
    parts = [
        timeline.attempt_id or application.id,
        format_time(timeline.start.timestamp),
        application.type,
        application.user and f"user {application.user}",
        application.queue and f"queue {application.queue}",
        application.name,
    ]
    return escape_unprintable("  ".join(filter(None, parts)))


def _format_phases(phases: dict[str, Span | None]) -> list[str]:
    spans = [span for span in phases.values() if span]
    start, end = min((span.start for span in spans), default=0), max((span.end for span in spans), default=0)
    rows = [
        (PHASE_LABELS[name], format_span(span), _format_bar(span, start, end) if span else "")
        for name, span in phases.items()
    ]
    return format_table(rows, right_aligned=[1])


def _format_bar(span: Span, start: float, end: float) -> str:
    """Return a bar at the offset of `span` on an axis from `start` to `end`. An incomplete one is shaded."""
    scale = _BAR_WIDTH / (end - start) if end > start else 0
    first, last = round((span.start - start) * scale), round((span.end - start) * scale)
    return " " * first + (("█" if span.is_complete else "░") * (last - first) or "▏")


def _format_container(container: ContainerTimeline) -> tuple[str, ...]:
    history, status = container.history, container.exit_status
    return (
        history.id + (" (AM)" if container.is_am else ""),
        history.node_id or "-",
        *map(format_span, (container.wait, container.localization, container.run_time)),
        "-" if status is None else describe_exit_status(status).removeprefix("exit "),
    )
