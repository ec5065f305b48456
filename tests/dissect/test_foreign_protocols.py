"""Connections that resemble Hadoop RPC, and handshakes that fail or use another SASL mechanism."""

from base64 import b64encode

import pytest

from tests.dissect.traffic import SyntheticConnection, dissect, load_segments
from tests.support import CAPTURES, json_lines, run
from yarnsniff import Call, read
from yarnsniff.analyze.diagnosis import Diagnosis
from yarnsniff.dissect import Dissector, NoticeKind
from yarnsniff.wire import v9
from yarnsniff.wire.events import Response, SaslAuth, SaslMessage

PROTOCOL = "org.apache.hadoop.yarn.api.ApplicationClientProtocolPB"
REQUEST = v9.write_request(1, bytes(16), PROTOCOL, "getQueueInfo", b"")
RESPONSE = v9.write_response(Response(1, 0, "SUCCESS", b"", 0), bytes(16))
NON_RPC_REPLIES = [
    b"\x15\x03\x03\x00\x02\x02\x0a",  # a TLS alert
    b"SSH-2.0-OpenSSH_9.2p1 Debian-2\r\n",
    b"-ERR\r\n",
    b"no",
    b"\x00\x00\x01\x00" + bytes(range(40, 140)),
]


@pytest.mark.parametrize("first_index", [0, 2, 3, 4, 7, 8, 9, 20])
def test_dissector_kudu_from_any_packet_yields_no_call_and_counts_cause(first_index):
    dissector = Dissector()
    assert dissect(load_segments("regressions/kudu-rpc.pcap")[first_index:], dissector=dissector) == []
    ((cause, count),) = dissector.counters.problems.items()
    assert ("Kudu" in cause, count, dissector.counters.rpc_connection_count) == (True, 1, 0)


def test_dissector_kudu_without_client_negotiation_yields_no_call():
    segments = load_segments("regressions/kudu-rpc.pcap")
    assert dissect([segment for index, segment in enumerate(segments) if index not in (3, 5, 7)]) == []


def test_diagnosis_refusal_and_non_rpc_reply_reports_each_server():
    results = list(read(CAPTURES / "regressions/non-rpc-reply.pcap").results())
    diagnosis = Diagnosis()
    findings = diagnosis.feed(results) + diagnosis.finish()
    assert {(finding.finding_type.name, finding.example.evidence[0].server) for finding in findings} == {
        ("connection-refused", "192.0.2.11:8032"),
        ("wrong-port", "192.0.2.12:8032"),
    }
    assert [result.missed for result in results if isinstance(result, Call)] == [False] * 4


@pytest.mark.parametrize("reply", NON_RPC_REPLIES)
@pytest.mark.parametrize("server_sends_first", [False, True])
def test_dissector_non_rpc_reply_is_not_marked_missed(reply, server_sends_first):
    wire, messages = SyntheticConnection(), [(True, v9.write_preamble(False) + REQUEST), (False, reply)]
    for from_client, payload in reversed(messages) if server_sends_first else messages:
        wire.send(from_client, payload)
    call, notice = dissect(wire.close())
    assert (call.status, call.missed, call.connection.gap_count) == ("NO_RESPONSE", False, 0)
    assert (notice.kind, notice.is_record) == (NoticeKind.NON_RPC_REPLY, False)


@pytest.mark.parametrize("captured", [slice(1), slice(3), slice(5), slice(6), slice(9, None)])
def test_dissector_partial_response_is_marked_missed(captured):
    wire = SyntheticConnection()
    wire.send(True, v9.write_preamble(False) + REQUEST)
    wire.send(False, RESPONSE)
    wire.segments[-1] = wire.segments[-1].slice_payload(captured.start or 0, captured.stop)
    assert [call.missed for call in dissect(wire.close())] == [True]


@pytest.mark.parametrize(("version", "release"), [(1, "0.17"), (2, "0.18"), (3, "0.20"), (77, "no known")])
def test_dissector_version_without_codec_names_release(version, release):
    wire, dissector = SyntheticConnection(), Dissector()
    wire.send(True, b"hrpc" + bytes([version]) + bytes(8))
    assert dissect(wire.close(), dissector=dissector) == []
    (cause,) = dissector.counters.problems
    assert release in cause


def test_read_scram_login_keeps_application():
    (call,) = read(CAPTURES / "regressions/scram-login.pcap")
    assert call.application == "application_1700000000000_0001"


@pytest.mark.parametrize(
    ("mechanism", "template"),
    [("SCRAM-SHA-512", b"y,,n=%b,r=nonce"), ("CRAM-MD5", b"%b 0123abcd"), ("PLAIN", b"\0%b\0password")],
)
def test_dissector_other_sasl_mechanism_keeps_application(mechanism, template):
    identifier = bytes.fromhex("0a0d0a0908011080d095ffbc3110011005")  # the AMRM token of scram-login.pcap
    login = SaslMessage("INITIATE", template % b64encode(identifier), (SaslAuth("TOKEN", mechanism),))
    wire = SyntheticConnection()
    wire.send(True, v9.write_preamble(True) + v9.write_sasl(login, from_client=True) + REQUEST)
    wire.send(False, RESPONSE)
    assert [call.application for call in dissect(wire.segments)] == ["application_1700000000000_0001"]


def test_read_json_failed_handshake_is_record_with_null_method():
    capture = CAPTURES / "incidents/wrong-auth.pcap"
    call, *handshakes = json_lines(run("read", "--json", "--errors", capture).stdout)
    assert call["method"] == "getClusterMetrics"
    assert [(record["method"], record["status"]) for record in handshakes] == [(None, "FATAL")] * 4
    assert all(list(record) == list(call) for record in handshakes)
    notices = [result for result in read(capture).results() if not isinstance(result, Call)]
    assert [notice.to_dict() for notice in notices if notice.is_record] == handshakes
    assert [call.method for call in read(capture)] == ["getClusterMetrics"]


def test_stats_failed_handshake_is_reported_on_stderr():
    assert "handshake abandoned" in run("stats", CAPTURES / "incidents/wrong-auth.pcap").stderr
