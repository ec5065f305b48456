"""The container port of a simulated node, on which the ResourceManager launches and stops AM containers."""

import asyncio
import hmac
import struct
from base64 import b64decode, b64encode
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from yarnsniff.replay.errors import ReplayError
from yarnsniff.replay.rpc.listener import ListenError, listen
from yarnsniff.replay.server.connection import ClientInfo, ServerConnection
from yarnsniff.replay.server.secret_manager import AM_RM_TOKEN_KIND, SecretManager
from yarnsniff.replay.session.bodies import encode_body, to_session_form
from yarnsniff.replay.session.model import get_session_methods
from yarnsniff.replay.target import Address
from yarnsniff.schema import BodyError, load_era
from yarnsniff.wire.events import Request, Response
from yarnsniff.wire.sasl.digest import DigestError
from yarnsniff.yarn.decoding.legacy import CURRENT_ERA
from yarnsniff.yarn.protocols import Fields, Method, Role
from yarnsniff.yarn.tokens import read_credentials


class AmLaunch(NamedTuple):
    container_id: str  # on the target
    resource: Fields
    token: Fields  # the AM-RM token


class NodeTokenVerifier(SecretManager):
    """Computes the passwords of NM tokens from the master keys that the ResourceManager has sent."""

    def __init__(self) -> None:
        self.keys_by_id: dict[int, bytes] = {}

    def compute_password(self, identifier: bytes) -> bytes:
        key_id = None
        with suppress(BodyError):
            key_id = (
                load_era(CURRENT_ERA)
                .type("hadoop.yarn.NMTokenIdentifierProto")
                .to_dict(identifier)
                .get("keyId")
            )
        if key_id is None:  # before 2.6, the identifier is a Writable that ends with the id
            (key_id,) = struct.unpack(">i", identifier[-4:].rjust(4, b"\0"))
        if key_id not in self.keys_by_id:
            raise DigestError("the token's master key is unknown")
        return hmac.digest(self.keys_by_id[key_id], identifier, "sha1")


class NodeServer:
    """Accepts `startContainers` and `stopContainers` from a client with an NM token. It runs nothing.

    `on_launch` returns False if the node is down, which closes the connection.
    """

    def __init__(
        self,
        verifier: NodeTokenVerifier,
        on_launch: Callable[[AmLaunch], bool],
        on_stop: Callable[[str], None],
    ) -> None:
        self._verifier, self._on_launch, self._on_stop = verifier, on_launch, on_stop
        self._listener: asyncio.Server | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self, host: str) -> Address:
        """Listen on an ephemeral port of `host`, and return the address."""
        try:
            self._listener = await listen(self._accept_connection, Address(host, 0))
        except ListenError as error:
            raise ReplayError(f"a simulated node cannot listen on {host}: {error}") from error
        return Address(host, self._listener.sockets[0].getsockname()[1])

    def close(self) -> None:
        if self._listener:
            self._listener.close()
        for task in self._tasks:
            task.cancel()

    def _accept_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        client = ClientInfo(Address("", 0), "", Role.NODE)
        connection = ServerConnection((reader, writer), client, self._verifier, self._handle, lambda *_: None)
        task = asyncio.ensure_future(connection.serve())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _handle(self, client: ClientInfo, request: Request) -> Response | None:
        method = request.signature.method
        if not client.application_id or method not in (Method.START_CONTAINERS, Method.STOP_CONTAINERS):
            return None
        operation = get_session_methods(CURRENT_ERA)[method]
        try:
            plaintext = operation.request_type.to_dict(request.body or b"", show_secrets=True)
            fields = to_session_form(operation.request_type, plaintext)
            launches = list(map(_parse_launch, fields.get("start_container_request", ())))
        except BodyError, KeyError:
            return None
        if not all(map(self._on_launch, launches)):
            return None
        for container_id in (stopped_ids := fields.get("container_id", [])):
            self._on_stop(str(container_id))
        succeeded_ids = [launch.container_id for launch in launches] + stopped_ids
        body = encode_body(operation.response_type, {"succeeded_requests": succeeded_ids})
        return Response(request.call_id, request.retry_count, "SUCCESS", body, 0)


def _parse_launch(start: Fields) -> AmLaunch:
    """Return the launch in a StartContainerRequestProto. Raise KeyError if it has no AM-RM token."""
    credentials = read_credentials(b64decode(start["container_launch_context"]["tokens"]))
    token = {each.kind: each for each in credentials}[AM_RM_TOKEN_KIND]
    fields = {
        "identifier": b64encode(token.identifier).decode(),
        "password": b64encode(token.password).decode(),
    }
    return AmLaunch(
        start["container_token"]["container"], start["container_token"].get("resource", {}), fields
    )
