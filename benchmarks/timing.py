"""Measures the wall time and peak memory of commands."""

import os
import platform
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

YARNSNIFF = [str(Path(sys.executable).with_name("yarnsniff"))]


class Cost(NamedTuple):
    seconds: float
    peak_mib: float  # of the largest process


def measure_command(command: list[object], stdin_path: Path | None = None) -> Cost:
    """Run `command`, with `stdin_path` piped in and its output discarded. Exit status 1 is not a failure."""
    start_time = time.perf_counter()
    feeder = stdin_path and subprocess.Popen(["cat", stdin_path], stdout=subprocess.PIPE)
    # GNU time reports the command's own peak; a direct child would inherit that of this process.
    process = subprocess.run(
        ["time", "--format", "%M", *map(str, command)],
        stdin=feeder and feeder.stdout,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )
    seconds = time.perf_counter() - start_time
    if feeder:
        feeder.communicate()
    if process.returncode not in (0, 1) or "Traceback" in process.stderr:
        sys.exit(f"{command} failed: {process.stderr}")
    return Cost(seconds, int(process.stderr.split()[-1]) / 1024)


def aggregate_costs(costs: list[Cost]) -> Cost:
    """Return the median time and the highest peak memory of `costs`."""
    return Cost(statistics.median(cost.seconds for cost in costs), max(cost.peak_mib for cost in costs))


def describe_machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next(
        (line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine()
    )
    return f"{model}, {len(os.sched_getaffinity(0))} cores, Python {platform.python_version()}"
