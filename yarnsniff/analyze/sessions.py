"""Groups calls into sessions. A session is one application attempt, across all of its connections.

The attempt of a connection that was captured mid-stream may become known only later. Calls are therefore
counted in partial sessions first, which are merged by attempt at the end.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

from yarnsniff.analyze.call_attempts import find_attempt_id, is_accepted
from yarnsniff.analyze.event_reader import EventReader, EventSource, get_position
from yarnsniff.dissect import Call, CallOrNotice, Connection
from yarnsniff.dissect.application_filter import make_application_predicate
from yarnsniff.errors import YarnsniffError
from yarnsniff.yarn import ids
from yarnsniff.yarn.events import (
    Allocation,
    AmFinished,
    AmRegistered,
    ApplicationSubmitted,
    AttemptEvent,
    KillRequested,
)
from yarnsniff.yarn.protocols import KILL_METHODS, ExceptionName, Method, Role, get_role
from yarnsniff.yarn.state import ClusterState, Retention

_DEFAULT_RETENTION = Retention()
_CLIENT_METHODS = (Method.SUBMIT_APPLICATION, *KILL_METHODS)


@dataclass(slots=True)
class SessionCounters:
    rm_calls: int = 0
    node_calls: int = 0
    localizer_calls: int = 0
    failed_calls: int = 0
    selected_calls: int = 0  # accepted by the call filter
    accepted_calls: int = 0  # registrations and `allocate` calls that the ResourceManager accepted
    resyncs: int = 0  # calls that failed because the AM was not registered
    failovers: int = 0
    granted_containers: int = 0

    def merge(self, other: SessionCounters) -> None:
        for counter in fields(self):
            setattr(self, counter.name, getattr(self, counter.name) + getattr(other, counter.name))


@dataclass
class CapturedSession:
    """The summary of one session in a capture and, if requested, its calls."""

    # The attempt id or, for Avro, which has no attempts, the application id. None for an AM that was
    # captured mid-stream and never named a container.
    id: str | None = None
    dialect: str = ""
    user: str | None = None
    name: str | None = None
    queue: str | None = None
    address: str | None = None  # of the AM's connection to the ResourceManager
    start_time: float = math.inf
    end_time: float = 0.0
    counters: SessionCounters = field(default_factory=SessionCounters)
    registration_time: float | None = None
    final_status: str | None = None
    is_lossy: bool = False
    calls: list[Call] = field(default_factory=list, repr=False)
    connections: list[Connection] = field(default_factory=list, repr=False)  # of the AM to the RM

    @property
    def application(self) -> str | None:
        return self.id and ids.get_application_id(self.id)

    @property
    def label(self) -> str:
        return self.id or self.address or "?"

    @property
    def is_mid_session(self) -> bool:
        """True if the AM registered before the capture began."""
        return self.counters.rm_calls > self.counters.resyncs and self.registration_time is None

    def matches(self, selector: str) -> bool:
        """Return True if `selector` is this attempt's id or AM address, or selects its application."""
        selector = selector.strip()
        if ":" in selector:
            return selector == self.address
        if selector.startswith("appattempt_"):
            return self.id == ids.format_attempt_id(ids.parse_attempt_id(selector))
        is_selected = make_application_predicate(selector)
        return self.application is not None and is_selected(self.application)

    def to_dict(self) -> dict[str, Any]:
        """Return the record that `sessions --json` prints."""
        return {
            "attempt": None if self.id == self.application else self.id,
            "application": self.application,
            "user": self.user,
            "name": self.name,
            "queue": self.queue,
            "am_address": self.address,
            "dialect": self.dialect,
            "start_time": self.start_time,
            "duration": round(self.end_time - self.start_time, 6),
            "rm_calls": self.counters.rm_calls,
            "node_calls": self.counters.node_calls,
            "localizer_calls": self.counters.localizer_calls,
            "failed_calls": self.counters.failed_calls,
            "granted_containers": self.counters.granted_containers,
            "failovers": self.counters.failovers,
            "mid_session": self.is_mid_session,
            "final_status": self.final_status,
        }

    def merge(self, other: CapturedSession) -> None:
        """Add the partial session `other`, which must not start earlier than this one."""
        if self.counters.accepted_calls and other.counters.resyncs:
            self.counters.failovers += 1
        elif not self.counters.accepted_calls:
            self.registration_time = other.registration_time or self.registration_time
        for name in ("dialect", "user", "name", "queue", "address", "final_status"):
            setattr(self, name, getattr(self, name) or getattr(other, name))
        self.start_time = min(self.start_time, other.start_time)
        self.end_time = max(self.end_time, other.end_time)
        self.counters.merge(other.counters)
        self.is_lossy |= other.is_lossy
        self.calls += other.calls
        self.connections += other.connections


def find_sessions(
    calls: Iterable[Call],
    should_keep_calls: Callable[[CapturedSession], bool] | None = None,
    call_filter: Callable[[Call], bool] | None = None,
    retention: Retention = _DEFAULT_RETENTION,
    read_events: EventSource | None = None,
) -> list[CapturedSession]:
    """Return the sessions by start time; with `call_filter`, only those with a call that it accepts.

    `CapturedSession.calls` is filled only for the sessions that `should_keep_calls` accepts.
    """
    collector = _SessionCollector(
        should_keep_calls, call_filter, retention, read_events or EventReader().read_events
    )
    for call in calls:
        collector.add_call(call)
    return [session for session in collector.build_sessions() if session.counters.selected_calls]


def is_session_call(result: CallOrNotice) -> bool:
    """Return True if `find_sessions` uses `result`. Of a client's calls, it uses submissions and kills."""
    if type(result) is not Call or result.method is None:
        return False
    role = get_role(result.interface)
    if role is Role.CLIENT:
        return result.method in _CLIENT_METHODS and result.status == "SUCCESS"
    return role is not None


def select_session(sessions: list[CapturedSession], selector: str | None) -> CapturedSession:
    """Return the session that `selector` matches or, if it is None, the only session.

    Raises YarnsniffError unless there is exactly one.
    """
    if not sessions:
        raise YarnsniffError("the capture holds no AM or localizer session")
    matches = [session for session in sessions if selector is None or session.matches(selector)]
    if len(matches) == 1:
        return matches[0]
    labels = [session.label for session in matches or sessions]
    choices = ", ".join(labels[:3]) + (", ... (see `yarnsniff sessions`)" if labels[3:] else "")
    if matches:
        raise YarnsniffError(f"there are {len(matches)} sessions; choose one with --app: {choices}")
    raise YarnsniffError(f"no session matches {selector}; the capture has {choices}")


class _PartialSessionKey(NamedTuple):
    connection: Connection | None  # to the ResourceManager; None for an attempt's calls to NodeManagers
    attempt_id: str | None  # None for the first attempt on `connection`


class _SessionCollector:
    """Counts calls in partial sessions, and merges those by attempt."""

    def __init__(
        self,
        should_keep_calls: Callable[[CapturedSession], bool] | None,
        call_filter: Callable[[Call], bool] | None,
        retention: Retention,
        read_events: EventSource,
    ) -> None:
        self._should_keep_calls, self._call_filter = should_keep_calls, call_filter
        self._partial_sessions: dict[_PartialSessionKey, CapturedSession] = {}
        self._client_sessions: dict[str | None, CapturedSession] = {}  # submissions and kills, by application
        self._state, self._read_events = ClusterState(retention), read_events

    def add_call(self, call: Call) -> None:
        if not is_session_call(call):
            return
        role = get_role(call.interface)
        if role is Role.CLIENT:
            self._add_client_call(call)
            return
        if role is Role.RM:
            key = self._get_rm_key(call)
        elif attempt_id := find_attempt_id(call, self._read_events):
            key = _PartialSessionKey(None, attempt_id)
        else:
            return
        if (session := self._partial_sessions.get(key)) is None:
            session = self._partial_sessions[key] = CapturedSession(key.attempt_id)
            session.connections += [key.connection] if key.connection else []
        _count_call(session, call, role)
        if role is Role.RM:
            self._apply_rm_call(session, call)
        session.counters.selected_calls += self._call_filter is None or self._call_filter(call)
        if self._should_keep_calls and (session.id is None or self._should_keep_calls(session)):
            session.calls.append(call)

    def build_sessions(self) -> list[CapturedSession]:
        """Merge the partial sessions, and add each application's submission and kill."""
        sessions: dict[str, CapturedSession] = {}
        for key, partial in sorted(self._partial_sessions.items(), key=lambda item: item[1].start_time):
            if key.connection:
                partial.is_lossy |= key.connection.gap_count > 0
            # A connection with only failed calls and no known attempt is not a session.
            if partial.id or partial.counters.rm_calls > partial.counters.failed_calls:
                sessions.setdefault(partial.label, CapturedSession(partial.id)).merge(partial)
        for session in sessions.values():
            if client := self._client_sessions.get(session.application or "?"):
                session.user, session.name = session.user or client.user, client.name
                session.queue = session.queue or client.queue
                session.calls += client.calls
            session.calls.sort(key=lambda call: (call.time, call.packet_number))
        last_sessions = {session.application: session for session in sessions.values()}
        for application, session in last_sessions.items():
            if application and (client := self._client_sessions.get(application)):
                session.final_status = session.final_status or client.final_status
        return list(sessions.values())

    def _get_rm_key(self, call: Call) -> _PartialSessionKey:
        """Return the key of an AM's call. Before 2.1, one connection can carry several attempts."""
        first_key = _PartialSessionKey(call.connection, None)
        first_session = self._partial_sessions.get(first_key)
        if not (first_session and first_session.id) or call.connection.dialect == "9":
            return first_key
        key = _PartialSessionKey(call.connection, find_attempt_id(call, self._read_events))
        is_other_attempt = key.attempt_id != first_session.id and (
            key in self._partial_sessions or is_accepted(call, self._read_events)
        )
        return key if is_other_attempt else first_key

    def _apply_rm_call(self, session: CapturedSession, call: Call) -> None:
        """Update the id, registration, grants and final status of `session` from an AM's call."""
        session.address, session.id = call.client, call.attempt or session.id
        if not session.id and is_accepted(call, self._read_events):
            session.id = find_attempt_id(call, self._read_events)
        counters = session.counters
        if call.status != "SUCCESS":
            counters.resyncs += (call.exception or "").endswith(ExceptionName.AM_NOT_REGISTERED)
            return
        events = self._read_events(call)
        if call.attempt is None:
            events = [
                replace(event, attempt_key=session.label) if isinstance(event, AttemptEvent) else event
                for event in events
            ]
        for event in self._state.apply_events(events, get_position(call)):
            if isinstance(event, AmRegistered):
                session.registration_time = session.registration_time or call.time
                session.queue = event.queue or None
            elif isinstance(event, AmFinished):
                session.final_status = event.final_status
            elif isinstance(event, Allocation):
                allocation = self._state.get_attempt(session.label).last_allocation
                counters.granted_containers += len(allocation.grants) if allocation else 0
            counters.accepted_calls += isinstance(event, AmRegistered | Allocation)

    def _add_client_call(self, call: Call) -> None:
        """Record a successful submission or kill."""
        client = self._client_sessions.setdefault(call.application, CapturedSession())
        for event in self._read_events(call):
            if isinstance(event, ApplicationSubmitted):
                client.user, client.name, client.queue = call.user, event.name or None, event.queue or None
            elif isinstance(event, KillRequested):
                client.final_status = "KILLED"
        if self._should_keep_calls:
            client.calls.append(call)


def _count_call(session: CapturedSession, call: Call, role: Role | None) -> None:
    session.dialect, session.user = call.connection.dialect, session.user or _get_owner(call, role)
    session.start_time = min(session.start_time, call.time)
    session.end_time = max(session.end_time, call.time + (call.latency or 0))
    session.is_lossy |= call.missed
    counters = session.counters
    counters.rm_calls += role is Role.RM
    counters.node_calls += role is Role.NODE
    counters.localizer_calls += role is Role.LOCALIZER
    counters.failed_calls += call.status != "SUCCESS" and not call.missed


def _get_owner(call: Call, role: Role | None) -> str | None:
    """Return the owner of the call's application or, for a call to a NodeManager, the call's user."""
    owner = call.operation.context.application_owners.get(call.application)
    return owner or (None if role is Role.RM else call.user)
