"""Remove a cluster, also after the process that started it was killed."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from yarnsniff.lab.network import NETWORKS, Network
from yarnsniff.lab.processes import kill_cluster_processes

WATCHDOG_SCRIPT = "import sys, yarnsniff.lab.cleanup as cleanup; cleanup.run_watchdog_cleanup(*sys.argv[1:])"


def remove_cluster(directory: Path, network: Network) -> None:
    """Kill the cluster's processes, then delete its network and `directory`."""
    kill_cluster_processes(directory)
    network.delete()
    # A NodeManager makes localized directories read-only, and only root can empty those.
    for parent, subdirectories, _ in directory.walk():
        for name in subdirectories:
            (parent / name).chmod(0o700)
    if directory.exists():
        shutil.rmtree(directory)


def run_watchdog_cleanup(directory: str, network_type: str, prefix: str) -> None:
    """Call `remove_cluster` with the watchdog's command-line arguments."""
    remove_cluster(Path(directory), NETWORKS[network_type](prefix, Path(directory)))


class Watchdog:
    """A shell that removes the cluster when its stdin closes, as it does however this process exits."""

    def __init__(self, directory: Path, network_type: str, prefix: str) -> None:
        cleanup_command = [sys.executable, "-P", "-c", WATCHDOG_SCRIPT, str(directory), network_type, prefix]
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", 'read -r cancelled || exec "$@"', "-", *cleanup_command],
            env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def cancel(self) -> None:
        """Make the watchdog exit without removing anything."""
        self._process.communicate(b"cancelled\n")
