"""Runs candidate plans on the target, and decides whether each reproduces the failure."""

from dataclasses import dataclass

from yarnsniff.errors import YarnsniffError
from yarnsniff.replay.comparison.conclusiveness import describe_unreproducible_failure
from yarnsniff.replay.comparison.failures import find_failures
from yarnsniff.replay.errors import ReplayError, TargetUnreachableError
from yarnsniff.replay.execution import user_commands
from yarnsniff.replay.execution.target_runner import TargetRunner, gather_all, reset_targets
from yarnsniff.replay.planning.outcome import Outcome
from yarnsniff.replay.planning.planner import Plan
from yarnsniff.replay.reduction.failure_signature import FailureSignature, format_failure
from yarnsniff.replay.target import Target

_DEFAULT_JOB_COUNT = 4
_MAX_LISTED_FAILURE_COUNT = 5


@dataclass(frozen=True)
class Goal:
    """What a minimized session must reproduce. Without `until` and `check`, it is the first failure."""

    until: str | None = None  # text in the description of a failure, or "different"
    check: str | None = None  # a shell command that exits with 0 if the run reproduced the failure
    reset: str | None = None  # a shell command that is run after each run
    tries: int = 1  # the maximum number of runs per candidate, for a race condition
    jobs: int | None = None  # concurrent candidates; by default several if they cannot affect each other


@dataclass(frozen=True)
class Reproduction:
    """A run that satisfied the goal. `signature` is None if only `Goal.check` defines the goal."""

    plan: Plan
    outcome: Outcome
    signature: FailureSignature | None


class Oracle:
    """Evaluates slices of the plan `original` against `goal` on `target`."""

    def __init__(self, original: Plan, target: Target, goal: Goal) -> None:
        self._runner, self._goal, self._original = TargetRunner(target), goal, original
        self._requires_signature = goal.until is not None or goal.check is None
        self.signature = (
            FailureSignature.find_first(original, original.recorded, goal.until)
            if self._requires_signature
            else None
        )
        self._is_signature_recorded = self.signature is not None
        if not (self.signature or goal.until or goal.check):
            raise YarnsniffError(
                "the session has no failure to preserve; specify one with --until or --check"
            )
        # Why the recorded failure cannot be reproduced, so that no candidate needs to be run.
        self.inconclusive_reason = self.signature and describe_unreproducible_failure(
            original, self.signature.failures[0]
        )
        self._known_location_keys = {
            failure.location_key for failure in find_failures(original, original.recorded)
        }
        self._must_verify_check = True  # the check command may now succeed without a run
        self._has_run = False
        self.run_count = 0
        self.observed_failures: list[str] = []  # the failures in the last unsliced run
        self.warnings: list[str] = []

    @property
    def job_count(self) -> int:
        """The number of candidates that may run concurrently."""
        goal, plan = self._goal, self._original
        if goal.reset or plan.options.has_fixed_hold_port:
            return 1
        has_all_responses = all(
            result.answer.status != "NO_RESPONSE" for result in plan.recorded.results if result.answer
        )
        can_run_concurrently = (
            self.signature
            and self.signature.is_application_local
            and has_all_responses
            and not (goal.check or plan.options.real_commands)
        )
        return goal.jobs or (_DEFAULT_JOB_COUNT if can_run_concurrently else 1)

    def can_reproduce(self, plan: Plan) -> bool:
        """Return False if `plan` no longer contains the failure or its calls, so that it needs no run."""
        if self.signature is None:
            return True
        if self._is_signature_recorded:
            return self.signature.match_outcome(plan, plan.recorded, ignore_message=True) is not None
        return self.signature.lines <= {call.step.line for call in plan.planned_calls}

    async def evaluate(self, plans: list[Plan], is_unsliced: bool = False) -> list[Reproduction | None]:
        """Run `plans` concurrently, and return the reproduction, or None, for each.

        `is_unsliced` means that they have every call up to the failure, so slicing caused no error.
        """
        is_concurrent = len(plans) > 1
        results = await gather_all(self._evaluate_plan(plan, is_unsliced, is_concurrent) for plan in plans)
        return [
            await self._evaluate_alone(plan) if isinstance(result, _Inconclusive) else result
            for plan, result in zip(plans, results, strict=True)
        ]

    async def _evaluate_alone(self, plan: Plan) -> Reproduction | None:
        """Evaluate `plan` again, with no concurrent candidate."""
        result = await self._evaluate_plan(plan, is_unsliced=False, is_concurrent=False)
        return result if isinstance(result, Reproduction) else None

    async def _evaluate_plan(
        self, plan: Plan, is_unsliced: bool, is_concurrent: bool
    ) -> Reproduction | _Inconclusive | None:
        """Run `plan` up to `Goal.tries` times, and return the first reproduction."""
        for _ in range(self._goal.tries):
            await self._verify_check_fails()
            outcome = await self._run_plan(plan, is_unsliced)
            reproduction = outcome and await self._match_outcome(plan, outcome, is_unsliced)
            await reset_targets(self._goal.reset, self._runner)
            if reproduction:
                return reproduction
            if is_concurrent and (outcome is None or any(result.unsent_reason for result in outcome.results)):
                return _Inconclusive()
        return None

    async def _run_plan(self, plan: Plan, is_unsliced: bool) -> Outcome | None:
        """Run `plan` once. Return None if a slice fails midway while the target is still reachable."""
        observed_indexes: list[int] = []
        self.run_count += 1
        try:
            outcome = await self._runner.run(plan, lambda index, _: observed_indexes.append(index))
        except ReplayError as error:
            if observed_indexes and not is_unsliced and not isinstance(error, TargetUnreachableError):
                return None
            hint = "; if the failure terminates the target, use --reset" * (
                self._has_run and not self._goal.reset
            )
            raise ReplayError(f"{error}{hint}") from error
        self._has_run = True
        if outcome.cleanup_warning:
            self.warnings.append(outcome.cleanup_warning)
        return outcome

    async def _match_outcome(self, plan: Plan, outcome: Outcome, is_unsliced: bool) -> Reproduction | None:
        """Return a reproduction if `outcome` satisfies the goal. An unsliced run also updates `signature`."""
        failures, signature = find_failures(plan, outcome), None
        if is_unsliced:
            self._known_location_keys |= {failure.location_key for failure in failures}
            self.observed_failures = [
                format_failure(plan, failure) for failure in failures[:_MAX_LISTED_FAILURE_COUNT]
            ]
        if self.signature:
            signature = self.signature.match_outcome(plan, outcome, ignore_message=is_unsliced)
        if (
            is_unsliced
            and not signature
            and self._goal.until
            and len(plan.planned_calls) == len(self._original.planned_calls)
        ):
            signature = FailureSignature.find_first(plan, outcome, self._goal.until)
            self._is_signature_recorded &= signature is None
        if self._requires_signature and not signature:
            return None
        last_index = signature.get_last_call_index(plan) if signature else len(plan.planned_calls)
        if any(
            failure.line
            and failure.call_index < last_index
            and failure.location_key not in self._known_location_keys
            for failure in failures
        ):
            return None  # slicing made an earlier call fail, which may be a different cause
        if self._goal.check:
            if not await user_commands.run_check_command(self._goal.check, outcome.application or ""):
                return None
            self._must_verify_check = True
        if is_unsliced:
            self.signature = signature
        return Reproduction(plan, outcome, signature)

    async def _verify_check_fails(self) -> None:
        """Raise YarnsniffError if the check command succeeds without a run.

        A log keeps the line from an earlier run, which would make every later candidate pass.
        """
        if self._goal.check and self._must_verify_check:
            self._must_verify_check = False
            if await user_commands.run_check_command(
                self._goal.check, user_commands.NONEXISTENT_APPLICATION_ID
            ):
                raise YarnsniffError(
                    "the --check command succeeds with no run, so it cannot distinguish candidates; "
                    "make it search for $YARNSNIFF_ID, or clear its input with --reset"
                )


class _Inconclusive:
    """The result of a run whose containers may have been granted to concurrent candidates instead."""
