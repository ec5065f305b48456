"""The scheduler for a replay, which sends the recorded calls in their order, plus extra heartbeats."""

from collections import deque
from itertools import islice

from yarnsniff.replay.planning.planned_calls import PlannedCall
from yarnsniff.replay.server.exchange import MatchedResponse, is_failed_call
from yarnsniff.replay.server.recording_index import RecordingIndex, is_duplicate_allocate
from yarnsniff.replay.server.request_class import EMPTY_REQUEST, RequestClass
from yarnsniff.replay.server.scheduler import (
    ALLOCATED_CONTAINERS,
    COMPLETED_CONTAINERS,
    MockScheduler,
    build_unmatched_allocate_error,
    build_unmatched_lifecycle_error,
    merge_response_field,
)
from yarnsniff.yarn.decoding.records import decode_container_id
from yarnsniff.yarn.protocols import Fields, Method, Role
from yarnsniff.yarn.state import ClusterState

_LOOKAHEAD_CALL_COUNT = 20


class SequentialMatcher(MockScheduler):
    """Responds to each call with the next recorded call of the same method and request class."""

    def __init__(self, recording: RecordingIndex, live_state: ClusterState) -> None:
        super().__init__(recording, live_state)
        self._pending_indexes = deque(
            index
            for index, call in enumerate(recording.planned_calls)
            if call.role in (Role.RM, Role.CLIENT) and not (call.skip_reason or is_duplicate_allocate(call))
        )

    def kill_application(self) -> None:
        super().kill_application()
        self._pop_calls_through(Method.KILL_APPLICATION)

    def match_lifecycle_call(self, method: str) -> MatchedResponse:
        if calls := self._pop_calls_through(method):
            return MatchedResponse.from_planned_call(calls[-1])
        raise build_unmatched_lifecycle_error(method)

    def match_allocate(self, request: Fields, request_class: RequestClass) -> MatchedResponse:
        pending = self._pending_indexes
        next_class = self.recording.request_classes.get(pending[0]) if pending else None
        if request_class == EMPTY_REQUEST and next_class != EMPTY_REQUEST:
            return self._match_extra_heartbeat()
        calls = self._pop_calls_through(Method.ALLOCATE, request_class)
        if not calls:
            raise build_unmatched_allocate_error(request_class)
        if is_failed_call(calls[-1]):
            return MatchedResponse.from_planned_call(calls[-1])
        sources = [
            MatchedResponse.from_planned_call(call)
            for call in calls
            if call.step.method == Method.ALLOCATE and not is_failed_call(call)
        ]
        response: Fields = {}
        for source in sources:
            for name, value in source.answer.response.items():
                merge_response_field(response, name, value)
        return MatchedResponse.merge(response | self._deliver_new_events(response), sources, sources[-1].note)

    def list_upcoming_containers(self) -> list[Fields]:
        responses = self._list_upcoming_responses()
        return [container for response in responses for container in response.get(ALLOCATED_CONTAINERS, ())]

    def _list_upcoming_responses(self) -> list[Fields]:
        indexes = islice(self._pending_indexes, _LOOKAHEAD_CALL_COUNT)
        return [self.recording.planned_calls[index].step.response for index in indexes]

    def _match_extra_heartbeat(self) -> MatchedResponse:
        """Return what a replay polls for: the next response's grants, and its containers' next exits."""
        responses = self._list_upcoming_responses()
        if not responses:
            return MatchedResponse.from_body({})
        statuses = [
            status
            for response in responses
            for status in response.get(COMPLETED_CONTAINERS, ())
            if self.live_state.get_grant(decode_container_id(status.get("container_id")))
        ]
        containers = responses[0].get(ALLOCATED_CONTAINERS, ())
        events = self._deliver_new_events({ALLOCATED_CONTAINERS: containers, COMPLETED_CONTAINERS: statuses})
        return MatchedResponse.from_body(events)

    def _deliver_new_events(self, response: Fields) -> Fields:
        """Return the grants and exits of `response` that the client lacks, and record them as delivered."""
        events: Fields = {}
        for field, id_field, get_delivered in (
            (ALLOCATED_CONTAINERS, "id", self.live_state.get_grant),
            (COMPLETED_CONTAINERS, "container_id", self.live_state.get_exit),
        ):
            items = {decode_container_id(item.get(id_field)): item for item in response.get(field, ())}
            events[field] = [item for container_id, item in items.items() if not get_delivered(container_id)]
        if any(events.values()):
            self.record_allocate({}, events)
        return events

    def _pop_calls_through(self, method: str, request_class: RequestClass | None = None) -> list[PlannedCall]:
        """Remove and return the pending calls up to and including the first match, if there is one."""
        calls, request_classes = self.recording.planned_calls, self.recording.request_classes
        for call_count, index in enumerate(self._pending_indexes, 1):
            if calls[index].step.method == method and request_classes.get(index) == request_class:
                return [calls[self._pending_indexes.popleft()] for _ in range(call_count)]
        return []
