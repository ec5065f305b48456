"""Replay every healthy session of captures/ on Hadoop 3.4.2, at the recorded and at full speed.

    python benchmarks/healthy_sessions.py [--repeat N] [--target HOST] [--speed SPEED] [CAPTURE...]

Without --target it starts a lab cluster, which needs Java and Maven. Exits 1 unless every verdict is SAME.
"""

import argparse
import itertools
import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import yarnsniff
from yarnsniff.lab import Cluster
from yarnsniff.replay import Options, ReplayError, Session, extract_all, replay

CAPTURE_DIRECTORY = Path(__file__).parents[1] / "captures"
SPEEDS = {"max": math.inf, "recorded": 1.0}
# The captures of applications that succeeded, and that need no keytab to read.
HEALTHY_CAPTURES = (
    "2.2.0-jobs.pcap",
    "2.10.2-mapreduce.pcapng",
    "3.4.2-ipv6.pcap",
    "3.4.2-kerberos-authentication.pcap",
    "3.4.2-kerberos-integrity.pcap",
    "3.4.2-lossy.pcap.xz",
    "3.4.2-mapreduce.pcap",
    "3.4.2-midstream.pcap.xz",
    "3.4.2-shell.pcap",
    "releases/2.7.7-shell.pcap",
    "releases/3.5.0-mapreduce.pcap",
    "frameworks/flink-healthy.pcap.xz",
    "frameworks/spark-dynamic.pcap.xz",
    "frameworks/spark-healthy.pcap.xz",
    "frameworks/spark-healthy-truncated.pcap.xz",
    "frameworks/tez-healthy.pcap.xz",
)
# A simulated node of the load generator failed three containers of this attempt with exit 1.
UNHEALTHY_ATTEMPTS = {"appattempt_1799095685880_0004_000001"}
# The load generator's sessions hold up to 200 GB. Stub containers use none of it.
CLUSTER_PROPERTIES = {"yarn.nodemanager.resource.memory-mb": 262144}


def iter_sessions(captures: list[str]) -> Iterator[tuple[str, Session]]:
    for capture in captures:
        for session in extract_all(yarnsniff.read(CAPTURE_DIRECTORY / capture)):
            if session.attempt not in UNHEALTHY_ATTEMPTS:
                yield capture, session


def check_session(session: Session, target: str, speed: float) -> list[str]:
    """Replay `session`, and return why its verdict is not SAME, or an empty list."""
    try:
        verdict = replay(session, target, Options(speed=speed)).verdict
    except ReplayError as error:
        return [f"error: {error}"]
    differences = (
        f"{each.subject}: recorded {each.expected.text}, live {each.actual.text}"
        for each in verdict.differences
    )
    return [*differences, *verdict.inconclusive_reasons]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("captures", nargs="*", metavar="CAPTURE", help="a path in captures/; default: all")
    parser.add_argument("--repeat", type=int, default=5, metavar="N", help="runs per session and speed")
    parser.add_argument("--target", metavar="HOST", help="an idle cluster of 256 GB, instead of a new one")
    parser.add_argument("--speed", choices=SPEEDS, help="default: both")
    arguments = parser.parse_args()
    sessions = list(iter_sessions(arguments.captures or list(HEALTHY_CAPTURES)))
    runs = list(
        itertools.product([arguments.speed] if arguments.speed else SPEEDS, sessions, range(arguments.repeat))
    )
    same_count = 0
    with ExitStack() as stack:
        target = arguments.target or stack.enter_context(Cluster("3.4.2", properties=CLUSTER_PROPERTIES)).rm
        for speed, (capture, session), _ in runs:
            problems = check_session(session, target, SPEEDS[speed])
            same_count += not problems
            title = f"{'FAIL' if problems else 'SAME'}  {speed:8}  {capture}  {session.attempt}"
            print(title, *problems, sep="\n        ", flush=True)
    print(f"SAME in {same_count} of {len(runs)} runs")
    sys.exit(same_count < len(runs))


if __name__ == "__main__":
    main()
