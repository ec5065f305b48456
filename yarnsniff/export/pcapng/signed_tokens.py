"""Locates a frame within the signed SASL tokens that carried it."""

from collections import deque
from dataclasses import dataclass

from yarnsniff.dissect import CapturedMessage, Connection
from yarnsniff.wire.events import WrappedMessage
from yarnsniff.wire.sasl import digest_layer, gss

_DIGEST_PUBLIC_TRAILER_SIZE = 6  # the message type and sequence number, after the MAC
_MAX_TOKENS_PER_FRAME = 2048
_MAX_DIRECTION_COUNT = 1000


@dataclass(slots=True, eq=False)
class TokenLayout:
    """The layout of a WrappedMessage. All offsets are relative to `message.frame`."""

    message: CapturedMessage
    start: int = 0  # of the inner frames
    end: int = 0
    public_ranges: tuple[slice, ...] = ()  # the mechanism's header and trailer, without the signature
    consumed_size: int = 0  # bytes of the inner frames that have been located or skipped
    is_written: bool = False

    @property
    def next_offset(self) -> int:
        return self.start + self.consumed_size


# A part of an inner frame: the token, the part's offset in the token's frame, and its size.
TokenSpan = tuple[TokenLayout, int, int]


def parse_signed_token(message: CapturedMessage) -> TokenLayout:
    """Return the layout of the WrappedMessage `message`. It is empty if the frames are not in plaintext."""
    assert type(message.event) is WrappedMessage
    token = message.event.token
    start = message.frame.rindex(token)
    end = start + len(token)
    if gss_token := gss.parse_wrap_token(token):
        frames, header_end = (
            gss_token.extract_message(gss_token.content),
            token.index(gss_token.header) + gss.HEADER_SIZE,
        )
        frames_start = message.frame.find(frames, start + header_end)
        if frames_start < 0 or gss_token.is_encrypted:
            return TokenLayout(message)
        padding = (
            slice(frames_start + len(frames), end) if gss_token.uses_acceptor_subkey is None else slice(0)
        )
        return TokenLayout(
            message, frames_start, frames_start + len(frames), (slice(start, start + header_end), padding)
        )
    if digest_layer.is_digest_token(token):
        return TokenLayout(
            message, start, end - digest_layer.TRAILER_SIZE, (slice(end - _DIGEST_PUBLIC_TRAILER_SIZE, end),)
        )
    return TokenLayout(message)


class SignedTokenIndex:
    """The tokens of each connection and direction whose bytes are not all attributed to frames yet."""

    def __init__(self) -> None:
        self._pending_tokens: dict[tuple[Connection, bool], deque[TokenLayout]] = {}

    def add(self, token: TokenLayout) -> None:
        if token.next_offset >= token.end:
            return
        key = token.message.connection, token.message.from_client
        self._pending_tokens.setdefault(key, deque(maxlen=_MAX_TOKENS_PER_FRAME)).append(token)
        if len(self._pending_tokens) > _MAX_DIRECTION_COUNT:
            del self._pending_tokens[next(iter(self._pending_tokens))]

    def locate_frame(self, message: CapturedMessage) -> list[TokenSpan]:
        """Return the token spans that hold the frame of `message`, and consume the tokens up to its end.

        The frame is matched by content, so the result is empty for encrypted tokens.
        """
        key = message.connection, message.from_client
        tokens = self._pending_tokens.get(key, deque())
        skip_size = _find_frame_offset(message.frame, tokens)
        spans, size = [], len(message.frame) if skip_size >= 0 else 0
        while size:
            token = tokens[0]
            skipped_size = min(skip_size, token.end - token.next_offset)
            span_size = min(size, token.end - token.next_offset - skipped_size)
            if span_size:
                spans.append((token, token.next_offset + skipped_size, span_size))
            token.consumed_size += skipped_size + span_size
            skip_size, size = skip_size - skipped_size, size - span_size
            if token.next_offset == token.end:
                tokens.popleft()
        if not tokens:
            self._pending_tokens.pop(key, None)
        return spans


def _find_frame_offset(frame: bytes, tokens: deque[TokenLayout]) -> int:
    """Return the offset of `frame` in the unconsumed bytes of `tokens`, or -1."""
    if tokens and tokens[0].message.frame.startswith(frame, tokens[0].next_offset, tokens[0].end):
        return 0
    return b"".join(token.message.frame[token.next_offset : token.end] for token in tokens).find(frame)
