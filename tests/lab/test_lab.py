"""The lab's life cycle and command line. The replay tests cover Kerberos, HA and the schedulers."""

import gzip
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lab import Cluster, LabError, wait_for
from tests.lab.recording import run_oracle
from yarnsniff.lab import processes

ROOT = Path(__file__).parents[2]
needs_hadoop = pytest.mark.needs("jdk17", "mvn")


def run_cli(*arguments):
    return subprocess.run(
        [sys.executable, ROOT / "tests/lab/cluster", *arguments], capture_output=True, text=True
    )


def is_listening(address):
    host, port = address.split(":")
    with socket.socket() as client:
        return client.connect_ex((host, int(port))) == 0


@pytest.mark.needs("bash")
def test_safe_kill_signals_only_target_process_group(tmp_path):
    processes.install_safe_kill(tmp_path)
    target, unrelated = (subprocess.Popen(["sleep", "600"], start_new_session=True) for _ in range(2))
    try:
        subprocess.run([tmp_path / "kill", "-15", f"-{target.pid}"], check=True)
        assert target.wait() == -signal.SIGTERM
        assert unrelated.poll() is None
    finally:
        for child in (target, unrelated):
            child.kill()
            child.wait()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["up", "latest"], "not a Hadoop release"),
        (["up", "3.4.2", "-D", "no-value"], "must be KEY=VALUE"),
        (["down", "no-such-name"], "no cluster no-such-name is up"),
    ],
)
def test_cli_with_invalid_argument_prints_one_line(arguments, message):
    result = run_cli(*arguments)
    assert result.returncode == 2
    assert message in result.stderr
    assert result.stderr.count("\n") == 1


@needs_hadoop
def test_start_in_non_empty_directory_fails_and_keeps_files(tmp_path):
    (tmp_path / "notes").write_text("content")
    with pytest.raises(LabError, match="not empty"):
        Cluster(directory=tmp_path).start()
    assert (tmp_path / "notes").read_text() == "content"


@needs_hadoop
def test_start_with_invalid_property_reports_java_exception_and_removes_cluster():
    cluster = Cluster("2.7.7", nodes=0, properties={"yarn.scheduler.minimum-allocation-mb": "many"})
    with pytest.raises(LabError) as error:
        cluster.start()
    assert str(error.value).endswith('java.lang.NumberFormatException: For input string: "many"')
    assert not cluster.directory.exists()


@needs_hadoop
def test_cli_up_prints_addresses_that_listen_until_down(tmp_path):
    name = str(tmp_path / "cluster")
    try:
        result = run_cli("up", "2.7.7", "--name", name)
        assert result.returncode == 0, result.stderr
        addresses = dict(line.split() for line in result.stdout.splitlines())
        assert is_listening(addresses["rm"])
        assert is_listening(addresses["nm1"])
        environment = Path(f"/proc/{Cluster.attach(Path(name)).get_pid('nm1')}/environ").read_text()
        assert f"PATH={name}/bin:" in environment  # the safe kill is first
    finally:
        run_cli("down", name)
    assert not is_listening(addresses["rm"])
    assert not Path(name).exists()


@needs_hadoop
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_cluster_is_removed_when_parent_receives_signal(signal_number):
    script = (
        "from yarnsniff.lab import Cluster\nwith Cluster('2.7.7', nodes=0) as c: print(c.directory); input()"
    )
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-uc", script], cwd=ROOT, stdin=pipe, stdout=pipe) as parent:
        directory = Path(parent.stdout.readline().decode().strip())
        assert processes.find_cluster_pids(directory)
        parent.send_signal(signal_number)
        parent.wait()
    wait_for(lambda: not directory.exists(), "the directory to be deleted", timeout=60)
    assert not processes.find_cluster_pids(directory)


@needs_hadoop
@pytest.mark.needs("root", "ip", "ethtool")
def test_stop_after_node_is_killed_removes_containers_and_namespaces():
    with Cluster(network="bridge") as cluster:
        assert is_listening(cluster.rm)
        interface, pid_file = cluster.interface, cluster.directory / "container"
        script = cluster.directory / "sleep.sh"
        script.write_text(f"echo $$ >{pid_file}; exec sleep 600")
        cluster.start_shell("-shell_command", f"sh {script}", stderr=subprocess.DEVNULL)
        container_pid = int(wait_for(lambda: pid_file.exists() and pid_file.read_text(), "the container"))
        assert len(cluster.running_applications()) == 1
        assert cluster.find_exited_daemons() == {}
        cluster.kill("nm1")
        assert cluster.find_exited_daemons() == {"nm1": -signal.SIGKILL}
        assert (cluster.is_alive("rm"), cluster.is_alive("nm1")) == (True, False)
        assert processes.is_running(container_pid)
    assert not processes.is_running(container_pid)
    assert not list(Path("/run/netns").glob(f"{interface}-*"))
    assert not Path("/sys/class/net", interface).exists()


@needs_hadoop
@pytest.mark.needs("tshark")
def test_oracle_reproduces_committed_ground_truth():
    capture = ROOT / "captures/releases/2.7.7-shell.pcap"
    expected = gzip.decompress(capture.with_suffix(".truth.jsonl.gz").read_bytes()).decode()
    assert run_oracle("2.7.7", capture) == expected
