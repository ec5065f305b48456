"""Derives the lab cluster that can grant what the recorded cluster granted, and reject what it rejected."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from operator import or_

from yarnsniff.lab.network import MAX_NODE_COUNT
from yarnsniff.lab.specification import Properties
from yarnsniff.replay.lab_cluster import LabRequirements
from yarnsniff.replay.planning import cluster_features
from yarnsniff.replay.planning.cluster_features import CAPACITY
from yarnsniff.replay.planning.history import is_starved
from yarnsniff.replay.planning.planner import Plan
from yarnsniff.yarn.decoding.records import decode_resource, decode_resource_requests

_MAX_AMOUNT = 2**31 - 1
_MAX_PLACEMENT_NODE_COUNT = 4
# The node's property and the lab's default, by the key of `Resource.amounts`.
_NODE_SIZES = {
    "MB": ("yarn.nodemanager.resource.memory-mb", 8192),
    "vcores": ("yarn.nodemanager.resource.cpu-vcores", 8),
}
_MAX_ALLOCATIONS = {
    "MB": ("yarn.scheduler.maximum-allocation-mb", 4096),
    "vcores": ("yarn.scheduler.maximum-allocation-vcores", 4),
}


def derive_lab_requirements(plans: Sequence[Plan]) -> LabRequirements:
    """Return what a lab needs to run any one of `plans`. It is empty if the default lab is enough."""
    steps = [call.step for plan in plans for call in plan.planned_calls]
    properties = cluster_features.build_feature_properties(steps) | _build_size_properties(plans)
    node_count = 1
    if cluster_features.PLACEMENT_PROPERTY in properties:  # a constraint can require distinct nodes
        node_ids = {
            each.node_id for plan in plans for each in plan.container_histories.values() if each.grant
        }
        node_count = min(max(len(node_ids), 1), _MAX_PLACEMENT_NODE_COUNT)
    usages = sorted({usage for plan in plans for usage in _iter_label_usages(plan)})
    labels = tuple(dict.fromkeys(label for label, _ in usages))
    if labels:
        properties |= cluster_features.LABEL_PROPERTIES
        for queue in ("root", "root.default"):
            properties |= {
                f"{CAPACITY}.{queue}.accessible-node-labels.{each}.capacity": 100 for each in labels
            }
    node_labels = [label for label, is_granted in usages if is_granted][: MAX_NODE_COUNT - node_count]
    return LabRequirements(properties, labels, ("",) * node_count + tuple(node_labels))


def _iter_label_usages(plan: Plan) -> Iterator[tuple[str, bool]]:
    """Yield the label of each request that was accepted, and whether it got a container."""
    for state in plan.recorded.state.get_attempt().requests.values():
        label = state.request and (
            state.request.node_label or plan.session.settings.get("node_label_expression")
        )
        if label and cluster_features.LABEL.fullmatch(label):
            yield label, state.granted_count > 0


def _build_size_properties(plans: Sequence[Plan]) -> Properties:
    node_size = _compute_maximum(_compute_peak_usage(plan) + _compute_spare_capacity(plan) for plan in plans)
    steps = [call.step for plan in plans for call in plan.planned_calls if call.step.ok]
    accepted_size = _compute_maximum(
        request.resource.amounts for step in steps for request in decode_resource_requests(step.request)
    )
    recorded_limit = _compute_maximum(
        decode_resource(step.response.get("maximumCapability", {})).amounts for step in steps
    )
    custom_names = cluster_features.list_plain_resource_names(accepted_size.keys() - _NODE_SIZES)
    amounts = {f"yarn.nodemanager.resource-type.{name}": node_size[name] for name in custom_names}
    for name, (key, default) in _NODE_SIZES.items():
        if node_size[name] > default:
            amounts[key] = node_size[name]
    for name, (key, default) in _MAX_ALLOCATIONS.items():
        if accepted_size[name] > default or 0 < recorded_limit[name] < default:
            amounts[key] = max(accepted_size[name], recorded_limit[name])
    properties = cluster_features.build_resource_type_properties(custom_names)
    return properties | {key: min(amount, _MAX_AMOUNT) for key, amount in amounts.items()}


def _compute_maximum(all_amounts: Iterable[Mapping[str, int]]) -> Counter[str]:
    """Return the largest positive amount of each resource type."""
    return reduce(or_, map(Counter, all_amounts), Counter[str]())


def _compute_spare_capacity(plan: Plan) -> Counter[str]:
    """Return room for each starved request that the recorded headroom does not explain, as in a bug."""
    attempt, capacity = plan.recorded.state.get_attempt(), Counter[str]()
    for state in filter(is_starved, attempt.requests.values()):
        if state.request and attempt.headroom and state.request.resource.memory <= attempt.headroom.memory:
            capacity += Counter(state.request.resource.amounts)
    return capacity


def _compute_peak_usage(plan: Plan) -> Counter[str]:
    """Return the most that the containers of `plan` hold at once in a replay."""
    changes = []
    for history in plan.container_histories.values():
        if history.grant:
            sizes = [history.grant.resource, *(each.update.resource for each in history.updates)]
            amounts = _compute_maximum(size.amounts for size in sizes if size)
            changes.append((history.grant.position.index, False, amounts))
            replayed_exit = None if plan.stub_containers[history.id].skip_reason else history.exit
            if end := replayed_exit.position if replayed_exit else history.released:
                changes.append((end.index, True, amounts))
    usage, peak_usage = Counter[str](), Counter[str]()
    for _, is_end, amounts in sorted(changes, key=lambda change: change[:2]):
        usage = usage - amounts if is_end else usage + amounts
        peak_usage |= usage
    return peak_usage
