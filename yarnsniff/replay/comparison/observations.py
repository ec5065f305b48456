"""Compares what two outcomes show beyond their responses: daemon exits, launch counts and leaks."""

from collections.abc import Iterator

from yarnsniff.analyze.formatting import format_count
from yarnsniff.replay.comparison.differences import ComparedValue, Difference, build_difference
from yarnsniff.replay.comparison.failures import (
    describe_usage,
    find_failures,
    find_observed_failures,
    get_last_call_index,
)
from yarnsniff.replay.comparison.results import ResultSummary, SubjectKey, format_container_name
from yarnsniff.replay.planning.observations import Daemon, Observations, ResourceUsage
from yarnsniff.replay.planning.outcome import Outcome
from yarnsniff.replay.planning.planner import Plan
from yarnsniff.yarn.protocols import Method


def compare_observations(plan: Plan, expected: Outcome, actual: Outcome) -> Iterator[Difference]:
    """Yield a difference for each observation that both outcomes have, and that differs."""
    left, right = expected.observations, actual.observations
    if expected is plan.recorded and find_observed_failures(plan, actual):
        left = _add_implied_observations(plan, right)
    index = get_last_call_index(plan)
    summaries = _summarize_observations(plan, left), _summarize_observations(plan, right)
    for key, (subject, left_value) in summaries[0].items():
        if key in summaries[1] and left_value.value != (right_value := summaries[1][key][1]).value:
            yield build_difference(index, subject, key, left_value, right_value)


def list_findings(plan: Plan, outcome: Outcome) -> list[str]:
    """Describe each daemon exit, leak and repeated launch of `outcome`."""
    return [
        *(f"{each.subject}: {each.summary.text}" for each in find_observed_failures(plan, outcome)),
        *(
            f"{format_container_name(plan, container_id)}: launched {count} times"
            for container_id, count in outcome.observations.launch_counts
            if count > 1
        ),
    ]


def _add_implied_observations(plan: Plan, actual: Observations) -> Observations:
    """Return the recorded observations. A recording without a failure implies that nothing leaked.

    It also implies that no daemon exited, if it has the end of the application and of each container.
    """
    recorded = plan.recorded.observations
    if find_failures(plan, plan.recorded):
        return recorded
    is_complete = any(
        call.step.method == Method.FINISH_AM and call.step.ok for call in plan.planned_calls
    ) and all(history.exit for history in plan.container_histories.values() if history.started)
    return Observations(
        exited_daemons=() if is_complete else recorded.exited_daemons,
        launch_counts=recorded.launch_counts,
        final_state=recorded.final_state or ("ended" if actual.has_application_ended is False else None),
        application_usage=ResourceUsage(),
        queue_usage=ResourceUsage(),
    )


def _summarize_observations(
    plan: Plan, observations: Observations
) -> dict[SubjectKey, tuple[str, ComparedValue]]:
    """Return the subject and the value of each known observation."""
    summaries = {}
    if observations.exited_daemons is not None:
        for daemon in Daemon:
            has_exited = any(each.daemon is daemon for each in observations.exited_daemons)
            value = ComparedValue(has_exited, ResultSummary("exited" if has_exited else "running"))
            summaries[SubjectKey("daemon", field_name=daemon)] = f"the {daemon}", value
    for container_id, count in observations.launch_counts:
        subject = f"the launches of {format_container_name(plan, container_id)}"
        value = ComparedValue(count, ResultSummary(f"launched {format_count(count, 'time')}"))
        summaries[SubjectKey("launches", container_id=container_id)] = subject, value
    if state := observations.final_state:
        value = ComparedValue((state,), ResultSummary(state))
        summaries[SubjectKey("state")] = "the application's final state", value
    for owner, usage in (
        ("application", observations.application_usage),
        ("queue", observations.queue_usage),
    ):
        if usage is not None:
            value = ComparedValue(bool(usage), ResultSummary(describe_usage(usage)))
            summaries[SubjectKey("leak", field_name=owner)] = f"the {owner}'s resources after the run", value
    return summaries
