"""Splits recorded `allocate` responses into events, each with the conditions for its delivery."""

from collections.abc import Iterator
from enum import Enum, auto
from operator import attrgetter
from typing import Any, NamedTuple

from yarnsniff.replay.planning.planned_calls import PlannedCall
from yarnsniff.replay.planning.planner import Plan
from yarnsniff.replay.server.scheduler import COMPLETED_CONTAINERS, EXCLUDED_FIELDS, PERSISTENT_FIELDS
from yarnsniff.replay.session.bodies import CONTAINER_ID_TYPE, find_messages
from yarnsniff.replay.session.model import get_session_methods
from yarnsniff.yarn.decoding.records import decode_container_id
from yarnsniff.yarn.protocols import Method
from yarnsniff.yarn.state import ClusterState

_UPDATE_FIELDS = ("updated_containers", "update_errors")


class LifecycleStep(Enum):
    GRANT = auto()
    START = auto()
    UPDATE = auto()
    STOP = auto()
    RELEASE = auto()


# The attribute of a `ContainerHistory` that is set once the step has occurred.
_STEP_GETTERS = {
    LifecycleStep.GRANT: attrgetter("grant"),
    LifecycleStep.START: attrgetter("start_requested"),
    LifecycleStep.UPDATE: attrgetter("operations"),
    LifecycleStep.STOP: attrgetter("stopped"),
    LifecycleStep.RELEASE: attrgetter("released"),
}


class DeliveryCondition(NamedTuple):
    """Requires that a step of a container has occurred."""

    container_id: str
    step: LifecycleStep

    def is_met(self, state: ClusterState) -> bool:
        container = state.containers.get(self.container_id)
        return bool(container and _STEP_GETTERS[self.step](container))


class PendingEvent(NamedTuple):
    """One singular field, or one element of a repeated field, in the response of `call`."""

    call: PlannedCall
    field: str
    value: Any  # for a repeated field, a list of one element
    conditions: tuple[DeliveryCondition, ...]


def iter_pending_events(plan: Plan, call: PlannedCall) -> Iterator[PendingEvent]:
    for field, value in call.step.response.items():
        if field not in (*PERSISTENT_FIELDS, *EXCLUDED_FIELDS):
            for element in [[item] for item in value] if isinstance(value, list) else [value]:
                yield PendingEvent(call, field, element, tuple(_iter_conditions(plan, field, element)))


def _iter_conditions(plan: Plan, field: str, value: Any) -> Iterator[DeliveryCondition]:
    """Yield the recorded steps that preceded an event, for each granted container that it names."""
    descriptor = get_session_methods(plan.session.era)[Method.ALLOCATE].response_type.descriptor
    container_ids = map(decode_container_id, find_messages(descriptor, {field: value}, CONTAINER_ID_TYPE))
    for container_id in filter(plan.is_granted, container_ids):
        history = plan.container_histories[container_id]
        yield DeliveryCondition(container_id, LifecycleStep.GRANT)
        if field in _UPDATE_FIELDS and history.operations:
            yield DeliveryCondition(container_id, LifecycleStep.UPDATE)
        elif field == COMPLETED_CONTAINERS and history.exit:
            for step in (LifecycleStep.START, LifecycleStep.STOP, LifecycleStep.RELEASE):
                position = _STEP_GETTERS[step](history)
                if position is None or position > history.exit.position:
                    continue
                # The recorded AM never sent a synthetic stop or release, so the client need not either.
                if step is LifecycleStep.START or not plan.planned_calls[position.index].synthetic_reason:
                    yield DeliveryCondition(container_id, step)
