"""Finds what a capture shows of a session beyond its own calls: daemon exits and the application's end."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress

from yarnsniff.analyze.sessions import CapturedSession
from yarnsniff.dissect import Call, CallOrNotice, CallReader, NoticeKind
from yarnsniff.replay.session.model import get_session_methods
from yarnsniff.schema import BodyError
from yarnsniff.yarn.protocols import Fields, Method, Role, get_role
from yarnsniff.yarn.records import TERMINAL_APPLICATION_STATES

_MAX_EXIT_DELAY = 60.0  # seconds after the last call of an unfinished session
_SETTLING_TIME = 2.0  # seconds that a healthy RM may need to end a finished or killed application


def read_usage(report: Fields) -> dict[str, int]:
    """Return the used and reserved resources in an application `report`, or {} if it has no usage.

    The RM reports -1 for an application that has left the scheduler, which counts as 0.
    """
    if not (usage := report.get("app_resource_Usage")):
        return {}
    resources = [usage.get("used_resources", {}), usage.get("reserved_resources", {})]
    values = {
        "container_count": [usage.get("num_used_containers", 0), usage.get("num_reserved_containers", 0)],
        "memory_mb": [resource.get("memory", 0) for resource in resources],
        "vcores": [resource.get("virtual_cores", 0) for resource in resources],
    }
    return {name: sum(number for number in numbers if number != -1) for name, numbers in values.items()}


def is_observation(result: CallOrNotice) -> bool:
    """Return True if `ObservationCollector` uses `result`."""
    if isinstance(result, Call):
        return result.method == Method.GET_APPLICATION_REPORT and result.status == "SUCCESS"
    return result.kind is NoticeKind.REFUSED


class ObservationCollector:
    """Retains the refused connections of a capture, and the last report of each application."""

    def __init__(self) -> None:
        self._refusal_times: dict[tuple[str, str], list[float]] = defaultdict(list)  # by client host, server
        self._last_reports: dict[str | None, Call] = {}  # by application id

    def collect(self, results: Iterable[CallOrNotice]) -> Iterator[Call]:
        """Yield the calls among `results`. A CallReader is read with its notices."""
        for result in results.results() if isinstance(results, CallReader) else results:
            if isinstance(result, Call):
                if is_observation(result):
                    self._last_reports[result.application] = result
                yield result
            elif is_observation(result):
                self._refusal_times[_get_host(result.client), result.server].append(result.time)

    def build_observations(self, attempt: CapturedSession, era: str) -> Fields:
        """Return the value of `Session.observations` for `attempt`, whose calls have the schema `era`."""
        end_call = next(filter(_is_application_end, attempt.calls), None)
        end_time = end_call.time if end_call else attempt.end_time + _MAX_EXIT_DELAY
        observations = self._find_daemon_exits(attempt, end_time)
        report_call = self._last_reports.get(attempt.application or "")
        if end_call and report_call and report_call.time > end_time:
            with suppress(BodyError):
                observations |= _read_final_report(report_call, report_call.time - end_time, era)
        return observations

    def _find_daemon_exits(self, attempt: CapturedSession, end_time: float) -> Fields:
        """Return when a daemon first refused a client of `attempt`, after its last response to it."""
        last_calls: dict[tuple[str, str], Call] = {}
        for call in attempt.calls:
            role = get_role(call.interface)
            if role is not Role.CLIENT and call.status != "NO_RESPONSE":
                # All RMs share one entry, because an RM that the AM failed over from did not end the session.
                key = ("resource_manager_exit", "") if role is Role.RM else ("node_manager_exit", call.server)
                last_calls[key] = call
        exits = (
            (round(refusal_time - attempt.start_time, 6), name)
            for (name, _), call in last_calls.items()
            for refusal_time in self._refusal_times.get((_get_host(call.client), call.server), ())
            if call.time < refusal_time < end_time
        )
        return {name: timestamp for timestamp, name in sorted(exits, reverse=True)}


def _get_host(address: str) -> str:
    return address.rpartition(":")[0]


def _is_application_end(call: Call) -> bool:
    return call.method in (Method.FINISH_AM, Method.KILL_APPLICATION) and call.status == "SUCCESS"


def _read_final_report(call: Call, delay: float, era: str) -> Fields:
    """Return the settled state and usage in the report `call`, made `delay` seconds after the end.

    A managed application keeps its AM container until that exits, so its usage is then no leak.
    """
    response_type = get_session_methods(era)[Method.GET_APPLICATION_REPORT].response_type
    report = response_type.to_dict(call.response_body or b"").get("application_report", {})
    state, usage = report.get("yarn_application_state"), read_usage(report)
    has_ended, is_settled = state in TERMINAL_APPLICATION_STATES, delay >= _SETTLING_TIME
    if not (isinstance(state, str) and (has_ended or is_settled)):
        return {}
    is_leak = is_settled and (not has_ended or report.get("unmanaged_application"))
    return {"final_state": state} | (usage if is_leak or not any(usage.values()) else {})
