"""The temporary cluster of a `lab:RELEASE` target, which is restarted when a run has damaged it."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

from yarnsniff.lab import Cluster
from yarnsniff.lab.releases import parse_version

_POLL_INTERVAL = 0.05


class LabRequirements(NamedTuple):
    """How a cluster must differ from the default lab."""

    properties: Mapping[str, object] = {}
    labels: tuple[str, ...] = ()
    node_labels: tuple[str, ...] = ("",)  # one for each node; empty for a node without one

    def describe(self) -> str:
        """Return the differences as text, which is empty if there are none."""
        nodes = [f"{len(self.node_labels)} nodes"] if len(self.node_labels) > 1 else []
        return ", ".join([*nodes, *(f"{name}={value}" for name, value in self.properties.items())])


class LabCluster:
    """A cluster of `hadoop_release`, which runs from the first `acquire` to the last `release`.

    The `requirements` apply from its next start, and `properties` override them.
    """

    def __init__(self, hadoop_release: str, properties: Mapping[str, object]) -> None:
        parse_version(hadoop_release)
        self.hadoop_release, self.properties = hadoop_release, dict(properties)
        self.on_progress: Callable[[str], None] = lambda _: None  # receives one line before each slow step
        self.has_leak = False  # set after a run whose resources would be missing in later runs
        self.requirements = LabRequirements()
        self._cluster = Cluster(hadoop_release)
        self._reference_count = self._active_run_count = 0
        self._is_restarting = False

    @property
    def is_running(self) -> bool:
        return self._reference_count > 0

    def acquire(self) -> None:
        """Download and start the cluster unless it is running. Raise LabError if that fails."""
        if not self._reference_count:
            self.on_progress(f"Starting Hadoop {self.hadoop_release} on loopback; the first use downloads it")
            self._start_cluster()
            self.has_leak = False
        self._reference_count += 1

    def release(self) -> None:
        """Undo one `acquire`. The last call removes the cluster."""
        self._reference_count -= 1
        if not self._reference_count:
            self._cluster.stop()

    @asynccontextmanager
    async def open_run(self) -> AsyncIterator[Path]:
        """Yield the configuration directory of the running cluster, after restarting it if it is damaged.

        A restart waits for the concurrent runs to end.
        """
        while self._is_restarting or (self._active_run_count and self._is_damaged()):
            await asyncio.sleep(_POLL_INTERVAL)
        if not self._active_run_count and self._is_damaged():
            self._is_restarting = True
            try:
                await asyncio.to_thread(self._restart_daemons)
            finally:
                self._is_restarting = False
        self._active_run_count += 1
        try:
            yield self._cluster.conf_dir
        finally:
            self._active_run_count -= 1

    def _start_cluster(self) -> None:
        properties, labels, node_labels = self.requirements
        if description := self.requirements.describe():
            self.on_progress(f"Configured for the recording: {description}")
        self._cluster = cluster = Cluster(
            self.hadoop_release, nodes=len(node_labels), properties={**properties, **self.properties}
        ).start()
        try:
            if labels:
                cluster.run_rmadmin("-addToClusterNodeLabels", ",".join(labels))
            assignments = zip(map(cluster.get_hostname, cluster.node_managers), node_labels, strict=True)
            if argument := " ".join(f"{host}={label}" for host, label in assignments if label):
                cluster.run_rmadmin("-replaceLabelsOnNode", argument)
        except BaseException:
            cluster.stop()
            raise

    def _is_damaged(self) -> bool:
        return self.has_leak or not all(map(self._is_serving, self._cluster.daemons))

    def _is_serving(self, host: str) -> bool:
        """Return True if the RPC port of `host` is open. A failed daemon may close it and never exit."""
        service = "containers" if host in self._cluster.node_managers else "client"
        ip, _, port = self._cluster.address(service, host).partition(":")
        with socket.socket() as connection:
            return connection.connect_ex((ip, int(port))) == 0

    def _restart_daemons(self) -> None:
        cause = "leaked resources" if self.has_leak else "stopped a daemon"
        self.on_progress(f"Restarting Hadoop {self.hadoop_release}, because a run {cause}")
        for host in self._cluster.daemons:
            self._cluster.kill(host)
        self._cluster.start_daemons(self._cluster.daemons)
        self.has_leak = False
