"""The `minimize` command."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from time import monotonic

import click

from yarnsniff.analyze.formatting import format_count, format_duration
from yarnsniff.cli.cluster_input import (
    CLUSTER_OPTION,
    SCHEDULER_FILE_OPTION,
    is_cluster_input,
    read_cluster,
    reject_options,
)
from yarnsniff.cli.options import JSON_OPTION, ReadOptions, add_read_options
from yarnsniff.cli.output import open_output_file
from yarnsniff.cli.replay import print_report, print_warnings
from yarnsniff.cli.replay_options import RESET_OPTION, add_replay_options, require_target
from yarnsniff.cli.session_input import APP_OPTION, SOURCES_ARGUMENT, read_session
from yarnsniff.dissect.filters import parse_duration
from yarnsniff.replay.cluster import file_format as cluster_format
from yarnsniff.replay.cluster.api import minimize_cluster
from yarnsniff.replay.cluster.description import describe_cluster
from yarnsniff.replay.cluster.minimizer import ClusterMinimizer
from yarnsniff.replay.cluster.model import ClusterSession
from yarnsniff.replay.cluster.planning import make_cluster_plan
from yarnsniff.replay.execution.target_runner import AnyTarget, annotate_version_errors, start_targets
from yarnsniff.replay.options import Options
from yarnsniff.replay.reduction import Goal, MinimizationProgress, Minimizer
from yarnsniff.replay.reduction.partitions import SessionSize
from yarnsniff.replay.reports import ReplayReport
from yarnsniff.replay.reports.workflows import run_minimizer
from yarnsniff.replay.session.file_format import dumps
from yarnsniff.replay.target import Target
from yarnsniff.text import escape_unprintable


class _DiscardOutputError(Exception):
    """Leaves `open_output_file` without replacing the existing file."""


@click.command()
@APP_OPTION
@CLUSTER_OPTION
@SCHEDULER_FILE_OPTION
@click.option("-o", "--output", metavar="FILE", required=True, help="Rewritten after each improvement.")
@click.option(
    "--until",
    metavar="TEXT",
    help="Preserve the failure that matches TEXT, such as an exception or 'leak'; or `different`.",
)
@click.option(
    "--check",
    metavar="COMMAND",
    help="Run COMMAND after each candidate: exit 0 if $YARNSNIFF_APPLICATION reproduced the failure, else 1.",
)
@RESET_OPTION
@click.option(
    "--budget",
    metavar="DURATION",
    default="30m",
    show_default=True,
    help="Time limit; the best result so far is kept.",
)
@click.option(
    "--tries", type=click.IntRange(1, 1000), default=1, metavar="N", help="Runs per candidate, for a race."
)
@click.option(
    "-j",
    "--jobs",
    type=click.IntRange(1, 64),
    metavar="N",
    help="Concurrent candidates.  [default: 4 if they cannot affect each other, else 1]",
)
@JSON_OPTION
@add_read_options(SOURCES_ARGUMENT, filters=("since",))
@add_replay_options(default_speed="max")
def command(
    options: ReadOptions,
    target: AnyTarget | None,
    replay_options: Options,
    app: str | None,
    is_cluster: bool,
    scheduler_file: Path | None,
    output: str,
    until: str | None,
    check: str | None,
    reset_command: str | None,
    budget: str,
    tries: int,
    jobs: int | None,
    as_json: bool,
) -> None:
    """Shrink a session to the calls that reproduce its failure.

    It replays progressively smaller sessions, with fewer calls, then fewer asks and resources, then less idle
    time, and keeps those that still reproduce the session's first failure. Each run may harm the target as
    the incident did, so use a staging cluster.

    Exit codes: 0 the output reproduces the failure, 1 the target does not reproduce it, 2 a replay
    cannot reproduce it, or an error.
    """
    if not isinstance(target := require_target(target), Target):
        raise click.UsageError("minimize requires a real cluster, got --target recorded")
    if any(text is not None and not text.strip() for text in (until, check)):
        raise click.UsageError("--until and --check cannot be empty")
    if output in ("", "-"):
        raise click.UsageError(f"-o requires a file name, got {output!r}")
    budget_seconds, keep_commands = parse_duration(budget), replay_options.real_commands
    options = replace(options, show_secrets=keep_commands)
    with suppress(_DiscardOutputError), open_output_file(output, options, is_session=True):
        raise _DiscardOutputError  # an unwritable output is rejected before the first run

    def save_best_session(progress: MinimizationProgress) -> None:
        assert progress.best and progress.best_size
        with open_output_file(output, options, is_session=True) as file:
            file.write(dumps(progress.best.plan.session))
        _print_progress(f"{_format_stage(progress)}: {_format_size(progress.best_size)}")

    def save_best_cluster(stage: str, cluster: ClusterSession) -> None:
        with open_output_file(output, options, is_session=True) as file:
            file.writelines(cluster_format.iter_lines(cluster))
        _print_progress(f"{stage}: {describe_cluster(cluster)}")

    if is_cluster_input(options, is_cluster):
        unsupported = {"app": app, "check": check, "reset": reset_command, "tries": tries > 1, "jobs": jobs}
        reject_options("cannot be combined with --cluster", **unsupported)
        plan = make_cluster_plan(read_cluster(options), replay_options)
        cluster_minimizer = ClusterMinimizer(plan, until and until.strip(), save_best_cluster)
        _exit_with_report(
            minimize_cluster(cluster_minimizer, target, scheduler_file, budget_seconds, output), as_json
        )
    reject_options("requires --cluster", scheduler_file=scheduler_file)
    with annotate_version_errors(target, replay_options):
        session = read_session(replace(options, show_secrets=False), app, keep_commands)
    goal = Goal(until and until.strip(), check, reset_command, tries, jobs)
    minimizer = Minimizer(session, target, replay_options, goal, save_best_session)
    if minimizer.oracle.inconclusive_reason:  # no run follows, so no lab cluster is started
        targets = []
    else:
        targets = [target]
        _print_progress(f"Minimizing {_format_size(minimizer.progress.original_size)}")
        if minimizer.oracle.signature:
            _print_progress(f"Preserving {minimizer.oracle.signature.description}")
    try:
        with start_targets([minimizer.original], *targets), _show_status_line(minimizer):
            report = run_minimizer(minimizer, budget_seconds, output)
    except BaseException:
        print_warnings(minimizer.oracle.warnings)
        raise
    _exit_with_report(report, as_json)


def _exit_with_report(report: ReplayReport, as_json: bool) -> None:
    print_report(report, as_json)
    print_warnings(report.warnings)
    sys.exit(report.exit_code)


@contextmanager
def _show_status_line(minimizer: Minimizer) -> Iterator[None]:
    """Show the elapsed time, the stage and the run count, if stderr is a terminal."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.live import Live

    def format_status() -> str:
        return f"{_format_stage(minimizer.progress)}, run {minimizer.oracle.run_count:,}"

    with Live(get_renderable=format_status, console=Console(stderr=True), transient=True):
        yield


def _print_progress(line: str) -> None:
    print(escape_unprintable(line), file=sys.stderr, flush=True)


def _format_stage(progress: MinimizationProgress) -> str:
    return f"{format_duration(monotonic() - progress.start_time):>7}  {progress.stage}"


def _format_size(size: SessionSize) -> str:
    calls, items = format_count(size.calls, "call"), format_count(size.items, "repeated item")
    return f"{calls} with {items} over {format_duration(size.seconds)}"
