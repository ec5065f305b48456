"""The failures that a replay injects itself. Their recurrence says nothing about the target."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

from yarnsniff.replay.planning.exit_causes import SourceFault
from yarnsniff.replay.planning.stub_containers import StubContainer
from yarnsniff.yarn.containers import ContainerHistory


class SimulationKind(StrEnum):
    """What a replay injects in place of a recorded input. Each value is its display text."""

    EXIT_STATUS = "the stub exits with the status of the recorded program"
    MISSING_FILE = "a resource does not exist, as in the recording"
    MODIFIED_FILE = "a resource is newer than declared, as in the recording"
    PRIVATE_FILE = "a PUBLIC resource is not world-readable, as in the recording"
    FETCH_FAILURE = "the replay reports the failed download that the recorded localizer reported"


@dataclass(frozen=True, slots=True)
class Simulation:
    """One injected failure. The exit of `container_id` is its consequence."""

    container_id: str
    kind: SimulationKind
    call_index: int  # of the planned call that injects it: the start, or the localizer's heartbeat


_KINDS_BY_FAULT = {
    SourceFault.MODIFIED: SimulationKind.MODIFIED_FILE,
    SourceFault.NOT_PUBLIC: SimulationKind.PRIVATE_FILE,
}


def iter_simulations(
    history: ContainerHistory, stub: StubContainer, real_commands: bool
) -> Iterator[Simulation]:
    """Yield each failure that the replay injects into the container of `history`."""
    if (start := history.start_requested) is None:
        return
    if (stub.exit_status or stub.retried_statuses) and not real_commands:
        yield Simulation(history.id, SimulationKind.EXIT_STATUS, start.index)
    if stub.resources.missing:
        yield Simulation(history.id, SimulationKind.MISSING_FILE, start.index)
    for fault in dict.fromkeys(resource.fault for resource in stub.resources.served.values()):
        if fault:
            yield Simulation(history.id, _KINDS_BY_FAULT[fault], start.index)
    if failure := history.localization.failure:
        yield Simulation(history.id, SimulationKind.FETCH_FAILURE, failure.index)
