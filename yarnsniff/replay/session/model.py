"""The immutable model of a recorded session. Any subset of a session's steps is also a session."""

from collections.abc import Sequence
from dataclasses import field, replace
from functools import cache
from typing import NamedTuple

from yarnsniff.immutable import immutable
from yarnsniff.schema import BodyType, load_era
from yarnsniff.yarn import ids
from yarnsniff.yarn.decoding import CallFields, decode_events
from yarnsniff.yarn.decoding.legacy import CURRENT_ERA, normalize_request, normalize_response
from yarnsniff.yarn.events import Event
from yarnsniff.yarn.protocols import Fields, Method, Role, Status, get_role

# The fields of ApplicationSubmissionContextProto that `Session.settings` can have.
SUBMISSION_SETTINGS = (
    "keep_containers_across_application_attempts",
    "priority",
    "application_timeouts",
    "node_label_expression",
    "applicationTags",
    "application_scheduling_properties",
    "am_container_resource_request",
    "unmanaged_am",
)
AM_REQUEST_FIELDS = ("capability", "node_label_expression")  # retained in `am_container_resource_request`


@immutable
class Answer:
    """The result of one call, in the recording or on a target: its status, and its response or error."""

    status: Status
    response: Fields = field(default_factory=dict)
    exception: str | None = None
    error: str | None = None
    latency: float | None = None

    @property
    def ok(self) -> bool:
        return self.status == "SUCCESS"

    def normalize(self, era: str, method: str) -> Answer:
        """Return this result of `method` with the field names of RPC version 9."""
        return replace(self, response=normalize_response(era, method, self.response)) if self.ok else self

    def has_exception(self, name: str) -> bool:
        """Return True if the exception's class name ends with `name`."""
        return (self.exception or "").endswith(name)


@immutable
class Step:
    """One recorded call."""

    at: float  # seconds since the start of the session
    method: str
    request: Fields  # in the session form that `bodies` defines
    answer: Answer | None = None  # None if it was not recorded; the call is then sent but not compared
    server: str | None = None  # the recorded address, to which a replay never connects
    connection: int | None = None  # steps with the same number shared a connection
    garbled: bool = False  # the request was not valid protobuf
    line: int = field(default=0, compare=False)  # in the session file; `extract` assigns it in advance
    note: str | None = None  # the user's free text

    @property
    def ok(self) -> bool:
        return self.answer is not None and self.answer.ok

    @property
    def may_have_succeeded(self) -> bool:
        """True if the call succeeded, or its result was not recorded."""
        return self.answer is None or self.answer.ok

    @property
    def response(self) -> Fields:
        return self.answer.response if self.answer else {}

    def normalize(self, era: str) -> Step:
        """Return this call with the field names of RPC version 9."""
        if era == CURRENT_ERA:
            return self
        answer = self.answer and self.answer.normalize(era, self.method)
        return replace(self, request=normalize_request(era, self.method, self.request), answer=answer)

    def decode_events(self) -> list[Event]:
        """Return the events of this call, which must be normalized."""
        status = self.answer.status if self.answer else None
        call = CallFields(
            self.method, self.request, self.response if self.ok else {}, status, server=self.server
        )
        return list(decode_events(call, CURRENT_ERA))


@immutable
class Session:
    """The calls of one application attempt."""

    steps: Sequence[Step]
    attempt: str | None = None
    dialect: str = "9"
    era: str = "v9"
    user: str | None = None
    queue: str | None = None
    name: str | None = None
    recorded: str | None = None  # the start time, in ISO 8601
    lossy: bool = False  # some of its calls are missing from the capture
    settings: Fields = field(default_factory=dict)  # the submission's fields that affect the responses
    note: str | None = None  # the user's free text
    observations: Fields = field(default_factory=dict)  # daemon exits, and the application's final report

    @property
    def application(self) -> str | None:
        return self.attempt and ids.get_application_id(self.attempt)

    def get_role(self, step: Step) -> Role:
        """Return the role of the protocol that declares `step.method`."""
        return get_session_methods(self.era)[step.method].role


class SessionMethod(NamedTuple):
    """The protocol and body types of one RPC method."""

    role: Role
    protocol: str
    request_type: BodyType
    response_type: BodyType


@cache
def get_session_methods(era: str) -> dict[str, SessionMethod]:
    """Return the methods of the AM, localizer and client protocols in `era`, by name.

    If a client method has the name of another protocol's method, the latter takes precedence.
    """
    schema, methods = load_era(era), {}
    for protocol in schema.get_protocols():
        if role := get_role(protocol):
            for name in schema.get_service(protocol).methods_by_name:
                method = schema.get_method(protocol, name)
                assert method
                if role != "client" or name not in methods:
                    methods[name] = SessionMethod(role, protocol, method.request_type, method.response_type)
    return methods


def get_settings_type(era: str) -> BodyType:
    """Return the type of `Session.settings` in `era`."""
    request = get_session_methods(era)[Method.SUBMIT_APPLICATION].request_type.descriptor
    context = request.fields_by_name["application_submission_context"].message_type
    assert context
    return BodyType(context)


def is_session_method(era: str, method: str) -> bool:
    """Return True if a session in `era` can contain `method`.

    The only client method is the kill, which records when the application was ended externally.
    """
    operation = get_session_methods(era).get(method)
    return operation is not None and (operation.role != "client" or method == Method.KILL_APPLICATION)
