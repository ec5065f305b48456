"""The deviations that a comparison accepts. A verdict lists each one that it used."""

from collections import defaultdict
from dataclasses import dataclass
from enum import Enum


class ToleranceKind(Enum):
    """Why a deviation is not a difference. Each value is its display text."""

    CLUSTER = "depends on the cluster's size or configuration"
    MESSAGE = "the wording of a message differs"
    TIMING = "depends on the moment of the call"
    REPLAY = "follows from the replay's own unmanaged application"
    OMITTED = "only one side has a value"
    UNKNOWN_FIELD = "the schema does not define the field"
    ROUNDING = "the scheduler rounds the request"
    PENDING_REQUEST = "the request was withdrawn, or the session ended, before a grant was due"
    GRANT_ORDER = "grants and re-sent counts were in another order"
    STOP_STATUS = "the AM's stop or release can cause either status"
    LATER_STATE = "the container is further along towards the same end"
    UNRECORDED = "the recording does not show it"
    NOT_REPLAYED = "its cause is not replayed"
    TARGET_FAILOVER = "a failover of the target discarded it"


type Match = bool | ToleranceKind  # True if two values are equal, False if they differ, or what excuses them


@dataclass(frozen=True, slots=True)
class Tolerance:
    """The uses of one kind of tolerance for one subject."""

    kind: ToleranceKind
    subject: str
    call_indexes: tuple[int, ...]  # into `plan.planned_calls`


class ToleranceLog:
    """Collects the tolerances that one comparison uses."""

    def __init__(self) -> None:
        self._indexes: dict[tuple[ToleranceKind, str], set[int]] = defaultdict(set)

    def add(self, kind: ToleranceKind, subject: str, call_index: int) -> None:
        self._indexes[kind, subject].add(call_index)

    def accept(self, match: Match, subject: str, call_index: int) -> bool:
        """Return False if `match` is a difference. Log it if it is a tolerance."""
        if isinstance(match, ToleranceKind):
            self.add(match, subject, call_index)
        return bool(match)

    def collect_tolerances(self) -> tuple[Tolerance, ...]:
        """Return the tolerances in the order of their first use in the plan."""
        tolerances = (Tolerance(*key, tuple(sorted(indexes))) for key, indexes in self._indexes.items())
        return tuple(sorted(tolerances, key=lambda each: (each.call_indexes[0], each.subject)))
