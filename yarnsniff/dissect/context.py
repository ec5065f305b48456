"""The state that all calls of one capture share: options, counters, application owners and known secrets."""

from typing import NamedTuple

from yarnsniff.capture.segment import Flow
from yarnsniff.capture.shards import get_shard_index
from yarnsniff.dissect import limits
from yarnsniff.dissect.counters import DissectionCounters
from yarnsniff.schema.masking.known import KnownSecrets
from yarnsniff.wire.codec import SharedCodecState


class OwnerRecord(NamedTuple):
    """The user of an application, as shown by the call whose request is in packet `packet_number`."""

    packet_number: int
    application: str
    user: str


class Replica(NamedTuple):
    """One of several dissectors that decode every legacy connection, and return one shard's results."""

    shard_index: int
    shard_count: int


class DissectionContext:
    """The options of a dissection, and the state that it accumulates across connections."""

    def __init__(self, show_secrets: bool = False) -> None:
        self.show_secrets = show_secrets
        self.counters = DissectionCounters()
        self.codec_state = SharedCodecState()
        self.secrets = KnownSecrets()
        self.eras_by_host: dict[tuple[str, str], str] = {}  # by dialect and address
        self.application_owners: dict[str | None, str] = {}
        self.pending_owners: list[OwnerRecord] = []
        self.replica: Replica | None = None

    def is_own(self, flow: Flow | None) -> bool:
        """Return False if another replica reports the results of the connection of `flow`."""
        if self.replica is None:
            return True
        return get_shard_index(flow, self.replica.shard_count) == self.replica.shard_index

    def record_owner(self, packet_number: int, application: str | None, user: str | None) -> None:
        """Append to `pending_owners`, if both `application` and `user` are known."""
        if application and user:
            self.pending_owners.append(OwnerRecord(packet_number, application, user))

    def commit_owners(self, records: list[OwnerRecord]) -> None:
        """Add `records` to `application_owners`, where the first owner of an application is kept.

        It is called as a batch's calls are released, so that results do not depend on reading ahead.
        """
        for _, application, user in sorted(records):
            self.application_owners.setdefault(application, user)
            if len(self.application_owners) > limits.MAX_APPLICATION_OWNERS:
                del self.application_owners[next(iter(self.application_owners))]
