"""The `stats` command."""

from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import chain
from operator import itemgetter
from typing import NamedTuple

import click
import orjson

from yarnsniff.analyze.event_reader import EventReader, get_position
from yarnsniff.analyze.field_sizes import FieldSizeProfiler
from yarnsniff.analyze.state_collector import StateCollector
from yarnsniff.analyze.stats import APPLICATION_GROUPINGS, GROUPINGS, CallCounters, CallStatistics, GroupKey
from yarnsniff.cli.console import ConnectionFailureCounter, print_summary, with_progress, write_stdout
from yarnsniff.cli.formatters import stats_tables
from yarnsniff.cli.options import (
    CAPTURES_ARGUMENT,
    DISPLAY_FILTER_OPTION,
    JOBS_OPTION,
    JSON_OPTION,
    ReadOptions,
    add_read_options,
)
from yarnsniff.dissect import Call, CallFilter, CallOrNotice, Notice
from yarnsniff.dissect.filters import parse_duration
from yarnsniff.dissect.reducer import ShardReducer
from yarnsniff.errors import YarnsniffError
from yarnsniff.yarn.events import Event
from yarnsniff.yarn.position import Position
from yarnsniff.yarn.protocols import Method

_MIN_INTERVAL = 0.001
# The calls that show an application's queue and type.
_APPLICATION_METHODS = (
    Method.SUBMIT_APPLICATION,
    Method.REGISTER_AM,
    Method.GET_APPLICATION_REPORT,
    Method.GET_APPLICATIONS,
)


class _ShardTotals(NamedTuple):
    statistics: tuple[dict[GroupKey, CallCounters], float, float]  # the arguments of `CallStatistics.merge`
    profiler: FieldSizeProfiler | None
    failed_connections: Counter[str]


@dataclass
class _StatisticsReducer(ShardReducer[list[tuple[Position, list[Event]]], _ShardTotals]):
    """Accumulates the statistics of one shard.

    With `event_reader`, it returns the events of all _APPLICATION_METHODS, since applications span shards.
    """

    statistics: CallStatistics
    profiler: FieldSizeProfiler | None
    event_reader: EventReader | None
    call_filter: CallFilter | None
    failed_connections: ConnectionFailureCounter = field(default_factory=ConnectionFailureCounter)

    def __call__(self, results: list[CallOrNotice]) -> list[tuple[Position, list[Event]]]:
        call_events = []
        if self.event_reader:
            call_events = [
                (get_position(call), self.event_reader.read_events(call))
                for call in results
                if type(call) is Call and call.method in _APPLICATION_METHODS
            ]
        if self.call_filter:
            results = list(filter(self.call_filter, results))
        self.statistics.feed(results)
        for notice in [result for result in results if type(result) is Notice]:
            self.failed_connections.record(notice)
        if self.profiler:
            self.profiler.feed(results)
        return call_events

    def get_totals(self) -> _ShardTotals:
        if self.profiler:
            self.profiler.finish()
        statistics = self.statistics
        totals = statistics.groups, statistics.first_time, statistics.last_time
        return _ShardTotals(totals, self.profiler, self.failed_connections)


@click.command()
@click.option(
    "--by",
    metavar="KEY",
    multiple=True,
    help=f"Group by {', '.join(GROUPINGS)}; or by several, with commas.  [default: method]",
)
@click.option(
    "--every", metavar="DURATION", type=parse_duration, help="Group by time intervals, such as 10s."
)
@click.option("--fields", is_flag=True, help="Show each method's bytes by field.")
@JSON_OPTION
@add_read_options(CAPTURES_ARGUMENT, DISPLAY_FILTER_OPTION)
@JOBS_OPTION
def command(
    options: ReadOptions,
    by: tuple[str, ...],
    every: float | None,
    fields: bool,
    as_json: bool,
    jobs: int | None,
) -> None:
    """Count calls, errors, latency and bytes."""
    if every is not None and every < _MIN_INTERVAL:
        raise YarnsniffError(f"--every must be at least 1ms, got {every * 1000:g}ms")
    if fields and (by or every):
        raise YarnsniffError("--fields always groups by method, and cannot be combined with --by or --every")
    groupings = _parse_groupings(by) or ([] if every else ["method"])
    collector = StateCollector() if set(groupings) & set(APPLICATION_GROUPINGS) else None
    parallel_reader = replace(options, call_filter=None).open_parallel_reader(
        jobs,
        lambda: _StatisticsReducer(
            CallStatistics(groupings, every),
            FieldSizeProfiler() if fields else None,
            EventReader() if collector else None,
            options.call_filter,
        ),
    )
    for shard_events in with_progress(parallel_reader, parallel_reader):
        if collector:
            collector.apply(sorted(chain(*shard_events), key=itemgetter(0)))
    reader, statistics = parallel_reader.reader, CallStatistics(groupings, every)
    profiler = FieldSizeProfiler() if fields else None
    for totals in parallel_reader.shard_totals:
        statistics.merge(*totals.statistics)
        if profiler and totals.profiler:
            profiler.merge(totals.profiler)
    if collector:
        statistics.resolve_applications(collector.state.applications)
    if as_json:
        records = profiler.iter_records() if profiler else statistics.to_records()
        write_stdout(b"".join(orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE) for record in records))
    else:
        lines = (
            stats_tables.format_field_sizes(profiler.compute_breakdowns())
            if profiler
            else stats_tables.format_statistics(statistics)
        )
        write_stdout("".join(f"{line}\n" for line in lines).encode())
    selected_count = (
        sum(counters.call_count for counters in statistics.groups.values()) if options.call_filter else None
    )
    failed_connections = sum(
        (totals.failed_connections for totals in parallel_reader.shard_totals), Counter[str]()
    )
    print_summary(reader.source.counters, reader.account, selected_count, failed_connections)


def _parse_groupings(option_values: tuple[str, ...]) -> list[str]:
    """Return the distinct grouping names in the comma-separated values of `--by`."""
    names = [name.strip().lower() for value in option_values for name in value.split(",")]
    names = list(dict.fromkeys("application" if name == "app" else name for name in names))
    for name in names:
        if name not in GROUPINGS:
            hint = "use --every 10s" if name == "time" else f"choose from {', '.join(GROUPINGS)}"
            raise YarnsniffError(f"--by cannot group by {name!r}: {hint}")
    return names
