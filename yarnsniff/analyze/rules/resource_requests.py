"""Rules for ApplicationMasters that are granted too few containers, or too many."""

from dataclasses import dataclass, field
from typing import NamedTuple

from yarnsniff.analyze.findings import FindingType, Occurrence, Severity
from yarnsniff.analyze.formatting import format_count, format_duration
from yarnsniff.analyze.rules.error_causes import START_REFUSED
from yarnsniff.analyze.rules.frameworks import SPARK
from yarnsniff.analyze.rules.rule import (
    MAX_ENTRY_COUNT,
    PendingEntry,
    PendingTracker,
    Rule,
    on,
    pop_idle_values,
)
from yarnsniff.dissect import Call
from yarnsniff.lru_dict import LruDict
from yarnsniff.yarn.attempts import RequestState
from yarnsniff.yarn.events import (
    Allocation,
    AmFinished,
    AmRegistered,
    ContainerStatusReported,
    KillRequested,
    StatusSource,
)
from yarnsniff.yarn.records import Resource, ResourceRequest

STARVED = FindingType(
    "asks-starved",
    Severity.ERROR,
    "Resource requests not satisfied",
    "Check the queue's capacity and user limit, and whether any one node has that much free.",
    is_wait=True,
)
SURPLUS = FindingType(
    "surplus-containers",
    Severity.WARNING,
    "Surplus containers",
    "An ask is a total, not an increment: call AMRMClient.removeContainerRequest for each grant.",
)
PROBABLY_REFUSED = START_REFUSED.with_advice(
    "Read the error in `yarn logs -applicationId {application} -am ALL`, or capture on a node."
    " The usual cause is a service that yarn.nodemanager.aux-services lacks, such as spark_shuffle."
)

STARVATION_TIMEOUT = 10.0
MIN_SURPLUS_COUNT = 5
MIN_RESENT_COUNT = 2
MAX_UNUSED_AGE = 30.0  # seconds from grant to release; an older container may have been used
_IDLE_TIMEOUT = 300.0
_MAX_UNREPORTED_COUNT = 100


class UnsatisfiedRequests(NamedTuple):
    """The smallest request that an attempt waits for, and the cluster as the attempt last saw it."""

    attempt_key: str
    request: ResourceRequest
    pending_count: int
    headroom: Resource | None
    node_count: int | None
    blacklisted_count: int


class StarvedRequestRule(Rule):
    """Reports attempts whose pending requests receive no container.

    Any grant counts as progress for unconstrained requests. Requests with a label or strict locality are
    tracked separately, and only their own grants count.
    """

    def initialize(self) -> None:
        self._pending = PendingTracker[UnsatisfiedRequests](self, self._evaluate_entry)
        self._attempt_keys = LruDict[str | None, str](MAX_ENTRY_COUNT)  # the latest, by application
        self._worker_counts = LruDict[str | None, int](MAX_ENTRY_COUNT)  # by application

    @on(AmRegistered)
    def on_am_registered(self, event: AmRegistered, call: Call) -> None:
        self._worker_counts.pop(call.application, None)
        self._discard_entries(event.attempt_key)

    @on(AmFinished)
    def on_am_finished(self, event: AmFinished, call: Call) -> None:
        if event.final_status == "SUCCEEDED":
            self._discard_entries(event.attempt_key)
        self._fail_entries(event.attempt_key)

    @on(KillRequested)
    def on_kill_requested(self, event: KillRequested, call: Call) -> None:
        self._fail_entries(self._attempt_keys.get(event.application_id))

    @on(ContainerStatusReported)
    def on_container_status(self, event: ContainerStatusReported, call: Call) -> None:
        if event.source is StatusSource.ALLOCATE and self._worker_counts.get(call.application):
            self._worker_counts[call.application] -= 1

    @on(Allocation)
    def on_allocation(self, event: Allocation, call: Call) -> None:
        key, attempt = event.attempt_key, self.state.get_attempt(event.attempt_key)
        if event.response is None or (result := attempt.last_allocation) is None:
            return
        if key != event.am_address:
            self._discard_entries(event.am_address)  # its key while its attempt id was unknown
        if not result.is_consecutive:
            self._discard_entries(key)
        application = call.application
        self._attempt_keys.put(application, key)
        worker_count = self._worker_counts.get(application, 0) + len(result.grants)
        framework = self.frameworks.get_framework(application)
        if self._worker_counts.put(application, worker_count) and framework and framework.is_elastic:
            self._discard_entries(key)  # such a job requests all that it could use, and runs with less
            return
        granted_keys = {grant.key for grant in result.grants.values()}
        all_pending = [
            (request, request_state)
            for request_state in attempt.list_pending_requests()
            if (request := request_state.request)
        ]
        for is_constrained in (False, True):
            pending = [
                (request, request_state)
                for request, request_state in all_pending
                if request.is_constrained == is_constrained
            ]
            progress_keys = {request.key for request, _ in pending} if is_constrained else granted_keys
            if not pending or progress_keys & granted_keys:
                self._pending.discard((key, is_constrained))
            if pending:
                request, smallest = min(pending, key=_get_resource)
                blacklisted_count = len(attempt.blacklist)
                shortage = UnsatisfiedRequests(
                    key,
                    request,
                    smallest.pending_count,
                    attempt.headroom,
                    attempt.node_count,
                    blacklisted_count,
                )
                self._pending.update((key, is_constrained), call, shortage)

    def _discard_entries(self, attempt_key: str) -> None:
        for is_constrained in (False, True):
            self._pending.discard((attempt_key, is_constrained))

    def _fail_entries(self, attempt_key: str | None) -> None:
        for is_constrained in (False, True):
            self._pending.mark_failed((attempt_key, is_constrained))

    def _evaluate_entry(self, entry: PendingEntry[UnsatisfiedRequests]) -> Occurrence | None:
        if entry.duration < STARVATION_TIMEOUT:
            return None
        shortage, application = entry.detail, entry.last_call.application
        finding_type, reason = _describe_shortage(shortage)
        summary = (
            f"{application or f'The AM at {entry.last_call.client}'} requested"
            f" {format_count(shortage.pending_count, 'container')} of {shortage.request.resource}"
            f" and received none in {format_duration(entry.duration)}{reason}."
        )
        return Occurrence(
            finding_type,
            summary,
            entry.evidence,
            deduplication_key=shortage.attempt_key,
            application=application,
        )


def _get_resource(item: tuple[ResourceRequest, RequestState]) -> Resource:
    return item[0].resource


def _describe_shortage(shortage: UnsatisfiedRequests) -> tuple[FindingType, str]:
    """Return the finding type and the end of the summary for the most specific cause of `shortage`."""
    _, request, _, headroom, node_count, blacklisted_count = shortage
    if node_count == 0:
        return STARVED.with_advice("Check `yarn node -list -all`."), ": the cluster has no active node"
    if request.node_label:
        advice = (
            "Check that a node with free capacity has the label, and the queue's capacity for that label."
        )
        return STARVED.with_advice(advice), f": it requires nodes with the label {request.node_label}"
    if request.strict_locations is not None:
        advice = (
            "Check that those nodes exist under exactly those names and have capacity, or relax locality."
        )
        locations = ", ".join(request.strict_locations[:3]) or "certain nodes"
        return STARVED.with_advice(advice), f": it accepts only {locations}"
    if node_count and blacklisted_count >= node_count:
        advice = "See why the AM blacklisted them: usually earlier containers failed there."
        reason = f": it has blacklisted {format_count(blacklisted_count, 'node')} of {node_count}"
        return STARVED.with_advice(advice), reason
    if headroom and (scarce_amounts := _list_scarce_amounts(request.resource, headroom)):
        advice = (
            "The queue or the user's share of it is full: see what holds it in `yarn top`, or request less."
        )
        return STARVED.with_advice(advice), f": its headroom is only {' and '.join(scarce_amounts)}"
    return STARVED, f", although its headroom is {headroom}" if headroom else ""


def _list_scarce_amounts(requested: Resource, headroom: Resource) -> list[str]:
    """Return the headroom of each resource type that has less than `requested`, such as `0 yarn.io/gpu`."""
    available = headroom.amounts
    if not headroom.others and headroom.vcores <= 1 and headroom.memory < requested.memory:
        requested = requested._replace(vcores=0)  # a scheduler that counts only memory reports 0 or 1
    return [
        format_count(amount, "vcore") if name == "vcores" else f"{amount} {name}"
        for name, requested_amount in requested.amounts.items()
        if (amount := available.get(name, 0)) < requested_amount
    ]


@dataclass(slots=True)
class _SurplusCounters:
    """One application's counts since it was last idle."""

    last_time: float = 0.0
    granted_count: int = 0
    unused_count: int = 0
    resent_count: int = 0
    first_resend: Call | None = None
    unreported: list[tuple[str, Call]] = field(default_factory=list)  # unused containers, and their releases


class SurplusContainerRule(Rule):
    """Reports an AM that repeats its ask after grants, and releases most of the containers unused.

    Spark does that only for containers that it could not start, which a capture of the RM does not show.
    """

    def initialize(self) -> None:
        self._counters = LruDict[str, _SurplusCounters](MAX_ENTRY_COUNT)

    @on(Allocation)
    def on_allocation(self, event: Allocation, call: Call) -> None:
        application, request = call.application, event.request
        result = self.state.get_attempt(event.attempt_key).last_allocation
        if not (application and event.response and result):
            return
        if not (request.resource_requests or request.released_ids or result.grants):
            return
        counters = self._counters.put(application, self._counters.get(application) or _SurplusCounters())
        counters.last_time = call.time
        if result.resent_count:
            counters.resent_count += result.resent_count
            counters.first_resend = counters.first_resend or call
        unused = [
            (container_id, call)
            for container_id in dict.fromkeys(request.released_ids)
            if self._is_unused(container_id, call)
        ]
        counters.unused_count += len(unused)
        counters.unreported = counters.unreported[-_MAX_UNREPORTED_COUNT:] + unused
        is_mostly_unused = counters.unused_count >= max(MIN_SURPLUS_COUNT, counters.granted_count / 2)
        if is_mostly_unused and counters.resent_count >= MIN_RESENT_COUNT:
            self._report_surplus(counters, application)
        counters.granted_count += len(result.grants)

    def on_tick(self, now: float) -> None:
        list(pop_idle_values(self._counters, lambda counters: counters.last_time, now, _IDLE_TIMEOUT))

    def _is_unused(self, container_id: str, release: Call) -> bool:
        """Return True if `release` is the container's first, soon after its grant, and no start was seen."""
        container = self.state.containers.get(container_id)
        if (
            not (container and container.grant and container.released)
            or container.started
            or self.frameworks.get_launch(container_id)
            or container.first_running
        ):
            return False
        age = release.time - container.grant.position.timestamp
        return container.released.timestamp == release.time and age <= MAX_UNUSED_AGE

    def _report_surplus(self, counters: _SurplusCounters, application: str) -> None:
        assert counters.first_resend
        summary = (
            f"{application} repeated its ask {format_count(counters.resent_count, 'time')}"
            f" after it was granted, and released {counters.unused_count:,} of"
            f" {format_count(counters.granted_count, 'container')} unused."
        )
        finding_type = SURPLUS
        if self.frameworks.get_framework(application) is SPARK:
            finding_type = PROBABLY_REFUSED
            summary = (
                f"The nodes probably refuse to start the executors of {application}: it released"
                f" {counters.unused_count:,} of {format_count(counters.granted_count, 'container')}"
                " before they ran, and requested them again."
            )
        for container, call in counters.unreported:
            evidence = list(dict.fromkeys((counters.first_resend, call)))
            self.report(
                Occurrence(finding_type, summary, evidence, weight=counters.unused_count, container=container)
            )
        counters.unreported = []
