"""Finds the containers that the RM allocated and ended between two heartbeats of the AM."""

from collections.abc import Mapping, Sequence

from yarnsniff.replay.planning.planned_calls import PlannedCall
from yarnsniff.replay.session.model import Session
from yarnsniff.yarn.containers import ContainerHistory
from yarnsniff.yarn.exit_status import ContainerExitStatus
from yarnsniff.yarn.protocols import Method, Role

RM_EXIT_STATUSES = (ContainerExitStatus.ABORTED, ContainerExitStatus.PREEMPTED)
PREVIOUS_CONTAINERS_FIELD = "containers_from_previous_attempts"


def find_undelivered_containers(
    session: Session, calls: Sequence[PlannedCall], histories: Mapping[str, ContainerHistory]
) -> list[str]:
    """Return the ids of the containers whose exit the AM received, although it never received them.

    That is known only while the recording has every response since the registration.
    """
    end_index = 0 if session.lossy else _find_first_gap(calls)
    received_ids = {
        container.get("id")
        for call in calls[:end_index]
        for container in call.step.response.get(PREVIOUS_CONTAINERS_FIELD, ())
    }
    return [
        history.id
        for history in histories.values()
        if history.exit
        and history.exit.status in RM_EXIT_STATUSES
        and history.exit.is_from_rm
        and history.first_seen == history.exit.position != history.released
        and history.first_seen.index < end_index
        and not (history.grant or history.start_requested or history.id in received_ids)
    ]


def _find_first_gap(calls: Sequence[PlannedCall]) -> int:
    """Return the index of the first RM call that is or follows an unrecorded response, or `len(calls)`."""
    response_id: int | None = None
    for index, call in enumerate(calls):
        step = call.step
        if call.role is not Role.RM or call.synthetic_reason:
            continue
        if step.method == Method.REGISTER_AM and step.may_have_succeeded:
            response_id = 0
        elif step.method == Method.ALLOCATE and step.may_have_succeeded:
            if response_id is None or step.answer is None:
                return index
            previous_id, response_id = response_id, step.response.get("response_id", response_id + 1)
            if response_id not in (previous_id, previous_id + 1):
                return index
    return len(calls)
