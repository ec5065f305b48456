"""Unscheduled applications, invalid resource requests and AM protocol violations."""

from .recorder import NO_RETRY, register_incident

CAPACITY = "yarn.scheduler.capacity"
SMALL_NODE = {"yarn.nodemanager.resource.memory-mb": 4096}
TWO_QUEUES = SMALL_NODE | {
    f"{CAPACITY}.root.queues": "default,other",
    f"{CAPACITY}.root.default.capacity": 50,
    f"{CAPACITY}.root.other.capacity": 50,
    f"{CAPACITY}.root.default.user-limit-factor": 2,
    f"{CAPACITY}.root.other.user-limit-factor": 2,
}
LABELS = {
    "yarn.node-labels.enabled": True,
    "yarn.node-labels.fs-store.root-dir": "file://${hadoop.tmp.dir}/labels",
}


def add_label(cluster):
    cluster.run_rmadmin("-addToClusterNodeLabels", "gpu")


@register_incident(
    ("rm", "application_.* State change from SUBMITTED to ACCEPTED|appattempt.* to LAUNCHED|Not activating"),
    heartbeat_ms=3000,
    properties=TWO_QUEUES | {f"{CAPACITY}.maximum-am-resource-percent": 0.25},
)
def trigger_stuck_accepted(cluster):
    cluster.run_scenario("Scheduling.submitUnschedulableApplications")


@register_incident(
    ("rm", "application_.* to ACCEPTED"),
    heartbeat_ms=3000,
    properties={f"{CAPACITY}.root.default.user-limit-factor": 0.2},
)
def trigger_stuck_accepted_user_limit(cluster):
    cluster.run_scenario("Scheduling.exceedUserLimit")


@register_incident(("rm", "application_.* to ACCEPTED|Skipping activateApplications|Not activating"), nodes=0)
def trigger_stuck_accepted_no_nodes(cluster):
    cluster.run_scenario("Scheduling.submitWithoutNodes")


@register_incident(
    ("rm", "Assigned container|AM registration"),
    heartbeat_ms=3000,
    prepare=add_label,
    properties=SMALL_NODE | LABELS | {f"{CAPACITY}.root.default.accessible-node-labels": "gpu"},
)
def trigger_starved_asks(cluster):
    cluster.run_scenario("Scheduling.sendUnsatisfiableRequests")


@register_incident(
    ("rm", "Container Transitioned from \\w+ to (RELEASED|EXPIRED)"),
    properties={"yarn.resourcemanager.rm.container-allocation.expiry-interval-ms": 6000},
)
def trigger_surplus_containers(cluster):
    cluster.run_scenario("Scheduling.allocateSurplusContainers")


@register_incident(
    ("rm", "Invalid resource ask by|RM app submission failed"),
    prepare=add_label,
    properties=LABELS | {f"{CAPACITY}.root.default.accessible-node-labels": " "},
)
def trigger_ask_refused(cluster):
    cluster.run_scenario("Scheduling.sendInvalidRequests", NO_RETRY)


@register_incident(("rm", "not registered|already registered|Invalid responseId|doesn't exist in"))
def trigger_am_out_of_step(cluster):
    cluster.run_scenario("Scheduling.violateAmProtocol", NO_RETRY)


@register_incident(
    ("rm", "Container Transitioned from RUNNING to KILLED"),
    properties=TWO_QUEUES
    | {
        "yarn.resourcemanager.scheduler.monitor.enable": True,
        "yarn.resourcemanager.monitor.capacity.preemption.monitoring_interval": 1000,
        "yarn.resourcemanager.monitor.capacity.preemption.max_wait_before_kill": 3000,
        "yarn.resourcemanager.monitor.capacity.preemption.total_preemption_per_round": 1,
        "yarn.resourcemanager.monitor.capacity.preemption.natural_termination_factor": 1,
    },
)
def trigger_preemption(cluster):
    cluster.run_scenario("Scheduling.triggerPreemption")
