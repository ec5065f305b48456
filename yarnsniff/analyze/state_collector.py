"""Builds a `ClusterState` from the calls of a capture."""

from collections.abc import Iterable

from yarnsniff.analyze.event_reader import EventReader, EventSource, get_position
from yarnsniff.dissect import Call, CallOrNotice
from yarnsniff.errors import YarnsniffError
from yarnsniff.yarn.events import Event
from yarnsniff.yarn.position import Position
from yarnsniff.yarn.state import ClusterState, Retention

MAX_ENTRY_COUNT = 500_000


class StateCollector:
    """Applies the events of calls to `state`."""

    def __init__(self, read_events: EventSource | None = None) -> None:
        self.state = ClusterState(Retention(MAX_ENTRY_COUNT, max_diagnostics_length=100))
        self._read_events = read_events or EventReader().read_events

    def feed(self, results: Iterable[CallOrNotice]) -> None:
        """Apply the events of `results`."""
        self.apply((get_position(call), self._read_events(call)) for call in results if type(call) is Call)

    def apply(self, calls: Iterable[tuple[Position, list[Event]]]) -> None:
        """Apply `calls`. Raise YarnsniffError above MAX_ENTRY_COUNT, rather than lose entries."""
        state = self.state
        for position, events in calls:
            state.apply_events(events, position)
        if any(entries.evicted_count for entries in (state.containers, state.attempts, state.applications)):
            raise YarnsniffError(
                f"the input has more than {MAX_ENTRY_COUNT:,} containers or applications: read fewer files"
            )
