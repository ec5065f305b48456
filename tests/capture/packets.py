"""Builds test captures with struct and scapy, independently of the code under test."""

import struct

from scapy.layers.inet import IP, TCP
from scapy.layers.l2 import Ether
from scapy.utils import RawPcapReader

from tests.support import CAPTURES
from yarnsniff.capture import CaptureFiles

REAL_CAPTURE = CAPTURES / "3.4.2-shell.pcap"
MACS = {"src": "02:00:00:00:00:01", "dst": "02:00:00:00:00:02"}
START_MICROSECONDS = 1_700_000_000_000_000


def build_tcp(payload=b"hello", **fields):
    return TCP(**{"sport": 40000, "dport": 8030, "seq": 7, "ack": 9, "flags": "PA", **fields}) / payload


def build_ip(**fields):
    return IP(**{"src": "10.0.0.1", "dst": "10.0.0.2", **fields})


def build_ethernet(**fields):
    return Ether(**MACS, **fields)


def add_timestamps(frames):
    """Return `frames` as (microseconds, bytes) pairs, one microsecond apart."""
    return [(START_MICROSECONDS + index, bytes(frame)) for index, frame in enumerate(frames)]


def read_ipv4_packets(path=REAL_CAPTURE):
    """Return the IPv4 packets of a pcap file as (microseconds, bytes) pairs."""
    with RawPcapReader(str(path)) as reader:
        link_size = {1: 14, 113: 16, 276: 20}[reader.linktype]
        return [
            (metadata.sec * 10**6 + metadata.usec, data[link_size:])
            for data, metadata in reader
            if data[link_size] == 0x45
        ]


def encode_pcap(packets, link_type=101, order="<", nano=False, snap=1 << 20):
    magic, scale = (0xA1B23C4D, 1000) if nano else (0xA1B2C3D4, 1)
    return struct.pack(order + "IHHIIII", magic, 2, 4, 0, 0, snap, link_type) + b"".join(
        struct.pack(order + "4I", time // 10**6, time % 10**6 * scale, len(data[:snap]), len(data))
        + data[:snap]
        for time, data in packets
    )


def encode_block(block_type, body, order="<"):
    body += bytes(-len(body) % 4)
    return (
        struct.pack(order + "II", block_type, len(body) + 12)
        + body
        + struct.pack(order + "I", len(body) + 12)
    )


def encode_section_header(order="<"):
    return encode_block(0x0A0D0D0A, struct.pack(order + "IHHq", 0x1A2B3C4D, 1, 0, -1), order)


def encode_interface_block(link_type, options=b"", order="<"):
    return encode_block(1, struct.pack(order + "HHI", link_type, 0, 0) + options, order)


def encode_packet_block(index, ticks, data, order="<"):
    header = struct.pack(order + "IiIII", index, ticks >> 32, ticks & 0xFFFFFFFF, len(data), len(data))
    return encode_block(6, header + data, order)


def read_segments(*inputs, **options):
    """Return the segments and the counters of the captures `inputs`."""
    source = CaptureFiles(inputs, **options)
    return [segment for batch in source for segment in batch.segments], source.counters


def strip_timestamps(segments):
    """Return `segments` without their timestamps and packet numbers."""
    return [segment[:6] for segment in segments]
