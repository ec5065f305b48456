"""Daemon exits, launch counts and leaks, in recordings and on targets."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.replay.helpers import (
    FINISH,
    REGISTER,
    build_allocate,
    build_ask,
    build_session_from_calls,
    build_start,
    load_recorded_session,
    replay_at_max_speed,
)
from tests.support import CAPTURES, run
from yarnsniff import YarnsniffError
from yarnsniff.replay import Answer, Options, dumps, loads, make_plan
from yarnsniff.replay.execution.target_observer import TargetObserver
from yarnsniff.replay.planning.observations import Observations, ResourceUsage

needs_lab = pytest.mark.needs("jdk17", "mvn")
START_CALLS = (REGISTER, build_allocate(ask=[build_ask(1)]), build_allocate(granted=[2]), build_start(2))


def read_recorded_observations(name):
    """Return the recorded observations of the capture `name`, after a round trip through a session file."""
    return make_plan(loads(dumps(load_recorded_session(name)))).recorded.observations


# The expected values are those of captures/bugs/*.log, which Hadoop's own client wrote.
@pytest.mark.parametrize(
    ("bug", "expected_daemons"), [(3369, ["ResourceManager"]), (6403, ["NodeManager"]), (644, [])]
)
def test_extract_refused_connection_is_daemon_exit(bug, expected_daemons):
    exits = read_recorded_observations(f"bugs/yarn-{bug}.pcap.xz").exited_daemons
    assert [each.daemon for each in exits or ()] == expected_daemons


def test_extract_running_report_after_finish_is_leak():
    observations = read_recorded_observations("bugs/yarn-4452.pcap.xz")
    assert (observations.final_state, observations.application_usage.container_count) == ("RUNNING", 1)


def test_extract_managed_application_has_no_leak():
    observations = read_recorded_observations("3.4.2-shell.pcap")
    assert (observations.final_state, observations.has_leak) == ("FINISHED", False)


def test_make_plan_retried_container_counts_launches():
    launch_counts = read_recorded_observations("regressions/retry.pcap").launch_counts
    assert [count for _, count in launch_counts] == [4]  # max_retries is 3


def test_loads_invalid_observation_names_the_key():
    with pytest.raises(YarnsniffError, match=r"observations\.vcores: expected an integer"):
        loads(b'{"yarnsniff_session": 1, "observations": {"vcores": "1"}}')


@needs_lab
def test_replay_healthy_session_observes_zero_usage(cluster):
    result = replay_at_max_speed(build_session_from_calls(*START_CALLS, FINISH), cluster)
    assert result.outcome.observations == Observations((), (), "FINISHED", ResourceUsage(), ResourceUsage())


@needs_lab
def test_replay_beside_other_application_leaves_queue_usage_unknown(cluster):
    results = []

    def replay_second_application(index, _):
        if index == len(START_CALLS) - 1:  # the first application holds a container
            with ThreadPoolExecutor() as executor:
                session = build_session_from_calls(REGISTER, FINISH)
                results.append(executor.submit(replay_at_max_speed, session, cluster).result())

    replay_at_max_speed(build_session_from_calls(*START_CALLS, FINISH), cluster, replay_second_application)
    observations = results[0].outcome.observations
    assert (observations.application_usage, observations.queue_usage) == (ResourceUsage(), None)


@needs_lab
def test_replay_yarn_6837_reports_node_exit():
    result = run(
        "replay", CAPTURES / "regressions/yarn-6837-node-exit.jsonl", "--target", "lab:2.7.7", "--speed=max"
    )
    assert "the NodeManager: exited" in result.stdout


class ScriptedCluster:
    """Stands in for a ClusterClient whose queue has `memory_samples` MB allocated; the last repeats."""

    application, clients, target = "ours", (), SimpleNamespace(resource_managers=())
    last_report = {  # noqa: RUF012
        "yarn_application_state": "FINISHED",
        "queue": "default",
        "startTime": 100,
        "app_resource_Usage": {"num_used_containers": -1},
    }

    def __init__(self, memory_samples, applications):
        self._memory_samples, self._applications = list(memory_samples), applications

    async def fetch_report(self):
        return self.last_report

    wait_for_completion = fetch_report

    async def call_rm(self, method, _):
        memory = self._memory_samples.pop(0) if self._memory_samples[1:] else self._memory_samples[0]
        responses = {
            "getQueueInfo": {"queueInfo": {"queueStatistics": {"allocatedMemoryMB": memory}}},
            "getApplications": {"applications": self._applications},
        }
        return SimpleNamespace(answer=Answer("SUCCESS", responses[method]))


@pytest.mark.parametrize(
    ("memory_samples", "other_finish_time", "expected_usage"),
    [
        ([1024, 1152], 99, ResourceUsage(memory_mb=128)),
        ([0, -128], 99, ResourceUsage(memory_mb=-128)),
        ([1024, 1024], 99, ResourceUsage()),
        ([0, 128, 0], 99, ResourceUsage()),
        ([0, 128], 101, None),
    ],
    ids=["leak", "negative-leak", "earlier-leak", "late-release", "concurrent-application"],
)
def test_observe_queue_usage_is_attributed_to_this_run_only(
    memory_samples, other_finish_time, expected_usage
):
    plan = make_plan(build_session_from_calls(REGISTER, FINISH), Options(timeout=0.2))
    other = {"applicationId": "other", "queue": "default", "finishTime": other_finish_time}
    observer = TargetObserver(plan, ScriptedCluster(memory_samples, [other]))
    asyncio.run(observer.record_baseline())
    observations = asyncio.run(observer.observe(plan.recorded, has_ended=True, has_failed_over=False))
    assert observations.queue_usage == expected_usage
