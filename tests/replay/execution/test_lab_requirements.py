"""A lab target is configured for the recording. captures/regressions/README.md describes each cluster."""

import pytest

import yarnsniff
from tests.replay.helpers import FINISH, REGISTER, build_session_from_calls, make_container_id
from tests.support import CAPTURES
from yarnsniff.replay import Options, Target, extract, make_plan, replay
from yarnsniff.replay.cluster.api import replay_cluster
from yarnsniff.replay.execution.lab_requirements import derive_lab_requirements
from yarnsniff.replay.lab_cluster import LabRequirements

FEATURE_CAPTURES = ["custom-resource", "labelled-node", "opportunistic", "placement-constraint"]
MAX_MEMORY, NODE_MEMORY = "yarn.scheduler.maximum-allocation-mb", "yarn.nodemanager.resource.memory-mb"
needs_lab = pytest.mark.needs("jdk17", "mvn")


def get_capture(name):
    return CAPTURES / f"regressions/{name}.pcap.xz"


def derive_from_calls(*calls):
    return derive_lab_requirements([make_plan(build_session_from_calls(REGISTER, *calls, FINISH))])


def build_allocate(memory, result, **ask_fields):
    ask = {"resource_name": "*", "capability": {"memory": memory}, "num_containers": 1, **ask_fields}
    return {"method": "allocate", "request": {"ask": [ask]}, **result}


def build_grant(number, memory):
    container = {"id": make_container_id(number), "resource": {"memory": memory}}
    return {"response": {"allocated_containers": [container]}}


def test_derive_lab_requirements_default_cluster_needs_nothing():
    session = extract(yarnsniff.read(CAPTURES / "regressions/fair-placement.pcap"))
    assert derive_lab_requirements([make_plan(session)]) == LabRequirements()


@pytest.mark.parametrize(("headroom", "expected"), [(1000, 14_000), (7000, 21_000)])
def test_derive_lab_requirements_node_holds_concurrent_containers_and_headroom(headroom, expected):
    status = {"container_id": make_container_id(2), "state": "C_COMPLETE", "exit_status": 0}
    properties = derive_from_calls(
        build_allocate(9000, build_grant(2, 9000)),
        build_allocate(5000, build_grant(3, 5000)),
        {"method": "allocate", "response": {"completed_container_statuses": [status]}},
        build_allocate(6000, build_grant(4, 6000)),
        build_allocate(7000, {"response": {}}),
        {"at": 60, "method": "allocate", "response": {"limit": {"memory": headroom}}},  # it is starved
        build_allocate(50_000, {"exception": "InvalidResourceRequestException"}),
    ).properties
    assert properties == {NODE_MEMORY: expected, MAX_MEMORY: 9000}


def test_derive_lab_requirements_lower_maximum_is_kept():
    registration = REGISTER | {"response": {"maximumCapability": {"memory": 2048, "virtual_cores": 32}}}
    plan = make_plan(build_session_from_calls(registration, FINISH))
    assert derive_lab_requirements([plan]).properties == {MAX_MEMORY: 2048}


@pytest.mark.parametrize("name", ["a,b", "${env.HOME}", "-help", "a b"])
def test_derive_lab_requirements_name_that_is_not_plain_is_ignored(name):
    call = build_allocate(128, {"response": {}}, node_label_expression=name)
    call["request"]["ask"][0]["capability"]["resource_value_map"] = [{"key": name, "value": 1}]
    assert derive_from_calls(call) == LabRequirements()


@needs_lab
@pytest.mark.parametrize("name", ["large-containers", *FEATURE_CAPTURES])
def test_replay_healthy_job_with_cluster_feature_is_same(name):
    verdict = replay(get_capture(name), "lab:3.4.2", Options(speed=4)).verdict
    assert verdict.status == "SAME", verdict


@needs_lab
def test_replay_user_property_overrides_derived_one():
    target = Target.at("lab:3.4.2", properties={MAX_MEMORY: 4096})
    verdict = replay(get_capture("large-containers"), target, Options(speed=4, timeout=3)).verdict
    assert "InvalidResourceRequestException" in verdict.differences[0].actual.text


@needs_lab
@pytest.mark.parametrize("name", FEATURE_CAPTURES)
def test_replay_cluster_healthy_job_with_cluster_feature_is_same(name):
    verdict = replay_cluster(get_capture(name), "lab:3.4.2", Options(speed=4)).verdict
    assert verdict.status == "SAME", verdict
