"""The same traffic gives the same calls and findings in one file, a tree, a concatenation or an archive."""

import bz2
import gc
import gzip
import io
import lzma
import os
import shutil
import tarfile
import tempfile
from compression import zstd
from itertools import batched

import pytest
from click.testing import CliRunner

import yarnsniff
from tests.capture.packets import (
    START_MICROSECONDS,
    build_ip,
    build_tcp,
    encode_interface_block,
    encode_packet_block,
    encode_pcap,
    encode_section_header,
    read_ipv4_packets,
    read_segments,
)
from tests.support import CAPTURES, comparable, json_lines, run, truth
from yarnsniff import replay
from yarnsniff.capture import CaptureFiles, containers, survey
from yarnsniff.capture.containers import CORRUPT_ARCHIVE
from yarnsniff.capture.formats import UNMERGED_PROBLEM
from yarnsniff.capture.inputs import SKIPPED_FILE_PROBLEM, UNREADABLE_ENTRY_PROBLEM
from yarnsniff.cli import diagnose

SHELL = CAPTURES / "3.4.2-shell.pcap"
PACKETS = read_ipv4_packets(SHELL)
CALL_COUNT = len(truth(SHELL))
INCIDENTS = sorted(CAPTURES.glob("incidents/*.pcap"))
ROTATION_NAMES = {
    "tcpdump -C": lambda index: f"rpc.pcap{index or ''}",
    "tcpdump -W": lambda index: f"rpc.pcap{(index + 3) % 100:02}",
    "tcpdump -G": lambda index: f"rpc-2027-01-04T10:{index:02}:00.pcap",
    "dumpcap": lambda index: f"rpc_{index:05}_202701041000{index:02}.pcapng",
    "recorder": lambda index: f"{index:012}.pcapng",
    "other": lambda index: f"part{index}.pcap",
}


def shift_times(packets, seconds):
    return [(time + round(seconds * 1e6), data) for time, data in packets]


def encode_pcapng(packets):
    return (
        encode_section_header()
        + encode_interface_block(101)
        + b"".join(encode_packet_block(0, *packet) for packet in packets)
    )


def write_capture(path, packets):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode_pcap(packets))
    return path


def write_rotated_set(directory, packets, file_count, get_name=ROTATION_NAMES["tcpdump -G"]):
    for index, part in enumerate(batched(packets, -(-len(packets) // file_count), strict=False)):
        write_capture(directory / get_name(index), part)


def read_calls(*inputs):
    return [(call.client, call.method, call.status, round(call.time, 5)) for call in yarnsniff.read(*inputs)]


def get_offsets(*inputs):
    """Return the reported offset of each file, by its path relative to the first input."""
    return {
        os.path.relpath(name, inputs[0]): offset.seconds
        for offset in yarnsniff.read(*inputs).clock_offsets
        for name in offset.files
    }


def get_findings(path):
    result = CliRunner().invoke(diagnose.command, ["--json", str(path)], catch_exceptions=False)
    return [
        (finding["finding"], finding["severity"], finding["count"], finding["nodes"], finding["applications"])
        for finding in json_lines(result.stdout)
    ]


EXPECTED_CALLS = read_calls(SHELL)


@pytest.mark.parametrize("capture", INCIDENTS, ids=lambda path: path.stem)
def test_diagnose_directory_rotated_set_or_two_hosts_gives_findings_of_file(capture, tmp_path):
    packets, expected = read_ipv4_packets(capture), get_findings(capture)
    write_capture(tmp_path / "alone/rm.pcap", packets)
    write_rotated_set(tmp_path / "rotated", packets, 5)
    write_capture(tmp_path / "hosts/a/rm.pcap", packets)
    write_rotated_set(tmp_path / "hosts/b", shift_times(packets, -20), 3)
    for layout in ("alone", "rotated", "hosts"):
        assert get_findings(tmp_path / layout) == expected, layout


@pytest.mark.parametrize("scheme", ROTATION_NAMES)
def test_diagnose_rotated_set_with_silent_node_gives_two_critical_findings(scheme, tmp_path):
    write_rotated_set(
        tmp_path, read_ipv4_packets(CAPTURES / "regressions/silent-node.pcap"), 12, ROTATION_NAMES[scheme]
    )
    assert [finding[1] for finding in get_findings(tmp_path)] == ["critical", "critical"]


def test_diagnose_host_capture_ends_early_reports_no_lost_node(tmp_path):
    capture = CAPTURES / "regressions/silent-node.pcap"
    (lost_node, *_) = (finding[3][0] for finding in get_findings(capture) if finding[0] == "node-lost")
    host = lost_node.partition(":")[0]
    ports = {
        int(call.client.rpartition(":")[2]).to_bytes(2)
        for call in yarnsniff.read(capture, method="nodeHeartbeat")
        if host in str(call.request["node_status"]["node_id"])
    }
    heartbeats = [
        packet for packet in read_ipv4_packets(capture) if {packet[1][20:22], packet[1][22:24]} & ports
    ]
    write_capture(tmp_path / "node/x.pcap", heartbeats)
    write_capture(tmp_path / "other/x.pcap", [p for p in read_ipv4_packets(capture) if p not in heartbeats])
    assert all(lost_node not in finding[3] for finding in get_findings(tmp_path) if finding[0] == "node-lost")


def test_directory_tree_with_link_loops_and_other_files_gives_all_calls(tmp_path):
    root = tmp_path / "root"
    write_capture(root / "rm.pcap", PACKETS[:200])
    write_capture(root / "rack/nm1/x.pcap", PACKETS[200:300])
    write_capture(tmp_path / "linked/x.pcap", PACKETS[300:])
    write_capture(tmp_path / "unrelated.pcap", read_ipv4_packets(CAPTURES / "incidents/wrong-auth.pcap"))
    for name, target in {"nm2": "../../linked", "loop": "..", "up": "../..", "self": "self"}.items():
        (root / "rack" / name).symlink_to(target)
    (root / "rack/notes.txt").write_text("Taken on Monday.\n")
    os.mkfifo(root / "rack/fifo")
    assert read_calls(root) == EXPECTED_CALLS
    assert read_segments(root)[1].problems == {SKIPPED_FILE_PROBLEM: 2, UNREADABLE_ENTRY_PROBLEM: 1}


@pytest.mark.parametrize("seconds", [0.003, -0.25, 2, 20, -20, 7200.5, -86400])
def test_clock_offset_shifted_copy_is_corrected_and_reported(seconds, tmp_path):
    write_capture(tmp_path / "a.pcap", PACKETS)
    write_capture(tmp_path / "b.pcap", shift_times(PACKETS, seconds))
    assert get_offsets(tmp_path) == {"b.pcap": seconds}
    assert read_calls(tmp_path) == EXPECTED_CALLS
    assert get_findings(tmp_path) == []


def test_clock_offset_any_job_count_gives_reference_calls(tmp_path):
    write_capture(tmp_path / "a.pcap", PACKETS)
    write_capture(tmp_path / "b.pcap", shift_times(PACKETS, 20))
    serial, parallel = (run("read", "--json", "--show-secrets", "--jobs", jobs, tmp_path) for jobs in "13")
    assert comparable(json_lines(serial.stdout)) == comparable(truth(SHELL))
    assert (parallel.stdout, parallel.stderr) == (serial.stdout, serial.stderr)
    assert f"{tmp_path}/b.pcap was 20.0000 s ahead of {tmp_path}/a.pcap" in serial.stderr


def test_extract_shifted_copy_equals_session_of_one_capture(tmp_path):
    write_capture(tmp_path / "a.pcap", PACKETS)
    write_capture(tmp_path / "b.pcap", shift_times(PACKETS, 2))
    expected, actual = (replay.extract(yarnsniff.read(path)) for path in (SHELL, tmp_path))
    assert replay.dumps(actual) == replay.dumps(expected)


def test_clock_offset_chain_of_partial_overlaps_is_corrected(tmp_path):
    tenth = len(PACKETS) // 10
    write_capture(tmp_path / "nm1.pcap", PACKETS[: 6 * tenth])
    write_capture(tmp_path / "nm2.pcap", shift_times(PACKETS[5 * tenth : 8 * tenth], 3600))
    write_capture(tmp_path / "nm3.pcap", shift_times(PACKETS[7 * tenth :], -5))
    assert get_offsets(tmp_path) == {"nm2.pcap": 3600, "nm3.pcap": -5}
    assert read_calls(tmp_path) == EXPECTED_CALLS


@pytest.mark.parametrize("scheme", ROTATION_NAMES)
def test_clock_offset_rotated_set_overlapping_in_part_shares_one_offset(scheme, tmp_path):
    third = len(PACKETS) // 3
    write_rotated_set(tmp_path / "rm", PACKETS[: 2 * third], 4, ROTATION_NAMES[scheme])
    write_rotated_set(tmp_path / "nm", shift_times(PACKETS[2 * third - 40 :], 90), 6, ROTATION_NAMES[scheme])
    (offset,) = CaptureFiles([tmp_path]).counters.clock_offsets
    assert (len(offset.files), offset.seconds) == (6, 90)
    assert read_calls(tmp_path) == EXPECTED_CALLS


def test_clock_offset_network_latency_is_cancelled(tmp_path):
    write_capture(tmp_path / "a.pcap", PACKETS)
    delayed = [(time + (4000 if data[20:22] > data[22:24] else -4000), data) for time, data in PACKETS]
    write_capture(tmp_path / "b.pcap", shift_times(delayed, 10))
    assert get_offsets(tmp_path) == {"b.pcap": 10}


def test_clock_offset_small_capture_inside_sparsely_sampled_one_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "MAX_SAMPLE_COUNT", 64)
    write_capture(tmp_path / "a.pcap", PACKETS)
    write_capture(tmp_path / "b.pcap", shift_times(PACKETS[250:280], 60))
    assert get_offsets(tmp_path) == {"b.pcap": 60}


@pytest.mark.parametrize("names", [("rpc-1.pcap", "rpc-2.pcap"), ("first.pcap", "second.pcap")])
@pytest.mark.parametrize("segment_count", [1, 5, 20])
def test_clock_offset_retransmissions_after_rotation_give_no_offset(names, segment_count, tmp_path):
    burst = [
        (START_MICROSECONDS + index, bytes(build_ip() / build_tcp(seq=5 * index)))
        for index in range(segment_count)
    ]
    write_capture(tmp_path / names[0], burst)
    write_capture(tmp_path / names[1], shift_times(burst, 0.2))
    assert get_offsets(tmp_path) == {}


def test_clock_offset_lossy_capture_rotated_gives_no_offset(tmp_path):
    with lzma.open(CAPTURES / "3.4.2-lossy.pcap.xz") as stream:
        (tmp_path / "lossy").write_bytes(stream.read())
    write_rotated_set(tmp_path / "set", read_ipv4_packets(tmp_path / "lossy"), 150, ROTATION_NAMES["other"])
    assert get_offsets(tmp_path / "set") == {}


@pytest.mark.parametrize(("tcp_timestamp", "expected"), [(1000, {"b/x.pcap": 7}), (1200, {})])
def test_clock_offset_one_shared_segment_counts_unless_retransmitted(tcp_timestamp, expected, tmp_path):
    for host, seconds, value in (("a", 0, 1000), ("b", 7, tcp_timestamp)):
        packet = bytes(
            build_ip() / build_tcp(options=[("NOP", None), ("NOP", None), ("Timestamp", (value, 5))])
        )
        write_capture(tmp_path / host / "x.pcap", shift_times([(START_MICROSECONDS, packet)], seconds))
    assert get_offsets(tmp_path) == expected


def test_single_capture_is_not_surveyed(monkeypatch):
    monkeypatch.delattr(survey.Survey, "_scan_file")
    assert len(read_calls(SHELL)) == CALL_COUNT


CONCATENATIONS = {
    "consecutive": (PACKETS[:300], PACKETS[300:]),
    "reversed": (PACKETS[300:], PACKETS[:300]),
    "interleaved": (PACKETS[::2], PACKETS[1::2]),
    "overlapping": (PACKETS[:400], PACKETS[200:]),
    "shifted": (PACKETS, shift_times(PACKETS, 3600)),
}


@pytest.mark.parametrize("layout", CONCATENATIONS)
@pytest.mark.parametrize(
    "encoders", [(encode_pcap, encode_pcap), (encode_pcapng, encode_pcapng), (encode_pcap, encode_pcapng)]
)
def test_concatenation_plain_or_compressed_gives_all_calls(layout, encoders, tmp_path):
    parts = [encode(packets) for encode, packets in zip(encoders, CONCATENATIONS[layout], strict=True)]
    for data in (b"".join(parts), gzip.compress(b"".join(parts), 1), b"".join(map(gzip.compress, parts))):
        (tmp_path / "all").write_bytes(data)
        assert read_calls(tmp_path / "all") == read_calls(io.BytesIO(data)) == EXPECTED_CALLS


@pytest.mark.parametrize("encode", [encode_pcap, encode_pcapng])
def test_concatenation_first_capture_truncated_gives_all_calls(encode, tmp_path):
    (tmp_path / "all").write_bytes(encode(PACKETS[:301])[:-9] + encode(PACKETS[300:]))
    assert read_calls(tmp_path / "all") == EXPECTED_CALLS


@pytest.mark.parametrize("encode", [encode_pcap, encode_pcapng])
@pytest.mark.parametrize("compress", [bytes, gzip.compress, bz2.compress, lzma.compress, zstd.compress])
def test_concatenation_past_search_limits_is_split(encode, compress, tmp_path, monkeypatch):
    monkeypatch.setattr(containers, "_MAX_DECOMPRESSED_SEARCH_BYTES", 0)
    monkeypatch.setattr(containers, "_MAX_MIXED_FORMAT_SEARCH_BYTES", 0)
    (tmp_path / "all").write_bytes(compress(encode(PACKETS * 2)) + compress(encode(shift_times(PACKETS, 20))))
    assert [offset.seconds for offset in CaptureFiles([tmp_path / "all"]).counters.clock_offsets] == [20]


def test_concatenation_header_inside_payload_is_not_split(tmp_path):
    packets = [
        (START_MICROSECONDS + index, bytes(build_ip() / build_tcp(encode_pcap(PACKETS[:2]))))
        for index in range(3)
    ]
    segments, account = read_segments(write_capture(tmp_path / "transfer.pcap", packets))
    assert (len(segments), account.packet_count, account.problems) == (3, 3, {})


@pytest.mark.parametrize(("layout", "problems"), [("consecutive", {}), ("reversed", {UNMERGED_PROBLEM: 1})])
def test_concatenation_in_unseekable_stream_gives_all_packets(layout, problems):
    first, second = CONCATENATIONS[layout]
    with lzma.open(io.BytesIO(lzma.compress(encode_pcapng(first) + encode_pcap(second), preset=0))) as stream:
        account = read_segments(stream)[1]
    assert (account.packet_count, account.problems) == (len(PACKETS), problems)


@pytest.mark.parametrize("archive_format", ["tar", "gztar", "xztar", "zip"])
def test_archive_of_two_hosts_gives_all_calls_and_leaves_no_file(archive_format, tmp_path, monkeypatch):
    write_capture(tmp_path / "tree/a/x.pcap", PACKETS[:400])
    write_capture(tmp_path / "tree/b/x.pcap", shift_times(PACKETS[300:], 20))
    (tmp_path / "tree/README").write_text("Two hosts.\n")
    archive = shutil.make_archive(tmp_path / "bundle", archive_format, tmp_path / "tree")
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    assert read_calls(archive) == EXPECTED_CALLS
    assert read_segments(archive)[1].problems == {SKIPPED_FILE_PROBLEM: 1}
    gc.collect()
    assert list((tmp_path / "scratch").iterdir()) == []


def test_archive_truncated_gives_earlier_members_and_is_reported(tmp_path):
    with tarfile.open(tmp_path / "bundle.tar", "w") as archive:
        archive.add(SHELL, "../a.pcap")
        archive.add(CAPTURES / "3.4.2-failures.pcap", "b.pcap")
    os.truncate(tmp_path / "bundle.tar", SHELL.stat().st_size + 5000)
    account = read_segments(tmp_path / "bundle.tar")[1]
    assert account.packet_count >= len(PACKETS)
    assert account.problems[CORRUPT_ARCHIVE] == 1


def test_archive_without_captures_is_named_in_error(tmp_path):
    (tmp_path / "tree").mkdir()
    (tmp_path / "tree/README").write_text("No captures.\n")
    with pytest.raises(yarnsniff.YarnsniffError, match="zip archive with no readable capture"):
        read_segments(shutil.make_archive(tmp_path / "bundle", "zip", tmp_path / "tree"))


@pytest.mark.parametrize("step", [2, -2, 30, -30, 3600, -3600])
@pytest.mark.parametrize("fraction", [0.1, 0.4, 0.7])
def test_read_clock_step_inside_file_lists_each_call_once(tmp_path, step, fraction):
    capture = CAPTURES / "3.4.2-failures.pcap"
    packets = read_ipv4_packets(capture)
    index = int(len(packets) * fraction)
    write_capture(tmp_path / "a/rm.pcap", packets)
    write_capture(tmp_path / "b/rm.pcap", packets[:index] + shift_times(packets[index:], step))
    records = [call.to_dict() for call in yarnsniff.read(tmp_path, show_secrets=True)]
    assert len(records) == len(truth(capture))
    assert comparable(records) == comparable(truth(capture))


def test_read_clock_drift_inside_file_is_independent_of_job_count(tmp_path):
    start_time = PACKETS[0][0]
    write_capture(tmp_path / "a/rm.pcap", PACKETS)
    write_capture(tmp_path / "b/rm.pcap", [(2 * time - start_time, data) for time, data in PACKETS])
    serial, parallel = (run("read", "--jobs", jobs, tmp_path).stdout for jobs in (1, 3))
    assert (serial.count("\n"), parallel) == (CALL_COUNT, serial)
