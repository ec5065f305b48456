"""Reassembles fragmented IP datagrams in bounded memory."""

from collections import Counter, OrderedDict
from dataclasses import dataclass, field

MAX_BUFFERED_BYTES = 16 << 20
MAX_AGE_SECONDS = 30.0  # as in Linux; a fast sender reuses its 16-bit identifiers soon
_FRAGMENT_OVERHEAD = 512

MISSING_FRAGMENT_PROBLEM = "fragmented TCP packets with a missing fragment"


@dataclass(slots=True)
class _Datagram:
    start_time: float
    is_tcp: bool
    fragments: dict[int, bytes] = field(default_factory=dict)
    size: int | None = None  # set when the last fragment arrives
    received_size: int = 0

    @property
    def memory_size(self) -> int:
        return self.received_size + len(self.fragments) * _FRAGMENT_OVERHEAD

    def join_fragments(self) -> bytes | None:
        """Return the payload, or None if the fragments leave a gap or do not add up to `size`."""
        data = bytearray()
        for offset in sorted(self.fragments):
            if offset > len(data):
                return None
            data += self.fragments[offset][len(data) - offset :]
        return bytes(data) if len(data) == self.size else None


class FragmentReassembler:
    """Buffers fragments by datagram, and counts discarded TCP datagrams in `problems`."""

    def __init__(self, problems: Counter[str]) -> None:
        self._problems = problems
        self._datagrams: OrderedDict[bytes, _Datagram] = OrderedDict()
        self._buffered_size = 0

    def add(
        self, key: bytes, is_tcp: bool, offset: int, has_more_fragments: bool, fragment: bytes, time: float
    ) -> bytes | None:
        """Add `fragment` to the datagram `key`. Return the datagram's payload if it is now complete."""
        self._expire_datagrams(time)
        datagram = self._datagrams.get(key)
        if (
            datagram and datagram.fragments.get(offset, fragment) != fragment
        ):  # the identifier has been used again
            self._discard_datagram(key)
        datagram = self._datagrams.setdefault(key, _Datagram(time, is_tcp))
        if offset in datagram.fragments:
            return None
        datagram.fragments[offset] = fragment
        datagram.received_size += len(fragment)
        self._buffered_size += len(fragment) + _FRAGMENT_OVERHEAD
        if not has_more_fragments:
            datagram.size = offset + len(fragment)
        if datagram.size is None or datagram.received_size < datagram.size:
            return None
        payload = datagram.join_fragments()
        if payload is None:  # enough bytes but a gap: the fragments are inconsistent
            self._discard_datagram(key)
        else:
            self._buffered_size -= self._datagrams.pop(key).memory_size
        return payload

    def finish(self) -> None:
        """Discard and count all incomplete datagrams, at the end of the input."""
        self._expire_datagrams(float("inf"))

    def _expire_datagrams(self, now: float) -> None:
        while self._datagrams:
            key, oldest = next(iter(self._datagrams.items()))
            if self._buffered_size <= MAX_BUFFERED_BYTES and now - oldest.start_time <= MAX_AGE_SECONDS:
                return
            self._discard_datagram(key)

    def _discard_datagram(self, key: bytes) -> None:
        datagram = self._datagrams.pop(key)
        self._buffered_size -= datagram.memory_size
        if datagram.is_tcp:
            self._problems[MISSING_FRAGMENT_PROBLEM] += 1
