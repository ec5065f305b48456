"""Immutable forms of YARN's protobuf records, the same for every release. Ids are in their text form."""

from typing import NamedTuple

from yarnsniff.immutable import immutable
from yarnsniff.yarn.protocols import Fields

ANY_LOCATION = "*"
TERMINAL_APPLICATION_STATES = ("FINISHED", "FAILED", "KILLED")


class Resource(NamedTuple):
    memory: int = 0  # MB
    vcores: int = 0
    others: tuple[tuple[str, int], ...] = ()  # the non-zero amounts of other types, such as yarn.io/gpu

    @property
    def amounts(self) -> dict[str, int]:
        """The amount of each resource type, by the unit or the name that is printed after it."""
        return {"MB": self.memory, "vcores": self.vcores, **dict(self.others)}

    def __str__(self) -> str:
        shown = (item for item in self.amounts.items() if item[0] != "vcores" or self.vcores > 1)
        return " and ".join(f"{amount} {name}" for name, amount in shown)


class SchedulerRequestKey(NamedTuple):
    """Identifies a request in the scheduler, and the containers that are granted for it."""

    priority: int
    allocation_request_id: int = 0  # absent, -1 and 0 are equivalent

    def __str__(self) -> str:
        suffix = f", request {self.allocation_request_id}" if self.allocation_request_id else ""
        return f"priority {self.priority}{suffix}"


@immutable
class ResourceRequest:
    """An ask for any location, or a scheduling request. It replaces the previous one with the same key."""

    key: SchedulerRequestKey
    resource: Resource
    container_count: int  # the total that is outstanding, not an increment
    node_label: str = ""
    strict_locations: tuple[str, ...] | None = None  # its hosts and racks, if `relax_locality` is false

    @property
    def is_constrained(self) -> bool:
        """True if only some nodes can satisfy it."""
        return bool(self.node_label) or self.strict_locations is not None


@immutable
class AllocatedContainer:
    container_id: str
    key: SchedulerRequestKey
    resource: Resource
    node_id: str
    has_priority: bool  # Avro's containers have none
    has_request_id: bool  # releases up to 2.8 do not return `allocation_request_id`


@immutable
class ContainerUpdate:
    """The ResourceManager's result for an update request: either `update_type` or `error` is set."""

    container_id: str
    update_type: str | None = None
    resource: Resource | None = None
    error: str | None = None


@immutable
class ContainerStatus:
    container_id: str
    exit_status: int | None  # None until the container is complete
    diagnostics: str = ""
    resource: Resource | None = None
    sub_state: str = ""  # from 2.9: SCHEDULED until it is launched, then RUNNING


@immutable
class ContainerToken:
    """The claims of a container token that describe the container."""

    resource: Resource
    priority: int | None
    is_am: bool


@immutable
class AllocateRequest:
    resource_requests: tuple[ResourceRequest, ...] = ()
    released_ids: tuple[str, ...] = ()
    updated_ids: tuple[str, ...] = ()
    blacklist_additions: tuple[str, ...] = ()
    blacklist_removals: tuple[str, ...] = ()


@immutable
class AllocateResponse:
    response_id: int | None = None
    allocated_containers: tuple[AllocatedContainer, ...] = ()
    updates: tuple[ContainerUpdate, ...] = ()
    headroom: Resource | None = None
    node_count: int | None = None


@immutable
class ApplicationReport:
    application_id: str
    name: str
    queue: str
    user: str
    state: str
    final_status: str  # UNDEFINED, SUCCEEDED, FAILED, KILLED or ENDED
    diagnostics: str
    attempt_number: int
    start_time: float  # by the ResourceManager's clock
    application_type: str = ""

    @property
    def has_ended(self) -> bool:
        return self.state in TERMINAL_APPLICATION_STATES


class SerializedException(NamedTuple):
    class_name: str | None = None  # 2.2 sends none
    message: str = ""


class ResourceLocation(NamedTuple):
    """The parts of a local resource's URL that the AM and the localizer write identically."""

    host: str
    path: str


@immutable
class LocalResource:
    location: ResourceLocation
    file: str  # the URL's path as it was sent
    fields: Fields  # the whole record, because replay re-sends malformed ones


@immutable
class FetchStatus:
    resource: LocalResource
    status: str  # FETCH_PENDING, FETCH_SUCCESS or FETCH_FAILURE
    exception: SerializedException
