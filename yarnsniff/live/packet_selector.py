"""Selects the packets of RPC connections for the recorder, and retains the start of each AM's connections."""

from collections import OrderedDict
from dataclasses import dataclass, field
from operator import attrgetter

from yarnsniff.capture.segment import Batch, Flow, Packet, reverse_flow
from yarnsniff.capture.writer import get_defragmented_packets
from yarnsniff.dissect.records import CapturedMessage
from yarnsniff.wire.events import Response
from yarnsniff.yarn.protocols import Method

BACKLOG_SECONDS = 15.0  # how long a connection's packets are buffered until it is recognized as RPC
MAX_BACKLOG_BYTES = 16 << 20
MAX_BYTES_PER_CONNECTION = 1 << 20
MAX_FLOWS_PER_GENERATION = 50_000
MAX_HANDSHAKE_BYTES = 32 << 20
AM_IDLE_TIMEOUT = 3600.0  # the ResourceManager expires an AM after 600 by default
_MAX_HANDSHAKES_PER_AM = 4
_PACKET_OVERHEAD = 300

_AM_METHODS = (Method.REGISTER_AM, Method.ALLOCATE, Method.FINISH_AM)

_get_packet_number = attrgetter("number")


def _normalize_flow(flow: Flow) -> Flow:
    return min(flow, reverse_flow(flow))


def _estimate_size(packets: list[Packet]) -> int:
    return sum(len(packet.data) + _PACKET_OVERHEAD for packet in packets)


@dataclass(slots=True)
class _BufferedPackets:
    start_time: float
    packets: list[Packet] = field(default_factory=list)
    size: int = 0


class _PacketBacklog:
    """Buffers each connection's packets, within a time limit and a size limit."""

    def __init__(self) -> None:
        self._buffers: OrderedDict[Flow, _BufferedPackets] = OrderedDict()
        self._size = 0

    def __contains__(self, key: Flow) -> bool:
        return key in self._buffers

    def add(self, key: Flow, packets: list[Packet], now: float) -> None:
        buffer = self._buffers.setdefault(key, _BufferedPackets(now))
        if buffer.size < MAX_BYTES_PER_CONNECTION:
            size = _estimate_size(packets)
            buffer.packets += packets
            buffer.size += size
            self._size += size

    def pop(self, key: Flow) -> list[Packet]:
        buffer = self._buffers.pop(key, None)
        if buffer is None:
            return []
        self._size -= buffer.size
        return buffer.packets

    def find_flows(self, numbers: set[int]) -> list[Flow]:
        return [
            key
            for key, buffer in self._buffers.items()
            if not numbers.isdisjoint(map(_get_packet_number, buffer.packets))
        ]

    def expire(self, now: float) -> None:
        while self._buffers:
            key, oldest = next(iter(self._buffers.items()))
            if self._size <= MAX_BACKLOG_BYTES and now - oldest.start_time <= BACKLOG_SECONDS:
                return
            self.pop(key)


@dataclass(slots=True)
class _AmHandshakes:
    last_time: float
    handshakes: list[list[Packet]] = field(default_factory=list)


class RpcPacketSelector:
    def __init__(self) -> None:
        self._rpc_flows: tuple[set[Flow], set[Flow]] = (set(), set())  # two generations of RPC connections
        self._unclassified = _PacketBacklog()
        self._handshaking = _PacketBacklog()  # RPC connections on which no call has succeeded yet
        self._ams: OrderedDict[str | Flow, _AmHandshakes] = OrderedDict()
        self._handshake_bytes = 0

    def select_rpc_packets(
        self, batch: Batch, messages: list[CapturedMessage], failed_packet_numbers: set[int]
    ) -> list[Packet]:
        """Return the RPC packets of `batch`, and the buffered ones of newly recognized connections.

        `failed_packet_numbers` also selects connections that failed before any RPC, such as refused ones.
        """
        by_flow: dict[Flow, list[Packet]] = {}
        for packet in get_defragmented_packets(batch):
            if packet.flow:
                by_flow.setdefault(packet.flow, []).append(packet)
        selected = []
        for flow in {message.connection.flow for message in messages}:
            key = _normalize_flow(flow)
            if not self._is_rpc_flow(key):
                backlog = self._unclassified.pop(key)
                self._handshaking.add(key, backlog, batch.current_time)
                selected += backlog
            self._add_rpc_flow(key)
        for flow, packets in by_flow.items():
            key = _normalize_flow(flow)
            if not self._is_rpc_flow(key):
                self._unclassified.add(key, packets, batch.current_time)
                continue
            selected += packets
            if key in self._handshaking:
                self._handshaking.add(key, packets, batch.current_time)
        for key in self._unclassified.find_flows(failed_packet_numbers) if failed_packet_numbers else ():
            selected += self._unclassified.pop(key)
        for message in messages:
            if type(message.event) is Response and message.call:
                self._on_response(
                    message, message.call.method in _AM_METHODS, message.event.status == "SUCCESS"
                )
        self._expire(batch.current_time)
        return sorted(selected, key=_get_packet_number)

    def get_am_handshake_packets(self, active_since: float, before_number: int) -> list[Packet]:
        """Return the handshake packets before `before_number` of the AMs active since `active_since`."""
        ams = (am for am in self._ams.values() if am.last_time >= active_since)
        packets = (packet for am in ams for handshake in am.handshakes for packet in handshake)
        return sorted((packet for packet in packets if packet.number < before_number), key=_get_packet_number)

    def _is_rpc_flow(self, key: Flow) -> bool:
        return key in self._rpc_flows[0] or key in self._rpc_flows[1]

    def _add_rpc_flow(self, key: Flow) -> None:
        if len(self._rpc_flows[0]) >= MAX_FLOWS_PER_GENERATION:
            self._rpc_flows = (set(), self._rpc_flows[0])
        self._rpc_flows[0].add(key)

    def _on_response(self, message: CapturedMessage, is_am_call: bool, has_succeeded: bool) -> None:
        connection = message.connection
        # After a failover, an AM's first call fails and its second registers it again.
        packets = (
            self._handshaking.pop(_normalize_flow(connection.flow)) if has_succeeded or not is_am_call else []
        )
        if not is_am_call:
            return
        am_key = connection.attempt or connection.flow
        am = self._ams.setdefault(am_key, _AmHandshakes(message.time))
        am.last_time = message.time
        self._ams.move_to_end(am_key)
        if packets and not connection.is_mid_stream:
            last_number = max(span.packet_number for span in message.payload_spans)
            am.handshakes.append([packet for packet in packets if packet.number <= last_number])
            self._handshake_bytes += _estimate_size(am.handshakes[-1])
            if len(am.handshakes) > _MAX_HANDSHAKES_PER_AM:  # the first has the register call
                self._handshake_bytes -= _estimate_size(am.handshakes.pop(1))

    def _expire(self, now: float) -> None:
        self._unclassified.expire(now)
        self._handshaking.expire(now)
        while self._ams:
            am_key, am = next(iter(self._ams.items()))
            if self._handshake_bytes <= MAX_HANDSHAKE_BYTES and now - am.last_time <= AM_IDLE_TIMEOUT:
                return
            self._handshake_bytes -= sum(map(_estimate_size, self._ams.pop(am_key).handshakes))
