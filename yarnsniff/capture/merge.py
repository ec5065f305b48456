"""Merges several captures into one stream in timestamp order."""

import heapq
from collections import deque
from collections.abc import Iterable, Iterator
from math import inf
from operator import itemgetter

from yarnsniff.capture.source import IDLE_BLOCK, PacketBlock, group_frames_into_blocks

_get_timestamp = itemgetter(0)


class _CaptureCursor:
    """An open capture, and the packets of its current block that have not been yielded."""

    def __init__(self, blocks: Iterator[PacketBlock]) -> None:
        self.blocks = blocks
        self.block = IDLE_BLOCK
        self.max_timestamp = -inf

    def read_next_block(self) -> Iterator[PacketBlock]:
        """Read the next non-empty block, and yield idle blocks meanwhile. At the end, `block` stays empty."""
        for block in self.blocks:
            if block.records:
                self.block, self.max_timestamp = block, max(map(_get_timestamp, block.records))
                return
            yield block

    def pop_packets(self, until_time: float) -> PacketBlock:
        """Remove and return the leading packets of the current block whose timestamps are at most
        `until_time`.
        """
        link_type, data, records = self.block
        count = len(records)
        if until_time < self.max_timestamp:
            count = next((index for index, record in enumerate(records) if record[0] > until_time), count)
        if count:
            self.block = PacketBlock(link_type, data, records[count:])
        return PacketBlock(link_type, data, records[:count])


def merge_captures(captures: Iterable[tuple[float, Iterator[PacketBlock]]]) -> Iterator[PacketBlock]:
    """Yield the packets of `captures` in timestamp order.

    Each item is a capture's first timestamp and its blocks. A capture is opened only when the merge reaches
    that timestamp.
    """
    unopened = deque(sorted(captures, key=_get_timestamp))
    cursors: list[_CaptureCursor] = []
    while unopened or cursors:
        for cursor in cursors:
            if not cursor.block.records:
                yield from cursor.read_next_block()
        cursors = [cursor for cursor in cursors if cursor.block.records]
        watermark = min((cursor.max_timestamp for cursor in cursors), default=inf)
        if unopened and unopened[0][0] < watermark:
            cursors.append(_CaptureCursor(unopened.popleft()[1]))
            continue
        due_blocks = [block for cursor in cursors if (block := cursor.pop_packets(watermark)).records]
        if len(due_blocks) == 1:
            yield due_blocks[0]
        else:
            yield from group_frames_into_blocks(
                heapq.merge(*(block.to_frames() for block in due_blocks), key=_get_timestamp)
            )
