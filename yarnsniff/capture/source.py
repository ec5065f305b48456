"""The types shared by file and live sources: blocks of raw packets, and the `PacketSource` protocol."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple, Protocol

from yarnsniff.capture.segment import Batch, CaptureCounters

# Timestamp, start and end offsets in the block's data, wire length. A plain tuple: there is one per packet.
PacketRecord = tuple[float, int, int, int]

# Timestamp, link type, data, wire length.
LinkFrame = tuple[float, int, bytes, int]


class PacketBlock(NamedTuple):
    """Consecutive packets of one link type, as offsets into the buffer that they were read into."""

    link_type: int
    data: bytes
    records: list[PacketRecord]

    def to_frames(self) -> list[LinkFrame]:
        link_type, data, records = self
        return [(time, link_type, data[start:end], length) for time, start, end, length in records]


IDLE_BLOCK = PacketBlock(0, b"", [])  # signals that no input is pending


class PacketSource(Protocol):
    counters: CaptureCounters

    def __iter__(self) -> Iterator[Batch]: ...


def group_frames_into_blocks(frames: Iterable[LinkFrame]) -> Iterator[PacketBlock]:
    """Yield one block for each sequence of consecutive `frames` with the same link type."""
    for link_type, group in groupby(frames, itemgetter(1)):
        pieces, records, end = [], [], 0
        for time, _, data, length in group:
            start, end = end, end + len(data)
            pieces.append(data)
            records.append((time, start, end, length))
        yield PacketBlock(link_type, b"".join(pieces), records)
