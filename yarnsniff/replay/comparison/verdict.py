"""Compares two outcomes of one plan: a run with the recording, or with another run."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

from yarnsniff.analyze.formatting import normalize_message
from yarnsniff.replay.comparison.conclusiveness import NOTHING_COMPARED, iter_plan_reasons, iter_run_reasons
from yarnsniff.replay.comparison.containers import ContainerComparator
from yarnsniff.replay.comparison.differences import ComparedValue, Difference, build_difference
from yarnsniff.replay.comparison.failures import find_unreplayed_dependency
from yarnsniff.replay.comparison.fields import compare_fields
from yarnsniff.replay.comparison.grants import compare_grants
from yarnsniff.replay.comparison.headroom import compare_headroom, describe_capacity_shortfall
from yarnsniff.replay.comparison.observations import compare_observations, list_findings
from yarnsniff.replay.comparison.results import (
    CallResult,
    ExitResult,
    SubjectKey,
    match_responses,
    summarize_response,
)
from yarnsniff.replay.comparison.tolerances import Tolerance, ToleranceKind, ToleranceLog
from yarnsniff.replay.planning.outcome import Outcome
from yarnsniff.replay.planning.planner import Plan
from yarnsniff.yarn.protocols import Role

__all__ = ["Difference", "Verdict", "VerdictStatus", "compare"]

_MISSING_EXITS = (ExitResult(None), ExitResult(None, start_unsent=True))


class VerdictStatus(StrEnum):
    SAME = "SAME"
    DIFFERENT = "DIFFERENT"
    INCONCLUSIVE = "INCONCLUSIVE"


@dataclass(frozen=True)
class Verdict:
    differences: tuple[Difference, ...]  # in plan order
    notes: tuple[str, ...]  # informational; they do not affect `status`
    compared_call_count: int  # the number of recorded calls compared
    inconclusive_reasons: tuple[str, ...] = ()  # what was not tested; a difference takes precedence
    tolerances: tuple[Tolerance, ...] = ()  # the deviations that were accepted
    findings: tuple[str, ...] = ()  # the daemon exits, leaks and repeated launches on a target

    @property
    def status(self) -> VerdictStatus:
        if self.differences:
            return VerdictStatus.DIFFERENT
        return VerdictStatus.INCONCLUSIVE if self.inconclusive_reasons else VerdictStatus.SAME

    @property
    def same(self) -> bool:
        return self.status is VerdictStatus.SAME


def compare(
    plan: Plan,
    expected: Outcome,
    actual: Outcome,
    *,
    is_target_shared: bool = False,
    has_recorded_nodes: bool = False,
) -> Verdict:
    """Compare the responses, grants, containers and observations of two outcomes of `plan`.

    `is_target_shared` means that other runs used the target at the same time, which changes the headroom.
    With `has_recorded_nodes`, the target is as large as the recorded cluster, so its size excuses nothing.
    """
    log = ToleranceLog()
    containers = ContainerComparator(plan, expected, actual, log)
    differences = [
        *_compare_calls(plan, expected, actual, log),
        *compare_grants(plan, expected, actual, log),
        *containers.compare_containers(),
        *containers.compare_resources(),
        *compare_fields(plan, expected, actual, log),
        *compare_headroom(plan, expected, actual, is_target_shared, log),
        *compare_observations(plan, expected, actual),
    ]
    differences.sort(key=lambda difference: difference.call_index)
    shortfall = None
    if expected is plan.recorded and differences:
        if not has_recorded_nodes and any(difference.kind == "grants" for difference in differences):
            shortfall = describe_capacity_shortfall(plan, actual)
        differences = list(_filter_evidence(plan, differences, shortfall is not None, log))
    tolerances = log.collect_tolerances()
    call_count = sum(
        bool(left.answer and right.answer) and not call.synthetic_reason and call.role != Role.CLIENT
        for call, left, right in zip(plan.planned_calls, expected.results, actual.results, strict=True)
    )
    reasons = [
        *([] if call_count else [NOTHING_COMPARED]),
        *iter_plan_reasons(plan),
        *filter(None, [shortfall]),
    ]
    if expected is plan.recorded and not reasons:
        has_missing_grants = any(each.kind is ToleranceKind.GRANT_ORDER for each in tolerances)
        reasons += iter_run_reasons(plan, actual, differences, has_missing_grants)
    findings = tuple(
        finding if expected is plan.recorded else f"on {outcome.label}, {finding}"
        for outcome in (expected, actual)
        if outcome is not plan.recorded
        for finding in list_findings(plan, outcome)
    )
    return Verdict(tuple(differences), actual.notes, call_count, tuple(reasons), tolerances, findings)


def _filter_evidence(
    plan: Plan, differences: list[Difference], is_target_too_small: bool, tolerances: ToleranceLog
) -> Iterator[Difference]:
    """Yield the differences from the recording that say something about the target's behaviour."""
    for difference in differences:
        is_missing_container = difference.kind == "grants" or difference.actual_value in _MISSING_EXITS
        if find_unreplayed_dependency(plan, difference):
            tolerances.add(ToleranceKind.NOT_REPLAYED, difference.subject, difference.call_index)
        elif is_target_too_small and is_missing_container:
            tolerances.add(ToleranceKind.CLUSTER, difference.subject, difference.call_index)
        else:
            yield difference


def _compare_calls(
    plan: Plan, expected: Outcome, actual: Outcome, tolerances: ToleranceLog
) -> Iterator[Difference]:
    """Compare the results of the calls that have a response on both sides."""
    for index, call in enumerate(plan.planned_calls):
        left, right = expected.results[index].answer, actual.results[index].answer
        if left is None or right is None or call.role == Role.CLIENT:
            continue
        if call.synthetic_reason and "NO_RESPONSE" not in (left.status, right.status):
            continue
        method = call.step.method
        if not tolerances.accept(match_responses(plan, call, left, right), method, index):
            values = (
                ComparedValue(CallResult.from_answer(call, answer), summarize_response(plan, call, answer))
                for answer in (left, right)
            )
            yield build_difference(index, method, SubjectKey("call", method), *values)
        elif left.error and right.error and normalize_message(left.error) != normalize_message(right.error):
            tolerances.add(ToleranceKind.MESSAGE, method, index)
