"""The part of ApplicationMasterProtocol that is the same for every client: response ids and NM tokens."""

from abc import ABC, abstractmethod
from dataclasses import replace

from yarnsniff.replay.planning.planned_calls import DUPLICATE_OFFSET
from yarnsniff.replay.server.exchange import DecodedRequest, MatchedResponse, UnmatchedRequestError
from yarnsniff.replay.server.recording_index import RecordingIndex
from yarnsniff.replay.server.request_class import RequestClass, RequestDefect
from yarnsniff.replay.session.model import Answer, Step
from yarnsniff.replay.target import Address
from yarnsniff.yarn.position import Position
from yarnsniff.yarn.protocols import ExceptionName, Fields, Method
from yarnsniff.yarn.state import ClusterState

ALLOCATED_CONTAINERS, COMPLETED_CONTAINERS = "allocated_containers", "completed_container_statuses"
# These fields of an `allocate` response keep their values until they are recorded again. Others are events.
PERSISTENT_FIELDS = ("limit", "num_cluster_nodes", "application_priority", "enhanced_headroom")
# These are never copied: the first two are generated, and the third contains a recorded address.
EXCLUDED_FIELDS = ("response_id", "nm_tokens", "collector_info")
# The position of every event in a live state, which is only asked whether an event has occurred.
LIVE_POSITION = Position(0, 0.0)


class MockScheduler(ABC):
    """Subclasses select the recorded responses. `live_state` holds what the client has sent and received."""

    def __init__(self, recording: RecordingIndex, live_state: ClusterState) -> None:
        self.recording, self.live_state = recording, live_state
        self.is_registered = self.is_killed = False
        self.final_status: str | None = None
        self._response_id = 0
        self._persistent_values: Fields = {
            "limit": recording.maximum_capability,
            "num_cluster_nodes": len(recording.nodes),
        }
        self._previous_response: MatchedResponse | None = None
        self._nodes_with_token: set[Address] = set()

    @abstractmethod
    def match_lifecycle_call(self, method: str) -> MatchedResponse:
        """Return the response to a register or a finish."""

    @abstractmethod
    def match_allocate(self, request: Fields, request_class: RequestClass) -> MatchedResponse:
        """Return the response to an `allocate` that is not a duplicate."""

    def list_upcoming_containers(self) -> list[Fields]:
        """Return the containers that are allocated for the next responses."""
        raise UnmatchedRequestError("getContainers is supported only for a replay")

    def kill_application(self) -> None:
        self.is_killed = self.final_status is None

    def handle_request(self, request: DecodedRequest) -> MatchedResponse:
        if request.method == Method.ALLOCATE:
            return self._handle_allocate(request)
        match = self.match_lifecycle_call(request.method)
        if not match.answer.ok:
            return match
        if request.method == Method.FINISH_AM:
            self.final_status = request.body.get("final_application_status", "APP_UNDEFINED")
            return match.with_body({"isUnregistered": True} | match.answer.response)
        self.is_registered, self._response_id, self._previous_response = True, 0, None
        self._nodes_with_token.clear()
        defaults = {"maximumCapability": self.recording.maximum_capability, "queue": self.recording.queue}
        return match.with_body(defaults | match.answer.response)

    def record_allocate(self, request: Fields, response: Fields) -> None:
        """Apply a successful `allocate` to `live_state`."""
        step = Step(0, Method.ALLOCATE, request, Answer("SUCCESS", response))
        self.live_state.apply_events(step.decode_events(), LIVE_POSITION)

    def _handle_allocate(self, request: DecodedRequest) -> MatchedResponse:
        offset = request.body.get("response_id", 0) - self._response_id
        if offset == DUPLICATE_OFFSET and (previous := self._previous_response) and not request.is_malformed:
            note = "duplicate request, so the previous response is repeated"
            return MatchedResponse(replace(previous.answer, latency=None), previous.lines, note)
        request_class = self.recording.classify_request(request.body, offset, request.is_malformed)
        match = self.match_allocate(request.body, request_class)
        if not match.answer.ok:
            return match
        self._response_id += 1
        body = {name: value for name, value in match.answer.response.items() if name not in EXCLUDED_FIELDS}
        self._persistent_values |= {name: body[name] for name in PERSISTENT_FIELDS if name in body}
        generated = {"response_id": self._response_id, "nm_tokens": self._issue_nm_tokens(body)}
        self._previous_response = match.with_body(self._persistent_values | body | generated)
        return self._previous_response

    def _issue_nm_tokens(self, response: Fields) -> list[Fields]:
        """Return an entry for each node of `response` without a token yet. The encoder signs it."""
        containers = (
            *response.get(ALLOCATED_CONTAINERS, ()),
            *response.get("containers_from_previous_attempts", ()),
        )
        nodes = sorted(set(map(self.recording.get_node, containers)) - self._nodes_with_token)
        self._nodes_with_token.update(nodes)
        return [{"nodeId": node._asdict()} for node in nodes]


def build_unmatched_allocate_error(request_class: RequestClass) -> UnmatchedRequestError:
    if request_class.defect is None:
        return UnmatchedRequestError("the recording has no allocate with such asks, releases or updates")
    if request_class.defect is RequestDefect.MALFORMED_BODY:
        return UnmatchedRequestError.from_malformed_request()
    direction = "ahead" if request_class.defect is RequestDefect.RESPONSE_ID_AHEAD else "behind"
    return UnmatchedRequestError(
        f"the recording has no allocate with a response id that is {direction}",
        ExceptionName.INVALID_AM_REQUEST,
    )


def build_unmatched_lifecycle_error(method: str) -> UnmatchedRequestError:
    qualifier = "further " if method == Method.REGISTER_AM else ""
    return UnmatchedRequestError(f"the recording has no {qualifier}{method}")


def merge_response_field(response: Fields, name: str, value: object) -> None:
    """Extend the repeated field `name` of `response` with `value`, or replace the singular one."""
    if isinstance(value, list):
        response.setdefault(name, []).extend(value)
    else:
        response[name] = value
