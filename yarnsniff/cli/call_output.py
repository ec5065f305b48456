"""Prints the calls of captures, which the workers format."""

import sys
from collections import Counter
from collections.abc import Buffer
from itertools import chain
from operator import attrgetter, itemgetter

from yarnsniff.cli.console import print_summary, with_progress
from yarnsniff.cli.formatters.call_list import CallFormatter
from yarnsniff.cli.options import ReadOptions
from yarnsniff.dissect import CallOrNotice
from yarnsniff.dissect.processes import wrap_large_bytes
from yarnsniff.dissect.reducer import ShardReducer


class _NumberedFormatter(ShardReducer[list[tuple[int, Buffer]], tuple[int, Counter[str]]]):
    """Pairs each output with its packet number, by which the outputs of several processes are merged."""

    def __init__(self, as_json: bool, verbose: bool) -> None:
        self._formatter = CallFormatter(as_json, verbose)

    def __call__(self, results: list[CallOrNotice]) -> list[tuple[int, Buffer]]:
        outputs = map(wrap_large_bytes, self._formatter.render(results))
        return list(zip(map(attrgetter("packet_number"), results), outputs, strict=True))

    def get_totals(self) -> tuple[int, Counter[str]]:
        return self._formatter.call_count, self._formatter.failed_connections


def print_calls(options: ReadOptions, verbose: bool, as_json: bool, jobs: int | None) -> None:
    """Print the calls that `options` select, and then the summary."""
    shards = options.open_parallel_reader(jobs, lambda: _NumberedFormatter(as_json, verbose))
    # On a terminal, the output itself shows progress.
    for parts in with_progress(shards, shards, is_enabled=not sys.stdout.isatty()):
        sys.stdout.buffer.writelines(map(itemgetter(1), sorted(chain(*parts), key=itemgetter(0))))
        sys.stdout.buffer.flush()
    selected_count = sum(calls for calls, _ in shards.shard_totals) if options.call_filter else None
    failed_connections = sum((failed for _, failed in shards.shard_totals), Counter[str]())
    print_summary(shards.reader.source.counters, shards.reader.account, selected_count, failed_connections)
