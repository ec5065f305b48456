"""Phase durations, against the timestamps in the daemons' logs."""

import tomllib

import pytest

from tests.analyze.helpers import read_results
from tests.support import CAPTURES, json_lines, run
from yarnsniff import YarnsniffError, read
from yarnsniff.analyze import state_collector
from yarnsniff.analyze.state_collector import StateCollector
from yarnsniff.analyze.timeline import compute_timelines

HEARTBEAT_INTERVAL = 1.0
SPARK_HEALTHY = "frameworks/spark-healthy.pcap.xz"
SPARK_OOM = "frameworks/spark-executor-oom.pcap.xz"
JOBS = tomllib.loads((CAPTURES / "frameworks/failures.toml").read_text())
# From captures/frameworks/README.md.
SPARK_HEALTHY_PHASES = {
    "am_scheduling": 0.6,
    "am_localization": 0.9,
    "am_startup": 23.8,
    "first_container_wait": 1.5,
}


def compute_records(results):
    collector = StateCollector()
    collector.feed(results)
    return [timeline.to_dict() for timeline in compute_timelines(collector.state)]


def list_known_phases(record):
    return [name for name, seconds in record["phases"].items() if seconds is not None]


def test_timeline_spark_job_matches_logs():
    (record,) = compute_records(read_results(SPARK_HEALTHY))
    assert {name: round(record["phases"][name], 1) for name in SPARK_HEALTHY_PHASES} == SPARK_HEALTHY_PHASES
    assert (record["queue"], record["user"], record["type"]) == ("root.etl", "alice", "SPARK")
    assert [(each["is_am"], each["exit_status"]) for each in record["containers"]] == [
        (True, 0),
        (False, 0),
        (False, 0),
    ]


@pytest.mark.parametrize("name", [name for name, job in JOBS.items() if job.get("attempts")])
def test_timeline_recorded_job_matches_logs_within_one_heartbeat(name):
    job = JOBS[name]
    records = {
        each["attempt"]: each for each in compute_records(read_results(f"frameworks/{job['capture']}"))
    }
    ready = job["submitted"]
    for logged in job["attempts"]:
        phases = records[logged["attempt"]]["phases"]
        running_start = logged.get("first_grant", logged.get("am_registered"))
        bounds = {
            "am_scheduling": (ready, logged.get("am_start_requested")),
            "am_localization": (logged.get("am_start_requested"), logged.get("am_launched")),
            "am_startup": (logged.get("am_launched"), logged.get("am_registered")),
            "running": (running_start, logged.get("finished")),
        }
        for phase, (start, end) in bounds.items():
            if start is None or end is None:
                assert phases[phase] is None, phase
            elif phases[phase] is None:  # resources were cached, or no request was ever granted
                assert (phase == "am_localization" and end - start < HEARTBEAT_INTERVAL) or (
                    phase == "running" and "first_grant" not in logged
                ), phase
            else:
                assert phases[phase] == pytest.approx(end - start, abs=HEARTBEAT_INTERVAL), phase
        assert (phases["first_container_wait"] is None) == ("first_grant" not in logged)
        ready = logged.get("finished")


def test_timeline_only_rm_traffic_matches_logs_within_one_heartbeat():
    results = [each for each in read_results(SPARK_HEALTHY) if "198.19.93.10:" in each.client + each.server]
    (record,) = compute_records(results)
    for name, seconds in SPARK_HEALTHY_PHASES.items():
        # The expected values are rounded to 0.1 s.
        assert record["phases"][name] == pytest.approx(seconds, abs=HEARTBEAT_INTERVAL + 0.05), name


def test_timeline_rm_capture_without_scheduled_status_has_null_localization():
    (record,) = compute_records(read_results("frameworks/spark-missing-aux-service-rm-only.pcap.xz"))
    assert list_known_phases(record) == ["am_scheduling", "am_startup", "first_container_wait", "running"]


def test_timeline_capture_ends_before_registration_reports_unfinished_startup():
    (record,) = compute_records(read_results("frameworks/spark-healthy-truncated.pcap.xz"))
    assert list_known_phases(record) == ["am_scheduling", "am_localization"]
    assert 20 < record["unfinished_phases"]["am_startup"] < SPARK_HEALTHY_PHASES["am_startup"]


def test_timeline_capture_ends_during_download_has_no_launch():
    results = read_results(SPARK_HEALTHY)
    index = next(index for index, call in enumerate(results) if call.method == "heartbeat")
    (record,) = compute_records(results[: index + 1])
    assert list_known_phases(record) == ["am_scheduling"]
    assert list(record["unfinished_phases"]) == ["am_localization"]


def test_timeline_capture_starts_after_registration_has_null_phases():
    results = read_results(SPARK_HEALTHY)
    index = next(index for index, call in enumerate(results) if call.method == "allocate")
    (record,) = compute_records(results[index:])
    assert list_known_phases(record) == []
    assert [each["wait"] for each in record["containers"]] == [None] * 3


def test_timeline_missed_allocate_response_has_null_first_container_wait():
    results = list(read(CAPTURES / "3.4.2-shell.pcap"))
    results.remove(next(call for call in results if "granted 1" in call.summary))
    (record,) = compute_records(results)
    assert list_known_phases(record) == ["am_scheduling", "am_localization", "am_startup"]


@pytest.mark.parametrize(
    ("name", "phase"), [("stuck-accepted", "am_scheduling"), ("starved-asks", "first_container_wait")]
)
def test_timeline_stuck_application_reports_unfinished_phase(name, phase):
    record = compute_records(read_results(f"incidents/{name}.pcap"))[-1]
    assert record["phases"][phase] is None
    assert record["unfinished_phases"][phase] > 60


def test_timeline_container_wait_starts_at_its_own_request():
    calls = list(read(CAPTURES / "3.4.2-shell.pcap"))
    requested = next(call.time for call in calls if "asked 4" in call.summary)
    expected = [
        call.time - requested
        for call in calls
        if call.method == "allocate"
        for _ in (call.response or {}).get("allocated_containers", ())
    ]
    (record,) = compute_records(calls)
    assert [each["wait"] for each in record["containers"][1:5]] == pytest.approx(expected[:4], abs=0.001)


def test_timeline_mid_stream_capture_has_one_record_for_each_attempt():
    records = compute_records(read_results("3.4.2-midstream.pcap.xz"))
    assert len({record["application"] for record in records}) == len(records)


def test_state_collector_above_limit_raises(monkeypatch):
    monkeypatch.setattr(state_collector, "MAX_ENTRY_COUNT", 2)
    with pytest.raises(YarnsniffError, match="more than 2 containers"):
        compute_records(read_results(SPARK_HEALTHY))


def test_timeline_command_two_attempts_prints_each_with_its_containers():
    records = json_lines(run("timeline", CAPTURES / SPARK_OOM, "--json").stdout)
    assert [record["attempt"][-6:] for record in records] == ["000001", "000002"]
    for record in records:
        assert [each["exit_status"] for each in record["containers"]] == [11, 143]
        assert 0 < record["phases"]["am_scheduling"] < 2 * HEARTBEAT_INTERVAL
    (group,) = json_lines(run("timeline", CAPTURES / SPARK_OOM, "--json", "--by", "user,type").stdout)
    shorter, longer = sorted(record["phases"]["am_startup"] for record in records)
    assert (group["user"], group["type"], group["attempts"]) == ("bob", "SPARK", 2)
    assert group["phases"]["am_startup"] == {
        "count": 2,
        "p50": shorter,
        "p95": longer,
        "p99": longer,
        "max": longer,
    }


def test_timeline_command_text_gives_longest_phase_longest_bar():
    lines = run("timeline", CAPTURES / SPARK_HEALTHY).stdout.splitlines()
    assert max(lines, key=lambda line: line.count("█")).split()[:4] == ["AM", "startup", "24", "s"]


def test_timeline_command_filter_selects_applications_with_all_phases():
    capture = CAPTURES / "3.4.2-failures.pcap"
    records = json_lines(run("timeline", capture, "--json").stdout)
    expected = [record for record in records if record["application"].endswith("_0002")]
    assert 0 < len(expected) < len(records)
    assert (
        json_lines(run("timeline", capture, "--json", "--app", "2", "--method", "submit*").stdout) == expected
    )


def test_timeline_command_unknown_group_prints_one_line():
    result = run("timeline", CAPTURES / SPARK_HEALTHY, "--by", "rack")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
