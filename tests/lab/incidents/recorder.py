"""Run one incident on its own cluster, and save the capture and the log lines that confirm it."""

import re
import shutil
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from yarnsniff.lab import Cluster, LabError, jvm

CLIENT_RELEASE = "3.4.2"
SOURCES = sorted(Path(__file__).with_name("java").glob("*.java"))
# Makes a client report the first failure instead of retrying for 15 minutes.
NO_RETRY = {"yarn.resourcemanager.connect.max-wait.ms": 0}
MAX_LOG_LINE_LENGTH = 900
INCIDENTS = {}


class ScenarioCluster(Cluster):
    """A cluster that runs the Java scenarios and collects their output in `client_output`."""

    def __post_init__(self):
        super().__post_init__()
        self.client_output = []

    def run_scenario(
        self, scenario, properties=None, *, callbacks=None, jvm_options=(), sources=(), **options
    ):
        """Run `scenario`, a `Class.method` in java/ or in the additional Java files `sources`.

        Its output line "@NAME" calls `callbacks[NAME]`.
        """
        arguments = [*jvm_options, "Scenario", *scenario.split(".")]
        arguments += [f"{key}={value}" for key, value in (properties or {}).items()]
        classes = jvm.compile_java(CLIENT_RELEASE, [*SOURCES, *sources])
        options |= {"release": CLIENT_RELEASE, "classpath": [classes]}
        with self.log_path("client").open("w") as log:
            pipe = subprocess.PIPE
            child = self.start_java(*arguments, stdin=pipe, stdout=pipe, stderr=log, text=True, **options)
        with child:
            for line in child.stdout:
                if line.startswith("@"):
                    callbacks[line[1:].strip()]()
                    print(file=child.stdin, flush=True)
                else:
                    self.client_output.append(line.strip())
        if child.returncode:
            raise LabError(f"{scenario} failed", "\n".join([self.log("client"), *self.client_output]))

    def search_logs(self, host, pattern):
        """Return the lines that match `pattern` in the previous and current log of `host`."""
        paths = sorted(self.log_path(host).parent.glob(f"{host}.*log"), reverse=True)
        lines = [line for path in paths for line in path.read_text(errors="replace").splitlines()]
        if matches := [line for line in lines if re.search(pattern, line)]:
            return matches
        raise LabError(f"{host} did not log {pattern!r}", "\n".join([self.log(host), *self.client_output]))


@dataclass
class Incident:
    name: str
    trigger: Callable
    expected_logs: list  # (host, pattern) pairs; recording fails unless each one matches
    prepare: Callable | None
    capture_host: str
    cluster_options: dict

    def record(self, output_directory):
        """Write NAME.pcap and NAME.log to `output_directory`, and return the capture's path."""
        defaults = {"network": "bridge", "hostnames": True, "heartbeat_ms": 1000}
        cluster = ScenarioCluster(**defaults | self.cluster_options)
        try:
            cluster.create()
            cluster.start_daemons(cluster.resource_managers)
            if self.prepare:
                self.prepare(cluster)
            # Nodes start during the capture, so that it contains every connection from its SYN.
            with cluster.capture(cluster.directory / "capture.pcap", host=self.capture_host) as capture:
                cluster.start_daemons(
                    [host for host in cluster.node_managers if not cluster.log_path(host).exists()]
                )
                self.trigger(cluster)
                time.sleep(1)  # capture the last packets
            (output_directory / f"{self.name}.log").write_text(self._format_log(cluster))
            return shutil.copyfile(capture, output_directory / f"{self.name}.pcap")
        finally:
            cluster.stop()

    def _format_log(self, cluster):
        lines = ["hosts: " + ", ".join(f"{host} {cluster.ip(host)}" for host in ["gw", *cluster.daemons])]
        lines += [f"client: {line}" for line in cluster.client_output]
        for host, pattern in self.expected_logs:
            lines += [f"{host}: {line}" for line in cluster.search_logs(host, pattern)]
        return "".join(f"{line[:MAX_LOG_LINE_LENGTH].rstrip()}\n" for line in dict.fromkeys(lines))


def register_incident(*expected_logs, prepare=None, capture_host="here", **cluster_options):
    """Register the decorated function `trigger_NAME(cluster)` as the incident NAME."""

    def register(trigger):
        name = trigger.__name__.removeprefix("trigger_").replace("_", "-")
        INCIDENTS[name] = Incident(name, trigger, expected_logs, prepare, capture_host, cluster_options)

    return register
