"""The immutable model of a recorded cluster. All times are seconds since the start of the recording.

Calls, containers and the steps of attempts are usually spooled: iterate over them, and do not copy them.
"""

from collections.abc import Sequence
from dataclasses import field
from enum import StrEnum
from functools import cache

from yarnsniff.immutable import immutable
from yarnsniff.replay.session.bodies import find_messages
from yarnsniff.replay.session.model import Session, SessionMethod, Step
from yarnsniff.schema import load_era
from yarnsniff.yarn import ids
from yarnsniff.yarn.decoding.legacy import CURRENT_ERA
from yarnsniff.yarn.protocols import Fields, Role

CLIENT_PROTOCOL = "org.apache.hadoop.yarn.api.ApplicationClientProtocolPB"
ADMIN_PROTOCOL = "org.apache.hadoop.yarn.server.api.ResourceManagerAdministrationProtocolPB"
TRACKER_PROTOCOL = "org.apache.hadoop.yarn.server.api.ResourceTrackerPB"
SUBMISSION_CONTEXT = "application_submission_context"
DEFAULT_HEARTBEAT_INTERVAL = 1.0
DEFAULT_QUEUE = "default"


class NodeChangeKind(StrEnum):
    REGISTER = "register"  # a second one is a restart of the NodeManager
    UNHEALTHY = "unhealthy"
    HEALTHY = "healthy"
    SILENT = "silent"  # it stops sending heartbeats
    RESUME = "resume"
    UNREGISTER = "unregister"


@immutable
class NodeChange:
    at: float
    kind: NodeChangeKind
    health_report: str | None = None
    resource: Fields | None = None  # of a registration, if it differs from the node's
    keeps_containers: bool = False  # a restart with recovery


@immutable
class Node:
    """A NodeManager. Unless its first change is a registration, it registers before the replay starts."""

    id: str  # HOST:PORT, to which a replay never connects
    resource: Fields  # a ResourceProto
    version: str | None = None
    rack: str | None = None
    labels: tuple[str, ...] = ()
    heartbeat_interval: float = DEFAULT_HEARTBEAT_INTERVAL
    changes: tuple[NodeChange, ...] = ()
    commands: tuple[str, ...] = ()  # the distinct RESYNC and SHUTDOWN actions that it received
    state: str | None = None  # its NodeState at the end; None if the recording does not show it

    @property
    def host(self) -> str:
        return self.id.rpartition(":")[0]

    @property
    def has_disruption(self) -> bool:
        """True if it changes after its first registration, which may end or hide its containers."""
        return len(self.changes) > (not self.is_registered_at_start)

    @property
    def is_registered_at_start(self) -> bool:
        return not self.changes or self.changes[0].kind is not NodeChangeKind.REGISTER


@immutable
class ContainerRun:
    """A container on its node. It has an end only if the ResourceManager did not order that end."""

    id: str
    node: str | None = None
    started: float = 0.0
    ended: float | None = None
    exit_status: int = 0
    diagnostics: str | None = None
    is_am: bool = False


@immutable
class ClientCall:
    """A call to the client or admin port. Its response has only the fields that are compared."""

    step: Step
    user: str | None = None


@immutable
class Application:
    id: str
    submission: ClientCall
    is_assumed: bool = False  # it was submitted before the recording, so `submission` is reconstructed
    state: str | None = None  # FINISHED, FAILED, KILLED, or ACTIVE at the end; None if that is not shown
    # From its getApplicationReport calls: the seconds from the submission to the last one in which a limit
    # kept it from being activated, and whether it was activated in the last of all. None without such calls.
    activation_wait: float = 0.0
    is_activated: bool | None = None
    attempts: tuple[Session, ...] = ()  # the AM's calls to the ResourceManager, and a kill
    containers: Sequence[ContainerRun] = ()

    @property
    def context(self) -> Fields:
        """The ApplicationSubmissionContextProto."""
        context: Fields = self.submission.step.request.get(SUBMISSION_CONTEXT, {})
        return context

    @property
    def is_managed(self) -> bool:
        return not self.context.get("unmanaged_am")

    @property
    def queue(self) -> str:
        return get_queue_path(self.context.get("queue") or DEFAULT_QUEUE)


ACTIVE_STATE = "ACTIVE"
PLACED_STATES = ("ACCEPTED", "RUNNING", "FINISHED")  # a report's queue has accepted the application
NOT_ACTIVATED_DIAGNOSTICS = "is not yet activated"  # in the report of an application that a limit holds back


@immutable
class Queue:
    """A queue of the recorded scheduler. Capacities are percentages of the parent; None means unknown."""

    path: str  # such as root.batch.nightly
    capacity: float | None = None
    max_capacity: float | None = None
    max_am_percent: float | None = None
    max_user_am_percent: float | None = None  # of the cluster's memory, for the AMs of one user


@immutable
class SchedulerSettings:
    """What the recording shows of the ResourceManager's configuration. None means unknown."""

    min_allocation_mb: int | None = None
    max_allocation_mb: int | None = None
    max_allocation_vcores: int | None = None
    max_priority: int | None = None
    node_expiry: float | None = None  # seconds without a heartbeat until a node is lost
    container_expiry: float | None = None  # seconds until a granted container that is not started expires
    counts_vcores: bool = False  # the scheduler limits vcores as well as memory
    preemption_wait: float | None = (
        None  # seconds from a preemption message to the kill; None if none occurred
    )


@immutable
class ClusterSession:
    """The traffic of one ResourceManager. Any subset of its nodes, applications and calls is also valid."""

    duration: float
    nodes: tuple[Node, ...] = ()
    applications: tuple[Application, ...] = ()
    calls: Sequence[ClientCall] = ()  # all but each application's first submission
    queues: tuple[Queue, ...] = ()
    scheduler: SchedulerSettings = field(default_factory=SchedulerSettings)
    assumptions: tuple[str, ...] = ()  # what the recording did not show, and what replaces it
    recorded: str | None = None  # the start time, in ISO 8601
    restarts: tuple[float, ...] = ()  # when the ResourceManager restarted or failed over


def get_queue_path(name: str) -> str:
    """Return the queue `name` with the prefix `root.`, which clients and old releases omit."""
    return name if name.partition(".")[0] == "root" else f"root.{name}"


def get_queue_name(path: str) -> str:
    """Return the last component of the queue `path`, which is all that old releases report or accept."""
    return path.rpartition(".")[2]


@cache
def get_cluster_methods() -> dict[str, SessionMethod]:
    """Return the methods of the client, admin and resource tracker protocols, by name."""
    schema, methods = load_era(CURRENT_ERA), {}
    for protocol in (CLIENT_PROTOCOL, ADMIN_PROTOCOL, TRACKER_PROTOCOL):
        for name in schema.get_service(protocol).methods_by_name:
            method = schema.get_method(protocol, name)
            assert method
            methods[name] = SessionMethod(Role.CLIENT, protocol, method.request_type, method.response_type)
    return methods


def find_application_id(call: ClientCall) -> str | None:
    """Return the recorded application that the request of `call` names, if any."""
    descriptor = get_cluster_methods()[call.step.method].request_type.descriptor
    type_names = ("ApplicationIdProto", "ApplicationAttemptIdProto", "ContainerIdProto")
    return ids.get_application_id(str(next(find_messages(descriptor, call.step.request, *type_names), "")))
