"""Recognizes the ResourceManager's request that an AM release containers before they are preempted."""

from yarnsniff.replay.session.model import Answer, Step
from yarnsniff.yarn.events import PreemptionRequested
from yarnsniff.yarn.protocols import Fields, Method


def has_preemption_request(response: Fields) -> bool:
    """Return True if `response` names a container to preempt. A preemption message can be empty."""
    if "preempt" not in response:
        return False
    events = Step(0.0, Method.ALLOCATE, {}, Answer("SUCCESS", response)).decode_events()
    return any(isinstance(event, PreemptionRequested) for event in events)
