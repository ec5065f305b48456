"""Feeds an analysis that needs the calls in order, and moves its work on single calls to worker processes.

The analysis runs in the main process, on ordinary calls, for any number of jobs. It passes each expensive
function of a call through `CallPipeline.offload`, and the workers send that function's values with the calls.
"""

import mmap
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Protocol

from yarnsniff.analyze.event_reader import EventReader, EventSource
from yarnsniff.dissect import Call, CallOrNotice, CallReader
from yarnsniff.dissect.parallel import ParallelCallReader
from yarnsniff.dissect.reducer import ShardReducer

if TYPE_CHECKING:
    from yarnsniff.analyze.call_transfer import PackedResults

type ResultPredicate = Callable[[CallOrNotice], bool]
type CallPredicate = Callable[[Call], bool]
type _ReaderOpener = Callable[[Callable[[], ShardReducer[Any, None]]], ParallelCallReader[Any, None]]


class OffloadedFunction[Value]:
    """A function of a call, with a cache for one step that the workers fill."""

    def __init__(self, function: Callable[[Call], Value], is_needed: CallPredicate | None = None) -> None:
        self._function, self._is_needed = function, is_needed
        self._is_stopped = mmap.mmap(-1, 1)  # shared with the workers
        self.cache: dict[Call, Value] = {}

    def __call__(self, call: Call) -> Value:
        if call not in self.cache:
            self.cache[call] = self._function(call)
        return self.cache[call]

    def stop_workers(self) -> None:
        """Make the workers skip the function, because few of its values will be used."""
        self._is_stopped[0] = True

    def compute_values(self, calls: list[tuple[int, Call]]) -> dict[int, Value]:
        """Return the needed values by the index that `calls` pairs with each call. It runs in a worker.

        A call with an invalid body is left to the main process, which counts it only if it uses the value.
        """
        values = {}
        for index, call in () if self._is_stopped[0] else calls:
            problem = call.recorded_problem
            if self._is_needed is None or self._is_needed(call):
                values[index] = self(call)
            if call.recorded_problem is not problem:
                call.discard_decode_error()
                values.pop(index, None)
        return values


class Offloader(Protocol):
    """The type of `CallPipeline.offload`."""

    def __call__[Value](
        self, function: Callable[[Call], Value], is_needed: CallPredicate | None = None
    ) -> OffloadedFunction[Value]: ...


class CallPipeline:
    """Reads a capture once, with the parallel reader that `open_reader` returns for a reducer factory."""

    def __init__(self, open_reader: _ReaderOpener) -> None:
        self.parallel_reader = open_reader(self._create_reducer)
        self._functions: list[OffloadedFunction[Any]] = []
        self._is_selected: ResultPredicate | None = None

    @property
    def reader(self) -> CallReader:
        """The reader of the main process. It has the counters of all processes once the capture is read."""
        return self.parallel_reader.reader

    def offload[Value](
        self, function: Callable[[Call], Value], is_needed: CallPredicate | None = None
    ) -> OffloadedFunction[Value]:
        """Return `function`, whose values for the calls that `is_needed` accepts come from the workers.

        Call it before `iter_steps`. A value must be picklable, and depend on no call of another method or
        connection.
        """
        self._functions.append(OffloadedFunction(function, is_needed))
        return self._functions[-1]

    def offload_events(self, is_needed: CallPredicate | None = None) -> EventSource:
        """Return the offloaded `read_events` of a new `EventReader`."""
        return self.offload(EventReader().read_events, is_needed)

    def iter_steps(self, is_selected: ResultPredicate | None = None) -> Iterator[list[CallOrNotice]]:
        """Yield each step's results that `is_selected` accepts, in the order of a single process.

        Raise LegacyDialectError if the capture must be read again with one job.
        """
        self._is_selected = is_selected
        steps = self.parallel_reader.iter_steps()
        for results in (step[0] for step in steps) if self.parallel_reader.is_local else self._unpack(steps):
            yield results
            for function in self._functions:
                function.cache.clear()

    def _unpack(self, steps: Iterator[list[Any]]) -> Iterator[list[CallOrNotice]]:
        """Merge the outputs of `_WorkerReducer` in each step, and fill the caches of the functions."""
        from yarnsniff.analyze.call_transfer import ResultUnpacker

        unpackers: list[ResultUnpacker] = []
        for outputs in steps:
            unpackers = unpackers or [ResultUnpacker(self.reader.dissector) for _ in outputs]
            merged_results = []
            for unpacker, (packed, all_values) in zip(unpackers, outputs, strict=True):
                results: list[Any] = unpacker.unpack(packed)
                merged_results += results
                for function, values in zip(self._functions, all_values, strict=True):
                    function.cache.update(zip(map(results.__getitem__, values), values.values(), strict=True))
            yield sorted(merged_results, key=attrgetter("packet_number"))

    def _create_reducer(self) -> ShardReducer[Any, None]:
        if self.parallel_reader.is_local:
            return _LocalReducer(self._is_selected)
        return _WorkerReducer(self._is_selected, self._functions)


class _LocalReducer(ShardReducer[Any, None]):
    def __init__(self, is_selected: ResultPredicate | None) -> None:
        self._is_selected = is_selected

    def __call__(self, results: list[CallOrNotice]) -> Any:
        return list(filter(self._is_selected, results)) if self._is_selected else results

    def get_totals(self) -> None:
        pass


class _WorkerReducer(_LocalReducer):
    """Packs the selected results, and adds the values of the offloaded functions."""

    def __init__(self, is_selected: ResultPredicate | None, functions: list[OffloadedFunction[Any]]) -> None:
        from yarnsniff.analyze.call_transfer import ResultPacker

        super().__init__(is_selected)
        self._functions, self._packer = functions, ResultPacker()

    def __call__(self, results: list[CallOrNotice]) -> tuple[PackedResults, list[dict[int, Any]]]:
        results = super().__call__(results)
        calls = [(index, result) for index, result in enumerate(results) if type(result) is Call]
        calls.sort(key=lambda item: id(item[1].operation))  # calls of one operation run the same code
        all_values = [function.compute_values(calls) for function in self._functions]
        for function in self._functions:
            function.cache.clear()
        return self._packer.pack(results), all_values
