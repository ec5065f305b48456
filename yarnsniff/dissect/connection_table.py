"""Assigns segments to TCP connections, and closes the connections that have ended or timed out."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

from yarnsniff.capture.segment import ACK, CONTROL_FLAGS, FIN, RST, SYN, Flow, Segment, reverse_flow
from yarnsniff.dissect import limits
from yarnsniff.dissect.conversation import Conversation, ConversationContext
from yarnsniff.dissect.counters import DissectionCounters
from yarnsniff.dissect.reassembly import TcpStream, compute_sequence_distance
from yarnsniff.dissect.records import NoticeKind
from yarnsniff.dissect.segment_fields import (
    ACK_NUMBER,
    FLAGS,
    FLOW,
    PACKET_NUMBER,
    PAYLOAD,
    SEQUENCE,
    TIME,
    TRUNCATED_SIZE,
)

_SEQUENCE_MASK = 0xFFFFFFFF

# The first sequence number if it is known, the final one, and the final time of each closed stream.
_StreamEnds = dict[Flow, tuple[int | None, int, float]]


class TcpConnection:
    """The two streams of a TCP connection. Index 0 is the direction of its first captured segment."""

    __slots__ = ("closing_segment", "conversation", "finish_time", "flows", "streams")

    def __init__(self, context: ConversationContext, first_segment: Segment) -> None:
        self.conversation = conversation = Conversation(context, first_segment)
        self.flows = (first_segment[FLOW], reverse_flow(first_segment[FLOW]))
        self.streams = (TcpStream(conversation.framers[0]), TcpStream(conversation.framers[1]))
        self.closing_segment: Segment | None = None  # the first FIN or RST
        self.finish_time: float | None = None  # when `expire` first found the connection finished

    @property
    def is_finished(self) -> bool:
        forward, backward = self.streams
        return bool(forward.reset_segment or backward.reset_segment) or (
            forward.is_finished and backward.is_finished
        )

    @property
    def has_buffered_segments(self) -> bool:
        return self.streams[0].has_buffered_segments or self.streams[1].has_buffered_segments

    @property
    def last_segment(self) -> Segment:
        first_segment = self.conversation.first_segment
        forward, backward = (
            self.streams[0].last_segment or first_segment,
            self.streams[1].last_segment or first_segment,
        )
        return forward if forward[PACKET_NUMBER] > backward[PACKET_NUMBER] else backward

    def expire_gaps(self, now: float) -> None:
        forward, backward = self.streams
        forward.expire_gaps(now, backward)
        backward.expire_gaps(now, forward)


class ConnectionTable:
    """The open TCP connections, and the final sequence numbers of recently closed ones."""

    def __init__(
        self, counters: DissectionCounters, get_context: Callable[[Flow], ConversationContext]
    ) -> None:
        self._counters, self._get_context = counters, get_context
        self._streams: dict[Flow, TcpStream] = {}
        self._connections_by_flow: dict[Flow, TcpConnection] = {}  # keyed by both flows of each connection
        self._watched: dict[TcpConnection, None] = {}  # an ordered set of those with a pending timeout
        self._closed_streams: tuple[_StreamEnds, _StreamEnds] = (
            {},
            {},
        )  # the current and the previous generation
        # Each closes a conversation whose messages were still waiting for a password.
        self._postponed_closes: list[Callable[[], None]] = []
        self._generation_start_time = self._last_idle_check_time = 0.0
        self.clock_error = 0.0  # as in a Batch

    def __iter__(self) -> Iterator[TcpConnection]:
        return iter(dict.fromkeys(self._connections_by_flow.values()))

    def feed(self, segments: list[Segment]) -> None:
        """Deliver `segments` to their streams. An in-order data segment bypasses reassembly."""
        get_stream = self._streams.get
        for segment in segments:
            flow, sequence, _, flags, payload, truncated_size, _, _ = segment
            stream = get_stream(flow)
            if (
                stream is None
                or sequence != stream.expected_sequence
                or flags & CONTROL_FLAGS
                or truncated_size
            ):
                self._add_segment(segment)
            else:
                stream.expected_sequence = sequence + len(payload)
                stream.last_segment = segment
                if not stream.is_ignored:
                    stream.receiver.feed(payload, segment)

    def feed_and_expire_gaps(self, segments: list[Segment]) -> None:
        """Feed `segments`, and time each gap by its connection's segments rather than by the batch."""
        for segment in segments:
            self.feed([segment])
            connection = self._connections_by_flow.get(segment[FLOW])
            if connection and connection in self._watched:
                connection.expire_gaps(segment[TIME])

    def expire_gaps(self, now: float) -> None:
        for connection in list(self._watched):
            connection.expire_gaps(now)

    def skip_gaps(self) -> None:
        """Deliver all buffered segments."""
        for connection in list(self._watched):
            for stream in connection.streams:
                stream.flush()

    def watch(self, flow: Flow) -> None:
        """Make `expire` check the timeouts of the connection of `flow`."""
        if flow in self._connections_by_flow:
            self._watched[self._connections_by_flow[flow]] = None

    def expire(self, now: float) -> None:
        """Apply the timeouts that have expired at `now`, and the limit on buffered bytes."""
        self._run_postponed_closes()
        self._expire_watched(now)
        if abs(now - self._last_idle_check_time) >= limits.IDLE_CHECK_INTERVAL:
            self._last_idle_check_time = now
            self._expire_idle_connections(now)

    def _expire_watched(self, now: float) -> None:
        buffered_bytes = 0
        for connection in list(self._watched):
            if not self._apply_timeouts(connection, now):
                self._watched.pop(connection, None)
            buffered_bytes += connection.streams[0].buffered_bytes + connection.streams[1].buffered_bytes
        if buffered_bytes > limits.MAX_BUFFERED_BYTES:
            self._counters.problems["times that out-of-order data exceeded the buffer limit"] += 1
            self.skip_gaps()

    def finish(self, now: float) -> None:
        """Close all connections, because the capture has ended."""
        for connection in self:
            self._close_connection(connection, now, has_capture_ended=connection.closing_segment is None)
        self._run_postponed_closes()

    def _run_postponed_closes(self) -> None:
        for close in self._postponed_closes:
            close()
        self._postponed_closes.clear()

    def _add_segment(self, segment: Segment) -> None:
        """Process a segment that is out of order, is truncated, or opens or closes a connection."""
        flow, flags = segment[FLOW], segment[FLAGS]
        connection = self._connections_by_flow.get(flow)
        if connection is None or not _is_same_connection(segment, connection, self.clock_error):
            if (
                flags & RST
                or self._is_late_duplicate(segment)
                or not (flags & SYN or segment[PAYLOAD] or segment[TRUNCATED_SIZE])
            ):
                return
            connection = (
                self._replace_connection(connection, segment)
                if connection
                else self._open_connection(segment)
            )
        direction = flow != connection.flows[0]
        stream = connection.streams[direction]
        if flags & SYN:
            self._on_syn(connection, direction, segment)
        elif flags & RST:
            self._detect_refusal(connection, direction, segment)
        stream.add(segment)
        if flags & (FIN | RST):
            connection.closing_segment = connection.closing_segment or segment
        if stream.has_buffered_segments or (connection.closing_segment and connection.is_finished):
            self._watched[connection] = None

    def _on_syn(self, connection: TcpConnection, direction: bool, segment: Segment) -> None:
        is_syn_ack = bool(segment[FLAGS] & ACK)
        connection.conversation.initiator = connection.conversation.framers[direction != is_syn_ack]
        if is_syn_ack and connection.streams[not direction].can_start_at(segment[ACK_NUMBER]):
            connection.streams[not direction].start_at(segment[ACK_NUMBER])
        connection.streams[direction].start_at((segment[SEQUENCE] + 1) & _SEQUENCE_MASK)

    def _detect_refusal(self, connection: TcpConnection, direction: bool, segment: Segment) -> None:
        stream, peer = connection.streams[direction], connection.streams[not direction]
        # A real refusal has sequence number 0, unlike the reset of a connection whose SYN-ACK was missed.
        if (
            stream.last_segment is None
            and peer.last_segment
            and peer.last_segment[FLAGS] & (SYN | ACK) == SYN
            and not segment[SEQUENCE]
        ):
            connection.conversation.report_notice(NoticeKind.REFUSED, "nothing listens on that port", segment)

    def _is_late_duplicate(self, segment: Segment) -> bool:
        """Return True if `segment` duplicates data of a recently closed connection."""
        flow = segment[FLOW]
        if (closed := self._closed_streams[0].get(flow) or self._closed_streams[1].get(flow)) is None:
            return False
        origin, end_sequence, end_time = closed
        if segment[FLAGS] & SYN and segment[TIME] > end_time:
            return self.clock_error > 0 and (segment[SEQUENCE] + 1) & _SEQUENCE_MASK == origin
        return 0 <= compute_sequence_distance(segment[SEQUENCE], end_sequence) < limits.MAX_TCP_WINDOW

    def _open_connection(self, segment: Segment) -> TcpConnection:
        if len(self._connections_by_flow) >= 2 * limits.MAX_OPEN_CONNECTIONS:
            self._evict_connections(segment[TIME])
        context = self._get_context(segment[FLOW])
        connection = TcpConnection(context, segment)
        for direction in (1, 0):  # a socket connected to itself has one flow
            self._connections_by_flow[connection.flows[direction]] = connection
            self._streams[connection.flows[direction]] = connection.streams[direction]
        context.counters.tcp_connection_count += 1
        return connection

    def _replace_connection(self, previous: TcpConnection, segment: Segment) -> TcpConnection:
        """Close `previous`, and open a connection on the same ports for `segment`."""
        # Without a FIN, RST or SYN, the same connection continues after a gap larger than the TCP window.
        is_continuation = previous.closing_segment is None and not segment[FLAGS] & SYN
        if is_continuation and previous.conversation.call_matcher:
            previous.conversation.call_matcher.mark_responses_lost_before(segment[TIME])
        self._close_connection(previous, segment[TIME])
        connection = self._open_connection(segment)
        if is_continuation:
            connection.conversation.resume_from(previous.conversation)
        return connection

    def _evict_connections(self, now: float) -> None:
        """Close a tenth of MAX_OPEN_CONNECTIONS: non-RPC connections first, then the longest idle."""
        ranked = sorted(
            self, key=lambda tcp: (tcp.conversation.connection is not None, tcp.last_segment[TIME])
        )
        for connection in islice(ranked, max(limits.MAX_OPEN_CONNECTIONS // 10, 1)):
            self._close_connection(connection, now, has_capture_ended=True)
            connection.conversation.count_problem(
                f"connections dropped at the limit of {limits.MAX_OPEN_CONNECTIONS:,} open ones"
            )

    def _apply_timeouts(self, connection: TcpConnection, now: float) -> bool:
        """Apply the expired timeouts of a watched connection. Return True if it must still be watched."""
        connection.expire_gaps(now)
        if connection.closing_segment and connection.is_finished:
            if connection.finish_time is None:
                connection.finish_time = now
            elif abs(now - connection.finish_time) >= limits.REORDERING_TIMEOUT:
                self._close_connection(connection, now)
                return False
            return True
        if connection.has_buffered_segments:
            return True
        call_matcher = connection.conversation.call_matcher
        if call_matcher is None:
            return False
        call_matcher.expire_responses(now - limits.LOST_RESPONSE_TIMEOUT)
        return bool(call_matcher.unmatched_responses)

    def _expire_idle_connections(self, now: float) -> None:
        """Close idle connections, and time out the pending calls of the others."""
        for connection in self:
            conversation, call_matcher = connection.conversation, connection.conversation.call_matcher
            has_buffered_segments = connection.has_buffered_segments
            if conversation.is_non_rpc:
                for stream in connection.streams:
                    stream.is_ignored = not has_buffered_segments
            if has_buffered_segments:
                continue
            if call_matcher is None:
                timeout = limits.IDLE_NON_RPC_TIMEOUT
            else:
                timeout = (
                    limits.RETRANSMISSION_TIMEOUT
                    if connection.closing_segment
                    else limits.IDLE_CONNECTION_TIMEOUT
                )
            if now - connection.last_segment[TIME] > timeout:
                self._close_connection(connection, now)
            elif call_matcher and call_matcher.pending_requests:
                _detect_lost_responses(connection)
                call_matcher.expire_calls(now)
        if abs(now - self._generation_start_time) > limits.CLOSED_CONNECTION_RETENTION + self.clock_error:
            self._rotate_closed_streams(now)

    def _rotate_closed_streams(self, now: float) -> None:
        self._closed_streams, self._generation_start_time = ({}, self._closed_streams[0]), now

    def _close_connection(
        self, connection: TcpConnection, now: float, has_capture_ended: bool = False
    ) -> None:
        conversation, last_segment = connection.conversation, connection.last_segment
        if len(self._closed_streams[0]) >= 2 * limits.MAX_CLOSED_CONNECTIONS:
            self._rotate_closed_streams(now)
        for flow, stream in zip(connection.flows, connection.streams, strict=True):
            stream.flush()
            self._connections_by_flow.pop(flow, None)
            self._streams.pop(flow, None)
            if stream.next_sequence is not None:
                self._closed_streams[0][flow] = stream.origin, stream.next_sequence, last_segment[TIME]
        self._watched.pop(connection, None)
        if connection.closing_segment:
            now = connection.closing_segment[TIME]
            if conversation.connection:
                conversation.connection.close_time = now
                conversation.connection.is_closed_by_server = (
                    connection.closing_segment[FLOW] != conversation.connection.flow
                )
        if conversation.has_deferred_messages:
            self._postponed_closes.append(partial(_close_conversation, connection, now, has_capture_ended))
        else:
            _close_conversation(connection, now, has_capture_ended)


def _close_conversation(connection: TcpConnection, now: float, has_capture_ended: bool) -> None:
    conversation = connection.conversation
    if conversation.call_matcher and conversation.call_matcher.pending_requests:
        _detect_lost_responses(connection)
    conversation.close(connection.closing_segment or connection.last_segment, now, has_capture_ended)


def _is_same_connection(segment: Segment, connection: TcpConnection, clock_error: float) -> bool:
    """Return False if `segment` is from another connection between the same ports."""
    stream = connection.streams[segment[FLOW] != connection.flows[0]]
    if segment[FLAGS] & SYN:
        if (
            connection.closing_segment
            and segment[TIME] > connection.closing_segment[TIME] + limits.REORDERING_TIMEOUT + clock_error
        ):
            return False  # even with the same sequence number, as when a capture is replayed in a loop
        return stream.can_start_at((segment[SEQUENCE] + 1) & _SEQUENCE_MASK)
    return bool(segment[FLAGS] & RST) or stream.is_in_window(segment[SEQUENCE])


def _detect_lost_responses(connection: TcpConnection) -> None:
    """Detect data loss at either end of the server's stream, which leaves no gap between segments."""
    call_matcher = connection.conversation.call_matcher
    assert call_matcher
    client, server = connection.streams[:: 1 if connection.conversation.framers[0].from_client else -1]
    if server.next_sequence is None:  # the capture has one direction only
        return call_matcher.mark_responses_lost_before(connection.last_segment[TIME])
    if server.mid_stream_segment and (
        client.mid_stream_segment is None
        or compute_sequence_distance(
            client.mid_stream_segment[ACK_NUMBER], server.mid_stream_segment[SEQUENCE]
        )
        > 0
    ):
        call_matcher.mark_responses_lost_before(server.mid_stream_segment[TIME])
    for segment, sent_sequence in (
        (client.last_segment, client.last_ack_number),
        (server.reset_segment, server.reset_segment and server.reset_segment[SEQUENCE]),
    ):
        # A FIN consumes one sequence number, so a finished stream may be acknowledged one further.
        if (
            segment
            and sent_sequence
            and server.is_finished
            < compute_sequence_distance(server.next_sequence, sent_sequence)
            < limits.MAX_TCP_WINDOW
        ):
            call_matcher.mark_responses_lost_before(segment[TIME])
