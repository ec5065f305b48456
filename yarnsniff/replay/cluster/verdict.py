"""Compares two outcomes of a cluster plan: each application, attempt, node and client call."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from yarnsniff.analyze.formatting import format_count, format_duration, summarize_diagnostics
from yarnsniff.replay.cluster.attempt_comparison import AttemptComparator
from yarnsniff.replay.cluster.call_comparison import CallComparator
from yarnsniff.replay.cluster.differences import ClusterDifference, ComparisonContext, build_difference
from yarnsniff.replay.cluster.model import ACTIVE_STATE, SUBMISSION_CONTEXT, NodeChangeKind
from yarnsniff.replay.cluster.outcome import ApplicationOutcome, ClusterOutcome
from yarnsniff.replay.cluster.planning import ApplicationPlan, ClusterPlan
from yarnsniff.replay.cluster.waiting_time import is_rejected
from yarnsniff.replay.comparison.results import ResultSummary
from yarnsniff.replay.comparison.verdict import VerdictStatus
from yarnsniff.replay.spool import cache_loaded_items
from yarnsniff.yarn.protocols import Fields

_MIN_STARVATION_TIME = 30.0  # seconds by which two waits for an AM differ, if both ended, to be a difference
_STARVATION_RATIO = 3
_RELOAD_METHODS = ("refreshQueues", "refreshNodesResources", "refreshClusterMaxPriority")


@dataclass(frozen=True)
class ClusterVerdict:
    differences: tuple[ClusterDifference, ...]
    inconclusive_reasons: tuple[str, ...]
    notes: tuple[str, ...]
    compared_call_count: int

    @property
    def status(self) -> VerdictStatus:
        if self.differences:
            return VerdictStatus.DIFFERENT
        return VerdictStatus.INCONCLUSIVE if self.inconclusive_reasons else VerdictStatus.SAME


def compare_clusters(plan: ClusterPlan, expected: ClusterOutcome, actual: ClusterOutcome) -> ClusterVerdict:
    """Compare two outcomes of `plan`. What a race decides, such as a container's node, is no difference."""
    context = ComparisonContext(plan, (expected, actual))
    differences = tuple(_filter_evidence(context, _iter_differences(context)))
    notes = tuple(f"{reason}: {count:,}." for reason, count in context.note_counts.items())
    return ClusterVerdict(differences, tuple(context.inconclusive_reasons), notes, context.call_count)


def _filter_evidence(
    context: ComparisonContext, differences: Iterable[ClusterDifference]
) -> Iterator[ClusterDifference]:
    """Yield the `differences` that no unreplayed event of the recording can have caused."""
    event_time, event = min(_iter_unreplayed_events(context), default=(math.inf, None))
    if event:
        context.inconclusive_reasons.append(event)
    first_time, reason = min([(event_time, event or ""), *_iter_possible_causes(context.plan)])
    for difference in differences:
        if reason and context.outcomes[0] is context.plan.recorded and difference.at >= first_time:
            context.note_counts["Deviations that an event under Not tested may have caused"] += 1
            if reason not in context.inconclusive_reasons:
                context.inconclusive_reasons.append(reason)
        else:
            yield difference


def _iter_possible_causes(plan: ClusterPlan) -> Iterator[tuple[float, str]]:
    """Yield the time and the description of each event that matters only if a difference follows it."""
    for step in (call.step for call in plan.calls if call.step.may_have_succeeded):
        if step.method in _RELOAD_METHODS:
            yield step.at, f"the configuration that {step.method} loaded at {step.at:.1f} s is unknown"
        elif plan.options.speed != 1 and _has_timer(step.request.get(SUBMISSION_CONTEXT, step.request)):
            yield step.at, f"--speed does not scale the timer that {step.method} set at {step.at:.1f} s"


def _has_timer(settings: Fields) -> bool:
    """Return True if `settings` give an application a lifetime or a failure validity interval."""
    interval_ms: int = settings.get("attempt_failures_validity_interval", 0)
    return interval_ms > 0 or bool(settings.get("application_timeouts"))


def describe_restart(at: float) -> str:
    return f"the replay cannot cause the ResourceManager's restart or failover after {at:.1f} s"


def _iter_unreplayed_events(context: ComparisonContext) -> Iterator[tuple[float, str]]:
    """Yield the recorded time and the description of each event that the run lacks and cannot cause."""
    session, live_nodes = context.plan.session, context.outcomes[1].nodes
    yield from ((at, describe_restart(at)) for at in session.restarts)
    for node in session.nodes:
        if "SHUTDOWN" in node.commands and "SHUTDOWN" not in live_nodes[node.id].commands:
            at = min((each.at for each in node.changes if each.kind is NodeChangeKind.SILENT), default=0.0)
            yield (
                at,
                (
                    f"the SHUTDOWN of {node.id} at {at:.1f} s depends on a configuration or exclude file, "
                    "which is not replayed"
                ),
            )


def _iter_differences(context: ComparisonContext) -> Iterator[ClusterDifference]:
    expected, actual = context.outcomes
    if expected.is_rm_responsive != actual.is_rm_responsive:
        texts = ("responds" if each.is_rm_responsive else "stopped responding" for each in context.outcomes)
        at = math.inf if actual.is_rm_responsive else -math.inf  # no recorded event stops the target
        yield build_difference("cluster", "ResourceManager", "its state", map(ResultSummary, texts), at=at)
    attempt_comparator = AttemptComparator(context)
    for application in context.plan.applications:
        yield from _compare_application(context, application)
        with cache_loaded_items():
            differences = list(attempt_comparator.compare_attempts(application))
        yield from differences
    for node_id in expected.nodes:
        yield from _compare_node(context, node_id)
    yield from CallComparator(context).compare_calls()


def _compare_node(context: ComparisonContext, node_id: str) -> Iterator[ClusterDifference]:
    expected, actual = (outcome.nodes[node_id] for outcome in context.outcomes)
    if expected.state and actual.state and expected.state != actual.state:
        states = ResultSummary(expected.state), ResultSummary(actual.state)
        yield build_difference("node", node_id, "its final state", states)
    if expected.commands != actual.commands:
        commands = (ResultSummary(", ".join(each.commands) or "none") for each in (expected, actual))
        yield build_difference("node", node_id, "the commands that it received", commands)


def _compare_application(context: ComparisonContext, plan: ApplicationPlan) -> Iterator[ClusterDifference]:
    application_id, line = plan.application.id, plan.application.submission.step.line
    expected, actual = sides = [outcome.applications[application_id] for outcome in context.outcomes]
    if _is_starved_on_one_side(context, expected, actual):
        at = next((run.started for run in plan.launches.values()), math.inf)
        yield build_difference(
            "application", application_id, "its AM", map(_summarize_launch, sides), line, at
        )
    elif _is_limited_on_one_side(context, expected, actual):
        summaries = map(_summarize_activation, sides)
        yield build_difference("application", application_id, "its activation", summaries, line)
    elif expected.launch_count and actual.launch_count and expected.launch_count != actual.launch_count:
        counts = (ResultSummary(format_count(each.launch_count, "attempt")) for each in sides)
        if expected.state and actual.state:  # otherwise the recording ended between two attempts
            yield build_difference("application", application_id, "its attempts", counts, line)
    if expected.state and actual.state and expected.state != actual.state:
        states = (ResultSummary(each.state or "", summarize_diagnostics(each.diagnostics)) for each in sides)
        yield build_difference("application", application_id, "its final state", states, line)


def _is_starved_on_one_side(
    context: ComparisonContext, left: ApplicationOutcome, right: ApplicationOutcome
) -> bool:
    if left.am_wait is None or right.am_wait is None:
        return False
    if left.launch_count and right.launch_count:
        shorter, longer = sorted((left.am_wait, right.am_wait))
        return context.plan.options.speed == 1 and longer > max(
            shorter + _MIN_STARVATION_TIME, shorter * _STARVATION_RATIO
        )
    if not (left.launch_count or right.launch_count):
        return False
    waiting, excess = (
        (left, left.am_wait - right.am_wait) if right.launch_count else (right, right.am_wait - left.am_wait)
    )
    # A run ends only after its scheduler has settled, and at a higher speed its waits are short.
    is_run = waiting is right or context.outcomes[0] is not context.plan.recorded
    return (is_run and waiting.state == ACTIVE_STATE) or excess > context.scheduling_time


def _is_limited_on_one_side(
    context: ComparisonContext, left: ApplicationOutcome, right: ApplicationOutcome
) -> bool:
    """Return True if neither AM was launched, but a queue's or user's limit held back only one."""
    return (
        not (left.launch_count or right.launch_count)
        and not (is_rejected(left) or is_rejected(right))
        and {left.is_activated, right.is_activated} == {True, False}
        and abs(left.activation_wait - right.activation_wait) > context.scheduling_time
    )


def _summarize_activation(outcome: ApplicationOutcome) -> ResultSummary:
    text = f"not activated within {format_duration(outcome.activation_wait)}"
    return ResultSummary(
        "activated, but no AM launched" if outcome.is_activated else text,
        summarize_diagnostics(outcome.diagnostics),
    )


def _summarize_launch(outcome: ApplicationOutcome) -> ResultSummary:
    wait = format_duration(outcome.am_wait or 0.0)
    if outcome.launch_count:
        return ResultSummary(f"launched after {wait}")
    return ResultSummary(f"not launched within {wait}", summarize_diagnostics(outcome.diagnostics))
