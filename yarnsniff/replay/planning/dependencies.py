"""The causes of recorded results that a replay cannot recreate."""

from collections import defaultdict
from dataclasses import dataclass
from enum import StrEnum

from yarnsniff.replay.options import Options
from yarnsniff.replay.planning.allowlist import sanitize_link_name
from yarnsniff.replay.planning.exit_causes import has_link_error, has_script_error
from yarnsniff.replay.planning.planned_calls import PlannedCall
from yarnsniff.replay.planning.preemption import has_preemption_request
from yarnsniff.replay.planning.stub_containers import SKIP_MEMORY_KILL, SKIP_UNRECORDED_FETCH, StubContainer
from yarnsniff.replay.session.model import Session
from yarnsniff.yarn.containers import ContainerHistory
from yarnsniff.yarn.exit_status import ContainerExitStatus
from yarnsniff.yarn.protocols import ExceptionName, Method, Role
from yarnsniff.yarn.state import ClusterState


class DependencyReason(StrEnum):
    """What a recorded result depends on. Each value is display text that follows "depends on"."""

    FOREIGN_CONTAINER = "a container of another application, which the replay does not create"
    MANAGED_AM = "the rules for a managed AM, and the replay is an unmanaged one"
    FAILOVER = "a failover or restart of the ResourceManager, which the replay cannot cause"
    WITHHELD_FIELD = "a field that is not sent as recorded"
    REAL_COMMAND = "the memory that the real command used, which needs --real-commands"
    UNRECORDED_DOWNLOAD = "a failed download that is not in the recording"
    CLUSTER_EVENT = "preemption or a failed disk, which the replay cannot cause"
    UNDELIVERED_CONTAINER = "an event that ended it before the AM received it, which the replay cannot cause"


@dataclass(frozen=True, slots=True)
class UnreplayedDependency:
    """A cause that is not replayed. Neither a match nor a difference in its effects is evidence."""

    reason: DependencyReason
    call_indexes: tuple[int, ...] = ()  # the planned calls whose recorded response depends on it
    container_ids: tuple[str, ...] = ()  # the containers whose recorded exit depends on it


_REASONS_BY_SKIP_REASON = {
    SKIP_MEMORY_KILL: DependencyReason.REAL_COMMAND,
    SKIP_UNRECORDED_FETCH: DependencyReason.UNRECORDED_DOWNLOAD,
}
# The loss of a node is not listed, because a replayed call can crash the node.
_CLUSTER_EVENT_STATUSES = (ContainerExitStatus.PREEMPTED, ContainerExitStatus.DISKS_FAILED)


def find_unreplayed_dependencies(
    session: Session,
    calls: list[PlannedCall],
    failover_indexes: set[int],
    undelivered_ids: tuple[str, ...],
    state: ClusterState,
    stubs: dict[str, StubContainer],
    options: Options,
) -> tuple[UnreplayedDependency, ...]:
    """Return one dependency for each reason that applies to a compared call or to a container's exit."""
    call_indexes = {
        DependencyReason.FOREIGN_CONTAINER: _find_foreign_container_calls(calls, state, stubs),
        DependencyReason.MANAGED_AM: _find_managed_am_calls(session, calls),
        DependencyReason.FAILOVER: _find_errors_after_failover(calls, failover_indexes),
        DependencyReason.CLUSTER_EVENT: _find_first_preemption_warning(calls),
    }
    container_ids: dict[DependencyReason | None, list[str]] = defaultdict(list)
    for container_id, stub in stubs.items():
        reason = _find_exit_dependency(state.containers[container_id], stub, options)
        container_ids[
            DependencyReason.UNDELIVERED_CONTAINER if container_id in undelivered_ids else reason
        ].append(container_id)
    return tuple(
        UnreplayedDependency(reason, tuple(call_indexes.get(reason, ())), tuple(container_ids[reason]))
        for reason in DependencyReason
        if call_indexes.get(reason) or container_ids[reason]
    )


def _find_foreign_container_calls(
    calls: list[PlannedCall], state: ClusterState, stubs: dict[str, StubContainer]
) -> list[int]:
    """Return the calls to a node that name another application's container, which that node had."""
    foreign_ids = {
        history.id
        for history in state.containers.values()
        if history.is_known_to_node and history.id not in stubs
    }
    return [
        index
        for index, call in enumerate(calls)
        if call.is_compared and call.role != Role.RM and not foreign_ids.isdisjoint(call.containers)
    ]


def _find_managed_am_calls(session: Session, calls: list[PlannedCall]) -> list[int]:
    """Return the rejected second registrations, which an unmanaged AM that keeps containers may send."""
    if session.settings.get("unmanaged_am") or not session.settings.get(
        "keep_containers_across_application_attempts"
    ):
        return []
    return [
        index
        for index, call in enumerate(calls)
        if call.is_compared
        and call.step.method == Method.REGISTER_AM
        and call.step.answer
        and call.step.answer.has_exception(ExceptionName.INVALID_AM_REQUEST)
    ]


def _find_errors_after_failover(calls: list[PlannedCall], failover_indexes: set[int]) -> list[int]:
    """Return the calls that the RM rejected between a failover and the next accepted `allocate`."""
    indexes, is_recovering = [], False
    for index, call in enumerate(calls):
        if index in failover_indexes:
            is_recovering = True
        elif is_recovering and call.is_compared and call.role == Role.RM:
            is_recovering = not call.step.ok
            indexes += [index] * is_recovering
    return indexes


def _find_first_preemption_warning(calls: list[PlannedCall]) -> list[int]:
    """Return the first call whose response has a preemption message, which need not lead to a kill."""
    return [
        index
        for index, call in enumerate(calls)
        if call.is_compared and has_preemption_request(call.step.response)
    ][:1]


def _find_exit_dependency(
    history: ContainerHistory, stub: StubContainer, options: Options
) -> DependencyReason | None:
    """Return what caused the container's recorded exit, if the replay cannot recreate that."""
    if stub.skip_reason:
        return _REASONS_BY_SKIP_REASON.get(stub.skip_reason)
    if history.exit and history.exit.status in _CLUSTER_EVENT_STATUSES:
        return DependencyReason.CLUSTER_EVENT
    if has_link_error(history):
        names = [entry.get("key", "") for entry in history.localization.declared_resources]
        is_replayed = stub.needs_download_stub and all(sanitize_link_name(name) == name for name in names)
        return None if is_replayed else DependencyReason.WITHHELD_FIELD
    if has_script_error(history) and not options.real_commands:
        return DependencyReason.WITHHELD_FIELD
    return None
