"""One difference between two outcomes of a cluster plan, and what all comparisons of them share."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from yarnsniff.replay.cluster.model import DEFAULT_HEARTBEAT_INTERVAL
from yarnsniff.replay.cluster.outcome import ClusterOutcome
from yarnsniff.replay.cluster.planning import ClusterPlan
from yarnsniff.replay.comparison.results import ResultSummary

type DifferenceScope = Literal["cluster", "call", "application", "attempt", "node"]


@dataclass(frozen=True, slots=True)
class ClusterDifference:
    scope: DifferenceScope
    owner: str  # the recorded id of the application, attempt or node, or the call's method
    subject: str
    expected: ResultSummary
    actual: ResultSummary
    line: int = 0  # in the cluster file; 0 for a capture
    at: float = math.inf  # no later event of the recording affects the recorded result


def build_difference(
    scope: DifferenceScope,
    owner: str,
    subject: str,
    sides: Iterable[ResultSummary],
    line: int = 0,
    at: float = math.inf,
) -> ClusterDifference:
    expected, actual = sides
    return ClusterDifference(scope, owner, subject, expected, actual, line, at)


@dataclass
class ComparisonContext:
    """The expected and the actual outcome of `plan`, and the notes and counts of their comparison."""

    plan: ClusterPlan
    outcomes: tuple[ClusterOutcome, ClusterOutcome]
    inconclusive_reasons: list[str] = field(default_factory=list)
    note_counts: Counter[str] = field(default_factory=Counter)
    call_count: int = 0

    @cached_property
    def scheduling_time(self) -> float:
        return compute_scheduling_time(self.plan)


def compute_scheduling_time(plan: ClusterPlan) -> float:
    """Return the seconds in which a scheduler acts on an event, and an AM's heartbeat shows the result."""
    intervals = (node.heartbeat_interval for node in plan.session.nodes)
    return 2 * max(intervals, default=0.0) + 2 * DEFAULT_HEARTBEAT_INTERVAL
