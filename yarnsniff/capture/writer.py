"""Writes packets as pcapng."""

from collections.abc import Iterable
from struct import Struct, pack
from typing import IO

from yarnsniff.capture.formats import (
    BYTE_ORDER_MAGIC,
    COMMENT_OPTION,
    ENHANCED_PACKET_BLOCK,
    INTERFACE_BLOCK,
    SECTION_HEADER_BLOCK,
    TIME_RESOLUTION_OPTION,
)
from yarnsniff.capture.link_types import RAW
from yarnsniff.capture.segment import Batch, Packet, Segment

_MAX_OPTION_LENGTH = 0xFFFF
_NANOSECOND_RESOLUTION = pack("<HHB7x", TIME_RESOLUTION_OPTION, 1, 9)
_MAX_SECONDS = 2**63 // 10**9 - 1
_PADDING = [bytes(-length % 4) for length in range(4)]
_pack_packet_header = Struct("<3Ii3I").pack


def _encode_comments(comments: Iterable[str]) -> bytes:
    """Encode the options of a block, with one comment option for each of `comments`."""
    options = b""
    for comment in comments:
        text = comment.encode(errors="replace")[:_MAX_OPTION_LENGTH]
        options += pack("<HH", COMMENT_OPTION, len(text)) + text + _PADDING[len(text) & 3]
    return options and options + bytes(4)


def _encode_block(block_type: int, body: bytes) -> bytes:
    """Encode a pcapng block. The length of `body` must be a multiple of 4."""
    size = pack("<I", len(body) + 12)
    return pack("<I", block_type) + size + body + size


def encode_packet_block(time: float, data: bytes, wire_length: int, comments: Iterable[str] = ()) -> bytes:
    """Encode a packet for `PcapngWriter.write_block`, which sets its interface."""
    length, nanoseconds = len(data), _convert_to_nanoseconds(time)
    trailer = _PADDING[length & 3] + _encode_comments(comments) if comments else _PADDING[length & 3]
    size = 32 + length + len(trailer)
    header = _pack_packet_header(
        ENHANCED_PACKET_BLOCK, size, 0, nanoseconds >> 32, nanoseconds & 0xFFFFFFFF, length, wire_length
    )
    return b"".join((header, data, trailer, header[4:8]))


def _convert_to_nanoseconds(time: float) -> int:
    """Convert `time` to integer nanoseconds, or to 0 if it is out of range.

    A float lacks nanosecond precision, so a time that equals a whole microsecond is written as exactly that.
    """
    seconds = int(time // 1)
    if abs(seconds) > _MAX_SECONDS:
        return 0
    microseconds = round((time - seconds) * 1e6)
    is_exact = seconds + microseconds / 1e6 == time
    return seconds * 10**9 + (microseconds * 1000 if is_exact else round((time - seconds) * 1e9))


class PcapngWriter:
    """Writes one pcapng section, with one interface per link type and nanosecond timestamps."""

    def __init__(self, file: IO[bytes], comments: Iterable[str] = ()) -> None:
        self._file = file
        self._interfaces: dict[int, int] = {}
        header = pack("<IHHq", BYTE_ORDER_MAGIC, 1, 0, -1)
        file.write(_encode_block(SECTION_HEADER_BLOCK, header + _encode_comments(comments)))

    def write(self, packet: Packet, comments: Iterable[str] = ()) -> None:
        self.write_block(
            packet.link_type, encode_packet_block(packet.time, packet.data, packet.wire_length, comments)
        )

    def write_block(self, link_type: int, block: bytes) -> None:
        """Write `block`, a result of `encode_packet_block`, on the interface of `link_type`."""
        interface = self._interfaces.get(link_type)
        if interface is None:
            self._file.write(
                _encode_block(INTERFACE_BLOCK, pack("<HHI", link_type, 0, 0) + _NANOSECOND_RESOLUTION)
            )
            interface = self._interfaces[link_type] = len(self._interfaces)
        self._file.write(block[:8] + pack("<I", interface) + block[12:] if interface else block)


def get_defragmented_packets(batch: Batch) -> list[Packet]:
    """Return the packets of `batch`, with each last fragment replaced by its reassembled segment.

    Fragments cannot be selected by connection, because only the first one has the TCP ports.
    """
    last_fragments = {
        packet.number for packet in batch.packets if packet.flow and packet.payload_offset is None
    }
    if not last_fragments:
        return batch.packets
    rebuilt = {
        number: _build_packet(segment)
        for segment in batch.segments
        if (number := segment[-1]) in last_fragments
    }
    return [rebuilt.get(packet.number, packet) for packet in batch.packets]


def _build_packet(segment: Segment) -> Packet:
    """Build a raw IP packet that contains `segment`."""
    flow, sequence, ack_number, flags, payload, _, time, number = segment
    tcp = flow[-4:] + pack("!IIBBH4x", sequence, ack_number, 0x50, flags, 0xFFFF) + payload
    if len(flow) == 12:
        ip = pack("!BxH4xBB2x", 0x45, 20 + len(tcp) if len(tcp) < 0xFF00 else 0, 64, 6)
    else:
        ip = pack("!B3xHBB", 0x60, len(tcp) if len(tcp) < 0xFF00 else 0, 6, 64)
    data = ip + flow[:-4] + tcp
    return Packet(number, time, RAW, data, len(data), flow, len(data) - len(payload))
