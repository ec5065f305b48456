"""Decodes one TCP connection: detects the dialect, tracks the handshake and passes calls to the matcher."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from yarnsniff.capture.segment import Flow, Segment, format_source_address, reverse_flow
from yarnsniff.dissect import connection_errors
from yarnsniff.dissect.backlog import BacklogUsage, ResponseBacklog
from yarnsniff.dissect.call import CAPTURE_ENDED, Call
from yarnsniff.dissect.call_matching import CallMatcher
from yarnsniff.dissect.connection import Connection
from yarnsniff.dissect.counters import DissectionCounters
from yarnsniff.dissect.framing import Framer
from yarnsniff.dissect.operations import OperationCatalog
from yarnsniff.dissect.records import CapturedMessage, Notice, NoticeKind
from yarnsniff.dissect.segment_fields import FLOW, PACKET_NUMBER, PAYLOAD, TIME
from yarnsniff.dissect.unwrapping import StreamUnwrapper, UnwrapperSet, is_outer_event
from yarnsniff.wire import dialects, kudu
from yarnsniff.wire.codec import MAGIC, MAX_FRAME_SIZE, Codec, SharedCodecState
from yarnsniff.wire.events import (
    ConnectionContext,
    Ping,
    Request,
    Response,
    RpcEvent,
    SaslMessage,
    WrappedMessage,
)
from yarnsniff.wire.sasl.handshake import KeyProvider, SaslHandshake
from yarnsniff.yarn.tokens import parse_token_identifier


@dataclass(slots=True)
class ConversationContext:
    """The collaborators and callbacks that all conversations share."""

    catalog: OperationCatalog
    counters: DissectionCounters
    codec_state: SharedCodecState
    keys: KeyProvider | None
    report: Callable[[Call | Notice], None]
    on_message: Callable[[CapturedMessage], None] | None
    on_early_response: Callable[[Flow], None]
    backlog_usage: BacklogUsage = field(default_factory=BacklogUsage)
    deferring_unwrappers: UnwrapperSet = field(default_factory=dict)
    skipped_dialect: type[Codec] | None = None  # its connections are treated as another protocol


class Conversation:
    """The RPC state of one TCP connection, and the `FrameListener` of its framers."""

    __slots__ = (
        "_backlogs",
        "_codec",
        "_context",
        "_last_gap_time",
        "_last_skip_time",
        "_unwrapper",
        "call_matcher",
        "connection",
        "first_segment",
        "framers",
        "initiator",
        "is_non_rpc",
    )

    def __init__(self, context: ConversationContext, first_segment: Segment) -> None:
        self._context = context
        self.first_segment = first_segment
        keep_frames = context.on_message is not None
        # The direction of the first segment, then the reverse.
        self.framers = (Framer(self, keep_frames), Framer(self, keep_frames))
        self.initiator: Framer | None = None  # the direction of the SYN, if it was seen
        self.is_non_rpc = False  # it started with another protocol, so later data is not searched
        self.connection: Connection | None = None
        self.call_matcher: CallMatcher | None = None
        self._codec: Codec | None = None
        self._unwrapper: StreamUnwrapper | None = None
        self._backlogs: dict[Framer, ResponseBacklog] = {}
        self._last_gap_time = 0.0  # the last gap before the dialect was detected
        self._last_skip_time = 0.0  # when unrecognised bytes were last skipped

    @property
    def has_deferred_messages(self) -> bool:
        return self._unwrapper in self._context.deferring_unwrappers

    def find_frame_start(
        self, framer: Framer, data: bytes, offset: int, segment: Segment
    ) -> tuple[int, bool]:
        if self.is_non_rpc:
            return len(data), False
        if framer.is_contiguous and self._codec is None:
            if data.startswith(MAGIC[: len(data)]):
                return self._read_preamble(framer, data, segment)
            if framer is self.initiator:
                return self._skip_connection(data)
        if self._codec is None:
            if kudu.is_kudu_frame(segment[PAYLOAD]):
                self.count_problem(kudu.DESCRIPTION)
                return self._skip_connection(data)
            is_initiator = None if self.initiator is None else framer is self.initiator
            dialect, start, is_client = dialects.detect_dialect(data, offset, is_initiator)
            if dialect is None:
                if not is_initiator:
                    self._add_to_backlog(framer, *framer.get_last_chunk(data, segment))
                return start, False
            if dialect is self._context.skipped_dialect:
                return self._skip_connection(data)
            self._start_rpc_connection(dialect, framer, is_client, is_mid_stream=True)
        assert self._codec
        codec = self._codec if framer in self.framers else self._codec.get_inner_codec()
        start, from_client = codec.resynchronize(data, offset, framer.from_client)
        if from_client is not None:
            if framer.has_lost_frame and not from_client and self.call_matcher and not self._unwrapper:
                # The skipped bytes may have contained responses.
                self.call_matcher.mark_responses_lost_before(segment[TIME])
            framer.set_codec(codec, from_client)
        if codec.NEEDS_REQUEST_TO_DETECT:
            self._flush_backlogs(has_preamble=False)
        self._backlogs.clear()
        return start, from_client is not None

    def on_message(self, event: RpcEvent, framer: Framer, segment: Segment) -> None:
        call_matcher, call = self.call_matcher, None
        assert call_matcher
        if self._unwrapper and framer in self.framers:
            if not is_outer_event(event):
                return  # resynchronization matched inside a token, where the next token may interrupt a frame
            if self._unwrapper.defer_message(event, framer, segment):
                return
        if type(event) is Request:
            call = call_matcher.on_request(event, segment)
        elif type(event) is Response:
            call = call_matcher.on_response(event, segment)
            if call is None:
                self._context.on_early_response(segment[FLOW])
        elif type(event) is WrappedMessage and self._unwrapper is None:
            self._unwrapper = self._create_unwrapper(framer.keep_frames)
            return self.on_message(event, framer, segment)
        else:
            self._update_connection(event, framer)
        if framer.keep_frames:
            self._emit_message(event, framer, segment, call)
        if type(event) is WrappedMessage:
            self._unwrap(event, framer, segment)

    def on_oversize_frame(self, size: int, framer: Framer, segment: Segment) -> None:
        message_type = "request" if framer.from_client else "response"
        detail = f"a {message_type} of {size - 4:,} bytes, over Hadoop's default limit of 128 MiB"
        self.report_notice(NoticeKind.OVERSIZE, detail, segment, from_client=framer.from_client)
        if size > MAX_FRAME_SIZE and self.call_matcher and not framer.from_client:
            self.call_matcher.mark_responses_lost_before(segment[TIME])

    def reject_connection(self, cause: str) -> None:
        assert self.connection and self.call_matcher
        self.count_problem(cause)
        self._context.counters.connections_by_dialect[self.connection.dialect] -= 1
        self.call_matcher.unmatched_responses.clear()
        self.call_matcher.close(self.first_segment[TIME], None)
        self.is_non_rpc, self.connection, self.call_matcher = True, None, None
        for framer in (*self.framers, *(self._unwrapper.framers if self._unwrapper else ())):
            framer.discard_stream()
        if self._unwrapper:
            self._unwrapper.deferred_messages.clear()

    def on_gap(self, framer: Framer, segment: Segment) -> None:
        if self.connection is None or self.call_matcher is None:
            if framer is not self.initiator:
                self._last_gap_time = max(self._last_gap_time, segment[TIME])
                self._add_to_backlog(framer, None, segment)
            return
        if not framer.from_client:
            self.call_matcher.mark_responses_lost_before(segment[TIME])
        if framer in self.framers:
            self.connection.gap_count += 1
            self.count_problem("gaps in the capture, which may contain entire calls")

    def count_problem(self, problem: str, amount: int = 1) -> None:
        self._context.counters.problems[problem] += amount

    def report_notice(
        self,
        kind: NoticeKind,
        detail: str,
        segment: Segment,
        exception: str | None = None,
        is_record: bool = False,
        from_client: bool | None = None,
    ) -> None:
        if self.connection:
            flow = self.connection.flow
        else:
            flow = (
                reverse_flow(self.first_segment[FLOW])
                if self.initiator is self.framers[1]
                else self.first_segment[FLOW]
            )
        addresses = format_source_address(flow), format_source_address(reverse_flow(flow))
        self._context.report(
            Notice(
                kind,
                segment[TIME],
                segment[PACKET_NUMBER],
                *addresses,
                detail,
                exception,
                self.connection,
                is_record,
                from_client,
                flow,
            )
        )

    def resume_from(self, previous: Conversation) -> None:
        """Continue the RPC connection of `previous`, which ended at a gap larger than the TCP window."""
        if previous._codec and previous.connection:
            self._attach_connection(previous._codec, previous.connection)
            for framer in self.framers:
                framer.on_gap(None, self.first_segment)

    def close(self, last_segment: Segment, time: float, has_capture_ended: bool) -> None:
        """Finish the buffered frames and the pending calls at `time`, and report any connection failure."""
        for framer in self.framers:
            framer.finish()
        if self._unwrapper:
            self._unwrapper.finish()
        mismatch = connection_errors.detect_protocol_mismatch(self)
        has_pending_calls = bool(self.call_matcher and self.call_matcher.pending_requests)
        if self.call_matcher and mismatch:
            self.call_matcher.close(time, connection_errors.NON_RPC_REPLY)
        elif self.call_matcher:
            self._mark_unread_responses(last_segment)
            self.call_matcher.close(time, CAPTURE_ENDED if has_capture_ended else None)
        self._report_failure(last_segment, mismatch, has_pending_calls)
        # These refer back to this object, and reference cycles are slow to collect.
        del self.framers, self._unwrapper, self.initiator, self._backlogs

    def _report_failure(
        self,
        last_segment: Segment,
        mismatch: connection_errors.ConnectionFailure | None,
        has_pending_calls: bool,
    ) -> None:
        """Report why the closed connection failed. The notice is a record unless calls show the failure."""
        if self.call_matcher and self.call_matcher.fatal_response:
            fatal, segment = self.call_matcher.fatal_response
            if not self.call_matcher.is_fatal_reported:
                kind, detail = connection_errors.classify_fatal_error(fatal.error or "")
                self.report_notice(kind, detail, segment, fatal.exception, is_record=True)
        elif failure := mismatch or connection_errors.detect_abandoned_handshake(self):
            self.report_notice(*failure, last_segment, is_record=not has_pending_calls)

    def _mark_unread_responses(self, last_segment: Segment) -> None:
        """Mark responses as lost if the server's stream ended while unsynchronized."""
        assert self.connection and self.call_matcher
        if any(framer.is_unsynchronized and not framer.from_client for framer in self.framers):
            # The server's last message may be a FATAL, which also fails the calls that are sent after it.
            self.call_matcher.mark_responses_lost_before(
                math.inf if self.connection.is_closed_by_server else last_segment[TIME]
            )

    def _skip_connection(self, data: bytes) -> tuple[int, bool]:
        """Search neither `data` nor any later data, and return as `find_frame_start` does."""
        self.is_non_rpc = True
        return len(data), False

    def _read_preamble(self, framer: Framer, data: bytes, segment: Segment) -> tuple[int, bool]:
        """Read the connection preamble at the start of `data`, and return as `find_frame_start` does."""
        if len(data) <= len(MAGIC):
            return 0, False
        dialect = dialects.get_codec_class(data[len(MAGIC)])
        if dialect is None:
            self.initiator = framer
            self.count_problem(dialects.describe_unsupported_version(data[len(MAGIC)]))
            return self._skip_connection(data)
        if dialect is self._context.skipped_dialect:
            return self._skip_connection(data)
        if len(data) < dialect.PREAMBLE_SIZE:
            return 0, False
        codec = self._start_rpc_connection(dialect, framer, from_client=True, is_mid_stream=False)
        preamble = codec.read_preamble(data[: dialect.PREAMBLE_SIZE])
        framer.set_codec(codec, from_client=True)
        server = self.framers[framer is self.framers[0]]
        if server.is_contiguous and server not in self._backlogs:
            server.set_codec(codec, from_client=False)
        if framer.keep_frames:
            framer.store_frame(data, 0, dialect.PREAMBLE_SIZE, segment)
            self._emit_message(preamble, framer, segment, None)
        self._flush_backlogs(has_preamble=True)
        return dialect.PREAMBLE_SIZE, True

    def _add_to_backlog(self, framer: Framer, data: bytes | None, segment: Segment) -> None:
        """Add `data`, or a gap if it is None, to the backlog of `framer` if it may belong to a legacy
        response.
        """
        backlog = self._backlogs.get(framer)
        is_stream_start = framer.is_at_stream_start and self.initiator is not None
        if backlog is None and data and dialects.is_possible_legacy_response(data, is_stream_start):
            backlog = self._backlogs[framer] = ResponseBacklog(is_stream_start, self._context.backlog_usage)
        if backlog is None or not backlog.add(data, segment):
            self._backlogs.pop(framer, None)
            self._last_skip_time = max(self._last_skip_time, segment[TIME])

    def _flush_backlogs(self, has_preamble: bool) -> None:
        """Decode the data that the server sent before the dialect was detected."""
        assert self._codec
        while self._backlogs:
            framer, backlog = self._backlogs.popitem()
            if not framer.from_client:
                framer.rewind()
                if has_preamble and backlog.is_stream_start:
                    framer.set_codec(self._codec, from_client=False)
                backlog.flush_to(framer)

    def _start_rpc_connection(
        self, dialect: type[Codec], framer: Framer, from_client: bool, is_mid_stream: bool
    ) -> Codec:
        """Create the RPC connection and return its codec. `from_client` is the direction of `framer`."""
        context = self._context
        is_forward = (framer is self.framers[0]) == from_client
        flow = self.first_segment[FLOW] if is_forward else reverse_flow(self.first_segment[FLOW])
        codec = dialect(context.codec_state)
        is_mid_stream = is_mid_stream and self.initiator is None
        addresses = format_source_address(flow), format_source_address(reverse_flow(flow))
        self._attach_connection(
            codec,
            Connection(
                flow,
                *addresses,
                codec.name,
                self.first_segment[TIME],
                is_mid_stream,
                SaslHandshake(context.keys),
            ),
        )
        assert self.call_matcher
        self.call_matcher.mark_responses_lost_before(
            self._last_skip_time if codec.NEEDS_REQUEST_TO_DETECT else self._last_gap_time
        )
        context.counters.connections_by_dialect[codec.name] += 1
        context.counters.mid_stream_connection_count += is_mid_stream
        return codec

    def _attach_connection(self, codec: Codec, connection: Connection) -> None:
        self._codec, self.connection = codec, connection
        is_forward = connection.flow == self.first_segment[FLOW]
        self.framers[0].from_client, self.framers[1].from_client = is_forward, not is_forward
        self.call_matcher = CallMatcher(connection, self._context.catalog, self._context.report)

    def _update_connection(self, event: RpcEvent, framer: Framer) -> None:
        """Update the connection from a connection context, a ping or a SASL message."""
        connection = self.connection
        assert connection
        if type(event) is ConnectionContext:
            connection.protocol, connection.real_user = event.protocol, event.real_user
            connection.user = event.user or connection.user
        elif type(event) is Ping:
            connection.ping_count += 1
            self._context.counters.ping_count += 1
        elif type(event) is SaslMessage:
            connection.handshake.observe(event, bool(framer.from_client))
            if framer.from_client and connection.handshake.token_identifier is not None:
                identity = parse_token_identifier(connection.handshake.token_identifier)
                connection.user = identity.user
                connection.application, connection.attempt = identity.application, identity.attempt
            connection.user = connection.user or connection.handshake.user

    def _create_unwrapper(self, keep_frames: bool) -> StreamUnwrapper:
        assert self.connection and self._codec
        handshake, deferring = self.connection.handshake, self._context.deferring_unwrappers
        return StreamUnwrapper(self, self._codec, handshake, keep_frames, deferring)

    def _unwrap(self, event: WrappedMessage, framer: Framer, segment: Segment) -> None:
        """Decode the frames inside `event`, or count it as not decrypted."""
        assert self._unwrapper
        if framer not in self.framers:
            return self.count_problem("frames that could not be read: a wrapped token holds another")
        if error := self._unwrapper.feed(event.token, framer, segment):
            self.count_problem(f"messages not decrypted: {error}")
            if self._unwrapper.failed_token_count == 1:
                self.report_notice(NoticeKind.ENCRYPTED, error.detail, segment)

    def _emit_message(self, event: RpcEvent, framer: Framer, segment: Segment, call: Call | None) -> None:
        """Pass the last frame of `framer` to the `on_message` callback."""
        assert self.connection and self._context.on_message
        from_client, is_wrapped = bool(framer.from_client), framer not in self.framers
        outer = self.framers[self.framers[0].from_client != from_client]
        frame, payload_spans = framer.last_frame[0], outer.last_frame[1]
        self._context.on_message(
            CapturedMessage(
                self.connection, from_client, segment[TIME], event, frame, payload_spans, call, is_wrapped
            )
        )
