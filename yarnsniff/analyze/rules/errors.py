"""The rule for errors in a response header, in a handshake, or in the body of a successful response."""

import math
import re

from yarnsniff.analyze.findings import Occurrence
from yarnsniff.analyze.formatting import get_simple_class_name, normalize_message
from yarnsniff.analyze.rules.error_causes import (
    AM_PROTOCOL_VIOLATION,
    ASK_REFUSED,
    ERROR_CAUSES,
    GENERIC_FINDING_TYPES,
    STANDBY_RM,
)
from yarnsniff.analyze.rules.rule import MAX_ENTRY_COUNT, CausePattern, Rule, match_cause, on, pop_idle_values
from yarnsniff.analyze.stats import get_host
from yarnsniff.dissect import Call, CallOrNotice, Notice, NoticeKind
from yarnsniff.lru_dict import LruDict
from yarnsniff.yarn.events import AmCommandReceived, ContainerCallFailed, RequestRejected
from yarnsniff.yarn.ids import get_application_id

FAILOVER_TIMEOUT = 30.0  # seconds between a standby's error and the same call's success elsewhere

_APPLICATION_ID = re.compile(r"(?:application|appattempt|container(?:_e\d+)?)_\d+_\d+")
_RESOURCE_AMOUNTS = re.compile(
    r"Requested resource=(<[^>]{1,200}>), maximum allowed allocation=(<[^>]{1,200}>)"
)


def is_normal_error(call: Call) -> bool:
    """Return whether `call` failed with an error that healthy clusters also return."""
    if call.status not in ("ERROR", "FATAL"):
        return False
    return _find_cause(call.method, call.exception, call.error or "").finding_type is None


def _strip_stack_trace(message: str) -> str:
    return message.partition("\n\tat ")[0][:2000]


def _find_cause(method: str | None, exception: str | None, message: str) -> CausePattern:
    """Return the first row of ERROR_CAUSES that matches the error."""
    text = " ".join(_strip_stack_trace(message).split())
    return match_cause(
        f"{(method or '?').partition(' ')[0]} {get_simple_class_name(exception)}: {text}", ERROR_CAUSES
    )


class RpcErrorRule(Rule):
    """Reports each error under the finding type that ERROR_CAUSES gives it."""

    def initialize(self) -> None:
        self._standby_errors = LruDict[Call, Occurrence](MAX_ENTRY_COUNT)
        self._admin_successes = LruDict[tuple[str, str | None], float](MAX_ENTRY_COUNT)  # by host and method

    @on(Call)
    def on_call(self, call: Call) -> None:
        if not call.rpc_response:
            return
        if call.rpc_response.status != "SUCCESS":
            self._report_error(call, call.method, call.application, call.exception, call.error or "")
        elif self._standby_errors or "Admin" in (call.protocol or ""):  # a standby serves only this port
            self._admin_successes.put((get_host(call.client), call.method), call.time)

    def on_tick(self, now: float) -> None:
        """Report each error of a standby, unless its client made the same call to the active server."""
        for occurrence in pop_idle_values(
            self._standby_errors, lambda each: each.time, now, FAILOVER_TIMEOUT
        ):
            (call,) = occurrence.evidence
            assert isinstance(call, Call)
            success_time = self._admin_successes.get((get_host(call.client), call.method), -math.inf)
            if success_time >= call.time - FAILOVER_TIMEOUT:
                self.context.record_ignored(
                    "calls that a standby refused and the active server answered", call
                )
            else:
                self.report(occurrence)

    def finish(self, now: float) -> None:
        self.on_tick(math.inf)

    @on(Notice)
    def on_notice(self, notice: Notice) -> None:
        if notice.kind in (NoticeKind.HANDSHAKE_FAILED, NoticeKind.VERSION_MISMATCH):
            application = notice.connection.application if notice.connection else None
            self._report_error(notice, "a new connection", application, notice.exception, notice.detail)

    @on(ContainerCallFailed)
    def on_container_call_failed(self, event: ContainerCallFailed, call: Call) -> None:
        container, (exception, message) = event.container_id, event.exception
        application = get_application_id(container)
        self._report_error(call, call.method, application, exception, message, container)

    @on(AmCommandReceived)
    def on_am_command(self, event: AmCommandReceived, call: Call) -> None:
        summary = f"The ResourceManager sent {event.command} to the AM of {call.application or call.client}."
        self.report(
            Occurrence(AM_PROTOCOL_VIOLATION, summary, [call], event.command, application=call.application)
        )

    @on(RequestRejected)
    def on_request_rejected(self, event: RequestRejected, call: Call) -> None:
        finding_type = ASK_REFUSED.with_advice(
            "Read update_errors and rejected_scheduling_requests with {read}."
        )
        summary = (
            f"The scheduler rejected a placement or update that {call.application or call.client} requested."
        )
        self.report(
            Occurrence(
                finding_type,
                summary,
                [call],
                event.reason,
                application=call.application,
                diagnostics=event.reason,
            )
        )

    def _report_error(
        self,
        result: CallOrNotice,
        method: str | None,
        application: str | None,
        exception: str | None,
        message: str,
        container: str | None = None,
    ) -> None:
        """Report an error, or count it as ignored if healthy clusters also return it."""
        class_name, message_head = get_simple_class_name(exception), _strip_stack_trace(message)
        cause = _find_cause(method, exception, message)
        if cause.finding_type is None:
            self.context.record_ignored(cause.summary, result)
            return
        if not application and (match := _APPLICATION_ID.search(message_head)):
            application = get_application_id(match[0])
        amounts = _RESOURCE_AMOUNTS.search(message_head)
        summary = cause.summary.format(
            caller=application or get_host(result.client),
            operation=f"{method} for {container}" if container else method or "a call",
            server=result.server,
            client=get_host(result.client),
            exception=class_name or "an error",
            amounts=f": {amounts[1]} exceeds {amounts[2]}" if amounts else "",
        )
        group_key = (
            exception,
            (method, normalize_message(message))
            if cause.finding_type in GENERIC_FINDING_TYPES
            else cause.pattern,
        )
        launch = self.frameworks.get_launch(container)
        occurrence = Occurrence(
            cause.finding_type,
            summary,
            [result],
            group_key,
            application=application,
            container=container,
            exception=exception,
            diagnostics=message,
            executor_id=launch.executor_id if launch else None,
        )
        if cause.finding_type is STANDBY_RM and isinstance(result, Call):
            self._standby_errors.put(result, occurrence)
        else:
            self.report(occurrence)
