"""Maps the recorded hosts and racks in asks and blacklists to those of the target."""

import itertools
from collections import Counter

from yarnsniff.replay.planning.history import is_starved
from yarnsniff.replay.planning.planner import Plan
from yarnsniff.replay.session.nodes import list_recorded_nodes
from yarnsniff.replay.target import Address
from yarnsniff.yarn.decoding.records import decode_request_key
from yarnsniff.yarn.protocols import Fields
from yarnsniff.yarn.records import ANY_LOCATION, SchedulerRequestKey

_BLACKLIST_FIELDS = ("blacklist_additions", "blacklist_removals")


def clamp_int32(value: int) -> int:
    return max(min(value, 2**31 - 1), -(2**31))


def _find_unsatisfied_strict_locations(plan: Plan, asks: list[Fields]) -> set[str]:
    """Return the hosts and racks that occur only in starved `asks` whose key has `relax_locality` false.

    The recorded cluster may have lacked them, so they are not mapped to nodes of the target.
    """
    attempt = plan.recorded.state.get_attempt()
    strict_keys = {decode_request_key(ask) for ask in asks if ask.get("relax_locality") is False}
    starved_locations, granted_locations = set(), set()
    for ask in asks:
        if (key := decode_request_key(ask)) in strict_keys:
            request_state = attempt.get_request_state(key)
            if request_state.granted_count:
                granted_locations.add(ask.get("resource_name", ""))
            elif is_starved(request_state):
                starved_locations.add(ask.get("resource_name", ""))
    return starved_locations - granted_locations


def _list_mapped_locations(plan: Plan) -> list[str]:
    """Return the distinct recorded hosts and racks to map, with the recorded nodes first."""
    requests = [call.step.request for call in plan.planned_calls]
    asks = [ask for request in requests for ask in request.get("ask", ())]
    requested = [ask.get("resource_name", "") for ask in asks]
    blacklisted = [
        location
        for request in requests
        for field in _BLACKLIST_FIELDS
        for location in request.get("blacklist_request", {}).get(field, ())
    ]
    excluded = _find_unsatisfied_strict_locations(plan, asks)
    locations = [node.host for node in list_recorded_nodes(plan.session)]
    locations += [location for location in (*requested, *blacklisted) if location not in excluded]
    return [location for location in dict.fromkeys(locations) if location not in ("", ANY_LOCATION)]


class LocalityMapping:
    """Maps every recorded rack to the target's largest rack, and the recorded hosts to its hosts in rotation.

    One rack is used because a recording does not show which host is in which rack.
    """

    def __init__(self, plan: Plan, racks_by_node: dict[Address, str]) -> None:
        self._live_locations: dict[str, str] = {}  # by recorded location
        for rack, _ in Counter(racks_by_node.values()).most_common(1):
            hosts = itertools.cycle(
                sorted({node.host for node in racks_by_node if racks_by_node[node] == rack})
            )
            for location in _list_mapped_locations(plan):
                self._live_locations[location] = rack if location.startswith("/") else next(hosts)
        self._source_counts = Counter(self._live_locations.values())  # recorded locations per live location
        # For each key and shared live location: the last container count of each recorded location.
        self._container_counts: dict[tuple[SchedulerRequestKey, str], dict[str, int]] = {}

    def map_request(self, request: Fields) -> Fields:
        """Return the `allocate` `request` with live locations. Requests must be mapped in the order sent."""
        if "ask" in request:
            request = request | {"ask": self._map_asks(request["ask"])}
        if blacklist := request.get("blacklist_request"):
            mapped_fields = {
                field: [self._map_blacklist_entry(location) for location in blacklist[field]]
                for field in _BLACKLIST_FIELDS
                if field in blacklist
            }
            request = request | {"blacklist_request": blacklist | mapped_fields}
        return request

    def _map_blacklist_entry(self, location: str) -> str:
        """Map `location` unless it shares its live location with another, which would be blacklisted too."""
        live_location = self._live_locations.get(location, "")
        return live_location if self._source_counts[live_location] == 1 else location

    def _map_asks(self, asks: list[Fields]) -> list[Fields]:
        """Map `asks`, and merge those with the same key and live location.

        Counts are absolute, so a merged ask has the sum of the last counts from all requests so far.
        """
        mapped_asks: dict[object, Fields] = {}
        for index, ask in enumerate(asks):
            recorded_location = ask.get("resource_name", "")
            live_location = self._live_locations.get(recorded_location)
            if live_location is None:
                mapped_asks[index] = ask
            elif self._source_counts[live_location] == 1:
                mapped_asks[index] = ask | {"resource_name": live_location}
            else:
                merge_key = (decode_request_key(ask), live_location)
                counts = self._container_counts.setdefault(merge_key, {})
                counts[recorded_location] = ask.get("num_containers", 0)
                total_count = clamp_int32(sum(counts.values()))
                mapped_asks[merge_key] = ask | {"resource_name": live_location, "num_containers": total_count}
        return list(mapped_asks.values())
