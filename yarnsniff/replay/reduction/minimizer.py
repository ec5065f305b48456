"""Minimizes a session by delta debugging.

It tries heuristic slices first. It then removes calls, repeated fields and idle time in shrinking chunks.
"""

import asyncio
import hashlib
import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from time import monotonic

from yarnsniff.replay.comparison.failures import find_failures
from yarnsniff.replay.errors import ReplayError
from yarnsniff.replay.options import Options
from yarnsniff.replay.planning.planner import Plan, make_plan
from yarnsniff.replay.reduction.failure_signature import FailureSignature
from yarnsniff.replay.reduction.oracle import Goal, Oracle, Reproduction
from yarnsniff.replay.reduction.partitions import (
    MIN_IDLE_TIME,
    Partition,
    SessionSize,
    partition_calls,
    partition_idle_times,
    partition_repeated_fields,
    shorten_idle_times,
)
from yarnsniff.replay.reduction.slicer import SessionSlicer, is_valid_slice
from yarnsniff.replay.session.file_format import dumps
from yarnsniff.replay.session.model import Session
from yarnsniff.replay.session.scrubber import scrub_session
from yarnsniff.replay.target import Target

_IDLE_TIME_LIMITS = (
    MIN_IDLE_TIME,
    0.1,
    1.0,
    3.0,
    10.0,
    60.0,
)  # seconds, in the order in which they are tried
_MAX_HINT_COUNT = 3  # recorded failures around which to slice when there is no signature


@dataclass
class MinimizationProgress:
    """The state of a search. It has the best result so far, also after an interruption or an error."""

    original_size: SessionSize
    stage: str = "reproducing the failure"  # for display
    best: Reproduction | None = None
    best_size: SessionSize | None = None
    is_complete: bool = False  # nothing more can be removed
    is_confirmed: bool | None = None  # `best` reproduced the failure again, with no concurrent candidate
    start_time: float = field(default_factory=monotonic)


class Minimizer:
    """Searches for the smallest slice of `session` that satisfies `goal` on `target`.

    Candidates run at `options.speed`. If that is infinite and nothing reproduces, they run at the recorded
    speed. `on_improvement` is called with each new best result.
    """

    def __init__(
        self,
        session: Session,
        target: Target,
        options: Options | None = None,
        goal: Goal | None = None,
        on_improvement: Callable[[MinimizationProgress], None] | None = None,
    ) -> None:
        if not all(step.line for step in session.steps):
            numbered_steps = (replace(step, line=line) for line, step in enumerate(session.steps, 2))
            session = replace(session, steps=tuple(numbered_steps))
        self._options = options or Options(speed=math.inf)
        self._finite_speed = 1.0 if self._options.speed == math.inf else self._options.speed
        session = scrub_session(session, keep_commands=self._options.real_commands)
        self.original = make_plan(session, self._options)
        self.oracle = Oracle(self.original, target, goal or Goal())
        self.progress = MinimizationProgress(SessionSize.from_session(session))
        self._on_improvement = on_improvement
        self._rejected_keys: set[tuple[bytes, float]] = set()

    async def run(self, budget: float | None = None) -> MinimizationProgress:
        """Search for at most `budget` seconds. Raise YarnsniffError if the target or a user command fails."""
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._search(), budget)
        return self.progress

    async def _search(self) -> None:
        progress = self.progress
        if not self.oracle.inconclusive_reason and await self._find_first_reproduction():
            while True:
                await self._remove_parts("calls", partition_calls)
                if not await self._remove_parts("repeated fields", partition_repeated_fields):
                    break
            await self._reduce_idle_times()
            progress.stage = "confirming"
            assert progress.best
            progress.is_confirmed = any(await self.oracle.evaluate([progress.best.plan]))
        progress.is_complete = True

    async def _find_first_reproduction(self) -> bool:
        """Return True once a run reproduces the failure.

        A long session is slow to run, so heuristic slices precede the prefix and the complete session.
        """
        for speed in dict.fromkeys([self._options.speed, self._finite_speed]):
            self._options = replace(self._options, speed=speed)
            plan, signature = self.original, self.oracle.signature
            if await self._try_heuristic_slices(plan, signature):
                return True
            sessions = [plan.session]
            last_line = plan.planned_calls[signature.get_last_call_index(plan)].step.line if signature else 0
            prefix = tuple(step for step in plan.session.steps if step.line <= last_line)
            if 0 < len(prefix) < len(plan.session.steps):
                sessions.insert(0, replace(plan.session, steps=prefix))
            for session in sessions:
                (reproduction,) = await self.oracle.evaluate(
                    [make_plan(session, self._options)], is_unsliced=True
                )
                if reproduction:
                    self._set_best(reproduction)
                    self._rejected_keys.clear()  # they may have differed only from the recorded error message
                    await self._try_heuristic_slices(reproduction.plan, reproduction.signature)
                    return True
        return False

    async def _try_heuristic_slices(self, plan: Plan, signature: FailureSignature | None) -> bool:
        """Run the heuristic slices of `plan` in turn, and return True at the first that reproduces."""
        for session in _iter_heuristic_slices(plan, signature):
            if await self._try_candidates([session]) is not None:
                return True
        return False

    async def _remove_parts(self, stage: str, make_partition: Callable[[SessionSlicer], Partition]) -> bool:
        """Remove chunks of parts until no single part can be removed. Return True if any was.

        Chunks are tried from the end, because fewer calls depend on a later part.
        """
        self.progress.stage, initial_best = stage, self.progress.best
        partition = make_partition(self._make_slicer())
        chunk_size = partition.part_count
        while chunk_size:
            end, previous_best = partition.part_count, self.progress.best
            while end > 0:
                stops = range(end, 0, -chunk_size)[: self.oracle.job_count]
                chunks = [range(max(stop - chunk_size, 0), stop) for stop in stops]
                accepted_index = await self._try_candidates(
                    [partition.remove_parts(chunk) for chunk in chunks]
                )
                if accepted_index is None:
                    end = chunks[-1].start
                else:
                    partition = make_partition(self._make_slicer())
                    end = min(chunks[accepted_index].start, partition.part_count)
            if chunk_size > 1:
                chunk_size = math.ceil(min(chunk_size, partition.part_count) / 2)
            elif self.progress.best is previous_best:
                break
        return self.progress.best is not initial_best

    async def _reduce_idle_times(self) -> None:
        """Shorten the idle times at a finite speed, so that the result reproduces with its own timestamps."""
        self.progress.stage = "idle time"
        assert self.progress.best
        session, is_speed_changed = self.progress.best.plan.session, self._options.speed != self._finite_speed
        self._options = replace(self._options, speed=self._finite_speed)
        for limit in _IDLE_TIME_LIMITS:
            candidate = shorten_idle_times(session, limit)
            if await self._try_candidates([candidate], allow_any_size=is_speed_changed) is not None:
                break
        if self.progress.best.plan.options.speed == self._finite_speed:
            for lower_limit in itertools.takewhile(lambda seconds: seconds < limit, _IDLE_TIME_LIMITS):
                await self._remove_parts(
                    "idle time", partial(partition_idle_times, max_idle_time=lower_limit)
                )

    def _make_slicer(self) -> SessionSlicer:
        """Return a slicer for the best result so far."""
        assert self.progress.best
        signature = self.oracle.signature
        return SessionSlicer(self.progress.best.plan, signature.exited_containers if signature else ())

    async def _try_candidates(self, sessions: list[Session], allow_any_size: bool = False) -> int | None:
        """Run `sessions` concurrently. Accept the first that reproduces, and return its index."""
        await asyncio.sleep(0)  # yield to the budget and to cancellation, since many candidates need no run
        plans = {
            index: plan
            for index, session in enumerate(sessions)
            if (plan := self._plan_candidate(session, allow_any_size))
        }
        reproductions = await self.oracle.evaluate([*plans.values()])
        accepted_index = None
        for (index, plan), reproduction in zip(plans.items(), reproductions, strict=True):
            if reproduction is None:
                self._rejected_keys.add(self._compute_cache_key(plan.session))
            elif accepted_index is None:
                accepted_index = index
                self._set_best(reproduction)
        return accepted_index

    def _plan_candidate(self, session: Session, allow_any_size: bool) -> Plan | None:
        """Return the plan of `session`, or None if it is no smaller, was rejected, or cannot reproduce."""
        best_size = self.progress.best_size
        if best_size and not allow_any_size and SessionSize.from_session(session) >= best_size:
            return None
        if not session.steps or self._compute_cache_key(session) in self._rejected_keys:
            return None
        try:
            plan = make_plan(session, self._options)
        except ReplayError:
            return None
        return plan if is_valid_slice(plan, self.original) and self.oracle.can_reproduce(plan) else None

    def _compute_cache_key(self, session: Session) -> tuple[bytes, float]:
        return hashlib.sha256(dumps(session)).digest(), self._options.speed

    def _set_best(self, reproduction: Reproduction) -> None:
        self.progress.best = reproduction
        self.progress.best_size = SessionSize.from_session(reproduction.plan.session)
        if self._on_improvement:
            self._on_improvement(self.progress)


def _iter_heuristic_slices(plan: Plan, signature: FailureSignature | None) -> Iterator[Session]:
    """Yield growing slices of `plan` around `signature`, or else around its first recorded failures."""
    if signature:
        hints = [signature]
    else:
        failures = find_failures(plan, plan.recorded)
        hints = [
            FailureSignature.from_failure(plan, failure, failures) for failure in failures[:_MAX_HINT_COUNT]
        ]
    for hint in hints:
        slicer = SessionSlicer(plan, hint.exited_containers)
        yield from map(slicer.slice_by_indexes, hint.iter_candidate_indexes(plan))
