"""Sends the calls of clients and administrators, with ids that name only the replay's own objects."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from yarnsniff.replay.cluster.allowlist import EFFECTS_BY_METHOD, CallEffect, filter_request
from yarnsniff.replay.cluster.model import ADMIN_PROTOCOL, ClientCall, ClusterSession, get_cluster_methods
from yarnsniff.replay.cluster.queue_names import QueueShortener
from yarnsniff.replay.cluster.response_rules import ComparedBodyType
from yarnsniff.replay.cluster.target import ClusterTarget
from yarnsniff.replay.execution.cluster_client import select_user
from yarnsniff.replay.execution.node_manager_driver import UnsendableCallError
from yarnsniff.replay.rpc.client import RpcClient, RpcReply
from yarnsniff.replay.session.bodies import ATTEMPT_ID_TYPE, CONTAINER_ID_TYPE, RewriteRules, encode_body
from yarnsniff.replay.session.model import Session
from yarnsniff.yarn import ids
from yarnsniff.yarn.decoding.records import decode_node_id
from yarnsniff.yarn.protocols import Fields

_NONEXISTENT_APPLICATION = {"id": 1, "cluster_timestamp": 0}
_NONEXISTENT_ATTEMPT = {"application_id": _NONEXISTENT_APPLICATION, "attemptId": 1}
_NONEXISTENT_CONTAINER = {"app_attempt_id": _NONEXISTENT_ATTEMPT, "id": 1}


@dataclass
class IdMapping:
    """The ids on the target, by recorded id."""

    live_ids: dict[str, str] = field(default_factory=dict)  # of applications, attempts and containers
    nodes: dict[str, Fields] = field(default_factory=dict)  # by node id, and by host

    def build_rules(self, allow_unknown: bool) -> RewriteRules:
        """Return the rules for one request. An unknown id names nothing, or raises UnsendableCallError."""

        def make_rule(parse_id: Callable[[str], Fields], nonexistent: Fields) -> Callable[[Any], Fields]:
            def map_id(value: Any) -> Fields:
                if isinstance(value, str) and value in self.live_ids:
                    return parse_id(self.live_ids[value])
                if not allow_unknown:
                    raise UnsendableCallError("it names an application or container that the replay lacks")
                return nonexistent

            return map_id

        return {
            "ApplicationIdProto": make_rule(ids.parse_application_id, _NONEXISTENT_APPLICATION),
            ATTEMPT_ID_TYPE: make_rule(ids.parse_attempt_id, _NONEXISTENT_ATTEMPT),
            CONTAINER_ID_TYPE: make_rule(ids.parse_container_id, _NONEXISTENT_CONTAINER),
            "NodeIdProto": self._map_node,
        }

    def _map_node(self, node_id: Fields) -> Fields:
        key = decode_node_id(node_id) if node_id.get("port") else node_id.get("host", "")
        if key not in self.nodes:
            raise UnsendableCallError("it names a node that the replay lacks")
        return self.nodes[key]


class ClientDriver:
    """Holds one client for each recorded user and port."""

    def __init__(self, target: ClusterTarget, session: ClusterSession) -> None:
        self._target, self._recorded_start = target, session.recorded
        self._queue_shortener = QueueShortener(session) if target.needs_short_queue_names else None
        self._clients: dict[tuple[str, bool], RpcClient] = {}
        self.ids = IdMapping()

    def close(self) -> None:
        for client in self._clients.values():
            client.close()

    async def send(self, call: ClientCall) -> RpcReply:
        """Send the recorded `call` through the allow-list. Raise UnsendableCallError if it is barred."""
        step = call.step
        if EFFECTS_BY_METHOD[step.method] is CallEffect.CONFIGURATION and not self._target.is_disposable:
            raise UnsendableCallError(
                "it changes the ResourceManager's configuration, which needs a lab target"
            )
        rules = {
            **self.ids.build_rules(allow_unknown=not step.may_have_succeeded),
            "ApplicationUpdateTimeoutMapProto": lambda entry: self._map_expiry(entry, step.at),
        }
        operation = get_cluster_methods()[step.method]
        request = self._queue_shortener.rewrite_request(step) if self._queue_shortener else step.request
        body = encode_body(operation.request_type, filter_request(step.method, request), rules)
        operation = operation._replace(response_type=ComparedBodyType(operation.response_type.descriptor))
        return await self._get_client(step.method, call.user).call(step.method, operation, body)

    async def call(self, method: str, request: Fields, user: str | None = None) -> RpcReply:
        """Send a `request` of the replay itself, which has the target's ids."""
        operation = get_cluster_methods()[method]
        body = encode_body(operation.request_type, request)
        return await self._get_client(method, user).call(method, operation, body)

    async def set_labels(self, labels_by_node: Sequence[tuple[Fields, Sequence[str]]]) -> RpcReply:
        entries = [{"nodeId": node_id, "nodeLabels": list(labels)} for node_id, labels in labels_by_node]
        method = "replaceLabelsOnNodes"
        return await self.call(method, filter_request(method, {"nodeToLabels": entries}))

    def _get_client(self, method: str, recorded_user: str | None) -> RpcClient:
        is_admin = get_cluster_methods()[method].protocol == ADMIN_PROTOCOL
        key = (select_user(Session((), user=recorded_user)), is_admin)
        if key not in self._clients:
            addresses = self._target.admin_addresses if is_admin else self._target.client_addresses
            self._clients[key] = self._target.create_client(addresses, key[0])
        return self._clients[key]

    def _map_expiry(self, entry: Fields, at: float) -> Fields:
        """Return `entry` with an expiry time that is as far ahead as in the recorded call at `at`."""
        with suppress(KeyError, ValueError, OverflowError):
            call_time = datetime.fromisoformat(self._recorded_start or "").timestamp() + at
            remaining_time = datetime.fromisoformat(entry["expire_time"]).timestamp() - call_time
            text = datetime.fromtimestamp(time.time() + remaining_time, UTC).isoformat(
                timespec="milliseconds"
            )
            return entry | {"expire_time": text.replace("+00:00", "+0000")}
        return entry
