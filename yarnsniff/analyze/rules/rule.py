"""The base class of rules, cause tables, and the tracker for conditions that stay pending."""

import math
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from yarnsniff.analyze.findings import FindingType, Occurrence
from yarnsniff.analyze.rules.frameworks import FrameworkTracker
from yarnsniff.dissect import Call, CallOrNotice
from yarnsniff.lru_dict import LruDict
from yarnsniff.yarn.state import ClusterState

PENDING_TIMEOUT = 60.0  # seconds; a longer wait is reported even if it is resolved later
MAX_ENTRY_COUNT = 10_000  # for each mapping that retains calls or notices
_IDLE_TIMEOUT = 900.0


def on[Handler: Callable[..., None]](*input_types: type) -> Callable[[Handler], Handler]:
    """Register a rule's method for `Call`, `Notice` or event types. An event comes with its call."""

    def mark_handler(handler: Handler) -> Handler:
        vars(handler)["input_types"] = input_types
        return handler

    return mark_handler


class RuleContext(Protocol):
    """The part of a diagnosis that rules use."""

    state: ClusterState
    frameworks: FrameworkTracker

    def report(self, occurrence: Occurrence) -> None: ...

    def record_ignored(self, reason: str, result: CallOrNotice) -> None: ...

    def is_observed(self, result: CallOrNotice, seconds: float) -> bool: ...


class Rule:
    """Inspects calls, notices and events in methods decorated with `on`, and reports occurrences."""

    def __init__(self, context: RuleContext) -> None:
        self.context = context
        self.report = context.report
        self.state = context.state
        self.frameworks = context.frameworks
        self.initialize()
        self._trackers = [value for value in vars(self).values() if isinstance(value, PendingTracker)]

    def initialize(self) -> None:
        """Create the rule's state. It must be bounded, for example with `LruDict`."""

    def on_tick(self, now: float) -> None:
        """Expire idle pending entries. Called every few seconds of capture time."""
        for tracker in self._trackers:
            tracker.expire_entries(now)

    def finish(self, now: float) -> None:
        """Evaluate all pending entries, because the traffic ended at `now`."""
        for tracker in self._trackers:
            tracker.expire_entries(math.inf)


def pop_idle_values[Key, Value](
    entries: LruDict[Key, Value], get_time: Callable[[Value], float], now: float, timeout: float
) -> Iterator[Value]:
    """Remove and yield the oldest values whose time is over `timeout` from `now`.

    The difference is absolute, so that values also expire after the clock steps back.
    """
    while entries and abs(now - get_time(next(iter(entries.values())))) > timeout:
        yield entries.popitem(last=False)[1]


class CausePattern(NamedTuple):
    """A table row that maps a regular expression over Hadoop's message to a finding type."""

    pattern: str
    finding_type: FindingType | None  # None if healthy clusters also produce it
    summary: str = ""


def match_cause(text: str, table: Sequence[CausePattern]) -> CausePattern:
    """Return the first row of `table` that matches `text`. The last row must match any text."""
    return next(cause for cause in table if re.search(cause.pattern, text))


@dataclass(slots=True)
class PendingEntry[Detail]:
    """A pending condition, with the first and the latest call that showed it."""

    first_call: Call
    last_call: Call
    detail: Detail
    duration: float = 0.0  # seconds, without any backward step of the clock

    @property
    def evidence(self) -> list[Call]:
        return [self.first_call] if self.first_call is self.last_call else [self.first_call, self.last_call]


class PendingTracker[Detail]:
    """Tracks pending conditions by key. A duration spans only calls that show the condition.

    `evaluate` receives each entry that exceeds PENDING_TIMEOUT, fails or expires, and returns the occurrence
    to report, if any.
    """

    def __init__(self, rule: Rule, evaluate: Callable[[PendingEntry[Detail]], Occurrence | None]) -> None:
        self._report, self._evaluate = rule.report, evaluate
        self.entries = LruDict[Hashable, PendingEntry[Detail]](MAX_ENTRY_COUNT)

    def update(self, key: Hashable, call: Call, detail: Detail) -> None:
        """Record that `call` shows the condition `key` as still pending."""
        previous = self.entries.get(key) or PendingEntry(call, call, detail)
        duration = previous.duration + max(call.time - previous.last_call.time, 0.0)
        entry = self.entries.put(key, PendingEntry(previous.first_call, call, detail, duration))
        if entry.duration >= PENDING_TIMEOUT:
            self._report_entry(entry)

    def discard(self, key: Hashable) -> None:
        """Remove `key` without a report: it was resolved, or the capture may have missed its resolution."""
        self.entries.pop(key, None)

    def mark_failed(self, key: Hashable) -> None:
        """Remove `key`, and evaluate its entry."""
        if entry := self.entries.pop(key, None):
            self._report_entry(entry)

    def expire_entries(self, now: float) -> None:
        """Remove and evaluate the entries that are idle at `now`."""
        for entry in pop_idle_values(self.entries, lambda entry: entry.last_call.time, now, _IDLE_TIMEOUT):
            self._report_entry(entry)

    def _report_entry(self, entry: PendingEntry[Detail]) -> None:
        if occurrence := self._evaluate(entry):
            occurrence.weight = entry.duration
            self._report(occurrence)
