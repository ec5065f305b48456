import pytest

from yarnsniff.analyze.percentiles import compute_percentile


@pytest.mark.parametrize(("percent", "expected"), [(5, 15), (30, 20), (40, 20), (50, 35), (100, 50)])
def test_compute_percentile_of_samples_returns_nearest_rank(percent, expected):
    assert compute_percentile([15, 20, 35, 40, 50], percent) == expected


def test_compute_percentile_with_counts_weights_each_value():
    assert [compute_percentile([1, 2, 3], percent, [90, 9, 1]) for percent in (90, 91, 99, 100)] == [
        1,
        2,
        2,
        3,
    ]
