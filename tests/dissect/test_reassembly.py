"""Real captures that are split, duplicated, reordered or lossy decode to the same calls as in Hadoop."""

from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.dissect.traffic import (
    assert_subset,
    dissect,
    dissect_to_comparable,
    load_expected_calls,
    load_segments,
    to_records,
)
from yarnsniff.capture.segment import SYN, reverse_flow
from yarnsniff.dissect import Call, Dissector, Notice
from yarnsniff.wire import dialects
from yarnsniff.wire.v9 import Version9

SHELL = "3.4.2-shell.pcap"
NAMES = st.sampled_from(
    [SHELL, "3.4.2-failures.pcap", "3.4.2-kerberos-integrity.pcap", "2.2.0-jobs.pcap", "3.4.2-mapreduce.pcap"]
)
RANDOMS = st.randoms(use_true_random=True)
BATCH_SIZES = st.sampled_from([1, 7, 10**9])


def split_segments(segments, random, overlap=0):
    parts = []
    for segment in segments:
        size = len(segment.payload)
        offsets = sorted(random.sample(range(1, size), min(random.randrange(4), size - 1))) if size else []
        for start, end in zip([0, *offsets], [*offsets, None], strict=True):
            parts.append(segment.slice_payload(max(start - random.randint(0, overlap), 0), end))
    return parts


def add_duplicates(segments, random):
    copies = [(index + random.randrange(30), segment) for index, segment in enumerate(segments)]
    both = [*enumerate(segments), *random.sample(copies, len(copies) // 3)]
    return [segment for _, segment in sorted(both, key=lambda pair: pair[0])]


def reorder_segments(segments, random, max_distance):
    return [
        pair[1]
        for pair in sorted(enumerate(segments), key=lambda pair: pair[0] + random.random() * max_distance)
    ]


@given(NAMES, RANDOMS, BATCH_SIZES)
@settings(max_examples=25)
def test_stream_split_overlapping_and_duplicate_segments_yield_same_calls(name, random, batch_size):
    modified = add_duplicates(split_segments(load_segments(name), random, overlap=20), random)
    assert dissect_to_comparable(modified, batch_size=batch_size) == load_expected_calls(name)


@given(NAMES, RANDOMS, st.sampled_from([3, 30, 10**6]))
@settings(max_examples=30)
def test_stream_any_segment_order_yields_same_calls(name, random, max_distance):
    modified = reorder_segments(
        add_duplicates(split_segments(load_segments(name), random), random), random, max_distance
    )
    assert dissect_to_comparable(modified) == load_expected_calls(name)


@given(NAMES, RANDOMS)
@settings(max_examples=15)
def test_stream_reordering_within_timeout_yields_same_calls(name, random):
    modified = sorted(
        split_segments(load_segments(name), random), key=lambda segment: segment.time + random.random() * 0.9
    )
    assert dissect_to_comparable(modified, batch_size=1) == load_expected_calls(name)


def test_stream_one_byte_segments_yield_same_calls():
    segments = load_segments(SHELL)
    bytewise = [
        part.slice_payload(offset, offset + 1)
        for part in segments
        for offset in range(len(part.payload) or 1)
    ]
    assert dissect_to_comparable(bytewise) == load_expected_calls(SHELL)


@given(NAMES, RANDOMS, st.sampled_from([1, 5, 60]), BATCH_SIZES)
def test_stream_lost_segments_yield_subset(name, random, loss_count, batch_size):
    segments = split_segments(load_segments(name), random)
    lost_indexes = set(random.sample(range(len(segments)), loss_count))
    kept = [segment for index, segment in enumerate(segments) if index not in lost_indexes]
    assert_subset(dissect(kept, batch_size), load_expected_calls(name))


@pytest.mark.parametrize("name", [SHELL, "3.4.2-kerberos-integrity.pcap"])
def test_stream_gap_loses_only_overlapping_call(name):
    segments, expected = load_segments(name), load_expected_calls(name)
    for lost_index in range(0, len(segments), 5):
        results = dissect(segments[:lost_index] + segments[lost_index + 1 :], batch_size=20)
        assert_subset(results, expected)
        assert not [notice for notice in results if isinstance(notice, Notice) and notice.connection]
        complete_calls = [call for call in results if isinstance(call, Call) and not call.problem]
        assert len(complete_calls) >= len(expected) - 1


@given(NAMES, RANDOMS)
@settings(max_examples=25)
def test_dissector_mid_stream_start_yields_every_later_call(name, random):
    segments = split_segments(load_segments(name), random)
    start = random.randrange(len(segments) - 1)
    results = dissect(segments[start:], batch_size=50)
    assert_subset(results, load_expected_calls(name))
    later = {
        (call.client, call.call_id)
        for call in dissect(segments)
        if isinstance(call, Call) and call.time > segments[start].time + 0.5
    }
    assert later <= {
        (call.client, call.call_id) for call in results if isinstance(call, Call) and call.method
    }


@pytest.mark.parametrize("name", ["3.4.2-kerberos-integrity.pcap", "2.2.0-jobs.pcap"])
def test_detect_dialect_version_9_prefix_is_never_legacy(name):
    for segment in [segment for segment in load_segments(name) if segment.payload][:150]:
        for size in range(5, 40):
            assert dialects.detect_dialect(segment.payload[:size], 0, None)[0] in (None, Version9)


@given(st.integers(0, 3000))
@settings(max_examples=10)
def test_stream_sequence_wraparound_yields_same_calls(before_wrap):
    segments = load_segments(SHELL)
    origins = {segment.flow: segment.sequence for segment in reversed(segments)}
    wrapped = [
        segment._replace(
            sequence=(segment.sequence - origins[segment.flow] - before_wrap) % 2**32,
            ack_number=(segment.ack_number - origins.get(reverse_flow(segment.flow), 0) - before_wrap)
            % 2**32,
        )
        for segment in segments
    ]
    assert dissect_to_comparable(wrapped, batch_size=5) == load_expected_calls(SHELL)


@pytest.mark.parametrize("with_syn", [True, False])
def test_table_reused_ports_start_new_connection(with_syn):
    first = load_segments(SHELL)
    second = [
        segment._replace(
            sequence=(segment.sequence + 2**30) % 2**32,
            ack_number=(segment.ack_number + 2**30) % 2**32,
            time=segment.time + 20,
        )
        for segment in first
        if with_syn or not segment.flags & SYN
    ]
    calls = to_records(dissect(first + second, batch_size=50))
    assert [call["status"] for call in calls].count("SUCCESS") == 2 * 83
    assert len(calls) == 2 * 84


def test_dissector_long_pause_loses_no_call():
    paused = [
        segment._replace(time=segment.time + 1800 * (index > 150))
        for index, segment in enumerate(load_segments(SHELL))
    ]
    assert dissect_to_comparable(paused, batch_size=1) == load_expected_calls(SHELL)


def test_dissector_one_direction_yields_requests_marked_missed():
    requests = [segment for segment in load_segments(SHELL) if segment.flow[-2:] == (8030).to_bytes(2, "big")]
    calls = dissect(requests, batch_size=1)
    assert len(calls) == sum(server.endswith(":8030") for _, server, _ in load_expected_calls(SHELL))
    assert all(call.missed and call.request is not None for call in calls)
    assert_subset(calls, load_expected_calls(SHELL))


def test_dissector_short_snap_length_keeps_methods_and_latencies():
    complete_calls = {
        (call.client, call.call_id): call for call in dissect(load_segments(SHELL)) if isinstance(call, Call)
    }
    truncated = [
        segment._replace(payload=segment.payload[:200], truncated_size=len(segment.payload[200:]))
        for segment in load_segments(SHELL)
    ]
    calls = [call for call in dissect(truncated) if isinstance(call, Call)]
    assert_subset(calls, load_expected_calls(SHELL))
    named_calls = [call for call in calls if call.method]
    # A first call that shares its packet with the context may start beyond the snap length.
    assert len(named_calls) >= 80
    for call in named_calls:
        assert call.latency == pytest.approx(complete_calls[call.client, call.call_id].latency, abs=0.002)


def test_captured_message_payload_spans_locate_frame():
    segments, messages = split_segments(load_segments(SHELL), Random(1), overlap=9), []
    dissect(segments, dissector=Dissector(on_message=messages.append))
    assert sum(message.call is not None for message in messages) == 2 * 84
    for message in messages:
        parts = [
            segments[span.packet_number - 1].payload[span.start : span.end] for span in message.payload_spans
        ]
        assert b"".join(parts) == message.frame
