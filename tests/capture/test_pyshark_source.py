"""pyshark captures as sources of `yarnsniff.read`."""

import asyncio
import itertools
import socket
import threading
import time
from contextlib import closing
from pathlib import Path

import pyshark
import pytest

import yarnsniff
from tests.support import CAPTURES, comparable, truth
from yarnsniff import YarnsniffError
from yarnsniff.wire import v9
from yarnsniff.wire.events import Response

pytestmark = pytest.mark.needs("tshark")

SHELL = CAPTURES / "3.4.2-shell.pcap"
CLIENT_PROTOCOL = "org.apache.hadoop.yarn.api.ApplicationClientProtocolPB"


@pytest.fixture
def loop():
    with closing(asyncio.new_event_loop()) as event_loop:
        yield event_loop


@pytest.fixture
def rpc_port():
    """The loopback port of a connection that repeats one call until the test ends."""
    is_finished = threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client, server = socket.create_connection(listener.getsockname()), listener.accept()[0]

        def exchange_calls():
            for call_id in itertools.count():
                client.sendall(
                    v9.write_request(call_id, bytes(16), CLIENT_PROTOCOL, "getQueueInfo", b"\x0a\x01q")
                )
                server.recv(4096)
                server.sendall(v9.write_response(Response(call_id, 0, "SUCCESS", b"", 0), bytes(16)))
                client.recv(4096)
                if is_finished.wait(0.1):
                    return

        thread = threading.Thread(target=exchange_calls)
        with client, server:
            thread.start()
            yield listener.getsockname()[1]
            is_finished.set()
            thread.join()


def read_comparable(*sources):
    return comparable([call.to_dict() for call in yarnsniff.read(*sources, show_secrets=True)])


def list_child_processes():
    return Path(f"/proc/self/task/{threading.get_native_id()}/children").read_text().split()


def test_file_capture_without_parameters_matches_truth(loop):
    assert read_comparable(pyshark.FileCapture(SHELL, eventloop=loop)) == comparable(truth(SHELL))


@pytest.mark.parametrize("options", [{}, {"use_json": True, "include_raw": True}])
def test_file_capture_in_running_loop_applies_display_filter(options):
    async def read_calls():
        running_loop = asyncio.get_running_loop()
        return read_comparable(
            pyshark.FileCapture(SHELL, display_filter="tcp.port == 8030", eventloop=running_loop, **options)
        )

    expected = [call for call in truth(SHELL) if call["server"].endswith(":8030")]
    assert asyncio.run(read_calls()) == comparable(expected) != {}


def test_file_capture_with_path_reads_both(loop):
    other = CAPTURES / "2.2.0-jobs.pcap"
    capture = pyshark.FileCapture(SHELL, display_filter="tcp", eventloop=loop)
    assert read_comparable(capture, other) == comparable(truth(SHELL) + truth(other))


def test_file_capture_truncated_file_is_read_and_counted(loop, tmp_path):
    (tmp_path / "truncated.pcap").write_bytes(SHELL.read_bytes()[:-10])
    reader = yarnsniff.read(
        pyshark.FileCapture(tmp_path / "truncated.pcap", display_filter="tcp", eventloop=loop)
    )
    assert len(list(reader)) == len(truth(SHELL))
    assert reader.problems["truncated files, read up to the error"] == 1


def test_read_invalid_pyshark_source_raises(loop):
    with pytest.raises(YarnsniffError, match=r"^tshark: .*no_such_field.*\Z"):
        yarnsniff.read(pyshark.FileCapture(SHELL, display_filter="no_such_field", eventloop=loop))
    with pytest.raises(YarnsniffError, match="got InMemCapture"):
        yarnsniff.read(pyshark.InMemCapture(eventloop=loop))


@pytest.mark.needs("root")
def test_live_capture_in_running_loop_yields_calls_until_closed(rpc_port):
    async def read_calls():
        filters = {"bpf_filter": f"tcp port {rpc_port}", "display_filter": "tcp.len > 0"}
        capture = pyshark.LiveCapture("lo", eventloop=asyncio.get_running_loop(), **filters)
        children = list_child_processes()
        with closing(yarnsniff.read(capture, method="getQueueInfo")) as reader:
            calls = list(itertools.islice(reader, 3))
            assert list_child_processes() != children
        assert list_child_processes() == children
        return calls

    start_time = time.time()
    calls = asyncio.run(read_calls())
    assert [call.call_id - calls[0].call_id for call in calls] == [0, 1, 2]
    for call in calls:
        assert (call.server, call.status, call.request) == (
            f"127.0.0.1:{rpc_port}",
            "SUCCESS",
            {"queueName": "q"},
        )
        assert start_time < call.time < time.time()


@pytest.mark.needs("root")
def test_live_capture_with_stop_condition_ends(loop, rpc_port):
    capture = pyshark.LiveCapture(
        "lo", f"tcp port {rpc_port}", custom_parameters=["-c", "12"], eventloop=loop
    )
    reader = yarnsniff.read(capture)
    assert "getQueueInfo" in {call.method for call in reader}
    assert reader.source.counters.packet_count == 12


@pytest.mark.needs("root")
def test_live_capture_invalid_use_raises(loop):
    capture = pyshark.LiveCapture("lo", bpf_filter="no such filter", eventloop=loop)
    with pytest.raises(YarnsniffError, match="capture filter"):
        list(yarnsniff.read(capture))
    with pytest.raises(YarnsniffError, match="only source"):
        yarnsniff.read(capture, SHELL)
