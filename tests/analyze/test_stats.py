import random
from collections import Counter

import pytest

from tests.analyze.helpers import copy_call, read_calls
from tests.support import CAPTURES, json_lines, run, truth
from yarnsniff.analyze import stats
from yarnsniff.analyze.field_sizes import FieldSizeProfiler

FAILURES = CAPTURES / "3.4.2-failures.pcap"


def run_stats_json(*arguments):
    process = run("stats", "--json", *arguments)
    assert process.returncode == 0, process.stderr
    return json_lines(process.stdout)


def test_stats_counts_match_hadoop_reference():
    calls, rows = truth(FAILURES), run_stats_json(FAILURES)
    for column, statuses in {"errors": ("ERROR", "FATAL"), "unanswered": ("NO_RESPONSE",)}.items():
        expected = Counter(call["method"] for call in calls if call["status"] in statuses)
        assert {row["method"]: row[column] for row in rows if row[column]} == expected
    assert {row["method"]: row["calls"] for row in rows} == Counter(call["method"] for call in calls)
    assert [row["calls"] for row in rows] == sorted((row["calls"] for row in rows), reverse=True)


def test_stats_with_several_groupings_is_independent_of_job_count():
    arguments = (FAILURES, "--by", "client,user", "--by", "app", "--every", "10s")
    rows = run_stats_json(*arguments, "-j1")
    assert rows == run_stats_json(*arguments, "-j3")
    assert all(row["time"] % 10 == 0 for row in rows)
    clients = Counter()
    for row in rows:
        clients[row["client"]] += row["calls"]
    assert clients == Counter(call["client"].rpartition(":")[0] for call in truth(FAILURES))


def test_stats_table_with_filter_has_matching_total():
    header, allocate, total = run("stats", FAILURES, "--method", "allocate").stdout.splitlines()
    assert header.split()[:3] == ["method", "calls", "errors"]
    assert allocate.split()[:4] == ["allocate", "40", "5", "1"]
    assert total.split()[1:] == allocate.split()[1:]


@pytest.mark.parametrize("arguments", [["--by", "rack"], ["--every", "0"], ["--fields", "--by", "user"]])
def test_stats_with_invalid_option_prints_one_line(arguments):
    process = run("stats", FAILURES, *arguments)
    assert (process.returncode, process.stdout, process.stderr.count("\n")) == (2, "", 1)


@pytest.mark.parametrize(("count", "tolerance"), [(100, 0), (50_000, 0.01)])
def test_latency_histogram_after_merge_returns_percentiles(count, tolerance):
    values = [rank / 1000 for rank in range(1, count + 1)]
    random.Random(1).shuffle(values)
    merged = stats.LatencyHistogram()
    for start in range(7):
        shard = stats.LatencyHistogram()
        shard.samples.extend(values[start::7])
        merged.merge(shard)
    expected = {"p50": count * 0.0005, "p95": count * 0.00095, "p99": count * 0.00099, "max": count / 1000}
    assert merged.compute_percentiles() == pytest.approx(expected, rel=tolerance, abs=1e-9)
    assert len(merged.samples) + len(merged.bins) <= stats.MAX_EXACT_LATENCIES


def test_call_statistics_above_group_limit_merges_new_groups(monkeypatch):
    monkeypatch.setattr(stats, "MAX_GROUP_COUNT", 2)
    statistics = stats.CallStatistics(["application"])
    statistics.feed(read_calls("3.4.2-failures.pcap", "submitApplication"))
    assert [row["calls"] for row in statistics.to_records()] == [4, 1, 1]


def test_stats_fields_sum_to_message_sizes():
    byte_counts = Counter()
    for row in run_stats_json(FAILURES, "--fields"):
        if row["field"] and "." not in row["field"]:
            byte_counts[row["method"], row["side"]] += row["bytes"]
    directions = ("request", "response")
    assert byte_counts == {
        (row["method"], direction): row[f"{direction}_bytes"]
        for row in run_stats_json(FAILURES)
        for direction in directions
    }


def test_field_size_profiler_with_large_heartbeat_ranks_largest_field_first():
    large_response = {"system_credentials_for_apps": [{"credentialsForApp": "AAAA" * 100}] * 150}
    profiler = FieldSizeProfiler()
    profiler.feed([copy_call(read_calls("3.4.2-shell.pcap", "nodeHeartbeat")[0], response=large_response)])
    largest = profiler.compute_breakdowns()[0]
    # 300 bytes each, behind a tag and a length of two bytes at both levels.
    assert [largest.direction, *largest.fields[:2]] == [
        "response",
        (("system_credentials_for_apps",), 150 * 306, 150),
        (("system_credentials_for_apps", "credentialsForApp"), 150 * 303, 150),
    ]
    assert "containersStatuses" in run("stats", FAILURES, "--fields").stdout
