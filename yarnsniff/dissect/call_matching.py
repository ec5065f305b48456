"""Matches the requests of one connection with their responses, which may be captured in either order."""

from collections.abc import Callable
from itertools import takewhile

from yarnsniff.capture.segment import Segment
from yarnsniff.dissect import limits
from yarnsniff.dissect.call import RESPONSE_NOT_CAPTURED, TOO_MANY_PENDING_CALLS, Call
from yarnsniff.dissect.connection import Connection
from yarnsniff.dissect.operations import OperationCatalog
from yarnsniff.dissect.segment_fields import PACKET_NUMBER, TIME
from yarnsniff.wire.events import Request, Response

# The call id, with the retry count if it is positive: a retry may repeat an id on one connection.
_CallKey = int | tuple[int, int]


class CallMatcher:
    """Passes each call to `on_finished` once it has a response, or can no longer get one."""

    __slots__ = (
        "_catalog",
        "_connection",
        "_last_loss_time",
        "_on_finished",
        "fatal_response",
        "is_fatal_reported",
        "pending_requests",
        "unmatched_responses",
    )

    def __init__(
        self, connection: Connection, catalog: OperationCatalog, on_finished: Callable[[Call], None]
    ) -> None:
        self._connection, self._catalog, self._on_finished = connection, catalog, on_finished
        self.pending_requests: dict[_CallKey, Call] = {}
        self.unmatched_responses: dict[_CallKey, tuple[Response, Segment]] = {}  # their requests may follow
        self.fatal_response: tuple[Response, Segment] | None = None
        self.is_fatal_reported = False
        self._last_loss_time = 0.0  # responses sent before this time may be missing

    def on_request(self, request: Request, segment: Segment) -> Call:
        """Return a new call for `request`, which is finished at once if its response was already seen."""
        catalog = self._catalog
        operation = catalog[request.signature]
        call = Call(self._connection, operation, request, segment[TIME], segment[PACKET_NUMBER])
        if body := request.body:
            catalog.unscanned_requests[operation].append(body)
        key = request.call_id if request.retry_count <= 0 else (request.call_id, request.retry_count)
        if self.unmatched_responses and key in self.unmatched_responses:
            self._finish_with_response(call, *self.unmatched_responses.pop(key))
        elif self.fatal_response:
            self._finish_with_fatal(call, *self.fatal_response)
        else:
            if (
                key in self.pending_requests
                or len(self.pending_requests) >= limits.MAX_PENDING_CALLS_PER_CONNECTION
            ):
                self._evict_pending_call(key, segment[TIME])
            self.pending_requests[key] = call
        return call

    def on_response(self, response: Response, segment: Segment) -> Call | None:
        """Finish and return the call of `response`. Return None if it has no pending request, or is FATAL.

        A FATAL response fails all pending and later calls of the connection.
        """
        key = response.call_id if response.retry_count <= 0 else (response.call_id, response.retry_count)
        if response.status == "FATAL":
            self.fatal_response = response, segment
            for pending_call in self.pending_requests.values():
                self._finish_with_fatal(pending_call, response, segment)
            self.pending_requests.clear()
            return None
        call = self.pending_requests.pop(key, None)
        if call is not None:  # `_finish_with_response`, inlined because nearly every call takes this path
            call.rpc_response, call.end_time = response, segment[TIME]
            self._on_finished(call)
        else:
            if key in self.unmatched_responses:
                self._finish_without_request(*self.unmatched_responses.pop(key))
            self.unmatched_responses[key] = response, segment
        return call

    def list_pending_calls(self) -> list[Call]:
        """Return the pending calls, except those whose response may have been lost."""
        return [call for call in self.pending_requests.values() if call.time > self._last_loss_time]

    def mark_responses_lost_before(self, time: float) -> None:
        self._last_loss_time = max(self._last_loss_time, time)

    def expire_responses(self, before: float) -> None:
        """Finish the unmatched responses up to the time `before` as calls without a request."""
        for key in list(
            takewhile(lambda key: self.unmatched_responses[key][1][TIME] <= before, self.unmatched_responses)
        ):
            self._finish_without_request(*self.unmatched_responses.pop(key))

    def expire_calls(self, now: float) -> None:
        """Finish the pending calls whose response timeout has expired at `now`."""
        for key, call in list(self.pending_requests.items()):
            may_be_lost = call.time <= self._last_loss_time
            if now - call.time >= (limits.LOST_RESPONSE_TIMEOUT if may_be_lost else limits.RESPONSE_TIMEOUT):
                self._finish_without_response(self.pending_requests.pop(key), now)

    @property
    def has_loss(self) -> bool:
        """Whether the capture may lack a response of this connection."""
        return self._last_loss_time > 0

    def close(self, time: float, reason: str | None) -> None:
        """Finish every pending call without a response, with `reason` as its problem."""
        if self.unmatched_responses:
            self.expire_responses(float("inf"))
        for call in self.pending_requests.values():
            self._finish_without_response(call, time, reason)
        self.pending_requests.clear()

    def _finish_with_response(self, call: Call, response: Response, segment: Segment) -> None:
        call.rpc_response, call.end_time = response, segment[TIME]
        self._on_finished(call)

    def _finish_with_fatal(self, call: Call, fatal: Response, segment: Segment) -> None:
        if call.time <= self._last_loss_time:  # its own response may have been in the gap
            self._finish_without_response(call, segment[TIME])
        else:
            self.is_fatal_reported = True
            self._finish_with_response(call, fatal, segment)

    def _finish_without_response(self, call: Call, time: float, reason: str | None = None) -> None:
        call.mark_no_response(time, RESPONSE_NOT_CAPTURED if call.time <= self._last_loss_time else reason)
        self._on_finished(call)

    def _finish_without_request(self, response: Response, segment: Segment) -> None:
        call = Call(
            self._connection, self._catalog.unknown_operation, None, segment[TIME], segment[PACKET_NUMBER]
        )
        self._finish_with_response(call, response, segment)

    def _evict_pending_call(self, key: _CallKey, time: float) -> None:
        """Finish the pending call with `key` or, if there is none, the oldest one."""
        if key in self.pending_requests:
            self._finish_without_response(self.pending_requests.pop(key), time)
        else:
            self._finish_without_response(
                self.pending_requests.pop(next(iter(self.pending_requests))), time, TOO_MANY_PENDING_CALLS
            )
