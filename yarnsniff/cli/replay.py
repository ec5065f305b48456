"""The `replay` command."""

import gc
import resource
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import click

from yarnsniff.analyze.formatting import format_count, format_duration
from yarnsniff.cli.cluster_input import (
    CLUSTER_OPTION,
    SCHEDULER_FILE_OPTION,
    SCHEDULER_FILE_TYPE,
    is_cluster_input,
    read_cluster,
    reject_options,
)
from yarnsniff.cli.console import should_use_color, write_stdout
from yarnsniff.cli.options import JSON_OPTION, ReadOptions, add_read_options
from yarnsniff.cli.output import open_output_file
from yarnsniff.cli.replay_against import read_plans
from yarnsniff.cli.replay_options import (
    RESET_OPTION,
    add_replay_options,
    parse_against_target,
    require_target,
)
from yarnsniff.cli.session_input import APP_OPTION, SOURCES_ARGUMENT, read_session
from yarnsniff.errors import YarnsniffError
from yarnsniff.replay.cluster.api import check_scheduler_file, replay_cluster
from yarnsniff.replay.cluster.planning import make_cluster_plan
from yarnsniff.replay.cluster.report import ClusterPlanReport
from yarnsniff.replay.execution.repeated_runs import RepeatedRuns
from yarnsniff.replay.execution.target_comparison import TargetComparison
from yarnsniff.replay.execution.target_runner import (
    AnyTarget,
    annotate_version_errors,
    format_target,
    start_targets,
)
from yarnsniff.replay.options import Options
from yarnsniff.replay.planning.planner import Plan, make_plan
from yarnsniff.replay.reports import (
    ErrorReport,
    PlanReport,
    ReplayReport,
    format_json_lines,
    format_junit,
    format_text,
)
from yarnsniff.replay.reports.workflows import run_comparison, run_once, run_repeatedly
from yarnsniff.replay.target import Target
from yarnsniff.text import escape_unprintable

_MAX_COPY_COUNT, _MAX_REPEAT_COUNT = 5000, 1_000_000
_FILE_DESCRIPTORS_PER_COPY = 16


@click.command()
@APP_OPTION
@CLUSTER_OPTION
@SCHEDULER_FILE_OPTION
@click.option(
    "--against-scheduler-file",
    type=SCHEDULER_FILE_TYPE,
    metavar="XML",
    help="The same for the lab of --against, to compare two configurations.",
)
@click.option(
    "--against",
    metavar="OTHER",
    help="Compare the target with OTHER (an address, lab:RELEASE or a --conf directory), in every session.",
)
@click.option(
    "--repeat",
    "repeat_count",
    type=click.IntRange(1, _MAX_REPEAT_COUNT),
    metavar="N",
    help="Run N times, and count the outcomes.",
)
@click.option(
    "--copies",
    "copy_count",
    type=click.IntRange(1, _MAX_COPY_COUNT),
    metavar="N",
    help="Run N copies concurrently, and measure latencies.",
)
@RESET_OPTION
@click.option("--dry-run", is_flag=True, help="Print the plan, and send nothing.")
@JSON_OPTION
@click.option("--junit", "junit_path", metavar="FILE", help="Also write the verdict as JUnit XML.")
@add_read_options(SOURCES_ARGUMENT, filters=("since", "until"))
@add_replay_options()
def command(
    options: ReadOptions,
    target: AnyTarget | None,
    replay_options: Options,
    app: str | None,
    is_cluster: bool,
    scheduler_file: Path | None,
    against_scheduler_file: Path | None,
    against: str | None,
    repeat_count: int | None,
    copy_count: int | None,
    reset_command: str | None,
    dry_run: bool,
    as_json: bool,
    junit_path: str | None,
) -> None:
    """Re-send a session to a cluster and compare the responses.

    The replay registers as an unmanaged AM on the target. Containers run a stub command that exits as
    recorded; no recorded command, environment, credential or resource URL is sent. With `--target recorded`,
    the responses come from the recording, and no cluster is needed.

    With --cluster, it replays all nodes, clients and applications on a ResourceManager that has no node.

    Reproducing a bug can harm the target: a session may crash a NodeManager or starve a queue there just as
    it did when it was recorded. Use a staging cluster.

    Exit codes: 0 it behaved as recorded, 1 it differed, 2 the test was inconclusive or could not be run.
    """

    def read_plan() -> Plan:
        with annotate_version_errors(None if dry_run else target, replay_options):
            return make_plan(read_session(options, app, replay_options.real_commands), replay_options)

    def run_replay(target: AnyTarget) -> ReplayReport:
        if is_cluster:
            first = _require_real_target(target)
            second = None if against is None else _require_real_target(parse_against_target(against))
            files = (scheduler_file, against_scheduler_file)
            return replay_cluster(
                read_cluster(options), first, replay_options, against=second, scheduler_files=files
            )
        if against is not None:
            other = parse_against_target(against)
            comparison = TargetComparison(target, other)
            plans, comparison.skipped_sessions = read_plans(options, app, replay_options)
            title = f"{format_count(len(plans), 'session')} on {' and '.join(comparison.labels)}"
            with start_targets(plans, target, other), _show_progress(title, len(plans)) as advance:
                return run_comparison(comparison, plans, reset_command, advance)
        plan = read_plan()
        workload = _describe_workload(plan, target, repeat_count or 1, copy_count or 1)
        with start_targets([plan], target), _show_progress(*workload) as advance:
            if not (repeat_count or copy_count):
                return run_once(plan, target, reset_command, advance)
            repeated_runs = RepeatedRuns(plan, target, repeat_count or 1, copy_count or 1)
            _configure_process(repeated_runs.copy_count)
            return run_repeatedly(repeated_runs, reset_command, advance)

    if against is not None and (repeat_count or copy_count):
        raise click.UsageError("--against cannot be combined with --repeat or --copies")
    if is_cluster := is_cluster_input(options, is_cluster):
        unsupported = {"app": app, "repeat": repeat_count, "copies": copy_count, "reset": reset_command}
        reject_options("cannot be combined with --cluster", **unsupported)
        reject_options(
            "requires --against", against_scheduler_file=against is None and against_scheduler_file
        )
    else:
        reject_options(
            "requires --cluster", scheduler_file=scheduler_file, against_scheduler_file=against_scheduler_file
        )
    if dry_run and is_cluster:
        check_scheduler_file(None, scheduler_file)
        check_scheduler_file(None, against_scheduler_file)
        print_report(ClusterPlanReport(make_cluster_plan(read_cluster(options), replay_options)), as_json)
        return
    if dry_run:
        print_report(PlanReport(read_plan(), target), as_json)
        return
    target = require_target(target)
    report = _run_with_junit_file(lambda: run_replay(target), junit_path, options)
    print_report(report, as_json)
    print_warnings(report.warnings)
    sys.exit(report.exit_code)


def print_report(report: ReplayReport, as_json: bool) -> None:
    if as_json:
        write_stdout(format_json_lines(report))
    else:  # click removes the styles if stdout is not a terminal
        click.echo(format_text(report, use_color=True), color=should_use_color())


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in dict.fromkeys(warnings):
        click.echo(escape_unprintable(f"Warning: {warning}"), err=True)


def _run_with_junit_file(
    run: Callable[[], ReplayReport], path: str | None, options: ReadOptions
) -> ReplayReport:
    """Call `run`, and write its report or its error to `path`, which is opened before anything is sent."""
    if not path:
        return run()
    with open_output_file(path, options) as junit_file:
        try:
            report = run()
        except YarnsniffError as error:
            report = ErrorReport(error)
        junit_file.write(format_junit(report))
    if isinstance(report, ErrorReport):
        raise report.error
    return report


def _configure_process(copy_count: int) -> None:
    """Raise the file descriptor limit and the garbage collection threshold for `copy_count` copies."""
    descriptor_count = copy_count * _FILE_DESCRIPTORS_PER_COPY  # the usual soft limit is 1,024
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft_limit < descriptor_count:
        soft_limit = min(descriptor_count, hard_limit) if hard_limit >= 0 else descriptor_count
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))
    if copy_count > 1:
        # A full collection traverses every response so far, and stalls all copies meanwhile.
        gc.set_threshold(700, 10, 10_000)


def _describe_workload(plan: Plan, target: AnyTarget, repeat_count: int, copy_count: int) -> tuple[str, int]:
    """Return the title of the progress bar and the total number of calls."""
    calls = [call for call in plan.planned_calls if not call.skip_reason]
    duration = repeat_count * (calls[-1].step.at - calls[0].step.at) / plan.options.speed
    call_count = len(calls) * repeat_count * copy_count
    estimate = f", about {format_duration(duration)}" if duration >= 1 else ""
    return f"{format_count(call_count, 'call')} to {format_target(target)}{estimate}", call_count


@contextmanager
def _show_progress(title: str, total: int) -> Iterator[Callable[..., None] | None]:
    """Yield a function that advances a progress bar, or None if stderr is not a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn())
    with Progress(*columns, TimeElapsedColumn(), console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task(title, total=total)
        yield lambda *_: progress.advance(task)


def _require_real_target(target: AnyTarget) -> Target:
    if not isinstance(target, Target):
        raise click.UsageError("--cluster requires a real ResourceManager, such as --target lab:3.4.2")
    return target
