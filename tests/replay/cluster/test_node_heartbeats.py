"""The heartbeats of simulated nodes: their lateness, reconnection and RESYNC."""

import asyncio

import pytest

from tests.support import CAPTURES
from yarnsniff.replay.cluster.api import replay_cluster
from yarnsniff.replay.cluster.model import ClusterSession, Node, NodeChange, NodeChangeKind, SchedulerSettings
from yarnsniff.replay.cluster.node_heartbeats import HeartbeatClock, HeartbeatSender
from yarnsniff.replay.cluster.target import FRAMING
from yarnsniff.replay.rpc.client import RpcClient
from yarnsniff.replay.rpc.frame_buffer import FrameBuffer
from yarnsniff.replay.rpc.login import SimpleLogin
from yarnsniff.replay.target import Address
from yarnsniff.wire import v9
from yarnsniff.wire.events import Request, Response


@pytest.mark.parametrize(
    ("send_time", "expected"), [(10.05, (1, 0, 11)), (10.2, (1, 1, 11)), (13.5, (4, 4, 14))]
)
def test_count_heartbeat_delay_counts_omitted_ones_as_late(send_time, expected):
    clock = HeartbeatClock()
    next_time = clock.count_heartbeat(10, send_time, interval=1)
    assert (clock.due_count, clock.late_count, next_time) == expected


def test_heartbeat_sender_connection_closed_without_response_reconnects():
    async def serve_two_calls(reader, writer):
        await reader.readexactly(v9.Version9.PREAMBLE_SIZE)
        frames = FrameBuffer(v9.Version9().read_client_frame)
        while not writer.is_closing():
            for event in frames.feed(data := await reader.read(4096)):
                if isinstance(event, Request) and event.call_id < 2:
                    body = bytes([8, event.call_id])
                    writer.write(v9.write_response(Response(event.call_id, 0, "SUCCESS", body, 0)))
                elif isinstance(event, Request):
                    writer.close()
            if not data:
                writer.close()

    async def collect_responses():
        async with await asyncio.start_server(serve_two_calls, "127.0.0.1", 0) as server, asyncio.timeout(30):
            address, bodies = Address(*server.sockets[0].getsockname()), asyncio.Queue()
            client = RpcClient([address], FRAMING, lambda: SimpleLogin("yarn"), 30)
            sender = HeartbeatSender(client, HeartbeatClock(), bytes, bodies.put_nowait)
            sender.start(0, 0.01)
            try:
                return [(await bodies.get())[1] for _ in range(4)]
            finally:
                sender.close()
                client.close()

    assert asyncio.run(collect_responses()) == [0, 1, 0, 1]


@pytest.mark.needs("jdk17", "mvn")
def test_replay_cluster_expired_node_resumes_and_obeys_resync():
    changes = (NodeChange(1, NodeChangeKind.SILENT), NodeChange(10, NodeChangeKind.RESUME))
    node = Node("a:1", {"memory": 1024, "virtual_cores": 1}, changes=changes, state="RUNNING")
    session = ClusterSession(12, (node,), scheduler=SchedulerSettings(node_expiry=5))
    outcome = replay_cluster(session, "lab:3.4.2").actual.nodes["a:1"]
    assert (outcome.commands, outcome.state) == (("RESYNC",), "RUNNING")


@pytest.mark.needs("jdk17", "mvn")
def test_replay_cluster_many_running_containers_precede_node_silence():
    """Eight nodes would need 17 s to grant the capture's 230 containers, and six go silent after 9 s."""
    report = replay_cluster(CAPTURES / "3.4.2-midstream.pcap.xz", "lab:3.4.2")
    assert report.verdict.status == "SAME", report.verdict
