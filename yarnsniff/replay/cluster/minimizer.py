"""Shrinks a cluster session by delta debugging: first applications, then nodes, then calls."""

import asyncio
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from yarnsniff.analyze.formatting import format_count
from yarnsniff.errors import YarnsniffError
from yarnsniff.replay.cluster.description import describe_cluster
from yarnsniff.replay.cluster.failures import ClusterFailure, find_cluster_differences, find_cluster_failures
from yarnsniff.replay.cluster.file_format import dumps, loads
from yarnsniff.replay.cluster.model import Application, ClusterSession, find_application_id
from yarnsniff.replay.cluster.planning import ClusterPlan, make_cluster_plan
from yarnsniff.replay.cluster.runner import run_cluster
from yarnsniff.replay.cluster.target import ClusterTarget
from yarnsniff.replay.errors import ReplayError
from yarnsniff.replay.reduction.partitions import partition_calls
from yarnsniff.replay.reduction.slicer import SessionSlicer
from yarnsniff.replay.reports.model import (
    Conclusion,
    JsonRecord,
    ReplayReport,
    ReportBlock,
    ReportSection,
    ReportStatus,
)

UNTIL_DIFFERENT = "different"
_PREFIX_GROWTH_FACTOR = 4

# The number of removable parts in a session, and a function that returns it without a range of them.
type _Partition = tuple[int, Callable[[range], ClusterSession]]


def _remove_range[Item](items: Sequence[Item], removed: range) -> tuple[Item, ...]:
    return (*items[: removed.start], *items[removed.stop :])


def _keep_applications(session: ClusterSession, applications: Sequence[Application]) -> ClusterSession:
    """Return `session` with only `applications`, and without the calls that name the others."""
    removed_ids = {each.id for each in session.applications} - {each.id for each in applications}
    calls = tuple(call for call in session.calls if find_application_id(call) not in removed_ids)
    return replace(session, applications=tuple(applications), calls=calls)


def _partition_applications(session: ClusterSession, owner: str) -> _Partition:
    """The application `owner` stays. Those that most likely compete with it come first."""
    others = [each for each in session.applications if each.id != owner]
    if victim := next((each for each in session.applications if each.id == owner), None):

        def get_distance(other: Application) -> tuple[bool, bool, float]:
            lead_time = victim.submission.step.at - other.submission.step.at
            return lead_time < 0, other.queue != victim.queue, abs(lead_time)

        others.sort(key=get_distance)

    def remove_parts(removed: range) -> ClusterSession:
        removed_ids = {each.id for each in others[removed.start : removed.stop]}
        return _keep_applications(
            session, [each for each in session.applications if each.id not in removed_ids]
        )

    return len(others), remove_parts


def _partition_nodes(session: ClusterSession, owner: str) -> _Partition:
    """One node always stays: `owner`, or else the one with the most changes."""
    nodes = sorted(session.nodes, key=lambda node: (node.id != owner, -len(node.changes)))
    return len(nodes[1:]), lambda removed: replace(
        session, nodes=(*nodes[:1], *_remove_range(nodes[1:], removed))
    )


def _partition_client_calls(session: ClusterSession) -> _Partition:
    return len(session.calls), lambda removed: replace(session, calls=_remove_range(session.calls, removed))


class ClusterMinimizer:
    """Preserves the first failure whose description contains `until`. `on_progress` receives each result."""

    def __init__(
        self, plan: ClusterPlan, until: str | None, on_progress: Callable[[str, ClusterSession], None]
    ) -> None:
        self.plan, self._until, self._on_progress = plan, until, on_progress
        self.best: ClusterSession | None = None
        self.failure: ClusterFailure | None = None
        self.observed_failures: list[ClusterFailure] = []  # in the run of the whole session
        self.run_count, self.is_complete = 0, False
        self.warnings: list[str] = []
        if until is None and not any(find_cluster_failures(plan, plan.recorded)):
            raise YarnsniffError("the recording has no failure to preserve; specify one with --until")

    async def run(self, target: ClusterTarget, budget: float) -> None:
        """Search for at most `budget` seconds."""
        self._target = target
        with suppress(TimeoutError):
            async with asyncio.timeout(budget):
                await self._search()
                self.is_complete = True

    async def _search(self) -> None:
        plan = self.plan
        self.observed_failures = await self._observe_failures(plan)
        if self._until is None:
            owners = {failure.owner for failure in find_cluster_failures(plan, plan.recorded)}
            matches = (failure for failure in self.observed_failures if failure.owner in owners)
        else:
            text = "" if self._until == UNTIL_DIFFERENT else self._until.lower()
            matches = (failure for failure in self.observed_failures if text in failure.description.lower())
        self.failure = next(matches, None)
        if self.failure is None:
            return
        self._accept_session("reproduced", plan.session)
        for _ in range(2):  # with fewer nodes, fewer applications may cause the same contention
            await self._remove_parts(
                "applications", partial(_partition_applications, owner=self.failure.owner)
            )
            await self._remove_parts("nodes", partial(_partition_nodes, owner=self.failure.owner))
        await self._remove_parts("client calls", _partition_client_calls)
        assert self.best
        self.best = loads(dumps(self.best))  # assigns the line numbers by which a slicer identifies calls
        for application in self.best.applications:
            for attempt in application.attempts:
                await self._remove_parts(
                    "AM calls", partial(self._partition_am_calls, attempt_id=attempt.attempt or "")
                )

    def _partition_am_calls(self, session: ClusterSession, attempt_id: str) -> _Partition:
        plans = make_cluster_plan(session, self.plan.options).applications
        attempt = next((each.attempts[attempt_id] for each in plans if attempt_id in each.attempts), None)
        if attempt is None:
            return 0, lambda _: session
        partition = partition_calls(SessionSlicer(attempt.plan))

        def remove_parts(removed: range) -> ClusterSession:
            sliced = partition.remove_parts(removed)
            applications = (
                replace(
                    each,
                    attempts=tuple(sliced if old.attempt == attempt_id else old for old in each.attempts),
                )
                for each in session.applications
            )
            return replace(session, applications=tuple(applications))

        return partition.part_count, remove_parts

    async def _remove_parts(self, stage: str, make_partition: Callable[[ClusterSession], _Partition]) -> None:
        """Keep the shortest prefix that suffices, then remove ever smaller chunks from its end.

        The time of a run grows with its size, so the small candidates are tried first.
        """
        assert self.best
        part_count, remove_parts = make_partition(self.best)
        kept_count = 0
        while kept_count < part_count:
            if await self._try_candidate(stage, remove_parts(range(kept_count, part_count))):
                part_count, remove_parts = make_partition(self.best)
                break
            kept_count = max(kept_count * _PREFIX_GROWTH_FACTOR, 1)
        chunk_size = part_count // 2
        while chunk_size:
            end = part_count
            while end > 0:
                chunk = range(max(end - chunk_size, 0), end)
                candidate, end = remove_parts(chunk), chunk.start
                if await self._try_candidate(stage, candidate):
                    part_count, remove_parts = make_partition(candidate)
                    end = min(end, part_count)
            chunk_size = 0 if chunk_size == 1 else math.ceil(min(chunk_size, part_count) / 2)

    async def _try_candidate(self, stage: str, candidate: ClusterSession) -> bool:
        """Accept `candidate` and return True if it is new and reproduces the failure."""
        if is_accepted := candidate != self.best and await self._is_reproduced(candidate):
            self._accept_session(stage, candidate)
        return is_accepted

    def _accept_session(self, stage: str, session: ClusterSession) -> None:
        self.best = session
        self._on_progress(stage, session)

    async def _is_reproduced(self, session: ClusterSession) -> bool:
        try:
            plan = make_cluster_plan(session, self.plan.options)
        except ReplayError:
            return False
        assert self.failure
        return self.failure.key in {failure.key for failure in await self._observe_failures(plan)}

    async def _observe_failures(self, plan: ClusterPlan) -> list[ClusterFailure]:
        self.run_count += 1
        outcome = await run_cluster(plan, self._target)
        self.warnings += outcome.cleanup_warnings
        if self._target.lab and outcome.has_damaged_target:
            await asyncio.to_thread(self._target.restart_lab)
        find = find_cluster_differences if self._until == UNTIL_DIFFERENT else find_cluster_failures
        return list(find(plan, outcome))


@dataclass
class ClusterMinimizationReport(ReplayReport):
    minimizer: ClusterMinimizer
    output_path: str

    def build_blocks(self) -> Iterator[ReportBlock]:
        minimizer = self.minimizer
        if minimizer.failure:
            yield ReportSection("Preserved", [minimizer.failure.description])
        else:
            yield ReportSection(
                "Observed instead", [each.description for each in minimizer.observed_failures[:5]]
            )

    def build_conclusion(self) -> Conclusion:
        minimizer = self.minimizer
        if minimizer.best is None:
            return Conclusion(ReportStatus.NOT_REPRODUCED, "the whole session did not cause the failure")
        limit = "" if minimizer.is_complete else "; the search did not finish"
        runs = format_count(minimizer.run_count, "run")
        summary = f"{describe_cluster(minimizer.best)} in {self.output_path}, after {runs}{limit}"
        return Conclusion(ReportStatus.MINIMIZED, summary)

    def build_records(self) -> Iterator[JsonRecord]:
        minimizer, best = self.minimizer, self.minimizer.best
        yield {
            "type": "summary",
            "verdict": self.build_conclusion().status,
            "failure": minimizer.failure and minimizer.failure.description,
            "applications": best and [each.id for each in best.applications],
            "nodes": best and [node.id for node in best.nodes],
            "runs": minimizer.run_count,
            "complete": minimizer.is_complete,
        }

    def list_cleanup_warnings(self) -> list[str]:
        return self.minimizer.warnings
