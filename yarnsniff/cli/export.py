"""The `export` command."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain

import click

from yarnsniff.analyze.formatting import format_count
from yarnsniff.cli.console import (
    ConnectionFailureCounter,
    print_problem_counts,
    print_summary,
    with_progress,
)
from yarnsniff.cli.options import (
    CAPTURES_ARGUMENT,
    DISPLAY_FILTER_OPTION,
    JOBS_OPTION,
    SHOW_SECRETS_OPTION,
    ReadOptions,
    add_read_options,
)
from yarnsniff.cli.output import open_output_file
from yarnsniff.dissect import CallOrNotice, Notice
from yarnsniff.dissect.reducer import ShardReducer
from yarnsniff.export.pcapng.exporter import EXPORT_MARKER, ExportTotals, PcapngExporter, write_pcapng
from yarnsniff.export.pcapng.packets import encode_packet_headers
from yarnsniff.text import escape_unprintable

_EXPORT_MARKERS = (b"PAR1", EXPORT_MARKER.encode())


@click.command()
@click.option("--pcapng", metavar="FILE", help="Write the calls' packets, with a comment on each message.")
@click.option("--parquet", metavar="FILE", help="Write one row for each call and failed handshake.")
@add_read_options(CAPTURES_ARGUMENT, DISPLAY_FILTER_OPTION, SHOW_SECRETS_OPTION)
@JOBS_OPTION
def command(options: ReadOptions, pcapng: str | None, parquet: str | None, jobs: int | None) -> None:
    """Write calls as Parquet, or as pcapng annotated for Wireshark.

    Secrets are masked in both. Messages that cannot be masked are omitted and counted.
    FILE may be - for standard output.

    \b
      yarnsniff export --pcapng ticket.pcapng --app 7 rm.pcap
      yarnsniff export --parquet calls.parquet captures/
    """
    if pcapng and not parquet:
        _export_pcapng(options, pcapng, jobs)
    elif parquet and not pcapng:
        _export_parquet(options, parquet, jobs)
    else:
        raise click.UsageError("Give either --pcapng FILE or --parquet FILE.")


def _export_pcapng(options: ReadOptions, output_name: str, jobs: int | None) -> None:
    create_exporter = partial(PcapngExporter, options.call_filter, options.show_secrets)
    with open_output_file(output_name, options, _EXPORT_MARKERS) as file:
        shards = replace(options, call_filter=None).open_parallel_reader(
            jobs, create_exporter, encode_packet_headers
        )
        packet_count = write_pcapng(with_progress(shards, shards), file, options.show_secrets)
    totals = sum(shards.shard_totals, ExportTotals())
    selected_count = totals.selected_count if options.call_filter else None
    print_summary(shards.reader.source.counters, shards.reader.account, selected_count)
    print_problem_counts("Omitted", totals.omitted_counts)
    print_problem_counts("Overwritten with zeros", totals.zeroed_counts)
    _print_written(
        f"{format_count(totals.call_count, 'call')} in {format_count(packet_count, 'packet')}", output_name
    )


class _RowReducer(ShardReducer[list[bytes], tuple[int, Counter[str]]]):
    """Encodes the rows of one shard, and counts its failed connections."""

    def __init__(self, encode_rows: Callable[[list[CallOrNotice]], list[bytes]]) -> None:
        self._encode_rows = encode_rows
        self._failed_connections, self._handshake_count = ConnectionFailureCounter(), 0

    def __call__(self, results: list[CallOrNotice]) -> list[bytes]:
        for result in results:
            if isinstance(result, Notice):
                self._failed_connections.record(result)
                self._handshake_count += result.is_record
        return self._encode_rows(results)

    def get_totals(self) -> tuple[int, Counter[str]]:
        return self._handshake_count, self._failed_connections


def _export_parquet(options: ReadOptions, output_name: str, jobs: int | None) -> None:
    from yarnsniff.export.parquet import encode_rows, merge_rows, write_parquet  # imports pyarrow

    with open_output_file(output_name, options, _EXPORT_MARKERS) as file:
        shards = options.open_parallel_reader(jobs, partial(_RowReducer, encode_rows))
        rows = chain.from_iterable(map(merge_rows, with_progress(shards, shards)))
        row_count = write_parquet(rows, file)
    handshake_count = sum(count for count, _ in shards.shard_totals)
    call_count = row_count - handshake_count
    print_summary(
        shards.reader.source.counters,
        shards.reader.account,
        call_count if options.call_filter else None,
        sum((failed for _, failed in shards.shard_totals), Counter[str]()),
    )
    handshakes = f" and {format_count(handshake_count, 'failed handshake')}" if handshake_count else ""
    _print_written(format_count(call_count, "call") + handshakes, output_name)


def _print_written(contents: str, output_name: str) -> None:
    click.echo(
        escape_unprintable(f"Wrote {contents} to {'standard output' if output_name == '-' else output_name}"),
        err=True,
    )
