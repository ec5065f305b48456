"""The outcome of one run of a plan. The recording is also an outcome, so any two can be compared."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from yarnsniff.replay.planning.observations import Observations
from yarnsniff.replay.session.model import Answer
from yarnsniff.yarn.records import ResourceLocation
from yarnsniff.yarn.state import ClusterState


@dataclass(frozen=True, slots=True)
class CallOutcome:
    """The result and delays of one planned call."""

    answer: Answer | None = None
    unsent_reason: str | None = None  # why the run could not send it
    send_delay: float = 0.0  # seconds from when it was due, with its preconditions met, until it was sent
    target_delay: float = 0.0  # seconds past its due time that it waited for the target
    send_time: float | None = None  # on the monotonic clock; only for a cluster's client call


@dataclass(frozen=True)
class Outcome:
    """The results and final state of one run, without secrets.

    Containers have their recorded ids. Only a surplus container keeps its id on the target.
    """

    label: str  # "recorded", or the target's address
    application: str | None
    results: Sequence[CallOutcome]  # one for each planned call
    state: ClusterState
    # The resources, with their container ids, that the target assigned and the recorded node did not.
    assigned_resources: frozenset[tuple[str, ResourceLocation]] = frozenset()
    lost_exit_ids: frozenset[str] = frozenset()  # containers whose exit was lost in a failover of the target
    container_id_pairs: tuple[tuple[str, str], ...] = ()  # each recorded id with the target's
    node_count: int = 0
    extra_call_count: int = 0  # heartbeats and polls made while waiting for the target
    duration: float = 0.0
    notes: tuple[str, ...] = ()
    cleanup_warning: str | None = None  # why the application could not be terminated, and what to do
    extra_answers: tuple[tuple[int, Answer], ...] = ()  # (call index, response) of each extra heartbeat
    observations: Observations = field(default_factory=Observations)
