"""The filters that look inside bodies, against the calls that Hadoop's own classes decoded."""

import json
import re

import pytest

from tests.support import CAPTURES, run, truth
from yarnsniff import YarnsniffError, read

SPARK_OOM = CAPTURES / "frameworks/spark-executor-oom.pcap.xz"
FAILURES = CAPTURES / "3.4.2-failures.pcap"
EXECUTOR = "container_1799309085147_0002_01_000002"


def select_calls(capture, **filters):
    """Return the selected calls on the connections that the truth file has."""
    clients = {call["client"] for call in truth(capture)}
    return {(call.client, call.call_id) for call in read(capture, **filters) if call.client in clients}


def select_expected_calls(capture, predicate):
    expected = {(call["client"], call["call_id"]) for call in truth(capture) if predicate(call)}
    assert expected
    return expected


def test_read_container_filter_follows_container_through_all_protocols():
    calls = list(read(SPARK_OOM, container=EXECUTOR))
    assert {call.method for call in calls} == {"allocate", "startContainers", "heartbeat", "nodeHeartbeat"}
    assert [call.summary.count(EXECUTOR) for call in calls if call.method == "allocate"] == [1, 1]


def test_read_container_filter_selects_same_calls_as_truth():
    container = {
        "app_attempt_id": {"application_id": {"id": 2, "cluster_timestamp": 1799309085147}, "attemptId": 1},
        "id": 2,
    }
    forms = (EXECUTOR, json.dumps(container, sort_keys=True))
    expected = select_expected_calls(
        SPARK_OOM, lambda call: any(form in json.dumps(call, sort_keys=True) for form in forms)
    )
    assert select_calls(SPARK_OOM, container=EXECUTOR.removeprefix("container_")) == expected


@pytest.mark.parametrize("name", ["legacy/mr279-avro-v4.pcap", "legacy/0.23.1-v5.pcap", "2.2.0-jobs.pcap"])
def test_read_container_filter_in_old_release_selects_grant_and_start(name):
    granted = (re.search(r"granted \d+ \((\w+)", call.summary) for call in read(CAPTURES / name))
    container_id = next(filter(None, granted))[1]
    methods = {call.method.removesuffix("s") for call in read(CAPTURES / name, container=container_id)}
    assert {"allocate", "startContainer"} <= methods


def test_read_failures_filter_selects_refused_starts_under_status_success():
    capture = CAPTURES / "frameworks/spark-missing-aux-service.pcap.xz"
    expected = select_expected_calls(capture, lambda call: "failed_requests" in (call["response"] or {}))
    assert select_calls(capture, failures=True, method="startContainers") == expected


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("frameworks/spark-executor-oom.pcap.xz", "allocate"),
        ("frameworks/spark-executor-oom.pcap.xz", "nodeHeartbeat"),
        ("frameworks/spark-executor-oom.pcap.xz", "finishApplicationMaster"),
        ("frameworks/spark-executor-oom.pcap.xz", "getApplicationReport"),
        ("incidents/localizer-fetch-failure.pcap", "heartbeat"),
        ("incidents/node-unhealthy.pcap", "nodeHeartbeat"),
        ("incidents/node-refused.pcap", "registerNodeManager"),
    ],
)
def test_read_failures_filter_selects_reported_failure(name, method):
    assert "SUCCESS" in {call.status for call in read(CAPTURES / name, failures=True, method=method)}


@pytest.mark.parametrize("name", ["spark-healthy", "spark-dynamic", "flink-healthy"])
def test_read_failures_filter_on_healthy_job_adds_nothing_to_errors(name):
    calls = read(CAPTURES / f"frameworks/{name}.pcap.xz", failures=True)
    assert [call.summary for call in calls if call.status == "SUCCESS"] == []


def test_read_failures_filter_includes_errors():
    assert select_calls(FAILURES, failures=True) > select_calls(FAILURES, errors=True)


@pytest.mark.parametrize(
    ("where", "predicate"),
    [
        (
            "request.ask[?num_containers > `0`]",
            lambda call: any(ask["num_containers"] for ask in (call["request"] or {}).get("ask", [])),
        ),
        (
            "contains(exception, 'Invalid') || method == 'heartbeat'",
            lambda call: "Invalid" in (call.get("exception") or "") or call["method"] == "heartbeat",
        ),
        (
            ["method == 'allocate'", "contains(['a', 'heartbeat'], method)"],
            lambda call: call["method"] in ("allocate", "heartbeat"),
        ),
        ("retry_count", lambda call: True),
    ],
)
def test_read_where_filter_selects_same_calls_as_truth(where, predicate):
    assert select_calls(FAILURES, where=where) == select_expected_calls(FAILURES, predicate)


def test_read_where_filter_cannot_match_secret():
    where = "contains(to_string(@), 'Planted')"
    assert select_calls(SPARK_OOM, where=where, show_secrets=True)
    assert not list(read(SPARK_OOM, where=where))


@pytest.mark.parametrize(
    "where", [[""], "latency > 1", "status == ERROR", "nope(error)", "(" * 5000, "a ==\n"]
)
def test_read_invalid_where_expression_raises_before_reading(where):
    with pytest.raises(YarnsniffError, match=r"\Aexpression [^\n]*\Z"):
        read(FAILURES, where=where)


@pytest.mark.parametrize("option", [("--where", "latency > '1'"), ("--container", "2")])
def test_read_command_invalid_filter_prints_one_line(option):
    result = run("read", FAILURES, *option)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)


def test_read_app_filter_includes_hdfs_calls_on_staging_directory():
    expected = select_expected_calls(
        SPARK_OOM, lambda call: "/application_1799309085147_0002" in (call["request"] or {}).get("src", "")
    )
    assert select_calls(SPARK_OOM, app="2", protocol="hdfs") == expected
    assert not select_calls(SPARK_OOM, app="1", protocol="hdfs")


def test_node_heartbeat_summary_names_exits():
    summaries = [call.summary for call in read(SPARK_OOM, method="nodeHeartbeat")]
    assert f"198.19.93.22:8041, containers 1, completed 1 ({EXECUTOR} exit 143)" in summaries
    assert "198.19.93.22:8041, containers 1" in summaries
