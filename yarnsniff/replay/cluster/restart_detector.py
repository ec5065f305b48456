"""Finds the restarts and failovers of the ResourceManager in its capture."""

from collections.abc import Sequence

from yarnsniff.dissect import Call
from yarnsniff.yarn.events import Event, NodeActionReceived
from yarnsniff.yarn.protocols import Method

_STANDBY_TRANSITION = "transitionToStandby"


class RestartDetector:
    """`restart_times` has the last time at which each replaced ResourceManager served a node."""

    def __init__(self) -> None:
        self.restart_times: list[float] = []
        self._rm_identifier: int | None = None  # the RM's start time in ms
        self._first_epoch_time: float | None = None  # these three describe the calls that served a node
        self._last_time = 0.0
        self._last_server: str | None = None
        self._is_recovering = False  # no heartbeat has been accepted since the last restart

    def add_call(self, call: Call, at: float, call_events: Sequence[Event]) -> None:
        """Add `call`, which was `at` seconds after the start of the recording."""
        if call.status != "SUCCESS":
            return
        if call.method == _STANDBY_TRANSITION:
            if self._last_server and call.server.rpartition(":")[0] == self._last_server.rpartition(":")[0]:
                self._add_restart()
        elif any(type(event) is NodeActionReceived for event in call_events):
            if call.server != self._last_server and call.method == Method.NODE_HEARTBEAT:
                self._add_restart()  # a new RM knows no node
        elif call.method == Method.NODE_HEARTBEAT:
            self._is_recovering = False
            self._add_served_call(call, at)
        elif call.method == Method.REGISTER_NODE:
            identifier = (call.response or {}).get("rm_identifier", 0)
            if self._is_new_rm(identifier):
                self._add_restart()
            self._rm_identifier = identifier
            self._add_served_call(call, at)

    def _add_served_call(self, call: Call, at: float) -> None:
        self._first_epoch_time = self._first_epoch_time or call.time
        self._last_time, self._last_server = at, call.server

    def _is_new_rm(self, identifier: int) -> bool:
        if self._rm_identifier is not None:
            return identifier != self._rm_identifier
        return self._first_epoch_time is not None and identifier / 1000 > self._first_epoch_time

    def _add_restart(self) -> None:
        if not self._is_recovering:
            self.restart_times.append(self._last_time)
        self._is_recovering = True
