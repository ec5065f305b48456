"""Connection lifecycle and limits, on synthetic traffic."""

import gc
import tracemalloc
from random import Random

import pytest

from tests.dissect.traffic import SyntheticConnection, dissect
from tests.support import CAPTURES
from yarnsniff import read
from yarnsniff.capture import Batch
from yarnsniff.capture.segment import ACK, RST
from yarnsniff.dissect import Call, Dissector, NoticeKind, limits
from yarnsniff.wire import v9
from yarnsniff.wire.events import ConnectionContext, Response

PROTOCOL = "org.apache.hadoop.yarn.api.ApplicationClientProtocolPB"
CONNECTION_HEADER = v9.write_preamble(False) + v9.write_context(
    bytes(16), ConnectionContext(PROTOCOL, "alice")
)


def build_request(call_id, body=b"", method="getQueueInfo", retry=0):
    return v9.write_request(call_id, bytes(16), PROTOCOL, method, body, retry)


def build_response(call_id, body=b"", retry=0):
    return v9.write_response(Response(call_id, retry, "SUCCESS", body, 0), bytes(16))


def send_call(wire, call_id):
    wire.send(True, build_request(call_id))
    wire.send(False, build_response(call_id))


def open_wire(**options):
    wire = SyntheticConnection(**options)
    wire.send(True, CONNECTION_HEADER)
    return wire


def list_outcomes(results):
    return [(call.call_id, call.method, call.status) for call in results if isinstance(call, Call)]


def test_matcher_responses_out_of_order_match_by_call_id_and_retry_count():
    wire = open_wire()
    wire.send(True, build_request(1) + build_request(2) + build_request(1, retry=1))
    for frame in (build_response(1, retry=1), build_response(2), build_response(1)):
        wire.send(False, frame, delay=1)
    assert {(call.call_id, call.retry_count): call.latency for call in dissect(wire.close())} == {
        (1, 1): 1,
        (2, 0): 2,
        (1, 0): 3,
    }


def test_stream_retransmission_after_minutes_fills_gap():
    wire = open_wire()
    wire.send(True, build_request(1))
    lost = wire.segments.pop()
    for _ in range(3):
        wire.send(True, v9.write_ping(bytes(16)), delay=60)
    wire.segments.append(lost._replace(time=wire.time))
    wire.send(False, build_response(1))
    assert list_outcomes(dissect(wire.close(), batch_size=1)) == [(1, "getQueueInfo", "SUCCESS")]


def test_stream_acknowledged_gap_is_skipped_after_reordering_timeout():
    wire, dissector = open_wire(), Dissector()
    wire.send(True, build_request(1))
    wire.segments.pop()
    wire.send(False, build_response(1))
    send_call(wire, 2)
    dissector.feed(Batch(wire.segments, wire.time, 0, is_idle=True))
    assert list_outcomes(dissector.feed(Batch([], wire.time + 2, 0, is_idle=True))) == [
        (2, "getQueueInfo", "SUCCESS")
    ]
    assert list_outcomes(dissector.feed(Batch([], wire.time + 20, 0, is_idle=True))) == [(1, None, "SUCCESS")]


def test_connection_gap_larger_than_window_keeps_user():
    wire = open_wire()
    send_call(wire, 1)
    wire.next_sequence = {
        from_client: sequence + 3 * 2**30 for from_client, sequence in wire.next_sequence.items()
    }
    send_call(wire, 2)
    assert [(call.call_id, call.user, call.status) for call in dissect(wire.close())] == [
        (1, "alice", "SUCCESS"),
        (2, "alice", "SUCCESS"),
    ]


def test_dissector_rpc_inside_http_yields_no_call():
    wire = SyntheticConnection()
    wire.send(True, b"PUT /trace HTTP/1.1\r\n\r\n")
    wire.send(True, CONNECTION_HEADER + build_request(1))
    wire.send(False, build_response(1))
    assert dissect(wire.close()) == []


def test_dissector_random_bytes_yield_no_call():
    wire, random = SyntheticConnection(has_handshake=False), Random(1)
    for _ in range(2000):
        wire.send(random.random() < 0.5, random.randbytes(1448))
    assert dissect(wire.segments) == []


def test_framer_stray_bytes_do_not_hide_later_frames():
    wire = open_wire()
    wire.send(True, b"\x01\xff\xff\xff" + bytes(range(100, 130)))
    send_call(wire, 1)
    assert list_outcomes(dissect(wire.close())) == [(1, "getQueueInfo", "SUCCESS")]


def test_call_undecodable_body_is_counted_with_cause():
    wire, dissector = open_wire(), Dissector()
    wire.send(True, build_request(1, b"\x0a\x7f") + build_request(2, b"\x08\x05", method="vendorCall"))
    wire.send(False, build_response(1) + build_response(2))
    invalid, unknown = (call.to_dict() for call in dissect(wire.close(), dissector=dissector))
    assert (invalid["request"], unknown["request"]) == (None, {"1": 5})
    assert "does not parse" in invalid["problem"]
    assert "in no schema" in unknown["problem"]
    assert dissector.counters.problems.total() == 2


def test_call_without_response_distinguishes_reset_from_capture_end():
    reset_wire, open_connection = open_wire(client_port=1), open_wire(client_port=2)
    reset_wire.send(True, build_request(1))
    reset_wire.send(False, b"", RST | ACK, delay=3)
    open_connection.send(True, build_request(2))
    first, second = dissect(reset_wire.segments + open_connection.segments)
    assert (first.problem, first.connection.is_closed_by_server, round(first.waited)) == (None, True, 3)
    assert second.problem == "the capture ended before the response"


@pytest.mark.parametrize("size", [200 << 20, 900 << 20])
def test_dissector_oversize_frame_is_reported_and_other_calls_decode(size):
    wire, other, dissector = open_wire(client_port=1), open_wire(client_port=2), Dissector()
    wire.send(True, size.to_bytes(4, "big") + build_request(1)[4:])
    send_call(other, 2)
    results = dissect(wire.segments + other.close(), dissector=dissector)
    assert (2, "getQueueInfo", "SUCCESS") in list_outcomes(results)
    assert [notice.kind for notice in results if not isinstance(notice, Call)] == [NoticeKind.OVERSIZE]


def test_matcher_pending_call_limit_evicts_oldest(monkeypatch):
    monkeypatch.setattr(limits, "MAX_PENDING_CALLS_PER_CONNECTION", 3)
    wire, dissector = open_wire(), Dissector()
    wire.send(True, b"".join(map(build_request, range(5))))
    calls = dissect(wire.close(), dissector=dissector)
    assert [call.missed for call in calls] == [True, True, False, False, False]
    assert dissector.counters.problems == {
        "calls where the connection exceeded the limit on pending calls": 2
    }


def test_table_connection_limit_evicts_non_rpc_first(monkeypatch):
    monkeypatch.setattr(limits, "MAX_OPEN_CONNECTIONS", 10)
    wire, dissector = open_wire(client_port=1), Dissector()
    flood = [
        segment
        for port in range(100, 150)
        for segment in SyntheticConnection(client_port=port, time=1).segments
    ]
    opening_count = len(wire.segments)
    send_call(wire, 1)
    (call,) = dissect(
        wire.segments[:opening_count] + flood + wire.segments[opening_count:], dissector=dissector
    )
    assert call.user == "alice"
    assert dissector.counters.problems == {"connections dropped at the limit of 10 open ones": 41}


def test_stream_buffer_limit_skips_gap(monkeypatch):
    monkeypatch.setattr(limits, "MAX_BUFFERED_BYTES_PER_STREAM", 1000)
    wire, dissector = open_wire(), Dissector()
    for call_id in range(20):
        wire.send(True, build_request(call_id))
    del wire.segments[3]
    dissector.feed(Batch(wire.segments, 0, 0))
    assert len(list(dissector.iter_pending_calls())) == 19


def test_dissector_connection_churn_keeps_memory_constant():
    dissector = Dissector()

    def churn_connections(start):
        for number in range(start, start + 600):
            wire = open_wire(client_port=number, time=number)
            send_call(wire, 1)
            dissector.feed(Batch(wire.close(), wire.time, number))
        return tracemalloc.get_traced_memory()[0]

    gc.disable()  # so cycles count as leaks
    tracemalloc.start()
    try:
        sizes = [churn_connections(start) for start in (0, 600, 1200)]
    finally:
        tracemalloc.stop()
        gc.enable()
    assert sizes[2] - sizes[1] < 60_000
    assert dissector.counters.calls > 1700


def test_call_response_lost_before_first_captured_is_missed():
    wire = SyntheticConnection(has_handshake=False)
    send_call(wire, 1)
    wire.segments.pop()
    send_call(wire, 2)
    assert [(call.status, call.missed) for call in dissect(wire.close())] == [
        ("NO_RESPONSE", True),
        ("SUCCESS", False),
    ]


def test_dissector_abandoned_sasl_handshakes_are_all_reported():
    results = read(CAPTURES / "incidents" / "wrong-auth.pcap").results()
    assert sum(getattr(result, "kind", None) is NoticeKind.HANDSHAKE_ABANDONED for result in results) == 4
