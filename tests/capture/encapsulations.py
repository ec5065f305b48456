"""Link-layer, mirroring and overlay encapsulations of an IP packet. scapy builds the headers."""

import struct

from scapy.contrib.erspan import ERSPAN_II, ERSPAN_III
from scapy.contrib.geneve import GENEVE, GeneveOptions
from scapy.contrib.mpls import MPLS
from scapy.layers.dot11 import Dot11, RadioTap
from scapy.layers.inet import UDP
from scapy.layers.inet6 import IPv6, IPv6ExtHdrDestOpt, IPv6ExtHdrFragment, IPv6ExtHdrHopByHop
from scapy.layers.l2 import GRE, LLC, SNAP, CookedLinux, CookedLinuxV2, Dot1AD, Dot1Q
from scapy.layers.vxlan import VXLAN

from tests.capture.packets import build_ethernet, build_ip

INNER_ETHERNET = build_ethernet(type=0x0800)
OUTER_ADDRESSES = {"src": "192.0.2.1", "dst": "192.0.2.2"}
V6 = {"src": "fd00::1", "dst": "fd00::2"}


def create_prefixer(header):
    header = bytes(header)
    return lambda packet, _: [header + packet]


def create_ipv4_tunnel(protocol, header=b"", mtu=1 << 16):
    """Return a function that tunnels a packet in IPv4 fragments. scapy is too slow to build each header."""
    outer, header = bytes(INNER_ETHERNET / build_ip(proto=protocol, **OUTER_ADDRESSES)), bytes(header)

    def wrap(packet, number):
        body = header + packet
        return [
            outer[:16]
            + struct.pack(
                "!3H",
                20 + len(body[offset : offset + mtu]),
                number,
                offset // 8 | (offset + mtu < len(body)) << 13,
            )
            + outer[22:]
            + body[offset : offset + mtu]
            for offset in reversed(range(0, len(body), mtu))
        ]

    return wrap


def create_ipv6_tunnel(header):
    header = bytes(header)
    return lambda packet, _: [header[:4] + struct.pack("!H", len(header + packet) - 40) + header[6:] + packet]


def split_ipv6_fragments(packet, number):
    headers = [
        (offset, IPv6ExtHdrFragment(nh=4, offset=offset // 8, m=offset + 1200 < len(packet), id=number))
        for offset in range(0, len(packet), 1200)
    ]
    return [bytes(IPv6(**V6) / header / packet[offset : offset + 1200]) for offset, header in headers]


def split_ipv4_fragments(packet, number):
    wrap = create_ipv4_tunnel(6, mtu=96)
    return [frame[:26] + packet[12:20] + frame[34:] for frame in wrap(packet[20:], number)]


def wrap_nflog(packet, _):
    return [b"\2\0\0\0" + struct.pack("<HH5s3xHH", 9, 10, b"yarn", 4 + len(packet), 9) + packet]


VXLAN_HEADER = UDP(dport=4789, chksum=0) / VXLAN(flags=8, vni=5) / INNER_ETHERNET
GENEVE_HEADER = (
    UDP(dport=6081, chksum=0) / GENEVE(proto=0x6558, options=[GeneveOptions(data=b"abcd")]) / INNER_ETHERNET
)

# By name: the link type, and a function from an IPv4 packet and its number to a list of frames.
ENCAPSULATIONS = {
    "ethernet with padding": (1, lambda packet, _, head=bytes(INNER_ETHERNET): [head + packet + b"\xff" * 6]),
    "loopback": (0, create_prefixer(b"\2\0\0\0")),
    "cooked": (113, create_prefixer(CookedLinux(proto=0x0800))),
    "cooked v2": (276, create_prefixer(CookedLinuxV2(proto=0x0800))),
    "nflog": (239, wrap_nflog),
    "pktap": (258, create_prefixer(struct.pack("<III96x", 108, 1, 1) + bytes(INNER_ETHERNET))),
    "ppp": (9, create_prefixer(b"\xff\x03\x00\x21")),
    "wifi": (127, create_prefixer(RadioTap() / Dot11(type=2) / LLC() / SNAP(code=0x0800))),
    "snap": (
        1,
        create_prefixer(build_ethernet(type=100) / LLC(dsap=0xAA, ssap=0xAA, ctrl=3) / SNAP(code=0x0800)),
    ),
    "vlan": (1, create_prefixer(build_ethernet() / Dot1Q(vlan=5, type=0x0800))),
    "qinq": (1, create_prefixer(build_ethernet() / Dot1AD(vlan=4) / Dot1Q(vlan=5, type=0x0800))),
    "pppoe": (1, create_prefixer(build_ethernet(type=0x8864) / b"\x11\0\0\1\0\0\0\x21")),
    "mpls": (1, create_prefixer(build_ethernet() / MPLS(label=20, s=0) / MPLS(label=21, s=1))),
    "pseudowire": (1, create_prefixer(build_ethernet() / MPLS(label=20, s=1) / bytes(4) / INNER_ETHERNET)),
    "ip in ip": (1, create_ipv4_tunnel(4)),
    "gre": (1, create_ipv4_tunnel(47, GRE(proto=0x0800, key_present=1, chksum_present=1))),
    "nvgre": (1, create_ipv4_tunnel(47, GRE(proto=0x6558, key_present=1) / INNER_ETHERNET)),
    "erspan 1": (1, create_ipv4_tunnel(47, bytes(GRE(proto=0x88BE)) + bytes(INNER_ETHERNET))),
    "erspan 2": (
        1,
        create_ipv4_tunnel(47, GRE(proto=0x88BE, seqnum_present=1) / ERSPAN_II() / INNER_ETHERNET),
    ),
    "erspan 3": (
        1,
        create_ipv4_tunnel(47, GRE(proto=0x22EB, seqnum_present=1) / ERSPAN_III() / INNER_ETHERNET),
    ),
    "vxlan": (1, create_ipv4_tunnel(17, VXLAN_HEADER)),
    "vxlan in fragments": (1, create_ipv4_tunnel(17, VXLAN_HEADER, mtu=200)),
    "geneve": (1, create_ipv4_tunnel(17, GENEVE_HEADER)),
    "ipv6 extensions": (101, create_ipv6_tunnel(IPv6(**V6) / IPv6ExtHdrHopByHop() / IPv6ExtHdrDestOpt(nh=4))),
    "ipv6 fragments": (101, split_ipv6_fragments),
    "fragments": (1, split_ipv4_fragments),
    "length 0": (101, lambda packet, _: [packet[:2] + bytes(2) + packet[4:]]),
}


def encapsulate_packets(name, packets):
    """Return the link type of the encapsulation `name`, and `packets` as its (timestamp, frame) pairs."""
    link_type, wrap = ENCAPSULATIONS[name]
    return link_type, [
        (time, frame) for number, (time, data) in enumerate(packets) for frame in wrap(data, number)
    ]
