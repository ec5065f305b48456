"""Runs one plan many times: sequentially to measure the rate of a race, and concurrently to apply load."""

import asyncio
import math
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import monotonic, process_time
from typing import NamedTuple

from yarnsniff.analyze.percentiles import compute_percentile
from yarnsniff.errors import YarnsniffError
from yarnsniff.replay.comparison.failures import Failure, find_reproduced_failures
from yarnsniff.replay.comparison.verdict import Difference, Verdict, compare
from yarnsniff.replay.errors import ReplayError
from yarnsniff.replay.execution.runner import CallObserver
from yarnsniff.replay.execution.target_runner import AnyTarget, TargetRunner, gather_all, reset_targets
from yarnsniff.replay.planning.outcome import CallOutcome
from yarnsniff.replay.planning.planner import Plan

MAX_ON_TIME_DELAY = 0.010  # seconds
_MONITOR_INTERVAL = 0.005
_Z_SCORE = 1.96  # for 95% confidence


class Percentiles(NamedTuple):
    """The sample count and the nearest-rank percentiles of durations in seconds."""

    samples: int
    p50: float
    p90: float
    p99: float
    max: float

    @classmethod
    def from_samples(cls, values: Sequence[float]) -> Percentiles | None:
        """Return the percentiles of `values`, or None if it is empty."""
        if not (sorted_values := sorted(values)):
            return None
        percentiles = (round(compute_percentile(sorted_values, percent), 6) for percent in (50, 90, 99, 100))
        return cls(len(sorted_values), *percentiles)


def compute_confidence_interval(hit_count: int, run_count: int) -> tuple[float, float]:
    """Return Wilson's 95% confidence interval for a rate of `hit_count` in `run_count`."""
    center, scale = hit_count + _Z_SCORE**2 / 2, run_count + _Z_SCORE**2
    margin = _Z_SCORE * math.sqrt(hit_count * (run_count - hit_count) / run_count + _Z_SCORE**2 / 4)
    return max((center - margin) / scale, 0.0), min((center + margin) / scale, 1.0)


@dataclass(frozen=True)
class RunResult:
    """The comparison of one run with the recording."""

    number: int  # from 1
    application: str | None = None
    verdict: Verdict | None = None  # None if `error` is set
    reproduced_failures: tuple[Failure, ...] = ()
    error: str | None = None  # the error that prevented the run
    cleanup_warning: str | None = None

    @property
    def differences(self) -> tuple[Difference, ...]:
        return self.verdict.differences if self.verdict else ()


@dataclass
class LoadMetrics:
    """The timing of all runs, in seconds. The first three fields have one sample per call."""

    latencies: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))  # by method
    send_delays: list[float] = field(default_factory=list)  # caused by the replay
    target_delays: list[float] = field(default_factory=list)  # spent waiting for the target
    event_loop_delays: list[float] = field(default_factory=list)  # timer lag, which a latency may include
    peak_concurrency: int = 0
    duration: float = 0.0
    cpu_seconds: float = 0.0

    @property
    def delay_counts(self) -> Counter[str]:
        """The number of calls that were sent on time, and of the others by the main cause of their delay."""
        return Counter(map(_classify_delay, self.send_delays, self.target_delays, strict=True))


def _classify_delay(send_delay: float, target_delay: float) -> str:
    if send_delay + target_delay <= MAX_ON_TIME_DELAY:
        return "on_time"
    return "replay" if send_delay >= target_delay else "target"


class _CallTiming(NamedTuple):
    event_loop_sample_count: int  # the length of `event_loop_delays` when the call completed
    send_delay: float


class RepeatedRuns:
    """Runs `repeat_count` rounds of `copy_count` concurrent copies of `plan`.

    `runs` and `metrics` hold the results so far, also after an interruption.
    """

    def __init__(self, plan: Plan, target: AnyTarget, repeat_count: int = 1, copy_count: int = 1) -> None:
        if copy_count > 1 and plan.options.has_fixed_hold_port:
            raise YarnsniffError(
                f"--copies {copy_count} requires a --hold-address without a port, "
                f"got {plan.options.hold_address}"
            )
        self.plan, self.target, self.repeat_count, self.copy_count = plan, target, repeat_count, copy_count
        self.runs: list[RunResult] = []
        self.metrics = LoadMetrics()
        self._runner = TargetRunner(target)
        self._active_runs: set[int] = set()  # the numbers of the runs between their first and last call
        self._monitor_due_time = math.inf  # when the event loop should next wake the monitor
        self._last_call_index = max(
            index for index, call in enumerate(plan.planned_calls) if not call.skip_reason
        )

    async def run(self, reset_command: str | None = None, observer: CallObserver | None = None) -> None:
        """Run the rounds, with `reset_command` after each. Stop if every run of a round had an error."""
        monitor = asyncio.ensure_future(self._monitor_event_loop())
        try:
            for first_number in range(1, self.repeat_count * self.copy_count + 1, self.copy_count):
                numbers = range(first_number, first_number + self.copy_count)
                await gather_all(self._run_copy(number, observer) for number in numbers)
                if all(run.error for run in self.runs[-self.copy_count :]):
                    break
                await reset_targets(reset_command, self._runner)
        finally:
            monitor.cancel()
            self.runs.sort(key=lambda run: run.number)

    async def _run_copy(self, number: int, observer: CallObserver | None) -> None:
        plan = self.plan
        try:
            outcome = await self._runner.run(plan, self._create_measuring_observer(number, observer))
        except ReplayError as error:
            self.runs.append(RunResult(number, error=str(error)))
            return
        finally:
            self._active_runs.discard(number)
        verdict = compare(plan, plan.recorded, outcome, is_target_shared=self.copy_count > 1)
        failures = tuple(find_reproduced_failures(plan, outcome, verdict.differences))
        self.runs.append(
            RunResult(number, outcome.application, verdict, failures, None, outcome.cleanup_warning)
        )

    def _create_measuring_observer(self, number: int, observer: CallObserver | None) -> CallObserver:
        """Return an observer that adds each call of run `number` to `metrics`, then calls `observer`."""
        metrics = self.metrics
        previous_calls: deque[_CallTiming] = deque(maxlen=2)

        def measure_call(index: int, result: CallOutcome) -> None:
            is_first_call = number not in self._active_runs  # it has no scheduled time, so no delay
            self._active_runs.add(number)
            metrics.peak_concurrency = max(metrics.peak_concurrency, len(self._active_runs))
            if index == self._last_call_index:
                self._active_runs.discard(number)
            if result.answer and result.answer.latency is not None:
                metrics.latencies[self.plan.planned_calls[index].step.method].append(result.answer.latency)
            if result.answer and not is_first_call and self.plan.options.speed < math.inf:
                # Sending or reading the previous call late makes the wait for it a send delay.
                own_delay = 0.0
                if result.target_delay:
                    loop_delay = self._get_max_event_loop_delay(previous_calls[0].event_loop_sample_count)
                    own_delay = min(result.target_delay, max(previous_calls[-1].send_delay, loop_delay))
                metrics.send_delays.append(result.send_delay + own_delay)
                metrics.target_delays.append(result.target_delay - own_delay)
            previous_calls.append(_CallTiming(len(metrics.event_loop_delays), result.send_delay))
            if observer:
                observer(index, result)

        return measure_call

    def _get_max_event_loop_delay(self, start_index: int) -> float:
        """Return the largest of `event_loop_delays` from `start_index` on and the current delay."""
        return max([monotonic() - self._monitor_due_time, *self.metrics.event_loop_delays[start_index:]])

    async def _monitor_event_loop(self) -> None:
        """Sample the event loop's delay, the elapsed time and the CPU time until cancelled."""
        metrics, start_time, start_cpu_time = self.metrics, monotonic(), process_time()
        while True:
            self._monitor_due_time = monotonic() + _MONITOR_INTERVAL
            await asyncio.sleep(_MONITOR_INTERVAL)
            if self._active_runs and self.copy_count > 1:
                metrics.event_loop_delays.append(max(monotonic() - self._monitor_due_time, 0.0))
            metrics.duration, metrics.cpu_seconds = monotonic() - start_time, process_time() - start_cpu_time
