import pytest

from yarnsniff.replay.rpc.frame_buffer import FrameBuffer
from yarnsniff.wire import v9
from yarnsniff.wire.codec import WireError


def build_request(call_id, body):
    return v9.write_request(call_id, bytes(16), "protocol", "method", body)


@pytest.mark.parametrize("chunk_size", [1, 7, 10_000])
def test_feed_any_chunk_size_yields_each_frame_once(chunk_size):
    bodies = [b"first", b"", b"x" * 300]
    stream = b"".join(build_request(call_id, body) for call_id, body in enumerate(bodies))
    buffer = FrameBuffer(v9.Version9().read_client_frame)
    chunks = (stream[offset : offset + chunk_size] for offset in range(0, len(stream), chunk_size))
    assert [event.body for chunk in chunks for event in buffer.feed(chunk)] == bodies


def test_feed_oversized_frame_raises_after_preceding_events():
    buffer = FrameBuffer(v9.Version9().read_client_frame, 1 << 20)
    events = buffer.feed(build_request(0, b"first") + build_request(1, bytes(1 << 20))[:200])
    assert next(events).body == b"first"
    with pytest.raises(WireError, match="limit of 1 MiB"):
        next(events)
