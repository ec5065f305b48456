"""Reads a user's capacity-scheduler.xml, or the allocation file of a Fair scheduler."""

from pathlib import Path

from yarnsniff.replay.errors import ReplayError
from yarnsniff.replay.hadoop_conf import parse_xml, read_properties

_CAPACITY_PREFIX = "yarn.scheduler.capacity."
_PREEMPTION_PREFIX = "yarn.resourcemanager.monitor.capacity."


def read_capacity_properties(path: Path) -> dict[str, str] | None:
    """Return the scheduler's properties in `path`, or None if it is an allocation file.

    Other properties are omitted unless a value refers to them, since they may name production servers.
    Raises YarnsniffError if `path` is neither kind of file.
    """
    root_tag = parse_xml(path).tag
    if root_tag == "allocations":
        return None
    if root_tag != "configuration":
        raise ReplayError(f"{path}: expected <configuration> or <allocations>, got <{root_tag}>")
    properties = read_properties(path)
    if not any(name.startswith(_CAPACITY_PREFIX) for name in properties):
        raise ReplayError(
            f"{path}: expected a capacity-scheduler.xml, but no property starts with {_CAPACITY_PREFIX}"
        )
    selected = {
        name: value
        for name, value in properties.items()
        if name.startswith((_CAPACITY_PREFIX, _PREEMPTION_PREFIX))
    }
    values = " ".join(selected.values())
    return selected | {name: value for name, value in properties.items() if f"${{{name}}}" in values}
