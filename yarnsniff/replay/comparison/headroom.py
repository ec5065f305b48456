"""Compares the memory headroom, whose value depends on the cluster's size and on its other applications."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from yarnsniff.replay.comparison.differences import ComparedValue, Difference, build_difference
from yarnsniff.replay.comparison.results import ResultSummary, SubjectKey
from yarnsniff.replay.comparison.tolerances import ToleranceKind, ToleranceLog
from yarnsniff.replay.planning.outcome import Outcome
from yarnsniff.replay.planning.planner import Plan
from yarnsniff.yarn.decoding.records import decode_resource

_SUBJECT = "the headroom"
_MIN_RESPONSE_COUNT = 2  # consecutive; a single response can race with a grant or an exit


class _Sample(NamedTuple):
    """The memory, in MB, at one `allocate` response."""

    headroom: int
    used: int  # by the application's containers
    capacity: int  # their sum at the first positive headroom
    node_count: int | None
    is_recorded: bool

    @property
    def is_unexpectedly_exhausted(self) -> bool:
        """True if a target has no headroom although the application uses at most half of its capacity."""
        return not self.is_recorded and self.headroom <= 0 and 2 * self.used <= self.capacity


def compare_headroom(
    plan: Plan, expected: Outcome, actual: Outcome, is_target_shared: bool, tolerances: ToleranceLog
) -> Iterator[Difference]:
    """Yield the first lasting difference in headroom that the sizes of the clusters do not explain."""
    left, right = _collect_samples(plan, expected), _collect_samples(plan, actual)
    indexes = sorted(left.keys() & right.keys())
    for is_different, group in itertools.groupby(indexes, lambda i: _is_different(left[i], right[i])):
        group_indexes = list(group)
        if is_different and len(group_indexes) >= _MIN_RESPONSE_COUNT and not is_target_shared:
            index = group_indexes[0]
            values = map(_summarize_sample, (left[index], right[index]))
            yield build_difference(index, _SUBJECT, SubjectKey("headroom"), *values)
            return
        for index in group_indexes:
            if left[index].headroom != right[index].headroom:
                tolerances.add(ToleranceKind.CLUSTER, _SUBJECT, index)


def describe_capacity_shortfall(plan: Plan, outcome: Outcome) -> str | None:
    """Return a reason if the recorded containers fitted their cluster, and cannot fit the run's."""
    recorded, live = (list(_collect_samples(plan, each).values()) for each in (plan.recorded, outcome))
    if not (recorded and live):
        return None
    peak = max(sample.used for sample in recorded)
    recorded_capacity, capacity = recorded[0].capacity, max(each.headroom + each.used for each in live)
    if capacity < peak <= recorded_capacity:
        return f"the recorded containers need {peak:,} MB at once, and the target offered {capacity:,} MB"
    return None


def _is_different(left: _Sample, right: _Sample) -> bool:
    if (left.used, left.capacity, left.node_count) == (right.used, right.capacity, right.node_count):
        return left.headroom != right.headroom
    return any(
        one.is_unexpectedly_exhausted and other.headroom > 0 for one, other in ((left, right), (right, left))
    )


def _collect_samples(plan: Plan, outcome: Outcome) -> dict[int, _Sample]:
    """Return the samples by call index, from the first positive headroom: a scheduler may start with 0."""
    changes = Counter[int]()  # of the used memory, by call index
    for history in outcome.state.containers.values():
        if history.grant is None:
            continue
        memory = history.grant.resource.memory
        changes[history.grant.position.index] += memory
        for update, position in history.updates:
            if update.resource:
                changes[position.index] += update.resource.memory - memory
                memory = update.resource.memory
        if end := min(filter(None, (history.released, history.exit and history.exit.position)), default=None):
            changes[end.index] -= memory
    samples, used, capacity = {}, 0, 0
    for index, result in enumerate(outcome.results):
        used += changes[index]
        response = result.answer.response if result.answer else {}
        if "limit" in response:
            headroom = decode_resource(response["limit"]).memory
            capacity = capacity or (headroom + used if headroom > 0 else 0)
            if capacity:
                node_count = response.get("num_cluster_nodes")
                samples[index] = _Sample(headroom, used, capacity, node_count, outcome is plan.recorded)
    return samples


def _summarize_sample(sample: _Sample) -> ComparedValue:
    detail = f"the application uses {sample.used} of {sample.capacity} MB"
    return ComparedValue(sample.headroom, ResultSummary(f"{sample.headroom} MB", detail))
