"""Reads calls from real captures that are encapsulated, one-directional or truncated."""

import io
import subprocess
from functools import partial

import pytest

import yarnsniff
from tests.capture.encapsulations import ENCAPSULATIONS, encapsulate_packets
from tests.capture.packets import REAL_CAPTURE, encode_pcap, read_ipv4_packets
from tests.support import COMMAND, comparable, json_lines, run, truth

PACKETS = read_ipv4_packets()
EXPECTED_CALLS = comparable(truth(REAL_CAPTURE))
SERVER_PORTS = {int(server.rpartition(":")[2]) for _, server, _ in EXPECTED_CALLS}


def read_calls(data):
    return [call.to_dict() for call in yarnsniff.read(io.BytesIO(data), show_secrets=True)]


@pytest.mark.parametrize("name", ENCAPSULATIONS)
def test_read_encapsulated_capture_gives_same_calls(name):
    link_type, frames = encapsulate_packets(name, PACKETS)
    calls = read_calls(encode_pcap(frames, link_type))
    assert comparable(calls) == EXPECTED_CALLS
    assert calls == read_calls(encode_pcap(PACKETS))


def build_one_direction_capture(port_offset):
    return encode_pcap(
        (time, data)
        for time, data in PACKETS
        if int.from_bytes(data[port_offset : port_offset + 2], "big") in SERVER_PORTS
    )


def test_read_requests_only_decodes_them_and_reports_no_error():
    data = build_one_direction_capture(port_offset=22)
    calls = comparable(read_calls(data))
    assert {key: (call["method"], call["request"]) for key, call in calls.items()} == {
        key: (call["method"], call["request"]) for key, call in EXPECTED_CALLS.items()
    }
    assert not list(yarnsniff.read(io.BytesIO(data), errors=True))


def test_read_responses_only_gives_their_status():
    calls = read_calls(build_one_direction_capture(port_offset=20))
    assert {(call["client"], call["server"], call["call_id"]): call["status"] for call in calls} == {
        key: call["status"] for key, call in EXPECTED_CALLS.items()
    }
    assert {call["method"] for call in calls} == {None}


@pytest.mark.parametrize("snap", [256, 512])
def test_read_short_snap_length_keeps_methods_and_latencies(snap, tmp_path):
    def summarize_calls(calls, tolerance=float):
        """Return the compared fields. A multi-packet message has the time of its first truncated packet."""
        return [
            (call["client"], call["call_id"], call["method"], call["status"], tolerance(call["latency"]))
            for call in calls
        ]

    (tmp_path / "short").write_bytes(encode_pcap(PACKETS, snap=snap))
    result = run("read", "--json", "--show-secrets", tmp_path / "short")
    assert summarize_calls(json_lines(result.stdout)) == summarize_calls(
        read_calls(encode_pcap(PACKETS)), partial(pytest.approx, abs=0.001)
    )
    for key, call in comparable(json_lines(result.stdout)).items():
        assert all(call[side] in (None, EXPECTED_CALLS[key][side]) for side in ("request", "response"))
    assert "-s 0" in result.stderr


def test_read_open_pipe_prints_calls_before_eof():
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*COMMAND, "read", "--json", "--show-secrets", "-"], **pipes) as reader:
        reader.stdin.write(encode_pcap(PACKETS[:150]))
        reader.stdin.flush()
        first = reader.stdout.readline()
        assert comparable(json_lines(first.decode())).items() <= EXPECTED_CALLS.items() and first
        reader.communicate()
    assert reader.returncode == 0


@pytest.mark.parametrize(
    ("content", "exit_code", "expected_message"),
    [
        (None, 2, "No such file"),
        (b"", 2, "empty"),
        (b"hello\n", 2, "not a capture"),
        (encode_pcap([], 253), 2, "NETLINK"),
        (encode_pcap([]), 0, "No packets"),
    ],
)
def test_read_unusable_file_prints_one_line(content, exit_code, expected_message, tmp_path):
    if content is not None:
        (tmp_path / "file").write_bytes(content)
    result = run("read", tmp_path / "file")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (exit_code, "", 1)
    assert expected_message in result.stderr
