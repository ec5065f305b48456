"""Every kind of report through the three writers, against the mock server."""

import json
import math
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from tests.replay.helpers import (
    FINISH,
    REGISTER,
    build_allocate,
    build_session_from_calls,
    load_recorded_session,
)
from yarnsniff.errors import YarnsniffError
from yarnsniff.replay import Answer, Options, compare, make_plan, replay
from yarnsniff.replay.execution.repeated_runs import RepeatedRuns
from yarnsniff.replay.execution.target_comparison import TargetComparison
from yarnsniff.replay.planning.dependencies import DependencyReason, UnreplayedDependency
from yarnsniff.replay.reports import (
    ErrorReport,
    PlanReport,
    SingleRunReport,
    format_json_lines,
    format_junit,
    format_text,
)
from yarnsniff.replay.reports.workflows import run_comparison, run_once, run_repeatedly

OOM_ATTEMPT = "appattempt_1799309085147_0002_000001"
OPTIONS = Options(speed=math.inf)
SESSION = build_session_from_calls(REGISTER, build_allocate(), FINISH)
PLAN = make_plan(SESSION, OPTIONS)


def count_junit_cases(report):
    suite = ElementTree.fromstring(format_junit(report))
    return tuple(int(suite.get(name)) for name in ("tests", "failures", "errors"))


def build_different_report(error):
    """Return the report of a run whose `allocate` failed with the message `error`."""
    result = replay(SESSION, "recorded", OPTIONS)
    results = tuple(
        replace(outcome, answer=Answer("ERROR", {}, "a.b.BrokenException", error))
        if call.step.method == "allocate"
        else outcome
        for call, outcome in zip(result.plan.planned_calls, result.outcome.results, strict=True)
    )
    outcome = replace(result.outcome, results=results)
    verdict = compare(result.plan, result.plan.recorded, outcome)
    return SingleRunReport(replace(result, outcome=outcome, verdict=verdict))


@pytest.mark.parametrize(
    ("run", "case_count"),
    [
        (lambda: run_once(PLAN, "recorded"), 4),
        (lambda: run_repeatedly(RepeatedRuns(PLAN, "recorded", 3, 2)), 6),
        (lambda: run_comparison(TargetComparison("recorded", "recorded"), [PLAN, PLAN]), 2),
    ],
    ids=["single", "repeated", "against"],
)
def test_writers_matching_run_agree_on_same(run, case_count):
    report = run()
    assert format_text(report).splitlines()[-1].startswith("SAME: ")
    assert json.loads(format_json_lines(report))["same"] is True
    assert count_junit_cases(report) == (case_count, 0, 0)
    assert (report.exit_code, report.warnings) == (0, [])


@pytest.mark.parametrize(
    ("run", "error_count"),
    [
        (lambda plan: run_once(plan, "recorded"), 1),
        (lambda plan: run_repeatedly(RepeatedRuns(plan, "recorded", 2)), 2),
        (lambda plan: run_comparison(TargetComparison("recorded", "recorded"), [PLAN, plan]), 1),
    ],
    ids=["single", "repeated", "against"],
)
def test_writers_unreplayed_dependency_agree_on_inconclusive(run, error_count):
    dependency = UnreplayedDependency(DependencyReason.MANAGED_AM, (1,))
    report = run(replace(PLAN, unreplayed_dependencies=(dependency,)))
    record, reason = json.loads(format_json_lines(report)), f"line 3 depends on {dependency.reason}"
    status, _, summary = format_text(report).splitlines()[-1].partition(": ")
    assert status == record["verdict"] == "INCONCLUSIVE" and reason in summary
    assert (record["same"], record["inconclusive_reasons"]) == (False, [reason])
    assert (report.exit_code, count_junit_cases(report)[1:]) == (2, (0, error_count))


def test_writers_simulated_exit_is_not_reproduced():
    plan = make_plan(load_recorded_session("frameworks/spark-executor-oom.pcap.xz", OOM_ATTEMPT), OPTIONS)
    report = run_once(plan, "recorded")
    record = json.loads(format_json_lines(report))
    assert (record["verdict"], record["happened_again"]) == ("INCONCLUSIVE", [])
    assert [each["kind"] for each in record["simulated"]] == ["exit_status"]
    assert "Reproduced" not in format_text(report)
    assert all("Simulated\n  container 2" in format_text(each) for each in (report, PlanReport(plan)))


def test_writers_failed_call_agree_on_difference():
    report = build_different_report("no capacity")
    text, record = format_text(report), json.loads(format_json_lines(report))
    assert "First divergence: allocate, line 3" in text
    assert text.splitlines()[-1].startswith("DIFFERENT: ")
    assert (record["same"], [call["same"] for call in record["calls"]]) == (False, [True, False, True])
    assert (count_junit_cases(report), report.exit_code) == ((4, 1, 0), 1)


def test_writers_control_character_is_escaped():
    report = build_different_report("cleared\x1b[2J")
    for output in (format_text(report), format_junit(report).decode()):
        assert "cleared\\x1b[2J" in output
        assert "\x1b" not in output
    assert "\x1b[31m" in format_text(report, use_color=True)


def test_run_once_failed_reset_reports_result_and_exits_2():
    report = run_once(PLAN, "recorded", "exit 9")
    assert (report.result.verdict.same, report.exit_code) == (True, 2)
    assert report.warnings[0].startswith("stopped early: ")


def test_plan_report_has_one_record_per_call():
    records = map(json.loads, format_json_lines(PlanReport(PLAN)).splitlines())
    assert [record["line"] for record in records] == [2, 3, 4]


def test_error_report_junit_has_one_error():
    report = ErrorReport(YarnsniffError("connection refused"))
    assert (count_junit_cases(report), report.exit_code) == ((1, 0, 1), 2)
