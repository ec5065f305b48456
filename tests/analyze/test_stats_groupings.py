"""`stats --by queue`, `type` and `node`, against the calls that Hadoop's own classes decoded."""

from collections import Counter

from tests.support import CAPTURES, json_lines, run, truth

SPARK_HEALTHY = CAPTURES / "frameworks/spark-healthy.pcap.xz"


def test_stats_by_queue_and_type_uses_calls_that_filter_rejects():
    methods = ("getNewApplication", "allocate")  # one precedes the submission, and neither shows the queue
    arguments = ("--json", "--by", "queue,type", "--method", ",".join(methods), "--jobs", "2")
    (record,) = json_lines(run("stats", SPARK_HEALTHY, *arguments).stdout)
    expected_count = sum(call["method"] in methods for call in truth(SPARK_HEALTHY))
    assert (record["queue"], record["type"], record["calls"]) == ("root.etl", "SPARK", expected_count)


def test_stats_by_node_counts_calls_from_and_to_each_node_manager():
    capture = CAPTURES / "3.4.2-shell.pcap"
    node_ends = {
        "ResourceTrackerPB": "client",
        "ContainerManagementProtocolPB": "server",
        "LocalizationProtocolPB": "server",
    }
    expected = Counter(
        call[end].rpartition(":")[0] if (end := node_ends.get(call["protocol"].rpartition(".")[2])) else None
        for call in truth(capture)
    )
    records = json_lines(run("stats", capture, "--json", "--by", "node").stdout)
    assert len(expected) > 1
    assert {record["node"]: record["calls"] for record in records} == expected
