"""Decrypts and verifies the Kerberos wrap tokens of one direction. scapy is used only to derive keys."""

import hmac
from collections.abc import Callable
from functools import cached_property
from hashlib import md5
from typing import Any

from cryptography.hazmat.decrepit.ciphers.algorithms import ARC4, TripleDES
from cryptography.hazmat.primitives.ciphers import Cipher, modes
from cryptography.hazmat.primitives.ciphers.algorithms import AES

from yarnsniff.wire.sasl import gss, unwrap_errors
from yarnsniff.wire.sasl.unwrap_errors import UnwrapError

# Returns the message in a token, or raises UnwrapError.
GssUnwrapper = Callable[[gss.GssWrapToken], bytes]

ENCTYPES = {
    16: "des3-cbc-sha1",
    17: "aes128-cts-hmac-sha1-96",
    18: "aes256-cts-hmac-sha1-96",
    19: "aes128-cts-hmac-sha256-128",
    20: "aes256-cts-hmac-sha384-192",
    23: "arcfour-hmac",
}
_MACS = {16: ("sha1", 20), 17: ("sha1", 12), 18: ("sha1", 12), 19: ("sha256", 16), 20: ("sha384", 24)}
_TRIPLE_DES, _RC4 = 16, 23
_SERVER_USAGE, _RFC1964_SIGNING_USAGE, _CLIENT_USAGE = 22, 23, 24
_CHECKSUM, _ENCRYPTION, _INTEGRITY = 0x99, 0xAA, 0x55
_AES_BLOCK_SIZE = 16
_ZEROS = bytes(_AES_BLOCK_SIZE)


def create_unwrapper(key: Any, from_client: bool) -> GssUnwrapper:
    """Return the unwrapper of the direction `from_client` for the scapy `key`."""
    if key.etype not in ENCTYPES:
        raise UnwrapError(
            unwrap_errors.UNSUPPORTED_MECHANISM, f"the session key has encryption type {key.etype:d}"
        )
    if key.etype == _TRIPLE_DES:
        return _TripleDesUnwrapper(key).unwrap
    if key.etype == _RC4:
        return _Rc4Unwrapper(key).unwrap
    return _AesUnwrapper(key, _CLIENT_USAGE if from_client else _SERVER_USAGE).unwrap


class _MacVerifier:
    def __init__(self, key: Any, usage: int, purpose: int) -> None:
        self._algorithm, self.size = _MACS[key.etype]
        self._derivation_inputs = key, usage, purpose

    @cached_property
    def _initial_hmac(self) -> hmac.HMAC:
        """The keyed HMAC. It is derived lazily: derivation is slow, and a connection uses one of two."""
        return hmac.new(_derive_key(*self._derivation_inputs, self.size), digestmod=self._algorithm)

    def verify(self, expected_mac: bytes, *parts: bytes) -> None:
        signer = self._initial_hmac.copy()
        for part in parts:
            signer.update(part)
        _require_integrity(signer.digest()[: self.size] == expected_mac)


class _AesUnwrapper:
    """Unwraps RFC 4121 tokens, with RFC 3962 (SHA-1) or RFC 8009 (SHA-2) encryption."""

    def __init__(self, key: Any, usage: int) -> None:
        self._checksum, self._integrity = (
            _MacVerifier(key, usage, _CHECKSUM),
            _MacVerifier(key, usage, _INTEGRITY),
        )
        self._signs_ciphertext = key.ep.rfc8009
        aes = AES(_derive_key(key, usage, _ENCRYPTION, len(key.key)))
        self._decrypt_block = Cipher(aes, modes.ECB()).decryptor().update
        self._decrypt_cbc = Cipher(aes, modes.CBC(_ZEROS)).decryptor().update

    def unwrap(self, token: gss.GssWrapToken) -> bytes:
        header, content = token.header, token.content
        if not token.is_encrypted:
            self._checksum.verify(token.checksum, content, header[:4] + bytes(4) + header[8:])
            return content
        size = len(content) - self._integrity.size
        end = size - gss.HEADER_SIZE - gss.get_extra_count(header)
        _require_integrity(end >= _AES_BLOCK_SIZE)
        ciphertext, mac = content[:size], content[size:]
        plaintext = self._decrypt(ciphertext)
        self._integrity.verify(mac, *((_ZEROS, ciphertext) if self._signs_ciphertext else (plaintext,)))
        _require_integrity(plaintext[-gss.HEADER_SIZE :] == header[:6] + bytes(2) + header[8:])
        return plaintext[_AES_BLOCK_SIZE:end]

    def _decrypt(self, ciphertext: bytes) -> bytes:
        """Decrypt AES-CTS by undoing the ciphertext stealing. A leading zero block resets the CBC state."""
        tail_offset = (len(ciphertext) - 1) // _AES_BLOCK_SIZE * _AES_BLOCK_SIZE
        last_block, tail = ciphertext[tail_offset - _AES_BLOCK_SIZE : tail_offset], ciphertext[tail_offset:]
        stolen = self._decrypt_block(last_block)[len(tail) :]
        plaintext = self._decrypt_cbc(
            b"".join((_ZEROS, ciphertext[: tail_offset - _AES_BLOCK_SIZE], tail, stolen, last_block))
        )
        return plaintext[_AES_BLOCK_SIZE : _AES_BLOCK_SIZE + len(ciphertext)]


class _TripleDesUnwrapper:
    """Unwraps RFC 1964 tokens as in draft-raeburn-krb-gssapi-krb5-3des."""

    def __init__(self, key: Any) -> None:
        self._checksum = _MacVerifier(key, _RFC1964_SIGNING_USAGE, _CHECKSUM)
        self._decrypt_cbc = Cipher(TripleDES(key.key), modes.CBC(bytes(8))).decryptor().update

    def unwrap(self, token: gss.GssWrapToken) -> bytes:
        _require_integrity(len(token.content) % 8 == 0)
        plaintext = self._decrypt_cbc(bytes(8) + token.content)[8:] if token.is_encrypted else token.content
        self._checksum.verify(token.checksum, token.header[:8], plaintext)
        return token.extract_message(plaintext)


class _Rc4Unwrapper:
    """Unwraps RFC 4757 tokens, each of which has its own derived keys."""

    def __init__(self, key: Any) -> None:
        self._signing_key = hmac.digest(key.key, b"signaturekey\0", "md5")
        self._sequence_key = hmac.digest(key.key, bytes(4), "md5")
        self._sealing_key = hmac.digest(bytes(byte ^ 0xF0 for byte in key.key), bytes(4), "md5")

    def unwrap(self, token: gss.GssWrapToken) -> bytes:
        plaintext = token.content
        if token.is_encrypted:
            sequence = _decrypt_rc4(self._sequence_key, token.checksum, token.header[8:])[:4]
            plaintext = _decrypt_rc4(self._sealing_key, sequence, plaintext)
        digest = md5(b"\x0d\0\0\0" + token.header[:8] + plaintext, usedforsecurity=False).digest()
        _require_integrity(hmac.digest(self._signing_key, digest, "md5")[:8] == token.checksum)
        return token.extract_message(plaintext)


def _decrypt_rc4(key: bytes, salt: bytes, data: bytes) -> bytes:
    return Cipher(ARC4(hmac.digest(key, salt, "md5")), None).decryptor().update(data)


def _derive_key(key: Any, usage: int, purpose: int, size: int) -> bytes:
    label = usage.to_bytes(4, "big") + bytes([purpose])
    derived: bytes = key.ep.derive(key, label, size * 8) if key.ep.rfc8009 else key.ep.derive(key, label)
    return derived


def _require_integrity(is_valid: bool) -> None:
    if not is_valid:
        raise UnwrapError(unwrap_errors.BAD_MAC)
