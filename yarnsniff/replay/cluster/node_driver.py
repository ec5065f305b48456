"""A simulated NodeManager. It registers, sends heartbeats and obeys the ResourceManager's commands."""

import asyncio
import time
from base64 import b64decode
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from yarnsniff.dissect.summary import describe_failure
from yarnsniff.replay.cluster.allowlist import filter_request
from yarnsniff.replay.cluster.model import Node, NodeChange, NodeChangeKind, get_cluster_methods
from yarnsniff.replay.cluster.node_heartbeats import HeartbeatClock, HeartbeatSender
from yarnsniff.replay.cluster.node_server import AmLaunch, NodeServer, NodeTokenVerifier
from yarnsniff.replay.errors import ReplayError
from yarnsniff.replay.planning.allowlist import TEXT
from yarnsniff.replay.rpc.client import RpcClient, RpcReply
from yarnsniff.replay.session.bodies import encode_body, to_session_form
from yarnsniff.replay.target import Address
from yarnsniff.schema import BodyError
from yarnsniff.yarn import ids
from yarnsniff.yarn.exit_status import ContainerExitStatus
from yarnsniff.yarn.protocols import Fields, Method

_MASTER_KEY_FIELDS = ("container_token_master_key", "nm_token_master_key")
_EMPTY_QUEUE = {"wait_queue_length": 0, "opport_queue_capacity": 1000}  # for opportunistic containers
_DEFAULT_VERSION = "3.4.2"
_HEARTBEAT = Method.NODE_HEARTBEAT.value


@dataclass
class NodeContext:
    """What all simulated nodes of one run share."""

    create_client: Callable[[], RpcClient]  # for the resource tracker port
    rm_start_time: int  # identifies the ResourceManager
    on_launch: Callable[[NodeDriver, AmLaunch], None]
    verifier: NodeTokenVerifier = field(default_factory=NodeTokenVerifier)
    clock: HeartbeatClock = field(default_factory=HeartbeatClock)
    has_tracker_responded: bool = False


class _Container(NamedTuple):
    resource: Fields
    execution_type: str | None
    status: bytes  # a heartbeat request that has only this container's status


def _encode_heartbeat_part(fields: Fields) -> bytes:
    return encode_body(get_cluster_methods()[_HEARTBEAT].request_type, fields)


def _encode_status(container_id: str, fields: Fields) -> bytes:
    return _encode_heartbeat_part(
        {"node_status": {"containersStatuses": [{"container_id": container_id} | fields]}}
    )


def _sanitize_text(text: str | None) -> str:
    assert TEXT.convert
    return str(TEXT.convert(text or ""))


class NodeDriver:
    """Acts as `node`. Its containers have the target's ids, and are only entries in its heartbeats."""

    def __init__(self, node: Node, heartbeat_interval: float, context: NodeContext) -> None:
        self.node, self.heartbeat_interval, self._context = node, heartbeat_interval, context
        self.address = Address("", 0)
        self.commands: set[str] = set()
        self.is_registered = False
        self._server = NodeServer(context.verifier, self._accept_launch, self._stop_container)
        self._client = context.create_client()
        self._heartbeats = HeartbeatSender(
            self._client,
            context.clock,
            self._encode_heartbeat,
            self._apply_heartbeat_response,
        )
        self._is_up = False  # it sends heartbeats, or obeys a RESYNC
        self._resource = node.resource
        self._health_report: str | None = None
        self._master_keys: Fields = {}
        self._running: dict[str, _Container] = {}
        self._completed: list[bytes] = []  # statuses that the ResourceManager has not received yet
        self._heartbeat_prefix, self._response_id = b"", 0
        self._sent_completed_count = 0  # of `_completed`, in the last heartbeat
        self._resync_task: asyncio.Task[None] | None = None

    @property
    def node_id(self) -> Fields:
        return {"host": self.address.host, "port": self.address.port}

    async def listen(self, host: str) -> None:
        self.address = await self._server.start(host)

    async def apply_change(self, change: NodeChange) -> None:
        """Apply `change`, and tell the ResourceManager at once if a real node would."""
        match change.kind:
            case NodeChangeKind.REGISTER:
                self._stop_heartbeats()
                self._resource, self._health_report = change.resource or self.node.resource, None
                if not change.keeps_containers:
                    self._running.clear()
                await self.register()
                self.start_heartbeats(0.0)
            case NodeChangeKind.UNHEALTHY | NodeChangeKind.HEALTHY:
                is_healthy = change.kind is NodeChangeKind.HEALTHY
                self._health_report = None if is_healthy else _sanitize_text(change.health_report)
                self._update_heartbeat_prefix()
                await self._heartbeats.send_now()
            case NodeChangeKind.SILENT:
                self._stop_heartbeats()
            case NodeChangeKind.RESUME:
                self.start_heartbeats(0.0)
            case NodeChangeKind.UNREGISTER:
                await self.unregister()

    def start_container(self, container_id: str, resource: Fields, execution_type: str | None = None) -> None:
        fields = {
            "state": "C_RUNNING",
            "exit_status": int(ContainerExitStatus.INVALID),
            "capability": resource,
            "executionType": execution_type,
        }
        self._running[container_id] = _Container(
            resource, execution_type, _encode_status(container_id, fields)
        )

    def end_container(self, container_id: str, exit_status: int, diagnostics: str | None) -> None:
        """Report the container's end in the next heartbeat, unless it has ended."""
        if container := self._running.pop(container_id, None):
            fields = {
                "state": "C_COMPLETE",
                "exit_status": int(exit_status),
                "diagnostics": _sanitize_text(diagnostics),
                "executionType": container.execution_type,
            }
            self._completed.append(_encode_status(container_id, fields))

    async def unregister(self) -> None:
        """Stop the heartbeats and leave the cluster. `is_registered` stays true if that call fails."""
        self._stop_heartbeats()
        await self._heartbeats.wait_until_idle()
        if self.is_registered:
            reply = await self._call(Method.UNREGISTER_NODE, {"node_id": self.node_id})
            self.is_registered = not reply.answer.ok

    def close(self) -> None:
        self._stop_heartbeats()
        self._heartbeats.close()
        self._server.close()
        self._client.close()

    def _accept_launch(self, launch: AmLaunch) -> bool:
        if self._is_up:
            self.start_container(launch.container_id, launch.resource)
            self._context.on_launch(self, launch)
        return self._is_up

    def _stop_container(self, container_id: str) -> None:
        status = ContainerExitStatus.KILLED_BY_APPMASTER
        self.end_container(container_id, status, "Container killed by the ApplicationMaster.")

    async def _call(self, method: str, request: Fields) -> RpcReply:
        operation = get_cluster_methods()[method]
        return await self._client.call(method, operation, encode_body(operation.request_type, request))

    async def register(self) -> None:
        """Register with the running containers. Raise ReplayError if the port is not the target's tracker."""
        await self._heartbeats.wait_until_idle()
        recorded = {"resource": self._resource, "nm_version": self.node.version or _DEFAULT_VERSION}
        statuses = [
            {"container_id": key, "container_state": "C_RUNNING", "resource": each.resource, "priority": {}}
            for key, each in self._running.items()
        ]
        request = filter_request(Method.REGISTER_NODE, recorded) | {
            "node_id": self.node_id,
            "http_port": self.address.port,
            "container_statuses": statuses,
            "runningApplications": sorted({ids.get_application_id(key) or "" for key in self._running}),
        }
        self.is_registered = True  # before the call, so that the cleanup covers a cancelled one
        reply = await self._call(Method.REGISTER_NODE, request)
        answer, context = reply.answer, self._context
        if not answer.ok and not context.has_tracker_responded:
            self.is_registered = False
            cause = describe_failure(answer.exception, answer.error)
            raise ReplayError(f"a simulated node cannot register at {self._client.address}: {cause}")
        is_other_rm = answer.response.get("rm_identifier", context.rm_start_time) != context.rm_start_time
        if is_other_rm and not context.has_tracker_responded:
            raise ReplayError(f"{self._client.address} belongs to another ResourceManager; see --conf")
        context.has_tracker_responded, self._response_id = True, 0
        self._update_master_keys(reply.decode_with_secrets())
        self._apply_action(answer.response)

    def _update_master_keys(self, response: Fields) -> None:
        self._master_keys |= {
            f"last_known_{name}": response[name] for name in _MASTER_KEY_FIELDS if name in response
        }
        if key := response.get("nm_token_master_key"):
            self._context.verifier.keys_by_id[key["key_id"]] = b64decode(key["bytes"])
        self._update_heartbeat_prefix()

    def _update_heartbeat_prefix(self) -> None:
        health = {
            "is_node_healthy": self._health_report is None,
            "health_report": self._health_report or "",
            "last_health_report_time": int(time.time() * 1000),
        }
        status = {
            "node_id": self.node_id,
            "nodeHealthStatus": health,
            "opportunistic_containers_status": _EMPTY_QUEUE,
        }
        self._heartbeat_prefix = _encode_heartbeat_part({"node_status": status} | self._master_keys)

    def _apply_action(self, response: Fields) -> str:
        """Record and return the `nodeAction` of `response`, and obey it if it is SHUTDOWN."""
        if (action := str(response.get("nodeAction", "NORMAL"))) != "NORMAL":
            self.commands.add(action)
        if action == "SHUTDOWN":
            self.is_registered = False
            self._stop_heartbeats()
        return action

    def start_heartbeats(self, delay: float, interval: float | None = None) -> None:
        """Start or reschedule the heartbeats. `interval` defaults to `heartbeat_interval`."""
        if self.is_registered:
            self._is_up = True
            self._heartbeats.start(delay, interval or self.heartbeat_interval)

    def _stop_heartbeats(self) -> None:
        self._is_up = False
        self._heartbeats.stop()
        if self._resync_task:
            self._resync_task.cancel()

    async def _resync(self) -> None:
        await self.register()
        if self._is_up:
            self.start_heartbeats(self.heartbeat_interval)

    def _encode_heartbeat(self) -> bytes:
        # Parsing concatenated messages merges them, which is much faster than encoding each status again.
        parts = [self._heartbeat_prefix, *[each.status for each in self._running.values()], *self._completed]
        request: Any = get_cluster_methods()[_HEARTBEAT].request_type.parse(b"".join(parts))
        request.node_status.response_id, self._sent_completed_count = self._response_id, len(self._completed)
        body: bytes = request.SerializeToString()
        return body

    def _apply_heartbeat_response(self, body: bytes) -> None:
        """Obey the response `body`. It is converted to fields only if it has a command or a key."""
        response_type, fields = get_cluster_methods()[_HEARTBEAT].response_type, {}
        try:
            response: Any = response_type.parse(body)
            has_key = any(map(response.HasField, _MASTER_KEY_FIELDS))
            if (
                has_key
                or response.nodeAction
                or response.containers_to_cleanup
                or response.applications_to_cleanup
            ):
                fields = to_session_form(response_type, response_type.to_dict(body, show_secrets=True))
        except BodyError:
            return
        if fields and self._apply_action(fields) == "RESYNC":
            if self._is_up:
                self._heartbeats.stop()
                self._resync_task = asyncio.ensure_future(self._resync())
            return
        del self._completed[: self._sent_completed_count]
        self._response_id = response.response_id
        if has_key:
            self._update_master_keys(fields)
        if fields:
            self._clean_up_containers(fields)

    def _clean_up_containers(self, response: Fields) -> None:
        for container_id in response.get("containers_to_cleanup", ()):
            status = ContainerExitStatus.KILLED_BY_RESOURCEMANAGER
            self.end_container(container_id, status, "Container Killed by ResourceManager")
        if application_ids := response.get("applications_to_cleanup"):
            for container_id in [
                key for key in self._running if ids.get_application_id(key) in application_ids
            ]:
                status = ContainerExitStatus.KILLED_AFTER_APP_COMPLETION
                self.end_container(container_id, status, "Container killed on application-finish event")
