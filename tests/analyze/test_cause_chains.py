"""Real jobs give one chain each. The expected causes are those in the jobs' own logs."""

import re
import tomllib

import pytest

from tests.analyze.helpers import diagnose, read_results
from tests.support import CAPTURES
from yarnsniff.dissect import Call

OOM = "frameworks/spark-executor-oom.pcap.xz"
CLIENT_METHODS = ("submitApplication", "getApplicationReport")


SCENARIOS = tomllib.loads((CAPTURES / "frameworks/failures.toml").read_text())
# These causes are in no packet, so the expected text is what the traffic does show.
UNSENT_CAUSES = {
    "flink-main-exception": "jobmanager.log",
    "pyspark-driver-module-missing": "writes its error to stdout",
    "spark-local-master": "no master such as local",
}


def get_chain(findings):
    """Return the name and exit status of each finding, after checking that each causes the next."""
    assert [finding["caused_by"] for finding in findings] == [None, *(each["id"] for each in findings[:-1])]
    return [(finding["finding"], finding["exit_status"]) for finding in findings]


def read_methods(name, methods):
    return [result for result in read_results(name) if isinstance(result, Call) and result.method in methods]


def get_quoted_text(message):
    """Return `message` without its exception class, and up to where it is masked or shortened."""
    return re.split(r"<masked>|\.\.\.$", re.sub(r"^\w+(Exception|Error): ", "", message))[0]


@pytest.mark.parametrize("name", SCENARIOS)
def test_diagnosis_of_recorded_job_reports_logged_cause_first(name):
    scenario = SCENARIOS[name]
    findings = diagnose(read_results(f"frameworks/{scenario['capture']}"))
    if "cause" not in scenario or "application" not in scenario:  # healthy, or refused by its own client
        assert findings == []
        return
    root = findings[0]
    assert [finding["caused_by"] for finding in findings].count(None) == 1
    assert (root["caused_by"], root["applications"]) == (None, [scenario["application"]])
    if name in UNSENT_CAUSES:
        assert UNSENT_CAUSES[name] in root["advice"]
    else:
        quoted_text = get_quoted_text(root["message"])
        assert len(quoted_text) > 10 and quoted_text in " ".join(scenario["cause"].split())


def test_diagnosis_of_executor_out_of_heap_links_both_attempts_and_outcome():
    executor, am, _ = findings = diagnose(read_results(OOM))
    assert get_chain(findings) == [
        ("container-failed", 143),
        ("container-failed", 11),
        ("application-failed", None),
    ]
    assert "probably ran out of heap (-Xmx512m)" in executor["summary"]
    assert executor["executors"]["container_1799309085147_0002_01_000002"] == "1"
    assert (len(am["attempts"]), am["message"]) == (2, "Max number of executor failures (1) reached")


def test_diagnosis_of_driver_out_of_heap_names_driver_setting():
    findings = diagnose(read_results("frameworks/spark-driver-heap-oom.pcap.xz"))
    assert [finding["advice"].split()[1] for finding in findings] == ["spark.driver.memory"] * 2


def test_diagnosis_without_launch_commands_assumes_default_flags_of_framework():
    results = [result for result in read_results(OOM) if getattr(result, "method", "") != "startContainers"]
    assert "probably ran out of heap" in diagnose(results)[0]["summary"]


@pytest.mark.parametrize(
    ("name", "expected_text"),
    [
        ("spark-missing-aux-service", "The auxService:spark_shuffle does not exist"),
        ("spark-missing-aux-service-rm-only", "probably refuse to start"),
    ],
)
def test_diagnosis_of_missing_shuffle_service_reports_no_surplus(name, expected_text):
    findings = diagnose(read_results(f"frameworks/{name}.pcap.xz"))
    assert get_chain(findings) == [("start-refused", None), ("application-killed", None)]
    assert expected_text in f"{findings[0]['summary']} {findings[0]['message']}"


def test_diagnosis_of_long_stderr_quotes_out_of_memory_error():
    findings = diagnose(read_results("regressions/long-stderr.pcap"))
    assert get_chain(findings) == [
        ("container-failed", 52),
        ("container-failed", 2),
        ("application-failed", None),
    ]
    assert findings[0]["message"] == "OutOfMemoryError: Java heap space"


def test_diagnosis_of_misleading_stderr_reports_three_failed_containers():
    roots = [
        each for each in diagnose(read_results("regressions/stderr-tail.pcap.xz")) if not each["caused_by"]
    ]
    assert {finding["finding"] for finding in roots} == {"container-failed"}
    assert sorted(each["exit_status"] for each in roots for _ in each["containers"]) == [1, 15, 15]


def test_diagnosis_of_lost_node_links_its_containers():
    findings = diagnose(read_results("incidents/node-lost.pcap"))
    assert get_chain(findings) == [("node-lost", None), ("containers-lost", -100)]


def test_diagnosis_of_client_calls_finds_am_exit_in_report():
    findings = diagnose(read_methods("3.4.2-failures.pcap", CLIENT_METHODS))
    findings = [each for each in findings if each["applications"] == ["application_1799095334960_0002"]]
    assert get_chain(findings) == [("localization-failed", -1000), ("application-failed", None)]
    assert "missing.jar does not exist" in findings[0]["message"]


@pytest.mark.parametrize(
    "name",
    [
        "frameworks/spark-healthy.pcap.xz",
        "frameworks/spark-healthy-truncated.pcap.xz",
        "frameworks/spark-dynamic.pcap.xz",
        "frameworks/tez-healthy.pcap.xz",
        "regressions/hedging-healthy.pcap",
        "regressions/graceful-decommission.pcap",
    ],
)
def test_diagnosis_of_healthy_capture_finds_nothing(name):
    results = read_results(name)
    assert diagnose(results, now=results[-1].time + 10) == []
    for count in range(1, len(results), len(results) // 10 + 1):
        assert diagnose(results[:count]) == [], f"truncated at {count}"
