"""Maps the scheduler keys of an AM's resource requests to recorded ones, and grants recorded containers."""

from collections import Counter

from yarnsniff.analyze.formatting import format_count
from yarnsniff.replay.planning.planner import Plan
from yarnsniff.replay.server.exchange import UnmatchedRequestError
from yarnsniff.replay.server.recording_index import RecordingClock
from yarnsniff.yarn.decoding.records import decode_container_id, decode_request_key, decode_resource_requests
from yarnsniff.yarn.protocols import Fields
from yarnsniff.yarn.records import SchedulerRequestKey
from yarnsniff.yarn.state import ClusterState


class ResourceRequestMatcher:
    def __init__(self, plan: Plan, live_state: ClusterState, clock: RecordingClock) -> None:
        self._recorded_state, self._live_state, self._clock = plan.recorded.state, live_state, clock
        self._recorded_attempt, self._live_attempt = (
            self._recorded_state.get_attempt(),
            live_state.get_attempt(),
        )
        self._live_keys: dict[SchedulerRequestKey, SchedulerRequestKey] = {}  # by recorded key
        self._unmatched_keys: dict[SchedulerRequestKey, float] = {}  # recorded, with their first timestamps
        for call in plan.planned_calls:
            for ask in decode_resource_requests(call.step.request):
                if (
                    ask.container_count > 0
                    and self._recorded_attempt.get_request_state(ask.key).requested_count
                ):
                    self._unmatched_keys.setdefault(ask.key, call.step.at)
        for grant in self._recorded_state.collect_grants().values():
            self._unmatched_keys.setdefault(grant.key, grant.position.timestamp)

    def match_requests(self, request: Fields) -> list[str]:
        """Map each new key in `request` to a recorded key, and return a note for each that differs.

        An equal key is preferred, then one with the same priority, then the first in the recorded order.
        """
        keys = dict.fromkeys(ask.key for ask in decode_resource_requests(request) if ask.container_count > 0)
        new_keys = [key for key in keys if key not in self._live_keys.values()]
        if len(new_keys) > len(self._unmatched_keys):
            surplus_key = [key for key in new_keys if key not in self._unmatched_keys][-1]
            raise UnmatchedRequestError(f"the recording has no unmatched ask for the one at {surplus_key}")
        notes = []
        for key in sorted(new_keys, key=lambda new_key: new_key not in self._unmatched_keys):
            recorded_key = min(
                self._unmatched_keys,
                key=lambda candidate: (candidate != key, candidate.priority != key.priority),
            )
            self._live_keys[recorded_key] = key
            self._clock.seek(self._unmatched_keys.pop(recorded_key))
            if recorded_key != key:
                notes.append(f"the ask at {key} is matched to the recorded one at {recorded_key}")
        return notes

    def get_outstanding_counts(self) -> Counter[SchedulerRequestKey]:
        """Return the number of containers that the AM is owed, by recorded key."""
        return Counter(
            {
                recorded_key: self._live_attempt.get_request_state(live_key).owed_count
                for recorded_key, live_key in self._live_keys.items()
            }
        )

    def grant_container(
        self, container: Fields, outstanding_counts: Counter[SchedulerRequestKey]
    ) -> Fields | None:
        """Return the recorded `container` under the AM's key, and decrement `outstanding_counts`.

        Returns None if no such container is outstanding, or if it has been granted already.
        """
        container_id = decode_container_id(container.get("id"))
        grant = self._recorded_state.get_grant(container_id)
        recorded_key = grant.key if grant else decode_request_key(container)
        if outstanding_counts[recorded_key] <= 0 or self._live_state.get_grant(container_id):
            return None
        outstanding_counts[recorded_key] -= 1
        live_key = self._live_keys[recorded_key]
        if live_key == decode_request_key(container):
            return container
        return container | {
            "priority": {"priority": live_key.priority},
            "allocation_request_id": live_key.allocation_request_id,
        }

    def check_outstanding(self) -> None:
        """Raise UnmatchedRequestError, once for each request, if it exceeds the recorded grants.

        Otherwise the AM would wait forever. Starvation that the recording itself shows is not an error.
        """
        for recorded_key, live_key in self._live_keys.items():
            recorded = self._recorded_attempt.get_request_state(recorded_key)
            live = self._live_attempt.get_request_state(live_key)
            is_exhausted = live.granted_count >= recorded.granted_count and not recorded.unmet_count
            if live.owed_count and live.unmet_count and is_exhausted:
                unmet_count, live.unmet_count = live.unmet_count, 0
                raise UnmatchedRequestError(
                    f"the AM waits for {unmet_count} more at {live_key}, "
                    f"but the recording grants only {format_count(recorded.granted_count, 'container')}"
                )
