"""The one model of a cluster: its applications, attempts, requests, containers and nodes."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from yarnsniff.lru_dict import LruDict
from yarnsniff.yarn import events, ids
from yarnsniff.yarn.applications import ApplicationState
from yarnsniff.yarn.attempts import AttemptState, Grant
from yarnsniff.yarn.containers import ContainerExit, ContainerHistory, RecordedUpdate
from yarnsniff.yarn.position import Position
from yarnsniff.yarn.protocols import Method


class Retention(NamedTuple):
    """Limits on what a `ClusterState` retains. The least recently seen entries are evicted first."""

    max_entry_count: int = 50_000  # of applications, attempts, containers and nodes, each
    max_request_count: int = 10_000  # for each attempt
    max_list_length: int = 8  # for each list in a container's history
    max_diagnostics_length: int = 1_000


@dataclass(slots=True)
class NodeState:
    id: str
    state: str = ""
    health_report: str = ""
    last_heartbeat: Position | None = None
    heartbeat_interval: float | None = None


class ClusterState:
    """Built from events in the order of their calls. Without `retention`, it keeps everything."""

    def __init__(self, retention: Retention | None = None) -> None:
        self._retention = retention
        max_size = retention.max_entry_count if retention else None
        self.applications = LruDict[str, ApplicationState](max_size)
        self.attempts = LruDict[str, AttemptState](max_size)
        self.containers = LruDict[str, ContainerHistory](max_size)
        self.nodes = LruDict[str, NodeState](max_size)

    def apply_events(self, call_events: Iterable[events.Event], position: Position) -> list[events.Event]:
        """Apply the events of one call, and return those that took effect.

        An `allocate` response that repeats the previous one has no effect, so its events are omitted.
        """
        applied = []
        for event in call_events:
            if type(event) is events.Allocation and self._is_duplicate(event):
                break
            if handle := _HANDLERS.get(type(event)):
                handle(self, event, position)
            applied.append(event)
        return applied

    def get_attempt(self, attempt_key: str = "") -> AttemptState:
        """Return the state of an attempt, creating it if needed. A single session uses the default key."""
        attempt = self.attempts.get(attempt_key) or AttemptState(
            self._retention.max_request_count if self._retention else None
        )
        return self.attempts.put(attempt_key, attempt)

    def get_grant(self, container_id: str) -> Grant | None:
        container = self.containers.get(container_id)
        return container.grant if container else None

    def get_exit(self, container_id: str) -> ContainerExit | None:
        container = self.containers.get(container_id)
        return container.exit if container else None

    def get_updates(self, container_id: str) -> tuple[RecordedUpdate, ...]:
        container = self.containers.get(container_id)
        return container.updates if container else ()

    def collect_grants(self) -> dict[str, Grant]:
        """Return every grant by container id, in the order of granting."""
        grants = ((each.id, each.grant) for each in self.containers.values() if each.grant)
        return dict(sorted(grants, key=lambda item: item[1].position))

    def collect_exits(self) -> dict[str, ContainerExit]:
        """Return every container's first reported exit by container id, in the order of reporting."""
        exits = ((each.id, each.exit) for each in self.containers.values() if each.exit)
        return dict(sorted(exits, key=lambda item: item[1].position))

    def revoke_grant(self, container_id: str, attempt_key: str = "") -> Grant:
        """Remove and return the grant of a container that the ResourceManager lost in a failover."""
        container = self.containers[container_id]
        grant, container.grant = container.grant, None
        assert grant
        self.attempts[attempt_key].requests[grant.key].granted_count -= 1
        return grant

    def with_container_ids(self, new_ids: Mapping[str, str]) -> ClusterState:
        """Return a shallow copy in which the containers that `new_ids` lists have their new ids."""
        state = ClusterState(self._retention)
        state.applications, state.attempts, state.nodes = self.applications, self.attempts, self.nodes
        for container in sorted(self.containers.values(), key=lambda each: each.id in new_ids):
            container_id = new_ids.get(container.id, container.id)
            state.containers[container_id] = replace(container, id=container_id)
        return state

    def _is_duplicate(self, allocation: events.Allocation) -> bool:
        if allocation.am_address != allocation.attempt_key and allocation.am_address in self.attempts:
            # The capture joined this AM mid-stream, and has now seen its attempt id.
            self.attempts.put(allocation.attempt_key, self.attempts.pop(allocation.am_address))
        response = allocation.response
        return response is not None and self.get_attempt(allocation.attempt_key).is_duplicate(response)

    def get_application(self, application_id: str) -> ApplicationState:
        application = self.applications.get(application_id) or ApplicationState(application_id)
        return self.applications.put(application_id, application)

    def _get_container(self, container_id: str, position: Position) -> ContainerHistory:
        container = self.containers.get(container_id) or ContainerHistory(container_id, position, position)
        container.last_seen = position
        if self._retention:
            container.truncate(self._retention.max_list_length)
        return self.containers.put(container_id, container)

    def _get_node(self, node_id: str) -> NodeState:
        return self.nodes.put(node_id, self.nodes.get(node_id) or NodeState(node_id))

    def _set_am_state(self, event: events.AttemptEvent, state: str, position: Position) -> None:
        if application_id := ids.get_application_id(event.attempt_key):
            self.get_application(application_id).set_state(state, position)

    def _on_application_submitted(self, event: events.ApplicationSubmitted, position: Position) -> None:
        application = self.get_application(event.application_id)
        application.name, application.queue, application.user = event.name, event.queue, event.user
        application.type = event.application_type
        application.submitted = application.submitted or position
        application.set_state("SUBMITTED", position)

    def _on_application_reported(self, event: events.ApplicationReported, position: Position) -> None:
        self.get_application(event.report.application_id).apply_report(event.report, position)

    def _on_kill_requested(self, event: events.KillRequested, position: Position) -> None:
        application = self.get_application(event.application_id)
        application.kill_requested = application.kill_requested or position
        application.set_state("KILLED", position)

    def _on_am_registered(self, event: events.AmRegistered, position: Position) -> None:
        self.get_attempt(event.attempt_key).apply_registration(position)
        if event.queue and (application_id := ids.get_application_id(event.attempt_key)):
            self.get_application(application_id).queue = event.queue
        self._set_am_state(event, "RUNNING", position)

    def _on_am_finished(self, event: events.AmFinished, position: Position) -> None:
        attempt = self.get_attempt(event.attempt_key)
        attempt.first_seen, attempt.finished = attempt.first_seen or position, attempt.finished or position
        is_undefined = event.final_status == "UNDEFINED"
        self._set_am_state(event, "FINISHED" if is_undefined else event.final_status, position)

    def _on_allocation(self, event: events.Allocation, position: Position) -> None:
        attempt, request, response = self.get_attempt(event.attempt_key), event.request, event.response
        for container_id in request.released_ids:
            container = self._get_container(container_id, position)
            container.released = container.released or position
        for container_id in request.updated_ids:
            self._get_container(container_id, position).operations += (position,)
        if response is None:
            attempt.apply_unknown_result(request, position)
            return
        if attempt.last_allocation is None and (application_id := ids.get_application_id(event.attempt_key)):
            application = self.get_application(application_id)
            application.set_state(application.state or "RUNNING", position)
        new_containers = {
            each.container_id: each
            for each in response.allocated_containers
            if self.get_grant(each.container_id) is None
        }
        result = attempt.apply_allocation(request, response, list(new_containers.values()), position)
        for container_id, grant in result.grants.items():
            container = self._get_container(container_id, position)
            container.exists, container.grant, container.resource = True, grant, grant.resource
            container.node_id = new_containers[container_id].node_id
        for update in response.updates:
            self._get_container(update.container_id, position).updates += (RecordedUpdate(update, position),)

    def _on_container_referenced(self, event: events.ContainerReferenced, position: Position) -> None:
        self._get_container(event.container_id, position).record_method(Method.ALLOCATE)

    def _on_container_call(self, event: events.ContainerCall, position: Position) -> None:
        self._get_container(event.container_id, position).apply_call(event, position)

    def _on_container_status(self, event: events.ContainerStatusReported, position: Position) -> None:
        max_length = self._retention.max_diagnostics_length if self._retention else None
        self._get_container(event.container_id, position).apply_status(event, position, max_length)

    def _on_localizer_heartbeat(self, event: events.LocalizerHeartbeat, position: Position) -> None:
        self._get_container(event.container_id, position).apply_heartbeat(event, position)

    def _on_node_heartbeat(self, event: events.NodeHeartbeat, position: Position) -> None:
        node = self._get_node(event.node_id)
        node.last_heartbeat, node.heartbeat_interval = position, event.interval

    def _on_node_state(self, event: events.NodeStateReported, position: Position) -> None:
        node = self._get_node(event.node_id)
        node.state, node.health_report = event.state, event.health_report


_HANDLERS: dict[type[events.Event], Callable[[ClusterState, Any, Position], None]] = {
    events.ApplicationSubmitted: ClusterState._on_application_submitted,
    events.ApplicationReported: ClusterState._on_application_reported,
    events.KillRequested: ClusterState._on_kill_requested,
    events.AmRegistered: ClusterState._on_am_registered,
    events.AmFinished: ClusterState._on_am_finished,
    events.Allocation: ClusterState._on_allocation,
    events.ContainerReferenced: ClusterState._on_container_referenced,
    events.ContainerCall: ClusterState._on_container_call,
    events.ContainerStatusReported: ClusterState._on_container_status,
    events.LocalizerHeartbeat: ClusterState._on_localizer_heartbeat,
    events.NodeHeartbeat: ClusterState._on_node_heartbeat,
    events.NodeStateReported: ClusterState._on_node_state,
}
