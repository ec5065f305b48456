import io
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scapy.layers.inet import UDP, IPOption_NOP, fragment
from scapy.layers.inet6 import IPv6, IPv6ExtHdrHopByHop, Jumbo
from scapy.layers.l2 import ARP

from tests.capture.encapsulations import ENCAPSULATIONS, V6, encapsulate_packets
from tests.capture.packets import (
    START_MICROSECONDS,
    add_timestamps,
    build_ethernet,
    build_ip,
    build_tcp,
    encode_pcap,
    read_ipv4_packets,
    read_segments,
    strip_timestamps,
)
from yarnsniff.capture import CaptureFiles, decapsulation, fragments
from yarnsniff.capture.decoder import SNAP_LENGTH_PROBLEM


def decode(frames, link_type=101, **options):
    return read_segments(io.BytesIO(encode_pcap(add_timestamps(frames), link_type, **options)))


def decode_payloads(frames, link_type=101):
    return [payload for _, _, _, _, payload, *_ in decode(frames, link_type)[0]]


@pytest.mark.parametrize("name", ENCAPSULATIONS)
def test_decapsulation_any_wrapping_gives_same_segments(name):
    link_type, frames = encapsulate_packets(name, read_ipv4_packets())
    segments, counters = read_segments(io.BytesIO(encode_pcap(frames, link_type)))
    assert strip_timestamps(segments) == strip_timestamps(
        read_segments(io.BytesIO(encode_pcap(read_ipv4_packets())))[0]
    )
    assert not counters.problems


@pytest.mark.parametrize("name", ENCAPSULATIONS)
def test_decapsulation_truncated_packet_does_not_read_next_packet(name):
    link_type, frames = encapsulate_packets(name, add_timestamps([build_ip() / build_tcp(b"0123456789")] * 2))
    (expected,) = set(strip_timestamps(read_segments(io.BytesIO(encode_pcap(frames, link_type)))[0]))
    for snap in range(1, len(frames[0][1])):
        for *header, payload, missing in strip_timestamps(
            read_segments(io.BytesIO(encode_pcap(frames, link_type, snap=snap)))[0]
        ):
            assert (*header, payload + b"0123456789"[10 - missing :], 0) == expected


@given(
    st.sampled_from(list(ENCAPSULATIONS)),
    st.dictionaries(st.integers(0, 130), st.integers(0, 255), max_size=4),
)
def test_decapsulation_corrupt_header_does_not_raise(name, corrupt_bytes):
    link_type, frames = encapsulate_packets(name, add_timestamps([build_ip() / build_tcp()]))
    frame = bytes(corrupt_bytes.get(offset, byte) for offset, byte in enumerate(frames[0][1]))
    assert decode([frame], link_type)[1].packet_count == 1


def test_decoder_pure_ack_is_omitted():
    frames = [
        layer / build_tcp(b"", flags=flags)
        for layer in (build_ip(), IPv6(**V6))
        for flags in ("A", "S", "FA", "R")
    ]
    assert [packet_number for *_, packet_number in decode(frames)[0]] == [2, 3, 4, 6, 7, 8]


def test_decoder_ip_and_tcp_options_are_not_payload():
    assert decode_payloads(
        [build_ip(options=[IPOption_NOP()] * 4) / build_tcp(options=[("Timestamp", (1, 2))])]
    ) == [b"hello"]


@pytest.mark.parametrize(
    "header",
    [build_ip(len=0), IPv6(plen=0, **V6), IPv6(plen=0, **V6) / IPv6ExtHdrHopByHop(options=[Jumbo()])],
)
def test_decoder_big_tcp_packet_gives_complete_payload(header):
    assert decode_payloads([bytes(header / build_tcp(b"")) + bytes(80_000)]) == [bytes(80_000)]


def test_decoder_short_snap_length_reports_missing_size():
    segments, counters = decode([build_ip() / build_tcp(bytes(100)), build_ip() / build_tcp(b"")], snap=50)
    assert [(payload, missing_size) for *_, payload, missing_size, _, _ in segments] == [(bytes(10), 90)]
    assert counters.problems == {SNAP_LENGTH_PROBLEM: 1}


def test_decoder_undecodable_packets_are_counted():
    nested_packet = build_ip() / build_tcp()
    for _ in range(decapsulation.MAX_LAYERS):
        nested_packet = build_ip() / nested_packet
    segments, counters = decode(
        [build_ip() / build_tcp(dataofs=2), nested_packet, fragment(build_ip() / build_tcp(bytes(99)), 48)[0]]
    )
    assert not segments
    assert counters.problems == {
        decapsulation.MALFORMED_HEADER_PROBLEM: 1,
        decapsulation.TOO_MANY_LAYERS_PROBLEM: 1,
        fragments.MISSING_FRAGMENT_PROBLEM: 1,
    }


def test_reassembly_reused_identifier_does_not_mix_datagrams():
    old, new = (fragment(build_ip(id=5) / build_tcp(letter * 60), 48) for letter in (b"a", b"b"))
    assert decode_payloads([old[0], *new]) == [b"b" * 60]
    late = [(START_MICROSECONDS, bytes(old[0])), (START_MICROSECONDS + 60 * 10**6, bytes(new[1]))]
    assert not read_segments(io.BytesIO(encode_pcap(late)))[0]


def test_reassembly_above_memory_limit_discards_oldest(monkeypatch):
    monkeypatch.setattr(fragments, "MAX_BUFFERED_BYTES", 2000)
    pairs = [fragment(build_ip(id=number) / build_tcp(bytes([number]) * 60), 48) for number in range(10)]
    assert decode_payloads([pair[0] for pair in pairs] + [pairs[9][1], pairs[0][1]]) == [bytes([9]) * 60]


@pytest.mark.parametrize("name", ["cooked v2", "vxlan"])
def test_keep_packets_payload_offset_locates_payload(name):
    link_type, frames = encapsulate_packets(name, read_ipv4_packets())
    (batch,) = CaptureFiles([io.BytesIO(encode_pcap(frames, link_type))], keep_packets=True)
    assert [packet.data for packet in batch.packets] == [frame for _, frame in frames]
    for flow, _, _, _, payload, _, _, number in batch.segments:
        packet = batch.packets[number - 1]
        assert (packet.flow, packet.data[packet.payload_offset :]) == (flow, payload)


def test_capture_files_common_traffic_does_not_import_scapy():
    frames = [
        build_ethernet() / ARP(psrc="10.0.0.1", hwsrc="02:00:00:00:00:01"),
        build_ethernet() / build_ip() / UDP(),
        build_ethernet(type=0x88CC) / bytes(50),
        build_ethernet() / build_ip() / build_tcp(),
    ]
    program = (
        "import sys; from yarnsniff.capture import CaptureFiles; source = CaptureFiles(['-']);"
        "print(sum(len(b.segments) for b in source), len(source.counters.problems), 'scapy' in sys.modules)"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", program], input=encode_pcap(add_timestamps(frames), 1)
    )
    assert output.split() == [b"1", b"0", b"False"]
