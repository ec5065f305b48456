"""The verdict of a cluster. A run is an edited recording, whose edits follow the logs in captures/bugs."""

import json
from dataclasses import replace

import pytest

import yarnsniff
from tests.replay.helpers import INCIDENTS
from tests.support import CAPTURES
from yarnsniff.dissect.operations import OperationCatalog
from yarnsniff.replay import Options
from yarnsniff.replay.cluster.anonymization import anonymize_cluster
from yarnsniff.replay.cluster.extraction import extract_cluster
from yarnsniff.replay.cluster.file_format import dumps, loads
from yarnsniff.replay.cluster.lab_configuration import build_lab_properties
from yarnsniff.replay.cluster.model import SUBMISSION_CONTEXT
from yarnsniff.replay.cluster.planning import make_cluster_plan
from yarnsniff.replay.cluster.queue_names import QueueShortener
from yarnsniff.replay.cluster.report import ClusterReport
from yarnsniff.replay.cluster.scheduler_inference import SchedulerInference
from yarnsniff.replay.cluster.verdict import compare_clusters

APPLICATION_ID = "application_1700000000000_0001"
KEPT_ID = "container_1799318955697_0001_02_000002"
COMPLETED = "completed_container_statuses"
HEADER = {"yarnsniff_cluster": 1, "duration": 60, "recorded": "2027-01-01T00:00:00+00:00"}
NODE = {"node": "a:1", "resource": {"memory": 1024}, "changes": [{"at": 0, "kind": "register"}]}
LIFETIME = {"application_timeouts": [{"application_timeout_type": "APP_TIMEOUT_LIFETIME", "timeout": 9}]}
APPLICATION = {"application": APPLICATION_ID, "submission": {"at": 1, "status": "SUCCESS"}}


def make_plan_from_records(records, speed=1):
    return make_cluster_plan(loads("\n".join(map(json.dumps, records)).encode()), Options(speed=speed))


def compare_records(recorded, live, speed=1):
    plan = make_plan_from_records(recorded, speed)
    return compare_clusters(plan, plan.recorded, make_plan_from_records(live).recorded)


def load_bug(number):
    return list(map(json.loads, (CAPTURES / f"bugs/yarn-{number}.jsonl").read_text().splitlines()))


def find_response(records, field_name):
    """Return the last response in `records` that has `field_name`."""
    return next(each["response"] for each in reversed(records) if field_name in each.get("response", {}))


def list_results(verdict):
    return [(each.expected.text, each.actual.text) for each in verdict.differences]


@pytest.mark.parametrize("number", [3535, 6153])
def test_make_cluster_plan_container_of_no_grant_adds_no_request(number):
    (application,) = make_plan_from_records(load_bug(number)).applications
    calls = [call for attempt in application.attempts.values() for call in attempt.plan.planned_calls]
    assert not any(call.synthetic_reason for call in calls if not call.skip_reason)


@pytest.mark.parametrize(("is_ended_first", "expected"), [(True, "DIFFERENT"), (False, "INCONCLUSIVE")])
def test_compare_clusters_grant_counts_only_after_undelivered_container_ended(is_ended_first, expected):
    live = load_bug(3535)
    response = find_response(live, COMPLETED)
    container_id = response[COMPLETED][0]["container_id"].replace("_000001", "_000002")
    response["allocated_containers"] = [{"id": container_id, "priority": {"priority": 1}}]
    if not is_ended_first:
        del response[COMPLETED]
    assert compare_records(load_bug(3535), live).status == expected


@pytest.mark.parametrize("is_fix_recorded", [False, True])
def test_compare_clusters_container_kept_on_one_side_is_different(is_fix_recorded):
    fixed = load_bug(6153)
    del find_response(fixed, COMPLETED)[COMPLETED]
    find_response(fixed, "maximumCapability")["containers_from_previous_attempts"] = [{"id": KEPT_ID}]
    order = -1 if is_fix_recorded else 1
    verdict = compare_records(*(load_bug(6153), fixed)[::order])
    assert list_results(verdict) == [("exit -100 (aborted or released)", "kept for this attempt")[::order]]


def test_compare_clusters_starved_on_smaller_headroom_is_different():
    live = load_bug(6153)
    del find_response(live, "allocated_containers")["allocated_containers"]
    for record in live:
        if "limit" in record.get("response", {}):
            record["response"]["limit"]["memory"] = 1024
    assert ("1 container granted", "0 containers granted") in list_results(
        compare_records(load_bug(6153), live)
    )


def add_preemption_warning(records, container_id=KEPT_ID):
    find_response(records, "limit")["preempt"] = {"contract": {"container": [{"id": container_id}]}}
    return records


@pytest.mark.parametrize(
    ("live_victim", "speed", "expected"),
    [(KEPT_ID.replace("02_", "03_"), 1, "SAME"), (None, 1, "DIFFERENT"), (None, 4, "INCONCLUSIVE")],
)
def test_compare_clusters_preemption_warning_needs_any_victim(live_victim, speed, expected):
    live = add_preemption_warning(load_bug(6153), live_victim) if live_victim else load_bug(6153)
    assert compare_records(add_preemption_warning(load_bug(6153)), live, speed).status == expected


def infer_preemption_wait(records):
    applications, inference = make_plan_from_records(records).session.applications, SchedulerInference()
    for application in applications:
        for attempt in application.attempts:
            inference.add_attempt(attempt.steps)
    return inference.build_settings(applications, ()).preemption_wait


def test_build_settings_preemption_warning_without_kill_enables_preemption():
    records = load_bug(6153)
    find_response(records, "limit")["preempt"] = {"strictContract": {}}
    assert infer_preemption_wait(records) is None
    assert infer_preemption_wait(add_preemption_warning(records)) > 15


def test_build_lab_properties_vcore_limit_and_container_expiry_are_inferred(tmp_path):
    vcores, surplus = (
        build_lab_properties(make_cluster_plan(extract_cluster(yarnsniff.read(path))), tmp_path, None, {})
        for path in (CAPTURES / "regressions/vcores-starved.pcap", INCIDENTS / "surplus-containers.pcap")
    )
    calculator = "yarn.scheduler.capacity.resource-calculator"
    assert vcores[calculator].endswith(".DominantResourceCalculator") and calculator not in surplus
    expiry = "yarn.resourcemanager.rm.container-allocation.expiry-interval-ms"
    assert expiry not in vcores and surplus[expiry] == pytest.approx(6000, abs=1500)  # the incident's setting


@pytest.mark.parametrize(
    ("name", "since", "expected_count"),
    [
        ("rm-failover", 0, 1),
        ("rm-failover", 2, 1),  # without the first registration
        ("rm-failover", 5.55, 1),  # only the second RM
        ("rm-failover", 6, 0),
        ("token-previous-rm", 0, 1),
        ("token-previous-rm", 1, 1),
        ("node-resync", 0, 1),
        ("node-resync", 4.6, 0),  # a node repeats an old response id
        ("node-lost", 0, 0),
    ],
)
def test_extract_cluster_restart_is_found_once(name, since, expected_count):
    calls = list(yarnsniff.read(INCIDENTS / f"{name}.pcap"))
    session = extract_cluster(call for call in calls if call.time >= calls[0].time + since)
    assert len(session.restarts) == expected_count
    assert loads(dumps(session)).restarts == session.restarts


@pytest.mark.parametrize(("at", "expected"), [(5, "DIFFERENT"), (15, "INCONCLUSIVE")])
def test_build_conclusion_only_difference_before_restart_counts(at, expected):
    call = {"client": "a", "at": at, "method": "getClusterMetrics"}
    header = HEADER | {"restarts": [10]}
    plan = make_plan_from_records(
        [
            header,
            NODE | {"commands": ["RESYNC"]},
            call | {"status": "NO_RESPONSE"},
            call | {"at": 30, "status": "SUCCESS"},
        ]
    )
    live = make_plan_from_records(
        [header, NODE, *(call | {"at": each, "status": "SUCCESS"} for each in (at, 30))]
    )
    conclusion = ClusterReport(plan, plan.recorded, live.recorded).build_conclusion()
    assert conclusion.status == expected
    assert ("restart or failover after 10.0 s" in conclusion.summary) == (expected == "INCONCLUSIVE")


@pytest.mark.parametrize(
    ("cause", "speed", "expected"),
    [
        ({"method": "refreshQueues"}, 1, "INCONCLUSIVE"),
        ({"method": "refreshQueues", "at": 20}, 1, "DIFFERENT"),
        ({"method": "refreshQueues", "status": "ERROR"}, 1, "DIFFERENT"),
        ({"method": "submitApplication", "request": {SUBMISSION_CONTEXT: LIFETIME}}, 2, "INCONCLUSIVE"),
        ({"method": "submitApplication", "request": {SUBMISSION_CONTEXT: LIFETIME}}, 1, "DIFFERENT"),
        ({"method": "submitApplication", "request": {SUBMISSION_CONTEXT: {}}}, 2, "DIFFERENT"),
    ],
)
def test_compare_clusters_unreplayed_cause_counts_only_before_difference(cause, speed, expected):
    records = [HEADER, NODE, {"client": "a", "at": 5, "status": "SUCCESS"} | cause]
    query = {"client": "a", "at": 10, "method": "getQueueInfo"}
    recorded, live = ([*records, query | {"status": status}] for status in ("SUCCESS", "ERROR"))
    assert compare_records(recorded, live, speed).status == expected
    assert compare_records(recorded, recorded, speed).status == "SAME"


def test_extract_cluster_placement_rule_redirects_submission():
    """The RM's REST API showed the application in root.alice, and its client named no queue."""
    session = extract_cluster(yarnsniff.read(CAPTURES / "regressions/fair-placement.pcap"))
    assert [application.queue for application in session.applications] == ["root.alice"]
    assert any("placement rule" in text for text in session.assumptions)


def test_extract_cluster_queue_after_move_is_no_placement():
    calls = list(yarnsniff.read(CAPTURES / "regressions/fair-placement.pcap"))
    query = next(call for call in calls if call.method == "getApplicationReport")
    signature = query.operation.signature._replace(method="moveApplicationAcrossQueues")
    # Both requests start with the application id.
    query.operation = OperationCatalog(query.operation.context)[signature]
    query.rpc_response.body = b""
    assert [application.queue for application in extract_cluster(calls).applications] == ["root.default"]


@pytest.mark.parametrize(("state", "expected"), [("FINISHED", "a"), ("FAILED", "root.team.a")])
def test_queue_shortener_keeps_path_that_was_rejected(state, expected):
    submission = {"status": "SUCCESS", "request": {SUBMISSION_CONTEXT: {"queue": "root.team.a"}}}
    session = make_plan_from_records(
        [HEADER, APPLICATION | {"state": state, "submission": submission}]
    ).session
    request = QueueShortener(session).rewrite_request(session.applications[0].submission.step)
    assert request[SUBMISSION_CONTEXT]["queue"] == expected


def test_make_cluster_plan_finish_waits_for_memory_kill():
    capture = CAPTURES / "frameworks/spark-executor-over-memory-limit.pcap.xz"
    (application,) = make_cluster_plan(extract_cluster(yarnsniff.read(capture))).applications
    (attempt,) = application.attempts.values()
    finish = next(
        call for call in attempt.plan.planned_calls if call.step.method == "finishApplicationMaster"
    )
    assert finish.preconditions.exits == ["container_1799316712276_0001_01_000002"]


def test_extract_cluster_without_node_calls_takes_nodes_from_grants():
    calls = list(yarnsniff.read(INCIDENTS / "localizer-fetch-failure.pcap"))
    (node,) = extract_cluster(calls).nodes
    assert {call.server.rpartition(":")[2] for call in calls if call.method == "startContainers"} == {
        node.id.rpartition(":")[2]
    }


def test_compare_clusters_decommissioned_node_is_inconclusive():
    session = extract_cluster(yarnsniff.read(CAPTURES / "regressions/graceful-decommission.pcap"))
    live = replace(session, nodes=tuple(replace(node, commands=()) for node in session.nodes))
    plan = make_cluster_plan(session)
    verdict = compare_clusters(plan, plan.recorded, make_cluster_plan(live).recorded)
    assert verdict.status == "INCONCLUSIVE" and "exclude file" in verdict.inconclusive_reasons[0]


def replace_application(outcome, index, **changes):
    key = list(outcome.applications)[index]
    return replace(
        outcome, applications={**outcome.applications, key: replace(outcome.applications[key], **changes)}
    )


def test_compare_clusters_two_fast_runs_am_launched_in_one_is_different():
    plan = make_cluster_plan(
        extract_cluster(yarnsniff.read(INCIDENTS / "stuck-accepted.pcap")), Options(speed=20)
    )
    stuck = replace_application(plan.recorded, 1, am_wait=4.9)
    launched = replace_application(plan.recorded, 1, am_wait=3.4, launch_count=1)
    assert list_results(compare_clusters(plan, stuck, launched)) == [
        ("not launched within 4.9 s", "launched after 3.4 s")
    ]


def test_cluster_report_rejected_application_has_no_shorter_wait():
    plan = make_cluster_plan(extract_cluster(yarnsniff.read(INCIDENTS / "stuck-accepted.pcap")))
    live = replace_application(plan.recorded, 1, state="FAILED", is_activated=True, activation_wait=0.0)
    report = ClusterReport(plan, plan.recorded, live)
    assert list_results(report.verdict) == [("ACTIVE", "FAILED")]
    assert "shorter" not in report.wait_changes.values()


def build_report_query(at, **fields):
    request = {"application_id": APPLICATION_ID}
    report = {"applicationId": APPLICATION_ID, "queue": "a", "yarn_application_state": "ACCEPTED"} | fields
    response = {"application_report": report}
    return {
        "client": "a",
        "at": at,
        "method": "getApplicationReport",
        "request": request,
        "response": response,
    }


@pytest.mark.parametrize(
    ("at", "fields", "speed", "expected"),
    [
        (2, {"queue": "root.a"}, 1, []),
        (2, {"queue": "b"}, 1, [("a", "b")]),
        (2, {"queue": "b", "yarn_application_state": "SUBMITTED"}, 1, []),
        (2, {"yarn_application_state": "RUNNING"}, 1, []),
        (20, {"yarn_application_state": "RUNNING"}, 1, [("ACCEPTED", "RUNNING")]),
        (20, {"yarn_application_state": "RUNNING"}, 10, []),
        (20, {"priority": {"priority": 1}, "progress": 0.5}, 1, []),
    ],
)
def test_compare_clusters_report_field_counts_unless_it_races(at, fields, speed, expected):
    recorded, live = (
        [HEADER, NODE, APPLICATION, *[build_report_query(at, **each)] * 2] for each in ({}, fields)
    )
    assert list_results(compare_records(recorded, live, speed)) == expected


def test_compare_clusters_report_before_late_launch_is_same():
    def build_records(launch_time, state):
        launch = {
            "container": "container_1700000000000_0001_01_000001",
            "started": launch_time,
            "is_am": True,
        }
        return [HEADER, NODE, APPLICATION, launch, build_report_query(15, yarn_application_state=state)]

    assert compare_records(build_records(2, "RUNNING"), build_records(25, "ACCEPTED")).status == "SAME"


@pytest.mark.parametrize(
    ("method", "recorded", "live", "expected"),
    [
        (
            "getClusterMetrics",
            {"cluster_metrics": {"num_node_managers": 1}},
            {"cluster_metrics": {"num_node_managers": 2}},
            [("1", "2")],
        ),
        (
            "getClusterNodes",
            {"nodeReports": [{"node_state": "NS_RUNNING"}]},
            {"nodeReports": []},
            [("NS_RUNNING", "absent")],
        ),
        (
            "getApplications",
            {"applications": []},
            {"applications": [{"applicationId": APPLICATION_ID, "queue": "a"}]},
            [("absent", "listed")],
        ),
        (
            "getApplications",
            {"applications": []},
            {"applications": [{"applicationId": "application_1_0009", "queue": "a"}]},
            [],
        ),
    ],
)
def test_compare_clusters_idle_cluster_query_is_compared(method, recorded, live, expected):
    query = {"client": "a", "at": 20, "method": method}
    sides = ([HEADER, NODE, APPLICATION, query | {"response": each}] for each in (recorded, live))
    assert list_results(compare_records(*sides)) == expected


def test_compare_clusters_mid_stream_node_count_is_not_compared():
    query = {"client": "a", "at": 20, "method": "getClusterMetrics"}
    sides = (
        [
            HEADER,
            NODE | {"changes": []},
            query | {"response": {"cluster_metrics": {"num_node_managers": count}}},
        ]
        for count in (1, 2)
    )
    assert compare_records(*sides).status == "SAME"


def test_extract_cluster_report_has_only_compared_fields():
    session = extract_cluster(yarnsniff.read(INCIDENTS / "stuck-accepted.pcap"))
    report = session.calls[0].step.response["application_report"]
    assert (report["name"], report["yarn_application_state"]) == ("never-registers", "ACCEPTED")
    assert report.keys().isdisjoint(["diagnostics", "trackingUrl", "user"])
    anonymous = anonymize_cluster(replace(session, calls=[session.calls[0]]))
    report = anonymous.calls[0].step.response["application_report"]
    assert "name" not in report and report["queue"] == anonymous.applications[0].queue
