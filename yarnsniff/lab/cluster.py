"""A YARN cluster's public operations: start, addresses, jobs, restart and failover."""

import json
import shutil
import subprocess
import urllib.request
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from yarnsniff.lab import class_archives, spark
from yarnsniff.lab.configuration import NM_PORTS, RM_PORTS
from yarnsniff.lab.daemons import DaemonSupervisor
from yarnsniff.lab.errors import LabError
from yarnsniff.lab.network import GATEWAY_HOST, LOCAL_HOST
from yarnsniff.lab.polling import TIMEOUT, wait_for
from yarnsniff.lab.releases import (
    EXAMPLES_MODULE,
    SHELL_MODULE,
    fetch_module_jar,
    find_examples_release,
    is_legacy,
)
from yarnsniff.lab.specification import Properties

YARN_PACKAGE = "org.apache.hadoop.yarn"
FINAL_STATES = ("FINISHED", "FAILED", "KILLED")


class Cluster(DaemonSupervisor):
    """A temporary YARN cluster. Use it in a `with` block, or call `start` and `stop`."""

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self, *, detached: bool = False) -> Self:
        """Start the cluster, and return once every node can run containers.

        A `detached` cluster keeps running after this process exits.
        """
        try:
            self.create(detached=detached)
            self.start_daemons(self.daemons)
            class_lists = [self._get_class_list_path(host) for host in self.daemons]
            if self.nodes and all(map(Path.exists, class_lists)):
                class_archives.save_class_list(self.release, class_lists)
        except BaseException:
            self.stop()
            raise
        return self

    def start_daemons(self, hosts: Sequence[str]) -> None:
        """Start the daemons on `hosts`, and wait until the scheduler has added their nodes."""
        for host in hosts:
            self.launch(host)
        if "rm1" in hosts:
            for host in self.resource_managers:
                self._wait_until_ready(host)
            self.run_rmadmin("-transitionToActive", "rm1")
        for host in hosts:
            self._wait_until_ready(host)
            if host in self.node_managers and self.scheduler != "fifo":  # FIFO does not log this line
                self.wait_for_log(self.active_rm_host, f"Added node {self.get_hostname(host)}:")

    def _wait_until_ready(self, host: str) -> None:
        if host in self.node_managers:
            self.wait_for_log(host, "Registered with ResourceManager")
        else:  # a standby serves only its admin port
            for service in ["admin"] if self.ha else ["admin", "client", "scheduler"]:
                self.wait_for_log(host, f"listener on {RM_PORTS[service]}: starting")

    def restart(self, host: str, properties: Properties | None = None) -> None:
        """Kill the daemon on `host` if it is running, and start it with additional `properties`."""
        self.kill(host)
        self.launch(host, properties)
        self._wait_until_ready(host)

    @property
    def active_rm_host(self) -> str:
        """The host of the active ResourceManager: "rm", "rm1" or "rm2"."""
        if not self.ha:
            return "rm"
        return wait_for(
            lambda: next(filter(self._is_active, self.resource_managers), None), "an active ResourceManager"
        )

    def _is_active(self, host: str) -> bool:
        log = self.log(host)
        return log.rfind("Transitioned to active") > log.rfind("Transitioned to standby") and self.is_alive(
            host
        )

    def failover(self, *, kill: bool = False) -> str:
        """Make the standby ResourceManager active, and return its host.

        The active one transitions to standby first, or with `kill` receives SIGKILL.
        """
        active_host = self.active_rm_host
        (standby_host,) = set(self.resource_managers) - {active_host}
        if kill:
            self.kill(active_host)
        else:
            self.run_rmadmin("-transitionToStandby", active_host)
        self.run_rmadmin("-transitionToActive", "--forceactive", standby_host)
        return standby_host

    def address(self, service: str = "client", host: str | None = None) -> str:
        """Return IP:PORT of `service` on `host`, by default on the active ResourceManager."""
        host = host or self.active_rm_host
        return f"{self.ip(host)}:{(NM_PORTS if host in self.node_managers else RM_PORTS)[service]}"

    @property
    def rm(self) -> str:
        """The client address of the active ResourceManager: the value for `--target`."""
        return self.address()

    @property
    def rms(self) -> list[str]:
        """The client addresses of all ResourceManagers."""
        return [self.address("client", host) for host in self.resource_managers]

    @property
    def interface(self) -> str:
        """The network interface that carries the cluster's traffic."""
        return self.net.interface

    def rest(self, path: str) -> Any:
        """Return the JSON of the ResourceManager's REST resource /ws/v1/cluster/`path`."""
        url = f"http://{self.address('web')}/ws/v1/cluster/{path}"
        request = urllib.request.Request(url, headers={"Accept": "application/json"})
        direct_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct_opener.open(request, timeout=TIMEOUT) as response:
            return json.load(response)

    def applications(self) -> dict[str, dict[str, Any]]:
        """Return each application by id, with `state`, `finalStatus`, `user`, `name` and more."""
        return {app["id"]: app for app in (self.rest("apps")["apps"] or {}).get("app", [])}

    def running_applications(self) -> list[str]:
        """Return the ids of the applications that are not in a final state."""
        return sorted(app["id"] for app in self.applications().values() if app["state"] not in FINAL_STATES)

    def start_java(
        self,
        *arguments: object,
        classpath: Iterable[Path] = (),
        release: str | None = None,
        user: str = "alice",
        host: str = GATEWAY_HOST,
        **options: Any,
    ) -> subprocess.Popen[Any]:
        """Start `java [OPTION...] CLASS [ARG...]` as a client, with the jars of `release` if given."""
        command = self.build_java_command(*arguments, classpath=classpath, release=release)
        return self.start_process(
            command, host=host, env=self._log_in(user) | options.pop("env", {}), **options
        )

    def _log_in(self, user: str) -> dict[str, str]:
        """Return the environment variables that make a client run as `user`."""
        return {"KRB5CCNAME": self.kinit(user)} if self.kerberos else {"HADOOP_USER_NAME": user}

    def run_java(
        self, *arguments: object, check: bool = True, **options: Any
    ) -> subprocess.CompletedProcess[str]:
        """Run a client as `start_java` does and wait for it. Hadoop's log is in the result's `stderr`."""
        pipe = subprocess.PIPE
        child = self.start_java(*arguments, stdout=pipe, stderr=pipe, encoding="utf-8", **options)
        stdout, stderr = child.communicate(timeout=TIMEOUT)
        if check and child.returncode:
            raise LabError(f"{arguments[0]} exited with status {child.returncode}", stdout + stderr)
        return subprocess.CompletedProcess(child.args, child.returncode, stdout, stderr)

    def shell(self, *arguments: object, **options: Any) -> subprocess.CompletedProcess[str]:
        """Run DistributedShell, e.g. `shell("-shell_command", "true", "-num_containers", 2)`."""
        return self.run_java(*self._build_shell_arguments(arguments), **options)

    def start_shell(self, *arguments: object, **options: Any) -> subprocess.Popen[Any]:
        """Start DistributedShell without waiting for it."""
        return self.start_java(*self._build_shell_arguments(arguments), **options)

    def _build_shell_arguments(self, arguments: Iterable[object]) -> list[object]:
        main_class = f"{YARN_PACKAGE}.applications.distributedshell.Client"
        defaults = ["-master_memory", 1024, "-container_memory", 128]  # an earlier value takes precedence
        return [main_class, "-jar", fetch_module_jar(self.release, SHELL_MODULE), *arguments, *defaults]

    def run_mapreduce(self, *arguments: object, **options: Any) -> subprocess.CompletedProcess[str]:
        """Run one of Hadoop's examples, e.g. `run_mapreduce("pi", 2, 10)`."""
        if not self.shuffle or is_legacy(self.release):
            raise LabError("MapReduce needs a cluster of 2.2 or later with the shuffle service")
        jar = fetch_module_jar(find_examples_release(self.release), EXAMPLES_MODULE)
        # On file://, the staging directory gets the wrong owner, and the next job rejects it.
        shutil.rmtree(self.directory / "staging" / options.get("user", "alice"), ignore_errors=True)
        return self.run_java(
            "org.apache.hadoop.examples.ExampleDriver", *arguments, classpath=[jar], **options
        )

    def start_spark(self, *arguments: object, user: str = "alice", **options: Any) -> subprocess.Popen[Any]:
        """Start `spark-submit ARGUMENTS` of the installed pyspark package, by default in cluster mode."""
        environment = spark.install_client(self.directory) | self._log_in(user) | options.pop("env", {})
        command = [Path(environment["SPARK_HOME"], "bin/spark-submit"), *arguments]
        return self.start_process(command, env=environment, **options)

    def run_rmadmin(self, *arguments: object) -> subprocess.CompletedProcess[str]:
        """Run `yarn rmadmin ARGUMENTS`."""
        return self.run_java(f"{YARN_PACKAGE}.client.cli.RMAdminCLI", *arguments)

    @contextmanager
    def capture(self, path: Path, *, host: str = LOCAL_HOST, bpf_filter: str = "tcp") -> Iterator[Path]:
        """Record the cluster's traffic to the pcap file `path`. Needs root.

        On the bridge network, a localizer's traffic is visible only on its own `host`.
        """
        interface = self.interface if host == LOCAL_HOST or self.network == "loopback" else "any"
        command = [
            *("tcpdump", "-U", "--immediate-mode", "-B", 32768, "-i", interface, "-w", "-"),
            *("-Z", "yarn" if interface == "any" else "root"),
            f"net {self.net.prefix}.0/24 and ({bpf_filter})",
        ]
        with path.open("wb") as file:
            child = self.start_process(command, host=host, stdout=file, stderr=subprocess.PIPE, text=True)
        assert child.stderr
        output = ""
        while "listening on" not in output:
            if not (line := child.stderr.readline()):
                raise LabError("tcpdump did not start", output)
            output += line
        try:
            yield path
        finally:
            child.terminate()
            child.communicate()
