"""Replay against real daemons. Results are checked against their logs and the RM's REST API."""

import asyncio
import json
import math
import signal
import subprocess
import time
from dataclasses import replace
from xml.etree import ElementTree

import pytest

import yarnsniff
from tests.lab import wait_for
from tests.replay.helpers import (
    FINISH,
    INCIDENTS,
    REGISTER,
    build_allocate,
    build_ask,
    build_session_from_calls,
    build_start,
    filter_by_role,
    format_session,
    list_differences,
    load_recorded_session,
    make_container_id,
    replay_at_max_speed,
)
from tests.support import CANARY, CAPTURES, COMMAND, run
from yarnsniff import replay
from yarnsniff.replay import Options, ReplayError, Target

pytestmark = pytest.mark.needs("jdk17", "mvn")

SHELL, MAPREDUCE = "3.4.2-shell.pcap", "3.4.2-mapreduce.pcap"
NULL_URL = INCIDENTS / "nm-exit-null-resource-url.pcap"
FETCH_FAILURE = "incidents/localizer-fetch-failure.pcap"


def get_application_status(cluster, result):
    application = cluster.applications()[result.outcome.application]
    return application["state"], application["finalStatus"]


def test_replay_yarn_6403_on_2_7_crashes_node(fresh_cluster):
    cluster = fresh_cluster("2.7.7")
    result = run("replay", NULL_URL, "--target", cluster.rm, "--speed", "2")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "getContainerStatuses, line 18: no response" in result.stdout
    assert "Error in dispatcher thread" in cluster.log("nm1")
    wait_for(lambda: not cluster.is_alive("nm1"), "the node to exit")
    assert not cluster.running_applications()


def test_replay_yarn_6403_on_3_4_reports_rejected_start(cluster, tmp_path):
    junit = tmp_path / "junit.xml"
    result = run("replay", NULL_URL, "--conf", cluster.conf_dir, "--speed=max", "--json", "--junit", junit)
    verdict = json.loads(result.stdout)
    first = verdict["differences"][0]
    assert (result.returncode, first["line"], first["subject"]) == (1, 6, "startContainers")
    assert first["live"]["detail"].startswith("Null resource URL for local resource job.jar")
    failed = [case.get("name") for case in ElementTree.parse(junit).iterfind("testcase[failure]")]
    assert failed[0] == "line 6: startContainers"
    assert cluster.is_alive("nm1")
    assert verdict["application"] not in cluster.running_applications()


def test_replay_response_id_ahead_reports_error_and_missing_grant(cluster):
    result = replay_at_max_speed(load_recorded_session("incidents/response-id-ahead.pcap"), cluster)
    assert list_differences(result) == [
        ("allocate", "SUCCESS", "ERROR InvalidApplicationMasterRequestException"),
        ("the ask at priority 0", "1 container granted", "0 containers granted"),
    ]


@pytest.mark.parametrize("name", [SHELL, MAPREDUCE, "2.10.2-mapreduce.pcapng"])
@pytest.mark.parametrize("options", [{}, {"nodes": 2, "scheduler": "fair"}], ids=["capacity", "fair-2-nodes"])
def test_replay_recorded_am_matches_and_succeeds(shared_cluster, name, options):
    cluster = shared_cluster("3.4.2", **options)
    result = replay_at_max_speed(load_recorded_session(name), cluster)
    assert list_differences(result) == []
    assert get_application_status(cluster, result) == ("FINISHED", "SUCCEEDED")


@pytest.mark.parametrize(
    "build_session",
    [
        lambda: replace(load_recorded_session(MAPREDUCE), steps=load_recorded_session(MAPREDUCE).steps[11:]),
        lambda: filter_by_role(load_recorded_session(MAPREDUCE), "rm"),
        lambda: filter_by_role(load_recorded_session(SHELL), "node", "localizer"),
        lambda: replay.anonymize(load_recorded_session(FETCH_FAILURE)),
    ],
    ids=["mid-session", "at-the-rm", "on-a-node", "anonymized"],
)
def test_replay_partial_session_sends_every_call(cluster, build_session):
    result = replay_at_max_speed(build_session(), cluster)
    assert list_differences(result) == []
    assert all(call.unsent_reason is None for call in result.outcome.results)


def test_replay_localizer_calls_only_fails_localization(cluster):
    result = replay_at_max_speed(filter_by_role(load_recorded_session(FETCH_FAILURE), "localizer"), cluster)
    assert (list_differences(result), result.verdict.compared_call_count) == ([], 5)
    failing_id = dict(result.outcome.container_id_pairs)["container_1799096744379_0003_01_000002"]
    cluster.wait_for_log("nm1", f"{failing_id} transitioned from LOCALIZING to LOCALIZATION_FAILED")


def test_replay_unassigned_resource_differs_only_after_rename(cluster):
    session = load_recorded_session("incidents/localizer-colon-in-name.pcap")
    assert list_differences(replay_at_max_speed(session, cluster)) == []
    assert "path for PRIVATE localization" in cluster.log("nm1")
    renamed = replay.loads(replay.dumps(session).replace(b"10:30", b"1030"))
    assert list_differences(replay_at_max_speed(renamed, cluster)) == [
        ("resource export-1030.csv of container 1", "never handed out", "handed out")
    ]


@pytest.mark.parametrize("app", ["2", "3", "4", "5", "6"])
def test_replay_recorded_failure_is_reproduced(cluster, app):
    assert (
        list_differences(replay_at_max_speed(load_recorded_session("3.4.2-failures.pcap", app), cluster))
        == []
    )


def test_replay_allocate_after_kill_matches(cluster):
    result = replay_at_max_speed(load_recorded_session("incidents/am-out-of-step.pcap", "4"), cluster)
    assert (list_differences(result), get_application_status(cluster, result)) == ([], ("KILLED", "KILLED"))


def test_replay_unexpected_grant_is_reported(cluster):
    starved = build_session_from_calls(
        REGISTER,
        build_allocate(ask=[build_ask(1)]),
        build_allocate(5),
        build_allocate(5, ask=[build_ask(0)]),
        FINISH,
    )
    assert list_differences(replay_at_max_speed(starved, cluster)) == [
        ("the ask at priority 1", "0 containers granted", "1 container granted")
    ]


def test_replay_strict_locality_split_batch_and_foreign_id_match(shared_cluster):
    cluster = shared_cluster("3.4.2", nodes=2, scheduler="fair")
    strict_asks = [build_ask(2, name, relax_locality=False) for name in ("*", "/r7")]
    batch_start = build_start(2)
    batch_start["request"]["start_container_request"] += build_start(3)["request"]["start_container_request"]
    foreign_id = "container_1600000000000_0001_01_000002"
    session = build_session_from_calls(
        REGISTER,
        build_allocate(ask=[*strict_asks, build_ask(1, "a.prod"), build_ask(1, "b.prod")]),
        build_allocate(granted=[2, 3]),
        batch_start,
        {
            "method": "allocate",
            "request": {"release": [foreign_id]},
            "exception": "InvalidContainerReleaseException",
        },
        build_allocate(exit_statuses={2: 0, 3: 7}),
        FINISH,
    )
    result = replay_at_max_speed(session, cluster)
    assert list_differences(result) == []
    for host in ("nm1", "nm2"):
        assert any(
            f"Start request for {live_id}" in cluster.log(host)
            for _, live_id in result.outcome.container_id_pairs
        )


def test_run_concurrent_copies_have_equal_outcomes(cluster):
    plan = replay.make_plan(load_recorded_session(FETCH_FAILURE), Options(speed=math.inf))

    async def run_copies():
        return await asyncio.gather(*(replay.run(plan, Target.at(cluster.rm)) for _ in range(3)))

    first, *others = asyncio.run(run_copies())
    assert all(replay.compare(plan, first, other).same for other in (plan.recorded, *others))
    assert len({outcome.application for outcome in (first, *others)}) == 3


@pytest.mark.needs("root", "tcpdump")
def test_replay_default_options_send_no_private_data(cluster, tmp_path):
    with cluster.capture(tmp_path / "sent.pcap"):
        assert run("replay", CAPTURES / SHELL, "--target", cluster.rm, "--speed=max").returncode == 0
    sent = (tmp_path / "sent.pcap").read_bytes()
    assert b"exit 0" in sent
    for private in (CANARY, "wc ", "m-shell/home", "HDTS", "10.9.0.21:"):
        assert private.encode() in (CAPTURES / SHELL).read_bytes()
        assert private.encode() not in sent

    captured_session = replay.extract(yarnsniff.read(tmp_path / "sent.pcap"))
    with pytest.raises(ReplayError, match="the cluster that was recorded"):
        replay_at_max_speed(captured_session, cluster, only="am")
    assert replay_at_max_speed(captured_session, cluster, only="am", allow_recorded_cluster=True).verdict.same


def test_replay_recorded_command_runs_only_with_real_commands(cluster, tmp_path):
    tmp_path.chmod(0o777)
    launch = build_start(
        2, command=[f"touch {tmp_path}/$NAME"], environment=[{"key": "NAME", "value": "ran"}]
    )
    session = build_session_from_calls(
        REGISTER,
        build_allocate(ask=[build_ask(1)]),
        build_allocate(granted=[2]),
        launch,
        build_allocate(exit_statuses={2: 0}),
    )
    assert replay_at_max_speed(session, cluster).verdict.same
    assert not list(tmp_path.iterdir())
    assert replay_at_max_speed(session, cluster, real_commands=True).verdict.same
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_replay_signal_kills_application(cluster, tmp_path, signal_number):
    (tmp_path / "long.jsonl").write_text(format_session(REGISTER, build_allocate(500)))
    existing_applications = set(cluster.applications())
    arguments = [*COMMAND, "replay", tmp_path / "long.jsonl", "--target", cluster.rm]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE) as process:
        wait_for(lambda: set(cluster.running_applications()) - existing_applications, "the application")
        process.send_signal(signal_number)
        assert (process.wait(), process.stderr.read()) == (130, b"")
    assert [
        app["state"] for name, app in cluster.applications().items() if name not in existing_applications
    ] == ["KILLED"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--queue", "nowhere"], "unknown queue: nowhere"),
        (["--scheduler-port", "1"], "cannot reach the RM's scheduler"),
        (["--localizer-port", "1"], "cannot reach the localizer port"),
    ],
)
def test_replay_invalid_queue_or_port_exits_with_error(cluster, arguments, cause):
    result = run("replay", CAPTURES / FETCH_FAILURE, "--target", cluster.rm, "--speed=max", *arguments)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert cause in result.stderr
    assert not cluster.running_applications()


@pytest.mark.parametrize("service", ["web", "scheduler", "tracker"])
def test_replay_wrong_rm_port_names_client_port(cluster, service):
    with pytest.raises(ReplayError, match="client port"):
        replay.replay(build_session_from_calls(REGISTER), cluster.address(service))


def test_replay_other_rpc_version_raises_error(shared_cluster):
    with pytest.raises(ReplayError, match=r"version 9, but .* uses version 8"):
        replay_at_max_speed(build_session_from_calls(REGISTER), shared_cluster("2.0.5-alpha"))


@pytest.mark.needs("root", "ip", "ethtool")
def test_replay_unreachable_download_stub_raises_error(fresh_cluster):
    cluster = fresh_cluster("3.4.2", network="bridge", hostnames=False)
    with pytest.raises(ReplayError, match=r"cannot reach the download stub .*refused"):
        replay_at_max_speed(load_recorded_session(FETCH_FAILURE), cluster, hold_address="127.0.0.1")
    assert replay_at_max_speed(load_recorded_session(FETCH_FAILURE), cluster).verdict.same


def test_replay_survives_token_rollover_and_reports_dead_rm(fresh_cluster):
    properties = {
        "yarn.am.liveness-monitor.expiry-interval-ms": 3000,
        "yarn.resourcemanager.am-rm-tokens.master-key-rolling-interval-secs": 10,
    }
    cluster = fresh_cluster("3.4.2", properties=properties)
    heartbeats = [build_allocate(n / 2) | {"connection": n} for n in range(1, 33)]
    result = replay_at_max_speed(build_session_from_calls(REGISTER, *heartbeats, FINISH), cluster, speed=1)
    assert list_differences(result) == []
    assert any("am_rm_token" in call.answer.response for call in result.outcome.results)
    assert "Activating next master key" in cluster.log("rm")

    session = build_session_from_calls(REGISTER, *[build_allocate()] * 8, FINISH)
    result = replay_at_max_speed(session, cluster, lambda index, _: index == 2 and cluster.kill("rm"))
    assert list_differences(result) == [
        *[("allocate", "SUCCESS", "no response")] * 3,
        ("the ResourceManager", "running", "exited"),
    ]
    assert f"yarn application -kill {result.outcome.application}" in result.outcome.cleanup_warning


def test_replay_rm_failover_registers_again_and_matches(fresh_cluster):
    cluster = fresh_cluster("3.4.2", ha=True)
    cluster.failover()  # so that the first RM of the configuration is the standby
    session = build_session_from_calls(
        REGISTER,
        build_allocate(ask=[build_ask(3)]),
        build_allocate(granted=[2, 3, 4]),
        build_start(2),
        build_start(3),  # the failover comes after this: container 4 is lost, and 2 and 3 run on
        build_start(4),
        build_allocate(ask=[build_ask(1)]),
        build_allocate(granted=[5]),
        build_start(5),
        {
            "method": "stopContainers",
            "request": {"container_id": [make_container_id(2)]},
            "status": "SUCCESS",
        },
        build_allocate(exit_statuses={2: -105, 4: 3, 5: 0}),
        FINISH,
    )

    def trigger_failover(index, _):
        if index == 4:
            cluster.failover()
            time.sleep(0.5)

    result = replay.replay(session, Target.from_conf(cluster.conf_dir), observer=trigger_failover)
    assert list_differences(result) == []
    assert "failed over" in result.verdict.notes[0]
    assert get_application_status(cluster, result) == ("FINISHED", "SUCCEEDED")
    assert len({live_id.split("_")[1] for _, live_id in result.outcome.container_id_pairs}) == 2  # two epochs
