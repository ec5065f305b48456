"""Finds the failures in a cluster outcome, which is either the recording or a run."""

from collections.abc import Iterator
from typing import NamedTuple

from yarnsniff.analyze.formatting import get_simple_class_name, normalize_message, summarize_diagnostics
from yarnsniff.replay.cluster.allowlist import EFFECTS_BY_METHOD, CallEffect
from yarnsniff.replay.cluster.outcome import ClusterOutcome
from yarnsniff.replay.cluster.planning import ApplicationPlan, ClusterPlan
from yarnsniff.replay.cluster.verdict import compare_clusters
from yarnsniff.replay.comparison.failures import find_failures
from yarnsniff.replay.planning.history import STARVATION_THRESHOLD
from yarnsniff.replay.spool import cache_loaded_items
from yarnsniff.yarn import ids

_FAILED_NODE_STATES = ("LOST", "UNHEALTHY")


class ClusterFailure(NamedTuple):
    """One failure. Its `key` is stable when other applications, nodes and calls are removed."""

    owner: str  # the recorded id of an application or a node, or a method
    category: str  # what failed and how, without ids and counts
    detail: str = ""

    @property
    def key(self) -> tuple[str, str]:
        return self.owner, self.category

    @property
    def description(self) -> str:
        return f"{self.owner}: {self.detail or self.category}"


def find_cluster_failures(plan: ClusterPlan, outcome: ClusterOutcome) -> Iterator[ClusterFailure]:
    """Yield the failures that the ResourceManager caused. An exit that a simulated node reports is none."""
    if not outcome.is_rm_responsive:
        yield ClusterFailure("ResourceManager", "stopped responding")
    for application in plan.applications:
        with cache_loaded_items():
            failures = list(_find_application_failures(application, outcome, outcome is plan.recorded))
        yield from failures
    for node_id, node in outcome.nodes.items():
        if node.state in _FAILED_NODE_STATES:
            yield ClusterFailure(node_id, f"is {node.state}")
        yield from (ClusterFailure(node_id, f"received {command}") for command in node.commands)
    for call, result in zip(plan.calls, outcome.results, strict=True):
        method, answer = call.step.method, result.answer
        # A query for an application that the RM has never had is a normal part of a cluster's traffic.
        is_lookup = (
            EFFECTS_BY_METHOD[method] is CallEffect.NONE
            and answer
            and answer.has_exception("NotFoundException")
        )
        if answer and not answer.ok and not is_lookup:
            category = f"{answer.status} {get_simple_class_name(answer.exception)}".strip()
            yield ClusterFailure(method, category, f"{category}: {summarize_diagnostics(answer.error or '')}")


def _find_application_failures(
    plan: ApplicationPlan, outcome: ClusterOutcome, is_recorded: bool
) -> Iterator[ClusterFailure]:
    application_id = plan.application.id
    result = outcome.applications[application_id]
    min_wait = STARVATION_THRESHOLD if is_recorded else 0.0  # a run ends only after the scheduler has settled
    cause, detail = normalize_message(result.diagnostics), summarize_diagnostics(result.diagnostics)
    if result.state == "FAILED":
        yield ClusterFailure(application_id, f"FAILED {cause}", f"FAILED {detail}".strip())
    elif result.am_wait is not None and not result.launch_count and result.am_wait >= min_wait:
        text = "stuck in ACCEPTED, with no AM launched."
        yield ClusterFailure(application_id, f"{text} {cause}", f"{text} {detail}".strip())
    for attempt_id, attempt in result.attempts.items():
        attempt_plan = plan.attempts[attempt_id]
        for failure in find_failures(attempt_plan.plan, attempt.outcome):
            run = attempt_plan.runs.get(failure.container or "")
            if not (run and run.ended is not None and run.exit_status == failure.exit_status):
                key, summary = failure.subject_key, failure.summary
                result_text = failure.exception or failure.exit_status
                category = f"{failure.kind} {key.method or key.request_key} {result_text}"
                yield ClusterFailure(
                    application_id, category, f"{failure.subject}: {summary.text} {summary.detail}".strip()
                )


def find_cluster_differences(plan: ClusterPlan, outcome: ClusterOutcome) -> Iterator[ClusterFailure]:
    """Yield each difference between the recording and `outcome` as a failure."""
    for each in compare_clusters(plan, plan.recorded, outcome).differences:
        category = f"{each.scope} {normalize_message(f'{each.subject} {each.actual.text}')}"
        owner = ids.get_application_id(each.owner) or each.owner
        yield ClusterFailure(owner, category, f"{each.subject}: {each.actual.text}")
