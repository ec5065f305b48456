"""Files that a release wrote must open in full in every later one. Never regenerate or edit them."""

import json
from pathlib import Path

import pytest

from tests.support import CAPTURES, comparable, json_lines, run, truth
from yarnsniff.replay import dumps, load, make_plan
from yarnsniff.schema import load_schema_file

DIRECTORY = Path(__file__).parent / "277c17e"
EXPORTED_CAPTURE = CAPTURES / "3.4.2-shell.pcap"
SESSION_FILES = ["session.jsonl", "session-0.23.jsonl"]


def get_outcomes(calls):
    keys = ("client", "server", "call_id", "protocol", "method", "status", "exception")
    return sorted(tuple(call[key] for key in keys) for call in calls)


def test_released_directory_every_file_has_a_test():
    expected = {*SESSION_FILES, "tez.schema", "calls.parquet", "export.pcapng"}
    assert {path.name for path in DIRECTORY.iterdir()} == expected


@pytest.mark.parametrize("name", SESSION_FILES)
def test_session_file_load_and_dumps_keep_every_field(name):
    expected = json_lines((DIRECTORY / name).read_text("utf-8"))
    assert json_lines(dumps(load(DIRECTORY / name)).decode()) == expected


@pytest.mark.parametrize("name", SESSION_FILES)
def test_session_file_plan_has_every_line(name):
    line_count = len((DIRECTORY / name).read_bytes().splitlines())
    plan = make_plan(load(DIRECTORY / name))
    assert sorted(call.step.line for call in plan.planned_calls if not call.synthetic_reason) == list(
        range(2, line_count + 1)
    )


def test_schema_file_decodes_its_own_protocol():
    protocol = "org.apache.tez.dag.api.client.rpc.DAGClientAMProtocolBlockingPB"
    method = load_schema_file(DIRECTORY / "tez.schema").get_method(protocol, "getDAGStatus")
    # In Tez's DAGClientAMProtocol.proto, dagId is field 1 and timeout is field 4.
    assert method.request_type.to_dict(b"\x0a\x05dag_1\x20\x07") == {"dagId": "dag_1", "timeout": 7}


def test_schema_file_decodes_yarn_as_hadoop_does():
    result = run("read", "--json", "--show-secrets", "--schema", DIRECTORY / "tez.schema", EXPORTED_CAPTURE)
    assert comparable(json_lines(result.stdout)) == comparable(truth(EXPORTED_CAPTURE))


def test_pcapng_export_reads_back_with_every_call():
    calls = json_lines(run("read", "--json", DIRECTORY / "export.pcapng").stdout)
    assert get_outcomes(calls) == get_outcomes(truth(EXPORTED_CAPTURE))
    assert [call for call in calls if call.get("problem") or call["request"] is None] == []


@pytest.mark.needs("module:pyarrow")
def test_parquet_export_reads_back_with_every_row_and_column():
    from pyarrow.parquet import read_table

    from yarnsniff.export.table import ARROW_SCHEMA

    table = read_table(DIRECTORY / "calls.parquet")
    rows = table.to_pylist()
    assert get_outcomes(rows) == get_outcomes(truth(EXPORTED_CAPTURE))
    assert all(isinstance(json.loads(row["request"]), dict) for row in rows)
    assert [ARROW_SCHEMA.field(name).type for name in table.schema.names] == table.schema.types
