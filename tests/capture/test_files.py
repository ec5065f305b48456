import bz2
import gzip
import io
import lzma
import os
import random
import resource
import socket
import struct
import subprocess
import zlib
from compression import zstd

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scapy.layers.inet import TCP
from scapy.utils import PcapReader

from tests.capture.packets import (
    REAL_CAPTURE,
    START_MICROSECONDS,
    add_timestamps,
    build_ethernet,
    build_ip,
    build_tcp,
    encode_block,
    encode_interface_block,
    encode_packet_block,
    encode_pcap,
    encode_section_header,
    read_ipv4_packets,
    read_segments,
    strip_timestamps,
)
from tests.support import CAPTURES
from yarnsniff.capture import CaptureFiles, wireshark
from yarnsniff.capture.files import SKIPPED_FILE_PROBLEM
from yarnsniff.capture.shards import split_batch
from yarnsniff.capture.writer import PcapngWriter
from yarnsniff.errors import YarnsniffError

PACKETS = read_ipv4_packets()
SEGMENTS = read_segments(io.BytesIO(encode_pcap(PACKETS)))[0]
HELLO = bytes(build_ip() / build_tcp())
TRUNCATED_PROBLEMS = {"truncated files, read up to the error": 1}
CORRUPT_PROBLEMS = {"corrupt files, read up to the error": 1}


def encode_pcapng(packets):
    return (
        encode_section_header()
        + encode_interface_block(101)
        + b"".join(encode_packet_block(0, *packet) for packet in packets)
    )


def read_with_scapy(path):
    with PcapReader(str(path)) as reader:
        for number, packet in enumerate(reader, 1):
            if (header := packet.getlayer(TCP)) is None:
                continue
            network, payload = header.underlayer, header.original[header.dataofs * 4 :]
            family = socket.AF_INET if network.version == 4 else socket.AF_INET6
            flow = socket.inet_pton(family, network.src) + socket.inet_pton(family, network.dst)
            flow += struct.pack("!HH", header.sport, header.dport)
            if payload or header.flags & "SFR":
                yield flow, header.seq, header.ack, int(header.flags), payload, 0, float(packet.time), number


@pytest.mark.parametrize("name", ["3.4.2-shell.pcap", "3.4.2-ipv6.pcap", "2.10.2-mapreduce.pcapng"])
def test_read_real_capture_matches_scapy(name):
    assert read_segments(CAPTURES / name)[0] == list(read_with_scapy(CAPTURES / name))


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("nano", [False, True])
def test_pcap_any_byte_order_and_resolution_gives_same_segments(order, nano):
    assert read_segments(io.BytesIO(encode_pcap(PACKETS, order=order, nano=nano)))[0] == SEGMENTS


def test_pcapng_mixed_sections_interfaces_and_blocks_are_read():
    nanoseconds = struct.pack(">HHB3x", 9, 1, 9)
    binary_with_offset = struct.pack("<HHB3xHHq", 9, 1, 0x83, 14, 8, 100)
    capture = [
        encode_section_header(">")
        + encode_interface_block(1, nanoseconds, ">")
        + encode_interface_block(101, order=">"),
        encode_packet_block(0, 1_500_000_000, bytes(build_ethernet() / build_ip() / build_tcp()), ">"),
        encode_block(0xBAD, b"custom", ">"),
        encode_packet_block(1, -2_500_000, HELLO, ">"),
        encode_section_header()
        + encode_interface_block(101, binary_with_offset)
        + encode_interface_block(253),
        encode_packet_block(0, 12, HELLO) + encode_packet_block(1, 0, HELLO),
        encode_block(2, struct.pack("<HH4I", 0, 0, 0, 16, len(HELLO), len(HELLO)) + HELLO),
        encode_block(3, struct.pack("<I", len(HELLO)) + HELLO),
    ]
    segments, counters = read_segments(io.BytesIO(b"".join(capture)))
    assert [(payload, time) for *_, payload, _, time, _ in segments] == [
        (b"hello", time) for time in (1.5, -2.5, 101.5, 102, 102)
    ]
    assert counters.problems == {"packets of link type NETLINK (253)": 1}


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress, zstd.compress])
def test_compression_without_suffix_is_detected_from_content(compress, tmp_path):
    data = encode_pcap(PACKETS)
    (tmp_path / "x").write_bytes(compress(data[:5000]) + compress(data[5000:]))
    segments, counters = read_segments(tmp_path / "x")
    assert segments == SEGMENTS
    assert counters.bytes_read == counters.bytes_total == (tmp_path / "x").stat().st_size


@pytest.mark.parametrize("container", [encode_pcap, encode_pcapng])
@given(cut=st.integers(1, len(HELLO) + 15))
def test_read_truncated_file_keeps_earlier_packets(container, cut):
    segments, counters = read_segments(io.BytesIO(container(add_timestamps([HELLO] * 3))[:-cut]))
    assert (len(segments), counters.problems) == (2, TRUNCATED_PROBLEMS)


@pytest.mark.parametrize("compress", [gzip.compress, lzma.compress])
def test_read_truncated_compressed_file_keeps_earlier_packets(compress):
    segments, counters = read_segments(io.BytesIO(compress(encode_pcap(PACKETS))[:-4]))
    assert (segments, counters.problems) == (SEGMENTS, TRUNCATED_PROBLEMS)


@pytest.mark.parametrize("container", [encode_pcap, encode_pcapng])
@pytest.mark.parametrize("tail", [bytes(4096), b"\xff" * 4096])
def test_read_corrupt_tail_keeps_earlier_packets(container, tail):
    segments, counters = read_segments(io.BytesIO(container(PACKETS) + tail))
    assert (segments, counters.packet_count, counters.problems) == (SEGMENTS, len(PACKETS), CORRUPT_PROBLEMS)


@pytest.mark.parametrize(
    ("container", "header_size", "length_offset"),
    [(encode_pcap, 24, 8), (encode_pcapng, 48, 4), (encode_pcapng, 48, 20)],
)
@pytest.mark.parametrize("packet_index", [1, 2])
@pytest.mark.parametrize("byte_index", range(4))
def test_read_corrupt_length_keeps_earlier_packets_and_counts_file(
    container, header_size, length_offset, packet_index, byte_index
):
    data = bytearray(container(add_timestamps([HELLO] * 3)))
    intact_segments = read_segments(io.BytesIO(data))[0]
    record_size = (len(data) - header_size) // 3
    data[header_size + packet_index * record_size + length_offset + byte_index] ^= 0xFF
    segments, counters = read_segments(io.BytesIO(data))
    assert segments == intact_segments[:packet_index]
    assert counters.problems in (TRUNCATED_PROBLEMS, CORRUPT_PROBLEMS)


@pytest.mark.parametrize("container", [encode_pcap, encode_pcapng])
@given(corrupt_bytes=st.dictionaries(st.integers(4, 200), st.integers(0, 255), max_size=5))
def test_read_random_corruption_raises_only_one_line_errors(container, corrupt_bytes):
    data = bytes(
        corrupt_bytes.get(index, byte) for index, byte in enumerate(container(add_timestamps([HELLO] * 3)))
    )
    try:
        assert len(read_segments(io.BytesIO(data))[0]) <= 3
    except YarnsniffError as error:
        assert "\n" not in str(error)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "empty"),
        (gzip.compress(b""), "empty"),
        (b"12:00:00.1 IP a > b: Flags [S]\n", "not a capture file but text"),
        (b'{"yarnsniff_session": 1}\n', "not a capture file but a session file"),
        (encode_pcap([]).decode("latin-1").encode("utf-16"), "UTF-16"),
        (random.Random(1).randbytes(5000), "not a capture file"),
        (b"\x1f\x8b" + bytes(50), "corrupt"),
        (encode_pcap([])[:10], "truncated inside its header"),
        (encode_pcap(add_timestamps([HELLO]), 253), r"link type NETLINK \(253\)"),
        (
            encode_section_header() + encode_interface_block(60000) + encode_packet_block(0, 0, HELLO),
            "link type 60000",
        ),
    ],
    ids=range(11),
)
def test_read_invalid_file_raises_with_name_and_cause(content, cause, tmp_path):
    if content is not None:
        (tmp_path / "bad").write_bytes(content)
    with pytest.raises(YarnsniffError, match=f"bad: .*{cause}"):
        read_segments(tmp_path / "bad")


@pytest.mark.parametrize(("seconds", "now"), [((5, 9, 8), 8), ((5, 10**8, 6), 6)])
def test_current_time_after_invalid_timestamp_recovers(seconds, now):
    (batch,) = CaptureFiles([io.BytesIO(encode_pcap((second * 10**6, HELLO) for second in seconds))])
    assert batch.current_time == now


@pytest.mark.parametrize("data", [encode_pcap([]), encode_section_header()])
def test_read_capture_without_packets_reports_no_problem(data):
    segments, counters = read_segments(io.BytesIO(data))
    assert (segments, counters.packet_count, counters.problems) == ([], 0, {})


def test_read_rotated_files_in_any_order_gives_one_stream(tmp_path):
    names = random.Random(2).sample(range(1000), len(PACKETS) // 2 + 1)
    for name, index in zip(names, range(0, len(PACKETS), 2), strict=False):
        data = (encode_pcap, encode_pcapng)[name % 2](PACKETS[index : index + 2])
        (tmp_path / str(name)).write_bytes(gzip.compress(data) if name % 3 else data)
    (tmp_path / "README").write_text("Taken on the gateway.\n")
    (tmp_path / "just-rotated").touch()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 20, limits[1]))
    try:
        segments, counters = read_segments(tmp_path, tmp_path / str(names[0]))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert (segments, counters.problems) == (SEGMENTS, {SKIPPED_FILE_PROBLEM: 2})
    assert counters.bytes_read == counters.bytes_total


def test_read_growing_file_stops_at_initial_size(tmp_path):
    (tmp_path / "open").write_bytes(encode_pcap(PACKETS[:100]))
    source = CaptureFiles([tmp_path / "open"])
    (tmp_path / "open").write_bytes(encode_pcap(PACKETS))
    assert [batch.last_packet_number for batch in source] == [100]


def test_read_directory_without_captures_raises(tmp_path):
    (tmp_path / "README").write_text("Nothing here.\n")
    with pytest.raises(YarnsniffError, match="README: not a capture"):
        read_segments(tmp_path)


def test_read_large_overlapping_files_merges_by_timestamp(tmp_path):
    packets = add_timestamps(
        bytes(build_ip(len=0) / build_tcp(b"")) + number.to_bytes(2, "big") * 700 for number in range(3000)
    )
    file_indices = random.Random(3).choices(range(2), weights=[1, 2], k=len(packets))
    for file_index, (link_type, header) in enumerate([(101, b""), (1, bytes(build_ethernet(type=0x0800)))]):
        chosen = [
            (time, header + data)
            for (time, data), index in zip(packets, file_indices, strict=True)
            if index == file_index
        ]
        (tmp_path / str(file_index)).write_bytes(encode_pcap(chosen, link_type))
    assert [
        int.from_bytes(payload[:2], "big") for *_, payload, _, _, _ in read_segments(tmp_path)[0]
    ] == list(range(3000))


@pytest.mark.parametrize("compressed", [False, True])
def test_read_open_pipe_yields_packets_before_eof(compressed):
    data = encode_pcap(add_timestamps([HELLO]))
    if compressed:
        compressor = zlib.compressobj(wbits=31)
        data = compressor.compress(data) + compressor.flush(zlib.Z_SYNC_FLUSH)
    readable, writable = os.pipe()
    with open(readable, "rb") as pipe:
        with open(writable, "wb", buffering=0) as sender:
            batches = iter(CaptureFiles([pipe]))
            assert next(batches).is_idle
            sender.write(data)
            first = next(batch for batch in batches if batch.segments)
            assert (first.is_idle, first.last_packet_number, first.current_time) == (
                True,
                1,
                START_MICROSECONDS / 1e6,
            )
            assert next(batches).is_idle
        assert not any(batch.segments for batch in batches)


@pytest.mark.parametrize("name", ["3.4.2-lossy.pcap.xz", "3.4.2-ipv6.pcap"])
def test_shards_partition_connections_and_share_batch_boundaries(name):
    unsharded = list(CaptureFiles([CAPTURES / name], keep_packets=True))
    shards = list(zip(*(split_batch(batch, 2) for batch in unsharded), strict=True))
    for batch, *parts in zip(unsharded, *shards, strict=True):
        assert {(part.current_time, part.last_packet_number) for part in parts} == {
            (batch.current_time, batch.last_packet_number)
        }
        assert sorted(parts[0].segments + parts[1].segments) == sorted(batch.segments)
        assert sorted(parts[0].packets + parts[1].packets) == batch.packets
    first, second = (
        {frozenset([flow[-4:-2], flow[-2:]]) for batch in shard for flow, *_ in batch.segments}
        for shard in shards
    )
    assert first and second and not first & second


def test_writer_round_trip_keeps_packets_link_types_and_comments(tmp_path):
    sources = [
        io.BytesIO(encode_pcap(add_timestamps([build_ethernet() / build_ip() / build_tcp()]), 1)),
        io.BytesIO(encode_pcap(PACKETS[:20], snap=60)),
    ]
    packets = [packet for batch in CaptureFiles(sources, keep_packets=True) for packet in batch.packets]
    with open(tmp_path / "out", "wb") as file:
        writer = PcapngWriter(file)
        for packet in packets:
            writer.write(packet, [f"número {packet.number}"])
    with PcapReader(str(tmp_path / "out")) as reader:
        assert [
            (packet.original, packet.wirelen, float(packet.time), packet.comment.decode(), TCP in packet)
            for packet in reader
        ] == [
            (packet.data, packet.wire_length, packet.time, f"número {packet.number}", True)
            for packet in packets
        ]


@given(st.integers(-(10**12), 4 * 10**18))
def test_writer_nanosecond_capture_keeps_timestamps(ticks):
    capture = (
        encode_section_header()
        + encode_interface_block(101, struct.pack("<HHB3x", 9, 1, 9))
        + encode_packet_block(0, ticks, HELLO)
    )
    (batch,) = CaptureFiles([io.BytesIO(capture)], keep_packets=True)
    PcapngWriter(written := io.BytesIO()).write(*batch.packets)
    assert read_segments(io.BytesIO(written.getvalue()))[0] == batch.segments


@pytest.mark.needs("tshark")
class TestWireshark:
    def test_display_filter_valid_selects_packets(self):
        data = lzma.compress(encode_pcap(PACKETS) + bytes([1] * 3))
        segments, counters = read_segments(io.BytesIO(data), display_filter="tcp.port == 8030")
        port = (8030).to_bytes(2, "big")
        assert strip_timestamps(segments) == strip_timestamps(
            (flow, *rest) for flow, *rest in SEGMENTS if port in (flow[8:10], flow[10:])
        )
        assert segments
        assert counters.problems == TRUNCATED_PROBLEMS

    def test_display_filter_invalid_is_named_in_error(self):
        with pytest.raises(YarnsniffError, match=r"display filter 'tcp\.prot == 1': .*tcp\.prot"):
            read_segments(REAL_CAPTURE, display_filter="tcp.prot == 1")

    @pytest.mark.needs("editcap")
    @pytest.mark.parametrize("file_format", ["snoop", "netmon2", "modpcap"])
    def test_read_wireshark_only_format_gives_same_segments(self, file_format, tmp_path):
        header = bytes(build_ethernet(type=0x0800))
        (tmp_path / "plain").write_bytes(encode_pcap([(time, header + data) for time, data in PACKETS], 1))
        subprocess.run(["editcap", "-F", file_format, tmp_path / "plain", tmp_path / "other"], check=True)
        assert strip_timestamps(read_segments(tmp_path / "other")[0]) == strip_timestamps(SEGMENTS)

    def test_read_erf_without_magic_number_gives_same_segments(self):
        link = bytes(2) + bytes(build_ethernet(type=0x0800))
        data = b"".join(
            struct.pack("<Q", (time << 32) // 10**6)
            + struct.pack("!BBHHH", 2, 4, 16 + len(link + packet), 0, len(link + packet) + 2)
            + link
            + packet
            for time, packet in PACKETS
        )
        assert strip_timestamps(read_segments(io.BytesIO(data))[0]) == strip_timestamps(SEGMENTS)


def test_read_without_tshark_names_missing_program(monkeypatch):
    monkeypatch.setattr(wireshark, "find_tshark", lambda: None)
    with pytest.raises(YarnsniffError, match="display filter needs Wireshark's tshark"):
        read_segments(REAL_CAPTURE, display_filter="tcp")
    with pytest.raises(YarnsniffError, match=r"snoop.* need Wireshark's tshark"):
        read_segments(io.BytesIO(b"snoop\0\0\0\0\0\0\2\0\0\0\4"))
