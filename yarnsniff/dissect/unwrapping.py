"""Decodes the inner stream of frames that a signed or encrypted connection carries in its SASL tokens."""

from collections import deque
from typing import NamedTuple

from yarnsniff.capture.segment import Segment
from yarnsniff.dissect.framing import FrameListener, Framer, PayloadSpan
from yarnsniff.wire.codec import Codec
from yarnsniff.wire.events import Response, RpcEvent, SaslMessage, WrappedMessage
from yarnsniff.wire.sasl.digest import INTEGRITY
from yarnsniff.wire.sasl.handshake import SaslHandshake, UnwrapError

type UnwrapperSet = dict[StreamUnwrapper, None]  # ordered


class _DeferredMessage(NamedTuple):
    """A message of the outer stream, with the state that its framer had."""

    event: RpcEvent
    outer: Framer
    segment: Segment
    has_lost_frame: bool
    frame: tuple[bytes, list[PayloadSpan]]


class StreamUnwrapper:
    """Unwraps the tokens of both directions, and frames their content for `listener`.

    While it has deferred messages, it is a member of `deferring`.
    """

    def __init__(
        self,
        listener: FrameListener,
        codec: Codec,
        handshake: SaslHandshake,
        keep_frames: bool,
        deferring: UnwrapperSet,
    ) -> None:
        self._listener, self._codec, self.handshake = listener, codec, handshake
        self._deferring, self._is_resuming = deferring, False
        self.deferred_messages = deque[_DeferredMessage]()
        self.framers = (Framer(listener, keep_frames), Framer(listener, keep_frames))  # server's, client's
        self.failed_token_count = 0
        for from_client, framer in zip((False, True), self.framers, strict=True):
            framer.from_client = from_client
            if codec.get_inner_codec() is not codec:
                framer.set_codec(codec.get_inner_codec(), from_client)

    def defer_message(self, event: RpcEvent, outer: Framer, segment: Segment) -> bool:
        """Hold `event` and return True if the password is missing, since this batch may still show it."""
        if self._is_resuming or not self.handshake.is_password_missing():
            return False
        self.deferred_messages.append(
            _DeferredMessage(event, outer, segment, outer.has_lost_frame, outer.last_frame)
        )
        outer.has_lost_frame, self._deferring[self] = False, None
        return True

    def resume_messages(self) -> None:
        """Pass the deferred messages to the listener, with or without the password."""
        self._deferring.pop(self, None)
        self._is_resuming = True
        while self.deferred_messages:
            event, outer, segment, has_lost_frame, frame = self.deferred_messages.popleft()
            has_later_loss = outer.has_lost_frame
            outer.has_lost_frame, outer.last_frame = has_lost_frame, frame
            self._listener.on_message(event, outer, segment)
            outer.has_lost_frame = has_later_loss
        self._is_resuming = False

    def finish(self) -> None:
        """Process the deferred messages and the incomplete frames, at the end of the connection."""
        self.resume_messages()
        for framer in self.framers:
            framer.finish()

    def feed(self, token: bytes, outer: Framer, segment: Segment) -> UnwrapError | None:
        """Decode the frames in `token`, which `outer` read. Return the error if it cannot be unwrapped."""
        from_client = bool(outer.from_client)
        inner = self.framers[from_client]
        if outer.has_lost_frame:
            outer.has_lost_frame = False
            inner.on_gap(None, segment)
            self.handshake.on_gap(from_client)
        try:
            content = self._unwrap_token(token, from_client)
        except UnwrapError as error:
            self.failed_token_count += 1
            inner.on_gap(None, segment)
            return error.with_traceback(None)
        inner.feed(content, segment)
        return None

    def _unwrap_token(self, token: bytes, from_client: bool) -> bytes:
        if (
            self.handshake.token_identifier is None
            and (content := self._codec.strip_trailer(token)) is not None
        ):
            self.handshake.protection = INTEGRITY
            return content
        return self.handshake.unwrap(token, from_client)


def is_outer_event(event: RpcEvent) -> bool:
    """Return True if a wrapped connection can send `event` outside a token."""
    return type(event) in (WrappedMessage, SaslMessage) or (
        type(event) is Response and event.status == "FATAL"
    )
