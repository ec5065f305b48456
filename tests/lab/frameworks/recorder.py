"""Run one scenario, and save its capture with the log lines that give its cause and its timestamps."""

import lzma
import time
import zipfile
from collections.abc import Callable
from dataclasses import dataclass

from yarnsniff.lab import Cluster, LabError, jvm
from yarnsniff.lab.polling import TIMEOUT, wait_for

from . import logs
from .manifest import update_manifest

# Clients run on the only node, so that a capture there contains all RPC, loopback included.
HOST = "nm1"
HEARTBEAT_SECONDS = 1


@dataclass
class Scenario:
    name: str  # begins with the framework
    description: str
    cause_pattern: str | None  # recording fails unless a log line matches; None for a healthy job
    start_client: Callable  # (cluster, **popen_options) -> Popen


def create_cluster():
    return Cluster(
        network="bridge",
        hostnames=True,
        shuffle=True,
        heartbeat_ms=HEARTBEAT_SECONDS * 1000,
        properties={
            "yarn.nodemanager.pmem-check-enabled": True,
            "yarn.nodemanager.resource.memory.enforced": False,  # otherwise the check is left to cgroups
        },
    )


def build_jar(cluster, source, classpath):
    """Compile the Java file `source` against the jars in `classpath`, and return its jar."""
    jar = cluster.directory / "scratch" / f"{source.stem}.jar"
    with zipfile.ZipFile(jar, "w") as archive:
        for path in jvm.compile_java(cluster.release, [source], classpath).iterdir():
            archive.write(path, path.name)
    return jar


def run_scenario(cluster, scenario, capture_path):
    """Capture `scenario` to `capture_path`. Return its application's id, or None if none was accepted."""
    known_applications = set(cluster.applications())
    with (
        cluster.capture(capture_path, host=HOST, bpf_filter="tcp and not port 8088"),
        cluster.log_path("client").open("w") as log,
    ):
        scenario.start_client(cluster, host=HOST, stdout=log, stderr=log).wait(TIMEOUT)
        wait_for(lambda: not cluster.running_applications(), f"{scenario.name} to finish")
        application = next(iter(cluster.applications().keys() - known_applications), None)
        if application and application in cluster.log(HOST):
            cluster.wait_for_log(HOST, f"{application} transitioned from APPLICATION_RESOURCES_CLEANINGUP")
        time.sleep(2 * HEARTBEAT_SECONDS)  # the last container statuses
    return application


def record_scenario(cluster, scenario, output_directory):
    """Write NAME.pcap.xz and NAME.log, update failures.toml, and return the capture's path."""
    raw_capture = cluster.directory / "capture.pcap"
    application = run_scenario(cluster, scenario, raw_capture)
    capture = output_directory / f"{scenario.name}.pcap.xz"
    entry = {
        "capture": capture.name,
        "framework": scenario.name.partition("-")[0],
        "description": scenario.description,
    }
    log_lines = []
    if application:
        final_status = cluster.applications()[application]["finalStatus"]
        entry |= {"application": application, "final_status": final_status}
        entry |= logs.read_timestamps(cluster, application)
        log_lines = logs.select_lifecycle_lines(cluster, application)
    if scenario.cause_pattern:
        matches = logs.search_logs(cluster, application, scenario.cause_pattern)
        if not matches:
            raise LabError(f"{scenario.name} did not log {scenario.cause_pattern!r}", cluster.log("client"))
        entry["cause_log"], entry["cause"] = matches[0]
        log_lines = matches + log_lines
    elif entry.get("final_status") != "SUCCEEDED":
        raise LabError(f"{scenario.name} did not succeed", cluster.log("client"))
    capture.write_bytes(lzma.compress(raw_capture.read_bytes()))
    log_text = "".join(f"{log_name}: {line}\n" for log_name, line in log_lines)
    (output_directory / f"{scenario.name}.log").write_text(log_text)
    update_manifest(output_directory / "failures.toml", scenario.name, entry)
    return capture
