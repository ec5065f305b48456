"""Clients that connect to the wrong port, and ResourceManagers that are unavailable or overloaded."""

import os
import signal
import threading

from .recorder import NO_RETRY, register_incident

RM = "yarn.resourcemanager"
YARN = "org.apache.hadoop.yarn"


@register_incident(("rm", "Unknown protocol"), ("rm", "Version mismatch"), nodes=0)
def trigger_wrong_port(cluster):
    for port in (8031, 8033, 8088):
        cluster.run_scenario(
            "Connections.sendRejectedCall",
            NO_RETRY | {f"{RM}.address": f"{cluster.get_hostname('rm')}:{port}"},
        )
    cluster.run_scenario("Connections.sendHttpRequest")
    cluster.run_java(f"{YARN}.client.cli.ApplicationCLI", "-list", release="2.0.5-alpha", check=False)


@register_incident(("rm", "Unknown method"), release="2.7.7", nodes=0)
def trigger_unknown_method(cluster):
    cluster.run_scenario("Connections.callUnknownMethod", NO_RETRY)


@register_incident(("rm2", "Transitioned to|Already in standby|not Active|not active"), ha=True, nodes=0)
def trigger_standby_rm(cluster):
    standby = cluster.get_hostname("rm2")
    standby_only = {f"{RM}.ha.enabled": "false", "ipc.client.connect.retry.interval": 1000}
    standby_only |= {f"{RM}.address": f"{standby}:8032", f"{RM}.admin.address": f"{standby}:8033"}
    cluster.run_scenario("Connections.sendRejectedCall", standby_only | {f"{RM}.connect.max-wait.ms": 1000})
    cluster.run_scenario("Connections.sendRejectedRefresh", standby_only | NO_RETRY)
    cluster.client_output.append("rm2 is " + cluster.run_rmadmin("-getServiceState", "rm2").stdout.strip())


@register_incident(
    ("rm1", "Transitioned to"),
    ("rm2", "Transitioned to|not registered|AM registration|Node not found"),
    ha=True,
)
def trigger_rm_failover(cluster):
    cluster.run_scenario("Connections.runDuringFailover", callbacks={"failover": cluster.failover})


@register_incident(("rm", "Detected pause in JVM"))
def trigger_slow_rm(cluster):
    pause_durations = iter((4, 8, 14))

    def pause_rm():  # simulates a long garbage collection
        os.kill(cluster.get_pid("rm"), signal.SIGSTOP)
        threading.Timer(next(pause_durations), os.kill, (cluster.get_pid("rm"), signal.SIGCONT)).start()

    short_timeouts = {"ipc.ping.interval": 2000, "ipc.client.rpc-timeout.ms": 10000}
    cluster.run_scenario("Connections.callPausedRm", short_timeouts, callbacks={"pauseRm": pause_rm})


@register_incident(
    ("rm", "ipcBackoff: true|skipped Call"),  # the RM does not log rejected calls
    properties={
        "ipc.8032.backoff.enable": True,
        "ipc.8032.callqueue.impl": "org.apache.hadoop.ipc.FairCallQueue",
        "ipc.8032.scheduler.impl": "org.apache.hadoop.ipc.DecayRpcScheduler",
        "ipc.8032.scheduler.priority.levels": 2,
        "ipc.server.handler.queue.size": 2,
        f"{RM}.client.thread-count": 1,
    },
)
def trigger_rm_backoff(cluster):
    cluster.run_scenario("Connections.sendBurst")
    cluster.run_scenario("Connections.sendBurst")


def submit_long_names(cluster):
    cluster.run_scenario("Connections.submitLongNames", jvm_options=["-Xmx2g"])
    # Small socket buffers limit the data in flight when the receiver closes the connection.
    for host in ("gw", "rm"):
        buffers = [f"net.ipv4.tcp_{side}mem=4096 16384 16384" for side in "rw"]
        cluster.start_process(["sysctl", "-q", *buffers], host=host).wait()


@register_incident(
    ("rm", "is longer than maximum configured RPC length"),
    nodes=0,
    prepare=submit_long_names,
    java_options=["-Xmx3g"],
)
def trigger_oversize_message(cluster):
    cluster.run_scenario("Connections.sendOversizeMessages", NO_RETRY, jvm_options=["-Xmx2g"])
