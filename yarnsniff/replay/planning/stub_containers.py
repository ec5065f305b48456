"""Plans the stub container that replaces each recorded container: its command and its resources."""

import math
import re
from dataclasses import dataclass, field, replace

from yarnsniff.replay.options import Options
from yarnsniff.replay.planning.exit_causes import (
    has_failed_localization,
    has_link_error,
    has_script_error,
    has_source_error,
    list_failed_launches,
)
from yarnsniff.replay.planning.planned_calls import PlannedCall
from yarnsniff.replay.planning.resources import ResourcePlan, ResourcePlanner, is_malformed_resource
from yarnsniff.replay.session.remote_errors import has_remote_error
from yarnsniff.yarn.containers import ContainerHistory
from yarnsniff.yarn.exit_status import MEMORY_LIMIT_STATUSES, ContainerExitStatus
from yarnsniff.yarn.protocols import Fields
from yarnsniff.yarn.records import ResourceLocation

CONTAINER_STARTUP_TIME = 3.0  # seconds from a container's start until it runs and the RM knows that
SKIP_MEMORY_KILL = "it was killed for the memory that its real command used"
SKIP_UNRECORDED_FETCH = "the fetch that failed it is not in the recording"
_NODE_HEARTBEAT_INTERVAL = 1.0  # seconds
_EXTRA_SLEEP_SECONDS = 600  # by which a stub that does not exit outlasts the session
_AUX_SERVICE_ERROR = re.compile("AuxService")


@dataclass(frozen=True)
class StubContainer:
    """A container that only sleeps and exits, in place of a recorded one."""

    sleep_seconds: float = _EXTRA_SLEEP_SECONDS  # in each launch
    exit_status: int | None = None  # None if it sleeps until it is stopped or released
    retried_statuses: tuple[int, ...] = ()  # of the launches before the last one
    retry_interval: float = 0.0  # seconds for which the node waits before each relaunch
    resources: ResourcePlan = field(default_factory=ResourcePlan)
    # The stubbed resources that the recorded node never assigned to the localizer.
    unassigned_resources: frozenset[ResourceLocation] = frozenset()
    should_keep_malformed_resources: bool = True
    should_keep_service_data: bool = False  # send its keys, since the recorded start was refused for one
    skip_reason: str | None = None  # why its exit cannot be compared

    @property
    def stubbed_resources(self) -> frozenset[ResourceLocation]:
        return self.resources.stubbed

    @property
    def needs_download_stub(self) -> bool:
        return bool(self.resources.stubbed or self.resources.served)

    @property
    def total_seconds(self) -> float:
        """The time for all launches and the intervals between them."""
        return self.sleep_seconds + len(self.retried_statuses) * (self.sleep_seconds + self.retry_interval)

    @property
    def command(self) -> str:
        sleep = f"sleep {self.sleep_seconds:.1f}".removesuffix(".0")
        if self.exit_status is None:
            return sleep
        commands = [sleep] if self.sleep_seconds >= 0.05 else []
        if any(status != self.exit_status for status in self.retried_statuses):
            # A relaunch has the same working directory, so each mkdir succeeds in one launch.
            commands += (
                f"mkdir .launch{number} 2>/dev/null && exit {status}"
                for number, status in enumerate(self.retried_statuses, 1)
            )
        return "; ".join([*commands, f"exit {self.exit_status}"])


def plan_stub_containers(
    histories: dict[str, ContainerHistory], calls: list[PlannedCall], options: Options
) -> dict[str, StubContainer]:
    """Return the stub for each container in `histories`, by container id."""
    builder = _StubBuilder(histories, calls, options)
    return {container_id: builder.build_stub(history) for container_id, history in histories.items()}


def plan_unstarted_containers(histories: dict[str, ContainerHistory]) -> dict[str, StubContainer]:
    """Return the stubs for a dialect without node calls, where only an exit that the RM causes can recur."""
    skipped = StubContainer(
        skip_reason="before RPC version 9 a container is not started, and is released where it ended"
    )
    return {
        container_id: skipped
        if history.exit and history.exit.status != ContainerExitStatus.ABORTED
        else StubContainer()
        for container_id, history in histories.items()
    }


class _StubBuilder:
    """Derives a stub container from a container's history and the calls of its plan."""

    def __init__(
        self, histories: dict[str, ContainerHistory], calls: list[PlannedCall], options: Options
    ) -> None:
        self._calls, self._options = calls, options
        self._resource_planner = ResourcePlanner(histories, calls, can_serve=options.only != "am")
        self._retry_contexts: dict[str, Fields] = {
            start.get("container_token", {}).get("container"): context
            for call in calls
            for start in call.step.request.get("start_container_request", ())
            if (context := start.get("container_launch_context", {}).get("container_retry_context"))
        }
        # For each call, the index of the previous recorded call with the same method, or -1.
        self._previous_indexes: list[int] = []
        last_index_by_method: dict[str, int] = {}
        for index, call in enumerate(calls):
            self._previous_indexes.append(last_index_by_method.get(call.step.method, -1))
            if not call.synthetic_reason:
                last_index_by_method[call.step.method] = index

    def build_stub(self, history: ContainerHistory) -> StubContainer:
        """Return a stub that behaves as the program of `history` did.

        If the node failed the container before its program ran, the stub exits with 0.
        """
        calls, resources = self._calls, self._resource_planner.plan_resources(history)
        start = calls[history.start_requested.index].step if history.start_requested is not None else None
        remaining_time = (calls[-1].step.at - calls[history.first_seen.index].step.at) / self._options.speed
        unassigned = resources.stubbed - history.localization.reported_resources.keys()
        stub = StubContainer(
            sleep_seconds=math.ceil(remaining_time) + _EXTRA_SLEEP_SECONDS,
            resources=resources,
            unassigned_resources=unassigned if self._has_idle_localizer(history) else frozenset(),
            should_keep_service_data=start is not None and has_remote_error(start.answer, _AUX_SERVICE_ERROR),
            skip_reason=self._find_skip_reason(history, resources),
        )
        if not history.has_exited_unprompted:
            return stub
        if has_failed_localization(history) or has_link_error(history) or has_script_error(history):
            return replace(stub, sleep_seconds=0, exit_status=0)
        return self._add_program_exit(stub, history)

    def _add_program_exit(self, stub: StubContainer, history: ContainerHistory) -> StubContainer:
        """Return `stub` with the program's exit statuses, and its run time divided among the launches."""
        assert history.exit
        status, context = history.exit.status, self._retry_contexts.get(history.id, {})
        retried_statuses = []
        if context.get("retry_policy", "NEVER_RETRY") != "NEVER_RETRY":
            failed_statuses = list_failed_launches(history.exit.diagnostics)
            retried_statuses = failed_statuses[:-1] if status else failed_statuses
        retry_count, interval = len(retried_statuses), max(context.get("retry_interval", 0), 0) / 1000
        run_time = self._compute_run_time(history) - retry_count * interval / self._options.speed
        return replace(
            stub,
            sleep_seconds=max(run_time, 0.0) / (retry_count + 1),
            exit_status=status,
            retried_statuses=tuple(retried_statuses),
            retry_interval=min(interval, self._options.timeout),
            should_keep_malformed_resources=False,
        )

    def _find_skip_reason(self, history: ContainerHistory, resources: ResourcePlan) -> str | None:
        """Return why no input of the replay can cause the container's exit, or None if one may."""
        localization = history.localization
        if history.exit and history.exit.status in MEMORY_LIMIT_STATUSES and not self._options.real_commands:
            return SKIP_MEMORY_KILL
        if not has_failed_localization(history) or localization.failure or resources.has_source_fault:
            return None
        if any(map(is_malformed_resource, localization.declared_resources)):
            return None
        is_downloaded = resources.served and not resources.stubbed and not has_source_error(history)
        return None if is_downloaded else SKIP_UNRECORDED_FETCH

    def _has_idle_localizer(self, history: ContainerHistory) -> bool:
        """Return True if, after a recorded start, several heartbeats received LIVE without a resource."""
        if history.start_requested is None or self._calls[history.start_requested.index].synthetic_reason:
            return False
        responses = [
            self._calls[heartbeat.index].step.response for heartbeat in history.localization.heartbeats
        ]
        return responses.count({"action": "LIVE"}) > 1

    def _compute_run_time(self, history: ContainerHistory) -> float:
        """Return the stub's sleep time: until the last response that did not yet report the exit.

        Each update or signal adds time, because it needs the container to be running.
        """
        assert history.exit
        start_time = max(
            [history.start_requested or history.first_seen, *history.localization.fetched.values()]
        ).timestamp
        poll_index = self._previous_indexes[history.exit.position.index]
        poll_time = self._calls[poll_index].step.at if poll_index > history.first_seen.index else 0.0
        running_times = [
            position.timestamp
            for position in (history.last_running, *history.operations)
            if position is not None
        ]
        end_time = max([start_time, poll_time - _NODE_HEARTBEAT_INTERVAL, *running_times])
        if history.interrupted is not None:
            end_time = min(
                end_time, max(history.interrupted.timestamp - _NODE_HEARTBEAT_INTERVAL, start_time)
            )
        return (end_time - start_time) / self._options.speed + 2 * CONTAINER_STARTUP_TIME * len(
            history.operations
        )
