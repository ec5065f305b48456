"""Start each Hadoop release in the lab, one at a time, and replay a localizer session on it.

    python benchmarks/lab_releases.py [RELEASE...]    # default: the first and last of each line from 2.6

A release passes if its daemons start and stay alive, its REST API reports that version, and the replay
has the expected verdict. Prints the daemons' CPU time until ready. Exits 1 if a release fails.
"""

import os
import subprocess
import sys
from pathlib import Path

from yarnsniff.lab import Cluster, LabError
from yarnsniff.lab.releases import VERIFIED_RELEASES

CAPTURE = Path(__file__).parents[1] / "captures/incidents/localizer-fetch-failure.pcap"
# 2.7.0 has YARN-3464: it responds DIE to a successful fetch, where the recorded NodeManager responds LIVE.
DIVERGENT_RELEASES = {"2.7.0"}


def read_cpu_seconds(pid: int) -> float:
    """Return the user and system CPU time of process `pid`."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def verify_release(release: str) -> float:
    """Return the start-up CPU seconds of `release`. Raise LabError if it fails a check."""
    with Cluster(release) as cluster:
        cpu_seconds = sum(read_cpu_seconds(cluster.get_pid(host)) for host in cluster.daemons)
        command = [sys.executable, "-m", "yarnsniff", "replay", CAPTURE, "--target", cluster.rm]
        replay = subprocess.run([*command, "--speed", "max"], capture_output=True, text=True)
        if replay.returncode != (1 if release in DIVERGENT_RELEASES else 0):
            raise LabError(f"replay exited with status {replay.returncode}", replay.stdout + replay.stderr)
        if exit_statuses := cluster.find_exited_daemons():
            raise LabError(f"daemons exited: {exit_statuses}")
        version = cluster.rest("info")["clusterInfo"]["resourceManagerVersion"]
        if version != release:
            raise LabError(f"the ResourceManager reports version {version}")
        return cpu_seconds


def main() -> int:
    failure_count = 0
    for release in sys.argv[1:] or VERIFIED_RELEASES:
        try:
            print(f"{release:8} passed, start-up {verify_release(release):.1f} CPU s", flush=True)
        except (LabError, OSError) as error:
            failure_count += 1
            print(f"{release:8} FAILED: {error}", *getattr(error, "__notes__", ()), sep="\n", flush=True)
    return 1 if failure_count else 0


if __name__ == "__main__":
    sys.exit(main())
