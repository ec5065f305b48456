"""Decides how the replay provides each resource that a container declared."""

import posixpath
from dataclasses import dataclass, field
from typing import NamedTuple

from yarnsniff.replay.planning.exit_causes import SourceFault, find_source_faults
from yarnsniff.replay.planning.planned_calls import PlannedCall
from yarnsniff.yarn.containers import ContainerHistory
from yarnsniff.yarn.decoding.records import decode_resource_location
from yarnsniff.yarn.protocols import Fields
from yarnsniff.yarn.records import ResourceLocation


class ServedResource(NamedTuple):
    """A resource that the target's own localizer downloads from the replay."""

    timestamp: int
    is_public: bool
    fault: SourceFault | None = None
    is_cached: bool = False  # a recorded localizer fetched it on this node, so both containers use one URL


@dataclass(frozen=True)
class ResourcePlan:
    """The resources of one container. One that is in none of the collections is omitted unless malformed."""

    node_address: str | None = None  # of the recorded localizer port; it identifies the node's cache
    # The resources whose download the replay blocks, and whose status it reports itself.
    stubbed: frozenset[ResourceLocation] = frozenset()
    served: dict[ResourceLocation, ServedResource] = field(default_factory=dict)
    missing: frozenset[ResourceLocation] = frozenset()  # the recording shows that they did not exist

    def __contains__(self, location: ResourceLocation) -> bool:
        return location in self.stubbed or location in self.served or location in self.missing

    @property
    def has_source_fault(self) -> bool:
        return bool(self.missing) or any(resource.fault for resource in self.served.values())


def is_malformed_resource(entry: Fields) -> bool:
    """Return True if a NodeManager may fail on this `localResources` entry before it fetches anything."""
    key, resource = entry.get("key", ""), entry.get("value", {})
    return not (
        key
        and not key.startswith("/")
        and _has_absolute_url(resource)
        and ":" not in posixpath.basename(resource["resource"]["file"])
        and all(isinstance(resource.get(name), str) for name in ("type", "visibility"))
    )


def _has_absolute_url(resource: Fields) -> bool:
    url = resource.get("resource", {})
    return bool(url.get("scheme")) and url.get("file", "").startswith("/")


class ResourcePlanner:
    """Plans the resources of the containers in `histories`. Unless `can_serve`, none is served."""

    def __init__(
        self, histories: dict[str, ContainerHistory], calls: list[PlannedCall], can_serve: bool
    ) -> None:
        self._calls, self._can_serve = calls, can_serve
        # The timestamp of each resource that a recorded localizer fetched, by node address and location.
        self._cached_timestamps = {
            (localization.node_address, location): localization.reported_resources.get(location, {}).get(
                "timestamp", 0
            )
            for localization in (history.localization for history in histories.values())
            for location in localization.fetched
        }
        self._node_addresses_by_server = {
            self._get_start_server(history): history.localization.node_address
            for history in histories.values()
            if history.localization.heartbeats
        }

    def plan_resources(self, history: ContainerHistory) -> ResourcePlan:
        """Return how each resource that the container of `history` declared is provided."""
        node_address = history.localization.node_address or self._node_addresses_by_server.get(
            self._get_start_server(history)
        )
        stubbed, faults = self._find_stubbed_resources(history), find_source_faults(history)
        served, missing = {}, set()
        for entry in history.localization.declared_resources:
            resource = entry.get("value", {})
            location = decode_resource_location(resource)
            if location in stubbed or not _has_absolute_url(resource):
                continue
            fault = next((fault for url, fault in faults.items() if url.endswith(location.path)), None)
            if fault is SourceFault.MISSING:
                missing.add(location)
            elif self._can_serve:
                timestamp, is_public = resource.get("timestamp", 0), resource.get("visibility") == "PUBLIC"
                is_cached = self._cached_timestamps.get((node_address, location)) == timestamp
                served[location] = ServedResource(
                    timestamp, is_public, fault, is_cached and not (is_public or fault)
                )
        return ResourcePlan(node_address, stubbed, served, frozenset(missing))

    def _get_start_server(self, history: ContainerHistory) -> str | None:
        start = history.start_requested
        return None if start is None else self._calls[start.index].step.server

    def _find_stubbed_resources(self, history: ContainerHistory) -> frozenset[ResourceLocation]:
        """Return the resources that the container's localizer fetched, or had yet to fetch.

        The node fetches PUBLIC resources itself. If localization finished, it had cached those that no
        heartbeat reports.
        """
        localization, interrupted = history.localization, history.interrupted
        if not localization.heartbeats:
            return frozenset()
        is_localized = (history.exit is not None and history.exit.status >= 0) or any(
            self._calls[heartbeat.index].step.response.get("action") == "DIE"
            and (interrupted is None or heartbeat < interrupted)
            for heartbeat in localization.heartbeats
        )
        resources = (entry.get("value", {}) for entry in localization.declared_resources)
        locations = {
            decode_resource_location(resource)
            for resource in resources
            if resource.get("visibility") != "PUBLIC"
        }
        return frozenset(
            location
            for location in locations
            if location in localization.reported_resources
            or not (is_localized or (localization.node_address, location) in self._cached_timestamps)
        )
