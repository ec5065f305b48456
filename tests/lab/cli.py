"""Start real Hadoop YARN daemons from Maven Central's jars. See docs/lab.md."""

import argparse
import shlex
import sys
from pathlib import Path

from tests.lab.recording import record_job
from yarnsniff.lab import Cluster, LabError, class_archives, parse_property
from yarnsniff.lab.cache import get_cache_directory
from yarnsniff.lab.configuration import SCHEDULERS
from yarnsniff.lab.daemons import STATE_FILE
from yarnsniff.lab.network import NETWORKS
from yarnsniff.lab.releases import fetch_jars

PROTECTION_LEVELS = ("authentication", "integrity", "privacy")


def fetch_releases(releases):
    """Download releases' jars."""
    for release in releases:
        print(fetch_jars(release))


def build_archives(releases):
    """Download releases and archive their classes, so that later starts take less CPU."""
    for release in releases:
        if not class_archives.build_archive(release):
            Cluster(release).start().stop()  # saves the class list
            class_archives.build_archive(release)


def record_capture(release, output, kerberos):
    """Record a small job and the ground truth of its calls, as root."""
    print(*record_job(release, output, kerberos), sep="\n")


def start_cluster(name, properties, **options):
    """Start a cluster and print its addresses."""
    name = name or options["release"]
    directory = _get_cluster_directory(name)
    if (directory / STATE_FILE).exists():
        raise LabError(f"{name} is already up: stop it with `down {name}`, or pass another --name")
    print_addresses(Cluster(directory=directory, properties=dict(properties), **options).start(detached=True))


def print_addresses(cluster):
    """Print a cluster's addresses."""
    rows = [(host, cluster.address("client", host)) for host in cluster.resource_managers]
    rows += [(host, cluster.address("containers", host)) for host in cluster.node_managers]
    rows += [("web", f"http://{cluster.address('web')}/"), ("interface", cluster.interface)]
    rows += [("conf", cluster.conf_dir), ("logs", cluster.directory / "log")]
    rows += [("export", f"{key}={shlex.quote(value)}") for key, value in cluster.env.items()]
    for label, value in rows:
        print(f"{label:10}{value}")


def stop_cluster(cluster):
    """Stop a cluster and delete its files."""
    cluster.stop()


def list_applications(cluster):
    """List applications, from the ResourceManager's REST API."""
    for application_id, app in sorted(cluster.applications().items()):
        print(application_id, app["state"], app["finalStatus"], app["user"], ascii(app["name"]))


def run_failover(cluster):
    """Make the standby ResourceManager active."""
    if not cluster.ha:
        raise LabError("this cluster has one ResourceManager; start a pair with --ha")
    print(cluster.failover(), cluster.rm)


def restart_daemon(cluster, daemon):
    """Kill a daemon and start it again."""
    if daemon not in cluster.daemons:
        raise LabError(f"this cluster has no daemon {daemon}")
    cluster.restart(daemon)


def run_shell(cluster, arguments):
    """Run DistributedShell, e.g. -shell_command date -num_containers 2."""
    return _print_result(cluster.shell(*arguments, check=False))


def run_mapreduce(cluster, arguments):
    """Run a MapReduce example, e.g. pi 2 10."""
    return _print_result(cluster.run_mapreduce(*arguments, check=False))


def run_java(cluster, arguments):
    """Run any class with the cluster's jars and configuration."""
    return cluster.start_java(*arguments).wait()


def _print_result(result):
    print(result.stderr, end="", file=sys.stderr)
    print(result.stdout, end="")
    return result.returncode


def _get_cluster_directory(name):
    return Path(name).absolute() if "/" in name else get_cache_directory() / "clusters" / name


def _attach_cluster(name):
    directory = _get_cluster_directory(name)
    if not (directory / STATE_FILE).exists():
        names = [path.parent.name for path in get_cache_directory().glob(f"clusters/*/{STATE_FILE}")]
        raise LabError(f"no cluster {name} is up (up now: {', '.join(names) or 'none'})")
    return Cluster.attach(directory)


def _build_parser():
    parser = argparse.ArgumentParser(prog="cluster", description=__doc__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name, handler):
        subparser = subparsers.add_parser(name, help=handler.__doc__, description=handler.__doc__)
        subparser.set_defaults(handler=handler)
        return subparser

    def add_cluster_command(name, handler):
        subparser = add_command(name, handler)
        subparser.add_argument("cluster", type=_attach_cluster, metavar="NAME")
        return subparser

    add = add_command("up", start_cluster).add_argument
    add("release", help="a Hadoop version on Maven Central, such as 2.7.7 or 3.4.2")
    add("--name", help="for the other commands (default: the release)")
    add("--nodes", type=int, choices=range(1, 10), default=1, metavar="1..9")
    add("--scheduler", choices=SCHEDULERS)
    add("--kerberos", choices=PROTECTION_LEVELS, help="add a KDC, and protect RPC at this level")
    add("--ha", action="store_true", help="an active and a standby ResourceManager")
    add("--shuffle", action="store_true", help="add the service that MapReduce needs")
    add("--network", choices=NETWORKS, default="loopback", help="bridge needs root")
    add("--heartbeat-ms", type=int, default=Cluster.heartbeat_ms, metavar="MS")
    add("-D", dest="properties", type=parse_property, action="append", default=[], metavar="KEY=VALUE")
    add_cluster_command("down", stop_cluster)
    add_cluster_command("show", print_addresses)
    add_cluster_command("apps", list_applications)
    add_cluster_command("failover", run_failover)
    add_cluster_command("restart", restart_daemon).add_argument("daemon", help="rm, rm1, rm2, nm1, nm2...")
    for name, handler in {"shell": run_shell, "mapreduce": run_mapreduce, "java": run_java}.items():
        add_cluster_command(name, handler).add_argument("arguments", nargs=argparse.REMAINDER)
    for name, handler in {"fetch": fetch_releases, "warm": build_archives}.items():
        add_command(name, handler).add_argument("releases", nargs="+", metavar="RELEASE")
    add = add_command("record", record_capture).add_argument
    add("release")
    add("output", type=Path, help="NAME.pcap; NAME.truth.jsonl.gz is written beside it")
    add("--kerberos", choices=PROTECTION_LEVELS)
    return parser


def main():
    try:
        arguments = vars(_build_parser().parse_args())
        return arguments.pop("handler")(**arguments)
    except LabError as error:
        print(*getattr(error, "__notes__", ()), f"cluster: {error}", sep="\n", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
