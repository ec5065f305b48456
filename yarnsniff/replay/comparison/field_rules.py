"""How each field of a response is compared. A rule for a message applies to all of its fields."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

from yarnsniff.replay.comparison.tolerances import ToleranceKind
from yarnsniff.yarn.protocols import Fields


class FieldClass(Enum):
    VALUE = auto()  # the values must be equal
    DEDICATED = auto()  # compared as part of a call's result, a grant, an update, an exit or the headroom
    EXCEPTION = auto()  # never a difference


class FieldRule(NamedTuple):
    field_class: FieldClass = FieldClass.VALUE
    default: object = None  # the value that an absent field has
    is_optional: bool = False  # some releases never set it, so it is compared only if both sides have it
    tolerance: ToleranceKind | None = None  # reported if the values of an exception differ
    convert: Callable[[Any], Any] | None = None  # maps one value to a scalar, or to None to omit it


def _format_custom_resource(entry: Fields) -> str | None:
    """Return "NAME=AMOUNT", or None for an amount of 0 or an entry that repeats the memory or the vcores."""
    name, amount = entry.get("key"), entry.get("value")
    return f"{name}={amount}" if amount and name not in ("memory-mb", "vcores") else None


def _add_prefix(prefix: str, rules: dict[str, FieldRule]) -> dict[str, FieldRule]:
    return {f"{prefix}.{path}": rule for path, rule in rules.items()}


VALUE = FieldRule()
_OPTIONAL = FieldRule(is_optional=True)
_DEDICATED = FieldRule(FieldClass.DEDICATED)
_EXECUTION_TYPE = FieldRule(default="GUARANTEED")
_CUSTOM_RESOURCES = FieldRule(convert=_format_custom_resource)
# Ids, addresses, paths, times, tokens and keys differ in every run, so they are not reported.
_RUN_SPECIFIC = FieldRule(FieldClass.EXCEPTION)
_CLUSTER = FieldRule(FieldClass.EXCEPTION, tolerance=ToleranceKind.CLUSTER)
_MESSAGE = FieldRule(FieldClass.EXCEPTION, tolerance=ToleranceKind.MESSAGE)
_TIMING = FieldRule(FieldClass.EXCEPTION, tolerance=ToleranceKind.TIMING)
_REPLAY = FieldRule(FieldClass.EXCEPTION, tolerance=ToleranceKind.REPLAY)
_UNKNOWN = FieldRule(FieldClass.EXCEPTION, tolerance=ToleranceKind.UNKNOWN_FIELD)

_CONTAINER = {
    "id": _DEDICATED,
    "priority": _DEDICATED,
    "allocation_request_id": _DEDICATED,
    "resource.memory": _DEDICATED,
    "resource.virtual_cores": _DEDICATED,
    "resource.resource_value_map": _CUSTOM_RESOURCES,
    "execution_type": _EXECUTION_TYPE,
    "version": FieldRule(default=0),
    "allocation_tags": VALUE,
    "state": _OPTIONAL,  # this and the next exist only before RPC version 9
    "container_status": _TIMING,
    "nodeId": _RUN_SPECIFIC,
    "node_http_address": _RUN_SPECIFIC,
    "exposed_ports": _RUN_SPECIFIC,
    "container_token": _RUN_SPECIFIC,
}
_CONTAINER_STATUS = {
    "container_id": _DEDICATED,
    "state": _DEDICATED,
    "exit_status": _DEDICATED,
    "executionType": _EXECUTION_TYPE,
    "diagnostics": _MESSAGE,
    "capability": _TIMING,  # a node applies an update asynchronously
    "container_sub_state": _TIMING,
    "container_attributes": _RUN_SPECIFIC,
}
_REQUEST_SIZE = {"memory": VALUE, "virtual_cores": VALUE, "resource_value_map": _CUSTOM_RESOURCES}

# By the dotted path of the field in any response of a session.
FIELD_RULES: dict[str, FieldRule] = {
    # registerApplicationMaster
    "containers_from_previous_attempts": FieldRule(convert=lambda container: container.get("id")),
    "maximumCapability": _CLUSTER,
    "minimumCapability": _CLUSTER,
    "scheduler_resource_types": _CLUSTER,
    "resource_types": _CLUSTER,
    "resource_profiles": _CLUSTER,
    "queue": _REPLAY,
    "application_ACLs": _REPLAY,
    "client_to_am_token_master_key": _RUN_SPECIFIC,
    "nm_tokens_from_previous_attempts": _RUN_SPECIFIC,
    # allocate
    "a_m_command": _DEDICATED,
    **_add_prefix("allocated_containers", _CONTAINER),
    **_add_prefix("completed_container_statuses", _CONTAINER_STATUS),
    "updated_containers.update_type": _DEDICATED,
    **_add_prefix("updated_containers.container", _CONTAINER),
    "update_errors.reason": _DEDICATED,
    "update_errors.current_container_version": _OPTIONAL,
    "update_errors.update_request.container_id": _DEDICATED,
    "update_errors.update_request.container_version": _OPTIONAL,
    "update_errors.update_request.update_type": _OPTIONAL,
    "update_errors.update_request.execution_type": _OPTIONAL,
    "update_errors.update_request.capability": _CLUSTER,  # the scheduler may have rounded it
    "increased_containers.container_id": VALUE,
    **_add_prefix("increased_containers.capability", _REQUEST_SIZE),
    "increased_containers.container_token": _RUN_SPECIFIC,
    "decreased_containers.container_id": VALUE,
    **_add_prefix("decreased_containers.capability", _REQUEST_SIZE),
    "rejected_scheduling_requests.reason": VALUE,
    "rejected_scheduling_requests.request.allocationRequestId": FieldRule(default=0),
    "rejected_scheduling_requests.request.priority": _OPTIONAL,
    "rejected_scheduling_requests.request.executionType": _OPTIONAL,
    "rejected_scheduling_requests.request.allocationTags": _OPTIONAL,
    "rejected_scheduling_requests.request.placementConstraint": _OPTIONAL,
    "rejected_scheduling_requests.request.resourceSizing.numAllocations": _OPTIONAL,
    "rejected_scheduling_requests.request.resourceSizing.resources": _CLUSTER,
    "preempt.strictContract.container.id": VALUE,
    "preempt.contract.container.id": VALUE,
    "preempt.contract.resource": _CLUSTER,
    "application_priority": _CLUSTER,  # a queue has a default, the RM a maximum, and clients can change it
    "limit.memory": _DEDICATED,
    "limit.virtual_cores": _CLUSTER,
    "limit.resource_value_map": _CLUSTER,
    "enhanced_headroom": _CLUSTER,
    "num_cluster_nodes": _CLUSTER,
    "updated_nodes": _CLUSTER,  # a node's failure shows in the exits of its containers
    "response_id": _RUN_SPECIFIC,
    "nm_tokens": _RUN_SPECIFIC,
    "am_rm_token": _RUN_SPECIFIC,
    "collector_info": _RUN_SPECIFIC,
    # finishApplicationMaster and forceKillApplication
    "isUnregistered": _REPLAY,  # true at once for an unmanaged AM
    "is_kill_completed": _TIMING,
    # NodeManager calls
    "succeeded_requests": _DEDICATED,
    "failed_requests.container_id": _DEDICATED,
    "failed_requests.exception.class_name": _DEDICATED,
    "failed_requests.exception.message": _MESSAGE,
    "failed_requests.exception.trace": _RUN_SPECIFIC,
    "failed_requests.exception.cause.class_name": _OPTIONAL,
    "failed_requests.exception.cause.message": _MESSAGE,
    "failed_requests.exception.cause.trace": _RUN_SPECIFIC,
    "failed_requests.exception.cause.cause": _MESSAGE,
    **_add_prefix("status", _CONTAINER_STATUS),
    "cntn_localization_statuses.container_id": _DEDICATED,
    "cntn_localization_statuses.localization_statuses.localization_state": _DEDICATED,
    "cntn_localization_statuses.localization_statuses.resource_key": _REPLAY,
    "cntn_localization_statuses.localization_statuses.diagnostics": _MESSAGE,
    "services_meta_data": _CLUSTER,
    # localizer heartbeats
    "action": _DEDICATED,
    "resources.resource": _DEDICATED,
    "resources.destination_directory": _RUN_SPECIFIC,
}
_PARENT_PATHS = frozenset(
    path.rsplit(".", depth)[0] for path in FIELD_RULES for depth in range(1, path.count(".") + 1)
)


def get_field_rule(path: str) -> FieldRule | None:
    """Return the rule of `path`, or None if its fields have rules of their own. The default is VALUE."""
    if path in _PARENT_PATHS:
        return None
    return FIELD_RULES.get(path) or (_UNKNOWN if path.rpartition(".")[2].isdigit() else VALUE)
