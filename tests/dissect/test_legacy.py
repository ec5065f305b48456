"""Real captures from before RPC version 9, intact and modified, compared with Hadoop's own decoding."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.dissect.test_reassembly import (
    BATCH_SIZES,
    RANDOMS,
    add_duplicates,
    reorder_segments,
    split_segments,
)
from tests.dissect.traffic import (
    assert_subset,
    dissect,
    dissect_to_comparable,
    load_expected_calls,
    load_segments,
)
from tests.support import CAPTURES, truth
from yarnsniff.dissect import Call, Dissector

LEGACY_CAPTURES = [f"legacy/{path.name}" for path in sorted((CAPTURES / "legacy").glob("*.pcap"))]
NAMES = st.sampled_from(LEGACY_CAPTURES)
parametrize_captures = pytest.mark.parametrize("name", LEGACY_CAPTURES)


def index_calls(results):
    return {(call.client, call.call_id): call for call in results if isinstance(call, Call) and call.method}


def group_by_connection(name):
    """Return the segments of each connection.

    Connections are decoded independently, so truncating each at every packet covers every truncation of the
    file.
    """
    connections = {}
    for segment in load_segments(name):
        connections.setdefault(frozenset((segment.flow[-4:-2], segment.flow[-2:])), []).append(segment)
    return connections.values()


@parametrize_captures
def test_dissector_legacy_capture_matches_truth(name):
    dissector = Dissector(show_secrets=True)
    assert dissect_to_comparable(load_segments(name), dissector=dissector) == load_expected_calls(name)
    assert all("instead of running the call" in problem for problem in dissector.counters.problems)
    assert dissector.counters.ping_count


@parametrize_captures
def test_call_legacy_error_has_message_and_causes(name):
    calls = index_calls(dissect(load_segments(name)))
    failures = [record for record in truth(CAPTURES / name) if record.get("error")]
    assert failures
    for record in failures:
        call, error = calls[record["client"], record["call_id"]], record["error"]
        while error:
            assert error.get("message", "") in call.error
            assert error.get("trace", "").rstrip() in call.error
            error = error.get("cause")
        assert not call.summary.partition(": ")[2].startswith("RemoteTrace")


@parametrize_captures
def test_dissector_capture_truncated_at_either_end_yields_subset(name):
    for segments in group_by_connection(name):
        complete_calls = index_calls(dissect(segments))
        for cut_index in [index for index, segment in enumerate(segments) if segment.payload or index < 3]:
            assert_subset(dissect(segments[:cut_index]), load_expected_calls(name))
            results = dissect(segments[cut_index:])
            assert_subset(results, load_expected_calls(name))
            later = {key for key, call in complete_calls.items() if call.packet_number > cut_index + 3}
            assert later <= {key for key, call in index_calls(results).items() if not call.missed}


@parametrize_captures
def test_dissector_gap_loses_only_overlapping_calls(name):
    for segments in group_by_connection(name):
        complete_calls = [call for call in index_calls(dissect(segments)).values() if not call.problem]
        for lost_index in [index for index, segment in enumerate(segments) if segment.payload][:12]:
            results = dissect(segments[:lost_index] + segments[lost_index + 1 :])
            assert_subset(results, load_expected_calls(name))
            assert sum(not call.problem for call in index_calls(results).values()) >= len(complete_calls) - 1


@given(NAMES, RANDOMS, st.sampled_from([1, 3, 30, 10**6]))
@settings(max_examples=40)
def test_dissector_split_and_reordered_segments_yield_same_calls(name, random, max_distance):
    modified = reorder_segments(
        add_duplicates(split_segments(load_segments(name), random, overlap=20), random), random, max_distance
    )
    assert dissect_to_comparable(modified) == load_expected_calls(name)


@pytest.mark.parametrize("name", [name for name in LEGACY_CAPTURES if "sasl" in name or "avro" in name])
def test_dissector_one_byte_segments_yield_same_calls(name):
    for segments in group_by_connection(name):
        start = segments[:10]
        bytewise = [
            part.slice_payload(offset, offset + 1)
            for part in start
            for offset in range(len(part.payload) or 1)
        ]
        assert dissect_to_comparable(bytewise) == dissect_to_comparable(start)


@given(NAMES, RANDOMS, st.sampled_from([1, 5, 60]), BATCH_SIZES)
@settings(max_examples=30)
def test_dissector_lost_segments_yield_subset(name, random, loss_count, batch_size):
    segments = split_segments(load_segments(name), random)
    lost_indexes = set(
        random.sample([index for index, segment in enumerate(segments) if segment.payload], loss_count)
    )
    kept = [segment for index, segment in enumerate(segments) if index not in lost_indexes]
    assert_subset(dissect(kept, batch_size), load_expected_calls(name))


@given(NAMES, RANDOMS)
@settings(max_examples=30)
def test_dissector_corrupt_bytes_never_raise(name, random):
    def corrupt_segment(segment):
        payload = bytearray(segment.payload)
        if payload and random.random() < 0.3:
            offset = random.randrange(min(len(payload), random.choice([24, 200, 10**6])))
            payload[offset] = random.choice([0, 1, 0x7F, 0x80, 0xFF, random.randrange(256)])
        return segment._replace(payload=bytes(payload))

    segments = list(map(corrupt_segment, load_segments(name)))
    for call in dissect(segments, dissector=Dissector(on_message=lambda message: None)):
        if isinstance(call, Call):
            assert call.to_dict()["status"] == call.status
            assert isinstance(call.summary, str)


def test_dissector_mixed_dialects_match_truth():
    names = [*LEGACY_CAPTURES, "3.4.2-shell.pcap"]
    mixed = [
        segment._replace(time=segment.time - load_segments(name)[0].time + 1)
        for name in names
        for segment in load_segments(name)
    ]
    expected = {key: call for name in names for key, call in load_expected_calls(name).items()}
    assert dissect_to_comparable(sorted(mixed, key=lambda segment: segment.time), batch_size=100) == expected
