"""Formats call statistics and field sizes as text tables."""

from collections.abc import Iterator, Sequence
from typing import Any

import click

from yarnsniff.analyze.field_sizes import SizeBreakdown
from yarnsniff.analyze.formatting import format_count, format_duration, format_size, format_time
from yarnsniff.analyze.stats import CallStatistics
from yarnsniff.cli.console import should_use_color
from yarnsniff.text import escape_unprintable
from yarnsniff.text_table import format_table

METRIC_COLUMNS = (
    "calls",
    "errors",
    "unanswered",
    "rate/s",
    "p50",
    "p95",
    "p99",
    "max",
    "requests",
    "responses",
)
_BAR_WIDTH = 20
_MIN_FRACTION = 0.01


def format_metrics(record: dict[str, Any]) -> list[str]:
    """Return the cells of `record` for METRIC_COLUMNS."""
    return [
        *(f"{record[name]:,}" for name in ("calls", "errors", "unanswered")),
        "-" if record["rate"] is None else f"{record['rate']:,.2f}",
        *(
            "-" if record[name] is None else format_duration(record[name])
            for name in ("p50", "p95", "p99", "max")
        ),
        format_size(record["request_bytes"]),
        format_size(record["response_bytes"]),
    ]


def format_statistics(statistics: CallStatistics) -> Iterator[str]:
    """Yield the lines of a table with one row for each group, and a total."""
    records = list(statistics.to_records())
    if not records:
        return
    names = ["time"] * bool(statistics.interval) + list(statistics.group_by)
    max_call_count = max(record["calls"] for record in records)
    rows = [[*names, *METRIC_COLUMNS, ""]]
    for record in records:
        labels = [escape_unprintable(record[name] or "-") for name in statistics.group_by]
        if statistics.interval:
            labels.insert(0, _format_interval_start(record["time"], statistics))
        rows.append(
            [
                *labels,
                *format_metrics(record),
                _format_bar(record["calls"] / max_call_count) if statistics.interval else "",
            ]
        )
    total = statistics.build_record((), statistics.compute_total())
    rows.append(["total", *[""] * (len(names) - 1), *format_metrics(total), ""])
    header, *body, footer = _align_columns(rows, label_count=len(names))
    yield from (_format_bold(header), *body, _format_bold(footer))


def format_field_sizes(breakdowns: Sequence[SizeBreakdown]) -> Iterator[str]:
    """Yield one table for each breakdown. Fields below 1% of the bytes appear only in `--json`."""
    for index, (_, method, direction, total, fields) in enumerate(breakdowns):
        if index:
            yield ""
        yield _format_bold(
            f"{escape_unprintable(method or '?')} {direction}s: {format_size(total.byte_count)}"
            f" in {format_count(total.occurrence_count, 'message')},"
            f" {format_size(total.byte_count / total.occurrence_count)} each"
        )
        rows = [["  field", "share", "bytes", "per message", "count", ""]]
        for path, byte_count, occurrence_count in fields:
            if (fraction := byte_count / total.byte_count) >= _MIN_FRACTION:
                mean_size = format_size(byte_count / total.occurrence_count)
                name = "  " * len(path) + path[-1]
                rows.append(
                    [
                        name,
                        f"{fraction:.1%}",
                        format_size(byte_count),
                        mean_size,
                        f"{occurrence_count:,}",
                        _format_bar(fraction),
                    ]
                )
        yield from _align_columns(rows, label_count=1)


def _format_interval_start(time: float | None, statistics: CallStatistics) -> str:
    if time is None:
        return "-"
    is_single_day = format_time(statistics.first_time, "%F") == format_time(statistics.last_time, "%F")
    subseconds = f"{time % 1:.3f}"[1:] if (statistics.interval or 0) % 1 else ""
    return format_time(time, "%H:%M:%S" if is_single_day else "%Y-%m-%d %H:%M:%S") + subseconds


def _format_bar(fraction: float) -> str:
    """Return a bar of `fraction` times the full width, with a resolution of one eighth of a character."""
    full_blocks, eighths = divmod(max(round(fraction * _BAR_WIDTH * 8), 1), 8)
    return "█" * full_blocks + " ▏▎▍▌▋▊▉"[eighths]


def _align_columns(rows: list[list[str]], label_count: int) -> Iterator[str]:
    """Yield `rows` as lines. The first `label_count` columns and the last one are left-aligned."""
    yield from format_table(rows, right_aligned=range(label_count, len(rows[0]) - 1))


def _format_bold(line: str) -> str:
    return click.style(line, bold=True) if should_use_color() else line
