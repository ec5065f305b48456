"""Captures packets from network interfaces as batches of TCP segments."""

import select
import sys
import time
from bisect import bisect
from collections.abc import Iterable, Iterator
from math import inf
from operator import itemgetter

from yarnsniff.capture.decoder import PacketDecoder
from yarnsniff.capture.segment import Batch, CaptureCounters
from yarnsniff.capture.source import IDLE_BLOCK, LinkFrame, PacketBlock, group_frames_into_blocks
from yarnsniff.errors import YarnsniffError

if sys.platform != "linux":
    raise YarnsniffError("live capture needs Linux: here, use `tcpdump -U -w - | yarnsniff read -`")

from yarnsniff.capture.ring import ANY_INTERFACE, BLOCK_TIMEOUT, PacketRing

_MAX_DELIVERY_DELAY = 2.5 * BLOCK_TIMEOUT  # the kernel has delivered every packet that is older than this

_get_timestamp = itemgetter(0)


class LiveCapture:
    """A packet source for `interfaces`. Privileges can be dropped once the constructor has returned."""

    def __init__(
        self,
        interfaces: Iterable[str],
        capture_filter: str | None = None,
        buffer_size: int = 64 << 20,
        promiscuous: bool = True,
        keep_packets: bool = False,
    ) -> None:
        names = list(dict.fromkeys(interfaces))
        names = [ANY_INTERFACE] if ANY_INTERFACE in names else names
        self._rings = [
            PacketRing(name, capture_filter, buffer_size // len(names), promiscuous) for name in names
        ]
        self.counters = CaptureCounters()
        self._decoder = PacketDecoder(self.counters, keep_packets)
        self._buffered_frames: list[LinkFrame] = []
        self._stop_time = inf
        self.drop_count = 0  # packets dropped because the kernel's buffer was full
        self.error: YarnsniffError | None = None  # the error that ended the capture, if any

    def stop(self, delay: float = 0.0) -> None:
        """End iteration after the packets of the next `delay` seconds. Safe to call from a signal handler."""
        self._stop_time = min(self._stop_time, time.time() + delay)

    def __iter__(self) -> Iterator[Batch]:
        return self._decoder.iter_batches(self._iter_blocks())

    def _iter_blocks(self) -> Iterator[PacketBlock]:
        try:
            complete_until = -inf
            while complete_until < self._stop_time:
                blocks, complete_until = self._read_oldest_block()
                yield from blocks if len(self._rings) == 1 else self._reorder_frames(blocks, complete_until)
                self._count_drops()
                if not any(ring.has_ready_block() for ring in self._rings):
                    self._decoder.advance_time(complete_until)
                    yield IDLE_BLOCK
                    self._wait_for_packets()
            yield from self._reorder_frames([], inf)
        finally:
            self._count_drops()
            for ring in self._rings:
                ring.close()

    def _read_oldest_block(self) -> tuple[list[PacketBlock], float]:
        """Return the oldest ready block, if any, and the timestamp up to which all packets have been read."""
        delivered_until = time.time() - _MAX_DELIVERY_DELAY
        ready_rings = [ring for ring in self._rings if ring.has_ready_block()]
        block = min(ready_rings, key=PacketRing.peek_timestamp).read_block() if ready_rings else IDLE_BLOCK
        return [block] if block.records else [], min(
            [delivered_until, *(ring.peek_timestamp() for ring in self._rings if ring.has_ready_block())]
        )

    def _reorder_frames(self, blocks: list[PacketBlock], until_time: float) -> Iterator[PacketBlock]:
        """Buffer `blocks`, and return the buffered packets up to `until_time` in timestamp order.

        A request and its response may use different interfaces, whose blocks are delivered independently.
        """
        frames = sorted(
            [*self._buffered_frames, *(frame for block in blocks for frame in block.to_frames())],
            key=_get_timestamp,
        )
        due_count = bisect(frames, until_time, key=_get_timestamp)
        self._buffered_frames = frames[due_count:]
        return group_frames_into_blocks(frames[:due_count])

    def _wait_for_packets(self) -> None:
        select.select([ring.socket for ring in self._rings], [], [], BLOCK_TIMEOUT)
        for ring in self._rings:
            if ring.is_interface_removed():
                self.error = YarnsniffError(f"interface {ring.interface} has disappeared")
                self.stop()

    def _count_drops(self) -> None:
        self.drop_count += sum(ring.read_drop_count() for ring in self._rings)
