"""The state of one application attempt: its requests, as the AM and the scheduler each count them."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from yarnsniff.yarn.position import Position
from yarnsniff.yarn.records import (
    AllocatedContainer,
    AllocateRequest,
    AllocateResponse,
    Resource,
    ResourceRequest,
    SchedulerRequestKey,
)

_MAX_RESPONSE_ID = 2**31 - 1  # the next one is 0


class Grant(NamedTuple):
    key: SchedulerRequestKey
    resource: Resource
    requested_resource: Resource | None  # None if the request was not seen
    position: Position
    request_position: Position | None = None  # the call that first requested it; None if that is unknown


@dataclass(slots=True)
class RequestState:
    """The requests and grants of one scheduler key.

    The counts differ because a response's containers were granted before its request took effect: the AM
    subtracts them from the count that it just sent, and the scheduler does not.
    """

    request: ResourceRequest | None = None  # the last one with a positive count
    position: Position = field(default=Position(0, 0.0))  # of that request
    requested_count: int = 0  # the sum of all counts, including those that were sent again
    granted_count: int = 0
    owed_count: int = 0  # what the scheduler has yet to grant
    unmet_count: int = 0  # what the AM lacks or, after it withdrew the request, lacked then
    unserved_count: int = 0  # what the scheduler owes or, after a withdrawal, owed then
    wait_time: float = 0.0  # seconds from the request to the last response in which it was outstanding
    has_unknown_response: bool = False  # a call since the request has no recorded result
    is_confirmed: bool = False  # the request was accepted, and no response was missed since
    is_withdrawn: bool = False
    # The owed containers, oldest first: how many, and the call that first requested them if that is known.
    _backlog: list[tuple[int, Position | None]] = field(default_factory=list, repr=False)

    @property
    def pending_count(self) -> int:
        """The number of containers that the AM certainly still waits for."""
        return min(self.unmet_count, self.owed_count) if self.is_confirmed else 0

    def is_resent_by(self, request: ResourceRequest) -> bool:
        """Return True if `request` repeats or raises the count although containers were granted since."""
        if self.request is None or self.is_withdrawn or not self.is_confirmed:
            return False
        return self.unmet_count < self.request.container_count <= request.container_count

    def apply_request(self, request: ResourceRequest, position: Position, is_history_known: bool) -> None:
        """Without `is_history_known`, `request` may repeat one that was not seen."""
        count = request.container_count
        if count > self.owed_count:
            self._backlog.append((count - self.owed_count, position if is_history_known else None))
        else:
            self._remove_from_backlog(self.owed_count - max(count, 0), index=-1)
        self.owed_count, self.is_withdrawn = max(count, 0), count <= 0
        if count > 0:
            self.request, self.position = request, position
            self.requested_count += count
            self.unmet_count = self.unserved_count = count
            self.wait_time, self.has_unknown_response, self.is_confirmed = 0.0, False, True

    def apply_grant(self) -> Position | None:
        """Apply a grant to the oldest owed container, and return the position of its request, if known."""
        request_position = self._backlog[0][1] if self._backlog else None
        self._remove_from_backlog(min(self.owed_count, 1), index=0)
        self.granted_count += 1
        self.owed_count = max(self.owed_count - 1, 0)
        self.unmet_count = max(self.unmet_count - 1, 0)
        self.unserved_count = max(self.unserved_count - 1, 0)
        return request_position

    def mark_unconfirmed(self) -> None:
        """Record that responses were missed, which may have carried grants."""
        self.is_confirmed = False
        self._backlog = [(self.owed_count, None)]

    def _remove_from_backlog(self, count: int, index: int) -> None:
        """Remove `count` containers from the oldest end (`index` 0) or the newest (-1)."""
        while count:
            entry_count, position = self._backlog[index]
            if entry_count > count:
                self._backlog[index] = (entry_count - count, position)
                return
            del self._backlog[index]
            count -= entry_count


class AllocationResult(NamedTuple):
    """What one `allocate` call changed."""

    grants: dict[str, Grant]  # by container id
    is_consecutive: bool  # no response was missed since the previous one
    resent_count: int  # its requests for which `RequestState.is_resent_by` held


@dataclass(slots=True)
class AttemptState:
    """`max_entries` bounds the requests and the blacklist. None retains everything."""

    max_entries: int | None = None
    requests: dict[SchedulerRequestKey, RequestState] = field(default_factory=dict)
    blacklist: set[str] = field(default_factory=set)
    response_id: int | None = None
    headroom: Resource | None = None
    node_count: int | None = None
    last_allocation: AllocationResult | None = None
    # The first call of each kind. `registered` is None if the capture began after the first registration.
    first_seen: Position | None = None
    registered: Position | None = None
    first_request: Position | None = None
    first_grant: Grant | None = None
    finished: Position | None = None
    last_heartbeat: Position | None = None
    # The requests with `owed_count` above 0, so that a heartbeat's cost does not grow with the attempt's age.
    _outstanding: dict[SchedulerRequestKey, RequestState] = field(default_factory=dict, repr=False)

    def get_request_state(self, key: SchedulerRequestKey) -> RequestState:
        """Return the state of `key`, or an empty one if it has no request or grant."""
        return self.requests.get(key) or RequestState()

    def list_pending_requests(self) -> list[RequestState]:
        return [state for state in self._outstanding.values() if state.pending_count]

    def is_duplicate(self, response: AllocateResponse) -> bool:
        """Return True if `response` repeats the previous one, which means that its request was dropped."""
        return response.response_id is not None and response.response_id == self.response_id

    def apply_registration(self, position: Position) -> None:
        if self.first_seen is None:
            self.first_seen = self.registered = position
        self.response_id = 0
        self._invalidate_requests()

    def apply_unknown_result(self, request: AllocateRequest, position: Position) -> None:
        """Apply an `allocate` whose response was not recorded, and which may have carried grants."""
        for state in self._apply_requests(request, position):
            state.is_confirmed = False
        for state in self._outstanding.values():
            state.has_unknown_response = True

    def apply_allocation(
        self,
        request: AllocateRequest,
        response: AllocateResponse,
        new_containers: list[AllocatedContainer],
        position: Position,
    ) -> AllocationResult:
        """Apply an accepted `allocate`. `new_containers` are those of `response` not granted before."""
        is_consecutive = self._advance_response_id(response.response_id)
        if not is_consecutive:
            self._invalidate_requests()
        resent_count = sum(
            self.get_request_state(each.key).is_resent_by(each) for each in request.resource_requests
        )
        for state in self._outstanding.values():
            if not state.has_unknown_response:
                state.wait_time = position.timestamp - state.position.timestamp
        grants = {each.container_id: self._apply_grant(each, position) for each in new_containers}
        self.first_grant = self.first_grant or next(iter(grants.values()), None)
        if raised := self._apply_requests(request, position):
            granted_counts = Counter(grant.key for grant in grants.values())
            for state in raised:
                assert state.request
                state.unmet_count = max(state.request.container_count - granted_counts[state.request.key], 0)
        if self.max_entries is None or len(self.blacklist) < self.max_entries:
            self.blacklist.update(request.blacklist_additions)
        self.blacklist.difference_update(request.blacklist_removals)
        self.headroom, self.node_count = response.headroom, response.node_count
        self.last_allocation = AllocationResult(grants, is_consecutive, resent_count)
        return self.last_allocation

    def _advance_response_id(self, response_id: int | None) -> bool:
        """Store `response_id`, and return True if it directly follows the previous one."""
        if response_id is None:
            return True
        previous, self.response_id = self.response_id, response_id
        return previous is not None and response_id == (previous + 1) & _MAX_RESPONSE_ID

    def _invalidate_requests(self) -> None:
        self.blacklist.clear()
        for state in self._outstanding.values():
            state.mark_unconfirmed()

    def _apply_requests(self, request: AllocateRequest, position: Position) -> list[RequestState]:
        """Apply the resource requests, and return the states of those with a positive count."""
        self.first_seen, self.last_heartbeat = self.first_seen or position, position
        raised = []
        for resource_request in request.resource_requests:
            state = self._ensure_request_state(resource_request.key)
            state.apply_request(resource_request, position, state.is_withdrawn or self.registered is not None)
            if state.owed_count:
                self.first_request = self.first_request or position
                self._outstanding[resource_request.key] = state
                raised.append(state)
            else:
                self._outstanding.pop(resource_request.key, None)
        return raised

    def _apply_grant(self, container: AllocatedContainer, position: Position) -> Grant:
        key = container.key
        if not container.has_request_id and key not in self._outstanding:
            matches = (
                each
                for each in self._outstanding
                if each.priority == key.priority or not container.has_priority
            )
            key = next(matches, key)
        state = self._ensure_request_state(key)
        request_position = state.apply_grant()
        if not state.owed_count:
            self._outstanding.pop(key, None)
        requested_resource = state.request.resource if state.request else None
        return Grant(key, container.resource, requested_resource, position, request_position)

    def _ensure_request_state(self, key: SchedulerRequestKey) -> RequestState:
        if key not in self.requests:
            if self.max_entries is not None and len(self.requests) >= self.max_entries:
                oldest = next(iter(self.requests))
                del self.requests[oldest]
                self._outstanding.pop(oldest, None)
            self.requests[key] = RequestState()
        return self.requests[key]
