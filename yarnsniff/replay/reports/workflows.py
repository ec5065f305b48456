"""Executes each kind of run to completion and returns its report.

Work that completed before an interrupt or a failed reset command is still reported. If none completed,
these functions raise KeyboardInterrupt or YarnsniffError.
"""

from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from yarnsniff.analyze.formatting import format_duration
from yarnsniff.errors import YarnsniffError
from yarnsniff.replay.api import ReplayResult, run_interruptible
from yarnsniff.replay.comparison.verdict import compare
from yarnsniff.replay.execution.repeated_runs import RepeatedRuns
from yarnsniff.replay.execution.runner import CallObserver
from yarnsniff.replay.execution.target_comparison import TargetComparison
from yarnsniff.replay.execution.target_runner import AnyTarget, TargetRunner, reset_targets
from yarnsniff.replay.planning.planner import Plan
from yarnsniff.replay.reduction import Minimizer
from yarnsniff.replay.reports.minimization import MinimizationReport
from yarnsniff.replay.reports.model import AbortReason
from yarnsniff.replay.reports.repeated_runs import RepeatedRunsReport
from yarnsniff.replay.reports.single_run import SingleRunReport
from yarnsniff.replay.reports.target_comparison import TargetComparisonReport


def run_once(
    plan: Plan, target: AnyTarget, reset_command: str | None = None, observer: CallObserver | None = None
) -> SingleRunReport:
    outcome = run_interruptible(TargetRunner(target).run(plan, observer))
    result = ReplayResult(plan, outcome, compare(plan, plan.recorded, outcome))
    return SingleRunReport(result, abort_reason=_run_until_aborted(reset_targets(reset_command)))


def run_repeatedly(
    repeated_runs: RepeatedRuns, reset_command: str | None = None, observer: CallObserver | None = None
) -> RepeatedRunsReport:
    abort_reason = _run_until_aborted(repeated_runs.run(reset_command, observer))
    _require_completed_run([run.error for run in repeated_runs.runs], abort_reason)
    return RepeatedRunsReport(repeated_runs, abort_reason=abort_reason)


def run_comparison(
    comparison: TargetComparison,
    plans: Sequence[Plan],
    reset_command: str | None = None,
    on_session: Callable[[], None] | None = None,
) -> TargetComparisonReport:
    abort_reason = _run_until_aborted(comparison.run(plans, reset_command, on_session))
    _require_completed_run([result.error for result in comparison.sessions], abort_reason)
    return TargetComparisonReport(comparison, abort_reason=abort_reason)


def run_minimizer(minimizer: Minimizer, budget: float, output_path: str) -> MinimizationReport:
    """Search for at most `budget` seconds. The minimizer's own callback writes `output_path`."""
    abort_reason = _run_until_aborted(minimizer.run(budget))
    if not (minimizer.progress.best or minimizer.progress.is_complete):
        raise abort_reason or YarnsniffError(
            f"--budget ({format_duration(budget)}) expired before the failure was reproduced"
        )
    return MinimizationReport(minimizer, output_path, abort_reason=abort_reason)


def _run_until_aborted(coroutine: Coroutine[Any, Any, object]) -> AbortReason | None:
    """Run `coroutine`, and return the interrupt or error that ended it, if any."""
    try:
        run_interruptible(coroutine)
    except (KeyboardInterrupt, YarnsniffError) as abort_reason:
        return abort_reason
    return None


def _require_completed_run(errors: list[str | None], abort_reason: AbortReason | None) -> None:
    """Raise unless `errors`, which has an entry for each run, shows that one completed."""
    if not errors:
        raise abort_reason or YarnsniffError("there is no session to replay")
    if all(errors):
        raise YarnsniffError(errors[0])
