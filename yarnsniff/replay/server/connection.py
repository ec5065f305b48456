"""The server side of one RPC connection: framing, SASL, and responses in their order of completion."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

from yarnsniff.errors import YarnsniffError
from yarnsniff.replay.rpc.frame_buffer import FrameBuffer
from yarnsniff.replay.server.secret_manager import SecretManager
from yarnsniff.replay.target import Address
from yarnsniff.schema.encoding import read_fields, read_varint
from yarnsniff.wire import v9
from yarnsniff.wire.codec import DEFAULT_MAX_DATA_LENGTH, MAGIC, ReadResult, WireError
from yarnsniff.wire.events import Request, Response, RpcEvent, SaslAuth, SaslMessage, WrappedMessage
from yarnsniff.wire.sasl import digest
from yarnsniff.yarn.protocols import Role
from yarnsniff.yarn.tokens import parse_token_identifier

_MAX_PENDING_CALL_COUNT = 100
_READ_SIZE = 1 << 16
_CLIENT_ID_FIELD_NUMBER = 4  # in RpcRequestHeaderProto
_RPC_SERVER_EXCEPTION = "org.apache.hadoop.ipc.RpcServerException"
_INVALID_TOKEN_EXCEPTION = "org.apache.hadoop.security.token.SecretManager$InvalidToken"
_SUPPORTED_QOPS = (digest.AUTHENTICATION, digest.INTEGRITY, digest.PRIVACY)


@dataclass
class ClientInfo:
    address: Address
    server_host: str  # the local address of the connection
    role: Role  # of the listening port
    application_id: str | None = None  # from the client's token
    call_count: int = 0


class ServerConnection:
    """Passes each request to `handle_request`, which returns None to close the connection.

    `on_error` receives the exception class and the message with which the connection is rejected.
    """

    def __init__(
        self,
        streams: tuple[asyncio.StreamReader, asyncio.StreamWriter],
        client: ClientInfo,
        secret_manager: SecretManager,
        handle_request: Callable[[ClientInfo, Request], Awaitable[Response | None]],
        on_error: Callable[[ClientInfo, str, str], None],
    ) -> None:
        self._reader, self._writer = streams
        self._client, self._secret_manager = client, secret_manager
        self._handle_request, self._on_error = handle_request, on_error
        self._codec, self._sasl_server = v9.Version9(), digest.DigestServer(_SUPPORTED_QOPS)
        self._security_layer: digest.DigestSecurityLayer | None = None
        self._pending_calls: set[asyncio.Task[None]] = set()
        self._client_id = b""  # of the request that was read last

    async def serve(self) -> None:
        """Serve until the client disconnects or violates the protocol."""
        try:
            with suppress(OSError, asyncio.IncompleteReadError):
                await self._read_preamble()
                await self._dispatch_events()
        except digest.DigestError as error:
            self._reject(_INVALID_TOKEN_EXCEPTION, f"{error}; only tokens from this server process are valid")
        except YarnsniffError as error:
            self._reject(_RPC_SERVER_EXCEPTION, str(error))
        finally:
            self._writer.close()
            for task in self._pending_calls:
                task.cancel()
            await asyncio.gather(*self._pending_calls, return_exceptions=True)

    async def _read_preamble(self) -> None:
        preamble = await self._reader.readexactly(self._codec.PREAMBLE_SIZE)
        if not preamble.startswith(MAGIC):
            raise WireError("the client does not use Hadoop RPC")
        if (version := preamble[len(MAGIC)]) != 9:
            raise WireError(f"the client uses RPC version {version}, not 9")

    async def _dispatch_events(self) -> None:
        async for event in self._iter_events():
            if isinstance(event, SaslMessage):
                self._handle_sasl_message(event)
            elif isinstance(event, Request):
                task = asyncio.ensure_future(self._process_call(event, self._client_id))
                self._pending_calls.add(task)
                task.add_done_callback(self._pending_calls.discard)
                if len(self._pending_calls) >= _MAX_PENDING_CALL_COUNT:
                    await asyncio.wait(self._pending_calls, return_when=asyncio.FIRST_COMPLETED)
            await self._writer.drain()

    async def _iter_events(self) -> AsyncIterator[RpcEvent]:
        """Yield the client's events, unwrapped once a security layer has been negotiated."""
        frames = FrameBuffer(self._read_frame, DEFAULT_MAX_DATA_LENGTH)
        unwrapped_frames = FrameBuffer(self._read_frame, DEFAULT_MAX_DATA_LENGTH)
        while data := await self._reader.read(_READ_SIZE):
            for event in frames.feed(data):
                if not self._security_layer:
                    yield event
                elif isinstance(event, WrappedMessage):
                    for unwrapped_event in unwrapped_frames.feed(self._security_layer.unwrap(event.token)):
                        yield unwrapped_event
                else:
                    raise WireError("a frame is not wrapped with the negotiated SASL protection")

    def _read_frame(self, data: bytes, offset: int) -> ReadResult:
        if data.startswith(bytes(4), offset):  # the codec would wait for a header that cannot come
            raise WireError("a frame has length 0, and so no header")
        end, event = self._codec.read_client_frame(data, offset)
        if isinstance(event, Request):
            self._client_id = _read_client_id(data, offset)
        return end, event

    def _handle_sasl_message(self, message: SaslMessage) -> None:
        auth_methods = [auth.method for auth in message.auths]
        if message.state == "NEGOTIATE":
            auths = (
                SaslAuth("TOKEN", "DIGEST-MD5", "", "default", self._sasl_server.challenge),
                SaslAuth("SIMPLE", ""),
            )
            self._writer.write(v9.write_sasl(SaslMessage("NEGOTIATE", None, auths), False))
        elif auth_methods == ["TOKEN"]:
            response = digest.DigestResponse(message.token or b"")
            password = self._secret_manager.compute_password(response.identifier)
            token, self._security_layer = self._sasl_server.accept(response, password)
            self._client.application_id = parse_token_identifier(response.identifier).application
            self._writer.write(v9.write_sasl(SaslMessage("SUCCESS", token), False))
        elif auth_methods != ["SIMPLE"]:  # Hadoop does not respond to SIMPLE
            raise WireError("the client selected an authentication method other than SIMPLE and TOKEN")

    async def _process_call(self, request: Request, client_id: bytes) -> None:
        response = None
        try:
            if response := await self._handle_request(self._client, request):
                self._write_response(response, client_id)
        finally:
            if response is None or response.status == "FATAL":
                self._writer.close()

    def _reject(self, exception: str, message: str) -> None:
        self._on_error(self._client, exception, message)
        error = f"yarnsniff serve: {message}"
        self._write_response(
            Response(v9.AUTHORIZATION_FAILED_CALL_ID, -1, "FATAL", None, 0, exception, error)
        )

    def _write_response(self, response: Response, client_id: bytes = b"") -> None:
        """As in Hadoop, `client_id` is that of the request, and is empty for a connection-level error."""
        if self._writer.is_closing():
            return
        frame = v9.write_response(response, client_id)
        if self._security_layer:
            frame = v9.write_sasl(WrappedMessage(self._security_layer.wrap(frame)), False)
        self._writer.write(frame)


def _read_client_id(data: bytes, offset: int) -> bytes:
    """Return the `clientId` of the request frame at `offset`, which a decoded `Request` omits."""
    header_size, header_offset = read_varint(data, offset + 4)
    header = data[header_offset : header_offset + header_size]
    client_id = {number: value for number, _, value in read_fields(header)}.get(_CLIENT_ID_FIELD_NUMBER)
    return client_id if isinstance(client_id, bytes) else b""
