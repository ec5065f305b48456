"""Percentiles by the nearest-rank method, so that each result is one of the input values."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

PERCENTILES = {"p50": 50, "p95": 95, "p99": 99, "max": 100}  # by column name


def compute_percentile(
    sorted_values: Sequence[float], percent: float, counts: Sequence[int] | None = None
) -> float:
    """Return the smallest of `sorted_values` that at least `percent` percent of the samples do not exceed.

    `sorted_values` must not be empty. For a histogram, `counts` has the number of samples of each value.
    """
    ranks = range(1, len(sorted_values) + 1) if counts is None else list(accumulate(counts))
    return sorted_values[bisect_left(ranks, ranks[-1] * percent / 100)]
