"""The interface that the codec of every dialect (RPC version) implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cache, cached_property
from itertools import repeat
from typing import TYPE_CHECKING, Any, ClassVar

from yarnsniff.errors import YarnsniffError
from yarnsniff.schema.byte_reader import MAX_BLOB_LENGTH
from yarnsniff.wire.events import Preamble, RpcEvent
from yarnsniff.wire.spans import FrameInfo, SpanReader

if TYPE_CHECKING:
    from yarnsniff.schema.avro import AvroProtocolRegistry

MAGIC = b"hrpc"
DEFAULT_MAX_DATA_LENGTH = 128 << 20  # the default of ipc.maximum.data.length, which clusters can raise
_SCRATCH_MESSAGE_USES = 256
MAX_FRAME_SIZE = MAX_BLOB_LENGTH

# The end offset of a frame, and its event. With None, the offset is the data length needed for a retry.
ReadResult = tuple[int, RpcEvent | None]

# The start offset of a frame, and whether a client sent it. With None, no frame starts before the offset.
SearchResult = tuple[int, bool | None]


class WireError(YarnsniffError):
    """The bytes are not a frame of this dialect."""


class FrameTooLargeError(WireError):
    """A well-formed frame is longer than MAX_FRAME_SIZE. Its `size` lets the caller skip it."""

    def __init__(self, size: int) -> None:
        super().__init__(f"a frame is longer than the limit of {MAX_FRAME_SIZE >> 20} MiB")
        self.size = size


class ForeignProtocolError(WireError):
    """The frame belongs to another protocol that shares Hadoop's preamble. The message names it."""


def _iter_scratch_messages(message_class: Callable[[], Any]) -> Iterator[Any]:
    """Yield messages to parse small headers into. Each is valid until the next one is taken.

    Reusing a message halves the cost of a parse. It frees no memory until it is deleted, so it is replaced.
    """
    while True:
        yield from repeat(message_class(), _SCRATCH_MESSAGE_USES)


class SharedCodecState:
    """State that the codecs of all connections share: Avro protocols, and messages to parse into."""

    def __init__(self) -> None:
        self.get_scratch_messages = cache(_iter_scratch_messages)

    @cached_property
    def avro_protocols(self) -> AvroProtocolRegistry:
        from yarnsniff.schema.avro import AvroProtocolRegistry

        return AvroProtocolRegistry()


class Codec(ABC):
    """Parses both directions of one connection into events."""

    PREAMBLE_SIZE: ClassVar[int]
    NEEDS_REQUEST_TO_DETECT: ClassVar[bool] = False  # whether its responses also match other protocols

    name: str  # the dialect's name, as shown to users
    is_response_unterminated = False  # the last response extends to the next one, or to the stream's end

    def __init__(self, shared_state: SharedCodecState | None = None) -> None:
        self.shared_state = shared_state or SharedCodecState()

    @classmethod
    @abstractmethod
    def find_frame(cls, data: bytes, offset: int) -> SearchResult:
        """Find the first unambiguous frame start from `offset` on, without any connection state."""

    @classmethod
    def find_frame_by_sender(cls, data: bytes, offset: int, sender: bool | None) -> SearchResult:
        """Find the first frame sent by a client (`sender` True), a server (False) or either (None)."""
        while True:
            start, from_client = cls.find_frame(data, offset)
            if from_client is None or sender is None or from_client == sender:
                return start, from_client
            offset = start + 1

    def resynchronize(self, data: bytes, offset: int, from_client: bool | None) -> SearchResult:
        """Find the next frame of the direction `from_client`, on a connection known to use this dialect."""
        return self.find_frame_by_sender(data, offset, from_client)

    def get_inner_codec(self) -> Codec:
        """Return the codec of the frames inside wrapped tokens.

        If it is not `self`, the first token starts at a frame boundary.
        """
        return self

    def strip_trailer(self, token: bytes) -> bytes | None:
        """Return the frames of a signed `token` whose handshake was not captured.

        Return None unless the codec has detected that the tokens are signed and not encrypted.
        """
        return None

    def is_response_prefix(self, data: bytes) -> bool:
        """Return whether `data`, too short for `read_server_frame` to reject, can start a response."""
        return True

    @abstractmethod
    def read_preamble(self, preamble: bytes) -> Preamble:
        """Parse the client's first PREAMBLE_SIZE bytes. Not called if the capture starts mid-stream."""

    @abstractmethod
    def read_client_frame(self, data: bytes, offset: int) -> ReadResult:
        """Parse the client frame at `offset`. Raise WireError if it is malformed."""

    @abstractmethod
    def read_server_frame(self, data: bytes, offset: int) -> ReadResult:
        """Parse the server frame at `offset`. Raise WireError if it is malformed."""

    @abstractmethod
    def read_truncated_frame(self, prefix: bytes, from_client: bool) -> tuple[int | None, RpcEvent | None]:
        """Return the size and the bodiless event of the frame that starts with `prefix`; None if unknown."""

    @classmethod
    @abstractmethod
    def mark_spans(cls, reader: SpanReader, frame: FrameInfo) -> None:
        """Mark in `reader` the spans of a frame that was parsed as `frame.event`, which is not a Preamble.

        Bytes whose meaning is unknown get no span. Raise BodyError if a header is truncated or malformed.
        This is a separate pass, so that parsing does not pay for it.
        """
