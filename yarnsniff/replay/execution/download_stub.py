"""A WebHDFS server for the resources of stub containers. It blocks each download until that is released.

A NodeManager always starts its own localizer for a container. While that localizer is blocked on this server,
the replay can send localizer heartbeats instead of it. The AM container of `am_token_transfer` connects to
the same socket.
"""

import asyncio
import json
import re
import secrets
import uuid
from collections import defaultdict
from contextlib import suppress
from time import monotonic
from typing import NamedTuple

from yarnsniff.replay.errors import ReplayError
from yarnsniff.replay.execution.placeholder_files import get_placeholder_content
from yarnsniff.replay.rpc.listener import ListenError, listen
from yarnsniff.replay.target import Address

_KEEPALIVE_INTERVAL = 10.0  # seconds; a localizer's read times out after 60
# With Kerberos, a localizer first requests a delegation token from the file system. This token is empty.
_DELEGATION_TOKEN = b'{"Token": {"urlString": "AAAAAA"}}'


class StubFile(NamedTuple):
    """The attributes of a file or directory that a localizer checks."""

    name: str
    modification_time: int = 0  # milliseconds since the epoch
    permission: str = "755"
    type: str = "FILE"


_DIRECTORY = StubFile("", type="DIRECTORY")


class DownloadStub:
    """The server of one run. A resource's path is `directory`/NUMBER/NAME."""

    def __init__(self) -> None:
        self.directory = f"/yarnsniff-{uuid.uuid4().hex[:12]}"  # unique per run, because nodes cache by URL
        self.address = Address("", 0)  # set by `start`
        self.files: dict[int, StubFile] = {}  # by resource number
        self.requested_resources: set[int] = set()  # the numbers that a localizer has requested
        self.download_times: dict[int, float] = {}  # of each number's last download, on the monotonic clock
        self.password = secrets.token_hex(16)  # the prefix of the line that the AM container sends
        self.token_payload: str | None = None  # the remainder of that line
        self._release_events: dict[int, asyncio.Event] = defaultdict(asyncio.Event)
        self._token_connection: asyncio.StreamWriter | None = None
        self._server: asyncio.Server | None = None
        self._tasks_by_connection: dict[asyncio.StreamWriter, asyncio.Task[None] | None] = {}

    async def start(self, address: Address) -> None:
        """Listen on `address`. Port 0 selects a free port."""
        try:
            self._server = await listen(self._handle_connection, address)
        except ListenError as error:
            raise ReplayError(
                f"cannot listen on {address} for the download stub: {error}; "
                "--hold-address must be an address of this machine that the nodes can reach"
            ) from error
        self.address = Address(*self._server.sockets[0].getsockname()[:2])

    def parse_resource_number(self, text: str) -> int | None:
        """Return the resource number in `text`, a path or request line, or None if it has no stub path."""
        match = re.search(rf"{self.directory}/(\d+)/", text)
        return int(match[1]) if match else None

    def release_download(self, number: int) -> None:
        """Complete the blocked and the future downloads of resource `number`."""
        self._release_events[number].set()

    def is_released(self, number: int) -> bool:
        return self._release_events[number].is_set()

    def close_token_connection(self) -> None:
        """Close the connection of the AM container, which makes it exit."""
        if self._token_connection:
            self._token_connection.close()

    async def close(self) -> None:
        """Stop listening, and abort all connections."""
        if self._server:
            self._server.close()
        for writer in self._tasks_by_connection:
            writer.transport.abort()
        if tasks := [task for task in self._tasks_by_connection.values() if task]:
            await asyncio.wait(tasks)

    async def _handle_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._tasks_by_connection[writer] = asyncio.current_task()
        with suppress(OSError, ValueError):
            line = (await reader.readline()).decode("latin-1")
            if " HTTP/" in line:  # any method: with Kerberos, a client begins with OPTIONS
                await self._handle_request(line, reader, writer)
            elif line.startswith(self.password) and self._token_connection is None:
                self._token_connection, self.token_payload = writer, line.removeprefix(self.password)
                await _keep_alive(reader, writer)
        writer.close()
        del self._tasks_by_connection[writer]

    async def _handle_request(
        self, line: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        """Respond to the HTTP request `line`. Every path that is not a resource's is a directory."""
        while (await reader.readline()).strip():  # closing with unread headers would send a reset
            pass
        writer.write(b"HTTP/1.1 200 OK\r\nX-Hold: ")
        number, content_type = self.parse_resource_number(line), "application/json"
        if number is None or number not in self.files:
            body = _DELEGATION_TOKEN if "DELEGATIONTOKEN" in line else _format_file_status(_DIRECTORY)
        else:
            self.requested_resources.add(number)
            await self._wait_for_release(number, reader, writer)
            if not self.is_released(number):
                return
            if "op=OPEN" in line:
                self.download_times[number] = monotonic()
                body = get_placeholder_content(self.files[number].name)
                content_type = "application/octet-stream"
            else:
                body = _format_file_status(self.files[number])
        headers = (
            f"\r\nContent-Type: {content_type}\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n"
        )
        writer.write(headers.encode() + body)

    async def _wait_for_release(
        self, number: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        """Keep the connection alive until resource `number` is released or the peer closes it."""
        waits = (self._release_events[number].wait(), _keep_alive(reader, writer))
        _, pending_tasks = await asyncio.wait(
            map(asyncio.ensure_future, waits), return_when=asyncio.FIRST_COMPLETED
        )
        for task in pending_tasks:
            task.cancel()


def _format_file_status(file: StubFile) -> bytes:
    """Return the response to GETFILESTATUS."""
    status = {
        **dict.fromkeys(("owner", "group"), "yarnsniff"),
        **dict.fromkeys(("accessTime", "blockSize", "replication"), 1),
        "pathSuffix": "",
        "type": file.type,
        "permission": file.permission,
        "modificationTime": file.modification_time,
        "length": len(get_placeholder_content(file.name)),
    }
    return json.dumps({"FileStatus": status}).encode()


async def _keep_alive(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Until the peer closes, periodically send one more byte of the current line."""
    with suppress(OSError):
        while not reader.at_eof():
            try:
                await asyncio.wait_for(reader.read(4096), _KEEPALIVE_INTERVAL)
            except TimeoutError:
                writer.write(b".")
