"""Reads one capture in several processes.

A packet reader parses each packet once, and sends its segment to the worker that owns the connection. Each
worker dissects its shard and reduces the results. All workers see the same batch boundaries, so the results
that they release at each step add up to those of a single process. The main process only gathers them.

A connection in a legacy dialect cannot be decoded without the schemas that others show. Every worker is then
a replica: it receives all segments, and also dissects the legacy connections of other shards.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice, pairwise
from operator import attrgetter
from pickle import PickleBuffer
from typing import Any, NamedTuple

from yarnsniff.capture import Batch, CaptureCounters, PacketSource
from yarnsniff.capture.shards import split_batch
from yarnsniff.dissect import limits
from yarnsniff.dissect.context import Replica
from yarnsniff.dissect.dissector import CallOrNotice
from yarnsniff.dissect.exchange import (
    KeyChannels,
    MainExchange,
    OwnerExchange,
    ShardExchange,
    relay_key_reports,
)
from yarnsniff.dissect.processes import Channel, ProcessGroup
from yarnsniff.dissect.reader import CallReader
from yarnsniff.dissect.records import CapturedMessage
from yarnsniff.dissect.reducer import ShardReducer, ShardTraffic
from yarnsniff.errors import YarnsniffError
from yarnsniff.wire.v9 import Version9

_MAX_QUEUED_MESSAGES = 2 * (limits.EXCHANGE_LAG_BATCHES + 2)  # two messages for each step

MessageCallback = Callable[[CapturedMessage], None]


class LegacyDialectError(YarnsniffError):
    """A worker has found a connection that only replicas can decode."""


class _WorkerChannels(NamedTuple):
    batches: Channel  # from the packet reader
    findings: Channel  # of all shards, from the main process
    output: Channel  # to the main process: for each step, the shard's findings and then its result
    keys: KeyChannels


class _ReceivedBatches:
    """The packet source of a worker."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self.counters = CaptureCounters()
        self.encoded_packets = b""  # of the last batch

    def __iter__(self) -> Iterator[Batch]:
        for serialized_batch, encoded_packets in iter(self._channel.receive, None):
            self.encoded_packets = encoded_packets
            yield Batch.from_bytes(serialized_batch)


class ParallelCallReader[Result, Totals]:
    """Reduces each of `jobs` shards with a `ShardReducer` in a process of its own. One job forks no process.

    `open_reader` returns a new reader of the given source, or of the capture if that is None. Its first
    argument is the dissector's `on_message`.
    `needs_replicas` must be True for a capture that cannot be read twice.
    With `encode_packets`, which serializes a shard's part of a batch, the reducers' traffic is not empty.
    """

    def __init__(
        self,
        open_reader: Callable[[MessageCallback | None, PacketSource | None, OwnerExchange], CallReader],
        jobs: int,
        create_reducer: Callable[[], ShardReducer[Result, Totals]],
        needs_replicas: bool = False,
        encode_packets: Callable[[Batch], bytes] | None = None,
    ) -> None:
        self._jobs, self._create_reducer = jobs, create_reducer
        self._encode_packets = encode_packets or (lambda batch: b"")
        self._new_messages: list[CapturedMessage] = []
        self._open_reader = partial(open_reader, self._new_messages.append if encode_packets else None)
        self._uses_replicas = needs_replicas
        self._exchange = MainExchange()
        # Its counters include those of the other processes once the iteration has ended.
        self.reader = self._open_reader(None, self._exchange)
        self.current_time: float | None = None  # the capture time of the last step; None without packets
        self.shard_totals: list[Totals] = []  # one for each shard, at the end

    @property
    def is_local(self) -> bool:
        """True if the reducer runs in this process, so that its results are not pickled."""
        return self._jobs == 1

    @property
    def bytes_read(self) -> int:
        return self.reader.source.counters.bytes_read

    @property
    def bytes_total(self) -> int | None:
        return self.reader.source.counters.bytes_total

    def __iter__(self) -> Iterator[list[Result]]:
        """Yield the reduced results of all shards for each step.

        At each step, the context of `reader` has the same owners and secrets as those of the workers.
        """
        step_count = 0
        try:
            for shard_results in self.iter_steps():
                step_count += 1
                yield shard_results
        except LegacyDialectError:
            # Replicas repeat the steps so far with the same results.
            self._uses_replicas, self._exchange = True, MainExchange()
            self.reader = self._open_reader(None, self._exchange)
            yield from islice(self.iter_steps(), step_count, None)

    def iter_steps(self) -> Iterator[list[Result]]:
        """Yield as iterating does, but raise LegacyDialectError rather than restart with replicas."""
        return self._iter_local_steps() if self.is_local else self._iter_remote_steps()

    def _iter_local_steps(self) -> Iterator[list[Result]]:
        reducer = self._create_reducer()
        for result in self._reduce_shard(self.reader, reducer, self._encode_packets):
            yield [result]
        self.shard_totals.append(reducer.get_totals())

    def _reduce_shard(
        self, reader: CallReader, reducer: ShardReducer[Result, Totals], get_packets: Callable[[Batch], bytes]
    ) -> Iterator[Result]:
        """Yield the reduced results of each batch of `reader`, and then those of the final steps."""
        batch_ends = deque[int](maxlen=limits.REORDER_WINDOW_BATCHES)
        for batch, results in reader.iter_batches():
            reducer.add_traffic(self._build_traffic(reader, batch, get_packets(batch) if batch else b""))
            if batch:
                self.current_time = batch.current_time
                batch_ends.append(batch.last_packet_number)
                yield reducer(results)
            else:  # one step for each buffered batch, so that the main process works meanwhile
                yield from map(reducer, _split_results(results, batch_ends))
        yield from reducer.iter_final_results()

    def _build_traffic(self, reader: CallReader, batch: Batch | None, packets: bytes) -> ShardTraffic:
        """Return the traffic of the step that `batch` ends, and start collecting that of the next."""
        context, messages = reader.dissector.context, self._new_messages.copy()
        self._new_messages.clear()
        return ShardTraffic(
            packets if batch else None, batch.last_packet_number if batch else 0, messages, context.secrets
        )

    def _iter_remote_steps(self) -> Iterator[list[Result]]:
        with ProcessGroup() as group:
            progress = group.create_channel()
            workers = [_create_worker_channels(group) for _ in range(self._jobs)]
            batches, findings, outputs, keys = zip(*workers, strict=True)
            group.start_process(
                partial(self._distribute_batches, progress, workers), [], [progress, *batches]
            )
            for index, worker in enumerate(workers):
                group.start_process(
                    partial(self._run_worker, index, worker),
                    [worker.batches, worker.findings, worker.keys.all_reports],
                    [worker.output, worker.keys.report],
                )
            if self.reader.dissector.has_keys:
                group.start_process(partial(relay_key_reports, keys), *zip(*keys, strict=True))
            group.keep_channel_ends([progress, *outputs], findings)
            self._exchange.senders, self._exchange.receivers = outputs, findings
            try:
                yield from self._gather_steps(progress, workers)
            except EOFError:
                raise YarnsniffError(
                    "a worker process died; use --jobs 1 to read in a single process"
                ) from None

    def _distribute_batches(self, progress: Channel, workers: list[_WorkerChannels]) -> None:
        """Run the packet reader. A `progress` message announces each step; the last has no batch."""
        source = self.reader.source
        for batch in source:
            if not batch.is_partial:
                progress.send((source.counters, batch.copy_header()))
            whole_batch = batch.to_bytes() if self._uses_replicas else None
            for worker, part in zip(workers, split_batch(batch, self._jobs), strict=True):
                worker.batches.send(
                    (PickleBuffer(whole_batch or part.to_bytes()), self._encode_packets(part))
                )
        progress.send((source.counters, None))
        for worker in workers:
            worker.batches.send(None)

    def _run_worker(self, index: int, channels: _WorkerChannels) -> None:
        channels.output.start_outbox(_MAX_QUEUED_MESSAGES)
        exchange = ShardExchange(channels.output, channels.findings, channels.keys)
        source = _ReceivedBatches(channels.batches)
        reader, reducer = self._open_reader(source, exchange), self._create_reducer()
        if self._uses_replicas:
            reader.dissector.context.replica = Replica(index, self._jobs)
        for result in self._reduce_shard(reader, reducer, lambda batch: source.encoded_packets):
            if not self._uses_replicas and reader.account.connections_by_dialect.keys() - {Version9.name}:
                raise LegacyDialectError
            channels.output.send([result])
        channels.output.send([])
        channels.output.send((reader.account, reducer.get_totals()))

    def _gather_steps(self, progress: Channel, workers: list[_WorkerChannels]) -> Iterator[list[Result]]:
        while True:
            self.reader.source.counters, batch = progress.receive()
            if batch:  # it has no segments, so the dissector only exchanges findings
                self.current_time = batch.current_time
                self.reader.dissector.feed(batch)
            else:
                self.reader.dissector.finish()
                break
            yield _receive_step(workers)
        yield from iter(partial(_receive_step, workers), [])
        for worker in workers:
            counters, totals = worker.output.receive()
            self.reader.account.merge(counters)
            self.shard_totals.append(totals)


def _create_worker_channels(group: ProcessGroup) -> _WorkerChannels:
    batches, findings, output, *keys = (group.create_channel() for _ in range(5))
    return _WorkerChannels(batches, findings, output, KeyChannels(*keys))


def _receive_step(workers: list[_WorkerChannels]) -> list[Any]:
    """Return the next result of each worker, or an empty list after the last step."""
    return [result for worker in workers for result in worker.output.receive()]


def _split_results(results: list[CallOrNotice], batch_ends: Iterable[int]) -> list[list[CallOrNotice]]:
    """Split the sorted `results` after each of the packet numbers `batch_ends`."""
    indexes = [bisect_right(results, end, key=attrgetter("packet_number")) for end in batch_ends]
    return [results[start:end] for start, end in pairwise([0, *indexes, len(results)])]
