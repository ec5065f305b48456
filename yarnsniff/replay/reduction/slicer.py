"""Removes calls from a session so that the remainder is a session that could have been recorded.

The dependencies of a selected call are kept, without their parts for other containers. The grants and exits
of a removed heartbeat move to the next one, unless the request or call that caused them is removed.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from yarnsniff.replay.planning.planned_calls import DUPLICATE_OFFSET, PlannedCall, SyntheticReason
from yarnsniff.replay.planning.planner import Plan
from yarnsniff.replay.session.bodies import find_container_ids
from yarnsniff.replay.session.model import Session, Step, get_session_methods
from yarnsniff.schema import BodyType
from yarnsniff.yarn.decoding.applications import has_am_command
from yarnsniff.yarn.decoding.legacy import denormalize_request, replace_response_fields
from yarnsniff.yarn.decoding.records import (
    decode_container_id,
    decode_request_key,
    decode_resource_location,
    decode_resource_requests,
)
from yarnsniff.yarn.protocols import Fields, Method
from yarnsniff.yarn.records import SchedulerRequestKey

type RequestsByIndex = dict[int, Fields]  # request bodies, by index into `Plan.planned_calls`
type AskId = tuple[int, SchedulerRequestKey]  # a resource request: its call's index and its key

_GRANTS_FIELD, _EXITS_FIELD = "allocated_containers", "completed_container_statuses"
_ASK_FIELDS = ("ask", "scheduling_requests")


class SessionSlicer:
    """Builds slices of the session of `plan`. Every slice keeps the exits of the containers `exited_ids`."""

    def __init__(self, plan: Plan, exited_ids: Iterable[str] = ()) -> None:
        self.plan, self._state = plan, plan.recorded.state
        self._calls = plan.planned_calls
        self._exits = self._state.collect_exits()
        self._required_exit_ids = [container_id for container_id in exited_ids if container_id in self._exits]
        # The recorded calls that are sent.
        self.call_indexes = [
            index for index, call in enumerate(self._calls) if not (call.synthetic_reason or call.skip_reason)
        ]
        self._recorded_indexes = set(self.call_indexes)
        self._steps_by_line = {step.line: step for step in plan.session.steps}
        self._asks_by_container = dict(self._match_grants_to_asks())

    def slice_by_indexes(self, indexes: Iterable[int]) -> Session:
        """Return the session with only the recorded calls at `indexes` and their dependencies."""
        return self.slice_by_requests(
            {index: self._calls[index].step.request for index in indexes if index in self._recorded_indexes}
        )

    def slice_by_requests(self, selected: RequestsByIndex) -> Session:
        """Return the session with the `selected` requests, which may be edited, and their dependencies."""
        ids_by_index = {index: self._find_containers(index, request) for index, request in selected.items()}
        used_ids = set(self._required_exit_ids).union(*ids_by_index.values())
        used_counts = Counter(filter(None, map(self._asks_by_container.get, used_ids)))
        dependencies = {
            dependency
            for index, container_ids in ids_by_index.items()
            for dependency in self._iter_dependencies(index, container_ids)
        }
        for container_id in self._required_exit_ids:
            dependencies.add(self._exits[container_id].position.index)
            dependencies.update(
                self._iter_dependencies(0, [container_id]), self._find_exit_causes(container_id)
            )
        requests = {
            index: self._restrict_request(index, used_ids, used_counts)
            for index in (dependencies & self._recorded_indexes) - selected.keys()
        } | selected
        register_index = self._find_registration()
        if requests and register_index is not None and register_index < max(requests):
            requests.setdefault(register_index, self._calls[register_index].step.request)
        granted_ids = self._select_grants(requests, used_ids, used_counts)
        return replace(self.plan.session, steps=tuple(self._build_steps(requests, granted_ids, used_ids)))

    def get_request_type(self, index: int) -> BodyType:
        """Return the request type of the planned call at `index`."""
        return get_session_methods(self.plan.session.era)[self._calls[index].step.method].request_type

    def _match_grants_to_asks(self) -> Iterator[tuple[str, AskId]]:
        """Yield each granted container id with the last earlier ask for its key, or else its own call's."""
        grants_by_index = defaultdict(list)
        for container_id, grant in self._state.collect_grants().items():
            grants_by_index[grant.position.index].append((container_id, grant.key))
        earlier_asks: dict[SchedulerRequestKey, int] = {}
        for index, call in enumerate(self._calls):
            current_asks = {
                ask.key: index
                for ask in decode_resource_requests(call.step.request)
                if ask.container_count > 0 and _is_effective_allocate(call)
            }
            for container_id, key in grants_by_index[index]:
                if (ask_index := earlier_asks.get(key, current_asks.get(key))) is not None:
                    yield container_id, (ask_index, key)
            earlier_asks |= current_asks

    def _find_containers(self, index: int, request: Fields) -> list[str]:
        """Return the container ids in `request`, which replaces the request of the call at `index`."""
        return find_container_ids(self.get_request_type(index), request)

    def _find_registration(self) -> int | None:
        """Return the index of the first recorded registration that did not fail."""
        steps = ((index, self._calls[index].step) for index in self.call_indexes)
        return next(
            (index for index, step in steps if step.method == Method.REGISTER_AM and step.may_have_succeeded),
            None,
        )

    def _iter_dependencies(self, index: int, container_ids: list[str]) -> Iterator[int]:
        """Yield the indexes of the calls that the call at `index` needs in order to use `container_ids`.

        These are each container's ask, grant and start, and the `allocate` that a duplicate repeats.
        """
        if self._calls[index].response_id_offset == DUPLICATE_OFFSET:
            earlier_indexes = range(index, -1, -1)
            yield next(
                (earlier for earlier in earlier_indexes if _is_effective_allocate(self._calls[earlier])),
                index,
            )
        for history in filter(None, map(self.plan.container_histories.get, container_ids)):
            if history.grant is not None:
                yield history.grant.position.index
            if history.id in self._asks_by_container:
                yield self._asks_by_container[history.id][0]
            is_release = history.released is not None and history.released.index == index
            if history.start_requested and history.start_requested.index < index and not is_release:
                yield history.start_requested.index

    def _find_exit_causes(self, container_id: str) -> set[int]:
        """Return the indexes of the recorded start, stop, release and fetches before the container's exit."""
        history = self.plan.container_histories.get(container_id)
        if history is None:
            return set()
        causes = (
            history.start_requested,
            history.stopped,
            history.released,
            history.localization.failure,
            *history.localization.fetched.values(),
        )
        exit_position = self._exits[container_id].position
        return {cause.index for cause in causes if cause and cause <= exit_position} & self._recorded_indexes

    def _restrict_request(self, index: int, used_ids: set[str], used_counts: Counter[AskId]) -> Fields:
        """Return the request at `index` with only the asks and elements for the containers `used_ids`."""
        call = self._calls[index]
        request = call.step.request | {
            name: [
                _limit_ask(ask, count)
                for ask in asks
                if (count := used_counts[index, decode_request_key(ask)])
            ]
            for name, asks in call.step.request.items()
            if name in _ASK_FIELDS
        }
        return _remove_containers(self.get_request_type(index), request, set(call.containers) - used_ids)

    def _select_grants(
        self, requests: RequestsByIndex, used_ids: set[str], used_counts: Counter[AskId]
    ) -> set[str]:
        """Return `used_ids`, and as many other granted ids as the asks in `requests` still cover."""
        remaining_counts = Counter(
            {
                (index, ask.key): ask.container_count
                for index, request in requests.items()
                for ask in decode_resource_requests(request)
            }
        )
        remaining_counts.subtract(used_counts)
        granted_ids = set(used_ids)
        for container_id, ask_id in self._asks_by_container.items():
            if container_id not in used_ids and remaining_counts[ask_id] > 0:
                remaining_counts[ask_id] -= 1
                granted_ids.add(container_id)
        return granted_ids

    def _build_steps(
        self, requests: RequestsByIndex, granted_ids: set[str], used_ids: set[str]
    ) -> Iterator[Step]:
        """Yield a step for each of `requests`. An `allocate` also delivers the events of removed ones."""
        exited_ids = {
            container_id
            for container_id in granted_ids & self._exits.keys()
            if all(
                container_id in self._find_containers(index, requests.get(index, {}))
                for index in self._find_exit_causes(container_id)
            )
        }
        pending_events: dict[str, list[Fields]] = {_GRANTS_FIELD: [], _EXITS_FIELD: []}
        delivered_events = dict(pending_events)
        for index in self.call_indexes:
            call = self._calls[index]
            delivers_events = _is_effective_allocate(call) and call.step.answer is not None
            if delivers_events:
                pending_events[_GRANTS_FIELD] += [
                    container
                    for container in call.step.response.get(_GRANTS_FIELD, ())
                    if decode_container_id(container.get("id")) in granted_ids
                ]
                pending_events[_EXITS_FIELD] += [
                    status
                    for status in call.step.response.get(_EXITS_FIELD, ())
                    if decode_container_id(status.get("container_id")) in exited_ids
                ]
            if index not in requests:
                continue
            if delivers_events:
                delivered_events, pending_events = pending_events, {_GRANTS_FIELD: [], _EXITS_FIELD: []}
            yield self._build_step(call, requests[index], delivered_events, set(call.containers) - used_ids)

    def _build_step(self, call: PlannedCall, request: Fields, events: Fields, removed_ids: set[str]) -> Step:
        """Return the recorded step of `call` with `request`, in the field names of the session's era.

        The response has `events` if it is an `allocate`'s, and otherwise loses the containers `removed_ids`.
        """
        era, step = self.plan.session.era, self._steps_by_line[call.step.line]
        operation = get_session_methods(era)[step.method]
        step = replace(step, request=denormalize_request(era, operation.request_type.descriptor, request))
        if not (step.answer and step.ok):
            return step
        if step.method == Method.ALLOCATE:
            response = replace_response_fields(step.response, events)
        else:
            response = _remove_containers(operation.response_type, step.response, removed_ids)
        return replace(step, answer=replace(step.answer, response=response))


def is_valid_slice(plan: Plan, original: Plan) -> bool:
    """Return True if `plan` preserves the meaning of the calls that it keeps from `original`.

    It must have the same response id offsets, and no skipped call, new kind of synthetic call or new orphan.
    """
    offsets_by_line = {call.step.line: call.response_id_offset for call in original.planned_calls}
    # The AM's own capacity is added for any starved ask, and stands for no removed call.
    allowed_reasons: set[SyntheticReason] = {SyntheticReason.AM_CAPACITY, SyntheticReason.AWAIT_GRANTS}
    allowed_reasons.update(filter(None, (call.synthetic_reason for call in original.planned_calls)))
    return all(
        call.synthetic_reason in allowed_reasons
        if call.synthetic_reason
        else call.response_id_offset == offsets_by_line[call.step.line] and not call.skip_reason
        for call in plan.planned_calls
    ) and _find_orphans(plan) <= _find_orphans(original)


def _find_orphans(plan: Plan) -> set[object]:
    """Return a key for each item of `plan` whose cause is missing.

    These are grants without an ask, host or rack asks without one for any location, and undeclared fetches.
    """
    requests = plan.recorded.state.get_attempt().requests
    orphans: set[object] = {
        key for key, request in requests.items() if request.granted_count > request.requested_count
    }
    for step in (call.step for call in plan.planned_calls if not call.synthetic_reason):
        any_location_keys = {request.key for request in decode_resource_requests(step.request)}
        keys = map(decode_request_key, step.request.get("ask", ()))
        orphans |= {(step.line, key) for key in keys if key not in any_location_keys}
    for history in plan.container_histories.values():
        declared = {
            decode_resource_location(entry.get("value", {}))
            for entry in history.localization.declared_resources
        }
        reported = {
            decode_resource_location(status.get("resource", {}))
            for heartbeat in history.localization.heartbeats
            for status in plan.planned_calls[heartbeat.index].step.request.get("resources", ())
        }
        orphans |= {(history.id, location) for location in reported - declared}
    return orphans


def _limit_ask(ask: Fields, max_count: int) -> Fields:
    """Return the ask or scheduling request `ask` with at most `max_count` containers."""
    if sizing := ask.get("resourceSizing"):
        return ask | {
            "resourceSizing": sizing | {"numAllocations": min(sizing.get("numAllocations", 0), max_count)}
        }
    return ask | {"num_containers": max_count} if ask.get("num_containers", 0) > max_count else ask


def _remove_containers(body_type: BodyType, body: Fields, container_ids: set[str]) -> Fields:
    """Return `body` without the elements of its repeated fields that refer to one of `container_ids`."""
    repeated_fields = {
        name: [
            item for item in value if container_ids.isdisjoint(find_container_ids(body_type, {name: [item]}))
        ]
        for name, value in body.items()
        if isinstance(value, list)
    }
    return {name: value for name, value in (body | repeated_fields).items() if value != []}


def _is_effective_allocate(call: PlannedCall) -> bool:
    """Return True for an `allocate` whose request the RM applied."""
    is_ignored = (
        call.skip_reason or call.response_id_offset == DUPLICATE_OFFSET or has_am_command(call.step.response)
    )
    return call.step.method == Method.ALLOCATE and call.step.may_have_succeeded and not is_ignored
