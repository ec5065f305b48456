"""Parses the pcap and pcapng formats from chunks of bytes into blocks of packets."""

from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from math import inf
from struct import Struct, unpack_from
from struct import error as StructError
from typing import NamedTuple

from yarnsniff.capture.chunks import CorruptCaptureError, TruncatedCaptureError
from yarnsniff.capture.link_types import describe_unsupported_link_type, is_supported_link_type
from yarnsniff.capture.source import IDLE_BLOCK, PacketBlock, PacketRecord

MAX_RECORD_SIZE = 16 << 20  # Wireshark's limit on a block; BIG TCP's largest packet is 512 KiB

SECTION_HEADER_BLOCK = 0x0A0D0D0A
INTERFACE_BLOCK, OBSOLETE_PACKET_BLOCK, SIMPLE_PACKET_BLOCK, ENHANCED_PACKET_BLOCK = 1, 2, 3, 6
BYTE_ORDER_MAGIC = 0x1A2B3C4D
COMMENT_OPTION, TIME_RESOLUTION_OPTION, TIME_OFFSET_OPTION = 1, 9, 14

MAGIC_SIZE = 4
_PCAP_HEADER_SIZE = 24
_PCAP_MAGICS = {
    magic.to_bytes(4, "little" if byte_order == "<" else "big"): (byte_order, ticks_per_second)
    for magic, ticks_per_second in ((0xA1B2C3D4, 1e6), (0xA1B23C4D, 1e9))
    for byte_order in "<>"
}
_SECTION_MAGIC = SECTION_HEADER_BLOCK.to_bytes(4, "big")
_BYTE_ORDERS = {BYTE_ORDER_MAGIC.to_bytes(4, "little"): "<", BYTE_ORDER_MAGIC.to_bytes(4, "big"): ">"}
MAGICS = (_SECTION_MAGIC, *_PCAP_MAGICS)
UNMERGED_PROBLEM = (
    "concatenated captures that overlap in time and were not merged (pass them as separate files)"
)
_MAX_TIME_REVERSAL = 1.0  # seconds; a capture's own packets may be this far out of order
_MAX_SECONDS = 1 << 34  # five centuries either way from 1970, so that any time can be printed as a date

# Yields the complete packets in a buffer, and returns the number of bytes consumed.
_BlockGenerator = Generator[PacketBlock, None, int]


class UnsupportedFormatError(Exception):
    """No packet can be read from the input. The message gives the reason."""


class _PcapParser:
    """An incremental parser of one pcap file. It sets `at_next_header` where another capture starts."""

    def __init__(self, byte_order: str, ticks_per_second: float) -> None:
        self._byte_order, self._ticks_per_second = byte_order, ticks_per_second
        self._link_type: int | None = None
        self.at_next_header = False

    def parse(self, data: bytes) -> _BlockGenerator:
        offset, size = 0, len(data)
        if self._link_type is None:
            if size < _PCAP_HEADER_SIZE:
                return 0
            self._link_type = unpack_from(self._byte_order + "I", data, 20)[0] & 0xFFFF
            if not is_supported_link_type(self._link_type):
                raise UnsupportedFormatError(describe_unsupported_link_type(self._link_type))
            offset = _PCAP_HEADER_SIZE
        records: list[PacketRecord] = []
        add_record, unpack_header, ticks_per_second = (
            records.append,
            Struct(self._byte_order + "IIII").unpack_from,
            self._ticks_per_second,
        )
        last_header_offset, is_corrupt = size - 16, False
        while offset <= last_header_offset:
            seconds, fraction, captured_length, wire_length = unpack_header(data, offset)
            start = offset + 16
            end = start + captured_length
            if end > size or not wire_length:  # a crash can leave a tail of zeros
                is_corrupt = captured_length > MAX_RECORD_SIZE or not (wire_length or captured_length)
                if is_corrupt or end > size:
                    break
            add_record((seconds + fraction / ticks_per_second, start, end, wire_length))
            offset = end
        if records:
            yield PacketBlock(self._link_type, data, records)
        self.at_next_header = is_corrupt and is_file_header(data, offset)
        if is_corrupt and not self.at_next_header:
            raise CorruptCaptureError
        return offset


class _PcapngInterface(NamedTuple):
    link_type: int
    ticks_per_second: int
    time_offset: int
    snap_length: int


class _PcapngParser:
    """An incremental parser of one pcapng section. It sets `at_next_header` where another starts."""

    def __init__(self) -> None:
        self._byte_order = "<"
        self._interfaces: list[_PcapngInterface] = []
        self._time = 0.0  # of the previous packet, because simple packet blocks have no timestamp
        self._in_section = self.at_next_header = False

    def parse(self, data: bytes) -> _BlockGenerator:
        offset = 0
        try:
            while offset + 12 <= len(data):
                if self._in_section and is_file_header(data, offset):
                    self.at_next_header = True
                    break
                if data.startswith(_SECTION_MAGIC, offset):
                    self._byte_order = _BYTE_ORDERS[data[offset + 8 : offset + 12]]
                block_type, size = unpack_from(self._byte_order + "II", data, offset)
                if size < 12 or size % 4 or size > MAX_RECORD_SIZE:
                    raise CorruptCaptureError
                if offset + size > len(data):
                    break
                self._in_section = True
                if block_type in (ENHANCED_PACKET_BLOCK, OBSOLETE_PACKET_BLOCK):
                    block, offset = self._parse_packet_blocks(data, offset, block_type)
                    yield block
                    continue
                if block_type == INTERFACE_BLOCK:
                    self._interfaces.append(self._parse_interface(data[offset + 8 : offset + size - 4]))
                elif block_type == SIMPLE_PACKET_BLOCK:
                    yield self._parse_simple_packet(data, offset, size)
                offset += size
        except LookupError, StructError:
            raise CorruptCaptureError from None
        return offset

    def _parse_packet_blocks(self, data: bytes, offset: int, expected_type: int) -> tuple[PacketBlock, int]:
        """Parse consecutive blocks of `expected_type` from equivalent interfaces. Also return their end
        offset.
        """
        unpack_header = Struct(
            self._byte_order + ("3Ii3I" if expected_type == ENHANCED_PACKET_BLOCK else "IIH2xi3I")
        ).unpack_from
        interfaces = self._interfaces
        first_interface = interfaces[current_id := unpack_header(data, offset)[2]]
        link_type, ticks_per_second, time_offset, _ = first_interface
        records: list[PacketRecord] = []
        add_record, available = records.append, len(data)
        last_header_offset = available - 32
        max_time_high = _MAX_SECONDS * ticks_per_second >> 32
        while offset <= last_header_offset:
            block_type, size, interface_id, time_high, time_low, captured_length, wire_length = unpack_header(
                data, offset
            )
            block_end = offset + size
            if (
                block_type != expected_type
                or block_end > available
                or captured_length > size - 32
                or abs(time_high) > max_time_high
            ):
                break
            if interface_id != current_id:
                if interface_id >= len(interfaces) or interfaces[interface_id] != first_interface:
                    break
                current_id = interface_id
            start = offset + 28
            add_record(
                (
                    (time_high << 32 | time_low) / ticks_per_second + time_offset,
                    start,
                    start + captured_length,
                    wire_length,
                )
            )
            offset = block_end
        if not records:
            raise CorruptCaptureError
        self._time = records[-1][0]
        return PacketBlock(link_type, data, records), offset

    def _parse_simple_packet(self, data: bytes, offset: int, size: int) -> PacketBlock:
        interface = self._interfaces[0]
        (wire_length,) = unpack_from(self._byte_order + "I", data, offset + 8)
        captured_length = max(0, min(wire_length, size - 16, interface.snap_length or wire_length))
        return PacketBlock(
            interface.link_type, data, [(self._time, offset + 12, offset + 12 + captured_length, wire_length)]
        )

    def _parse_interface(self, body: bytes) -> _PcapngInterface:
        link_type, snap_length = unpack_from(self._byte_order + "H2xI", body)
        ticks_per_second, time_offset, offset = 10**6, 0, 8
        while offset + 4 <= len(body):
            code, size = unpack_from(self._byte_order + "HH", body, offset)
            if code == TIME_RESOLUTION_OPTION:
                ticks_per_second = (2 if body[offset + 4] & 0x80 else 10) ** (body[offset + 4] & 0x7F)
            elif code == TIME_OFFSET_OPTION:
                (time_offset,) = unpack_from(self._byte_order + "q", body, offset + 4)
            offset += 4 + size + -size % 4
        if abs(time_offset) > _MAX_SECONDS:
            raise CorruptCaptureError
        return _PcapngInterface(link_type, ticks_per_second, time_offset, snap_length)


def is_pcap_or_pcapng(head: bytes) -> bool:
    return head[:MAGIC_SIZE] in MAGICS


def is_file_header(data: bytes, offset: int) -> bool:
    """Return True if a pcap file header or a pcapng section header starts at `offset`."""
    magic = data[offset : offset + MAGIC_SIZE]
    if magic == _SECTION_MAGIC:
        return data[offset + 8 : offset + 12] in _BYTE_ORDERS
    return magic in _PCAP_MAGICS and data[offset + 4 : offset + 6] in (b"\2\0", b"\0\2")


def _create_parser(head: bytes) -> _PcapParser | _PcapngParser:
    pcap = _PCAP_MAGICS.get(head[:MAGIC_SIZE])
    return _PcapParser(*pcap) if pcap else _PcapngParser()


def find_last_packet(chunks: Iterable[bytes]) -> int:
    """Return an offset after which the next file header is the start of another capture.

    That is the end of the first capture in `chunks`. If that capture is truncated, its last packet
    may extend over the next header, so the result is the start of that packet.
    """
    parser: _PcapParser | _PcapngParser | None = None
    buffer, buffer_offset, packet_offset = b"", 0, 1
    with suppress(CorruptCaptureError, UnsupportedFormatError):
        for chunk in chunks:
            buffer += chunk
            parser = parser or _create_parser(buffer)
            blocks = parser.parse(buffer)
            try:
                while True:
                    packet_offset = buffer_offset + next(blocks).records[-1][1]
            except StopIteration as result:
                buffer, buffer_offset = buffer[result.value :], buffer_offset + result.value
            if parser.at_next_header:
                return int(buffer_offset)
    return packet_offset if buffer else max(buffer_offset, 1)


def read_packet_blocks(chunks: Iterable[bytes], problems: Counter[str]) -> Iterator[PacketBlock]:
    """Yield the packets of one or more concatenated captures, in the order in which they are stored.

    The first non-empty chunk must pass `is_pcap_or_pcapng`. Raise CorruptCaptureError after the last valid
    packet if the remaining data is invalid.
    """
    parser: _PcapParser | _PcapngParser | None = None
    buffer, has_consumed_data = b"", False
    last_time = previous_end_time = -inf
    try:
        for chunk in chunks:
            if not chunk:
                yield IDLE_BLOCK
                continue
            buffer += chunk
            while parser is None or chunk or parser.at_next_header:
                if parser is None or parser.at_next_header:
                    parser, previous_end_time = _create_parser(buffer), last_time
                blocks, chunk = parser.parse(buffer), b""
                try:
                    while True:
                        block = next(blocks)
                        if block.records[0][0] < previous_end_time - _MAX_TIME_REVERSAL:
                            problems[UNMERGED_PROBLEM] += 1
                        last_time, previous_end_time = block.records[-1][0], -inf
                        yield block
                except StopIteration as result:
                    buffer, has_consumed_data = buffer[result.value :], has_consumed_data or result.value > 0
        if buffer:
            raise TruncatedCaptureError
    except UnsupportedFormatError:
        if not has_consumed_data:
            raise
        raise CorruptCaptureError from None
    except TruncatedCaptureError:
        if not has_consumed_data:
            raise UnsupportedFormatError("truncated inside its header") from None
        raise
