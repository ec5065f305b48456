"""The listening sockets: two for the ResourceManager, one for each node, and one for all localizers."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import NamedTuple

from yarnsniff.errors import YarnsniffError
from yarnsniff.replay.planning.planner import Plan
from yarnsniff.replay.rpc.listener import ListenError, listen
from yarnsniff.replay.server.connection import ClientInfo, ServerConnection
from yarnsniff.replay.server.dispatcher import PORT_NAMES, Dispatcher
from yarnsniff.replay.server.exchange import ExchangeCallback
from yarnsniff.replay.server.recording_index import RecordingIndex
from yarnsniff.replay.server.response_encoder import ResponseEncoder
from yarnsniff.replay.server.secret_manager import SecretManager, encode_credentials
from yarnsniff.replay.target import Address, ResourceManagerEndpoint, Target
from yarnsniff.wire import v9
from yarnsniff.yarn.protocols import Role

LOOPBACK = "127.0.0.1"
_MAX_NODE_SOCKET_COUNT = 200  # further nodes share these sockets


class ServerPorts(NamedTuple):
    """0 selects an ephemeral port. Nodes always listen on ephemeral ports."""

    client: int = 0
    scheduler: int = 0
    localizer: int = 0


_EPHEMERAL_PORTS = ServerPorts()


class Server:
    """Serves the recording of `plan` at the plan's speed, inside `async with`.

    `report` is called with an `Exchange` for each call and each rejected connection.
    """

    def __init__(
        self,
        plan: Plan,
        host: str = LOOPBACK,
        ports: ServerPorts = _EPHEMERAL_PORTS,
        report: ExchangeCallback | None = None,
    ) -> None:
        if (plan.session.dialect, plan.session.era) != (v9.Version9.name, v9.ERA):
            raise YarnsniffError(
                f"the session uses RPC version {plan.session.dialect}; serve supports only 9"
            )
        self.host, self.ports = host, ports
        self._recording, self._secret_manager = RecordingIndex(plan), SecretManager()
        self._dispatcher = Dispatcher(self._recording, self._create_encoder, report or (lambda _: None))
        self._node_ports: dict[Address, int] = {}
        self._listeners: list[asyncio.Server] = []
        self._connections: dict[asyncio.Task[None], asyncio.StreamWriter] = {}
        self.attempt = self._dispatcher.client_service.first_application.attempt_id  # of `credentials()`

    @property
    def target(self) -> Target:
        client, scheduler = (Address(self.host, port) for port in self.ports[:2])
        return Target((ResourceManagerEndpoint(client, scheduler),), self.ports.localizer)

    @property
    def nodes(self) -> dict[Address, Address]:
        """The listening address of each recorded node."""
        return {node: Address(self.host, port) for node, port in self._node_ports.items()}

    def credentials(self) -> bytes:
        """Return a Hadoop Credentials file that contains the AM-RM token of `attempt`."""
        return encode_credentials(self._create_encoder(self.attempt, self.host).create_am_token())

    async def __aenter__(self) -> Server:
        try:
            await self._start_listeners()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        for listener in self._listeners:
            listener.close()
        for task, writer in self._connections.items():
            writer.transport.abort()
            task.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    async def _start_listeners(self) -> None:
        self.ports = ServerPorts(
            await self._start_listener(self.ports.client, Role.CLIENT),
            await self._start_listener(self.ports.scheduler, Role.RM),
            await self._start_listener(self.ports.localizer, Role.LOCALIZER),
        )
        nodes = self._recording.nodes
        ports = [await self._start_listener(0, Role.NODE) for _ in nodes[:_MAX_NODE_SOCKET_COUNT]]
        self._node_ports = {node: ports[index % len(ports)] for index, node in enumerate(nodes)}
        if self.host in ("0.0.0.0", "::"):
            self.host = socket.gethostname()

    async def _start_listener(self, port: int, role: Role) -> int:
        """Listen on `port` for the protocol of `role`, and return the bound port."""
        address = Address(self.host, port)
        try:
            listener = await listen(partial(self._accept_connection, role), address)
        except ListenError as error:
            raise YarnsniffError(
                f"cannot listen on {address} as the {PORT_NAMES[role]} port: {error}; see --listen"
            ) from error
        self._listeners.append(listener)
        self.host, port = listener.sockets[0].getsockname()[:2]  # later listeners use the resolved address
        return int(port)

    def _accept_connection(
        self, role: Role, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        remote, local = writer.get_extra_info("peername"), writer.get_extra_info("sockname")
        if not (remote and local and self._listeners[0].is_serving()):
            writer.close()
            return
        connection = ServerConnection(
            (reader, writer),
            ClientInfo(Address(*remote[:2]), local[0], role),
            self._secret_manager,
            self._dispatcher.handle_request,
            self._dispatcher.on_connection_error,
        )
        task = asyncio.ensure_future(connection.serve())
        self._connections[task] = writer
        task.add_done_callback(self._connections.pop)

    def _create_encoder(self, attempt_id: str, host: str) -> ResponseEncoder:
        """Return the encoder for a client of `attempt_id` that reaches this server at `host`."""

        def map_node(recorded_node: Address) -> Address:
            default_port = self._node_ports[self._recording.nodes[0]]
            return Address(host, self._node_ports.get(recorded_node, default_port))

        scheduler = Address(host, self.ports.scheduler)
        return ResponseEncoder(self._recording, self._secret_manager, attempt_id, scheduler, map_node)


@asynccontextmanager
async def recorded_target(plan: Plan, report: ExchangeCallback | None = None) -> AsyncIterator[Target]:
    """Serve the recording of `plan` in this process on ephemeral loopback ports, and yield its target."""
    async with Server(plan, report=report) as server:
        yield server.target
