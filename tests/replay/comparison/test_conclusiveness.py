"""When a verdict is INCONCLUSIVE, and how simulated failures and observations of the target count."""

import asyncio
from dataclasses import replace

import pytest

from tests.replay.comparison.outcomes import (
    GRANTED,
    STARTED,
    UNSENT,
    Variants,
    build_exit,
    build_node_call,
    build_status_call,
    compare_with_recording,
    set_error,
    set_refusal,
    set_response,
)
from tests.replay.helpers import FINISH, REGISTER, build_allocate, build_session_from_calls, make_container_id
from yarnsniff.replay import Target, compare
from yarnsniff.replay.comparison.failures import find_reproduced_failures
from yarnsniff.replay.execution.target_runner import TargetRunner
from yarnsniff.replay.planning.dependencies import DependencyReason, UnreplayedDependency
from yarnsniff.replay.planning.observations import Daemon, DaemonExit, Observations, ResourceUsage
from yarnsniff.replay.planning.simulations import Simulation, SimulationKind
from yarnsniff.replay.reduction import Goal, Minimizer

CONTAINER_ID = make_container_id(1)
STOP = build_node_call("stopContainers")
FAILED_CALL = set_error(build_allocate(), "YarnException")
PREEMPTION = set_response(build_allocate(), preempt={"contract": {"container": [{"id": CONTAINER_ID}]}})
NODE_EXIT = Observations(exited_daemons=(DaemonExit(Daemon.NODE_MANAGER, "127.0.0.1:8041"),))
USAGE = ResourceUsage(1, 128, 1)
HEALTHY = Observations((), ((CONTAINER_ID, 1),), "FINISHED", ResourceUsage(), ResourceUsage())
FINISHED = [*STARTED, build_exit(0), FINISH]


def simulate(kind=SimulationKind.EXIT_STATUS):
    return {"simulations": (Simulation(CONTAINER_ID, kind, 3),), "unreplayed_dependencies": ()}


def depend_on(reason=DependencyReason.MANAGED_AM, **effects):
    return {"unreplayed_dependencies": (UnreplayedDependency(reason, **effects),)}


# name: (calls, fields of the plan, status, text in the first reason, subjects of the reproduced failures)
CASES = {
    "no_recorded_response": (
        [{"method": REGISTER["method"], "request": {}}],
        {},
        "INCONCLUSIVE",
        "nothing was compared",
        [],
    ),
    "unsent_call": ([*STARTED, Variants(STOP, UNSENT)], {}, "INCONCLUSIVE", "1 call could not be sent", []),
    "real_failure": ([REGISTER, FAILED_CALL], {}, "SAME", None, ["allocate"]),
    "simulated_exit": ([*STARTED, build_exit(143)], simulate(), "INCONCLUSIVE", "the application caused", []),
    "simulated_missing_file_reported_by_node": (
        [*STARTED, build_status_call(-1000)],
        simulate(SimulationKind.MISSING_FILE),
        "INCONCLUSIVE",
        "a resource does not exist",
        [],
    ),
    "simulated_exit_and_real_failure": (
        [*STARTED, build_exit(143), FAILED_CALL],
        simulate(),
        "SAME",
        None,
        ["allocate"],
    ),
    "simulated_exit_with_other_status": (
        [*STARTED, Variants(build_exit(143), build_exit(-1000))],
        simulate(),
        "DIFFERENT",
        "the application caused",
        [],
    ),
    "matching_call_with_dependency": (
        [REGISTER, FAILED_CALL],
        depend_on(call_indexes=(1,)),
        "INCONCLUSIVE",
        "line 3 depends on the rules for a managed AM",
        [],
    ),
    "differing_call_with_dependency": (
        [*STARTED, Variants(set_refusal(STOP), STOP)],
        depend_on(call_indexes=(4,)),
        "INCONCLUSIVE",
        "line 6 depends on",
        [],
    ),
    "differing_exit_with_dependency": (
        [*STARTED, Variants(PREEMPTION, build_allocate()), Variants(build_exit(-102), build_allocate())],
        depend_on(DependencyReason.CLUSTER_EVENT, container_ids=(CONTAINER_ID,)),
        "INCONCLUSIVE",
        "the end of container 1 depends on",
        [],
    ),
    "preemption_warning_without_kill": (
        [*STARTED, Variants(PREEMPTION, build_allocate())],
        {},
        "INCONCLUSIVE",
        "line 6 depends on preemption",
        [],
    ),
    "error_at_preemption_warning": (
        [*STARTED, Variants(PREEMPTION, FAILED_CALL)],
        {},
        "DIFFERENT",
        "line 6 depends on preemption",
        [],
    ),
    "request_lost_with_undelivered_container": (
        [*GRANTED[:2], Variants(build_exit(-100) | {"at": 3}, build_allocate(at=3, granted=[2]))],
        {},
        "INCONCLUSIVE",
        "an event that ended it before the AM received it",
        [],
    ),
    "kept_container_with_synthetic_grant": (
        [
            Variants(
                set_response(REGISTER, containers_from_previous_attempts=[{"id": CONTAINER_ID}]), REGISTER
            ),
            build_exit(0),
        ],
        {},
        "SAME",
        None,
        [],
    ),
    "difference_beside_dependency": (
        [*GRANTED, FAILED_CALL, Variants(FINISH, set_error(FINISH))],
        depend_on(call_indexes=(3,)),
        "DIFFERENT",
        "line 5 depends on",
        [],
    ),
    "failure_hidden_by_tolerance": (
        [*STARTED, Variants(build_exit(-104), build_exit(-105))],
        {"unreplayed_dependencies": ()},
        "INCONCLUSIVE",
        "a recorded failure was not tested: the end of container 1",
        [],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_compare_status_is_same_only_if_test_was_real(name):
    calls, plan_fields, status, reason, subjects = CASES[name]
    plan, actual, verdict = compare_with_recording(calls, plan_fields=plan_fields)
    assert (verdict.status, verdict.same) == (status, status == "SAME")
    assert reason in verdict.inconclusive_reasons[0] if reason else not verdict.inconclusive_reasons
    assert [each.subject for each in find_reproduced_failures(plan, actual, verdict.differences)] == subjects


def test_compare_two_runs_dependency_does_not_hide_difference():
    calls = [REGISTER, Variants(FAILED_CALL, build_allocate())]
    plan, actual, _ = compare_with_recording(calls, plan_fields=depend_on(call_indexes=(1,)))
    assert compare(plan, replace(plan.recorded), actual).status == "DIFFERENT"
    assert compare(plan, actual, actual).status == "INCONCLUSIVE"


@pytest.mark.parametrize(
    ("fields", "subject", "finding"),
    [
        ({"exited_daemons": NODE_EXIT.exited_daemons}, "the NodeManager", "the NodeManager: exited"),
        (
            {"launch_counts": ((CONTAINER_ID, 3),)},
            "the launches of container 1",
            "container 1: launched 3 times",
        ),
        (
            {"final_state": "RUNNING"},
            "the application's final state",
            "leak: the application is still RUNNING",
        ),
        (
            {"application_usage": USAGE},
            "the application's resources after the run",
            "leak: the application still has 1 container, 128 MB and 1 vcore",
        ),
        (
            {"queue_usage": USAGE},
            "the queue's resources after the run",
            "leak: the queue still has 1 container, 128 MB and 1 vcore",
        ),
    ],
)
def test_compare_observation_on_one_side_is_a_difference(fields, subject, finding):
    faulty = replace(HEALTHY, **fields)
    verdicts = [
        compare_with_recording(FINISHED, recorded=recorded, observations=live)[2]
        for recorded, live in ((HEALTHY, faulty), (faulty, HEALTHY), (faulty, faulty))
    ]
    assert [[each.subject for each in verdict.differences] for verdict in verdicts] == [
        [subject],
        [subject],
        [],
    ]
    assert [verdict.findings for verdict in verdicts] == [(finding,), (), (finding,)]
    assert verdicts[2].same


@pytest.mark.parametrize(
    ("calls", "live", "status"),
    [
        (FINISHED, HEALTHY, "SAME"),
        (FINISHED, NODE_EXIT, "DIFFERENT"),
        (FINISHED, Observations(queue_usage=USAGE), "DIFFERENT"),
        (FINISHED, Observations(final_state="RUNNING"), "DIFFERENT"),
        ([*STARTED, FINISH], NODE_EXIT, "SAME"),
        ([*STARTED, build_exit(0)], NODE_EXIT, "SAME"),
        ([REGISTER, FAILED_CALL, FINISH], Observations(queue_usage=USAGE), "SAME"),
    ],
)
def test_compare_unrecorded_observation_differs_only_from_healthy_recording(calls, live, status):
    *_, verdict = compare_with_recording(calls, observations=live)
    assert (verdict.status, bool(verdict.findings)) == (status, live != HEALTHY)


def test_compare_recorded_leak_that_run_could_not_observe_is_inconclusive():
    *_, verdict = compare_with_recording(FINISHED, recorded=Observations(final_state="RUNNING"))
    assert verdict.status == "INCONCLUSIVE"


def test_minimizer_until_leak_keeps_calls_that_leak(monkeypatch):
    async def leak_after_progress(self, plan, observer):
        has_leak = any(call.step.request.get("progress") for call in plan.planned_calls)
        return replace(plan.recorded, observations=Observations(queue_usage=USAGE if has_leak else None))

    monkeypatch.setattr(TargetRunner, "run", leak_after_progress)
    heartbeats = [build_allocate()] * 5
    session = build_session_from_calls(
        REGISTER, *heartbeats, build_allocate(progress=0.5), *heartbeats, FINISH
    )
    minimizer = Minimizer(session, Target.at("127.0.0.1:1"), goal=Goal(until="leak"))
    assert [step.line for step in asyncio.run(minimizer.run()).best.plan.session.steps] == [2, 8]
    assert minimizer.oracle.job_count == 1
