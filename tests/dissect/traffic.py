"""Captures and synthetic connections as lists of segments, which tests modify and feed to the dissector."""

import struct
from functools import cache
from typing import NamedTuple

from tests.support import CAPTURES, comparable, truth
from yarnsniff.capture import Batch, CaptureFiles
from yarnsniff.capture.segment import ACK, FIN, RST, SYN, reverse_flow
from yarnsniff.dissect import Call, Dissector


class Segment(NamedTuple):
    flow: bytes
    sequence: int
    ack_number: int
    flags: int
    payload: bytes
    truncated_size: int = 0
    time: float = 0.0
    packet_number: int = 0

    def slice_payload(self, start, end=None):
        """Return a segment with the payload bytes from `start` to `end`."""
        is_last = end is None or end >= len(self.payload)
        return self._replace(
            sequence=(self.sequence + start) % 2**32,
            payload=self.payload[start:end],
            flags=self.flags if is_last else self.flags & ~(FIN | RST),
        )


@cache
def load_segments(name):
    return [Segment(*segment) for batch in CaptureFiles([CAPTURES / name]) for segment in batch.segments]


@cache
def load_expected_calls(name):
    return comparable(truth(CAPTURES / name))


def dissect(segments, batch_size=10**9, dissector=None):
    dissector = dissector or Dissector(show_secrets=True)
    numbered = [segment._replace(packet_number=number) for number, segment in enumerate(segments, 1)]
    results, now = [], 0.0
    for start in range(0, len(numbered), batch_size):
        batch = numbered[start : start + batch_size]
        now = max(now, *(segment.time for segment in batch))
        results += dissector.feed(Batch(batch, now, batch[-1].packet_number))
    return results + dissector.finish()


def to_records(results):
    return [result.to_dict() for result in results if isinstance(result, Call)]


def dissect_to_comparable(segments, **options):
    return comparable(to_records(dissect(segments, **options)))


def assert_subset(results, expected):
    """Assert that each call with a method matches `expected`, and has a problem if a value is missing."""
    calls = [call for call in results if isinstance(call, Call)]
    incomplete_keys = {(call.client, call.server, call.call_id) for call in calls if call.problem}
    for key, actual in comparable(to_records(calls)).items():
        for name, value in actual.items():
            if value != expected[key][name]:
                assert value in (None, "NO_RESPONSE"), (key, name)
                assert key in incomplete_keys, (key, name)


class SyntheticConnection:
    """A synthetic TCP connection."""

    def __init__(self, client_port=40000, initial_sequence=1000, time=0.0, has_handshake=True):
        self.flow = (
            bytes([10, 0, 0, 1, 10, 0, 0, 2]) + client_port.to_bytes(2, "big") + (8032).to_bytes(2, "big")
        )
        self.next_sequence = {True: initial_sequence, False: initial_sequence + 5_000_000}
        self.time = time
        self.segments = []
        if has_handshake:
            self.send(True, b"", SYN)
            self.send(False, b"", SYN | ACK)

    def send(self, from_client, payload, flags=ACK, delay=0.001):
        self.time += delay
        flow = self.flow if from_client else reverse_flow(self.flow)
        sequence, acknowledged = (
            self.next_sequence[from_client] % 2**32,
            self.next_sequence[not from_client] % 2**32,
        )
        self.segments.append(Segment(flow, sequence, acknowledged, flags, payload, 0, self.time))
        self.next_sequence[from_client] += len(payload) + bool(flags & (SYN | FIN))
        return self.segments[-1]

    def close(self):
        self.send(True, b"", FIN | ACK)
        self.send(False, b"", FIN | ACK)
        return self.segments


def write_capture(directory, segments):
    """Write IPv4 `segments` to a pcap file of raw IP packets in `directory`, and return its path."""
    path = directory / "synthetic.pcap"
    with path.open("wb") as file:
        file.write(struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 262144, 101))
        for flow, sequence, acknowledged, flags, payload, _, time, _ in segments:
            size = 40 + len(payload)
            file.write(struct.pack("<IIII", *divmod(round(time * 1e6), 10**6), size, size))
            file.write(struct.pack("!BBHIBBH", 0x45, 0, size, 0, 64, 6, 0) + flow)
            file.write(struct.pack("!IIBBHI", sequence, acknowledged, 0x50, flags, 65535, 0) + payload)
    return path
