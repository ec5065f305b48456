"""Decrypts a Kerberos handshake with the server's keytab, using scapy's Kerberos implementation."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

from scapy.layers import kerberos
from scapy.libs.rfc3961 import Key

from yarnsniff.wire.sasl import gss, gss_ciphers, unwrap_errors
from yarnsniff.wire.sasl.keytab import KeytabEntry
from yarnsniff.wire.sasl.unwrap_errors import UnwrapError

_scapy: Any = kerberos  # its packets' fields are not typed
_AP_REQ, _AP_REP = b"\x01\x00", b"\x02\x00"
_TICKET_USAGE, _AUTHENTICATOR_USAGE, _REPLY_USAGE = 2, 11, 12
_MAX_TOKEN_LENGTH = 128 << 10  # twice Active Directory's maximum
_TICKET_CACHE_SIZE = 1024  # a client presents the same ticket on each of its connections


class KerberosContext:
    """The user and the keys of one connection."""

    def __init__(self, user: str, session_key: Key, subkey: Key | None) -> None:
        self.user = user
        self._session_key = session_key
        self._client_key = subkey or session_key
        self._server_key: Key | None = None
        self._unwrappers: dict[tuple[bool, bool], gss_ciphers.GssUnwrapper] = {}

    def read_ap_rep(self, token: bytes) -> None:
        """Record the acceptor subkey if the server's `token` is an AP-REP that has one."""
        if message := _extract_message(token, _AP_REP):
            with suppress(UnwrapError), _translate_parse_errors():
                ciphertext = _scapy.KRB_AP_REP(message).encPart.cipher.val
                reply = _scapy.EncAPRepPart(self._session_key.decrypt(_REPLY_USAGE, ciphertext))
                self._server_key = reply.subkey and reply.subkey.toKey()

    def get_unwrapper(self, token: gss.GssWrapToken, from_client: bool) -> gss_ciphers.GssUnwrapper:
        """Return the cached unwrapper for the key that protects `token`, or raise UnwrapError."""
        uses_server_key = (
            self._server_key is not None if token.uses_acceptor_subkey is None else token.uses_acceptor_subkey
        )
        unwrapper = self._unwrappers.get((from_client, uses_server_key))
        if unwrapper is None:
            key = self._server_key if uses_server_key else self._client_key
            if key is None:
                raise UnwrapError(unwrap_errors.NO_HANDSHAKE)
            unwrapper = self._unwrappers[from_client, uses_server_key] = gss_ciphers.create_unwrapper(
                key, from_client
            )
        return unwrapper


class KerberosAcceptor:
    """Accepts a client's first token as the server does, without clock-skew and replay checks."""

    def __init__(self, entries: Iterable[KeytabEntry]) -> None:
        self._entries: dict[str, list[KeytabEntry]] = {}
        for entry in entries:
            self._entries.setdefault(entry.principal.casefold(), []).append(entry)
        self._decrypt_ticket_cached = lru_cache(_TICKET_CACHE_SIZE)(self._decrypt_ticket)

    def accept_token(self, token: bytes) -> KerberosContext:
        """Return the context that the AP-REQ in `token` establishes, or raise UnwrapError."""
        message = _extract_message(token, _AP_REQ)
        if not message:
            raise UnwrapError(
                unwrap_errors.UNSUPPORTED_MECHANISM,
                f"the first token is not a Kerberos 5 AP-REQ of {_MAX_TOKEN_LENGTH >> 10} KiB or less",
            )
        with _translate_parse_errors():
            request = _scapy.KRB_AP_REQ(message)
            ticket, encrypted_part = request.ticket, request.ticket.encPart
            version = encrypted_part.kvno and encrypted_part.kvno.val
            user, key = self._decrypt_ticket_cached(
                ticket.getSPN(), version, encrypted_part.etype.val, encrypted_part.cipher.val
            )
            plaintext = key.decrypt(_AUTHENTICATOR_USAGE, request.authenticator.cipher.val)
            subkey = _scapy.KRB_Authenticator(plaintext).subkey
            return KerberosContext(user, key, subkey and subkey.toKey())

    def _decrypt_ticket(
        self, server: str, version: int | None, enctype: int, ciphertext: bytes
    ) -> tuple[str, Key]:
        """Return the client principal and the session key in a ticket for the principal `server`."""
        if enctype not in gss_ciphers.ENCTYPES:
            raise UnwrapError(
                unwrap_errors.UNSUPPORTED_MECHANISM, f"the ticket for {server} has encryption type {enctype}"
            )
        entries = self._entries.get(server.casefold(), [])
        candidates = [entry for entry in entries if entry.enctype == enctype]
        # Manually created keytabs often have wrong key versions, so the version only sets the order.
        for entry in sorted(candidates, key=lambda entry: entry.version != version):
            try:
                plaintext = Key(enctype, entry.key).decrypt(_TICKET_USAGE, ciphertext)
            except ValueError:
                continue
            ticket = _scapy.EncTicketPart(plaintext)
            return f"{ticket.cname.toString()}@{ticket.crealm.val.decode()}", ticket.key.toKey()
        raise _build_key_error(
            server, version, gss_ciphers.ENCTYPES[enctype], {entry.version for entry in candidates}
        )


def _extract_message(token: bytes, token_id: bytes) -> bytes | None:
    """Return the Kerberos message in the GSS `token` if it has `token_id`, and otherwise None."""
    content = gss.strip_token_framing(token) if len(token) <= _MAX_TOKEN_LENGTH else None
    return content[len(token_id) :] if content and content.startswith(token_id) else None


def _build_key_error(server: str, version: int | None, enctype: str, versions: set[int]) -> UnwrapError:
    """Return the error for a ticket that no key decrypts. `versions` are the keytab's key versions for it."""
    ticket_description = f"the ticket is for {server} ({enctype}, key version {version or 'not stated'})"
    if not versions:
        return UnwrapError(unwrap_errors.NO_KEY, ticket_description)
    if version and version not in versions:
        return UnwrapError(
            unwrap_errors.WRONG_KEY_VERSION,
            f"{ticket_description}, not {', '.join(map(str, sorted(versions)))}",
        )
    return UnwrapError(unwrap_errors.WRONG_KEY, ticket_description)


@contextmanager
def _translate_parse_errors() -> Iterator[None]:
    """Convert any exception to UnwrapError.

    scapy raises many exception types on corrupt ASN.1, and its messages quote the decrypted bytes.
    """
    try:
        yield
    except UnwrapError:
        raise
    except Exception:
        raise UnwrapError(unwrap_errors.NO_HANDSHAKE, "its Kerberos token is corrupt") from None
