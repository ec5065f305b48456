"""`live` in network namespaces, on real captures sent by tcpreplay and on a real cluster."""

import re
import signal
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.capture.encapsulations import encapsulate_packets
from tests.capture.namespaces import create_namespace
from tests.capture.packets import encode_pcap, read_ipv4_packets
from tests.lab import wait_for
from tests.support import CAPTURES, COMMAND, comparable, json_lines, run, truth

pytestmark = pytest.mark.needs("root", "ip", "tcpreplay", "setpriv")

JOB = CAPTURES / "3.4.2-shell.pcap"
FAILURES = CAPTURES / "3.4.2-failures.pcap"
PACKETS = read_ipv4_packets(JOB)
ALL = ("--json", "--show-secrets")


@pytest.fixture
def network_namespace():
    with create_namespace() as created:
        yield created


@pytest.fixture
def send_packets(network_namespace, tmp_path):
    def replay(packets=PACKETS, interface="in0", wrapping="ethernet with padding"):
        (tmp_path / "sent").write_bytes(encode_pcap(encapsulate_packets(wrapping, packets)[1], 1))
        network_namespace.run("tcpreplay", "--topspeed", "-i", interface, tmp_path / "sent")

    return replay


class LiveProcess:
    def __init__(self, process, directory):
        self.process, self._directory = process, directory

    @property
    def out(self):
        return (self._directory / "out").read_text()

    @property
    def err(self):
        return (self._directory / "err").read_text()

    def stop(self, number=signal.SIGINT):
        self.process.send_signal(number)
        return self.process.wait(60)


@pytest.fixture
def start_live(network_namespace, tmp_path):
    @contextmanager
    def start(*arguments, enter=network_namespace.command_prefix):
        command = [*map(str, [*enter, *COMMAND, "live", *arguments])]
        with open(tmp_path / "out", "w") as out, open(tmp_path / "err", "w") as err:
            live = LiveProcess(subprocess.Popen(command, stdout=out, stderr=err), tmp_path)
        try:
            wait_for(lambda: "listening" in live.err or live.process.poll() is not None, "live")
            assert "listening" in live.err
            yield live
        finally:
            live.stop(signal.SIGKILL)

    return start


@pytest.mark.parametrize(
    ("interface", "sender", "wrapping", "signal_number"),
    [
        ("eth0", "in0", "qinq", signal.SIGINT),
        ("eth0", "in0", "vxlan in fragments", signal.SIGTERM),
        ("any", "in0", "erspan 2", signal.SIGINT),
        ("lo", "lo", "ethernet with padding", signal.SIGINT),
    ],
)
def test_live_calls_match_truth_and_summary_is_printed(
    start_live, send_packets, interface, sender, wrapping, signal_number
):
    with start_live("-i", interface, *ALL) as live:
        send_packets(PACKETS, sender, wrapping)
        assert live.stop(signal_number) == 0
    assert comparable(json_lines(live.out)) == comparable(truth(JOB))
    assert f"{len(truth(JOB))} calls" in live.err
    assert "\n0 packets dropped by the kernel" in live.err
    assert interface != "lo" or f"{len(PACKETS)} packets" in live.err


def test_live_several_interfaces_are_merged_by_time(start_live, network_namespace, tmp_path):
    (tmp_path / "sent").write_bytes(encode_pcap(encapsulate_packets("ethernet with padding", PACKETS)[1], 1))
    network_namespace.run("tcpprep", "--auto=first", "-i", tmp_path / "sent", "-o", tmp_path / "sides")
    with start_live("-i", "eth0", "-i", "eth1", *ALL) as live:
        network_namespace.run(
            "tcpreplay", "--pps=5000", "-i", "in0", "-I", "in1", "-c", tmp_path / "sides", tmp_path / "sent"
        )
        live.stop()
    calls = json_lines(live.out)
    assert comparable(calls) == comparable(truth(JOB))
    assert all(call["latency"] > 0 for call in calls)


def test_live_count_stops_after_selected_calls(start_live, send_packets):
    with start_live("-i", "eth0", "--method", "allocate", "--count", 2) as live:
        send_packets()
        assert live.process.wait(60) == 0
    assert [line.split()[5] for line in live.out.splitlines()] == ["allocate"] * 2


def test_live_duration_with_kernel_filter_captures_nothing(start_live, send_packets):
    with start_live("-i", "eth0", "-f", "udp", "--duration", "1s") as live:
        send_packets()
        assert live.process.wait(60) == 0
    assert "No packets" in live.err


def test_live_overdue_call_is_shown_as_waiting(start_live, send_packets):
    request = next(index for index, (_, data) in enumerate(PACKETS) if b"registerApplicationMaster" in data)
    with start_live("-i", "eth0", "--overdue", "200ms", "--method", "registerApp*") as live:
        send_packets(PACKETS[: request + 1])
        wait_for(lambda: "WAITING" in live.out, "the overdue call")
        send_packets(PACKETS[request + 1 :])
        wait_for(lambda: "SUCCESS" in live.out, "its response")
    assert [line.split()[6] for line in live.out.splitlines()] == ["WAITING", "SUCCESS"]


def test_live_stop_during_call_does_not_trigger_recorder(start_live, send_packets, tmp_path):
    request = next(index for index, (_, data) in enumerate(PACKETS) if b"registerApplicationMaster" in data)
    with start_live(
        "-i", "eth0", "--method", "registerApp*", "--overdue", "1h", "--record", tmp_path / "flight"
    ) as live:
        send_packets(PACKETS[: request + 1])
        live.stop()
    assert "1 NO_RESPONSE" in live.err
    assert not list(tmp_path.glob("flight/incident-*"))


@pytest.mark.parametrize("filters", [[], ["--errors"]])
def test_live_default_triggers_healthy_job_saves_no_file(start_live, send_packets, tmp_path, filters):
    with start_live("-i", "eth0", "--record", tmp_path / "flight", *filters) as live:
        send_packets()
        wait_for(lambda: "getResourceProfiles" in live.out, "the normal error")
        assert live.stop() == 0
    assert not list(tmp_path.glob("flight/incident-*"))


def test_live_with_only_cap_net_raw_captures(start_live, send_packets, network_namespace):
    with start_live(
        "-i",
        "eth0",
        "-c",
        1,
        enter=[*network_namespace.command_prefix, "setpriv", "--bounding-set=-all,+net_raw"],
    ) as live:
        send_packets()
        assert live.process.wait(60) == 0
    assert "SUCCESS" in live.out


def test_live_kernel_drops_are_counted(start_live, send_packets):
    with start_live("-i", "eth0", "--buffer", "2M") as live:
        live.process.send_signal(signal.SIGSTOP)
        send_packets(PACKETS * 40)
        live.process.send_signal(signal.SIGCONT)
        live.stop()
    seen, dropped = (
        int(re.findall(rf"([\d,]+) {label}", live.err)[-1].replace(",", ""))
        for label in ("packets, ", "packets dropped")
    )
    assert dropped > 0
    assert seen + dropped == len(PACKETS) * 40


def test_live_interface_down_continues_and_removed_exits_2(start_live, send_packets, network_namespace):
    with start_live("-i", "eth0") as live:
        for state in ("down", "up"):
            network_namespace.run("ip", "link", "set", "dev", "eth0", state)
        wait_for(lambda: send_packets() or "allocate" in live.out, "calls")
        network_namespace.run("ip", "link", "del", "eth0")
        assert live.process.wait(60) == 2
    assert "calls" in live.err and "eth0 has disappeared" in live.err


def test_live_run_as_drops_root(start_live):
    with start_live("-i", "eth0", "--run-as", "nobody") as live:
        status = Path(f"/proc/{live.process.pid}/status").read_text()
        assert live.stop() == 0
    assert re.search(r"Uid:(\t65534){4}\nGid:(\t65534){4}", status)
    assert re.search(r"CapPrm:\t0+\n", status)


@pytest.mark.parametrize(
    ("before", "arguments", "cause"),
    [
        (["setpriv", "--bounding-set=-net_raw"], [], "needs the CAP_NET_RAW capability"),
        ([], ["-i", "eth9"], "no interface eth9: choose from lo"),
        ([], ["-f", "tcp prot 1"], "syntax error"),
        ([], ["--run-as", "no-such-user"], "no user no-such-user"),
        ([], ["--after", "1m"], "--after needs --record"),
    ],
)
def test_live_invalid_input_prints_one_line(network_namespace, before, arguments, cause):
    command = [
        *network_namespace.command_prefix,
        *before,
        *COMMAND,
        "live",
        "-i",
        "eth0",
        "--duration",
        "0",
        *arguments,
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert cause in result.stderr


def test_live_recorded_error_survives_sigkill(start_live, send_packets, tmp_path):
    def read_saved_calls():
        return comparable(
            json_lines(run("read", *ALL, *tmp_path.glob("flight/incident-*-error.pcapng")).stdout)
        )

    with start_live("-i", "any", "--quiet", "--record", tmp_path / "flight") as live:
        send_packets(read_ipv4_packets(FAILURES))
        wait_for(
            lambda: "saving" in live.err and len(read_saved_calls()) == len(truth(FAILURES)), "the capture"
        )
    assert live.out == ""
    assert read_saved_calls() == comparable(truth(FAILURES))


def test_live_sigusr1_saves_capture(start_live, send_packets, tmp_path):
    with start_live(
        "-i", "eth0", "--record", tmp_path / "flight", "--trigger", "slow", "--after", "0"
    ) as live:
        send_packets()
        wait_for(lambda: "finishApplicationMaster" in live.out, "the job")
        assert "saving" not in live.err
        live.process.send_signal(signal.SIGUSR1)
        wait_for(lambda: "saved" in live.err, "the capture")
    assert "finishApplicationMaster" in run("read", *tmp_path.glob("flight/incident-*-request.pcapng")).stdout


def test_live_findings_are_printed_and_trigger_recorder(start_live, send_packets, tmp_path):
    incident = CAPTURES / "incidents" / "memory-kill.pcap"
    recording = ("--record", tmp_path / "flight", "--trigger", "finding")
    with start_live("-i", "eth0", "--quiet", "--findings", "--json", *recording) as live:
        send_packets(read_ipv4_packets(incident))
        wait_for(lambda: "saving" in live.err and live.out, "a finding")
        live.stop()
    (saved,) = tmp_path.glob("flight/incident-*")
    live_results, from_saved, expected = (
        {finding["finding"] for finding in json_lines(output)}
        for output in (live.out, *(run("diagnose", "--json", path).stdout for path in (saved, incident)))
    )
    assert live_results == from_saved == expected
    assert any("memory" in name for name in live_results)


def test_live_top_counts_by_method_application_and_client(start_live, send_packets):
    with start_live("-i", "eth0", "--top", "--count", len(truth(JOB))) as live:
        send_packets()
        assert live.process.wait(60) == 0
    assert f"{len(truth(JOB))} calls, 1 error" in live.out
    rows = {row[0]: row[1:] for row in map(str.split, live.out.splitlines()) if row}
    assert rows.keys() >= {"method", "application", "client", "allocate", "nodeHeartbeat", "10.9.0.21"}
    assert any(name.startswith("application_") for name in rows)
    assert (rows["10.9.0.21"][1], rows["allocate"][1]) == ("1", "0")


@pytest.mark.needs("jdk17", "mvn", "ethtool", "tcpdump")
def test_live_real_job_matches_tcpdump_capture(start_live, fresh_cluster, tmp_path):
    cluster = fresh_cluster("3.4.2", network="bridge")
    file = tmp_path / "tcpdump.pcap"

    def get_outputs():
        return live.out.rpartition("\n")[0], run("read", *ALL, file).stdout

    def have_calls_after(timestamp):
        """Return True if both outputs have a call after `timestamp`. Heartbeats never pause."""
        return all(any(call["time"] > timestamp for call in json_lines(output)) for output in get_outputs())

    # On the node, `any` has the calls of the AM, the localizer and the NodeManager.
    with (
        start_live("-i", "any", *ALL, enter=cluster.net.enter("nm1")) as live,
        cluster.capture(file, host="nm1"),
    ):
        wait_for(lambda: have_calls_after(0), "a heartbeat")
        start = time.time()
        cluster.shell("-shell_command", "true")
        end_time = time.time()
        wait_for(lambda: have_calls_after(end_time + 1), "a later heartbeat")
        assert live.stop() == 0
    live_results, expected = (
        comparable(call for call in json_lines(output) if start < call["time"] < end_time)
        for output in get_outputs()
    )
    assert live_results == expected
    methods = {call["method"] for call in expected.values()}
    assert methods >= {
        "registerApplicationMaster",
        "allocate",
        "startContainers",
        "heartbeat",
        "nodeHeartbeat",
    }
