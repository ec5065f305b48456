"""The memory that connections of other protocols take while they may still be legacy RPC."""

import tracemalloc

from tests.dissect.traffic import SyntheticConnection
from yarnsniff.capture.segment import Batch
from yarnsniff.dissect import Dissector, limits
from yarnsniff.dissect.backlog import BacklogUsage, ResponseBacklog


def test_dissector_many_possible_legacy_responses_bounds_total_backlog(monkeypatch):
    monkeypatch.setattr(limits, "MAX_BACKLOG_BYTES", 100_000)
    dissector = Dissector()
    tracemalloc.start()
    try:
        for port in range(40000, 40020):
            connection = SyntheticConnection(port)
            for _ in range(10):
                connection.send(False, b"\x05" + b"x" * 9_999)
            dissector.feed(Batch(connection.segments, connection.time, port))
        retained_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert retained_bytes < 1_000_000  # of 2,000,000 sent


def test_response_backlog_deleted_releases_its_size(monkeypatch):
    monkeypatch.setattr(limits, "MAX_BACKLOG_BYTES", 1500)
    usage, segment = BacklogUsage(), SyntheticConnection().send(False, bytes(1000))
    first, second = ResponseBacklog(True, usage), ResponseBacklog(True, usage)
    assert first.add(segment.payload, segment)
    assert not second.add(segment.payload, segment)
    del first, second
    assert usage.size == 0
