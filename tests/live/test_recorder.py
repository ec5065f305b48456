import errno
import os
import stat
import subprocess
from collections import Counter

import pytest

import yarnsniff
from tests.capture.encapsulations import encapsulate_packets
from tests.capture.packets import build_ip, build_tcp, read_ipv4_packets
from tests.support import CAPTURES, comparable, json_lines, run, truth
from yarnsniff.capture import CaptureCounters, CaptureFiles
from yarnsniff.capture.decoder import PacketDecoder
from yarnsniff.capture.source import IDLE_BLOCK, group_frames_into_blocks
from yarnsniff.dissect.dissector import Dissector
from yarnsniff.errors import YarnsniffError
from yarnsniff.live.recorder import FlightRecorder, RecorderSettings

JOB = CAPTURES / "3.4.2-shell.pcap"
TRUTH = truth(JOB)
PACKETS = read_ipv4_packets(JOB)
FINISH = next(time for time, data in PACKETS if b"finishApplicationMaster" in data) / 1e6


def record_packets(directory, packets=PACKETS, triggers=(FINISH,), link_type=101, close=True, **settings):
    """Feed `packets` to a recorder in small batches, and trigger it at the times in `triggers`."""
    messages, problems, triggers = [], Counter(), list(triggers)
    recorder = FlightRecorder(directory, RecorderSettings(**settings), messages.append, problems).__enter__()
    dissector = Dissector(on_message=recorder.on_message)
    frames = [(time / 1e6, link_type, data, len(data)) for time, data in packets]
    blocks = (
        run
        for index in range(0, len(frames), 5)
        for run in (*group_frames_into_blocks(frames[index : index + 5]), IDLE_BLOCK)
    )
    for batch in PacketDecoder(CaptureCounters(), keep_packets=True).iter_batches(blocks):
        recorder.feed(batch, dissector.feed(batch))
        if triggers and batch.current_time >= triggers[0]:
            recorder.trigger("error", "a test", triggers.pop(0))
    if close:
        recorder.__exit__()
    return problems, messages


def list_incidents(directory):
    return sorted(directory.glob("incident-*"))


def read_calls(path):
    return comparable(call.to_dict() for call in yarnsniff.read(path, show_secrets=True))


def stretch_timestamps(factor):
    """Return the job's packets with all intervals multiplied by `factor`, and the AM's finish time."""
    start = PACKETS[0][0]
    packets = [(start + (time - start) * factor, data) for time, data in PACKETS]
    return packets, start / 1e6 + (FINISH - start / 1e6) * factor


def test_recorder_saves_only_rpc_in_private_files(tmp_path):
    web = [
        (time, bytes(build_ip() / build_tcp(b"GET /private", seq=12 * index)))
        for index, (time, _) in enumerate(PACKETS[::9])
    ]
    record_packets(tmp_path / "new", sorted(PACKETS + web, key=lambda packet: packet[0]))
    (incident,) = list_incidents(tmp_path / "new")
    assert read_calls(incident) == read_calls(tmp_path / "new" / "ring") == comparable(TRUTH)
    for path in [tmp_path / "new", *(tmp_path / "new").rglob("*")]:
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)
        assert path.is_dir() or b"GET /private" not in path.read_bytes()


def test_recorder_saves_fragmented_segments(tmp_path):
    link_type, frames = encapsulate_packets("vxlan in fragments", PACKETS)
    record_packets(tmp_path, frames, link_type=link_type)
    assert read_calls(*list_incidents(tmp_path)) == comparable(TRUTH)


def test_recorder_saves_refused_connection(tmp_path):
    time = PACKETS[0][0]
    refusal = build_ip(src="10.0.0.2", dst="10.0.0.1") / build_tcp(
        b"", sport=8030, dport=40000, seq=0, ack=8, flags="RA"
    )
    record_packets(
        tmp_path, [(time, bytes(build_ip() / build_tcp(b"", flags="S"))), (time, bytes(refusal)), *PACKETS]
    )
    notices = [
        result for result in yarnsniff.read(*list_incidents(tmp_path)).results() if hasattr(result, "kind")
    ]
    assert ("10.0.0.2:8030", "connection refused") in [(notice.server, notice.kind) for notice in notices]


def test_recorder_saves_window_and_am_handshake(tmp_path):
    packets, finish = stretch_timestamps(10)
    record_packets(tmp_path, packets, [finish], before=6, after=1, ring_size=30_000)
    calls = list(yarnsniff.read(*list_incidents(tmp_path)))
    (register,) = (call for call in calls if call.method == "registerApplicationMaster")
    assert register.time < finish - 20
    assert all(finish - 12 < call.time < finish + 10 for call in calls if call is not register)
    last = next(call for call in calls if call.method == "finishApplicationMaster")
    assert register.attempt and last.attempt == register.attempt
    assert "registerApplicationMaster" not in [call.method for call in yarnsniff.read(tmp_path / "ring")]


def test_saved_capture_extracts_from_register_call(tmp_path):
    packets, finish = stretch_timestamps(10)
    record_packets(tmp_path, packets, [finish], before=6, after=1, ring_size=30_000)
    result = run("extract", *list_incidents(tmp_path), "-o", tmp_path / "session.jsonl")
    assert result.returncode == 0, result.stderr
    methods = [
        line["method"] for line in json_lines((tmp_path / "session.jsonl").read_text()) if "method" in line
    ]
    assert (methods[0], methods[-1]) == ("registerApplicationMaster", "finishApplicationMaster")


def test_ring_size_limit_holds_across_restarts(tmp_path):
    for _ in range(2):
        record_packets(tmp_path, triggers=[], ring_size=30_000)
        assert 20_000 < sum(path.stat().st_size for path in (tmp_path / "ring").iterdir()) <= 30_000
    assert not list_incidents(tmp_path)


def test_recorder_merges_only_overlapping_triggers(tmp_path):
    packets, finish = stretch_timestamps(10)
    record_packets(tmp_path / "close", packets, [finish - 30, finish], after=60)
    record_packets(tmp_path / "distant", packets, [finish - 30, finish], after=1)
    assert [len(list_incidents(tmp_path / name)) for name in ("close", "distant")] == [1, 2]


def test_saved_capture_is_valid_without_close(tmp_path):
    record_packets(tmp_path, close=False)
    source = CaptureFiles(list_incidents(tmp_path))
    assert list(source) and not source.counters.problems
    assert read_calls(*list_incidents(tmp_path)) == comparable(TRUTH)


def test_recorder_full_disk_keeps_saved_captures(tmp_path, monkeypatch):
    record_packets(tmp_path)
    (first,) = list_incidents(tmp_path)
    before, free_bytes, pwrite = first.read_bytes(), [70_000], os.pwrite

    def write_until_full(file, data, offset):
        if not free_bytes[0]:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        written = pwrite(file, data[: free_bytes[0]], offset)
        free_bytes[0] -= written
        return written

    monkeypatch.setattr(os, "pwrite", write_until_full)
    problems, messages = record_packets(tmp_path, triggers=[time / 1e6 for time, _ in PACKETS[50::50]])
    assert first.read_bytes() == before
    assert len(list_incidents(tmp_path)) == 2
    assert any("No space left" in line for line in messages) and problems
    source = CaptureFiles([*list_incidents(tmp_path), tmp_path / "ring"])
    assert list(source) and not [problem for problem in source.counters.problems if "cut" in problem]


def test_recorder_size_limit_deletes_no_capture(tmp_path):
    record_packets(tmp_path)
    (first,) = list_incidents(tmp_path)
    _, messages = record_packets(tmp_path, saved_size=first.stat().st_size + 1000)
    assert list_incidents(tmp_path) == [first]
    assert "size limit" in messages[0]


def test_recorder_locked_directory_is_refused(tmp_path):
    with (
        FlightRecorder(tmp_path, RecorderSettings(), print, Counter()),
        pytest.raises(YarnsniffError, match="another yarnsniff"),
    ):
        record_packets(tmp_path)


@pytest.mark.needs("tshark", "tcpdump")
@pytest.mark.parametrize("reader", ["tshark", "tcpdump"])
def test_saved_capture_opens_in_other_tools(tmp_path, reader):
    link_type, frames = encapsulate_packets("cooked", PACKETS)
    record_packets(tmp_path, frames, link_type=link_type)
    with open(*list_incidents(tmp_path), "rb") as file:
        lines = subprocess.check_output([reader, "-n", "-r", "-"], stdin=file).splitlines()
    assert (
        len(lines) == max(batch.last_packet_number for batch in CaptureFiles(list_incidents(tmp_path))) > 300
    )
