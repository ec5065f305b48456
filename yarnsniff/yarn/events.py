"""What one call shows about applications, containers and nodes.

Events are plain data that can be pickled. They refer to no call, and their text is already masked.
"""

from enum import StrEnum

from yarnsniff.immutable import immutable
from yarnsniff.yarn.protocols import Fields
from yarnsniff.yarn.records import (
    AllocateRequest,
    AllocateResponse,
    ApplicationReport,
    ContainerStatus,
    ContainerToken,
    FetchStatus,
    LocalResource,
    SerializedException,
)


@immutable
class Event:
    pass


@immutable
class ApplicationSubmitted(Event):
    application_id: str
    name: str
    queue: str
    user: str
    application_type: str = ""


@immutable
class ApplicationReported(Event):
    report: ApplicationReport
    is_listed: bool  # one of a list, rather than requested by its id


@immutable
class KillRequested(Event):
    application_id: str
    diagnostics: str


@immutable
class DagFailed(Event):
    """A Tez AM reported a failed DAG. In a session, its application goes on."""

    dag_id: str
    diagnostics: str


@immutable
class AttemptEvent(Event):
    attempt_key: str  # the attempt id or, until that is known, the application id or the AM's address


@immutable
class AmRegistered(AttemptEvent):
    queue: str


@immutable
class AmFinished(AttemptEvent):
    """The AM sent its final status, whether or not the ResourceManager accepted the call."""

    final_status: str
    diagnostics: str


@immutable
class Allocation(AttemptEvent):
    """An `allocate` call that succeeded or, with `response` None, whose result is unknown."""

    am_address: str
    request: AllocateRequest
    response: AllocateResponse | None


@immutable
class AmCommandReceived(AttemptEvent):
    """A ResourceManager before 2.6 rejected an `allocate` under status SUCCESS."""

    command: str


@immutable
class RequestRejected(AttemptEvent):
    """The scheduler rejected an update request or a scheduling request."""

    reason: str


@immutable
class ContainerEvent(Event):
    container_id: str


@immutable
class ContainerReferenced(ContainerEvent):
    """An `allocate` request named the container, whatever the result of the call."""


@immutable
class PreemptionRequested(ContainerEvent):
    pass


@immutable
class ContainerCall(ContainerEvent):
    """A call to a NodeManager named the container."""

    method: str
    is_accepted: bool  # also true if the result is unknown
    token: ContainerToken | None
    local_resources: tuple[Fields, ...]  # entries with `key` and `value`


@immutable
class LaunchRequested(ContainerEvent):
    """A `startContainers` request had the container's command, whatever the result of the call."""

    command: str


@immutable
class ContainerCallFailed(ContainerEvent):
    """A NodeManager listed the container in `failed_requests`, under status SUCCESS."""

    exception: SerializedException


class StatusSource(StrEnum):
    """The message that carried a container status."""

    ALLOCATE = "allocate"
    NODE_QUERY = "node query"
    NODE_HEARTBEAT = "node heartbeat"


@immutable
class ContainerStatusReported(ContainerEvent):
    status: ContainerStatus
    source: StatusSource
    node_id: str | None = None


@immutable
class LocalizerHeartbeat(ContainerEvent):
    node_address: str | None
    is_accepted: bool  # also true if the result is unknown
    fetches: tuple[FetchStatus, ...]
    assigned_resources: tuple[LocalResource, ...]
    action: str | None  # LIVE or DIE; None without a response


@immutable
class NodeEvent(Event):
    node_id: str


@immutable
class NodeHeartbeat(NodeEvent):
    interval: float | None  # seconds until the next one, as the ResourceManager sets it


@immutable
class NodeStateReported(NodeEvent):
    state: str  # a value of Hadoop's NodeState, such as NEW, UNHEALTHY, LOST or SHUTDOWN
    health_report: str = ""
    is_listed: bool = False  # one of a list, which also has nodes that were lost long ago


@immutable
class NodeActionReceived(NodeEvent):
    action: str  # RESYNC, REBOOT or SHUTDOWN
    message: str
