"""Assembles the packets of the selected connections from their spooled headers and patches."""

from collections import Counter, OrderedDict, deque
from collections.abc import Iterator
from operator import itemgetter

from yarnsniff.capture.segment import ACK, FIN, RST, SYN, Flow, reverse_flow
from yarnsniff.dissect import limits
from yarnsniff.export.pcapng.packets import (
    FLAGS_OFFSET,
    SEQUENCE_OFFSET,
    EncodedPacket,
    PacketHeaders,
    find_tcp_offset,
    rebuild_packet,
)
from yarnsniff.export.pcapng.spool import Patch, SpooledBatch

UNSELECTED_PACKETS = "packets of exported connections with only retransmitted, unselected or undecoded data"

# Counted in packets of the whole capture, so that it is the same for any number of shards.
_CLOSED_CONNECTION_RETENTION = 500_000


class _SelectedConnection:
    """The state of a selected connection. Index 0 of each pair is the direction of `flow`."""

    __slots__ = ("closing_number", "flow", "initial_sequences", "is_data_exported")

    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        self.is_data_exported = [True, True]  # for the latest payload
        self.initial_sequences = [b"", b""]
        self.closing_number = 0  # of its first FIN or RST packet


class PacketAssembler:
    """Rebuilds the selected connections, and omits other connections that reuse their addresses and ports."""

    def __init__(self, omitted_counts: Counter[str]) -> None:
        self._omitted_counts = omitted_counts
        self._connections: OrderedDict[Flow, _SelectedConnection] = OrderedDict()  # by both of their flows
        self._closed_connections: deque[tuple[int, _SelectedConnection]] = deque()  # with `closing_number`

    def assemble_batch(self, batch: SpooledBatch) -> list[EncodedPacket]:
        """Return the packets of `batch`, which must follow the previous batch."""
        output: list[EncodedPacket] = []
        get_patches, opened_flows, get_connection = (
            batch.patches.get,
            batch.opened_flows,
            self._connections.get,
        )
        for packet in batch.packets:
            number, time, _, headers, _, flow, payload_size, _ = packet
            patches, connection = get_patches(number), get_connection(flow)
            is_selected = patches is not None or (time in opened_flows and flow in opened_flows[time])
            if not (connection or is_selected) or (tcp_offset := find_tcp_offset(headers, flow)) < 0:
                continue
            connection = connection or self._add_connection(flow)
            flags, direction = headers[tcp_offset + FLAGS_OFFSET], flow != connection.flow
            if flags & (SYN | ACK) == SYN:
                sequence = headers[tcp_offset + SEQUENCE_OFFSET :][:4]
                if is_selected:
                    connection.initial_sequences[direction], connection.closing_number = sequence, 0
                elif connection.initial_sequences[direction] != sequence:
                    self._remove_connection(connection)
                    continue
            if payload_size:
                connection.is_data_exported[direction] = patches is not None
            if patches:
                _, start, data, comment, _ = patches[0]
                if len(patches) == 1:
                    output.append(
                        rebuild_packet(packet, tcp_offset, start, data, (comment,) if comment else ())
                    )
                else:
                    output += _iter_patched_packets(packet, tcp_offset, patches)
            elif payload_size:
                self._omitted_counts[UNSELECTED_PACKETS] += 1
            elif flags & (SYN | FIN | RST) or connection.is_data_exported[not direction]:
                output.append(rebuild_packet(packet, tcp_offset, 0, b""))
            if flags & (FIN | RST):
                if payload_size and not _has_final_byte(patches or [], payload_size):
                    output.append(rebuild_packet(packet, tcp_offset, payload_size, b""))
                if not connection.closing_number:
                    connection.closing_number = number
                    self._closed_connections.append((number, connection))
        self._evict_connections(batch.last_packet_number)
        return output

    def _add_connection(self, flow: Flow) -> _SelectedConnection:
        connection = self._connections[flow] = self._connections[reverse_flow(flow)] = _SelectedConnection(
            flow
        )
        return connection

    def _remove_connection(self, connection: _SelectedConnection) -> None:
        connection.closing_number = 0
        self._connections.pop(connection.flow, None)
        self._connections.pop(reverse_flow(connection.flow), None)

    def _evict_connections(self, packet_number: int) -> None:
        """Evict the connections that closed long before `packet_number`, and the oldest beyond the limit."""
        closed, max_flow_count = self._closed_connections, 2 * limits.MAX_OPEN_CONNECTIONS
        while closed and (
            closed[0][0] < packet_number - _CLOSED_CONNECTION_RETENTION
            or len(self._connections) > max_flow_count
        ):
            closing_number, connection = closed.popleft()
            if connection.closing_number == closing_number:
                self._remove_connection(connection)
        while len(self._connections) > max_flow_count:
            self._remove_connection(next(iter(self._connections.values())))


def _has_final_byte(patches: list[Patch], payload_size: int) -> bool:
    return any(start + len(data) == payload_size for _, start, data, _, _ in patches)


def _iter_patched_packets(
    packet: PacketHeaders, tcp_offset: int, patches: list[Patch]
) -> Iterator[EncodedPacket]:
    """Yield a packet for each contiguous range of patched bytes; usually one for the entire payload."""
    *_, payload_size, _ = packet
    payload = bytearray(payload_size)
    for _, start, data, _, _ in patches:
        payload[start : start + len(data)] = data
    ranges: list[tuple[int, int, list[str]]] = []
    for _, start, data, comment, _ in sorted(patches, key=itemgetter(1)):
        range_start, range_end, comments = (
            ranges.pop() if ranges and start <= ranges[-1][1] else (start, start, [])
        )
        if comment:
            comments.append(comment)
        ranges.append((range_start, max(range_end, start + len(data)), comments))
    for range_start, range_end, comments in ranges:
        yield rebuild_packet(packet, tcp_offset, range_start, bytes(payload[range_start:range_end]), comments)
