"""The security layer of DIGEST-MD5 (RFC 2831, 2.3 and 2.4): one direction's signed or encrypted tokens."""

import hmac
from collections.abc import Callable
from hashlib import md5
from typing import Any, NamedTuple

from yarnsniff.errors import YarnsniffError

_MAC_SIZE = 10
_MESSAGE_TYPE = b"\x00\x01"
_PLAINTEXT_TRAILER_SIZE = 6  # message type and sequence number
TRAILER_SIZE = _MAC_SIZE + _PLAINTEXT_TRAILER_SIZE
_DES_BLOCK_SIZE = 8


class DigestError(YarnsniffError):
    """The peer's message is malformed, or its digest or MAC does not match the password."""


class _CipherSpec(NamedTuple):
    secret_size: int  # how much of the session key goes into the cipher's key
    des_key_offsets: tuple[int, ...]  # where each of triple DES's keys starts; none for RC4


# In the order that Java offers them.
CIPHERS = {
    "3des": _CipherSpec(16, (0, 7, 0)),
    "rc4": _CipherSpec(16, ()),
    "des": _CipherSpec(16, (0, 0, 0)),
    "rc4-56": _CipherSpec(7, ()),
    "rc4-40": _CipherSpec(5, ()),
}


class DigestChannel:
    """The keys and sequence number of one direction. With `cipher` None, tokens are signed only."""

    def __init__(self, session_key: bytes, from_client: bool, cipher: str | None) -> None:
        direction = b"client-to-server" if from_client else b"server-to-client"
        signing_key = compute_md5(
            session_key + b"Digest session key to %s signing key magic constant" % direction
        )
        self._signer = hmac.new(signing_key, digestmod="md5")
        self.sequence_number = 0  # of the next token
        self._is_padded = False
        self._encrypt: Callable[[bytes], bytes] = bytes
        self._decrypt: Callable[[bytes], bytes] = bytes
        if cipher:
            secret_size, des_key_offsets = CIPHERS[cipher]
            key = compute_md5(
                session_key[:secret_size] + b"Digest H(A1) to %s sealing key magic constant" % direction
            )
            stream_cipher = _create_cipher(key, des_key_offsets)  # its state carries across tokens
            self._encrypt, self._decrypt = stream_cipher.encryptor().update, stream_cipher.decryptor().update
            self._is_padded = bool(des_key_offsets)

    def wrap(self, data: bytes) -> bytes:
        sequence = self.sequence_number.to_bytes(4, "big")
        self.sequence_number = (self.sequence_number + 1) & 0xFFFFFFFF
        padding = _DES_BLOCK_SIZE - (len(data) + _MAC_SIZE) % _DES_BLOCK_SIZE if self._is_padded else 0
        content = data + bytes([padding]) * padding + self._compute_mac(sequence, data)
        return self._encrypt(content) + _MESSAGE_TYPE + sequence

    def unwrap(self, token: bytes) -> bytes:
        """Return the data in `token`, or raise DigestError.

        The sequence number advances even on an error, so that a corrupt token does not invalidate the next.
        """
        expected_sequence_number, self.sequence_number = (
            self.sequence_number,
            (self.sequence_number + 1) & 0xFFFFFFFF,
        )
        if not is_digest_token(token) or (
            self._is_padded and (len(token) - _PLAINTEXT_TRAILER_SIZE) % _DES_BLOCK_SIZE
        ):
            raise DigestError("a wrapped message is malformed")
        content = self._decrypt(token[:-_PLAINTEXT_TRAILER_SIZE])
        end = len(content) - _MAC_SIZE
        data = content[: end - content[end - 1] if self._is_padded else end]
        if not hmac.compare_digest(content[end:], self._compute_mac(token[-4:], data)):
            raise DigestError("a wrapped message fails its MAC")
        if get_sequence_number(token) != expected_sequence_number:
            raise DigestError("a wrapped message is out of sequence")
        return data

    def _compute_mac(self, sequence: bytes, data: bytes) -> bytes:
        signer = self._signer.copy()
        signer.update(sequence)
        signer.update(data)
        return signer.digest()[:_MAC_SIZE]


def is_digest_token(token: bytes) -> bool:
    """Return whether `token` ends with a DIGEST-MD5 trailer."""
    return len(token) >= TRAILER_SIZE and token[-_PLAINTEXT_TRAILER_SIZE:-4] == _MESSAGE_TYPE


def get_sequence_number(token: bytes) -> int:
    return int.from_bytes(token[-4:], "big")


def compute_md5(data: bytes) -> bytes:
    return md5(data, usedforsecurity=False).digest()


def _create_cipher(key: bytes, des_key_offsets: tuple[int, ...]) -> Any:
    """Return an RC4 cipher if `des_key_offsets` is empty, and otherwise triple DES in CBC mode."""
    from cryptography.hazmat.decrepit.ciphers.algorithms import ARC4, TripleDES
    from cryptography.hazmat.primitives.ciphers import Cipher, modes

    if not des_key_offsets:
        return Cipher(ARC4(key), None)
    return Cipher(
        TripleDES(b"".join(_expand_des_key(key[offset : offset + 7]) for offset in des_key_offsets)),
        modes.CBC(key[8:]),
    )


def _expand_des_key(seven_bytes: bytes) -> bytes:
    """Spread 56 key bits over 8 bytes. DES ignores the low (parity) bit of each byte."""
    bits = int.from_bytes(seven_bytes, "big")
    return bytes((bits >> shift & 0x7F) << 1 for shift in range(49, -1, -7))
