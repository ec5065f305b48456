"""The options of a replay."""

from dataclasses import dataclass
from typing import Literal

from yarnsniff.errors import YarnsniffError
from yarnsniff.replay.target import Address


@dataclass(frozen=True)
class Options:
    """Selects the calls that a replay sends, and how it sends them."""

    only: Literal["am", "localizer"] | None = None  # replay only the calls of this client
    speed: float = 1.0  # a multiple of the recorded speed; math.inf ignores the recorded timestamps
    queue: str = "default"
    user: str | None = None  # defaults to the recorded user
    hold_address: str | None = None  # the download stub's HOST[:PORT]; defaults to the route to the RM
    real_commands: bool = False  # run the recorded commands, with their environment, on the target's nodes
    allow_recorded_cluster: bool = False
    timeout: float = 30.0  # seconds, for each response, grant, completion or failover

    @property
    def has_fixed_hold_port(self) -> bool:
        """True if `hold_address` has a port, so that concurrent runs cannot each start a download stub."""
        return bool(self.hold_address and Address.parse(self.hold_address, 0).port)

    def __post_init__(self) -> None:
        if not self.speed > 0:
            raise YarnsniffError(f"speed must be greater than 0, got {self.speed}")
        if not 0 < self.timeout < float("inf"):
            raise YarnsniffError(f"timeout must be finite and greater than 0, got {self.timeout}")
        if self.only not in ("am", "localizer", None):
            raise YarnsniffError(f"only must be 'am', 'localizer' or None, got {self.only!r}")
