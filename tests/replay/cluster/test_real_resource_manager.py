"""Cluster replays on a real ResourceManager, checked against its own log and REST API."""

import asyncio
import json
import math
import re
import signal
import subprocess
from dataclasses import replace

import pytest

import yarnsniff
from tests.lab import wait_for
from tests.replay.helpers import INCIDENTS
from tests.support import CAPTURES, COMMAND, json_lines, run
from yarnsniff.replay import Options, Target
from yarnsniff.replay.cluster.api import prepare_target, replay_cluster
from yarnsniff.replay.cluster.extraction import extract_cluster
from yarnsniff.replay.cluster.file_format import load
from yarnsniff.replay.cluster.planning import make_cluster_plan
from yarnsniff.replay.cluster.runner import run_cluster
from yarnsniff.replay.cluster.verdict import compare_clusters
from yarnsniff.replay.reports import format_text

pytestmark = pytest.mark.needs("jdk17", "mvn")

STUCK_ACCEPTED = INCIDENTS / "stuck-accepted.pcap"
CAPACITY = "yarn.scheduler.capacity"
# The settings of the incidents' own clusters, with shorter timers.
PROPERTIES = {
    f"{CAPACITY}.root.queues": "default,other",
    f"{CAPACITY}.maximum-am-resource-percent": 0.25,
    **{f"{CAPACITY}.root.{name}.capacity": 50 for name in ("default", "other")},
    **{f"{CAPACITY}.root.{name}.user-limit-factor": 2 for name in ("default", "other")},
    "yarn.nm.liveness-monitor.expiry-interval-ms": 5000,
}


@pytest.fixture
def empty_cluster(shared_cluster):
    return shared_cluster("3.4.2", nodes=0, properties=PROPERTIES)


def list_remaining_objects(cluster):
    nodes = (cluster.rest("nodes?states=NEW,RUNNING,UNHEALTHY")["nodes"] or {}).get("node", [])
    return [*nodes, *cluster.running_applications()]


@pytest.mark.parametrize(
    ("name", "log_patterns"),
    [
        ("node-lost", ["{1} Node Transitioned from RUNNING to LOST"]),
        (
            "node-unhealthy",
            ["{1} reported UNHEALTHY with details: ERROR eth0 drops", "{0} reported UNHEALTHY .* local-dirs"],
        ),
    ],
)
def test_replay_cluster_node_failure_recurs_and_leaves_nothing(empty_cluster, name, log_patterns):
    result = run(
        "replay",
        INCIDENTS / f"{name}.pcap",
        "--cluster",
        "--target",
        empty_cluster.rm,
        "--speed",
        8,
        "--json",
    )
    assert result.returncode == 0, result.stdout + result.stderr
    addresses = [each["live_id"] for each in json_lines(result.stdout) if each["type"] == "node"]
    for pattern in log_patterns:
        assert re.search(pattern.format(*addresses), empty_cluster.log("rm"))
    wait_for(lambda: not list_remaining_objects(empty_cluster), "the cleanup")


@pytest.mark.parametrize(
    ("name", "speed", "log_pattern", "match_count"),
    [
        ("stuck-accepted", 20, "appattempt.* to LAUNCHED", 1),
        ("preemption", 2, "Assigned container container_.*_0003_01", 2),  # on a node that was full
        ("starved-asks", 20, "Assigned container", 1),
    ],
)
def test_run_cluster_inferred_configuration_reproduces_incident(name, speed, log_pattern, match_count):
    session = extract_cluster(yarnsniff.read(INCIDENTS / f"{name}.pcap"))
    plan = make_cluster_plan(session, Options(speed=speed, timeout=30 if name == "preemption" else 5))
    with prepare_target(plan, Target.at("lab:3.4.2"), None) as target:
        outcome = asyncio.run(run_cluster(plan, target))
        log = target.lab.log("rm")
    verdict = compare_clusters(plan, plan.recorded, outcome)
    assert verdict.status == "SAME", verdict
    assert len(re.findall(log_pattern, log)) == match_count


@pytest.mark.parametrize("release", ["3.4.2", "3.1.4"])  # the second rejects a queue's full path
def test_replay_cluster_placement_rule_of_fair_scheduler_is_no_difference(release):
    session = extract_cluster(yarnsniff.read(CAPTURES / "regressions/fair-placement.pcap"))
    report = replay_cluster(session, Target.at(f"lab:{release}"), Options(speed=2))
    assert report.verdict.status == "SAME", report.verdict


def test_replay_cluster_raised_am_limit_activates_and_lower_maximum_launches():
    # At 100, the RM's debug log has "Decrease parentLimits ... childQueue=root.other is blocked".
    session = extract_cluster(yarnsniff.read(STUCK_ACCEPTED))
    reports = []
    for max_capacity in (100, 50):
        target = Target.at("lab:3.4.2")
        target.lab.properties = {
            f"{CAPACITY}.maximum-am-resource-percent": 0.8,
            f"{CAPACITY}.root.other.maximum-capacity": max_capacity,
        }
        reports.append(replay_cluster(session, target, Options(speed=20)))
    assert [[each.subject for each in report.verdict.differences] for report in reports] == [
        ["its activation"],
        ["its AM"],
    ]
    assert [
        [report.wait_changes["root.default", kind] for kind in ("activation", "AM")] for report in reports
    ] == [["shorter", "unserved"], ["shorter", "shorter"]]
    blocker = "0003 waits in root.other for a larger AM, of 4,096 MB"
    assert [blocker in format_text(report) for report in reports] == [True, False]


def test_replay_cluster_without_blocker_launches_stuck_am(empty_cluster):
    session = extract_cluster(yarnsniff.read(STUCK_ACCEPTED))
    session = replace(session, applications=session.applications[1:2], calls=())
    report = replay_cluster(session, empty_cluster.rm, Options(speed=math.inf))
    assert [each.subject for each in report.verdict.differences] == ["its AM"]
    suffix = report.actual.applications[session.applications[0].id].id.removeprefix("application")
    assert re.search(f"appattempt{suffix}.* to LAUNCHED", empty_cluster.log("rm"))


def test_replay_cluster_mid_stream_capture_recreates_containers(empty_cluster):
    calls = list(yarnsniff.read(INCIDENTS / "node-unhealthy.pcap"))
    session = extract_cluster(call for call in calls if call.time > calls[0].time + 4)
    report = replay_cluster(session, empty_cluster.rm, Options(speed=8))
    assert report.verdict.status == "SAME", report.verdict
    suffix = report.actual.applications[session.applications[0].id].id.removeprefix("application")
    assert len(re.findall(f"container{suffix}.* from RUNNING to KILLED", empty_cluster.log("rm"))) == 2


def test_replay_cluster_target_in_use_is_refused_and_interrupt_cleans_up(empty_cluster):
    arguments = ["replay", str(STUCK_ACCEPTED), "--cluster", "--target", empty_cluster.rm]
    with subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.PIPE) as process:
        try:
            wait_for(empty_cluster.running_applications, "the first submission")
            result = run(*arguments)
        finally:
            process.send_signal(signal.SIGINT)
    assert result.returncode == 2 and "has 1 node and" in result.stderr
    assert process.returncode == 130
    wait_for(lambda: not list_remaining_objects(empty_cluster), "the cleanup")


@pytest.mark.needs("krb5kdc")
def test_replay_cluster_secured_target_is_refused(shared_cluster):
    cluster = shared_cluster("3.4.2", kerberos="privacy")
    for target in (("--target", cluster.rm), ("--conf", cluster.conf_dir)):
        result = run("replay", STUCK_ACCEPTED, "--cluster", *target)
        (line,) = result.stderr.splitlines()
        assert result.returncode == 2 and "requires Kerberos" in line


@pytest.mark.needs("root", "ip", "ethtool")
def test_replay_cluster_unreachable_nodes_are_reported_and_removed(fresh_cluster):
    cluster = fresh_cluster("3.4.2", nodes=0, network="bridge", hostnames=False, properties=PROPERTIES)
    # The RM responds on its own ports, but has no route for the connections that it opens.
    for rule in ("priority 10 ipproto tcp sport 8030-8088 lookup main", "priority 11 ipproto tcp prohibit"):
        subprocess.run([*cluster.net.enter("rm"), "ip", "rule", "add", *rule.split()], check=True)
    result = run(
        "replay", STUCK_ACCEPTED, "--cluster", "--target", cluster.rm, "--speed", "max", "--timeout", 3
    )
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2 and "cannot reach the simulated nodes" in line
    wait_for(lambda: not list_remaining_objects(cluster), "the cleanup")


def test_minimize_cluster_am_limit_keeps_blocker_and_victim(empty_cluster, tmp_path):
    output = tmp_path / "small.jsonl"
    result = run(
        *("minimize", STUCK_ACCEPTED, "--cluster", "--target", empty_cluster.rm, "-o", output),
        *("--until", "AM resource limit", "--json"),
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert json.loads(result.stdout)["complete"]
    session = load(output)
    assert ([each.id[-4:] for each in session.applications], session.calls) == (["0001", "0002"], ())
