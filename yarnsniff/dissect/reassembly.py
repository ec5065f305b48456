"""Reassembles one direction of a TCP connection into ordered bytes and gaps.

A gap is skipped after a timeout: REORDERING_TIMEOUT if the receiver has acknowledged the data, because then
only the capture lacks it, and otherwise RETRANSMISSION_TIMEOUT.
"""

import heapq
from typing import Protocol

from yarnsniff.capture.segment import ACK, FIN, RST, SYN, Segment
from yarnsniff.dissect import limits
from yarnsniff.dissect.segment_fields import ACK_NUMBER, FLAGS, PAYLOAD, TIME, TRUNCATED_SIZE

_SEQUENCE_SPACE = 1 << 32
_HALF_SEQUENCE_SPACE = 1 << 31
NOT_IN_ORDER = -1


class StreamReceiver(Protocol):
    def feed(self, data: bytes, segment: Segment) -> None:
        """Receive the next bytes of the stream. `data` is a suffix of the payload of `segment`."""

    def on_gap(self, size: int, segment: Segment) -> None:
        """Skip `size` bytes that the capture lacks.

        They precede `segment`, or were truncated from its end.
        """


def compute_sequence_distance(start: int, sequence: int) -> int:
    """Return the signed distance from `start` to `sequence`, modulo 2**32."""
    return (sequence - start + _HALF_SEQUENCE_SPACE) % _SEQUENCE_SPACE - _HALF_SEQUENCE_SPACE


class TcpStream:
    """Buffers out-of-order segments, and delivers their data and gaps to `receiver` in sequence order."""

    __slots__ = (
        "_buffer",
        "_end_sequence",
        "_gap_timer",
        "_position",
        "buffered_bytes",
        "expected_sequence",
        "is_ignored",
        "last_segment",
        "mid_stream_segment",
        "origin",
        "receiver",
        "reset_segment",
    )

    def __init__(self, receiver: StreamReceiver) -> None:
        self.receiver = receiver
        # The caller's fast path feeds a data segment with this sequence number directly to the
        # receiver. It is NOT_IN_ORDER until the start is known, and while segments are buffered.
        self.expected_sequence = NOT_IN_ORDER
        self.last_segment: Segment | None = None
        self.origin: int | None = None  # the first sequence number, if a SYN showed it
        self.mid_stream_segment: Segment | None = None  # without a SYN, the first segment that was delivered
        self.reset_segment: Segment | None = None
        self.is_ignored = False
        self.buffered_bytes = 0
        self._position: int | None = None
        self._buffer: list[tuple[int, int, Segment]] = []  # a heap by position and packet number
        self._end_sequence: int | None = None
        # When the timeout of the current gaps started, and the sequence number up to which it applies.
        self._gap_timer: tuple[float, int] | None = None

    @property
    def next_sequence(self) -> int | None:
        """The sequence number of the next byte, not reduced modulo 2**32."""
        return self._position if self.expected_sequence == NOT_IN_ORDER else self.expected_sequence

    @property
    def has_buffered_segments(self) -> bool:
        return bool(self._buffer)

    @property
    def is_finished(self) -> bool:
        if self._end_sequence is None or (position := self.next_sequence) is None:
            return False
        return (
            self._end_sequence == position
            or self.is_ignored
            or compute_sequence_distance(self._end_sequence, position) >= 0
        )

    @property
    def last_ack_number(self) -> int | None:
        return self.last_segment[ACK_NUMBER] if self.last_segment and self.last_segment[FLAGS] & ACK else None

    def is_in_window(self, sequence: int) -> bool:
        """Return True if data with the sequence number `sequence` can belong to the stream."""
        if self._end_sequence is None and sequence == self.expected_sequence:
            return True
        if self._end_sequence is not None and compute_sequence_distance(self._end_sequence, sequence) > 1:
            return False
        reference = self._buffer[0][0] if self.next_sequence is None and self._buffer else self.next_sequence
        return (
            reference is None or abs(compute_sequence_distance(reference, sequence)) < limits.MAX_TCP_WINDOW
        )

    def can_start_at(self, origin: int) -> bool:
        """Return True if `origin` is consistent with the segments so far as the first sequence number."""
        if self.origin is not None:
            return self.origin == origin
        return self.next_sequence is None and all(
            0 <= compute_sequence_distance(origin, position) < limits.MAX_TCP_WINDOW
            for position, _, _ in self._buffer
        )

    def start_at(self, origin: int) -> None:
        """Set the first sequence number, unless delivery has started."""
        if self.next_sequence is None:
            self.origin = self._position = self.expected_sequence = origin
            if self._buffer:
                self._buffer = sorted(
                    (origin + compute_sequence_distance(origin, position), packet_number, segment)
                    for position, packet_number, segment in self._buffer
                )
                self._deliver_segments()

    def add(self, segment: Segment) -> None:
        """Buffer `segment`, and deliver all data that is now in order."""
        _, sequence, _, flags, payload, truncated_size, _, packet_number = segment
        if self.last_segment is None or not flags & RST:
            self.last_segment = segment
        if flags & SYN:
            sequence += 1
        size = len(payload) + truncated_size
        if flags & FIN:
            self._end_sequence = sequence + size
        if flags & RST:
            self.reset_segment = segment
        # A FIN without data is buffered only if it is ahead of the stream, which reveals a gap.
        if flags & RST or not (size or (flags & FIN and sequence != self.expected_sequence)):
            return
        if self.is_ignored:
            self.expected_sequence = (sequence + size) % _SEQUENCE_SPACE
            return
        self._position = position = self.next_sequence
        reference = position if position is not None else self._buffer[0][0] if self._buffer else sequence
        heapq.heappush(
            self._buffer, (reference + compute_sequence_distance(reference, sequence), packet_number, segment)
        )
        self.buffered_bytes += len(payload)
        self._deliver_segments()
        while self.buffered_bytes > (
            limits.MAX_BUFFERED_BYTES_AT_START
            if self.next_sequence is None
            else limits.MAX_BUFFERED_BYTES_PER_STREAM
        ):
            self._skip_gap()

    def expire_gaps(self, now: float, peer: TcpStream) -> None:
        """Skip the gaps whose timeout has expired at `now`.

        The clock may have been set back since it started.
        """
        if self._gap_timer and abs(now - self._gap_timer[0]) >= limits.REORDERING_TIMEOUT:
            self._skip_gaps_before(self._gap_timer[1])
            self._gap_timer = None
        if not self._buffer:
            return
        first_position, _, segment = self._buffer[0]
        if now - segment[TIME] >= limits.RETRANSMISSION_TIMEOUT and self._gap_timer is None:
            self._gap_timer = now, first_position
        elif self._gap_timer is None:
            # Without a start position or an acknowledgement from the peer, wait only for reordering.
            if self._position is None or peer.last_ack_number is None:
                self._gap_timer = now, max(self._buffer)[0]
            elif compute_sequence_distance(self._position, peer.last_ack_number) > 0:
                self._gap_timer = now, peer.last_ack_number

    def flush(self) -> None:
        """Deliver all buffered segments, skipping the gaps between them."""
        while self._buffer:
            self._skip_gap()

    def _skip_gaps_before(self, sequence: int) -> None:
        while self._buffer and (
            self._position is None or compute_sequence_distance(self._position, sequence) > 0
        ):
            self._skip_gap()

    def _skip_gap(self) -> None:
        start, _, segment = self._buffer[0]
        if self._position is None:
            self.mid_stream_segment = segment
        else:
            self.receiver.on_gap(start - self._position, segment)
        self._position = start
        self._deliver_segments()

    def _deliver_segments(self) -> None:
        buffer, position = self._buffer, self._position
        while buffer and position is not None and buffer[0][0] <= position:
            start, _, segment = heapq.heappop(buffer)
            payload, truncated_size = segment[PAYLOAD], segment[TRUNCATED_SIZE]
            self.buffered_bytes -= len(payload)
            if position < start + len(payload):
                self.receiver.feed(payload[position - start :], segment)
                position = start + len(payload)
            if position < start + len(payload) + truncated_size:
                self.receiver.on_gap(start + len(payload) + truncated_size - position, segment)
                position = start + len(payload) + truncated_size
        self._position = position
        self.expected_sequence = NOT_IN_ORDER if buffer or position is None else position % _SEQUENCE_SPACE
