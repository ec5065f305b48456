"""How long applications waited for their AM and their containers, by queue."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from yarnsniff.replay.cluster.outcome import ApplicationOutcome, AttemptOutcome, ClusterOutcome
from yarnsniff.replay.cluster.planning import AttemptPlan, ClusterPlan


@dataclass
class WaitingTimes:
    """The waits in seconds. One that did not end counts with its length so far."""

    count: int = 0
    total: float = 0.0
    maximum: float = 0.0
    unserved_count: int = 0
    longest_unserved: float = 0.0
    served_total: float = 0.0

    def add_wait(self, seconds: float, is_served: bool) -> None:
        self.count += 1
        self.total += max(seconds, 0.0)
        self.maximum = max(self.maximum, seconds)
        if is_served:
            self.served_total += max(seconds, 0.0)
        else:
            self.unserved_count += 1
            self.longest_unserved = max(self.longest_unserved, seconds)

    @property
    def mean(self) -> float:
        return self.total / self.count if self.count else 0.0

    @property
    def served_mean(self) -> float:
        """The mean of the waits that ended. The others depend on how long the run took."""
        return self.served_total / max(self.count - self.unserved_count, 1)


def is_rejected(outcome: ApplicationOutcome) -> bool:
    """Return True if the application failed without an AM, so its report shows no limit and no activation."""
    return outcome.state == "FAILED" and not outcome.launch_count


def measure_waiting_times(plan: ClusterPlan, outcome: ClusterOutcome) -> dict[tuple[str, str], WaitingTimes]:
    """Return the waits by the queue of submission, and by "activation", "AM" or "container"."""
    times: dict[tuple[str, str], WaitingTimes] = defaultdict(WaitingTimes)
    for application in plan.applications:
        queue, result = application.application.queue, outcome.applications[application.application.id]
        if result.am_wait is not None:
            times[queue, "AM"].add_wait(result.am_wait, result.launch_count > 0)
        is_accepted = result.am_wait is not None and not is_rejected(result)
        if is_accepted and application.application.is_activated is not None:
            times[queue, "activation"].add_wait(result.activation_wait, result.is_activated is not False)
        for attempt_id, attempt in result.attempts.items():
            for seconds, is_served in _iter_container_waits(application.attempts[attempt_id], attempt):
                times[queue, "container"].add_wait(seconds, is_served)
    return times


def _iter_container_waits(plan: AttemptPlan, attempt: AttemptOutcome) -> Iterator[tuple[float, bool]]:
    """Yield the time from each container's ask until the heartbeat that delivered it, or until the end."""
    grant_times = defaultdict(list)
    for grant in attempt.outcome.state.collect_grants().values():
        grant_times[grant.key].append(grant.position.timestamp)
    for key, ask_indexes in plan.ask_indexes.items():
        times = sorted(grant_times[key])
        for number, ask_index in enumerate(ask_indexes):
            if (ask_time := attempt.call_times.get(ask_index)) is not None:
                is_served = number < len(times)
                yield (times[number] if is_served else attempt.end_time) - ask_time, is_served
