"""The expected counts follow Hadoop's AppSchedulingInfo and ApplicationMasterService."""

import pickle

import pytest

import yarnsniff
from tests.support import CAPTURES
from yarnsniff.analyze.event_reader import EventReader
from yarnsniff.yarn.decoding import CallFields, decode_events
from yarnsniff.yarn.events import Allocation
from yarnsniff.yarn.exit_status import ContainerExitStatus, describe_exit_status
from yarnsniff.yarn.position import Position
from yarnsniff.yarn.records import SchedulerRequestKey
from yarnsniff.yarn.state import ClusterState, Retention

KEY = SchedulerRequestKey(1)
REGISTER = CallFields("registerApplicationMaster", {}, {}, "SUCCESS")


def get_container_id(number):
    return f"container_1700000000000_0001_01_{number:06d}"


def build_allocate(response_id, count=None, granted=(), status="SUCCESS", request_id=0, **response):
    ask = {"priority": {"priority": 1}, "resource_name": "*", "allocation_request_id": request_id}
    request = {} if count is None else {"ask": [ask | {"num_containers": count}]}
    containers = [{"id": get_container_id(number), "priority": {"priority": 1}} for number in granted]
    response |= {"response_id": response_id, "allocated_containers": containers}
    return CallFields("allocate", request, response if status == "SUCCESS" else {}, status)


def build_state(*calls, retention=None):
    state = ClusterState(retention)
    for index, call in enumerate((REGISTER, *calls)):
        state.apply_events(decode_events(call, "v9"), Position(index, float(index)))
    return state


@pytest.mark.parametrize(
    ("calls", "owed_count", "pending_count"),
    [
        pytest.param([build_allocate(1, 3)], 3, 3, id="request"),
        pytest.param([build_allocate(1, 3), build_allocate(2, 2)], 2, 2, id="count replaces count"),
        pytest.param([build_allocate(1, 3), build_allocate(2, granted=[2])], 2, 2, id="grant"),
        pytest.param(
            [build_allocate(1, 3), build_allocate(2, 3, granted=[2])], 3, 2, id="grant with request"
        ),
        pytest.param([build_allocate(1, 3), build_allocate(2, 0)], 0, 0, id="withdrawal"),
        pytest.param([build_allocate(1, 3), build_allocate(1, 9)], 3, 3, id="duplicate is dropped"),
        pytest.param([build_allocate(1, 3), build_allocate(2, 9, status="ERROR")], 3, 3, id="error"),
        pytest.param(
            [build_allocate(1, 3), build_allocate(2, a_m_command="AM_RESYNC", count=9)], 3, 3, id="command"
        ),
        pytest.param([build_allocate(1, 3), build_allocate(3)], 3, 0, id="missed response"),
        pytest.param([build_allocate(1, 3, status=None)], 3, 0, id="unknown result"),
        pytest.param([build_allocate(1, 3), REGISTER], 3, 0, id="second registration"),
        pytest.param([build_allocate(2**31 - 1, 3), build_allocate(0)], 3, 3, id="response id wraps"),
    ],
)
def test_request_state_after_calls_has_expected_counts(calls, owed_count, pending_count):
    request = build_state(*calls).get_attempt().get_request_state(KEY)
    assert (request.owed_count, request.pending_count) == (owed_count, pending_count)


def test_grant_without_request_id_is_matched_by_priority():
    state = build_state(build_allocate(1, 1, request_id=7), build_allocate(2, granted=[2]))
    assert state.get_grant(get_container_id(2)).key == SchedulerRequestKey(1, 7)


def test_grant_without_priority_is_matched_to_any_request():
    response = {"response_id": 2, "allocated_containers": [{"id": get_container_id(2)}]}
    state = build_state(build_allocate(1, 1), CallFields("allocate", {}, response, "SUCCESS"))
    assert state.get_attempt().list_pending_requests() == []


def test_apply_events_duplicate_response_returns_no_events():
    call = build_allocate(
        1, granted=[2], completed_container_statuses=[{"container_id": get_container_id(3)}]
    )
    state = build_state(call)
    assert state.get_exit(get_container_id(3)).status == ContainerExitStatus.INVALID
    assert state.apply_events(decode_events(call, "v9"), Position(2, 2.0)) == []
    assert state.get_attempt().get_request_state(KEY).granted_count == 1


def test_retention_evicts_least_recently_seen_entries():
    calls = [build_allocate(number, 1, granted=[number], request_id=number) for number in range(1, 100)]
    state = build_state(*calls, retention=Retention(max_entry_count=3, max_request_count=5))
    assert list(state.containers) == [get_container_id(number) for number in (97, 98, 99)]
    assert len(state.get_attempt().requests) == 5


def test_decode_events_before_2_1_reads_nested_response_and_host_name():
    request = {"ask": [{"priority": {"priority": 1}, "host_name": "*", "num_containers": 2}]}
    response = {"AM_response": {"response_id": 4, "allocated_containers": [{"id": get_container_id(2)}]}}
    (event,) = decode_events(CallFields("allocate", request, response, "SUCCESS"), "2.0.3")
    assert [each.container_count for each in event.request.resource_requests] == [2]
    assert [each.container_id for each in event.response.allocated_containers] == [get_container_id(2)]


def test_events_of_a_capture_survive_pickling():
    reader = EventReader()
    events = [
        each for call in yarnsniff.read(CAPTURES / "3.4.2-failures.pcap") for each in reader.read_events(call)
    ]
    assert any(isinstance(each, Allocation) for each in events)
    assert pickle.loads(pickle.dumps(events)) == events


def test_describe_exit_status_names_every_failure_constant():
    assert all("(" in describe_exit_status(status) for status in ContainerExitStatus if status)
