"""SASL before version 9: length-prefixed tokens without negotiation, whose count depends on the mechanism.

Each direction is tracked from its own data alone, because a capture may deliver either one first.
"""

import re

from yarnsniff.schema.byte_reader import ByteReader
from yarnsniff.wire.codec import WireError
from yarnsniff.wire.events import SaslAuth, SaslMessage
from yarnsniff.wire.sasl import gss
from yarnsniff.wire.sasl.digest_layer import TRAILER_SIZE, is_digest_token

SIMPLE_AUTH_CODE = 0x50
KERBEROS_AUTH, TOKEN_AUTH = SaslAuth("KERBEROS", "GSSAPI"), SaslAuth("TOKEN", "DIGEST-MD5")
AUTHS_BY_CODE = {0x51: KERBEROS_AUTH, 0x52: TOKEN_AUTH}
MAX_TOKEN_LENGTH = 1 << 20

_SWITCH_TO_SIMPLE = -88
_PROTECTED_QOP = re.compile(rb'(?:^|,)qop="?auth-(int|conf)')
# The start of a wrap token after its length prefix, in RFC 4121 and in RFC 1964.
_KERBEROS_HEADERS = (
    re.compile(rb"\x05\x04(?<=\x00.....)[\x00-\x07]\xff\x00.\x00.\x00\x00\x00\x00", re.DOTALL),
    re.compile(rb"\x60(?<=\x00....).{1,4}\x06\x09\x2a\x86\x48\x86\xf7\x12\x01\x02\x02\x02\x01", re.DOTALL),
)
_QOP_OFFER_SIZE = 4  # the last handshake tokens are also wrap tokens, which carry the QOP offer
_MAX_QOP_OFFER_TOKEN_LENGTH = 72
_MAX_CONTEXT_SEARCH_LENGTH = 512
_KERBEROS_FIRST_BYTES = (b"\x05", b"\x60")


class LegacySaslState:
    """The phase of one direction: SASL handshake, wrapped tokens or plaintext frames."""

    def __init__(
        self, auth: SaslAuth | None = None, token_count: int = 0, is_wrapping: bool | None = None
    ) -> None:
        self.auth = auth
        self.remaining_token_count = token_count
        self.is_wrapping = is_wrapping  # None until a frame determines it
        self.is_signed = False  # whether the tokens are DIGEST-MD5 auth-int, with plaintext frames
        self._is_first_token = True

    def parse_client_token(self, token: bytes) -> SaslMessage | None:
        """Return the event for a client's handshake `token`.

        Return None if it is the connection context instead, because the server switched to SIMPLE.
        """
        assert self.auth
        is_first_token, self._is_first_token = self._is_first_token, False
        self.remaining_token_count -= 1
        if is_first_token:
            return SaslMessage("INITIATE", token, (self.auth,))
        if self.auth is TOKEN_AUTH and b"response=" in token:
            self._record_protection(token)
        elif self.auth is TOKEN_AUTH or (token and self.remaining_token_count):
            self.remaining_token_count, self.is_wrapping = 0, False
            return None
        return SaslMessage("RESPONSE", token)

    def read_server_token(self, reader: ByteReader) -> SaslMessage:
        """Parse a server's handshake reply: a status, and a token or the signal to switch to SIMPLE."""
        if reader.read_int() != 0:
            raise WireError("a SASL reply has an unknown status")
        if reader.peek(4) == _SWITCH_TO_SIMPLE.to_bytes(4, "big", signed=True):
            reader.offset += 4
            self.remaining_token_count, self.is_wrapping = 0, False
            return SaslMessage("SUCCESS")
        token = reader.read_blob(MAX_TOKEN_LENGTH)
        self.remaining_token_count -= 1
        if self.auth is TOKEN_AUTH and self.remaining_token_count:
            self._record_protection(token)  # these releases offer exactly one QOP
        return SaslMessage("CHALLENGE" if self.remaining_token_count else "SUCCESS", token)

    def _record_protection(self, token: bytes) -> None:
        match = _PROTECTED_QOP.search(token)
        self.is_wrapping, self.is_signed = match is not None, match is not None and match[1] == b"int"

    def detect_wrapping(self, reader: ByteReader, from_client: bool) -> bool:
        """Return whether this direction uses wrapped tokens, without advancing `reader`.

        Kerberos negotiates the QOP inside its tokens, so it is inferred from the first frame after them.
        """
        if self.is_wrapping is None and self.auth is KERBEROS_AUTH:
            if from_client:
                self.is_wrapping = (
                    gss.parse_wrap_token(ByteReader(reader.data, reader.offset).read_blob()) is not None
                )
            else:
                prefix = reader.peek(5)
                self.is_wrapping = prefix[0] == 0 and prefix[4:] in _KERBEROS_FIRST_BYTES
        return bool(self.is_wrapping)


def find_kerberos_token(data: bytes, offset: int) -> int | None:
    """Return the offset of the length prefix of the first Kerberos token that carries frames, or None."""
    for pattern in _KERBEROS_HEADERS:
        for match in pattern.finditer(data, offset + 4):
            start = match.start()
            size = int.from_bytes(data[start - 4 : start], "big")
            if size > _MAX_QOP_OFFER_TOKEN_LENGTH or _is_data_token(data[start : start + size], size):
                return start - 4
    return None


def _is_data_token(data: bytes, size: int) -> bool:
    """Return whether `data` is a complete wrap token of `size` bytes that carries more than a QOP offer."""
    token = gss.parse_wrap_token(data) if len(data) == size else None
    return token is not None and (
        token.is_encrypted or len(token.extract_message(token.content)) > _QOP_OFFER_SIZE
    )


def find_signed_token(data: bytes, offset: int, start: int, end: int) -> int | None:
    """Return the offset of the DIGEST-MD5 token that ends with the frame from `start` to `end`, or None.

    The search goes back to `offset` at most. Only a connection context may precede the frame in the token.
    """
    has_trailer = is_digest_token(data[end : end + TRAILER_SIZE])
    for token_start in range(
        start - 4, max(offset, start - 4 - has_trailer * _MAX_CONTEXT_SEARCH_LENGTH) - 1, -1
    ):
        if token_start + 4 + int.from_bytes(data[token_start : token_start + 4], "big") == end + TRAILER_SIZE:
            return token_start
    return None
