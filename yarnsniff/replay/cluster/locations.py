"""Assigns each recorded host a loopback address, and maps the hosts and racks in an AM's requests."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from ipaddress import IPv4Address

from yarnsniff.replay.cluster.model import Node
from yarnsniff.replay.planning.planned_calls import PlannedCall
from yarnsniff.replay.planning.planner import Plan
from yarnsniff.replay.spool import MappedSequence

_FIRST_ADDRESS = IPv4Address("127.128.0.1")


def assign_loopback_hosts(nodes: Sequence[Node]) -> dict[str, str]:
    """Return a distinct loopback address for each host of `nodes`."""
    hosts = dict.fromkeys(node.host for node in nodes)
    return {host: str(_FIRST_ADDRESS + index) for index, host in enumerate(hosts)}


def map_plan_locations(plan: Plan, live_locations: Mapping[str, str]) -> Plan:
    """Return `plan` with the hosts and racks in its asks and blacklists replaced. Others are unchanged."""

    def map_call(call: PlannedCall) -> PlannedCall:
        request = dict(call.step.request)
        if "ask" in request:
            request["ask"] = [
                ask | {"resource_name": live_locations[name]}
                if (name := ask.get("resource_name")) in live_locations
                else ask
                for ask in request["ask"]
            ]
        if blacklist := request.get("blacklist_request"):
            request["blacklist_request"] = {
                key: [live_locations.get(name, name) for name in names] if isinstance(names, list) else names
                for key, names in blacklist.items()
            }
        return (
            call if request == call.step.request else replace(call, step=replace(call.step, request=request))
        )

    return replace(plan, planned_calls=MappedSequence(map_call, plan.planned_calls))
