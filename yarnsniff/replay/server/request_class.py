"""Equivalence classes of `allocate` requests. Requests of one class receive the same recorded rejection."""

from enum import Enum, auto
from typing import NamedTuple


class RequestDefect(Enum):
    RESPONSE_ID_AHEAD = auto()
    RESPONSE_ID_BEHIND = auto()
    MALFORMED_BODY = auto()


class UnknownContainer(Enum):
    """Replaces every container id that the recording does not grant."""

    NEVER_GRANTED = auto()

    def __str__(self) -> str:
        return "a container that was never granted"


type ContainerKey = str | UnknownContainer


class AskClass(NamedTuple):
    """The properties of an ask for which a ResourceManager may reject it."""

    memory: int  # any size above the maximum capability is reduced to that maximum plus 1
    vcores: int  # likewise
    node_label: str
    has_negative_count: bool


class RequestClass(NamedTuple):
    """An `allocate` request without its counts, locations, priorities and request ids.

    A request with a `defect` has no other property.
    """

    defect: RequestDefect | None = None
    asks: frozenset[AskClass] = frozenset()
    released_containers: frozenset[ContainerKey] = frozenset()
    updated_containers: frozenset[ContainerKey] = frozenset()
    has_scheduling_requests: bool = False
    has_blacklist_additions: bool = False


EMPTY_REQUEST = RequestClass()
