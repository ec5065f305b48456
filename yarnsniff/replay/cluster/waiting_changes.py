"""States how the waits of a run differ from its baseline, to show whether a configuration would help."""

from collections.abc import Iterator, Mapping
from enum import StrEnum

from yarnsniff.analyze.formatting import summarize_diagnostics
from yarnsniff.replay.cluster.model import ACTIVE_STATE, Application
from yarnsniff.replay.cluster.outcome import ClusterOutcome
from yarnsniff.replay.cluster.planning import ClusterPlan
from yarnsniff.replay.cluster.waiting_time import WaitingTimes

type WaitPair = tuple[WaitingTimes, WaitingTimes]  # the baseline's and the run's

_WAIT_NAMES = {"activation": "activation", "AM": "an AM", "container": "a container"}


class WaitChange(StrEnum):
    SHORTER = "shorter"
    LONGER = "longer"
    UNSERVED = "unserved"  # as many waits never ended on both sides
    SAME = "same"


def classify_change(
    waits: WaitPair, scheduling_time: float, speeds: tuple[float, float]
) -> WaitChange | None:
    """Return how the second of `waits` differs by more than `scheduling_time`, or None if that is unknown.

    If the two sides have different `speeds`, only their numbers of unserved waits are comparable.
    """
    (baseline, run), is_same_speed = waits, speeds[0] == speeds[1]
    is_baseline_starved, is_run_starved = (
        times.longest_unserved > scheduling_time / speed for times, speed in zip(waits, speeds, strict=True)
    )
    if run.count != baseline.count:  # one side rejected an application, or never ran its AM
        return None
    if baseline.unserved_count > run.unserved_count and is_baseline_starved:
        return WaitChange.SHORTER
    if run.unserved_count > baseline.unserved_count and is_run_starved:
        return WaitChange.LONGER
    if is_same_speed and abs(run.served_mean - baseline.served_mean) > scheduling_time:
        return WaitChange.SHORTER if run.served_mean < baseline.served_mean else WaitChange.LONGER
    if run.unserved_count and is_baseline_starved:
        return WaitChange.UNSERVED
    return WaitChange.SAME if is_same_speed else None


def iter_change_lines(
    waits: Mapping[tuple[str, str], WaitPair], changes: Mapping[tuple[str, str], WaitChange | None]
) -> Iterator[str]:
    """Yield each wait that changed and, if there is one, each wait that still does not end."""
    if {WaitChange.SHORTER, WaitChange.LONGER}.isdisjoint(changes.values()):
        return
    for (queue, kind), (baseline, run) in waits.items():
        subject = f"{queue}: the wait for {_WAIT_NAMES[kind]}"
        match change := changes[queue, kind]:
            case WaitChange.UNSERVED:
                yield f"{subject} is no shorter: {run.unserved_count:,} still unserved"
            case WaitChange.SHORTER | WaitChange.LONGER if baseline.unserved_count != run.unserved_count:
                counts = f"{run.unserved_count:,} unserved, not {baseline.unserved_count:,}"
                yield f"{subject} is {change}: {counts}"
            case WaitChange.SHORTER | WaitChange.LONGER:
                means = f"{run.served_mean:.1f} s, not {baseline.served_mean:.1f} s"
                yield f"{subject} is {change}: the served ones took a mean of {means}"


def iter_unlaunched_lines(run: ClusterOutcome) -> Iterator[str]:
    """Yield the ResourceManager's reason for each AM that still waits at the end of `run`."""
    for application_id, result in run.applications.items():
        if result.state == ACTIVE_STATE and not result.launch_count and result.am_wait is not None:
            reason = summarize_diagnostics(result.diagnostics).partition(" Details :")[0]
            yield f"{application_id}: {reason or 'no diagnostics'}"


def iter_blocker_lines(plan: ClusterPlan, baseline: ClusterOutcome, run: ClusterOutcome) -> Iterator[str]:
    """Explain each AM that only `run` activated and did not launch, if another queue awaits a larger AM."""
    waiting = [
        application
        for application in plan.session.applications
        if (result := run.applications[application.id]).am_wait is not None
        and (result.state, result.launch_count, result.is_activated) == (ACTIVE_STATE, 0, True)
    ]
    waiting.sort(key=_get_am_memory, reverse=True)
    for application in waiting:
        if baseline.applications[application.id].is_activated is False:
            blocker = next((each for each in waiting if each.queue != application.queue), application)
            if (memory := _get_am_memory(blocker)) > _get_am_memory(application):
                yield f"{application.id} is activated, but its AM is not launched."
                yield f"  {blocker.id} waits in {blocker.queue} for a larger AM, of {memory:,} MB."
                yield "  The Capacity scheduler holds memory for it, up to that queue's maximum-capacity."


def _get_am_memory(application: Application) -> int:
    requests = application.context.get("am_container_resource_request") or [{}]
    return int(requests[-1].get("capability", application.context.get("resource", {})).get("memory", 0))
