"""Builds the cluster state of a session. A position's index is that of the call in the plan."""

from collections.abc import Sequence

from yarnsniff.replay.planning.planned_calls import PlannedCall
from yarnsniff.replay.session.model import Session
from yarnsniff.yarn import ids
from yarnsniff.yarn.attempts import RequestState
from yarnsniff.yarn.containers import ContainerHistory
from yarnsniff.yarn.position import Position
from yarnsniff.yarn.state import ClusterState

STARVATION_THRESHOLD = 2.0  # seconds: two heartbeats of a default NodeManager


def is_starved(request: RequestState) -> bool:
    """Return True if the AM waited for containers for long enough that a scheduler could grant them."""
    return request.unmet_count > 0 and request.wait_time >= STARVATION_THRESHOLD


def build_history(
    session: Session, calls: Sequence[PlannedCall]
) -> tuple[dict[str, ContainerHistory], ClusterState]:
    """Return the histories of the session's own containers, and the state after all calls that are sent."""
    state = ClusterState()
    for index, call in enumerate(calls):
        if not call.skip_reason:
            state.apply_events(call.events, Position(index, call.step.at))
    application = session.application
    histories = {
        container_id: history
        for container_id, history in state.containers.items()
        if application and ids.get_application_id(container_id) == application
    }
    return histories, state
