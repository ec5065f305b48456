"""Reassembles the bytes that arrive on a socket into decoded RPC frames."""

from collections.abc import Callable, Iterator

from yarnsniff.wire.codec import MAX_FRAME_SIZE, ReadResult, WireError
from yarnsniff.wire.events import RpcEvent


class FrameBuffer:
    """Buffers one direction of a connection, or the payloads of its SASL-wrapped frames.

    `read_frame` is a codec's `read_client_frame` or `read_server_frame`.
    """

    def __init__(
        self, read_frame: Callable[[bytes, int], ReadResult], max_frame_size: int = MAX_FRAME_SIZE
    ) -> None:
        self._read_frame, self._max_frame_size = read_frame, max_frame_size
        self._buffer = bytearray()
        self._required_size = 0  # of the buffer, before the next frame can be decoded

    def feed(self, data: bytes) -> Iterator[RpcEvent]:
        """Append `data`, and yield the event of each complete frame. The caller must exhaust the iterator.

        Raises WireError, after the preceding events, for a frame that is invalid or exceeds `max_frame_size`.
        An oversized frame is rejected once its length and header are known, before its body is buffered.
        """
        self._buffer += data
        if len(self._buffer) < self._required_size:
            return
        buffered, offset = bytes(self._buffer), 0
        while True:
            end, event = self._read_frame(buffered, offset)
            if end - offset > self._max_frame_size:
                raise WireError(f"a frame is longer than the limit of {self._max_frame_size >> 20} MiB")
            if event is None:
                break
            offset = end
            yield event
        del self._buffer[:offset]
        self._required_size = end - offset
