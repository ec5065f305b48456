"""Features that legacy calls share with version 9, and those specific to legacy RPC versions."""

import struct
import subprocess
import sys
from random import Random

import pytest
from scapy.sendrecv import sniff

import yarnsniff
from tests.dissect.test_legacy import LEGACY_CAPTURES, index_calls, parametrize_captures
from tests.dissect.test_reassembly import reorder_segments, split_segments
from tests.dissect.traffic import (
    SyntheticConnection,
    assert_subset,
    dissect,
    dissect_to_comparable,
    load_segments,
)
from tests.support import CAPTURES, float32, truth
from yarnsniff.dissect import Call, Dissector, HadoopRPC, HadoopRPCSession, NoticeKind
from yarnsniff.dissect.context import Replica
from yarnsniff.wire.events import ConnectionContext, Response
from yarnsniff.wire.legacy import v5, v7, v8

AVRO = "legacy/mr279-avro-v4.pcap"
HADOOP_1 = "legacy/more/1.2.1-writable.pcap"
WRITABLES = ["legacy/more/0.23.1-writable.pcap", "legacy/more/2.0.5-writable.pcap"]
SIGNED = ["legacy/more/0.23.1-kerberos-integrity.pcap", "legacy/more/2.0.2-kerberos-integrity.pcap"]
TOKEN = "legacy/more/2.0.5-token-integrity.pcap"
CLIENT_CALLS = "getNewApplication getClusterNodes forceKillApplication getQueueInfo getClusterMetrics".split()  # noqa: SIM905
SECRET_NAMES = {"password", "container_tokens", "client_token", "secret_key", "secretKey", "bytes"}


def find_secrets(fields):
    if isinstance(fields, list):
        return [secret for item in fields for secret in find_secrets(item)]
    if not isinstance(fields, dict):
        return []
    if fields.get("key") in ("AppMasterTokenEnv", "AppClientTokenEnv", "AppClientSecretEnv"):
        return [fields["value"]]
    found = [value for name, value in fields.items() if name in SECRET_NAMES and isinstance(value, str)]
    return found + find_secrets(list(fields.values()))


def test_read_legacy_capture_masks_secrets():
    secrets = {
        secret
        for name in LEGACY_CAPTURES
        for secret in find_secrets(truth(CAPTURES / name))
        if len(secret) > 8
    }
    calls = [call for name in LEGACY_CAPTURES for call in yarnsniff.read(CAPTURES / name)]
    output = "".join(call.to_json().decode() + call.summary for call in calls)
    assert len(secrets) > 10
    assert [secret for secret in secrets if secret in output] == []


@parametrize_captures
def test_call_legacy_has_application_user_and_summary(name):
    calls = list(yarnsniff.read(CAPTURES / name, app="1"))
    methods = {"submitApplication", "startContainer", "allocate", "finishApplicationMaster"}
    assert {call.method for call in calls} >= methods
    assert all(call.summary for call in calls if call.method in methods)
    allocate_calls = [call for call in calls if call.method == "allocate"]
    assert allocate_calls[0].summary.startswith("asked 3 (3 x 1024 MB)")
    assert any("granted 3 (container_" in call.summary for call in allocate_calls)
    assert {call.user.partition("@")[0] for call in allocate_calls} == {"alice"}


def test_call_avro_interface_is_tunneled_protocol():
    calls = index_calls(dissect(load_segments(AVRO)))
    for record in truth(CAPTURES / AVRO):
        expected = record.get("avro_protocol", record["protocol"])
        assert calls[record["client"], record["call_id"]].interface == expected


def test_dissector_unknown_avro_protocol_is_read_from_handshake(monkeypatch):
    expected = dissect_to_comparable(load_segments(AVRO))
    monkeypatch.setattr("yarnsniff.schema.avro._load_bundled_definitions", dict)
    calls = index_calls(dissect(load_segments(AVRO)))
    assert_subset(calls.values(), expected)
    handshake_records = [record for record in truth(CAPTURES / AVRO) if record.get("handshake") == "CLIENT"]
    assert handshake_records
    for record in handshake_records:
        call = calls[record["client"], record["call_id"]]
        assert (call.request, call.response) == (record["request"], record["response"])
    assert "no Avro protocol" in next(call for call in calls.values() if call.method == "allocate").problem


def test_era_selection_heartbeat_determines_era_of_hosts():
    eras = {
        name: {call.operation.era for call in dissect(load_segments(f"legacy/{name}-v5.pcap"))}
        for name in ("0.23.1", "0.23.11")
    }
    assert eras == {"0.23.1": {"2.0.0"}, "0.23.11": {"0.23.5"}}


def test_replicas_learn_era_from_connections_of_other_shards():
    name, calls = "legacy/0.23.1-v5.pcap", []
    for shard_index in range(8):
        dissector = Dissector(show_secrets=True)
        dissector.context.replica = Replica(shard_index, 8)
        calls += dissect(load_segments(name), dissector=dissector)
    assert {call.operation.era for call in calls} == {"2.0.0"}
    assert len(calls) == len(truth(CAPTURES / name))


@pytest.mark.parametrize("name", [HADOOP_1, *WRITABLES])
@pytest.mark.parametrize("seed", range(8))
def test_dissector_writable_calls_are_named_and_matched(name, seed):
    segments, dissector = load_segments(name), Dissector()
    if seed:
        segments = reorder_segments(
            split_segments(segments, Random(seed)), Random(seed), max_distance=seed**2
        )
    calls = sorted(dissect(segments, dissector=dissector), key=lambda call: call.call_id)
    version_calls = [calls.pop(0).method] if name == HADOOP_1 else []
    assert set(version_calls) <= {"getProtocolVersion"}
    assert " ".join(call.method for call in calls) == (
        "nothing primitive writable string absent array failure writable"
    )
    assert [call.status for call in calls] == ["SUCCESS"] * 6 + ["ERROR", "SUCCESS"]
    assert {(call.protocol, call.request, call.response) for call in calls} == {
        ("WritableCalls$Sample", None, None)
    }
    assert "as asked" in calls[6].error
    assert list(dissector.counters.problems.values()) == [8 + len(version_calls)]


@pytest.mark.parametrize("name", [*SIGNED, "legacy/more/2.0.5-kerberos-privacy.pcap"])
def test_read_legacy_kerberos_wrapping_is_decoded(name):
    keytabs = [] if name in SIGNED else [(CAPTURES / name).with_suffix(".keytab")]
    reader = yarnsniff.read(CAPTURES / name, keytabs=keytabs)
    calls = list(reader)
    assert [call.method for call in calls] == CLIENT_CALLS
    assert [call.status for call in calls] == ["SUCCESS", "SUCCESS", "ERROR", "SUCCESS", "SUCCESS"]
    assert calls[3].request["queueName"] == "q" * 20_000
    assert {call.user for call in calls} == {"alice@LAB.EXAMPLE"}
    assert not reader.problems


def test_dissector_legacy_privacy_without_key_reports_notice():
    results = dissect(load_segments("legacy/more/2.0.5-kerberos-privacy.pcap"))
    assert [result.kind for result in results] == [NoticeKind.ENCRYPTED]


def test_call_legacy_token_sets_attempt():
    first, *others = [call for call in dissect(load_segments(TOKEN)) if call.rpc_response]
    assert (first.method, {call.method for call in others}) == ("registerApplicationMaster", {"allocate"})
    assert first.connection.handshake.protection == "integrity"
    assert first.attempt == yarnsniff.yarn.ids.format_attempt_id(first.request["application_attempt_id"])


@pytest.mark.parametrize("name", [*SIGNED, TOKEN, *WRITABLES])
def test_dissector_wrapped_and_writable_streams_resynchronize(name):
    segments = load_segments(name)
    expected, complete_calls = dissect_to_comparable(segments), index_calls(dissect(segments))
    for cut_index in range(len(segments)):
        for kept in (segments[cut_index:], segments[:cut_index] + segments[cut_index + 1 :]):
            results = dissect(kept)
            assert all(isinstance(result, Call) for result in results)
            assert_subset(results, expected)
            later = {key for key, call in complete_calls.items() if call.packet_number > cut_index + 4}
            assert later <= {key for key, call in index_calls(results).items() if not call.missed}


@pytest.mark.parametrize(
    "name", ["legacy/0.23.1-v5.pcap", "legacy/0.23.11-v5.pcap", "legacy/2.0.5-v8.pcap", AVRO]
)
def test_scapy_layer_legacy_capture_matches_truth(name):
    packets = sniff(offline=str(CAPTURES / name), session=HadoopRPCSession(show_secrets=True))
    found = {
        (packet.dport if packet.is_response else packet.sport, packet.call_id, packet.is_response): packet
        for packet in packets
    }
    for call in truth(CAPTURES / name):
        for side in ("request", "response")[: 1 if call["status"] == "FATAL" else 2]:
            packet = found[int(call["client"].rpartition(":")[2]), call["call_id"], side == "response"]
            assert (packet.method, float32(packet.body)) == (call["method"], float32(call[side]))
            layer = packet[HadoopRPC]
            if name != AVRO and call["status"] == "SUCCESS":
                assert bytes(HadoopRPC(**layer.fields)) == bytes(layer)
            if side == "request":
                assert HadoopRPC(bytes(layer)).method == call["method"]


@pytest.mark.parametrize(
    ("name", "writer"), [("0.23.1-v5", v5), ("2.0.2-v7", v7), ("2.0.5-v8", v8)], ids=["5", "7", "8"]
)
def test_legacy_writers_produce_hadoop_bytes(name, writer):
    messages = []
    dissect(load_segments(f"legacy/{name}.pcap"), dissector=Dissector(on_message=messages.append))
    contexts = [
        message for message in messages if type(message.event) is ConnectionContext and message.event.user
    ]
    assert messages[0].frame == writer.write_preamble()
    assert any(message.event.real_user for message in contexts)
    assert all(writer.write_context(message.event) == message.frame for message in contexts)


@pytest.mark.parametrize("client", [v5, v7, v8])
def test_dissector_rejected_version_reports_mismatch(client):
    refusal = "Server IPC version 9 cannot communicate with client version 5"
    wire = SyntheticConnection()
    wire.send(True, client.write_preamble())
    wire.send(False, v5.write_response(Response(-1, 0, "FATAL", None, 0, "RPC$VersionMismatch", refusal)))
    assert [(notice.kind, notice.detail) for notice in dissect(wire.close())] == [
        (NoticeKind.VERSION_MISMATCH, refusal)
    ]


def test_call_nested_exception_lists_causes():
    exception = yarnsniff.schema.load_era("0.23.5").type("ProtoSpecificRpcResponse")
    cause = {"message": "disk", "class_name": "java.io.IOException", "cause": {"message": "full"}}
    envelope = exception.from_dict(
        {"is_error": True, "exception": {"message": "no", "class_name": "a.B", "cause": cause}}
    )
    wire = SyntheticConnection(has_handshake=False)
    wire.send(True, v5.write_request(3, "", "allocate", b""))
    wire.send(False, (3).to_bytes(4, "big") + len(envelope).to_bytes(8, "big") + envelope)
    (call,) = dissect(wire.close())
    assert (call.status, call.exception) == ("ERROR", "a.B")
    assert call.error == "no\nCaused by: java.io.IOException: disk\nCaused by: full"


def test_dissector_replies_resembling_legacy_responses_yield_no_call():
    wire = SyntheticConnection(has_handshake=False)
    for call_id in range(5):
        wire.send(True, b"get /rmstore")
        wire.send(False, v5.write_response(Response(call_id, 0, "SUCCESS", b"\x08\x01", 0)))
    assert dissect(wire.close()) == []


def test_read_version_9_loads_no_legacy_schema():
    program = (
        "import sys, yarnsniff\n"
        "assert [call.to_json() for call in yarnsniff.read(sys.argv[1])]\n"
        "from yarnsniff.schema import load_era\n"
        "print(load_era.cache_info().currsize, 'fastavro' in sys.modules)"
    )
    command = [sys.executable, "-c", program, CAPTURES / "3.4.2-midstream.pcap.xz"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "1 False\n"


def test_dissector_legacy_oversize_request_is_reported_and_next_call_decodes():
    size, wire = 900 << 20, SyntheticConnection()
    wire.send(True, v5.write_preamble() + v5.write_context(ConnectionContext("p", "alice")))
    wire.send(True, struct.pack(">iii", size, 0, size - 8) + b"\x0a\x08allocate")
    wire.send(True, v5.write_request(1, "p", "allocate", b""))
    notice, call = dissect(wire.close())
    assert (notice.kind, call.call_id) == (NoticeKind.OVERSIZE, 1)
