"""Replay each bug of captures/bugs on its affected and its fixed release, and check the verdicts.

    python benchmarks/bugs.py [--repeat N] [--output-directory DIRECTORY] [ID...]

A run passes if replay exits 0 on the affected release or 1 on the fixed one, and the daemon's log and state
agree with bugs.toml. Runs with the same release and properties share a cluster until a daemon stops.
Each run of a cluster file gets its own ResourceManager with no node. Exits 1 if a run fails.
"""

import argparse
import re
import socket
import subprocess
import sys
import tomllib
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from yarnsniff.lab import Cluster

CORPUS_DIRECTORY = Path(__file__).parents[1] / "captures/bugs"
ROLES = ("affected", "fixed")
EXPECTED_EXIT_CODES = {"affected": 0, "fixed": 1}
LOG_LINE_LIMIT = 3


@dataclass
class Bug:
    """One entry of bugs.toml, whose header describes the fields."""

    id: str
    title: str
    session: str
    scenario: str
    affected: str
    fixed: str
    daemon: str
    log_pattern: str
    logged_on: list[str] = field(default_factory=lambda: ["affected"])
    daemon_stops: bool = False
    is_cluster: bool = False
    properties: dict[str, object] = field(default_factory=dict)


@dataclass
class Run:
    """One run of `bug` on `cluster`, whose `role` is "affected" or "fixed"."""

    bug: Bug
    role: str
    cluster: Cluster
    log_offset: int  # the length of the daemon's log before the run

    def read_log(self) -> str:
        """Return what the bug's daemon has logged during this run."""
        return self.cluster.log(self.bug.daemon)[self.log_offset :]

    def find_log_lines(self) -> list[str]:
        """Return the first lines of the first match of the bug's log pattern, or an empty list."""
        match = re.search(rf"^.*(?:{self.bug.log_pattern}).*", self.read_log(), re.MULTILINE)
        return match[0].splitlines()[:LOG_LINE_LIMIT] if match else []

    def check_daemons(self) -> list[str]:
        """Return each way in which the daemons' logs and states contradict the manifest."""
        errors = []
        is_logged = bool(self.find_log_lines())
        if is_logged != (self.role in self.bug.logged_on):
            errors.append(f"the {self.bug.daemon} log {'matches' if is_logged else 'lacks'} log_pattern")
        expected_hosts = [self.bug.daemon] if self.bug.daemon_stops and self.role == "affected" else []
        if (hosts := find_stopped_daemons(self.cluster)) != expected_hosts:
            errors.append(f"stopped daemons are {hosts}, expected {expected_hosts}")
        return errors


def find_stopped_daemons(cluster: Cluster) -> list[str]:
    """Return the hosts whose RPC port is closed. A 2.6.0 daemon closes it, but may never exit."""
    hosts = []
    for host in cluster.daemons:
        service = "containers" if host in cluster.node_managers else "client"
        ip, _, port = cluster.address(service, host).partition(":")
        with socket.socket() as connection:
            if connection.connect_ex((ip, int(port))):
                hosts.append(host)
    return hosts


def load_bugs() -> dict[str, Bug]:
    """Return the entries of bugs.toml by id."""
    manifest = tomllib.loads((CORPUS_DIRECTORY / "bugs.toml").read_text())
    return {entry["id"]: Bug(**entry) for entry in manifest["bugs"]}


def add_selection_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the positional argument `ids`."""
    parser.add_argument("ids", nargs="*", choices=list(load_bugs()), metavar="ID", help="default: every bug")


def select_bugs(ids: list[str]) -> list[Bug]:
    """Return the bugs with `ids`, or every bug if `ids` is empty."""
    return [bug for bug in load_bugs().values() if not ids or bug.id in ids]


def iterate_runs(
    bugs: list[Bug], repeat_count: int = 1, cluster_class: type[Cluster] = Cluster
) -> Iterator[Run]:
    """Yield `repeat_count` runs of each bug on each of its releases, each with a running cluster."""
    groups: dict[tuple[str, frozenset[tuple[str, object]], bool], list[tuple[Bug, str]]] = defaultdict(list)
    for bug in sorted(bugs, key=lambda bug: bug.daemon_stops):
        for role in ROLES:
            key = getattr(bug, role), frozenset(bug.properties.items()), bug.is_cluster
            groups[key] += [(bug, role)] * repeat_count
    for (release, properties, is_cluster), pending in groups.items():
        while pending:
            with cluster_class(release, nodes=0 if is_cluster else 1, properties=dict(properties)) as cluster:
                cluster.wait_for_log("rm", "Transitioned to active state")
                while pending:
                    bug, role = pending.pop(0)
                    yield Run(bug, role, cluster, len(cluster.log(bug.daemon)))
                    if (
                        is_cluster
                        or find_stopped_daemons(cluster)
                        or (bug.daemon_stops and role == "affected")
                    ):
                        break


def replay_bug(run: Run) -> tuple[list[str], str]:
    """Replay the session of `run.bug`. Return the failed checks and replay's output."""
    session = CORPUS_DIRECTORY / run.bug.session
    command = [sys.executable, "-m", "yarnsniff", "replay", str(session), "--target", run.cluster.rm]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    errors = run.check_daemons()
    if result.returncode != EXPECTED_EXIT_CODES[run.role]:
        errors.insert(0, f"exit code {result.returncode}, expected {EXPECTED_EXIT_CODES[run.role]}")
    return errors, result.stdout


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add_selection_arguments(parser)
    parser.add_argument("--repeat", type=int, default=5, metavar="N", help="runs on each release (default 5)")
    parser.add_argument(
        "--output-directory", type=Path, help="save replay's output and the daemon's log of each run here"
    )
    arguments = parser.parse_args()
    if arguments.repeat < 1:
        parser.error(f"--repeat must be at least 1, got {arguments.repeat}")
    bugs = select_bugs(arguments.ids)
    run_counts: Counter[str] = Counter()
    failed_ids = set()
    for run in iterate_runs(bugs, arguments.repeat):
        errors, output = replay_bug(run)
        result = f"FAILED: {'; '.join(errors)}" if errors else "passed"
        print(f"{run.bug.id:10} {run.role:8} {run.cluster.release:6} {result}", flush=True)
        if errors:
            failed_ids.add(run.bug.id)
        if directory := arguments.output_directory:
            name = f"{run.bug.id}-{run.role}"
            run_counts[name] += 1
            directory.mkdir(parents=True, exist_ok=True)
            (directory / f"{name}-{run_counts[name]}.txt").write_text(output)
            (directory / f"{name}-{run_counts[name]}.log").write_text(run.read_log())
    print(f"{len(bugs) - len(failed_ids)} of {len(bugs)} bugs passed every run on both releases")
    return 1 if failed_ids else 0


if __name__ == "__main__":
    sys.exit(main())
