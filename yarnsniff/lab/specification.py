"""A cluster's options, and the host names, addresses and paths that follow from them."""

import secrets
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from yarnsniff.lab.errors import LabError
from yarnsniff.lab.network import DOMAIN, MAX_NODE_COUNT, Network
from yarnsniff.lab.releases import is_legacy

type Properties = dict[str, object]


def _generate_directory_path() -> Path:
    return Path(tempfile.gettempdir(), f"yarn-lab-{secrets.token_hex(4)}")


@dataclass
class ClusterSpecification:
    """The arguments of `Cluster`. A host is "rm", "rm1", "rm2", "nm1" to "nm9", "gw" or "here"."""

    release: str = "3.4.2"
    nodes: int = 1
    scheduler: str = ""  # capacity, fair or fifo; by default capacity, and fifo before 2.1
    kerberos: str | None = None  # authentication, integrity or privacy
    ha: bool = False
    network: str = "loopback"  # or bridge
    hostnames: bool = False  # advertise nm1.lab.example, which only the cluster's JVMs resolve
    shuffle: bool = False  # the service that MapReduce needs
    heartbeat_ms: int = 200
    properties: Properties = field(default_factory=dict)  # override the lab's own
    java_options: list[str] = field(default_factory=list)  # for the daemons, before their main class
    java_classpath: list[Path] = field(default_factory=list)  # for the daemons, after Hadoop's jars
    directory: Path = field(default_factory=_generate_directory_path, repr=False)

    def __post_init__(self) -> None:
        if not 0 <= self.nodes <= MAX_NODE_COUNT:
            raise LabError(f"nodes must be between 0 and {MAX_NODE_COUNT}, got {self.nodes}")
        default_scheduler = "fifo" if is_legacy(self.release) else "capacity"
        self.scheduler = self.scheduler or default_scheduler
        self.directory = Path(self.directory).absolute()
        self.resource_managers = ["rm1", "rm2"] if self.ha else ["rm"]
        self.node_managers = [f"nm{number}" for number in range(1, self.nodes + 1)]
        self.daemons = self.resource_managers + self.node_managers
        self._net: Network | None = None

    @property
    def net(self) -> Network:
        """The allocated network of a running cluster."""
        if not self._net:
            raise LabError("the cluster is not running")
        return self._net

    @property
    def conf_dir(self) -> Path:
        """The clients' configuration directory: the value for `--conf`."""
        return self.directory / "conf"

    @property
    def env(self) -> dict[str, str]:
        """The Kerberos environment variables that give a client alice's ticket; empty without Kerberos."""
        krb5 = self.directory / "krb5"
        variables = {"KRB5_CONFIG": f"{krb5}/krb5.conf", "KRB5CCNAME": f"FILE:{krb5}/alice.ccache"}
        return variables if self.kerberos else {}

    def ip(self, host: str) -> str:
        """Return the IP address of `host`."""
        return self.net.get_ip(host)

    def get_hostname(self, host: str) -> str:
        """Return the name that `host` advertises: its IP address unless `hostnames` is set."""
        return f"{host}.{DOMAIN}" if self.hostnames else self.ip(host)

    def get_keytab(self, name: str) -> Path:
        """Return the keytab of "yarn" (every daemon), "alice" or "bob"."""
        return self.directory / "krb5" / f"{name}.keytab"

    def log_path(self, host: str) -> Path:
        """Return the file that receives the stdout and stderr of the daemon on `host`."""
        return self.directory / "log" / f"{host}.log"
