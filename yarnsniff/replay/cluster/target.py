"""The ResourceManager of a cluster replay: an existing one, or a lab's with no node."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from yarnsniff.lab import Cluster
from yarnsniff.replay.cluster.lab_configuration import build_lab_properties
from yarnsniff.replay.cluster.planning import ClusterPlan
from yarnsniff.replay.cluster.queue_names import needs_short_names
from yarnsniff.replay.errors import ReplayError
from yarnsniff.replay.rpc.client import RpcClient
from yarnsniff.replay.rpc.framing import FRAMING_BY_DIALECT
from yarnsniff.replay.rpc.login import SimpleLogin
from yarnsniff.replay.target import Address, Target
from yarnsniff.yarn.protocols import DefaultPort

FRAMING = FRAMING_BY_DIALECT["9"]


@dataclass(frozen=True)
class ClusterTarget:
    """A running ResourceManager. `lab` is its cluster, if the replay started it."""

    target: Target
    label: str
    timeout: float
    lab: Cluster | None = None
    needs_short_queue_names: bool = False

    @property
    def is_disposable(self) -> bool:
        return self.lab is not None

    @property
    def client_addresses(self) -> list[Address]:
        return [endpoint.client_address for endpoint in self.target.resource_managers]

    @property
    def tracker_addresses(self) -> list[Address]:
        return [
            each.tracker_address or _derive_address(each.client_address, DefaultPort.RESOURCE_TRACKER)
            for each in self.target.resource_managers
        ]

    @property
    def admin_addresses(self) -> list[Address]:
        return [
            each.admin_address or _derive_address(each.client_address, DefaultPort.ADMIN)
            for each in self.target.resource_managers
        ]

    def restart_lab(self) -> None:
        assert self.lab
        self.lab.restart("rm")
        _wait_until_active(self.lab)

    def create_client(self, addresses: Sequence[Address], user: str) -> RpcClient:
        return RpcClient(addresses, FRAMING, lambda: SimpleLogin(user), self.timeout)


def _wait_until_active(cluster: Cluster) -> None:
    """Wait until the RM serves nodes and administrators, which is later than it serves clients."""
    cluster.wait_for_log("rm", "Transitioned to active state")


def _derive_address(client_address: Address, port: DefaultPort) -> Address:
    """Return the default `port` of a ResourceManager whose client port is also the default."""
    if client_address.port != DefaultPort.CLIENT:
        raise ReplayError(
            f"{client_address} is not the default client port, so the ports for nodes and administrators are "
            "unknown; use --conf"
        )
    return Address(client_address.host, port.value)


@contextmanager
def open_cluster_target(
    target: Target, plan: ClusterPlan, scheduler_file: Path | None = None
) -> Iterator[ClusterTarget]:
    """Yield `target`. A lab target is started for `plan`, with its queues or with `scheduler_file`."""
    timeout = plan.options.timeout
    if not target.lab:
        yield ClusterTarget(target, str(target), timeout)
        return
    with tempfile.TemporaryDirectory(prefix="yarnsniff-") as directory:
        Path(directory).chmod(0o755)  # the daemon may run as another user
        properties = build_lab_properties(plan, Path(directory), scheduler_file, target.lab.properties)
        release = target.lab.hadoop_release
        target.lab.on_progress(
            f"Starting a ResourceManager {release} on loopback; the first use downloads it"
        )
        with Cluster(release, nodes=0, properties=properties) as cluster:
            _wait_until_active(cluster)
            running_target = Target.from_conf(cluster.conf_dir)
            yield ClusterTarget(
                running_target, str(target), timeout, cluster, needs_short_names(release, properties)
            )
