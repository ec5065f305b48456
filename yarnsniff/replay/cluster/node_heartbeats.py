"""Sends the heartbeats of simulated nodes, and counts those that are late.

It uses callbacks and shared timers, which take half the CPU time of a task and two timers for each node.
"""

import asyncio
import math
from collections.abc import Callable
from time import monotonic

from yarnsniff.replay.cluster.model import TRACKER_PROTOCOL, get_cluster_methods
from yarnsniff.replay.cluster.outcome import LATE_THRESHOLD
from yarnsniff.replay.rpc.client import RpcClient
from yarnsniff.wire.events import Response
from yarnsniff.yarn.protocols import Method

_TICK_LENGTH = 0.01  # seconds
_PENDING_TIMEOUT = 2.0  # seconds that another call of the node waits for the response to a heartbeat
_METHOD = Method.NODE_HEARTBEAT.value


class HeartbeatClock:
    """The timers and the counters of all nodes."""

    def __init__(self) -> None:
        self._callbacks_by_tick: dict[int, list[Callable[[int], None]]] = {}
        self.due_count = self.late_count = 0

    def schedule_callback(self, due_time: float, callback: Callable[[int], None]) -> int:
        """Return the first tick from `due_time` on, at which `callback` is called with that tick."""
        tick = math.ceil(due_time / _TICK_LENGTH)
        if tick not in self._callbacks_by_tick:
            self._callbacks_by_tick[tick] = []
            asyncio.get_running_loop().call_later(tick * _TICK_LENGTH - monotonic(), self._run_tick, tick)
        self._callbacks_by_tick[tick].append(callback)
        return tick

    def _run_tick(self, tick: int) -> None:
        for callback in self._callbacks_by_tick.pop(tick):
            callback(tick)

    def count_heartbeat(self, due_time: float, send_time: float, interval: float) -> float:
        """Count a heartbeat, and return the due time of the first one after `send_time`.

        Those that became due before `send_time` are omitted, and count as late.
        """
        delay = max(send_time - due_time, 0.0)
        omitted_count = int(delay / interval)
        self.due_count += 1 + omitted_count
        self.late_count += (delay > LATE_THRESHOLD) + omitted_count
        return due_time + (1 + omitted_count) * interval


class HeartbeatSender:
    """Sends one node's heartbeats, one at a time. `on_response` receives the body of each successful one."""

    def __init__(
        self,
        client: RpcClient,
        clock: HeartbeatClock,
        encode_request: Callable[[], bytes],
        on_response: Callable[[bytes], None],
    ) -> None:
        self._client, self._clock = client, clock
        self._encode_request, self._on_response = encode_request, on_response
        self._is_running = False
        self._due_time = self._interval = 0.0
        self._tick: int | None = None  # of the next heartbeat, if that is scheduled
        self._idle = asyncio.Event()  # set unless a heartbeat awaits its response
        self._idle.set()
        self._reconnection: asyncio.Task[None] | None = None

    def start(self, delay: float, interval: float) -> None:
        """Send the first heartbeat after `delay` seconds, or after the response to a pending one."""
        self._is_running, self._due_time, self._interval = True, monotonic() + delay, interval
        if self._idle.is_set():
            self._tick = self._clock.schedule_callback(self._due_time, self._on_tick)

    def stop(self) -> None:
        self._is_running, self._tick = False, None

    def close(self) -> None:
        self.stop()
        if self._reconnection:
            self._reconnection.cancel()

    async def wait_until_idle(self) -> None:
        """Wait for the response to a pending heartbeat. After a timeout, close its connection."""
        try:
            async with asyncio.timeout(_PENDING_TIMEOUT):
                await self._idle.wait()
        except TimeoutError:
            self._client.close()

    async def send_now(self) -> None:
        """Send the next heartbeat at once, and wait for its response. Do nothing if it is stopped."""
        await self.wait_until_idle()
        if self._is_running and self._idle.is_set():
            self._due_time = monotonic()
            self._send_heartbeat()
        await self.wait_until_idle()

    def _on_tick(self, tick: int) -> None:
        if tick == self._tick:
            self._send_heartbeat()

    def _send_heartbeat(self) -> None:
        self._tick, connection = None, self._client.connection
        self._idle.clear()
        if connection is None or connection.close_error:
            self._reconnection = asyncio.ensure_future(self._send_on_new_connection())
            return
        connection.start_call(TRACKER_PROTOCOL, _METHOD, self._encode_request(), self._on_completion)
        self._due_time = self._clock.count_heartbeat(self._due_time, monotonic(), self._interval)

    async def _send_on_new_connection(self) -> None:
        reply = await self._client.call(_METHOD, get_cluster_methods()[_METHOD], self._encode_request())
        self._due_time = self._clock.count_heartbeat(self._due_time, reply.send_time, self._interval)
        self._complete_heartbeat(reply.body if reply.answer.ok else None)

    def _on_completion(self, response: Response | None) -> None:
        self._complete_heartbeat(response.body if response and response.status == "SUCCESS" else None)

    def _complete_heartbeat(self, body: bytes | None) -> None:
        self._idle.set()
        if body is not None:
            self._on_response(body)
        if self._is_running:
            self._tick = self._clock.schedule_callback(self._due_time, self._on_tick)
