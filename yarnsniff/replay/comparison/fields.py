"""Compares the response fields that have no dedicated comparison, as `field_rules` prescribes."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import orjson

from yarnsniff.analyze.formatting import normalize_message
from yarnsniff.replay.comparison.differences import ComparedValue, Difference, build_difference
from yarnsniff.replay.comparison.field_rules import VALUE, FieldClass, FieldRule, get_field_rule
from yarnsniff.replay.comparison.results import ResultSummary, SubjectKey, format_container_name
from yarnsniff.replay.comparison.tolerances import ToleranceKind, ToleranceLog
from yarnsniff.replay.planning.outcome import Outcome
from yarnsniff.replay.planning.planner import Plan
from yarnsniff.replay.planning.undelivered_containers import PREVIOUS_CONTAINERS_FIELD
from yarnsniff.replay.session.model import Answer
from yarnsniff.yarn.protocols import Fields, Method, Role

# The repeated fields that have one item per container, with the path to the item's container id.
_CONTAINER_ID_PATHS = {
    "allocated_containers": ("id",),
    "completed_container_statuses": ("container_id",),
    "updated_containers": ("container", "id"),
    "update_errors": ("update_request", "container_id"),
    "status": ("container_id",),
    "failed_requests": ("container_id",),
    "cntn_localization_statuses": ("container_id",),
}
# The fields that report an event. Their absence means that it did not occur, also in a hand-written session.
_EVENT_FIELDS = ("rejected_scheduling_requests", "preempt", "increased_containers", "decreased_containers")


class _Scope(NamedTuple):
    """The part of an outcome whose values are compared together."""

    method: str
    field_name: str  # in the response
    container_id: str | None
    call_index: int | None  # None for `allocate`, where timing decides which heartbeat has a value


class _ScopeValues(NamedTuple):
    call_index: int  # of the first response that has the scope
    values: dict[str, set[str]]  # by field path


def compare_fields(
    plan: Plan, expected: Outcome, actual: Outcome, tolerances: ToleranceLog
) -> Iterator[Difference]:
    """Yield a difference for each response field, of each container if it has one, whose values differ."""
    indexes = {
        index
        for index, results in enumerate(zip(expected.results, actual.results, strict=True))
        if all(result.answer and result.answer.ok for result in results)
    }
    scopes = [_collect_scopes(plan, outcome, indexes) for outcome in (expected, actual)]
    # A session that was not extracted from a capture has only the fields that its author wrote.
    is_partial = expected is plan.recorded and plan.session.recorded is None
    has_all_events = not (expected is plan.recorded and _has_missing_heartbeats(plan))
    for scope in scopes[0] | scopes[1]:
        left, right = (each.get(scope) for each in scopes)
        first = left or right
        assert first
        if scope.container_id and not (left and right):
            continue  # a grant, an update, an exit or a call's result differs
        may_omit = not has_all_events if scope.field_name in _EVENT_FIELDS and not left else is_partial
        sides = (left.values if left else {}, right.values if right else {})
        paths = [
            path
            for path in sorted(sides[0] | sides[1])
            if _is_different(path, sides[0].get(path), sides[1].get(path), may_omit, first, tolerances)
        ]
        if paths:
            name = f" of {format_container_name(plan, scope.container_id)}" if scope.container_id else ""
            key = SubjectKey("field", scope.method, scope.container_id, field_name=scope.field_name)
            values = (_summarize_values(side, paths) for side in sides)
            yield build_difference(first.call_index, f"{scope.field_name}{name}", key, *values)


def _has_missing_heartbeats(plan: Plan) -> bool:
    return plan.session.lossy or any(
        call.step.method == Method.ALLOCATE and call.step.answer is None for call in plan.planned_calls
    )


def _is_different(
    path: str,
    expected: set[str] | None,
    actual: set[str] | None,
    may_omit: bool,
    scope: _ScopeValues,
    tolerances: ToleranceLog,
) -> bool:
    """Return True if the values of `path` are a difference. Log the tolerance if one excuses them."""
    rule = get_field_rule(path) or VALUE
    default = None if rule.default is None else {str(rule.default)}
    if (expected or default) == (actual or default):
        return False
    if rule.tolerance:
        if expected or not may_omit:
            tolerances.add(rule.tolerance, path, scope.call_index)
    elif (rule.is_optional and not (expected and actual)) or (may_omit and not expected):
        tolerances.add(ToleranceKind.OMITTED, path, scope.call_index)
    else:
        return True
    return False


def _collect_scopes(plan: Plan, outcome: Outcome, common_indexes: set[int]) -> dict[_Scope, _ScopeValues]:
    scopes: dict[_Scope, _ScopeValues] = {}
    for index, method, answer in _iter_responses(plan, outcome, common_indexes):
        scope_index = None if method == Method.ALLOCATE else index
        for name, value in answer.response.items():
            for item in value if isinstance(value, list) else [value]:
                if name == PREVIOUS_CONTAINERS_FIELD and not _has_recorded_grant(plan, str(item.get("id"))):
                    continue  # the replay has no previous attempt
                container_id = _get_container_id(name, item)
                leaves = list(iter_leaves(name, item))
                if leaves or container_id:
                    scope = _Scope(method, name, container_id, scope_index)
                    values = scopes.setdefault(scope, _ScopeValues(index, defaultdict(set))).values
                    for path, text in leaves:
                        values[path].add(text)
    return scopes


def _has_recorded_grant(plan: Plan, container_id: str) -> bool:
    grant = plan.recorded.state.get_grant(container_id)
    return grant is not None and not plan.planned_calls[grant.position.index].synthetic_reason


def _iter_responses(
    plan: Plan, outcome: Outcome, common_indexes: set[int]
) -> Iterator[tuple[int, str, Answer]]:
    """Yield the index, method and response of each heartbeat, and of each call in `common_indexes`."""
    for index, (call, result) in enumerate(zip(plan.planned_calls, outcome.results, strict=True)):
        if call.step.method == Method.ALLOCATE:
            is_selected = not (call.synthetic_reason and outcome is plan.recorded)
        else:
            is_selected = index in common_indexes and not call.synthetic_reason and call.role != Role.CLIENT
        if is_selected and result.answer:
            yield index, call.step.method, result.answer
    for index, answer in outcome.extra_answers:
        yield index, Method.ALLOCATE, answer


def _get_container_id(field_name: str, item: Any) -> str | None:
    if field_name not in _CONTAINER_ID_PATHS:
        return None
    for name in _CONTAINER_ID_PATHS[field_name]:
        item = item.get(name, {})
    return str(item)


def iter_leaves(
    path: str, value: Any, get_rule: Callable[[str], FieldRule | None] = get_field_rule
) -> Iterator[tuple[str, str]]:
    """Yield the path and the text of each value in `value` that is compared or can need a tolerance."""
    rule = get_rule(path)
    if rule and rule.field_class is not FieldClass.VALUE and not rule.tolerance:
        return
    for item in value if isinstance(value, list) else [value]:
        if rule is None:
            for name, child in item.items():
                yield from iter_leaves(f"{path}.{name}", child, get_rule)
        elif text := _format_value(rule, item):
            yield path, text


def _format_value(rule: FieldRule, value: Any) -> str:
    if rule.convert:
        value = rule.convert(value)
    if isinstance(value, str):
        return normalize_message(value) if rule.tolerance is ToleranceKind.MESSAGE else value
    return "" if value in (None, {}) else orjson.dumps(value, option=orjson.OPT_SORT_KEYS).decode()


def _summarize_values(values: Fields, paths: list[str]) -> ComparedValue:
    parts = tuple(
        f"{path.rpartition('.')[2]} {', '.join(sorted(values[path]))}" for path in paths if path in values
    )
    return ComparedValue(parts, ResultSummary("; ".join(parts) or "absent"))
