"""The outcome of one run of a cluster plan. The recording is also an outcome, so any two can be compared."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from yarnsniff.replay.planning.outcome import CallOutcome, Outcome


@dataclass(frozen=True)
class AttemptOutcome:
    """The times have the clock of the positions in `outcome.state`."""

    outcome: Outcome
    call_times: Mapping[int, float]  # when each call that asked for a container was sent, by index
    end_time: float
    container_nodes: Mapping[str, str]  # recorded node ids, by recorded container id


@dataclass(frozen=True, slots=True)
class ApplicationOutcome:
    id: str | None = None  # in this outcome's cluster; None if it was not submitted
    state: str | None = None  # as in `Application.state`
    diagnostics: str = ""
    launch_count: int = 0  # of its AM containers
    # Seconds from the submission to the first launch or, without one, to the end. None if it is unmanaged.
    am_wait: float | None = None
    attempts: Mapping[str, AttemptOutcome] = field(default_factory=dict)  # those that ran, by recorded id
    activation_wait: float = 0.0  # these two are as in `Application`, with the recorded times of the calls
    is_activated: bool | None = None
    am_event_times: tuple[float, ...] = ()  # the launch and the end of each AM container


@dataclass(frozen=True, slots=True)
class NodeOutcome:
    state: str | None
    commands: tuple[str, ...]
    address: str = ""


@dataclass(frozen=True)
class ClusterOutcome:
    """Applications and nodes are keyed by their recorded ids."""

    label: str
    applications: Mapping[str, ApplicationOutcome]
    nodes: Mapping[str, NodeOutcome]
    results: Sequence[CallOutcome]  # one for each of `ClusterPlan.calls`
    duration: float
    is_rm_responsive: bool = True  # at the end
    sent_call_count: int = 0  # including node heartbeats
    late_call_count: int = 0  # those sent more than LATE_THRESHOLD after their time
    cleanup_warnings: tuple[str, ...] = ()
    has_damaged_target: bool = False  # it stopped responding, or retains nodes or applications


LATE_THRESHOLD = 0.1  # seconds


def iter_attempt_results(applications: Mapping[str, ApplicationOutcome]) -> Iterator[CallOutcome]:
    for application in applications.values():
        for attempt in application.attempts.values():
            yield from attempt.outcome.results
