"""Fuzz targets for capture files and TCP reassembly."""

import io
import struct
from functools import cache
from random import Random

from tests.capture import packets
from tests.capture.encapsulations import ENCAPSULATIONS, encapsulate_packets
from tests.dissect.traffic import Segment, SyntheticConnection, dissect
from tests.fuzz import rpc
from tests.support import CAPTURES
from yarnsniff.capture import CaptureFiles
from yarnsniff.capture.formats import is_pcap_or_pcapng
from yarnsniff.capture.segment import ACK, FIN, RST, SYN
from yarnsniff.capture.writer import PcapngWriter, get_defragmented_packets
from yarnsniff.dissect import Dissector

INPUT_HEADER = struct.Struct("<BI")  # options, and the first sequence number
SEND = struct.Struct("<BBBB")  # frame index, offset in the frame, size, and fault flags
LOSSY, HAS_SYN, LEGACY = 1, 2, 8  # options; bits 2 and 3 select the conversation
CONVERSATIONS = ["3.4.2-shell.pcap", "2.2.0-jobs.pcap", "legacy/0.23.1-v5.pcap", "legacy/2.0.5-v8-sasl.pcap"]
FRAME_COUNT = 14
TRUNCATE, WAIT, LONG_WAIT = 8, 16, 32  # fault flags, in addition to FIN, SYN and RST


def run_capture(data):
    """Check that the packets of the capture `data` can be written, and are read back unchanged."""
    if not is_pcap_or_pcapng(data):
        return  # it would go to a decompressor or to Wireshark
    dissector, copy, segments = Dissector(), io.BytesIO(), []
    writer = PcapngWriter(copy)
    for batch in CaptureFiles([io.BytesIO(data)], keep_packets=True):
        rpc.check_output(dissector.feed(batch))
        segments += batch.segments
        get_defragmented_packets(batch)
        for packet in batch.packets:
            writer.write(packet)
    rpc.check_output(dissector.finish())
    copy.seek(0)
    if segments and not any(packet.payload_offset is None for packet in batch.packets if packet.flow):
        assert packets.strip_timestamps(packets.read_segments(copy)[0]) == packets.strip_timestamps(segments)


def iter_capture_seeds():
    records = packets.read_ipv4_packets()[:8]
    for name in ENCAPSULATIONS:
        link_type, frames = encapsulate_packets(name, records)
        yield packets.encode_pcap(frames, link_type)
    yield packets.encode_pcap(records, order=">", nano=True, snap=80)
    for order in "<>":
        options = struct.pack(order + "HHB3xHHq", 9, 1, 6, 14, 8, 60)
        blocks = [packets.encode_section_header(order), packets.encode_interface_block(101, options, order)]
        blocks += [packets.encode_packet_block(0, time, data, order) for time, data in records]
        blocks.append(
            packets.encode_block(3, struct.pack(order + "I", len(records[0][1])) + records[0][1], order)
        )
        yield b"".join(blocks)
    yield from (path.read_bytes()[:2048] for path in sorted(CAPTURES.glob("*.pcap*")))


@cache
def _read_conversation(options):
    """Return the direction and bytes of the first frames of a real AM connection."""
    connections = rpc.read_connections(CAPTURES / CONVERSATIONS[options >> 2 & 3])
    messages = next(
        part
        for part in connections
        if any(message.call and message.call.method == "allocate" for message in part)
    )
    return [(message.from_client, message.frame) for message in messages[:FRAME_COUNT]]


def run_tcp(data):
    """Send parts of a real conversation in the order that `data` gives, and check the reassembled frames.

    Unless the options have LOSSY, the complete conversation follows, and each frame must be emitted once.
    """
    options, start = INPUT_HEADER.unpack(data[: INPUT_HEADER.size].ljust(INPUT_HEADER.size, b"\0"))
    wire = SyntheticConnection(initial_sequence=start, has_handshake=options & HAS_SYN)
    segments, sent = list(wire.segments), _read_conversation(options)
    frame_segments = [wire.send(*segment, delay=0) for segment in sent]
    sends, time = data[INPUT_HEADER.size :], wire.time
    for frame_index, offset, size, faults in SEND.iter_unpack(sends[: len(sends) - len(sends) % SEND.size]):
        segment = frame_segments[frame_index % len(frame_segments)]
        offset %= len(segment.payload)
        part = segment.slice_payload(offset, offset + size + 1 if size < 200 else None)
        if options & LOSSY:
            time += 0.6 * bool(faults & WAIT) + 200 * bool(faults & LONG_WAIT)
            part = _apply_faults(part, faults)
        segments.append(part._replace(time=time))
    messages = []
    dissect(
        segments if options & LOSSY else segments + frame_segments, 3, Dissector(on_message=messages.append)
    )
    # Without a SYN, a legacy response split in its first bytes is not recognized, and is reported as lost.
    is_exact = not options & LOSSY and (options & HAS_SYN or not options & LEGACY)
    for is_client in (True, False):
        frames = [frame for from_client, frame in sent if from_client == is_client]
        actual = [message.frame for message in messages if message.from_client == is_client]
        assert all(any(frame.startswith(start) for frame in frames) for start in actual)
        if is_client and actual[:1] != frames[:1]:
            del frames[0]  # the preamble is skipped if the dialect is detected from the server's data
        assert not is_exact or actual == frames


def _apply_faults(part: Segment, faults):
    captured_size = len(part.payload) // 2 if faults & TRUNCATE else len(part.payload)
    return part._replace(
        sequence=(part.sequence - bool(faults & SYN)) % 2**32,
        flags=ACK | faults & (FIN | SYN | RST),
        payload=part.payload[:captured_size],
        truncated_size=len(part.payload) - captured_size,
    )


def iter_tcp_seeds():
    complete_sends = [SEND.pack(frame_index, 0, 255, 0) for frame_index in range(FRAME_COUNT)]
    for options in range(16):
        for start in (1000, 2**32 - 300):
            yield INPUT_HEADER.pack(options, start) + b"".join(complete_sends)
            yield INPUT_HEADER.pack(options, start) + b"".join(
                Random(start).sample(complete_sends, len(complete_sends))
            )
