"""Reads one interface through scapy's capture socket and the kernel's memory-mapped ring buffer.

One system call per packet is too slow for a busy ResourceManager. With TPACKET_V3, which libpcap also uses,
the kernel delivers blocks of packets, and drops none until the ring is full.
"""

import mmap
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from struct import Struct, pack, unpack

from scapy.arch.common import compile_filter, free_filter
from scapy.arch.linux import L2ListenSocket
from scapy.data import ARPHDR_ETHER, ARPHDR_LOOPBACK, ETH_P_ALL, SO_ATTACH_FILTER, SOL_PACKET
from scapy.error import Scapy_Exception
from scapy.layers import l2  # noqa: F401  (the socket warns unless these link types are registered)
from scapy.libs.structures import sock_fprog

from yarnsniff.capture.decapsulation import GENEVE_PORT, MPLS_PORT, VXLAN_PORTS
from yarnsniff.capture.link_types import ETHERNET, LINUX_SLL, RAW
from yarnsniff.capture.source import PacketBlock, PacketRecord
from yarnsniff.errors import YarnsniffError

ANY_INTERFACE = "any"
BLOCK_SIZE = 1 << 19  # also the maximum packet length
BLOCK_TIMEOUT = 0.1  # seconds after which the kernel delivers a partially filled block

_PACKET_RX_RING, _PACKET_STATISTICS, _PACKET_VERSION, _TPACKET_V3 = 5, 6, 10, 2
_FRAME_SIZE = 2048  # required by the kernel, but unused in TPACKET_V3
_STATUS_OFFSET = 8
_COOKED_HEADER = Struct("!HH10x2s")
_unpack_block_header = Struct("=8xIIII").unpack_from
_unpack_packet_header = Struct("=5I4xH30xHB").unpack_from

_TUNNEL_PORTS = " or ".join(map(str, (*VXLAN_PORTS, GENEVE_PORT, MPLS_PORT)))
# Matches TCP and all that may contain it: tunnels, later fragments, IPv6 extension headers, tags and labels.
_IP_FILTER = (
    f"tcp or udp dst port ({_TUNNEL_PORTS}) or ip[6:2] & 0x1fff != 0"
    " or ip proto (4 or 41 or 47 or 51 or 137) or ip6 proto (0 or 4 or 41 or 43 or 44 or 47 or 51 or 60)"
)
_DEFAULT_FILTERS = {
    LINUX_SLL: _IP_FILTER,
    ETHERNET: f"{_IP_FILTER} or ether proto (0x8100 or 0x88a8 or 0x8847)",
}


@contextmanager
def _translate_errors(interface: str) -> Iterator[None]:
    """Convert permission, libpcap and scapy errors to YarnsniffError."""
    try:
        yield
    except PermissionError:
        raise YarnsniffError(
            f"capturing on {interface} needs the CAP_NET_RAW capability: run `sudo {sys.argv[0]} live "
            "--run-as $USER ...`, or give a systemd service AmbientCapabilities=CAP_NET_RAW"
        ) from None
    except ImportError:
        raise YarnsniffError("a capture filter needs libpcap: install it, or pass --filter ''") from None
    except Scapy_Exception as error:
        raise YarnsniffError(str(error)) from None


def _is_ethernet(interface: str) -> bool:
    names = [name for _, name in socket.if_nameindex()]
    if interface not in names:
        raise YarnsniffError(
            f"there is no interface {interface}: choose from {', '.join([*names, ANY_INTERFACE])}"
        )
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as probe:
        probe.bind((interface, 0))
        return probe.getsockname()[3] in (ARPHDR_ETHER, ARPHDR_LOOPBACK)


class PacketRing:
    """A capture socket on `interface` with a ring buffer of about `size` bytes."""

    def __init__(self, interface: str, capture_filter: str | None, size: int, promiscuous: bool) -> None:
        self.interface = interface
        self._block_count, self._block_index = max(4, size // BLOCK_SIZE), 0
        with _translate_errors(interface):
            if interface != ANY_INTERFACE and _is_ethernet(interface):
                # Protocol 0 receives nothing until the filter and the ring are in place.
                self._listener = L2ListenSocket(interface, type=0, promisc=promiscuous, nofilter=1)
                self.socket, self._link_type = self._listener.ins, ETHERNET
            else:  # scapy's socket has no cooked mode, in which the kernel strips any link's header
                protocol = socket.htons(ETH_P_ALL) if interface == ANY_INTERFACE else 0
                self.socket = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, protocol)
                self._link_type = LINUX_SLL
            self._attach_filter(
                _DEFAULT_FILTERS[self._link_type] if capture_filter is None else capture_filter
            )
            self._memory = self._map_ring()
            if interface != ANY_INTERFACE:
                self.socket.bind((interface, ETH_P_ALL))
            self.read_drop_count()

    def _attach_filter(self, capture_filter: str) -> None:
        """Compile `capture_filter` to BPF and attach it to the socket, unless it is empty."""
        if not capture_filter:
            return
        # In cooked mode, the filter sees the packet from its IP header on.
        program = compile_filter(capture_filter, linktype=ETHERNET if self._link_type == ETHERNET else RAW)
        for index in range(program.bf_len):
            instruction = program.bf_insns[index]
            if instruction.code == 0x06 and instruction.k:  # "return k bytes", which scapy sets to 65,535
                instruction.k = BLOCK_SIZE
        self.socket.setsockopt(
            socket.SOL_SOCKET, SO_ATTACH_FILTER, bytes(sock_fprog(program.bf_len, program.bf_insns))
        )
        free_filter(program)

    def _map_ring(self) -> mmap.mmap:
        size = self._block_count * BLOCK_SIZE
        geometry = BLOCK_SIZE, self._block_count, _FRAME_SIZE, size // _FRAME_SIZE
        self.socket.setsockopt(SOL_PACKET, _PACKET_VERSION, _TPACKET_V3)
        self.socket.setsockopt(
            SOL_PACKET, _PACKET_RX_RING, pack("7I", *geometry, round(BLOCK_TIMEOUT * 1000), 0, 0)
        )
        return mmap.mmap(self.socket.fileno(), size)

    def has_ready_block(self) -> bool:
        return bool(_unpack_block_header(self._memory, self._block_index * BLOCK_SIZE)[0] & 1)

    def peek_timestamp(self) -> float:
        """Return the timestamp of the first packet in the next block, which must be ready."""
        block_offset = self._block_index * BLOCK_SIZE
        _, seconds, nanoseconds, *_ = _unpack_packet_header(
            self._memory, block_offset + _unpack_block_header(self._memory, block_offset)[2]
        )
        return float(seconds + nanoseconds / 1e9)

    def read_block(self) -> PacketBlock:
        """Copy the next block, which must be ready, and release it to the kernel."""
        block_offset = self._block_index * BLOCK_SIZE
        _, packet_count, offset, used_size = _unpack_block_header(self._memory, block_offset)
        data = bytearray(self._memory[block_offset : block_offset + used_size])
        self._memory[block_offset + _STATUS_OFFSET : block_offset + _STATUS_OFFSET + 4] = bytes(4)
        self._block_index = (self._block_index + 1) % self._block_count
        records: list[PacketRecord] = []
        cooked_size = _COOKED_HEADER.size if self._link_type == LINUX_SLL else 0
        for _ in range(packet_count):
            (
                next_offset,
                seconds,
                nanoseconds,
                captured_length,
                wire_length,
                mac_offset,
                hardware_type,
                direction,
            ) = _unpack_packet_header(data, offset)
            if (
                hardware_type != ARPHDR_LOOPBACK or direction != socket.PACKET_OUTGOING
            ):  # loopback shows both directions
                start = offset + mac_offset
                if cooked_size:  # the kernel leaves room for this header
                    _COOKED_HEADER.pack_into(
                        data, start - cooked_size, direction, hardware_type, data[offset + 50 : offset + 52]
                    )
                records.append(
                    (
                        seconds + nanoseconds // 1000 / 1e6,
                        start - cooked_size,
                        start + captured_length,
                        wire_length + cooked_size,
                    )
                )
            offset += next_offset
        return PacketBlock(self._link_type, bytes(data), records)

    def read_drop_count(self) -> int:
        """Return the number of packets dropped since the last call because the ring was full."""
        return int(unpack("III", self.socket.getsockopt(SOL_PACKET, _PACKET_STATISTICS, 12))[1])

    def is_interface_removed(self) -> bool:
        """Return True if the interface was deleted. One that is only down is captured again when it is up."""
        self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)  # reading clears it
        return self.interface != ANY_INTERFACE and not self.socket.getsockname()[0]

    def close(self) -> None:
        self._memory.close()
        self.socket.close()
