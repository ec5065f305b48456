"""Combines a packet source, a dissector and a filter into the iterator that `yarnsniff.read` returns."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from yarnsniff.capture import PacketSource, PysharkCapture, open_captures
from yarnsniff.capture.inputs import CaptureInput
from yarnsniff.capture.segment import Batch, ClockOffset
from yarnsniff.dissect.call import Call
from yarnsniff.dissect.dissector import CallOrNotice, Dissector
from yarnsniff.dissect.filters import CallFilter
from yarnsniff.schema import load_schema_file


class CallReader:
    """An iterator over the calls of `source` that pass `call_filter`. It can be consumed once."""

    def __init__(
        self, source: PacketSource, dissector: Dissector, call_filter: CallFilter | None = None
    ) -> None:
        self.source = source
        self.dissector = dissector
        self.call_filter = call_filter
        self.account = dissector.counters
        self._calls = (result for result in self.results() if isinstance(result, Call))

    def __iter__(self) -> Iterator[Call]:
        return self._calls

    def __next__(self) -> Call:
        return next(self._calls)

    def close(self) -> None:
        """End the iteration over calls, which stops a live capture."""
        self._calls.close()

    @property
    def problems(self) -> Counter[str]:
        """Counts of the data that was not decoded so far, by cause."""
        return self.source.counters.problems + self.account.problems

    @property
    def clock_offsets(self) -> list[ClockOffset]:
        """The clock differences between the captures, which have been corrected."""
        return self.source.counters.clock_offsets

    def results(self) -> Iterator[CallOrNotice]:
        """Yield the calls and the notices that pass the filter."""
        for _, results in self.iter_batches():
            yield from results

    def iter_batches(self) -> Iterator[tuple[Batch | None, list[CallOrNotice]]]:
        """Yield each batch with the results that it released, then None with the remaining results."""
        for batch in self.source:
            results = self.dissector.feed(batch)
            if not batch.is_partial:
                yield batch, self._filter_results(results)
        yield None, self._filter_results(self.dissector.finish())

    def _filter_results(self, results: list[CallOrNotice]) -> list[CallOrNotice]:
        return list(filter(self.call_filter, results)) if self.call_filter else results


def read(
    *captures: CaptureInput | PysharkCapture,
    show_secrets: bool = False,
    schema: str | os.PathLike[str] | None = None,
    keytabs: Sequence[str | os.PathLike[str]] = (),
    decrypt: bool = False,
    display_filter: str | None = None,
    **filters: Any,
) -> CallReader:
    """Return an iterator over the calls in `captures` (files, directories, binary streams or pyshark
    captures), read as one stream.

    `filters` are the keywords of `CallFilter`, such as `method="allocate"` or `errors=True`.
    """
    dissector = Dissector(
        schema=load_schema_file(schema) if schema else None,
        show_secrets=show_secrets,
        keytabs=keytabs,
        decrypt=decrypt,
    )
    return CallReader(open_captures(captures, display_filter), dissector, CallFilter(**filters))
