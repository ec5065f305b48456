"""The offset of the network layer for each link type. Uncommon link types are dissected with scapy."""

from functools import cache
from typing import Any, NamedTuple

ETHERNET, RAW, LINUX_SLL, ERF, NFLOG, PKTAP, LINUX_SLL2 = 1, 101, 113, 197, 239, 258, 276


class LinkHeader(NamedTuple):
    size: int
    ether_type_offset: int | None  # None if only the IP version identifies the next layer


FIXED_LINK_HEADERS = {
    0: LinkHeader(4, None),  # BSD loopback
    ETHERNET: LinkHeader(14, 12),
    12: LinkHeader(0, None),  # raw IP, as most systems number it
    14: LinkHeader(0, None),  # raw IP, as OpenBSD does
    RAW: LinkHeader(0, None),
    108: LinkHeader(4, None),  # OpenBSD loopback
    LINUX_SLL: LinkHeader(16, 14),
    228: LinkHeader(0, None),  # IPv4
    229: LinkHeader(0, None),  # IPv6
    242: LinkHeader(44, 40),  # IP over InfiniBand
    LINUX_SLL2: LinkHeader(20, 0),
}


@cache
def _get_scapy_layer(link_type: int) -> Any:
    from scapy.config import conf
    from scapy.layers import dot11, inet6, ppi, ppp  # noqa: F401  (they register their link types)

    return conf.l2types.num2layer.get(link_type)


def is_supported_link_type(link_type: int) -> bool:
    return (
        link_type in FIXED_LINK_HEADERS
        or link_type in (ERF, NFLOG, PKTAP)
        or _get_scapy_layer(link_type) is not None
    )


def format_link_type(link_type: int) -> str:
    from scapy import data

    names = [name[4:] for name, value in vars(data).items() if name.startswith("DLT_") and value == link_type]
    return f"{names[0]} ({link_type})" if names else str(link_type)


def describe_unsupported_link_type(link_type: int) -> str:
    return f"link type {format_link_type(link_type)} is not supported"


def find_ip_offset(link_type: int, frame: bytes) -> int | None:
    """Return the offset of the first IP header that scapy finds in `frame`, or None."""
    try:
        layers = list(_get_scapy_layer(link_type)(frame).iterpayloads())
    except Exception:  # scapy raises arbitrary exceptions for a malformed outermost header
        return None
    return next((frame.rfind(layer.original) for layer in layers if layer.name in ("IP", "IPv6")), None)
