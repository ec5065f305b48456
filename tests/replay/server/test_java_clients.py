"""Hadoop's own clients against `serve`. The expected values are those of the captures' READMEs and truth."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.replay.helpers import INCIDENTS
from tests.replay.server.helpers import serve_in_subprocess
from tests.support import CAPTURES, truth
from yarnsniff.lab import class_archives, jvm

pytestmark = pytest.mark.needs("jdk17", "mvn")
RELEASE = "3.4.2"


def run_java(server, *arguments, token_file=True, cwd=None):
    classes = jvm.compile_java(RELEASE, [Path(__file__).with_name("PlainMaster.java")])
    environment = os.environ | server.environment
    if not token_file:
        del environment["HADOOP_TOKEN_FILE_LOCATION"]
    classpath = os.pathsep.join([jvm.build_classpath(RELEASE), str(classes), environment["HADOOP_CONF_DIR"]])
    archive = class_archives.get_archive_options(RELEASE)
    command = [jvm.get_home() / "bin/java", *jvm.OPTIONS, *archive, "-cp", classpath, *map(str, arguments)]
    result = subprocess.run(
        command, env=environment, cwd=cwd, capture_output=True, encoding="utf-8", timeout=180
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return [line.split() for line in result.stdout.splitlines()]


def test_serve_unmanaged_am_runs_containers_and_finishes():
    capture = CAPTURES / "3.4.2-shell.pcap"
    statuses = [
        status
        for call in truth(capture)
        if call["method"] == "allocate"
        for status in call["response"].get("completed_container_statuses", ())
    ]
    exits = {status["container_id"]["id"]: status["exit_status"] for status in statuses}
    with serve_in_subprocess(capture, "--speed", "max") as server:
        lines = run_java(server, "PlainMaster", "submit", 4, 128, token_file=False)
        assert server.stop() == 0
    assert lines[:3] == [["nodes", "1"], ["attempt", "LAUNCHED"], ["largest", "4096"]]
    assert {line[3] for line in lines if line[0] == "started"} == set(server.listening["nodes"].values())
    ended = {int(line[1][-6:]): int(line[2]) for line in lines if line[0] == "ended"}
    assert ended == {number: exits[number] for number in (2, 3, 4, 5)}
    assert lines[-1] == ["finished"]


def test_serve_encrypted_connection_gets_recorded_exception_class():
    with serve_in_subprocess(INCIDENTS / "ask-refused.pcap", "--app", 1) as server:
        lines = run_java(server, "PlainMaster", "launched", 1, 16384, "hadoop.rpc.protection", "privacy")
        assert server.stop() == 0
    assert lines[-1][:2] == ["caught", "org.apache.hadoop.yarn.exceptions.InvalidResourceRequestException"]
    assert "memory:16384" in " ".join(lines[-1])


def test_serve_recorded_failover_client_reregisters():
    with serve_in_subprocess(INCIDENTS / "rm-failover.pcap", "--speed", "max") as server:
        retry = ("yarn.resourcemanager.connect.retry-interval.ms", 10)
        lines = run_java(server, "PlainMaster", "launched", 2, 256, *retry)
        assert server.stop() == 0
    calls = [
        (event["method"], event["status"], (event["exception"] or "").rpartition(".")[2])
        for event in server.events
    ]
    disconnect_index = calls.index(("allocate", "NO_RESPONSE", ""))
    assert calls[disconnect_index + 1 : disconnect_index + 3] == [
        ("allocate", "ERROR", "ApplicationMasterNotRegisteredException"),
        ("registerApplicationMaster", "SUCCESS", ""),
    ]
    assert [line[1].startswith("container_e01") for line in lines if line[0] == "started"] == [False, True]
    assert lines[-1] == ["finished"]


def test_serve_distributed_shell_runs_unmodified(tmp_path):
    (tmp_path / "shellCommands").write_bytes(b"\0\4true")
    am_class = "org.apache.hadoop.yarn.applications.distributedshell.ApplicationMaster"
    with serve_in_subprocess(CAPTURES / "3.4.2-shell.pcap", "--speed", "max") as server:
        run_java(server, am_class, "--num_containers", 4, "--container_memory", 128, cwd=tmp_path)
        assert server.stop() == 0
    methods = [event["method"] for event in server.events]
    assert methods.count("startContainers") == 4
    assert methods[-1] == "finishApplicationMaster"
