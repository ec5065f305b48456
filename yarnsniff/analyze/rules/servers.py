"""Rules for slow responses, missing responses and large messages."""

import math

from yarnsniff.analyze.findings import FindingType, Occurrence, Severity
from yarnsniff.analyze.formatting import format_count, format_duration, format_size
from yarnsniff.analyze.rules.connections import is_am_protocol
from yarnsniff.analyze.rules.error_causes import OVERSIZE_MESSAGE
from yarnsniff.analyze.rules.rule import MAX_ENTRY_COUNT, Rule, on
from yarnsniff.analyze.stats import get_host
from yarnsniff.dissect import Call, Notice, NoticeKind
from yarnsniff.dissect.call import RESPONSE_NOT_CAPTURED
from yarnsniff.lru_dict import LruDict
from yarnsniff.yarn.protocols import Method

SLOW = FindingType(
    "slow-server",
    Severity.WARNING,
    "Slow server",
    "Look for JvmPauseMonitor in its log; `yarnsniff stats --every 10s --by client` shows the load.",
)
NO_RESPONSE = FindingType(
    "no-response",
    Severity.CRITICAL,
    "Server not responding",
    "It was frozen, overloaded or unreachable: look for JvmPauseMonitor in its log, or take a jstack.",
)
CONNECTION_CLOSED = FindingType(
    "server-hung-up",
    Severity.ERROR,
    "Connection closed by server",
    "It stopped, crashed or failed over, or could not read the request: only its log shows which.",
)
LARGE = FindingType(
    "large-message",
    Severity.WARNING,
    "Large messages",
    "Find the largest fields with `yarnsniff stats --fields`; filter getApplications by state or user.",
)

SLOW_CALL_SECONDS = 3.0
RESPONSE_TIMEOUT = 10.0  # if its connection stayed open
LARGE_BYTES = 16 << 20
LARGE_HEARTBEAT_BYTES = 32_000
MIN_LARGE_HEARTBEAT_COUNT = 5
SUSPECT_REQUEST_BYTES = 64 << 10
_LONG_RUNNING_METHODS = (
    "transitionTo",
    "gracefulFailover",
    "refresh",
    "saveNamespace",
    "msync",
    "getDAGStatus",
)
_EVALUATION_DELAY = 5.0
_PACKET_LOSS_WINDOW = 600.0


class SlowServerRule(Rule):
    """Reports responses that take SLOW_CALL_SECONDS or longer, except those of long-running methods."""

    @on(Call)
    def on_call(self, call: Call) -> None:
        is_slow = call.rpc_response and call.end_time - call.time >= SLOW_CALL_SECONDS
        if is_slow and not (call.method or "").startswith(_LONG_RUNNING_METHODS):
            self.report(
                _build_occurrence(
                    SLOW, call, f"took {format_duration(call.waited)} to respond to {_describe_call(call)}"
                )
            )


class MissingResponseRule(Rule):
    """Reports calls without a response, unless packet loss or a notice can explain them.

    A capture can lose the end of a connection without a gap, so after any packet loss a ping is required as
    evidence. Evaluation is delayed, so that such loss and notices can arrive first.
    """

    def initialize(self) -> None:
        self._calls_without_response = LruDict[Call, None](MAX_ENTRY_COUNT)
        self._notice_times = LruDict[str, float]()  # by client
        self._last_loss_time = -math.inf

    @on(Call)
    def on_call(self, call: Call) -> None:
        connection = call.connection
        if call.rpc_response:
            if connection.gap_count or not (call.rpc_request or connection.is_mid_stream):
                self._last_loss_time = call.end_time
        elif call.problem == RESPONSE_NOT_CAPTURED:
            self._last_loss_time = call.end_time
        else:
            self._calls_without_response.put(call, None)

    @on(Notice)
    def on_notice(self, notice: Notice) -> None:
        if notice.kind is not NoticeKind.ENCRYPTED:
            self._notice_times.put(notice.client, notice.time)

    def on_tick(self, now: float) -> None:
        for call in [
            call for call in self._calls_without_response if abs(now - call.end_time) > _EVALUATION_DELAY
        ]:
            del self._calls_without_response[call]
            is_explained = self._notice_times.get(call.client, -math.inf) >= call.connection.open_time
            if not is_explained and (occurrence := self._evaluate_call(call)):
                self.report(occurrence)

    def finish(self, now: float) -> None:
        self.on_tick(math.inf)

    def _evaluate_call(self, call: Call) -> Occurrence | None:
        """Return the occurrence for `call`, which has no response, or None without sufficient evidence."""
        connection, description = call.connection, _describe_call(call)
        is_lossy = abs(call.time - self._last_loss_time) < _PACKET_LOSS_WINDOW
        if connection.is_closed_by_server and is_am_protocol(call.protocol):
            return None  # an AM exits without answering its idle tasks and clients
        if connection.is_closed_by_server and call.request_size >= SUSPECT_REQUEST_BYTES and not is_lossy:
            return _build_occurrence(
                OVERSIZE_MESSAGE,
                call,
                f"closed the connection on {description},"
                f" possibly because of its {format_size(call.request_size)}",
            )
        if call.missed or connection.gap_count or (is_lossy and not connection.ping_count):
            return None
        # A ping or the end of the connection shows that it was still being captured.
        was_captured = connection.close_time is not None or connection.ping_count
        is_observed = self.context.is_observed(call, RESPONSE_TIMEOUT)
        timeout = SLOW_CALL_SECONDS if was_captured else RESPONSE_TIMEOUT if is_observed else math.inf
        if call.waited >= timeout:
            return _build_occurrence(
                NO_RESPONSE, call, f"had not responded to {description} after {format_duration(call.waited)}"
            )
        if connection.is_closed_by_server:
            return _build_occurrence(
                CONNECTION_CLOSED, call, f"closed the connection instead of responding to {description}"
            )
        return None


def _build_occurrence(finding_type: FindingType, call: Call, symptom: str) -> Occurrence:
    ping_count = call.connection.ping_count if finding_type in (SLOW, NO_RESPONSE) else 0
    ping_text = (
        f"; the client sent {format_count(ping_count, 'ping')} on that connection" if ping_count else ""
    )
    return Occurrence(
        finding_type,
        f"{call.server} {symptom}{ping_text}.",
        [call],
        group_key=get_host(call.server),
        deduplication_key=(call.client, call.call_id, call.time),
        weight=call.waited,
        application=call.application,
    )


def _describe_call(call: Call) -> str:
    retry = f" (retry {call.retry_count})" if call.retry_count else ""
    return f"{call.method or 'a call'}{retry} from {get_host(call.client)}"


class LargeMessageRule(Rule):
    """Reports oversize messages, very large messages, and consecutive large heartbeat responses."""

    def initialize(self) -> None:
        self._large_heartbeat_counts = LruDict[str, int]()  # consecutive, by client

    @on(Notice)
    def on_notice(self, notice: Notice) -> None:
        if notice.kind is NoticeKind.OVERSIZE:
            summary = (
                f"The connection from {get_host(notice.client)} to {notice.server} carried {notice.detail}."
            )
            direction = "request" if notice.from_client else "response"
            application = notice.connection.application if notice.connection else None
            self.report(Occurrence(OVERSIZE_MESSAGE, summary, [notice], direction, application=application))

    @on(Call)
    def on_call(self, call: Call) -> None:
        if call.rpc_response is None:
            return
        max_size = max(call.request_size, call.rpc_response.size)
        if max_size >= LARGE_BYTES and not call.missed:
            summary = f"{_describe_call(call)} to {call.server} carried a message of {format_size(max_size)}."
            self.report(
                Occurrence(LARGE, summary, [call], call.method, weight=max_size, application=call.application)
            )
        elif call.rpc_response.size >= LARGE_HEARTBEAT_BYTES and call.method == Method.NODE_HEARTBEAT:
            self._count_large_heartbeat(call)
        elif self._large_heartbeat_counts:
            self._large_heartbeat_counts.pop(call.client, None)

    def _count_large_heartbeat(self, call: Call) -> None:
        if (
            self._large_heartbeat_counts.put(
                call.client, self._large_heartbeat_counts.get(call.client, 0) + 1
            )
            >= MIN_LARGE_HEARTBEAT_COUNT
        ):
            finding_type = LARGE.with_advice(
                "Run `yarnsniff stats --fields --method nodeHeartbeat`:"
                " the usual cause is system_credentials_for_apps."
            )
            node, size = get_host(call.client), format_size(call.response_size)
            summary = f"{call.server} responds to every heartbeat of {node} with {size}."
            self.report(Occurrence(finding_type, summary, [call], weight=call.response_size))
