"""Writes results to stdout, and progress and the summary to stderr."""

import os
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Protocol

import click

from yarnsniff.analyze.formatting import format_count
from yarnsniff.capture import CaptureCounters
from yarnsniff.dissect import CallOrNotice, CallReader, DissectionCounters, Notice, NoticeKind
from yarnsniff.dissect.summary import describe_failure
from yarnsniff.text import escape_unprintable

_PROGRESS_DELAY = 1.0
_MAX_DISTINCT_NOTICES = 10


class ProgressSource(Protocol):
    @property
    def bytes_read(self) -> int: ...

    @property
    def bytes_total(self) -> int | None: ...


def should_use_color() -> bool:
    if os.environ.get("NO_COLOR"):
        return False
    return bool(os.environ.get("FORCE_COLOR")) or (sys.stdout.isatty() and os.environ.get("TERM") != "dumb")


def write_stdout(output: bytes) -> None:
    if output:
        sys.stdout.buffer.write(output)
        sys.stdout.buffer.flush()


def with_progress[Step](
    steps: Iterable[Step], source: ProgressSource, is_enabled: bool = True
) -> Iterator[Step]:
    """Yield `steps`, and show a progress bar on a terminal once they have taken a second."""
    steps, deadline = iter(steps), time.monotonic() + _PROGRESS_DELAY
    is_enabled = is_enabled and sys.stderr.isatty() and source.bytes_total is not None
    for step in steps:
        yield step
        if is_enabled and time.monotonic() > deadline:
            break
    else:
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        task = progress.add_task("reading", total=source.bytes_total, completed=source.bytes_read)
        for step in steps:
            progress.update(task, completed=source.bytes_read)
            yield step


def iter_results(reader: CallReader) -> Iterator[CallOrNotice]:
    """Yield the calls and notices with a progress bar, for commands that print only at the end."""
    for _, results in with_progress(reader.iter_batches(), reader.source.counters):
        yield from results


class ConnectionFailureCounter(Counter[str]):
    """Counts failed connections by cause, for the summary."""

    def record(self, notice: Notice) -> None:
        if notice.kind not in (NoticeKind.REFUSED, NoticeKind.ENCRYPTED):
            line = f"{notice.kind} at {notice.server}: {describe_failure(notice.exception, notice.detail)}"
            self[line if line in self or len(self) < _MAX_DISTINCT_NOTICES else notice.kind.value] += 1


def print_summary(
    capture_counters: CaptureCounters,
    counters: DissectionCounters,
    selected_count: int | None = None,
    failed_connections: Counter[str] | None = None,
) -> None:
    """Print the totals and decode errors. `selected_count` is None if there are no filters."""
    click.echo(_format_totals(capture_counters, counters, selected_count), err=True)
    print_clock_offsets(capture_counters)
    print_problem_counts("Not decoded", capture_counters.problems + counters.problems)
    print_problem_counts("Failed connections", failed_connections)


def print_clock_offsets(capture_counters: CaptureCounters) -> None:
    for offset in capture_counters.clock_offsets:
        click.echo(escape_unprintable(offset.format_summary()), err=True)


def print_problem_counts(title: str, counts: Counter[str] | None) -> None:
    if counts:
        ranked = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
        width = len(f"{ranked[0][1]:,}")
        lines = (f"  {count:>{width},}  {escape_unprintable(cause)}" for cause, count in ranked)
        click.echo("\n".join([f"{title}:", *lines]), err=True)


def _format_totals(
    capture_counters: CaptureCounters, counters: DissectionCounters, selected_count: int | None
) -> str:
    if not capture_counters.packet_count:
        return "No packets."
    connections = format_count(counters.tcp_connection_count, "TCP connection")
    connections += f" ({counters.rpc_connection_count:,} Hadoop RPC"
    if counters.mid_stream_connection_count:
        connections += f", {counters.mid_stream_connection_count:,} joined mid-stream"
    calls = format_count(counters.calls, "call") if counters.calls else "no calls"
    failures = [
        f"{counters.calls_by_status[status]:,} {status}"
        for status in ("ERROR", "FATAL", "NO_RESPONSE")
        if counters.calls_by_status[status]
    ]
    if failures:
        calls += f" ({', '.join(failures)})"
    parts = [format_count(capture_counters.packet_count, "packet"), f"{connections})", calls]
    if counters.ping_count:
        parts.append(format_count(counters.ping_count, "ping"))
    if selected_count is not None:
        parts.append(f"{selected_count:,} selected")
    return ", ".join(parts)
