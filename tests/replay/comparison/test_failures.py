"""Finding, matching and grouping failures by their fields, whatever their text."""

import asyncio
import re
from dataclasses import replace

import pytest

from tests.replay.comparison.outcomes import (
    GRANTED,
    STARTED,
    Variants,
    build_exit,
    build_node_call,
    build_outcomes,
    build_status_call,
    set_error,
    set_refusal,
    set_response,
)
from tests.replay.helpers import (
    REGISTER,
    build_allocate,
    build_ask,
    build_session_from_calls,
    build_start,
    make_container_id,
)
from yarnsniff.replay import Options, ReplayError, Target, compare, make_plan
from yarnsniff.replay.comparison.failures import find_failures
from yarnsniff.replay.errors import TargetUnreachableError
from yarnsniff.replay.execution.target_comparison import SessionComparison, TargetComparison
from yarnsniff.replay.execution.target_runner import TargetRunner
from yarnsniff.replay.planning.outcome import CallOutcome
from yarnsniff.replay.reduction import Goal
from yarnsniff.replay.reduction.failure_signature import FailureSignature
from yarnsniff.replay.reduction.oracle import Oracle
from yarnsniff.replay.reduction.slicer import SessionSlicer
from yarnsniff.replay.session.model import Answer
from yarnsniff.replay.session.remote_errors import has_remote_error
from yarnsniff.schema import MASK

TWO_GRANTED = [REGISTER, build_allocate(ask=[build_ask(2)]), build_allocate(granted=[1, 2])]


def find_signature(calls, until=None):
    plan, _, actual = build_outcomes(calls)
    return FailureSignature.find_first(plan, actual, until)


def test_find_failures_batch_reports_only_refused_container():
    stop = set_refusal(build_node_call("stopContainers", 1, 2), "YarnException", number=2)
    stop["response"]["succeeded_requests"] = [make_container_id(1)]
    plan, expected, _ = build_outcomes([*TWO_GRANTED, build_start(1), build_start(2), stop])
    assert [(each.kind, each.container) for each in find_failures(plan, expected)] == [
        ("call", make_container_id(2))
    ]


@pytest.mark.parametrize(
    ("calls", "is_independent"),
    [
        ([*STARTED, build_exit(1)], True),
        ([*STARTED, build_exit(-1000)], True),
        ([*STARTED, build_exit(1, diagnostics="no response: lock not granted")], True),
        ([REGISTER, set_error(build_allocate(), "InvalidResourceRequestException")], True),
        ([*STARTED, build_exit(-100)], False),
        ([*STARTED, build_exit(-109)], False),
        ([*STARTED, build_status_call(-102)], False),
        ([REGISTER, set_error(build_allocate(), status="NO_RESPONSE")], False),
        ([REGISTER, set_error(build_allocate(), "org.apache.hadoop.ipc.RetriableException")], False),
        ([*GRANTED, set_refusal(build_start(1), "RetriableException")], False),
        ([REGISTER, build_allocate(ask=[build_ask(1)]), build_allocate(at=3)], False),
    ],
)
def test_signature_that_cluster_load_can_cause_is_not_independent(calls, is_independent):
    assert find_signature(calls).is_application_local == is_independent


@pytest.mark.parametrize(
    ("original", "candidate", "is_reproduced"),
    [
        (build_exit(1, diagnostics="disk full"), build_exit(1), True),
        (build_exit(1), build_exit(2), False),
        (build_exit(-1000, diagnostics="no such file"), build_exit(-1000, diagnostics="denied"), False),
        (set_error(build_allocate(), "YarnException"), set_error(build_allocate(), "IOException"), False),
    ],
)
def test_signature_is_reproduced_by_same_result_and_cause(original, candidate, is_reproduced):
    plan, _, actual = build_outcomes([*STARTED, candidate])
    assert bool(find_signature([*STARTED, original]).match_outcome(plan, actual)) == is_reproduced


def test_find_failures_refusal_of_foreign_container_is_reported():
    foreign_id = "container_1700000000000_0099_01_000002"
    stop = {"method": "stopContainers", "request": {"container_id": [foreign_id]}}
    plan, expected, _ = build_outcomes(
        [*STARTED, set_response(stop, failed_requests=[{"container_id": foreign_id}])]
    )
    assert [each.container for each in find_failures(plan, expected)] == [foreign_id]


def test_signature_without_response_is_reproduced_by_any_connection_error():
    plan, outcome, _ = build_outcomes([REGISTER])
    reset, refused = (
        replace(outcome, results=(CallOutcome(Answer("NO_RESPONSE", error=error)),))
        for error in ("connection reset", "connection refused")
    )
    assert FailureSignature.find_first(plan, reset, None).match_outcome(plan, refused)


def test_signature_of_difference_requires_both_results():
    signature = find_signature([*STARTED, Variants(build_exit(0), build_exit(1))], "different")
    reproduced = []
    for recorded_status, actual_status in [(0, 1), (0, 2), (2, 1)]:
        plan, _, actual = build_outcomes(
            [*STARTED, Variants(build_exit(recorded_status), build_exit(actual_status))]
        )
        reproduced.append(bool(signature.match_outcome(plan, actual)))
    assert reproduced == [True, False, False]


def test_comparison_groups_differences_regardless_of_container_and_count():
    sessions = [
        [*TWO_GRANTED, build_start(1), Variants(build_exit(0), build_exit(1))],
        [*TWO_GRANTED, build_start(2), Variants(build_exit(0, 2), build_exit(1, 2))],
        [*TWO_GRANTED, build_start(2), Variants(build_exit(0, 2), build_exit(7, 2))],
        [*TWO_GRANTED, Variants(build_start(1), set_refusal(build_start(1), "InvalidToken"))],
        [*TWO_GRANTED, Variants(build_start(2), set_refusal(build_start(2), "InvalidToken", number=2))],
        [*TWO_GRANTED, Variants(build_start(2), set_refusal(build_start(2), "YarnException", number=2))],
        [*TWO_GRANTED[:2], Variants(build_allocate(granted=[1]), build_allocate())],
        [*TWO_GRANTED[:2], Variants(build_allocate(granted=[1, 2]), build_allocate())],
    ]
    comparison = TargetComparison("recorded", "recorded")
    for index, calls in enumerate(sessions):
        (difference,) = compare(*build_outcomes(calls)).differences
        comparison.sessions.append(SessionComparison(str(index), differences=((0, difference),)))
    assert [(group.subject, "".join(group.lines_by_session)) for group in comparison.group_differences()] == [
        ("the end of a container", "01"),
        ("startContainers", "34"),
        ("an ask", "67"),
        ("the end of a container", "2"),
        ("startContainers", "5"),
    ]


def test_oracle_only_unreachable_target_ends_search(monkeypatch):
    errors = [ReplayError("cannot reach a quorum"), TargetUnreachableError("node is down")]

    async def fail_after_first_call(self, plan, observer):
        observer(0, None)
        raise errors.pop(0)

    monkeypatch.setattr(TargetRunner, "run", fail_after_first_call)
    plan = make_plan(build_session_from_calls(*STARTED, build_exit(1)))
    oracle = Oracle(plan, Target.at("127.0.0.1"), Goal())
    assert asyncio.run(oracle.evaluate([plan])) == [None]
    with pytest.raises(ReplayError, match="node is down"):
        asyncio.run(oracle.evaluate([plan]))


def test_slicer_keeps_start_whose_command_mentions_removed_container():
    first, second = (build_start(1, command=[f"ping {make_container_id(2)}"]), build_start(2))
    requests = [call["request"]["start_container_request"][0] for call in (first, second)]
    batch = first | {"request": {"start_container_request": requests}}
    plan = make_plan(build_session_from_calls(*TWO_GRANTED, batch, build_node_call("stopContainers")))
    assert SessionSlicer(plan).slice_by_indexes([4]).steps[-2].request == first["request"]


@pytest.mark.parametrize(
    ("call", "is_found"),
    [
        (set_error(build_start(1), "InvalidAuxServiceException"), True),
        (set_error(build_start(1), error="no such AuxService"), True),
        (set_refusal(build_start(1), "InvalidAuxServiceException"), True),
        (
            set_response(build_start(1), failed_requests=[{"exception": {"cause": {"trace": "AuxService"}}}]),
            True,
        ),
        (set_response(build_start(1), services_meta_data=[{"key": "AuxService"}]), False),
    ],
)
def test_has_remote_error_searches_only_error_fields(call, is_found):
    assert (
        has_remote_error(build_session_from_calls(call).steps[0].answer, re.compile("AuxService")) == is_found
    )


@pytest.mark.parametrize(
    ("field", "value"),
    [("command", ["run", f"--password={MASK}"]), ("environment", [{"key": "A", "value": MASK}])],
)
def test_make_plan_with_real_commands_rejects_masked_field(field, value):
    with pytest.raises(ReplayError, match=f"the {field} is masked"):
        make_plan(
            build_session_from_calls(*GRANTED, build_start(1, **{field: value})), Options(real_commands=True)
        )
