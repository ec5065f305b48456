"""tshark with the generated plugin, compared with the truth files from Hadoop's own classes."""

import asyncio
import base64
import lzma
import os
import random
import re
import shlex
import subprocess
from collections import defaultdict

import pyshark
import pytest
from google.protobuf import text_format
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from scapy.layers.inet import IP, TCP
from scapy.packet import Raw
from scapy.utils import wrpcap

from tests.support import CANARY, CAPTURES, COMMAND, ROOT, run, truth
from yarnsniff.schema import load_era, load_schema_file
from yarnsniff.schema.importer.jars import ReleaseDescriptors
from yarnsniff.schema.importer.pipeline import build_schema_file, convert_to_release
from yarnsniff.wire import v9
from yarnsniff.wire.events import Response, WrappedMessage

pytestmark = pytest.mark.needs("tshark")

SHELL = CAPTURES / "3.4.2-shell.pcap"
LOOPBACK = IP(src="127.0.0.1", dst="127.0.0.1")
CLIENT_PROTOCOL = "org.apache.hadoop.yarn.api.ApplicationClientProtocolPB"
SUMMARY_FIELDS = (
    "tcp tcp.srcport tcp.dstport "
    "hrpc hrpc.type hrpc.call_id hrpc.protocol hrpc.method hrpc.status hrpc.exception"
)
VENDOR_PROTOCOL = "com.example.VendorPB"
VENDOR_FILE = """
name: "vendor.proto" package: "vendor"
message_type {
  name: "Sample"
  field { name: "signed" number: 1 type: TYPE_SINT64 label: LABEL_OPTIONAL }
  field { name: "unsigned" number: 2 type: TYPE_UINT64 label: LABEL_OPTIONAL }
  field { name: "packed" number: 3 type: TYPE_INT32 label: LABEL_REPEATED }
  field { name: "ratio" number: 4 type: TYPE_DOUBLE label: LABEL_OPTIONAL }
  field { name: "text" number: 5 type: TYPE_STRING label: LABEL_OPTIONAL }
}
service {
  name: "Vendor"
  method { name: "measure" input_type: ".vendor.Sample" output_type: ".vendor.Sample" }
}
"""


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    directory = tmp_path_factory.mktemp("home") / ".local/lib/wireshark/plugins"
    run("schema", "wireshark", directory, check=True)
    return directory / "hrpc.lua"


def read_fields(plugin, capture, display_filter, *fields, options=()):
    command = ["tshark", "-n", "-r", capture, "-X", f"lua_script:{plugin}", "-Y", display_filter, *options]
    command += ["-T", "fields", *(f"-e{field}" for field in fields)]
    output = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout
    return [line.split("\t") for line in output.splitlines()]


def write_capture(path, *payloads, port=8032):
    """Write `payloads`, each a pair of from_client and bytes, as the segments of one connection."""
    packets, sequence_numbers = [], {True: 1, False: 1}
    for from_client, data in payloads:
        ports = (50000, port) if from_client else (port, 50000)
        tcp = TCP(sport=ports[0], dport=ports[1], flags="PA")
        tcp.seq, tcp.ack = sequence_numbers[from_client], sequence_numbers[not from_client]
        packets.append(LOOPBACK / tcp / Raw(data))
        sequence_numbers[from_client] += len(data)
    wrpcap(str(path), packets)
    return path


def build_request(call_id, body=b"", method="getQueueInfo", protocol=CLIENT_PROTOCOL):
    return v9.write_request(call_id, bytes(16), protocol, method, body)


def read_messages(plugin, capture, *options):
    """Return the `hrpc` layers that pyshark sees, by client port, server port, call id and type."""
    layers, options = {}, ["-X", f"lua_script:{plugin}", *options]
    loop = asyncio.new_event_loop()
    with pyshark.FileCapture(
        capture, display_filter="hrpc.method", custom_parameters=options, eventloop=loop
    ) as packets:
        for packet in packets:
            for layer in packet.get_multiple_layers("hrpc"):
                if layer.type in ("request", "response"):
                    ports = (int(packet.tcp.srcport), int(packet.tcp.dstport))
                    key = (
                        *(ports if layer.type == "request" else ports[::-1]),
                        int(layer.call_id),
                        layer.type,
                    )
                    assert key not in layers
                    layers[key] = layer
    loop.close()
    return layers


def load_truth_calls(name):
    return {
        (*(int(call[end].rpartition(":")[2]) for end in ("client", "server")), call["call_id"]): call
        for call in truth(CAPTURES / name)
        if call["method"]
    }


def flatten_body(descriptor, body, values):
    """Append each scalar of `body` to `values`, under its filter name, with its field descriptor."""
    for name, value in body.items():
        field = descriptor.fields_by_name[name]
        for item in value if field.is_repeated else [value]:
            if field.message_type:
                flatten_body(field.message_type, item, values)
            else:
                values[f"hrpc.{field.full_name.removeprefix('hadoop.')}"].append((field, item))
    return values


def assert_value_equal(field, expected, actual):
    if field.enum_type:
        assert actual.showname_value.partition(" (")[0] == expected
    elif field.type == field.TYPE_BYTES:
        assert bytes.fromhex(actual.raw_value or "") == base64.b64decode(expected)
    elif field.type == field.TYPE_STRING:
        if expected.isascii() and expected.isprintable():  # PDML escapes the other characters
            assert actual.show == expected
    elif isinstance(expected, float):
        assert float(actual.show) == pytest.approx(expected, rel=1e-5)
    else:
        assert int({"True": 1, "False": 0}.get(actual.show, actual.show)) == int(expected)


@pytest.mark.parametrize(
    "name",
    [
        "2.2.0-jobs.pcap",
        "2.10.2-mapreduce.pcapng",
        "3.4.2-failures.pcap",
        "3.4.2-ipv6.pcap",
        "3.4.2-kerberos-authentication.pcap",
        "3.4.2-kerberos-integrity.pcap",
        "3.4.2-lossy.pcap.xz",
        "3.4.2-mapreduce.pcap",
        "3.4.2-midstream.pcap.xz",
        "3.4.2-shell.pcap",
    ],
)
def test_plugin_through_pyshark_lists_calls_of_truth(plugin, name, tmp_path):
    capture = CAPTURES / name
    if capture.suffix == ".xz":
        capture = tmp_path / capture.stem
        capture.write_bytes(lzma.decompress((CAPTURES / name).read_bytes()))
    layers = read_messages(plugin, capture, "-j", SUMMARY_FIELDS)
    calls = load_truth_calls(name)
    requests = {key[:3]: layer for key, layer in layers.items() if key[3] == "request"}
    assert {key: (layer.protocol, layer.method) for key, layer in requests.items()} == {
        key: (call["protocol"], call["method"]) for key, call in calls.items()
    }
    responses = {
        key[:3]: (layer.method, layer.status, layer.get("exception"))
        for key, layer in layers.items()
        if key[3] == "response" and layer.get("method") and layer.status != "FATAL"
    }
    assert responses == {
        key: (call["method"], call["status"], call["exception"])
        for key, call in calls.items()
        if call["status"] in ("SUCCESS", "ERROR")
    }


@pytest.mark.parametrize("name", ["2.2.0-jobs.pcap", "3.4.2-shell.pcap", "3.4.2-kerberos-integrity.pcap"])
def test_plugin_through_pyshark_gives_body_values_of_truth(plugin, name):
    layers, calls, value_count = read_messages(plugin, CAPTURES / name), load_truth_calls(name), 0
    for key in random.Random(0).sample(sorted(calls), 60):
        call = calls[key]
        method = load_era("v9").get_method(call["protocol"], call["method"])
        for side in ("request", "response") if method else ():
            descriptor = getattr(method, f"{side}_type").descriptor
            for filter_name, items in flatten_body(descriptor, call[side] or {}, defaultdict(list)).items():
                actual_fields = layers[*key, side].get_field(filter_name).all_fields
                for (field, expected), actual in zip(items, actual_fields, strict=True):
                    assert_value_equal(field, expected, actual)
                value_count += len(items)
    assert value_count > 500


def test_plugin_in_personal_directory_loads_without_options(plugin):
    environment = os.environ | {"HOME": str(plugin.parents[4])}
    command = ["tshark", "-r", SHELL, "-Y", 'hrpc.method == "allocate" && hrpc.status']
    output = subprocess.run(command, capture_output=True, text=True, check=True, env=environment).stdout
    assert output.count("response allocate") == sum(call["method"] == "allocate" for call in truth(SHELL))


def test_plugin_second_pass_links_requests_and_responses(plugin):
    fields = ("frame.number", "frame.time_relative", "hrpc.response_in", "hrpc.request_in", "hrpc.latency")
    rows = {row[0]: row for row in read_fields(plugin, SHELL, "hrpc.method", *fields, options=["-2"])}
    requests = [row for row in rows.values() if row[2]]
    assert len(requests) == len(truth(SHELL))
    for number, request_time, response_in, _, _ in requests:
        _, response_time, _, request_in, latency = rows[response_in]
        assert request_in == number
        assert float(latency) == pytest.approx(float(response_time) - float(request_time))


def test_plugin_fatal_response_completes_pending_call(plugin):
    capture = CAPTURES / "3.4.2-failures.pcap"
    rows = read_fields(
        plugin, capture, 'hrpc.status == "FATAL" && hrpc.method', "hrpc.method", "hrpc.exception"
    )
    expected = [[call["method"], call["exception"]] for call in truth(capture) if call["status"] == "FATAL"]
    assert rows == expected != []


def test_plugin_info_column_has_no_secret(plugin):
    rows = read_fields(plugin, SHELL, f'hrpc contains "{CANARY}"', "_ws.col.Info")
    assert "submitApplication" in str(rows)
    assert CANARY not in str(rows)


def test_plugin_privacy_capture_marks_messages_encrypted(plugin):
    capture = CAPTURES / "3.4.2-kerberos-privacy.pcap"
    assert len(read_fields(plugin, capture, "hrpc.encrypted", "frame.number")) >= 2 * len(truth(capture))
    assert read_fields(plugin, capture, "hrpc.method || _ws.lua.error", "frame.number") == []


@pytest.mark.parametrize("port", [80, 443, 44818])
def test_plugin_port_of_another_protocol_is_decoded(plugin, tmp_path, port):
    response = v9.write_response(Response(7, 0, "SUCCESS", b"", 0), bytes(16))
    payloads = (True, v9.write_preamble(False)), (True, build_request(7)), (False, response)
    capture = write_capture(tmp_path / "port.pcap", *payloads, port=port)
    assert read_fields(plugin, capture, "hrpc.latency", "hrpc.method") == [["getQueueInfo"]]


def test_plugin_one_byte_segments_are_reassembled(plugin, tmp_path):
    segments = [(True, bytes([byte])) for byte in build_request(1) + build_request(2)]
    capture = write_capture(tmp_path / "bytes.pcap", (True, v9.write_preamble(False)), *segments)
    assert read_fields(plugin, capture, "hrpc.method", "hrpc.call_id") == [["1"], ["2"]]


def test_plugin_corrupt_frames_cause_no_lua_error(plugin, tmp_path):
    generator = random.Random(0)
    body = (
        load_era("v9")
        .get_method(CLIENT_PROTOCOL, "submitApplication")
        .request_type.from_dict(
            next(call["request"] for call in truth(SHELL) if call["method"] == "submitApplication")
        )
    )
    frames = [build_request(1, body[:size], "submitApplication") for size in (0, 40, len(body))]
    frames += [v9.write_response(Response(1, 0, "ERROR", None, 0, "a.B", "text"), bytes(16))]
    frames += [v9.write_sasl(WrappedMessage(frames[0] + bytes(16)), True)]
    packets = []
    for port in range(
        50000, 50500
    ):  # a connection for each frame, because a corrupt length hides later frames
        frame = bytearray(generator.choice(frames))
        for _ in range(3):
            frame[generator.randrange(4, len(frame))] = generator.randrange(256)
        packets.append(
            LOOPBACK / TCP(sport=port, dport=8032, flags="PA") / (v9.write_preamble(False) + frame)
        )
    capture = tmp_path / "corrupt.pcap"
    wrpcap(str(capture), packets)
    assert read_fields(plugin, capture, "_ws.lua.error", "_ws.expert.message") == []
    assert len(read_fields(plugin, capture, "hrpc.malformed", "frame.number")) > 100


def test_plugin_control_characters_in_method_are_replaced(plugin, tmp_path):
    capture = write_capture(tmp_path / "escape.pcap", (True, build_request(5, method="a\x1b[2J")))
    assert read_fields(plugin, capture, "hrpc", "_ws.col.Info") == [["request a??2J #5"]]


def test_plugin_imported_schema_decodes_vendor_method(tmp_path):
    protocols = {VENDOR_PROTOCOL: "vendor.Vendor", 'a"\\\né': "vendor.Vendor"}
    release = ReleaseDescriptors([text_format.Parse(VENDOR_FILE, FileDescriptorProto())], protocols)
    schema_path = tmp_path / "vendor.schema"
    schema_path.write_bytes(build_schema_file([release, convert_to_release(load_era("v9"))]))
    run("schema", "wireshark", tmp_path, "--schema", schema_path, check=True)
    sample_class = load_schema_file(schema_path).type("vendor.Sample").message_class
    body = sample_class(signed=-(2**62) - 1, unsigned=2**64 - 1, ratio=0.25, text="é").SerializeToString()
    body += bytes.fromhex("1a 03 01 ac02") + bytes.fromhex("48 01")  # packed 1 and 300; unknown field 9
    capture = write_capture(
        tmp_path / "vendor.pcap", (True, build_request(0, body, "measure", VENDOR_PROTOCOL))
    )
    fields = [f"hrpc.vendor.Sample.{name}" for name in ("signed", "unsigned", "packed", "ratio", "text")]
    assert read_fields(tmp_path / "hrpc.lua", capture, "hrpc", *fields, "hrpc.unknown_field") == [
        [str(-(2**62) - 1), str(2**64 - 1), "1,300", "0.25", "é", "4801"]
    ]


def test_manual_console_examples_print_shown_output(tmp_path):
    (tmp_path / "captures").symlink_to(CAPTURES)
    examples = re.findall(
        r"^\$ (.*)\n((?:[^$`].*\n)*)", (ROOT / "docs/wireshark.md").read_text(), re.MULTILINE
    )
    assert examples
    for command, expected in examples:
        command = re.sub("^yarnsniff", shlex.join(COMMAND), command)
        result = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, text=True, check=True)
        assert (result.stdout or result.stderr).split() == expected.split()
