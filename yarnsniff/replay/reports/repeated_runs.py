"""The report of `replay --repeat` and `replay --copies`."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from yarnsniff.analyze.formatting import format_count, format_duration
from yarnsniff.replay.comparison.failures import Failure, find_failures, find_unreplayed_dependency
from yarnsniff.replay.comparison.verdict import Difference, Verdict
from yarnsniff.replay.execution.repeated_runs import (
    MAX_ON_TIME_DELAY,
    Percentiles,
    RepeatedRuns,
    RunResult,
    compute_confidence_interval,
)
from yarnsniff.replay.execution.target_runner import RECORDED_TARGET, format_target
from yarnsniff.replay.planning.planner import get_line_number
from yarnsniff.replay.reports import common, verdicts
from yarnsniff.replay.reports.descriptions import list_plan_notes
from yarnsniff.replay.reports.model import (
    Conclusion,
    JsonRecord,
    JUnitCase,
    JUnitSuite,
    ReplayReport,
    ReportBlock,
    ReportLine,
    ReportSection,
    ReportStatus,
    ReportTable,
    indent_line,
)

_SATURATED_CPU_FRACTION = 0.8  # of one core


class _OccurrenceRate(NamedTuple):
    occurrence_count: int
    run_count: int

    def __str__(self) -> str:
        low, high = compute_confidence_interval(*self)
        interval = f"{math.floor(low * 100 + 1e-9)}% to {math.ceil(high * 100 - 1e-9)}%"
        return (
            f"{self.occurrence_count:,} of {format_count(self.run_count, 'run')}"
            f" ({self.occurrence_count / self.run_count:.0%}; 95% confidence interval {interval})"
        )

    def to_record(self) -> JsonRecord:
        interval = [round(bound, 4) for bound in compute_confidence_interval(*self)]
        return {"runs": self.occurrence_count, "interval": interval}


@dataclass
class RepeatedRunsReport(ReplayReport):
    """Reports how often each failure and difference occurred. At least one run must have completed."""

    repeated_runs: RepeatedRuns

    @cached_property
    def _completed_runs(self) -> list[RunResult]:
        return [run for run in self.repeated_runs.runs if not run.error]

    @cached_property
    def _verdicts(self) -> list[Verdict]:
        return [run.verdict for run in self.repeated_runs.runs if run.verdict]

    @cached_property
    def _same_count(self) -> int:
        return sum(verdict.same for verdict in self._verdicts)

    def build_conclusion(self) -> Conclusion:
        completed_count = len(self._completed_runs)
        status = verdicts.combine_statuses(self._verdicts)
        summary = f"as recorded in {self._same_count:,} of {format_count(completed_count, 'run')}"
        if status is ReportStatus.INCONCLUSIVE:
            reasons = [each.inconclusive_reasons[0] for each in self._verdicts if not each.same]
            summary = f"{reasons[0]} (in {len(reasons):,} of {format_count(completed_count, 'run')})"
        return Conclusion(
            status,
            summary,
            len(self.repeated_runs.runs) - completed_count,
        )

    def list_cleanup_warnings(self) -> list[str | None]:
        return [run.cleanup_warning for run in self.repeated_runs.runs]

    def build_blocks(self) -> Iterator[ReportBlock]:
        plan, runs = self.repeated_runs.plan, self.repeated_runs.runs
        metrics, target = self.repeated_runs.metrics, self.repeated_runs.target
        is_concurrent = self.repeated_runs.copy_count > 1
        concurrency = f", up to {metrics.peak_concurrency:,} at once" if is_concurrent else ""
        summary = [
            f"Replayed {plan.session.attempt or 'the session'} on {format_target(target)}",
            f"{format_count(len(runs), 'run')}{concurrency}, in {format_duration(metrics.duration)}",
        ]
        yield ReportSection(None, summary)
        if target == RECORDED_TARGET:
            yield ReportSection(None, [common.RECORDED_TARGET_NOTE])
        failure_lines = common.iter_truncated_lines(self._failure_rates, self._iter_failure_lines)
        yield ReportSection("Recorded failures", list(failure_lines))
        difference_lines = common.iter_truncated_lines(self._difference_rates, self._iter_difference_lines)
        yield ReportSection("Differences", list(difference_lines))
        yield verdicts.build_simulations_section(plan)
        yield from verdicts.iter_verdict_sections(self._verdicts)
        yield _build_percentile_table("Latency", metrics.latencies)
        if is_concurrent:
            yield self._build_delay_table()
        yield common.build_errors_section("Errors", ((f"run {run.number}", run.error) for run in runs))
        yield common.build_notes_section(list_plan_notes(plan))

    def build_records(self) -> Iterator[JsonRecord]:
        plan, metrics = self.repeated_runs.plan, self.repeated_runs.metrics
        delay_counts = metrics.delay_counts
        yield {
            **verdicts.build_verdict_record(self._verdicts),
            "attempt": plan.session.attempt,
            "target": format_target(self.repeated_runs.target),
            "seconds": round(metrics.duration, 3),
            "cpu_seconds": round(metrics.cpu_seconds, 3),
            "completed": len(self._completed_runs),
            "as_recorded": self._same_count,
            "peak_concurrency": metrics.peak_concurrency,
            "happened_again": [
                common.build_failure_record(plan, failure) | rate.to_record()
                for failure, rate in self._failure_rates
            ],
            "differences": [
                common.build_difference_record(plan, difference) | rate.to_record()
                for difference, rate in self._difference_rates
            ],
            "simulated": [verdicts.build_simulation_record(plan, each) for each in plan.simulations],
            "latency": {
                method: _build_percentile_record(samples) for method, samples in metrics.latencies.items()
            },
            "delays": {
                "late": _build_percentile_record(metrics.send_delays),
                "waited": _build_percentile_record(metrics.target_delays),
                "slow_to_read": _build_percentile_record(metrics.event_loop_delays),
                "on_time": delay_counts["on_time"],
                "delayed_by_replay": delay_counts["replay"],
                "delayed_by_target": delay_counts["target"],
            },
            "notes": list_plan_notes(plan),
            "runs": [
                {
                    "run": run.number,
                    "application": run.application,
                    "same": run.verdict and run.verdict.same,
                    "verdict": run.verdict and run.verdict.status,
                    "error": run.error,
                    "cleanup_warning": run.cleanup_warning,
                }
                for run in self.repeated_runs.runs
            ],
        }

    def build_suite(self) -> JUnitSuite:
        cases = (
            JUnitCase(
                f"run {run.number}",
                common.list_failure_messages(run.differences),
                run.error or verdicts.get_inconclusive_message(run.verdict),
            )
            for run in self.repeated_runs.runs
        )
        return JUnitSuite(self.repeated_runs.plan.session.attempt or "session", cases)

    @cached_property
    def _failure_rates(self) -> list[tuple[Failure, _OccurrenceRate]]:
        """Each recorded failure that a target can cause, with the rate at which it was reproduced."""
        keys_by_run = [
            {failure.location_key for failure in run.reproduced_failures} for run in self._completed_runs
        ]
        return [
            (
                failure,
                _OccurrenceRate(sum(failure.location_key in keys for keys in keys_by_run), len(keys_by_run)),
            )
            for failure in find_failures(self.repeated_runs.plan, self.repeated_runs.plan.recorded)
            if not (failure.simulation or find_unreplayed_dependency(self.repeated_runs.plan, failure))
        ]

    @cached_property
    def _difference_rates(self) -> list[tuple[Difference, _OccurrenceRate]]:
        """Each distinct difference with its rate, the most frequent first."""
        groups = defaultdict(list)
        for run in self._completed_runs:
            for difference in run.differences:
                groups[difference.call_index, difference.subject_key, difference.actual_value].append(
                    difference
                )
        ranked = sorted(groups.values(), key=lambda group: (-len(group), group[0].call_index))
        return [(group[0], _OccurrenceRate(len(group), len(self._completed_runs))) for group in ranked]

    def _iter_failure_lines(self, entry: tuple[Failure, _OccurrenceRate]) -> Iterator[ReportLine]:
        failure, rate = entry
        line_number = get_line_number(self.repeated_runs.plan, failure.call_index)
        yield f"{failure.subject}, line {line_number}: {failure.summary.text}"
        yield indent_line(f"reproduced in {rate}")

    def _iter_difference_lines(self, entry: tuple[Difference, _OccurrenceRate]) -> Iterator[ReportLine]:
        difference, rate = entry
        line_number = get_line_number(self.repeated_runs.plan, difference.call_index)
        yield f"{difference.subject}, line {line_number}: in {rate}"
        yield from map(indent_line, common.iter_difference_lines(difference))

    def _build_delay_table(self) -> ReportTable:
        metrics = self.repeated_runs.metrics
        delay_counts, footer = metrics.delay_counts, []
        if metrics.send_delays:
            footer.append(
                f"{delay_counts['on_time'] / len(metrics.send_delays):.1%} of the calls were sent within"
                f" {MAX_ON_TIME_DELAY * 1000:.0f} ms of their scheduled time;"
                f" yarnsniff delayed {delay_counts['replay']:,} and the target {delay_counts['target']:,}."
            )
        cpu_fraction = metrics.cpu_seconds / (metrics.duration or 1)
        footer.append(f"yarnsniff used {cpu_fraction:.0%} of a core.")
        if cpu_fraction > _SATURATED_CPU_FRACTION:
            footer[-1] += " That limits the load; distribute the copies over several processes."
        delays = {
            "send delay": metrics.send_delays,
            "target delay": metrics.target_delays,
            "event loop delay": metrics.event_loop_delays,
        }
        return _build_percentile_table("Delays", delays, footer)


def _build_percentile_table(
    title: str, samples_by_name: Mapping[str, list[float]], footer: Sequence[str] = ()
) -> ReportTable:
    rows = [
        (name, f"{len(samples):,}", *map(format_duration, percentiles[1:]))
        for name, samples in samples_by_name.items()
        if (percentiles := Percentiles.from_samples(samples))
    ]
    return ReportTable((title, "count", "median", "p90", "p99", "max"), rows, range(1, 6), footer=footer)


def _build_percentile_record(samples: list[float]) -> JsonRecord | None:
    percentiles = Percentiles.from_samples(samples)
    return percentiles._asdict() if percentiles else None
