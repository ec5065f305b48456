"""The authentication methods of a client: SIMPLE, a token, or Kerberos."""

import asyncio
import socket
from base64 import b64decode
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Protocol

from yarnsniff.dissect.summary import describe_failure
from yarnsniff.replay.errors import ReplayError
from yarnsniff.replay.rpc.connection import FatalRpcError, RpcConnection
from yarnsniff.replay.rpc.kerberos import CLOCK_SKEW_ADVICE, GssInitiator
from yarnsniff.replay.session.principals import get_short_name
from yarnsniff.replay.target import (
    AUTHENTICATION_PROPERTY,
    PROTECTION_PROPERTY,
    SIMPLE_FALLBACK_PROPERTY,
    ExpectedPrincipal,
    Target,
)
from yarnsniff.wire import v9
from yarnsniff.wire.events import ConnectionContext, SaslAuth, SaslMessage
from yarnsniff.wire.sasl import digest
from yarnsniff.yarn.protocols import DefaultPort, Fields


class Login(Protocol):
    """Authenticates a new `connection` and queues its context, so that calls to `protocol` can follow."""

    async def __call__(self, connection: RpcConnection, protocol: str, timeout: float) -> None: ...


@dataclass(frozen=True)
class SimpleLogin:
    """Logs in as `user` without SASL."""

    user: str

    async def __call__(self, connection: RpcConnection, protocol: str, timeout: float) -> None:
        connection.send_preamble(use_sasl=False)
        connection.send_context(ConnectionContext(protocol, self.user))


@dataclass(frozen=True)
class TokenLogin:
    """Logs in with DIGEST-MD5. `token` has an `identifier` and a `password`, both in base64."""

    token: Fields = field(repr=False)

    async def __call__(self, connection: RpcConnection, protocol: str, timeout: float) -> None:
        connection.send_preamble(use_sasl=True)
        offer = await connection.negotiate(SaslMessage("NEGOTIATE"), timeout)
        auths_by_mechanism = {auth.mechanism: auth for auth in offer.auths if auth.method == "TOKEN"}
        auth = auths_by_mechanism.get("DIGEST-MD5")
        if auths_by_mechanism and auth is None:
            raise ReplayError(
                f"{connection.address} accepts tokens with the SASL mechanism "
                f"{' or '.join(auths_by_mechanism)} (hadoop.security.sasl.mechanism), "
                "but replay supports only DIGEST-MD5"
            )
        if auth is None or auth.challenge is None:
            raise ReplayError(f"{connection.address} accepts no token, so it is not the server of {protocol}")
        identifier, password = (b64decode(self.token[name]) for name in ("identifier", "password"))
        uri = f"{auth.protocol or ''}/{auth.server_id}"
        try:
            client = digest.DigestClient(auth.challenge, identifier, password, uri, connection.protections)
            initiate = SaslMessage("INITIATE", client.response, (auth._replace(challenge=None),))
            reply = await connection.negotiate(initiate, timeout)
            connection.security_layer = client.finish(reply.token or b"")
        except digest.DigestError as error:
            is_qop_mismatch = isinstance(error, digest.QopMismatchError)
            hint = f"; correct {PROTECTION_PROPERTY} in the files of --conf" if is_qop_mismatch else ""
            raise ReplayError(f"cannot log in to {connection.address}: {error}{hint}") from error
        connection.send_context(ConnectionContext(protocol))  # the token identifies the user


@dataclass
class UserLogin:
    """Logs in with Kerberos if the server offers it, and otherwise with SIMPLE.

    It serves the ports for which the replay has no token: the RM's client port and the localizer port.
    """

    target: Target
    user: str  # for SIMPLE
    uses_proxy: bool = False  # with Kerberos, send an effective user
    proxy_user: str | None = None  # the effective user; by default `ticket_user`
    principal: str | None = None  # of the user's ticket; set by a Kerberos login

    @property
    def ticket_user(self) -> str | None:
        """The short name of `principal`."""
        return self.principal and get_short_name(self.principal)

    async def __call__(self, connection: RpcConnection, protocol: str, timeout: float) -> None:
        if connection.dialect != v9.Version9.name:  # older versions have no NEGOTIATE message
            return await SimpleLogin(self.user)(connection, protocol, timeout)
        connection.send_preamble(use_sasl=True)
        offer = await connection.negotiate(SaslMessage("NEGOTIATE"), timeout)
        auths = {auth.method: auth for auth in offer.auths}
        if "KERBEROS" in auths:
            self.principal = await self._authenticate_with_kerberos(connection, auths["KERBEROS"], timeout)
            effective_user = (self.proxy_user or self.ticket_user) if self.uses_proxy else None
            real_user = effective_user and self.principal
            return connection.send_context(ConnectionContext(protocol, effective_user, real_user))
        if auths and "SIMPLE" not in auths:
            raise ReplayError(
                f"{connection.address} accepts only tokens; is that the RM's client port "
                f"({DefaultPort.CLIENT}), or a node's localizer port ({DefaultPort.LOCALIZER})?"
            )
        if self.target.is_kerberos_required:
            raise ReplayError(
                f"{connection.address} does not offer Kerberos, but --conf sets {AUTHENTICATION_PROPERTY} "
                f"to kerberos; check that --conf is this cluster's, or set {SIMPLE_FALLBACK_PROPERTY} there"
            )
        if auths:
            connection.send_sasl(SaslMessage("INITIATE", None, (auths["SIMPLE"],)))
        return connection.send_context(ConnectionContext(protocol, self.user))

    async def _authenticate_with_kerberos(
        self, connection: RpcConnection, auth: SaslAuth, timeout: float
    ) -> str:
        """Run the GSSAPI exchange that `auth` offers, and return the user's principal."""
        service = f"{auth.protocol}/{auth.server_id}"
        if expected := self.target.get_expected_principal(connection.address):
            service = await _verify_server_principal(service, expected, connection)
        initiator = GssInitiator(service, timeout)
        try:
            token = await initiator.create_initial_token()
            reply = await connection.negotiate(SaslMessage("INITIATE", token, (auth,)), timeout)
            while reply.state == "CHALLENGE" and initiator.protection is None:
                token = initiator.handle_challenge(reply.token or b"", connection.choose_protection)
                reply = await connection.negotiate(SaslMessage("RESPONSE", token), timeout)
        except FatalRpcError as error:
            cause = describe_failure(error.response.exception, error.response.error)
            raise ReplayError(
                f"{connection.address} rejected the ticket of {initiator.principal} ({cause}), as it does "
                f"for clock skew or a changed key; {CLOCK_SKEW_ADVICE}, or check its keytab for {service}"
            ) from None
        if reply.state != "SUCCESS" or initiator.protection is None:
            raise ReplayError(f"{connection.address} did not authenticate itself as {service}")
        if initiator.protection != digest.AUTHENTICATION:
            connection.security_layer = initiator
        return initiator.principal


async def _verify_server_principal(
    advertised_name: str, expected: ExpectedPrincipal, connection: RpcConnection
) -> str:
    """Check `advertised_name` against `expected`, and return the principal to request a ticket for.

    A server does not advertise its realm, so the result has the configured one.
    """
    expected_name, separator, realm = expected.name.partition("@")
    principal = advertised_name + separator + realm
    if expected.pattern:
        if fnmatchcase(principal, expected.pattern if realm else expected.pattern.partition("@")[0]):
            return principal
    elif advertised_name == expected_name or advertised_name == await _resolve_canonical_principal(
        expected_name, connection
    ):
        return principal
    property_name = f"{expected.property_name}.pattern" if expected.pattern else expected.property_name
    raise ReplayError(
        f"{connection.address} advertises the principal {advertised_name}, but --conf expects "
        f"{expected.pattern or expected.name}; correct {property_name} there, or the server's address"
    )


async def _resolve_canonical_principal(principal: str, connection: RpcConnection) -> str:
    """Return `principal` with the peer's canonical host name, if its host is that of `connection`.

    Hadoop substitutes _HOST by a reverse DNS lookup, so the address may be an alias or a short name.
    """
    service, _, host = principal.partition("/")
    if host == connection.address.host.lower():
        with suppress(OSError):
            loop = asyncio.get_running_loop()
            host, _ = await loop.getnameinfo(connection.peer_address, socket.NI_NAMEREQD)
    return f"{service}/{host.lower()}"
