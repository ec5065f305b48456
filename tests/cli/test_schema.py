import pytest
from click.testing import CliRunner

from tests.schema.helpers import write_vendor_jar
from tests.support import json_lines
from yarnsniff.cli import main
from yarnsniff.schema import MASK, load_schema_file


def invoke_schema(*arguments):
    return CliRunner().invoke(main, ["schema", *map(str, arguments)])


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("allocate", "rpc allocate(AllocateRequestProto) returns (AllocateResponseProto);"),
        ("ApplicationMasterProtocol.allocate", "  repeated ResourceRequestProto ask = 1;"),
        (
            "org.apache.hadoop.yarn.api.ApplicationMasterProtocolPB/allocate",
            "message AllocateResponseProto {",
        ),
        ("containerstatus", "  optional int32 exit_status = 4 [default = -1000];"),
        ("hadoop.yarn.NodeActionProto", "  RESYNC = 1;"),
        ("ResourceTracker", "service ResourceTrackerService {"),
    ],
)
def test_schema_show_prints_definition(name, line):
    assert line in invoke_schema("show", name).stdout.splitlines()


def test_schema_show_json_uses_selected_era():
    [method] = json_lines(invoke_schema("show", "allocate", "--schema", "0.23.5", "--json").stdout)
    assert method["request"]["fields"][0]["name"] == "application_attempt_id"


def test_schema_show_misspelled_name_suggests_match():
    result = invoke_schema("show", "alocate")
    assert (result.exit_code, result.stderr) == (
        2,
        "Error: v9 has no method or message alocate; did you mean allocate?\n",
    )


def test_schema_import_directory_adds_vendor_protocol(tmp_path):
    (tmp_path / "home/lib").mkdir(parents=True)
    write_vendor_jar(tmp_path / "home/lib/acme.jar")
    output = tmp_path / "acme.schema"
    assert (
        invoke_schema("import", tmp_path / "home", "-o", output, "--proto", tmp_path / "text").exit_code == 0
    )
    assert "rpc getQuota" in (tmp_path / "text/acme.proto").read_text()
    listed = {
        line["protocol"] for line in json_lines(invoke_schema("list", "--schema", output, "--json").stdout)
    }
    assert {"com.acme.QuotaPB", "acme.Alias", "org.apache.hadoop.yarn.server.api.ResourceTrackerPB"} <= listed
    request = load_schema_file(output).get_method("acme.Alias", "getQuota").request_type
    fields = {"application": {"id": 7}, "blob": MASK, "apiKey": MASK, "elsewhere": MASK}
    assert request.to_dict(b"\x0a\2\x08\7\x12\1a\x1a\1b\x22\1c") == fields


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("absent.jar", "No such file"),
        ("notes.txt", "not a readable jar"),
        (".", "no jar with protobuf descriptors"),
    ],
)
def test_schema_import_failure_leaves_output_unchanged(tmp_path, source, cause):
    (tmp_path / "notes.txt").write_text("text")
    output = tmp_path / "old.schema"
    output.write_text("yarnsniff-schema 1\n")
    result = invoke_schema("import", tmp_path / source, "-o", output)
    assert (result.exit_code, len(result.stderr.splitlines())) == (2, 1)
    assert cause in result.stderr
    assert output.read_text() == "yarnsniff-schema 1\n"


def test_schema_import_over_jar_is_refused(tmp_path):
    jar = write_vendor_jar(tmp_path / "acme.jar")
    before = jar.read_bytes()
    assert invoke_schema("import", jar, "-o", jar).exit_code == 2
    assert jar.read_bytes() == before


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not a schema file"),
        (b"yarnsniff-schema 2\n", "needs a newer yarnsniff"),
        (b'yarnsniff-schema 1\n{"size": 9}\nshort', "corrupt"),
    ],
)
def test_schema_list_invalid_file_exits_2(tmp_path, content, cause):
    (tmp_path / "bad").write_bytes(content)
    result = invoke_schema("list", "--schema", tmp_path / "bad")
    assert result.exit_code == 2
    assert cause in result.stderr
