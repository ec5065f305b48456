"""Compares the speed of `yarnsniff read` with tshark. Exits 1 if a target is missed.

python benchmarks/peer.py [CAPTURE] [--runs N]
"""

import argparse
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import inputs
from timing import YARNSNIFF, aggregate_costs, describe_machine, measure_command

PEER = inputs.BENCHMARK_DIRECTORY / "tshark-peer"
PROTO = inputs.BENCHMARK_DIRECTORY.parent / "proto" / "v9"
# The job, tshark-peer's arguments, yarnsniff's options, and the target speed-ups on one core and on all.
JOBS = [
    ("list calls", ["calls"], [], 3, 9),
    ("decode bodies", ["bodies", PROTO, PROTO / "methods.tsv"], ["--json"], 6, 18),
]


def check_counts(capture: Path) -> None:
    """Exit unless `read` finds as many calls of each method as Hadoop's own classes counted."""
    with subprocess.Popen([*YARNSNIFF, "read", "--json", capture], stdout=subprocess.PIPE) as read:
        counts = Counter(f"{call['protocol']}/{call['method']}" for call in map(json.loads, read.stdout))
    if counts != json.loads((inputs.BENCHMARK_DIRECTORY / "cluster-load.counts.json").read_text()):
        sys.exit("the calls differ from cluster-load.counts.json")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capture", nargs="?", type=Path)
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    capture = arguments.capture or inputs.generate_load()
    if not arguments.capture:
        check_counts(capture)
    print(f"{describe_machine()}; median wall time of {arguments.runs} interleaved runs\n")
    print("| Job | tshark | `--jobs 1` | all cores |\n|---|---|---|---|")
    missed_targets = []
    for name, (mode, *schema), options, *targets in JOBS:
        read = [*YARNSNIFF, "read", capture, *options]
        commands = [[PEER, mode, capture, *schema], [*read, "--jobs", "1"], read]
        rounds = [[measure_command(command) for command in commands] for _ in range(arguments.runs)]
        peer_seconds, *yarnsniff_seconds = (
            aggregate_costs(list(costs)).seconds for costs in zip(*rounds, strict=True)
        )
        print(
            f"| {name} | {peer_seconds:.2f} s | "
            + " | ".join(f"{seconds:.2f} s, {peer_seconds / seconds:.1f}x" for seconds in yarnsniff_seconds)
            + " |"
        )
        missed_targets += [
            f"{name}: {target}x"
            for seconds, target in zip(yarnsniff_seconds, targets, strict=True)
            if peer_seconds / seconds < target
        ]
    if missed_targets:
        sys.exit(f"\nTargets missed: {', '.join(missed_targets)}")


if __name__ == "__main__":
    main()
