"""A passive observer of a SASL handshake, which identifies the client and unwraps the tokens that follow."""

import binascii
import math
import re
from base64 import b64decode
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Protocol

from yarnsniff.wire.events import SaslAuth, SaslMessage
from yarnsniff.wire.sasl import digest_layer, gss, unwrap_errors
from yarnsniff.wire.sasl.digest import INTEGRITY, PRIVACY, DigestResponse
from yarnsniff.wire.sasl.digest_layer import TRAILER_SIZE, DigestChannel, DigestError
from yarnsniff.wire.sasl.unwrap_errors import UnwrapError

if TYPE_CHECKING:
    from yarnsniff.wire.sasl.kerberos import KerberosContext

__all__ = ["PRIVACY", "KeyProvider", "SaslHandshake", "UnwrapError"]

# The end of a DIGEST-MD5 token, in complete cipher blocks, that determines the CBC state for the next token.
_TAIL_SIZE = TRAILER_SIZE + 6

# The user name in the client's first token, for the other values of hadoop.security.sasl.mechanism.
_USER_NAME_PATTERNS = {
    "SCRAM": re.compile(rb"[nyp][^,]*,[^,]*,(?:m=[^,]*,)?n=([^,]+),"),  # RFC 5802
    "CRAM": re.compile(rb"(\S+) "),  # RFC 2195
    "PLAIN": re.compile(rb"[^\0]*\0([^\0]+)\0"),  # RFC 4616
}


class KeyProvider(Protocol):
    """A source of keys for wrapped connections."""

    def accept_kerberos_token(self, token: bytes) -> KerberosContext:
        """Decrypt a Kerberos client's first `token`, or raise UnwrapError."""

    def iter_passwords(self, identifier: bytes) -> Iterable[bytes]:
        """Return the candidate passwords of the Hadoop token with `identifier`."""


class SaslHandshake:
    """The SASL state of one connection: its mechanism, user, token identifier and protection."""

    def __init__(self, keys: KeyProvider | None = None) -> None:
        self._keys = keys
        self._mechanism: _DigestMechanism | _KerberosMechanism | None = None
        self.user: str | None = None
        self.offered_auths: tuple[SaslAuth, ...] = ()
        self.selected_auth: SaslAuth | None = None
        self._has_login = False  # the client's first GSSAPI or DIGEST-MD5 token was seen
        self.is_complete = False
        self.token_identifier: bytes | None = None
        self.protection: str | None = None

    def observe(self, message: SaslMessage, from_client: bool) -> None:
        """Update the state from a handshake `message`."""
        if from_client:
            self.selected_auth = message.auths[0] if message.auths else self.selected_auth
            if self.selected_auth and message.token and not self._has_login:
                early_mechanism = self._mechanism  # detected from a response that was captured too early
                self._start_mechanism(self.selected_auth.mechanism, message.token)
                self._has_login = self._mechanism is not early_mechanism
                if early_mechanism and isinstance(self._mechanism, _DigestMechanism):
                    self._mechanism.directions[False].mark_desynchronized(unwrap_errors.NO_HANDSHAKE)
            return
        self.offered_auths = message.auths or self.offered_auths
        self.is_complete = message.state == "SUCCESS"
        if message.token and isinstance(self._mechanism, _KerberosMechanism) and self._mechanism.context:
            self._mechanism.context.read_ap_rep(message.token)

    def unwrap(self, token: bytes, from_client: bool) -> bytes:
        """Return the frames in `token`, or raise UnwrapError. The MAC is verified if the key is known."""
        mechanism = self._mechanism = self._mechanism or self._detect_mechanism(token)
        try:
            return mechanism.unwrap(token, from_client)
        finally:
            self.protection = mechanism.protection

    def is_password_missing(self) -> bool:
        """Return True if the tokens are wrapped with a password that the key provider does not have yet."""
        mechanism = self._mechanism
        return (
            self._keys is not None
            and isinstance(mechanism, _DigestMechanism)
            and mechanism.is_password_missing()
        )

    def on_gap(self, from_client: bool) -> None:
        """Record that bytes of the direction `from_client` are missing from the capture."""
        if isinstance(self._mechanism, _DigestMechanism):  # Kerberos tokens are independent
            self._mechanism.directions[from_client].mark_desynchronized(unwrap_errors.CAPTURE_GAP)

    def _start_mechanism(self, mechanism: str, token: bytes) -> None:
        if mechanism == "GSSAPI":
            self._mechanism = kerberos = _KerberosMechanism(self._keys, token)
            self.user = kerberos.context.user if kerberos.context else None
        elif mechanism == "DIGEST-MD5":
            with suppress(DigestError):
                response = DigestResponse(token)
                self._mechanism = _DigestMechanism(self._keys, response)
                self.token_identifier, self.protection = response.identifier, response.protection
        elif self.token_identifier is None and self.selected_auth and self.selected_auth.method == "TOKEN":
            self.token_identifier = _parse_token_identifier(mechanism, token)

    def _detect_mechanism(self, token: bytes) -> _DigestMechanism | _KerberosMechanism:
        """Return the mechanism that the layout of `token` indicates, when the handshake was not captured."""
        if gss.parse_wrap_token(token):
            return _KerberosMechanism(None, None)
        if digest_layer.is_digest_token(token):
            return _DigestMechanism(None, None)
        raise UnwrapError(unwrap_errors.UNSUPPORTED_MECHANISM)


class _KerberosMechanism:
    def __init__(self, keys: KeyProvider | None, first_token: bytes | None) -> None:
        self.protection: str | None = None
        self.context: KerberosContext | None = None
        self._error = UnwrapError(unwrap_errors.NO_KEYTAB if first_token else unwrap_errors.NO_HANDSHAKE)
        if keys is not None and first_token:
            try:
                self.context = keys.accept_kerberos_token(first_token)
            except UnwrapError as error:
                self._error = error.copy()

    def unwrap(self, data: bytes, from_client: bool) -> bytes:
        token = gss.parse_wrap_token(data)
        if token is None:
            raise UnwrapError(unwrap_errors.BAD_MAC)
        self.protection = PRIVACY if token.is_encrypted else self.protection or INTEGRITY
        try:
            if self.context is None:
                raise self._error.copy()
            unwrap_token = self.context.get_unwrapper(token, from_client)
        except UnwrapError:
            if self.protection == PRIVACY:
                raise
            return token.extract_message(token.content)
        return unwrap_token(token)


class _DigestMechanism:
    def __init__(self, keys: KeyProvider | None, response: DigestResponse | None) -> None:
        self._keys, self._response = keys, response
        self.protection = response.protection if response else None
        cipher = response.cipher if response else None
        self.directions = _DigestDirection(cipher), _DigestDirection(cipher)  # by `from_client`
        self._password: bytes | None = None

    def is_password_missing(self) -> bool:
        return self._response is not None and not self._find_password()

    def unwrap(self, token: bytes, from_client: bool) -> bytes:
        direction, response = self.directions[from_client], self._response
        if direction.channel is None and response and (password := self._find_password()):
            direction.start_channel(response.create_channel(password, from_client))
        if direction.channel:
            return direction.unwrap(direction.channel, token)
        if response is None and self.protection != INTEGRITY:
            self.protection = INTEGRITY if _has_frame_prefix(token[:-TRAILER_SIZE]) else PRIVACY
        if self.protection != PRIVACY:
            return token[:-TRAILER_SIZE]
        direction.skip_token(token)
        if response is None:
            raise UnwrapError(unwrap_errors.NO_HANDSHAKE)
        raise UnwrapError(unwrap_errors.NO_KEYTAB if self._keys is None else unwrap_errors.NO_PASSWORD)

    def _find_password(self) -> bytes | None:
        """Return the password. A failed search is repeated, because the call with it may finish later."""
        if self._password is None and self._response and self._keys is not None:
            candidates = self._keys.iter_passwords(self._response.identifier)
            self._password = next(filter(self._response.matches_password, candidates), None)
        return self._password


class _DigestDirection:
    """One direction of a DIGEST-MD5 connection, whose cipher state carries over between tokens."""

    def __init__(self, cipher: str | None) -> None:
        self.channel: DigestChannel | None = None
        # The tokens lost after a gap: CBC needs the previous block, and RC4 the total byte count.
        self._resync_token_count = (
            0 if cipher is None else 1 if digest_layer.CIPHERS[cipher].des_key_offsets else math.inf
        )
        self._expected_failure_count: float = 0
        self._failure_reason = unwrap_errors.CAPTURE_GAP
        self._previous_tail = b""

    def mark_desynchronized(self, reason: str) -> None:
        """Report the failures of the next tokens with `reason`, until the cipher can have recovered."""
        self._expected_failure_count, self._failure_reason = self._resync_token_count, reason

    def skip_token(self, token: bytes) -> None:
        """Record an encrypted `token` that arrived before the password was known."""
        self._previous_tail = token[-_TAIL_SIZE:]
        self.mark_desynchronized(unwrap_errors.NO_PASSWORD)

    def start_channel(self, channel: DigestChannel) -> None:
        self.channel = channel
        with suppress(DigestError):
            channel.unwrap(self._previous_tail)  # restores the cipher state after the last skipped token

    def unwrap(self, channel: DigestChannel, token: bytes) -> bytes:
        channel.sequence_number = digest_layer.get_sequence_number(token)
        try:
            data = channel.unwrap(token)
        except DigestError:
            self._expected_failure_count -= 1
            raise UnwrapError(
                self._failure_reason if self._expected_failure_count >= 0 else unwrap_errors.BAD_MAC
            ) from None
        self._expected_failure_count = 0
        return data


def _parse_token_identifier(mechanism: str, token: bytes) -> bytes | None:
    """Return the Hadoop token identifier whose base64 is the user name in the client's first `token`."""
    family = mechanism.partition("-")[0]
    pattern = _USER_NAME_PATTERNS.get(family)
    match = pattern.match(token) if pattern else None
    if match is None:
        return None
    try:
        return b64decode(match[1].replace(b"=3D", b"="), validate=True)  # SCRAM escapes the padding
    except binascii.Error:
        return None


def _has_frame_prefix(content: bytes) -> bool:
    return 0 < int.from_bytes(content[:4], "big") < len(content) and 0x08 in content[5:8]
