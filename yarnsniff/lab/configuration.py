"""A cluster's Hadoop properties, and the XML files that contain them."""

from pathlib import Path
from xml.sax.saxutils import escape

from yarnsniff.lab.errors import LabError
from yarnsniff.lab.kerberos import REALM
from yarnsniff.lab.processes import CLUSTER_VARIABLE
from yarnsniff.lab.releases import fetch_jars, is_legacy
from yarnsniff.lab.specification import ClusterSpecification, Properties

RM, NM = "yarn.resourcemanager", "yarn.nodemanager"
SCHEDULERS = {
    "capacity": "capacity.CapacityScheduler",
    "fair": "fair.FairScheduler",
    "fifo": "fifo.FifoScheduler",
}
RM_PORTS = {"client": 8032, "scheduler": 8030, "tracker": 8031, "admin": 8033, "web": 8088}
NM_PORTS = {"containers": 8041, "localizer": 8040, "web": 8042}
RM_ADDRESS_KEYS = {
    "client": "address",
    "scheduler": "scheduler.address",
    "tracker": "resource-tracker.address",
    "admin": "admin.address",
    "web": "webapp.address",
}
NM_ADDRESS_KEYS = {"containers": "address", "localizer": "localizer.address", "web": "webapp.address"}
# A property goes in the first file with a matching prefix.
FILE_PREFIXES = {
    "capacity-scheduler.xml": ("yarn.scheduler.capacity.",),
    "mapred-site.xml": ("mapreduce.", "yarn.app.mapreduce."),
    "yarn-site.xml": ("yarn.",),
    "core-site.xml": ("",),
}
LOG4J = """\
log4j.rootLogger=INFO,e
log4j.appender.e=org.apache.log4j.ConsoleAppender
log4j.appender.e.target=System.err
log4j.appender.e.layout=org.apache.log4j.PatternLayout
log4j.appender.e.layout.ConversionPattern=%d %p %c{1}: %m%n
"""


def parse_property(text: str) -> tuple[str, str]:
    """Split the KEY=VALUE argument of `-D` into its key and value."""
    key, separator, value = text.partition("=")
    if not (key and separator):
        raise LabError(f"a property must be KEY=VALUE, got {text!r}")
    return key, value


def build_common_properties(cluster: ClusterSpecification) -> Properties:
    """Return the properties that clients and daemons all read."""
    properties = _build_base_properties(cluster) | _build_rm_properties(cluster)
    if is_legacy(cluster.release):
        properties |= _build_legacy_properties(cluster)
    if cluster.kerberos:
        properties |= _build_kerberos_properties(cluster)
    if cluster.shuffle:
        properties |= _build_mapreduce_properties(cluster)
    return properties


def build_daemon_properties(cluster: ClusterSpecification, host: str) -> Properties:
    """Return the properties that only the daemon on `host` reads."""
    properties: Properties = {"hadoop.tmp.dir": cluster.directory / host}
    if cluster.ha:  # even a 2.7 NodeManager looks for its own id, and on loopback both would match
        properties[f"{RM}.ha.id"] = host if host in cluster.resource_managers else "rm1"
    if host in cluster.resource_managers:
        return properties
    hostname = cluster.get_hostname(host)
    for service, key in NM_ADDRESS_KEYS.items():
        properties[f"{NM}.{key}"] = f"{hostname}:{NM_PORTS[service]}"
    return properties | {
        f"{NM}.hostname": hostname,
        f"{NM}.local-dirs": cluster.directory / host / "local",
        f"{NM}.log-dirs": cluster.directory / "log" / host,
    }


def _build_base_properties(cluster: ClusterSpecification) -> Properties:
    scheduler = SCHEDULERS[cluster.scheduler]
    return {
        "fs.defaultFS": "file:///",
        "hadoop.tmp.dir": cluster.directory / "scratch",
        "hadoop.user.group.static.mapping.overrides": "dr.who=;alice=;bob=;yarn=",
        "ipc.client.connect.retry.interval": 200,
        "yarn.application.classpath": f"{cluster.conf_dir},{fetch_jars(cluster.release)}/*",
        "yarn.node-attribute.fs-store.root-dir": f"file://{cluster.directory}/attributes",
        "yarn.scheduler.minimum-allocation-mb": 128,
        "yarn.scheduler.maximum-allocation-mb": 4096,
        "yarn.scheduler.capacity.root.queues": "default",
        "yarn.scheduler.capacity.root.capacity": 100,
        "yarn.scheduler.capacity.root.default.capacity": 100,
        "yarn.scheduler.capacity.maximum-am-resource-percent": 0.8,
        f"{RM}.scheduler.class": f"org.apache.hadoop.yarn.server.resourcemanager.scheduler.{scheduler}",
        f"{RM}.connect.retry-interval.ms": 500,
        f"{RM}.nodemanagers.heartbeat-interval-ms": cluster.heartbeat_ms,
        f"{RM}.fs.state-store.uri": f"file://{cluster.directory}/state",
        f"{NM}.resource.memory-mb": 8192,
        f"{NM}.remote-app-log-dir": cluster.directory / "log" / "remote",
        f"{NM}.vmem-check-enabled": False,
        f"{NM}.pmem-check-enabled": False,
        f"{NM}.disk-health-checker.max-disk-utilization-per-disk-percentage": 100,
        f"{NM}.env-whitelist": f"JAVA_HOME,JAVA_TOOL_OPTIONS,HADOOP_HOME,PATH,{CLUSTER_VARIABLE}",
    }


def _build_rm_properties(cluster: ClusterSpecification) -> Properties:
    properties: Properties = {}
    for host in cluster.resource_managers:
        suffix = f".{host}" if cluster.ha else ""
        properties[f"{RM}.hostname{suffix}"] = cluster.get_hostname(host)
        for service, key in RM_ADDRESS_KEYS.items():
            properties[f"{RM}.{key}{suffix}"] = f"${{{RM}.hostname{suffix}}}:{RM_PORTS[service]}"
    if cluster.ha:
        properties |= {
            f"{RM}.ha.enabled": True,
            f"{RM}.ha.rm-ids": ",".join(cluster.resource_managers),
            f"{RM}.ha.automatic-failover.enabled": False,  # it would need ZooKeeper
            f"{RM}.cluster-id": "lab",
            f"{RM}.recovery.enabled": True,
            f"{RM}.work-preserving-recovery.scheduling-wait-ms": 500,
        }
    return properties


def _build_legacy_properties(cluster: ClusterSpecification) -> Properties:
    return {
        f"{NM}.heartbeat.interval-ms": cluster.heartbeat_ms,
        f"{NM}.resource.memory-mb": 16384,
        f"{NM}.vmem-pmem-ratio": 100,  # the check cannot be disabled
    }


def _build_kerberos_properties(cluster: ClusterSpecification) -> Properties:
    return {
        "hadoop.security.authentication": "kerberos",
        "hadoop.rpc.protection": cluster.kerberos,
        **{f"{daemon}.principal": f"yarn/_HOST@{REALM}" for daemon in (RM, NM)},
        **{f"{daemon}.keytab": cluster.get_keytab("yarn") for daemon in (RM, NM)},
    }


def _build_mapreduce_properties(cluster: ClusterSpecification) -> Properties:
    return {
        f"{NM}.aux-services": "mapreduce_shuffle",
        f"{NM}.aux-services.mapreduce_shuffle.class": "org.apache.hadoop.mapred.ShuffleHandler",
        # It listens on every address, so nodes that share a network stack cannot share the port.
        "mapreduce.shuffle.port": 13562 if cluster.network == "bridge" else 0,
        "mapreduce.framework.name": "yarn",
        "mapreduce.application.classpath": "${yarn.application.classpath}",
        "mapreduce.jobhistory.address": f"{cluster.get_hostname(cluster.resource_managers[0])}:10020",
        "mapreduce.map.memory.mb": 384,
        "mapreduce.reduce.memory.mb": 384,
        "mapreduce.task.io.sort.mb": 16,
        "yarn.app.mapreduce.am.staging-dir": cluster.directory / "staging",
        "yarn.app.mapreduce.am.resource.mb": 512,
        "yarn.app.mapreduce.am.command-opts": "-Xmx400m",
    }


def write_configuration(directory: Path, properties: Properties) -> None:
    """Write a Hadoop configuration directory, with each property in the file that Hadoop reads it from."""
    directory.mkdir(parents=True, exist_ok=True)
    lines: dict[str, list[str]] = {name: [] for name in FILE_PREFIXES}
    for key, value in properties.items():
        name = next(name for name, prefixes in FILE_PREFIXES.items() if key.startswith(prefixes))
        text = str(value).lower() if isinstance(value, bool) else str(value)
        lines[name].append(
            f"  <property><name>{escape(key)}</name><value>{escape(text)}</value></property>\n"
        )
    for name, entries in lines.items():
        xml = f'<?xml version="1.0"?>\n<configuration>\n{"".join(entries)}</configuration>\n'
        (directory / name).write_text(xml, encoding="utf-8")
    (directory / "fair-scheduler.xml").write_text('<allocations><queue name="default"/></allocations>\n')
    (directory / "log4j.properties").write_text(LOG4J)
