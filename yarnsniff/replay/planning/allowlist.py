"""The allow-list of recorded request fields: what a replay may send to a target, and in which form.

A session is untrusted input. A field that `POLICIES` does not list is dropped. That includes every field
known only by number, whose bytes could encode any other field.
"""

import hashlib
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from google.protobuf.descriptor import Descriptor

from yarnsniff.replay.session.bodies import BodyField, FieldPath, WalkAction, map_values, walk_body
from yarnsniff.yarn.decoding.legacy import ATTEMPT_FIELD, list_name_variants
from yarnsniff.yarn.protocols import Fields

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# A NodeManager writes names into launch_container.sh unescaped: `ln -sf "PATH" "LINK"`, `mkdir -p PARENT`.
_UNSAFE_IN_NAME = re.compile(r"[^\w .:+,@-]|\A-(?=.*\.\.)|\A\.+\Z")  # `-t..` would make ln link in the parent
# A NodeManager passes an archive's path to tar unquoted, so a space would separate an option.
_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")
# With this few operators and no counted repetition, backtracking on a placeholder's entry name is bounded.
_BOUNDED_PATTERN = re.compile(r"(?:[^{*+?|]{0,64}[*+?|]){0,12}[^{*+?|]{0,64}")
_USER_PLACEMENT_TAG = re.compile(r"(?i)\s*(?:userid|u)=")  # selects the queue of another user
_SCHEDULING_PROPERTY_VALUE = re.compile(
    r"[\w-]*|org\.apache\.hadoop\.yarn\.server\.resourcemanager\.scheduler\.[\w.]+"
)
_RELATIVE_PATH = re.compile(r"(?:\w[\w.-]*/)+\w[\w.-]*")
_USER_NAME = re.compile(r"\w[\w.-]*")
_EXCEPTION_CLASS = re.compile(r"(?:java|javax|org\.apache\.hadoop)\.[\w.$]*(?:Exception|Error)")
_UNCREATABLE_DIRECTORY = "/dev/null/"


def sanitize_file_name(name: str) -> str:
    """Return one path component that is inert between double quotes. Distinct names stay distinct."""
    safe_name = _UNSAFE_IN_NAME.sub("_", name)
    if name.lower().endswith(_TAR_SUFFIXES):
        safe_name = safe_name.replace(" ", "_")
    if safe_name == name:
        return name
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
    return f"{digest}-{safe_name}"


def sanitize_link_name(name: str) -> str:
    """Return a link name inside the container's directory, or an absolute one that cannot be created."""
    if name.startswith("/"):
        return _UNCREATABLE_DIRECTORY + sanitize_file_name(name)
    return name if _RELATIVE_PATH.fullmatch(name) else sanitize_file_name(name)


def is_safe_user_name(name: str) -> bool:
    """Return whether `name` is inert in a node's `usercache/NAME` and in `export USER="NAME"`."""
    return _USER_NAME.fullmatch(name) is not None


class Policy(NamedTuple):
    """How a field is sent. `convert` maps each recorded value; if it is None, the field is dropped."""

    description: str
    convert: Callable[[Any], Any] | None = lambda value: value
    rebuilt: bool = False  # the filter passes the value to a module that builds a new one for each run


def _replace_with(constant: object, description: str) -> Policy:
    return Policy(description, lambda _: constant)


def _rebuild_as(description: str) -> Policy:
    return Policy(description, rebuilt=True)


# Numbers, enums and messages, whose fields are filtered in turn. `ContainerMapping` maps their ids.
KEEP = Policy("sent as recorded")
DROP = Policy("dropped", None)
# Text that the target only compares, stores, logs or displays.
TEXT = Policy("control characters replaced", lambda text: _CONTROL_CHARACTER.sub("?", text))
EMPTY = _replace_with("", "sent empty")
SERVICE_DATA = _replace_with("", "dropped, or sent empty if the recorded start was refused for it")
LINK_NAME = Policy("replaced by a safe name", sanitize_link_name)
EXCEPTION_CLASS = Policy(
    "replaced by java.io.IOException",
    lambda name: name if _EXCEPTION_CLASS.fullmatch(name) else "java.io.IOException",
)
UNPACK_PATTERN = Policy(
    "replaced by .*",
    lambda pattern: pattern if pattern.isprintable() and _BOUNDED_PATTERN.fullmatch(pattern) else ".*",
)
APPLICATION_TAG = Policy(
    "replaced by a tag without effect",
    lambda tag: tag if tag.isprintable() and not _USER_PLACEMENT_TAG.match(tag) else "withheld",
)
# The ResourceManager loads the class that a value names.
SCHEDULING_PROPERTY = Policy(
    "sent empty",
    lambda entry: (
        entry
        if entry.keys() == {"key", "value"}
        and entry["key"].isprintable()
        and _SCHEDULING_PROPERTY_VALUE.fullmatch(entry["value"])
        else {"key": "", "value": ""}
    ),
)
AM_CONTAINER = Policy("replaced by a stub container if an ask was starved", None)
# Rebuilt by `ContainerMapping`.
TOKEN = _rebuild_as("replaced by the target's token, or by an unsigned one")
# Rebuilt by `execution.launch_contexts`. With `Options.real_commands`, the first two are sent as recorded.
COMMAND = _rebuild_as("replaced by the stub command")
ENVIRONMENT = _rebuild_as("dropped, except for the shape of a malformed variable")
CREDENTIALS = _rebuild_as("dropped, or replaced by a constant if malformed")
RESOURCE_URL = _rebuild_as("replaced by a URL that the replay owns, or dropped with its resource")
# Rebuilt by `LocalizerDriver`.
LOCAL_PATH = _rebuild_as("replaced by the path that the node assigned, or by one that the replay owns")


def assign_policy(policy: Policy, names: str) -> dict[str, Policy]:
    """Map each of the space-separated field `names` to `policy`."""
    return dict.fromkeys(names.split(), policy)


POLICIES: dict[str, dict[str, Policy]] = {
    # Ids and values
    "ApplicationIdProto": assign_policy(KEEP, "id cluster_timestamp"),
    "ApplicationAttemptIdProto": assign_policy(KEEP, "application_id attemptId"),
    "ContainerIdProto": {
        **assign_policy(KEEP, "app_id app_attempt_id id"),
        "container_id": TEXT,  # the session form of a request that is itself an id
    },
    "PriorityProto": {"priority": KEEP},
    "ResourceProto": assign_policy(KEEP, "memory virtual_cores resource_value_map"),
    "ResourceInformationProto": assign_policy(KEEP, "value type attributes")
    | assign_policy(TEXT, "key units tags"),
    "StringStringMapProto": assign_policy(TEXT, "key value"),
    # The submission, of which a session has only `settings`
    "SubmitApplicationRequestProto": {"application_submission_context": KEEP},
    "ApplicationSubmissionContextProto": {
        **assign_policy(KEEP, "priority keep_containers_across_application_attempts application_timeouts"),
        "node_label_expression": TEXT,
        "applicationTags": APPLICATION_TAG,
        "application_scheduling_properties": SCHEDULING_PROPERTY,
        "am_container_resource_request": AM_CONTAINER,
        **assign_policy(DROP, "application_id application_name applicationType user queue"),
        **assign_policy(DROP, "am_container_spec resource unmanaged_am"),
        **assign_policy(
            DROP, "cancel_tokens_when_complete maxAppAttempts attempt_failures_validity_interval"
        ),
        **assign_policy(DROP, "log_aggregation_context reservation_id"),
    },
    "ApplicationTimeoutMapProto": assign_policy(KEEP, "application_timeout_type timeout"),
    # AM to ResourceManager. Its web proxy fetches a tracking URL, and clients connect to the AM's host.
    "RegisterApplicationMasterRequestProto": {
        **assign_policy(KEEP, f"{ATTEMPT_FIELD} rpc_port placement_constraints"),
        **assign_policy(EMPTY, "host tracking_url"),
    },
    "FinishApplicationMasterRequestProto": {
        **assign_policy(KEEP, f"{ATTEMPT_FIELD} final_application_status"),
        "diagnostics": TEXT,
        "tracking_url": EMPTY,
    },
    "AllocateRequestProto": {
        **assign_policy(KEEP, f"{ATTEMPT_FIELD} ask release blacklist_request response_id progress"),
        **assign_policy(KEEP, "update_requests scheduling_requests increase_request"),
        "tracking_url": EMPTY,
    },
    "ResourceRequestProto": {
        **assign_policy(KEEP, "priority capability num_containers relax_locality"),
        **assign_policy(KEEP, "execution_type_request allocation_request_id"),
        **dict.fromkeys(list_name_variants("resource_name"), TEXT),
        "node_label_expression": TEXT,
    },
    "ExecutionTypeRequestProto": assign_policy(KEEP, "execution_type enforce_execution_type"),
    "ResourceBlacklistRequestProto": assign_policy(TEXT, "blacklist_additions blacklist_removals"),
    "UpdateContainerRequestProto": assign_policy(
        KEEP, "container_version container_id update_type capability execution_type"
    ),
    "ContainerResourceIncreaseRequestProto": assign_policy(KEEP, "container_id capability"),
    "SchedulingRequestProto": {
        **assign_policy(
            KEEP, "allocationRequestId priority executionType resourceSizing placementConstraint"
        ),
        "allocationTags": TEXT,
    },
    "ResourceSizingProto": assign_policy(KEEP, "numAllocations resources"),
    "PlacementConstraintMapEntryProto": {"allocation_tags": TEXT, "placement_constraint": KEEP},
    "PlacementConstraintProto": assign_policy(KEEP, "simpleConstraint compositeConstraint"),
    "SimplePlacementConstraintProto": {
        **assign_policy(KEEP, "targetExpressions minCardinality maxCardinality attributeOpCode"),
        "scope": TEXT,
    },
    "PlacementConstraintTargetProto": {"targetType": KEEP} | assign_policy(TEXT, "targetKey targetValues"),
    "CompositePlacementConstraintProto": assign_policy(
        KEEP, "compositeType childConstraints timedChildConstraints"
    ),
    "TimedPlacementConstraintProto": assign_policy(KEEP, "placementConstraint schedulingDelay delayUnit"),
    # AM to NodeManager
    "StartContainersRequestProto": {"start_container_request": KEEP},
    "StartContainerRequestProto": {"container_launch_context": KEEP, "container_token": TOKEN},
    "StopContainersRequestProto": {"container_id": KEEP},
    "GetContainerStatusesRequestProto": {"container_id": KEEP},
    "GetLocalizationStatusesRequestProto": {"container_id": KEEP},
    "SignalContainerRequestProto": assign_policy(KEEP, "container_id command"),
    "IncreaseContainersResourceRequestProto": {"increase_containers": TOKEN},
    "ContainerUpdateRequestProto": {"update_container_token": TOKEN},
    "ResourceLocalizationRequestProto": assign_policy(KEEP, "container_id local_resources"),
    "ReInitializeContainerRequestProto": assign_policy(
        KEEP, "container_id container_launch_context auto_commit"
    ),
    "ContainerLaunchContextProto": {
        **assign_policy(KEEP, "localResources service_data application_ACLs container_retry_context"),
        "command": COMMAND,
        "environment": ENVIRONMENT,
        "tokens": CREDENTIALS,
        "tokens_conf": DROP,
    },
    "StringBytesMapProto": {"key": TEXT, "value": SERVICE_DATA},
    "ApplicationACLMapProto": {"accessType": KEEP, "acl": _replace_with(" ", "replaced by the empty ACL")},
    "ContainerRetryContextProto": assign_policy(
        KEEP, "retry_policy error_codes max_retries retry_interval failures_validity_interval"
    ),
    "StringLocalResourceMapProto": {"key": LINK_NAME, "value": KEEP},
    "LocalResourceProto": {
        **assign_policy(KEEP, "size timestamp type visibility"),
        "resource": RESOURCE_URL,
        "pattern": UNPACK_PATTERN,
        "should_be_uploaded_to_shared_cache": DROP,  # the node would write to the cluster's file system
    },
    # Localizer to NodeManager
    "LocalizerStatusProto": {"localizer_id": TEXT, "resources": KEEP},
    "LocalResourceStatusProto": {
        **assign_policy(KEEP, "resource status exception"),
        "localPath": LOCAL_PATH,  # on eviction the node deletes its parent directory
        "localSize": _replace_with(1, "replaced by 1"),  # a large one would evict other users' files
    },
    "SerializedExceptionProto": {
        **assign_policy(TEXT, "message trace"),
        "class_name": EXCEPTION_CLASS,  # deserializing loads the class
        "cause": KEEP,
    },
}

ChangeListener = Callable[[str, Policy], None]  # receives the dotted path of a field that is not sent as is


def filter_fields(
    message: Descriptor,
    fields: Fields,
    on_change: ChangeListener = lambda *_: None,
    policies: Mapping[str, Mapping[str, Policy]] = POLICIES,
) -> Fields:
    """Return a copy of `fields`, a `message` in session form, with `policies` applied at every depth."""

    def apply_policy(field: BodyField, value: Any, path: FieldPath) -> Any:
        policy = policies.get(field.parent_name, {}).get(field.name, DROP)
        if policy is KEEP:
            return WalkAction.DESCEND
        filtered = WalkAction.OMIT if policy.convert is None else map_values(policy.convert, value)
        if filtered != value or (policy.rebuilt and value):
            on_change(".".join(key for key in (*path, field.name) if isinstance(key, str)), policy)
        return filtered

    allowed: Fields = walk_body(message, fields, apply_policy)
    return allowed
