"""The failure that minimization preserves, and the test of whether a run reproduces it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from yarnsniff.analyze.formatting import normalize_message
from yarnsniff.replay.comparison.failures import Failure, find_failures
from yarnsniff.replay.comparison.results import CallResult
from yarnsniff.replay.comparison.verdict import compare
from yarnsniff.replay.planning.outcome import Outcome
from yarnsniff.replay.planning.planner import Plan, get_line_number
from yarnsniff.yarn.protocols import ExceptionName, Method

DIFFERENT = "different"  # the value of `until` that selects the first divergence from the recording
_FRAMEWORK_EXIT_STATUSES = range(-109, -99)  # set by YARN, not by the container's command
_PRECEDING_CALL_COUNT = 50


@dataclass(frozen=True)
class FailureSignature:
    """The signature of a failure.

    For a failed fetch, `failures` includes the container's exit: a node sends DIE to any unknown localizer.
    """

    failures: tuple[Failure, ...]
    description: str

    @classmethod
    def find_first(cls, plan: Plan, outcome: Outcome, until: str | None) -> FailureSignature | None:
        """Return the first failure in `outcome` that `until` selects, or None."""
        failures = _find_differences(plan, outcome) if until == DIFFERENT else find_failures(plan, outcome)
        selected = (
            failure
            for failure in failures
            if until in (None, DIFFERENT) or _matches_query(plan, failure, until or "")
        )
        return next((cls.from_failure(plan, failure, failures) for failure in selected), None)

    @classmethod
    def from_failure(cls, plan: Plan, failure: Failure, failures: list[Failure]) -> FailureSignature:
        """Return the signature of `failure`, which is one of `failures`."""
        exits = (other for other in failures if other.kind == "exit" and other.container == failure.container)
        return cls((failure, *(exits if failure.kind == "fetch" else ())), format_failure(plan, failure))

    @property
    def lines(self) -> set[int]:
        """The session-file lines of the failed calls."""
        return {failure.line for failure in self.failures if failure.line}

    @property
    def exited_containers(self) -> list[str]:
        """The ids of the containers whose exit is part of the signature."""
        return [
            failure.container for failure in self.failures if failure.kind == "exit" and failure.container
        ]

    @property
    def is_application_local(self) -> bool:
        """True if a concurrent application cannot cause the failure."""
        return not _depends_on_load(self.failures[0])

    def match_outcome(
        self, plan: Plan, outcome: Outcome, ignore_message: bool = False
    ) -> FailureSignature | None:
        """Return the signature as it recurs in `outcome`, or None.

        Unless `ignore_message` is true, the server's messages must also match, apart from ids and numbers.
        """
        failures = (
            _find_differences(plan, outcome)
            if self.failures[0].kind == "difference"
            else find_failures(plan, outcome)
        )
        failures_by_key = {failure.match_key: failure for failure in failures}
        recurred = [
            failures_by_key[failure.match_key]
            for failure in self.failures
            if failure.match_key in failures_by_key
        ]
        if len(recurred) < len(self.failures) or not (
            ignore_message
            or [*map(_normalize_message, recurred)] == [*map(_normalize_message, self.failures)]
        ):
            return None
        return FailureSignature(tuple(recurred), format_failure(plan, recurred[0]))

    def iter_candidate_indexes(self, plan: Plan) -> Iterator[set[int]]:
        """Yield growing sets of the calls that may cause the failure, as indexes into the plan."""
        failure_indexes = {failure.call_index for failure in self.failures}
        last_index = self.get_last_call_index(plan)
        yield failure_indexes | {last_index}
        containers = {failure.container for failure in self.failures}.union(
            plan.planned_calls[self.failures[0].call_index].containers
        )
        related = {
            index
            for index, call in enumerate(plan.planned_calls[: last_index + 1])
            if containers.intersection(call.containers)
            or (not call.containers and call.step.method != Method.ALLOCATE)
        }
        yield failure_indexes | related | {last_index}
        yield (
            failure_indexes | related | set(range(max(last_index - _PRECEDING_CALL_COUNT, 0), last_index + 1))
        )

    def get_last_call_index(self, plan: Plan) -> int:
        """Return the index of the last call needed to observe the failure.

        An unmet ask or a difference outside a call is observable only through later heartbeats.
        """
        failure = self.failures[-1]
        if failure.kind == "ask" or (failure.kind == "difference" and not failure.line):
            heartbeat_indexes = (
                index
                for index, call in enumerate(plan.planned_calls)
                if call.step.method == Method.ALLOCATE and call.step.ok
            )
            return max([failure.call_index, *heartbeat_indexes])
        return max(failure.call_index for failure in self.failures)


def format_failure(plan: Plan, failure: Failure) -> str:
    """Return the subject, line number, result and server message of `failure` as one line."""
    text, detail = failure.summary
    return f"{failure.subject}, line {get_line_number(plan, failure.call_index)}: {text}" + (
        f": {detail}" if detail else ""
    )


def _matches_query(plan: Plan, failure: Failure, until: str) -> bool:
    """Return True if the user's `until` text occurs in the description. Numbers must match completely."""
    pattern = rf"(?<!\d){re.escape(' '.join(until.split()))}(?!(?<=\d)\d)"
    return bool(re.search(pattern, f"{format_failure(plan, failure)} {failure.exception}", re.IGNORECASE))


def _depends_on_load(failure: Failure) -> bool:
    """Return True if load on the cluster can cause `failure`."""
    if failure.kind in ("difference", "ask", "daemon", "leak") or failure.is_unanswered:
        return True
    exit_statuses, error_texts = [failure.exit_status], [failure.exception, failure.summary.detail]
    if isinstance(failure.value, CallResult):
        exit_statuses += [result.exit_status for _, result in failure.value.containers]
        error_texts += [result.exception for _, result in failure.value.containers]
    return any(status in _FRAMEWORK_EXIT_STATUSES for status in exit_statuses) or any(
        ExceptionName.RETRIABLE in text for text in error_texts
    )


def _normalize_message(failure: Failure) -> str:
    """Return the server's message without ids and numbers, or "" if the message is not reproducible.

    A stub container exits without the real command's output; a dead daemon may reset or refuse connections.
    """
    is_command_exit = failure.exit_status is not None and failure.exit_status >= 0
    return "" if is_command_exit or failure.is_unanswered else normalize_message(failure.summary.detail)


def _find_differences(plan: Plan, outcome: Outcome) -> list[Failure]:
    """Return each difference between the recording and `outcome` as a failure."""
    failures = []
    for difference in compare(plan, plan.recorded, outcome).differences:
        line = plan.planned_calls[difference.call_index].step.line if difference.kind == "call" else 0
        summary = difference.actual._replace(text=f"{difference.actual.text}, not {difference.expected.text}")
        failures.append(
            Failure(
                "difference",
                difference.call_index,
                difference.subject,
                summary,
                difference.subject_key,
                difference.actual_value,
                line=line,
                expected_value=difference.expected_value,
            )
        )
    return failures
