"""Create and remove a cluster's directory and network, and supervise its processes."""

import json
import os
import re
import socket
import subprocess
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from yarnsniff.lab import class_archives, configuration, jvm, kerberos, processes
from yarnsniff.lab.cleanup import Watchdog, remove_cluster
from yarnsniff.lab.commands import run_command
from yarnsniff.lab.errors import LabError
from yarnsniff.lab.network import DOMAIN, GATEWAY_HOST, HOST_OCTETS, LOCAL_HOST, NETWORKS
from yarnsniff.lab.polling import wait_for
from yarnsniff.lab.releases import fetch_module_jar
from yarnsniff.lab.specification import ClusterSpecification, Properties

RM_CLASS = "org.apache.hadoop.yarn.server.resourcemanager.ResourceManager"
NM_CLASS = "org.apache.hadoop.yarn.server.nodemanager.NodeManager"
SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
STATE_FILE = "cluster.json"
JAVA_EXCEPTION = re.compile(
    r"^(?:Caused by: |Exception in thread \S+ )?([\w.$]+(?:Exception|Error)\b.*)", re.M
)


class DaemonSupervisor(ClusterSpecification):
    """Starts, observes and kills the processes of one cluster."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._watchdog: Watchdog | None = None
        self._children: dict[int, subprocess.Popen[Any]] = {}

    @classmethod
    def attach(cls, directory: Path) -> Self:
        """Return the running cluster that another process started in `directory`."""
        state = json.loads((directory / STATE_FILE).read_text())
        prefix = state.pop("prefix")
        cluster = cls(**state | {"directory": directory})
        cluster._net = NETWORKS[cluster.network](prefix, cluster.directory)
        return cluster

    def create(self, *, detached: bool = False) -> None:
        """Create the directory, network, Kerberos realm and configuration, but start no Hadoop daemon.

        Unless `detached`, a watchdog removes the cluster when this process exits.
        """
        jvm.get_home()  # report a missing JDK before a long download
        fetch_module_jar(self.release, "yarn-server-resourcemanager")
        class_archives.build_archive(self.release)
        if self.directory.exists() and any(self.directory.iterdir()):  # `stop` would delete its files
            raise LabError(f"directory {self.directory} is not empty")
        self._net = NETWORKS[self.network].allocate(self.directory)
        if not detached:
            self._watchdog = Watchdog(self.directory, self.network, self.net.prefix)
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name in ("bin", "etc", "krb5", "log", "run", "scratch"):
            (self.directory / name).mkdir()
        state = asdict(self) | {"prefix": self.net.prefix}
        (self.directory / STATE_FILE).write_text(json.dumps(state, default=str))
        processes.install_safe_kill(self.directory / "bin")
        self._write_hosts_files()
        self.net.create([GATEWAY_HOST, *self.daemons])
        properties = configuration.build_common_properties(self) | self.properties
        configuration.write_configuration(self.conf_dir, properties)
        if self.kerberos:
            self._start_kdc()

    def stop(self) -> None:
        """Kill every daemon and container, and delete the network and the directory, logs included."""
        if not self._net:
            return
        remove_cluster(self.directory, self._net)
        self._net = None
        while self._children:
            self._children.popitem()[1].wait()
        if self._watchdog:
            self._watchdog.cancel()

    def _write_hosts_files(self) -> None:
        """Write the JVMs' only name service. On each host, this machine's name resolves to that host."""

        def format_hosts(current_host: str | None) -> str:
            lines = ["127.0.0.1 localhost"]
            for host in HOST_OCTETS:
                aliases = [socket.gethostname()] if host == current_host else []
                lines.append(" ".join([self.ip(host), self.get_hostname(host), f"{host}.{DOMAIN}", *aliases]))
            return "\n".join(lines) + "\n"

        (self.directory / "etc/hosts").write_text(format_hosts(None))
        for host in HOST_OCTETS:
            (self.directory / f"etc/hosts.{host}").write_text(format_hosts(host))

    def _build_environment(self, host: str = LOCAL_HOST) -> dict[str, str]:
        """Return the environment on `host`. It inherits nothing, because it can appear on the wire."""
        options = [
            *jvm.OPTIONS,
            f"-Djdk.net.hosts.file={self.directory}/etc/hosts.{host}",
            f"-Djava.io.tmpdir={self.directory}/scratch",
        ]
        if self.kerberos:
            options.append(f"-Djava.security.krb5.conf={self.env['KRB5_CONFIG']}")
        return self.env | {
            "PATH": f"{self.directory}/bin:{SYSTEM_PATH}",
            "LANG": "C.UTF-8",
            "JAVA_HOME": str(jvm.get_home()),
            "JAVA_TOOL_OPTIONS": " ".join(options),
            "HADOOP_HOME": str(self.directory),
            "KRB5_KDC_PROFILE": f"{self.directory}/krb5/krb5.conf",
            processes.CLUSTER_VARIABLE: str(self.directory),
        }

    def start_process(
        self,
        command: Iterable[object],
        *,
        host: str = GATEWAY_HOST,
        env: dict[str, str] | None = None,
        **options: Any,
    ) -> subprocess.Popen[Any]:
        """Start `command` on `host`, with Popen's `options`. `stop` kills it if it is still running."""
        prefix = [] if host == LOCAL_HOST else self.net.enter(host)
        options = {"cwd": self.directory / "scratch", "stdin": subprocess.DEVNULL, **options}
        environment = self._build_environment(host) | (env or {})
        child = subprocess.Popen([*prefix, *map(str, command)], env=environment, **options)
        self._children[child.pid] = child
        return child

    def build_java_command(
        self,
        *arguments: object,
        classpath: Iterable[Path] = (),
        conf_dir: Path | None = None,
        release: str | None = None,
    ) -> list[object]:
        """Return `java ARGUMENTS` with the release's jars and the cluster's configuration."""
        conf_dir, release = conf_dir or self.conf_dir, release or self.release
        return [
            jvm.get_home() / "bin/java",
            "-Xmx512m",
            *class_archives.get_archive_options(release),
            f"-Duser.home={self.directory}/scratch",
            f"-Dlog4j.configuration=file:{conf_dir}/log4j.properties",
            "-cp",
            os.pathsep.join([jvm.build_classpath(release), *map(str, (conf_dir, *classpath))]),
            *arguments,
        ]

    def launch(self, host: str, properties: Properties | None = None) -> None:
        """Start the daemon on `host` with additional `properties`, without waiting for it."""
        conf_dir = self.directory / host / "conf"
        defaults = configuration.build_common_properties(self) | configuration.build_daemon_properties(
            self, host
        )
        configuration.write_configuration(conf_dir, defaults | self.properties | (properties or {}))
        options = list(jvm.DAEMON_OPTIONS)
        if not class_archives.get_archive_options(self.release):
            options.append(f"-XX:DumpLoadedClassList={self._get_class_list_path(host)}")
        main_class = RM_CLASS if host in self.resource_managers else NM_CLASS
        command = self.build_java_command(
            *options, *self.java_options, main_class, classpath=self.java_classpath, conf_dir=conf_dir
        )
        self._start_daemon_process(host, command, host)

    def _get_class_list_path(self, host: str) -> Path:
        return self.directory / "run" / f"{host}.classes"

    def _start_daemon_process(self, name: str, command: Iterable[object], host: str) -> None:
        log_path = self.log_path(name)
        if log_path.exists():
            log_path.replace(log_path.with_suffix(".previous.log"))
        with log_path.open("w") as log:
            child = self.start_process(command, host=host, stdout=log, stderr=log, start_new_session=True)
        (self.directory / "run" / name).write_text(str(child.pid))

    def _start_kdc(self) -> None:
        hostnames = map(self.get_hostname, self.daemons)
        kerberos.create_realm(
            self.directory / "krb5", self.ip(LOCAL_HOST), hostnames, self._build_environment()
        )
        self._start_daemon_process("kdc", ["krb5kdc", "-n"], LOCAL_HOST)
        self.wait_for_log("kdc", "starting")
        self.kinit("alice")

    def kinit(self, user: str, *options: str) -> str:
        """Obtain a ticket in the credential cache of `user`, and return the value for KRB5CCNAME."""
        ccache = f"FILE:{self.directory}/krb5/{user}.ccache"
        command = ["kinit", *options, "-c", ccache, "-kt", self.get_keytab(user), user]
        run_command(command, env=self._build_environment())
        return ccache

    def get_pid(self, host: str) -> int:
        """Return the process id of the daemon last started on `host`."""
        return int((self.directory / "run" / host).read_text())

    def is_alive(self, host: str) -> bool:
        """Return True if the daemon on `host` is running."""
        pid = self.get_pid(host)
        if child := self._children.get(pid):
            return child.poll() is None
        return pid in processes.find_cluster_pids(self.directory)

    def get_exit_status(self, host: str) -> int | None:
        """Return the exit status of the daemon on `host` (-N for signal N), or None while it runs."""
        if child := self._children.get(self.get_pid(host)):
            return child.poll()
        if self.is_alive(host):
            return None
        raise LabError(f"the exit status of {host} is unknown, because another process started it")

    def find_exited_daemons(self) -> dict[str, int]:
        """Return the exit status of each ResourceManager and NodeManager that has exited, by host."""
        return {host: status for host in self.daemons if (status := self.get_exit_status(host)) is not None}

    def kill(self, host: str) -> None:
        """Send SIGKILL to the daemon on `host`. A NodeManager's containers survive, as on a real node."""
        if self.is_alive(host):
            processes.kill_processes([self.get_pid(host)])

    def log(self, host: str) -> str:
        """Return what the daemon on `host` has logged since it last started."""
        return self.log_path(host).read_text(errors="replace")

    def wait_for_log(self, host: str, text: str) -> str:
        """Return the first log line of `host` that contains `text`. Raise LabError if the daemon exits."""

        def find_line() -> str | None:
            was_running = processes.is_running(self.get_pid(host))
            log = self.log(host)
            if text in log:
                return next(line for line in log.splitlines() if text in line)
            if was_running:
                return None
            cause = "".join(f": {exception}" for exception in JAVA_EXCEPTION.findall(log)[-1:])
            raise LabError(f"{host} of Hadoop {self.release} exited before it logged {text!r}{cause}", log)

        return wait_for(find_line, f"{text!r} in {self.log_path(host)}")
