"""Runs the rules over calls and notices. Time is passed in, so capture files and live runs agree."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from itertools import count
from typing import Any, NamedTuple, cast

from yarnsniff.analyze.cause_chains import CauseLinker
from yarnsniff.analyze.event_reader import EventReader, EventSource, get_position
from yarnsniff.analyze.findings import Finding, FindingType, Occurrence, sort_findings
from yarnsniff.analyze.rules import RULES
from yarnsniff.analyze.rules.frameworks import FrameworkTracker
from yarnsniff.capture.plan import Coverage
from yarnsniff.dissect import Call, CallFilter, CallOrNotice
from yarnsniff.lru_dict import LruDict
from yarnsniff.yarn.events import ApplicationReported, ApplicationSubmitted, LaunchRequested
from yarnsniff.yarn.state import ClusterState, Retention

MAX_VARIANTS_PER_TYPE = 25  # further variants are merged into one extra finding
MAX_IGNORED_REASON_COUNT = 20
_MAX_MERGE_KEY_COUNT = 10_000
_TICK_SECONDS = 5.0
_LIVE_RETENTION = Retention(max_entry_count=20_000, max_diagnostics_length=0)  # no rule reads stored text


class _FindingKey(NamedTuple):
    finding_type: FindingType
    cause_id: int | None
    variant: Hashable


class Diagnosis:
    """Collects the findings of all rules. Feed it every result; `selection` filters only the findings.

    `retention_seconds` is for live runs: a finding is evicted that long after its creation, so that its next
    occurrence is reported as new. `is_capture_complete` is False if packets were filtered out or dropped.
    `coverage` has the time until which each connection was captured: see `is_observed`.
    """

    def __init__(
        self,
        selection: CallFilter | None = None,
        *,
        retention_seconds: float | None = None,
        is_capture_complete: bool = True,
        coverage: Coverage | None = None,
        read_events: EventSource | None = None,
    ) -> None:
        self.is_capture_complete, self._coverage = is_capture_complete, coverage or Coverage()
        self.ignored_counts = Counter[str]()  # by reason
        self._selection, self._retention_seconds = selection, retention_seconds
        self.state = ClusterState(Retention() if retention_seconds is None else _LIVE_RETENTION)
        self.read_events = read_events or EventReader().read_events
        self.frameworks = FrameworkTracker()
        self._rules = [rule_class(self) for rule_class in RULES]
        self._handlers: dict[type, list[Callable[..., None]]] = defaultdict(list)
        for event_type in (ApplicationSubmitted, ApplicationReported, LaunchRequested):
            self._handlers[event_type].append(self.frameworks.apply_event)
        for rule in self._rules:
            self.register_handlers(rule)
        self._findings: dict[int, Finding] = {}  # by id
        self._ids_by_key: dict[_FindingKey, int] = {}
        self._ids_by_merge_key = LruDict[Hashable, int](_MAX_MERGE_KEY_COUNT)
        self._creation_times: dict[_FindingKey, float] = {}
        self._variant_counts = Counter[FindingType]()  # of root causes
        self._linker = CauseLinker(self._findings, self._record_occurrence)
        self._new_findings: list[Finding] = []
        self._finding_ids = count(1)
        self._now = 0.0

    def register_handlers(self, listener: object) -> None:
        """Register the methods of `listener` that are decorated with `on`."""
        for name, member in vars(type(listener)).items():
            for input_type in getattr(member, "input_types", ()):
                self._handlers[input_type].append(getattr(listener, name))

    def feed(self, results: Iterable[CallOrNotice], now: float | None = None) -> list[Finding]:
        """Pass `results` to the rules, and return the findings that were created.

        Give `now` only if all results up to that time have been fed.
        """
        handlers = self._handlers
        for result in results:
            if not 0 <= result.time - self._now < _TICK_SECONDS:
                # A call is emitted when it ends, so only an early end shows that the clock stepped back.
                end_time = result.end_time if isinstance(result, Call) else result.time
                self._advance_time(result.time if result.time > self._now else min(end_time, self._now))
            for handler in handlers[type(result)]:
                handler(result)
            if type(result) is Call and (events := self.read_events(result)):
                for event in self.state.apply_events(events, get_position(result)):
                    for handler in handlers[type(event)]:
                        handler(event, result)
        if now is not None:
            self._advance_time(now)
        new_findings, self._new_findings = self._new_findings, []
        return new_findings

    def finish(self, now: float | None = None) -> list[Finding]:
        """Evaluate what is still pending when the traffic ends at `now`, and return the new findings."""
        for rule in self._rules:
            rule.finish(now or self._now)
        self._linker.flush(math.inf)
        return self.feed(())

    def get_findings(self) -> list[Finding]:
        """Return all findings, each root cause before its consequences."""
        return sort_findings(self._findings.values())

    def report(self, occurrence: Occurrence) -> None:
        """Add `occurrence` to its finding, unless the filter rejects all of its evidence."""
        if any(self.matches_filter(result, occurrence.application) for result in occurrence.evidence):
            self._linker.add(occurrence)

    def record_ignored(self, reason: str, result: CallOrNotice) -> None:
        """Count `result` under `reason`, as an error that healthy clusters also produce."""
        is_within_limit = reason in self.ignored_counts or len(self.ignored_counts) < MAX_IGNORED_REASON_COUNT
        if is_within_limit and self.matches_filter(result, None):
            self.ignored_counts[reason] += 1

    def is_observed(self, result: CallOrNotice, seconds: float) -> bool:
        """Return True if the connection of `result` was captured for `seconds` after it.

        Only then does the absence of packets show that none were sent.
        """
        return (
            self.is_capture_complete
            and self._coverage.get_end_time(result.client, result.server) >= result.time + seconds
        )

    def matches_filter(self, result: CallOrNotice, application: str | None) -> bool:
        """Return True if the filter accepts `result` when it is attributed to `application`."""
        if not self._selection:
            return True
        if application and isinstance(result, Call):
            result = cast(Call, _AttributedCall(result, application, self._get_user(result, application)))
        return self._selection(result)

    def _get_user(self, result: CallOrNotice, application: str | None) -> str | None:
        """Return the owner of `application` if it is known, otherwise the user of the connection."""
        if isinstance(result, Call):
            application_state = self.state.applications.get(application or "")
            owner = result.operation.context.application_owners.get(application) or (
                application_state.user if application_state else None
            )
            return owner or result.user
        return result.connection.user if result.connection else None

    def _record_occurrence(self, occurrence: Occurrence, cause: Finding | None) -> Finding:
        """Add `occurrence` to its finding below `cause`, and return that finding."""
        merge_key = (occurrence.finding_type.name, occurrence.merge_key)
        finding = self._findings.get(self._ids_by_merge_key.get(merge_key, 0))
        finding = finding or self._get_or_create_finding(occurrence, cause)
        if occurrence.merge_key is not None:
            self._ids_by_merge_key.put(merge_key, finding.id)
        finding.add(occurrence, self._get_user(occurrence.evidence[0], occurrence.application))
        return finding

    def _get_or_create_finding(self, occurrence: Occurrence, cause: Finding | None) -> Finding:
        finding_type = occurrence.finding_type
        if cause:
            key = _FindingKey(finding_type, cause.id, (occurrence.stage, occurrence.exit_status))
        else:
            key = _FindingKey(finding_type, None, (occurrence.stage, occurrence.group_key))
            if key not in self._ids_by_key and self._variant_counts[finding_type] >= MAX_VARIANTS_PER_TYPE:
                key = key._replace(variant=None)
        if key not in self._ids_by_key:
            start_time = occurrence.evidence[0].time
            finding = Finding(next(self._finding_ids), occurrence, start_time, start_time, cause)
            self._findings[finding.id] = finding
            self._ids_by_key[key], self._creation_times[key] = finding.id, self._now
            self._variant_counts[finding_type] += cause is None
            self._new_findings.append(finding)
        return self._findings[self._ids_by_key[key]]

    def _advance_time(self, now: float) -> None:
        """Once per tick, or when the clock steps back, evict expired findings and call each `on_tick`."""
        if abs(now - self._now) < _TICK_SECONDS:
            return
        self._now = now
        if self._retention_seconds is not None:
            for key, creation_time in list(self._creation_times.items()):
                if abs(now - creation_time) > self._retention_seconds:
                    del self._creation_times[key], self._findings[self._ids_by_key.pop(key)]
                    self._variant_counts[key.finding_type] -= key.cause_id is None
        for rule in self._rules:
            rule.on_tick(now)
        self._linker.flush(now)


class _AttributedCall:
    """A view of a call that names many applications, such as a node heartbeat, with only one of them."""

    def __init__(self, call: Call, application: str, user: str | None) -> None:
        self._call, self.application, self.user = call, application, user

    def __getattr__(self, name: str) -> Any:
        return getattr(self._call, name)
