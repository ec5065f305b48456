"""The rule for containers that failed, were preempted, or failed to localize their resources."""

import re
from typing import NamedTuple

from yarnsniff.analyze.cause_line import has_exception
from yarnsniff.analyze.findings import FindingType, Occurrence, Stage
from yarnsniff.analyze.formatting import normalize_message, summarize_diagnostics
from yarnsniff.analyze.rules.applications import is_current_report
from yarnsniff.analyze.rules.exit_causes import (
    CONTAINER_FAILED,
    MEMORY_KILL,
    PREEMPTION,
    ExitCause,
    find_exit_cause,
    find_fetch_failure_type,
)
from yarnsniff.analyze.rules.frameworks import SPARK, ExitMeaning, Launch, Process, apply_out_of_memory_flag
from yarnsniff.analyze.rules.program_errors import HEAP_ERROR, apply_error_advice, get_heap_advice
from yarnsniff.analyze.rules.rule import MAX_ENTRY_COUNT, Rule, on
from yarnsniff.dissect import Call
from yarnsniff.lru_dict import LruDict
from yarnsniff.yarn import ids
from yarnsniff.yarn.events import (
    AmFinished,
    ApplicationReported,
    ContainerStatusReported,
    LocalizerHeartbeat,
    PreemptionRequested,
    StatusSource,
)

OUT_OF_HEAP = CONTAINER_FAILED._replace(title="Out of heap memory")

# How the ResourceManager describes the exit of an application's last AM.
_AM_EXIT = re.compile(
    r"Application \S+ failed \d+ times.{0,80}? due to AM Container for"
    r" (appattempt_\d{1,19}_\d{1,10}_\d{1,10}) exited with +exitCode: (-?\d{1,10})"
)
_CONTAINER_ID = re.compile(r"(?:Container id: |containerID=)(container_\w{1,60})")


class _Subject(NamedTuple):
    """A container, and the process that runs in it."""

    container_id: str | None  # None for an AM that only its application's report shows
    attempt_id: str | None
    node_id: str | None
    is_am: bool
    process: Process | None
    launch: Launch

    @property
    def stage(self) -> Stage:
        return Stage.AM_EXIT if self.is_am else Stage.WORKER_EXIT

    def __str__(self) -> str:
        role = self.process.name if self.process else "AM" if self.is_am else ""
        name = " ".join(filter(None, (role, self.launch.executor_id)))
        location = f"in {self.container_id}" if self.container_id else f"of {self.attempt_id}"
        text = f"{name} {location}" if name else str(self.container_id)
        return f"{text} on {self.node_id}" if self.node_id else text


class _FinalReport(NamedTuple):
    """What an AM stated when it finished."""

    message: str = ""
    failed_process: Process | None = None


def is_failed_exit(exit_status: int, diagnostics: str) -> bool:
    """Return True if the exit is neither a success nor a requested stop."""
    return find_exit_cause(exit_status, diagnostics).finding_type is not None


def _get_attempt_id(container_id: str) -> str | None:
    match = re.fullmatch(f"container_{ids.CONTAINER_ID_PATTERN}", container_id)
    return match and ids.format_attempt_id(ids.parse_container_id(container_id)["app_attempt_id"])


class ContainerExitRule(Rule):
    """Reports each failed container once, although its node, its AM and a client may all see the exit."""

    def initialize(self) -> None:
        self._final_reports = LruDict[str | None, _FinalReport](MAX_ENTRY_COUNT)  # by attempt

    @on(AmFinished)
    def on_am_finished(self, event: AmFinished, call: Call) -> None:
        framework = self.frameworks.get_framework(call.application)
        process = framework.find_failed_process(event.diagnostics) if framework else None
        self._final_reports.put(
            event.attempt_key, _FinalReport(summarize_diagnostics(event.diagnostics), process)
        )

    @on(ContainerStatusReported)
    def on_container_status(self, event: ContainerStatusReported, call: Call) -> None:
        status, diagnostics = event.status.exit_status, event.status.diagnostics
        if not status or (cause := find_exit_cause(status, diagnostics)).finding_type is None:
            return
        subject = self._identify_container(event.container_id, event.source is StatusSource.ALLOCATE)
        occurrence = self._build_occurrence(subject, cause, status, diagnostics, call)
        # An executor exits with an error when its driver stops before it.
        is_orphan = subject.process is SPARK.worker and subject.attempt_id in self._final_reports
        if occurrence.has_own_cause or not is_orphan:
            self.report(occurrence)
        elif (
            first_exit := self.state.get_exit(event.container_id)
        ) and first_exit.position.timestamp == call.time:
            self.context.record_ignored("Spark executors that exited after their AM had finished", call)

    @on(ApplicationReported)
    def on_application_reported(self, event: ApplicationReported, call: Call) -> None:
        report = event.report
        if report.state != "FAILED" or not is_current_report(self.state, event):
            return
        if not (match := _AM_EXIT.match(report.diagnostics)):
            return
        attempt_id, status = match[1], int(match[2])
        diagnostics = re.split(r"Diagnostics: |due to: ", report.diagnostics[match.end() :], maxsplit=1)[-1]
        if (cause := find_exit_cause(status, diagnostics)).finding_type:
            container = _CONTAINER_ID.search(diagnostics)
            subject = self._build_subject(container and container[1], attempt_id, is_am=True)
            occurrence = self._build_occurrence(subject, cause, status, diagnostics, call)
            occurrence.application = report.application_id
            occurrence.weight -= 0.5  # the node's own report also names the node
            self.report(occurrence)

    @on(PreemptionRequested)
    def on_preemption_requested(self, event: PreemptionRequested, call: Call) -> None:
        container_id = event.container_id
        self.report(
            Occurrence(
                PREEMPTION,
                f"The ResourceManager requested the preemption of {container_id}.",
                [call],
                deduplication_key=container_id,
                container=container_id,
                stage=Stage.WORKER_EXIT,
            )
        )

    @on(LocalizerHeartbeat)
    def on_localizer_heartbeat(self, event: LocalizerHeartbeat, call: Call) -> None:
        for fetch in event.fetches:
            if fetch.status == "FETCH_FAILURE":
                subject = self._identify_container(event.container_id)
                exception, message = fetch.exception
                finding_type = find_fetch_failure_type(f"{exception} {message}")
                summary = f"{subject} could not fetch {fetch.resource.file} (FETCH_FAILURE)."
                occurrence = _create_occurrence(subject, finding_type, summary, message, call)
                occurrence.exception, occurrence.weight, occurrence.has_own_cause = exception, 4, True
                self.report(occurrence)

    def _identify_container(self, container_id: str, is_reported_to_am: bool = False) -> _Subject:
        """Return the subject for `container_id`. An AM is the first container, and is granted to no AM."""
        launch, attempt_id = self.frameworks.get_launch(container_id), _get_attempt_id(container_id)
        is_worker = is_reported_to_am or self.state.get_grant(container_id) or not attempt_id
        is_am = not is_worker and (container_id.endswith("_000001") or bool(launch and launch.is_am))
        return self._build_subject(container_id, attempt_id, is_am)

    def _build_subject(self, container_id: str | None, attempt_id: str | None, is_am: bool) -> _Subject:
        framework = self.frameworks.get_framework(ids.get_application_id(attempt_id or ""))
        process = framework and (framework.am if is_am else framework.worker)
        launch = self.frameworks.get_launch(container_id) or Launch()
        if framework and not is_am and not launch.out_of_memory_flag:
            launch = apply_out_of_memory_flag(launch, framework.default_worker_flags)
        container = self.state.containers.get(container_id or "")
        node_id = (container.node_id or None) if container else None
        return _Subject(container_id, attempt_id, node_id, is_am, process, launch)

    def _build_occurrence(
        self, subject: _Subject, cause: ExitCause, status: int, diagnostics: str, call: Call
    ) -> Occurrence:
        assert cause.finding_type
        summary = f"{subject} {cause.summary.format(status=status)}"
        occurrence = _create_occurrence(subject, cause.finding_type, f"{summary}.", diagnostics, call)
        occurrence.exit_status = status
        if cause.finding_type.name == CONTAINER_FAILED.name and status > 0:
            self._apply_exit_meaning(occurrence, subject, summary)
        else:
            occurrence.has_own_cause = True
            if cause.finding_type is MEMORY_KILL and subject.process:
                occurrence.finding_type = MEMORY_KILL.with_advice(
                    f"Raise {subject.process.overhead_setting}."
                )
        if cause.finding_type.name == CONTAINER_FAILED.name:
            occurrence.group_key = (
                status,
                subject.process and subject.process.name,
                normalize_message(occurrence.message),
            )
            if subject.is_am:  # all attempts that end alike are one finding
                occurrence.merge_key = (ids.get_application_id(subject.attempt_id or ""), status)
        return occurrence

    def _apply_exit_meaning(self, occurrence: Occurrence, subject: _Subject, summary: str) -> None:
        """Add what the framework, the JVM's flags and the AM's final status say about the exit."""
        process, launch, status = subject.process, subject.launch, occurrence.exit_status or 0
        meaning = process.exits.get(status) if process else None
        final_report = self._final_reports.get(subject.attempt_id) if subject.is_am else None
        final_message, failed_process = final_report or _FinalReport()
        if final_message and (has_exception(final_message) or not has_exception(occurrence.message)):
            occurrence.message = final_message
            occurrence.weight += 1
        occurrence.weight += has_exception(occurrence.message)
        heap_size = f" ({launch.max_heap})" if launch.max_heap else ""
        if status == launch.out_of_memory_status:
            certainty = "" if re.search(HEAP_ERROR, occurrence.message) else "probably "
            meaning = ExitMeaning(
                f"it {certainty}ran out of heap{heap_size}, which triggers {launch.out_of_memory_flag}",
                is_out_of_heap=True,
            )
        if meaning:
            occurrence.summary = f"{summary}: {meaning.description}."
            occurrence.has_own_cause = meaning.is_out_of_heap
            occurrence.is_caused_by_workers = meaning.is_caused_by_workers
            if meaning.is_out_of_heap:
                occurrence.finding_type = OUT_OF_HEAP.with_advice(get_heap_advice(process))
            elif meaning.advice:
                occurrence.finding_type = CONTAINER_FAILED.with_advice(meaning.advice)
        occurrence.finding_type = apply_error_advice(
            occurrence.finding_type, occurrence.message, failed_process or process
        )
        if subject.is_am and not occurrence.has_own_cause:
            occurrence.finding_type = occurrence.finding_type._replace(title="ApplicationMaster failed")


def _create_occurrence(
    subject: _Subject, finding_type: FindingType, summary: str, diagnostics: str, call: Call
) -> Occurrence:
    key = subject.attempt_id if subject.is_am else subject.container_id
    return Occurrence(
        finding_type,
        summary,
        [call],
        deduplication_key=key,
        weight=1,
        container=subject.container_id,
        node=subject.node_id,
        diagnostics=diagnostics,
        attempt=subject.attempt_id,
        executor_id=subject.launch.executor_id,
        stage=subject.stage,
        merge_key=key,
    )
