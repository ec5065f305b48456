"""Divides a session into parts that delta debugging can remove: calls, repeated fields and idle times."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from yarnsniff.replay.reduction.slicer import SessionSlicer
from yarnsniff.replay.session.bodies import BodyField, FieldPath, WalkAction, walk_body
from yarnsniff.replay.session.model import Session, Step, get_session_methods
from yarnsniff.schema import BodyType
from yarnsniff.yarn.protocols import Fields

MIN_IDLE_TIME = 0.01  # seconds; a shorter idle time is not reduced
_COUNT_FIELDS = ("num_containers", "numAllocations")
_INDIVISIBLE_FIELDS = ("command",)  # a stub command replaces it, and part of a real one is another command


class Partition(NamedTuple):
    """The removable parts of a session, numbered from 0."""

    part_count: int
    remove_parts: Callable[[range], Session]  # returns the session without the parts in the range


class SessionSize(NamedTuple):
    """The measure that minimization reduces. Sizes are compared in field order."""

    calls: int
    items: int  # elements of repeated fields
    containers: int  # the sum of the requested counts above 1
    seconds: float

    @classmethod
    def from_session(cls, session: Session) -> SessionSize:
        steps, operations = session.steps, get_session_methods(session.era)
        parts = [
            part
            for step in steps
            for part in _find_removable_parts(operations[step.method].request_type, step.request)
        ]
        item_count = sum(isinstance(path[-1], int) for path, _ in parts)
        container_count = sum(value for path, value in parts if path[-1] in _COUNT_FIELDS)
        duration = round(steps[-1].at - steps[0].at, 6) if steps else 0.0
        return cls(len(steps), item_count, container_count, duration)


def partition_calls(slicer: SessionSlicer) -> Partition:
    """Return the partition with one part for each recorded call that is sent."""
    indexes = slicer.call_indexes
    return Partition(
        len(indexes),
        lambda removed: slicer.slice_by_indexes(indexes[: removed.start] + indexes[removed.stop :]),
    )


def partition_repeated_fields(slicer: SessionSlicer) -> Partition:
    """Return the partition with one part for each repeated element and container count, outermost first.

    Removing a count halves it. Each path starts with the index of its call.
    """
    requests = {index: slicer.plan.planned_calls[index].step.request for index in slicer.call_indexes}
    paths = [
        (index, *path)
        for index, request in requests.items()
        for path, _ in _find_removable_parts(slicer.get_request_type(index), request)
    ]
    paths.sort(key=len)

    def remove_parts(removed: range) -> Session:
        removed_paths = set(paths[removed.start : removed.stop])

        def prune_field(field: BodyField, value: Any, parent_path: FieldPath) -> Any:
            if not isinstance(value, list):
                return value // 2 if (*parent_path, field.name) in removed_paths else WalkAction.DESCEND
            return [
                walk_body(field.message_type, element, prune_field, path=path)
                for index, element in enumerate(value)
                if (path := (*parent_path, field.name, index)) not in removed_paths
            ] or WalkAction.OMIT

        return slicer.slice_by_requests(
            {
                index: walk_body(
                    slicer.get_request_type(index).descriptor, request, prune_field, path=(index,)
                )
                for index, request in requests.items()
            }
        )

    return Partition(len(paths), remove_parts)


def _find_removable_parts(request_type: BodyType, request: Fields) -> list[tuple[FieldPath, Any]]:
    """Return the path and value of each repeated element, and of each container count above 1."""
    parts: list[tuple[FieldPath, Any]] = []

    def collect_parts(field: BodyField, value: Any, parent_path: FieldPath) -> WalkAction:
        if field.name in _COUNT_FIELDS and value > 1:
            parts.append(((*parent_path, field.name), value))
        elif isinstance(value, list) and field.name not in _INDIVISIBLE_FIELDS:
            parts.extend(((*parent_path, field.name, index), element) for index, element in enumerate(value))
        return WalkAction.DESCEND

    walk_body(request_type.descriptor, request, collect_parts)
    return parts


def partition_idle_times(slicer: SessionSlicer, max_idle_time: float) -> Partition:
    """Return the partition with one part for each idle time that can be shortened to `max_idle_time`."""
    session = slicer.plan.session
    idle_times = _compute_idle_times(session.steps)
    indexes = [index for index, idle_time in enumerate(idle_times) if idle_time > max_idle_time + 1e-5]
    return Partition(
        len(indexes),
        lambda removed: shorten_idle_times(session, max_idle_time, indexes[removed.start : removed.stop]),
    )


def shorten_idle_times(
    session: Session, max_idle_time: float, indexes: Sequence[int] | None = None
) -> Session:
    """Limit the idle time before the steps at `indexes`, or before every step, to `max_idle_time` seconds.

    The result starts at time 0. Two calls overlap in it only if they did in `session`, and vice versa.
    """
    selected = set(range(len(session.steps)) if indexes is None else indexes)
    time_shifts = itertools.accumulate(
        max(idle_time - max_idle_time, 0) if index in selected else 0
        for index, idle_time in enumerate(_compute_idle_times(session.steps))
    )
    steps = (
        replace(step, at=round(step.at - session.steps[0].at - time_shift, 6))
        for step, time_shift in zip(session.steps, time_shifts, strict=True)
    )
    return replace(session, steps=tuple(steps))


def _compute_idle_times(steps: Sequence[Step]) -> list[float]:
    """Return, for each of `steps`, the seconds before it in which no call was in flight."""
    end_times = (step.at + ((step.answer and step.answer.latency) or 0.0) for step in steps)
    latest_end_times = itertools.accumulate(end_times, max, initial=steps[0].at)
    return [max(step.at - end_time, 0.0) for step, end_time in zip(steps, latest_end_times, strict=False)]
