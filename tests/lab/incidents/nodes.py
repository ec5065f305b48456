"""Container and node failures."""

import time

from .recorder import register_incident

NM = "yarn.nodemanager"
SMALL_NODES = {f"{NM}.resource.memory-mb": 4096}


@register_incident(
    ("nm1", "beyond the 'PHYSICAL'"),
    ("nm1", "beyond the 'VIRTUAL'"),
    properties={
        f"{NM}.pmem-check-enabled": True,
        f"{NM}.vmem-check-enabled": True,
        f"{NM}.vmem-pmem-ratio": 8,
        f"{NM}.resource.memory.enforced": False,  # otherwise the check is left to cgroups
        f"{NM}.container-monitor.interval-ms": 1000,
    },
)
def trigger_memory_kill(cluster):
    cluster.run_scenario("Nodes.exceedMemoryLimits")


@register_incident(("nm1", "to LOCALIZATION_FAILED|WARN.* failed: |Failed to download"), capture_host="nm1")
def trigger_localization_failed(cluster):
    cluster.run_scenario("Nodes.failLocalization", host="nm1")


@register_incident(
    ("nm1", "Container container_.* transitioned|Created localizer"), capture_host="nm1", heartbeat_ms=5000
)
def trigger_localization_stalled(cluster):
    cluster.run_scenario("Nodes.stallLocalization", host="nm1")


def fail_disk(cluster):
    local_directory = cluster.directory / "nm1/local"
    local_directory.rename(local_directory.with_name("moved"))
    local_directory.touch()
    cluster.wait_for_log("nm1", "Most of the disks failed")


@register_incident(
    ("nm1", "Most of the disks failed"),
    heartbeat_ms=3000,
    properties={
        f"{NM}.local-dirs": "${hadoop.tmp.dir}/local,${hadoop.tmp.dir}/second",
        f"{NM}.disk-health-checker.interval-ms": 200,
        f"{NM}.disk-health-checker.min-healthy-disks": 1,
    },
)
def trigger_disks_failed(cluster):
    cluster.run_scenario("Nodes.startOnFailedDisk", callbacks={"injectFault": lambda: fail_disk(cluster)})


def add_health_script(cluster):
    script = cluster.directory / "bin/health"
    script.write_text(
        '#!/bin/sh\n[ ! -e "$HADOOP_HOME/unhealthy-$(hostname)" ] || echo "ERROR eth0 drops packets"\n'
    )
    script.chmod(0o755)
    cluster.properties[f"{NM}.health-checker.script.path"] = script


@register_incident(
    ("rm", "reported UNHEALTHY|to UNHEALTHY|from RUNNING to KILLED"),
    nodes=2,
    prepare=add_health_script,
    properties=SMALL_NODES
    | {f"{NM}.disk-health-checker.interval-ms": 1000, f"{NM}.health-checker.interval-ms": 1000},
)
def trigger_node_unhealthy(cluster):
    def inject_fault():
        fail_disk(cluster)
        (cluster.directory / f"unhealthy-{cluster.get_hostname('nm2')}").touch()

    cluster.run_scenario("Nodes.runOnUnhealthyNodes", callbacks={"injectFault": inject_fault})


@register_incident(
    ("rm", "Timed out after|to LOST|from RUNNING to KILLED"),
    nodes=2,
    properties=SMALL_NODES | {"yarn.nm.liveness-monitor.expiry-interval-ms": 15000},
)
def trigger_node_lost(cluster):
    cluster.run_scenario("Nodes.runOnLostNode", callbacks={"injectFault": lambda: cluster.kill("nm2")})


def restart_rm(cluster):
    cluster.restart("rm")
    cluster.wait_for_log("rm", "Added node nm1")


@register_incident(("rm", "Node not found resyncing"), ("rm", "Too far behind"), ("nm1", "out of sync"))
def trigger_node_resync(cluster):
    time.sleep(3)
    restart_rm(cluster)
    cluster.run_scenario("Nodes.sendStaleNodeHeartbeat")


def exclude_nodes(cluster, *hosts):
    (cluster.directory / "rm/excluded").write_text(
        "".join(f"{cluster.get_hostname(host)}\n" for host in hosts)
    )
    cluster.run_rmadmin("-refreshNodes")


def defer_two_nodes(cluster):
    (cluster.directory / "rm/excluded").touch()
    cluster.restart("rm", {"yarn.resourcemanager.nodes.exclude-path": cluster.directory / "rm/excluded"})
    exclude_nodes(cluster, "nm2")
    for host in ("nm2", "nm3"):  # the recorder does not start a node that has a log
        cluster.log_path(host).touch()


@register_incident(
    ("rm", "Disallowed NodeManager"), ("rm", "doesn't satisfy minimum"), nodes=3, prepare=defer_two_nodes
)
def trigger_node_refused(cluster):
    cluster.launch("nm2")
    cluster.launch("nm3", {f"{NM}.resource.memory-mb": 64})
    for host in ("nm2", "nm3"):
        cluster.wait_for_log(host, "SHUTDOWN signal")
    exclude_nodes(cluster, "nm1", "nm2")
    cluster.wait_for_log("nm1", "SHUTDOWN signal")
