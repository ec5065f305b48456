"""Every bundled session replays against its own recording, with no Java."""

import asyncio
import math
from dataclasses import replace

import pytest

import yarnsniff
from tests.replay.helpers import INCIDENTS, load_recorded_session
from tests.replay.server.helpers import serve_in_subprocess
from tests.support import CAPTURES
from tests.support import run as run_command
from yarnsniff.replay import Answer, Options, compare, extract_all, make_plan, run
from yarnsniff.replay.server import recorded_target

FAST = Options(speed=math.inf)
REPLAY_INCIDENTS = (
    "nm-exit-null-resource-url",
    "localizer-fetch-failure",
    "response-id-ahead",
    "localizer-npe-after-kill",
    "localizer-colon-in-name",
)
SOURCES = [*sorted(CAPTURES.glob("*.pcap*")), *(INCIDENTS / f"{name}.pcap" for name in REPLAY_INCIDENTS)]


async def replay_against(plan, served_plan):
    exchanges = []
    async with recorded_target(served_plan, exchanges.append) as target:
        outcome = await run(plan, target)
    return (
        outcome,
        compare(plan, plan.recorded, outcome),
        [exchange.problem for exchange in exchanges if exchange.problem],
    )


@pytest.mark.parametrize("capture", SOURCES, ids=lambda path: path.name)
def test_recorded_target_own_session_has_no_differences(capture):
    keytabs = list(CAPTURES.glob(f"{capture.stem}.*.keytab"))
    sessions = extract_all(yarnsniff.read(capture, keytabs=keytabs))
    assert sessions
    for plan in (make_plan(session, FAST) for session in sessions):
        outcome, verdict, problems = asyncio.run(replay_against(plan, plan))
        assert (verdict.differences, problems, outcome.cleanup_warning) == ((), [], None)
        assert verdict.compared_call_count == sum(call.is_compared for call in plan.planned_calls)


def test_recorded_target_modified_response_is_reported():
    session = load_recorded_session("incidents/localizer-npe-after-kill.pcap")
    die_response = Answer("SUCCESS", {"action": "DIE"})
    steps = tuple(step if step.ok else replace(step, answer=die_response) for step in session.steps)
    fixed = make_plan(replace(session, steps=steps), FAST)
    _, verdict, _ = asyncio.run(replay_against(make_plan(session, FAST), fixed))
    summaries = [(difference.expected.text, difference.actual.text) for difference in verdict.differences]
    assert summaries == [("ERROR NullPointerException", "DIE")]


def test_recorded_target_concurrent_replays_get_separate_applications():
    plan = make_plan(load_recorded_session("incidents/localizer-fetch-failure.pcap"), FAST)

    async def run_concurrently():
        async with recorded_target(plan) as target:
            return await asyncio.gather(*(run(plan, target) for _ in range(5)))

    outcomes = asyncio.run(run_concurrently())
    assert len({outcome.application for outcome in outcomes}) == 5
    assert all(compare(plan, plan.recorded, outcome).same for outcome in outcomes)


def test_replay_with_serve_conf_directory_is_same():
    capture = INCIDENTS / "rm-failover.pcap"
    with serve_in_subprocess(capture, "--speed", "max") as server:
        result = run_command(
            "replay", capture, "--conf", server.environment["HADOOP_CONF_DIR"], "--speed", "max"
        )
        assert server.stop() == 0
    assert (result.returncode, result.stdout.splitlines()[-1][:4]) == (0, "SAME")
