"""The `timeline` command."""

from dataclasses import replace
from functools import partial

import click
import orjson

from yarnsniff.analyze.formatting import format_count
from yarnsniff.analyze.pipeline import CallPipeline
from yarnsniff.analyze.state_collector import StateCollector
from yarnsniff.analyze.timeline import (
    GROUP_KEYS,
    AttemptTimeline,
    compute_phase_percentiles,
    compute_timelines,
)
from yarnsniff.cli.console import print_summary, write_stdout
from yarnsniff.cli.formatters.timeline import format_percentiles, format_timelines
from yarnsniff.cli.options import (
    CAPTURES_ARGUMENT,
    DISPLAY_FILTER_OPTION,
    JOBS_OPTION,
    JSON_OPTION,
    ReadOptions,
    add_read_options,
)
from yarnsniff.cli.pipeline_input import iter_steps, run_pipeline
from yarnsniff.dissect import Call, CallFilter
from yarnsniff.errors import YarnsniffError


@click.command()
@click.option(
    "--by",
    metavar="KEY",
    multiple=True,
    help=f"Show percentiles by {', '.join(GROUP_KEYS)}; or by several, with commas.",
)
@JSON_OPTION
@add_read_options(CAPTURES_ARGUMENT, DISPLAY_FILTER_OPTION)
@JOBS_OPTION
def command(options: ReadOptions, by: tuple[str, ...], as_json: bool, jobs: int | None) -> None:
    """Show where each application attempt spent its time.

    With filters, only applications with a matching call are shown: every call is still analyzed.
    """
    group_by = list(dict.fromkeys(key.strip().lower() for value in by for key in value.split(",")))
    for key in group_by:
        if key not in GROUP_KEYS:
            raise YarnsniffError(f"--by cannot group by {key!r}: choose from {', '.join(GROUP_KEYS)}")
    read_timelines = partial(_read_timelines, options.call_filter)
    timelines, reader = run_pipeline(replace(options, call_filter=None), jobs, read_timelines)
    groups = compute_phase_percentiles(timelines, group_by) if group_by else []
    if as_json:
        records = groups if group_by else map(AttemptTimeline.to_dict, timelines)
        write_stdout(b"".join(orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE) for record in records))
    elif timelines:
        lines = format_percentiles(groups, group_by) if group_by else format_timelines(timelines)
        write_stdout("".join(f"{line}\n" for line in lines).encode())
    print_summary(reader.source.counters, reader.account)
    click.echo(format_count(len(timelines), "attempt") if timelines else "No application attempt.", err=True)


def _read_timelines(call_filter: CallFilter | None, pipeline: CallPipeline) -> list[AttemptTimeline]:
    """Return the timelines of the applications that have a call which passes `call_filter`."""
    collector, selected_ids = StateCollector(pipeline.offload_events()), set[str | None]()
    is_selected = pipeline.offload(call_filter) if call_filter else None
    for results in iter_steps(pipeline):
        collector.feed(results)
        if is_selected:
            for call in results:
                if type(call) is Call and call.application not in selected_ids and is_selected(call):
                    selected_ids.add(call.application)
    timelines = compute_timelines(collector.state)
    owners = pipeline.reader.dissector.context.application_owners
    for timeline in timelines:
        application = timeline.application
        application.user = owners.get(application.id, application.user)
    return [each for each in timelines if not call_filter or each.application.id in selected_ids]
