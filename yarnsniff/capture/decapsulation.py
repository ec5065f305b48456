"""Locates the TCP header of a packet inside VLAN tags, tunnels and IP fragments.

Each `_parse_*` function takes the offset of one header, and returns the next layer and its offset.
"""

from collections import Counter
from collections.abc import Callable
from struct import Struct
from struct import error as StructError

from yarnsniff.capture.fragments import FragmentReassembler
from yarnsniff.capture.link_types import ERF, ETHERNET, FIXED_LINK_HEADERS, NFLOG, PKTAP, find_ip_offset

MAX_LAYERS = 32
TCP, UDP = 6, 17
VXLAN_PORTS = (4789, 8472)
GENEVE_PORT = 6081
MPLS_PORT = 6635

TRUNCATED_HEADER_PROBLEM = "packets truncated inside their headers (capture with -s 0)"
MALFORMED_HEADER_PROBLEM = "packets with malformed headers"
TOO_MANY_LAYERS_PROBLEM = f"packets with more than {MAX_LAYERS} layers of headers"

# A layer is identified by its EtherType. IP protocol numbers and UDP ports are offset into separate ranges.
_PROTOCOL, _PORT = 1 << 16, 2 << 16
IPV4, IPV6 = 0x0800, 0x86DD
_BRIDGED, _MPLS, _ERSPAN_II = 0x6558, 0x8847, 0x88BE
_ANY_IP, _UNSUPPORTED, _TCP = -1, -2, _PROTOCOL + TCP
_MAX_802_3_LENGTH = 1500

_IP_VERSIONS = {4: IPV4, 6: IPV6}
_PPP_PROTOCOLS = {0x21: IPV4, 0x57: IPV6}
_SNAP = b"\xaa\xaa\x03\0\0\0"
_NFLOG_PAYLOAD = 9
_ERF_TYPES = {
    **dict.fromkeys((2, 11, 16, 20), (_BRIDGED, 2)),
    **dict.fromkeys((1, 10, 15, 17), (_ANY_IP, 4)),  # packet over SONET
    **dict.fromkeys((22, 23), (_ANY_IP, 0)),
}

_unpack_u16 = Struct("!H").unpack_from
_unpack_two_u16 = Struct("!HH").unpack_from
_unpack_ipv4 = Struct("!BxH2sHxB2x8s").unpack_from
_unpack_ipv6 = Struct("!4xHBx32s").unpack_from
_unpack_ipv6_fragment = Struct("!BxH4s").unpack_from
_unpack_tcp = Struct("!4sIIBB").unpack_from

_NextLayer = tuple[int, int]  # the next layer and its offset

# Flow, sequence number, acknowledgement number, flags, buffer, and three offsets into that buffer: the
# payload's start, its captured end and its end on the wire.
TcpLocation = tuple[bytes, int, int, int, bytes, int, int, int]


def _parse_ethernet(data: bytes, offset: int) -> _NextLayer:
    return _unpack_u16(data, offset + 12)[0], offset + 14


def _parse_vlan(data: bytes, offset: int) -> _NextLayer:
    return _unpack_u16(data, offset + 2)[0], offset + 4


def _parse_llc(data: bytes, offset: int) -> _NextLayer:
    return (_unpack_u16(data, offset + 6)[0] if data.startswith(_SNAP, offset) else _UNSUPPORTED), offset + 8


def _parse_ip_version(data: bytes, offset: int) -> _NextLayer:
    return _IP_VERSIONS.get(data[offset] >> 4, _UNSUPPORTED), offset


def _parse_pppoe(data: bytes, offset: int) -> _NextLayer:
    return _PPP_PROTOCOLS.get(_unpack_u16(data, offset + 6)[0], _UNSUPPORTED), offset + 8


def _parse_mpls(data: bytes, offset: int) -> _NextLayer:
    if not data[offset + 2] & 1:
        return _MPLS, offset + 4
    # MPLS has no payload type. A first nibble of 0 is the control word of an Ethernet pseudowire.
    return (_ANY_IP, offset + 4) if data[offset + 4] >> 4 else (_BRIDGED, offset + 8)


def _parse_udp(data: bytes, offset: int) -> _NextLayer:
    return _PORT + _unpack_u16(data, offset + 2)[0], offset + 8


def _parse_vxlan(data: bytes, offset: int) -> _NextLayer:
    return (_BRIDGED if data[offset] & 0x08 else _UNSUPPORTED), offset + 8


def _parse_geneve(data: bytes, offset: int) -> _NextLayer:
    return _unpack_u16(data, offset + 2)[0], offset + 8 + (data[offset] & 0x3F) * 4


def _parse_gre(data: bytes, offset: int) -> _NextLayer:
    flags, layer = _unpack_two_u16(data, offset)
    if layer == _ERSPAN_II and not flags & 0x1000:  # type I: no sequence number, and no header of its own
        layer = _BRIDGED
    return layer, offset + 4 + 4 * (flags & 0xB000).bit_count()


def _parse_erspan_iii(data: bytes, offset: int) -> _NextLayer:
    return (_ANY_IP if data[offset + 10] & 0x7C else _BRIDGED), offset + (20 if data[offset + 11] & 1 else 12)


def _parse_ipv6_extension(data: bytes, offset: int) -> _NextLayer:
    return _PROTOCOL + data[offset], offset + 8 + data[offset + 1] * 8


def _parse_authentication_header(data: bytes, offset: int) -> _NextLayer:
    return _PROTOCOL + data[offset], offset + 8 + data[offset + 1] * 4


def _create_fixed_size_parser(layer: int, size: int = 0) -> Callable[[bytes, int], _NextLayer]:
    """Return a parser for a header of `size` bytes that is always followed by `layer`."""
    return lambda _, offset: (layer, offset + size)


_LAYER_PARSERS: dict[int, Callable[[bytes, int], _NextLayer]] = {
    **dict.fromkeys(range(_MAX_802_3_LENGTH + 1), _parse_llc),
    **dict.fromkeys((0x8100, 0x88A8, 0x9100), _parse_vlan),
    **dict.fromkeys((_MPLS, 0x8848), _parse_mpls),
    **dict.fromkeys((_PROTOCOL + number for number in (0, 43, 60)), _parse_ipv6_extension),
    **dict.fromkeys((_PORT + port for port in VXLAN_PORTS), _parse_vxlan),
    _ANY_IP: _parse_ip_version,
    _BRIDGED: _parse_ethernet,
    0x8864: _parse_pppoe,
    _ERSPAN_II: _create_fixed_size_parser(_BRIDGED, 8),
    0x22EB: _parse_erspan_iii,
    _PROTOCOL + 4: _parse_ip_version,
    _PROTOCOL + UDP: _parse_udp,
    _PROTOCOL + 41: _parse_ip_version,
    _PROTOCOL + 47: _parse_gre,
    _PROTOCOL + 51: _parse_authentication_header,
    _PROTOCOL + 137: _parse_mpls,
    _PORT + GENEVE_PORT: _parse_geneve,
    _PORT + MPLS_PORT: _parse_mpls,
}
_FRAGMENT = _PROTOCOL + 44


def _parse_nflog(data: bytes, offset: int, end: int) -> _NextLayer:
    offset += 4
    while offset + 4 <= end:
        # Attributes use the byte order of the capturing host. Types are below 256, which reveals that order.
        size, record_type = Struct("<HH" if data[offset + 2] else ">HH").unpack_from(data, offset)
        if record_type == _NFLOG_PAYLOAD:
            return _ANY_IP, offset + 4
        offset += max(4, size + -size % 4)
    return _UNSUPPORTED, offset


def _parse_erf(data: bytes, offset: int) -> _NextLayer:
    record_type = data[offset + 8]
    has_extension, offset = record_type & 0x80, offset + 16
    while has_extension:
        has_extension, offset = data[offset] & 0x80, offset + 8
    layer, padding = _ERF_TYPES.get(record_type & 0x7F, (_UNSUPPORTED, 0))
    return layer, offset + padding


def _parse_link_header(link_type: int, data: bytes, offset: int, end: int) -> _NextLayer:
    if link_type in FIXED_LINK_HEADERS:
        size, ether_type_offset = FIXED_LINK_HEADERS[link_type]
        return (
            _ANY_IP if ether_type_offset is None else _unpack_u16(data, offset + ether_type_offset)[0]
        ), offset + size
    if link_type == NFLOG:
        return _parse_nflog(data, offset, end)
    if link_type == ERF:
        return _parse_erf(data, offset)
    if link_type == PKTAP:
        size, inner_link_type = Struct("<I4xI").unpack_from(data, offset)
        return (
            (_UNSUPPORTED, offset)
            if inner_link_type == PKTAP
            else _parse_link_header(inner_link_type, data, offset + size, end)
        )
    ip_offset = find_ip_offset(link_type, data[offset:end])
    return (_UNSUPPORTED, offset) if ip_offset is None else (_ANY_IP, offset + ip_offset)


class Decapsulator:
    """Finds TCP segments in packets, and counts undecodable packets in `problems`."""

    def __init__(self, problems: Counter[str]) -> None:
        self._problems = problems
        self.fragment_reassembler = FragmentReassembler(problems)

    def find_tcp(
        self, link_type: int, data: bytes, offset: int, end: int, wire_length: int, time: float
    ) -> TcpLocation | None:
        """Return the innermost TCP segment of `data[offset:end]`, or None if there is no complete header.

        `wire_length` is the length of the packet before truncation to the snap length.
        """
        wire_end = offset + wire_length if offset + wire_length > end else end
        problem = TRUNCATED_HEADER_PROBLEM if wire_end > end else MALFORMED_HEADER_PROBLEM
        addresses = b""
        try:
            layer, offset = (
                _parse_ethernet(data, offset)
                if link_type == ETHERNET
                else _parse_link_header(link_type, data, offset, end)
            )
            for _ in range(MAX_LAYERS):
                if layer == _TCP:
                    ports, sequence, ack_number, data_offset_byte, flags = _unpack_tcp(data, offset)
                    payload_offset = offset + (data_offset_byte >> 4) * 4
                    if offset + 14 > end or data_offset_byte < 0x50 or payload_offset > wire_end:
                        break
                    return addresses + ports, sequence, ack_number, flags, data, payload_offset, end, wire_end
                if parse_layer := _LAYER_PARSERS.get(layer):
                    layer, offset = parse_layer(data, offset)
                    if offset > end and layer != _UNSUPPORTED:
                        break
                    continue
                fragment_offset = has_more_fragments = 0
                if layer == IPV4:
                    version, size, identifier, fragment, protocol, addresses = _unpack_ipv4(data, offset)
                    if not 0x45 <= version <= 0x4F:
                        break
                    fragment_offset, has_more_fragments = (fragment & 0x1FFF) * 8, fragment & 0x2000
                    start, stop = offset + (version & 15) * 4, size and offset + size
                elif layer == IPV6:
                    size, protocol, addresses = _unpack_ipv6(data, offset)
                    start, stop = offset + 40, size and offset + 40 + size
                elif layer == _FRAGMENT:
                    protocol, fragment, identifier = _unpack_ipv6_fragment(data, offset)
                    fragment_offset, has_more_fragments = fragment & 0xFFF8, fragment & 1
                    start, stop = offset + 8, 0
                else:
                    return None
                if stop:  # segmentation offload sets the length to 0, and the frame length applies
                    wire_end = stop
                    if stop < end:
                        end = stop
                layer, offset = _PROTOCOL + protocol, start
                if offset > end:
                    break
                if fragment_offset or has_more_fragments:
                    if wire_end > end:
                        break
                    key = addresses + identifier + bytes([protocol])
                    datagram = self.fragment_reassembler.add(
                        key,
                        protocol == TCP,
                        fragment_offset,
                        bool(has_more_fragments),
                        data[offset:end],
                        time,
                    )
                    if datagram is None:
                        return None
                    data, offset, end, wire_end = datagram, 0, len(datagram), len(datagram)
            else:
                problem = TOO_MANY_LAYERS_PROBLEM
        except IndexError, StructError:
            pass
        self._problems[problem] += 1
        return None
