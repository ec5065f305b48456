"""Rules for applications that failed, were killed, or stayed in state ACCEPTED."""

import re

from yarnsniff.analyze.findings import FindingType, Occurrence, Severity, Stage
from yarnsniff.analyze.formatting import format_duration, normalize_message, summarize_diagnostics
from yarnsniff.analyze.rules.error_causes import SUBMISSION_REFUSED
from yarnsniff.analyze.rules.frameworks import TEZ
from yarnsniff.analyze.rules.program_errors import apply_error_advice
from yarnsniff.analyze.rules.rule import (
    MAX_ENTRY_COUNT,
    CausePattern,
    PendingEntry,
    PendingTracker,
    Rule,
    match_cause,
    on,
)
from yarnsniff.analyze.stats import get_host
from yarnsniff.dissect import Call
from yarnsniff.lru_dict import LruDict
from yarnsniff.yarn.events import (
    Allocation,
    AmFinished,
    AmRegistered,
    ApplicationReported,
    DagFailed,
    KillRequested,
)
from yarnsniff.yarn.ids import get_application_id
from yarnsniff.yarn.records import ApplicationReport
from yarnsniff.yarn.state import ClusterState

FAILED = FindingType(
    "application-failed",
    Severity.ERROR,
    "Application failed",
    "Read its output with {logs}.",
)
DAG_FAILED = FAILED._replace(name="dag-failed", title="Tez DAG failed")
KILLED = FindingType(
    "application-killed",
    Severity.WARNING,
    "Application killed",
    "If unintended, look for a client's timeout or a lifetime limit; the RM's audit log names the user.",
)
STUCK = FindingType(
    "stuck-accepted",
    Severity.ERROR,
    "Stuck in ACCEPTED",
    "Check the queue's free capacity and its AM limit, and that a node is large enough for the AM.",
    is_wait=True,
)

# How a scheduler rejects an application after `submitApplication` has succeeded.
_REJECTION = re.compile(
    r"Application \S+ submitted by user|(Failed to|Cannot) submit application|Reject application"
    r"|Maximum system application limit|\S+ is not a leaf queue|User \S+ cannot submit applications"
    r"|\S*AccessControlException: (Queue|User) "
)

_LIMIT_CAUSES = (
    CausePattern(
        r"The user .* maximum limit of runnable applications",
        STUCK.with_advice("Raise the user's maxRunningApps or userMaxAppsDefault in fair-scheduler.xml."),
        "its user's limit of running applications is reached",
    ),
    CausePattern(
        r"maximum limit of runnable applications",
        STUCK.with_advice("Raise the queue's maxRunningApps or queueMaxAppsDefault in fair-scheduler.xml."),
        "its queue's limit of running applications is reached",
    ),
    CausePattern(
        r"exceeds current queue or its parents maximum resource",
        STUCK.with_advice("Raise maxResources of the queue or its parents, or request a smaller AM."),
        "its ApplicationMaster exceeds what is left of its queue's maximum",
    ),
    CausePattern(
        r"Queue's AM resource limit exceeded|exceed.{0,40}(maxAMShare|AM resource)",
        STUCK.with_advice(
            "Raise the queue's maximum-am-resource-percent (Fair: maxAMShare), or run fewer at once."
        ),
        "its queue's limit for ApplicationMasters is reached",
    ),
    CausePattern(
        r"User's AM resource limit exceeded",
        STUCK.with_advice("Raise the queue's user-limit-factor or maximum-am-resource-percent."),
        "its user's limit for ApplicationMasters is reached",
    ),
    CausePattern(
        r"cluster resource is empty",
        STUCK.with_advice(
            "No node serves its partition: check `yarn node -list -all` and the NodeManagers' logs."
        ),
        "the cluster has no resources",
    ),
)
_CAPACITY_CAUSES = (
    *_LIMIT_CAUSES,
    CausePattern(
        r"waiting for resources to be assigned", STUCK, "no node has capacity for its ApplicationMaster"
    ),
)
_PENDING_CAUSES = (
    *_CAPACITY_CAUSES,
    CausePattern(
        r"waiting for AM container to Register",
        STUCK.with_advice(
            "Read {logs}, and check that the AM can reach yarn.resourcemanager.scheduler.address."
        ),
        "its ApplicationMaster was launched and has not registered",
    ),
    CausePattern(
        r"waiting for AM container to be launched",
        STUCK.with_advice(
            "Check that the ResourceManager can reach the node that was given the AM's container."
        ),
        "its ApplicationMaster has a container that is not launched",
    ),
    CausePattern("", STUCK, "its ApplicationMaster has not registered"),
)

ACCEPTED_TIMEOUT = 15.0
NO_CAPACITY_TIMEOUT = 6.0  # a scheduler with free capacity needs one heartbeat
MIN_REPORTED_AGE = 600.0  # by the ResourceManager's clock, so it must exceed any clock skew


def is_current_report(state: ClusterState, event: ApplicationReported) -> bool:
    """Return False for an application that a list shows, and that had ended when it was first seen."""
    application = state.applications.get(event.report.application_id)
    return not event.is_listed or bool(application and application.was_reported_active)


def _is_rejected(report: ApplicationReport) -> bool:
    """Return True if the ResourceManager failed the application before its first attempt."""
    has_no_attempt = report.attempt_number < 0 and report.diagnostics not in ("", "N/A")
    return report.state == "FAILED" and (has_no_attempt or bool(_REJECTION.match(report.diagnostics)))


def _format_application(report: ApplicationReport) -> str:
    return f'{report.application_id} ("{report.name[:60]}")' if report.name else report.application_id


class ApplicationOutcomeRule(Rule):
    """Reports applications that failed or were killed, once each."""

    def initialize(self) -> None:
        self._killed_applications = LruDict[str | None, None](MAX_ENTRY_COUNT)

    @on(ApplicationReported)
    def on_application_reported(self, event: ApplicationReported, call: Call) -> None:
        report = event.report
        if not report.has_ended or not is_current_report(self.state, event):
            return
        if _is_rejected(report):
            summary = f"The ResourceManager rejected {_format_application(report)} after its submission."
            finding_type = SUBMISSION_REFUSED
        elif "KILLED" in (report.state, report.final_status):
            finding_type, summary = KILLED, f"{_format_application(report)} was killed."
        elif "FAILED" in (report.state, report.final_status):
            finding_type, summary = FAILED, f"{_format_application(report)} failed."
        else:
            return
        self._report_outcome(finding_type, summary, call, report.application_id, report.diagnostics, weight=1)

    @on(AmFinished)
    def on_am_finished(self, event: AmFinished, call: Call) -> None:
        if finding_type := {"FAILED": FAILED, "KILLED": KILLED}.get(event.final_status):
            summary = f"The AM of {call.application or call.client} finished as {event.final_status}."
            self._report_outcome(finding_type, summary, call, call.application, event.diagnostics, weight=0)

    @on(DagFailed)
    def on_dag_failed(self, event: DagFailed, call: Call) -> None:
        message = summarize_diagnostics(event.diagnostics)
        self.report(
            Occurrence(
                apply_error_advice(DAG_FAILED, message, TEZ.find_failed_process(event.diagnostics)),
                f"{event.dag_id} failed.",
                [call],
                group_key=normalize_message(event.diagnostics),
                deduplication_key=event.dag_id,
                application=get_application_id(event.dag_id.replace("dag", "application", 1)),
                diagnostics=event.diagnostics,
            )
        )

    @on(KillRequested)
    def on_kill_requested(self, event: KillRequested, call: Call) -> None:
        caller = " at ".join(filter(None, (call.user, get_host(call.client))))
        summary = f"{event.application_id} was killed by {caller}."
        self._report_outcome(KILLED, summary, call, event.application_id, event.diagnostics, weight=2)

    def _report_outcome(
        self,
        finding_type: FindingType,
        summary: str,
        call: Call,
        application: str | None,
        diagnostics: str,
        weight: int,
    ) -> None:
        """Report the outcome. Failures are grouped by the first diagnostics seen for each application."""
        application_key = application or call.client
        if finding_type is KILLED:
            self._killed_applications.put(application_key, None)
        elif application_key in self._killed_applications:
            return  # an AM that is being killed may still report a failure
        is_failure = finding_type is not KILLED
        framework = self.frameworks.get_framework(application)
        message = summarize_diagnostics(diagnostics)
        process = framework.find_failed_process(diagnostics) if framework else None
        finding_type = apply_error_advice(finding_type, message, process)
        self.report(
            Occurrence(
                finding_type,
                summary,
                [call],
                group_key=normalize_message(diagnostics) if is_failure else None,
                deduplication_key=application_key,
                weight=weight + 2 * (is_failure and bool(diagnostics)),
                application=application,
                diagnostics=diagnostics,
                stage=Stage.OUTCOME,
                merge_key=application_key,
            )
        )


class StuckInAcceptedRule(Rule):
    """Reports applications that stay in state ACCEPTED, with the cause from the scheduler's diagnostics."""

    def initialize(self) -> None:
        self._pending = PendingTracker[ApplicationReport](self, self._evaluate_entry)

    @on(ApplicationReported)
    def on_application_reported(self, event: ApplicationReported, call: Call) -> None:
        report, application = event.report, event.report.application_id
        entry = self._pending.entries.get(application)
        if report.state == "KILLED" or (report.state == "FAILED" and "exitCode" not in report.diagnostics):
            self._pending.mark_failed(application)
        elif report.state != "ACCEPTED" or (
            entry and 0 < entry.detail.attempt_number != report.attempt_number
        ):
            self._pending.discard(application)
        if report.state == "ACCEPTED":
            self._pending.update(application, call, report)

    @on(AmRegistered, Allocation)
    def on_am_call(self, event: AmRegistered | Allocation, call: Call) -> None:
        self._pending.discard(call.connection.application)

    def _evaluate_entry(self, entry: PendingEntry[ApplicationReport]) -> Occurrence | None:
        """Return an occurrence if `entry` has exceeded the timeout for its cause."""
        report, seconds = entry.detail, entry.duration
        cause = match_cause(report.diagnostics, _PENDING_CAUSES)
        age = entry.last_call.time - report.start_time
        if (
            cause in _LIMIT_CAUSES
            and report.start_time
            and report.attempt_number <= 1
            and age > MIN_REPORTED_AGE
        ):
            seconds = max(seconds, age)
        framework = self.frameworks.get_framework(report.application_id)
        start_timeout = framework.registration_timeout if framework else ACCEPTED_TIMEOUT
        if seconds < (NO_CAPACITY_TIMEOUT if cause in _CAPACITY_CAUSES else start_timeout):
            return None
        assert cause.finding_type
        return Occurrence(
            cause.finding_type,
            f"{_format_application(report)} was still ACCEPTED in {report.queue} "
            f"after {format_duration(seconds)}: {cause.summary}.",
            entry.evidence,
            deduplication_key=report.application_id,
            application=report.application_id,
            diagnostics=report.diagnostics,
        )
