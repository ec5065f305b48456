"""Extraction and the file format. Expected values come from the incidents' logs and scenarios."""

from dataclasses import replace
from functools import cache

import pytest

import yarnsniff
from tests.replay.helpers import INCIDENTS
from tests.support import CANARY, CAPTURES, run
from yarnsniff.errors import YarnsniffError
from yarnsniff.replay.cluster.allowlist import filter_request
from yarnsniff.replay.cluster.anonymization import anonymize_cluster
from yarnsniff.replay.cluster.client_driver import IdMapping
from yarnsniff.replay.cluster.extraction import extract_cluster
from yarnsniff.replay.cluster.file_format import dumps, loads
from yarnsniff.replay.cluster.lab_configuration import build_lab_properties
from yarnsniff.replay.cluster.model import Queue, get_cluster_methods
from yarnsniff.replay.cluster.planning import make_cluster_plan
from yarnsniff.replay.cluster.verdict import compare_clusters
from yarnsniff.replay.cluster.waiting_time import measure_waiting_times
from yarnsniff.replay.execution.node_manager_driver import UnsendableCallError
from yarnsniff.replay.planning.outcome import CallOutcome
from yarnsniff.replay.session.bodies import encode_body
from yarnsniff.replay.session.model import Answer

HEADER = '{"yarnsniff_cluster": 1}\n'
CAPACITY = "yarn.scheduler.capacity"


@cache
def extract_incident(name):
    return extract_cluster(yarnsniff.read(INCIDENTS / f"{name}.pcap"))


def test_extract_cluster_stuck_accepted_has_submissions_and_am_limit():
    session = extract_incident("stuck-accepted")
    assert [
        (each.queue, each.context["resource"]["memory"], each.is_managed, len(each.containers))
        for each in session.applications
    ] == [("root.default", 1024, True, 1), ("root.default", 1024, True, 0), ("root.other", 4096, True, 0)]
    assert session.queues == (Queue("root.default", max_am_percent=25), Queue("root.other"))
    assert [(node.resource["memory"], round(node.heartbeat_interval)) for node in session.nodes] == [
        (4096, 3)
    ]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("node-lost", [(["register"], "RUNNING"), (["register", "silent"], "LOST")]),
        ("node-unhealthy", [(["register", "unhealthy"], "UNHEALTHY")] * 2),
    ],
)
def test_extract_cluster_node_failure_has_changes_and_state(name, expected):
    nodes = extract_incident(name).nodes
    assert [([change.kind for change in node.changes], node.state) for node in nodes] == expected


def test_extract_cluster_mid_stream_assumes_nodes_and_running_containers():
    calls = list(yarnsniff.read(INCIDENTS / "node-lost.pcap"))
    session = extract_cluster(call for call in calls if call.time > calls[0].time + 4)
    (application,) = session.applications
    assert application.is_assumed and all(node.is_registered_at_start for node in session.nodes)
    assert sorted(run.node for run in application.containers) == [
        "nm1.lab.example:8041",
        "nm2.lab.example:8041",
    ]
    assert any("2 running containers" in text for text in session.assumptions)
    assert any("2 nodes registered before" in text for text in session.assumptions)


@pytest.mark.parametrize(
    "path",
    [INCIDENTS / "node-unhealthy.pcap", CAPTURES / "3.4.2-failures.pcap", CAPTURES / "2.2.0-jobs.pcap"],
)
def test_loads_dumped_cluster_equals_original(path):
    session = extract_cluster(yarnsniff.read(path))
    assert loads(dumps(session)) == session


def test_extract_cluster_rejected_login_and_wrong_port_are_omitted_and_counted():
    session = extract_cluster(yarnsniff.read(CAPTURES / "3.4.2-failures.pcap"))
    assert all(call.step.ok for call in session.calls if call.step.method == "getClusterMetrics")
    assert any("2 getClusterMetrics" in text for text in session.assumptions)


def test_extract_command_cluster_has_no_launch_context_or_token():
    result = run("extract", "--cluster", CAPTURES / "3.4.2-shell.pcap")
    assert result.returncode == 0 and '"am_container_spec":{}' in result.stdout
    for text in (CANARY, '"command"', '"password"', '"identifier"', "localResources"):
        assert text not in result.stdout


def test_anonymize_cluster_renames_each_name_consistently():
    session = anonymize_cluster(extract_incident("preemption"))
    content = dumps(session).decode()
    for name in ("alice", "nm1", "lab.example", "root.other", '"other"', "borrows", "198.19."):
        assert name not in content
    assert {each.queue for each in session.applications} == {queue.path for queue in session.queues}
    assert {run.node for each in session.applications for run in each.containers} == {session.nodes[0].id}


def test_anonymize_cluster_renames_labels_and_names_that_are_public_words():
    session = extract_cluster(yarnsniff.read(CAPTURES / "regressions/application-label.pcap"))
    call = (
        '{"client": "a", "method": "addToClusterNodeLabels", "request": {"nodeLabels": [{"name": "memory"}]}}'
    )
    content = dumps(anonymize_cluster(loads(dumps(session) + call.encode()))).decode()
    for name in ("gpu", "DistributedShell", '"name":"memory"'):
        assert name not in content


def test_build_lab_properties_user_am_limit_gives_recorded_factor(tmp_path):
    plan = make_cluster_plan(extract_incident("stuck-accepted-user-limit"))
    factor = build_lab_properties(plan, tmp_path, None, {})[f"{CAPACITY}.root.default.user-limit-factor"]
    assert factor == pytest.approx(0.2, abs=0.02)  # the incident's setting; the RM rounds both limits up


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"node": "a", "resource": {}}', "line 2: node: expected HOST:PORT"),
        ('{"node": "a:1", "resource": {"memory": "x"}}', "line 2: node.resource.memory"),
        ('{"node": "a:1", "resource": {}, "changes": [{"kind": []}]}', "line 2: kind: expected a string"),
        ('{"client": "a", "method": "transitionToStandby"}', "line 2: method: transitionToStandby is not"),
        ('{"method": "allocate"}', "line 2: expected one of the keys"),
        ("", "no node and no application"),
    ],
)
def test_loads_invalid_record_names_line_and_key(line, message):
    with pytest.raises(YarnsniffError, match=message):
        loads((HEADER + line).encode())


def test_filter_request_submission_drops_launch_context_and_unknown_fields():
    context = {
        "queue": "a",
        "am_container_spec": {"command": ["reboot"]},
        "log_aggregation_context": {},
        "99": "AA==",
    }
    assert filter_request("submitApplication", {"application_submission_context": context}) == {
        "application_submission_context": {"queue": "a", "am_container_spec": {}}
    }


@pytest.mark.parametrize(
    "recorded_id", ["application_1700000000000_0007", {"cluster_timestamp": 1700000000000}]
)
def test_id_mapping_unknown_application_names_no_real_one(recorded_id):
    request_type, request = (
        get_cluster_methods()["forceKillApplication"].request_type,
        {"application_id": recorded_id},
    )
    body = encode_body(request_type, request, IdMapping().build_rules(allow_unknown=True))
    assert request_type.to_dict(body)["application_id"]["cluster_timestamp"] == 0
    with pytest.raises(UnsendableCallError):
        encode_body(request_type, request, IdMapping().build_rules(allow_unknown=False))


def test_build_lab_properties_nested_queues_sum_to_100_without_unsafe_names(tmp_path):
    queues = (Queue("root.a", 60), Queue("root.b.c"), Queue("root.b.d"), Queue("root.${env.HOME}"))
    plan = make_cluster_plan(replace(extract_incident("preemption"), queues=queues))
    properties = build_lab_properties(plan, tmp_path, None, {})
    assert (properties[f"{CAPACITY}.root.queues"], properties[f"{CAPACITY}.root.b.queues"]) == ("a,b", "c,d")
    assert [properties[f"{CAPACITY}.root.{name}.capacity"] for name in ("a", "b", "b.c", "b.d")] == [
        60,
        40,
        50,
        50,
    ]


def test_measure_waiting_times_starved_asks_counts_unserved_containers():
    plan = make_cluster_plan(extract_incident("starved-asks"))
    times = measure_waiting_times(plan, plan.recorded)["root.default", "container"]
    assert (times.count, times.unserved_count) == (6, 5)
    assert times.maximum == pytest.approx(18 * 4, abs=1)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [(Answer("SUCCESS"), "SAME"), (Answer("ERROR", exception="NullPointerException"), "DIFFERENT")],
)
def test_compare_clusters_container_not_found_races_only_with_success(answer, expected):
    node = '{"node": "a:1", "resource": {}}'
    call = '{"client": "a", "method": "getContainerReport", "exception": "ContainerNotFoundException"}'
    plan = make_cluster_plan(loads(f"{HEADER}{node}{call}".encode()))
    live = replace(plan.recorded, results=(CallOutcome(answer),))
    assert compare_clusters(plan, plan.recorded, live).status == expected
