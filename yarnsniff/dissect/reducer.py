"""The part of a command that runs in the workers of a `ParallelCallReader`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from yarnsniff.dissect.dissector import CallOrNotice
from yarnsniff.dissect.records import CapturedMessage
from yarnsniff.schema.masking.known import KnownSecrets


class ShardTraffic(NamedTuple):
    """What one shard has received in one step."""

    packets: bytes | None  # the result of `encode_packets`; None in the last step, which has no batch
    last_packet_number: int
    messages: list[CapturedMessage]
    secrets: KnownSecrets


class ShardReducer[Result, Totals](ABC):
    """Reduces the results of one shard. Its return values are pickled, so they should be small."""

    @abstractmethod
    def __call__(self, results: list[CallOrNotice]) -> Result:
        """Reduce the results of one step."""

    @abstractmethod
    def get_totals(self) -> Totals:
        """Return what has accumulated over all steps."""

    def add_traffic(self, traffic: ShardTraffic) -> None:  # noqa: B027 (optional)
        """Receive the traffic of a step, before its results."""

    def iter_final_results(self) -> Iterator[Result]:
        """Yield the results of further steps after the input has ended, equally many in every shard."""
        return iter(())
