"""The report of `minimize`."""

import math
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from time import monotonic

from yarnsniff.analyze.formatting import format_count, format_duration
from yarnsniff.replay.comparison.verdict import compare
from yarnsniff.replay.planning.planner import make_plan
from yarnsniff.replay.reduction import Minimizer
from yarnsniff.replay.reduction.failure_signature import format_failure
from yarnsniff.replay.reduction.oracle import Reproduction
from yarnsniff.replay.reports.common import build_notes_section
from yarnsniff.replay.reports.model import (
    Conclusion,
    JsonRecord,
    ReplayReport,
    ReportBlock,
    ReportSection,
    ReportStatus,
)
from yarnsniff.replay.reports.plan import build_plan_table
from yarnsniff.replay.session.file_format import dumps, loads
from yarnsniff.text import escape_unprintable

_MAX_LISTED_CALL_COUNT = 40


@dataclass
class MinimizationReport(ReplayReport):
    """Reports the smallest session that `minimizer` found, which was written to `output_path`."""

    minimizer: Minimizer
    output_path: str

    def __post_init__(self) -> None:
        self._progress, self._oracle = self.minimizer.progress, self.minimizer.oracle
        self._duration = monotonic() - self._progress.start_time

    def build_conclusion(self) -> Conclusion:
        progress = self._progress
        if reason := self._oracle.inconclusive_reason:
            summary = f"{reason}. Nothing was run; --until selects another failure."
            return Conclusion(ReportStatus.INCONCLUSIVE, summary)
        runs = f"{format_count(self._oracle.run_count, 'run')} in {format_duration(self._duration)}"
        if not progress.best:
            summary = f"the failure did not occur on the target ({runs}). See --until; for a race, --tries."
            return Conclusion(ReportStatus.NOT_REPRODUCED, summary)
        calls = format_count(len(progress.best.plan.session.steps), "call")
        return Conclusion(
            ReportStatus.UNCONFIRMED if progress.is_confirmed is False else ReportStatus.MINIMIZED,
            f"from {progress.original_size.calls:,} to {calls} ({runs}), written to {self.output_path}",
        )

    def list_cleanup_warnings(self) -> list[str]:
        return self._oracle.warnings

    def build_blocks(self) -> Iterator[ReportBlock]:
        if not (best := self._progress.best):
            yield ReportSection("The complete session failed with", self._oracle.observed_failures)
            return
        # Reloading gives the calls the line numbers that they have in the output file.
        output_plan = make_plan(loads(dumps(best.plan.session)), replace(best.plan.options, speed=1.0))
        if len(output_plan.planned_calls) <= _MAX_LISTED_CALL_COUNT:
            yield build_plan_table(output_plan)
        evidence = (
            format_failure(output_plan, best.signature.failures[0]) if best.signature else "--check passed"
        )
        yield ReportSection(f"Reproduced by {best.outcome.application}", [evidence])
        yield build_notes_section(list(self._iter_notes(best)))

    def build_records(self) -> Iterator[JsonRecord]:
        progress, best = self._progress, self._progress.best
        yield {
            "shown": best is not None,
            "inconclusive_reason": self._oracle.inconclusive_reason,
            "confirmed": progress.is_confirmed,
            "stopped": self._get_stop_reason(),
            "output": best and escape_unprintable(self.output_path),
            "fault": best and best.signature and best.signature.description,
            "application": best and best.outcome.application,
            "speed": best and ("max" if best.plan.options.speed == math.inf else best.plan.options.speed),
            "before": progress.original_size._asdict(),
            "after": progress.best_size and progress.best_size._asdict(),
            "lines": best and [step.line for step in best.plan.session.steps],
            "observed_failures": [] if best else self._oracle.observed_failures,
            "runs": self._oracle.run_count,
            "seconds": round(self._duration, 3),
        }

    def _get_stop_reason(self) -> str | None:
        """Return why the search ended early, or None if it completed."""
        if self.abort_reason:
            return "interrupted" if isinstance(self.abort_reason, KeyboardInterrupt) else "error"
        return None if self._progress.is_complete else "timeout"

    def _iter_notes(self, best: Reproduction) -> Iterator[str]:
        if stop_reason := self._get_stop_reason():
            yield f"Stopped early ({stop_reason}). To continue, minimize {shlex.quote(self.output_path)}."
        if (speed := best.plan.options.speed) != 1:
            yield f"It was reproduced with --speed {'max' if speed == math.inf else f'{speed:g}'}."
        if compare(best.plan, best.plan.recorded, best.outcome).differences:
            yield "Some recorded results in the file differ from this target's, so replay exits with 1."
        if self._progress.is_confirmed is False:
            yield (
                "The confirmation run did not reproduce the failure."
                " For a race, use --tries; if the failure kills the target, use --reset."
            )
