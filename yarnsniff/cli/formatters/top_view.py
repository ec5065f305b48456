"""The view of `live --top`: the last few seconds by method, application and client."""

from collections import deque
from collections.abc import Sequence

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from yarnsniff.analyze.formatting import format_count, format_time
from yarnsniff.analyze.stats import CallCounters, CallStatistics
from yarnsniff.cli.formatters.stats_tables import METRIC_COLUMNS, format_metrics
from yarnsniff.live.monitor import MonitorUpdate
from yarnsniff.text import escape_unprintable

WINDOW_SECONDS = 10
_GROUPINGS = ("method", "application", "client")
_COLUMNS = ("rate/s", "errors", "p50", "p99", "requests", "responses")
_ROWS_WITHOUT_TERMINAL = 10
_RESERVED_LINE_COUNT = 5  # the headline, and the latest messages above it

_Bucket = list[CallStatistics]


def _create_bucket() -> _Bucket:
    return [CallStatistics([name]) for name in _GROUPINGS]


class TopView:
    """Redraws each second at a terminal. To a pipe or file, it prints one view for each window."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._console = Console()
        self._live = Live(console=self._console, auto_refresh=False, vertical_overflow="crop")
        self._buckets: deque[tuple[float, _Bucket]] = deque(maxlen=WINDOW_SECONDS)  # one a second
        self._bucket_count = 0

    def __enter__(self) -> TopView:
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def __call__(self, update: MonitorUpdate) -> None:
        now = update.batch.current_time
        if not self._buckets:
            self._buckets.append((now, _create_bucket()))
        for statistics in self._buckets[-1][1]:
            statistics.feed(update.selected_results)
        if abs(now - self._buckets[-1][0]) < 1 and not update.is_last:
            return
        self._bucket_count += 1
        if self._console.is_terminal:
            self._live.update(self._render_view(update), refresh=True)
        elif self._bucket_count % WINDOW_SECONDS == 0 or update.is_last:
            self._console.print(self._render_view(update))
        self._buckets.append((now, _create_bucket()))

    def _render_view(self, update: MonitorUpdate) -> Group:
        start, now = self._buckets[0][0], update.batch.current_time
        windows = [
            _merge_statistics(parts, start, now)
            for parts in zip(*(bucket for _, bucket in self._buckets), strict=True)
        ]
        total = windows[0].compute_total()
        headline = (
            f"{self._title}  {format_time(now)}  last {now - start:.0f} s: "
            f"{format_count(total.call_count, 'call')}, {format_count(total.error_count, 'error')}; "
            f"{update.overdue_count:,} overdue, {update.drop_count:,} packets dropped"
        )
        return Group(Text(headline, no_wrap=True), self._render_table(windows))

    def _render_table(self, windows: list[CallStatistics]) -> Table:
        table = Table(box=None, show_header=False, pad_edge=False, collapse_padding=True)
        table.add_column(overflow="fold")
        for _ in _COLUMNS:
            table.add_column(justify="right", no_wrap=True)
        row_count = (
            (self._console.height - _RESERVED_LINE_COUNT) // len(windows) - 2
            if self._console.is_terminal
            else _ROWS_WITHOUT_TERMINAL
        )
        for window in windows:
            (name,) = window.group_by
            table.add_row()
            table.add_row(name, *_COLUMNS, style="reverse")
            for record in window.to_records()[: max(row_count, 1)]:
                cells = dict(zip(METRIC_COLUMNS, format_metrics(record), strict=True))
                label = Text(escape_unprintable(record[name] or "-"), no_wrap=True, overflow="ellipsis")
                table.add_row(label, *map(cells.get, _COLUMNS), style="red" if record["errors"] else None)
        return table


def _merge_statistics(parts: Sequence[CallStatistics], start: float, end: float) -> CallStatistics:
    window = CallStatistics(parts[0].group_by)
    window.first_time, window.last_time = start, end
    for part in parts:
        for key, counters in part.groups.items():
            window.groups.setdefault(key, CallCounters()).merge(counters)
    return window
