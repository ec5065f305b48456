"""What a plan simulates, and which recorded results depend on something that it cannot replay."""

import subprocess

import pytest

from tests.replay.helpers import (
    REGISTER,
    build_allocate,
    build_ask,
    build_session_from_calls,
    build_start,
    filter_by_role,
    load_recorded_session,
    make_container_id,
)
from tests.support import CAPTURES
from yarnsniff.replay import Options, anonymize, dumps, load, loads, make_plan
from yarnsniff.replay.planning.dependencies import DependencyReason, UnreplayedDependency
from yarnsniff.replay.planning.simulations import SimulationKind

REGRESSIONS = CAPTURES / "regressions"
RESOURCE = {"resource": {"scheme": "hdfs", "file": "/data/a.txt"}, "type": "FILE", "visibility": "PUBLIC"}


def plan_exit(status, diagnostics, options=None, link_name="a.txt", **context):
    """Return the plan of a session whose only container declares RESOURCE and exits with `status`."""
    exit_call = build_allocate(exit_statuses={2: status})
    exit_call["response"]["completed_container_statuses"][0]["diagnostics"] = diagnostics
    start = build_start(2, localResources=[{"key": link_name, "value": RESOURCE}], **context)
    calls = (REGISTER, build_allocate(ask=[build_ask(1)]), build_allocate(granted=[2]), start, exit_call)
    return make_plan(build_session_from_calls(*calls), options)


def list_labels(plan):
    """Return the kind of each simulation, then the reason of each dependency."""
    return [each.kind for each in plan.simulations] + [each.reason for each in plan.unreplayed_dependencies]


@pytest.mark.parametrize(
    ("status", "diagnostics", "expected"),
    [
        (0, "", []),
        (3, "Exit code: 3", [SimulationKind.EXIT_STATUS]),
        (-1000, "File does not exist: hdfs://nn/data/a.txt\n", [SimulationKind.MISSING_FILE]),
        (-1000, "Resource hdfs://nn/data/a.txt changed on src filesystem", [SimulationKind.MODIFIED_FILE]),
        (-1000, "Resource hdfs://nn/data/a.txt is not publicly accessible", [SimulationKind.PRIVATE_FILE]),
        (-1000, "File file:/local/filecache/10_tmp/data/a.txt does not exist", []),
        (-1000, "org.apache.hadoop.hdfs.BlockMissingException", [DependencyReason.UNRECORDED_DOWNLOAD]),
        (1, "Last 4096 bytes of prelaunch.err :\nln: invalid option -- 'p'", []),
        (1, "/local/launch_container.sh: line 9: bad substitution", [DependencyReason.WITHHELD_FIELD]),
        (-104, "", [DependencyReason.REAL_COMMAND]),
        (-102, "", [DependencyReason.CLUSTER_EVENT]),
    ],
)
def test_make_plan_recorded_exit_is_labelled_by_cause(status, diagnostics, expected):
    assert list_labels(plan_exit(status, diagnostics)) == expected


def test_make_plan_link_error_of_replaced_name_is_dependency():
    plan = plan_exit(1, "Last 4096 bytes of prelaunch.err :\nln: failed", link_name="$a")
    assert list_labels(plan) == [DependencyReason.WITHHELD_FIELD]
    assert plan.stub_containers[make_container_id(2)].command == "exit 0"


def test_make_plan_yarn_9968_simulates_nothing():
    session = load(REGRESSIONS / "yarn-9968-public-localizer.jsonl")
    assert list_labels(make_plan(session)) == []
    assert list_labels(make_plan(session, Options(only="am"))) == [DependencyReason.UNRECORDED_DOWNLOAD]


@pytest.mark.parametrize("roles", [("rm", "node"), ("rm",)])
def test_make_plan_recorded_source_faults_are_simulated(roles):
    """The recorded job declared two files that did not exist, and one with an outdated timestamp."""
    plan = make_plan(filter_by_role(load_recorded_session("incidents/localization-failed.pcap"), *roles))
    assert sorted(list_labels(plan)) == sorted(
        [SimulationKind.MISSING_FILE] * 2 + [SimulationKind.MODIFIED_FILE]
    )


def test_make_plan_only_am_needs_no_download_stub():
    session = load_recorded_session("3.4.2-mapreduce.pcap")
    for only, expected in ((None, True), ("am", False)):
        stubs = make_plan(session, Options(only=only)).stub_containers.values()
        assert any(stub.needs_download_stub for stub in stubs) == expected


@pytest.mark.parametrize(
    ("name", "reason", "line"),
    [
        ("yarn-5836-other-application.jsonl", DependencyReason.FOREIGN_CONTAINER, 6),
        ("keep-containers-register-twice.jsonl", DependencyReason.MANAGED_AM, 3),
    ],
)
def test_make_plan_unreplayable_call_is_dependency(name, reason, line):
    plan = make_plan(load(REGRESSIONS / name))
    assert plan.unreplayed_dependencies == (UnreplayedDependency(reason, (line - 2,)),)


def test_make_plan_survived_failover_is_no_dependency():
    assert make_plan(load_recorded_session("3.4.2-failures.pcap", "6")).unreplayed_dependencies == ()


def test_make_plan_retried_container_divides_run_time():
    """The recorded container had `max_retries` 3. Its four launches took 17 s."""
    (stub,) = make_plan(load_recorded_session("regressions/retry.pcap")).stub_containers.values()
    assert (stub.retried_statuses, stub.exit_status) == ((3, 3, 3), 3)
    assert 14 < stub.total_seconds < 18


def test_stub_command_success_after_retries_has_recorded_statuses(tmp_path):
    retry_context = {"retry_policy": "RETRY_ON_ALL_ERRORS", "max_retries": 3}
    plan = plan_exit(0, "Exit code: 7\nExit code: 9\n", container_retry_context=retry_context)
    command = ["bash", "-c", plan.stub_containers[make_container_id(2)].command]
    assert [subprocess.call(command, cwd=tmp_path) for _ in range(3)] == [7, 9, 0]


def test_extract_amrmproxy_capture_keeps_only_calls_of_am():
    session = load_recorded_session("regressions/amrmproxy.pcap")
    assert [step.server for step in filter_by_role(session, "rm").steps] == ["127.92.138.21:8049"] * 10
    assert [step.line for step in session.steps] == [step.line for step in loads(dumps(session)).steps]


def test_extract_node_label_is_kept_and_anonymized():
    session = load_recorded_session("regressions/application-label.pcap")
    assert loads(dumps(session)).settings["node_label_expression"] == "gpu"
    assert anonymize(session).settings["node_label_expression"] != "gpu"
