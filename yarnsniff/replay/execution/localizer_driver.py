"""Sends localizer heartbeats for containers whose real localizer is blocked on the download stub."""

import asyncio
import posixpath
from collections import Counter
from collections.abc import Iterable
from time import monotonic

from yarnsniff.replay.errors import ReplayError, TargetUnreachableError
from yarnsniff.replay.execution.am_driver import MALFORMED_BODY, get_extra_timeout
from yarnsniff.replay.execution.cluster_client import ClusterClient
from yarnsniff.replay.execution.container_mapping import ContainerMapping, LiveContainer
from yarnsniff.replay.execution.launch_contexts import LaunchContextSanitizer
from yarnsniff.replay.execution.node_manager_driver import NodeManagerDriver
from yarnsniff.replay.planning.planned_calls import PlannedCall
from yarnsniff.replay.planning.planner import Plan
from yarnsniff.replay.rpc.client import RpcClient, RpcReply
from yarnsniff.replay.rpc.login import UserLogin
from yarnsniff.replay.session.model import get_session_methods
from yarnsniff.replay.target import Address
from yarnsniff.yarn.decoding.records import decode_resource_location
from yarnsniff.yarn.protocols import Fields, Method
from yarnsniff.yarn.records import ResourceLocation

_LOCALIZER_STARTUP_TIME = 3.0  # seconds after a start in which a node may respond DIE for lack of a localizer
_POLL_INTERVAL = 0.01


class LocalizerDriver:
    """Acts as the localizers of all containers of one run."""

    def __init__(
        self,
        plan: Plan,
        cluster: ClusterClient,
        containers: ContainerMapping,
        sanitizer: LaunchContextSanitizer,
        node_driver: NodeManagerDriver,
    ) -> None:
        self._plan, self._cluster, self._containers = plan, cluster, containers
        self._sanitizer, self._node_driver, self._download_stub = (
            sanitizer,
            node_driver,
            cluster.download_stub,
        )
        self._operation = get_session_methods(plan.session.era)[Method.LOCALIZER_HEARTBEAT]
        self._clients_by_host: dict[str, RpcClient] = {}
        self._verified_nodes: set[Address] = set()  # nodes that have connected to the download stub
        # The resources that nodes assigned to this driver: destination directories by recorded id and number.
        self._destinations: dict[str, dict[int, str]] = {}
        self._open_assignments: dict[str, set[int]] = {}  # those that are not reported as finished yet
        self._cache_checked_ids: set[str] = set()  # recorded ids for which `_report_cached_resources` has run
        self._live_action_counts: Counter[str] = Counter()  # responses with the action LIVE, by recorded id
        self.extra_call_count = 0

    def close(self) -> None:
        for client in self._clients_by_host.values():
            client.close()

    def get_assigned_resources(self) -> frozenset[tuple[str, ResourceLocation]]:
        """Return each (recorded id, resource) that only the target assigned to a localizer."""
        return frozenset(
            (recorded_id, source)
            for recorded_id, stub in self._plan.stub_containers.items()
            for source in stub.unassigned_resources
            if self._sanitizer.get_resource_number(recorded_id, source)
            in self._get_assigned_numbers(recorded_id)
        )

    async def ensure_connected(self, call: PlannedCall) -> None:
        for container in filter(None, map(self._containers.live_containers.get, call.containers)):
            await self._get_client(container.node).ensure_connected(self._operation)

    async def wait_for_localizer(self, call: PlannedCall) -> None:
        """Wait until the node has started its localizer and assigned the resources that `call` reports on."""
        recorded_id, step = next(iter(call.containers), ""), call.step
        container = self._containers.live_containers.get(recorded_id)
        history = self._plan.container_histories.get(recorded_id)
        if container is None or history is None or container.start_time is None:
            return
        stubbed_resources = self._plan.stub_containers[recorded_id].stubbed_resources
        statuses = step.request.get("resources", ())
        if (
            not stubbed_resources
            or call.is_status_only
            or not (statuses or step.response.get("action") == "LIVE")
        ):
            return
        if (
            container.node not in self._verified_nodes
            and history.localization.reported_resources.keys() & stubbed_resources
        ):
            await self._wait_for_stub_download(recorded_id, container)
        await self._wait_for_assignments(recorded_id, container, statuses)
        if any(status.get("status") == "FETCH_SUCCESS" for status in statuses):
            await self._report_cached_resources(recorded_id)

    async def send(self, call: PlannedCall) -> RpcReply:
        """Send the heartbeat `call` to its container's node, or to any node if it has no live container."""
        recorded_id, step = next(iter(call.containers), ""), call.step
        self._node_driver.require_granted(recorded_id)
        container = self._containers.live_containers.get(recorded_id)
        node = container.node if container else next(iter(self._cluster.racks_by_node), None)
        if node is None:
            raise ReplayError("the target has no running node to send localizer heartbeats to")
        request = dict(step.request)
        if recorded_id:
            request["localizer_id"] = self._containers.get_live_id(recorded_id)
        if "resources" in request:
            request["resources"] = [
                self._sanitize_status(recorded_id, status) for status in request["resources"]
            ]
        body = MALFORMED_BODY if step.garbled else self._operation.request_type.from_dict(request)
        reply = await self._send_heartbeat(recorded_id, node, body, get_extra_timeout(step))
        expects_live_action = (
            step.response.get("action") == "LIVE" and not call.is_status_only and "resources" not in request
        )
        while expects_live_action and container and self._is_premature_die(recorded_id, container, reply):
            await asyncio.sleep(_POLL_INTERVAL)
            self.extra_call_count += 1
            reply = await self._send_heartbeat(recorded_id, node, body)
        if container:
            await self._finish_downloads(recorded_id, step.request.get("resources", ()))
        return reply

    async def _finish_downloads(self, recorded_id: str, statuses: Iterable[Fields]) -> None:
        """Release the downloads that `statuses` report as fetched, and report every released assignment.

        The target may assign a resource that the recorded node had cached, or gave to another localizer.
        """
        for status in statuses:
            if status.get("status") in ("FETCH_SUCCESS", "FETCH_FAILURE"):
                source = decode_resource_location(status.get("resource", {}))
                number = self._sanitizer.get_resource_number(recorded_id, source)
                self._open_assignments.get(recorded_id, set()).discard(number)
                if status["status"] == "FETCH_SUCCESS":
                    self._download_stub.release_download(number)
        for assignee_id, open_numbers in list(self._open_assignments.items()):
            while numbers := set(filter(self._download_stub.is_released, open_numbers)):
                await self._report_fetched(assignee_id, numbers)
            if not open_numbers:
                self._open_assignments.pop(assignee_id, None)

    async def _report_cached_resources(self, recorded_id: str) -> None:
        """Report the served resources as fetched, since the blocked localizer may have them queued."""
        if recorded_id in self._cache_checked_ids:
            return
        self._cache_checked_ids.add(recorded_id)
        numbers = (
            self._sanitizer.get_resource_number(recorded_id, source)
            for source, resource in self._plan.stub_containers[recorded_id].resources.served.items()
            if not (resource.is_public or resource.fault)
        )
        if released_numbers := set(filter(self._download_stub.is_released, numbers)):
            await self._report_fetched(recorded_id, released_numbers)

    async def _report_fetched(self, recorded_id: str, numbers: set[int]) -> None:
        """Send a heartbeat that is not in the plan, with FETCH_SUCCESS for the resources `numbers`."""
        self._open_assignments.get(recorded_id, set()).difference_update(numbers)
        statuses = [
            {
                "resource": resource,
                "status": "FETCH_SUCCESS",
                "localSize": 1,
                "localPath": self._build_local_url(recorded_id, source),
            }
            for source, resource in self._sanitizer.sent_resources[recorded_id].items()
            if self._sanitizer.get_resource_number(recorded_id, source) in numbers
        ]
        if container := self._containers.live_containers.get(recorded_id):
            self.extra_call_count += 1
            body = self._operation.request_type.from_dict(
                {"localizer_id": container.id, "resources": statuses}
            )
            await self._send_heartbeat(recorded_id, container.node, body)

    def _sanitize_status(self, recorded_id: str, status: Fields) -> Fields:
        """Return the resource `status` with the URL and the local path that the target's node knows."""
        live_status = dict(status)
        if "resource" in status:
            live_status["resource"] = self._sanitizer.sanitize_resource(recorded_id, status["resource"])
        if "localPath" in status:
            source = decode_resource_location(status.get("resource", {}))
            live_status["localPath"] = self._build_local_url(recorded_id, source)
        return live_status

    def _build_local_url(self, recorded_id: str, source: ResourceLocation) -> Fields:
        """Return a file URL whose parent directory the node may delete when it evicts `source`.

        The destination directory is unknown if the node assigned the resource to its own localizer.
        """
        stub_path = self._sanitizer.build_path(recorded_id, source)
        number = self._sanitizer.get_resource_number(recorded_id, source)
        directory = self._destinations.get(recorded_id, {}).get(number)
        path = posixpath.join(directory, posixpath.basename(stub_path)) if directory else stub_path
        return {"scheme": "file", "port": -1, "file": path}

    def _is_premature_die(self, recorded_id: str, container: LiveContainer, reply: RpcReply) -> bool:
        """Return True if `reply` is a DIE from a node that may not have created the localizer yet."""
        return (
            reply.answer.response.get("action") == "DIE"
            and not self._live_action_counts[recorded_id]
            and container.start_time is not None
            and monotonic() < container.start_time + _LOCALIZER_STARTUP_TIME
        )

    def _get_assigned_numbers(self, recorded_id: str) -> set[int]:
        """Return the numbers of the resources assigned to this driver or to a real localizer."""
        return self._destinations.get(recorded_id, {}).keys() | self._download_stub.requested_resources

    async def _wait_for_assignments(
        self, recorded_id: str, container: LiveContainer, statuses: list[Fields]
    ) -> None:
        """Send empty heartbeats until the stubbed resources in `statuses` are assigned.

        A node assigns one resource per heartbeat, and ignores the status of a resource that is not assigned.
        """
        resources = self._plan.stub_containers[recorded_id].resources
        sources = resources.stubbed.intersection(
            decode_resource_location(status.get("resource", {})) for status in statuses
        )
        numbers = {self._sanitizer.get_resource_number(recorded_id, source) for source in sources}
        body = self._operation.request_type.from_dict({"localizer_id": container.id})
        while not numbers <= self._get_assigned_numbers(recorded_id):
            if self._live_action_counts[recorded_id] > len(resources.stubbed) + 2 * len(resources.served):
                return
            self.extra_call_count += 1
            reply = await self._send_heartbeat(recorded_id, container.node, body)
            response = reply.answer.response
            if response.get("action") != "LIVE" and not self._is_premature_die(recorded_id, container, reply):
                return
            if "resources" not in response:
                await asyncio.sleep(_POLL_INTERVAL)

    async def _wait_for_stub_download(self, recorded_id: str, container: LiveContainer) -> None:
        """Wait until the node's own localizer is blocked on the download stub, or `container` has ended."""
        numbers = {
            self._sanitizer.get_resource_number(recorded_id, source)
            for source in self._plan.stub_containers[recorded_id].stubbed_resources
        }
        requested_numbers = self._download_stub.requested_resources
        await self._node_driver.wait_for_stub(recorded_id, lambda: not numbers.isdisjoint(requested_numbers))
        self._verified_nodes.add(container.node)

    def _get_client(self, node: Address) -> RpcClient:
        """Return the client for the localizer port on the host of `node`."""
        if node.host not in self._clients_by_host:
            cluster = self._cluster
            login = UserLogin(cluster.target, cluster.user)
            address = Address(node.host, cluster.target.localizer_port)
            self._clients_by_host[node.host] = cluster.create_client([address], lambda: login)
        return self._clients_by_host[node.host]

    async def _send_heartbeat(
        self, recorded_id: str, node: Address, body: bytes, extra_timeout: float = 0.0
    ) -> RpcReply:
        """Send the encoded heartbeat `body`, and store the resource assignments in the response."""
        client = self._get_client(node)
        reply = await client.call(Method.LOCALIZER_HEARTBEAT, self._operation, body, extra_timeout)
        if not client.has_connected and not await self._has_node_exited(node):
            raise TargetUnreachableError(
                f"cannot reach the localizer port at {client.address}: {reply.answer.error}; "
                "see --localizer-port"
            )
        if reply.answer.response.get("action") == "LIVE":
            self._live_action_counts[recorded_id] += 1
        if "resources" in reply.answer.response:
            for assignment in reply.decode_with_secrets()["resources"]:
                source = decode_resource_location(assignment.get("resource", {}))
                if (number := self._download_stub.parse_resource_number(source.path)) is not None:
                    directory = assignment.get("destination_directory", {}).get("file", "")
                    self._destinations.setdefault(recorded_id, {})[number] = directory
                    self._open_assignments.setdefault(recorded_id, set()).add(number)
        return reply

    async def _has_node_exited(self, node: Address) -> bool:
        """Return True if the container port of `node` accepted a connection before and no longer responds."""
        if node not in self._containers.node_tokens or not self._node_driver.get_client(node).has_connected:
            return False
        reply = await self._node_driver.call(node, Method.GET_CONTAINER_STATUSES, {})
        return reply.answer.status == "NO_RESPONSE"
