"""Adds the registration, requests, starts, stops and releases that are missing from a recording.

They were sent before the capture began, or on a link that it did not cover. A synthetic request has a
synthetic response that grants the recorded container id, so that id is mapped like any other.
"""

import itertools
import posixpath
from collections import defaultdict, deque
from collections.abc import Container, Iterator

from yarnsniff.replay.planning.exit_causes import find_source_faults
from yarnsniff.replay.planning.history import build_history, is_starved
from yarnsniff.replay.planning.planned_calls import PlannedCall, SyntheticReason
from yarnsniff.replay.planning.undelivered_containers import find_undelivered_containers
from yarnsniff.replay.session.model import AM_REQUEST_FIELDS, Answer, Session, Step
from yarnsniff.yarn import ids
from yarnsniff.yarn.containers import ContainerHistory
from yarnsniff.yarn.decoding.records import decode_resource_requests
from yarnsniff.yarn.exit_status import MEMORY_LIMIT_STATUSES, ContainerExitStatus
from yarnsniff.yarn.position import Position
from yarnsniff.yarn.protocols import ExceptionName, Fields, Method, Role
from yarnsniff.yarn.records import ANY_LOCATION, SchedulerRequestKey
from yarnsniff.yarn.state import ClusterState

MIN_SYNTHETIC_PRIORITY = 1000  # synthetic requests use unused priorities from here on
LOCALIZER_GRACE_PERIOD = 0.5  # seconds after the last fetch in which a node may still respond with LIVE
_DEFAULT_MEMORY = 128  # MB; the target rounds it up to its minimum allocation
_BATCH_WINDOW = 2.0  # seconds; containers that start this close are requested together, to preserve races
_NM_TOKEN_CONTAINER_NUMBER = 999_999  # a container that is requested only to obtain its node's token
_AM_CONTAINER_NUMBER = 999_998
# Represents the resources that a localizer waited for but never reported.
_PLACEHOLDER_RESOURCE = {
    "resource": {"scheme": "hdfs", "file": "/unseen"},
    "size": 1,
    "timestamp": 1,
    "type": "FILE",
    "visibility": "APPLICATION",
}


def add_synthetic_calls(
    session: Session,
    calls: list[PlannedCall],
    real_commands: bool,
    supports_node_calls: bool,
    inherited_ids: Container[str],
) -> list[PlannedCall]:
    """Return `calls` with the synthetic calls that they depend on. Each pass sees the earlier ones' calls.

    The containers in `inherited_ids` exist without a grant.
    """
    passes = [_CallSynthesizer.add_registration, _CallSynthesizer.add_requests, _CallSynthesizer.add_grants]
    if supports_node_calls:
        passes += [_CallSynthesizer.add_am_container, _CallSynthesizer.add_starts, _CallSynthesizer.add_stops]
    else:
        passes += [_CallSynthesizer.add_releases]
    for run_pass in passes:
        synthesizer = _CallSynthesizer(session, calls, real_commands, inherited_ids)
        run_pass(synthesizer)
        calls = synthesizer.merge_calls()
    return calls


class _CallSynthesizer:
    """Collects the synthetic calls of one pass, each with the index of the call that it precedes."""

    def __init__(
        self, session: Session, calls: list[PlannedCall], real_commands: bool, inherited_ids: Container[str]
    ) -> None:
        self._session, self._calls, self._real_commands = session, calls, real_commands
        self._inherited_ids = inherited_ids
        self._histories, self._state = build_history(session, calls)
        self._insertions: dict[int, list[PlannedCall]] = defaultdict(list)
        self._recorded_rm_calls = [
            call for call in calls if call.role == Role.RM and not (call.synthetic_reason or call.skip_reason)
        ]
        register_index = next((index for index, call in enumerate(calls) if _is_registration(call)), -1)
        self._first_allocate_index = register_index + 1  # the lowest index at which a request can be sent
        self._has_recorded_registration = register_index >= 0 and not calls[register_index].synthetic_reason
        used_priorities = {key.priority for key in self._state.get_attempt().requests}
        self._unused_keys = (
            SchedulerRequestKey(priority)
            for priority in itertools.count(MIN_SYNTHETIC_PRIORITY)
            if priority not in used_priorities
        )

    def merge_calls(self) -> list[PlannedCall]:
        """Return the original calls with the synthetic ones inserted."""
        merged = []
        for index, call in enumerate(self._calls):
            merged += [*self._insertions.get(index, ()), call]
        return merged + self._insertions.get(len(self._calls), [])

    def _insert_call(
        self,
        index: int,
        reason: SyntheticReason,
        method: Method,
        request: Fields,
        response: Fields | None = None,
    ) -> None:
        """Insert a successful call before the call at `index`, with that call's timestamp."""
        timestamp = self._get_timestamp(min(index, len(self._calls) - 1))
        step = Step(timestamp, method.value, request, Answer("SUCCESS", response or {}))
        self._insertions[index].append(PlannedCall.from_step(step, self._session.era, reason))

    def add_registration(self) -> None:
        """Add a registration, unless the first RM call is one or was rejected as not registered."""
        if self._recorded_rm_calls:
            step = self._recorded_rm_calls[0].step
            is_unregistered = step.answer and step.answer.has_exception(ExceptionName.AM_NOT_REGISTERED)
            if step.method == Method.REGISTER_AM or is_unregistered:
                return
        reason = SyntheticReason.MID_SESSION if self._recorded_rm_calls else SyntheticReason.NO_RM_CALLS
        self._insert_call(0, reason, Method.REGISTER_AM, {"host": "", "rpc_port": -1, "tracking_url": ""})

    def add_requests(self) -> None:
        """Add a request for the grants that arrived no later than the first recorded request of their key."""
        if self._has_recorded_registration and not self._session.lossy:
            return
        first_request_indexes: dict[SchedulerRequestKey, int] = {}
        for index, call in enumerate(self._calls):
            for request in decode_resource_requests(call.step.request):
                first_request_indexes.setdefault(request.key, index)
        unrequested_sizes: dict[SchedulerRequestKey, list[int]] = defaultdict(list)
        for grant in self._state.collect_grants().values():
            if grant.position.index <= first_request_indexes.get(grant.key, grant.position.index):
                unrequested_sizes[grant.key].append(grant.resource.memory)
        if asks := [_build_ask(key, len(sizes), sizes[0]) for key, sizes in unrequested_sizes.items()]:
            self._insert_call(
                self._first_allocate_index, SyntheticReason.MISSING_REQUEST, Method.ALLOCATE, {"ask": asks}
            )

    def add_grants(self) -> None:
        """Allocate the containers that are used without a grant, in batches by their time of first use.

        If the recording has no RM calls, each batch also releases the containers that are no longer used.
        """
        batches: dict[int, list[ContainerHistory]] = defaultdict(list)
        batch_index: int | None = None
        for history in self._find_ungranted_containers():
            if (
                history.start_requested is None
                and not history.localization.heartbeats
                and self._recorded_rm_calls
            ):
                batches[self._first_allocate_index].append(history)  # it was running when the recording began
                continue
            index = history.first_seen.index
            if (
                batch_index is None
                or self._get_timestamp(index) - self._get_timestamp(batch_index) > _BATCH_WINDOW
            ):
                batch_index = index
            batches[max(batch_index, self._first_allocate_index)].append(history)
        existing = (history for history in self._histories.values() if history.exists)
        releasable = deque(
            () if self._recorded_rm_calls else sorted(existing, key=lambda history: history.last_seen.index)
        )
        for index, histories in sorted(batches.items()):
            released_ids = []
            while releasable and releasable[0].last_seen.index < index:
                released_ids.append(releasable.popleft().id)
            self._insert_allocation(index, histories, sorted(released_ids))

    def _find_ungranted_containers(self) -> list[ContainerHistory]:
        """Return the containers that need both a synthetic request and a synthetic grant.

        If a NodeManager is called before any container exists, the first is one that obtains its NM token.
        """
        undelivered_ids = set(find_undelivered_containers(self._session, self._calls, self._histories))
        histories = [
            history
            for history in self._histories.values()
            if history.grant is None
            and not (history.id in undelivered_ids or history.id in self._inherited_ids)
            and (history.exists or (history.operations and not self._has_recorded_registration))
        ]
        if self._has_recorded_registration:
            histories = list(self._match_unmet_requests(histories))
        node_call_index = next(
            (
                index
                for index, call in enumerate(self._calls)
                if call.role == Role.NODE and not call.skip_reason
            ),
            None,
        )
        if (
            node_call_index is not None
            and self._session.attempt
            and all(
                node_call_index < history.first_seen.index
                for history in self._histories.values()
                if history.exists
            )
        ):
            container_id = _format_container_id(self._session.attempt, _NM_TOKEN_CONTAINER_NUMBER)
            position = Position(node_call_index, self._get_timestamp(node_call_index))
            histories.insert(0, ContainerHistory(container_id, position, position, start_requested=position))
        return histories

    def _match_unmet_requests(self, histories: list[ContainerHistory]) -> Iterator[ContainerHistory]:
        """Add a grant for each container that an earlier, unmet request explains, and yield the others.

        The response with such a container's grant was lost or deleted. `histories` are in order of first use.
        """
        ungranted_counts = {
            key: request.requested_count - request.granted_count
            for key, request in self._state.get_attempt().requests.items()
        }
        earlier_state, next_index = ClusterState(), 0
        candidate_keys: dict[SchedulerRequestKey, None] = {}  # requested so far, and with an ungranted count
        for history in histories:
            index = history.first_seen.index
            for call in self._calls[next_index:index]:
                earlier_state.apply_events(call.events, history.first_seen)
                keys = (request.key for request in decode_resource_requests(call.step.request))
                candidate_keys |= {key: None for key in keys if ungranted_counts.get(key, 0) > 0}
            next_index = index
            for key in candidate_keys:
                request = earlier_state.get_attempt().get_request_state(key)
                if request.requested_count > request.granted_count and history.priority in (
                    None,
                    key.priority,
                ):
                    break
            else:
                yield history
                continue
            ungranted_counts[key] -= 1
            if not ungranted_counts[key]:
                del candidate_keys[key]
            memory = (
                history.memory or (request.request and request.request.resource.memory) or _DEFAULT_MEMORY
            )
            response = {"allocated_containers": [_build_container(history.id, key, memory)]}
            self._insert_call(index, SyntheticReason.MISSING_GRANT, Method.ALLOCATE, {}, response)
            earlier_state.apply_events(self._insertions[index][-1].events, history.first_seen)

    def _insert_allocation(
        self, index: int, histories: list[ContainerHistory], released_ids: list[str]
    ) -> None:
        """Insert an `allocate` that requests `histories` and releases `released_ids`, and one that grants."""
        ids_by_memory: dict[int, list[str]] = defaultdict(list)
        for history in histories:
            memory = history.memory if history.memory and self._recorded_rm_calls else _DEFAULT_MEMORY
            ids_by_memory[memory].append(history.id)
        asks, containers = [], []
        for (memory, container_ids), key in zip(ids_by_memory.items(), self._unused_keys, strict=False):
            asks.append(_build_ask(key, len(container_ids), memory))
            containers += [_build_container(container_id, key, memory) for container_id in container_ids]
        request = {"ask": asks} | ({"release": released_ids} if released_ids else {})
        self._insert_call(index, SyntheticReason.MISSING_ALLOCATION, Method.ALLOCATE, request)
        response = {"allocated_containers": containers}
        self._insert_call(index, SyntheticReason.AWAIT_GRANTS, Method.ALLOCATE, {}, response)

    def add_am_container(self) -> None:
        """Run a stub container of a managed AM's size if an ask was starved, since capacity decides that."""
        request = next(iter(self._session.settings.get("am_container_resource_request", ())), None)
        if not (
            request
            and self._session.attempt
            and any(map(is_starved, self._state.get_attempt().requests.values()))
        ):
            return
        index, reason, key = self._first_allocate_index, SyntheticReason.AM_CAPACITY, next(self._unused_keys)
        container_id = _format_container_id(self._session.attempt, _AM_CONTAINER_NUMBER)
        memory = request.get("capability", {}).get("memory", _DEFAULT_MEMORY)
        ask = _build_ask(key, 1, memory) | {
            name: request[name] for name in AM_REQUEST_FIELDS if name in request
        }
        self._insert_call(index, reason, Method.ALLOCATE, {"ask": [ask]})
        response = {"allocated_containers": [_build_container(container_id, key, memory)]}
        self._insert_call(index, SyntheticReason.AWAIT_GRANTS, Method.ALLOCATE, {}, response)
        self._insert_start(index, reason, container_id, [])

    def add_starts(self) -> None:
        """Add a start for each granted container that ran without a recorded start."""
        for history in self._histories.values():
            has_run = (
                history.is_known_to_node
                or history.operations
                or (history.exit and history.exit.status != ContainerExitStatus.ABORTED)
            )
            if history.grant is None or history.start_requested is not None or not has_run:
                continue
            resources = list(history.localization.reported_resources.values())
            if self._has_unreported_resources(history):
                resources.append(_PLACEHOLDER_RESOURCE)
            index, reason = history.grant.position.index + 1, SyntheticReason.MISSING_START
            if resources:
                first_use = min(history.localization.heartbeats[0], history.stopped or history.last_seen)
                index, reason = max(index, first_use.index), SyntheticReason.START_FOR_LOCALIZER
            else:
                resources = [_build_resource(url) for url in find_source_faults(history)]
            self._insert_start(index, reason, history.id, resources)

    def _insert_start(
        self, index: int, reason: SyntheticReason, container_id: str, resources: list[Fields]
    ) -> None:
        context: Fields = {"command": ["stub"]}
        if resources:
            context["localResources"] = [
                {
                    "key": f"{number}-{posixpath.basename(resource['resource'].get('file', ''))}",
                    "value": resource,
                }
                for number, resource in enumerate(resources)
            ]
        start = {"container_launch_context": context, "container_token": {"container": container_id}}
        self._insert_call(index, reason, Method.START_CONTAINERS, {"start_container_request": [start]})

    def _has_unreported_resources(self, history: ContainerHistory) -> bool:
        """Return True if the node kept the localizer alive after it had fetched every reported resource."""
        localization = history.localization
        if localization.reported_resources.keys() - localization.fetched.keys():
            return False
        deadline = -1.0
        if localization.fetched:
            deadline = max(localization.fetched.values()).timestamp + LOCALIZER_GRACE_PERIOD
        return any(
            heartbeat.timestamp > deadline and not self._has_die_action(heartbeat.index)
            for heartbeat in localization.heartbeats
        )

    def add_stops(self) -> None:
        """Add a stop or release for each container whose end implies one that was not recorded."""
        for history in self._histories.values():
            if history.grant is None or history.interrupted is not None:
                continue
            status, exit_index = (
                (history.exit.status, history.exit.position.index) if history.exit else (None, 0)
            )
            stop = {"container_id": [history.id]}
            if (die_index := self._find_early_die(history)) is not None:
                self._insert_call(die_index, SyntheticReason.EARLY_DIE, Method.STOP_CONTAINERS, stop)
            elif status == ContainerExitStatus.KILLED_BY_APPMASTER or (
                status in MEMORY_LIMIT_STATUSES and not self._real_commands
            ):
                self._insert_call(exit_index, SyntheticReason.MISSING_STOP, Method.STOP_CONTAINERS, stop)
            elif self._is_released_before_recording(history):
                release = {"release": [history.id]}
                self._insert_call(exit_index, SyntheticReason.MISSING_RELEASE, Method.ALLOCATE, release)

    def add_releases(self) -> None:
        """Release each container at its recorded exit, in a dialect whose containers are never started.

        It would otherwise occupy the capacity that later containers had.
        """
        ids_by_exit_index: dict[int, list[str]] = defaultdict(list)
        for history in self._histories.values():
            if history.grant is None or history.exit is None or history.released is not None:
                continue
            if history.exit.status != ContainerExitStatus.ABORTED or self._is_released_before_recording(
                history
            ):
                ids_by_exit_index[history.exit.position.index].append(history.id)
        for index, container_ids in ids_by_exit_index.items():
            self._insert_call(
                index, SyntheticReason.RELEASE_AT_EXIT, Method.ALLOCATE, {"release": container_ids}
            )

    def _find_early_die(self, history: ContainerHistory) -> int | None:
        """Return the index of the first DIE, if the start is synthetic and a resource was never fetched."""
        if history.start_requested is None or not self._calls[history.start_requested.index].synthetic_reason:
            return None
        localization = history.localization
        if len(localization.declared_resources) <= len(localization.fetched):
            return None
        return next(
            filter(self._has_die_action, (heartbeat.index for heartbeat in localization.heartbeats)), None
        )

    def _is_released_before_recording(self, history: ContainerHistory) -> bool:
        """Return True if the recording starts mid-session and the RM's diagnostics report a release."""
        return (
            not self._has_recorded_registration
            and history.exit is not None
            and "released by application" in history.exit.diagnostics
        )

    def _has_die_action(self, index: int) -> bool:
        return self._calls[index].step.response.get("action") == "DIE"

    def _get_timestamp(self, index: int) -> float:
        return self._calls[index].step.at


def _is_registration(call: PlannedCall) -> bool:
    """Return True for a registration that is sent and did not fail."""
    return call.step.method == Method.REGISTER_AM and not call.skip_reason and call.step.may_have_succeeded


def _format_container_id(attempt: str, number: int) -> str:
    return ids.format_container_id({"app_attempt_id": ids.parse_attempt_id(attempt), "id": number})


def _build_resource(url: str) -> Fields:
    """Return a resource with the file name of `url`. It is PUBLIC, which every SourceFault allows."""
    return _PLACEHOLDER_RESOURCE | {
        "resource": {"scheme": "hdfs", "file": f"/{posixpath.basename(url)}"},
        "visibility": "PUBLIC",
    }


def _build_key_fields(key: SchedulerRequestKey) -> Fields:
    request_id = {"allocation_request_id": key.allocation_request_id} if key.allocation_request_id else {}
    return {"priority": {"priority": key.priority}, **request_id}


def _build_ask(key: SchedulerRequestKey, container_count: int, memory: int) -> Fields:
    capability = {"memory": memory, "virtual_cores": 1}
    return _build_key_fields(key) | {
        "resource_name": ANY_LOCATION,
        "capability": capability,
        "num_containers": container_count,
    }


def _build_container(container_id: str, key: SchedulerRequestKey, memory: int) -> Fields:
    return _build_key_fields(key) | {"id": container_id, "resource": {"memory": memory}}
