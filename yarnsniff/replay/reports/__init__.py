"""Reports of plans, replays and minimizations, and their text, JSON Lines and JUnit XML writers.

Each kind of run has a subclass of `ReplayReport`, and each writer accepts any of them:

    print(format_text(SingleRunReport(replay("session.jsonl", "recorded"))))
"""

from yarnsniff.replay.reports.minimization import MinimizationReport
from yarnsniff.replay.reports.model import ErrorReport, ReplayReport, ReportStatus
from yarnsniff.replay.reports.plan import PlanReport
from yarnsniff.replay.reports.repeated_runs import RepeatedRunsReport
from yarnsniff.replay.reports.single_run import SingleRunReport
from yarnsniff.replay.reports.target_comparison import TargetComparisonReport
from yarnsniff.replay.reports.writers import format_json_lines, format_junit, format_text

__all__ = [
    "ErrorReport",
    "MinimizationReport",
    "PlanReport",
    "RepeatedRunsReport",
    "ReplayReport",
    "ReportStatus",
    "SingleRunReport",
    "TargetComparisonReport",
    "format_json_lines",
    "format_junit",
    "format_text",
]
