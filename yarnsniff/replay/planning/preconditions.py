"""Computes the grants, updates and exits that each planned call must wait for on the target."""

from collections import Counter
from collections.abc import Iterable

from yarnsniff.replay.planning.history import is_starved
from yarnsniff.replay.planning.planned_calls import NO_PRECONDITIONS, PlannedCall, Preconditions
from yarnsniff.replay.planning.stub_containers import StubContainer
from yarnsniff.yarn.containers import ContainerHistory
from yarnsniff.yarn.decoding.records import decode_request_key, decode_resource_requests
from yarnsniff.yarn.protocols import Method
from yarnsniff.yarn.records import SchedulerRequestKey
from yarnsniff.yarn.state import ClusterState


class PreconditionBuilder:
    """Derives the preconditions of each call from the events that preceded it in the recording."""

    def __init__(
        self, histories: dict[str, ContainerHistory], stubs: dict[str, StubContainer], state: ClusterState
    ) -> None:
        self._histories, self._state = histories, state
        self._reproducible_exits = {
            container_id: history.exit
            for container_id, history in histories.items()
            if history.exit and not stubs[container_id].skip_reason
        }
        self._grant_counts: Counter[SchedulerRequestKey] = Counter()  # up to the current call
        self._delivered_counts: Counter[SchedulerRequestKey] = Counter()  # in the current call's response

    def assign_preconditions(self, calls: list[PlannedCall]) -> Preconditions:
        """Set the `preconditions` of each of `calls`, and return those for the end of the run."""
        later_grants = sorted(
            self._state.collect_grants().values(), key=lambda grant: grant.position.index, reverse=True
        )
        for index, call in enumerate(calls):
            self._delivered_counts = Counter()
            while later_grants and later_grants[-1].position.index <= index:
                self._delivered_counts[later_grants.pop().key] += 1
            self._grant_counts.update(self._delivered_counts)
            if call.step.method in (Method.FINISH_AM, Method.KILL_APPLICATION):
                call.preconditions = self._build_for_end(index)
            elif not call.skip_reason:
                call.preconditions = self._build_for_call(call, index) or NO_PRECONDITIONS
        return self._build_for_end(len(calls))

    def _build_for_end(self, index: int) -> Preconditions:
        """Return every event before `index`, since the target reports none after the application ends."""
        exited_ids = [
            container_id
            for container_id, container_exit in self._reproducible_exits.items()
            if container_exit.position.index < index and container_exit.is_from_rm
        ]
        requests = self._state.get_attempt().requests
        starved_keys = [key for key, request in requests.items() if is_starved(request)]
        update_counts = self._count_updates(self._state.containers, index)
        return Preconditions(
            dict(self._grant_counts), update_counts=update_counts, exits=exited_ids, starved_keys=starved_keys
        )

    def _build_for_call(self, call: PlannedCall, index: int) -> Preconditions:
        """Return the earlier events of the containers and scheduler keys that `call` names."""
        step = call.step
        preconditions = Preconditions(
            update_counts=self._count_updates(call.containers, index),
            exits=[
                container_id for container_id in call.containers if self._requires_exit(container_id, index)
            ],
        )
        if step.method == Method.ALLOCATE:
            # A lower count would withdraw the request for containers that the target has not yet granted.
            keys = [request.key for request in decode_resource_requests(step.request)]
            if call.synthetic_reason:
                keys += map(decode_request_key, step.response.get("allocated_containers", ()))
            preconditions.grant_counts = {key: count for key in keys if (count := self._grant_counts[key])}
            if not call.synthetic_reason:
                # The scheduler received this request between a container's allocation and its delivery.
                for key in self._delivered_counts.keys() & keys:
                    preconditions.allocation_counts[key] = preconditions.grant_counts[key]
                    preconditions.grant_counts[key] -= self._delivered_counts[key]
            requests = ((key, self._state.get_attempt().get_request_state(key)) for key in keys)
            preconditions.starved_keys = [
                key for key, request in requests if is_starved(request) and request.position.index < index
            ]
        return preconditions

    def _requires_exit(self, container_id: str, index: int) -> bool:
        """Return True if the container had exited by the call at `index`.

        A container that exited unprompted did so before its stop or release, even if it was reported later.
        """
        container_exit = self._reproducible_exits.get(container_id)
        if container_exit is None:
            return False
        history, is_reported = self._histories[container_id], container_exit.position.index < index
        if not history.has_exited_unprompted:
            return is_reported and container_exit.is_from_rm
        return is_reported or any(
            position and position.index == index for position in (history.stopped, history.released)
        )

    def _count_updates(self, container_ids: Iterable[str], index: int) -> dict[str, int]:
        """Return the number of updates before `index` for each of `container_ids` that has any."""
        counts = {
            container_id: sum(
                update.position.index < index for update in self._state.get_updates(container_id)
            )
            for container_id in container_ids
        }
        return {container_id: count for container_id, count in counts.items() if count}
