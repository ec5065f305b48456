"""Maps recorded containers to the live containers that the target granted, with their nodes and tokens."""

from base64 import b64encode
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Any

from yarnsniff.replay.planning.planner import Plan
from yarnsniff.replay.session.bodies import (
    ATTEMPT_ID_TYPE,
    CONTAINER_ID_TYPE,
    IDS_AS_FIELDS,
    TOKEN_TYPE,
    RewriteRules,
    get_container_token_type,
)
from yarnsniff.replay.session.nodes import get_node_address
from yarnsniff.replay.target import Address
from yarnsniff.yarn import ids
from yarnsniff.yarn.protocols import Fields
from yarnsniff.yarn.records import SchedulerRequestKey

_UNUSED_NUMBER_BASE = 900_000  # attempt and container numbers from here on collide with none of the target's


@dataclass
class LiveContainer:
    """A container that the target granted."""

    id: str
    node: Address
    token: Fields = field(repr=False)
    start_time: float | None = None  # on the monotonic clock; None unless it was started


def _with_unused_attempt(container_id: Fields) -> Fields:
    """Return `container_id` with an attempt number that does not exist, so that it names no real container.

    A NodeManager signals any container, and accepts any localizer's heartbeat, without authorization.
    """
    attempt = container_id["app_attempt_id"]
    number = _UNUSED_NUMBER_BASE + attempt.get("attemptId", 0) % _UNUSED_NUMBER_BASE
    return container_id | {"app_attempt_id": attempt | {"attemptId": number}}


class ContainerMapping:
    """The mapping for the live `attempt`. `request_rules` applies it to the ids and tokens of a request."""

    def __init__(self, plan: Plan, attempt: str) -> None:
        self._plan, self._attempt = plan, ids.parse_attempt_id(attempt)
        self._unbound_ids: dict[SchedulerRequestKey, deque[str]] = defaultdict(deque)  # in grant order
        for recorded_id, grant in plan.recorded.state.collect_grants().items():
            self._unbound_ids[grant.key].append(recorded_id)
        self._undelivered_ids = deque(plan.undelivered_ids)
        self.live_containers: dict[str, LiveContainer] = {}  # by recorded id
        self.recorded_ids: dict[str, str] = {}  # by live id
        self.surplus_ids: list[str] = []  # live ids that have no recorded container and are not released yet
        self.node_tokens: dict[Address, Fields] = {}

    @property
    def request_rules(self) -> RewriteRules:
        return {
            **IDS_AS_FIELDS,
            ATTEMPT_ID_TYPE: self._rewrite_attempt_id,
            CONTAINER_ID_TYPE: self._rewrite_container_id,
            TOKEN_TYPE: self._rewrite_token,
        }

    def bind(self, container: Fields, key: SchedulerRequestKey) -> None:
        """Map the granted `container` to the next unbound recorded container of `key`, or mark it surplus.

        Grant order is used because container numbers depend on the scheduler's other activity.
        """
        live_id = container["id"]
        if not self._unbound_ids[key]:
            self.surplus_ids.append(live_id)
            return
        recorded_id = self._unbound_ids[key].popleft()
        self.live_containers[recorded_id] = LiveContainer(
            live_id, get_node_address(container["nodeId"]), container.get("container_token", {})
        )
        self.recorded_ids[live_id] = recorded_id

    def bind_undelivered(self, live_id: str) -> None:
        """Map a container that ended before the AM received it to the next such recorded one, if any."""
        if self._undelivered_ids and live_id not in self.recorded_ids:
            self.recorded_ids[live_id] = self._undelivered_ids.popleft()

    def unbind(self, recorded_id: str) -> LiveContainer:
        """Remove and return a container that the target lost. The next grant of its key replaces it."""
        grant = self._plan.recorded.state.get_grant(recorded_id)
        assert grant
        self._unbound_ids[grant.key].appendleft(recorded_id)
        return self.live_containers.pop(recorded_id)

    def is_missing(self, recorded_id: str | None) -> bool:
        """Return True if `recorded_id` was granted in the recording, but has no live container."""
        return (
            recorded_id is not None
            and recorded_id not in self.live_containers
            and self._plan.is_granted(recorded_id)
        )

    def update_tokens(self, response: Fields) -> None:
        """Store the NM tokens and the updated container tokens of an `allocate` `response`."""
        for entry in response.get("nm_tokens", ()):
            self.node_tokens[get_node_address(entry["nodeId"])] = entry["token"]
        for update in response.get("updated_containers", ()):
            container = update["container"]
            if (
                "container_token" in container
                and (recorded_id := self.recorded_ids.get(container["id"])) in self.live_containers
            ):
                self.live_containers[recorded_id].token = container["container_token"]

    def get_live_id(self, recorded_id: str) -> str:
        """Return the id to send for `recorded_id`.

        Without a live container, the result causes the same error as in the recording but names no real
        container: it keeps another application's id, or has an unused number in the live attempt.
        """
        if recorded_id in self.live_containers:
            return self.live_containers[recorded_id].id
        if ids.get_application_id(recorded_id) == ids.format_application_id(self._attempt["application_id"]):
            return recorded_id  # it is already a live id
        id_fields = ids.parse_container_id(recorded_id)
        if recorded_id in self._plan.container_histories:
            number = id_fields["id"] % (1 << ids.CONTAINER_SEQUENCE_BITS)
            requests = self._plan.recorded.state.get_attempt().requests.values()
            if number <= 2 * sum(request.requested_count for request in requests):
                number += _UNUSED_NUMBER_BASE  # the target may grant the recorded number
            id_fields = {"app_attempt_id": self._attempt, "id": number}
        else:
            id_fields = _with_unused_attempt(id_fields)
        live_id = ids.format_container_id(id_fields)
        self.recorded_ids[live_id] = recorded_id
        return live_id

    def _rewrite_attempt_id(self, value: Any) -> Fields:
        """Return the live attempt for the session's attempt, and a nonexistent attempt for any other.

        An old RM does not authenticate the attempt id in a request, so another id could affect a real one.
        """
        if value in (self._plan.session.attempt, ids.format_attempt_id(self._attempt)):
            return self._attempt
        return self._attempt | {"attemptId": _UNUSED_NUMBER_BASE}

    def _rewrite_container_id(self, value: Any) -> Any:
        """Return the id fields to send. A malformed id, which is a dict instead of text, stays malformed."""
        if isinstance(value, str):
            return ids.parse_container_id(self.get_live_id(value))
        attempt = value.get("app_attempt_id", {})
        if ids.format_application_id(attempt.get("application_id", {})) == self._plan.session.application:
            return value | {"app_attempt_id": attempt | {"application_id": self._attempt["application_id"]}}
        return _with_unused_attempt(value) if attempt else value

    def _rewrite_token(self, stub: Fields) -> Fields:
        """Return the live token of the container that `stub` names, or else a token without a password."""
        recorded_id = stub.get("container")
        if recorded_id in self.live_containers:
            return self.live_containers[recorded_id].token
        identifier = {"containerId": self._rewrite_container_id(recorded_id)} if recorded_id else {}
        return {
            "identifier": b64encode(get_container_token_type().from_dict(identifier)).decode(),
            "password": "",
            "kind": stub.get("kind", "ContainerToken"),
            "service": "",
        }
