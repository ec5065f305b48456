"""Decodes blocks of packets into batches of TCP segments. The per-packet loop is inlined for speed."""

from collections.abc import Iterable, Iterator
from functools import cache
from struct import Struct
from struct import error as StructError

from yarnsniff.capture.decapsulation import IPV4, TCP, Decapsulator
from yarnsniff.capture.link_types import FIXED_LINK_HEADERS, format_link_type, is_supported_link_type
from yarnsniff.capture.segment import CONTROL_FLAGS, Batch, CaptureCounters, Packet
from yarnsniff.capture.source import PacketBlock

BATCH_BYTES = 1 << 21
_PARTIAL_BATCH_BYTES = 128 << 10  # so that its segments are dissected while they are in the CPU cache
SNAP_LENGTH_PROBLEM = "packets truncated by the snap length (capture with -s 0)"

_MIN_CLOCK_STEP = 60.0
# Size of an IPv4 header without options plus the TCP header, by TCP data offset byte; 65536 if it is invalid.
_HEADER_SIZES = [
    20 + (data_offset_byte >> 4) * 4 if data_offset_byte >= 0x50 else 1 << 16
    for data_offset_byte in range(256)
]
_HAS_CONTROL_FLAG = [bool(flags & CONTROL_FLAGS) for flags in range(256)]


@cache
def _build_ipv4_layout(link_type: int) -> tuple[Struct, bytes | None, int]:
    """Return a struct for the link, IPv4 and TCP headers, the expected EtherType and the link header size."""
    size, ether_type_offset = FIXED_LINK_HEADERS.get(link_type, (0, None))
    if ether_type_offset is None:
        link, expected = f"0s{size}x", b"" if link_type in FIXED_LINK_HEADERS else None
    else:
        link, expected = f"{ether_type_offset}x2s{size - ether_type_offset - 2}x", IPV4.to_bytes(2, "big")
    return Struct(f"!{link}BxH2xHxB2x12sIIBB"), expected, size


class PacketDecoder:
    """Extracts TCP segments from packets."""

    def __init__(self, counters: CaptureCounters, keep_packets: bool = False) -> None:
        self._counters = counters
        self._keep_packets = keep_packets
        self._decapsulator = Decapsulator(counters.problems)
        self._now = 0.0

    def advance_time(self, time: float) -> None:
        """Set the current time, unless `time` is less than a minute earlier than it.

        Larger backward steps are accepted, or one invalid future timestamp would stop the clock permanently.
        """
        if not self._now - _MIN_CLOCK_STEP < time < self._now:
            self._now = time

    def iter_batches(self, blocks: Iterable[PacketBlock], split_batches: bool = False) -> Iterator[Batch]:
        """Yield a batch for about every `BATCH_BYTES` of packets, and for each empty (idle) block.

        With `split_batches`, most of its segments precede it in partial batches.
        """
        batch, size, yielded_size = Batch([], 0.0, 0), 0, 0
        for block in blocks:
            if block.records:
                self._add_block(block, batch)
                size += block.records[-1][2] - block.records[0][1] + 16
                if size < BATCH_BYTES:
                    if split_batches and size - yielded_size >= _PARTIAL_BATCH_BYTES:
                        yield Batch(batch.segments, 0.0, 0, is_partial=True)
                        batch.segments, yielded_size = [], size
                    continue
            batch.current_time, batch.last_packet_number, batch.is_idle = (
                self._now,
                self._counters.packet_count,
                not block.records,
            )
            yield batch
            batch, size, yielded_size = Batch([], 0.0, 0), 0, 0
        self._decapsulator.fragment_reassembler.finish()
        if size:
            batch.current_time, batch.last_packet_number = self._now, self._counters.packet_count
            yield batch

    def _add_block(self, block: PacketBlock, batch: Batch) -> None:
        if not is_supported_link_type(block.link_type):
            self._counters.problems[f"packets of link type {format_link_type(block.link_type)}"] += len(
                block.records
            )
        else:
            self._decode_block(block, batch)
        self._counters.packet_count += len(block.records)
        self.advance_time(block.records[-1][0])

    def _decode_block(self, block: PacketBlock, batch: Batch) -> None:
        """Append the segments of `block` to `batch`, with a fast path for IPv4 without options or tunnels."""
        link_type, data, records = block
        layout, ipv4_ether_type, link_size = _build_ipv4_layout(link_type)
        unpack, find_tcp, add_segment = layout.unpack_from, self._decapsulator.find_tcp, batch.segments.append
        keep_packets, header_sizes, has_control_flag = self._keep_packets, _HEADER_SIZES, _HAS_CONTROL_FLAG
        number = self._counters.packet_count
        for time, start, end, wire_length in records:
            number += 1
            try:
                (
                    ether_type,
                    version,
                    size,
                    fragment,
                    protocol,
                    flow,
                    sequence,
                    ack_number,
                    data_offset_byte,
                    flags,
                ) = unpack(data, start)
            except StructError:
                protocol = 0
            if (
                protocol == TCP
                and version == 0x45
                and ether_type == ipv4_ether_type
                and not fragment & 0x3FFF
                and (header_size := header_sizes[data_offset_byte]) <= size
                and (stop := (ip_offset := start + link_size) + size) <= end
            ):
                if keep_packets:
                    payload_offset = link_size + header_size
                    batch.packets.append(
                        Packet(number, time, link_type, data[start:end], wire_length, flow, payload_offset)
                    )
                if header_size != size or has_control_flag[flags]:
                    payload = data[ip_offset + header_size : stop]
                    add_segment((flow, sequence, ack_number, flags, payload, 0, time, number))
                continue
            location = find_tcp(link_type, data, start, end, wire_length, time)
            if location is None:
                if keep_packets:
                    batch.packets.append(
                        Packet(number, time, link_type, data[start:end], wire_length, None, None)
                    )
                continue
            flow, sequence, ack_number, flags, buffer, payload_offset, stop, wire_stop = location
            if keep_packets:
                offset = payload_offset - start if buffer is data else None
                batch.packets.append(
                    Packet(number, time, link_type, data[start:end], wire_length, flow, offset)
                )
            if payload_offset == wire_stop and not has_control_flag[flags]:
                continue
            payload = buffer[payload_offset:stop]
            if missing_size := wire_stop - payload_offset - len(payload):
                self._counters.problems[SNAP_LENGTH_PROBLEM] += 1
            add_segment((flow, sequence, ack_number, flags, payload, missing_size, time, number))
