"""The data that all mock applications derive from a recording, and the clock that each keeps over it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from time import monotonic

from yarnsniff.replay.planning.planned_calls import DUPLICATE_OFFSET, PlannedCall
from yarnsniff.replay.planning.planner import Plan
from yarnsniff.replay.server.exchange import is_failed_call
from yarnsniff.replay.server.request_class import (
    AskClass,
    ContainerKey,
    RequestClass,
    RequestDefect,
    UnknownContainer,
)
from yarnsniff.replay.session.nodes import get_node_address, list_recorded_nodes
from yarnsniff.replay.target import Address
from yarnsniff.yarn.decoding.records import decode_container_id
from yarnsniff.yarn.protocols import Fields, Method, Role
from yarnsniff.yarn.records import ANY_LOCATION

_PLACEHOLDER_NODE = Address("node", 0)
_DEFAULT_MAXIMUM_CAPABILITY = {"memory": 8192, "virtual_cores": 4}  # as in yarn-default.xml
# Seconds. Without it, a heartbeat that is slightly earlier than the recorded one would miss its events.
_CLOCK_LEAD = 0.25


class RecordingIndex:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.attempt_id = plan.session.attempt or "appattempt_0_0001_000001"
        self.planned_calls = _assign_timeout_latencies(plan.planned_calls)
        self.nodes = list_recorded_nodes(plan.session) or [_PLACEHOLDER_NODE]
        capabilities = (
            call.step.response.get("maximumCapability")
            for call in plan.planned_calls
            if call.step.method == Method.REGISTER_AM
        )
        self.maximum_capability: Fields = next(filter(None, capabilities), _DEFAULT_MAXIMUM_CAPABILITY)
        self.queue = plan.session.queue or "default"
        self.request_classes = {  # by the index of each `allocate`
            index: self.classify_request(call.step.request, call.response_id_offset, call.step.garbled)
            for index, call in enumerate(self.planned_calls)
            if call.step.method == Method.ALLOCATE
        }

    def get_node(self, message: Fields) -> Address:
        """Return the `nodeId` of `message`, or the first node if it has none, as in a synthetic grant."""
        return get_node_address(message["nodeId"]) if "nodeId" in message else self.nodes[0]

    def classify_request(self, request: Fields, response_id_offset: int, is_malformed: bool) -> RequestClass:
        if is_malformed:
            return RequestClass(RequestDefect.MALFORMED_BODY)
        if response_id_offset > 0:
            return RequestClass(RequestDefect.RESPONSE_ID_AHEAD)
        if response_id_offset < 0:
            return RequestClass(RequestDefect.RESPONSE_ID_BEHIND)
        asks = request.get("ask", ())
        asks = [ask for ask in asks if ask.get("resource_name") == ANY_LOCATION] or asks
        updated_ids = (update.get("container_id") for update in request.get("update_requests", ()))
        return RequestClass(
            asks=frozenset(self._classify_ask(ask) for ask in asks if ask.get("num_containers")),
            released_containers=frozenset(map(self.get_container_key, request.get("release", ()))),
            updated_containers=frozenset(map(self.get_container_key, updated_ids)),
            has_scheduling_requests=bool(request.get("scheduling_requests")),
            has_blacklist_additions=bool(request.get("blacklist_request", {}).get("blacklist_additions")),
        )

    def get_container_key(self, container_id: object) -> ContainerKey:
        """Return the text form of `container_id` if the recording grants it, else NEVER_GRANTED."""
        text = decode_container_id(container_id)
        return text if self.plan.is_granted(text) else UnknownContainer.NEVER_GRANTED

    def _classify_ask(self, ask: Fields) -> AskClass:
        memory, vcores = (
            min(ask.get("capability", {}).get(name, 0), self.maximum_capability.get(name, math.inf) + 1)
            for name in ("memory", "virtual_cores")
        )
        return AskClass(memory, vcores, ask.get("node_label_expression", ""), ask["num_containers"] < 0)


def is_duplicate_allocate(call: PlannedCall) -> bool:
    """Return True if `call` received the previous response again, which `MockScheduler` does unprompted."""
    return (
        call.step.method == Method.ALLOCATE
        and call.response_id_offset == DUPLICATE_OFFSET
        and not is_failed_call(call)
    )


def _assign_timeout_latencies(calls: Sequence[PlannedCall]) -> list[PlannedCall]:
    """Return `calls`, in which the latency of a NO_RESPONSE is the time until the next call of its role."""
    reversed_calls, next_timestamps = [], dict[Role, float]()
    for call in reversed(calls):
        step = call.step
        if step.answer and step.answer.status == "NO_RESPONSE":
            latency = max(next_timestamps.get(call.role, step.at) - step.at, 0.0)
            call = replace(call, step=replace(step, answer=replace(step.answer, latency=latency)))
        next_timestamps[call.role] = step.at
        reversed_calls.append(call)
    return reversed_calls[::-1]


class RecordingClock:
    """The current time in the recording. It is set whenever the client repeats a recorded action."""

    def __init__(self, speed: float) -> None:
        self.speed = speed
        self.seek(0.0)

    def seek(self, timestamp: float) -> None:
        self._origin, self._seek_time = timestamp + _CLOCK_LEAD, monotonic()

    @property
    def now(self) -> float:
        if self.speed == math.inf:
            return math.inf
        return self._origin + (monotonic() - self._seek_time) * self.speed
