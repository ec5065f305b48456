"""Compares the attempts of one application, and the containers that pass from one attempt to the next."""

from collections.abc import Iterator

from yarnsniff.analyze.formatting import summarize_diagnostics
from yarnsniff.replay.cluster.differences import ClusterDifference, ComparisonContext, build_difference
from yarnsniff.replay.cluster.outcome import AttemptOutcome
from yarnsniff.replay.cluster.planning import ApplicationPlan
from yarnsniff.replay.comparison.differences import Difference
from yarnsniff.replay.comparison.results import ResultSummary, match_exit_statuses
from yarnsniff.replay.comparison.verdict import compare
from yarnsniff.replay.planning.outcome import Outcome
from yarnsniff.replay.planning.planner import Plan, get_line_number
from yarnsniff.replay.planning.preemption import has_preemption_request
from yarnsniff.replay.planning.undelivered_containers import PREVIOUS_CONTAINERS_FIELD, RM_EXIT_STATUSES
from yarnsniff.yarn.containers import ContainerExit
from yarnsniff.yarn.exit_status import ContainerExitStatus, describe_exit_status
from yarnsniff.yarn.protocols import Fields

type _Sides = tuple[AttemptOutcome, AttemptOutcome]

_RACE_NOTE = "Containers that a race exposed to preemption or a node failure"


class AttemptComparator:
    def __init__(self, context: ComparisonContext) -> None:
        self._context = context
        self._failed_nodes = {node.id for node in context.plan.session.nodes if node.has_disruption}

    def compare_attempts(self, plan: ApplicationPlan) -> Iterator[ClusterDifference]:
        applications = [outcome.applications[plan.application.id] for outcome in self._context.outcomes]
        # For each container that outlived its attempt on both sides, whether it has a recorded end.
        inherited: dict[str, bool] = {}
        for attempt_id, attempt in plan.attempts.items():
            left, right = (each.attempts.get(attempt_id) for each in applications)
            if left and right:
                raced_ids = self._find_raced_containers(attempt.plan, (left, right))
                yield from self._compare_attempt(attempt_id, attempt.plan, (left, right), raced_ids)
                yield from _compare_inherited(attempt_id, attempt.plan, (left, right), inherited, raced_ids)
                states = (left.outcome.state, right.outcome.state)
                inherited |= {
                    key: key in attempt.runs and attempt.runs[key].ended is not None
                    for key in attempt.plan.container_histories
                    if key not in raced_ids and all(state.get_grant(key) for state in states)
                }
                inherited = {
                    key: has_end
                    for key, has_end in inherited.items()
                    if not any(state.get_exit(key) for state in states)
                }
            elif left or right:
                texts = ("sent" if each else "not sent: the AM never started" for each in (left, right))
                line = plan.application.submission.step.line
                yield build_difference(
                    "attempt", attempt_id, "the AM's calls", map(ResultSummary, texts), line
                )

    def _compare_attempt(
        self, attempt_id: str, plan: Plan, sides: _Sides, raced_ids: set[str]
    ) -> Iterator[ClusterDifference]:
        context, (expected, actual) = self._context, (side.outcome for side in sides)
        verdict = compare(plan, expected, actual, is_target_shared=True, has_recorded_nodes=True)
        context.call_count += verdict.compared_call_count
        if raced_ids:
            context.note_counts[_RACE_NOTE] += len(raced_ids)
        else:
            context.inconclusive_reasons += [f"{attempt_id}: {each}" for each in verdict.inconclusive_reasons]
        for each in verdict.differences:
            if each.subject_key.container_id in raced_ids:
                continue
            if each.subject_key.field_name == "preempt" and _is_preempted(expected) and _is_preempted(actual):
                continue  # the victims, and whether a heartbeat precedes their kill, depend on a race
            if cause := self._find_untested_cause(plan, each, raced_ids):
                context.inconclusive_reasons.append(f"{attempt_id}: {each.subject} was not tested: {cause}")
                continue
            at = plan.planned_calls[each.call_index if each.kind == "call" else -1].step.at
            line = get_line_number(plan, each.call_index)
            yield build_difference(
                "attempt", attempt_id, each.subject, (each.expected, each.actual), line, at
            )

    def _find_untested_cause(self, plan: Plan, difference: Difference, raced_ids: set[str]) -> str | None:
        """Return why `difference` is no evidence of the target's behaviour, or None if it is."""
        if difference.kind == "grants" and not raced_ids.isdisjoint(plan.undelivered_ids):
            return "a container ended before its AM received it on one side only"
        if difference.subject_key.field_name == "preempt" and plan.options.speed != 1:
            return "a preemption message depends on the RM's timer, which needs --speed 1"
        return None

    def _find_raced_containers(self, plan: Plan, sides: _Sides) -> set[str]:
        """Return the containers whose end depends on the scheduler's choice of a node or of a victim."""
        left, right = sides
        preempted = [_find_preempted_ids(side.outcome) for side in sides]
        moved_ids = {
            container_id
            for container_id, node_id in left.container_nodes.items()
            if (other := right.container_nodes.get(container_id, node_id)) != node_id
            and {node_id, other} & self._failed_nodes
        }
        delivered_ids = {
            key for key in plan.undelivered_ids if not all(side.outcome.state.get_exit(key) for side in sides)
        }
        return moved_ids | delivered_ids | (preempted[0] ^ preempted[1] if all(preempted) else set())


def _compare_inherited(
    attempt_id: str, plan: Plan, sides: _Sides, inherited: dict[str, bool], raced_ids: set[str]
) -> Iterator[ClusterDifference]:
    """Compare what the RM tells an attempt about the containers of earlier ones."""
    kept_ids = [_find_kept_ids(side.outcome) for side in sides] if inherited else []
    for container_id, has_end in inherited.items():
        left, right = exits = [side.outcome.state.get_exit(container_id) for side in sides]
        if left and right:
            history = plan.container_histories.get(container_id)
            is_same = bool(match_exit_statuses(history, left.status, right.status))
        elif reported := left or right:
            # A container's own end may follow the other side's last heartbeat.
            is_kept = container_id in kept_ids[left is not None]
            is_same = is_kept and reported.status not in RM_EXIT_STATUSES
        else:
            is_same = has_end or (container_id in kept_ids[0]) == (container_id in kept_ids[1])
        if not is_same and container_id not in raced_ids:
            summaries = map(
                _summarize_inherited, exits, (container_id in each for each in kept_ids), strict=True
            )
            subject, at = f"{container_id} of an earlier attempt", plan.planned_calls[-1].step.at
            yield build_difference("attempt", attempt_id, subject, summaries, get_line_number(plan, 0), at)


def _summarize_inherited(reported: ContainerExit | None, is_kept: bool) -> ResultSummary:
    if reported:
        return ResultSummary(
            describe_exit_status(reported.status), summarize_diagnostics(reported.diagnostics)
        )
    return ResultSummary("kept for this attempt" if is_kept else "not reported to this attempt")


def _iter_responses(outcome: Outcome) -> Iterator[Fields]:
    yield from (result.answer.response for result in outcome.results if result.answer)
    yield from (answer.response for _, answer in outcome.extra_answers)


def _find_kept_ids(outcome: Outcome) -> set[str]:
    return {
        container.get("id")
        for response in _iter_responses(outcome)
        for container in response.get(PREVIOUS_CONTAINERS_FIELD, ())
    }


def _find_preempted_ids(outcome: Outcome) -> set[str]:
    exits = outcome.state.collect_exits()
    return {key for key, each in exits.items() if each.status == ContainerExitStatus.PREEMPTED}


def _is_preempted(outcome: Outcome) -> bool:
    """Return True if the AM received a preemption message, or lost a container to preemption."""
    return bool(_find_preempted_ids(outcome)) or any(map(has_preemption_request, _iter_responses(outcome)))
