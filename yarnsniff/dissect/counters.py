"""Counts of the connections and calls in a capture, and of the data that was not decoded."""

from collections import Counter
from dataclasses import dataclass, field

INVALID_BODY_PROBLEM = "calls with a body that does not parse"


@dataclass(slots=True)
class DissectionCounters:
    """The figures of the summary that commands print on stderr."""

    tcp_connection_count: int = 0
    mid_stream_connection_count: int = 0
    ping_count: int = 0
    connections_by_dialect: Counter[str] = field(default_factory=Counter)  # of the connections that carry RPC
    calls_by_status: Counter[str] = field(default_factory=Counter)  # of all calls, before any filter
    problems: Counter[str] = field(default_factory=Counter)  # by description, a plural noun phrase

    @property
    def rpc_connection_count(self) -> int:
        return self.connections_by_dialect.total()

    @property
    def calls(self) -> int:
        return self.calls_by_status.total()

    def merge(self, other: DissectionCounters) -> None:
        """Add the counts of `other`, which is from another shard."""
        self.tcp_connection_count += other.tcp_connection_count
        self.connections_by_dialect += other.connections_by_dialect
        self.mid_stream_connection_count += other.mid_stream_connection_count
        self.ping_count += other.ping_count
        self.calls_by_status += other.calls_by_status
        self.problems += other.problems
