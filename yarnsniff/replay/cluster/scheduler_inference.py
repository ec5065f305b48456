"""Infers the queues and the scheduler's settings from the responses in a recording."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from yarnsniff.replay.cluster.model import (
    PLACED_STATES,
    Application,
    Node,
    Queue,
    SchedulerSettings,
    get_queue_name,
    get_queue_path,
)
from yarnsniff.replay.planning.preemption import has_preemption_request
from yarnsniff.replay.session.model import Step
from yarnsniff.yarn.exit_status import ContainerExitStatus
from yarnsniff.yarn.protocols import Fields, Method
from yarnsniff.yarn.records import ApplicationReport

_AM_LIMIT_PATTERN = re.compile(r"Queue Resource Limit for AM = <memory:(\d{1,12})")
_USER_AM_LIMIT_PATTERN = re.compile(
    r"User's AM resource limit exceeded.{1,1000}?User AM Resource Limit of the queue = <memory:(\d{1,12})"
)
_MAX_MIN_ALLOCATION = 1024  # MB, the default
_LAB_MIN_ALLOCATION = 128  # MB
_EXPIRY_FRACTION = 0.75  # the RM checks three times per expiry interval, so a loss takes up to 4/3 of it
_EXPIRED_DIAGNOSTICS = "Container expired since it was unused"
_DEFAULT_PREEMPTION_WAIT = 15.0  # seconds


class SchedulerInference:
    def __init__(self) -> None:
        self._queues: dict[str, Queue] = {}  # from getQueueInfo, by path
        self._used_paths: set[str] = set()  # the queues that had an application
        self._am_limits: dict[str, int] = {}  # MB, by queue path
        self._user_am_limits: dict[str, int] = {}  # likewise, if it kept an application from being activated
        self._target_paths: set[str] = set()  # the queues that an application was moved to
        self._reported_priorities: set[int] = set()
        self._registrations: list[Fields] = []  # the responses to AMs
        self._asked_sizes: set[int | None] = set()  # MB
        self._granted_sizes: set[int] = set()
        self._expired_lifetimes: list[float] = []
        self._preemptions: list[_Preemption] = []

    def add_attempt(self, steps: Sequence[Step]) -> None:
        self._expired_lifetimes += _iter_expired_lifetimes(steps)
        self._preemptions += filter(None, [_find_preemption(steps)])
        for step in steps:
            response = step.response
            if step.method == Method.REGISTER_AM:
                self._registrations.append(response)
            for container in response.get("allocated_containers", ()):
                self._granted_sizes.add(container.get("resource", {}).get("memory", 0))
            for ask in step.request.get("ask", ()):
                self._asked_sizes.add(ask.get("capability", {}).get("memory"))
            self._reported_priorities.add(response.get("application_priority", {}).get("priority", 0))

    def add_client_call(self, step: Step) -> None:
        self._reported_priorities.update(_iter_reported_priorities(step.response))
        if step.ok and "target_queue" in step.request:
            self._target_paths.add(get_queue_path(step.request["target_queue"]))

    def add_queue_info(self, info: Fields, parent_path: str | None = None) -> None:
        """Add the QueueInfoProto `info` and its children."""
        name = info.get("queueName", "")
        is_relative = parent_path and not name.startswith("root.")
        path = info.get("queuePath") or (f"{parent_path}.{name}" if is_relative else get_queue_path(name))
        partitions = info.get("queueConfigurationsMap", ())
        limits: Fields = next((each for each in partitions if not each.get("partitionName")), {})
        am_fraction = limits.get("queueConfigurations", {}).get("maxAMPercentage")
        fractions = (info.get("capacity"), info.get("maximumCapacity"), am_fraction)
        self._queues.setdefault(path, Queue(path, *map(_to_percent, fractions)))
        for child in info.get("childQueues", ()):
            self.add_queue_info(child, path)

    def add_report(self, report: ApplicationReport) -> None:
        if report.state in PLACED_STATES and report.queue:
            path = get_queue_path(report.queue)
            self._used_paths.add(path)
            if match := _AM_LIMIT_PATTERN.search(report.diagnostics):
                self._am_limits[path] = int(match[1])
            if match := _USER_AM_LIMIT_PATTERN.search(report.diagnostics):
                self._user_am_limits[path] = int(match[1])

    def build_queues(
        self,
        applications: Sequence[Application],
        nodes: Sequence[Node],
        assumptions: list[str],
    ) -> tuple[Queue, ...]:
        """Return the queues that accepted an application or were described, and append to `assumptions`."""
        names = {
            application.queue
            for application in applications
            if application.attempts or application.containers or application.is_assumed
        }
        names |= self._target_paths
        paths = {*self._queues, *self._used_paths}
        leaf_names = set(map(get_queue_name, paths))
        # A client may name a nested queue by its last component.
        paths |= {name for name in names if name.removeprefix("root.") not in leaf_names}
        queues = {path: self._queues.get(path, Queue(path)) for path in sorted(paths - {"root"})}
        total_memory = sum(node.resource.get("memory", 0) for node in nodes)
        for path, limit in self._am_limits.items():
            if total_memory and path in queues and queues[path].max_am_percent is None:
                queues[path] = replace(queues[path], max_am_percent=_to_percent(limit / total_memory))
                assumptions.append(f"The AM limit of {path} is {limit} MB, as a report's diagnostics state.")
        for path, limit in self._user_am_limits.items():
            if total_memory and path in queues:
                queues[path] = replace(queues[path], max_user_am_percent=_to_percent(limit / total_memory))
                assumptions.append(f"The user limit of {path} allows AMs of {limit} MB for each user.")
        if unknown_paths := [path for path, queue in queues.items() if queue.capacity is None]:
            assumptions.append(
                f"No response has the capacity of {', '.join(unknown_paths)}; on a lab target, such queues "
                "share their parent equally."
            )
        return tuple(queues.values())

    def build_settings(
        self, applications: Sequence[Application], expiry_times: Sequence[float]
    ) -> SchedulerSettings:
        """Return the settings that the responses imply. `expiry_times` are those of the lost nodes."""
        registrations, sizes, lifetimes = self._registrations, self._granted_sizes, self._expired_lifetimes
        max_capabilities = [
            each["maximumCapability"] for each in registrations if "maximumCapability" in each
        ]
        priorities = self._reported_priorities or {
            each.context.get("priority", {}).get("priority", 0) for each in applications
        }
        # A scheduler rounds a request up to a multiple of the minimum, so only a rounded one reveals it.
        is_rounded = bool(sizes - self._asked_sizes)
        increment = math.gcd(*sizes, _MAX_MIN_ALLOCATION)
        return SchedulerSettings(
            min_allocation_mb=increment if is_rounded or increment < _LAB_MIN_ALLOCATION else None,
            max_allocation_mb=max((each.get("memory", 0) for each in max_capabilities), default=0) or None,
            max_allocation_vcores=max((each.get("virtual_cores", 0) for each in max_capabilities), default=0)
            or None,
            max_priority=max(priorities, default=0) or None,
            node_expiry=round(_EXPIRY_FRACTION * min(expiry_times), 1) if expiry_times else None,
            container_expiry=round(_EXPIRY_FRACTION * min(lifetimes), 1) if lifetimes else None,
            counts_vcores=any("CPU" in each.get("scheduler_resource_types", ()) for each in registrations),
            preemption_wait=_infer_preemption_wait(self._preemptions),
        )


def _iter_reported_priorities(response: Fields) -> Iterator[int]:
    reports = (response.get("application_report", {}), *response.get("applications", ()))
    for priority in (response.get("applicationPriority"), *(each.get("priority") for each in reports)):
        if priority:
            yield priority.get("priority", 0)


def _iter_expired_lifetimes(steps: Iterable[Step]) -> Iterator[float]:
    """Yield the seconds from the grant of each expired container to its expiry."""
    grant_times: dict[str, float] = {}
    for step in steps:
        grant_times |= {each.get("id"): step.at for each in step.response.get("allocated_containers", ())}
        for status in step.response.get("completed_container_statuses", ()):
            grant_time = grant_times.pop(status.get("container_id"), None)
            if grant_time is not None and _EXPIRED_DIAGNOSTICS in status.get("diagnostics", ""):
                yield step.at - grant_time


class _Preemption(NamedTuple):
    wait: float  # seconds from an attempt's first preemption message until its last heartbeat without a kill
    has_kill: bool


def _find_preemption(steps: Iterable[Step]) -> _Preemption | None:
    message_time, previous_time = None, 0.0
    for step in steps:
        statuses = step.response.get("completed_container_statuses", ())
        if any(status.get("exit_status") == ContainerExitStatus.PREEMPTED for status in statuses):
            return _Preemption(
                _DEFAULT_PREEMPTION_WAIT if message_time is None else previous_time - message_time, True
            )
        if message_time is None and has_preemption_request(step.response):
            message_time = step.at
        previous_time = step.at
    return None if message_time is None else _Preemption(previous_time - message_time, False)


def _infer_preemption_wait(preemptions: list[_Preemption]) -> float | None:
    """Return the wait before the first kill or, without one, a wait that outlasts every warned attempt."""
    if killed := next((each for each in preemptions if each.has_kill), None):
        return round(killed.wait, 1)
    return (
        round(max(each.wait for each in preemptions) + _DEFAULT_PREEMPTION_WAIT, 1) if preemptions else None
    )


def _to_percent(fraction: object) -> float | None:
    return round(100 * fraction, 3) if isinstance(fraction, float | int) and 0 < fraction <= 1 else None
