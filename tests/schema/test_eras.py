import subprocess

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from tests.support import ROOT
from yarnsniff.lab.releases import fetch_jars
from yarnsniff.schema import ERAS, Schema, load_era
from yarnsniff.schema.descriptors import iter_messages
from yarnsniff.schema.importer.jars import read_release
from yarnsniff.schema.importer.pipeline import build_schema_file, convert_to_release, write_proto_files


@pytest.mark.parametrize("era", ERAS)
def test_proto_files_committed_match_bundled_schema(era, tmp_path):
    write_proto_files(load_era(era), tmp_path)
    committed = {path.name: path.read_text() for path in (ROOT / "proto" / era).iterdir()}
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == committed


def normalize_files(files):
    for file in files:
        for _, message in iter_messages(file):
            message.field.sort(key=lambda field: field.number)
            for field in message.field:
                field.ClearField("json_name")
    return {file.name: file for file in files}


@pytest.mark.needs("protoc")
@pytest.mark.parametrize("era", ERAS)
def test_proto_files_compiled_by_protoc_match_bundled_descriptors(era, tmp_path):
    directory = ROOT / "proto" / era
    subprocess.run(["protoc", f"-I{directory}", f"-o{tmp_path}/set", *directory.glob("*.proto")], check=True)
    compiled = FileDescriptorSet.FromString((tmp_path / "set").read_bytes())
    assert normalize_files(compiled.file) == normalize_files(convert_to_release(load_era(era)).files)


@pytest.mark.parametrize(
    ("era", "protocol", "method"),
    [
        ("v9", "mapreduce.v2.api.HSClientProtocolPB", "getJobReport"),
        ("v9", "mapreduce.v2.api.HSAdminRefreshProtocol", "refreshAdminAcls"),
        ("v9", "ha.HAServiceProtocol", "transitionToActive"),
        ("v9", "hdfs.protocol.ClientProtocol", "getBlockLocations"),
        ("v9", "hdfs.server.protocol.DatanodeProtocol", "sendHeartbeat"),
        ("2.0.2", "yarn.server.nodemanager.api.RMAdminProtocolPB", "refreshQueues"),
        ("2.0.3", "yarn.api.RMAdminProtocolPB", "refreshQueues"),
        ("0.23.5", "yarn.proto.RMAdminProtocol$RMAdminProtocolService$BlockingInterface", "refreshQueues"),
    ],
)
def test_get_method_wire_protocol_name_finds_method(era, protocol, method):
    assert load_era(era).get_method(f"org.apache.hadoop.{protocol}", method).name == method
    assert load_era(era).get_method(f"org.apache.hadoop.{protocol}", "absent") is None
    assert load_era(era).get_method(protocol, method) is None


def test_schema_field_removed_in_later_release_is_kept():
    assert load_era("v9").type("hadoop.yarn.AllocateRequestProto").to_dict(b"\x32\0") == {
        "increase_request": [{}]
    }


def test_schema_conflicting_enum_values_keep_their_names():
    assert load_era("v9").type("hadoop.yarn.NodeHeartbeatResponseProto").to_dict(b"\x20\0") == {
        "nodeAction": "NORMAL"
    }
    assert load_era("v9").type("hadoop.yarn.RefreshNodesRequestProto").to_dict(b"\x08\1") == {
        "decommissionType": "NORMAL"
    }


@pytest.mark.parametrize(("era", "wire"), [("2.0.0", b"\x10\0"), ("2.0.2", b"\x18\0"), ("0.23.5", b"\x18\0")])
def test_schema_name_shared_with_hdfs_resolves_to_yarn_type(era, wire):
    assert load_era(era).type("HeartbeatResponseProto").to_dict(wire) == {"nodeAction": "NORMAL"}


@pytest.mark.needs("mvn")
def test_import_release_takes_precedence_over_bundled_schema():
    schema = Schema(
        build_schema_file([read_release([fetch_jars("2.7.7")]), convert_to_release(load_era("v9"))]), "2.7.7"
    )
    method = schema.get_method(
        "org.apache.hadoop.yarn.api.ApplicationClientProtocolPB", "getClusterNodeLabels"
    )
    assert method.response_type.to_dict(b"\x0a\x03gpu") == {"nodeLabels": ["gpu"]}
    assert schema.get_protocols().keys() == load_era("v9").get_protocols().keys()
