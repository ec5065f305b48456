"""One TCP connection to a Hadoop RPC server, and the errors that a connection can raise."""

import asyncio
import itertools
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, cast

from yarnsniff.errors import YarnsniffError
from yarnsniff.replay.errors import ReplayError
from yarnsniff.replay.rpc.frame_buffer import FrameBuffer
from yarnsniff.replay.rpc.framing import ClientFraming
from yarnsniff.replay.target import PROTECTION_PROPERTY, PROTECTIONS, Address
from yarnsniff.wire.events import ConnectionContext, Response, RpcEvent, SaslMessage, WrappedMessage
from yarnsniff.yarn.protocols import DefaultPort

_VERSION_MISMATCH_PATTERN = re.compile(rb"Server IPC version (\d+) cannot communicate")
_PREFIX_SIZE = 256  # bytes of the server's stream that suffice to identify another protocol or version


class RemoteCallError(ReplayError):
    """The server rejected a call that the replay requires. `exception` and `message` are the server's."""

    def __init__(self, description: str, exception: str | None, message: str | None) -> None:
        super().__init__(description)
        self.exception, self.message = exception or "", message or ""

    def matches_pattern(self, pattern: re.Pattern[str]) -> bool:
        """Return True if `pattern` occurs in the server's exception class or message."""
        return bool(pattern.search(self.exception) or pattern.search(self.message))


class VersionMismatchError(ReplayError):
    """The server at `address` uses another version of Hadoop RPC than the client."""

    def __init__(self, client_version: str, address: Address, server_version: str) -> None:
        super().__init__(
            f"the session uses RPC version {client_version}, but {address} uses version {server_version}"
        )
        self.address, self.server_version = address, server_version


class NoResponseError(Exception):
    """The connection failed, closed or timed out. The message states which."""


class FatalRpcError(Exception):
    """The server sent the FATAL `response`, which ends the connection."""

    def __init__(self, response: Response) -> None:
        self.response = response


class SecurityLayer(Protocol):
    """Signs or encrypts the frames that follow a SASL login."""

    @property
    def wrap(self) -> Callable[[bytes], bytes]: ...

    @property
    def unwrap(self) -> Callable[[bytes], bytes]: ...


class RpcConnection(asyncio.Protocol):
    """The client side of one connection. Concurrent calls are matched to responses by call id.

    The `send_*` methods only queue a frame. The next `call` or `negotiate` writes it.
    """

    def __init__(
        self, address: Address, framing: ClientFraming, protections: Sequence[str] = PROTECTIONS
    ) -> None:
        self.address, self.dialect, self.protections = address, framing.codec.name, protections
        self.security_layer: SecurityLayer | None = None
        self.close_error: Exception | None = None  # the cause, once the connection is closed
        self._framing = framing
        self._client_id, self._call_ids = os.urandom(16), itertools.count()
        self._futures: dict[int | None, asyncio.Future[RpcEvent]] = {}  # by call id; None for a SASL message
        self._callbacks: dict[int, Callable[[Response | None], None]] = {}  # of `start_call`, by call id
        codec = framing.codec()
        self._socket_buffer = FrameBuffer(codec.read_server_frame)
        self._unwrapped_buffer = FrameBuffer(codec.read_server_frame)
        self._received_prefix = self._send_buffer = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.local_host: str = transport.get_extra_info("sockname")[0]
        self.peer_address: tuple[str, int] = transport.get_extra_info("peername")

    def connection_lost(self, exc: Exception | None) -> None:
        self.close(self._detect_protocol_mismatch() or NoResponseError("the server closed the connection"))

    def data_received(self, data: bytes) -> None:
        if len(self._received_prefix) < _PREFIX_SIZE:
            self._received_prefix += data[:_PREFIX_SIZE]
        try:
            for outer_event in self._socket_buffer.feed(data):
                for event in self._unwrap_event(outer_event):
                    self._deliver_event(event)
        except YarnsniffError as error:
            self.close(
                self._detect_protocol_mismatch()
                or NoResponseError(f"the response is not Hadoop RPC: {error}")
            )

    def send_preamble(self, use_sasl: bool) -> None:
        self._send_buffer += self._framing.write_preamble(use_sasl)

    def send_sasl(self, message: SaslMessage) -> None:
        self._queue_frame(self._framing.write_sasl(message, True))

    def send_context(self, context: ConnectionContext) -> None:
        self._queue_frame(self._framing.write_context(self._client_id, context))

    async def negotiate(self, message: SaslMessage, timeout: float) -> SaslMessage:
        """Send the SASL `message`, and return the server's next one."""
        self.send_sasl(message)
        return cast(SaslMessage, await self._flush_and_wait(None, timeout))

    def choose_protection(self, offered: Sequence[str]) -> str:
        """Return the first of `protections` that is in `offered`. Raise ReplayError if there is none."""
        for protection in self.protections:
            if protection in offered:
                return protection
        raise ReplayError(
            f"{self.address} offers the protection {' or '.join(offered) or 'none'}, but "
            f"{PROTECTION_PROPERTY} is {','.join(self.protections)}; correct it in the files of --conf"
        )

    async def call(self, protocol: str, method: str, body: bytes, timeout: float) -> Response:
        """Send a request and return its response. Raise `close_error` if the connection closes first."""
        call_id = next(self._call_ids)
        self._queue_frame(self._framing.write_request(call_id, self._client_id, protocol, method, body))
        return cast(Response, await self._flush_and_wait(call_id, timeout))

    def start_call(
        self, protocol: str, method: str, body: bytes, callback: Callable[[Response | None], None]
    ) -> None:
        """Send a request with no timeout. `callback` receives the response, or None after a close."""
        call_id = next(self._call_ids)
        self._callbacks[call_id] = callback
        self._queue_frame(self._framing.write_request(call_id, self._client_id, protocol, method, body))
        self._flush_frames()

    def close(self, error: Exception | None = None) -> None:
        """Close the socket, and fail all pending calls with the first `error` that was given."""
        self.close_error = self.close_error or error or NoResponseError("the connection was closed")
        self._transport.close()
        for future in self._futures.values():
            if not future.done():
                future.set_exception(self.close_error)
        while self._callbacks:
            self._callbacks.popitem()[1](None)

    def _unwrap_event(self, event: RpcEvent) -> Iterable[RpcEvent]:
        """Return the events inside `event`. With a security layer, only a FATAL may arrive unwrapped."""
        if self.security_layer is None or (isinstance(event, Response) and event.status == "FATAL"):
            return (event,)
        if not isinstance(event, WrappedMessage):
            raise ReplayError("a frame lacks the negotiated protection")
        return self._unwrapped_buffer.feed(self.security_layer.unwrap(event.token))

    def _deliver_event(self, event: RpcEvent) -> None:
        if isinstance(event, Response):
            if event.status == "FATAL":
                self.close(self._detect_protocol_mismatch() or FatalRpcError(event))
            elif callback := self._callbacks.pop(event.call_id, None):
                callback(event)
                return
        future = self._futures.get(event.call_id if isinstance(event, Response) else None)
        if future and not future.done():
            future.set_result(event)

    def _detect_protocol_mismatch(self) -> ReplayError | None:
        """Return an error if the server's first bytes show HTTP or another RPC version."""
        if self._received_prefix.startswith(b"HTTP/"):
            return ReplayError(
                f"{self.address} is a web server, not Hadoop RPC; "
                f"the RM's client port is {DefaultPort.CLIENT}"
            )
        if match := _VERSION_MISMATCH_PATTERN.search(self._received_prefix):
            return VersionMismatchError(self.dialect, self.address, match[1].decode())
        return None

    def _queue_frame(self, frame: bytes) -> None:
        if self.security_layer:
            frame = self._framing.write_sasl(WrappedMessage(self.security_layer.wrap(frame)), True)
        self._send_buffer += frame

    def _flush_frames(self) -> None:
        # One write: a server that rejects the preamble closes, and a failed write would discard its error.
        self._transport.write(self._send_buffer)
        self._send_buffer = b""

    async def _flush_and_wait(self, call_id: int | None, timeout: float) -> RpcEvent:
        """Write the queued frames and wait for the event of `call_id`. A timeout closes the connection."""
        if self.close_error:
            raise self.close_error
        self._flush_frames()
        loop = asyncio.get_running_loop()
        future: asyncio.Future[RpcEvent] = loop.create_future()
        self._futures[call_id] = future
        timer = loop.call_later(timeout, self.close, NoResponseError(f"no response within {timeout:.3g} s"))
        try:
            return await future
        finally:
            timer.cancel()
            del self._futures[call_id]
