"""`make_plan`: response id offsets, skipped calls and synthetic calls."""

import cProfile
import pstats
import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.replay.helpers import (
    INCIDENTS,
    REGISTER,
    build_allocate,
    build_ask,
    build_session_from_calls,
    build_start,
    filter_by_role,
    load_recorded_session,
)
from tests.support import CAPTURES, run
from yarnsniff.replay import Options, ReplayError, compare, make_plan
from yarnsniff.replay.execution.locality_mapping import LocalityMapping
from yarnsniff.replay.planning.outcome import CallOutcome
from yarnsniff.replay.planning.planner import SKIP_FAILOVER
from yarnsniff.replay.reports.descriptions import describe_request, list_plan_notes
from yarnsniff.replay.session.model import Answer
from yarnsniff.replay.target import Address

RESPONSE_ID_AHEAD, SHELL = "incidents/response-id-ahead.pcap", "3.4.2-shell.pcap"


def list_nonzero_offsets(session):
    return [
        call.response_id_offset
        for call in make_plan(session).planned_calls
        if call.step.method == "allocate" and call.response_id_offset
    ]


def test_make_plan_duplicate_and_skipped_response_ids_keep_offsets():
    assert list_nonzero_offsets(load_recorded_session(RESPONSE_ID_AHEAD)) == [-1, 40, -7]


def test_make_plan_deleted_lines_add_no_offset():
    session = load_recorded_session(RESPONSE_ID_AHEAD)
    steps = tuple(step for step in session.steps if step.line in (2, 7, 12, 14))
    assert list_nonzero_offsets(replace(session, steps=steps)) == [40, -7]


def test_make_plan_recorded_failover_is_skipped():
    calls = make_plan(load_recorded_session("3.4.2-failures.pcap", "6")).planned_calls
    assert [
        (call.step.method, call.step.answer.status) for call in calls if call.skip_reason == SKIP_FAILOVER
    ] == [
        ("allocate", "NO_RESPONSE"),
        ("allocate", "ERROR"),
        ("registerApplicationMaster", "SUCCESS"),
    ]


def test_make_plan_allocate_before_register_is_unchanged():
    assert not any(
        call.synthetic_reason or call.skip_reason
        for call in make_plan(load_recorded_session("3.4.2-failures.pcap", "3")).planned_calls
    )


def test_make_plan_rm_capture_gets_synthetic_start():
    plan = make_plan(filter_by_role(load_recorded_session("3.4.2-failures.pcap", "4"), "rm"))
    assert [describe_request(plan, call) for call in plan.planned_calls if call.synthetic_reason] == [
        "container 2 as `exit 3`"
    ]


@given(st.sampled_from([SHELL, "incidents/localizer-fetch-failure.pcap", RESPONSE_ID_AHEAD]), st.data())
def test_make_plan_any_subset_grants_containers_before_start(name, data):
    session = load_recorded_session(name)
    lines = data.draw(st.sets(st.sampled_from([step.line for step in session.steps]), min_size=1))
    plan = make_plan(replace(session, steps=tuple(step for step in session.steps if step.line in lines)))
    for index, call in enumerate(plan.planned_calls):
        if call.step.method == "startContainers" and not call.skip_reason:
            assert all(
                plan.container_histories[container_id].grant.position.index < index
                for container_id in call.containers
            )
    errors = tuple(CallOutcome(Answer("FATAL")) for _ in plan.planned_calls)
    verdict = compare(plan, plan.recorded, replace(plan.recorded, results=errors))
    skipped_lines = {call.step.line for call in plan.planned_calls if call.skip_reason}
    answered_lines = {
        step.line for step in session.steps if step.answer and session.get_role(step) != "client"
    }
    assert {
        plan.planned_calls[difference.call_index].step.line for difference in verdict.differences
    } == lines & answered_lines - skipped_lines
    assert all(note.endswith(".") for note in list_plan_notes(plan))


def test_locality_mapping_merged_hosts_are_summed_and_not_blacklisted():
    request = {"ask": [build_ask(2, "a"), build_ask(1, "b"), build_ask(3, "/r"), build_ask(3)]}
    blacklist = {"blacklist_request": {"blacklist_additions": ["a"]}}
    mapping = LocalityMapping(
        make_plan(build_session_from_calls(build_allocate(**request), build_allocate(**blacklist))),
        {Address("n1", 1): "/one"},
    )
    assert mapping.map_request(request) == {"ask": [build_ask(3, "n1"), build_ask(3, "/one"), build_ask(3)]}
    assert mapping.map_request({"ask": [build_ask(0, "a")]}) == {"ask": [build_ask(1, "n1")]}
    assert mapping.map_request(blacklist) == blacklist


@pytest.mark.parametrize(("app", "is_unmapped"), [("2", True), ("3", False)])
def test_locality_mapping_nonexistent_host_is_not_mapped(app, is_unmapped):
    """Application 2 required a nonexistent host. Application 3 blacklisted the only real one."""
    plan = make_plan(load_recorded_session("incidents/starved-asks.pcap", app))
    mapping = LocalityMapping(plan, {Address("n1", 1): "/default-rack"})
    request = next(call.step.request for call in plan.planned_calls if "ask" in call.step.request)
    assert ("n1" not in str(mapping.map_request(request))) == is_unmapped


def test_make_plan_unsupported_dialect_is_rejected():
    with pytest.raises(ReplayError, match=r"dialect 4 .* none of 5, 7, 8 and 9"):
        make_plan(replace(build_session_from_calls(REGISTER), dialect="4"))


def test_replay_avro_capture_is_rejected():
    result = run("replay", CAPTURES / "legacy" / "mr279-avro-v4.pcap", "--app", "1", "--dry-run")
    assert result.returncode == 2
    assert re.search(r"Error: .*version 4 \(Avro\).* 5, 7, 8 or 9\n", result.stderr)


def test_make_plan_real_commands_masked_capture_is_rejected():
    with pytest.raises(ReplayError, match="line 12: the command is masked"):
        make_plan(load_recorded_session(SHELL), Options(real_commands=True))


def test_replay_without_target_succeeds_only_as_dry_run():
    planned = run("replay", INCIDENTS / "localizer-fetch-failure.pcap", "--dry-run")
    assert planned.returncode == 0
    assert "container 1 as `exit 0` with 2 stubbed resources" in planned.stdout
    refused = run("replay", CAPTURES / SHELL)
    assert refused.returncode == 2
    assert "the environment is never consulted" in refused.stderr
    assert "can harm the target" in run("replay", "--help").stdout


def build_lost_grant_calls(count):
    """The requests and starts were recorded, but no response that granted a container."""
    numbers = range(2, count + 2)
    return [
        REGISTER,
        *(call for number in numbers for call in (build_allocate(ask=[build_ask(1)]), build_start(number))),
    ]


def build_node_only_calls(count):
    """Each start is a batch of its own, which releases the previous container."""
    return [build_start(number) | {"at": 10 * number} for number in range(2, count + 2)]


def build_single_exit_report_calls(count):
    """One heartbeat grants every container, and the next one reports every exit."""
    numbers = range(2, count + 2)
    grants = [build_allocate(ask=[build_ask(count)]), build_allocate(granted=numbers)]
    return [
        REGISTER,
        *grants,
        *map(build_start, numbers),
        build_allocate(exit_statuses=dict.fromkeys(numbers, 0)),
    ]


@pytest.mark.parametrize(
    "build_calls", [build_lost_grant_calls, build_node_only_calls, build_single_exit_report_calls]
)
def test_make_plan_function_call_count_is_linear_in_containers(build_calls):
    def count_function_calls(container_count):
        session = build_session_from_calls(*build_calls(container_count))
        with cProfile.Profile() as profile:
            plan = make_plan(session)
        assert sum(map(plan.is_granted, plan.container_histories)) == container_count
        return pstats.Stats(profile).total_calls

    assert count_function_calls(400) < 4.2 * count_function_calls(100)
