"""The state of one application, as clients and its ApplicationMasters report it."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from yarnsniff.yarn.position import Position
from yarnsniff.yarn.records import ApplicationReport

MAX_TRANSITION_COUNT = 5_000
# The diagnostics of an application whose AM has no container yet, from 2.8.
_UNSCHEDULED_DIAGNOSTICS = r"is not yet activated|waiting for resources to be assigned for AM"


class Transition(NamedTuple):
    position: Position
    state: str  # SUBMITTED, ACCEPTED, RUNNING, then the final status or, if that is undefined, FINISHED


@dataclass(slots=True)
class ApplicationState:
    id: str
    name: str = ""
    user: str = ""
    queue: str = ""
    type: str = ""  # such as SPARK or MAPREDUCE
    submitted: Position | None = None
    last_unscheduled: Position | None = None  # the last report that its AM has no container
    kill_requested: Position | None = None
    was_reported_active: bool = False  # a report showed it before it ended
    transitions: list[Transition] = field(default_factory=list)

    @property
    def state(self) -> str | None:
        return self.transitions[-1].state if self.transitions else None

    def set_state(self, state: str, position: Position) -> None:
        if state != self.state and len(self.transitions) < MAX_TRANSITION_COUNT:
            self.transitions.append(Transition(position, state))

    def apply_report(self, report: ApplicationReport, position: Position) -> None:
        self.name, self.queue, self.user = report.name, report.queue, report.user
        self.type = report.application_type
        if report.state == "ACCEPTED" and re.search(_UNSCHEDULED_DIAGNOSTICS, report.diagnostics):
            self.last_unscheduled = position
        self.was_reported_active |= not report.has_ended
        self.set_state(get_reported_state(report), position)


def get_reported_state(report: ApplicationReport) -> str:
    """Return the `Transition.state` that `report` shows."""
    if report.state == "FINISHED" and report.final_status != "UNDEFINED":
        return report.final_status
    return "SUBMITTED" if report.state.startswith("NEW") else report.state
