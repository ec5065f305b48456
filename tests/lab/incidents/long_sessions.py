"""Long sessions with one failure each, as inputs for `minimize`."""

from .recorder import register_incident


@register_incident(("rm", "Invalid resource ask"), capture_host="nm1", heartbeat_ms=100)
def trigger_buried_ask(cluster):
    cluster.run_scenario("LongSessions.runWithInvalidRequest", host="nm1")


@register_incident(("nm1", "to LOCALIZATION_FAILED"), capture_host="nm1", heartbeat_ms=100)
def trigger_buried_fetch(cluster):
    cluster.run_scenario("LongSessions.runWithFetchFailure", host="nm1")


@register_incident(("rm", "of capacity <memory:2560"), capture_host="nm1", heartbeat_ms=100)
def trigger_buried_starvation(cluster):
    cluster.run_scenario("LongSessions.runWithStarvedRequest", host="nm1")
