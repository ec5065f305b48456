"""The synchronous entry point: loads, plans, runs and compares a session in one call."""

import asyncio
import os
import signal
import threading
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any

from yarnsniff.dissect import read
from yarnsniff.replay.comparison.verdict import Verdict, compare
from yarnsniff.replay.execution.runner import CallObserver
from yarnsniff.replay.execution.target_runner import (
    RECORDED_TARGET,
    TargetRunner,
    annotate_version_errors,
    start_targets,
)
from yarnsniff.replay.options import Options
from yarnsniff.replay.planning.outcome import Outcome
from yarnsniff.replay.planning.planner import Plan, make_plan
from yarnsniff.replay.session.extraction import extract
from yarnsniff.replay.session.file_format import is_session_file, load
from yarnsniff.replay.session.model import Session
from yarnsniff.replay.session.scrubber import mask_recorded_errors
from yarnsniff.replay.target import Target


@dataclass(frozen=True)
class ReplayResult:
    """The plan of a replay, its outcome on the target, and the comparison with the recording."""

    plan: Plan
    outcome: Outcome
    verdict: Verdict


def replay(
    source: Session | str | os.PathLike[str],
    target: Target | str,
    options: Options | None = None,
    *,
    app: str | None = None,
    observer: CallObserver | None = None,
) -> ReplayResult:
    """Send the calls of `source` to `target`, and compare the responses with the recorded ones.

    `source` is a session, or the path of a session file or capture; `app` selects one session of a capture.
    The target "recorded" is a mock server with the recorded responses, and "lab:RELEASE" a temporary cluster
    of that Hadoop release. `observer` is called for each call.
    Reproducing a bug can harm the target. Raise YarnsniffError if the replay cannot be run.
    """
    options = options or Options()
    if isinstance(target, str) and target != RECORDED_TARGET:
        runner = TargetRunner(Target.at(target))
    else:
        runner = TargetRunner(target if isinstance(target, Target) else RECORDED_TARGET)
    if not isinstance(source, Session):
        with annotate_version_errors(runner.target, options):
            if is_session_file(source):
                source = mask_recorded_errors(load(source))
            else:
                source = extract(read(source), app, options.real_commands)
    plan = make_plan(source, options)
    with start_targets([plan], runner.target):
        outcome = run_interruptible(runner.run(plan, observer))
    return ReplayResult(plan, outcome, compare(plan, plan.recorded, outcome))


def run_interruptible[Value](coroutine: Coroutine[Any, Any, Value]) -> Value:
    """Run `coroutine` like `asyncio.run`.

    SIGINT, SIGTERM and SIGHUP cancel it, and raise KeyboardInterrupt once it has cleaned up.
    """

    async def run_with_signal_handlers() -> Value:
        task = asyncio.current_task()
        assert task
        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(signal_number) in (signal.SIG_DFL, signal.default_int_handler):
                    asyncio.get_running_loop().add_signal_handler(signal_number, task.cancel)
        return await coroutine

    previous_handlers = {
        signal_number: signal.getsignal(signal_number) for signal_number in (signal.SIGTERM, signal.SIGHUP)
    }
    try:
        return asyncio.run(run_with_signal_handlers())
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
    finally:  # closing the event loop resets them to SIG_DFL
        for signal_number, previous_handler in previous_handlers.items():
            if signal.getsignal(signal_number) is not previous_handler:
                signal.signal(signal_number, previous_handler)
