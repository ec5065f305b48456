"""Compares the number of containers granted for each priority and allocation request id."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator

from yarnsniff.analyze.formatting import format_count
from yarnsniff.replay.comparison.differences import ComparedValue, Difference, build_difference
from yarnsniff.replay.comparison.results import ResultSummary, SubjectKey
from yarnsniff.replay.comparison.tolerances import ToleranceKind, ToleranceLog
from yarnsniff.replay.planning.history import STARVATION_THRESHOLD, is_starved
from yarnsniff.replay.planning.outcome import Outcome
from yarnsniff.replay.planning.planner import Plan
from yarnsniff.yarn.attempts import RequestState
from yarnsniff.yarn.decoding.records import decode_resource_requests
from yarnsniff.yarn.protocols import Method
from yarnsniff.yarn.records import SchedulerRequestKey

type _IndexesByKey = dict[SchedulerRequestKey, list[int]]  # ascending call indexes


def compare_grants(
    plan: Plan, expected: Outcome, actual: Outcome, tolerances: ToleranceLog
) -> Iterator[Difference]:
    """Yield a difference for each request whose grant counts differ by more than timing explains."""
    attempts = (expected.state.get_attempt(), actual.state.get_attempt())
    counts_by_key = {
        key: [attempt.get_request_state(key).granted_count for attempt in attempts]
        for key in sorted(attempts[0].requests | attempts[1].requests)
    }
    differing_keys = [key for key, (left, right) in counts_by_key.items() if left != right]
    if not differing_keys:
        return
    ask_indexes = _collect_ask_indexes(plan)
    recorded_grants, *grants = map(_collect_grant_indexes, (plan.recorded, expected, actual))
    for key in differing_keys:
        states = [attempt.get_request_state(key) for attempt in attempts]
        recorded = plan.recorded.state.get_attempt().get_request_state(key)
        is_same_order = all(
            bisect_right(grants[0][key], index) == bisect_right(grants[1][key], index)
            for index in ask_indexes[key]
        )
        missing_indexes = recorded_grants[key][states[1].granted_count :]
        index = next(iter(missing_indexes), recorded.position.index or states[1].position.index)
        fewer, more = sorted(states, key=lambda state: state.granted_count)
        subject = f"the ask at {key}"
        if tolerance := _find_tolerance(fewer, more, recorded, is_same_order):
            counts = f"{format_count(states[1].granted_count, 'grant')}, not {states[0].granted_count}"
            tolerances.add(tolerance, f"{subject} ({counts})", index)
        else:
            values = map(_summarize_count, counts_by_key[key])
            yield build_difference(index, subject, SubjectKey("grants", request_key=key), *values)


def _find_tolerance(
    fewer: RequestState, more: RequestState, recorded: RequestState, is_same_order: bool
) -> ToleranceKind | None:
    """Return the tolerance that explains the two grant counts, if any.

    A count replaces the previous one, so the total depends on how many grants preceded each ask. If those
    numbers are equal (`is_same_order`), both schedulers owed the same.
    """
    if more.granted_count > min(fewer.requested_count, more.requested_count) or is_starved(fewer):
        return None
    if fewer.unserved_count and fewer.granted_count < recorded.granted_count:
        return None
    if not is_same_order:
        return ToleranceKind.GRANT_ORDER
    is_owed = more.granted_count - fewer.granted_count <= fewer.unserved_count
    return ToleranceKind.PENDING_REQUEST if is_owed and fewer.wait_time < STARVATION_THRESHOLD else None


def _collect_ask_indexes(plan: Plan) -> _IndexesByKey:
    indexes: _IndexesByKey = defaultdict(list)
    for index, call in enumerate(plan.planned_calls):
        if call.step.method == Method.ALLOCATE:
            for request in decode_resource_requests(call.step.request):
                indexes[request.key].append(index)
    return indexes


def _collect_grant_indexes(outcome: Outcome) -> _IndexesByKey:
    indexes: _IndexesByKey = defaultdict(list)
    for grant in outcome.state.collect_grants().values():
        indexes[grant.key].append(grant.position.index)
    return indexes


def _summarize_count(count: int) -> ComparedValue:
    return ComparedValue(count, ResultSummary(f"{format_count(count, 'container')} granted"))
