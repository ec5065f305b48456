"""The record of one call, and the operation that decodes its bodies on demand."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import orjson

from yarnsniff.capture.segment import Flow
from yarnsniff.dissect.connection import Connection
from yarnsniff.dissect.context import DissectionContext
from yarnsniff.dissect.counters import INVALID_BODY_PROBLEM
from yarnsniff.dissect.summary import describe_failure
from yarnsniff.schema import BodyError, BodyType
from yarnsniff.wire.events import TRUNCATED_MESSAGE, MethodSignature, Request, Response
from yarnsniff.yarn.protocols import Status as Status

type CallHook = Callable[[Call], None]

REQUEST_NOT_CAPTURED = "the request is not in the capture"
RESPONSE_NOT_CAPTURED = "the capture lost the response, if there was one"
TOO_MANY_PENDING_CALLS = "the connection exceeded the limit on pending calls"
CAPTURE_ENDED = "the capture ended before the response"


class Operation:
    """The properties that all calls of one method share. `OperationCatalog` builds one for each signature."""

    def __init__(self, context: DissectionContext, signature: MethodSignature) -> None:
        self.context = context
        self.signature = signature  # its key in the catalog
        self.protocol, self.method, self.era = signature
        self.interface: str | None = None  # the Avro protocol, if `protocol` is the Avro tunnel
        self.request_type: BodyType | None = None
        self.response_type: BodyType | None = None
        self.call_hook: CallHook | None = None  # runs once for each finished call
        self.problem: str | None = None  # why the bodies cannot be decoded completely

    @cached_property
    def find_application(self) -> Callable[[Call], str | None]:
        """The function that returns the application id in a call's bodies. The default finds none."""
        return lambda call: None

    @cached_property
    def summarize(self) -> Callable[[Call], str]:
        """The function that summarizes a call's bodies. The default returns an empty summary."""
        return lambda call: ""


class Call:
    """A request and its response. Either may be missing."""

    __slots__ = (
        "connection",
        "end_time",
        "masked_bodies",
        "operation",
        "packet_number",
        "recorded_problem",
        "rpc_request",
        "rpc_response",
        "time",
    )

    def __init__(
        self,
        connection: Connection,
        operation: Operation,
        rpc_request: Request | None,
        time: float,
        packet_number: int,
    ) -> None:
        self.connection = connection
        self.operation = operation
        self.rpc_request = rpc_request
        self.rpc_response: Response | None = None
        self.time = time  # of the packet that completed the request
        self.end_time = time  # of the response or, without one, the end of the observed wait
        self.packet_number = packet_number  # of the packet that completed the request
        self.recorded_problem: str | None = None  # why there is no response, or a body does not parse
        self.masked_bodies: tuple[bytes | None, bytes | None] | None = None  # set if either may differ

    def mark_no_response(self, time: float, reason: str | None) -> None:
        """Record that no response was seen until `time`. `reason` is None if the server sent none."""
        self.end_time, self.recorded_problem = max(time, self.time), reason

    @property
    def latency(self) -> float | None:
        if self.rpc_response is None or self.rpc_request is None:
            return None
        return round(max(self.end_time - self.time, 0.0) * 1e6) / 1e6  # `round(x, 6)` is much slower

    @property
    def waited(self) -> float:
        """The latency or, without a response, the observed waiting time, in seconds."""
        return max(self.end_time - self.time, 0.0)

    @property
    def flow(self) -> Flow:
        return self.connection.flow

    @property
    def client(self) -> str:
        return self.connection.client

    @property
    def server(self) -> str:
        return self.connection.server

    @property
    def call_id(self) -> int:
        message = self.rpc_request or self.rpc_response
        assert message
        return message.call_id

    @property
    def retry_count(self) -> int:
        return max(self.rpc_request.retry_count, 0) if self.rpc_request else 0

    @property
    def protocol(self) -> str | None:
        return self.operation.protocol or self.connection.protocol

    @property
    def interface(self) -> str | None:
        """The protocol or, for a call through the Avro tunnel, the Avro protocol."""
        return self.operation.interface or self.protocol

    @property
    def method(self) -> str | None:
        return self.operation.method

    @property
    def user(self) -> str | None:
        connection = self.connection
        return connection.user or self.operation.context.application_owners.get(connection.application)

    @property
    def application(self) -> str | None:
        return self.connection.application or self.operation.find_application(self)

    @property
    def attempt(self) -> str | None:
        """The application attempt whose token the connection used."""
        return self.connection.attempt

    @property
    def status(self) -> Status:
        return self.rpc_response.status if self.rpc_response else "NO_RESPONSE"

    @property
    def exception(self) -> str | None:
        return self.rpc_response.exception if self.rpc_response else None

    @property
    def error(self) -> str | None:
        text = self.rpc_response.error if self.rpc_response else None
        context = self.operation.context
        return text if text is None or context.show_secrets else context.secrets.mask_text(text)

    @property
    def request_body(self) -> bytes | None:
        """The unmasked request body."""
        return self.rpc_request.body if self.rpc_request else None

    @property
    def response_body(self) -> bytes | None:
        """The unmasked response body."""
        return self.rpc_response.body if self.rpc_response else None

    @property
    def masked_request_body(self) -> bytes | None:
        """The body with repeats of known secrets overwritten. Its type's `to_json` masks the rest."""
        return self.masked_bodies[0] if self.masked_bodies else self.request_body

    @property
    def masked_response_body(self) -> bytes | None:
        """The body with repeats of known secrets overwritten. Its type's `to_json` masks the rest."""
        return self.masked_bodies[1] if self.masked_bodies else self.response_body

    @property
    def request_type(self) -> BodyType | None:
        return self.operation.request_type

    @property
    def response_type(self) -> BodyType | None:
        return self.operation.response_type

    @property
    def request_json(self) -> bytes | None:
        return self._render_json(self.operation.request_type, self.rpc_request)

    @property
    def response_json(self) -> bytes | None:
        return self._render_json(self.operation.response_type, self.rpc_response)

    @property
    def request(self) -> dict[str, Any] | None:
        return _load_json(self.request_json)

    @property
    def response(self) -> dict[str, Any] | None:
        return _load_json(self.response_json)

    @property
    def request_size(self) -> int:
        return self.rpc_request.size if self.rpc_request else 0

    @property
    def response_size(self) -> int:
        return self.rpc_response.size if self.rpc_response else 0

    @property
    def problem(self) -> str | None:
        """The reason why a part of the call is missing or not decoded, or None."""
        request, response = self.rpc_request, self.rpc_response
        if request is None:
            return REQUEST_NOT_CAPTURED
        return (
            self.recorded_problem
            or request.decode_error
            or (response.decode_error if response else None)
            or self.operation.problem
        )

    @property
    def missed(self) -> bool:
        """True if the capture lacks a part of the call, so that its absence indicates no cluster fault."""
        request, response = self.rpc_request, self.rpc_response
        if request is None or self.recorded_problem in (RESPONSE_NOT_CAPTURED, TOO_MANY_PENDING_CALLS):
            return True
        return request.decode_error == TRUNCATED_MESSAGE or (
            response is not None and response.decode_error == TRUNCATED_MESSAGE
        )

    @property
    def summary(self) -> str:
        """One line that summarizes the bodies or the error, with secrets masked."""
        response = self.rpc_response
        body_summary = self.operation.summarize(self)
        if response is None or response.status == "SUCCESS":
            return body_summary
        error = self.operation.context.secrets.replace_in_text(response.error or "")
        failure = describe_failure(response.exception, error)
        return f"{failure} [{body_summary}]" if body_summary else failure

    def to_json(self) -> bytes:
        """Return the line that `read --json` prints."""
        connection, operation = self.connection, self.operation
        request = self._render_json(operation.request_type, self.rpc_request)
        response = self._render_json(operation.response_type, self.rpc_response)
        record = {
            "time": self.time,
            "latency": self.latency,
            "client": connection.client,
            "server": connection.server,
            "call_id": self.call_id,
            "retry_count": self.retry_count,
            "protocol": operation.protocol or connection.protocol,
            "method": operation.method,
            "user": self.user,
            "application": self.application,
            "status": self.status,
            "exception": self.exception,
            "error": self.error,
            "problem": self.problem,
        }
        bodies = (b',"request":', request or b"null", b',"response":', response or b"null", b"}\n")
        return b"".join((orjson.dumps(record)[:-1], *bodies))  # the bodies are large, and are copied once

    def to_dict(self) -> dict[str, Any]:
        """Return the record of `to_json` as a dict."""
        record: dict[str, Any] = orjson.loads(self.to_json())
        return record

    def record_decode_error(self, error: BodyError) -> None:
        """Set `problem` from `error` and count it, unless the call already has a recorded problem."""
        if self.recorded_problem is None:
            self.recorded_problem = f"a body does not parse: {error}"
            self._count_invalid_bodies(1)

    def discard_decode_error(self) -> None:
        """Undo the `record_decode_error` that has set `problem`."""
        self.recorded_problem = None
        self._count_invalid_bodies(-1)

    def _count_invalid_bodies(self, amount: int) -> None:
        if self.operation.context.is_own(self.flow):
            self.operation.context.counters.problems[INVALID_BODY_PROBLEM] += amount

    def _render_json(self, body_type: BodyType | None, message: Request | Response | None) -> bytes | None:
        """Return the body of `message` as JSON, or None if it is absent or invalid.

        An invalid one sets `problem`.
        """
        if body_type is None or message is None or message.body is None:
            return None
        body, show_secrets = message.body, self.operation.context.show_secrets
        if self.masked_bodies and not show_secrets:
            body = self.masked_bodies[message is self.rpc_response] or body
        try:
            return body_type.to_json(body, show_secrets)
        except BodyError as error:
            self.record_decode_error(error)
            return None

    def __repr__(self) -> str:
        return f"<Call {self.call_id} {self.method} {self.client} > {self.server} {self.status}>"


def group_calls(results: Iterable[object]) -> dict[Operation, list[Call]]:
    """Return the calls among `results` by their operation."""
    groups: defaultdict[Operation, list[Call]] = defaultdict(list)
    for result in results:
        if type(result) is Call:
            groups[result.operation].append(result)
    return groups


def _load_json(body: bytes | None) -> dict[str, Any] | None:
    fields: dict[str, Any] | None = None if body is None else orjson.loads(body)
    return fields
