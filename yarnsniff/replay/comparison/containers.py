"""Compares the size, updates, exit and localized resources of each container."""

import posixpath
from collections.abc import Iterator, Sequence

from yarnsniff.analyze.formatting import summarize_diagnostics
from yarnsniff.replay.comparison.differences import ComparedValue, Difference, build_difference
from yarnsniff.replay.comparison.results import (
    ExitResult,
    ResultSummary,
    SubjectKey,
    UpdateResult,
    format_container_name,
    get_am_caused_exit_statuses,
    match_exit_statuses,
)
from yarnsniff.replay.comparison.tolerances import Match, ToleranceKind, ToleranceLog
from yarnsniff.replay.planning.outcome import Outcome
from yarnsniff.replay.planning.planner import Plan
from yarnsniff.yarn.attempts import Grant
from yarnsniff.yarn.containers import ContainerExit, ContainerHistory, RecordedUpdate
from yarnsniff.yarn.exit_status import ContainerExitStatus, describe_exit_status
from yarnsniff.yarn.protocols import Method


class ContainerComparator:
    """Compares the containers of two outcomes of `plan`, and logs the tolerances that it uses."""

    def __init__(self, plan: Plan, expected: Outcome, actual: Outcome, tolerances: ToleranceLog) -> None:
        self._plan, self._expected, self._actual, self._tolerances = plan, expected, actual, tolerances
        self._recorded = plan.recorded.state
        # A scheduler rounds up to a multiple of its minimum allocation, which is at most its smallest grant.
        self._memory_increment = max(
            min((grant.resource.memory for grant in outcome.state.collect_grants().values()), default=0)
            for outcome in (expected, actual)
        )

    def compare_containers(self) -> Iterator[Difference]:
        """Compare the size, updates and exit of each recorded container that both outcomes were granted."""
        expected, actual = self._expected.state, self._actual.state
        for container_id in self._recorded.collect_grants():
            expected_grant, actual_grant = expected.get_grant(container_id), actual.get_grant(container_id)
            if expected_grant and actual_grant and container_id in self._plan.container_histories:
                yield from self._compare_size(container_id, expected_grant, actual_grant)
                yield from self._compare_updates(
                    container_id, expected.get_updates(container_id), actual.get_updates(container_id)
                )
                yield from self._compare_exit(
                    container_id, expected.get_exit(container_id), actual.get_exit(container_id)
                )

    def compare_resources(self) -> Iterator[Difference]:
        """Yield a difference for each withheld resource that only one outcome assigned to its localizer."""
        for container_id, location in sorted(
            self._expected.assigned_resources ^ self._actual.assigned_resources
        ):
            values = (
                _summarize_resource((container_id, location) in outcome.assigned_resources)
                for outcome in (self._expected, self._actual)
            )
            resource_name = posixpath.basename(location.path)
            subject = f"resource {resource_name} of {format_container_name(self._plan, container_id)}"
            key = SubjectKey("resource", container_id=container_id, resource_name=resource_name)
            index = self._plan.container_histories[container_id].localization.heartbeats[-1].index
            yield build_difference(index, subject, key, *values)

    def _compare_size(self, container_id: str, expected: Grant, actual: Grant) -> Iterator[Difference]:
        subject = f"the size of {format_container_name(self._plan, container_id)}"
        index = expected.position.index
        if not self._tolerances.accept(self._match_sizes(expected, actual), subject, index):
            values = (
                _summarize_size(each, other) for each, other in ((expected, actual), (actual, expected))
            )
            yield build_difference(index, subject, SubjectKey("size", container_id=container_id), *values)

    def _match_sizes(self, expected: Grant, actual: Grant) -> Match:
        """Accept sizes that are equal or rounded. A scheduler that counts only memory grants 1 vcore."""
        left, right = expected.resource, actual.resource
        is_same_memory = left.memory == right.memory
        is_same_vcores = left.vcores == right.vcores or not (left.vcores and right.vcores)
        if is_same_memory and is_same_vcores:
            return True
        is_rounded = all(
            (is_same_memory or 0 <= grant.resource.memory - requested.memory <= self._memory_increment)
            and (is_same_vcores or grant.resource.vcores in (requested.vcores, 1))
            for grant in (expected, actual)
            if (requested := grant.requested_resource)
        )
        return is_rounded and ToleranceKind.ROUNDING

    def _compare_updates(
        self, container_id: str, expected: Sequence[RecordedUpdate], actual: Sequence[RecordedUpdate]
    ) -> Iterator[Difference]:
        left, right = _to_results(expected), _to_results(actual)
        if left == right:
            return
        subject = f"the update of {format_container_name(self._plan, container_id)}"
        index = (expected or actual)[0].position.index
        if not self._tolerances.accept(self._match_updates(container_id, left, right), subject, index):
            key = SubjectKey("update", container_id=container_id)
            yield build_difference(index, subject, key, _summarize_updates(left), _summarize_updates(right))

    def _match_updates(
        self, container_id: str, expected: Sequence[UpdateResult], actual: Sequence[UpdateResult]
    ) -> Match:
        if not all(
            (left.update_type, left.error) == (right.update_type, right.error)
            and abs((left.memory or 0) - (right.memory or 0)) < max(self._memory_increment, 1)
            for left, right in zip(expected, actual, strict=False)
        ):
            return False
        if len(expected) == len(actual):
            return ToleranceKind.ROUNDING
        has_recorded_updates = len(self._recorded.get_updates(container_id)) <= min(
            len(expected), len(actual)
        )
        return has_recorded_updates and self._has_missing_responses(container_id) and ToleranceKind.UNRECORDED

    def _has_missing_responses(self, container_id: str) -> bool:
        """Return True if the recording lacks an allocate response that could have carried an update."""
        indexes = self._plan.container_histories[container_id].operations
        later_calls = self._plan.planned_calls[indexes[0].index :] if indexes else ()
        return any(call.step.method == Method.ALLOCATE and call.step.answer is None for call in later_calls)

    def _compare_exit(
        self, container_id: str, expected: ContainerExit | None, actual: ContainerExit | None
    ) -> Iterator[Difference]:
        history = self._plan.container_histories[container_id]
        if (reported := expected or actual) is None:
            return
        subject = f"the end of {format_container_name(self._plan, container_id)}"
        index = (history.exit or reported).position.index
        if not self._tolerances.accept(
            self._match_exits(history, reported, expected, actual), subject, index
        ):
            yield build_difference(
                index,
                subject,
                SubjectKey("exit", container_id=container_id),
                _summarize_exit(expected, history, self._expected),
                _summarize_exit(actual, history, self._actual),
            )

    def _match_exits(
        self,
        history: ContainerHistory,
        reported: ContainerExit,
        expected: ContainerExit | None,
        actual: ContainerExit | None,
    ) -> Match:
        if expected and actual and (match := match_exit_statuses(history, expected.status, actual.status)):
            return match
        if history.id in self._expected.lost_exit_ids | self._actual.lost_exit_ids:
            return ToleranceKind.TARGET_FAILOVER
        if self._plan.stub_containers[history.id].skip_reason:
            return ToleranceKind.NOT_REPLAYED
        if expected and actual:
            return False
        if history.exit:  # an exit that a NodeManager reported is compared with that call's response
            return not history.exit.is_from_rm
        is_expected = (  # after the end of the recording
            (history.localization.failure is not None and reported.status == ContainerExitStatus.INVALID)
            or reported.status in get_am_caused_exit_statuses(history)
            or self._plan.options.real_commands
        )
        return is_expected and ToleranceKind.UNRECORDED


def _summarize_size(grant: Grant, other: Grant) -> ComparedValue:
    """Summarize the memory of `grant`, and its vcores if those of `other` differ."""
    resource, requested = grant.resource, grant.requested_resource
    vcores = f", vcores {resource.vcores}" if resource.vcores != other.resource.vcores else ""
    detail = f"for an ask of {requested}" if requested else ""
    return ComparedValue(resource, ResultSummary(f"{resource.memory} MB{vcores}", detail))


def _summarize_resource(is_assigned: bool) -> ComparedValue:
    return ComparedValue(is_assigned, ResultSummary("handed out" if is_assigned else "never handed out"))


def _to_results(updates: Sequence[RecordedUpdate]) -> tuple[UpdateResult, ...]:
    return tuple(
        UpdateResult(update.update_type, update.error, update.resource and update.resource.memory)
        for update, _ in updates
    )


def _summarize_updates(results: tuple[UpdateResult, ...]) -> ComparedValue:
    return ComparedValue(results, ResultSummary(", ".join(map(str, results)) or "no answer to it"))


def _summarize_exit(
    reported: ContainerExit | None, history: ContainerHistory, outcome: Outcome
) -> ComparedValue:
    if reported:
        summary = ResultSummary(
            describe_exit_status(reported.status), summarize_diagnostics(reported.diagnostics)
        )
        return ComparedValue(ExitResult(reported.status), summary)
    if history.start_requested is not None and outcome.results[history.start_requested.index].unsent_reason:
        summary = ResultSummary("never started", "its grant came after the timeout")
        return ComparedValue(ExitResult(None, start_unsent=True), summary)
    return ComparedValue(ExitResult(None), ResultSummary("did not end"))
