"""Find and kill a cluster's processes, and prevent them from signalling any other process."""

import os
import signal
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from yarnsniff.lab.polling import wait_for

# Every process of a cluster has this environment variable, set to the cluster's directory. Containers
# leave the NodeManager's process group and outlive it, so nothing else identifies them.
CLUSTER_VARIABLE = "YARNSNIFF_LAB_CLUSTER"

# NodeManagers up to 2.7 stop a container with `kill -15 -PGID`. procps 4.0 can parse -12345 as -1,
# which signals every process of the user. This script is first on the daemons' PATH and passes
# the target to bash's builtin, after `--`.
SAFE_KILL_SCRIPT = '#!/bin/bash\nkill "$1" -- "${@: -1}"\n'


def install_safe_kill(directory: Path) -> None:
    """Write SAFE_KILL_SCRIPT to `directory` as the executable `kill`."""
    script = directory / "kill"
    script.write_text(SAFE_KILL_SCRIPT)
    script.chmod(0o755)


def find_cluster_pids(directory: Path) -> set[int]:
    """Return the processes whose CLUSTER_VARIABLE is `directory`, and their descendants."""
    variable = os.fsencode(f"{CLUSTER_VARIABLE}={directory}")
    pids, parent_pids = set(), {}
    for process_directory in Path("/proc").glob("[0-9]*"):
        pid = int(process_directory.name)
        with suppress(OSError):  # the process has exited, or belongs to another user
            state, parent_pid = _read_state_and_parent(pid)
            if state != b"Z":
                parent_pids[pid] = parent_pid
                if variable in (process_directory / "environ").read_bytes().split(b"\0"):
                    pids.add(pid)
    while children := {pid for pid, parent_pid in parent_pids.items() if parent_pid in pids} - pids:
        pids |= children
    return pids


def _read_state_and_parent(pid: int) -> tuple[bytes, int]:
    state, parent_pid = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[:2]
    return state, int(parent_pid)


def is_running(pid: int) -> bool:
    """Return True if any thread of `pid` is alive; a JVM keeps its ports until the last one exits."""
    try:
        return _read_state_and_parent(pid)[0] != b"Z" or len(os.listdir(f"/proc/{pid}/task")) > 1
    except OSError:
        return False


def kill_processes(pids: Collection[int]) -> None:
    """Send SIGKILL to `pids`, and wait until they have exited."""
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    wait_for(lambda: not any(map(is_running, pids)), f"processes {pids} to exit")


def kill_cluster_processes(directory: Path) -> None:
    """Kill every process of the cluster in `directory`, including those forked meanwhile."""
    while pids := find_cluster_pids(directory):
        kill_processes(pids)
