"""Splits the bytes of one direction into frames, and resynchronizes when the frame boundary is unknown."""

from collections.abc import Callable
from operator import itemgetter
from typing import NamedTuple, Protocol

from yarnsniff.capture.segment import Segment
from yarnsniff.dissect.segment_fields import ACK_NUMBER, PACKET_NUMBER, PAYLOAD, SEQUENCE, TIME
from yarnsniff.wire.codec import (
    DEFAULT_MAX_DATA_LENGTH,
    Codec,
    ForeignProtocolError,
    FrameTooLargeError,
    ReadResult,
    WireError,
)
from yarnsniff.wire.events import RpcEvent

_MAX_UNFRAMED_PREFIX_SIZE = 512
_DEFAULT_MAX_FRAME_SIZE = 4 + DEFAULT_MAX_DATA_LENGTH
_get_chunk_data = itemgetter(0)


class PayloadSpan(NamedTuple):
    """A contiguous range of a frame's bytes in the TCP payload of one packet."""

    packet_number: int
    start: int
    end: int
    sequence: int  # of the packet's first payload byte
    ack_number: int


class FrameListener(Protocol):
    def find_frame_start(
        self, framer: Framer, data: bytes, offset: int, segment: Segment
    ) -> tuple[int, bool]:
        """Search `data` from `offset`. Return the start of a frame and True, after calling
        `framer.set_codec`.

        If none is found, return the offset from which `data` must be buffered, and False.
        """

    def on_message(self, event: RpcEvent, framer: Framer, segment: Segment) -> None: ...

    def on_oversize_frame(self, size: int, framer: Framer, segment: Segment) -> None:
        """Handle the start of a frame of `size` bytes, which exceeds Hadoop's default limit."""

    def reject_connection(self, cause: str) -> None:
        """Stop decoding a connection that carries the non-RPC protocol that `cause` names."""

    def on_gap(self, framer: Framer, segment: Segment) -> None: ...

    def count_problem(self, problem: str, amount: int = 1) -> None: ...


class Framer:
    """Reports the frames of one direction to `listener`. With `keep_frames`, it sets `last_frame` first."""

    __slots__ = (
        "_chunks",
        "_codec",
        "_missing_size",
        "_read_frame",
        "_searched_size",
        "_skip_size",
        "from_client",
        "has_lost_frame",
        "is_contiguous",
        "keep_frames",
        "last_frame",
        "listener",
        "unframed_prefix",
    )

    def __init__(self, listener: FrameListener, keep_frames: bool) -> None:
        self.listener = listener
        self.keep_frames = keep_frames
        self.last_frame: tuple[bytes, list[PayloadSpan]] = (b"", [])  # only with `keep_frames`
        self.from_client: bool | None = None
        self.is_contiguous = True  # no byte has been skipped or lost
        self.has_lost_frame = False  # a frame was lost since the listener last cleared this
        self.unframed_prefix = b""  # the first non-frame bytes, possibly an error in another protocol
        self._codec: Codec | None = None
        self._read_frame: Callable[[bytes, int], ReadResult] | None = None  # None if unsynchronized
        self._chunks: list[tuple[bytes, Segment]] = []  # of an unfinished frame
        self._missing_size = 0
        self._skip_size = 0  # the rest of a frame that contained a gap
        self._searched_size = 0  # buffered bytes that were already searched

    def set_codec(self, codec: Codec, from_client: bool) -> None:
        """Read frames with `codec`, starting at the next byte."""
        self._codec, self.from_client = codec, from_client
        self._read_frame = codec.read_client_frame if from_client else codec.read_server_frame

    @property
    def is_at_stream_start(self) -> bool:
        """True while the first data of the stream is being fed."""
        return self.is_contiguous and not self._chunks

    @property
    def is_unsynchronized(self) -> bool:
        """True if no frame was found since bytes were lost or skipped."""
        return self._read_frame is None and not self.is_contiguous

    def get_last_chunk(self, data: bytes, segment: Segment) -> tuple[bytes, Segment]:
        """Return the part of `data` that was not searched before, with its segment."""
        return self._chunks[-1] if self._chunks else (data, segment)

    def rewind(self) -> None:
        """Clear the search state, so that the searched bytes can be fed again."""
        self._chunks.clear()
        self._searched_size, self.unframed_prefix = 0, b""

    def feed(self, data: bytes, segment: Segment) -> None:
        """Report the frames that `data` completes, and buffer the remainder."""
        chunks = self._chunks
        if self._skip_size:
            skipped = min(self._skip_size, len(data))
            self._skip_size -= skipped
            data = data[skipped:]
        if chunks:
            chunks.append((data, segment))
            self._missing_size -= len(data)
            if self._missing_size > 0:
                return
            data = b"".join(map(_get_chunk_data, chunks))
            for _, chunk_segment in chunks:
                if (
                    chunk_segment[TIME] > segment[TIME]
                ):  # a retransmitted middle can be the last part to arrive
                    segment = chunk_segment
        offset, size = 0, len(data)
        while offset < size:
            read_frame = self._read_frame
            if read_frame is None:
                offset, is_found = self._search_frame_start(data, offset, segment)
                if not is_found:
                    return self._buffer_data(data, offset, size + 1, segment)
                continue
            try:
                end, event = read_frame(data, offset)
            except ForeignProtocolError as error:
                return self.listener.reject_connection(str(error))
            except WireError as error:
                self.listener.count_problem(f"frames that could not be read: {error}")
                if isinstance(error, FrameTooLargeError):
                    self.listener.on_oversize_frame(error.size, self, segment)
                self._extend_unframed_prefix(data, offset)
                self._read_frame, self.is_contiguous, self.has_lost_frame = None, False, True
                offset += 1
                continue
            if event is None:
                if end - offset > _DEFAULT_MAX_FRAME_SIZE:
                    self.listener.on_oversize_frame(end - offset, self, segment)
                return self._buffer_data(data, offset, end, segment)
            if self.keep_frames:
                self.store_frame(data, offset, end, segment)
            self.listener.on_message(event, self, segment)
            offset = end
        if chunks:
            chunks.clear()

    def on_gap(self, size: int | None, segment: Segment) -> None:
        """Skip `size` missing bytes (None if unknown), and report the truncated frame if its header is
        readable.

        The stream stays synchronized if the gap ends inside that frame.
        """
        remaining, is_frame_identified = self._skip_size, True
        if self._chunks and self._read_frame and self._codec:
            prefix = b"".join(map(_get_chunk_data, self._chunks))
            frame_size, event = self._codec.read_truncated_frame(prefix, bool(self.from_client))
            remaining = frame_size - len(prefix) if frame_size else 0
            if event is None:
                is_frame_identified = False
            else:
                last_segment = self._chunks[-1][1]
                if self.keep_frames:
                    self.store_frame(prefix, 0, len(prefix), last_segment)
                self.listener.on_message(event, self, last_segment)
        self._chunks.clear()
        self.is_contiguous, self.has_lost_frame = False, True
        if size is not None and size <= remaining:
            self._skip_size = remaining - size
        else:
            self._skip_size, self._read_frame, is_frame_identified = 0, None, False
        if not is_frame_identified:
            self.listener.on_gap(self, segment)

    def discard_stream(self) -> None:
        """Drop the buffered bytes and stop reading frames."""
        self._chunks.clear()
        self._read_frame, self.is_contiguous = None, False

    def finish(self) -> None:
        """Process the incomplete frame, if any, at the end of the stream."""
        if self._chunks and self._read_frame and self._codec:
            prefix = self._chunks[0][0]
            if not self.from_client and not self._codec.is_response_prefix(prefix):
                self._extend_unframed_prefix(prefix, 0)
                return self.discard_stream()
            is_complete = self._codec.is_response_unterminated and not self.from_client
            self.on_gap(0 if is_complete else None, self._chunks[-1][1])

    def store_frame(self, data: bytes, start: int, end: int, segment: Segment) -> None:
        """Set `last_frame` to `data[start:end]` and the packet payload spans that contain it."""
        spans, offset = [], 0
        for chunk, chunk_segment in self._chunks or [(data, segment)]:
            low, high = max(start, offset), min(end, offset + len(chunk))
            if low < high:
                shift = len(chunk_segment[PAYLOAD]) - len(chunk) - offset
                tcp_numbers = chunk_segment[SEQUENCE], chunk_segment[ACK_NUMBER]
                spans.append(
                    PayloadSpan(chunk_segment[PACKET_NUMBER], low + shift, high + shift, *tcp_numbers)
                )
            offset += len(chunk)
        self.last_frame = data[start:end], spans

    def _search_frame_start(self, data: bytes, offset: int, segment: Segment) -> tuple[int, bool]:
        if self.unframed_prefix or self.is_contiguous:
            self._extend_unframed_prefix(data, max(offset, self._searched_size))
        start, is_found = self.listener.find_frame_start(self, data, offset, segment)
        self._searched_size = 0 if is_found else len(data) - start
        if start > offset:
            self.is_contiguous = False
        return start, is_found

    def _extend_unframed_prefix(self, data: bytes, offset: int) -> None:
        self.unframed_prefix += data[offset : offset + _MAX_UNFRAMED_PREFIX_SIZE - len(self.unframed_prefix)]

    def _buffer_data(self, data: bytes, start: int, required_end: int, segment: Segment) -> None:
        """Buffer `data[start:]` until the stream reaches the offset `required_end` in `data`."""
        chunks = self._chunks
        self._missing_size = required_end - len(data)
        if start >= len(data):
            chunks.clear()
        elif not chunks:
            chunks.append((data[start:], segment))
        else:
            chunk_index = 0
            while start >= len(chunks[chunk_index][0]):
                start -= len(chunks[chunk_index][0])
                chunk_index += 1
            chunks[: chunk_index + 1] = [(chunks[chunk_index][0][start:], chunks[chunk_index][1])]
