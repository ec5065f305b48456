"""Builds the run of each container from the launches and the node heartbeats in a recording."""

from typing import NamedTuple

from yarnsniff.replay.cluster.mid_stream import DEFAULT_CONTAINER_SIZE
from yarnsniff.replay.cluster.model import ContainerRun
from yarnsniff.replay.spool import SpooledGroups
from yarnsniff.yarn import ids
from yarnsniff.yarn.events import ContainerStatusReported
from yarnsniff.yarn.exit_status import ContainerExitStatus
from yarnsniff.yarn.records import Resource

_MAX_DIAGNOSTICS_LENGTH = 2000
_ORDERED_EXIT_STATUSES = (
    ContainerExitStatus.KILLED_BY_RESOURCEMANAGER,
    ContainerExitStatus.KILLED_AFTER_APP_COMPLETION,
)


class _Observation(NamedTuple):
    """An AM's launch, or one status of a container."""

    id: str
    at: float
    node_id: str | None = None
    size: Resource | None = None  # if it is running
    exit_status: int | None = None  # unless the ResourceManager ordered the exit
    diagnostics: str | None = None
    is_am: bool = False


class ContainerRecorder:
    def __init__(self) -> None:
        self._observations = SpooledGroups[str | None, _Observation]()  # by application id

    def add_am_launch(self, at: float, container_id: str) -> None:
        self._add_observation(_Observation(container_id, at, is_am=True))

    def add_status(self, at: float, event: ContainerStatusReported) -> None:
        status = event.status
        size = exit_status = diagnostics = None
        if status.exit_status is None:
            size = status.resource or DEFAULT_CONTAINER_SIZE
        elif status.exit_status not in _ORDERED_EXIT_STATUSES:
            exit_status = status.exit_status
            diagnostics = status.diagnostics[:_MAX_DIAGNOSTICS_LENGTH] or None
        self._add_observation(
            _Observation(status.container_id, at, event.node_id, size, exit_status, diagnostics)
        )

    def build_runs(self, application_id: str) -> tuple[list[ContainerRun], dict[str, Resource]]:
        """Return each container with its first start and end, and the size of each that was seen running."""
        starts: dict[str, _Observation] = {}
        ends: dict[str, _Observation] = {}
        node_ids, sizes = {}, {}
        for observation in self._observations.iter_items(application_id):
            starts.setdefault(observation.id, observation)
            if observation.exit_status is not None:
                ends.setdefault(observation.id, observation)
            if observation.node_id:
                node_ids[observation.id] = observation.node_id
            if observation.size:
                sizes[observation.id] = observation.size
        runs = [_build_run(start, ends.get(start.id), node_ids.get(start.id)) for start in starts.values()]
        return runs, sizes

    def _add_observation(self, observation: _Observation) -> None:
        self._observations.append(ids.get_application_id(observation.id), observation)


def _build_run(start: _Observation, end: _Observation | None, node_id: str | None) -> ContainerRun:
    if end is None:
        return ContainerRun(start.id, node_id, start.at, is_am=start.is_am)
    return ContainerRun(
        start.id, node_id, start.at, end.at, end.exit_status or 0, end.diagnostics, start.is_am
    )
