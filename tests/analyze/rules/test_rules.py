"""Tests rules on failures that no capture has, built from real calls with messages from Hadoop's source."""

import sys
from base64 import b64encode
from dataclasses import replace
from functools import partial

import pytest

from tests.analyze.helpers import copy_call, diagnose, get_finding_names, read_calls, read_results
from tests.support import CAPTURES
from yarnsniff.analyze.diagnosis import MAX_VARIANTS_PER_TYPE, Diagnosis
from yarnsniff.analyze.rules import RULES
from yarnsniff.analyze.rules.rule import Rule
from yarnsniff.dissect import Call, CallFilter, Notice
from yarnsniff.yarn.ids import parse_container_id

SHELL = "3.4.2-shell.pcap"
CONTAINER = "container_e07_1700000000000_0009_01_000002"


def test_rules_lists_every_rule_class():
    assert set(RULES) == set(Rule.__subclasses__())


def make_completion_call(status, diagnostics, state="C_COMPLETE"):
    fields = {"container_id": parse_container_id(CONTAINER), "state": state}
    fields |= {"exit_status": status, "diagnostics": diagnostics}
    return copy_call(read_calls(SHELL, "allocate")[0], response={"completed_container_statuses": [fields]})


@pytest.mark.parametrize(
    ("status", "diagnostics", "expected"),
    [
        (143, "Container [pid=7,containerID=c] is running beyond physical memory limits.", "memory-kill"),
        (143, "Container [pid=7,containerID=c] is running beyond virtual memory limits.", "memory-kill"),
        (-100, "Container preempted by scheduler", "preemption"),
        (137, "Container killed on request. Exit code is 137\nKilled by external signal", "container-failed"),
        (52, "", "container-failed"),
        (127, "", "container-failed"),
        (-101, "", "containers-lost"),
        (-102, "", "preemption"),
        (-103, "", "memory-kill"),
        (-104, "", "memory-kill"),
        (-108, "", "preemption"),
        (-109, "", "container-failed"),
        (-105, "", None),
        (-106, "", None),
        (-107, "", None),
        (-100, "", None),
        (-77, "", "container-failed"),
        (143, "Container killed by the ApplicationMaster.\nContainer killed on request.", None),
        (-100, "Container of a completed application", None),
        (-1000, "", None),
    ],
)
def test_container_exit_rule_maps_status_and_diagnostics_to_finding(status, diagnostics, expected):
    actual = [
        (finding["finding"], finding["containers"], finding["exit_status"])
        for finding in diagnose([make_completion_call(status, diagnostics)])
    ]
    assert actual == ([(expected, [CONTAINER], status)] if expected else [])


def test_container_exit_rule_ignores_status_of_running_container():
    assert diagnose([make_completion_call(-1000, "Container is being localized", "C_RUNNING")]) == []


def make_allocate_calls(container_counts, seconds):
    """Return one `allocate` call per second. The first calls request `container_counts`, one each."""
    template = next(call for call in read_calls(SHELL, "allocate") if "ask" in call.request)
    (ask,) = template.request["ask"]
    return [
        copy_call(
            template,
            request={
                "ask": [ask | {"num_containers": count} for count in container_counts[second : second + 1]]
            },
            response={"response_id": second + 1, "allocated_containers": []},
            time_offset=second,
        )
        for second in range(seconds)
    ]


def test_starved_request_rule_treats_asks_as_totals():
    (finding,) = diagnose(make_allocate_calls([5, 5, 2], 20))
    assert "requested 2 containers" in finding["summary"]
    assert diagnose(make_allocate_calls([5, 5, 0], 20)) == []


def test_large_message_rule_reports_consecutive_large_heartbeats():
    credentials = {
        "appId": {"id": 1, "cluster_timestamp": 1},
        "credentialsForApp": b64encode(bytes(470)).decode(),
    }
    large_response = {"system_credentials_for_apps": [credentials] * 100}
    heartbeats = [copy_call(call, response=large_response) for call in read_calls(SHELL, "nodeHeartbeat")]
    assert diagnose(heartbeats[:2]) == []
    assert get_finding_names(diagnose(heartbeats)) == ["large-message"]


def test_rpc_error_rule_with_unknown_error_reports_masked_finding():
    call = read_calls(SHELL, "getQueueInfo")[0]
    failed = copy_call(
        call, exception="com.vendor.QuotaException", error="No quota 7, password=hunter2hunter2"
    )
    (finding,) = diagnose(
        [
            failed,
            copy_call(call, exception="com.vendor.QuotaException", error="No quota 8, password=x1y2z3w4"),
        ]
    )
    assert (finding["finding"], finding["count"], finding["exception"]) == (
        "call-failed",
        2,
        "com.vendor.QuotaException",
    )
    assert "getQueueInfo" in finding["summary"] and "hunter2" not in str(finding)


def test_diagnosis_above_variant_limit_merges_and_counts_occurrences():
    call = read_calls(SHELL, "getQueueInfo")[0]
    findings = diagnose([copy_call(call, exception=f"a.E{number}", error="") for number in range(500)])
    assert (len(findings), sum(finding["count"] for finding in findings)) == (MAX_VARIANTS_PER_TYPE + 1, 500)


def test_application_outcome_rule_ignores_listed_applications_that_ended_earlier():
    report = read_calls("3.4.2-failures.pcap", "getApplicationReport")
    failed = next(call.response["application_report"] for call in report if "FAILED" in call.summary)
    list_call = read_calls("3.4.2-lossy.pcap.xz", "getApplications")[0]
    running = failed | {"yarn_application_state": "RUNNING"}
    before, after = (
        copy_call(list_call, response={"applications": [fields]}) for fields in (running, failed)
    )
    assert diagnose([after]) == []
    assert get_finding_names(diagnose([before, after])) == ["application-failed", "localization-failed"]


def test_application_outcome_rule_with_two_diagnostics_reports_one_finding():
    finish = read_calls("3.4.2-failures.pcap", "finishApplicationMaster")[0]
    report = next(
        call
        for call in read_calls("3.4.2-failures.pcap", "getApplicationReport")
        if call.application == finish.application and "APP_FAILED" in call.summary
    )
    report_without_diagnostics = copy_call(
        report, response={"application_report": report.response["application_report"] | {"diagnostics": ""}}
    )
    (finding,) = diagnose([finish, report_without_diagnostics])  # as 2.2.0 reports it
    assert (finding["count"], finding["diagnostics"][:19]) == (1, "Application Failure")


@pytest.mark.parametrize("name", sorted(path.name for path in (CAPTURES / "legacy").glob("*.pcap")))
def test_diagnosis_of_legacy_capture_cites_every_failed_call(name):
    results = read_results(f"legacy/{name}")
    findings = diagnose(results)
    failed = [call for call in results if isinstance(call, Call) and call.status in ("ERROR", "FATAL")]
    assert {call.packet_number for call in failed} <= {
        call["packet"] for finding in findings for call in finding["calls"]
    }
    assert ("localization-failed" in get_finding_names(findings)) == ("avro" not in name)


def read_refusals():
    return [result for result in read_results("incidents/standby-rm.pcap") if isinstance(result, Notice)]


def test_connection_refused_rule_ignores_non_rpc_ports():
    assert diagnose([replace(notice, server="198.18.144.12:5432") for notice in read_refusals()]) == []


def test_connection_refused_rule_ignores_client_failover():
    call = read_calls(SHELL, "getQueueInfo")[0]
    refusal = replace(read_refusals()[0], client=call.client, time=call.connection.open_time - 0.01)
    diagnosis = Diagnosis()
    assert diagnosis.feed([refusal, call]) + diagnosis.finish(call.time + 100) == []
    assert "as a standby does" in next(iter(diagnosis.ignored_counts))
    assert get_finding_names(diagnose([refusal], now=refusal.time + 100)) == ["connection-refused"]


def test_diagnosis_with_application_filter_selects_containers_in_node_heartbeats():
    heartbeats = read_calls("3.4.2-failures.pcap", "nodeHeartbeat")
    assert [finding["exit_status"] for finding in diagnose(heartbeats, selection=CallFilter(app="2"))] == [
        -1000
    ]
    assert [finding["exit_status"] for finding in diagnose(heartbeats, selection=CallFilter(app="4"))] == [
        3,
        2,
    ]


def test_diagnosis_feed_returns_each_finding_once():
    diagnosis, results = Diagnosis(), read_results("incidents/starved-asks.pcap")
    creation_times = [result.time for result in results for _ in diagnosis.feed([result])]
    assert len(creation_times) == 4 and max(creation_times) < results[-1].time - 5
    assert diagnosis.finish() == []


def test_diagnosis_with_retention_evicts_findings():
    call, diagnosis = read_calls(SHELL, "getQueueInfo")[0], Diagnosis(retention_seconds=600)
    failures = (copy_call(call, time_offset=60 * minute, exception="a.E", error="") for minute in range(110))
    assert sum(len(diagnosis.feed([failure])) for failure in failures) == 10
    assert [finding.count for finding in diagnosis.get_findings()] == [11]


def test_diagnosis_skips_empty_and_malformed_bodies():
    for body in (b"", b"\xff\xff", b"\x0a\x00"):
        calls = [call for call in read_results(SHELL) if isinstance(call, Call) and call.status == "SUCCESS"]
        for call in calls:
            call.rpc_request.body = call.rpc_response.body = body
        assert diagnose(calls) == []


@pytest.mark.parametrize("status", [1, 15, 143])
@pytest.mark.parametrize(
    "stderr",
    ["released on a *lost* node", "killed by the ApplicationMaster", "beyond physical memory limits"],
)
def test_container_exit_rule_does_not_match_program_log(status, stderr):
    call = make_completion_call(status, f"Last 4096 bytes of stderr :\njava.io.IOException: {stderr}")
    assert get_finding_names(diagnose([call])) == ["container-failed"]


def make_report_call(time_offset=0, **fields):
    call = read_calls(SHELL, "getApplicationReport")[0]
    report = call.response["application_report"] | fields
    return copy_call(call, response={"application_report": report}, time_offset=time_offset)


@pytest.mark.parametrize(
    "diagnostics",
    [
        "Application application_1_0001 submitted by user alice to unknown queue: etl",
        "Application application_1_0001 submitted by user : alice to non-leaf queue : root",
        "Maximum system application limit reached,cannot accept submission of application: application_1_01",
        "org.apache.hadoop.security.AccessControlException: Queue root.etl already has 2 applications,"
        " cannot accept submission of application: application_1_0001",
        "root.etl is not a leaf queue",
    ],
)
def test_application_outcome_rule_reports_rejection_by_scheduler(diagnostics):
    call = make_report_call(yarn_application_state="FAILED", diagnostics=diagnostics)
    assert get_finding_names(diagnose([call])) == ["submission-refused"]


@pytest.mark.parametrize(
    ("limit", "setting"),
    [('user "alice"', "userMaxAppsDefault"), ('queue "root.etl"', "queueMaxAppsDefault")],
)
def test_stuck_in_accepted_rule_names_fair_scheduler_limit(limit, setting):
    diagnostics = f"The {limit} has reached the maximum limit of runnable applications."
    calls = [
        make_report_call(offset, yarn_application_state="ACCEPTED", diagnostics=diagnostics)
        for offset in (0, 9)
    ]
    (finding,) = diagnose(calls)
    assert setting in finding["advice"]


def test_node_state_rule_names_minimum_version():
    message = "Disallowed NodeManager Version 2.7.7, is less than the minimum version 3.0.0"
    response = {"nodeAction": "SHUTDOWN", "diagnostics_message": message}
    (finding,) = diagnose([copy_call(read_calls(SHELL, "nodeHeartbeat")[0], response=response)])
    assert "minimum.version" in finding["advice"]


def test_rpc_error_rule_recognizes_backoff_of_release_2_8():
    call = copy_call(
        read_calls(SHELL, "getQueueInfo")[0], exception="a.RetriableException", error="Server is too busy."
    )
    assert get_finding_names(diagnose([call])) == ["server-busy"]


def test_node_state_rule_ignores_listed_node_that_was_lost_earlier():
    call = read_calls(SHELL, "getClusterNodes")[0]
    lost = copy_call(
        call, response={"nodeReports": [call.response["nodeReports"][0] | {"node_state": "NS_LOST"}]}
    )
    assert diagnose([lost]) == []
    assert get_finding_names(diagnose([call, lost])) == ["node-lost"]


def test_starved_request_rule_names_vcores():
    finding = diagnose(read_results("regressions/vcores-starved.pcap"))[0]
    assert finding["summary"].endswith("its headroom is only 1 vcore.")


def test_starved_request_rule_names_other_resource_types():
    headroom = {
        "memory": 9000,
        "virtual_cores": 8,
        "resource_value_map": [{"key": "yarn.io/gpu", "value": 1}],
    }
    first, *others = (copy_call(call, response={"limit": headroom}) for call in make_allocate_calls([1], 20))
    (ask,) = first.request["ask"]
    capability = {
        "memory": 128,
        "virtual_cores": 1,
        "resource_value_map": [{"key": "yarn.io/gpu", "value": 2}],
    }
    (finding,) = diagnose([copy_call(first, request={"ask": [ask | {"capability": capability}]}), *others])
    assert "of 128 MB and 2 yarn.io/gpu" in finding["summary"]
    assert finding["summary"].endswith("its headroom is only 1 yarn.io/gpu.")


def test_diagnosis_after_clock_steps_back_keeps_reporting():
    diagnosis, results = Diagnosis(), read_results("incidents/memory-kill.pcap")
    diagnosis.feed([copy_call(results[0], time_offset=86_400)])
    findings = diagnosis.feed(results, now=results[-1].time + 10)
    assert "memory-kill" in [finding.finding_type.name for finding in findings]


def test_starved_request_rule_counts_wait_across_clock_step():
    calls = make_allocate_calls([1], 16)
    (finding,) = diagnose([*calls[:8], *(copy_call(call, time_offset=-600) for call in calls[8:])])
    assert "none in 14 s" in finding["summary"]


def count_executed_lines(function):
    line_count = 0

    def trace(frame, event, argument):
        nonlocal line_count
        line_count += 1
        return trace

    previous_trace = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(previous_trace)
    return line_count


def test_connection_refused_rule_after_port_scan_handles_connection_in_constant_time():
    call, refusal = read_calls(SHELL, "getQueueInfo")[0], read_refusals()[0]
    line_counts = []
    for port_count in (1, 1, 5_000):  # the first run fills caches
        diagnosis = Diagnosis()
        diagnosis.feed(
            replace(refusal, server=f"10.0.0.1:{20_000 + port}", time=call.time) for port in range(port_count)
        )
        line_counts.append(count_executed_lines(partial(diagnosis.feed, [call])))
    assert line_counts[2] == line_counts[1]
