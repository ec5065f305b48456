"""Buffers possible legacy responses until a request shows that the connection carries RPC."""

from dataclasses import dataclass

from yarnsniff.capture.segment import Segment
from yarnsniff.dissect import limits
from yarnsniff.dissect.framing import Framer

_ENTRY_OVERHEAD = 64  # bytes charged per entry, so that small segments and gaps count toward the limit


@dataclass(slots=True)
class BacklogUsage:
    """The total size of the backlogs of all connections."""

    size: int = 0


class ResponseBacklog:
    """The data and gaps of one direction, in order. `is_stream_start` is True if no byte precedes them."""

    def __init__(self, is_stream_start: bool, usage: BacklogUsage) -> None:
        self._usage = usage
        self.is_stream_start = is_stream_start
        self._entries: list[tuple[bytes | None, Segment]] = []
        self._size = 0

    def __del__(self) -> None:
        self._usage.size -= self._size

    def add(self, data: bytes | None, segment: Segment) -> bool:
        """Append `data`, or a gap if it is None.

        Return False once the size exceeds what reordering can explain, or the total exceeds its limit.
        """
        self._entries.append((data, segment))
        entry_size = len(data or b"") + _ENTRY_OVERHEAD
        self._size += entry_size
        self._usage.size += entry_size
        return (
            self._size <= 2 * limits.MAX_BUFFERED_BYTES_AT_START
            and self._usage.size <= limits.MAX_BACKLOG_BYTES
        )

    def flush_to(self, framer: Framer) -> None:
        """Feed the buffered data and gaps to `framer`."""
        for data, segment in self._entries:
            if data is None:
                framer.on_gap(None, segment)
            else:
                framer.feed(data, segment)
