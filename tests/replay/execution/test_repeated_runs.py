"""`replay --against`, `--repeat`, `--copies` and `--target recorded`."""

import asyncio
import json
import time
from xml.etree import ElementTree

import pytest

from tests.replay.helpers import (
    FINISH,
    INCIDENTS,
    REGISTER,
    build_allocate,
    build_session_from_calls,
    format_session,
)
from tests.support import CAPTURES, run
from yarnsniff.replay import make_plan
from yarnsniff.replay.execution.repeated_runs import Percentiles, RepeatedRuns, compute_confidence_interval

needs_cluster = pytest.mark.needs("jdk17", "mvn")
RESPONSE_ID_AHEAD = INCIDENTS / "response-id-ahead.pcap"


def run_replay(*arguments):
    result = run("replay", *arguments, "--json")
    assert result.stdout, result.stderr
    return result.returncode, json.loads(result.stdout)


def test_recorded_target_report_states_no_real_cluster():
    result = run("replay", CAPTURES / "3.4.2-shell.pcap", "--target", "recorded", "--speed", "max")
    assert result.returncode == 0
    assert "No real cluster was involved" in result.stdout


def test_confidence_interval_matches_published_wilson_values():
    """Newcombe's examples, in Statistics in Medicine 17 (1998)."""
    assert compute_confidence_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert compute_confidence_interval(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)


def test_percentiles_use_nearest_rank():
    assert Percentiles.from_samples(range(200, 0, -1)) == (200, 100, 180, 198, 200)


def test_metrics_event_loop_stall_counts_as_send_delay():
    repeated_runs = RepeatedRuns(
        make_plan(build_session_from_calls(REGISTER, *(build_allocate(n / 10) for n in range(6)))),
        "recorded",
        copy_count=2,
    )
    stalls = iter([1.0])
    asyncio.run(repeated_runs.run(observer=lambda index, _: index == 3 and time.sleep(next(stalls, 0))))
    assert sum(delay > 0.8 for delay in repeated_runs.metrics.send_delays) >= 2


def test_repeat_reset_command_follows_each_run(tmp_path):
    marker_file, junit = tmp_path / "marks", tmp_path / "junit.xml"
    options = ["--repeat", 3, "--reset", f"echo >> {marker_file}", "--junit", junit]
    exit_code, report = run_replay(RESPONSE_ID_AHEAD, "--target", "recorded", "--speed", "max", *options)
    assert (exit_code, report["happened_again"][0]["runs"], marker_file.read_text()) == (0, 3, "\n" * 3)
    assert ElementTree.parse(junit).getroot().get("tests") == "3"


def test_repeat_failed_reset_keeps_completed_runs():
    exit_code, report = run_replay(
        RESPONSE_ID_AHEAD, "--target", "recorded", "--speed", "max", "--repeat", 3, "--reset", "false"
    )
    assert (exit_code, report["completed"]) == (2, 1)


@needs_cluster
def test_against_2_7_and_3_4_differ_on_response_id_ahead(shared_cluster, cluster):
    captures = [RESPONSE_ID_AHEAD, INCIDENTS / "am-out-of-step.pcap"]
    old_cluster = shared_cluster("2.7.7")
    exit_code, report = run_replay(
        *captures, "--target", old_cluster.rm, "--against", cluster.conf_dir, "--speed", "max"
    )
    group = report["groups"][0]
    assert (exit_code, len(report["sessions"]), group["subject"], group["sessions"]) == (1, 6, "allocate", 2)
    assert {(item["target"]["text"], item["against"]["text"]) for item in group["differences"]} == {
        ("SUCCESS", "ERROR InvalidApplicationMasterRequestException")
    }


@needs_cluster
def test_against_same_release_has_no_differences(fresh_cluster, cluster):
    captures = [RESPONSE_ID_AHEAD, CAPTURES / "3.4.2-shell.pcap"]
    exit_code, report = run_replay(
        *captures, "--target", cluster.rm, "--against", fresh_cluster().rm, "--speed", "max"
    )
    assert (exit_code, report["groups"], [session["same"] for session in report["sessions"]]) == (
        0,
        [],
        [True, True],
    )


@needs_cluster
def test_repeat_counts_each_difference(cluster):
    exit_code, report = run_replay(RESPONSE_ID_AHEAD, "--target", cluster.rm, "--speed", "max", "--repeat", 3)
    first = report["differences"][0]
    assert (exit_code, report["as_recorded"], first["line"], first["runs"]) == (1, 0, 7, 3)


@needs_cluster
def test_copies_use_separate_applications_that_all_finish(cluster, tmp_path):
    session = tmp_path / "beats.jsonl"
    session.write_text(format_session(REGISTER, *(build_allocate(index / 10) for index in range(20)), FINISH))
    exit_code, report = run_replay(session, "--target", cluster.rm, "--copies", 20)
    applications = cluster.applications()
    states = {run["application"]: applications[run["application"]]["finalStatus"] for run in report["runs"]}
    assert (exit_code, [*states.values()]) == (0, ["SUCCEEDED"] * 20)
    assert report["latency"]["allocate"]["samples"] == 400
    assert sum(report["delays"][key] for key in ("on_time", "delayed_by_replay", "delayed_by_target")) == 420
