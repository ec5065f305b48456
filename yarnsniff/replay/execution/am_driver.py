"""Sends the ApplicationMaster's calls to the ResourceManager, and recovers from an RM failover."""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import Any, NamedTuple

from yarnsniff.replay.errors import ReplayError
from yarnsniff.replay.execution.cluster_client import AmCredentials, ClusterClient
from yarnsniff.replay.execution.container_mapping import ContainerMapping
from yarnsniff.replay.execution.legacy_cluster import verify_scheduler_port
from yarnsniff.replay.execution.locality_mapping import LocalityMapping, clamp_int32
from yarnsniff.replay.planning.planned_calls import PlannedCall
from yarnsniff.replay.planning.planner import Plan
from yarnsniff.replay.rpc.client import RpcReply
from yarnsniff.replay.rpc.connection import RpcConnection
from yarnsniff.replay.rpc.login import Login, SimpleLogin, TokenLogin
from yarnsniff.replay.session.bodies import CONTAINER_ID_TYPE, encode_body, rewrite_body
from yarnsniff.replay.session.model import Answer, Step, get_session_methods
from yarnsniff.yarn.attempts import Grant
from yarnsniff.yarn.decoding.applications import has_am_command
from yarnsniff.yarn.decoding.legacy import denormalize_request, normalize_response
from yarnsniff.yarn.decoding.records import decode_container_id, decode_request_key
from yarnsniff.yarn.events import Allocation, Event
from yarnsniff.yarn.position import Position
from yarnsniff.yarn.protocols import ExceptionName, Fields, Method
from yarnsniff.yarn.records import ANY_LOCATION, SchedulerRequestKey
from yarnsniff.yarn.state import ClusterState

MALFORMED_BODY = b"\x0a\x7f"  # a protobuf field whose length exceeds its message
_MIN_POLL_INTERVAL, _MAX_POLL_INTERVAL = 0.02, 0.25  # seconds between extra heartbeats
_GET_CONTAINERS = "getContainers"
_FIELDS_WITH_TOKENS = {"allocated_containers", "nm_tokens", "am_rm_token", "updated_containers"}


def get_extra_timeout(step: Step) -> float:
    """Return the recorded latency of `step`, because a call that was slow may be as slow on the target."""
    return (step.answer and step.answer.latency) or 0.0


def _is_accepted(answer: Answer) -> bool:
    """Return True if the RM processed the call. Old RMs reject one with SUCCESS and an AM command."""
    return answer.ok and not has_am_command(answer.response)


class _Registration(NamedTuple):
    """The AM's last successful registration."""

    request: Fields
    connection: RpcConnection | None


@dataclass
class _AmLogin:
    """The latest token. The RPC client refers to this and not to the driver, which it may outlive."""

    token: Fields = field(repr=False)
    user: str

    def create_login(self) -> Login:
        return TokenLogin(self.token) if self.token else SimpleLogin(self.user)


class AmDriver:
    """Acts as the AM of one attempt. It rewrites the response ids, container ids and hosts of each call."""

    def __init__(
        self, plan: Plan, cluster: ClusterClient, credentials: AmCredentials, containers: ContainerMapping
    ) -> None:
        self._plan, self._containers, self._cluster = plan, containers, cluster
        self._attempt, self._login = credentials.attempt, _AmLogin(credentials.token, cluster.user)
        self._era, self._operations = plan.session.era, get_session_methods(plan.session.era)
        self._locality = LocalityMapping(plan, cluster.racks_by_node)
        self._call_lock = asyncio.Lock()  # response ids allow only one call at a time
        self._response_id = 0
        self._progress: Fields = {}  # the last `progress` field, which extra heartbeats repeat
        # The last ask of each key and location, to be sent again after a failover.
        self._last_asks: dict[tuple[SchedulerRequestKey, str], Fields] = {}
        self._registration: _Registration | None = None
        self._recorded_connection: int | None = None
        self.client = cluster.create_client(cluster.scheduler_addresses, self._login.create_login)
        self.state = ClusterState()  # with live container ids
        self.call_index = 0  # of the planned call in progress
        self.is_finished = self.is_killed = False
        self.last_call_time = monotonic()
        self.extra_call_count = 0
        # The `call_index` and result of each `allocate` that is not in the plan.
        self.extra_answers: list[tuple[int, Answer]] = []
        self.failover_indexes: list[int] = []  # the `call_index` of each failover
        self.lost_exit_ids: set[str] = set()  # recorded ids whose exit a failover may have discarded

    @property
    def can_send_heartbeat(self) -> bool:
        return self._registration is not None and not (
            self.is_finished or self.is_killed or self.client.is_unresponsive
        )

    def apply_call(self, step: Step, timestamp: float) -> list[Event]:
        """Apply a live call, which has live ids, to `state`. Return the events that took effect."""
        return self.state.apply_events(step.decode_events(), Position(self.call_index, timestamp))

    def is_released(self, live_id: str) -> bool:
        history = self.state.containers.get(live_id)
        return history is not None and history.released is not None

    async def ensure_connected(self, step: Step) -> None:
        """Connect for `step`. If the recorded AM reconnected before it, reconnect with the latest token."""
        if step.connection is not None:
            if self._recorded_connection not in (None, step.connection):
                async with self._call_lock:
                    self.client.close()
            self._recorded_connection = step.connection
        await self.client.ensure_connected(self._operations[step.method])

    async def send(self, call: PlannedCall) -> RpcReply:
        """Send `call`. Raise TargetUnreachableError if the scheduler address is wrong."""
        async with self._call_lock:
            reply = await self._call_with_reregistration(call.step, call.response_id_offset)
        verify_scheduler_port(self.client, reply.answer)
        self.is_finished |= call.step.method == Method.FINISH_AM and reply.answer.ok
        return reply

    async def send_heartbeat(self) -> bool:
        """Send an empty `allocate` that is not in the plan. Return True if the RM accepted it."""
        async with self._call_lock:
            self.extra_call_count += 1
            reply = await self._call_with_reregistration(Step(0, Method.ALLOCATE, self._progress))
        return _is_accepted(self._record_extra_answer(reply))

    def _record_extra_answer(self, reply: RpcReply) -> Answer:
        """Append the normalized result of an unplanned `allocate` to `extra_answers`, and return it."""
        answer = reply.answer.normalize(self._era, Method.ALLOCATE)
        self.extra_answers.append((self.call_index, answer))
        return answer

    async def wait_until(self, condition: Callable[[], bool], timeout: float) -> bool:
        """Send heartbeats until `condition` holds, one fails or `timeout` expires. Return `condition()`."""
        deadline, interval = monotonic() + timeout, _MIN_POLL_INTERVAL
        while (
            not condition()
            and self.can_send_heartbeat
            and await self.send_heartbeat()
            and not condition()
            and monotonic() < deadline
        ):
            await asyncio.sleep(interval)
            interval = min(interval * 1.5, _MAX_POLL_INTERVAL)
        return condition()

    async def count_undelivered_containers(self) -> Counter[int]:
        """Count the containers that are allocated but in no response yet, by priority, without a heartbeat.

        Raises ReplayError if the RM does not support `getContainers`, which came with Hadoop 2.4.
        """
        if _GET_CONTAINERS not in self._operations:
            raise ReplayError(f"era {self._era} has no {_GET_CONTAINERS}")
        self.extra_call_count += 1
        reply = await self._cluster.call_rm(_GET_CONTAINERS, {"application_attempt_id": self._attempt})
        am_count = 1 if self._cluster.download_stub.token_payload else 0  # it has the lowest id
        reports = sorted(
            reply.answer.response.get("containers", ()), key=lambda report: str(report.get("container_id"))
        )
        return Counter(
            report.get("priority", {}).get("priority", 0)
            for report in reports[am_count:]
            if not self._is_received(decode_container_id(report.get("container_id")))
        )

    def _is_received(self, live_id: str) -> bool:
        """Return True if this attempt or an earlier one was granted the container, or runs in it."""
        return live_id in self._containers.recorded_ids or self.state.get_grant(live_id) is not None

    async def replace_container(self, recorded_id: str) -> None:
        """Obtain a new container for `recorded_id`, whose grant a node rejected as from the previous RM."""
        container = self._containers.live_containers[recorded_id]
        container.start_time = None
        await self.send_heartbeat()  # if this detects the failover, it also replaces the container
        async with self._call_lock:
            if self._containers.live_containers.get(recorded_id) is container:
                await self._resend_asks([recorded_id], [])

    async def _call_with_reregistration(self, step: Step, response_id_offset: int = 0) -> RpcReply:
        """Send `step`. After an RM failover or restart, register again, restore the asks and retry once.

        A failover shows as "not registered" on a connection other than that of the registration.
        """
        reply = await self._call_once(step, response_id_offset)
        registration = self._registration
        if (
            registration is None
            or not reply.answer.has_exception(ExceptionName.AM_NOT_REGISTERED)
            or self.client.connection is registration.connection
        ):
            return reply
        if not (await self._call_once(Step(0, Method.REGISTER_AM, registration.request))).answer.ok:
            return reply
        await self._recover_from_failover()
        return replace(await self._call_once(step, response_id_offset), send_time=reply.send_time)

    async def _recover_from_failover(self) -> None:
        """Restore the asks, releases and unstarted containers. A new RM knows only started containers."""
        self.failover_indexes.append(self.call_index)
        self._containers.surplus_ids.clear()
        lost_ids, release_ids = [], []
        for recorded_id, container in self._containers.live_containers.items():
            if self.state.get_exit(container.id):
                continue
            if self.is_released(container.id):
                self.lost_exit_ids.add(recorded_id)
                if container.start_time is not None:
                    release_ids.append(recorded_id)
            elif container.start_time is None:
                lost_ids.append(recorded_id)
        await self._resend_asks(lost_ids, release_ids)

    async def _resend_asks(self, lost_ids: list[str], release_ids: list[str]) -> None:
        """Send the outstanding asks, increased for `lost_ids`, and poll until those are granted again.

        Both lists have recorded ids.
        """
        counts = {key: state.owed_count for key, state in self.state.get_attempt().requests.items()}
        for recorded_id in lost_ids:
            counts[self.state.revoke_grant(self._containers.unbind(recorded_id).id).key] += 1
        asks = [
            ask | {"num_containers": counts[key]} if location == ANY_LOCATION else ask
            for (key, location), ask in self._last_asks.items()
            if counts.get(key)
        ]
        request = {"ask": asks, "release": release_ids}
        deadline = monotonic() + self._plan.options.timeout
        while self._record_extra_answer(
            await self._call_once(Step(0, Method.ALLOCATE, self._progress | request))
        ).ok:
            self.extra_call_count += 1
            if self._containers.live_containers.keys() >= set(lost_ids) or monotonic() > deadline:
                return
            request = {}
            await asyncio.sleep(_MAX_POLL_INTERVAL)

    async def _call_once(self, step: Step, response_id_offset: int = 0) -> RpcReply:
        """Rewrite `step` for the target, send it, and apply the result to the driver's state."""
        operation, request = self._operations[step.method], step.request
        request_type, is_allocate = operation.request_type, step.method == Method.ALLOCATE
        # Surplus containers are released only in a call that the RM is expected to process.
        expects_success = (step.answer is None or _is_accepted(step.answer)) and response_id_offset == 0
        surplus_ids = list(self._containers.surplus_ids) if expects_success else []
        live_request: Fields = {}
        if is_allocate:
            request = self._adapt_allocate_request(request, response_id_offset, surplus_ids)
            live_request = rewrite_body(request_type, request, {CONTAINER_ID_TYPE: self._to_live_id})
        attempt = self._plan.session.attempt or self._attempt
        request = denormalize_request(self._era, request_type.descriptor, request, attempt)
        rules = self._containers.request_rules
        body = MALFORMED_BODY if step.garbled else encode_body(request_type, request, rules)
        expects_no_response = step.answer is not None and step.answer.status == "NO_RESPONSE"
        reply = await self.client.call(
            step.method, operation, body, get_extra_timeout(step), allow_failover=not expects_no_response
        )
        self.last_call_time = reply.send_time
        answer = reply.answer.normalize(self._era, step.method)
        events = self.apply_call(Step(0, step.method, live_request, answer), reply.send_time)
        if answer.ok and step.method == Method.REGISTER_AM:
            self._registration, self._response_id = _Registration(step.request, self.client.connection), 0
        elif is_allocate and _is_accepted(answer):
            del self._containers.surplus_ids[: len(surplus_ids)]
            is_new_response = any(type(event) is Allocation for event in events)
            allocation = self.state.get_attempt().last_allocation
            grants = allocation.grants if is_new_response and allocation else {}
            self._on_allocate_accepted(step.request, reply, grants)
        return reply

    def _to_live_id(self, value: Any) -> Any:
        """Map a recorded container id. A malformed id, which is not text, is left unchanged."""
        return self._containers.get_live_id(value) if isinstance(value, str) else value

    def _adapt_allocate_request(
        self, request: Fields, response_id_offset: int, surplus_ids: list[str]
    ) -> Fields:
        """Return `request` with the target's locations and response id, and with `surplus_ids` released."""
        request = self._locality.map_request(request)
        if "release" in request or surplus_ids:
            # Releasing a container that the target never granted would only cause a misleading error.
            release_ids = [
                container_id
                for container_id in request.get("release", ())
                if not self._containers.is_missing(decode_container_id(container_id))
            ]
            request = request | {"release": release_ids + surplus_ids}
        response_id = clamp_int32(self._response_id + response_id_offset)
        return request | {"response_id": response_id} if response_id or "response_id" in request else request

    def _on_allocate_accepted(self, request: Fields, reply: RpcReply, grants: dict[str, Grant]) -> None:
        """Store the response id, progress, asks and tokens, and bind `grants` to recorded containers."""
        response = normalize_response(self._era, Method.ALLOCATE, reply.answer.response)
        previous_response_id, self._response_id = self._response_id, response.get("response_id", 0)
        if "progress" in request:
            self._progress = {"progress": request["progress"]}
        if self._response_id != previous_response_id:  # otherwise the RM dropped the request as a duplicate
            for ask in request.get("ask", ()):
                self._last_asks[decode_request_key(ask), ask.get("resource_name", "")] = ask
        if not _FIELDS_WITH_TOKENS.isdisjoint(response):
            response = normalize_response(self._era, Method.ALLOCATE, reply.decode_with_secrets())
            self._login.token = response.get("am_rm_token", self._login.token)
            containers_by_id = {
                decode_container_id(container.get("id")): container
                for container in response.get("allocated_containers", ())
            }
            for live_id, grant in grants.items():
                self._containers.bind(containers_by_id[live_id], grant.key)
            self._containers.update_tokens(response)
        for status in response.get("completed_container_statuses", ()):
            if not self._is_received(live_id := decode_container_id(status.get("container_id"))):
                self._containers.bind_undelivered(live_id)
