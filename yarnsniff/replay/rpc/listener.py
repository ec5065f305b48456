"""Opens a listening socket, and reports the operating system's error if that fails."""

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable

from yarnsniff.errors import YarnsniffError
from yarnsniff.replay.target import Address

type ConnectionHandler = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None] | None]


class ListenError(YarnsniffError):
    """The socket could not be opened. The message is only the cause; the caller adds the context."""


async def listen(handler: ConnectionHandler, address: Address) -> asyncio.Server:
    """Listen on one socket at `address`, and call `handler` for each connection."""
    try:
        candidates = await asyncio.get_running_loop().getaddrinfo(*address, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ListenError("the host name does not resolve") from error
    # Bind one address only, IPv4 first: with port 0, each address of the name would get a different port.
    family, *_, socket_address = min(candidates, key=lambda candidate: candidate[0])
    try:
        server_socket = socket.create_server(socket_address, family=family)  # asyncio hides some bind errors
    except OSError as error:
        raise ListenError(os.strerror(error.errno or 0).lower()) from error
    return await asyncio.start_server(handler, sock=server_socket)
