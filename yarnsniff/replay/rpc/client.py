"""A client for one RPC service, with reconnection and HA failover."""

import asyncio
import os
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import monotonic

from yarnsniff.replay.rpc.connection import FatalRpcError, NoResponseError, RpcConnection
from yarnsniff.replay.rpc.framing import ClientFraming
from yarnsniff.replay.rpc.login import Login
from yarnsniff.replay.session.bodies import IDS_AS_TEXT, rewrite_body, to_session_form
from yarnsniff.replay.session.model import Answer, SessionMethod
from yarnsniff.replay.target import PROTECTIONS, Address
from yarnsniff.schema import BodyError
from yarnsniff.schema.secrets import mask_text
from yarnsniff.wire.events import Response
from yarnsniff.yarn.protocols import ExceptionName, Fields

_UNRESPONSIVE_TIMEOUT = 2.0  # seconds; replaces the timeout after a call that got no response
_FAILOVER_INTERVAL = 0.1


@dataclass(slots=True)
class RpcReply:
    """The result of a live call. `answer` has no secrets; `body` is the response as received."""

    answer: Answer
    send_time: float  # on the monotonic clock
    operation: SessionMethod
    body: bytes = b""

    def decode_with_secrets(self) -> Fields:
        """Decode `body` with complete tokens, and with ids as text."""
        response_type = self.operation.response_type
        return rewrite_body(response_type, response_type.to_dict(self.body, show_secrets=True), IDS_AS_TEXT)


class RpcClient:
    """Calls the service at `addresses`, which has one entry or all those of an HA set.

    `get_login` is called for each new connection, so that it can supply the latest token. A server that is
    down gives the status NO_RESPONSE instead of an exception, because a replay compares that result too.
    """

    def __init__(
        self,
        addresses: Sequence[Address],
        framing: ClientFraming,
        get_login: Callable[[], Login],
        timeout: float,
        protections: Sequence[str] = PROTECTIONS,
    ) -> None:
        self._addresses, self._framing, self._get_login = list(addresses), framing, get_login
        self._timeout, self._protections = timeout, protections
        self._connect_lock = asyncio.Lock()
        self.connection: RpcConnection | None = None
        self.has_connected = False  # a TCP connection was established at least once
        self.is_unresponsive = False  # the last call got no response

    @property
    def address(self) -> Address:
        """The address in use. A failover changes it."""
        return self._addresses[0]

    def close(self) -> None:
        """Close the current connection. The next call opens a new one."""
        if self.connection:
            self.connection.close()

    async def ensure_connected(self, operation: SessionMethod) -> None:
        """Connect before a call of `operation`, so that it is sent on time. The call reports any failure."""
        if not self.is_unresponsive and (self.connection is None or self.connection.close_error):
            try:
                await self._get_connection(operation, self._timeout)
            except NoResponseError:
                self.is_unresponsive = len(self._addresses) == 1
            except FatalRpcError:
                pass

    async def call(
        self,
        method: str,
        operation: SessionMethod,
        body: bytes,
        extra_timeout: float = 0.0,
        allow_failover: bool = True,
    ) -> RpcReply:
        """Call `method`, with `extra_timeout` seconds added to the timeout.

        With `allow_failover`, the addresses are tried in rotation while they are down or on standby.
        """
        timeout = min(self._timeout, _UNRESPONSIVE_TIMEOUT) if self.is_unresponsive else self._timeout
        timeout += extra_timeout
        reply = await self._call_once(method, operation, body, timeout)
        if allow_failover and len(self._addresses) > 1 and _needs_failover(reply.answer):
            deadline = monotonic() + timeout
            while _needs_failover(reply.answer) and monotonic() < deadline:
                self.close()
                self._addresses.append(self._addresses.pop(0))
                reply = await self._call_once(method, operation, body, timeout)
                await asyncio.sleep(_FAILOVER_INTERVAL if _needs_failover(reply.answer) else 0)
        self.is_unresponsive = reply.answer.status == "NO_RESPONSE"
        return reply

    async def _call_once(
        self, method: str, operation: SessionMethod, body: bytes, timeout: float
    ) -> RpcReply:
        send_time = monotonic()
        try:
            connection = self.connection
            if connection is None or connection.close_error or self._connect_lock.locked():
                connection = await self._get_connection(operation, timeout)
                send_time = monotonic()
            response = await connection.call(operation.protocol, method, body, timeout)
        except NoResponseError as error:
            return RpcReply(Answer("NO_RESPONSE", error=str(error)), send_time, operation)
        except FatalRpcError as error:
            response = error.response
        answer = _decode_response(response, operation, monotonic() - send_time)
        return RpcReply(answer, send_time, operation, response.body or b"")

    async def _get_connection(self, operation: SessionMethod, timeout: float) -> RpcConnection:
        """Return the open connection, after connecting and logging in if there is none."""
        async with self._connect_lock:
            if self.connection is None or self.connection.close_error:
                self.connection = await _connect(self.address, self._framing, self._protections, timeout)
                self.has_connected = True
                try:
                    await self._get_login()(self.connection, operation.protocol, timeout)
                except BaseException:
                    self.connection.close()
                    raise
            return self.connection


async def _connect(
    address: Address, framing: ClientFraming, protections: Sequence[str], timeout: float
) -> RpcConnection:
    """Open a TCP connection to `address`. Raise NoResponseError with the cause if that fails."""
    try:
        async with asyncio.timeout(timeout):
            _, connection = await asyncio.get_running_loop().create_connection(
                lambda: RpcConnection(address, framing, protections), *address
            )
    except TimeoutError as error:
        raise NoResponseError(f"no connection within {timeout:.3g} s") from error
    except (socket.gaierror, UnicodeError) as error:
        raise NoResponseError(f"the host name {address.host} does not resolve") from error
    except OSError as error:
        cause = os.strerror(error.errno).lower() if error.errno else "connection failed"
        raise NoResponseError(cause) from error
    return connection


def _needs_failover(answer: Answer) -> bool:
    return answer.status == "NO_RESPONSE" or answer.has_exception(ExceptionName.STANDBY)


def _decode_response(response: Response, operation: SessionMethod, latency: float) -> Answer:
    """Convert `response` to the form that sessions store, with its secrets masked."""
    latency = round(latency, 6)
    if response.status != "SUCCESS":
        message = response.error and mask_text(response.error)
        return Answer(response.status, {}, response.exception, message, latency)
    response_type = operation.response_type
    try:
        fields = to_session_form(response_type, response_type.to_dict(response.body or b""))
    except BodyError as error:
        return Answer("ERROR", error=f"the response is {error}", latency=latency)
    return Answer("SUCCESS", fields, latency=latency)
