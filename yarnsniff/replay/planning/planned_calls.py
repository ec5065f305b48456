"""One call of a plan, and the offset of its `response_id` from the one that the RM expects."""

import re
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property

from yarnsniff.replay.session.bodies import find_container_ids
from yarnsniff.replay.session.model import Step, get_session_methods
from yarnsniff.yarn.decoding.applications import has_am_command
from yarnsniff.yarn.events import Event
from yarnsniff.yarn.protocols import ExceptionName, Method, Role
from yarnsniff.yarn.records import SchedulerRequestKey

DUPLICATE_OFFSET = -1  # the request repeats the previous one, so the RM resends its last response
_EXPECTED_ID = re.compile(r"expect responseId to be (\d+)(, but get)?")


class SyntheticReason(StrEnum):
    """Why a plan has a call that the recording does not. Each value is its display text."""

    MID_SESSION = "the recording starts mid-session"
    NO_RM_CALLS = "the recording has no calls to the RM"
    MISSING_REQUEST = "the recording has these grants, but not their asks"
    MISSING_GRANT = "the recording has this container's ask, but not its grant"
    MISSING_ALLOCATION = "the recording uses containers whose grants it does not contain"
    AWAIT_GRANTS = "to wait for their grants"
    AM_CAPACITY = "the AM's own container used capacity while an ask was starved"
    START_FOR_LOCALIZER = "a stub container for its localizer's heartbeats"
    MISSING_START = "the recording does not contain its start"
    EARLY_DIE = "the node sent DIE to its localizer early, as it does when a container is stopped"
    MISSING_STOP = "the recording shows that it was killed, but has no call that stopped it"
    MISSING_RELEASE = "it was released before the recording"
    RELEASE_AT_EXIT = "to release containers where the recorded ones ended"


@dataclass
class Preconditions:
    """The events that preceded a call in the recording, and must precede it on the target."""

    grant_counts: dict[SchedulerRequestKey, int] = field(default_factory=dict)  # cumulative
    # The cumulative grants that the scheduler had made but, until this call's response, not delivered.
    allocation_counts: dict[SchedulerRequestKey, int] = field(default_factory=dict)
    update_counts: dict[str, int] = field(default_factory=dict)  # by container id
    exits: list[str] = field(default_factory=list)  # container ids
    # The requests that were never satisfied. The run waits, so that the target has time to grant them.
    starved_keys: list[SchedulerRequestKey] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(
            self.grant_counts
            or self.allocation_counts
            or self.update_counts
            or self.exits
            or self.starved_keys
        )


NO_PRECONDITIONS = Preconditions()  # most calls share it, so it must not be changed


@dataclass
class PlannedCall:
    """A recorded or synthetic step, with the planner's decisions about it."""

    step: Step  # with the field names of RPC version 9
    role: Role
    containers: list[str]  # the container ids in the request
    synthetic_reason: SyntheticReason | None = None  # why it was added, if it is not in the recording
    skip_reason: str | None = None  # why it is not sent
    is_status_only: bool = False  # only whether it succeeded is compared
    response_id_offset: int = 0  # its response_id minus the one that the RM expects
    preconditions: Preconditions = field(default_factory=lambda: NO_PRECONDITIONS)

    @classmethod
    def from_step(cls, step: Step, era: str, synthetic_reason: SyntheticReason | None = None) -> PlannedCall:
        """Return the planned call for `step`, whose fields have the names of `era`."""
        operation = get_session_methods(era)[step.method]
        containers = find_container_ids(operation.request_type, step.request)
        return cls(step.normalize(era), operation.role, containers, synthetic_reason)

    @cached_property
    def events(self) -> list[Event]:
        return self.step.decode_events()

    @property
    def is_compared(self) -> bool:
        """True if the call is sent and has a recorded result to compare with."""
        return not (
            self.synthetic_reason or self.skip_reason or self.role == Role.CLIENT or self.step.answer is None
        )


def assign_response_id_offsets(calls: list[PlannedCall]) -> None:
    """Set the `response_id_offset` of each recorded `allocate` in `calls`.

    The expected id is taken from the call's own response where possible, so that a lost or deleted line does
    not appear as a gap.
    """
    last_response_id: int | None = None
    for call in calls:
        step = call.step
        if call.synthetic_reason:
            continue
        if step.method == Method.REGISTER_AM and step.ok:
            last_response_id = 0
        elif step.method == Method.ALLOCATE:
            call.response_id_offset = _compute_offset(step, last_response_id)
            if has_am_command(step.response):
                continue
            if step.ok and "response_id" in step.response:
                last_response_id = step.response["response_id"]
            elif step.may_have_succeeded and call.response_id_offset == 0:
                last_response_id = step.request.get("response_id", last_response_id or 0) + 1


def _compute_offset(step: Step, last_response_id: int | None) -> int:
    """Return the `response_id` that `step` sent minus the one that the RM expected, or 0 if unknown."""
    sent_id: int | None = step.request.get("response_id")
    answer, returned_id = step.answer, step.response.get("response_id")
    if returned_id is not None and not has_am_command(step.response):
        if returned_id == last_response_id and (sent_id or 0) == returned_id - 1:
            return DUPLICATE_OFFSET
        # The id wraps around to 0 after the largest int.
        return 0 if sent_id is None or returned_id == 0 else int(sent_id - returned_id + 1)
    if sent_id is None:
        return 0
    if answer and not answer.ok:
        if match := _EXPECTED_ID.search(answer.error or ""):
            # Before 2.9, the message has the id of the next response instead of the expected request's.
            return sent_id - int(match[1]) + (not match[2])
        if answer.exception and not answer.has_exception(ExceptionName.INVALID_AM_REQUEST):
            return 0
    return 0 if last_response_id is None else sent_id - last_response_id
