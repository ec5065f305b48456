"""Finds the next frame of a legacy dialect when the position in the stream is unknown."""

import re
from collections.abc import Callable, Iterable, Iterator
from heapq import merge

from yarnsniff.schema import BodyError
from yarnsniff.wire.codec import WireError
from yarnsniff.wire.events import Request, Response
from yarnsniff.wire.legacy import sasl_state

# Patterns that each match a distinctive part of a frame, with the offset of that part in the frame.
FramePatterns = tuple[tuple[re.Pattern[bytes], int], ...]

# The start offset of a possible frame, and its event; None if too few bytes have arrived to parse it.
FrameCandidate = tuple[int, Request | Response | None]


def iter_frame_candidates(
    data: bytes, offset: int, patterns: FramePatterns, parse_frame: Callable[[int], Request | Response | None]
) -> Iterator[FrameCandidate]:
    """Yield, in order, the frames from `offset` on that match one of `patterns` and parse without error.

    `parse_frame` takes the start offset of a frame.
    """
    for start in merge(*(_iter_frame_starts(data, offset, *pattern) for pattern in patterns)):
        try:
            yield start, parse_frame(start)
        except BodyError, WireError:
            continue


def find_frame_or_token(
    data: bytes, offset: int, candidates: Iterable[FrameCandidate], state: sasl_state.LegacySaslState
) -> int | None:
    """Return the start of the first plaintext frame or wrapped token from `offset` on, or None.

    If it is a token, update `state` to expect wrapped tokens.
    """
    token_start = None if state.is_wrapping is False else sasl_state.find_kerberos_token(data, offset)
    for start, event in candidates:
        if token_start is not None and token_start < start:
            break
        if event and state.is_wrapping is not False:
            signed_start = sasl_state.find_signed_token(data, offset, start, start + event.size)
            if signed_start is not None:
                token_start, state.is_signed = signed_start, True
                break
        if not state.is_wrapping:
            return start
    if token_start is not None:
        state.is_wrapping = True
    return token_start


def _iter_frame_starts(
    data: bytes, offset: int, pattern: re.Pattern[bytes], offset_in_frame: int
) -> Iterator[int]:
    """Yield the frame start for each match of `pattern`. Matches may overlap: the first can be misaligned."""
    offset += offset_in_frame
    while match := pattern.search(data, offset):
        yield match.start() - offset_in_frame
        offset = match.start() + 1
