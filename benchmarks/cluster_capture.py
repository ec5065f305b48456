"""Generates the capture of a ResourceManager under a steady load, of any duration.

100 nodes and two services run throughout. A 20 s job with ten containers starts every 10 s. Each node and AM
sends a heartbeat every second, and each application's client polls its report as often.
"""

import heapq
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.inputs import START_TIME, Frames, SyntheticConnection, write_pcap
from yarnsniff.capture.segment import ACK, FIN, SYN
from yarnsniff.replay.cluster.model import SUBMISSION_CONTEXT, get_cluster_methods
from yarnsniff.replay.session.bodies import encode_body
from yarnsniff.replay.session.model import get_session_methods
from yarnsniff.wire import v9
from yarnsniff.wire.events import ConnectionContext, Response
from yarnsniff.yarn.protocols import DefaultPort, Fields

NODE_COUNT, SERVICE_COUNT, CONTAINER_COUNT = 100, 2, 10
JOB_INTERVAL, JOB_DURATION = 10, 20  # seconds
GRANT_TIME, EXIT_LEAD_TIME = 3, 4  # seconds after an application's start, and before its end
CONTAINER_SIZE, PRIORITY = {"memory": 1024, "virtual_cores": 1}, {"priority": 1}
METHODS = get_session_methods("v9") | get_cluster_methods()

type Exchange = tuple[float, str, Fields, Fields]  # the time, method, request and response of a call


class Job(NamedTuple):
    """An unmanaged application, with one container on each of the first nodes."""

    number: int
    start: int
    end: int

    @property
    def id(self) -> str:
        return f"application_1700000000000_{self.number:04d}"

    def format_container_id(self, index: int) -> str:
        return f"container_1700000000000_{self.number:04d}_01_{index + 1:06d}"

    def build_status(self, index: int, is_complete: bool) -> Fields:
        fields = {"state": "C_COMPLETE", "exit_status": 0} if is_complete else {"state": "C_RUNNING"}
        return {"container_id": self.format_container_id(index)} | fields


def build_node_id(index: int) -> Fields:
    return {"host": f"worker{index}.example", "port": 8041}


def iter_node_calls(index: int, jobs: list[Job], duration: int) -> Iterator[Exchange]:
    node_id, size = build_node_id(index), {"memory": 65536, "virtual_cores": 32}
    yield 0, "registerNodeManager", {"node_id": node_id, "resource": size, "nm_version": "3.4.2"}, {}
    jobs = jobs if index < CONTAINER_COUNT else []
    for second in range(1, duration):
        statuses = [
            job.build_status(index, second == job.end - EXIT_LEAD_TIME)
            for job in jobs
            if job.start + GRANT_TIME < second <= job.end - EXIT_LEAD_TIME
        ]
        health = {"is_node_healthy": True}
        status = {"node_id": node_id, "nodeHealthStatus": health, "containersStatuses": statuses}
        yield second + 0.1, "nodeHeartbeat", {"node_status": status}, {"response_id": second}


def iter_client_calls(job: Job) -> Iterator[Exchange]:
    context = {"application_id": job.id, "queue": "default", "am_container_spec": {}, "unmanaged_am": True}
    yield job.start + 0.2, "submitApplication", {SUBMISSION_CONTEXT: context}, {}
    report = {"applicationId": job.id, "queue": "default", "yarn_application_state": "RUNNING"}
    for second in range(job.start + 2, job.end):
        yield second + 0.2, "getApplicationReport", {"application_id": job.id}, {"application_report": report}


def iter_am_calls(job: Job) -> Iterator[Exchange]:
    indexes = range(CONTAINER_COUNT)
    ask = {"priority": PRIORITY, "resource_name": "*", "capability": CONTAINER_SIZE}
    grants = [
        {"id": job.format_container_id(i), "nodeId": build_node_id(i), "resource": CONTAINER_SIZE}
        | {"priority": PRIORITY}
        for i in indexes
    ]
    exits = [job.build_status(index, True) for index in indexes]
    bodies: dict[int, tuple[Fields, Fields]] = {
        job.start + 1: ({"ask": [ask | {"num_containers": CONTAINER_COUNT}]}, {}),
        job.start + GRANT_TIME: ({}, {"allocated_containers": grants}),
        job.end - EXIT_LEAD_TIME + 1: ({}, {"completed_container_statuses": exits}),
    }
    yield job.start + 0.5, "registerApplicationMaster", {"host": "am.example"}, {}
    for response_id, second in enumerate(range(job.start + 1, job.end)):
        request, response = bodies.get(second, ({}, {}))
        response_ids = {"response_id": response_id}, {"response_id": response_id + 1}
        yield second + 0.5, "allocate", request | response_ids[0], response | response_ids[1]
    finish = {"final_application_status": "APP_SUCCEEDED"}
    yield job.end + 0.5, "finishApplicationMaster", finish, {"isUnregistered": True}


def iter_frames(number: int, port: int, calls: Iterable[Exchange]) -> Frames:
    """Yield the packets of one connection that carries `calls`."""
    timestamp = START_TIME
    connection = SyntheticConnection(number, iter(lambda: timestamp, None), port)
    for call_id, (at, name, request, response) in enumerate(calls):
        method, timestamp = METHODS[name], START_TIME + at
        if not call_id:
            yield from (*connection.send(True, b"", SYN), *connection.send(False, b"", SYN | ACK))
            context = v9.write_context(bytes(16), ConnectionContext(method.protocol, "alice"))
            yield from connection.send(True, v9.write_preamble(False) + context)
        body = encode_body(method.request_type, request)
        yield from connection.send(True, v9.write_request(call_id, bytes(16), method.protocol, name, body))
        body, timestamp = encode_body(method.response_type, response), timestamp + 0.001
        yield from connection.send(
            False, v9.write_response(Response(call_id, 0, "SUCCESS", body, 0), bytes(16))
        )
    yield from (*connection.send(True, b"", FIN | ACK), *connection.send(False, b"", FIN | ACK))


def write_steady_capture(path: Path, duration: int) -> None:
    """Write a capture of `duration` seconds."""
    spans = [(1, duration - 1)] * SERVICE_COUNT
    spans += [(start, start + JOB_DURATION) for start in range(2, duration - JOB_DURATION, JOB_INTERVAL)]
    jobs = [Job(number, *span) for number, span in enumerate(spans, 1)]
    connections = itertools.chain(
        ((DefaultPort.RESOURCE_TRACKER, iter_node_calls(i, jobs, duration)) for i in range(NODE_COUNT)),
        ((DefaultPort.CLIENT, iter_client_calls(job)) for job in jobs),
        ((DefaultPort.SCHEDULER, iter_am_calls(job)) for job in jobs),
    )
    streams = [iter_frames(number, *connection) for number, connection in enumerate(connections)]
    write_pcap(path, heapq.merge(*streams, key=lambda frame: frame[0]))
