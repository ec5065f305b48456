"""The fields of client responses that a cluster replay stores and compares. It ignores all others."""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

from yarnsniff.dissect import Call
from yarnsniff.dissect.projection import FieldProjection
from yarnsniff.replay.cluster.model import get_cluster_methods, get_queue_name
from yarnsniff.replay.comparison.field_rules import FieldClass, FieldRule
from yarnsniff.replay.comparison.tolerances import ToleranceKind
from yarnsniff.replay.planning.allowlist import TEXT
from yarnsniff.replay.session.bodies import to_session_form
from yarnsniff.schema import BodyType
from yarnsniff.yarn.protocols import Fields

INACTIVE_NODE_STATES = ("LOST", "SHUTDOWN", "DECOMMISSIONED", "REBOOTED")
_MAX_RESPONSE_SIZE = 64 * 1024  # bytes; the decoding of a longer list would delay other calls

_IGNORED = FieldRule(FieldClass.EXCEPTION)
_FIXED = FieldRule(is_optional=True)
_FREE_TEXT = FieldRule(is_optional=True, convert=TEXT.convert)
# Compared only while the cluster is idle.
_STATE = FieldRule(tolerance=ToleranceKind.TIMING)
_COUNT = _STATE._replace(is_optional=True, convert=lambda count: None if count == -1 else count)  # -1: hidden
# Compared only while the cluster is idle, and if the recording has all of its nodes and applications.
CLUSTER_STATE = FieldRule(tolerance=ToleranceKind.CLUSTER)
_CLUSTER_COUNT = CLUSTER_STATE._replace(is_optional=True)

_APPLICATION = {
    "applicationId": FieldRule(FieldClass.DEDICATED),
    **dict.fromkeys(("name", "applicationType", "applicationTags"), _FREE_TEXT),
    "unmanaged_application": _FIXED,
    "priority.priority": _FIXED,
    "queue": _FIXED._replace(convert=get_queue_name),
    "yarn_application_state": _STATE,
    "final_application_status": _STATE,
    "app_resource_Usage.num_used_containers": _COUNT,
}
_RULES_BY_PARENT = {
    "application_report applications": _APPLICATION,
    "application_attempt_report application_attempts": {"yarn_application_attempt_state": _STATE},
    "container_report containers": {"container_state": _STATE, "priority.priority": _STATE},
    "applicationPriority": {"priority": _FIXED},
    "cluster_metrics": dict.fromkeys(
        ("num_node_managers", "num_active_nms", "num_unhealthy_nms"), _CLUSTER_COUNT
    ),
    "nodeReports": dict.fromkeys(("node_state", "capability.memory", "node_labels"), CLUSTER_STATE),
    "queueInfo.queueStatistics": dict.fromkeys(
        ("numAppsRunning", "numAppsPending", "allocatedContainers"), _CLUSTER_COUNT
    ),
}
_RULES = {
    f"{parent}.{path}": rule
    for parents, rules in _RULES_BY_PARENT.items()
    for parent in parents.split()
    for path, rule in rules.items()
}
_PARENT_PATHS = {path.rsplit(".", depth)[0] for path in _RULES for depth in range(1, path.count(".") + 1)}


def get_response_rule(path: str) -> FieldRule | None:
    """Return the rule of the dotted `path`, or None if its fields have rules of their own."""
    return None if path in _PARENT_PATHS else _RULES.get(path, _IGNORED)


def select_recorded_fields(call: Call) -> Fields:
    """Return the compared fields of the response to the client call `call`, in session form.

    The result is cached: do not modify it.
    """
    if not call.method or len(call.response_body or b"") > _MAX_RESPONSE_SIZE:
        return {}
    response_type = get_cluster_methods()[call.method].response_type
    body = _get_projection(response_type).select_fields(call.masked_response_body)
    return {} if body is None else _decode_recorded_fields(response_type, body)


@lru_cache(maxsize=64)  # clients poll, and the compared fields seldom change
def _decode_recorded_fields(response_type: BodyType, body: bytes) -> Fields:
    if (response := _get_projection(response_type).decode_fields(body)) is None:
        return {}
    return to_session_form(response_type, _select_response_fields(response_type, response))


@cache
def _get_projection(response_type: BodyType) -> FieldProjection:
    return FieldProjection(response_type, list(_RULES))


class ComparedBodyType(BodyType):
    """Decodes only the compared fields of a live response."""

    def to_dict(self, body: bytes, show_secrets: bool = False) -> Fields:
        return {} if len(body) > _MAX_RESPONSE_SIZE else _select_response_fields(self, super().to_dict(body))


def _select_response_fields(response_type: BodyType, response: Fields) -> Fields:
    """Keep an empty list explicit, since an empty result means that the response is not compared."""
    empty_lists: Fields = {field.name: [] for field in response_type.descriptor.fields if field.is_repeated}
    return select_fields(empty_lists | response)


def select_fields(
    fields: Fields, convert_text: Callable[[str], str] | None = str, prefix: str = ""
) -> Fields:
    """Return the compared `fields` of a response. Free text is passed through `convert_text`, or omitted."""
    selected = {}
    for name, value in fields.items():
        rule = get_response_rule(prefix + name)
        if rule is _IGNORED or (rule is _FREE_TEXT and convert_text is None):
            continue
        items: list[Any] = value if isinstance(value, list) else [value]
        if rule is None:  # a target also lists the nodes of earlier runs
            items = [
                select_fields(item, convert_text, f"{prefix}{name}.")
                for item in items
                if str(item.get("node_state")).removeprefix("NS_") not in INACTIVE_NODE_STATES
            ]
        elif rule is _FREE_TEXT and convert_text:
            items = list(map(convert_text, items))
        selected[name] = items if isinstance(value, list) else items[0]
    return selected
