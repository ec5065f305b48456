"""Serves ContainerManagementProtocol and LocalizationProtocol.

Recorded responses are indexed by method and container, so the client's order and batching do not matter.
"""

import math
from collections import Counter, defaultdict
from typing import Any, NamedTuple

from yarnsniff.replay.planning.allowlist import sanitize_link_name
from yarnsniff.replay.planning.planned_calls import PlannedCall
from yarnsniff.replay.server.exchange import (
    DecodedRequest,
    MatchedResponse,
    UnmatchedRequestError,
    is_failed_call,
)
from yarnsniff.replay.server.pending_events import DeliveryCondition, LifecycleStep
from yarnsniff.replay.server.recording_index import RecordingClock, RecordingIndex
from yarnsniff.replay.server.request_class import ContainerKey, UnknownContainer
from yarnsniff.replay.server.scheduler import LIVE_POSITION
from yarnsniff.replay.session.bodies import find_container_ids, find_messages
from yarnsniff.replay.session.model import get_session_methods
from yarnsniff.yarn.decoding.records import decode_resource_location
from yarnsniff.yarn.events import ContainerCall
from yarnsniff.yarn.protocols import READ_ONLY_NODE_METHODS, Fields, Method, Role
from yarnsniff.yarn.records import ResourceLocation
from yarnsniff.yarn.state import ClusterState

_SUCCEEDED_REQUESTS, _FAILED_REQUESTS = "succeeded_requests", "failed_requests"


class _ResponseKey(NamedTuple):
    method: str
    container: ContainerKey | None  # None for a call that names no container


class _RecordedResponse(NamedTuple):
    call_index: int
    call: PlannedCall
    container_id: str | None


class MockNodeManager:
    """Without a `clock`, as in a replay, each call receives the next recorded response."""

    def __init__(
        self, recording: RecordingIndex, live_state: ClusterState, clock: RecordingClock | None
    ) -> None:
        self._recording, self._live_state, self._clock = recording, live_state, clock
        self._methods = get_session_methods(recording.plan.session.era)
        self._responses: dict[_ResponseKey, list[_RecordedResponse]] = defaultdict(list)
        self._consumed_counts = Counter[_ResponseKey]()
        self._client_resources: dict[ResourceLocation, Fields] = {}  # by recorded location
        self._pending_downloads: list[Fields] = []
        for index, call in enumerate(recording.planned_calls):
            if call.role in (Role.NODE, Role.LOCALIZER) and (clock or not call.skip_reason):
                self._add_recorded_call(index, call)

    def _add_recorded_call(self, index: int, call: PlannedCall) -> None:
        for container_id in _list_ids_or_none(call.containers):
            response = _RecordedResponse(index, call, container_id)
            self._responses[_ResponseKey(call.step.method, container_id)].append(response)
            if container_id and not self._recording.plan.is_granted(container_id) and _is_rejection(call):
                self._responses[_ResponseKey(call.step.method, UnknownContainer.NEVER_GRANTED)].append(
                    response
                )

    def handle_request(self, request: DecodedRequest) -> MatchedResponse:
        """Return the merged responses for the containers of `request`, or the first that is a failure."""
        method = self._methods[request.method]
        container_ids = _list_ids_or_none(find_container_ids(method.request_type, request.body))
        keys = [self._find_response_key(request, container_id) for container_id in container_ids]
        if method.role == Role.LOCALIZER:
            return self._match_localizer_heartbeat(keys[0], request.body)
        indexes = [self._select_response_index(key) for key in keys]
        matches = []
        for container_id, key, index in zip(container_ids, keys, indexes, strict=True):
            self._consumed_counts[key] = index + 1
            matches.append(self._extract_container_response(self._responses[key][index], container_id))
        if failure := next((match for match in matches if not match.answer.ok), None):
            return failure
        self._record_client_resources(request, container_ids)
        return _merge_responses(matches)

    def pop_pending_downloads(self) -> list[Fields]:
        """Remove and return the resources of a replay that a node would download."""
        downloads, self._pending_downloads = self._pending_downloads, []
        return downloads

    def _find_response_key(self, request: DecodedRequest, container_id: str | None) -> _ResponseKey:
        """Return the key of `container_id`. Ids that were never granted share the recorded rejections."""
        for container in (container_id, container_id and self._recording.get_container_key(container_id)):
            if (key := _ResponseKey(request.method, container)) in self._responses:
                return key
        if request.is_malformed:
            raise UnmatchedRequestError.from_malformed_request()
        raise UnmatchedRequestError(
            f"the recording has no {request.method} for {container_id or 'no container'}"
        )

    def _select_response_index(self, key: _ResponseKey) -> int:
        """Return the index of the next response, or of the current one for a query. The last repeats."""
        responses = self._responses[key]
        next_index = min(self._consumed_counts[key], len(responses) - 1)
        if not self._clock:
            return next_index
        if key.method not in READ_ONLY_NODE_METHODS:
            self._clock.seek(responses[next_index].call.step.at)
            return next_index
        indexes = [
            index
            for index, response in enumerate(responses)
            if not self._awaits_stop(response, key.container)
        ]
        if not indexes:
            raise UnmatchedRequestError(
                f"the recording has {key.method} for {key.container} only after its stop"
            )
        if self._clock.speed == math.inf:
            return next((index for index in indexes if index >= next_index), indexes[-1])
        due_indexes = (index for index in indexes if responses[index].call.step.at <= self._clock.now)
        return max(due_indexes, default=indexes[0])

    def _awaits_stop(self, response: _RecordedResponse, container: ContainerKey | None) -> bool:
        """Return True if `response` follows a recorded stop of `container` that the client has not sent."""
        plan = self._recording.plan
        history = plan.container_histories.get(container) if isinstance(container, str) else None
        if not (history and history.stopped) or plan.planned_calls[history.stopped.index].synthetic_reason:
            return False
        is_stopped = DeliveryCondition(history.id, LifecycleStep.STOP).is_met(self._live_state)
        return response.call_index >= history.stopped.index and not is_stopped

    def _extract_container_response(
        self, recorded: _RecordedResponse, container_id: str | None
    ) -> MatchedResponse:
        """Return the part of `recorded` that concerns its container, with `container_id` as the id."""
        match, method = MatchedResponse.from_planned_call(recorded.call), recorded.call.step.method
        if is_failed_call(recorded.call) or container_id is None:
            return match
        if method in (Method.START_CONTAINERS, Method.STOP_CONTAINERS):
            self._live_state.apply_events(
                [ContainerCall(container_id, method, True, None, ())], LIVE_POSITION
            )
        body = dict(match.answer.response)
        for field, value in body.items():
            if isinstance(value, list):
                items = (item for item in value if _get_container_id(item) in (recorded.container_id, None))
                body[field] = [_replace_container_id(item, container_id) for item in items]
        response_fields = self._methods[method].response_type.descriptor.fields_by_name
        if _SUCCEEDED_REQUESTS in response_fields and not body.get(_FAILED_REQUESTS):
            body[_SUCCEEDED_REQUESTS] = [container_id]
        return match.with_body(body)

    def _record_client_resources(self, request: DecodedRequest, container_ids: list[str | None]) -> None:
        """Map each resource in recorded heartbeats to the resource in `request` with the same link name."""
        descriptor = self._methods[request.method].request_type.descriptor
        entries = find_messages(descriptor, request.body, "StringLocalResourceMapProto")
        resources = {entry.get("key"): entry["value"] for entry in entries if "value" in entry}
        histories = self._recording.plan.container_histories
        for history in filter(None, (histories.get(container_id or "") for container_id in container_ids)):
            for entry in history.localization.declared_resources:
                location, link_name = decode_resource_location(entry.get("value", {})), entry.get("key")
                if link_name not in resources:
                    link_name = sanitize_link_name(link_name or "")  # as a replay sends it
                if link_name not in resources:
                    continue
                if location in history.localization.reported_resources:
                    self._client_resources[location] = resources[link_name]
                elif history.localization.heartbeats:
                    continue  # the recorded localizer did not request it
                if not self._clock:
                    self._pending_downloads.append(resources[link_name])

    def _match_localizer_heartbeat(self, key: _ResponseKey, request: Fields) -> MatchedResponse:
        """Return the response to the next recorded heartbeat with equivalent fetch statuses.

        A localizer that has not yet finished the recorded fetch receives LIVE.
        """
        calls = [response.call for response in self._responses[key]]
        next_index, statuses = self._consumed_counts[key], _list_finished_statuses(request)
        last_action = _get_action(calls[-1])
        if next_index == len(calls) and (is_failed_call(calls[-1]) or not statuses or last_action == "DIE"):
            return MatchedResponse.from_planned_call(calls[-1]).with_body({"action": last_action})
        if not statuses and _list_finished_statuses(calls[next_index].step.request):
            return MatchedResponse.from_body({"action": "LIVE"})
        indexes = (
            index
            for index in range(next_index, len(calls))
            if _are_equivalent_statuses(statuses, _list_finished_statuses(calls[index].step.request))
        )
        if (index := next(indexes, None)) is None:
            raise UnmatchedRequestError(
                f"the recording has no heartbeat of {key.container} with {', '.join(statuses)}"
            )
        self._consumed_counts[key], match = index + 1, MatchedResponse.from_planned_call(calls[index])
        specs = [
            self._replace_resource(spec)
            for call in calls[next_index : index + 1]
            for spec in call.step.response.get("resources", ())
        ]
        return match.with_body({"action": "LIVE"} | match.answer.response | {"resources": specs})

    def _replace_resource(self, spec: Fields) -> Fields:
        """Return `spec` with the client's resource or a local path, so that no recorded URL is fetched."""
        recorded = spec.get("resource", {})
        location = decode_resource_location(recorded)
        local = recorded | {"resource": {"scheme": "file", "port": -1, "file": location.path}}
        return spec | {"resource": self._client_resources.get(location, local)}


def _merge_responses(matches: list[MatchedResponse]) -> MatchedResponse:
    """Merge successful responses. A repeated field receives the union of their elements."""
    body: Fields = {}
    for match in matches:
        for field, value in match.answer.response.items():
            if isinstance(value, list):
                existing = body.get(field, [])
                value = [*existing, *(item for item in value if item not in existing)]
            body[field] = value
    return MatchedResponse.merge(body, matches, next((match.note for match in matches if match.note), None))


def _list_ids_or_none(container_ids: list[str]) -> list[str | None]:
    return list(container_ids) or [None]


def _is_rejection(call: PlannedCall) -> bool:
    response = call.step.response
    return is_failed_call(call) or _FAILED_REQUESTS in response or response == {"action": "DIE"}


def _get_container_id(item: Any) -> Any:
    """Return the container id of `item`, which is a message or is itself an id."""
    return item.get("container_id") if isinstance(item, dict) else item


def _replace_container_id(item: Any, container_id: str) -> Any:
    if not isinstance(item, dict):
        return container_id
    return item | {"container_id": container_id} if "container_id" in item else item


def _get_action(call: PlannedCall) -> Any:
    return call.step.response.get("action", "LIVE")


def _are_equivalent_statuses(live: list[str], recorded: list[str]) -> bool:
    """Compare the unsuccessful statuses only, because timing decides which fetches share a heartbeat."""
    return set(live) - {"FETCH_SUCCESS"} == set(recorded) - {"FETCH_SUCCESS"} and bool(live) == bool(recorded)


def _list_finished_statuses(heartbeat: Fields) -> list[str]:
    statuses = (str(fetch.get("status", "no status")) for fetch in heartbeat.get("resources", ()))
    return sorted(status for status in statuses if status != "FETCH_PENDING")
