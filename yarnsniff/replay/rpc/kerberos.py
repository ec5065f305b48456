"""The client side of SASL's GSSAPI mechanism (RFC 4752), using the user's Kerberos ticket cache."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from yarnsniff.replay.errors import ReplayError
from yarnsniff.wire.sasl.digest import AUTHENTICATION, INTEGRITY, PRIVACY

CLOCK_SKEW_ADVICE = "synchronize the clocks of this machine, the KDC and the cluster, then run kinit"
_BITS_BY_PROTECTION = {PRIVACY: 4, INTEGRITY: 2, AUTHENTICATION: 1}  # of the security layer bit mask
_MAX_BUFFER_SIZE_FIELD = (65536).to_bytes(3, "big")  # the value that Java announces; Hadoop ignores it

_EXPIRED_MESSAGE = "your Kerberos ticket has expired; run kinit"
_CLOCK_SKEW_MESSAGE = f"this machine's clock is too far from the KDC's; {CLOCK_SKEW_ADVICE}"
_NO_KDC_MESSAGE = (
    "no KDC responds for {service} ({cause}); check krb5.conf, or the file that KRB5_CONFIG names"
)
_NO_TICKET_MESSAGE = (
    "you have no Kerberos ticket ({cause}); run kinit, or name your ticket cache in KRB5CCNAME"
)
_UNKNOWN_SERVER_MESSAGE = (
    "the KDC does not know the server's principal {service}; check with klist that your "
    "ticket is of the target's realm, or name the principal and its realm with --conf"
)
_DEFAULT_MESSAGE = "cannot log in to {service} ({cause}); check your ticket with klist, and run kinit"

# libkrb5's error codes, which unlike its messages do not depend on the locale.
_KRB5_ERROR_BASE = -1765328384 % 2**32
_UNKNOWN_SERVER_CODE = _KRB5_ERROR_BASE + 7  # KRB5KDC_ERR_S_PRINCIPAL_UNKNOWN
_MESSAGES_BY_CODE = {
    _UNKNOWN_SERVER_CODE: _UNKNOWN_SERVER_MESSAGE,
    _KRB5_ERROR_BASE + 32: _EXPIRED_MESSAGE,  # KRB5KRB_AP_ERR_TKT_EXPIRED
    _KRB5_ERROR_BASE + 33: _CLOCK_SKEW_MESSAGE,  # KRB5KRB_AP_ERR_TKT_NYV
    _KRB5_ERROR_BASE + 37: _CLOCK_SKEW_MESSAGE,  # KRB5KRB_AP_ERR_SKEW
    _KRB5_ERROR_BASE + 148: _CLOCK_SKEW_MESSAGE,  # KRB5_KDCREP_SKEW
    _KRB5_ERROR_BASE + 154: _NO_KDC_MESSAGE,  # KRB5_REALM_UNKNOWN
    _KRB5_ERROR_BASE + 156: _NO_KDC_MESSAGE,  # KRB5_KDC_UNREACH
}


class GssInitiator:
    """One Kerberos login to `service`, which is a principal such as yarn/HOST, with or without a realm.

    `create_initial_token` and `handle_challenge` return the tokens to send. Afterwards this object is the
    connection's security layer, unless `protection` is only authentication.
    """

    def __init__(self, service: str, timeout: float) -> None:
        self._service, self._timeout = service, timeout
        self._context: Any = None
        self.principal = ""  # of the user's ticket
        self.protection: str | None = None  # set once the server is authenticated

    async def create_initial_token(self) -> bytes:
        """Return the first token. It is created in a thread, because libkrb5 may block on the KDC."""
        try:
            return await asyncio.wait_for(_run_in_daemon_thread(self._initialize), self._timeout)
        except TimeoutError:
            cause = f"timed out after {self._timeout:g} s"
            raise ReplayError(_NO_KDC_MESSAGE.format(service=self._service, cause=cause)) from None

    def handle_challenge(self, challenge: bytes, choose_protection: Callable[[list[str]], str]) -> bytes:
        """Return the response to `challenge`. `choose_protection` selects among the server's offers."""
        if not self._context.complete:
            return self._call_gssapi(self._context.step, challenge) or b""
        offered_bits = int.from_bytes(self.unwrap(challenge)[:1], "big")
        protection = choose_protection(
            [name for name, bit in _BITS_BY_PROTECTION.items() if offered_bits & bit]
        )
        response = self.wrap(bytes([_BITS_BY_PROTECTION[protection]]) + _MAX_BUFFER_SIZE_FIELD)
        self.protection = protection  # only now, because the selection itself is never encrypted
        return response

    def wrap(self, data: bytes) -> bytes:
        return bytes(self._call_gssapi(self._context.wrap, data, self.protection == PRIVACY).message)

    def unwrap(self, token: bytes) -> bytes:
        result = self._call_gssapi(self._context.unwrap, token)
        if self.protection == PRIVACY and not result.encrypted:
            raise ReplayError(f"{self._service} negotiated privacy, but sent a message in plaintext")
        return bytes(result.message)

    def _initialize(self) -> bytes:
        """Import the optional gssapi package, and return the first token."""
        try:
            import gssapi
        except ImportError:
            raise ReplayError(
                "the target requires Kerberos, and replay needs gssapi for that: "
                "pip install 'yarnsniff[kerberos]'"
            ) from None
        return bytes(self._call_gssapi(self._create_context_in_any_realm, gssapi))

    def _create_context_in_any_realm(self, gssapi: Any) -> Any:
        """Try the service's own or the default realm, then the one in krb5.conf's [domain_realm]."""
        name_types = gssapi.NameType
        try:
            return self._create_context(gssapi, gssapi.Name(self._service, name_types.kerberos_principal))
        except gssapi.exceptions.GSSError as error:
            if "@" in self._service or error.min_code != _UNKNOWN_SERVER_CODE:
                raise
        host_based_name = gssapi.Name(self._service.replace("/", "@"), name_types.hostbased_service)
        return self._create_context(gssapi, host_based_name)

    def _create_context(self, gssapi: Any, service_name: Any) -> Any:
        """Create the security context for `service_name`, and return its first token."""
        mechanism, flag = gssapi.MechType.kerberos, gssapi.RequirementFlag
        credentials = gssapi.Credentials(usage="initiate", mechs=[mechanism])
        self.principal = str(credentials.name)
        flags = flag.mutual_authentication | flag.out_of_sequence_detection | flag.replay_detection
        flags |= flag.integrity | flag.confidentiality
        self._context = gssapi.SecurityContext(
            name=service_name, creds=credentials, mech=mechanism, flags=flags
        )
        self._context.__DEFER_STEP_ERRORS__ = False
        return self._context.step()

    def _call_gssapi(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call `function`, and translate a GSSError into a ReplayError that states the remedy."""
        from gssapi import exceptions

        try:
            return function(*arguments)
        except exceptions.GSSError as error:
            if isinstance(error, exceptions.ExpiredCredentialsError):
                raise ReplayError(_EXPIRED_MESSAGE) from None
            has_no_ticket = isinstance(error, exceptions.MissingCredentialsError) or not self.principal
            default_template = _NO_TICKET_MESSAGE if has_no_ticket else _DEFAULT_MESSAGE
            template = _MESSAGES_BY_CODE.get(error.min_code, default_template)
            cause = error.get_all_statuses(error.min_code or error.maj_code, not error.min_code)[0]
            raise ReplayError(template.format(service=self._service, cause=cause)) from None


def _run_in_daemon_thread[Value](function: Callable[[], Value]) -> asyncio.Future[Value]:
    """Run `function` in a thread. Unlike with asyncio.to_thread, the process can exit while it blocks."""
    future: Future[Value] = Future()
    future.set_running_or_notify_cancel()

    def run_function() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run_function, daemon=True).start()
    return asyncio.wrap_future(future)
