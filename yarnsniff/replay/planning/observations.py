"""What a run or a recording shows of a cluster beyond its responses. None always means unknown."""

import re
from dataclasses import dataclass, fields
from enum import StrEnum

from yarnsniff.replay.planning.exit_causes import list_failed_launches
from yarnsniff.yarn.protocols import Fields
from yarnsniff.yarn.records import TERMINAL_APPLICATION_STATES
from yarnsniff.yarn.state import ClusterState

# Diagnostics with another start are masked or truncated.
_LAUNCH_FAILURE_PATTERN = re.compile(r"(?:\[[^]]*\])?Exception from container-launch")


class Daemon(StrEnum):
    """A kind of YARN daemon. The values are display text."""

    RESOURCE_MANAGER = "ResourceManager"
    NODE_MANAGER = "NodeManager"


@dataclass(frozen=True, slots=True)
class DaemonExit:
    """A daemon whose RPC port accepted connections and then refused them."""

    daemon: Daemon
    address: str = ""  # empty in a recording
    timestamp: float = 0.0  # in a recording, the session time of the first refused connection


@dataclass(frozen=True, slots=True)
class ResourceUsage:
    """Allocated and reserved resources. It is true if any value is non-zero; a leak may be negative."""

    container_count: int = 0
    memory_mb: int = 0
    vcores: int = 0

    def __bool__(self) -> bool:
        return bool(self.container_count or self.memory_mb or self.vcores)


@dataclass(frozen=True, slots=True)
class Observations:
    """The state of the daemons, the application and its queue after the last call."""

    exited_daemons: tuple[DaemonExit, ...] | None = None
    # (recorded container id, number of times that its command started); an absent container is unknown
    launch_counts: tuple[tuple[str, int], ...] = ()
    # The settled state, such as FINISHED, after the session's own finish or kill and before the cleanup.
    # None if the session does not end its application.
    final_state: str | None = None
    application_usage: ResourceUsage | None = None  # still held after the application should have ended
    queue_usage: ResourceUsage | None = None  # charged to the queue by this run, and to no application

    @property
    def has_application_ended(self) -> bool | None:
        """False if the application outlived its finish or kill."""
        return None if self.final_state is None else self.final_state in TERMINAL_APPLICATION_STATES

    @property
    def has_leak(self) -> bool:
        """True if the application outlived its finish or kill, or it or its queue still holds resources."""
        return self.has_application_ended is False or bool(self.application_usage or self.queue_usage)


def count_launches(state: ClusterState) -> tuple[tuple[str, int], ...]:
    """Return the launch count of each container with a failed launch, from its NodeManager's diagnostics."""
    return tuple(
        (container_id, len(failed_statuses) + (history.exit.status == 0))
        for container_id, history in state.containers.items()
        if history.exit
        and history.has_exited_unprompted
        and _LAUNCH_FAILURE_PATTERN.match(history.exit.diagnostics)
        and (failed_statuses := list_failed_launches(history.exit.diagnostics))
    )


def build_recorded_observations(header: Fields, state: ClusterState) -> Observations:
    """Return the observations of a recording. `header` is `Session.observations`."""
    exit_keys = {Daemon.RESOURCE_MANAGER: "resource_manager_exit", Daemon.NODE_MANAGER: "node_manager_exit"}
    exits = [DaemonExit(daemon, timestamp=header[key]) for daemon, key in exit_keys.items() if key in header]
    usage = {field.name: header[field.name] for field in fields(ResourceUsage) if field.name in header}
    return Observations(
        exited_daemons=tuple(exits) or None,
        launch_counts=count_launches(state),
        final_state=header.get("final_state"),
        application_usage=ResourceUsage(**usage) if usage else None,
    )
