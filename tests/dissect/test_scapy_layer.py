import random
import socket
import subprocess
import sys
import threading

import pytest
from scapy.layers.inet import IP, TCP, IPOption_NOP
from scapy.packet import Raw, fuzz
from scapy.sendrecv import sniff
from scapy.supersocket import StreamSocket
from scapy.utils import PcapReader, hexdump, rdpcap, wrpcap

import yarnsniff
from tests.support import CANARY, CAPTURES, comparable, float32, truth
from yarnsniff import YarnsniffError
from yarnsniff.dissect import HadoopRPC, HadoopRPCControl, HadoopRPCPreamble, HadoopRPCSession
from yarnsniff.schema import load_era
from yarnsniff.wire import v9

SHELL = CAPTURES / "3.4.2-shell.pcap"
CLIENT_PROTOCOL = "org.apache.hadoop.yarn.api.ApplicationClientProtocolPB"


@pytest.fixture(scope="module")
def session_packets():
    return sniff(offline=str(SHELL), session=HadoopRPCSession)


def list_layers(packets):
    return [layer for packet in packets for layer in packet.iterpayloads() if isinstance(layer, HadoopRPC)]


def find_layer(packets, method, is_response=False):
    """Return a copy of the first request or response of `method`."""
    layers = list_layers(packets)
    return next(each for each in layers if (each.method, each.is_response) == (method, is_response)).copy()


@pytest.mark.parametrize(
    "name",
    ["3.4.2-shell.pcap", "3.4.2-ipv6.pcap", "2.10.2-mapreduce.pcapng", "3.4.2-kerberos-integrity.pcap"],
)
def test_session_capture_yields_one_packet_per_message(name):
    packets = sniff(offline=str(CAPTURES / name), session=HadoopRPCSession(show_secrets=True))
    expected = truth(CAPTURES / name)
    for side, is_response in (("request", False), ("response", True)):
        found = {
            (packet.dport if is_response else packet.sport, packet.call_id): (
                packet.method,
                float32(packet.body),
            )
            for packet in packets
            if packet[HadoopRPC].is_response == is_response
        }
        assert found == {
            (int(call["client"].rpartition(":")[2]), call["call_id"]): (call["method"], float32(call[side]))
            for call in expected
        }
    assert len(packets) == 2 * len(expected)


def test_session_packet_list_matches_file():
    from_file, from_list = (
        sniff(offline=source, session=HadoopRPCSession) for source in (str(SHELL), sniff(offline=str(SHELL)))
    )
    assert len(from_list) == 2 * len(truth(SHELL))
    assert [bytes(packet[HadoopRPC]) for packet in from_list] == [
        bytes(packet[HadoopRPC]) for packet in from_file
    ]


def test_layer_show_and_summary_name_call_and_mask_secrets():
    packets = sniff(offline=str(SHELL), session=HadoopRPCSession)
    output = "".join(
        packet.show(dump=True) + packet.summary() + repr(packet) + packet.command() for packet in packets
    )
    assert "HadoopRPC startContainers #0 request" in output
    assert "AppMaster.jar" in output
    assert CANARY not in output


def test_layer_built_request_matches_hadoop_bytes():
    sent = next(
        bytes(packet[TCP].payload)
        for packet in sniff(offline=str(SHELL))
        if TCP in packet and b"\x08allocate\x12" in bytes(packet) and packet[TCP].dport == 8030
    )
    parsed = HadoopRPC(sent)
    client_id = sent[sent.index(b"\x22\x10") + 2 :][:16]
    built = HadoopRPC(
        call_id=parsed.call_id,
        protocol="ApplicationMasterProtocolPB",
        method="allocate",
        body=parsed.body,
        client_id=client_id,
    )
    assert bytes(built) == bytes(parsed) == sent
    assert bytes(IP(src="127.0.0.1") / TCP() / built).endswith(sent)


def test_layer_edited_body_is_rebuilt():
    packet = HadoopRPC(bytes(HadoopRPC(method="getQueueInfo", body={"queueName": "a"})))
    packet.body["queueName"] = "b"
    assert HadoopRPC(bytes(packet)).body == {"queueName": "b"}


def test_layer_unknown_method_raises():
    with pytest.raises(YarnsniffError, match="no method frobnicate"):
        bytes(HadoopRPC(method="frobnicate"))


def test_read_does_not_import_scapy():
    program = f"import sys, yarnsniff; list(yarnsniff.read({str(SHELL)!r})); print('scapy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


def test_session_without_other_scapy_imports_decodes_capture():
    program = (
        "from yarnsniff.dissect import HadoopRPCSession; from scapy.sendrecv import sniff;"
        f"print(len(sniff(offline={str(SHELL)!r}, session=HadoopRPCSession)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "168\n"


def test_session_packets_have_captured_tcp_numbers_and_client_id(session_packets):
    segments = {
        (packet[IP].src, packet.sport, packet[IP].dst, packet.dport, packet.seq + offset): (packet, offset)
        for packet in rdpcap(str(SHELL))
        if TCP in packet and IP in packet
        for offset in range(len(packet[TCP].payload))
    }
    for packet in session_packets:
        captured, offset = segments[packet.src, packet.sport, packet.dst, packet.dport, packet.seq]
        frame, payload = bytes(packet[HadoopRPC]), bytes(captured[TCP].payload)[offset:]
        assert payload.startswith(frame) or frame.startswith(payload)
        assert packet.ack == captured.ack
        assert packet.client_id in frame
        assert any(packet.client_id)


@pytest.mark.parametrize(
    "name", ["3.4.2-shell.pcap", "3.4.2-ipv6.pcap", "3.4.2-kerberos-integrity.pcap", "3.4.2-mapreduce.pcap"]
)
def test_session_packets_written_by_wrpcap_keep_every_call(name, tmp_path):
    wrpcap(str(tmp_path / "copy.pcap"), sniff(offline=str(CAPTURES / name), session=HadoopRPCSession))
    calls = yarnsniff.read(tmp_path / "copy.pcap", show_secrets=True)
    assert comparable([call.to_dict() for call in calls]) == comparable(truth(CAPTURES / name))


@pytest.mark.parametrize("name", ["3.4.2-shell.pcap", "2.10.2-mapreduce.pcapng"])
def test_session_reader_continues_from_its_position(name):
    expected = sniff(offline=str(CAPTURES / name), session=HadoopRPCSession)
    with PcapReader(str(CAPTURES / name)) as reader:
        session = HadoopRPCSession()
        head = sniff(opened_socket=reader, session=session, count=9)
        offset = reader.f.tell()
        assert float(reader.read_packet().time) == pytest.approx(expected[9].time, abs=0.1, rel=0)
        reader.f.seek(offset)
        assert list(map(bytes, head + sniff(opened_socket=reader, session=session))) == list(
            map(bytes, expected)
        )
    with PcapReader(str(CAPTURES / name)) as reader:
        start_time = reader.read_all(300)[-1].time
        tail = sniff(opened_socket=reader, session=HadoopRPCSession)
    assert 0 < len(tail) < len(expected)
    assert min(packet.time for packet in tail) >= float(start_time) - 1e-3


def test_session_packet_list_keeps_timestamps(session_packets):
    packets = sniff(offline=rdpcap(str(SHELL)), session=HadoopRPCSession)
    expected = [packet.time for packet in session_packets]
    assert [packet.time for packet in packets] == pytest.approx(expected, abs=1e-6, rel=0)


def test_rdpcap_default_ports_show_requests_of_truth():
    packets = rdpcap(str(SHELL))
    requests = {
        (packet.sport, layer.call_id): (layer.method, float32(layer.body))
        for packet in packets
        for layer in list_layers([packet])
        if not layer.is_response
    }
    calls = {
        (int(call["client"].rpartition(":")[2]), call["call_id"]): call
        for call in truth(SHELL)
        if call["server"].endswith((":8030", ":8031", ":8032", ":8033", ":8040"))
    }
    missing = {calls[key]["method"] for key in calls.keys() - requests.keys()}
    assert missing <= {"submitApplication"}  # it needs several segments
    for key, (method, body) in requests.items():
        assert method == calls[key]["method"]
        assert "masked" in str(body) or body == float32(calls[key]["request"])
    assert all(bytes(packet) == packet.original for packet in packets)
    first = next(packet for packet in packets if HadoopRPCPreamble in packet)
    assert first[HadoopRPCControl].body["protocol"] == truth(SHELL)[0]["protocol"]


def test_layer_decoded_fields_alone_rebuild_hadoop_bytes():
    packets = sniff(offline=str(SHELL), session=HadoopRPCSession(show_secrets=True))
    for layer in list_layers(packets):
        assert bytes(HadoopRPC(**layer.fields | {"length": None})) == bytes(layer)


def test_control_layer_decoded_fields_alone_rebuild_hadoop_bytes():
    layers = [packet[HadoopRPCControl] for packet in rdpcap(str(SHELL)) if HadoopRPCControl in packet]
    assert {layer.call_id for layer in layers} == {v9.CONTEXT_ID, v9.SASL_ID}
    for layer in layers:
        if "masked" not in str(layer.body):
            assert layer.original.startswith(bytes(HadoopRPCControl(**layer.fields | {"length": None})))


def test_layer_edit_keeps_masked_values(session_packets):
    layer = find_layer(session_packets, "submitApplication")
    layer.call_id = 300
    layer.body["application_submission_context"]["queue"] = "another-queue"
    expected = next(call["request"] for call in truth(SHELL) if call["method"] == "submitApplication")
    expected["application_submission_context"]["queue"] = "another-queue"
    frame = bytes(IP() / TCP() / layer)[40:]
    end, request = v9.Version9().read_client_frame(frame, 0)
    request_type = load_era("v9").get_method(CLIENT_PROTOCOL, "submitApplication").request_type
    assert (end, request.call_id) == (len(frame), 300)
    assert request_type.to_dict(request.body, show_secrets=True) == expected
    assert "another-queue" not in str(find_layer(session_packets, "submitApplication").body)
    assert CANARY not in layer.show2(dump=True)


def test_layer_edit_keeps_header_fields_that_it_lacks():
    state_id = bytes.fromhex("40 b960")
    frame = bytes(HadoopRPC(method="getClusterMetrics"))
    header_end = 5 + frame[4]
    content = bytes([frame[4] + len(state_id)]) + frame[5:header_end] + state_id + frame[header_end:]
    layer = HadoopRPC(len(content).to_bytes(4) + content)
    layer.retry_count = 2
    assert state_id in bytes(layer)
    assert HadoopRPC(bytes(layer)).retry_count == 2


def test_layer_show2_and_hexdump_show_computed_length():
    layer = HadoopRPC(call_id=1, method="getQueueInfo", body={"queueName": "default"})
    size = len(bytes(layer)) - 4
    output = (IP() / TCP() / layer).show2(dump=True)
    assert f"= {size}\n" in output
    assert CLIENT_PROTOCOL in output
    assert hexdump(layer, dump=True).startswith(f"0000  00 00 00 {size:02X}")
    assert bytes(HadoopRPC(length=7))[:4] == b"\0\0\0\7"


@pytest.mark.parametrize("is_response", [False, True])
def test_layer_fuzz_varies_header_and_builds_valid_frames(is_response):
    random.seed(0)
    fuzzed = fuzz(HadoopRPC(is_response=is_response, method="getQueueInfo"))
    layers = [HadoopRPC(bytes(fuzzed)) for _ in range(20)]
    assert {layer.is_response for layer in layers} == {is_response}
    for name in ("call_id", "client_id", "retry_count"):
        assert len({getattr(layer, name) for layer in layers}) == 20


def test_layer_corrupt_frames_dissect_and_rebuild_unchanged(session_packets):
    generator = random.Random(0)
    for layer in generator.choices(list_layers(session_packets), k=1000):
        frame = bytearray(bytes(layer))
        frame[generator.randrange(min(len(frame), 120))] = generator.randrange(256)
        packet = HadoopRPC(bytes(frame))
        assert bytes(packet) == frame
        assert packet.summary()
    assert isinstance(HadoopRPC(bytes(layer)[:-1]), Raw)


def test_stream_socket_splits_and_joins_frames(session_packets):
    frames = [bytes(find_layer(session_packets, method, True)) for method in ("allocate", "getQueueInfo")]
    local, remote = socket.socketpair()
    with local, remote:
        remote.sendall(b"".join(frames))
        stream = StreamSocket(local, HadoopRPC)
        assert [bytes(stream.recv(10)), bytes(stream.recv())] == frames


@pytest.mark.needs("jdk17", "mvn")
def test_stream_socket_calls_real_resource_manager(cluster):
    host, _, port = cluster.rm.rpartition(":")
    context = HadoopRPCControl(body={"userInfo": {"effectiveUser": "alice"}, "protocol": CLIENT_PROTOCOL})
    application = {"application_id": {"id": 1, "cluster_timestamp": 1}}
    requests = [
        HadoopRPC(call_id=1, method="getQueueInfo", body={"queueName": "default"}),
        HadoopRPC(call_id=2, protocol=CLIENT_PROTOCOL, method="getApplicationReport", body=application),
        HadoopRPC(call_id=3, protocol=CLIENT_PROTOCOL, method="frobnicate", body=b""),
    ]
    with socket.create_connection((host, int(port))) as connection:
        stream = StreamSocket(connection, HadoopRPC)
        stream.send(HadoopRPCPreamble() / context)
        answered, unanswered = stream.sr(requests, timeout=30, verbose=False)
        metrics = stream.sr1(
            fuzz(HadoopRPC(method="getClusterMetrics", protocol_version=1)), timeout=30, verbose=False
        )
    responses = {request.call_id: response for request, response in answered}
    assert not unanswered
    assert responses[1].body["queueInfo"]["state"] == "Q_RUNNING"
    assert responses[2].exception.endswith(".ApplicationNotFoundException")
    assert responses[3].exception.endswith(".RpcNoSuchMethodException")
    assert metrics.body["cluster_metrics"]["num_node_managers"] == 1


def test_session_packets_share_no_mutable_field():
    edited, other = sniff(offline=str(SHELL), session=HadoopRPCSession, count=2)
    expected = bytes(other)
    edited[TCP].flags.S = edited[IP].flags.DF = True
    edited[TCP].options.append(("MSS", 1460))
    edited[IP].options.append(IPOption_NOP())
    assert bytes(other) == expected


def test_stream_socket_sr1_decodes_only_matching_response(session_packets):
    request, response = (find_layer(session_packets, "getQueueInfo", side) for side in (False, True))
    other_response = find_layer(session_packets, "getClusterMetrics", True)
    local, remote = socket.socketpair()

    def respond():
        remote.recv(4096)
        remote.sendall(bytes(other_response) + bytes(response))

    with local, remote:
        threading.Thread(target=respond).start()
        actual = StreamSocket(local, HadoopRPC).sr1(request, timeout=30, verbose=False)
    assert actual.body == next(call["response"] for call in truth(SHELL) if call["method"] == "getQueueInfo")
