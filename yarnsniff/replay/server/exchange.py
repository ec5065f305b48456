"""A client's decoded request, the response that matches it, and the record that reports both."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from yarnsniff.replay.planning.planned_calls import PlannedCall
from yarnsniff.replay.session.model import Answer
from yarnsniff.yarn.protocols import Fields, Role, Status

_DEFAULT_EXCEPTION = "YarnException"
_DEFAULT_PACKAGE = "org.apache.hadoop.yarn.exceptions"
_EXCEPTION_PACKAGES = {
    f"{prefix}Exception": package
    for package, prefixes in {
        "java.lang": ("NullPointer", "IllegalArgument", "IllegalState", "Runtime", "ClassCast"),
        "java.io": ("IO", "EOF"),
        "org.apache.hadoop.ipc": ("Standby", "Retriable", "RpcNoSuchMethod", "RpcServer"),
        "org.apache.hadoop.security": ("AccessControl",),
    }.items()
    for prefix in prefixes
}


def qualify_exception_name(name: str | None) -> str:
    """Return `name` with its Java package, which a session file may omit and a Java client needs."""
    name = name or _DEFAULT_EXCEPTION
    return name if "." in name else f"{_EXCEPTION_PACKAGES.get(name, _DEFAULT_PACKAGE)}.{name}"


class UnmatchedRequestError(Exception):
    """The recording has no response to a request. The client receives `answer`."""

    def __init__(self, message: str, exception: str = _DEFAULT_EXCEPTION) -> None:
        super().__init__(message)
        self.exception = exception
        self.answer = Answer(
            "ERROR", {}, qualify_exception_name(exception), f"yarnsniff serve cannot answer: {message}"
        )

    @classmethod
    def from_malformed_request(cls) -> UnmatchedRequestError:
        return cls("the request body is not valid protobuf")


@dataclass(frozen=True)
class DecodedRequest:
    method: str
    body: Fields  # in the form of a session file
    is_malformed: bool = False


@dataclass(frozen=True)
class MatchedResponse:
    """A response with the recording's ids and addresses. `answer.latency` is the delay before it is sent."""

    answer: Answer
    lines: tuple[int, ...] = ()  # the session file lines that it derives from
    note: str | None = None  # how it deviates from the recording

    @classmethod
    def from_planned_call(cls, call: PlannedCall) -> MatchedResponse:
        if call.synthetic_reason or call.step.answer is None:
            return cls(call.step.answer or Answer("SUCCESS"), note="assumed: this response was not recorded")
        return cls(call.step.answer, (call.step.line,))

    @classmethod
    def from_body(cls, body: Fields) -> MatchedResponse:
        """Return an immediate success that derives from no recorded line."""
        return cls(Answer("SUCCESS", body))

    @classmethod
    def merge(
        cls, body: Fields, sources: Iterable[MatchedResponse], note: str | None = None
    ) -> MatchedResponse:
        """Return a success with `body`, the lines of all `sources` and their largest latency."""
        sources = list(sources)
        latency = max((source.answer.latency or 0.0 for source in sources), default=0.0)
        lines = tuple(sorted({line for source in sources for line in source.lines}))
        return cls(Answer("SUCCESS", body, latency=latency), lines, note)

    def with_body(self, body: Fields) -> MatchedResponse:
        return replace(self, answer=replace(self.answer, response=body))


@dataclass(frozen=True)
class Exchange:
    """The report of one call, or of a rejected connection if `method` is None. It contains no secret."""

    time: float  # seconds since the epoch
    client: str
    role: Role  # of the listening port
    method: str | None
    status: Status
    exception: str | None = None
    lines: tuple[int, ...] = ()
    note: str | None = None
    problem: str | None = None  # why the recording has no response, or why the connection was rejected


ExchangeCallback = Callable[[Exchange], None]


def is_failed_call(call: PlannedCall) -> bool:
    """Return True if the result of `call` was recorded and is not a success."""
    return call.step.answer is not None and not call.step.ok
