"""Session files, and replaying them against a real cluster. See docs/replay.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from yarnsniff.replay.api import ReplayResult, replay
    from yarnsniff.replay.comparison.verdict import Difference, Verdict, VerdictStatus, compare
    from yarnsniff.replay.errors import ReplayError
    from yarnsniff.replay.execution.runner import run
    from yarnsniff.replay.options import Options
    from yarnsniff.replay.planning.outcome import Outcome
    from yarnsniff.replay.planning.planner import Plan, make_plan
    from yarnsniff.replay.session.anonymization import anonymize
    from yarnsniff.replay.session.extraction import extract, extract_all
    from yarnsniff.replay.session.file_format import dumps, load, loads
    from yarnsniff.replay.session.model import Answer, Session, Step
    from yarnsniff.replay.target import Target

_NAMES_BY_MODULE = {
    "session.anonymization": ("anonymize",),
    "api": ("ReplayResult", "replay"),
    "execution.runner": ("run",),
    "session.extraction": ("extract", "extract_all"),
    "errors": ("ReplayError",),
    "options": ("Options",),
    "planning.outcome": ("Outcome",),
    "planning.planner": ("Plan", "make_plan"),
    "session.model": ("Answer", "Session", "Step"),
    "session.file_format": ("dumps", "load", "loads"),
    "target": ("Target",),
    "comparison.verdict": ("Difference", "Verdict", "VerdictStatus", "compare"),
}
__all__ = [
    "Answer",
    "Difference",
    "Options",
    "Outcome",
    "Plan",
    "ReplayError",
    "ReplayResult",
    "Session",
    "Step",
    "Target",
    "Verdict",
    "VerdictStatus",
    "anonymize",
    "compare",
    "dumps",
    "extract",
    "extract_all",
    "load",
    "loads",
    "make_plan",
    "replay",
    "run",
]


def __getattr__(name: str) -> Any:
    """Import a public `name` on first use, so that reading a session file does not import asyncio."""
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
