"""What `--failures` adds to `--errors`: the calls that report a failure under status SUCCESS."""

import re
from collections.abc import Callable
from typing import Any

from yarnsniff.dissect.call import Call
from yarnsniff.dissect.event_decoder import EventDecoder
from yarnsniff.dissect.summary import COMPLETED_STATUS_MARKER
from yarnsniff.yarn import events
from yarnsniff.yarn.exit_status import is_normal_exit
from yarnsniff.yarn.protocols import Method
from yarnsniff.yarn.records import ContainerStatus

_FAILED_STATES = ("FAILED", "KILLED")
_FAILED_NODE_STATES = ("UNHEALTHY", "LOST")
# A serialized status that is complete, unless it has empty diagnostics and exit status 0.
_POSSIBLE_FAILED_EXIT = re.compile(re.escape(COMPLETED_STATUS_MARKER) + rb"(?!\x00\x20\x00)")


def _has_failed_exit(status: ContainerStatus) -> bool:
    return status.exit_status is not None and not is_normal_exit(status.exit_status, status.diagnostics)


_FAILURE_PREDICATES: dict[type[events.Event], Callable[[Any], bool]] = {
    events.ContainerCallFailed: lambda event: True,
    events.RequestRejected: lambda event: True,
    events.AmCommandReceived: lambda event: True,
    events.NodeActionReceived: lambda event: True,
    events.ContainerStatusReported: lambda event: _has_failed_exit(event.status),
    events.LocalizerHeartbeat: lambda event: any(fetch.status == "FETCH_FAILURE" for fetch in event.fetches),
    events.AmFinished: lambda event: event.final_status in _FAILED_STATES,
    events.ApplicationReported: lambda event: (
        event.report.state in _FAILED_STATES or event.report.final_status in _FAILED_STATES
    ),
    events.NodeStateReported: lambda event: event.state in _FAILED_NODE_STATES,
}


def make_failure_predicate() -> Callable[[Call], bool]:
    """Return a predicate that accepts a call whose bodies report a failure."""
    decoder = EventDecoder(lambda _connection, _node_id, bodies: list(filter(_may_have_failed_exit, bodies)))
    return lambda call: _has_failure_event(decoder.read_events(call))


def may_report_failure(call: Call, call_events: list[events.Event]) -> bool:
    """Return False only if `--failures` rejects `call`. `call_events` may lack a heartbeat's statuses."""
    return (
        call.status != "SUCCESS"
        or _has_failure_event(call_events)
        or (call.method == Method.NODE_HEARTBEAT and _may_have_failed_exit(call.request_body or b""))
    )


def _may_have_failed_exit(body: bytes) -> bool:
    """`rfind` comes first, because it scans fastest."""
    return body.rfind(COMPLETED_STATUS_MARKER) >= 0 and _POSSIBLE_FAILED_EXIT.search(body) is not None


def _has_failure_event(call_events: list[events.Event]) -> bool:
    return any(
        is_failure(event) for event in call_events if (is_failure := _FAILURE_PREDICATES.get(type(event)))
    )
