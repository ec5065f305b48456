"""The user's own scheduler file for a lab target."""

import pytest

import yarnsniff
from tests.replay.helpers import INCIDENTS
from tests.support import run
from yarnsniff.replay.cluster.extraction import extract_cluster
from yarnsniff.replay.cluster.lab_configuration import build_lab_properties
from yarnsniff.replay.cluster.planning import make_cluster_plan

PREEMPTION = INCIDENTS / "preemption.pcap"
QUEUES = "yarn.scheduler.capacity.root.queues"
MONITOR = "yarn.resourcemanager.scheduler.monitor.enable"
ZOOKEEPER = {"hadoop.zk.address": "zk.example:2181"}


def format_configuration(properties):
    entries = (
        f"<property><name>{key}</name><value>{value}</value></property>" for key, value in properties.items()
    )
    return f"<configuration>{''.join(entries)}</configuration>"


def build_properties(directory, content):
    (path := directory / "scheduler.xml").write_text(content)
    return build_lab_properties(
        make_cluster_plan(extract_cluster(yarnsniff.read(PREEMPTION))), directory, path, {}
    )


def test_build_lab_properties_capacity_file_keeps_only_scheduler_properties_and_variables(tmp_path):
    properties = build_properties(
        tmp_path, format_configuration({QUEUES: "${teams}", "teams": "a,b", **ZOOKEEPER})
    )
    assert (properties[QUEUES], properties["teams"], properties[MONITOR]) == ("${teams}", "a,b", True)
    assert properties.keys().isdisjoint(ZOOKEEPER)


def test_build_lab_properties_fair_file_omits_capacity_monitor(tmp_path):
    properties = build_properties(tmp_path, "<allocations/>")
    assert properties["yarn.scheduler.fair.preemption"] and MONITOR not in properties  # it would stop the RM


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "not valid XML"),
        ("<project/>", "got <project>"),
        (format_configuration(ZOOKEEPER), "expected a capacity-scheduler.xml"),
    ],
)
@pytest.mark.parametrize("options", [["--dry-run"], ["--target", "lab:3.4.2"]])
def test_replay_command_invalid_second_file_is_refused_before_any_run(tmp_path, content, message, options):
    (path := tmp_path / "scheduler.xml").write_text(content)
    result = run(
        "replay",
        PREEMPTION,
        "--cluster",
        *options,
        "--against",
        "lab:3.4.2",
        "--against-scheduler-file",
        path,
    )
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2 and message in line
