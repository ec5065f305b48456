"""Plans a cluster session: the ordinary plan of each attempt, adapted to simulated nodes."""

from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from yarnsniff.replay.cluster.model import (
    Application,
    ClientCall,
    ClusterSession,
    ContainerRun,
    find_application_id,
)
from yarnsniff.replay.cluster.outcome import ApplicationOutcome, AttemptOutcome, ClusterOutcome, NodeOutcome
from yarnsniff.replay.errors import ReplayError
from yarnsniff.replay.options import Options
from yarnsniff.replay.planning.dependencies import DependencyReason
from yarnsniff.replay.planning.outcome import CallOutcome
from yarnsniff.replay.planning.planned_calls import PlannedCall
from yarnsniff.replay.planning.planner import Plan, make_plan
from yarnsniff.replay.planning.preconditions import PreconditionBuilder
from yarnsniff.replay.planning.stub_containers import SKIP_MEMORY_KILL, SKIP_UNRECORDED_FETCH, StubContainer
from yarnsniff.replay.planning.undelivered_containers import RM_EXIT_STATUSES
from yarnsniff.replay.session.model import Session, Step
from yarnsniff.replay.spool import MappedDict, MappedSequence, SpooledDict, SpooledList
from yarnsniff.yarn import ids
from yarnsniff.yarn.containers import ContainerHistory
from yarnsniff.yarn.decoding.records import decode_resource_requests
from yarnsniff.yarn.protocols import Method, Role
from yarnsniff.yarn.records import SchedulerRequestKey

_SKIP_NODE_CALL = "a simulated node starts and ends the container without a call"
_SKIP_UNREPORTED_EXIT = "it ended on its node, but no recorded response reports that to the AM"
_UNREPLAYED_REASONS = (
    DependencyReason.FAILOVER,
    DependencyReason.WITHHELD_FIELD,
    DependencyReason.FOREIGN_CONTAINER,
)


@dataclass(frozen=True)
class AttemptPlan:
    plan: Plan
    runs: Mapping[str, ContainerRun]  # the containers to start when they are granted, by recorded id
    # For each key, the index of the call that asked for each container: the granted ones, then the pending.
    ask_indexes: Mapping[SchedulerRequestKey, list[int]]

    def collect_ask_indexes(self) -> set[int]:
        return {index for indexes in self.ask_indexes.values() for index in indexes}


@dataclass(frozen=True)
class _RecordedAttempt(AttemptOutcome):
    source: AttemptPlan  # stays loaded through this reference, so that `outcome is plan.recorded` holds


@dataclass(frozen=True)
class ApplicationPlan:
    application: Application
    attempts: Mapping[str, AttemptPlan]  # by recorded attempt id
    launches: Mapping[str, ContainerRun]  # the AM container of each attempt, in order; empty if unmanaged


@dataclass(frozen=True)
class ClusterPlan:
    session: ClusterSession
    options: Options
    applications: tuple[ApplicationPlan, ...]
    calls: Sequence[ClientCall]  # the submissions and all other client calls, by time
    recorded: ClusterOutcome


def make_cluster_plan(session: ClusterSession, options: Options | None = None) -> ClusterPlan:
    """Plan the replay of `session`. Raise ReplayError if `options` has a setting for single sessions."""
    options = options or Options()
    if replace(options, speed=1.0, timeout=Options.timeout) != Options():
        raise ReplayError(
            "a cluster replay takes only the options --speed and --timeout of a session's replay"
        )
    applications = tuple(_plan_application(each, options) for each in session.applications)
    submissions = (
        each.submission for each in sorted(session.applications, key=lambda each: not each.is_assumed)
    )
    calls = SpooledList.from_unsorted(chain(submissions, session.calls), key=lambda call: call.step.at)
    kill_times: dict[str | None, float] = {}
    for call in calls:
        if call.step.method == Method.KILL_APPLICATION:
            kill_times.setdefault(find_application_id(call), call.step.at)
    recorded = ClusterOutcome(
        "recorded",
        {
            each.application.id: _build_recorded_outcome(
                each, kill_times.get(each.application.id, session.duration)
            )
            for each in applications
        },
        {node.id: NodeOutcome(node.state, node.commands) for node in session.nodes},
        MappedSequence(lambda call: CallOutcome(call.step.answer), calls),
        session.duration,
        is_rm_responsive=_is_responsive_at_end(session, calls),
    )
    return ClusterPlan(session, options, applications, calls, recorded)


def _is_responsive_at_end(session: ClusterSession, calls: Sequence[ClientCall]) -> bool:
    """Return False if the last recorded result of a client or an AM is a missing response."""
    sequences = [attempt.steps for each in session.applications for attempt in each.attempts]
    last_answers = [
        (step.at, step.answer.status != "NO_RESPONSE")
        for steps in (*sequences, MappedSequence(lambda call: call.step, calls))
        if (step := next((each for each in reversed(steps) if each.answer), None)) and step.answer
    ]
    return max(last_answers, default=(0.0, True))[1]


def _plan_application(application: Application, options: Options) -> ApplicationPlan:
    runs = {run.id: run for run in application.containers}
    sessions = {
        session.attempt or "": session
        for session in application.attempts
        if any(session.get_role(step) is Role.RM for step in session.steps)
    }
    attempts = SpooledDict[str, AttemptPlan]()
    inherited_ids = {run.id for run in runs.values() if run.is_am}
    for attempt_id, session in sorted(sessions.items()):
        attempt = attempts[attempt_id] = _plan_attempt(session, runs, inherited_ids, options)
        inherited_ids.update(attempt.plan.recorded.state.collect_grants())
    launches = {key: ContainerRun("", started=session.steps[0].at) for key, session in sessions.items()}
    launches |= {ids.get_attempt_id(run.id) or "": run for run in runs.values() if run.is_am}
    return ApplicationPlan(
        application, attempts, dict(sorted(launches.items())) if application.is_managed else {}
    )


def _plan_attempt(
    session: Session, node_runs: Mapping[str, ContainerRun], inherited_ids: set[str], options: Options
) -> AttemptPlan:
    """Return the plan of `session` in which simulated nodes replace the stub containers and their calls."""
    steps = tuple(step for step in session.steps if session.get_role(step) in (Role.RM, Role.CLIENT))
    # The target allocates a managed AM's container, so the plan needs no substitute for its capacity.
    settings = {
        key: value for key, value in session.settings.items() if key != "am_container_resource_request"
    }
    plan = make_plan(replace(session, steps=steps, settings=settings), options, inherited_ids=inherited_ids)
    plan = _require_node_exits(plan)
    for call in plan.planned_calls:
        if call.role is Role.NODE:
            call.skip_reason = _SKIP_NODE_CALL
    runs, stubs, histories = {}, {}, {}
    for container_id, history in plan.container_histories.items():
        run = _plan_container_run(history, node_runs.get(container_id))
        is_unreported = run is not None and run.ended is not None and history.exit is None
        stubs[container_id] = StubContainer(skip_reason=_SKIP_UNREPORTED_EXIT if is_unreported else None)
        histories[container_id] = replace(history, start_requested=None, started=None, stopped=None)
        if run:
            runs[container_id] = run
    _require_recorded_grants(plan)
    dependencies = tuple(each for each in plan.unreplayed_dependencies if each.reason in _UNREPLAYED_REASONS)
    plan = replace(
        plan,
        container_histories=histories,
        stub_containers=stubs,
        simulations=(),
        unreplayed_dependencies=dependencies,
    )
    return AttemptPlan(_spool_calls(plan, session.steps), runs, _match_asks(plan))


def _require_node_exits(plan: Plan) -> Plan:
    """Return `plan` in which calls also wait for the exits that a simulated node, but no stub, reproduces."""
    stubs = {
        container_id: StubContainer()
        for container_id, stub in plan.stub_containers.items()
        if stub.skip_reason in (SKIP_MEMORY_KILL, SKIP_UNRECORDED_FETCH)
    }
    if not stubs:
        return plan
    builder = PreconditionBuilder(plan.container_histories, plan.stub_containers | stubs, plan.recorded.state)
    return replace(plan, final_preconditions=builder.assign_preconditions(list(plan.planned_calls)))


def _spool_calls(plan: Plan, steps: Sequence[Step]) -> Plan:
    """Return `plan` with its calls on disk, so that a running attempt loads only the current one.

    `steps` are the recorded ones, of which the plan's are a subsequence.
    """
    if len(steps) != len(plan.session.steps):
        steps = SpooledList(plan.session.steps)
    calls = SpooledList(map(replace, plan.planned_calls))  # a copy has no cached events
    recorded = replace(plan.recorded, results=MappedSequence(_get_recorded_result, calls))
    return replace(plan, session=replace(plan.session, steps=steps), planned_calls=calls, recorded=recorded)


def _get_recorded_result(call: PlannedCall) -> CallOutcome:
    return CallOutcome(None if call.skip_reason else call.step.answer)


def _plan_container_run(history: ContainerHistory, run: ContainerRun | None) -> ContainerRun | None:
    """Return how the container runs, or None if it never started. The exit that the AM saw prevails."""
    if history.exit is None:
        return run
    status, diagnostics, position, _ = history.exit
    if status in RM_EXIT_STATUSES:
        return run and replace(run, ended=None)
    run = run or ContainerRun(history.id, history.node_id)
    ended = position.timestamp if run.ended is None else run.ended
    return replace(run, ended=ended, exit_status=status, diagnostics=diagnostics)


def _require_recorded_grants(plan: Plan) -> None:
    """Make each heartbeat wait for the grants in its recorded response, to preserve their order."""
    counts: Counter[SchedulerRequestKey] = Counter()
    for grant in plan.recorded.state.collect_grants().values():
        counts[grant.key] += 1
        call = plan.planned_calls[grant.position.index]
        if grant.key not in _get_ask_counts(call):
            grant_counts = call.preconditions.grant_counts | {grant.key: counts[grant.key]}
            call.preconditions = replace(call.preconditions, grant_counts=grant_counts)


def _get_ask_counts(call: PlannedCall) -> dict[SchedulerRequestKey, int]:
    if call.skip_reason or call.step.method != Method.ALLOCATE or not call.step.may_have_succeeded:
        return {}
    return {each.key: max(each.container_count, 0) for each in decode_resource_requests(call.step.request)}


def _match_asks(plan: Plan) -> dict[SchedulerRequestKey, list[int]]:
    """Attribute each grant, and each container that stayed pending, to the oldest outstanding ask."""
    max_pending_count = 10_000  # for one key, since a count in a request can be any integer
    granted_keys = defaultdict(list)
    for grant in plan.recorded.state.collect_grants().values():
        granted_keys[grant.position.index].append(grant.key)
    pending: dict[SchedulerRequestKey, deque[int]] = defaultdict(deque)
    matched: dict[SchedulerRequestKey, list[int]] = defaultdict(list)
    for index, call in enumerate(plan.planned_calls):
        for key in granted_keys.get(index, ()):
            matched[key].append(pending[key].popleft() if pending[key] else index)
        for key, count in _get_ask_counts(call).items():
            pending[key].extend([index] * (min(count, max_pending_count) - len(pending[key])))
            while len(pending[key]) > count:
                pending[key].pop()
    return {key: [*matched[key], *pending[key]] for key in pending}


def _build_recorded_attempt(attempt: AttemptPlan) -> AttemptOutcome:
    plan = attempt.plan
    return _RecordedAttempt(
        plan.recorded,
        {index: plan.planned_calls[index].step.at for index in attempt.collect_ask_indexes()},
        plan.planned_calls[-1].step.at,
        {key: each.node_id for key, each in plan.container_histories.items() if each.node_id},
        attempt,
    )


def _build_recorded_outcome(plan: ApplicationPlan, end_time: float) -> ApplicationOutcome:
    """`end_time` is that of the application's first kill, or else of the recording."""
    application, am_wait = plan.application, None
    if application.is_managed and application.submission.step.may_have_succeeded:
        wait_end = next((run.started for run in plan.launches.values()), end_time)
        am_wait = max(wait_end - application.submission.step.at, 0.0)
    return ApplicationOutcome(
        application.id,
        application.state,
        "",
        len(plan.launches),
        am_wait,
        MappedDict(_build_recorded_attempt, plan.attempts),
        application.activation_wait,
        application.is_activated,
        tuple(
            time for run in plan.launches.values() for time in (run.started, run.ended) if time is not None
        ),
    )
