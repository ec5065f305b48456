"""Sends the ApplicationMaster's calls to the NodeManagers on which the target placed each container."""

import asyncio
import re
from collections.abc import Callable
from dataclasses import replace
from time import monotonic
from typing import Any

from yarnsniff.analyze.formatting import summarize_diagnostics
from yarnsniff.replay.comparison.results import format_container_name
from yarnsniff.replay.errors import TargetUnreachableError
from yarnsniff.replay.execution.am_driver import MALFORMED_BODY, AmDriver, get_extra_timeout
from yarnsniff.replay.execution.cluster_client import ClusterClient
from yarnsniff.replay.execution.container_mapping import ContainerMapping
from yarnsniff.replay.execution.launch_contexts import LaunchContextSanitizer
from yarnsniff.replay.planning.planned_calls import PlannedCall
from yarnsniff.replay.planning.planner import Plan
from yarnsniff.replay.rpc.client import RpcClient, RpcReply
from yarnsniff.replay.rpc.login import TokenLogin
from yarnsniff.replay.session.bodies import encode_body
from yarnsniff.replay.session.model import Step, get_session_methods
from yarnsniff.replay.session.remote_errors import has_remote_error
from yarnsniff.replay.target import Address
from yarnsniff.yarn.decoding.records import decode_container_id, decode_container_status
from yarnsniff.yarn.protocols import Fields, Method

# The repeated fields that have one item per container.
_BATCH_FIELDS = ("start_container_request", "container_id", "increase_containers", "update_container_token")
# The errors of a node that resynchronizes with a new RM.
_RESYNC_PATTERN = re.compile(r"allocated by a previous RM|NMNotYetReadyException|has not yet connected")
_MAX_RESYNC_RETRY_COUNT = 5
_POLL_INTERVAL = 0.01
_STATUS_POLL_INTERVAL = 0.25
_STUB_UNREACHABLE_PATTERN = re.compile(
    r"(?i)connect|no route|unreachable|UnknownHost|No FileSystem for scheme|WebHdfsFileSystem not found"
)


class UnsendableCallError(Exception):
    """A call requires a container or token that the target did not issue. The message names it."""


class NodeManagerDriver:
    """Holds one client per NodeManager, and routes each container's part of a call to its node."""

    def __init__(
        self,
        plan: Plan,
        cluster: ClusterClient,
        containers: ContainerMapping,
        sanitizer: LaunchContextSanitizer,
        am_driver: AmDriver,
    ) -> None:
        self._plan, self._cluster, self._containers = plan, cluster, containers
        self._sanitizer, self._am_driver = sanitizer, am_driver
        self._operations = get_session_methods(plan.session.era)
        self._clients: dict[Address, RpcClient] = {}
        self._login_tokens: dict[Address, Fields] = {}  # the NM token that each client uses
        self._nodes_by_recorded_server: dict[str | None, Address] = {}  # the live node that was used last

    def get_client(self, node: Address) -> RpcClient:
        """Return the client for `node`. If the NM token has changed, its next call logs in again."""
        if node not in self._clients:
            self._clients[node] = self._cluster.create_client(
                [node], lambda: TokenLogin(self._login_tokens[node])
            )
        if self._login_tokens.get(node) != self._containers.node_tokens[node]:
            self._login_tokens[node] = self._containers.node_tokens[node]
            self._clients[node].close()
        return self._clients[node]

    def is_unresponsive(self, node: Address) -> bool:
        return node in self._clients and self._clients[node].is_unresponsive

    def close(self) -> None:
        for client in self._clients.values():
            client.close()

    def require_granted(self, recorded_id: str | None) -> None:
        """Raise UnsendableCallError if the recording granted `recorded_id` and the target did not."""
        if recorded_id and self._containers.is_missing(recorded_id):
            raise UnsendableCallError(f"{format_container_name(self._plan, recorded_id)} was never granted")

    async def ensure_connected(self, call: PlannedCall) -> None:
        for container in filter(None, map(self._containers.live_containers.get, call.containers)):
            await self.get_client(container.node).ensure_connected(self._operations[call.step.method])

    async def send(self, call: PlannedCall) -> RpcReply:
        """Send `call`, split by node if its containers are on several, and return the merged reply.

        A start that is rejected because of an RM failover is retried with newly granted containers.
        """
        replies = await self._send_to_nodes(call)
        for _ in range(_MAX_RESYNC_RETRY_COUNT if call.step.method == Method.START_CONTAINERS else 0):
            if not (stale_ids := self._find_stale_containers(call, replies)):
                break
            for recorded_id in stale_ids:
                await self._am_driver.replace_container(recorded_id)
            replies = [_remove_failed_requests(reply) for reply in replies if reply.answer.ok]
            replies += await self._send_to_nodes(call, stale_ids)
        return _merge_replies(replies)

    async def call(self, node: Address, method: str, request: Fields) -> RpcReply:
        """Send a `request` that is not in the plan to `node`. Its container ids are recorded ones."""
        operation = self._operations[method]
        body = encode_body(operation.request_type, request, self._containers.request_rules)
        return await self.get_client(node).call(method, operation, body)

    async def wait_for_downloads(self, recorded_id: str) -> None:
        """Wait until container `recorded_id` has its served resources, and update its start time."""
        resources, times = (
            self._plan.stub_containers[recorded_id].resources,
            self._cluster.download_stub.download_times,
        )
        numbers = {
            self._sanitizer.get_resource_number(recorded_id, source)
            for source in self._sanitizer.sent_resources[recorded_id].keys() & resources.served.keys()
            if not resources.served[source].is_cached
        }
        if numbers:
            await self.wait_for_stub(recorded_id, lambda: times.keys() >= numbers)
            container = self._containers.live_containers[recorded_id]
            container.start_time = max(
                container.start_time or 0.0, *(times.get(number, 0.0) for number in numbers)
            )

    async def wait_for_stub(self, recorded_id: str, condition: Callable[[], bool]) -> None:
        """Wait until `condition` holds, container `recorded_id` ends or the timeout expires.

        Raises TargetUnreachableError if the node cannot connect to the stub.
        """
        container, timeout = self._containers.live_containers[recorded_id], self._plan.options.timeout
        deadline, next_status_time = monotonic() + timeout, monotonic() + _STATUS_POLL_INTERVAL
        while not condition() and self._am_driver.state.get_exit(container.id) is None:
            if monotonic() > deadline:
                self._require_stub_request(container.node, f"no request within {timeout:g} s")
                return
            if monotonic() > next_status_time:
                reply = await self.call(
                    container.node, Method.GET_CONTAINER_STATUSES, {"container_id": [recorded_id]}
                )
                statuses = list(map(decode_container_status, reply.answer.response.get("status", ())))
                if not statuses:
                    return
                if statuses[0].exit_status is not None:
                    self.check_stub_reachable(container.node, statuses[0].diagnostics)
                    return
                next_status_time = monotonic() + _STATUS_POLL_INTERVAL
            await asyncio.sleep(_POLL_INTERVAL)

    def check_stub_reachable(self, node: Address, diagnostics: str) -> None:
        """Raise TargetUnreachableError if `diagnostics` show that `node` cannot use the stub."""
        if _STUB_UNREACHABLE_PATTERN.search(message := summarize_diagnostics(diagnostics)):
            self._require_stub_request(node, message)

    def _require_stub_request(self, node: Address, cause: str) -> None:
        stub = self._cluster.download_stub
        if not stub.requested_resources:
            raise TargetUnreachableError(
                f"node {node.host} cannot reach the download stub at {stub.address} ({cause}); "
                "set --hold-address to an address of this machine that it can reach, or use --only am"
            )

    async def _send_to_nodes(self, call: PlannedCall, only_ids: list[str] | None = None) -> list[RpcReply]:
        requests_by_node = self._split_by_node(call, only_ids)
        return [
            await self._send_request(call.step, node, request) for node, request in requests_by_node.items()
        ]

    def _split_by_node(self, call: PlannedCall, only_ids: list[str] | None) -> dict[Address, Fields]:
        """Return the sanitized request for each node, restricted to the recorded ids `only_ids` if given.

        Containers that the target never granted are omitted. If no other remains, the call is unsendable.
        """
        request, is_synthetic = call.step.request, call.synthetic_reason is not None
        field = next(
            (name for name in _BATCH_FIELDS if isinstance(request.get(name), list) and request[name]), None
        )
        if field is None:
            recorded_id = next(iter(call.containers), None)
            node = self._select_node(call.step, recorded_id)
            return {node: self._sanitizer.sanitize_request(recorded_id, request, is_synthetic)}
        items = [(_get_recorded_id(item), item) for item in request[field]]
        items = [
            (recorded_id, item) for recorded_id, item in items if only_ids is None or recorded_id in only_ids
        ]
        sendable_items = [
            (recorded_id, item) for recorded_id, item in items if not self._containers.is_missing(recorded_id)
        ]
        requests_by_node: dict[Address, Fields] = {}
        for recorded_id, item in sendable_items or items:
            if isinstance(item, dict):
                item = self._sanitizer.sanitize_request(recorded_id, item, is_synthetic)
            node = self._select_node(call.step, recorded_id)
            requests_by_node.setdefault(node, request | {field: []})[field].append(item)
        return requests_by_node

    def _select_node(self, step: Step, recorded_id: str | None) -> Address:
        """Return the node of `recorded_id`, else the last used for `step.server`, else any with a token."""
        self.require_granted(recorded_id)
        if recorded_id in self._containers.live_containers:
            self._nodes_by_recorded_server[step.server] = self._containers.live_containers[recorded_id].node
        node_tokens = self._containers.node_tokens
        node = self._nodes_by_recorded_server.get(step.server) or next(iter(node_tokens), None)
        if node is None or node not in node_tokens:
            raise UnsendableCallError("the target issued no NM token")
        return node

    async def _send_request(self, step: Step, node: Address, request: Fields) -> RpcReply:
        """Send one node's `request` of `step`, and set the `start_time` of the containers that it starts."""
        client, operation = self.get_client(node), self._operations[step.method]
        rules = self._containers.request_rules
        body = MALFORMED_BODY if step.garbled else encode_body(operation.request_type, request, rules)
        start_ids = (_get_recorded_id(item) or "" for item in request.get("start_container_request", ()))
        starting_containers = [
            container
            for container in map(self._containers.live_containers.get, start_ids)
            if container and container.start_time is None
        ]
        for container in starting_containers:  # before the call, because concurrent calls depend on it
            container.start_time = monotonic()
        reply = await client.call(step.method, operation, body, get_extra_timeout(step))
        if not client.has_connected:
            raise TargetUnreachableError(
                f"cannot reach the target's NodeManager at {node}: {reply.answer.error}"
            )
        for container in starting_containers:
            if container.id not in reply.answer.response.get("succeeded_requests", ()):
                container.start_time = None
        self._am_driver.apply_call(Step(0, step.method, {}, reply.answer), reply.send_time)
        return reply

    def _find_stale_containers(self, call: PlannedCall, replies: list[RpcReply]) -> list[str]:
        """Return the recorded ids whose start failed because of an RM failover that the recording lacks."""
        if has_remote_error(call.step.answer, _RESYNC_PATTERN) or all(map(_is_complete_success, replies)):
            return []
        if not any(has_remote_error(reply.answer, _RESYNC_PATTERN) for reply in replies):
            return []
        live_containers = self._containers.live_containers
        return [
            recorded_id
            for recorded_id in call.containers
            if recorded_id in live_containers and live_containers[recorded_id].start_time is None
        ]


def _get_recorded_id(item: Any) -> str | None:
    """Return the container that the batch `item` names. It is an id, a token or a start request."""
    if not isinstance(item, dict):
        return decode_container_id(item)
    recorded_id: str | None = item.get("container_token", item).get("container")
    return recorded_id


def _is_complete_success(reply: RpcReply) -> bool:
    return reply.answer.ok and "failed_requests" not in reply.answer.response


def _remove_failed_requests(reply: RpcReply) -> RpcReply:
    response = {name: value for name, value in reply.answer.response.items() if name != "failed_requests"}
    return replace(reply, answer=replace(reply.answer, response=response))


def _merge_replies(replies: list[RpcReply]) -> RpcReply:
    """Return the first failed reply, or else one with concatenated lists and the highest latency."""
    if len(replies) == 1:
        return replies[0]
    if failed_reply := next((reply for reply in replies if not reply.answer.ok), None):
        return failed_reply
    response: Fields = {}
    for reply in replies:
        for name, value in reply.answer.response.items():
            response[name] = response.get(name, []) + value if isinstance(value, list) else value
    latency = max(reply.answer.latency or 0.0 for reply in replies)
    return replace(replies[0], answer=replace(replies[0].answer, response=response, latency=latency))
