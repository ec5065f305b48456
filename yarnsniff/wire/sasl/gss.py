"""Parses Kerberos wrap tokens: RFC 4121 for AES, and RFC 1964 for RC4 and triple DES."""

from typing import NamedTuple

HEADER_SIZE = 16
CONFOUNDER_SIZE = 8  # in RFC 1964

_WRAP_TOKEN_ID, _RFC1964_WRAP_TOKEN_ID = b"\x05\x04", b"\x02\x01"
_SEALED_FLAG, _ACCEPTOR_SUBKEY_FLAG = 0x02, 0x04
_KERBEROS_OID = bytes.fromhex("06092a864886f712010202")
_RFC1964_CHECKSUM_SIZES = {b"\x00\x00": 8, b"\x04\x00": 20, b"\x11\x00": 8}  # DES, triple DES, RC4
_RFC1964_NO_ENCRYPTION = b"\xff\xff"


class GssWrapToken(NamedTuple):
    header: bytes
    content: bytes
    checksum: bytes  # empty where it is a part of the encrypted content
    is_encrypted: bool
    uses_acceptor_subkey: bool | None  # None in RFC 1964, which has no such flag

    def extract_message(self, plain_content: bytes) -> bytes:
        """Return the message in `plain_content`, without the confounder and padding of RFC 1964."""
        if self.uses_acceptor_subkey is not None or not plain_content:
            return plain_content
        return plain_content[CONFOUNDER_SIZE : -plain_content[-1]]


def parse_wrap_token(token: bytes) -> GssWrapToken | None:
    """Return the parts of `token`, or None if it is not a Kerberos wrap token."""
    if token[:2] != _WRAP_TOKEN_ID or len(token) < HEADER_SIZE or token[3] != 0xFF:
        return _parse_rfc1964_token(token)
    flags, content = token[2], token[HEADER_SIZE:]
    if (rotation := token[6] << 8 | token[7]) and content:
        rotation %= len(content)
        content = content[rotation:] + content[:rotation]
    header, uses_acceptor_subkey = token[:HEADER_SIZE], bool(flags & _ACCEPTOR_SUBKEY_FLAG)
    if flags & _SEALED_FLAG:
        return GssWrapToken(header, content, b"", True, uses_acceptor_subkey)
    end = max(len(content) - get_extra_count(header), 0)
    return GssWrapToken(header, content[:end], content[end:], False, uses_acceptor_subkey)


def get_extra_count(header: bytes) -> int:
    """Return the EC field of `header`: the filler size if encrypted, and otherwise the checksum size."""
    return header[4] << 8 | header[5]


def strip_token_framing(token: bytes) -> bytes | None:
    """Return `token` without the tag, length and Kerberos OID of RFC 2743, 3.1; None if it lacks them."""
    if len(token) < 2 or token[0] != 0x60:
        return None
    start = 2 + (token[1] & 0x7F if token[1] & 0x80 else 0)
    return token[start + len(_KERBEROS_OID) :] if token.startswith(_KERBEROS_OID, start) else None


def _parse_rfc1964_token(token: bytes) -> GssWrapToken | None:
    inner_token = strip_token_framing(token)
    if (
        not inner_token
        or inner_token[:2] != _RFC1964_WRAP_TOKEN_ID
        or inner_token[2:4] not in _RFC1964_CHECKSUM_SIZES
    ):
        return None
    end = HEADER_SIZE + _RFC1964_CHECKSUM_SIZES[inner_token[2:4]]
    return GssWrapToken(
        inner_token[:HEADER_SIZE],
        inner_token[end:],
        inner_token[HEADER_SIZE:end],
        inner_token[4:6] != _RFC1964_NO_ENCRYPTION,
        None,
    )
