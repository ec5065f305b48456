"""Tests of the splits of a capture directory, read without a Spark session."""

import shutil

import pytest

import yarnsniff
from tests.export.helpers import assert_rows_equal, build_busy_files, write_files
from tests.support import json_lines, run
from yarnsniff.export.splits import SplitReadError, choose_split_count

pytestmark = pytest.mark.needs("module:pyspark")

GIB = 1 << 30


@pytest.fixture
def directory(tmp_path):
    return write_files(tmp_path / "rm1", build_busy_files())


def create_reader(directory, **options):
    return yarnsniff.export.spark.CaptureReader({"path": str(directory), "tasks": "3"} | options)


def read_rows(reader, partition):
    return [
        row
        for batch in reader.read(partition)
        for row in batch.set_column(0, "time", batch["time"].cast("int64")).to_pylist()
    ]


@pytest.mark.parametrize("task_count", [1, 2, 5, 16])
def test_splits_for_any_task_count_equal_read_json(directory, task_count):
    reader = create_reader(directory, tasks=str(task_count))
    split_rows = [read_rows(reader, partition) for partition in reader.partitions()]
    assert len(split_rows) == task_count
    assert sum(map(bool, split_rows)) >= min(task_count, 3)
    rows = [row for rows in split_rows for row in rows]
    assert_rows_equal(rows, json_lines(run("read", "--json", directory).stdout))
    assert rows[-1]["error"] == "no queue named <masked>"
    assert {row["user"] for row in rows if row["method"] == "allocate"} == {"alice"}


def test_splits_with_text_file_log_it_once(directory, caplog):
    (directory / "tcpdump.log").write_text("listening on eth0\n")
    reader = create_reader(directory)
    assert [bool(read_rows(reader, partition)) for partition in reader.partitions()] == [True] * 3
    (message,) = caplog.messages
    assert "tcpdump.log: not a capture file" in message


@pytest.mark.parametrize("name", ["rpc.pcap0", "rpc.pcap1.gz"])
@pytest.mark.parametrize(
    "change_file",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(path.read_bytes()[:100_000]),
        lambda path: shutil.copy(path.with_name("rpc.pcap2"), path),
    ],
    ids=["deleted", "truncated", "overwritten"],
)
def test_split_with_file_changed_after_planning_raises_error(directory, name, change_file):
    reader = create_reader(directory)
    last_partition = reader.partitions()[-1]
    change_file(directory / name)
    with pytest.raises(SplitReadError, match=name):
        next(reader.read(last_partition))


def test_partitions_with_archive_are_one_split(directory, tmp_path):
    shutil.make_archive(directory / "older", "zip", write_files(tmp_path / "older", {"a": b"a"}))
    assert len(create_reader(directory).partitions()) == 1


def test_partitions_of_problems_table_are_one_split(directory):
    assert len(create_reader(directory, table="problems").partitions()) == 1


@pytest.mark.parametrize(
    ("directory_size", "total_size", "core_count", "expected"),
    [
        (GIB, GIB, 2, 2),
        (GIB, 2 * GIB, 8, 4),
        (GIB, GIB, 500, 6),
        (GIB, 99 * GIB, 8, 1),
        (9999, 9999, 8, 1),
        (0, 0, 8, 1),
    ],
)
def test_choose_split_count_gives_share_of_cores(directory_size, total_size, core_count, expected):
    assert choose_split_count(directory_size, total_size, core_count) == expected
