"""Slices sessions, and minimizes incidents on real daemons, whose logs confirm each result."""

import asyncio
import json
import shlex
import signal
import socket
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.lab import wait_for
from tests.replay.helpers import (
    INCIDENTS,
    REGISTER,
    build_allocate,
    build_ask,
    build_session_from_calls,
    build_start,
    format_session,
    load_recorded_session,
    make_container_id,
)
from tests.support import CAPTURES, COMMAND, run
from yarnsniff.replay import Options, Target, dumps, load, loads, make_plan
from yarnsniff.replay.reduction import Goal, Minimizer
from yarnsniff.replay.reduction.failure_signature import FailureSignature
from yarnsniff.replay.reduction.partitions import shorten_idle_times
from yarnsniff.replay.reduction.slicer import SessionSlicer, is_valid_slice

needs_cluster = pytest.mark.needs("jdk17", "mvn")
OVERSIZED_REQUEST = {
    "method": "allocate",
    "request": {"ask": [build_ask(1, "/rack"), build_ask(8, memory=99999)]},
    "exception": "InvalidResourceRequestException",
}


def minimize(source, cluster, output, *arguments):
    result = run("minimize", source, "--target", cluster.rm, "-o", output, "--json", *arguments)
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(result.stdout)
    assert (report["confirmed"], report["stopped"]) == (True, None)
    return report


def replay_file(path, cluster):
    """Replay `path` at its recorded speed, and return the application id without its prefix."""
    result = run("replay", path, "--target", cluster.rm, "--json")
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads(result.stdout)["application"].removeprefix("application_")


def test_slicer_selected_start_keeps_only_its_dependencies():
    calls = [
        build_allocate(ask=[build_ask(2)]),
        build_allocate(),
        build_allocate(granted=[1, 2]),
        build_start(1),
        build_start(2),
        build_allocate(),
    ]
    register, request_step, grant_step, start_step = (
        SessionSlicer(make_plan(build_session_from_calls(REGISTER, *calls))).slice_by_indexes([5]).steps
    )
    assert (register.line, start_step.line) == (2, 7)
    assert [request["num_containers"] for request in request_step.request["ask"]] == [1]
    assert [grant["id"] for grant in grant_step.response["allocated_containers"]] == [make_container_id(2)]


def test_slicer_removed_release_removes_its_exit():
    calls = [
        build_allocate(ask=[build_ask(1)]),
        build_allocate(granted=[1]),
        build_allocate(release=[make_container_id(1)], exit_statuses={1: -100}),
    ]
    plan = make_plan(build_session_from_calls(REGISTER, *calls))
    requests = {index: call.step.request for index, call in enumerate(plan.planned_calls)}
    assert (
        "completed_container_statuses" in SessionSlicer(plan).slice_by_requests(requests).steps[-1].response
    )
    assert SessionSlicer(plan).slice_by_requests(requests | {3: {}}).steps[-1].response == {}


@given(st.sets(st.integers(0, 40), min_size=1))
def test_slicer_any_indexes_give_valid_loadable_slice(indexes):
    original = make_plan(load_recorded_session("3.4.2-shell.pcap"))
    slicer = SessionSlicer(original)
    session = slicer.slice_by_indexes(
        slicer.call_indexes[index % len(slicer.call_indexes)] for index in indexes
    )
    assert loads(dumps(session)) == session
    assert is_valid_slice(make_plan(session), original)


def test_shorten_idle_times_overlapping_calls_keep_their_spacing():
    slow = build_allocate(100) | {"latency": 2}
    session = shorten_idle_times(
        build_session_from_calls(REGISTER, slow, build_allocate(101), build_allocate(500)), 0.5
    )
    assert [step.at for step in session.steps] == [0, 0.5, 1.5, 3]


def test_signature_same_exception_with_other_message_does_not_match():
    def plan_error(error):
        return make_plan(build_session_from_calls(REGISTER, OVERSIZED_REQUEST | {"error": error}))

    first = plan_error("requested memory 5000 is over the maximum")
    similar, other = (
        plan_error("requested memory 7 is over the maximum"),
        plan_error("the queue may not use this label"),
    )
    signature = FailureSignature.find_first(first, first.recorded, None)
    assert signature.match_outcome(similar, similar.recorded)
    assert not signature.match_outcome(other, other.recorded)


@pytest.mark.parametrize(("until", "is_found"), [("EXIT 137", True), ("exit 13", False), ("line 6", True)])
def test_signature_until_number_must_match_completely(until, is_found):
    calls = [
        build_allocate(ask=[build_ask(1)]),
        build_allocate(granted=[1]),
        build_start(1),
        build_allocate(exit_statuses={1: 137}),
    ]
    plan = make_plan(build_session_from_calls(REGISTER, *calls))
    assert bool(FailureSignature.find_first(plan, plan.recorded, until)) == is_found


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--until", " "], "cannot be empty"),
        ([], "no failure to preserve"),
        (["--check", "true"], "with no run"),
        (["--check", "exit 9"], "exited with 9"),
    ],
)
def test_minimize_error_before_first_run_keeps_output_file(tmp_path, arguments, message):
    output = tmp_path / "small.jsonl"
    output.write_text("earlier")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        target = "{}:{}".format(*closed.getsockname())
        result = run("minimize", CAPTURES / "3.4.2-shell.pcap", "--target", target, "-o", output, *arguments)
    assert (result.returncode, output.read_text()) == (2, "earlier")
    assert message in result.stderr


def test_minimize_application_failure_stops_without_run(tmp_path):
    output = tmp_path / "small.jsonl"
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        arguments = ["--app", "4", "--target", "{}:{}".format(*closed.getsockname()), "-o", output, "--json"]
        result = run("minimize", CAPTURES / "3.4.2-failures.pcap", *arguments)
    report = json.loads(result.stdout)
    assert (result.returncode, report["runs"], output.exists()) == (2, 0, False)
    assert report["inconclusive_reason"].startswith("the application caused")


@needs_cluster
@pytest.mark.parametrize(
    ("name", "daemon", "line"),
    [
        ("ask", "rm", "Invalid resource ask by application appattempt_{}_000001"),
        ("fetch", "nm1", "container_{}_01_000001 transitioned from LOCALIZING to LOCALIZATION_FAILED"),
    ],
)
def test_minimize_incident_in_2000_calls_leaves_at_most_8(cluster, tmp_path, name, daemon, line):
    output = tmp_path / "small.jsonl"
    report = minimize(INCIDENTS / f"buried-{name}.pcap.xz", cluster, output)
    assert report["before"]["calls"] > 2000
    assert len(make_plan(load(output)).planned_calls) == report["after"]["calls"] <= 8
    cluster.wait_for_log(daemon, line.format(replay_file(output, cluster)))


@needs_cluster
def test_minimizer_duplicate_registration_keeps_both_calls(cluster):
    minimizer = Minimizer(load_recorded_session("incidents/am-out-of-step.pcap", "2"), Target.at(cluster.rm))
    assert [step.ok for step in asyncio.run(minimizer.run()).best.plan.session.steps] == [True, False]


@needs_cluster
def test_minimizer_check_command_keeps_logged_request(cluster):
    unknown = {"method": "allocate", "request": OVERSIZED_REQUEST["request"]}
    session = build_session_from_calls(REGISTER, *[build_allocate()] * 20, unknown, *[build_allocate()] * 9)
    check = f'grep "Invalid resource ask.*$YARNSNIFF_ID" {shlex.quote(str(cluster.log_path("rm")))}'
    progress = asyncio.run(Minimizer(session, Target.at(cluster.rm), goal=Goal(check=check)).run())
    assert [step.request.get("ask") for step in progress.best.plan.session.steps] == [
        None,
        [build_ask(1, memory=99999)],
    ]


@needs_cluster
def test_minimize_until_different_keeps_first_divergence(cluster, tmp_path):
    report = minimize(INCIDENTS / "response-id-ahead.pcap", cluster, tmp_path / "out", "--until", "different")
    assert report["lines"] == [2, 7]


@needs_cluster
def test_minimize_unreproduced_failure_exits_1_without_output(cluster, tmp_path):
    (source := tmp_path / "in.jsonl").write_text(
        format_session(REGISTER, OVERSIZED_REQUEST | {"request": {}})
    )
    result = run("minimize", source, "--target", cluster.rm, "-o", tmp_path / "out")
    assert (result.returncode, (tmp_path / "out").exists()) == (1, False)


@needs_cluster
def test_minimize_node_crash_with_reset_is_reproduced(fresh_cluster, tmp_path):
    cluster, output = fresh_cluster("2.7.7"), tmp_path / "small.jsonl"
    restart = (
        f"from tests.lab import Cluster; Cluster.attach(Path({str(cluster.directory)!r})).restart('nm1')"
    )
    reset = f"cd {shlex.quote(str(CAPTURES.parent))} && " + shlex.join(
        [sys.executable, "-c", f"from pathlib import Path; {restart}"]
    )
    report = minimize(INCIDENTS / "nm-exit-null-resource-url.pcap", cluster, output, "--reset", reset)
    assert report["after"]["calls"] <= 5
    replay_file(output, cluster)
    cluster.wait_for_log("nm1", "Error in dispatcher thread")


@needs_cluster
def test_minimize_sigint_keeps_best_result(cluster, tmp_path):
    output, hanging = tmp_path / "small.jsonl", tmp_path / "hanging"
    reset = f"if [ -e {output} ]; then touch {hanging}; sleep 600; fi"
    arguments = ["--app", "1", "--target", cluster.rm, "-o", output, "--reset", reset, "--json"]
    command = [*COMMAND, "minimize", INCIDENTS / "ask-refused.pcap", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        wait_for(hanging.exists, "a first result")
        child.send_signal(signal.SIGINT)
        report = json.loads(child.stdout.read())
    assert (child.returncode, report["stopped"]) == (130, "interrupted")
    assert load(output).steps[-1].answer.has_exception("InvalidResourceRequestException")
    assert report["application"] not in cluster.running_applications()


@needs_cluster
def test_minimizer_expired_budget_kills_application(cluster):
    before = set(cluster.applications())
    session = build_session_from_calls(
        REGISTER, OVERSIZED_REQUEST | {"at": 600}
    )  # the budget expires during the first run
    minimizer = Minimizer(session, Target.at(cluster.rm), Options(speed=1))
    assert not asyncio.run(minimizer.run(budget=8)).is_complete
    assert [app["state"] for key, app in cluster.applications().items() if key not in before] == ["KILLED"]
