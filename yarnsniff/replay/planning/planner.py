"""Builds the plan of a session. A plan is independent of the target, and can be run any number of times."""

import itertools
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from yarnsniff.replay.errors import ReplayError
from yarnsniff.replay.options import Options
from yarnsniff.replay.planning.dependencies import UnreplayedDependency, find_unreplayed_dependencies
from yarnsniff.replay.planning.dialect_support import get_dialect_support
from yarnsniff.replay.planning.history import build_history
from yarnsniff.replay.planning.observations import build_recorded_observations
from yarnsniff.replay.planning.outcome import CallOutcome, Outcome
from yarnsniff.replay.planning.planned_calls import PlannedCall, Preconditions, assign_response_id_offsets
from yarnsniff.replay.planning.preconditions import PreconditionBuilder
from yarnsniff.replay.planning.simulations import Simulation, iter_simulations
from yarnsniff.replay.planning.stub_containers import (
    CONTAINER_STARTUP_TIME,
    StubContainer,
    plan_stub_containers,
    plan_unstarted_containers,
)
from yarnsniff.replay.planning.synthetic_calls import LOCALIZER_GRACE_PERIOD, add_synthetic_calls
from yarnsniff.replay.planning.undelivered_containers import find_undelivered_containers
from yarnsniff.replay.session.bodies import LAUNCH_CONTEXT_TYPE, find_messages
from yarnsniff.replay.session.model import Session, get_session_methods
from yarnsniff.replay.session.proxy_calls import remove_forwarded_calls
from yarnsniff.schema import MASK
from yarnsniff.yarn import ids
from yarnsniff.yarn.containers import ContainerHistory
from yarnsniff.yarn.decoding.applications import has_am_command
from yarnsniff.yarn.decoding.legacy import ATTEMPT_FIELD
from yarnsniff.yarn.protocols import ExceptionName, Method, Role

SKIP_FAILOVER = "the ResourceManager failed over or restarted here, which a replay cannot cause"
SKIP_AM_CONTAINER = "the AM's own container, which is not part of a replay"
SKIP_HEARTBEAT_AFTER_FINISH = (
    "a managed AM may send heartbeats after it finishes, and an unmanaged one may not"
)
SKIP_LEGACY_NODE_CALL = (
    "before RPC version 9, calls to NodeManagers and their localizer ports are not replayed"
)
SKIP_KILL_AFTER_FINISH = "the application had finished"


@dataclass(frozen=True)
class Plan:
    """The calls that replay a session, and the recorded outcome with which a run is compared."""

    session: Session
    options: Options
    planned_calls: Sequence[PlannedCall]
    container_histories: dict[str, ContainerHistory]  # of the session's own containers, by id
    stub_containers: dict[str, StubContainer]  # by container id
    final_preconditions: Preconditions  # awaited before the run ends
    recorded: Outcome
    simulations: tuple[Simulation, ...] = ()
    unreplayed_dependencies: tuple[UnreplayedDependency, ...] = ()
    undelivered_ids: tuple[str, ...] = ()  # the containers that the RM ended before the AM received them

    def is_granted(self, container: str) -> bool:
        """Return True if a recorded or synthetic response grants the id `container`."""
        return container in self.container_histories and self.container_histories[container].grant is not None


def get_line_number(plan: Plan, index: int) -> int:
    """Return the session-file line of planned call `index`, or 0 if no call has a line.

    A synthetic call takes the line of the next recorded call, or else of the previous one.
    """
    nearest_indexes = itertools.chain(range(index, len(plan.planned_calls)), range(index, -1, -1))
    return next(filter(None, (plan.planned_calls[nearest].step.line for nearest in nearest_indexes)), 0)


def make_plan(
    session: Session, options: Options | None = None, *, inherited_ids: Container[str] = ()
) -> Plan:
    """Plan the replay of `session`. Raise ReplayError if it cannot be replayed with `options`.

    `inherited_ids` are the containers that the replay of an earlier attempt provides.
    """
    options = options or Options()
    supports_node_calls = get_dialect_support(session).supports_node_calls
    session = remove_forwarded_calls(session)
    calls = [PlannedCall.from_step(step, session.era) for step in session.steps]
    session = replace(session, attempt=session.attempt or _infer_attempt_id(calls))
    assign_response_id_offsets(calls)
    _skip_failovers(calls)
    if not supports_node_calls:
        _skip_node_calls(calls, options)
    calls = _select_calls(session, calls, options)
    if options.real_commands:
        _reject_masked_commands(session, calls)
    calls = add_synthetic_calls(session, calls, options.real_commands, supports_node_calls, inherited_ids)
    histories, state = build_history(session, calls)
    if supports_node_calls:
        stubs = plan_stub_containers(histories, calls, options)
    else:
        stubs = plan_unstarted_containers(histories)
    _mark_status_only_calls(calls, histories)
    final_preconditions = PreconditionBuilder(histories, stubs, state).assign_preconditions(calls)
    results = tuple(CallOutcome(None if call.skip_reason else call.step.answer) for call in calls)
    observations = build_recorded_observations(session.observations, state)
    recorded = Outcome("recorded", session.application, results, state, observations=observations)
    simulations = tuple(
        simulation
        for container_id, stub in stubs.items()
        for simulation in iter_simulations(histories[container_id], stub, options.real_commands)
    )
    failover_indexes = {index for index, call in enumerate(calls) if call.skip_reason == SKIP_FAILOVER}
    undelivered_ids = tuple(
        each for each in find_undelivered_containers(session, calls, histories) if each not in inherited_ids
    )
    dependencies = find_unreplayed_dependencies(
        session, calls, failover_indexes, undelivered_ids, state, stubs, options
    )
    return Plan(
        session,
        options,
        tuple(calls),
        histories,
        stubs,
        final_preconditions,
        recorded,
        simulations,
        dependencies,
        undelivered_ids,
    )


def _infer_attempt_id(calls: list[PlannedCall]) -> str | None:
    """Return the attempt id that a request or a container id implies, for a header without `attempt`."""
    for call in calls:
        attempt_id = call.step.request.get(ATTEMPT_FIELD)
        if isinstance(attempt_id, str) and call.step.may_have_succeeded:
            return attempt_id
    granted_ids = (
        container.get("id")
        for call in calls
        for container in call.step.response.get("allocated_containers", ())
    )
    for container_id in itertools.chain(granted_ids, *(call.containers for call in calls)):
        if isinstance(container_id, str):
            return ids.format_attempt_id(ids.parse_container_id(container_id)["app_attempt_id"])
    return None


def _skip_failovers(calls: list[PlannedCall]) -> None:
    """Skip the calls of each ResourceManager failover or restart.

    These are the calls without a response, the "not registered" error on a new connection, and the second
    registration.
    """
    last_accepted: PlannedCall | None = None
    interrupted_calls: list[PlannedCall] = []
    is_reregistering = False
    for call in (call for call in calls if call.role == Role.RM):
        step, answer = call.step, call.step.answer
        has_reconnected = last_accepted and (
            step.connection is None or step.connection != last_accepted.step.connection
        )
        if (answer and answer.has_exception(ExceptionName.AM_NOT_REGISTERED) and has_reconnected) or (
            is_reregistering and step.method == Method.REGISTER_AM
        ):
            is_reregistering = not step.ok
            for failover_call in (*interrupted_calls, call):
                failover_call.skip_reason = SKIP_FAILOVER
            interrupted_calls = []
        if step.ok:
            last_accepted, interrupted_calls = call, []
        elif answer is None or answer.status != "ERROR" or answer.has_exception(ExceptionName.STANDBY):
            interrupted_calls.append(call)


def _skip_node_calls(calls: list[PlannedCall], options: Options) -> None:
    """Skip the calls to NodeManagers and localizer ports. Raise ReplayError if no other call is selected."""
    if options.only == "localizer" or not any(call.role == Role.RM for call in calls):
        raise ReplayError(f"nothing is left to send: {SKIP_LEGACY_NODE_CALL}")
    for call in calls:
        if call.role in (Role.NODE, Role.LOCALIZER):
            call.skip_reason = SKIP_LEGACY_NODE_CALL


def _select_calls(session: Session, calls: list[PlannedCall], options: Options) -> list[PlannedCall]:
    """Return the calls that `options.only` selects, and skip those that an unmanaged AM cannot send."""
    if options.only == "localizer":
        histories, _ = build_history(session, calls)
        calls = [call for index, call in enumerate(calls) if _is_needed_by_localizer(call, index, histories)]
    else:
        calls = [call for call in calls if options.only is None or call.role != Role.LOCALIZER]
        if any(call.role == Role.RM for call in calls):
            am_container_ids = _find_am_containers(session, calls)
            for call in calls:
                if call.role != Role.RM and call.containers and am_container_ids.issuperset(call.containers):
                    call.skip_reason = call.skip_reason or SKIP_AM_CONTAINER
    _skip_after_finish(calls)
    if not any(call.role != Role.CLIENT and not call.skip_reason for call in calls):
        kind = {"am": "calls of an AM", "localizer": "localizer heartbeats", None: "calls"}[options.only]
        raise ReplayError(f"the session has no {kind} to replay")
    return calls


def _skip_after_finish(calls: list[PlannedCall]) -> None:
    """Skip the kill, and a managed AM's accepted heartbeats, after the first successful finish."""
    finish_index = next(
        (index for index, call in enumerate(calls) if call.step.method == Method.FINISH_AM and call.step.ok),
        None,
    )
    if finish_index is None:
        return
    is_managed = calls[finish_index].step.response.get("isUnregistered") is False
    for call in calls[finish_index:]:
        step = call.step
        if step.method == Method.KILL_APPLICATION:
            call.skip_reason = SKIP_KILL_AFTER_FINISH
        elif is_managed and step.method == Method.ALLOCATE and step.ok and not has_am_command(step.response):
            call.skip_reason = SKIP_HEARTBEAT_AFTER_FINISH


def _is_needed_by_localizer(call: PlannedCall, index: int, histories: dict[str, ContainerHistory]) -> bool:
    """Return True for a localizer heartbeat, or a start or stop of a container that has a later heartbeat."""
    if call.step.method not in (Method.START_CONTAINERS, Method.STOP_CONTAINERS):
        return call.role == Role.LOCALIZER
    return any(
        index < heartbeat.index
        for history in filter(None, map(histories.get, call.containers))
        for heartbeat in history.localization.heartbeats
    )


def _find_am_containers(session: Session, calls: list[PlannedCall]) -> set[str]:
    """Return the ids of the AM's own containers, whose start and stop a capture on its node includes."""
    histories, _ = build_history(session, calls)
    first_rm_index = next(index for index, call in enumerate(calls) if call.role == Role.RM)
    has_registration = calls[first_rm_index].step.method == Method.REGISTER_AM

    def is_am_container(history: ContainerHistory) -> bool:
        is_only_stopped = history.exit is None and set(history.methods) <= {Method.STOP_CONTAINERS}
        precedes_registration = has_registration and history.first_seen.index < first_rm_index
        return history.is_am or (
            history.id.endswith("_000001") and (is_only_stopped or precedes_registration)
        )

    return {
        history.id for history in histories.values() if history.grant is None and is_am_container(history)
    }


def _reject_masked_commands(session: Session, calls: list[PlannedCall]) -> None:
    """Raise ReplayError if a call that is sent has a masked command or environment."""
    for call in (call for call in calls if not call.skip_reason):
        request_type = get_session_methods(session.era)[call.step.method].request_type
        for context in find_messages(request_type.descriptor, call.step.request, LAUNCH_CONTEXT_TYPE):
            values = [variable.get("value") for variable in context.get("environment") or ()]
            for name, texts in (("command", context.get("command") or ()), ("environment", values)):
                if any(MASK in text for text in texts if text):
                    raise ReplayError(
                        f"line {call.step.line}: the {name} is masked, so --real-commands cannot run it; "
                        "fill it in, or replay the capture itself"
                    )


def _mark_status_only_calls(calls: list[PlannedCall], histories: dict[str, ContainerHistory]) -> None:
    """Set `is_status_only` on the calls whose response depends on timing or cannot be reproduced."""
    for call in calls:
        if call.step.method == Method.START_CONTAINERS and not all(
            map(histories.__contains__, call.containers)
        ):
            # The replay cannot sign another application's token, so the target refuses it for that reason.
            call.is_status_only = True
    for history in histories.values():
        localization = history.localization
        is_fetched = len(localization.fetched) >= len(localization.reported_resources)
        last_fetch = max(localization.fetched.values(), default=None) if is_fetched else None
        # Shortly after a stop or the last fetch, a node may respond with either LIVE or DIE.
        windows = ((history.interrupted, CONTAINER_STARTUP_TIME), (last_fetch, LOCALIZER_GRACE_PERIOD))
        for heartbeat, (start, duration) in itertools.product(localization.heartbeats, windows):
            if start is not None and start < heartbeat and heartbeat.timestamp - start.timestamp < duration:
                call = calls[heartbeat.index]
                call.is_status_only |= call.step.response.get("action") == "LIVE"
