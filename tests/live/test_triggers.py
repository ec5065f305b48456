"""The recorder's default triggers, on real captures."""

from collections import Counter

import pytest

from tests.capture.packets import read_ipv4_packets
from tests.support import CAPTURES
from yarnsniff.capture import CaptureCounters
from yarnsniff.capture.decoder import PacketDecoder
from yarnsniff.capture.source import IDLE_BLOCK, group_frames_into_blocks
from yarnsniff.dissect import CallFilter, Dissector
from yarnsniff.live.monitor import LiveMonitor
from yarnsniff.live.recorder import FlightRecorder, RecorderSettings
from yarnsniff.live.triggers import RecorderObserver


class PacketSource(list):
    drop_count = 0


def load_frames(name, start=0.0):
    """Return the frames of a capture of raw IP packets, shifted so that the first is at `start`."""
    packets = read_ipv4_packets(CAPTURES / name)
    return [(1e9 + start + (time - packets[0][0]) / 1e6, 101, data, len(data)) for time, data in packets]


def record_frames(directory, frames, **settings):
    """Return the reasons of the saved captures, and the recorder's counters."""
    messages, problems = [], Counter()
    blocks = (
        block
        for index in range(0, len(frames), 5)
        for block in (*group_frames_into_blocks(frames[index : index + 5]), IDLE_BLOCK)
    )
    source = PacketSource(PacketDecoder(CaptureCounters(), keep_packets=True).iter_batches(blocks))
    with FlightRecorder(directory, RecorderSettings(**settings), messages.append, problems) as recorder:
        observer = RecorderObserver(recorder, ("error", "slow"), 10.0)
        for update in LiveMonitor(
            source, Dissector(on_message=recorder.on_message), CallFilter(), 10.0, None, print
        ).iter_updates():
            observer(update)
    return [message.partition(": ")[2] for message in messages if message.startswith("saving")], problems


@pytest.mark.parametrize(
    "name",
    [
        "3.4.2-shell.pcap",
        "3.4.2-kerberos-integrity.pcap",
        "2.2.0-jobs.pcap",
        "releases/2.7.7-shell.pcap",
        "releases/3.5.0-mapreduce.pcap",
    ],
)
def test_recording_healthy_job_saves_no_file(tmp_path, name):
    assert record_frames(tmp_path, load_frames(name)) == ([], {})
    assert not list(tmp_path.glob("incident-*"))


def test_recording_repeated_error_leaves_room_for_new_incident(tmp_path):
    frames = [
        frame for index in range(20) for frame in load_frames("incidents/unknown-method.pcap", index * 1000)
    ]
    frames += load_frames("incidents/wrong-auth.pcap", 30_000)
    record_frames(tmp_path / "one", load_frames("incidents/unknown-method.pcap"))
    file_size = sum(path.stat().st_size for path in tmp_path.glob("one/incident-*"))
    reasons, problems = record_frames(tmp_path / "all", frames, saved_size=10 * file_size)
    assert "AccessControlException" in reasons[-1]
    assert ["repeat a saved cause" in cause for cause in problems] == [True]


def test_recording_ring_smaller_than_span_is_counted(tmp_path):
    frames = load_frames("3.4.2-shell.pcap") + load_frames("incidents/wrong-auth.pcap", 100)
    _, problems = record_frames(tmp_path, frames, ring_size=20_000)
    assert ["--ring-size" in cause for cause in problems] == [True]
