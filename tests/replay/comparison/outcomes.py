"""Builds a plan and two outcomes of it from session-file calls, without a cluster."""

from dataclasses import replace
from typing import NamedTuple

from tests.replay.helpers import (
    REGISTER,
    build_allocate,
    build_ask,
    build_session_from_calls,
    build_start,
    make_container_id,
)
from yarnsniff.replay import Options, compare, make_plan
from yarnsniff.replay.planning.observations import Observations
from yarnsniff.replay.planning.outcome import CallOutcome, Outcome
from yarnsniff.yarn.position import Position
from yarnsniff.yarn.state import ClusterState

UNSENT = {"method": "allocate", "request": {}}  # as `actual`: the run did not send the call
GRANTED = [REGISTER, build_allocate(ask=[build_ask(1)]), build_allocate(granted=[1])]
STARTED = [*GRANTED, build_start(1)]
RESOURCE = {
    "resource": {"scheme": "hdfs", "file": "/apps/job.jar"},
    "size": 1,
    "timestamp": 1,
    "type": "FILE",
    "visibility": "APPLICATION",
}
LOCALIZING = [*GRANTED, build_start(1, localResources=[{"key": "job.jar", "value": RESOURCE}])]


class Variants(NamedTuple):
    """A call that differs between the recording and the outcomes. `expected` defaults to `recorded`."""

    recorded: dict
    actual: dict
    expected: dict | None = None


def build_outcomes(calls, real_commands=False, **actual_fields):
    """Return (plan, expected, actual). `actual_fields` override fields of the actual outcome."""
    rows = [call if isinstance(call, Variants) else Variants(call, call) for call in calls]
    plan = make_plan(
        build_session_from_calls(*(row.recorded for row in rows)), Options(real_commands=real_commands)
    )
    expected = _build_outcome(plan, [row.expected or row.recorded for row in rows])
    return plan, expected, replace(_build_outcome(plan, [row.actual for row in rows]), **actual_fields)


def compare_with_recording(calls, is_extracted=True, plan_fields=None, recorded=None, **actual_fields):
    """Return the plan, the actual outcome and its verdict. `recorded` is the recording's `Observations`."""
    plan, _, actual = build_outcomes(calls, **actual_fields)
    session = replace(plan.session, recorded="2026-01-01T00:00:00+00:00" if is_extracted else None)
    recording = replace(plan.recorded, observations=recorded or Observations())
    plan = replace(plan, session=session, recorded=recording, **plan_fields or {})
    return plan, actual, compare(plan, plan.recorded, actual)


def _build_outcome(plan, calls):
    steps = {
        step.line: (step, call)
        for step, call in zip(build_session_from_calls(*calls).steps, calls, strict=True)
    }
    state, results = ClusterState(), []
    for index, planned_call in enumerate(plan.planned_calls):
        step, call = (
            (planned_call.step, None) if planned_call.synthetic_reason else steps[planned_call.step.line]
        )
        state.apply_events(step.decode_events(), Position(index, step.at))
        results.append(CallOutcome(step.answer, "no container" if call is UNSENT else None))
    return Outcome("target", plan.session.application, tuple(results), state)


def set_response(call, **response):
    return {key: value for key, value in call.items() if key != "status"} | {"response": response}


def set_error(call, exception=None, status="ERROR", error="failed"):
    fields = {key: value for key, value in call.items() if key != "response"}
    if status == "NO_RESPONSE":  # a session file has no error message for this status
        return fields | {"status": status}
    return fields | {"status": status, "error": error} | ({"exception": exception} if exception else {})


def set_refusal(call, exception=None, message="not authorized", number=1):
    error = {"message": message} | ({"class_name": exception} if exception else {})
    return set_response(
        call, failed_requests=[{"container_id": make_container_id(number), "exception": error}]
    )


def build_grant(memory=128, number=1, priority=1, **fields):
    granted = {
        "id": make_container_id(number),
        "priority": {"priority": priority},
        "resource": {"memory": memory},
    }
    return set_response(build_allocate(), allocated_containers=[granted | fields])


def build_exit(status, number=1, diagnostics=""):
    completed = {"container_id": make_container_id(number), "exit_status": status, "diagnostics": diagnostics}
    return set_response(build_allocate(), completed_container_statuses=[completed])


def build_node_call(method, *numbers):
    request = {"container_id": [make_container_id(number) for number in numbers or [1]]}
    return {"method": method, "request": request, "status": "SUCCESS"}


def build_status_call(exit_status=None):
    """Return a getContainerStatuses call that reports container 1 as complete, or running by default."""
    state = (
        {"state": "C_RUNNING"} if exit_status is None else {"state": "C_COMPLETE", "exit_status": exit_status}
    )
    return set_response(
        build_node_call("getContainerStatuses"), status=[{"container_id": make_container_id(1)} | state]
    )


def build_heartbeat(action, fetch_status=None, at=0):
    """Return a heartbeat of container 1's localizer."""
    resources = [{"resource": RESOURCE, "status": fetch_status}] if fetch_status else []
    request = {"localizer_id": make_container_id(1), "resources": resources}
    return {
        "at": at,
        "method": "heartbeat",
        "request": request,
        "response": {"action": action} if action else {},
    }
