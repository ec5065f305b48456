"""Follows one application on the target, and runs each attempt with the executor of a single session."""

import asyncio
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any

from yarnsniff.replay.cluster.client_driver import ClientDriver
from yarnsniff.replay.cluster.locations import map_plan_locations
from yarnsniff.replay.cluster.model import ACTIVE_STATE, NOT_ACTIVATED_DIAGNOSTICS, ContainerRun
from yarnsniff.replay.cluster.node_driver import NodeDriver
from yarnsniff.replay.cluster.node_server import AmLaunch
from yarnsniff.replay.cluster.outcome import ApplicationOutcome, AttemptOutcome
from yarnsniff.replay.cluster.planning import ApplicationPlan, AttemptPlan
from yarnsniff.replay.cluster.target import FRAMING, ClusterTarget
from yarnsniff.replay.errors import ReplayError
from yarnsniff.replay.execution.am_driver import AmDriver
from yarnsniff.replay.execution.cluster_client import AmCredentials, ClusterClient, get_application_state
from yarnsniff.replay.execution.container_mapping import ContainerMapping
from yarnsniff.replay.execution.preconditions import GRACE_PERIOD
from yarnsniff.replay.execution.runner import PlanExecutor
from yarnsniff.replay.options import Options
from yarnsniff.replay.planning.outcome import CallOutcome
from yarnsniff.replay.planning.planned_calls import PlannedCall
from yarnsniff.replay.session.model import Session
from yarnsniff.replay.session.nodes import get_node_address
from yarnsniff.replay.spool import SpooledDict, SpooledList
from yarnsniff.replay.target import Address
from yarnsniff.yarn import ids
from yarnsniff.yarn.protocols import Fields, Role
from yarnsniff.yarn.records import TERMINAL_APPLICATION_STATES, SchedulerRequestKey

_NO_RUN = ContainerRun("")
_KILL_LEAD_TIME = 0.001  # seconds
_ALLOCATION_POLL_INTERVAL = 0.05


@dataclass
class RunContext:
    """What the applications of one run share."""

    target: ClusterTarget
    options: Options
    clients: ClientDriver
    nodes: Mapping[Address, NodeDriver]
    # The target's host or rack for each recorded one. It is empty if all nodes share one host.
    live_locations: Mapping[str, str]
    start_task: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]
    # Waits until the events that concern an application id, and precede a recorded time, have occurred.
    wait_for_events: Callable[[str, float], Awaitable[None]]
    queried_ids: set[str]  # the recorded containers that a client call names


class _SimulatedContainers(ContainerMapping):
    """Starts each granted container on its simulated node, and ends it after its recorded duration."""

    def __init__(self, attempt: AttemptPlan, live_attempt: str, context: RunContext) -> None:
        super().__init__(attempt.plan, live_attempt)
        self._runs, self._context, self._histories = attempt.runs, context, attempt.plan.container_histories
        self._ask_indexes = {
            recorded_id: index
            for key, recorded_ids in self._unbound_ids.items()
            for recorded_id, index in zip(recorded_ids, attempt.ask_indexes.get(key, ()), strict=False)
        }
        self.container_nodes: dict[str, str] = {}
        self.lost_exit_ids: set[str] = set()  # containers whose exit is neither awaited nor compared

    def add_previous_containers(self, previous: ContainerMapping) -> None:
        """Add the mapping of the `previous` attempt, whose containers the RM may keep."""
        self.live_containers |= previous.live_containers
        self.recorded_ids |= previous.recorded_ids

    def bind(self, container: Fields, key: SchedulerRequestKey) -> None:
        node = self._context.nodes.get(get_node_address(container["nodeId"]))
        if node:
            self._select_by_recorded_node(key, node.node.id)
        super().bind(container, key)
        live_id = container["id"]
        if node is None or (recorded_id := self.recorded_ids.get(live_id)) is None:
            return
        self.container_nodes[recorded_id] = node.node.id
        if recorded_id in self._context.queried_ids:
            self._context.clients.ids.live_ids[recorded_id] = live_id
        recorded_node_id = self._histories[recorded_id].node_id or self._runs.get(recorded_id, _NO_RUN).node
        if node.node.has_disruption and recorded_node_id != node.node.id:
            self.lost_exit_ids.add(recorded_id)  # a race put it on a node that fails
        if run := self._runs.get(recorded_id):
            node.start_container(live_id, container.get("resource", {}), container.get("execution_type"))
            self.live_containers[recorded_id].start_time = monotonic()
            if run.ended is not None and (grant := self._histories[recorded_id].grant):
                delay = (run.ended - grant.position.timestamp) / self._context.options.speed
                asyncio.get_running_loop().call_later(
                    delay, node.end_container, live_id, run.exit_status, run.diagnostics
                )

    def _select_by_recorded_node(self, key: SchedulerRequestKey, node_id: str) -> None:
        """Among the containers of the oldest ask, select one that ran on `node_id`, which may fail."""
        unbound_ids = self._unbound_ids[key]
        for recorded_id in unbound_ids:
            if self._ask_indexes.get(recorded_id) != self._ask_indexes.get(unbound_ids[0]):
                return
            if self._histories[recorded_id].node_id == node_id:
                unbound_ids.remove(recorded_id)
                unbound_ids.appendleft(recorded_id)
                return


async def _wait_for_allocations(am_driver: AmDriver, count: int) -> None:
    """Wait until the scheduler has `count` undelivered containers, for the next event to end."""
    deadline = monotonic() + GRACE_PERIOD
    with suppress(ReplayError):
        while (await am_driver.count_undelivered_containers()).total() < count and monotonic() < deadline:
            await asyncio.sleep(_ALLOCATION_POLL_INTERVAL)


class ApplicationDriver:
    def __init__(self, plan: ApplicationPlan, context: RunContext) -> None:
        self.plan, self._context, application = plan, context, plan.application
        session = Session((), user=application.submission.user)
        self.cluster = ClusterClient(context.target.target, session, context.options, FRAMING)
        if not context.live_locations:  # the attempt's own mapping then merges the hosts
            self.cluster.racks_by_node = dict.fromkeys(context.nodes, "/default-rack")
        self.tasks: list[asyncio.Task[None]] = []
        self.is_abandoned = False  # other events no longer wait for it
        self.report: Fields = {}
        self._submission_time: float | None = None
        self._launch_times: list[float] = []
        self._end_time: float | None = None
        self._activation_wait = 0.0
        self._is_activated: bool | None = None
        self._attempts = SpooledDict[str, AttemptOutcome]()
        self._am_end_times: list[float] = []
        self._am_container_ids: dict[str, str] = {}  # recorded ids, by live id
        self._last_containers: ContainerMapping | None = None
        self._progress = {
            attempt_id: each.plan.session.steps[0].at for attempt_id, each in plan.attempts.items()
        }

    @property
    def launch_count(self) -> int:
        return len(self._launch_times)

    @property
    def is_waiting_for_launch(self) -> bool:
        is_submitted = self._submission_time is not None and self._end_time is None
        return self.plan.application.is_managed and is_submitted and not self.launch_count

    def has_launched(self, at: float = math.inf) -> bool:
        """Return True if the target has launched every AM that the recording had before `at`."""
        return self.is_abandoned or self.launch_count >= sum(
            run.started < at for run in self.plan.launches.values()
        )

    def has_reached(self, at: float) -> bool:
        """Return True if its launches, and its AM calls that were complete before `at`, have occurred."""
        return self.is_abandoned or (
            self.has_launched(at) and all(time >= at for time in self._progress.values())
        )

    def on_submitted(self, send_time: float) -> None:
        self._submission_time = send_time
        if not self.plan.application.is_managed and self.plan.attempts:
            self.tasks.append(self._context.start_task(self._run_unmanaged_attempt(send_time)))

    def on_report(self, at: float, body: bytes) -> None:
        """Note the response `body` of the getApplicationReport call that was recorded at `at`."""
        self._is_activated = NOT_ACTIVATED_DIAGNOSTICS.encode() not in body
        if not self._is_activated:
            self._activation_wait = at - self.plan.application.submission.step.at

    def on_killed(self) -> None:
        self._end_time = self._end_time or monotonic()

    def on_launch(self, node: NodeDriver, launch: AmLaunch) -> None:
        """Run the next recorded attempt. An AM that the recording lacks never registers."""
        launches, index = list(self.plan.launches.items()), self.launch_count
        self._launch_times.append(monotonic())
        if index < len(launches):
            self.tasks.append(
                self._context.start_task(self._run_managed_attempt(*launches[index], node, launch))
            )

    async def _run_unmanaged_attempt(self, send_time: float) -> None:
        attempt_id, timeout = next(iter(self.plan.attempts)), self._context.options.timeout
        report: Fields = {}
        with suppress(ReplayError):
            report = await self.cluster.wait_for_report(lambda report: "am_rm_token" in report, timeout)
        if "am_rm_token" not in report:
            self.is_abandoned = True
            return
        credentials = AmCredentials(report["currentApplicationAttemptId"], report["am_rm_token"])
        await self._run_attempt(attempt_id, credentials, self.plan.application.submission.step.at, send_time)

    async def _run_managed_attempt(
        self, attempt_id: str, run: ContainerRun, node: NodeDriver, launch: AmLaunch
    ) -> None:
        live_attempt, last_time = ids.get_attempt_id(launch.container_id) or "", run.started
        self._context.clients.ids.live_ids |= {attempt_id: live_attempt, run.id: launch.container_id}
        self._am_container_ids[launch.container_id] = run.id or launch.container_id
        if attempt := self.plan.attempts.get(attempt_id):
            await self._run_attempt(
                attempt_id, AmCredentials(live_attempt, launch.token), run.started, monotonic()
            )
            last_time = attempt.plan.session.steps[-1].at
        if run.ended is not None:
            await asyncio.sleep((run.ended - last_time) / self._context.options.speed)
            await self._context.wait_for_events(self.plan.application.id, run.ended)
            node.end_container(launch.container_id, run.exit_status, run.diagnostics)
            self._am_end_times.append(monotonic())

    async def _run_attempt(
        self, attempt_id: str, credentials: AmCredentials, recorded_origin: float, live_origin: float
    ) -> None:
        """Execute the attempt's plan. Its first call follows `live_origin` as it did `recorded_origin`."""
        context, attempt = self._context, self.plan.attempts[attempt_id]
        context.clients.ids.live_ids[attempt_id] = credentials.attempt
        plan = map_plan_locations(attempt.plan, context.live_locations)
        delay = (plan.session.steps[0].at - recorded_origin) / context.options.speed
        await context.wait_for_events(self.plan.application.id, plan.session.steps[0].at)
        await asyncio.sleep(live_origin + delay - monotonic())
        call_times: dict[int, float] = {}
        calls, ask_indexes = plan.planned_calls, attempt.collect_ask_indexes()

        def on_call_completed(index: int, result: CallOutcome) -> None:
            if index in ask_indexes:
                call_times[index] = monotonic() - ((result.answer and result.answer.latency) or 0.0)
            if index == last_index:
                self._progress[attempt_id] = math.inf

        async def on_call_due(call: PlannedCall) -> None:
            at, latency = call.step.at, (call.step.answer and call.step.answer.latency) or 0.0
            if call.role is Role.CLIENT:  # this kill waits for earlier exits, so it precedes the client's own
                at, latency = at - _KILL_LEAD_TIME, 0.0
            if count := undelivered_counts.pop(at, 0):
                await _wait_for_allocations(executor.am_driver, count)
            self._progress[attempt_id] = at + latency
            await context.wait_for_events(self.plan.application.id, at)

        last_index = next(index for index in reversed(range(len(calls))) if not calls[index].skip_reason)
        containers = _SimulatedContainers(replace(attempt, plan=plan), credentials.attempt, context)
        containers.recorded_ids |= self._am_container_ids
        if self._last_containers:
            containers.add_previous_containers(self._last_containers)
        self._last_containers = None if attempt_id == max(self.plan.attempts) else containers
        exits = map(plan.recorded.state.get_exit, plan.undelivered_ids)
        undelivered_counts = Counter(each.position.timestamp for each in exits if each)
        results = SpooledList.from_default(CallOutcome(), len(calls))
        executor = PlanExecutor(plan, self.cluster, credentials, on_call_completed, containers, results)
        containers.lost_exit_ids = executor.am_driver.lost_exit_ids
        try:
            outcome = await executor.execute_plan(on_call_due)
        finally:
            executor.close()
            self.cluster.clients.remove(executor.am_driver.client)  # it refers to the whole attempt
        self._attempts[attempt_id] = AttemptOutcome(
            outcome, call_times, monotonic(), containers.container_nodes
        )

    async def update_report(self) -> None:
        if self._submission_time is not None:
            self.report = await self.cluster.fetch_report()

    @property
    def state(self) -> str | None:
        """The state in `report`, as in `Application.state`."""
        state = get_application_state(self.report) if self.report else None
        return state if state in (None, *TERMINAL_APPLICATION_STATES) else ACTIVE_STATE

    def build_outcome(self, start_time: float, end_time: float) -> ApplicationOutcome:
        """Return the outcome of a run from `start_time` to `end_time`, which are on the monotonic clock."""
        am_wait = None
        if self.plan.application.is_managed and self._submission_time is not None:
            wait_end = self._launch_times[0] if self._launch_times else self._end_time or end_time
            am_wait = max(wait_end - max(self._submission_time, start_time), 0.0)
        diagnostics = self.report.get("diagnostics", "")
        is_activated = self._is_activated
        if is_activated is False and NOT_ACTIVATED_DIAGNOSTICS not in diagnostics:
            is_activated = None  # it was activated after the last call, which a speed above 1 sends early
        return ApplicationOutcome(
            self.cluster.application,
            self.state,
            diagnostics,
            self.launch_count,
            am_wait,
            self._attempts,
            self._activation_wait,
            is_activated,
            (*self._launch_times, *self._am_end_times),
        )
