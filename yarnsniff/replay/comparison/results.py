"""Reduces a response to the parts that are comparable between runs, and formats them.

Ids, timing and the wording of server messages differ between correct runs, so they are not part of a result.
"""

import re
from dataclasses import dataclass, field
from enum import Enum
from typing import Literal, NamedTuple

from yarnsniff.analyze.formatting import get_simple_class_name, summarize_diagnostics
from yarnsniff.replay.comparison.tolerances import Match, ToleranceKind
from yarnsniff.replay.planning.planned_calls import PlannedCall
from yarnsniff.replay.planning.planner import Plan
from yarnsniff.replay.session.model import Answer
from yarnsniff.yarn import ids
from yarnsniff.yarn.containers import ContainerHistory
from yarnsniff.yarn.decoding.records import decode_container_id, decode_container_status
from yarnsniff.yarn.exit_status import STOP_SIGNAL_STATUSES, ContainerExitStatus, describe_exit_status
from yarnsniff.yarn.protocols import Fields, Role, Status
from yarnsniff.yarn.records import Resource, SchedulerRequestKey

type SubjectKind = Literal[
    "call",
    "grants",
    "size",
    "update",
    "exit",
    "resource",
    "field",
    "headroom",
    "daemon",
    "launches",
    "state",
    "leak",
]

_RECENTLY_STOPPED = "was recently stopped"  # in a NodeManager's error for a container that it has evicted


class ResultSummary(NamedTuple):
    """A result formatted for display. No logic depends on `text`."""

    text: str
    detail: str = ""  # the server's message, which is not compared


class SubjectKey(NamedTuple):
    """Identifies what a difference or failure applies to. It is stable when other calls are deleted."""

    kind: SubjectKind
    method: str | None = None
    container_id: str | None = None
    request_key: SchedulerRequestKey | None = None
    resource_name: str | None = None
    field_name: str | None = None  # of a response, or the name of an observation


class ContainerResultState(Enum):
    """What a NodeManager response reports for one container. Each value is its display text."""

    ACCEPTED = "accepted"
    KNOWN = "known"
    FETCH_FAILED = "failed a fetch"
    RUNNING = "running"
    COMPLETE = "complete"
    EVICTED = "ended and forgotten"
    REFUSED = "refused"


@dataclass(frozen=True, slots=True)
class ContainerResult:
    """The result for one container in a NodeManager response."""

    state: ContainerResultState
    exception: str = ""  # the unqualified class name, if REFUSED; Hadoop 2.2 sends none
    exit_status: int | None = None  # if COMPLETE
    message: str = field(default="", compare=False)

    @property
    def is_refused(self) -> bool:
        return self.state is ContainerResultState.REFUSED

    def __str__(self) -> str:
        if self.is_refused:
            return f"{self.state.value} with {self.exception or 'an exception'}"
        if self.exit_status is not None:
            return f"{self.state.value}, {describe_exit_status(self.exit_status)}"
        return self.state.value


@dataclass(frozen=True, slots=True)
class CallResult:
    """The comparable part of one response."""

    status: Status
    exception: str = ""  # the unqualified class name; a session file may omit it
    command: str = ""  # a localizer action or an AM command
    containers: tuple[tuple[str, ContainerResult], ...] = ()  # sorted by container id

    @classmethod
    def from_answer(cls, call: PlannedCall, answer: Answer) -> CallResult:
        if not answer.ok:
            return cls(answer.status, get_simple_class_name(answer.exception))
        response = answer.response
        if call.role == Role.NODE:
            return cls(answer.status, containers=tuple(sorted(_parse_container_results(response).items())))
        return cls(answer.status, command=str(response.get("action") or response.get("a_m_command") or ""))

    @property
    def has_refusal(self) -> bool:
        return any(result.is_refused for _, result in self.containers)


@dataclass(frozen=True, slots=True)
class ExitResult:
    """The end of one container in an outcome."""

    status: int | None  # None if no exit was reported
    start_unsent: bool = False  # its grant came after the timeout


class UpdateResult(NamedTuple):
    """One applied or rejected container update."""

    update_type: str | None  # None if it was rejected
    error: str | None  # the ResourceManager's reason for a rejection
    memory: int | None  # MB

    def __str__(self) -> str:
        text = self.update_type or f"refused, {self.error}"
        return f"{text} to {self.memory} MB" if self.memory else text


# An int is a count or a size in MB. A bool is whether a resource was assigned to its localizer.
type ResultValue = (
    CallResult | ExitResult | tuple[UpdateResult, ...] | tuple[str, ...] | Resource | int | bool
)


def format_container_name(plan: Plan, container: str) -> str:
    """Return the display name of `container`: its number if it is in the session's attempt, else its id."""
    match = re.fullmatch(f"container_{ids.CONTAINER_ID_PATTERN}", container)
    if (
        match
        and ids.format_attempt_id(ids.parse_container_id(container)["app_attempt_id"]) == plan.session.attempt
    ):
        return f"container {int(match['container'])}" + (
            f" of epoch {int(match['epoch'])}" if match["epoch"] else ""
        )
    return container


def get_am_caused_exit_statuses(history: ContainerHistory | None) -> set[int]:
    """Return the exit statuses that the AM's stop or release can cause, depending on timing and version."""
    if history is None:
        return set()
    stop_statuses = (
        {ContainerExitStatus.KILLED_BY_APPMASTER, *STOP_SIGNAL_STATUSES}
        if history.stopped is not None
        else set()
    )
    return stop_statuses | ({ContainerExitStatus.ABORTED} if history.released is not None else set())


def match_exit_statuses(history: ContainerHistory | None, expected: int, actual: int) -> Match:
    """Accept exit statuses that are equal, or that the AM's stop or release can both cause."""
    is_am_caused = {expected, actual} <= get_am_caused_exit_statuses(history)
    return expected == actual or (is_am_caused and ToleranceKind.STOP_STATUS)


def summarize_response(plan: Plan, call: PlannedCall, answer: Answer) -> ResultSummary:
    """Format the result of `answer`, with the server's message as the detail."""
    result = CallResult.from_answer(call, answer)
    if not answer.ok:
        name = result.exception
        text = "no response" if result.status == "NO_RESPONSE" else f"{result.status} {name}".strip()
        return ResultSummary(
            text, summarize_diagnostics(answer.error or "").removeprefix(f"{name}: ").removesuffix(name)
        )
    if result.containers:
        texts = (
            f"{format_container_name(plan, container_id)} {each}" for container_id, each in result.containers
        )
        messages = (each.message for each in _parse_container_results(answer.response).values())
        return ResultSummary(", ".join(texts), next(filter(None, messages), ""))
    return ResultSummary(result.command or result.status)


def is_equivalent_response(
    plan: Plan, call: PlannedCall, expected_answer: Answer, actual_answer: Answer
) -> bool:
    """Return True if the two responses to `call` are equal, or differ within a tolerance."""
    return bool(match_responses(plan, call, expected_answer, actual_answer))


def match_responses(plan: Plan, call: PlannedCall, expected_answer: Answer, actual_answer: Answer) -> Match:
    """Compare the results of two responses to `call`."""
    expected, actual = (CallResult.from_answer(call, each) for each in (expected_answer, actual_answer))
    if expected == actual or expected.status != actual.status:
        return expected == actual
    if not expected_answer.ok:
        return not (expected.exception and actual.exception) and ToleranceKind.OMITTED
    if call.role != Role.NODE:
        if call.role == Role.LOCALIZER and not (expected_answer.response and actual_answer.response):
            return ToleranceKind.OMITTED
        return call.is_status_only and ToleranceKind.TIMING
    if not (expected.containers and actual.containers):  # a bare SUCCESS states only that nothing was refused
        return not (expected.has_refusal or actual.has_refusal) and ToleranceKind.OMITTED
    expected_by_id, actual_by_id = dict(expected.containers), dict(actual.containers)
    if expected_by_id.keys() != actual_by_id.keys():
        return False
    matches = [
        _match_container_results(plan, container_id, result, actual_by_id[container_id], call.is_status_only)
        for container_id, result in expected.containers
        if result != actual_by_id[container_id]
    ]
    return all(matches) and matches[0]


def _parse_container_results(response: Fields) -> dict[str, ContainerResult]:
    """Return the result for each container id in a NodeManager `response`."""
    states = ContainerResultState
    results = {
        decode_container_id(each): ContainerResult(states.ACCEPTED)
        for each in response.get("succeeded_requests", ())
    }
    for entry in response.get("cntn_localization_statuses", ()):
        statuses = entry.get("localization_statuses", ())
        failed = any(each.get("localization_state") == "L_FAILED" for each in statuses)
        results[decode_container_id(entry.get("container_id"))] = ContainerResult(
            states.FETCH_FAILED if failed else states.KNOWN
        )
    for status in map(decode_container_status, response.get("status", ())):
        results[status.container_id] = (
            ContainerResult(states.RUNNING)
            if status.exit_status is None
            else ContainerResult(
                states.COMPLETE,
                exit_status=status.exit_status,
                message=summarize_diagnostics(status.diagnostics),
            )
        )
    for failure in response.get("failed_requests", ()):
        exception = failure.get("exception", {})
        message = summarize_diagnostics(exception.get("message", ""))
        results[decode_container_id(failure.get("container_id"))] = (
            ContainerResult(states.EVICTED, message=message)
            if _RECENTLY_STOPPED in message
            else ContainerResult(
                states.REFUSED, get_simple_class_name(exception.get("class_name")), message=message
            )
        )
    return results


def _match_container_results(
    plan: Plan, container_id: str, expected: ContainerResult, actual: ContainerResult, ignore_exception: bool
) -> Match:
    """Return the tolerance for two unequal results, such as that `actual` is later in the lifecycle."""
    history, states = plan.container_histories.get(container_id), ContainerResultState
    if expected.is_refused and actual.is_refused:
        if not (expected.exception and actual.exception):
            return ToleranceKind.OMITTED
        return ignore_exception and ToleranceKind.NOT_REPLAYED
    if history is None or expected.is_refused or actual.is_refused:
        return False
    if expected.exit_status is not None and actual.exit_status is not None:
        if plan.stub_containers[container_id].skip_reason:
            return ToleranceKind.NOT_REPLAYED
        return match_exit_statuses(history, expected.exit_status, actual.exit_status)
    exit_status = expected.exit_status if expected.exit_status is not None else actual.exit_status
    if actual.state is states.FETCH_FAILED:
        exit_status = ContainerExitStatus.INVALID
    elif actual.state not in (states.COMPLETE, states.EVICTED):
        return False
    if exit_status is None:
        is_later = history.exit is not None or history.interrupted is not None
    else:
        is_recorded_exit = history.exit is not None and history.exit.status == exit_status
        is_later = is_recorded_exit or exit_status in get_am_caused_exit_statuses(history)
    return is_later and ToleranceKind.LATER_STATE
