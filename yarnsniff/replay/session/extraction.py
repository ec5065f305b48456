"""Builds sessions from the calls in a capture."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime

from yarnsniff.analyze.event_reader import EventSource
from yarnsniff.analyze.sessions import CapturedSession, find_sessions, select_session
from yarnsniff.dissect import Call, CallOrNotice, Connection
from yarnsniff.dissect.call import CAPTURE_ENDED
from yarnsniff.errors import YarnsniffError
from yarnsniff.replay.session.capture_observations import ObservationCollector
from yarnsniff.replay.session.model import (
    AM_REQUEST_FIELDS,
    SUBMISSION_SETTINGS,
    Answer,
    Session,
    Step,
    get_session_methods,
    is_session_method,
)
from yarnsniff.replay.session.proxy_calls import remove_forwarded_calls
from yarnsniff.replay.session.scrubber import BodyConverter, SecretScrubber, convert_plain_body, scrub_session
from yarnsniff.schema import ERAS, BodyError
from yarnsniff.yarn.protocols import Fields, Method


class UnsupportedDialectError(YarnsniffError):
    """The session's RPC dialect can be decoded but not replayed."""


class EmptySessionError(YarnsniffError):
    """The capture has no complete request of the session."""


def extract(
    calls: Iterable[CallOrNotice] | Session,
    app: str | None = None,
    keep_commands: bool = False,
    *,
    read_events: EventSource | None = None,
) -> Session:
    """Return the session that `app` selects, or the only one, without secrets.

    `calls` may be a loaded session. `keep_commands` keeps commands and environments unmasked.
    """
    if isinstance(calls, Session):
        return scrub_session(require_match(calls, app), keep_commands)
    collector = ObservationCollector()
    attempts = find_sessions(
        collector.collect(calls),
        should_keep_calls=lambda attempt: app is None or ":" in app or attempt.matches(app),
        read_events=read_events,
    )
    return build_session(select_session(attempts, app), keep_commands, collector)


def extract_all(calls: Iterable[CallOrNotice], keep_commands: bool = False) -> list[Session]:
    """Return every session of which at least one request was captured in full."""
    sessions, collector = [], ObservationCollector()
    for attempt in find_sessions(collector.collect(calls), should_keep_calls=lambda _: True):
        with suppress(EmptySessionError):
            sessions.append(build_session(attempt, keep_commands, collector))
    return sessions


def require_match(session: Session, app: str | None) -> Session:
    """Return `session`. Raise YarnsniffError if `app` is given and does not select it."""
    if app and not CapturedSession(session.attempt).matches(app):
        raise YarnsniffError(f"no session matches {app}; the file has {session.attempt or 'no attempt id'}")
    return session


def build_session(
    attempt: CapturedSession,
    keep_commands: bool = False,
    collector: ObservationCollector | None = None,
    convert_body: BodyConverter = convert_plain_body,
) -> Session:
    """Convert the calls of `attempt` to a session without secrets.

    Raise UnsupportedDialectError if they are not protobuf, and EmptySessionError if no request is complete.
    """
    era = next(
        call.operation.era
        for call in reversed(attempt.calls)
        if call.method not in (Method.SUBMIT_APPLICATION, Method.KILL_APPLICATION)
    )
    if era not in ERAS:
        raise UnsupportedDialectError(
            f"{attempt.label} is a session of RPC version {attempt.dialect} ({era.capitalize()}), "
            "but session files and replay need the protobuf of version 5, 7, 8 or 9"
        )
    scrubber = SecretScrubber(attempt.calls[0].operation.context.secrets, keep_commands, convert_body)
    builder = _StepBuilder(era, attempt.start_time, scrubber)
    complete_calls = [
        call
        for call in attempt.calls
        if call.method in get_session_methods(era) and call.request_body is not None
    ]
    for call in complete_calls:
        builder.add_call(call)
    if not builder.steps:
        raise EmptySessionError(
            f"{attempt.label}: none of its requests was captured in full; "
            "capture both directions, with no snap length (tcpdump -s 0)"
        )
    session = Session(
        steps=tuple(builder.steps),
        attempt=attempt.id,
        dialect=attempt.dialect,
        era=era,
        user=attempt.user,
        queue=scrubber.scrub_text(attempt.queue),
        name=scrubber.scrub_text(attempt.name),
        recorded=datetime.fromtimestamp(attempt.start_time, UTC).isoformat(timespec="milliseconds"),
        lossy=attempt.is_lossy or len(complete_calls) < len(attempt.calls),
        settings=builder.settings,
        observations=collector.build_observations(attempt, era) if collector else {},
    )
    steps = enumerate(remove_forwarded_calls(session).steps, start=2)  # the header is line 1
    return replace(session, steps=tuple(replace(step, line=line) for line, step in steps))


def _select_settings(context: Fields) -> Fields:
    """Return the settings in the submission `context`, with one request for a managed AM's container.

    `unmanaged_am` matters only to an application that keeps its containers.
    """
    settings = {name: context[name] for name in SUBMISSION_SETTINGS if context.get(name)}
    request = settings.pop("am_container_resource_request", [{"capability": context.get("resource")}])[-1]
    if request.get("capability") and not context.get("unmanaged_am"):
        settings["am_container_resource_request"] = [
            {name: request[name] for name in AM_REQUEST_FIELDS if name in request}
        ]
    if "keep_containers_across_application_attempts" not in settings:
        settings.pop("unmanaged_am", None)
    return settings


class _StepBuilder:
    """Converts the calls of one attempt to steps, and collects the settings of its submission."""

    def __init__(self, era: str, start_time: float, scrubber: SecretScrubber) -> None:
        self._era, self._start_time, self._scrubber = era, start_time, scrubber
        self._operations = get_session_methods(era)
        self._connection_numbers: dict[Connection, int] = {}
        self._has_kill = False
        self.steps: list[Step] = []
        self.settings: Fields = {}

    def add_call(self, call: Call) -> None:
        """Append a step for `call`, whose request was captured, if a session can contain its method."""
        assert call.method and call.request_body is not None
        if call.method == Method.SUBMIT_APPLICATION:
            self._read_settings(call.request_body)
        if not is_session_method(self._era, call.method):
            return
        if call.method == Method.KILL_APPLICATION:
            if self._has_kill:
                return  # clients repeat it until the application has ended
            self._has_kill = True
        try:
            request = self._scrubber.mask_body(self._operations[call.method].request_type, call.request_body)
        except BodyError:
            request = None
        step = Step(
            at=round(max(call.time - self._start_time, 0.0), 6),
            method=call.method,
            request=request or {},
            answer=self._build_answer(call),
            server=call.server,
            connection=self._connection_numbers.setdefault(
                call.connection, len(self._connection_numbers) + 1
            ),
            garbled=request is None,
        )
        self.steps.append(step)

    def _read_settings(self, submission: bytes) -> None:
        with suppress(BodyError):
            request_type = self._operations[Method.SUBMIT_APPLICATION].request_type
            context = self._scrubber.mask_body(request_type, submission).get(
                "application_submission_context", {}
            )
            self.settings = _select_settings(context)

    def _build_answer(self, call: Call) -> Answer | None:
        """Return the result of `call`, or None if its response was not captured or cannot be decoded."""
        assert call.method
        if call.missed or call.problem == CAPTURE_ENDED:
            return None
        if call.status != "SUCCESS":
            error = self._scrubber.scrub_text(call.rpc_response.error if call.rpc_response else None)
            return Answer(call.status, {}, call.exception, error, call.latency)
        with suppress(BodyError):
            if call.response_body is not None:
                response_type = self._operations[call.method].response_type
                response = self._scrubber.mask_body(response_type, call.response_body)
                return Answer("SUCCESS", response, latency=call.latency)
        return None
