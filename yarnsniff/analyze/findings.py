"""The occurrences that rules report, and the findings that group them."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from yarnsniff.analyze.cause_line import MAX_DIAGNOSTICS_LENGTH
from yarnsniff.analyze.formatting import get_simple_class_name, normalize_message, summarize_diagnostics
from yarnsniff.dissect import Call, CallOrNotice
from yarnsniff.yarn.ids import get_application_id

MAX_EVIDENCE_COUNT = 8
MAX_DIAGNOSTICS_COUNT = 20
ID_KINDS = ("applications", "attempts", "containers", "nodes", "users", "clients", "servers")


class Severity(IntEnum):
    CRITICAL = 0  # a daemon or node is out of service, which affects every application
    ERROR = 1  # an application or a container failed, or cannot make progress
    WARNING = 2  # the work may have continued


class Stage(IntEnum):
    """The position of an occurrence in the failure of an application, in causal order."""

    OTHER = 0
    WORKER_EXIT = 1  # of any container but the ApplicationMaster's
    AM_EXIT = 2
    OUTCOME = 3  # the application failed or was killed


class FindingType(NamedTuple):
    """The constant part of a finding. Occurrences are grouped only if all of these fields are equal."""

    name: str  # stable, for scripts
    severity: Severity
    title: str
    advice: str  # a format string: see `Finding.advice`
    is_wait: bool = False  # a wait can make a client give up, but does not make a process exit

    def with_advice(self, advice: str) -> FindingType:
        """Return a variant with different `advice`, whose occurrences form a separate finding."""
        return self._replace(advice=advice)


@dataclass(slots=True)
class Occurrence:
    """One instance of a problem, as a rule reports it."""

    finding_type: FindingType
    summary: str
    evidence: Sequence[CallOrNotice]
    group_key: Hashable = None  # occurrences of one type with equal keys form one finding
    deduplication_key: Hashable = None  # occurrences with equal keys are counted once
    repeat_count: int = 1  # the number of occurrences that this object represents
    weight: float = 0  # the first occurrence with the greatest weight is the finding's example
    application: str | None = None
    container: str | None = None
    node: str | None = None
    exception: str | None = None
    diagnostics: str = ""
    exit_status: int | None = None
    message: str = ""  # the line that states the cause; by default it is found in `diagnostics`
    attempt: str | None = None
    executor_id: str | None = None
    stage: Stage = Stage.OTHER
    merge_key: Hashable = None  # occurrences with one name and equal keys join the first one's finding
    has_own_cause: bool = False  # an exit that no other container's failure can explain
    is_caused_by_workers: bool = False  # according to the AM's exit status

    @property
    def time(self) -> float:
        return self.evidence[-1].time

    def __post_init__(self) -> None:
        self.diagnostics = self.diagnostics[:MAX_DIAGNOSTICS_LENGTH]
        self.message = self.message or summarize_diagnostics(self.diagnostics)
        if self.container and not self.application:
            self.application = get_application_id(self.container)


@dataclass(eq=False)
class Finding:
    """A group of occurrences. `example` is the one with the greatest weight."""

    id: int  # unique within a run
    example: Occurrence
    first_time: float
    last_time: float
    caused_by: Finding | None = None  # the direct cause; None for a root cause
    count: int = 0
    ids: dict[str, dict[str, None]] = field(default_factory=lambda: {name: {} for name in ID_KINDS})
    executor_ids: dict[str, str] = field(default_factory=dict)  # by container id
    _other_evidence: list[CallOrNotice] = field(default_factory=list)
    _deduplication_keys: set[Hashable] = field(default_factory=set)
    _diagnostics: dict[str, str] = field(default_factory=dict)

    @property
    def finding_type(self) -> FindingType:
        return self.example.finding_type

    @property
    def depth(self) -> int:
        """The number of causes above this finding: 0 for a root cause."""
        return self.caused_by.depth + 1 if self.caused_by else 0

    @property
    def advice(self) -> str:
        """The advice of the finding type, with the example's ids in its commands."""
        example = self.example
        application = example.application or "APPLICATION_ID"
        logs = f"yarn logs -applicationId {application}"
        logs += f" -containerId {example.container}" if example.container else ""
        read = f"yarnsniff read -v {_build_filter_options(example.evidence[0])}"
        return self.finding_type.advice.format(application=application, logs=f"`{logs}`", read=f"`{read}`")

    @property
    def diagnostics_excerpt(self) -> str:
        """The exception's simple name and the line of the example's diagnostics that states the cause."""
        exception = get_simple_class_name(self.example.exception)
        line = self.example.message
        return line if exception in line else ": ".join(filter(None, (exception, line)))

    @property
    def evidence(self) -> list[CallOrNotice]:
        """The example's calls and notices, followed by a bounded number from other occurrences."""
        return list(
            {id(result): result for result in (*self.example.evidence, *self._other_evidence)}.values()
        )

    def add(self, occurrence: Occurrence, user: str | None) -> None:
        """Merge `occurrence` into this finding. A duplicate adds its ids but is not counted."""
        is_new = (
            occurrence.deduplication_key is None
            or occurrence.deduplication_key not in self._deduplication_keys
        )
        self.count += is_new * occurrence.repeat_count
        if occurrence.deduplication_key is not None:
            self._deduplication_keys.add(occurrence.deduplication_key)
        if occurrence.weight > self.example.weight:
            self.example = occurrence
        for result in occurrence.evidence:
            self.first_time = min(self.first_time, result.time)
            self.last_time = max(self.last_time, result.time)
            self._record_ids(clients=result.client, servers=result.server)
            if is_new and len(self._other_evidence) < MAX_EVIDENCE_COUNT:
                self._other_evidence.append(result)
        self._record_ids(applications=occurrence.application, containers=occurrence.container)
        self._record_ids(nodes=occurrence.node, users=user, attempts=occurrence.attempt)
        if occurrence.container and occurrence.executor_id:
            self.executor_ids[occurrence.container] = occurrence.executor_id
        connection = occurrence.evidence[0].connection
        if connection and connection.application == occurrence.application:
            self._record_ids(attempts=connection.attempt)
        if is_new and occurrence.diagnostics and len(self._diagnostics) < MAX_DIAGNOSTICS_COUNT:
            self._diagnostics.setdefault(normalize_message(occurrence.diagnostics), occurrence.diagnostics)

    def get_other_ids(self) -> dict[str, list[str]]:
        """Return the ids of containers, applications and nodes, except those of the example."""
        example = self.example
        example_ids = {
            "containers": example.container,
            "applications": example.application,
            "nodes": example.node,
        }
        other_ids = {
            name: [identifier for identifier in self.ids[name] if identifier != example_id]
            for name, example_id in example_ids.items()
        }
        return {name: ids for name, ids in other_ids.items() if ids}

    def get_other_diagnostics(self) -> list[str]:
        """Return one diagnostics text for each normalized form that differs from the example's."""
        example_key = normalize_message(self.example.diagnostics)
        return [text for key, text in self._diagnostics.items() if key != example_key]

    def to_dict(self) -> dict[str, Any]:
        """Return the record that `diagnose --json` prints."""
        example, finding_type = self.example, self.finding_type
        return {
            "id": self.id,
            "caused_by": self.caused_by.id if self.caused_by else None,
            "finding": finding_type.name,
            "severity": finding_type.severity.name.lower(),
            "title": finding_type.title,
            "summary": example.summary,
            "message": self.diagnostics_excerpt or None,
            "advice": self.advice,
            "count": self.count,
            "first": self.first_time,
            "last": self.last_time,
            "exception": example.exception,
            "exit_status": example.exit_status,
            "diagnostics": example.diagnostics or None,
            "other_diagnostics": self.get_other_diagnostics(),
            **{name: sorted(ids) for name, ids in self.ids.items()},
            "executors": self.executor_ids,
            "calls": [build_citation(result) for result in self.evidence],
        }

    def _record_ids(self, **ids: str | None) -> None:
        for name, identifier in ids.items():
            if identifier:
                self.ids[name][identifier] = None


def sort_findings(findings: Iterable[Finding]) -> list[Finding]:
    """Return each root cause followed by its consequences, depth first.

    Chains are ordered by their most severe finding. Among equals, those that end an application are first.
    """
    ordered = dict.fromkeys(sorted(findings, key=lambda finding: finding.first_time))
    consequences = defaultdict[Finding | None, list[Finding]](list)
    for finding in ordered:
        consequences[finding.caused_by if finding.caused_by in ordered else None].append(finding)

    def walk_chain(finding: Finding) -> Iterator[Finding]:
        yield finding
        for consequence in consequences[finding]:
            yield from walk_chain(consequence)

    chains = [list(walk_chain(root)) for root in consequences[None]]
    chains.sort(
        key=lambda chain: (
            min(finding.finding_type.severity for finding in chain),
            not any(map(_is_failure_outcome, chain)),
        )
    )
    return [finding for chain in chains for finding in chain]


def _is_failure_outcome(finding: Finding) -> bool:
    is_error = finding.finding_type.severity <= Severity.ERROR
    return finding.example.stage is Stage.OUTCOME and (is_error or finding.caused_by is not None)


def _build_filter_options(result: CallOrNotice) -> str:
    """Return options of `read` that select `result`."""
    if not isinstance(result, Call):
        return "--errors"
    options = [
        f"--app {result.application}" if result.application else "",
        f"--method {result.method}" if (result.method or "").isidentifier() else "",
        "--errors" if result.status != "SUCCESS" else "",
    ]
    return " ".join(filter(None, options))


def build_citation(result: CallOrNotice) -> dict[str, Any]:
    """Return the fields that identify `result` in `read --json`, and its packet in Wireshark."""
    citation = {
        "time": result.time,
        "packet": result.packet_number,
        "client": result.client,
        "server": result.server,
    }
    if isinstance(result, Call):
        return citation | {"call_id": result.call_id, "method": result.method, "status": result.status}
    return citation | {"call_id": None, "method": None, "status": result.kind.value}
