"""The DIGEST-MD5 handshake (RFC 2831) as the JDK implements it, for a client, a server and a passive
observer.

These classes take the raw identifier and password of a token. Hadoop uses their base64 encodings as the SASL
user name and password.
"""

import binascii
import hmac
import os
import re
from base64 import b64decode, b64encode
from collections.abc import Sequence

from yarnsniff.wire.sasl.digest_layer import CIPHERS, DigestChannel, DigestError, compute_md5

__all__ = [
    "AUTHENTICATION",
    "INTEGRITY",
    "PRIVACY",
    "DigestClient",
    "DigestError",
    "DigestResponse",
    "DigestSecurityLayer",
    "DigestServer",
    "QopMismatchError",
]

# The values of hadoop.rpc.protection.
AUTHENTICATION, INTEGRITY, PRIVACY = "authentication", "integrity", "privacy"

_QOPS = {PRIVACY: b"auth-conf", INTEGRITY: b"auth-int", AUTHENTICATION: b"auth"}
_PROTECTIONS = {qop: protection for protection, qop in _QOPS.items()}
_DIRECTIVE = re.compile(rb'(?:^|,)\s*([\w-]+)\s*=\s*(?:"([^"]*)"|([^,\s]*))')


class QopMismatchError(DigestError):
    """The client and the server have no quality of protection in common."""


class DigestSecurityLayer:
    """The `wrap` and `unwrap` functions of one endpoint after the handshake."""

    def __init__(self, outgoing: DigestChannel, incoming: DigestChannel) -> None:
        self.wrap, self.unwrap = outgoing.wrap, incoming.unwrap


class DigestResponse:
    """A client's parsed response to a challenge. With the password, it determines all connection keys."""

    def __init__(self, token: bytes) -> None:
        self._fields = fields = _parse_directives(token)
        self._qop = fields.get(b"qop", b"auth")
        try:
            self.identifier = b64decode(fields[b"username"], validate=True)
            self.protection = _PROTECTIONS[self._qop]
            self.cipher = fields[b"cipher"].decode("latin-1") if self.protection == PRIVACY else None
            self.nonce = fields[b"nonce"]
        except (KeyError, binascii.Error) as error:
            raise DigestError("the DIGEST-MD5 response is malformed") from error
        if self.cipher is not None and self.cipher not in CIPHERS:
            raise DigestError("the DIGEST-MD5 response names an unknown cipher")

    def matches_password(self, password: bytes) -> bool:
        return hmac.compare_digest(
            self._get_directive(b"response"), self.compute_response_digest(password, from_client=True)
        )

    def compute_response_digest(self, password: bytes, from_client: bool) -> bytes:
        """Return the value of the client's `response` directive if `from_client`, else that of `rspauth`."""
        get = self._get_directive
        a2_parts = [b"AUTHENTICATE" if from_client else b"", get(b"digest-uri")]
        if self.protection != AUTHENTICATION:
            a2_parts.append(b"0" * 32)
        key = binascii.hexlify(self._compute_session_key(password))
        return _compute_md5_hex(
            key, self.nonce, get(b"nc"), get(b"cnonce"), self._qop, _compute_md5_hex(*a2_parts)
        )

    def create_channel(self, password: bytes, from_client: bool) -> DigestChannel:
        return DigestChannel(self._compute_session_key(password), from_client, self.cipher)

    def create_layer(self, password: bytes, for_client: bool) -> DigestSecurityLayer | None:
        """Return the security layer of the client or the server, or None if the QOP is `auth`."""
        if self.protection == AUTHENTICATION:
            return None
        return DigestSecurityLayer(
            self.create_channel(password, for_client), self.create_channel(password, not for_client)
        )

    def _compute_session_key(self, password: bytes) -> bytes:
        get = self._get_directive
        secret = compute_md5(b":".join((get(b"username"), get(b"realm"), b64encode(password))))
        authorization_id = [get(b"authzid")] if get(b"authzid") else []
        return compute_md5(b":".join((secret, self.nonce, get(b"cnonce"), *authorization_id)))

    def _get_directive(self, name: bytes) -> bytes:
        return self._fields.get(name, b"")


class DigestClient:
    """The client side of a handshake. Send `response`, then pass the server's last token to `finish`."""

    def __init__(
        self,
        challenge: bytes,
        identifier: bytes,
        password: bytes,
        uri: str = "/default",
        protections: Sequence[str] = tuple(_QOPS),
    ) -> None:
        directives = _parse_directives(challenge)
        if b"nonce" not in directives:
            raise DigestError("the DIGEST-MD5 challenge is malformed")
        offered = [_PROTECTIONS.get(qop, "unknown") for qop in _split_list(directives.get(b"qop", b"auth"))]
        self.protection = _select_common_value("protection", protections, offered, QopMismatchError)
        token = b'charset=utf-8,username="%s",realm="%s",nonce="%s",nc=00000001,cnonce="%s",digest-uri="%s"'
        token %= (
            b64encode(identifier),
            directives.get(b"realm", b""),
            directives[b"nonce"],
            _generate_nonce(),
            uri.encode(),
        )
        token += b",maxbuf=65536,qop=" + _QOPS[self.protection]
        if self.protection == PRIVACY:
            ciphers = [name.decode("latin-1") for name in _split_list(directives.get(b"cipher", b""))]
            token += b',cipher="%s"' % _select_common_value("cipher", tuple(CIPHERS), ciphers).encode()
        self._parsed_response, self._password = DigestResponse(token), password
        self.response = (
            token + b",response=" + self._parsed_response.compute_response_digest(password, from_client=True)
        )

    def finish(self, token: bytes) -> DigestSecurityLayer | None:
        """Verify `rspauth` in the server's `token`. Return the layer, or None if the QOP is `auth`."""
        response_digest = _parse_directives(token).get(b"rspauth", b"")
        if not hmac.compare_digest(
            response_digest, self._parsed_response.compute_response_digest(self._password, from_client=False)
        ):
            raise DigestError("the server's DIGEST-MD5 rspauth does not match the token's password")
        return self._parsed_response.create_layer(self._password, for_client=True)


class DigestServer:
    """The server side of a handshake.

    Send `challenge`, look up the password for the `identifier` of the client's response, and call `accept`.
    """

    def __init__(self, protections: Sequence[str] = (AUTHENTICATION,)) -> None:
        self._nonce, self._protections = _generate_nonce(), protections
        qops = b",".join(_QOPS[protection] for protection in protections)
        ciphers = b',cipher="%s"' % ",".join(CIPHERS).encode() if PRIVACY in protections else b""
        self.challenge = b'realm="default",nonce="%s",qop="%s",charset=utf-8%s,algorithm=md5-sess' % (
            self._nonce,
            qops,
            ciphers,
        )

    def accept(self, response: DigestResponse, password: bytes) -> tuple[bytes, DigestSecurityLayer | None]:
        """Verify `response`. Return the SUCCESS token and the layer, which is None if the QOP is `auth`."""
        if response.nonce != self._nonce or response.protection not in self._protections:
            raise DigestError("the DIGEST-MD5 response has a nonce or qop that the challenge did not offer")
        if not response.matches_password(password):
            raise DigestError("the client's DIGEST-MD5 response does not match the token's password")
        response_digest = response.compute_response_digest(password, from_client=False)
        return b"rspauth=" + response_digest, response.create_layer(password, for_client=False)


def _parse_directives(token: bytes) -> dict[bytes, bytes]:
    return {name.lower(): quoted or unquoted for name, quoted, unquoted in _DIRECTIVE.findall(token)}


def _split_list(value: bytes) -> list[bytes]:
    return value.replace(b",", b" ").split()


def _select_common_value(
    directive_name: str,
    preferred: Sequence[str],
    offered: Sequence[str],
    error_type: type[DigestError] = DigestError,
) -> str:
    """Return the first value of `preferred` that is in `offered`, or raise `error_type`."""
    for choice in preferred:
        if choice in offered:
            return choice
    raise error_type(f"the server offers no {directive_name} among {', '.join(preferred)}")


def _generate_nonce() -> bytes:
    return b64encode(os.urandom(30))


def _compute_md5_hex(*parts: bytes) -> bytes:
    return binascii.hexlify(compute_md5(b":".join(parts)))
