"""Replays sessions on two targets and groups the differences between the targets."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace

from yarnsniff.replay.comparison.results import CallResult, ResultValue, SubjectKind
from yarnsniff.replay.comparison.verdict import Difference, Verdict, compare
from yarnsniff.replay.errors import ReplayError
from yarnsniff.replay.execution.target_runner import (
    AnyTarget,
    TargetRunner,
    format_target,
    gather_all,
    reset_targets,
)
from yarnsniff.replay.planning.outcome import Outcome
from yarnsniff.replay.planning.planner import Plan, get_line_number

# A group of another kind has the subject of its differences.
_GROUP_SUBJECTS: dict[SubjectKind, str] = {
    "grants": "an ask",
    "size": "the size of a container",
    "update": "the update of a container",
    "exit": "the end of a container",
    "resource": "a resource of a container",
    "launches": "the launches of a container",
}


@dataclass(frozen=True)
class SessionComparison:
    """The comparison of one session. In each difference, `expected` is the first target's result."""

    session: str
    call_count: int = 0
    differences: tuple[tuple[int, Difference], ...] = ()  # (line, difference)
    applications: tuple[str | None, ...] = ()
    error: str | None = None  # the error that prevented the run
    cleanup_warnings: tuple[str, ...] = ()
    verdict: Verdict | None = None  # None if `error` is set


@dataclass(frozen=True)
class DifferenceGroup:
    """Differences that are equal except for the container, ask or resource that they apply to."""

    subject: str
    examples: list[tuple[str, int, Difference]]  # (session, line, difference)

    @property
    def lines_by_session(self) -> dict[str, list[int]]:
        lines = defaultdict(list)
        for session, line, _ in self.examples:
            lines[session].append(line)
        return lines


class TargetComparison:
    """Compares two targets. `sessions` holds the results so far, also after an interruption."""

    def __init__(self, first: AnyTarget, second: AnyTarget) -> None:
        self._runners = (TargetRunner(first), TargetRunner(second))
        self.labels = (format_target(first), format_target(second))
        self.sessions: list[SessionComparison] = []
        self.skipped_sessions: list[SessionComparison] = []  # sessions with no replayable call

    async def run(
        self,
        plans: Iterable[Plan],
        reset_command: str | None = None,
        on_session: Callable[[], None] | None = None,
    ) -> None:
        """Run `plans` sequentially, so that they do not compete for containers."""
        for plan in plans:
            name = plan.session.attempt or "a session with no id"
            try:
                self.sessions.append(_compare_outcomes(name, plan, *await self._run_on_both_targets(plan)))
            except ReplayError as error:
                self.sessions.append(SessionComparison(name, error=str(error)))
            await reset_targets(reset_command, *self._runners)
            if on_session:
                on_session()

    async def _run_on_both_targets(self, plan: Plan) -> list[Outcome]:
        if plan.options.has_fixed_hold_port or self.labels[0] == self.labels[1]:
            return [await _run_on_target(runner, plan) for runner in self._runners]
        return await gather_all(_run_on_target(runner, plan) for runner in self._runners)

    def group_differences(self) -> list[DifferenceGroup]:
        """Return the groups of differences, ordered by descending session count."""
        groups: dict[tuple[object, ...], DifferenceGroup] = {}
        for comparison in self.sessions:
            for line, difference in comparison.differences:
                kind, subject_key = difference.kind, difference.subject_key
                values = (difference.expected_value, difference.actual_value)
                key = (
                    kind,
                    subject_key.method,
                    subject_key.field_name,
                    *(_generalize_value(kind, value) for value in values),
                )
                field_name = subject_key.field_name if kind == "field" else None
                subject = field_name or _GROUP_SUBJECTS.get(kind, difference.subject)
                group = groups.setdefault(key, DifferenceGroup(subject, []))
                group.examples.append((comparison.session, line, difference))
        return sorted(groups.values(), key=lambda group: -len(group.lines_by_session))


async def _run_on_target(runner: TargetRunner, plan: Plan) -> Outcome:
    """Run `plan`, and add the target's label to any error."""
    try:
        return await runner.run(plan)
    except ReplayError as error:
        raise ReplayError(f"on {format_target(runner.target)}: {error}") from error


def _compare_outcomes(name: str, plan: Plan, first: Outcome, second: Outcome) -> SessionComparison:
    """Compare the outcomes of two targets.

    Two status responses that both match the recording differ only in a container's progress, and are ignored.
    """
    verdict = compare(plan, first, second)
    baselines = (compare(plan, plan.recorded, outcome).differences for outcome in (first, second))
    diverged_indexes = {
        difference.call_index
        for baseline in baselines
        for difference in baseline
        if difference.kind == "call"
    }
    differences = tuple(
        (get_line_number(plan, difference.call_index), difference)
        for difference in verdict.differences
        if difference.kind != "call"
        or difference.call_index in diverged_indexes
        or not plan.planned_calls[difference.call_index].step.response.get("status")
    )
    warnings = tuple(filter(None, (first.cleanup_warning, second.cleanup_warning)))
    return SessionComparison(
        name,
        verdict.compared_call_count,
        differences,
        (first.application, second.application),
        None,
        warnings,
        replace(verdict, differences=tuple(difference for _, difference in differences)),
    )


def _generalize_value(kind: SubjectKind, value: ResultValue) -> Hashable:
    """Return `value` without container ids, order and counts, which vary within a group."""
    if isinstance(value, CallResult):
        return replace(value, containers=()), frozenset(result for _, result in value.containers)
    if isinstance(value, tuple):
        return frozenset(value)
    return bool(value) if kind == "grants" else value
