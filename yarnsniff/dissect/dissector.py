"""Turns batches of segments into calls.

It reads time only from the batches, so files and live captures behave alike.
"""

import os
import sys
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from operator import attrgetter

from yarnsniff.capture.segment import Batch, Flow
from yarnsniff.dissect import limits
from yarnsniff.dissect.call import Call
from yarnsniff.dissect.connection_table import ConnectionTable
from yarnsniff.dissect.context import DissectionContext, OwnerRecord
from yarnsniff.dissect.conversation import ConversationContext
from yarnsniff.dissect.counters import DissectionCounters
from yarnsniff.dissect.exchange import OwnerExchange
from yarnsniff.dissect.masking import collect_values, mask_repeats
from yarnsniff.dissect.operations import OperationCatalog
from yarnsniff.dissect.records import CapturedMessage, Notice
from yarnsniff.schema import Schema
from yarnsniff.schema.masking.matcher import ClassifiedValue
from yarnsniff.wire.v9 import Version9

CallOrNotice = Call | Notice

_get_packet_number = attrgetter("packet_number")


class Dissector:
    """Decodes batches into calls and notices, in request order.

    A call whose response takes more than REORDER_WINDOW_BATCHES batches is returned out of order.
    `on_message` receives every frame. `keytabs` or `decrypt` enables decryption.
    """

    def __init__(
        self,
        *,
        schema: Schema | None = None,
        show_secrets: bool = False,
        keytabs: Sequence[str | os.PathLike[str]] = (),
        decrypt: bool = False,
        on_message: Callable[[CapturedMessage], None] | None = None,
        owner_exchange: OwnerExchange | None = None,
    ) -> None:
        self.context = DissectionContext(show_secrets)
        self.counters = self.context.counters
        self.catalog = OperationCatalog(self.context, schema)
        self._new_results: list[CallOrNotice] = []
        self._buffered_results: list[CallOrNotice] = []
        self._batch_ends: deque[int] = deque()  # the last packet number of each buffered batch
        self._released_packet_number = 0
        self._owner_exchange = owner_exchange or OwnerExchange()
        self._uncommitted_owners: deque[list[OwnerRecord]] = deque()  # of the exchanged batches
        self._now = 0.0
        self._key_store = None
        report = self._new_results.append
        if keytabs or decrypt:
            from yarnsniff.dissect.key_store import KeyStore

            self._key_store, report = KeyStore(keytabs), self._collect_keys
        self._own_context = ConversationContext(
            self.catalog,
            self.counters,
            self.context.codec_state,
            self._key_store,
            report,
            on_message,
            self._watch_flow,
        )
        # Only a legacy connection shows anything that the exchange between shards does not carry.
        self._foreign_context = replace(
            self._own_context, counters=DissectionCounters(), on_message=None, skipped_dialect=Version9
        )
        self._connections = ConnectionTable(self.counters, self._get_conversation_context)
        self._key_rounds = None
        if self._key_store is not None:
            from yarnsniff.dissect.key_rounds import KeyRounds

            self._key_rounds = KeyRounds(
                self._own_context.deferring_unwrappers,
                self._key_store,
                self._owner_exchange.gather_key_reports,
            )

    def feed(self, batch: Batch) -> list[CallOrNotice]:
        """Process `batch`, and return the results that have left the reorder window."""
        self._connections.clock_error = batch.clock_error
        if self._key_rounds:  # a key that follows a gap may be needed in the same batch
            self._connections.feed_and_expire_gaps(batch.segments)
        else:
            self._connections.feed(batch.segments)
        if batch.is_partial:
            return []
        self._now = batch.current_time
        if self._key_rounds:
            self._connections.expire_gaps(self._now)
            self._key_rounds.resume_all()
        self._connections.expire(self._now)
        return self._release_results(
            batch.last_packet_number, retained_count=0 if batch.is_idle else limits.REORDER_WINDOW_BATCHES
        )

    def finish(self) -> list[CallOrNotice]:
        """Close all connections at the end of the capture, and return the remaining results."""
        if self._key_rounds:
            self._connections.skip_gaps()
            self._key_rounds.resume_all()
        self._connections.finish(self._now)
        return self._release_results(sys.maxsize, retained_count=0)

    @property
    def has_keys(self) -> bool:
        return self._key_store is not None

    def iter_pending_calls(self) -> Iterator[Call]:
        """Yield the calls that await a response, except those whose response may have been lost."""
        for connection in self._connections:
            if connection.conversation.call_matcher and not connection.has_buffered_segments:
                yield from connection.conversation.call_matcher.list_pending_calls()

    def _collect_keys(self, result: CallOrNotice) -> None:
        """Collect the keys in `result` immediately, because the next round may need them, and queue it."""
        if self._key_store is not None and type(result) is Call:
            self._key_store.collect_keys(result)
        self._new_results.append(result)

    def _get_conversation_context(self, flow: Flow) -> ConversationContext:
        return self._own_context if self.context.is_own(flow) else self._foreign_context

    def _watch_flow(self, flow: Flow) -> None:
        self._connections.watch(flow)

    def _release_results(self, batch_end: int, retained_count: int) -> list[CallOrNotice]:
        """End the current batch, and return the results of all but the last `retained_count` batches."""
        values = self._process_new_results()
        self._batch_ends.append(batch_end)
        self._owner_exchange.put((self.context.pending_owners, values))
        self.context.pending_owners = []
        exchange_lag = min(retained_count, limits.EXCHANGE_LAG_BATCHES)
        while len(self._batch_ends) - len(self._uncommitted_owners) > exchange_lag:
            owners, values = self._owner_exchange.get()
            self._uncommitted_owners.append(owners)
            self.context.secrets.add_values(values)  # they also apply to the earlier, buffered calls
        while len(self._batch_ends) > retained_count:
            self._released_packet_number = self._batch_ends.popleft()
            self.context.commit_owners(self._uncommitted_owners.popleft())
        count = bisect_right(self._buffered_results, self._released_packet_number, key=_get_packet_number)
        released = self._buffered_results[:count]
        del self._buffered_results[:count]
        mask_repeats(self.context.secrets, released)
        return released

    def _process_new_results(self) -> set[ClassifiedValue]:
        """Count the new calls, run their hooks and buffer them in order. Return the values that they mask."""
        results = self._new_results
        if self.context.replica:
            results = [result for result in results if self.context.is_own(result.flow)]
        _count_calls(self.counters, results)
        for call in self._new_results:
            if type(call) is Call and (call_hook := call.operation.call_hook):
                call_hook(call)
        values = collect_values(self.catalog, results)
        if results:
            # Sort only the tail: older results are in order, and no longer in the CPU cache.
            buffered = self._buffered_results
            start = bisect_right(buffered, min(map(_get_packet_number, results)), key=_get_packet_number)
            buffered[start:] = sorted(buffered[start:] + results, key=_get_packet_number)
        self._new_results.clear()
        return values


def _count_calls(counters: DissectionCounters, results: list[CallOrNotice]) -> None:
    success_count = 0
    for call in results:
        if type(call) is not Call:
            continue
        request, response = call.rpc_request, call.rpc_response
        if (
            request
            and response
            and response.body is not None
            and not (request.decode_error or call.operation.problem)
        ):
            success_count += 1
        else:
            counters.calls_by_status[call.status] += 1
            if call.problem:
                counters.problems[f"calls where {call.problem}"] += 1
    counters.calls_by_status["SUCCESS"] += success_count
