"""The `sessions` command."""

from dataclasses import replace
from functools import partial

import click
import orjson

from yarnsniff.analyze.formatting import format_count, format_duration, format_time
from yarnsniff.analyze.pipeline import CallPipeline
from yarnsniff.analyze.sessions import CapturedSession, find_sessions, is_session_call
from yarnsniff.cli.console import print_summary, write_stdout
from yarnsniff.cli.options import (
    CAPTURES_ARGUMENT,
    DISPLAY_FILTER_OPTION,
    JOBS_OPTION,
    JSON_OPTION,
    ReadOptions,
    add_read_options,
)
from yarnsniff.cli.pipeline_input import iter_calls, run_pipeline
from yarnsniff.dissect import CallFilter
from yarnsniff.text_table import format_table

_COLUMNS = (
    "SESSION",
    "USER",
    "QUEUE",
    "START",
    "DURATION",
    "RM",
    "NODE",
    "LOCALIZER",
    "FAILED",
    "GRANTED",
    "",
)


@click.command()
@JSON_OPTION
@add_read_options(CAPTURES_ARGUMENT, DISPLAY_FILTER_OPTION)
@JOBS_OPTION
def command(options: ReadOptions, as_json: bool, jobs: int | None) -> None:
    """List the AM and localizer sessions in captures.

    A session is one application attempt: its calls to the ResourceManager and to NodeManagers, and the
    heartbeats of its containers' localizers. With filters, only sessions with a matching call are listed.
    """
    read_sessions = partial(_read_sessions, options.call_filter)
    sessions, reader = run_pipeline(replace(options, call_filter=None), jobs, read_sessions)
    if as_json:
        write_stdout(
            b"".join(
                orjson.dumps(session.to_dict(), option=orjson.OPT_APPEND_NEWLINE) for session in sessions
            )
        )
    elif sessions:
        click.echo(
            "\n".join(format_table([_COLUMNS, *map(_format_row, sessions)], right_aligned=range(4, 10)))
        )
    print_summary(reader.source.counters, reader.account)
    click.echo(
        format_count(len(sessions), "session") if sessions else "No AM or localizer session.", err=True
    )


def _read_sessions(call_filter: CallFilter | None, pipeline: CallPipeline) -> list[CapturedSession]:
    return find_sessions(
        iter_calls(pipeline, is_session_call),
        call_filter=pipeline.offload(call_filter) if call_filter else None,
        read_events=pipeline.offload_events(),
    )


def _format_row(session: CapturedSession) -> tuple[str, ...]:
    counters = session.counters
    notes = [
        session.final_status,
        "starts mid-session" if session.is_mid_session else None,
        None if counters.rm_calls else "no calls to the RM" if counters.node_calls else "localizer only",
        format_count(counters.failovers, "RM failover") if counters.failovers else None,
        f"dialect {session.dialect}" if session.dialect != "9" else None,
        session.name,
    ]
    return (
        session.label,
        session.user or "-",
        session.queue or "-",
        format_time(session.start_time),
        format_duration(session.end_time - session.start_time),
        f"{counters.rm_calls:,}",
        f"{counters.node_calls:,}",
        f"{counters.localizer_calls:,}",
        f"{counters.failed_calls:,}",
        f"{counters.granted_containers:,}",
        ", ".join(filter(None, notes)),
    )
