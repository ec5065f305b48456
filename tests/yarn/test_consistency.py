"""`read`, `sessions`, `diagnose` and the replay plan agree on requests, grants and exits."""

import re
from collections import Counter

import pytest

import yarnsniff
from tests.support import CAPTURES
from yarnsniff.analyze.diagnosis import Diagnosis
from yarnsniff.analyze.event_reader import EventReader
from yarnsniff.analyze.sessions import find_sessions
from yarnsniff.replay import extract_all, make_plan
from yarnsniff.yarn import ids
from yarnsniff.yarn.events import Allocation, ContainerStatusReported

PATHS = sorted(
    path for path in CAPTURES.rglob("*.pcap*") if "regressions" not in path.parts and "more" not in path.parts
)


@pytest.fixture(scope="module", params=PATHS, ids=lambda path: path.name)
def calls(request):
    return list(yarnsniff.read(request.param))


@pytest.fixture(scope="module")
def state(calls):
    diagnosis = Diagnosis()
    diagnosis.feed(calls)
    return diagnosis.state


def get_attempt_id(container_id):
    return ids.format_attempt_id(ids.parse_container_id(container_id)["app_attempt_id"])


def test_summary_counts_equal_event_counts(calls):
    reader, summarized, decoded = EventReader(), [], []
    for call in calls:
        events = reader.read_events(call) if call.method == "allocate" else []
        for allocation in (each for each in events if isinstance(each, Allocation)):
            counts = dict(re.findall(r"(asked|released|granted|completed) (-?\d+)", call.summary)[::-1])
            summarized.append([int(counts[name]) for name in ("asked", "released", "granted", "completed")])
            decoded.append(
                [
                    sum(each.container_count for each in allocation.request.resource_requests),
                    len(allocation.request.released_ids),
                    len(allocation.response.allocated_containers),
                    sum(isinstance(each, ContainerStatusReported) for each in events),
                ]
            )
    assert summarized == decoded


def test_sessions_and_diagnosis_count_the_same_grants(calls, state):
    listed = Counter()
    for session in find_sessions(calls):
        listed[session.application] += session.to_dict()["granted_containers"]
    assert +listed == Counter(map(ids.get_application_id, state.collect_grants()))


def test_plan_and_diagnosis_have_the_same_requests_grants_and_exits(calls, state):
    replayable = [call for call in calls if call.operation.era != "avro"]
    for session in extract_all(replayable) if find_sessions(replayable) else ():
        if not any(step.method == "allocate" and step.ok for step in session.steps) or not session.attempt:
            continue
        plan = make_plan(session)
        planned = plan.recorded.state
        grants = {
            container_id: grant.resource
            for container_id, grant in planned.collect_grants().items()
            if not plan.planned_calls[grant.position.index].synthetic_reason
        }
        assert grants == {
            container_id: grant.resource
            for container_id, grant in state.collect_grants().items()
            if get_attempt_id(container_id) == session.attempt
        }
        for container_id, planned_exit in planned.collect_exits().items():
            assert planned_exit.status in [each.status for each in state.containers[container_id].exits]
        if session.attempt in state.attempts and not (
            session.lossy or any(move.synthetic_reason for move in plan.planned_calls)
        ):
            requested = [
                {key: each.requested_count for key, each in attempt.requests.items()}
                for attempt in (planned.get_attempt(), state.attempts[session.attempt])
            ]
            assert requested[0] == requested[1]


def test_sessions_repeated_response_counts_one_grant():
    calls = list(yarnsniff.read(CAPTURES / "incidents/am-out-of-step.pcap"))
    on_the_wire = [call for call in calls if "allocated_containers" in (call.response or {})]
    records = [session.to_dict() for session in find_sessions(calls)]
    assert (len(on_the_wire), sum(record["granted_containers"] for record in records)) == (2, 1)
    assert not any(record["mid_session"] for record in records)
