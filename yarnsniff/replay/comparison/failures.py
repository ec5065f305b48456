"""Finds the failures in an outcome, which is either the recording or a run."""

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from yarnsniff.analyze.formatting import format_count, format_duration, summarize_diagnostics
from yarnsniff.replay.comparison.differences import Difference
from yarnsniff.replay.comparison.results import (
    CallResult,
    ExitResult,
    ResultSummary,
    ResultValue,
    SubjectKey,
    format_container_name,
    get_am_caused_exit_statuses,
    summarize_response,
)
from yarnsniff.replay.planning.dependencies import DependencyReason, UnreplayedDependency
from yarnsniff.replay.planning.history import is_starved
from yarnsniff.replay.planning.observations import ResourceUsage
from yarnsniff.replay.planning.outcome import Outcome
from yarnsniff.replay.planning.planned_calls import PlannedCall
from yarnsniff.replay.planning.planner import Plan
from yarnsniff.replay.planning.simulations import SimulationKind
from yarnsniff.replay.session.model import Answer
from yarnsniff.yarn.decoding.applications import has_am_command
from yarnsniff.yarn.exit_status import describe_exit_status
from yarnsniff.yarn.protocols import Role

type FailureKind = Literal["call", "fetch", "exit", "ask", "resource", "daemon", "leak", "difference"]


class Failure(NamedTuple):
    """One failure. `subject` and `summary` are the display forms of `subject_key` and `value`."""

    kind: FailureKind
    call_index: int  # the index in `plan.planned_calls` at which it is observed
    subject: str
    summary: ResultSummary
    subject_key: SubjectKey
    value: ResultValue | str | None  # a withheld resource's name; None for an ask, whose counts vary by run
    container: str | None = None
    line: int = 0  # in the session file, if a call failed
    exception: str = ""
    expected_value: ResultValue | None = None  # for kind "difference"
    simulation: SimulationKind | None = None  # what the replay injects to cause it

    @property
    def location_key(self) -> tuple[FailureKind, SubjectKey, str | None, int]:
        """A key for what failed. It is stable when other calls are deleted."""
        return self.kind, self.subject_key, self.container, self.line

    @property
    def match_key(self) -> tuple[object, ...]:
        """A key for what failed and how."""
        return *self.location_key, self.value, self.expected_value

    @property
    def exit_status(self) -> int | None:
        """The exit status, if the failure is a container's exit."""
        return self.value.status if isinstance(self.value, ExitResult) else None

    @property
    def is_unanswered(self) -> bool:
        return isinstance(self.value, CallResult) and self.value.status == "NO_RESPONSE"


def find_failures(plan: Plan, outcome: Outcome) -> list[Failure]:
    """Return the failures in `outcome`, in session order."""
    finders = (
        _find_failed_calls,
        _find_abnormal_exits,
        _find_unmet_asks,
        _find_withheld_resources,
        find_observed_failures,
    )
    simulations = {each.container_id: each.kind for each in plan.simulations}
    failures = (
        failure._replace(simulation=simulations[failure.container])
        if failure.container in simulations and _is_recorded_exit(plan, failure)
        else failure
        for find in finders
        for failure in find(plan, outcome)
    )
    return sorted(failures, key=lambda each: each.call_index)


def _is_recorded_exit(plan: Plan, failure: Failure) -> bool:
    """Return True if `failure` is the RM's or a node's report of its container's recorded exit status."""
    recorded = plan.recorded.state.get_exit(failure.container or "")
    status = failure.exit_status
    if isinstance(failure.value, CallResult):
        status = next((result.exit_status for _, result in failure.value.containers), None)
    return recorded is not None and status == recorded.status


def find_unreplayed_dependency(plan: Plan, entry: Failure | Difference) -> UnreplayedDependency | None:
    """Return the cause that the recorded result behind `entry` depends on, if it is not replayed."""
    key = entry.subject_key
    for dependency in plan.unreplayed_dependencies:
        if key.kind in ("exit", "field") and key.container_id in dependency.container_ids:
            return dependency
        if dependency.reason is DependencyReason.CLUSTER_EVENT:
            is_effect = key.field_name == "preempt"
        elif dependency.reason is DependencyReason.UNDELIVERED_CONTAINER:  # the RM may have lost its request
            attempt = plan.recorded.state.get_attempt()
            is_effect = bool(key.request_key and is_starved(attempt.get_request_state(key.request_key)))
        else:
            is_effect = bool(key.method) and entry.call_index in dependency.call_indexes
        if is_effect:
            return dependency
    return None


def find_reproduced_failures(
    plan: Plan, outcome: Outcome, differences: Sequence[Difference]
) -> list[Failure]:
    """Return the recorded failures that the target itself caused again in `outcome`."""
    return [
        failure
        for failure in find_recurring_failures(plan, outcome, differences)
        if not (failure.simulation or find_unreplayed_dependency(plan, failure))
    ]


def find_recurring_failures(plan: Plan, outcome: Outcome, differences: Sequence[Difference]) -> list[Failure]:
    """Return the failures in `outcome` that the recording has too, including simulated ones."""
    diverged_indexes = {difference.call_index for difference in differences if difference.kind == "call"}
    recorded = find_failures(plan, plan.recorded)
    locations, identities = {each.location_key for each in recorded}, {each.match_key for each in recorded}

    def is_recurring(failure: Failure) -> bool:
        if failure.line:
            return failure.location_key in locations and failure.call_index not in diverged_indexes
        heartbeats = (
            plan.container_histories[failure.container or ""].localization.heartbeats
            if failure.kind == "resource"
            else ()
        )
        return failure.match_key in identities and diverged_indexes.isdisjoint(
            each.index for each in heartbeats
        )

    return list(filter(is_recurring, find_failures(plan, outcome)))


def find_observed_failures(plan: Plan, outcome: Outcome) -> list[Failure]:
    """Return the daemon exits and the leaks of `outcome`. They are observed after the last call."""
    observations = outcome.observations
    entries: list[tuple[Literal["daemon", "leak"], str, str, str]] = [
        ("daemon", daemon, f"the {daemon}", "exited")
        for daemon in dict.fromkeys(each.daemon for each in observations.exited_daemons or ())
    ]
    if observations.has_application_ended is False:
        entries.append(("leak", "state", "leak", f"the application is still {observations.final_state}"))
    for owner, usage in (
        ("application", observations.application_usage),
        ("queue", observations.queue_usage),
    ):
        if usage:
            entries.append(("leak", owner, "leak", f"the {owner} still has {describe_usage(usage)}"))
    return [
        Failure(
            kind,
            get_last_call_index(plan),
            subject,
            ResultSummary(text),
            SubjectKey(kind, field_name=name),
            None,
        )
        for kind, name, subject, text in entries
    ]


def describe_usage(usage: ResourceUsage) -> str:
    containers, vcores = format_count(usage.container_count, "container"), format_count(usage.vcores, "vcore")
    return f"{containers}, {usage.memory_mb} MB and {vcores}" if usage else "none"


def get_last_call_index(plan: Plan) -> int:
    """Return the index of the last call that `plan` sends."""
    calls = plan.planned_calls
    return next(index for index in reversed(range(len(calls))) if not calls[index].skip_reason)


def _find_failed_calls(plan: Plan, outcome: Outcome) -> Iterator[Failure]:
    for index, (call, result) in enumerate(zip(plan.planned_calls, outcome.results, strict=True)):
        if call.synthetic_reason or call.role == Role.CLIENT or not (answer := result.answer):
            continue
        if not answer.ok or has_am_command(answer.response):
            yield _build_call_failure(plan, index, answer, None)
        elif call.role == Role.NODE:
            for container_id, container_answer in _split_by_container(call, answer):
                if _has_container_failure(plan, container_id, CallResult.from_answer(call, container_answer)):
                    yield _build_call_failure(plan, index, container_answer, container_id)
        elif any(each.get("status") == "FETCH_FAILURE" for each in call.step.request.get("resources", ())):
            failure = _build_call_failure(plan, index, answer, next(iter(call.containers), None))
            yield failure._replace(
                kind="fetch", summary=ResultSummary(f"{failure.summary.text} after FETCH_FAILURE")
            )


def _build_call_failure(plan: Plan, index: int, answer: Answer, container_id: str | None) -> Failure:
    call = plan.planned_calls[index]
    return Failure(
        kind="call",
        call_index=index,
        subject=call.step.method,
        summary=summarize_response(plan, call, answer),
        subject_key=SubjectKey("call", call.step.method),
        value=CallResult.from_answer(call, answer),
        container=container_id,
        line=call.step.line,
        exception=answer.exception or "",
    )


def _split_by_container(call: PlannedCall, answer: Answer) -> Iterator[tuple[str | None, Answer]]:
    """Yield the part of `answer` for each container of a batch, since each fails independently."""
    container_ids: list[str | None] = [*call.containers]
    repeated_fields = {name: items for name, items in answer.response.items() if isinstance(items, list)}
    for container_id in container_ids or [None]:
        response = {
            name: [item for item in items if _matches_container(item, container_id)]
            for name, items in repeated_fields.items()
        }
        yield container_id, replace(answer, response=response)


def _matches_container(item: Any, container_id: str | None) -> bool:
    return container_id in (None, item.get("container_id") if isinstance(item, dict) else item)


def _has_container_failure(plan: Plan, container_id: str | None, result: CallResult) -> bool:
    """Return True if `result` has a refusal, or a negative exit status that the AM did not cause."""
    exit_statuses = {each.exit_status or 0 for _, each in result.containers}
    return result.has_refusal or min(exit_statuses - _get_normal_exits(plan, container_id), default=0) < 0


def _get_normal_exits(plan: Plan, container_id: str | None) -> set[int]:
    return {0, *get_am_caused_exit_statuses(plan.container_histories.get(container_id or ""))}


def _find_abnormal_exits(plan: Plan, outcome: Outcome) -> Iterator[Failure]:
    for container_id, actual in outcome.state.collect_exits().items():
        recorded = plan.recorded.state.get_exit(container_id) or actual
        is_abnormal = actual.status not in _get_normal_exits(plan, container_id)
        if recorded.is_from_rm and container_id in plan.container_histories and is_abnormal:
            subject = f"the end of {format_container_name(plan, container_id)}"
            summary = ResultSummary(
                describe_exit_status(actual.status), summarize_diagnostics(actual.diagnostics)
            )
            key = SubjectKey("exit", container_id=container_id)
            yield Failure(
                "exit",
                recorded.position.index,
                subject,
                summary,
                key,
                ExitResult(actual.status),
                container_id,
            )


def _find_unmet_asks(plan: Plan, outcome: Outcome) -> Iterator[Failure]:
    for request_key, actual in outcome.state.get_attempt().requests.items():
        recorded = plan.recorded.state.get_attempt().get_request_state(request_key)
        if actual.unserved_count and (is_starved(recorded) or is_starved(actual)):
            summary = ResultSummary(
                f"{actual.unserved_count} not granted after {format_duration(actual.wait_time)}"
            )
            key = SubjectKey("grants", request_key=request_key)
            yield Failure(
                "ask",
                recorded.position.index or actual.position.index,
                f"the ask at {request_key}",
                summary,
                key,
                None,
            )


def _find_withheld_resources(plan: Plan, outcome: Outcome) -> Iterator[Failure]:
    for container_id, stub in plan.stub_containers.items():
        heartbeats = plan.container_histories[container_id].localization.heartbeats
        answers = (outcome.results[each.index].answer for each in heartbeats)
        received_live = any(answer and answer.response.get("action") == "LIVE" for answer in answers)
        for location in sorted(stub.unassigned_resources):
            if received_live and (container_id, location) not in outcome.assigned_resources:
                resource_name = posixpath.basename(location.path)
                subject = f"the localizer of {format_container_name(plan, container_id)}"
                summary = ResultSummary(f"{resource_name} never handed out")
                key = SubjectKey("resource", container_id=container_id)
                yield Failure(
                    "resource", heartbeats[-1].index, subject, summary, key, resource_name, container_id
                )
