"""Decides whether a run without differences was a real test of the recording."""

from collections.abc import Iterator, Sequence

from yarnsniff.analyze.formatting import format_count
from yarnsniff.replay.comparison.differences import Difference
from yarnsniff.replay.comparison.failures import (
    Failure,
    find_failures,
    find_recurring_failures,
    find_unreplayed_dependency,
)
from yarnsniff.replay.comparison.results import format_container_name
from yarnsniff.replay.planning.dependencies import UnreplayedDependency
from yarnsniff.replay.planning.outcome import Outcome
from yarnsniff.replay.planning.planner import Plan, get_line_number

NOTHING_COMPARED = "nothing was compared, since no call that was sent has a response on both sides"


def iter_plan_reasons(plan: Plan) -> Iterator[str]:
    """Yield each reason for which no run of `plan` can be conclusive."""
    for dependency in plan.unreplayed_dependencies:
        yield _describe_dependency(plan, dependency)
    failures = find_failures(plan, plan.recorded)
    if failures and all(failure.simulation for failure in failures):
        yield _describe_simulated_failure(failures[0])


def iter_run_reasons(
    plan: Plan, outcome: Outcome, differences: Sequence[Difference], has_missing_grants: bool
) -> Iterator[str]:
    """Yield what `outcome` left untested although no difference explains that.

    `has_missing_grants` means that a tolerance accepted fewer grants, so some calls had no container.
    """
    if differences:
        return
    unsent_reasons = [
        result.unsent_reason
        for call, result in zip(plan.planned_calls, outcome.results, strict=True)
        if result.unsent_reason and not call.synthetic_reason
    ]
    if unsent_reasons and not has_missing_grants:
        yield f"{format_count(len(unsent_reasons), 'call')} could not be sent: {unsent_reasons[0]}"
    recurring_keys = {failure.location_key for failure in find_recurring_failures(plan, outcome, ())}
    for failure in find_failures(plan, plan.recorded):
        is_testable = not (failure.simulation or find_unreplayed_dependency(plan, failure))
        if is_testable and failure.location_key not in recurring_keys:
            line = get_line_number(plan, failure.call_index)
            yield f"a recorded failure was not tested: {failure.subject}, line {line}: {failure.summary.text}"
            return


def describe_unreproducible_failure(plan: Plan, failure: Failure) -> str | None:
    """Return why no run of `plan` can reproduce the recorded `failure`, or None if one can."""
    if failure.simulation:
        return _describe_simulated_failure(failure)
    if dependency := find_unreplayed_dependency(plan, failure):
        return _describe_dependency(plan, dependency)
    stub = plan.stub_containers.get(failure.container or "")
    if failure.kind == "exit" and stub and stub.skip_reason:
        return f"a stub container cannot reproduce {failure.subject}, since {stub.skip_reason}"
    return None


def _describe_dependency(plan: Plan, dependency: UnreplayedDependency) -> str:
    subjects = [
        *(f"line {get_line_number(plan, index)}" for index in dependency.call_indexes),
        *(f"the end of {format_container_name(plan, each)}" for each in dependency.container_ids),
    ] or ["the recorded result"]
    others = f" (and {len(subjects) - 1:,} more)" if len(subjects) > 1 else ""
    return f"{subjects[0]}{others} depends on {dependency.reason}"


def _describe_simulated_failure(failure: Failure) -> str:
    return (
        f"the application caused the recorded failure ({failure.subject}: {failure.summary.text}),"
        f" and the replay only simulates it: {failure.simulation}"
    )
