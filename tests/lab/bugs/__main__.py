"""Record the bugs of captures/bugs/bugs.toml from Hadoop's Java client. Needs root and tcpdump.

Each scenario runs on the affected and on the fixed release. Both runs are written to NAME.log, and the
traffic of the affected one is saved to NAME.pcap.xz and extracted to NAME.jsonl.
"""

import argparse
import lzma
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.bugs import ROLES, add_selection_arguments, find_stopped_daemons, iterate_runs, select_bugs
from tests.lab.incidents.recorder import MAX_LOG_LINE_LENGTH, NO_RETRY, ScenarioCluster

SOURCES = sorted(Path(__file__).with_name("java").glob("*.java"))
CLIENT_PROPERTIES = NO_RETRY | {
    "yarn.client.nodemanager-connect.max-wait-ms": 1,
    "ipc.client.connect.max.retries": 0,
}


def record_run(run, output_directory):
    """Run the scenario of `run.bug`, and return the lines for its log file."""
    bug, cluster = run.bug, run.cluster
    cluster.client_output.clear()
    with cluster.capture(cluster.directory / f"{bug.id}.pcap") as capture:
        cluster.run_scenario(bug.scenario, CLIENT_PROPERTIES, sources=SOURCES)
        time.sleep(1)  # capture the last packets
    if run.role == "affected":
        session_path = output_directory / bug.session
        session_path.with_suffix(".pcap.xz").write_bytes(lzma.compress(capture.read_bytes()))
        options = ["--cluster"] if bug.is_cluster else []
        subprocess.run(
            [sys.executable, "-m", "yarnsniff", "extract", capture, *options, "-o", session_path], check=True
        )
    lines = [f"client: {line}" for line in cluster.client_output]
    lines += [f"{bug.daemon}: {line}" for line in run.find_log_lines()]
    lines += [f"{host} has stopped serving RPC" for host in find_stopped_daemons(cluster)]
    return [f"{cluster.release} ({run.role})", *(f"  {line[:MAX_LOG_LINE_LENGTH]}" for line in lines)]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.lab.bugs", description=__doc__)
    parser.add_argument("output_directory", type=Path, help="the directory for the recorded files")
    add_selection_arguments(parser)
    arguments = parser.parse_args()
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    logs = {}
    failure_count = 0
    for run in iterate_runs(select_bugs(arguments.ids), cluster_class=ScenarioCluster):
        lines_by_role = logs.setdefault(run.bug.id, {})
        lines_by_role[run.role] = record_run(run, arguments.output_directory)
        lines = [line for role in ROLES for line in lines_by_role.get(role, [])]
        (arguments.output_directory / run.bug.session).with_suffix(".log").write_text("\n".join(lines) + "\n")
        errors = run.check_daemons()
        failure_count += bool(errors)
        print(run.bug.id, run.cluster.release, "; ".join(errors) or "confirmed", flush=True)
    return 1 if failure_count else 0


sys.exit(main())
