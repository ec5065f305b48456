"""Measures replay's overhead per call at full speed, and its delay at the recorded speed.

    python benchmarks/replay.py        # starts Hadoop 3.4.2 in the lab; needs Java and Maven

Exits 1 if a target is missed.
"""

import math
import sys
import time
from pathlib import Path
from statistics import quantiles

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.lab import Cluster
from yarnsniff.replay import Answer, Options, ReplayResult, Session, Step, replay

MAX_OVERHEAD, MAX_P99_DELAY = 0.001, 0.010


def build_heartbeat_session(count: int, interval: float) -> Session:
    """Return a session of `count` allocate calls, `interval` seconds apart.

    Each has an ask for a host, a rack and any location, like that of a MapReduce AM.
    """
    asks = [
        {"priority": {"priority": 20}, "resource_name": name, "capability": {"memory": 1024}}
        for name in ("worker1", "/rack1", "*")
    ]
    steps = [Step(0, "registerApplicationMaster", {"host": "edge"}, Answer("SUCCESS"))]
    for number in range(count):
        request = {"ask": asks, "response_id": number, "progress": number / count}
        steps.append(
            Step((number + 1) * interval, "allocate", request, Answer("SUCCESS", {"response_id": number + 1}))
        )
    return Session(tuple(steps), user="alice")


def run_timed_replay(session: Session, target: str, speed: float) -> tuple[ReplayResult, list[float]]:
    """Replay `session`, and return the result and the end time of each call."""
    end_times: list[float] = []
    replay_result = replay(
        session, target, Options(speed=speed), observer=lambda *_: end_times.append(time.monotonic())
    )
    if not replay_result.verdict.same:
        sys.exit(f"the replay differed: {replay_result.verdict.differences[0]}")
    return replay_result, end_times


def measure_overhead(target: str) -> tuple[float, float]:
    """Return the mean time per call outside the round trip, and the mean round trip, in seconds."""
    replay_result, end_times = run_timed_replay(build_heartbeat_session(10_000, 0.001), target, math.inf)
    latencies = [result.answer.latency or 0 for result in replay_result.outcome.results[1:] if result.answer]
    return (end_times[-1] - end_times[0] - sum(latencies)) / len(latencies), sum(latencies) / len(latencies)


def measure_delays(target: str) -> list[float]:
    """Return the send delay plus the target delay of each call after the registration."""
    replay_result, _ = run_timed_replay(build_heartbeat_session(1000, 0.02), target, 1)
    return [result.send_delay + result.target_delay for result in replay_result.outcome.results[1:]]


def main() -> None:
    with Cluster("3.4.2") as cluster:
        overhead, latency = measure_overhead(cluster.rm)
        delays = measure_delays(cluster.rm)
    percentiles = quantiles(delays, n=100)
    print(
        f"full speed     replay adds {overhead * 1000:.3f} ms (target 1 ms) "
        f"to a round trip of {latency * 1000:.3f} ms"
    )
    print(
        f"recorded speed delayed by {percentiles[49] * 1000:.2f} ms at the median, "
        f"{percentiles[98] * 1000:.2f} ms at the 99th percentile (target 10 ms), "
        f"{max(delays) * 1000:.2f} ms at most"
    )
    sys.exit(overhead >= MAX_OVERHEAD or percentiles[98] >= MAX_P99_DELAY)


if __name__ == "__main__":
    main()
