"""Builds a cluster session, without secrets, from the calls in a ResourceManager's capture."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import lru_cache, partial

from yarnsniff.analyze.event_reader import EventReader, EventSource
from yarnsniff.analyze.formatting import format_count
from yarnsniff.analyze.pipeline import CallPipeline
from yarnsniff.analyze.sessions import CapturedSession, find_sessions
from yarnsniff.dissect import Call
from yarnsniff.dissect.call import CAPTURE_ENDED
from yarnsniff.errors import YarnsniffError
from yarnsniff.replay.cluster import mid_stream
from yarnsniff.replay.cluster.allowlist import EFFECTS_BY_METHOD, filter_request
from yarnsniff.replay.cluster.call_spool import CallSpool, compute_plain_forms, is_am_call
from yarnsniff.replay.cluster.container_recorder import ContainerRecorder
from yarnsniff.replay.cluster.model import (
    ACTIVE_STATE,
    ADMIN_PROTOCOL,
    CLIENT_PROTOCOL,
    NOT_ACTIVATED_DIAGNOSTICS,
    TRACKER_PROTOCOL,
    Application,
    ClientCall,
    ClusterSession,
    ContainerRun,
    get_cluster_methods,
)
from yarnsniff.replay.cluster.node_recorder import NodeRecorder
from yarnsniff.replay.cluster.queue_placement import QueuePlacement
from yarnsniff.replay.cluster.response_rules import select_recorded_fields
from yarnsniff.replay.cluster.restart_detector import RestartDetector
from yarnsniff.replay.cluster.scheduler_inference import SchedulerInference
from yarnsniff.replay.session.extraction import EmptySessionError
from yarnsniff.replay.session.model import Answer, Session, Step
from yarnsniff.replay.session.scrubber import SecretScrubber
from yarnsniff.replay.spool import SpooledList
from yarnsniff.schema import BodyError
from yarnsniff.schema.field_access import read_field_values
from yarnsniff.yarn import events, ids
from yarnsniff.yarn.exit_status import ContainerExitStatus
from yarnsniff.yarn.protocols import ExceptionName, Fields, Method, Role, get_role
from yarnsniff.yarn.records import TERMINAL_APPLICATION_STATES, Resource
from yarnsniff.yarn.state import Retention

_RETENTION = Retention(max_entry_count=1000)  # the counts of grants, which need more, are not used
_MISDIRECTED_EXCEPTIONS = ("RpcNoSuchProtocolException", ExceptionName.STANDBY)


def extract_cluster(calls: Iterable[Call], pipeline: CallPipeline | None = None) -> ClusterSession:
    """Return the cluster session in `calls`. Raise YarnsniffError if they show no node and no application.

    If `calls` come from `pipeline`, its workers decode them.
    """
    read_events: EventSource = partial(_read_needed_events, EventReader().read_events)
    if pipeline:
        read_events = pipeline.offload(read_events)
        recorder = _ClusterRecorder(
            read_events,
            pipeline.offload(_decode_client_call, _is_client_call),
            CallSpool(pipeline.offload(compute_plain_forms, is_am_call)),
        )
    else:
        read_events = lru_cache(maxsize=1)(read_events)  # an AM's call is read twice
        recorder = _ClusterRecorder(read_events, _decode_client_call, CallSpool(compute_plain_forms))
    attempts = find_sessions(filter(recorder.add_call, calls), retention=_RETENTION, read_events=read_events)
    session = recorder.build_session(attempts)
    if not (session.nodes or session.applications):
        raise YarnsniffError(
            "the capture has no node and no application in RPC version 9; capture at the ResourceManager"
        )
    return session


def _read_needed_events(read_events: EventSource, call: Call) -> list[events.Event]:
    """Return the events of `call`. Those of `allocate` matter only if they identify its attempt or a node."""
    is_routine = (
        call.method == Method.ALLOCATE
        and call.attempt
        and call.response_type
        and not read_field_values(call.response_type, call.response_body, "updated_nodes")
    )
    return [] if is_routine else read_events(call)


def _is_client_call(call: Call) -> bool:
    return call.interface in (CLIENT_PROTOCOL, ADMIN_PROTOCOL)


def _decode_client_call(call: Call) -> tuple[Fields, Answer] | None:
    """Return the request and the result of `call` without secrets, or None if it cannot be replayed."""
    # A rejected login, a wrong port or a standby is the cause of such a result, and is not replayed.
    is_misdirected = call.status == "FATAL" or (call.exception or "").endswith(_MISDIRECTED_EXCEPTIONS)
    if call.method not in EFFECTS_BY_METHOD or call.request_body is None or is_misdirected:
        return None
    scrubber, request_type = (
        SecretScrubber(call.operation.context.secrets),
        get_cluster_methods()[call.method].request_type,
    )
    try:
        request = filter_request(call.method, scrubber.mask_body(request_type, call.request_body))
    except BodyError:
        return None
    response, error = select_recorded_fields(call), scrubber.scrub_text(call.error)
    return request, Answer(call.status, response, call.exception, error, call.latency)


@dataclass(slots=True)
class _ApplicationRecord:
    submission: ClientCall | None = None
    first_report: Fields = field(default_factory=dict)  # only if it precedes any submission
    state: str | None = None  # the last that a report, a finish or a kill shows
    last_inactive_time: float = 0.0
    is_activated: bool | None = None
    attempts: list[Session] = field(default_factory=list)


class _ClusterRecorder:
    """Collects all but the AMs' sessions, which `find_sessions` groups."""

    def __init__(
        self,
        read_events: EventSource,
        decode_client_call: Callable[[Call], tuple[Fields, Answer] | None],
        am_calls: CallSpool,
    ) -> None:
        self._read_events, self._decode_client_call = read_events, decode_client_call
        self._nodes, self._scheduler = NodeRecorder(), SchedulerInference()
        self._listed_node_ids: set[str] = set()
        self._restart_detector, self._placement = RestartDetector(), QueuePlacement()
        self._applications: dict[str, _ApplicationRecord] = defaultdict(_ApplicationRecord)
        self._calls, self._am_calls = SpooledList[ClientCall](), am_calls
        self._containers = ContainerRecorder()
        self._omitted_counts: Counter[str] = Counter()  # by method
        self._assumptions: list[str] = []
        self._has_calls = False
        self._start_time = self._duration = 0.0

    def add_call(self, call: Call) -> bool:
        """Record `call`, and return True if it belongs to an AM's session with the ResourceManager."""
        if call.connection.dialect != "9" or not call.method:
            return False
        if not self._has_calls:
            self._has_calls, self._start_time = True, call.time
        at = round(max(call.time - self._start_time, 0.0), 6)
        self._duration = max(self._duration, at)
        role, call_events = get_role(call.interface), self._read_events(call)
        self._restart_detector.add_call(call, at, call_events)
        if call.interface == TRACKER_PROTOCOL:
            self._add_node_call(call, at, call_events)
        else:
            self._placement.add_call(call, call_events)
            if _is_client_call(call):
                self._add_client_call(call, at, call_events)
        for event in call_events:
            self._apply_event(call, at, event)
        self._am_calls.add_call(call)
        return role in (Role.RM, Role.CLIENT)

    def _add_node_call(self, call: Call, at: float, call_events: list[events.Event]) -> None:
        match call_events:
            case [events.NodeHeartbeat() as heartbeat, events.NodeStateReported() as health, *_]:
                self._nodes.add_heartbeat(at, heartbeat.node_id, heartbeat.interval, health.health_report)
            case [events.NodeHeartbeat() as heartbeat, *_]:
                self._nodes.add_heartbeat(at, heartbeat.node_id, heartbeat.interval, None)
            case [events.NodeStateReported(), *_] if call.method == Method.REGISTER_NODE:
                self._nodes.add_registration(at, call.request or {})
            case [events.NodeStateReported() as event]:
                self._nodes.add_unregistration(at, event.node_id)

    def _add_client_call(self, call: Call, at: float, call_events: list[events.Event]) -> None:
        method = call.method or ""
        if (decoded := self._decode_client_call(call)) is None:
            self._omitted_counts[method] += method != "getNewApplication"  # each submission has its own
            return
        request, answer = decoded
        is_unknown = call.missed or call.problem == CAPTURE_ENDED
        client_call = ClientCall(Step(at, method, request, None if is_unknown else answer), call.user)
        if method == Method.SUBMIT_APPLICATION and call.application:
            record = self._applications[call.application]
            if record.submission is None:
                record.submission = client_call
                return
        self._calls.append(client_call, sort_key=at)
        self._scheduler.add_client_call(client_call.step)
        if method == "getQueueInfo" and (info := (call.response or {}).get("queueInfo")):
            self._scheduler.add_queue_info(info)
        elif method == "replaceLabelsOnNodes" and answer.ok:
            self._nodes.add_label_change(request)
        elif method == Method.GET_CLUSTER_NODES:
            node_ids = {event.node_id for event in call_events if isinstance(event, events.NodeEvent)}
            if not node_ids <= self._listed_node_ids:  # only the first report of a node is used
                self._listed_node_ids |= node_ids
                for report in (call.response or {}).get("nodeReports", ()):
                    self._nodes.add_report(report)

    def _apply_event(self, call: Call, at: float, event: events.Event) -> None:
        match event:
            case events.ContainerStatusReported(source=events.StatusSource.NODE_HEARTBEAT):
                if self._get_record(event.container_id):
                    self._containers.add_status(at, event)
            case events.ContainerCall(method=Method.START_CONTAINERS, is_accepted=True, token=token):
                if token and token.is_am and self._get_record(event.container_id):
                    self._containers.add_am_launch(at, event.container_id)
            case events.NodeActionReceived():
                self._nodes.add_command(at, event.node_id, event.action)
            case events.NodeStateReported(state="LOST"):
                self._nodes.add_loss(at, event.node_id)
            case events.ApplicationReported(report=report):
                self._scheduler.add_report(report)
                if not report.has_ended or report.application_id in self._applications:
                    self._set_state(report.application_id, report.state)
                    self._add_first_report(call, report.application_id)
                    if not event.is_listed:
                        record = self._applications[report.application_id]
                        record.is_activated = NOT_ACTIVATED_DIAGNOSTICS not in report.diagnostics
                        record.last_inactive_time = record.last_inactive_time if record.is_activated else at
            case events.KillRequested() if (
                call.status == "SUCCESS" and event.application_id in self._applications
            ):
                self._set_state(event.application_id, "KILLED")
            case events.AmFinished() if call.status == "SUCCESS" and call.application:
                self._set_state(call.application, "FINISHED")

    def _get_record(self, id_text: str | None) -> _ApplicationRecord | None:
        application_id = ids.get_application_id(id_text or "")
        return self._applications[application_id] if application_id else None

    def _set_state(self, application_id: str, state: str) -> None:
        record = self._applications[application_id]
        if record.state not in TERMINAL_APPLICATION_STATES:
            record.state = state

    def _add_first_report(self, call: Call, application_id: str) -> None:
        record = self._applications[application_id]
        if not (record.submission or record.first_report):
            response = call.response or {}
            for report in response.get("applications") or [response.get("application_report", {})]:
                if ids.format_application_id(report.get("applicationId", {})) == application_id:
                    record.first_report = report

    def build_session(self, attempts: list[CapturedSession]) -> ClusterSession:
        assumptions = self._assumptions
        self._add_attempts(attempts)
        nodes = self._nodes.build_nodes(self._duration, assumptions)
        applications = tuple(map(self._placement.redirect_submission, self._iter_applications()))
        assumptions += self._placement.list_assumptions()
        if omitted_counts := +self._omitted_counts:
            counts = ", ".join(f"{count:,} {method}" for method, count in sorted(omitted_counts.items()))
            assumptions.append(
                f"These calls are incomplete or cannot be replayed, and are omitted: {counts}."
            )
        queues = self._scheduler.build_queues(applications, nodes, assumptions)
        scheduler = self._scheduler.build_settings(applications, self._nodes.expiry_times)
        return ClusterSession(
            self._duration,
            nodes,
            applications,
            self._calls.to_sorted(),
            queues,
            scheduler,
            tuple(assumptions),
            datetime.fromtimestamp(self._start_time, UTC).isoformat(timespec="milliseconds"),
            tuple(self._restart_detector.restart_times),
        )

    def _add_attempts(self, attempts: list[CapturedSession]) -> None:
        """Add each attempt's session to its application, with times since the start of the recording."""
        unusable_count = 0
        for attempt in attempts:
            try:
                session = self._am_calls.build_session(attempt)
            except EmptySessionError:
                session = None
            if session is None or (record := self._get_record(session.attempt)) is None:
                unusable_count += 1
                continue
            offset = max(attempt.start_time - self._start_time, 0.0)
            steps = [replace(step, at=round(step.at + offset, 6), line=0) for step in session.steps]
            self._scheduler.add_attempt(steps)
            self._nodes.add_grants(steps)
            record.attempts.append(replace(session, steps=SpooledList(steps)))
        if unusable_count:
            self._assumptions.append(
                f"Omitted, with no attempt id or no complete request: {format_count(unusable_count, 'AM')}."
            )
        for record in self._applications.values():  # only the last attempt was running at the kill
            record.attempts[:-1] = [
                replace(
                    session,
                    steps=SpooledList(s for s in session.steps if s.method != Method.KILL_APPLICATION),
                )
                for session in record.attempts[:-1]
            ]

    def _iter_applications(self) -> Iterator[Application]:
        assumed_count = container_count = 0
        for application_id, record in sorted(self._applications.items()):
            is_assumed = record.submission is None
            runs, sizes = self._containers.build_runs(application_id)
            if is_assumed:
                if not (record.attempts or sizes or record.first_report):
                    continue  # only its containers' last statuses are in the recording
                assumed_count += 1
                container_count += _add_assumed_submission(application_id, record, sizes)
            assert record.submission
            application = Application(
                application_id,
                record.submission,
                is_assumed,
                activation_wait=round(max(record.last_inactive_time - record.submission.step.at, 0.0), 6),
                is_activated=record.is_activated,
                attempts=tuple(record.attempts),
            )
            containers = tuple(_mark_am_container(run, application) for run in runs)
            yield replace(
                application, containers=SpooledList(containers), state=_get_final_state(record, containers)
            )
        if assumed_count:
            self._assumptions.append(
                f"{format_count(assumed_count, 'application')} preceded the recording, with "
                f"{format_count(container_count, 'running container')}. Each is submitted first, with "
                "the user, queue and AM size that reports and heartbeats show, or else the defaults. Asks "
                "that were pending then and never granted are unknown."
            )


def _is_first_container(container_id: str) -> bool:
    return container_id.endswith("_000001")


def _mark_am_container(run: ContainerRun, application: Application) -> ContainerRun:
    """Set `is_am`, which needs no captured launch, and remove an end that the RM's own stop caused."""
    is_am = application.is_managed and (run.is_am or _is_first_container(run.id))
    if is_am and run.exit_status == ContainerExitStatus.KILLED_BY_APPMASTER:
        return ContainerRun(run.id, run.node, run.started, is_am=True)
    return run if run.is_am == is_am else replace(run, is_am=is_am)


def _add_assumed_submission(
    application_id: str, record: _ApplicationRecord, running_sizes: dict[str, Resource]
) -> int:
    """Add the submission and the earlier containers to `record`, and return the number of those."""
    session = record.attempts[0] if record.attempts else None
    attempt_id = session.attempt if session else ids.get_attempt_id(min(running_sizes, default=""))
    granted_ids = {
        container.get("id")
        for step in (session.steps if session else ())
        for container in step.response.get("allocated_containers", ())
    }
    sizes = {
        container_id: size
        for container_id, size in running_sizes.items()
        if ids.get_attempt_id(container_id) == attempt_id and container_id not in granted_ids
    }
    container_count, am_id = len(sizes), next(filter(_is_first_container, sizes), None)
    # An AM is never told of its own container's exit.
    is_unmanaged = record.first_report.get("unmanaged_application") or any(
        status.get("container_id") == am_id
        for step in (session.steps if session else ())
        for status in step.response.get("completed_container_statuses", ())
    )
    am_size = sizes.pop(am_id) if am_id and not is_unmanaged else None
    record.submission = mid_stream.build_submission(application_id, record.first_report, session, am_size)
    if sizes and not any(step.method == Method.REGISTER_AM for step in (session.steps if session else ())):
        record.attempts[:1] = [mid_stream.add_running_containers(session or Session((), attempt_id), sizes)]
    return container_count


def _get_final_state(record: _ApplicationRecord, containers: tuple[ContainerRun, ...]) -> str | None:
    """Return the last state shown, or None if an AM's exit or a failed submission may have changed it."""
    if record.state == "FINISHED" and not any(
        step.method == Method.FINISH_AM for session in record.attempts for step in reversed(session.steps)
    ):
        return None  # the recording lacks the call that caused it
    if record.state in TERMINAL_APPLICATION_STATES:
        return record.state
    am_runs = [run for run in containers if run.is_am]
    if am_runs and am_runs[-1].ended is not None:
        return None
    return ACTIVE_STATE if record.state or record.attempts or am_runs else None
