"""One playback of the recording, under an application id of its own."""

import re
from dataclasses import replace
from typing import Any

import orjson

from yarnsniff.replay.server.causal_matcher import CausalMatcher
from yarnsniff.replay.server.exchange import DecodedRequest, MatchedResponse, UnmatchedRequestError
from yarnsniff.replay.server.node_manager import MockNodeManager
from yarnsniff.replay.server.recording_index import RecordingClock, RecordingIndex
from yarnsniff.replay.server.scheduler import MockScheduler
from yarnsniff.replay.server.sequential_matcher import SequentialMatcher
from yarnsniff.yarn import ids
from yarnsniff.yarn.protocols import Fields, Role
from yarnsniff.yarn.state import ClusterState


class MockApplication:
    """Translates ids between the client and the recording; the scheduler and nodes see only recorded ids.

    `is_sequential` is for a replay, which itself keeps the recorded order and timing.
    """

    def __init__(self, recording: RecordingIndex, application_id: str, is_sequential: bool = False) -> None:
        self.application_id, self.is_sequential = application_id, is_sequential
        recorded_id = ids.get_application_id(recording.attempt_id) or ""
        self._recorded_id_suffix = recorded_id.removeprefix("application_")
        self._live_id_suffix = application_id.removeprefix("application_")
        self.attempt_id: str = self._to_live_ids(recording.attempt_id)
        live_state = ClusterState()
        clock = None if is_sequential else RecordingClock(recording.plan.options.speed)
        self.scheduler: MockScheduler = (
            CausalMatcher(recording, live_state, clock) if clock else SequentialMatcher(recording, live_state)
        )
        self.node_manager = MockNodeManager(recording, live_state, clock)

    def handle_request(self, role: Role, request: DecodedRequest) -> MatchedResponse:
        body = _replace_id_suffix(request.body, self._live_id_suffix, self._recorded_id_suffix)
        service = self.scheduler if role == Role.RM else self.node_manager
        try:
            match = service.handle_request(replace(request, body=body))
        except UnmatchedRequestError as error:
            raise UnmatchedRequestError(self._to_live_ids(str(error)), error.exception) from None
        response, message, note = self._to_live_ids([match.answer.response, match.answer.error, match.note])
        answer = replace(match.answer, response=response, error=message)
        if self.is_sequential and answer.status == "NO_RESPONSE":
            answer = replace(answer, latency=None)  # the replay itself waits until its next call
        return MatchedResponse(answer, match.lines, note)

    def build_container_reports(self) -> list[Fields]:
        """Return the id and priority of each container that the next responses grant."""
        return [
            {
                "container_id": self._to_live_ids(container.get("id")),
                "priority": container.get("priority", {}),
            }
            for container in self.scheduler.list_upcoming_containers()
        ]

    def _to_live_ids(self, value: Any) -> Any:
        return _replace_id_suffix(value, self._recorded_id_suffix, self._live_id_suffix)


def _replace_id_suffix(value: Any, old_suffix: str, new_suffix: str) -> Any:
    """Replace TIMESTAMP_NUMBER in every id in the JSON-compatible `value`, including ids inside messages."""
    pattern = rf"(?<=_){old_suffix}(?![0-9])".encode()
    return orjson.loads(re.sub(pattern, new_suffix.encode(), orjson.dumps(value)))
