"""Runs a command's analysis of captures on a `CallPipeline`."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from yarnsniff.analyze.pipeline import CallPipeline, ResultPredicate
from yarnsniff.cli.console import with_progress
from yarnsniff.cli.options import ReadOptions
from yarnsniff.dissect import Call, CallOrNotice, CallReader
from yarnsniff.dissect.parallel import LegacyDialectError


def run_pipeline[Value](
    options: ReadOptions, jobs: int | None, analyze: Callable[[CallPipeline], Value]
) -> tuple[Value, CallReader]:
    """Return the result of `analyze`, and the reader with the counters.

    If the capture has a legacy dialect, `analyze` is called a second time, with one job.
    """
    with suppress(LegacyDialectError):
        pipeline = CallPipeline(partial(options.open_parallel_reader, jobs))
        return analyze(pipeline), pipeline.reader
    pipeline = CallPipeline(partial(options.open_parallel_reader, 1))
    return analyze(pipeline), pipeline.reader


def iter_steps(
    pipeline: CallPipeline, is_selected: ResultPredicate | None = None
) -> Iterator[list[CallOrNotice]]:
    """Yield the steps of `pipeline`, and show its progress."""
    return with_progress(pipeline.iter_steps(is_selected), pipeline.parallel_reader)


def iter_calls(pipeline: CallPipeline, is_selected: ResultPredicate | None = None) -> Iterator[Call]:
    """Iterate over the calls of `pipeline`, and show its progress."""
    return (call for results in iter_steps(pipeline, is_selected) for call in results if type(call) is Call)
