"""Observes a target after the last call: its daemons, and the resources of the application and its queue."""

import asyncio
from contextlib import suppress
from dataclasses import astuple
from time import monotonic
from typing import NamedTuple

from yarnsniff.replay.errors import ReplayError
from yarnsniff.replay.execution.cluster_client import ClusterClient, get_application_state
from yarnsniff.replay.planning.observations import (
    Daemon,
    DaemonExit,
    Observations,
    ResourceUsage,
    count_launches,
)
from yarnsniff.replay.planning.outcome import Outcome
from yarnsniff.replay.planning.planner import Plan
from yarnsniff.replay.planning.resources import is_malformed_resource
from yarnsniff.replay.rpc.client import RpcClient
from yarnsniff.replay.session.capture_observations import read_usage
from yarnsniff.replay.target import Address
from yarnsniff.yarn.protocols import Fields, Method
from yarnsniff.yarn.records import TERMINAL_APPLICATION_STATES

_POLL_INTERVAL = 0.1
_MAX_WAIT_TIME = 10.0  # seconds, for a daemon to exit or for resources to be released
_EXIT_MARGIN = 5.0  # seconds by which a daemon may exit later than in the recording
_CONNECT_TIMEOUT = 2.0


class _QueueSample(NamedTuple):
    """The usage of a queue that has no other active application."""

    name: str
    usage: ResourceUsage


class TargetObserver:
    """Observes the run of `plan` that `cluster` has submitted. A query that fails gives an unknown value."""

    def __init__(self, plan: Plan, cluster: ClusterClient) -> None:
        self._plan, self._cluster = plan, cluster
        self._timeout = min(_MAX_WAIT_TIME, plan.options.timeout)
        self._queue_baseline: _QueueSample | None = None

    async def record_baseline(self) -> None:
        """Sample the queue before the first call, so that earlier leaks are not attributed to this run."""
        report = self._cluster.last_report
        if usage := read_usage(report):
            with suppress(ReplayError):
                queue = report.get("queue", self._plan.options.queue)
                if (queue_usage := await self._fetch_queue_usage(queue)) is not None and not any(
                    usage.values()
                ):
                    self._queue_baseline = _QueueSample(queue, queue_usage)

    async def observe(self, outcome: Outcome, has_ended: bool, has_failed_over: bool) -> Observations:
        """End the application, and return the observations of the run that gave `outcome`.

        `has_ended` means that the session finished or killed the application itself.
        """
        await self._wait_for_daemon_exit(outcome)
        final_state = application_usage = queue_usage = None
        with suppress(ReplayError):
            if has_ended:
                final_state = get_application_state(await self._cluster.wait_for_completion())
            if final_state is None:
                await self._cluster.kill_application()
            application_usage, queue_usage = await self._wait_for_release()
        exits = [
            daemon_exit
            for daemon_exit in await self._find_daemon_exits()
            if not (has_failed_over and daemon_exit.daemon is Daemon.RESOURCE_MANAGER)
        ]
        launch_counts = count_launches(outcome.state)
        return Observations(tuple(exits), launch_counts, final_state, application_usage, queue_usage)

    async def _wait_for_daemon_exit(self, outcome: Outcome) -> None:
        """Keep the application alive while a daemon may still exit. A healthy session does not wait.

        A daemon fails on a later event, such as a node's heartbeat, and needs seconds to close its port.
        """
        plan = self._plan
        timestamps = [
            daemon_exit.timestamp for daemon_exit in plan.recorded.observations.exited_daemons or ()
        ]
        timestamps += [
            history.started.timestamp
            for history in plan.container_histories.values()
            if history.started and any(map(is_malformed_resource, history.localization.declared_resources))
        ]
        if any(result.answer and result.answer.status == "NO_RESPONSE" for result in outcome.results):
            timestamps.append(outcome.duration)
        if timestamps:
            deadline = monotonic() + min(max(timestamps) + _EXIT_MARGIN - outcome.duration, self._timeout)
            while monotonic() < deadline and not await self._find_daemon_exits():
                await asyncio.sleep(_POLL_INTERVAL)

    async def _find_daemon_exits(self) -> list[DaemonExit]:
        """Return the daemons that closed this run's connection and refuse a new one."""
        rm_addresses = {
            address
            for endpoint in self._cluster.target.resource_managers
            for address in (endpoint.client_address, endpoint.scheduler_address)
        }
        exits: dict[tuple[Daemon, str], DaemonExit] = {}
        for address in dict.fromkeys(
            client.address for client in self._cluster.clients if _is_closed(client)
        ):
            if await _is_refused(address):
                daemon = Daemon.RESOURCE_MANAGER if address in rm_addresses else Daemon.NODE_MANAGER
                exits.setdefault((daemon, address.host), DaemonExit(daemon, str(address)))
        return list(exits.values())

    async def _wait_for_release(self) -> tuple[ResourceUsage | None, ResourceUsage | None]:
        """Return the usage of the application and of its queue, once both are zero or the timeout expires."""
        deadline = monotonic() + self._timeout
        while True:
            report = self._cluster.last_report
            application_usage = ResourceUsage(**usage) if (usage := read_usage(report)) else None
            if get_application_state(report) not in TERMINAL_APPLICATION_STATES:
                return application_usage, None
            queue_usage = await self._fetch_queue_increase()
            if not (application_usage or queue_usage):
                return application_usage, queue_usage
            if monotonic() > deadline:
                is_unknown = application_usage or await self._has_other_application_run(report)
                return application_usage, None if is_unknown else queue_usage
            await asyncio.sleep(_POLL_INTERVAL)
            await self._cluster.fetch_report()

    async def _fetch_queue_increase(self) -> ResourceUsage | None:
        """Return the queue's usage minus the baseline, or None if either is unknown."""
        baseline = self._queue_baseline
        if baseline is None or (usage := await self._fetch_queue_usage(baseline.name)) is None:
            return None
        if not usage:  # the baseline may include an application that had just ended
            return usage
        return ResourceUsage(
            *(now - before for now, before in zip(astuple(usage), astuple(baseline.usage), strict=True))
        )

    async def _fetch_queue_usage(self, queue: str) -> ResourceUsage | None:
        """Return the usage of `queue`, or None before Hadoop 2.8 or if it has another active application."""
        request = {"queueName": queue, "includeApplications": True}
        info = (await self._cluster.call_rm("getQueueInfo", request)).answer.response.get("queueInfo", {})
        if "queueStatistics" not in info or any(
            map(self._is_other_application, info.get("applications", ()))
        ):
            return None
        statistics = info["queueStatistics"]
        return ResourceUsage(
            *(
                statistics.get(f"allocated{name}", 0) + statistics.get(f"reserved{name}", 0)
                for name in ("Containers", "MemoryMB", "VCores")
            )
        )

    async def _has_other_application_run(self, report: Fields) -> bool:
        """Return True if another application of the queue in `report` was active since that one started."""
        reply = await self._cluster.call_rm(Method.GET_APPLICATIONS, {})
        return any(
            self._is_other_application(other)
            and other.get("queue") == report.get("queue")
            and not 0 < other.get("finishTime", 0) < report.get("startTime", 0)
            for other in reply.answer.response.get("applications", ())
        )

    def _is_other_application(self, report: Fields) -> bool:
        return report.get("applicationId") != self._cluster.application


def _is_closed(client: RpcClient) -> bool:
    return client.connection is not None and client.connection.close_error is not None


async def _is_refused(address: Address) -> bool:
    """Return True if `address` refuses a TCP connection. A daemon may close its port and never exit."""
    try:
        async with asyncio.timeout(_CONNECT_TIMEOUT):
            _, writer = await asyncio.open_connection(*address, all_errors=True)
    except ExceptionGroup as errors:
        return errors.subgroup(ConnectionRefusedError) is not None
    except OSError:
        return False
    writer.close()
    return False
