"""A scapy session that reassembles TCP, and yields one packet for each request and response."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from types import MemberDescriptorType
from typing import Any
from weakref import WeakKeyDictionary

from scapy.config import conf
from scapy.layers.inet import IP, TCP
from scapy.layers.inet6 import IPv6
from scapy.packet import Packet
from scapy.sessions import DefaultSession
from scapy.supersocket import IterSocket
from scapy.utils import RawPcapNgReader, RawPcapReader

from yarnsniff.capture.decoder import PacketDecoder
from yarnsniff.capture.segment import CaptureCounters
from yarnsniff.capture.source import IDLE_BLOCK, LinkFrame, PacketBlock, group_frames_into_blocks
from yarnsniff.dissect.call import Call
from yarnsniff.dissect.dissector import CallOrNotice, Dissector
from yarnsniff.dissect.masking import mask_repeats
from yarnsniff.dissect.records import CapturedMessage
from yarnsniff.dissect.scapy_layer import HadoopRPC
from yarnsniff.wire.events import Request, Response

_MAX_PACKET_SIZE = 1 << 24  # scapy's readers otherwise truncate offload's oversized packets at 64 KiB
_READ_AHEAD_COUNT = 1024  # packets
_MAX_TCP_PAYLOAD_SIZE = 0xFFFF - 40
_SEQUENCE_MODULUS = 1 << 32


class _LayerFactory[LayerType: Packet]:
    """Creates copies of `prototype`, faster than scapy does. Each field set in `prototype` needs `copy()`."""

    def __init__(self, prototype: LayerType) -> None:
        self._prototype = prototype
        slots = []
        for base in type(prototype).__mro__:
            for slot in vars(base).values():
                if isinstance(slot, MemberDescriptorType):
                    with suppress(AttributeError):  # the slot is unset
                        slots.append((slot.__set__, slot.__get__(prototype)))
        self._mutable_slots = [slot for slot in slots if isinstance(slot[1], dict | list)]
        self._shared_slots = [slot for slot in slots if not isinstance(slot[1], dict | list)]

    def create_layer(self, **fields: Any) -> LayerType:
        """Return a layer with `fields`, which are not converted or validated."""
        layer = object.__new__(type(self._prototype))
        for set_slot, value in self._shared_slots:
            set_slot(layer, value)
        for set_slot, value in self._mutable_slots:
            set_slot(layer, value.copy())
        layer.fields.update({name: value.copy() for name, value in layer.fields.items()}, **fields)
        return layer


_IPV4_FACTORY, _IPV6_FACTORY = _LayerFactory(IP(flags=0)), _LayerFactory(IPv6())
_TCP_FACTORY, _RPC_FACTORY = _LayerFactory(TCP(flags="PA")), _LayerFactory(HadoopRPC())


class HadoopRPCSession(DefaultSession):
    """For `sniff(session=...)`: one IP / TCP / HadoopRPC packet per request and response.

    The options are those of `Dissector`, such as `show_secrets`. `dissector.counters` has the counts.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self._messages: list[CapturedMessage] = []
        # Responses that precede their requests, by the id() of their event.
        self._unmatched_responses: dict[int, CapturedMessage] = {}
        self._ready_messages = deque[tuple[CapturedMessage, Call | None]]()  # kept between calls of `sniff`
        self._last_packet_number = 0  # of the messages that were yielded
        self._end_offsets: dict[int, int] = {}  # in the file, by packet number, for the current batch
        self._paused_at: tuple[Any, int] | None = None  # the reader and its offset when `sniff` stopped
        self._counters = CaptureCounters()
        # The next sequence numbers of the server and the client, for connections that wrap their frames.
        self._unwrapped_sequences = WeakKeyDictionary[Any, list[int]]()
        self._blocks = deque[PacketBlock]()
        self._batches = PacketDecoder(self._counters).iter_batches(iter(self._blocks.popleft, None))
        self.dissector = Dissector(on_message=self._messages.append, **options)

    def recv(self, sock: Any) -> Iterator[Packet]:
        """Yield the messages that the next packets of `sock` complete. A file is read until `sniff` stops."""
        try:
            if isinstance(sock, RawPcapReader) and sock.f.seekable():
                yield from self._iter_file_packets(sock)
            elif frame := _read_link_frame(sock):
                self._feed_frames([frame])
                yield from self._drain_packets()
        except EOFError:
            self._queue_messages(self.dissector.finish())
            yield from self._drain_packets()
            raise

    def _iter_file_packets(self, reader: Any) -> Iterator[Packet]:
        """Yield the messages of `reader` from its position on, and then raise EOFError.

        Packets are read ahead in batches, for speed. If `sniff` stops early, `reader` is moved back to the
        end of the last packet that it used.
        """
        file = reader.f
        if self._paused_at == (reader, file.tell()):
            file.seek(self._end_offsets[max(self._end_offsets)])
        try:
            while True:
                yield from self._drain_packets()
                frames, self._end_offsets = [], {}
                with suppress(EOFError):
                    for number in range(_READ_AHEAD_COUNT):
                        frames.append(_read_file_frame(reader))
                        self._end_offsets[self._counters.packet_count + number + 1] = file.tell()
                if not frames:
                    raise EOFError
                self._feed_frames(frames)
        except GeneratorExit:
            if not file.closed and self._end_offsets:
                file.seek(self._end_offsets[max(self._last_packet_number, min(self._end_offsets))])
                self._paused_at = reader, file.tell()
            raise

    def _drain_packets(self) -> Iterator[Packet]:
        while self._ready_messages:
            message, call = self._ready_messages.popleft()
            self._last_packet_number = max(self._last_packet_number, message.payload_spans[-1].packet_number)
            yield self._build_packet(message, call)

    def _feed_frames(self, frames: list[LinkFrame]) -> None:
        self._blocks += *group_frames_into_blocks(frames), IDLE_BLOCK
        while self._blocks:
            self._queue_messages(self.dissector.feed(next(self._batches)))

    def _queue_messages(self, results: list[CallOrNotice]) -> None:
        messages = self._messages[:]
        self._messages.clear()
        mask_repeats(self.dissector.context.secrets, [message.call for message in messages if message.call])
        for message in messages:
            event = message.event
            if isinstance(event, Response) and message.call is None and event.status != "FATAL":
                self._unmatched_responses[id(event)] = message
            elif isinstance(event, Request | Response):
                self._ready_messages.append((message, message.call))
        for call in results if self._unmatched_responses else ():
            if isinstance(call, Call) and id(call.rpc_response) in self._unmatched_responses:
                message = self._unmatched_responses.pop(id(call.rpc_response))
                self._ready_messages.append((message, call))

    def _build_packet(self, message: CapturedMessage, call: Call | None) -> Packet:
        addresses = (message.connection.client, message.connection.server)
        (source, _, sport), (destination, _, dport) = (
            address.rpartition(":") for address in (addresses if message.from_client else reversed(addresses))
        )
        is_ipv6 = "[" in source
        packet: Packet = (_IPV6_FACTORY if is_ipv6 else _IPV4_FACTORY).create_layer(
            src=source.strip("[]"), dst=destination.strip("[]")
        )
        if len(message.frame) > _MAX_TCP_PAYLOAD_SIZE:
            packet.fields["plen" if is_ipv6 else "len"] = 0  # as in a capture with segmentation offload
        sequence, ack_number = self._get_sequence_numbers(message)
        layer = self._build_layer(message, call)
        tcp = _TCP_FACTORY.create_layer(sport=int(sport), dport=int(dport), seq=sequence, ack=ack_number)
        tcp.add_payload(layer)
        packet.add_payload(tcp)
        packet.time = layer.time = message.time
        return packet

    def _get_sequence_numbers(self, message: CapturedMessage) -> tuple[int, int]:
        """Return the sequence number of the first byte of `message`, and its last acknowledgement number.

        Unwrapped frames are shorter than their tokens, so they are numbered consecutively from the first one.
        """
        first_span, last_span = message.payload_spans[0], message.payload_spans[-1]
        numbers = (first_span.sequence + first_span.start) % _SEQUENCE_MODULUS, last_span.ack_number
        if not message.is_wrapped:
            return numbers
        direction = int(message.from_client)
        sequences = self._unwrapped_sequences.setdefault(
            message.connection, list(numbers[:: -1 if direction else 1])
        )
        sequence = sequences[direction]
        sequences[direction] = (sequence + len(message.frame)) % _SEQUENCE_MODULUS
        return sequence, sequences[1 - direction]

    def _build_layer(self, message: CapturedMessage, call: Call | None) -> HadoopRPC:
        context, event = self.dissector.context, message.event
        values: dict[str, Any] = {"dialect": message.connection.dialect}
        if isinstance(event, Response) and event.error:
            values["error"] = event.error if context.show_secrets else context.secrets.mask_text(event.error)
        if call:
            values.update(era=call.operation.era, protocol=call.protocol, method=call.method)
        layer = _RPC_FACTORY.create_layer()
        layer.load_frame(message.frame, event, message.from_client, **values)
        if call and message.from_client:
            layer.load_body(call.operation.request_type, call.request_json)
        elif call:
            layer.load_body(call.operation.response_type, call.response_json)
        return layer


def _read_file_frame(reader: Any) -> LinkFrame:
    """Return the next packet of a pcap or pcapng `reader`, without the cost of scapy's dissection."""
    data, metadata = reader._read_packet(_MAX_PACKET_SIZE)
    if isinstance(reader, RawPcapNgReader):
        ticks = 0 if metadata.tshigh is None else (metadata.tshigh << 32) + metadata.tslow
        return ticks / metadata.tsresol, metadata.linktype, data, metadata.wirelen
    time = metadata.sec + metadata.usec / (1e9 if reader.nano else 1e6)
    return time, reader.linktype, data, metadata.wirelen


def _read_link_frame(sock: Any) -> LinkFrame | None:
    """Return the next packet of `sock`, or None if it has none yet. Raise EOFError at its end."""
    if isinstance(sock, RawPcapReader):
        return _read_file_frame(sock)
    if isinstance(sock, IterSocket):  # its recv() would discard the timestamp
        if (packet := next(sock.iter, None)) is None:
            raise EOFError
    elif (packet := sock.recv(stop_dissection_after=TCP)) is None:
        return None
    data = bytes(packet)
    return float(packet.time), conf.l2types.layer2num.get(type(packet), -1), data, packet.wirelen or len(data)
