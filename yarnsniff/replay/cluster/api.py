"""The synchronous entry points of a cluster replay."""

import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from yarnsniff.dissect import read
from yarnsniff.errors import YarnsniffError
from yarnsniff.replay.api import run_interruptible
from yarnsniff.replay.cluster import file_format
from yarnsniff.replay.cluster.anonymization import sanitize_cluster
from yarnsniff.replay.cluster.extraction import extract_cluster
from yarnsniff.replay.cluster.minimizer import ClusterMinimizationReport, ClusterMinimizer
from yarnsniff.replay.cluster.model import ClusterSession
from yarnsniff.replay.cluster.outcome import ClusterOutcome
from yarnsniff.replay.cluster.planning import ClusterPlan, make_cluster_plan
from yarnsniff.replay.cluster.report import ClusterReport
from yarnsniff.replay.cluster.runner import run_cluster
from yarnsniff.replay.cluster.scheduler_file import read_capacity_properties
from yarnsniff.replay.cluster.target import ClusterTarget, open_cluster_target
from yarnsniff.replay.errors import ReplayError
from yarnsniff.replay.options import Options
from yarnsniff.replay.session.file_format import is_session_file
from yarnsniff.replay.target import Target

_DESCRIPTORS_PER_NODE, _DESCRIPTORS_PER_APPLICATION, _SPARE_DESCRIPTOR_COUNT = 2, 4, 256


def replay_cluster(
    source: ClusterSession | str | os.PathLike[str],
    target: Target | str,
    options: Options | None = None,
    *,
    against: Target | None = None,
    scheduler_files: tuple[Path | None, Path | None] = (None, None),
) -> ClusterReport:
    """Replay `source`, a cluster session or the path of a cluster file or capture, on `target`.

    The run is compared with the recording or, if `against` is given, with a second run there.
    `scheduler_files` configure lab targets: `target`, then `against`. Errors are YarnsniffError.
    """
    if not isinstance(source, ClusterSession):
        source = (
            sanitize_cluster(file_format.load(source))
            if is_session_file(source)
            else extract_cluster(read(source))
        )
    plan, target = (
        make_cluster_plan(source, options),
        Target.at(target) if isinstance(target, str) else target,
    )
    if against:
        check_scheduler_file(against, scheduler_files[1])  # the first run may take hours
    first = _run_once(plan, target, scheduler_files[0])
    if against is None:
        return ClusterReport(plan, plan.recorded, first)
    second = _run_once(plan, against, scheduler_files[1])
    if first.label == second.label:
        names = [path.name if path else "recorded queues" for path in scheduler_files]
        first, second = (
            replace(outcome, label=f"{outcome.label} ({name})")
            for outcome, name in zip(
                (first, second), names if names[0] != names[1] else ("first", "second"), strict=True
            )
        )
    return ClusterReport(plan, first, second)


def minimize_cluster(
    minimizer: ClusterMinimizer, target: Target, scheduler_file: Path | None, budget: float, output_path: str
) -> ClusterMinimizationReport:
    """Search for at most `budget` seconds. After an interrupt or an error, report the best result so far."""
    with prepare_target(minimizer.plan, target, scheduler_file) as running_target:
        try:
            run_interruptible(minimizer.run(running_target, budget))
        except (KeyboardInterrupt, YarnsniffError) as abort_reason:
            if minimizer.best is None:
                raise
            return ClusterMinimizationReport(minimizer, output_path, abort_reason=abort_reason)
    if not (minimizer.best or minimizer.is_complete):
        raise ReplayError("--budget expired before the failure was reproduced")
    return ClusterMinimizationReport(minimizer, output_path)


def check_scheduler_file(target: Target | None, path: Path | None) -> None:
    """Raise YarnsniffError if `path` is given, and is no scheduler file or cannot configure `target`."""
    if path:
        if target and not target.lab:
            raise ReplayError(f"a scheduler file configures only a lab:RELEASE target, got {target}")
        read_capacity_properties(path)


def _run_once(plan: ClusterPlan, target: Target, scheduler_file: Path | None) -> ClusterOutcome:
    with prepare_target(plan, target, scheduler_file) as running_target:
        return run_interruptible(run_cluster(plan, running_target))


@contextmanager
def prepare_target(plan: ClusterPlan, target: Target, scheduler_file: Path | None) -> Iterator[ClusterTarget]:
    """Raise this process's limit of open files for the sockets of `plan`, and yield the running `target`."""
    check_scheduler_file(target, scheduler_file)
    required_count = (
        _DESCRIPTORS_PER_NODE * len(plan.session.nodes)
        + _DESCRIPTORS_PER_APPLICATION * len(plan.applications)
        + _SPARE_DESCRIPTOR_COUNT
    )
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard_limit < required_count:
        raise ReplayError(
            f"this replay needs {required_count:,} open files, but `ulimit -Hn` is {hard_limit:,}"
        )
    if 0 <= soft_limit < required_count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (required_count, hard_limit))
    with open_cluster_target(target, plan, scheduler_file) as running_target:
        yield running_target
