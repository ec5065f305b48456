"""Runs plans on a real cluster, which a user command may reset between runs, or on the recorded responses."""

import asyncio
from collections.abc import Awaitable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from time import monotonic
from typing import Final, Literal

from yarnsniff.replay.errors import ReplayError
from yarnsniff.replay.execution import user_commands
from yarnsniff.replay.execution.dialects import add_target_version_to_errors
from yarnsniff.replay.execution.runner import CallObserver, configure_lab, run, run_on_cluster
from yarnsniff.replay.options import Options
from yarnsniff.replay.planning.outcome import CallOutcome, Outcome
from yarnsniff.replay.planning.planner import Plan
from yarnsniff.replay.target import Target

RECORDED_TARGET: Final = "recorded"
RECORDED_TARGET_LABEL = "the recording"
AnyTarget = Target | Literal["recorded"]

_RETRY_INTERVAL = 0.5


def format_target(target: AnyTarget) -> str:
    return RECORDED_TARGET_LABEL if target == RECORDED_TARGET else str(target)


@contextmanager
def start_targets(plans: Sequence[Plan], *targets: AnyTarget) -> Iterator[None]:
    """Keep the lab `targets` running for `plans`. Outside an event loop, Ctrl-C interrupts the start."""
    with ExitStack() as stack:
        for target in targets:
            if isinstance(target, Target):
                stack.enter_context(configure_lab(target, plans))
        yield


def annotate_version_errors(target: AnyTarget | None, options: Options) -> AbstractContextManager[None]:
    """Return a context that adds the RPC version of a real `target` to an unsupported-dialect error."""
    if isinstance(target, Target) and not target.lab:
        return add_target_version_to_errors(target, options.timeout)
    return nullcontext()


@dataclass
class TargetRunner:
    """Runs plans on `target`. For "recorded", each run gets its own mock server."""

    target: AnyTarget
    may_be_restarting: bool = False  # from a reset until the next completed call

    async def run(self, plan: Plan, observer: CallObserver | None = None) -> Outcome:
        if isinstance(self.target, Target):
            return await self._run_with_retries(plan, self.target, observer)
        from yarnsniff.replay.server import recorded_target

        async with recorded_target(plan) as target:
            outcome = await run_on_cluster(plan, target, observer, should_observe=False)
        return replace(outcome, label=RECORDED_TARGET_LABEL, observations=plan.recorded.observations)

    async def _run_with_retries(self, plan: Plan, target: Target, observer: CallObserver | None) -> Outcome:
        """Run `plan`. After a reset, retry a run that fails before its first call, until the timeout."""

        def on_call_completed(index: int, result: CallOutcome) -> None:
            self.may_be_restarting = False
            if observer:
                observer(index, result)

        deadline = monotonic() + plan.options.timeout
        while self.may_be_restarting and monotonic() < deadline:
            try:
                return await run(plan, target, on_call_completed)
            except ReplayError:
                if not self.may_be_restarting:
                    raise
                await asyncio.sleep(_RETRY_INTERVAL)
        return await run(plan, target, on_call_completed)


async def reset_targets(command: str | None, *runners: TargetRunner) -> None:
    """Run the reset `command`, if any, and let `runners` wait for their targets to restart."""
    if command:
        await user_commands.run_reset_command(command)
        for runner in runners:
            runner.may_be_restarting = True


async def gather_all[Value](awaitables: Iterable[Awaitable[Value]]) -> list[Value]:
    """Like asyncio.gather, but raise only after all `awaitables` are done, so that each run cleans up."""
    results = await asyncio.gather(*awaitables, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return [result for result in results if not isinstance(result, BaseException)]
