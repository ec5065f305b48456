"""Executes one run of a cluster plan on a ResourceManager that has no node and no running application."""

import asyncio
import gc
import heapq
import ipaddress
import logging
import math
from collections import Counter, deque
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import chain, filterfalse
from time import monotonic
from typing import Any, NamedTuple

from yarnsniff.analyze.formatting import format_count
from yarnsniff.dissect.summary import describe_failure
from yarnsniff.replay.cluster.allowlist import EFFECTS_BY_METHOD, CallEffect
from yarnsniff.replay.cluster.application_driver import ApplicationDriver, RunContext
from yarnsniff.replay.cluster.client_driver import ClientDriver
from yarnsniff.replay.cluster.lab_configuration import list_labels
from yarnsniff.replay.cluster.locations import assign_loopback_hosts
from yarnsniff.replay.cluster.model import ClientCall, NodeChange, find_application_id, get_cluster_methods
from yarnsniff.replay.cluster.node_driver import NodeContext, NodeDriver
from yarnsniff.replay.cluster.node_server import AmLaunch
from yarnsniff.replay.cluster.outcome import LATE_THRESHOLD, ClusterOutcome, NodeOutcome, iter_attempt_results
from yarnsniff.replay.cluster.planning import ClusterPlan
from yarnsniff.replay.cluster.target import ClusterTarget
from yarnsniff.replay.cluster.target_checks import check_target, fetch_node_states
from yarnsniff.replay.errors import ReplayError, TargetUnreachableError
from yarnsniff.replay.execution.node_manager_driver import UnsendableCallError
from yarnsniff.replay.planning.outcome import CallOutcome
from yarnsniff.replay.session.bodies import find_container_ids
from yarnsniff.replay.session.model import Answer
from yarnsniff.replay.spool import SpooledList
from yarnsniff.replay.target import Address
from yarnsniff.text import escape_unprintable
from yarnsniff.yarn import ids
from yarnsniff.yarn.protocols import Method
from yarnsniff.yarn.records import TERMINAL_APPLICATION_STATES

_POLL_INTERVAL = 0.02
_REPORT_INTERVAL = 0.25
_MIN_HEARTBEAT_INTERVAL = 0.1  # seconds, to which a speed above 1 can shorten the recorded interval
_MAX_HEARTBEAT_RATE = 1000  # per second, likewise
_GC_THRESHOLD = 5000  # new objects; the pause is proportional to it
_SETTLE_HEARTBEAT_COUNT = 2
_MAX_SETTLE_TIME = 5.0  # seconds for an application or a node to reach its recorded state, unless it is LOST
_MIN_SCHEDULING_TIME = 1.0  # seconds
_ASSIGNED_DIAGNOSTICS = "waiting for AM container to be launched"
_LAUNCH_FAILURE_TEXTS = ("Error launching appattempt", _ASSIGNED_DIAGNOSTICS)


class _Event(NamedTuple):
    """A client call with its index in the plan, or a change of a node."""

    at: float
    call: ClientCall | None = None
    call_index: int = 0
    application_id: str | None = None  # that the call names
    node: NodeDriver | None = None
    change: NodeChange | None = None

    @property
    def is_submission(self) -> bool:
        return self.call is not None and self.call.step.method == Method.SUBMIT_APPLICATION

    @property
    def is_barrier(self) -> bool:
        """True unless it is a query or a node's first registration."""
        if self.call:
            return EFFECTS_BY_METHOD[self.call.step.method] is not CallEffect.NONE
        assert self.node
        return self.node.node.is_registered_at_start or self.change is not self.node.node.changes[0]


async def run_cluster(plan: ClusterPlan, target: ClusterTarget) -> ClusterOutcome:
    """Replay `plan` on `target`. Its applications and nodes are removed even if the task is cancelled.

    Raises ReplayError if the target is secured, is in use, or cannot reach the simulated nodes.
    """
    run = _ClusterRun(plan, target)
    try:
        outcome = await run.execute()
    except BaseException:
        warnings = await _clean_up(run)
        for warning in () if target.is_disposable else warnings:
            logging.getLogger(__name__).warning("Warning: %s", escape_unprintable(warning))
        raise
    warnings = await _clean_up(run)
    has_damaged_target = bool(warnings) or not outcome.is_rm_responsive
    return replace(
        outcome,
        cleanup_warnings=() if target.is_disposable else warnings,
        has_damaged_target=has_damaged_target,
    )


async def _clean_up(run: _ClusterRun) -> tuple[str, ...]:
    """Return the warnings of `run.clean_up`. The first cancellation is deferred until it is complete."""
    task = asyncio.ensure_future(run.clean_up())
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await task
        raise


@contextmanager
def _shorten_gc_pauses() -> Iterator[None]:
    """Exempt all existing objects from garbage collection. Traversing 5,000 nodes would take 0.3 s."""
    thresholds = gc.get_threshold()
    gc.freeze()
    gc.set_threshold(_GC_THRESHOLD, 10, 10)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        gc.unfreeze()


def _compute_min_interval(node_count: int) -> float:
    return max(_MIN_HEARTBEAT_INTERVAL, node_count / _MAX_HEARTBEAT_RATE)


def _stagger_heartbeats(nodes: list[NodeDriver], max_interval: float = math.inf) -> None:
    """Start the heartbeats of `nodes`, evenly spread over one interval."""
    for index, node in enumerate(nodes):
        interval = min(node.heartbeat_interval, max_interval)
        node.start_heartbeats(interval * index / len(nodes), interval)


class _ClusterRun:
    """Orders submissions, other client calls and node changes. Each attempt keeps its own schedule.

    An event that changes the cluster waits for the launches and AM calls that preceded it in the recording.
    """

    def __init__(self, plan: ClusterPlan, target: ClusterTarget) -> None:
        self._plan, self._target, self._options = plan, target, plan.options
        self._clients = ClientDriver(target, plan.session)
        self._nodes: list[NodeDriver] = []
        self._applications: dict[str, ApplicationDriver] = {}  # by recorded id
        self._submitted: dict[str, ApplicationDriver] = {}  # by live id
        self._results = SpooledList.from_default(CallOutcome(), len(plan.calls))
        self._queried_ids: set[str] = set()
        self._node_states: dict[Address, str] = {}
        # The recorded times of the events that AM calls must follow, by application id or None for all.
        self._pending_times: dict[str | None, deque[float]] = {}
        self._task_group, self._exit_stack = asyncio.TaskGroup(), ExitStack()
        self._is_started = self._is_ending = False

    async def execute(self) -> ClusterOutcome:
        rm_start_time, local_host = await check_target(self._target, self._clients)
        self._node_context = NodeContext(
            lambda: self._target.create_client(self._target.tracker_addresses, "yarn"),
            rm_start_time,
            self._on_launch,
        )
        live_hosts = await self._start_nodes(local_host)
        nodes = {node.address: node for node in self._nodes}
        context = RunContext(
            self._target,
            self._options,
            self._clients,
            nodes,
            live_hosts,
            self._start_task,
            self._wait_for_events,
            self._queried_ids,
        )
        self._applications = {
            each.application.id: ApplicationDriver(each, context) for each in self._plan.applications
        }
        try:
            async with self._task_group:
                await self._set_up()
                start_time = monotonic()
                await self._send_events(start_time)
                await self._wait_for_attempts()
        except* ReplayError as errors:
            raise errors.exceptions[0] from None
        end_time, clock = monotonic(), self._node_context.clock
        self._due_count, self._late_count = clock.due_count, clock.late_count  # later heartbeats do not count
        return self._build_outcome(start_time, end_time, await self._observe_final_states())

    def _start_task(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        return self._task_group.create_task(coroutine)

    async def _start_nodes(self, local_host: str) -> dict[str, str]:
        """Open each node's port, and return the address of each recorded host, if they are distinct."""
        recorded_nodes, local_ip = self._plan.session.nodes, ipaddress.ip_address(local_host)
        live_hosts = assign_loopback_hosts(recorded_nodes) if local_ip.is_loopback else {}
        min_interval = _compute_min_interval(len(recorded_nodes))
        for recorded in recorded_nodes:
            interval = recorded.heartbeat_interval
            interval = max(interval / self._options.speed, min(interval, min_interval))
            self._nodes.append(node := NodeDriver(recorded, interval, self._node_context))
            await node.listen(live_hosts.get(recorded.host, local_host))
            self._clients.ids.nodes |= dict.fromkeys((recorded.id, recorded.host), node.node_id)
        if live_hosts and not self._target.is_disposable:  # only a lab target has the recorded racks
            live_hosts |= {node.rack: "/default-rack" for node in recorded_nodes if node.rack}
        return live_hosts

    def _iter_events(self) -> Iterator[_Event]:
        changes = [
            _Event(each.at, node=node, change=each) for node in self._nodes for each in node.node.changes
        ]
        calls = (
            _Event(call.step.at, call, index, find_application_id(call))
            for index, call in enumerate(self._plan.calls)
        )
        return heapq.merge(sorted(changes, key=lambda event: event.at), calls, key=lambda event: event.at)

    def _is_first_submission(self, event: _Event) -> bool:
        application = self._applications.get(event.application_id or "")
        return application is not None and event.call == application.plan.application.submission

    def _is_assumed_submission(self, event: _Event) -> bool:
        return (
            self._is_first_submission(event)
            and self._applications[event.application_id or ""].plan.application.is_assumed
        )

    async def _set_up(self) -> None:
        """Create the labels, nodes and applications that preceded the recording."""
        await self._set_up_labels()
        assumed_submissions = []
        for event in self._iter_events():
            if self._is_assumed_submission(event):
                assumed_submissions.append(event)
            elif event.is_barrier and not event.is_submission:
                self._pending_times.setdefault(event.application_id, deque()).append(event.at)
            if event.call:
                request_type = get_cluster_methods()[event.call.step.method].request_type
                self._queried_ids.update(find_container_ids(request_type, event.call.step.request))
        early_nodes = [node for node in self._nodes if node.node.is_registered_at_start]
        for node in early_nodes:  # before any heartbeat, since each would delay every later registration
            await node.register()
        self._exit_stack.enter_context(_shorten_gc_pauses())
        if assumed_submissions:  # by default, the scheduler assigns one container for each heartbeat
            _stagger_heartbeats(early_nodes, _compute_min_interval(len(self._nodes)))
            await self._restore_applications(assumed_submissions)
        _stagger_heartbeats(early_nodes)
        self._node_context.clock.due_count = self._node_context.clock.late_count = 0
        self._is_started = True

    async def _restore_applications(self, submissions: list[_Event]) -> None:
        """Send `submissions`, and wait for the AMs and containers that ran at the start of the recording."""
        for event in submissions:
            await self._send_call(event, monotonic())
        launch_deadline = 2 * self._get_max_recorded_interval()
        for application in self._submitted.values():
            if any(run.started < launch_deadline for run in application.plan.launches.values()):
                application.is_abandoned = not await self._wait_until(
                    lambda each=application: each.launch_count > 0
                )
        await self._wait_for_applications(math.ulp(0.0))

    def _get_max_recorded_interval(self) -> float:
        return max((node.node.heartbeat_interval for node in self._nodes), default=0.0)

    async def _set_up_labels(self) -> None:
        answers: list[Answer] = []
        if self._target.is_disposable and (labels := list_labels(self._plan.session)):
            request = {"nodeLabels": [{"name": label, "isExclusive": True} for label in labels]}
            answers.append((await self._clients.call("addToClusterNodeLabels", request)).answer)
        if labelled := [(node.node_id, node.node.labels) for node in self._nodes if node.node.labels]:
            answers.append((await self._clients.set_labels(labelled)).answer)
        if failed := next((answer for answer in answers if not answer.ok), None):
            cause = describe_failure(failed.exception, failed.error)
            raise ReplayError(f"the target rejected the recorded node labels: {cause}")

    async def _send_events(self, origin: float) -> None:
        """Send each event at its time. A wait for the target shifts all later ones."""
        registrations: list[asyncio.Task[None]] = []
        for event in filterfalse(self._is_assumed_submission, self._iter_events()):
            if (remaining_time := origin + event.at / self._options.speed - monotonic()) > 0:
                await asyncio.sleep(remaining_time)
            if is_barrier := event.is_barrier:
                wait_start = monotonic()
                while registrations:
                    await registrations.pop()
                await self._wait_for_applications(event.at)
                origin += monotonic() - wait_start
            due_time = origin + event.at / self._options.speed
            if event.node and event.change:
                task = self._start_task(event.node.apply_change(event.change))
                # The first registration verifies the tracker's port. Later ones run concurrently.
                if is_barrier or not self._node_context.has_tracker_responded:
                    await task
                else:
                    registrations.append(task)
            else:
                task = self._start_task(self._send_call(event, due_time))
                if is_barrier or math.isinf(self._options.speed):
                    await task
            if is_barrier and not event.is_submission:
                self._pending_times[event.application_id].popleft()
        await asyncio.sleep(origin + self._plan.session.duration / self._options.speed - monotonic())

    async def _wait_until(self, condition: Callable[..., bool]) -> bool:
        """Return `condition()` once it holds or the timeout expires."""
        deadline = monotonic() + self._options.timeout
        while not condition() and monotonic() < deadline:
            await asyncio.sleep(_POLL_INTERVAL)
        return condition()

    async def _wait_for_applications(self, at: float) -> None:
        """Wait for the applications to reach the recorded time `at`, and abandon those that do not."""
        applications = list(self._submitted.values())
        await self._wait_until(lambda: all(each.has_reached(at) for each in applications))
        for application in applications:
            application.is_abandoned |= not application.has_reached(at)

    async def _wait_for_events(self, application_id: str, at: float) -> None:
        while (at > 0 and not self._is_started) or any(
            times and times[0] < at for times in map(self._pending_times.get, (application_id, None))
        ):
            await asyncio.sleep(_POLL_INTERVAL)

    async def _send_call(self, event: _Event, due_time: float) -> None:
        assert event.call
        call, index = event.call, event.call_index
        application = self._applications.get(event.application_id or "")
        is_first_submission = (
            application and not application.cluster.application and self._is_first_submission(event)
        )
        try:
            if application and is_first_submission:
                await self._assign_id(application)
            reply = await self._clients.send(call)
        except UnsendableCallError as error:
            self._results[index] = CallOutcome(unsent_reason=str(error))
            return
        send_delay = max(reply.send_time - due_time, 0.0)
        self._results[index] = CallOutcome(reply.answer, send_delay=send_delay, send_time=reply.send_time)
        if application and is_first_submission:
            if reply.answer.ok:
                application.on_submitted(reply.send_time)
            application.is_abandoned = not reply.answer.ok
        elif application and call.step.method == Method.KILL_APPLICATION and reply.answer.ok:
            application.on_killed()
        elif application and call.step.method == Method.GET_APPLICATION_REPORT and reply.answer.ok:
            application.on_report(call.step.at, reply.body)

    async def _assign_id(self, application: ApplicationDriver) -> None:
        answer = (await self._clients.call("getNewApplication", {})).answer
        if not answer.ok:
            raise UnsendableCallError("the ResourceManager issued no application id")
        live_id = application.cluster.application = answer.response["application_id"]
        self._clients.ids.live_ids[application.plan.application.id], self._submitted[live_id] = (
            live_id,
            application,
        )

    def _on_launch(self, node: NodeDriver, launch: AmLaunch) -> None:
        application = self._submitted.get(ids.get_application_id(launch.container_id) or "")
        if application and not self._is_ending:
            application.on_launch(node, launch)

    async def _wait_for_attempts(self) -> None:
        """Wait for the recorded launches and attempts, and then for the scheduler to act on their results."""
        applications = self._submitted.values()
        settle_time = _SETTLE_HEARTBEAT_COUNT * max(
            (node.heartbeat_interval for node in self._nodes), default=0
        )
        while True:
            await self._wait_until(
                lambda: self._list_tasks() != [] or all(e.has_launched() for e in applications)
            )
            if not self._list_tasks():
                await asyncio.sleep(settle_time)
                await self._wait_for_assigned_launches()
            if not (tasks := self._list_tasks()):
                break
            await asyncio.wait(tasks)
        self._is_ending = True

    async def _wait_for_assigned_launches(self) -> None:
        """Give the scheduler more time if an AM is not launched, and wait for those that it has assigned."""
        waiting = [each for each in self._submitted.values() if each.is_waiting_for_launch]
        await asyncio.sleep(_MIN_SCHEDULING_TIME if waiting else 0)
        with suppress(ReplayError):
            for application in waiting:
                await application.update_report()
        assigned = [each for each in waiting if _ASSIGNED_DIAGNOSTICS in each.report.get("diagnostics", "")]
        await self._wait_until(lambda: all(each.launch_count for each in assigned))

    def _list_tasks(self) -> list[asyncio.Task[None]]:
        return [task for each in self._submitted.values() for task in each.tasks if not task.done()]

    async def _observe_final_states(self) -> bool:
        """Fetch the states until those that take time match the recording. Return False if the RM is down."""
        is_loss_expected = any(node.node.state == "LOST" for node in self._nodes)
        deadline = monotonic() + (self._options.timeout if is_loss_expected else _MAX_SETTLE_TIME)
        try:
            while True:
                self._node_states = await fetch_node_states(self._clients)
                for application in self._submitted.values():
                    if application.state not in TERMINAL_APPLICATION_STATES:
                        await application.update_report()
                is_settled = all(
                    each.plan.application.state in (None, each.state) for each in self._submitted.values()
                ) and all(
                    node.node.state in (None, self._node_states.get(node.address)) for node in self._nodes
                )
                if is_settled or monotonic() > deadline:
                    break
                await asyncio.sleep(_REPORT_INTERVAL)
        except ReplayError:
            return False
        self._check_reachability()
        return True

    def _check_reachability(self) -> None:
        """Raise TargetUnreachableError if the target tried to launch an AM, and no launch ever arrived."""
        applications = self._submitted.values()
        diagnostics = " ".join(
            each.report.get("diagnostics", "") for each in applications if each.plan.launches
        )
        if not any(each.launch_count for each in applications) and any(
            text in diagnostics for text in _LAUNCH_FAILURE_TEXTS
        ):
            raise TargetUnreachableError(
                f"{self._target.label} cannot reach the simulated nodes at {self._nodes[0].address.host}; "
                "allow its connections to this machine's ephemeral ports, or use a lab target"
            )

    def _build_outcome(self, start_time: float, end_time: float, is_rm_responsive: bool) -> ClusterOutcome:
        applications = {
            key: each.build_outcome(start_time, end_time) for key, each in self._applications.items()
        }
        late_counts = Counter(
            result.send_delay > LATE_THRESHOLD
            for result in chain(self._results, iter_attempt_results(applications))
            if result.answer
        )
        nodes = {
            node.node.id: NodeOutcome(
                self._node_states.get(node.address, "UNREGISTERED" if is_rm_responsive else None),
                tuple(sorted(node.commands)),
                str(node.address),
            )
            for node in self._nodes
        }
        return ClusterOutcome(
            self._target.label,
            applications,
            nodes,
            self._results,
            end_time - start_time,
            is_rm_responsive,
            late_counts.total() + self._due_count,
            late_counts[True] + self._late_count,
        )

    async def clean_up(self) -> tuple[str, ...]:
        """Kill the applications, unregister the nodes and close all sockets. Return the warnings."""
        self._is_ending = True
        try:
            terminations = (each.cluster.terminate_application(False) for each in self._applications.values())
            warnings = list(filter(None, await asyncio.gather(*terminations)))
            if labelled := [(node.node_id, ()) for node in self._nodes if node.node.labels]:
                with suppress(ReplayError):
                    await self._clients.set_labels(labelled)
            await asyncio.gather(*(node.unregister() for node in self._nodes))
        finally:
            self._exit_stack.close()
            self._clients.close()
            for node in self._nodes:
                node.close()
        if count := sum(node.is_registered for node in self._nodes):
            warnings.append(
                f"the target did not unregister {format_count(count, 'simulated node')}; they remain "
                "until they expire or the ResourceManager restarts"
            )
        return tuple(warnings)
