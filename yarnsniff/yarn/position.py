"""The position of a call in a capture or a replay."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, order=True)
class Position:
    index: int  # the packet number in a capture, or the call's index in a plan
    timestamp: float
