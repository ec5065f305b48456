"""Delays a call until the grants, updates and exits that preceded it in the recording have occurred."""

import asyncio
from collections.abc import Callable, Hashable
from functools import partial
from time import monotonic

from yarnsniff.replay.errors import ReplayError
from yarnsniff.replay.execution.am_driver import AmDriver
from yarnsniff.replay.execution.container_mapping import ContainerMapping
from yarnsniff.replay.execution.node_manager_driver import NodeManagerDriver
from yarnsniff.replay.planning.planned_calls import DUPLICATE_OFFSET, PlannedCall, Preconditions
from yarnsniff.replay.planning.planner import Plan
from yarnsniff.replay.planning.stub_containers import CONTAINER_STARTUP_TIME
from yarnsniff.replay.planning.synthetic_calls import MIN_SYNTHETIC_PRIORITY
from yarnsniff.yarn.attempts import RequestState
from yarnsniff.yarn.containers import ContainerHistory
from yarnsniff.yarn.exit_status import ContainerExitStatus
from yarnsniff.yarn.records import SchedulerRequestKey

_ALLOCATION_POLL_INTERVAL = 0.05
GRACE_PERIOD = 3.0  # seconds for an event that occurs within one or two node heartbeats, if at all


class PreconditionWaiter:
    """Polls the RM with extra heartbeats until preconditions hold. Every wait has a timeout."""

    def __init__(
        self, plan: Plan, containers: ContainerMapping, am_driver: AmDriver, node_driver: NodeManagerDriver
    ) -> None:
        self._plan, self._containers = plan, containers
        self._am_driver, self._node_driver, self._state = am_driver, node_driver, am_driver.state
        self._timed_out_keys: set[Hashable] = set()
        self._localized_ids: set[str] = set()  # recorded ids whose downloads were awaited

    async def wait_before_call(self, call: PlannedCall, index: int) -> None:
        """Wait for the containers and the preconditions of `call`, which is at `index` in the plan."""
        if call.response_id_offset == DUPLICATE_OFFSET:
            return  # an extra heartbeat would change which call this one duplicates
        for recorded_id in call.containers:
            if grant := self._plan.recorded.state.get_grant(recorded_id):
                is_bound = partial(self._containers.live_containers.__contains__, recorded_id)
                await self._wait_for_grant(grant.key, is_bound)
                history = self._plan.container_histories.get(recorded_id)
                if history and self._is_launched_by(history, index):
                    await self._wait_for_downloads(history)
                if history and any(position.index == index for position in history.operations):
                    await self._wait_for_startup(recorded_id, call)
        if call.preconditions:
            await self.wait_for_preconditions(call.preconditions)
        if call.synthetic_reason:
            self._check_synthetic_grants(call.preconditions)

    async def wait_for_preconditions(self, preconditions: Preconditions) -> None:
        for key, count in preconditions.grant_counts.items():
            await self._wait_for_grant(key, partial(self._has_grants, key, count))
        for recorded_id, count in preconditions.update_counts.items():
            await self._wait_for_updates(recorded_id, count)
        for recorded_id in preconditions.exits:
            await self._wait_for_exit(recorded_id)
        for key in preconditions.starved_keys:
            await self._wait_for_starved_request(key)
        for key, count in preconditions.allocation_counts.items():  # last, because heartbeats deliver them
            await self._wait_for_allocation(key, count)

    def _get_request_state(self, key: SchedulerRequestKey) -> RequestState:
        return self._state.get_attempt().get_request_state(key)

    def _has_grants(self, key: SchedulerRequestKey, count: int) -> bool:
        return self._get_request_state(key).granted_count >= count

    async def _wait_until(self, wait_key: Hashable, condition: Callable[[], bool], timeout: float) -> None:
        """Wait for `condition`, unless an earlier wait with `wait_key` timed out."""
        if wait_key in self._timed_out_keys or condition():
            return
        if not await self._am_driver.wait_until(condition, self._limit_timeout(timeout)):
            self._timed_out_keys.add(wait_key)

    def _limit_timeout(self, timeout: float) -> float:
        """Return `timeout`, or at most GRACE_PERIOD after an earlier timeout has decided the verdict."""
        return min(timeout, GRACE_PERIOD) if self._timed_out_keys else timeout

    async def _wait_for_grant(self, key: SchedulerRequestKey, is_granted: Callable[[], bool]) -> None:
        """Wait until `is_granted`, or until the ask of `key` has been rejected or satisfied."""
        await self._wait_until(
            key,
            lambda: is_granted() or not self._get_request_state(key).owed_count,
            self._plan.options.timeout,
        )

    async def _wait_for_allocation(self, key: SchedulerRequestKey, count: int) -> None:
        """Wait until the scheduler has allocated `count` containers for `key`, without receiving them.

        If the RM cannot list its containers, they are received instead, so that the next ask withdraws none.
        """
        state = self._get_request_state(key)
        missing_count = min(count - state.granted_count, state.owed_count)
        if missing_count <= 0 or key in self._timed_out_keys or not self._am_driver.can_send_heartbeat:
            return
        deadline = monotonic() + self._limit_timeout(self._plan.options.timeout)
        try:
            while (await self._am_driver.count_undelivered_containers())[key.priority] < missing_count:
                if monotonic() > deadline:
                    self._timed_out_keys.add(key)
                    return
                await asyncio.sleep(_ALLOCATION_POLL_INTERVAL)
        except ReplayError:
            await self._wait_for_grant(key, partial(self._has_grants, key, count))

    def _is_launched_by(self, history: ContainerHistory, index: int) -> bool:
        """Return True if the recorded container was past its localization by the call at `index`."""
        if history.start_requested is None:
            return False
        age = self._plan.planned_calls[index].step.at - history.start_requested.timestamp
        has_exited = (
            history.has_exited_unprompted
            and history.exit is not None
            and history.exit.position.index <= index
        )
        return (
            has_exited
            or age >= CONTAINER_STARTUP_TIME
            or any(each.index == index for each in history.operations)
        )

    async def _wait_for_downloads(self, history: ContainerHistory) -> None:
        """Wait once for the downloads of a started container whose localizer is not replayed."""
        container = self._containers.live_containers.get(history.id)
        if (
            container
            and container.start_time is not None
            and not history.localization.heartbeats
            and history.id not in self._localized_ids
        ):
            self._localized_ids.add(history.id)
            await self._node_driver.wait_for_downloads(history.id)

    async def _wait_for_updates(self, recorded_id: str, count: int) -> None:
        if container := self._containers.live_containers.get(recorded_id):
            await self._wait_until(
                ("update", recorded_id),
                lambda: len(self._state.get_updates(container.id)) >= count,
                min(self._plan.options.timeout, 3 * GRACE_PERIOD),
            )

    async def _wait_for_exit(self, recorded_id: str) -> None:
        """Wait for the RM to report the container's exit, if it was started or released, or should expire."""
        container = self._containers.live_containers.get(recorded_id)
        history = self._plan.container_histories[recorded_id]
        has_exited_before_start = history.exit is not None and (
            history.start_requested is None or history.start_requested > history.exit.position
        )
        if container is None or not (
            container.start_time is not None
            or self._am_driver.is_released(container.id)
            or has_exited_before_start
        ):
            return
        timeout, stub = self._plan.options.timeout, self._plan.stub_containers[recorded_id]
        if history.has_exited_unprompted:
            await self._wait_for_downloads(history)
            timeout += stub.total_seconds
        elif self._node_driver.is_unresponsive(container.node) or not (
            history.has_exited_unprompted or has_exited_before_start or history.interrupted is not None
        ):
            timeout = min(timeout, 2 * GRACE_PERIOD)  # no call of the replay causes this exit
        await self._wait_until(
            recorded_id,
            lambda: (
                self._state.get_exit(container.id) is not None or recorded_id in self._am_driver.lost_exit_ids
            ),
            timeout,
        )
        live_exit = self._state.get_exit(container.id)
        if live_exit and live_exit.status == ContainerExitStatus.INVALID and stub.needs_download_stub:
            self._node_driver.check_stub_reachable(container.node, live_exit.diagnostics)

    async def _wait_for_starved_request(self, key: SchedulerRequestKey) -> None:
        """Leave the ask of `key` outstanding as long as in the recording, at any replay speed."""
        request_state = self._get_request_state(key)
        recorded_wait_time = self._plan.recorded.state.get_attempt().get_request_state(key).wait_time
        request_time = request_state.position.timestamp
        deadline = request_time + min(recorded_wait_time, self._plan.options.timeout)
        if request_state.owed_count and request_time + request_state.wait_time < deadline:
            await self._am_driver.wait_until(lambda: not request_state.owed_count, deadline - monotonic())

    async def _wait_for_startup(self, recorded_id: str, call: PlannedCall) -> None:
        """Give the container time to start before `call` updates or signals it, at any replay speed."""
        container = self._containers.live_containers.get(recorded_id)
        start_position = self._plan.container_histories[recorded_id].start_requested
        if container and container.start_time is not None and start_position is not None:
            start_call = self._plan.planned_calls[start_position.index]
            min_age = CONTAINER_STARTUP_TIME
            if not (start_call.synthetic_reason or self._plan.stub_containers[recorded_id].resources.served):
                min_age = min(call.step.at - start_call.step.at, min_age)
            await asyncio.sleep(container.start_time + min_age - monotonic())

    def _check_synthetic_grants(self, preconditions: Preconditions) -> None:
        """Raise ReplayError if a responsive RM did not grant the containers of the synthetic asks."""
        for key, count in preconditions.grant_counts.items():
            if (
                key.priority >= MIN_SYNTHETIC_PRIORITY
                and key in self._timed_out_keys
                and self._am_driver.can_send_heartbeat
            ):
                options, granted_count = self._plan.options, self._get_request_state(key).granted_count
                raise ReplayError(
                    f"within {options.timeout:g} s the target granted {granted_count} of the {count} stub "
                    f"containers that the replay requires; check the free capacity of queue {options.queue}"
                )
