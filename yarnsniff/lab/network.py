"""A cluster's network. Each host has its own IP address, so all use Hadoop's default ports."""

import os
import secrets
import socket
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from yarnsniff.lab.commands import run_command
from yarnsniff.lab.errors import LabError

DOMAIN = "lab.example"
MAX_NODE_COUNT = 9
LOCAL_HOST = "here"  # the process that started the cluster
GATEWAY_HOST = "gw"  # where clients run
# The last octet of each host's address.
HOST_OCTETS = {LOCAL_HOST: 1, GATEWAY_HOST: 5, "rm": 10, "rm1": 11, "rm2": 12} | {
    f"nm{number}": 20 + number for number in range(1, MAX_NODE_COUNT + 1)
}
MAX_PROBE_COUNT = 20


@dataclass
class Network:
    """A /24 of 127.0.0.0/8, which Linux routes locally with no configuration and no root."""

    prefix: str
    directory: Path

    @property
    def interface(self) -> str:
        return "lo"

    @classmethod
    def allocate(cls, directory: Path) -> Self:
        """Return a network with a random unused prefix."""
        for _ in range(MAX_PROBE_COUNT):
            network = cls(f"127.{1 + secrets.randbelow(254)}.{secrets.randbelow(256)}", directory)
            with socket.socket() as probe, suppress(OSError):
                probe.bind((network.get_ip("nm1"), 8040))
                return network
        raise LabError("cannot bind port 8040 on any loopback address: stop the program that listens on it")

    def get_ip(self, host: str) -> str:
        return f"{self.prefix}.{HOST_OCTETS[host]}"

    def create(self, hosts: Iterable[str]) -> None:
        """Create the interfaces of `hosts`. Loopback needs none."""

    def enter(self, host: str) -> list[str]:
        """Return the command prefix that runs a program on `host`."""
        return []

    def delete(self) -> None:
        """Delete all that `allocate` and `create` created."""


class BridgeNetwork(Network):
    """One network namespace per host, on a bridge in the caller's namespace, with no external route."""

    # With offloads, a capture shows 64 KiB packets with wrong checksums, unlike a physical network.
    NO_OFFLOADS = ("tso", "off", "gso", "off", "gro", "off", "tx", "off")
    # The host name and account names appear on the wire, so each host gets its own.
    SET_IDENTITY_SCRIPT = (
        'hostname "$1"; for f in passwd group nsswitch.conf hosts; '
        'do mount --bind "$2/$f" /etc/$f; done; shift 2; exec "$@"'
    )

    @property
    def interface(self) -> str:
        return "ylab" + self.prefix.removeprefix("198.").replace(".", "-")

    @classmethod
    def allocate(cls, directory: Path) -> Self:
        if os.getuid():
            raise LabError("the bridge network needs root; the loopback network does not")
        routes = run_command(["ip", "route"])
        # 198.18.0.0/15 is reserved for test networks (RFC 2544).
        prefixes = [f"198.{second}.{third}" for second in (18, 19) for third in range(256)]
        network = cls(
            secrets.choice([prefix for prefix in prefixes if f"{prefix}." not in routes]), directory
        )
        _run_ip(f"link add name {network.interface} type bridge")
        return network

    def create(self, hosts: Iterable[str]) -> None:
        bridge = self.interface
        _run_ip(f"link set dev {bridge} addrgenmode none", f"link set dev {bridge} up")
        _run_ip(f"addr add {self.get_ip(LOCAL_HOST)}/24 dev {bridge}")
        run_command(["ethtool", "-K", bridge, *self.NO_OFFLOADS])
        for host in hosts:
            self._add_host(host)
        etc = self.directory / "etc"
        (etc / "passwd").write_text(f"yarn:x:0:0::{self.directory}:/bin/bash\nalice:x:1001:0::/:/bin/bash\n")
        (etc / "group").write_text("hadoop:x:0:\n")
        (etc / "nsswitch.conf").write_text("hosts: files\npasswd: files\ngroup: files\n")

    def _add_host(self, host: str) -> None:
        namespace = self._get_namespace(host)  # also the name of its port on the bridge
        _run_ip(
            f"netns add {namespace}",
            f"link add name {namespace} type veth peer name eth0 netns {namespace}",
            f"link set dev {namespace} master {self.interface} up",
        )
        _run_ip(
            f"addr add {self.get_ip(host)}/24 dev eth0",
            "link set dev eth0 up",
            "link set dev lo up",
            options=["-n", namespace],
        )
        run_command(["ethtool", "-K", namespace, *self.NO_OFFLOADS])
        run_command(["ip", "netns", "exec", namespace, "ethtool", "-K", "eth0", *self.NO_OFFLOADS])

    def _get_namespace(self, host: str) -> str:
        return f"{self.interface}-{host}"

    def enter(self, host: str) -> list[str]:
        return [
            *("ip", "netns", "exec", self._get_namespace(host), "unshare", "--uts", "--mount"),
            *("sh", "-ec", self.SET_IDENTITY_SCRIPT, "-", f"{host}.{DOMAIN}", str(self.directory / "etc")),
        ]

    def delete(self) -> None:
        for name in [*map(self._get_namespace, HOST_OCTETS), self.interface]:
            if Path("/sys/class/net", name).exists():
                _run_ip(f"link del {name}")
            if Path("/run/netns", name).exists():
                _run_ip(f"netns del {name}")


def _run_ip(*commands: str, options: Iterable[str] = ()) -> None:
    run_command(["ip", *options, "-batch", "-"], input="\n".join(commands) + "\n")


NETWORKS: dict[str, type[Network]] = {"loopback": Network, "bridge": BridgeNetwork}
