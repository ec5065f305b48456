"""The history of one container, from its grant to its exit."""

from dataclasses import dataclass, field
from typing import NamedTuple

from yarnsniff.yarn.attempts import Grant
from yarnsniff.yarn.events import ContainerCall, ContainerStatusReported, LocalizerHeartbeat, StatusSource
from yarnsniff.yarn.exit_status import STOP_SIGNAL_STATUSES, ContainerExitStatus
from yarnsniff.yarn.position import Position
from yarnsniff.yarn.protocols import READ_ONLY_NODE_METHODS, Fields, Method
from yarnsniff.yarn.records import ContainerUpdate, Resource, ResourceLocation

_MAX_EXIT_COUNT = 4  # distinct statuses; the node and the ResourceManager can report different ones


class ContainerExit(NamedTuple):
    status: int
    diagnostics: str
    position: Position
    source: StatusSource

    @property
    def is_from_rm(self) -> bool:
        return self.source is StatusSource.ALLOCATE


class RecordedUpdate(NamedTuple):
    update: ContainerUpdate
    position: Position


@dataclass(slots=True)
class LocalizationHistory:
    node_address: str | None = None  # the server of the heartbeats
    heartbeats: list[Position] = field(default_factory=list)
    declared_resources: list[Fields] = field(default_factory=list)  # the launch context's entries
    reported_resources: dict[ResourceLocation, Fields] = field(default_factory=dict)  # in any heartbeat
    fetched: dict[ResourceLocation, Position] = field(default_factory=dict)
    failure: Position | None = None
    first_download: Position | None = None  # the first and last heartbeats that assign or report a download
    last_download: Position | None = None
    is_incomplete: bool = False  # that last heartbeat has a new, pending or failed download


@dataclass(slots=True)
class ContainerHistory:
    """Each position is that of the first call that shows the step, unless its name says otherwise."""

    id: str
    first_seen: Position
    last_seen: Position
    exists: bool = False  # false for an id that was used but, as far as the calls show, never granted
    is_am: bool = False  # according to its token
    is_known_to_node: bool = False
    node_id: str | None = None
    resource: Resource | None = None
    priority: int | None = None  # according to its token
    grant: Grant | None = None
    start_requested: Position | None = None
    started: Position | None = None
    first_running: Position | None = None
    last_running: Position | None = None
    last_scheduled: Position | None = None  # the last status with sub-state SCHEDULED: not yet launched
    reported_launched: Position | None = None  # the first with sub-state RUNNING
    stopped: Position | None = None
    released: Position | None = None
    exits: tuple[ContainerExit, ...] = ()
    updates: tuple[RecordedUpdate, ...] = ()
    operations: tuple[Position, ...] = ()  # calls that need it running, such as an update or a signal
    methods: tuple[str, ...] = ()  # of the calls that name it
    _localization: LocalizationHistory | None = None

    @property
    def localization(self) -> LocalizationHistory:
        """Allocated on first use, because most containers in a ResourceManager's traffic have none."""
        if self._localization is None:
            self._localization = LocalizationHistory()
        return self._localization

    @property
    def memory(self) -> int:
        """Its size in MB, or 0 if no call shows it."""
        return self.resource.memory if self.resource else 0

    @property
    def exit(self) -> ContainerExit | None:
        return self.exits[0] if self.exits else None

    @property
    def ended(self) -> Position | None:
        """Its stop or its exit, whichever came first."""
        return min(filter(None, (self.stopped, self.exit and self.exit.position)), default=None)

    @property
    def launched(self) -> Position | None:
        """The end of its last download or, if it was not launched then, the node's report of the launch.

        None if the calls show neither, or if it was launched before the capture began.
        """
        history, scheduled = self.localization, self.last_scheduled
        if history.failure:
            return None
        downloaded = history.last_download
        if downloaded and (history.is_incomplete or (scheduled and downloaded < scheduled)):
            downloaded = None
        reported = self.reported_launched if self.start_requested or scheduled else None
        launched = min(filter(None, (downloaded, reported)), default=None)
        return None if launched and self.ended and self.ended < launched else launched

    @property
    def has_exited_unprompted(self) -> bool:
        """True if its process or its localization ended it, rather than the AM or the cluster."""
        if self.exit is None or (self.stopped is not None and self.exit.status in STOP_SIGNAL_STATUSES):
            return False
        return self.exit.status >= 0 or self.exit.status == ContainerExitStatus.INVALID

    @property
    def interrupted(self) -> Position | None:
        """The first stop, release or failed download."""
        return min(filter(None, (self.stopped, self.released, self.localization.failure)), default=None)

    def record_method(self, method: str) -> None:
        if method not in self.methods:
            self.methods += (method,)

    def apply_call(self, call: ContainerCall, position: Position) -> None:
        self.record_method(call.method)
        if call.local_resources:
            self.localization.declared_resources += call.local_resources
        if call.token:
            self.exists, self.is_am, self.priority = True, call.token.is_am, call.token.priority
            if self.grant is None:
                self.resource = call.token.resource
        if call.method == Method.START_CONTAINERS:
            self.start_requested = self.start_requested or position
        if not call.is_accepted:
            return
        self.exists = self.is_known_to_node = True
        if call.method == Method.START_CONTAINERS:
            self.started = self.started or position
        elif call.method == Method.STOP_CONTAINERS:
            self.stopped = self.stopped or position
        elif call.method not in READ_ONLY_NODE_METHODS:
            self.operations += (position,)

    def apply_status(
        self, event: ContainerStatusReported, position: Position, max_length: int | None
    ) -> None:
        """Apply a status, and retain at most `max_length` characters of its diagnostics."""
        status = event.status
        self.node_id, self.resource = self.node_id or event.node_id, self.resource or status.resource
        if status.exit_status is None:
            self.first_running, self.last_running = self.first_running or position, position
            if status.sub_state == "RUNNING":
                self.reported_launched = self.reported_launched or position
            elif status.sub_state == "SCHEDULED" and not self.reported_launched:
                self.last_scheduled = position
        elif len(self.exits) < _MAX_EXIT_COUNT and all(
            each.status != status.exit_status for each in self.exits
        ):
            self.exists = True
            self.exits += (
                ContainerExit(status.exit_status, status.diagnostics[:max_length], position, event.source),
            )

    def apply_heartbeat(self, heartbeat: LocalizerHeartbeat, position: Position) -> None:
        self.record_method(Method.LOCALIZER_HEARTBEAT)
        history = self.localization
        history.heartbeats.append(position)
        history.node_address = heartbeat.node_address
        if heartbeat.fetches or heartbeat.action != "DIE":
            self.exists = self.is_known_to_node = True
        if heartbeat.fetches or heartbeat.assigned_resources:
            history.first_download, history.last_download = history.first_download or position, position
            history.is_incomplete = bool(heartbeat.assigned_resources) or any(
                fetch.status != "FETCH_SUCCESS" for fetch in heartbeat.fetches
            )
        for resource in (*(fetch.resource for fetch in heartbeat.fetches), *heartbeat.assigned_resources):
            if "resource" in resource.fields:
                history.reported_resources.setdefault(resource.location, resource.fields)
        for fetch in heartbeat.fetches if heartbeat.is_accepted else ():
            if fetch.status == "FETCH_SUCCESS":
                history.fetched.setdefault(fetch.resource.location, position)
            elif fetch.status == "FETCH_FAILURE":
                history.failure = history.failure or position

    def truncate(self, max_count: int) -> None:
        """Retain the last `max_count` updates, operations and heartbeats, and no resource records."""
        self.updates, self.operations = self.updates[-max_count:], self.operations[-max_count:]
        if history := self._localization:
            del history.heartbeats[:-max_count]
            history.declared_resources.clear()
            history.reported_resources.clear()
            history.fetched.clear()
