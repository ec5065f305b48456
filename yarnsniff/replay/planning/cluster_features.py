"""The Hadoop properties of optional features that a recording shows to have been enabled.

A session file is untrusted, so only its numbers and plain names become properties.
"""

import re
from collections.abc import Iterable

from yarnsniff.lab.specification import Properties
from yarnsniff.replay.session.model import Step

CAPACITY = "yarn.scheduler.capacity"
LABEL = re.compile(r"[0-9A-Za-z][\w-]{0,254}", re.ASCII)
_RESOURCE_NAME = re.compile(r"(?:[a-z0-9][a-z0-9.-]{0,200}/)?[A-Za-z][\w.-]{0,50}", re.ASCII)
LABEL_PROPERTIES: Properties = {
    "yarn.node-labels.enabled": "true",
    "yarn.node-labels.fs-store.root-dir": "file://${hadoop.tmp.dir}/labels",
}
DOMINANT_RESOURCE_PROPERTIES: Properties = {
    f"{CAPACITY}.resource-calculator": "org.apache.hadoop.yarn.util.resource.DominantResourceCalculator"
}
PLACEMENT_PROPERTY = "yarn.resourcemanager.placement-constraints.handler"
_OPPORTUNISTIC_PROPERTIES: Properties = {
    "yarn.resourcemanager.opportunistic-container-allocation.enabled": "true",
    "yarn.nodemanager.opportunistic-containers-max-queue-length": 1000,
}


def build_feature_properties(steps: Iterable[Step]) -> Properties:
    """Return the properties without which a ResourceManager would not respond to `steps` as recorded."""
    properties: Properties = {}
    for step in steps:
        if step.ok and (step.request.get("scheduling_requests") or step.request.get("placement_constraints")):
            properties[PLACEMENT_PROPERTY] = "scheduler"
        for container in step.response.get("allocated_containers", ()):
            if container.get("execution_type") == "OPPORTUNISTIC":
                properties |= _OPPORTUNISTIC_PROPERTIES
    return properties


def list_plain_resource_names(names: Iterable[str]) -> list[str]:
    return sorted(filter(_RESOURCE_NAME.fullmatch, set(names)))


def build_resource_type_properties(names: Iterable[str]) -> Properties:
    """Return the properties that define the custom resource types `names`, such as yarn.io/gpu."""
    if not (valid_names := list_plain_resource_names(names)):
        return {}
    return {"yarn.resource-types": ",".join(valid_names), **DOMINANT_RESOURCE_PROPERTIES}
