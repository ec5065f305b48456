"""Rebuilds a captured TCP packet from its headers and a new payload."""

import marshal
from collections.abc import Sequence
from struct import pack_into, unpack_from

from yarnsniff.capture.link_types import FIXED_LINK_HEADERS, RAW
from yarnsniff.capture.segment import FIN, MARSHAL_VERSION, SYN, Batch, Flow
from yarnsniff.capture.writer import encode_packet_block, get_defragmented_packets
from yarnsniff.dissect.segment_fields import PACKET_NUMBER, PAYLOAD

SEQUENCE_OFFSET, FLAGS_OFFSET, _CHECKSUM_OFFSET = 4, 13, 16  # in the TCP header
_TCP_PROTOCOL = 6

# A packet without its TCP payload: number, time, link type, headers, wire length, flow, the captured size of
# the payload, and the size of the padding after it. A plain tuple, because there is one per packet.
PacketHeaders = tuple[int, float, int, bytes, int, Flow, int, int]
EncodedPacket = tuple[int, int, bytes]  # number, link type and pcapng block


def encode_packet_headers(batch: Batch) -> bytes:
    """Serialize the TCP packets of `batch` without their payloads, for `decode_packet_headers`."""
    sizes = {segment[PACKET_NUMBER]: len(segment[PAYLOAD]) for segment in batch.segments}
    rows = [
        (
            number,
            time,
            link_type,
            data[:offset],
            wire_length,
            flow,
            size := sizes.get(number, 0),
            max(0, len(data) - offset - size),
        )
        for number, time, link_type, data, wire_length, flow, offset in get_defragmented_packets(batch)
        if flow and offset
    ]
    return marshal.dumps(rows, MARSHAL_VERSION)


def decode_packet_headers(data: bytes) -> list[PacketHeaders]:
    rows: list[PacketHeaders] = marshal.loads(data)
    return rows


def find_tcp_offset(headers: bytes, flow: Flow) -> int:
    """Return the offset of the TCP header, or -1. It starts with the ports and is the last header."""
    ports = flow[-4:]
    offset = headers.rfind(ports, 0, -16)
    while offset >= 0 and headers[offset + 12] >> 4 << 2 != len(headers) - offset:
        offset = headers.rfind(ports, 0, offset + 3)
    return offset


def rebuild_packet(
    original: PacketHeaders, tcp_offset: int, start: int, payload: bytes, comments: Sequence[str] = ()
) -> EncodedPacket:
    """Return the packet with `payload`, which replaces the original payload from offset `start` on.

    If `payload` is shorter than the original, the packet is reduced to that range.
    """
    number, time, link_type, headers, wire_length, flow, payload_size, trailer_size = original
    is_complete = len(payload) == payload_size
    if not is_complete:
        ip_offset = headers.rindex(flow[:-4], 0, tcp_offset) - (12 if len(flow) == 12 else 8)
        buffer = bytearray(headers)
        _shrink_headers(
            buffer, ip_offset, tcp_offset, start, len(payload), start + len(payload) == payload_size
        )
        headers = bytes(buffer)
        if link_type not in FIXED_LINK_HEADERS or FIXED_LINK_HEADERS[link_type].size != ip_offset:
            # Tunnels have lengths and checksums of their own.
            headers, link_type, tcp_offset = headers[ip_offset:], RAW, tcp_offset - ip_offset
        wire_length, trailer_size = len(headers) + len(payload), 0
    data = _append_payload(headers, tcp_offset, flow, payload) if payload_size else headers
    if trailer_size:
        data += bytes(trailer_size)
    return number, link_type, encode_packet_block(time, data, wire_length, comments)


def _shrink_headers(
    headers: bytearray, ip_offset: int, tcp_offset: int, start: int, size: int, is_last: bool
) -> None:
    """Update the sequence number, flags, IP length and IP checksum for `size` payload bytes from `start`."""
    (sequence,) = unpack_from("!I", headers, tcp_offset + SEQUENCE_OFFSET)
    flags = headers[tcp_offset + FLAGS_OFFSET]
    if start:
        pack_into(
            "!I", headers, tcp_offset + SEQUENCE_OFFSET, (sequence + start + bool(flags & SYN)) % (1 << 32)
        )
    headers[tcp_offset + FLAGS_OFFSET] &= ~(SYN * bool(start) | FIN * (not is_last))
    length = len(headers) - ip_offset + size
    if headers[ip_offset] >> 4 == 6:
        pack_into("!H", headers, ip_offset + 4, _to_ip_length(length - 40))
    else:
        pack_into("!H", headers, ip_offset + 2, _to_ip_length(length))
        pack_into("!H", headers, ip_offset + 10, 0)
        pack_into(
            "!H",
            headers,
            ip_offset + 10,
            _compute_checksum(headers[ip_offset : ip_offset + (headers[ip_offset] & 15) * 4]),
        )


def _to_ip_length(length: int) -> int:
    return length if length <= 0xFFFF else 0  # as segmentation offload leaves it


def _append_payload(headers: bytes, tcp_offset: int, flow: Flow, payload: bytes) -> bytes:
    """Return the packet with a new TCP checksum. The original one is a sum over the secrets."""
    checksum_offset = tcp_offset + _CHECKSUM_OFFSET
    before, after = headers[:checksum_offset], headers[checksum_offset + 2 :]
    protocol_and_length = (_TCP_PROTOCOL + len(headers) - tcp_offset + len(payload)).to_bytes(4)
    checksum = _compute_checksum(
        b"".join((flow[:-4], protocol_and_length, before[tcp_offset:], after, payload))
    )
    return b"".join((before, checksum.to_bytes(2), after, payload))


def _compute_checksum(data: bytes | bytearray) -> int:
    # 2**16 is 1 modulo 0xFFFF, so this is the one's complement sum of the words.
    return -(int.from_bytes(data, "big") << 8 * (len(data) % 2)) % 0xFFFF
