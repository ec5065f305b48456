"""The client and admin calls that a cluster replay may send, and the fields of their requests."""

from enum import Enum, auto

from yarnsniff.replay.cluster.model import get_cluster_methods
from yarnsniff.replay.planning.allowlist import KEEP, POLICIES, TEXT, Policy, assign_policy, filter_fields
from yarnsniff.yarn.protocols import Fields


class CallEffect(Enum):
    """What a method can change on the target."""

    NONE = auto()
    OWN_OBJECTS = auto()  # only the applications and nodes that its request names
    CONFIGURATION = auto()  # the ResourceManager itself, so it is sent only to a lab target


_METHODS_BY_EFFECT = {
    CallEffect.NONE: """
        getApplicationReport getApplications getApplicationAttemptReport getApplicationAttempts
        getContainerReport getContainers getClusterMetrics getClusterNodes getQueueInfo getQueueUserAcls
        getNodeToLabels getLabelsToNodes getClusterNodeLabels getResourceTypeInfo getResourceProfiles
        getClusterNodeAttributes checkForDecommissioningNodes
    """,
    CallEffect.OWN_OBJECTS: """
        submitApplication forceKillApplication failApplicationAttempt moveApplicationAcrossQueues
        updateApplicationPriority updateApplicationTimeouts signalToContainer updateNodeResource
        replaceLabelsOnNodes
    """,
    CallEffect.CONFIGURATION: """
        refreshQueues refreshNodes refreshNodesResources refreshClusterMaxPriority addToClusterNodeLabels
        removeFromClusterNodeLabels
    """,
}
EFFECTS_BY_METHOD = {name: effect for effect, names in _METHODS_BY_EFFECT.items() for name in names.split()}

_NODE_LABELS = {"nodeId": KEEP, "nodeLabels": TEXT}
# `IdMapping` replaces every application, attempt, container and node id that these keep.
_CLUSTER_POLICIES = POLICIES | {
    "ApplicationSubmissionContextProto": {
        **assign_policy(KEEP, "application_id priority unmanaged_am maxAppAttempts resource"),
        **assign_policy(KEEP, "keep_containers_across_application_attempts application_timeouts"),
        **assign_policy(KEEP, "attempt_failures_validity_interval am_container_resource_request"),
        **assign_policy(TEXT, "application_name applicationType applicationTags queue node_label_expression"),
        "am_container_spec": Policy("sent empty", lambda _: {}),
    },
    "KillApplicationRequestProto": {"application_id": KEEP, "diagnostics": TEXT},
    "FailApplicationAttemptRequestProto": {"application_attempt_id": KEEP},
    "MoveApplicationAcrossQueuesRequestProto": {"application_id": KEEP, "target_queue": TEXT},
    "UpdateApplicationPriorityRequestProto": assign_policy(KEEP, "applicationId applicationPriority"),
    "UpdateApplicationTimeoutsRequestProto": assign_policy(KEEP, "applicationId application_timeouts"),
    "ApplicationUpdateTimeoutMapProto": {"application_timeout_type": KEEP, "expire_time": TEXT},
    "GetApplicationReportRequestProto": {"application_id": KEEP},
    "GetApplicationAttemptsRequestProto": {"application_id": KEEP},
    "GetApplicationAttemptReportRequestProto": {"application_attempt_id": KEEP},
    "GetContainersRequestProto": {"application_attempt_id": KEEP},
    "GetContainerReportRequestProto": {"container_id": KEEP},
    "GetApplicationsRequestProto": {
        **assign_policy(KEEP, "application_states limit scope start_begin start_end finish_begin finish_end"),
        **assign_policy(TEXT, "application_types users queues applicationTags name"),
    },
    "GetClusterNodesRequestProto": {"nodeStates": KEEP},
    "GetQueueInfoRequestProto": {
        "queueName": TEXT,
        **assign_policy(KEEP, "includeApplications includeChildQueues recursive"),
    },
    "GetLabelsToNodesRequestProto": {"nodeLabels": TEXT},
    "NodeIdProto": {"host": TEXT, "port": KEEP},
    "UpdateNodeResourceRequestProto": {"node_resource_map": KEEP},
    "NodeResourceMapProto": assign_policy(KEEP, "node_id resource_option"),
    "ResourceOptionProto": assign_policy(KEEP, "resource over_commit_timeout"),
    "ReplaceLabelsOnNodeRequestProto": assign_policy(KEEP, "nodeToLabels failOnUnknownNodes"),
    "NodeIdToLabelsProto": _NODE_LABELS,
    "NodeIdToLabelsNameProto": _NODE_LABELS,
    "RefreshNodesRequestProto": assign_policy(KEEP, "decommissionType decommissionTimeout"),
    "AddToClusterNodeLabelsRequestProto": {"deprecatedNodeLabels": TEXT, "nodeLabels": KEEP},
    "NodeLabelProto": {"name": TEXT, "isExclusive": KEEP},
    "RemoveFromClusterNodeLabelsRequestProto": {"nodeLabels": TEXT},
    "RegisterNodeManagerRequestProto": {"resource": KEEP, "nm_version": TEXT},
}


def filter_request(method: str, request: Fields) -> Fields:
    """Return the fields of the recorded `request` that may be sent, with no command, credential or URL."""
    descriptor = get_cluster_methods()[method].request_type.descriptor
    return filter_fields(descriptor, request, policies=_CLUSTER_POLICIES)
