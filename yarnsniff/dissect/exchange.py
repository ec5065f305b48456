"""Shares what one batch shows about other connections: the owners of applications, secrets and keys."""

from collections import deque
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from yarnsniff.dissect.context import OwnerRecord
from yarnsniff.schema.masking.matcher import ClassifiedValue

if TYPE_CHECKING:
    from yarnsniff.dissect.processes import Channel

# The application owners and the masked values that were found in one batch.
BatchFindings = tuple[list[OwnerRecord], set[ClassifiedValue]]
FoundKey = tuple[int, Hashable, bytes]  # the packet number, the name and the secret


class KeyReport(NamedTuple):
    """The state of one shard after one of the `KeyRounds`."""

    keys: list[FoundKey]
    has_new_key: bool
    is_deferring: bool


class KeyChannels(NamedTuple):
    """Connect one shard to the process that runs `relay_key_reports`."""

    report: Channel
    all_reports: Channel


def relay_key_reports(shards: Sequence[KeyChannels]) -> None:
    """Send the reports of all `shards` to each of them, round by round, until one has exited."""
    while True:
        reports = [shard.report.receive() for shard in shards]
        for shard in shards:
            shard.all_reports.send(reports)


class OwnerExchange:
    """Queues the owners and secrets of each batch for EXCHANGE_LAG_BATCHES batches.

    Subclasses merge them across processes.
    """

    def __init__(self) -> None:
        self._batches: deque[BatchFindings] = deque()

    def put(self, findings: BatchFindings) -> None:
        self._batches.append(findings)

    def get(self) -> BatchFindings:
        return self._batches.popleft()

    def gather_key_reports(self, report: KeyReport) -> list[KeyReport]:
        """Return the reports of all shards for the round that `report` ends."""
        return [report]


class ShardExchange(OwnerExchange):
    """Sends the findings of one shard to the main process, and receives those of all shards."""

    def __init__(self, output: Channel, shared_findings: Channel, keys: KeyChannels) -> None:
        self._output, self._shared_findings, self._keys = output, shared_findings, keys

    def put(self, findings: BatchFindings) -> None:
        self._output.send(findings)

    def get(self) -> BatchFindings:
        findings: BatchFindings = self._shared_findings.receive()
        return findings

    def gather_key_reports(self, report: KeyReport) -> list[KeyReport]:
        self._keys.report.send(report)
        reports: list[KeyReport] = self._keys.all_reports.receive()
        return reports


class MainExchange(OwnerExchange):
    """Adds the findings of all workers to those of the main process, and sends the union to `receivers`."""

    def __init__(self) -> None:
        super().__init__()
        self.senders: Sequence[Channel] = ()
        self.receivers: Sequence[Channel] = ()

    def put(self, findings: BatchFindings) -> None:
        owners, values = findings
        for sender in self.senders:
            worker_owners, worker_values = sender.receive()
            owners += worker_owners
            values |= worker_values
        for receiver in self.receivers:
            with suppress(BrokenPipeError):  # the next `receive` reports the cause
                receiver.send(findings)
        super().put(findings)
