"""The output of every packet source: batches of TCP segments, and counters."""

import marshal
import socket
from collections import Counter
from collections.abc import Buffer
from dataclasses import dataclass, field
from typing import NamedTuple

FIN, SYN, RST, ACK = 0x01, 0x02, 0x04, 0x10
CONTROL_FLAGS = SYN | FIN | RST
MARSHAL_VERSION = 2  # later versions search for shared objects, which is slower

# Source address, destination address, source port, destination port, as on the wire: 12 or 36 bytes.
Flow = bytes

# flow, sequence number, acknowledgement number, flags, payload, payload bytes cut by the snap length,
# time, packet number. A plain tuple, because there is one per packet.
Segment = tuple[Flow, int, int, int, bytes, int, float, int]


class Packet(NamedTuple):
    """A packet as captured, for writing to another capture file."""

    number: int
    time: float
    link_type: int
    data: bytes
    wire_length: int
    flow: Flow | None  # None if the packet is not TCP
    payload_offset: int | None  # of the TCP payload in `data`; None if it was reassembled from fragments


@dataclass(slots=True)
class Batch:
    """The TCP segments of consecutive packets, without pure ACKs."""

    segments: list[Segment]
    current_time: float  # the latest capture timestamp; wall-clock time on an idle live source
    last_packet_number: int  # packets are numbered from 1, across files
    is_idle: bool = False  # no input is pending, so output should be flushed
    packets: list[Packet] = field(default_factory=list)  # all packets, if `keep_packets` is set
    is_partial: bool = False  # it has only segments, and the next batch continues it
    clock_error: float = 0.0  # seconds by which another capture's copy of a packet may follow it

    def copy_header(self) -> Batch:
        """Return a copy without segments and packets."""
        return Batch([], *self._get_header())

    def to_bytes(self) -> bytes:
        """Serialize all but `packets`, for another process of this program."""
        return marshal.dumps((self.segments, *self._get_header()), MARSHAL_VERSION)

    @classmethod
    def from_bytes(cls, data: Buffer) -> Batch:
        return cls(*marshal.loads(data))

    def _get_header(self) -> tuple[float, int, bool, list[Packet], bool, float]:
        return self.current_time, self.last_packet_number, self.is_idle, [], self.is_partial, self.clock_error


class ClockOffset(NamedTuple):
    """The clock of `files` was `seconds` ahead of the clock of `reference`, and has been corrected."""

    files: tuple[str, ...]
    reference: str
    seconds: float

    def format_summary(self) -> str:
        files = self.files[0] + (f" to {self.files[-1]}" if len(self.files) > 1 else "")
        relation = "ahead of" if self.seconds > 0 else "behind"
        return f"Clock offset corrected: {files} was {abs(self.seconds):.4f} s {relation} {self.reference}"


@dataclass(slots=True)
class CaptureCounters:
    """The progress of a packet source, and the problems that it has found."""

    packet_count: int = 0
    bytes_read: int = 0  # of the files as stored, for progress
    bytes_total: int | None = None
    problems: Counter[str] = field(default_factory=Counter)  # counts by description
    clock_offsets: list[ClockOffset] = field(default_factory=list)


def reverse_flow(flow: Flow) -> Flow:
    size = (len(flow) - 4) // 2
    return flow[size:-4] + flow[:size] + flow[-2:] + flow[-4:-2]


def format_source_address(flow: Flow) -> str:
    """Format the source address of `flow` as `10.0.0.2:8030` or `[fd00::2]:8030`."""
    port = flow[-4] << 8 | flow[-3]
    if len(flow) == 12:
        return f"{socket.inet_ntoa(flow[:4])}:{port}"
    return f"[{socket.inet_ntop(socket.AF_INET6, flow[:16])}]:{port}"
