"""Simulates a localizer's requests to a replay's download stub.

A replay sends the heartbeats for a download only after the node's localizer has requested it from the stub.
"""

import asyncio
import ipaddress
import re
from collections.abc import Iterable
from contextlib import suppress

from yarnsniff.yarn.protocols import Fields

_STUB_PATH_PATTERN = re.compile(r"/yarnsniff-[0-9a-f]+/[0-9]+/")
_REQUEST_TIMEOUT = 10.0


async def simulate_downloads(resources: Iterable[Fields], client_host: str) -> None:
    """Request each resource that is a stub URL on `client_host`, if that is a loopback address.

    The server opens no other connection.
    """
    if not ipaddress.ip_address(client_host).is_loopback:
        return
    for url in [resource.get("resource", {}) for resource in resources]:
        path = _STUB_PATH_PATTERN.match(url.get("file", ""))
        if path and url.get("host", "").strip("[]") == client_host and 0 < url.get("port", 0) <= 0xFFFF:
            with suppress(OSError, TimeoutError):
                await asyncio.wait_for(_send_request(client_host, url["port"], path[0]), _REQUEST_TIMEOUT)


async def _send_request(host: str, port: int, path: str) -> None:
    reader, writer = await asyncio.open_connection(host, port)
    try:
        writer.write(f"GET {path}?op=OPEN HTTP/1.0\r\n\r\n".encode())
        await reader.read(1)
    finally:
        writer.close()
