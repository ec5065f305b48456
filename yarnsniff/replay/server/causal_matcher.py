"""The scheduler for an arbitrary AM, whose calls differ from the recorded ones.

Recorded responses are split into events. An event is delivered once its timestamp has passed and the AM has
performed the actions that preceded it. A rejection that the recorded request caused is returned for a request
of the same class; any other failure is returned at its timestamp.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple

from yarnsniff.replay.planning.planned_calls import PlannedCall
from yarnsniff.replay.server.exchange import (
    MatchedResponse,
    UnmatchedRequestError,
    is_failed_call,
    qualify_exception_name,
)
from yarnsniff.replay.server.pending_events import PendingEvent, iter_pending_events
from yarnsniff.replay.server.recording_index import RecordingClock, RecordingIndex, is_duplicate_allocate
from yarnsniff.replay.server.request_class import EMPTY_REQUEST, RequestClass, UnknownContainer
from yarnsniff.replay.server.request_matcher import ResourceRequestMatcher
from yarnsniff.replay.server.scheduler import (
    ALLOCATED_CONTAINERS,
    COMPLETED_CONTAINERS,
    LIVE_POSITION,
    PERSISTENT_FIELDS,
    MockScheduler,
    build_unmatched_allocate_error,
    build_unmatched_lifecycle_error,
    merge_response_field,
)
from yarnsniff.replay.session.model import Answer
from yarnsniff.yarn.decoding.records import decode_container_id, decode_status_events
from yarnsniff.yarn.events import StatusSource
from yarnsniff.yarn.exit_status import ContainerExitStatus
from yarnsniff.yarn.protocols import ExceptionName, Fields, Method, Role
from yarnsniff.yarn.state import ClusterState

# These result from the ResourceManager's state, not from the content of a request.
_STATE_EXCEPTIONS = (
    ExceptionName.AM_NOT_REGISTERED,
    ExceptionName.ATTEMPT_NOT_FOUND,
    ExceptionName.STANDBY,
    ExceptionName.RETRIABLE,
    ExceptionName.INVALID_TOKEN,
)
# After this many empty heartbeats without an event, the AM is not expected to perform the recorded actions.
_MAX_IDLE_HEARTBEAT_COUNT = 10


class _RecordedRejection(NamedTuple):
    call_index: int
    previous_accepted_index: int  # of the last accepted request of the same class, or -1


class CausalMatcher(MockScheduler):
    def __init__(self, recording: RecordingIndex, live_state: ClusterState, clock: RecordingClock) -> None:
        super().__init__(recording, live_state)
        self._calls, self._clock = recording.planned_calls, clock
        self._request_matcher = ResourceRequestMatcher(recording.plan, live_state, clock)
        self._timeline: deque[int] = deque()  # indexes of the calls that take effect at their timestamps
        self._lifecycle_indexes: dict[str, deque[int]] = defaultdict(deque)  # of registers and finishes
        self._rejections: dict[RequestClass, deque[_RecordedRejection]] = defaultdict(deque)
        self._last_accepted_indexes: dict[RequestClass, int] = {}
        self._pending_events: list[PendingEvent] = []
        self._persistent_failure: MatchedResponse | None = None  # returned for every `allocate`
        self._idle_heartbeat_count = 0
        for index, call in enumerate(self._calls):
            if call.role in (Role.RM, Role.CLIENT) and not is_duplicate_allocate(call):
                self._add_recorded_call(index, call)

    def _add_recorded_call(self, index: int, call: PlannedCall) -> None:
        method, request_class = call.step.method, self.recording.request_classes.get(index, EMPTY_REQUEST)
        if method in (Method.REGISTER_AM, Method.FINISH_AM):
            self._lifecycle_indexes[method].append(index)
        if method == Method.ALLOCATE and request_class != EMPTY_REQUEST and _is_rejected_request(call):
            accepted_index = self._last_accepted_indexes.get(request_class, -1)
            self._rejections[request_class].append(_RecordedRejection(index, accepted_index))
        elif method in (Method.ALLOCATE, Method.KILL_APPLICATION) or (
            method == Method.FINISH_AM and not is_failed_call(call)
        ):
            self._timeline.append(index)
            if not is_failed_call(call):
                self._last_accepted_indexes[request_class] = index

    def kill_application(self) -> None:
        """Fail every further `allocate` with ApplicationAttemptNotFoundException, as recorded if possible."""
        super().kill_application()
        exception = ExceptionName.ATTEMPT_NOT_FOUND
        recorded_failures = (
            MatchedResponse.from_planned_call(call) for call in self._calls if _has_exception(call, exception)
        )
        default = Answer("ERROR", {}, qualify_exception_name(exception), "the application was killed")
        self._persistent_failure = next(recorded_failures, MatchedResponse(default))

    def match_lifecycle_call(self, method: str) -> MatchedResponse:
        """Return the next recorded response. The last one repeats, unless it is a successful register."""
        indexes = self._lifecycle_indexes[method]
        if not indexes:
            raise build_unmatched_lifecycle_error(method)
        index = indexes[0]
        call = self._calls[index]
        if len(indexes) > 1 or (method == Method.REGISTER_AM and not is_failed_call(call)):
            indexes.popleft()
        if is_failed_call(call):
            return MatchedResponse.from_planned_call(call)
        if method == Method.FINISH_AM or not self.is_registered:
            while self._timeline and self._timeline[0] <= index:
                self._timeline.popleft()
        self._clock.seek(call.step.at)
        if method == Method.REGISTER_AM and not self.is_killed:
            self._persistent_failure = None
        if method == Method.FINISH_AM and self.final_status and indexes[0] == index:
            return MatchedResponse.from_body({"isUnregistered": True})  # otherwise the AM retries forever
        return MatchedResponse.from_planned_call(call)

    def match_allocate(self, request: Fields, request_class: RequestClass) -> MatchedResponse:
        if self._persistent_failure:
            return self._persistent_failure
        if not self.is_registered:
            return self._match_unregistered_allocate()
        if failure := self._pop_rejection(request_class) or self._pop_due_failure():
            return failure
        self._validate_request(request, request_class)
        notes = self._request_matcher.match_requests(request)
        elapsed_responses = list(self._advance_timeline())
        events = self._pop_deliverable_events()
        response: Fields = {
            name: value
            for elapsed in elapsed_responses
            for name, value in elapsed.answer.response.items()
            if name in PERSISTENT_FIELDS
        }
        for event in events:
            merge_response_field(response, event.field, event.value)
        self.record_allocate(request, response)
        notes += self._complete_released_containers(request, response)
        is_idle = not events and request_class == EMPTY_REQUEST
        self._idle_heartbeat_count = self._idle_heartbeat_count + 1 if is_idle else 0
        slowest = sorted(elapsed_responses, key=lambda elapsed: elapsed.answer.latency or 0.0)[-1:]
        event_sources = [  # they contribute their lines, but not their latencies
            MatchedResponse(Answer("SUCCESS"), MatchedResponse.from_planned_call(event.call).lines)
            for event in events
        ]
        return MatchedResponse.merge(response, [*slowest, *event_sources], "; ".join(notes) or None)

    def _match_unregistered_allocate(self) -> MatchedResponse:
        if self._timeline and _has_exception(
            call := self._calls[self._timeline[0]], ExceptionName.AM_NOT_REGISTERED
        ):
            return MatchedResponse.from_planned_call(call)
        raise UnmatchedRequestError(
            "the recording has no allocate before the register", ExceptionName.AM_NOT_REGISTERED
        )

    def _pop_rejection(self, request_class: RequestClass) -> MatchedResponse | None:
        """Return the next rejection of `request_class`, once the acceptances before it have elapsed.

        The last rejection repeats, unless a later request of the class was accepted.
        """
        rejections = self._rejections.get(request_class)
        if not rejections or (self._timeline and self._timeline[0] <= rejections[0].previous_accepted_index):
            return None
        index = rejections[0].call_index
        if len(rejections) > 1 or self._last_accepted_indexes.get(request_class, -1) > index:
            rejections.popleft()
        return MatchedResponse.from_planned_call(self._calls[index])

    def _pop_due_failure(self) -> MatchedResponse | None:
        """Return the failure whose timestamp has passed, once earlier events are delivered or timed out.

        It persists if it demands a recorded re-registration, or if no `allocate` was recorded after it.
        """
        call = self._peek_due_call()
        awaits_delivery = self._pending_events and self._idle_heartbeat_count < _MAX_IDLE_HEARTBEAT_COUNT
        if not (call and is_failed_call(call)) or awaits_delivery:
            return None
        index, failure = self._timeline.popleft(), MatchedResponse.from_planned_call(call)
        is_resync = _has_exception(call, ExceptionName.AM_NOT_REGISTERED) and any(
            register_index > index for register_index in self._lifecycle_indexes[Method.REGISTER_AM]
        )
        if is_resync or all(self._calls[later].step.method != Method.ALLOCATE for later in self._timeline):
            self._persistent_failure = failure
        return failure

    def _peek_due_call(self) -> PlannedCall | None:
        """Return the next call if its timestamp has passed. Finishes are dropped once the AM has finished."""
        while self._timeline:
            call = self._calls[self._timeline[0]]
            if not (call.step.method == Method.FINISH_AM and self.final_status):
                return call if call.step.at <= self._clock.now else None
            self._timeline.popleft()
        return None

    def _validate_request(self, request: Fields, request_class: RequestClass) -> None:
        """Raise UnmatchedRequestError if the recording does not determine the response to `request`."""
        accepted_classes = self._last_accepted_indexes
        is_invalid = (
            request_class.defect or UnknownContainer.NEVER_GRANTED in request_class.released_containers
        )
        if is_invalid and request_class not in accepted_classes:
            raise build_unmatched_allocate_error(request_class)
        for update in request.get("update_requests", ()):
            container_id = decode_container_id(update.get("container_id"))
            if not any(container_id in accepted.updated_containers for accepted in accepted_classes):
                raise UnmatchedRequestError(f"the recording has no update of {container_id}")
        if self._idle_heartbeat_count >= _MAX_IDLE_HEARTBEAT_COUNT:
            self._request_matcher.check_outstanding()

    def _advance_timeline(self) -> Iterator[MatchedResponse]:
        """Queue the events of each due heartbeat and yield its response. Stop at a failure or a finish."""
        while (call := self._peek_due_call()) and not (
            is_failed_call(call) or call.step.method == Method.FINISH_AM
        ):
            self._timeline.popleft()
            if call.step.method == Method.KILL_APPLICATION:
                self.is_killed = True
            else:
                self._pending_events += iter_pending_events(self.recording.plan, call)
                yield MatchedResponse.from_planned_call(call)

    def _pop_deliverable_events(self) -> list[PendingEvent]:
        """Remove and return the due events whose conditions are met. A grant needs an outstanding request."""
        deliverable, retained, now = [], [], self._clock.now
        outstanding_counts = self._request_matcher.get_outstanding_counts()
        for event in self._pending_events:
            if event.call.step.at > now:
                retained.append(event)
            elif event.field == ALLOCATED_CONTAINERS:
                if container := self._request_matcher.grant_container(event.value[0], outstanding_counts):
                    deliverable.append(event._replace(value=[container]))
                else:
                    retained.append(event)
            elif not self._is_redundant_exit(event):
                is_ready = all(condition.is_met(self.live_state) for condition in event.conditions)
                (deliverable if is_ready else retained).append(event)
        self._pending_events = retained
        return deliverable

    def _is_redundant_exit(self, event: PendingEvent) -> bool:
        if event.field != COMPLETED_CONTAINERS:
            return False
        return self.live_state.get_exit(decode_container_id(event.value[0].get("container_id"))) is not None

    def _complete_released_containers(self, request: Fields, response: Fields) -> list[str]:
        """Add to `response` the exit of each released container that the recorded AM did not release.

        Any ResourceManager would report that exit. Returns a note for each.
        """
        state, notes = self.live_state, []
        for container_id in map(decode_container_id, request.get("release", ())):
            history = self.recording.plan.container_histories.get(container_id)
            is_running = state.get_grant(container_id) and not state.get_exit(container_id)
            if history and history.released is None and is_running:
                status = {
                    "container_id": container_id,
                    "state": "C_COMPLETE",
                    "exit_status": ContainerExitStatus.ABORTED.value,
                    "diagnostics": "Container released by application",
                }
                merge_response_field(response, COMPLETED_CONTAINERS, [status])
                state.apply_events(decode_status_events([status], StatusSource.ALLOCATE), LIVE_POSITION)
                notes.append(f"assumed: {container_id} exits as released; the recording has no such release")
        return notes


def _has_exception(call: PlannedCall, exception: ExceptionName) -> bool:
    return call.step.answer is not None and call.step.answer.has_exception(exception)


def _is_rejected_request(call: PlannedCall) -> bool:
    """Return True if `call` failed because of the content of its request."""
    answer = call.step.answer
    return (
        answer is not None
        and answer.status == "ERROR"
        and not any(map(answer.has_exception, _STATE_EXCEPTIONS))
    )
