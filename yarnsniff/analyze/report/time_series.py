"""Call rate and latency over time, for the report's plots."""

from collections import Counter
from typing import Any

from yarnsniff.analyze.stats import CallCounters
from yarnsniff.dissect import Call, CallOrNotice

_MAX_BUCKET_COUNT = 160
_MAX_METHOD_COUNT = 4


class CallTimeSeries:
    """Counts calls in time buckets. `interval` (seconds) doubles whenever the buckets exceed their limit."""

    def __init__(self) -> None:
        self.interval = 1 / 16
        self._buckets: dict[int, CallCounters] = {}
        self._method_counts: dict[int, Counter[str | None]] = {}
        self._failure_counts = Counter[int]()

    def add(self, result: CallOrNotice, is_failure: bool) -> None:
        """Count `result` in its bucket. A notice counts only as a failure."""
        if (index := int(result.time // self.interval)) not in self._buckets:
            while (
                self._buckets and max(index, *self._buckets) - min(index, *self._buckets) >= _MAX_BUCKET_COUNT
            ):
                self._merge_adjacent_buckets()
                index = int(result.time // self.interval)
            self._buckets.setdefault(index, CallCounters())
            self._method_counts.setdefault(index, Counter())
        if isinstance(result, Call):
            self._buckets[index].add(result)
            self._method_counts[index][result.method] += 1
        if is_failure:
            self._failure_counts[index] += 1

    def to_dict(self) -> dict[str, Any]:
        """Return the series as `plots.js` reads it, with separate counts for the most frequent methods."""
        top_methods = [
            method
            for method, _ in sum(self._method_counts.values(), Counter()).most_common(_MAX_METHOD_COUNT)
        ]
        records = [
            {
                "time": index * self.interval,
                "calls": counters.call_count,
                "failed": self._failure_counts[index],
                "method_counts": [self._method_counts[index][method] for method in top_methods],
                **counters.latencies.compute_percentiles(),
            }
            for index, counters in sorted(self._buckets.items())
        ]
        return {
            "interval": self.interval,
            "methods": [method or "?" for method in top_methods],
            "buckets": records,
        }

    def _merge_adjacent_buckets(self) -> None:
        """Double `interval`, and merge adjacent buckets."""
        buckets, method_counts, failure_counts = self._buckets, self._method_counts, self._failure_counts
        self._failure_counts = Counter()
        self.interval, self._buckets, self._method_counts = self.interval * 2, {}, {}
        for index, counters in buckets.items():
            self._buckets.setdefault(index // 2, CallCounters()).merge(counters)
            self._method_counts.setdefault(index // 2, Counter()).update(method_counts[index])
            self._failure_counts[index // 2] += failure_counts[index]
