"""Links each occurrence to the finding that caused it.

A consequence can reach the wire before its cause: an AM reports its final status before its node reports its
exit. So an application's exits and outcome are held for a few seconds, and are then linked in causal order.
"""

import math
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from yarnsniff.analyze.cause_line import has_exception
from yarnsniff.analyze.findings import Finding, Occurrence, Severity, Stage
from yarnsniff.analyze.formatting import get_simple_class_name
from yarnsniff.lru_dict import LruDict

QUIET_SECONDS = 5.0  # without a new occurrence, after which an application's occurrences are linked
_MAX_HOLD_SECONDS = 30.0
_MAX_HELD_COUNT = 1_000  # of all applications
_MAX_TRACKED_COUNT = 5_000
_MAX_LINK_COUNT = 16  # for each application
_MAX_CAUSE_AGE = 120.0  # seconds before a failure, for a cause that the failure's diagnostics do not name
_SHUTDOWN_SECONDS = 5.0  # the exits of an AM's workers can be reported this long before its own

_KILLED = "application-killed"
_NODE_FAILURES = ("node-lost", "node-unhealthy")
# The findings of the same application that can cause each finding.
_APPLICATION_CAUSES = {"containers-unused": ("start-refused", "invalid-token")}
# What a process that outlives its application or attempt runs into.
_SHUTDOWN_ERRORS = ("am-out-of-step", "invalid-token")
# How Spark, Flink, Tez, MapReduce and DistributedShell say that they failed because workers did.
_WORKER_FAILURE = re.compile(
    r"Max number of executor failures|ExecutorLostFailure|FetchFailed|TaskManager with id|remote task manager"
    r"|Container (failed|completed)\W{1,3}exitCode|Job failed as tasks failed|failed = [1-9]"
)


class _Link(NamedTuple):
    """The latest occurrence of a finding in one application."""

    finding_id: int
    stage: Stage
    first_time: float
    last_time: float
    container: str | None


@dataclass(slots=True)
class _Batch:
    first_time: float
    last_time: float
    occurrences: list[Occurrence] = field(default_factory=list)


class CauseLinker:
    """Passes each occurrence and its cause to `record`, which returns the finding that it joined.

    `findings` maps ids to findings. The linker retains only ids, so an evicted finding is no longer a cause.
    """

    def __init__(
        self, findings: dict[int, Finding], record: Callable[[Occurrence, Finding | None], Finding]
    ) -> None:
        self._findings, self._record = findings, record
        self._batches: dict[str, _Batch] = {}  # by application
        self._held_count = 0
        self._links = LruDict[str, LruDict[int, _Link]](_MAX_TRACKED_COUNT)  # by application and finding id
        self._node_failures = LruDict[Hashable, int](_MAX_TRACKED_COUNT)  # finding ids, by node

    def add(self, occurrence: Occurrence) -> None:
        application, time = occurrence.application, occurrence.time
        if not application or (occurrence.stage is Stage.OTHER and application not in self._batches):
            self._record_link(occurrence, [occurrence])
            return
        batch = self._batches.setdefault(application, _Batch(time, time))
        batch.last_time = max(batch.last_time, time)
        batch.occurrences.append(occurrence)
        self._held_count += 1
        if self._held_count > _MAX_HELD_COUNT:
            self._flush_batch(next(iter(self._batches)))

    def flush(self, now: float) -> None:
        """Link the occurrences that have been held for long enough at `now`."""
        for application, batch in list(self._batches.items()):
            if abs(now - batch.last_time) >= QUIET_SECONDS or now - batch.first_time >= _MAX_HOLD_SECONDS:
                self._flush_batch(application)

    def _flush_batch(self, application: str) -> None:
        occurrences = self._batches.pop(application).occurrences
        self._held_count -= len(occurrences)
        endings = [each for each in occurrences if each.stage >= Stage.AM_EXIT]
        shutdown_effects = []
        for occurrence in sorted(occurrences, key=lambda each: each.stage):
            if ending := next((each for each in endings if _is_shutdown_effect(occurrence, each)), None):
                shutdown_effects.append((occurrence, ending))
            else:
                self._record_link(occurrence, endings)
        for occurrence, ending in shutdown_effects:
            self._record(occurrence, self._find_latest(application, ending.stage))

    def _record_link(self, occurrence: Occurrence, endings: Sequence[Occurrence]) -> None:
        finding = self._record(occurrence, self._find_cause(occurrence, endings))
        if occurrence.finding_type.name in _NODE_FAILURES:
            for node in (occurrence.node, None):  # None is for a container whose node is unknown
                self._node_failures.put(node, finding.id)
        if application := occurrence.application:
            links = self._links.get(application) or LruDict[int, _Link](_MAX_LINK_COUNT)
            self._links.put(application, links)
            first_time = links[finding.id].first_time if finding.id in links else occurrence.time
            link = _Link(finding.id, occurrence.stage, first_time, occurrence.time, occurrence.container)
            links.put(finding.id, link)

    def _list_links(self, application: str | None) -> list[tuple[_Link, Finding]]:
        links: dict[int, _Link] = self._links.get(application or "") or {}
        return [(link, self._findings[key]) for key, link in links.items() if key in self._findings]

    def _find_latest(self, application: str | None, stage: Stage, since: float = -math.inf) -> Finding | None:
        return next(
            (
                each
                for link, each in reversed(self._list_links(application))
                if link.stage is stage and link.last_time >= since
            ),
            None,
        )

    def _find_cause(self, occurrence: Occurrence, endings: Sequence[Occurrence]) -> Finding | None:
        name, application = occurrence.finding_type.name, occurrence.application
        if name == "containers-lost":
            return self._findings.get(self._node_failures.get(occurrence.node, 0))
        if cause_names := _APPLICATION_CAUSES.get(name):
            findings = (finding for _, finding in self._list_links(application))
            return next((each for each in findings if each.finding_type.name in cause_names), None)
        if occurrence.stage is Stage.OUTCOME:
            # An exception that the AM states is not explained by the exit of an earlier attempt.
            since = occurrence.time - _MAX_HOLD_SECONDS if has_exception(occurrence.message) else -math.inf
            am_exit = self._find_latest(application, Stage.AM_EXIT, since) if name != _KILLED else None
            return am_exit or self._find_failure_cause(occurrence, endings)
        if occurrence.stage is Stage.AM_EXIT and not occurrence.has_own_cause:
            outcome = self._find_latest(application, Stage.OUTCOME)
            return outcome or self._find_failure_cause(occurrence, endings)
        if name in _SHUTDOWN_ERRORS:
            return self._find_latest(application, Stage.OUTCOME)
        return None

    def _find_failure_cause(self, failure: Occurrence, endings: Sequence[Occurrence]) -> Finding | None:
        """Return the earlier finding that the diagnostics of `endings` name.

        If they name none, and `failure` states no exception of its own, return a recent error.
        """
        text = "\n".join(each.diagnostics for each in endings)
        blames_workers = any(map(_is_blaming_workers, endings))
        named, recent = [], []
        for link, finding in self._list_links(failure.application):
            is_error = finding.finding_type.severity <= Severity.ERROR
            exception = get_simple_class_name(finding.example.exception)
            if link.stage >= Stage.AM_EXIT or (
                finding.finding_type.is_wait and failure.stage is Stage.AM_EXIT
            ):
                continue
            if failure.finding_type.name == _KILLED and finding.finding_type.name in _SHUTDOWN_ERRORS:
                continue
            is_quoted = (exception and exception in text) or finding.example.message == failure.message != ""
            if is_error and (is_quoted or (blames_workers and link.container)):
                named.append((link, finding))
            elif is_error and failure.time - link.last_time <= _MAX_CAUSE_AGE:
                recent.append((link, finding))
        candidates = named or ([] if has_exception(failure.message) else recent)
        # Errors before the last burst were survived, and those within it usually follow from its first.
        last_time = max((link.last_time for link, _ in candidates), default=0.0)
        burst = [item for item in candidates if last_time - item[0].last_time <= _MAX_CAUSE_AGE]
        return min(burst, key=lambda item: item[0].first_time)[1] if burst else None


def _is_blaming_workers(ending: Occurrence) -> bool:
    if ending.has_own_cause:
        return False
    return ending.is_caused_by_workers or _WORKER_FAILURE.search(ending.diagnostics) is not None


def _is_shutdown_effect(occurrence: Occurrence, ending: Occurrence) -> bool:
    """Return True if `occurrence` only results from `ending`, which is an AM's exit or an outcome."""
    if occurrence.stage is Stage.OTHER:
        return occurrence.finding_type.name in _SHUTDOWN_ERRORS and occurrence.time > ending.time
    return (
        occurrence.stage is Stage.WORKER_EXIT
        and ending.stage is Stage.AM_EXIT
        and occurrence.attempt == ending.attempt
        and occurrence.time >= ending.time - _SHUTDOWN_SECONDS
        and not occurrence.has_own_cause
        and (ending.has_own_cause or has_exception(ending.message))
        and ending.message != occurrence.message
        and not _is_blaming_workers(ending)
    )
