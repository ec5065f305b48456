import io
import re
import subprocess
import sys

import pytest

import yarnsniff
from tests.export.helpers import assert_rows_equal
from tests.support import CANARY, CAPTURES, ROOT, json_lines, run, truth

FAILURES = CAPTURES / "3.4.2-failures.pcap"
pytestmark = pytest.mark.needs("module:pyarrow")


@pytest.fixture(scope="module")
def parquet_path(tmp_path_factory):
    parquet_path = tmp_path_factory.mktemp("parquet") / "calls.parquet"
    assert run("export", "--parquet", parquet_path, FAILURES).stderr.endswith(
        f"Wrote 244 calls and 1 failed handshake to {parquet_path}\n"
    )
    return parquet_path


def test_export_parquet_rows_equal_read_json(parquet_path):
    from pyarrow.parquet import read_table

    table = read_table(parquet_path)
    assert table.schema.metadata[b"yarnsniff.format"] == b"1"
    assert str(table.schema.field("time").type) == "timestamp[us, tz=UTC]"
    rows = table.set_column(0, "time", table["time"].cast("int64")).to_pylist()
    assert_rows_equal(rows, json_lines(run("read", "--json", FAILURES).stdout))
    assert CANARY not in str(rows)


def test_write_parquet_over_batch_limit_writes_several_row_groups(monkeypatch):
    from pyarrow.parquet import ParquetFile

    from yarnsniff.export import parquet, table

    monkeypatch.setattr(table, "MAX_BATCH_BYTES", 20_000)
    file = io.BytesIO()
    assert parquet.write_parquet(map(table.make_row, yarnsniff.read(FAILURES)), file) == len(truth(FAILURES))
    assert ParquetFile(file).num_row_groups > 5


def test_write_parquet_without_calls_writes_empty_table():
    from pyarrow.parquet import read_table

    from yarnsniff.export import parquet, table

    file = io.BytesIO()
    assert parquet.write_parquet([], file) == 0
    assert read_table(file).column_names == table.ARROW_SCHEMA.names


@pytest.mark.needs("module:duckdb")
def test_documented_sql_queries_return_expected_rows(parquet_path):
    import duckdb

    queries = re.findall(r"```sql\n(.*?)```", (ROOT / "docs/export.md").read_text(encoding="utf-8"), re.S)
    slowest, failed, exits = (
        duckdb.sql(query.replace("calls.parquet", str(parquet_path))).fetchall() for query in queries
    )
    assert slowest[0][1] == sum(call["method"] == slowest[0][0] for call in truth(FAILURES))
    assert sum(row[-1] for row in failed if row[1]) == sum(
        call["exception"] is not None for call in truth(FAILURES)
    )
    assert 3 in [row[2] for row in exits]


def test_export_parquet_without_pyarrow_prints_install_command(tmp_path):
    program = "import sys; sys.modules['pyarrow'] = None; from yarnsniff.cli import main; main()"
    command = [sys.executable, "-c", program, "export", "--parquet", tmp_path / "out", FAILURES]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert (
        result.stderr
        == "Error: Parquet and Spark exports require pyarrow: pip install 'yarnsniff[parquet]'\n"
    )
    assert not list(tmp_path.iterdir())
