"""Executes one run of a plan on a target. Any number of runs can share an event loop."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from time import monotonic
from typing import Any

from yarnsniff.replay.comparison.results import is_equivalent_response, summarize_response
from yarnsniff.replay.errors import ReplayError
from yarnsniff.replay.execution.am_driver import AmDriver
from yarnsniff.replay.execution.cluster_client import AmCredentials, ClusterClient
from yarnsniff.replay.execution.container_mapping import ContainerMapping
from yarnsniff.replay.execution.dialects import connect_to_target
from yarnsniff.replay.execution.launch_contexts import LaunchContextSanitizer
from yarnsniff.replay.execution.localizer_driver import LocalizerDriver
from yarnsniff.replay.execution.node_manager_driver import NodeManagerDriver, UnsendableCallError
from yarnsniff.replay.execution.preconditions import GRACE_PERIOD, PreconditionWaiter
from yarnsniff.replay.execution.target_observer import TargetObserver
from yarnsniff.replay.planning.allowlist import filter_fields
from yarnsniff.replay.planning.outcome import CallOutcome, Outcome
from yarnsniff.replay.planning.planned_calls import DUPLICATE_OFFSET, PlannedCall
from yarnsniff.replay.planning.planner import Plan
from yarnsniff.replay.rpc.client import RpcReply
from yarnsniff.replay.session.bodies import CONTAINER_ID_TYPE, rewrite_body
from yarnsniff.replay.session.model import Answer, get_session_methods
from yarnsniff.replay.spool import SpooledList
from yarnsniff.replay.target import Target
from yarnsniff.text import escape_unprintable
from yarnsniff.yarn.decoding.legacy import CURRENT_ERA
from yarnsniff.yarn.protocols import READ_ONLY_NODE_METHODS, Method, Role

CallObserver = Callable[[int, CallOutcome], None]  # receives the index and outcome of each completed call

_KEEPALIVE_INTERVAL = 10.0  # seconds between extra heartbeats in a long gap between calls
_POLL_INTERVAL = 0.05
_MIN_TARGET_DELAY = 0.001  # seconds; a shorter wait for preconditions is the replay's own overhead
_MAX_NO_RESPONSE_COUNT = 3  # consecutive RM calls without a response, after which no more calls are sent


def configure_lab(target: Target, plans: Sequence[Plan]) -> Target:
    """Return `target`. If it is a lab that has not started, it will start with what `plans` need."""
    if target.lab and not target.lab.is_running:
        from yarnsniff.replay.execution.lab_requirements import derive_lab_requirements

        target.lab.requirements = derive_lab_requirements(plans)
    return target


async def run(plan: Plan, target: Target, observer: CallObserver | None = None) -> Outcome:
    """Send the calls of `plan` to `target` under a new application, and return the outcome.

    Raises ReplayError if the run is not possible. The application is ended even if the task is cancelled.
    """
    if not target.lab:
        return await run_on_cluster(plan, target, observer)
    with configure_lab(target, [plan]):
        async with target.lab.open_run() as conf_directory:
            outcome = await run_on_cluster(plan, Target.from_conf(conf_directory), observer)
            target.lab.has_leak |= outcome.observations.has_leak
    return replace(outcome, label=str(target), cleanup_warning=None)  # no application outlives the cluster


async def run_on_cluster(
    plan: Plan, target: Target, observer: CallObserver | None, should_observe: bool = True
) -> Outcome:
    """Run `plan` on a `target` that has addresses. Without `should_observe`, the observations are unknown."""
    dialect, cluster, application = await connect_to_target(target, plan.session, plan.options)
    executor: PlanExecutor | None = None
    try:
        if any(stub.needs_download_stub for stub in plan.stub_containers.values()):
            await cluster.start_download_stub()
        credentials = await dialect.start_am(cluster, application)
        target_observer = TargetObserver(plan, cluster)
        await target_observer.record_baseline()
        executor = PlanExecutor(plan, cluster, credentials, observer)
        outcome = await executor.execute_plan()
        if dialect.verify_am:
            await dialect.verify_am(cluster)
        if should_observe:
            am_driver = executor.am_driver
            has_ended, has_failed_over = (
                am_driver.is_finished or am_driver.is_killed,
                bool(am_driver.failover_indexes),
            )
            observations = await target_observer.observe(outcome, has_ended, has_failed_over)
            outcome = replace(outcome, observations=observations)
    except ReplayError as error:
        if warning := await _clean_up(cluster, executor):
            error.args = (f"{error}; {warning}",)  # callers branch on the error's type
        raise
    except BaseException:
        _log_cleanup_warning(await _clean_up(cluster, executor))
        raise
    return replace(outcome, cleanup_warning=await _clean_up(cluster, executor))


async def _clean_up(cluster: ClusterClient, executor: PlanExecutor | None) -> str | None:
    """End the application and close all connections. Return a warning if it may still be running.

    The first cancellation is deferred until the cleanup is complete. A second one interrupts it.
    """

    async def terminate() -> str | None:
        try:
            is_finished = executor is not None and executor.am_driver.is_finished
            return await cluster.terminate_application(is_finished)
        finally:
            if executor:
                executor.close()

    task = asyncio.ensure_future(terminate())
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        try:
            _log_cleanup_warning(await task)
        except asyncio.CancelledError:
            _log_cleanup_warning(cluster.format_cleanup_warning("the cleanup was interrupted"))
        raise


def _log_cleanup_warning(warning: str | None) -> None:
    """Log the warning of a run that returns no outcome. Unless logging is configured, it goes to stderr."""
    if warning:
        logging.getLogger(__name__).warning("Warning: %s", escape_unprintable(warning))


class PlanExecutor:
    """Schedules the calls of one run, and passes each to the driver of its role."""

    def __init__(
        self,
        plan: Plan,
        cluster: ClusterClient,
        credentials: AmCredentials,
        observer: CallObserver | None,
        containers: ContainerMapping | None = None,
        results: SpooledList[CallOutcome] | None = None,
    ) -> None:
        """`results` has one default outcome for each planned call. Without it, they are kept in memory."""
        self._plan, self._cluster, self._observer = plan, cluster, observer
        self._operations = get_session_methods(plan.session.era)
        self._containers = containers or ContainerMapping(plan, credentials.attempt)
        sanitizer = LaunchContextSanitizer(plan, cluster.download_stub)
        self.am_driver = AmDriver(plan, cluster, credentials, self._containers)
        self._node_driver = NodeManagerDriver(plan, cluster, self._containers, sanitizer, self.am_driver)
        self._localizer_driver = LocalizerDriver(
            plan, cluster, self._containers, sanitizer, self._node_driver
        )
        self._waiter = PreconditionWaiter(plan, self._containers, self.am_driver, self._node_driver)
        self._results = results or [CallOutcome()] * len(plan.planned_calls)
        self._in_flight_calls: dict[asyncio.Task[None], float] = {}  # to the recorded time of the response
        self._start_time = monotonic()
        self._time_origin = self._start_time  # the live time of recorded time 0; target delays advance it
        self._has_poll_timed_out = self._has_diverged = False
        self._no_response_count = self._poll_count = 0

    def close(self) -> None:
        self.am_driver.client.close()
        self._node_driver.close()
        self._localizer_driver.close()

    async def execute_plan(
        self, before_call: Callable[[PlannedCall], Awaitable[None]] | None = None
    ) -> Outcome:
        """Send every call that is not skipped, then wait for the plan's final preconditions.

        `before_call` is awaited before each call is scheduled.
        """
        calls = ((index, call) for index, call in enumerate(self._plan.planned_calls) if not call.skip_reason)
        entry = next(calls, None)
        assert entry
        self._time_origin -= entry[1].step.at / self._plan.options.speed
        try:
            while entry:
                (index, call), entry = entry, next(calls, None)
                if before_call:
                    await before_call(call)
                if self._no_response_count >= _MAX_NO_RESPONSE_COUNT:
                    reason = "the ResourceManager had stopped responding"
                    self._record_outcome(index, CallOutcome(unsent_reason=reason))
                else:
                    await self._schedule_call(index, call, entry[1].step.at if entry else math.inf)
            await self._await_in_flight_calls(math.inf)
            await self._waiter.wait_for_preconditions(self._plan.final_preconditions)
        finally:
            for task in self._in_flight_calls:
                task.cancel()
            await asyncio.gather(*self._in_flight_calls, return_exceptions=True)
        return self._build_outcome()

    async def _schedule_call(self, index: int, call: PlannedCall, next_timestamp: float) -> None:
        """Wait for the time and the preconditions of `call`, then send it.

        It is left in flight if its recorded response came after `next_timestamp`, the time of the next call.
        """
        step, self.am_driver.call_index = call.step, index
        due_time = self._time_origin + step.at / self._plan.options.speed
        await self._await_in_flight_calls(step.at)
        await self._ensure_connected(call)
        ready_time = monotonic()
        await self._sleep_until(due_time, call)
        wake_time = monotonic()
        await self._waiter.wait_before_call(call, index)
        if call.role == Role.RM and self.am_driver.is_finished:
            # Until the RM has stored the end of an unmanaged application, its response depends on a race.
            with suppress(ReplayError):
                await self._cluster.wait_for_completion()
        if call.role == Role.LOCALIZER:
            await self._localizer_driver.wait_for_localizer(call)
        wait_time = monotonic() - wake_time
        # A target delay shifts all later calls, which preserves the recorded gaps. A send delay does not.
        target_delay = max(ready_time - due_time, 0.0) + (wait_time if wait_time > _MIN_TARGET_DELAY else 0.0)
        self._time_origin += target_delay
        coroutine = self._execute_call(index, call, due_time + target_delay, target_delay)
        response_timestamp = step.at + ((step.answer and step.answer.latency) or 0.0)
        if next_timestamp < response_timestamp and not call.synthetic_reason:
            self._in_flight_calls[asyncio.ensure_future(coroutine)] = response_timestamp
            await asyncio.sleep(0)
        else:
            await coroutine

    async def _await_in_flight_calls(self, timestamp: float) -> None:
        """Wait for the calls that had completed by `timestamp`, so that calls overlap only as recorded."""
        for task, response_timestamp in list(self._in_flight_calls.items()):
            if response_timestamp <= timestamp:
                await task
                del self._in_flight_calls[task]

    async def _ensure_connected(self, call: PlannedCall) -> None:
        if call.role == Role.RM:
            await self.am_driver.ensure_connected(call.step)
        elif call.role == Role.NODE:
            await self._node_driver.ensure_connected(call)
        elif call.role == Role.LOCALIZER:
            await self._localizer_driver.ensure_connected(call)

    async def _sleep_until(self, due_time: float, call: PlannedCall) -> None:
        """Sleep until `due_time`, with heartbeats that keep the AM alive.

        None is sent before a duplicate, or before a failed call, where the recorded AM may have expired.
        """
        may_have_expired = call.role == Role.RM and call.step.answer is not None and not call.step.ok
        should_keep_alive = not may_have_expired and call.response_id_offset != DUPLICATE_OFFSET
        while should_keep_alive and self.am_driver.can_send_heartbeat:
            heartbeat_time = self.am_driver.last_call_time + _KEEPALIVE_INTERVAL
            if heartbeat_time > due_time - 1:
                break
            await asyncio.sleep(heartbeat_time - monotonic())
            await self.am_driver.send_heartbeat()
        if (remaining_time := due_time - monotonic()) > 0:
            await asyncio.sleep(remaining_time)

    async def _execute_call(
        self, index: int, call: PlannedCall, due_time: float, target_delay: float
    ) -> None:
        """Send `call` and record its outcome."""
        try:
            reply = await self._dispatch_call(call)
            answer = await self._poll_until_match(call, reply)
        except UnsendableCallError as error:
            self._record_outcome(index, CallOutcome(unsent_reason=str(error), target_delay=target_delay))
            return
        if call.synthetic_reason:
            self._check_synthetic_call(call, answer)
        elif (
            call.is_compared
            and call.step.answer
            and not is_equivalent_response(self._plan, call, call.step.answer, answer)
        ):
            self._has_diverged = True
        if call.role == Role.RM:
            is_response_missing = answer.status == "NO_RESPONSE" and call.step.ok
            self._no_response_count = self._no_response_count + 1 if is_response_missing else 0
        send_delay = max(reply.send_time - due_time, 0.0)
        self._record_outcome(index, CallOutcome(answer, send_delay=send_delay, target_delay=target_delay))

    async def _dispatch_call(self, call: PlannedCall) -> RpcReply:
        """Send `call` through the driver of its role. Every recorded request passes the allow-list here."""
        if call.role == Role.CLIENT:
            # The recorded kill request is never sent. The replay kills its own application instead.
            self.am_driver.is_killed = True
            return await self._cluster.kill_application()
        request = filter_fields(self._operations[call.step.method].request_type.descriptor, call.step.request)
        call = replace(call, step=replace(call.step, request=request))
        if call.role == Role.RM:
            return await self.am_driver.send(call)
        return await (self._node_driver if call.role == Role.NODE else self._localizer_driver).send(call)

    async def _poll_until_match(self, call: PlannedCall, reply: RpcReply) -> Answer:
        """Return the result of `call`. A read-only call is repeated until it matches the recording.

        The target may reach the recorded state later. After one timeout, no call of this run is repeated.
        """
        step, answer = call.step, self._to_recorded_form(call.step.method, reply.answer)
        if not (step.answer and call.is_compared):
            return answer
        expects_no_response = step.answer.status == "NO_RESPONSE"
        is_final_localizer_poll = (
            call.role == Role.LOCALIZER
            and "resources" not in step.request
            and (step.response.get("action") == "DIE" or expects_no_response)
        )
        if not (step.method in READ_ONLY_NODE_METHODS or is_final_localizer_poll):
            return answer
        if self._has_diverged and "failed_requests" in answer.response:
            return answer  # the node does not have the container, and waiting cannot change that
        poll_start_time, timeout = monotonic(), self._plan.options.timeout
        skipped_time = max(step.at - (poll_start_time - self._start_time), 0.0)  # by a speed above 1
        deadline = poll_start_time + (
            timeout if expects_no_response else min(GRACE_PERIOD + skipped_time, timeout)
        )
        while (
            not self._has_poll_timed_out
            and answer.ok
            and not is_equivalent_response(self._plan, call, step.answer, answer)
        ):
            self._has_poll_timed_out = monotonic() >= deadline
            await asyncio.sleep(_POLL_INTERVAL)
            self._poll_count += 1
            answer = self._to_recorded_form(step.method, (await self._dispatch_call(call)).answer)
        if (poll_duration := monotonic() - poll_start_time) > _POLL_INTERVAL:
            self._time_origin += poll_duration
        return answer

    def _to_recorded_form(self, method: str, answer: Answer) -> Answer:
        """Return the live `answer` with recorded container ids and the field names of RPC version 9."""
        rules = {CONTAINER_ID_TYPE: self._to_recorded_id}
        response = rewrite_body(self._operations[method].response_type, answer.response, rules)
        return replace(answer, response=response).normalize(self._plan.session.era, method)

    def _to_recorded_id(self, value: Any) -> Any:
        return self._containers.recorded_ids.get(value, value) if isinstance(value, str) else value

    def _check_synthetic_call(self, call: PlannedCall, answer: Answer) -> None:
        """Raise ReplayError if `call` was rejected, unless it is a stop or follows a divergence or kill."""
        is_rejected = answer.status in ("ERROR", "FATAL") or "failed_requests" in answer.response
        if (
            is_rejected
            and call.step.method != Method.STOP_CONTAINERS
            and not self._has_diverged
            and not self.am_driver.is_killed
        ):
            summary = summarize_response(self._plan, call, answer)
            raise ReplayError(
                f"the target rejected the synthetic {call.step.method} ({call.synthetic_reason}): "
                f"{summary.text}: {summary.detail}"
            )

    def _record_outcome(self, index: int, result: CallOutcome) -> None:
        self._results[index] = result
        if self._observer:
            self._observer(index, result)

    def _build_outcome(self) -> Outcome:
        am_driver, containers = self.am_driver, self._containers
        failover_lines = (self._plan.planned_calls[index].step.line for index in am_driver.failover_indexes)
        failover_notes = (
            f"The target's ResourceManager failed over or restarted{f' at line {line}' if line else ''}; "
            "the replay registered again and continued."
            for line in failover_lines
        )
        allocate_type = get_session_methods(CURRENT_ERA)[Method.ALLOCATE].response_type
        rules = {CONTAINER_ID_TYPE: self._to_recorded_id}
        return Outcome(
            label=str(self._cluster.target),
            application=self._cluster.application,
            results=self._results,
            state=am_driver.state.with_container_ids(containers.recorded_ids),
            assigned_resources=self._localizer_driver.get_assigned_resources(),
            lost_exit_ids=frozenset(am_driver.lost_exit_ids),
            container_id_pairs=tuple(
                (recorded_id, container.id) for recorded_id, container in containers.live_containers.items()
            ),
            node_count=len(self._cluster.racks_by_node),
            extra_call_count=am_driver.extra_call_count
            + self._localizer_driver.extra_call_count
            + self._poll_count,
            duration=monotonic() - self._start_time,
            notes=(*self._cluster.notes, *failover_notes),
            extra_answers=tuple(
                (index, replace(answer, response=rewrite_body(allocate_type, answer.response, rules)))
                for index, answer in am_driver.extra_answers
            ),
        )
