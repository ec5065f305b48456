"""Packets that are missing from a capture never cause a finding."""

import random

import pytest

from tests.analyze.helpers import diagnose, get_finding_names, read_results
from tests.dissect.traffic import dissect, load_segments
from yarnsniff.dissect import CallFilter

HEALTHY = [
    "3.4.2-shell.pcap",
    "3.4.2-mapreduce.pcap",
    "3.4.2-ipv6.pcap",
    "2.2.0-jobs.pcap",
    "2.10.2-mapreduce.pcapng",
    "3.4.2-kerberos-authentication.pcap",
    "3.4.2-kerberos-integrity.pcap",
    "3.4.2-kerberos-privacy.pcap",
    "releases/2.7.7-shell.pcap",
    "releases/3.5.0-mapreduce.pcap",
]


def diagnose_segments(segments):
    return diagnose(
        dissect(segments, batch_size=50), now=max((segment.time for segment in segments), default=None)
    )


def sample_indexes(segments, count):
    return range(1, len(segments), len(segments) // count)


def is_from_server(segment):
    return 8000 < int.from_bytes(segment.flow[-4:-2], "big") < 9000


@pytest.mark.parametrize("name", HEALTHY)
def test_diagnosis_of_truncated_healthy_capture_finds_nothing(name):
    segments = load_segments(name)
    assert diagnose_segments(segments) == []
    for index in [*range(1, 12), *sample_indexes(segments, 12)]:
        assert diagnose_segments(segments[:index]) == [], f"truncated at {index}"
    for index in sample_indexes(segments, 6):
        assert diagnose_segments(segments[index:]) == [], f"started at {index}"


@pytest.mark.parametrize("name", HEALTHY)
def test_diagnosis_of_healthy_capture_with_packet_loss_finds_nothing(name):
    segments = load_segments(name)
    for keep_server in (True, False):
        assert (
            diagnose_segments([segment for segment in segments if is_from_server(segment) == keep_server])
            == []
        )
    for seed, loss_rate in enumerate((0.01, 0.05, 0.1, 0.3, 0.3, 0.5, 0.8)):
        next_random = random.Random(seed).random
        assert diagnose_segments([segment for segment in segments if next_random() > loss_rate]) == [], (
            loss_rate
        )
    for index in sample_indexes(segments, 4):
        assert diagnose_segments(segments[:index] + segments[index + len(segments) // 3 :]) == [], index


@pytest.mark.parametrize("name", ["3.4.2-lossy.pcap.xz", "3.4.2-midstream.pcap.xz"])
def test_diagnosis_of_lossy_capture_finds_only_staged_failures(name):
    assert get_finding_names(diagnose(read_results(name))) == [
        "application-failed",
        "container-failed",
        "unknown-application",
    ]


def test_starved_request_rule_after_missed_response_restarts_timer():
    results = read_results("incidents/starved-asks.pcap")
    request_call = next(call for call in results if call.method == "allocate" and "gpu" in str(call.request))
    next_call = next(
        call
        for call in results
        if call.connection is request_call.connection and call.time > request_call.time
    )
    results.remove(next_call)
    starved = [finding["applications"][0][-4:] for finding in diagnose(results)]
    assert sorted(starved) == ["0001", "0002", "0003"]


def test_missing_heartbeat_rule_with_incomplete_capture_finds_nothing():
    results = [call for call in read_results("incidents/node-lost.pcap") if call.method == "nodeHeartbeat"]
    assert diagnose(results, is_capture_complete=False) == []
    (finding,) = diagnose(results)
    assert (finding["finding"], finding["nodes"]) == ("node-lost", ["nm2.lab.example:8041"])


@pytest.mark.parametrize(
    "selection",
    [{"method": "allocate"}, {"errors": True}, {"host": ":8031"}, {"slower_than": "5ms"}, {"app": "1"}],
    ids=str,
)
def test_diagnosis_of_healthy_capture_with_filter_finds_nothing(selection):
    assert diagnose(read_results("3.4.2-shell.pcap"), selection=CallFilter(**selection)) == []
