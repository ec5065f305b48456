"""Cluster replay on the lab's ResourceManager, from one process. It needs Java and Maven.

    python benchmarks/cluster.py scale     # 5,000 nodes and 200 managed AMs, with heartbeats every second
    python benchmarks/cluster.py load      # cluster-load.pcap.xz, three times
    python benchmarks/cluster.py minimize  # an application that an AM limit blocks, within that load
    python benchmarks/cluster.py memory    # `extract` and `replay` of a minute and of an hour of one load

`scale` and `load` exit 1 unless each verdict is SAME and the REST API has the numbers of nodes and
applications. For `scale`, 99% of the calls must also be on time, and the peak memory under 500 MiB.
`minimize` must reach two applications and two nodes in ten minutes. With `memory`, both replays must be
SAME, and the hour may take at most a quarter more memory than the minute. For `extract`, the baseline is
20 minutes, since the 2 MB of one minute do not fill the capture reader's fixed buffers.
"""

import argparse
import asyncio
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from benchmarks.cluster_capture import write_steady_capture
from benchmarks.cluster_workloads import add_incident, build_large_cluster
from benchmarks.timing import describe_machine
from yarnsniff import read
from yarnsniff.lab.polling import wait_for
from yarnsniff.replay import Target
from yarnsniff.replay.cluster import file_format
from yarnsniff.replay.cluster.api import prepare_target
from yarnsniff.replay.cluster.extraction import extract_cluster
from yarnsniff.replay.cluster.model import ClusterSession
from yarnsniff.replay.cluster.outcome import LATE_THRESHOLD, ClusterOutcome, iter_attempt_results
from yarnsniff.replay.cluster.planning import make_cluster_plan
from yarnsniff.replay.cluster.report import ClusterReport
from yarnsniff.replay.cluster.runner import run_cluster
from yarnsniff.replay.reports import format_text

TARGET = "lab:3.4.2"
COMMAND = [sys.executable, "-m", "yarnsniff"]
MEASURED_PROGRAM = """
import atexit, pathlib, sys
from yarnsniff.cli import main
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text(), file=sys.stderr))
main()
"""
LOAD_CAPTURE = Path(__file__).with_name("cluster-load.pcap.xz")
MAX_MEMORY_MIB, MAX_LATE_FRACTION, MAX_MINIMIZE_SECONDS = 500, 0.01, 600
MEMORY_SPEED, MAX_MEMORY_RATIO, FULL_BUFFER_MINUTES = 30, 1.25, 20


def replay_once(session: ClusterSession) -> tuple[bool, ClusterOutcome]:
    """Print the report. Return whether the verdict and the REST counts are correct, and the outcome."""
    plan = make_cluster_plan(session)
    with prepare_target(plan, Target.at(TARGET), None) as target:
        lab = target.lab
        assert lab
        outcome = asyncio.run(run_cluster(plan, target))
        report = ClusterReport(plan, plan.recorded, outcome)
        print(format_text(report), flush=True)
        # The RM's `nodes` resource throws a NullPointerException while the scheduler is removing nodes.
        wait_for(lambda: not lab.rest("metrics")["clusterMetrics"]["totalMB"], "the removal of all nodes")
        node_count = len(lab.rest("nodes?states=SHUTDOWN")["nodes"]["node"])
        application_count = len(lab.applications())
    print(f"REST API: {node_count} nodes, {application_count} applications")
    print(f"{outcome.late_call_count:,} of {outcome.sent_call_count:,} calls and heartbeats were late")
    has_all = (node_count, application_count) == (len(session.nodes), len(session.applications))
    return has_all and not report.exit_code, outcome


def measure_scale(_: argparse.Namespace) -> bool:
    is_correct, outcome = replay_once(build_large_cluster())
    # The report does not count a call as late while it waits for the target's previous response or grant.
    delayed_count = sum(
        result.send_delay <= LATE_THRESHOLD < result.send_delay + result.target_delay
        for result in iter_attempt_results(outcome.applications)
    )
    print(f"{delayed_count:,} more AM calls were late because they waited for the target")
    late_fraction = (outcome.late_call_count + delayed_count) / outcome.sent_call_count
    memory_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{1 - late_fraction:.2%} on time, {memory_mib:.0f} MiB, {time.process_time():.0f} s of CPU")
    return is_correct and late_fraction <= MAX_LATE_FRACTION and memory_mib < MAX_MEMORY_MIB


def measure_load(arguments: argparse.Namespace) -> bool:
    session = extract_cluster(read(arguments.capture))
    correct_count = sum(replay_once(session)[0] for _ in range(arguments.runs))
    print(f"{correct_count} of {arguments.runs} runs were correct")
    return bool(correct_count == arguments.runs)


def measure_minimize(arguments: argparse.Namespace) -> bool:
    with tempfile.TemporaryDirectory() as directory:
        input_path, output_path = Path(directory, "load.jsonl"), Path(directory, "small.jsonl")
        input_path.write_bytes(file_format.dumps(add_incident(extract_cluster(read(arguments.capture)))))
        options = ["--target", TARGET, "--until", "AM resource limit", "-o", str(output_path)]
        start_time = time.monotonic()
        subprocess.run([*COMMAND, "minimize", input_path, *options], check=True)
        seconds, session = time.monotonic() - start_time, file_format.load(output_path)
    print(f"{len(session.applications)} applications and {len(session.nodes)} nodes in {seconds:.0f} s")
    return max(len(session.applications), len(session.nodes)) <= 2 and seconds <= MAX_MINIMIZE_SECONDS


def measure_peak_memory(*arguments: object) -> float:
    """Run the command, which must exit 0, and return its peak memory in MiB, without the JVM's."""
    start_time = time.monotonic()
    command = [sys.executable, "-c", MEASURED_PROGRAM, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stdout + result.stderr)
    peak_mib = int(re.findall(r"VmHWM:\s*(\d+)", result.stderr)[-1]) / 1024
    print(f"{arguments[0]:<8}{peak_mib:.0f} MiB in {time.monotonic() - start_time:.0f} s", flush=True)
    return peak_mib


def measure_memory(_: argparse.Namespace) -> bool:
    extract_peaks, replay_peaks = {}, {}
    with tempfile.TemporaryDirectory() as directory:
        capture, cluster_file = Path(directory, "rm.pcap"), Path(directory, "rm.jsonl")
        for minutes in (1, FULL_BUFFER_MINUTES, 60):
            write_steady_capture(capture, 60 * minutes)
            print(f"A capture of {minutes} min, {capture.stat().st_size / 1e6:.0f} MB", flush=True)
            extract_peaks[minutes] = measure_peak_memory("extract", capture, "--cluster", "-o", cluster_file)
            if minutes != FULL_BUFFER_MINUTES:
                options = ("--target", TARGET, "--speed", MEMORY_SPEED)
                replay_peaks[minutes] = measure_peak_memory("replay", cluster_file, *options)
    ratios = (extract_peaks[60] / extract_peaks[FULL_BUFFER_MINUTES], replay_peaks[60] / replay_peaks[1])
    return max(ratios) <= MAX_MEMORY_RATIO


def main() -> None:
    workloads = {
        "scale": measure_scale,
        "load": measure_load,
        "minimize": measure_minimize,
        "memory": measure_memory,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workload", choices=workloads)
    parser.add_argument("--capture", type=Path, default=LOAD_CAPTURE, help="of `load` and `minimize`")
    parser.add_argument("--runs", type=int, default=3, help="of `load`")
    arguments = parser.parse_args()
    has_passed = workloads[arguments.workload](arguments)
    print(describe_machine())
    sys.exit(not has_passed)


if __name__ == "__main__":
    main()
