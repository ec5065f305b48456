"""The size of a cluster session, as text."""

from yarnsniff.analyze.formatting import format_count, format_duration
from yarnsniff.replay.cluster.model import ClusterSession


def describe_cluster(session: ClusterSession) -> str:
    """Return text such as `2 nodes, 1 application and 30 calls over 26 s`."""
    am_call_count = sum(len(attempt.steps) for each in session.applications for attempt in each.attempts)
    call_count = am_call_count + len(session.calls) + len(session.applications)
    return f"{format_cluster_counts(session, call_count)} over {format_duration(session.duration)}"


def format_cluster_counts(session: ClusterSession, call_count: int) -> str:
    return (
        f"{format_count(len(session.nodes), 'node')}, "
        f"{format_count(len(session.applications), 'application')} and {format_count(call_count, 'call')}"
    )
