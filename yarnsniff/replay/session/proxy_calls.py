"""Removes the calls that a NodeManager's AMRMProxy forwarded, so that each call of the AM occurs once."""

from dataclasses import replace

from yarnsniff.replay.session.model import Session, Step
from yarnsniff.yarn.protocols import Role


def remove_forwarded_calls(session: Session) -> Session:
    """Return `session` without the calls to each ResourceManager that the AM reached through a proxy."""
    forward_servers: set[str | None] = set()
    outer_step: Step | None = None
    for step in session.steps:
        if session.get_role(step) != Role.RM or not step.ok or step.server in forward_servers:
            continue
        if outer_step and _is_forwarded(step, outer_step):
            forward_servers.add(step.server)
        else:
            outer_step = step
    steps = (step for step in session.steps if step.server not in forward_servers)
    return replace(session, steps=tuple(steps)) if forward_servers else session


def _is_forwarded(step: Step, outer_step: Step) -> bool:
    """Return True if another server completed `step` during `outer_step`, a call of the same method."""
    latency, outer_latency = (each.answer and each.answer.latency for each in (step, outer_step))
    if not (latency and outer_latency and step.server and outer_step.server):
        return False
    is_nested = step.at + latency <= outer_step.at + outer_latency
    return is_nested and step.method == outer_step.method and step.server != outer_step.server
