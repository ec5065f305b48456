"""Reads the session in the FILE_OR_CAPTURE argument of `extract`, `replay`, `minimize` and `serve`."""

import sys
from collections import Counter
from collections.abc import Callable
from itertools import chain

import click

from yarnsniff.analyze.pipeline import CallPipeline
from yarnsniff.analyze.sessions import is_session_call
from yarnsniff.cli.console import print_clock_offsets, print_problem_counts
from yarnsniff.cli.options import ReadOptions
from yarnsniff.cli.pipeline_input import iter_steps, run_pipeline
from yarnsniff.dissect import CallReader
from yarnsniff.dissect.operations import WRITABLE_PROBLEM
from yarnsniff.dissect.parallel import LegacyDialectError
from yarnsniff.errors import YarnsniffError
from yarnsniff.replay.session.capture_observations import is_observation
from yarnsniff.replay.session.extraction import extract, require_match
from yarnsniff.replay.session.file_format import is_session_file, load
from yarnsniff.replay.session.model import Session
from yarnsniff.replay.session.scrubber import mask_recorded_errors, scrub_session

SOURCES_ARGUMENT = click.argument("captures", metavar="FILE_OR_CAPTURE...", nargs=-1, required=True)
APP_OPTION = click.option(
    "--app", metavar="ID", help="Select a session by attempt id, application id or sequence number."
)


def read_session(
    options: ReadOptions,
    app: str | None,
    keep_commands: bool = False,
    scrub_file: bool = False,
    jobs: int | None = 1,
) -> Session:
    """Return the session that `app` selects. A session file's requests are masked only if `scrub_file`."""

    def extract_session(pipeline: CallPipeline) -> Session:
        read_events = pipeline.offload_events(is_session_call)
        steps = iter_steps(pipeline, lambda result: is_session_call(result) or is_observation(result))
        return extract(chain.from_iterable(steps), app, keep_commands, read_events=read_events)

    if not any(map(is_session_file, options.captures)):
        return run_extraction(options, jobs, extract_session)
    session = require_match(load(require_single_file(options)), app)
    return scrub_session(session, keep_commands) if scrub_file else mask_recorded_errors(session)


def run_extraction[Value](
    options: ReadOptions, jobs: int | None, analyze: Callable[[CallPipeline], Value]
) -> Value:
    """Return the result of `analyze`. Print the clock offsets and what was not decoded, also if it fails."""

    def analyze_and_print(pipeline: CallPipeline) -> Value:
        try:
            return analyze(pipeline)
        finally:
            if not isinstance(sys.exception(), LegacyDialectError):  # the second run prints them
                _print_problems(pipeline.reader)

    return run_pipeline(options, jobs, analyze_and_print)[0]


def _print_problems(reader: CallReader) -> None:
    print_clock_offsets(reader.source.counters)
    problems = reader.problems.items()
    print_problem_counts(
        "Not decoded",
        Counter({cause: count for cause, count in problems if not cause.endswith(WRITABLE_PROBLEM)}),
    )


def require_single_file(options: ReadOptions) -> str:
    """Return the path of the session file. Raise YarnsniffError if there is another input or a filter."""
    if len(options.captures) > 1:
        raise YarnsniffError(f"a session file must be the only input, got {len(options.captures)} files")
    if options.call_filter:
        raise YarnsniffError(
            "--since and --until apply only to captures; in a session file, delete the lines"
        )
    return options.captures[0]
