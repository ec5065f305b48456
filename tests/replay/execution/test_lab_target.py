"""`lab:RELEASE` targets: parsing, and the lifetime of their clusters."""

import math
import os
import signal
import subprocess

import pytest

from tests.lab import wait_for
from tests.replay.helpers import FINISH, INCIDENTS, REGISTER, build_session_from_calls
from tests.support import CAPTURES, COMMAND, run
from yarnsniff import YarnsniffError
from yarnsniff.lab import jvm
from yarnsniff.lab.processes import find_cluster_pids
from yarnsniff.replay import Options, Target, replay

NULL_URL = INCIDENTS / "nm-exit-null-resource-url.pcap"
NODE_EXIT = CAPTURES / "regressions/yarn-6837-node-exit.jsonl"
needs_lab = pytest.mark.needs("jdk17", "mvn")


def test_at_host_named_lab_is_an_address():
    assert (Target.at("lab:8050").lab, str(Target.at("lab:8050,rm2"))) == (None, "lab:8050, rm2:8032")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--target", "recorded", "-D", "a=b"], "-D configures only a lab:RELEASE target"),
        (["--target", "lab:3.4.2", "-D", "a"], "a property must be KEY=VALUE"),
        (["--target", "lab:latest"], "'latest' is not a Hadoop release"),
        (["--target", "lab:3.4.2", "--target", "lab:3.5.0"], "cannot be combined"),
    ],
)
def test_replay_invalid_lab_arguments_exit_2(arguments, message):
    result = run("replay", NODE_EXIT, *arguments)
    assert (result.returncode, "Traceback" in result.stderr) == (2, False)
    assert message in result.stderr


def test_replay_dry_run_starts_no_cluster():
    result = run("replay", NODE_EXIT, "--target", "lab:3.4.2", "--dry-run")
    assert (result.returncode, result.stderr) == (0, "")
    assert "on lab:3.4.2" in result.stdout


def test_replay_without_jdk_names_the_package(monkeypatch):
    monkeypatch.setattr(jvm, "find_home", lambda: None)
    with pytest.raises(YarnsniffError, match="apt install openjdk-17-jdk-headless"):
        replay(NODE_EXIT, "lab:3.4.2")


@needs_lab
def test_replay_without_maven_names_the_package(tmp_path):
    environment = {"PATH": str(tmp_path), "JAVA_HOME": str(jvm.get_home())}
    result = run("replay", NODE_EXIT, "--target", "lab:9.9.9", env=os.environ | environment)
    assert result.returncode == 2
    assert result.stderr.splitlines()[-1].endswith("apt install maven)")


@needs_lab
def test_replay_yarn_6403_against_fixed_release_differs_and_removes_clusters(tmp_path):
    arguments = ["--target", "lab:2.7.7", "--against", "lab:3.4.2", "--speed", "2"]
    result = run("replay", NULL_URL, *arguments, env=os.environ | {"TMPDIR": str(tmp_path)})
    assert result.returncode == 1, result.stdout + result.stderr
    assert "Null resource URL" in result.stdout
    assert "the NodeManager" in result.stdout
    assert result.stderr.count("Starting Hadoop") == 2
    assert not list(tmp_path.glob("yarn-lab-*"))


@needs_lab
def test_replay_after_node_exit_restarts_lab_with_its_properties():
    target, messages = Target.at("lab:2.7.7", properties={"yarn.scheduler.maximum-allocation-mb": 1536}), []
    target.lab.on_progress = messages.append
    with target:
        crashed = replay(NODE_EXIT, target, Options(speed=math.inf))
        healthy = replay(build_session_from_calls(REGISTER, FINISH), target)
    assert [each.daemon for each in crashed.outcome.observations.exited_daemons] == ["NodeManager"]
    assert (healthy.outcome.observations.exited_daemons, healthy.outcome.node_count) == ((), 1)
    assert healthy.outcome.results[0].answer.response["maximumCapability"]["memory"] == 1536
    assert [message.split()[0] for message in messages] == ["Starting", "Restarting"]


@needs_lab
def test_replay_interrupted_during_start_removes_cluster(tmp_path):
    command = [*COMMAND, "replay", NODE_EXIT, "--target", "lab:2.7.7"]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as child:
        pid_file = wait_for(lambda: next(tmp_path.glob("yarn-lab-*/run/nm1"), None), "the node to start")
        child.send_signal(signal.SIGINT)
        assert "Traceback" not in child.communicate()[1]
    cluster_directory = pid_file.parents[1]
    assert (cluster_directory.exists(), find_cluster_pids(cluster_directory)) == (False, set())
