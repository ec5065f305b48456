import json
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.schema.helpers import get_yarn_type, load_reference_bodies
from tests.support import float32
from yarnsniff.schema import MASK, BodyError, Schema, load_era
from yarnsniff.schema.encoding import encode_delimited_field
from yarnsniff.schema.file_format import pack_schema_file
from yarnsniff.schema.json_codec import json_cache, renderer


def load_uncached_type(name):
    """Return the type `name` from a new Schema, whose renderers have no state yet."""
    v9 = load_era("v9")
    return Schema(pack_schema_file(v9.files, v9.get_protocols()), "copy").type(name)


def test_body_type_real_bodies_round_trip():
    assert len(load_reference_bodies()) > 3000
    for body_type, fields in load_reference_bodies():
        body = body_type.from_dict(fields)
        assert float32(body_type.to_dict(body, show_secrets=True)) == float32(fields)
        assert body_type.parse(body).SerializePartialToString() == body


@pytest.mark.parametrize(
    ("wire", "fields"),
    [
        ("1805 f80107", {"3": 5, "31": 7}),
        ("f80107 f80108", {"31": [7, 8]}),
        ("fa0102 6869", {"31": "aGk="}),
        ("fd01 01000000", {"31": {"fixed32": 1}}),
        ("f901 0200000000000000", {"31": {"fixed64": 2}}),
        ("fb01 0801 fc01", {"31": {"group": "CAE="}}),
        ("2d 0000c07f", {"progress": "NaN"}),
        ("2d 000080ff", {"progress": "-Infinity"}),
        ("2d cdcccc3d", {"progress": 0.1}),
        ("2d ffff7f7f", {"progress": 3.4028235e38}),
        ("20 ffffffffffffffffff01", {"response_id": -1}),
    ],
)
def test_body_type_unknown_and_special_values_round_trip(wire, fields):
    assert get_yarn_type("AllocateRequest").to_dict(bytes.fromhex(wire), show_secrets=True) == fields
    assert get_yarn_type("AllocateRequest").from_dict(fields) == bytes.fromhex(wire)


def test_to_dict_unknown_field_contents_are_masked():
    body = bytes.fromhex("f80107 f20102 6869 eb01 0801 ec01")
    assert get_yarn_type("AllocateRequest").to_dict(body) == {"31": 7, "30": MASK, "29": {"group": MASK}}


def test_body_type_unknown_enum_value_is_its_number():
    assert get_yarn_type("ContainerStatus").to_dict(b"\x10\x63") == {"state": 99}
    assert get_yarn_type("ContainerStatus").from_dict({"state": 99}) == b"\x10\x63"


def test_to_dict_invalid_utf8_is_replaced():
    assert get_yarn_type("NodeId").to_dict(b"\x0a\x03a\xffb") == {"host": "a\ufffdb"}


def test_to_dict_split_submessage_is_merged():
    body = encode_delimited_field(1, b"\x08\x07") + encode_delimited_field(1, b"\x10\x09")
    expected = {"application_id": {"id": 7, "cluster_timestamp": 9}}
    assert get_yarn_type("GetApplicationReportRequest").to_dict(body) == expected


def test_body_type_deep_nesting_raises():
    exception, body = get_yarn_type("SerializedException"), b""
    for depth in range(1, 3000):
        body = encode_delimited_field(4, body)
        if depth == 90:
            assert exception.to_json(body).count(b"cause") == 90
    with pytest.raises(BodyError, match="nested too deeply"):
        exception.to_json(body)
    with pytest.raises(BodyError):
        exception.parse(body)


@given(st.data())
def test_to_json_corrupt_body_returns_object_or_raises_body_error(data):
    body_type, fields = data.draw(
        st.integers(0, len(load_reference_bodies()) - 1).map(load_reference_bodies().__getitem__)
    )
    body = body_type.from_dict(fields)
    offset = data.draw(st.integers(0, len(body)))
    corrupt_bytes = data.draw(st.binary(max_size=4))
    try:
        assert isinstance(
            json.loads(
                body_type.to_json(body[:offset] + corrupt_bytes + body[offset + len(corrupt_bytes) :])
            ),
            dict,
        )
    except BodyError as error:
        assert body_type.name in str(error)


@given(st.floats(width=32, allow_nan=False, allow_infinity=False))
def test_to_dict_any_float_keeps_its_bits(value):
    bits = struct.pack("<f", value)
    assert struct.pack("<f", get_yarn_type("AllocateRequest").to_dict(b"\x2d" + bits)["progress"]) == bits


@pytest.mark.parametrize("show_secrets", [False, True])
def test_renderer_compiled_matches_generic(monkeypatch, show_secrets):
    bodies = [(body_type.name, body_type.from_dict(fields)) for body_type, fields in load_reference_bodies()]
    bodies = [(name, body) for name, body in bodies if name.startswith("hadoop.yarn.")]
    bodies += [(name, body + b"\xf8\x07\x01") for name, body in bodies[::20]]
    results = []
    for interval in (10**9, 2):
        monkeypatch.setattr(renderer, "COMPILE_INTERVAL", interval)
        types = {name: load_uncached_type(name) for name in {name for name, _ in bodies}}
        results.append([types[name].to_json(body, show_secrets) for name, body in bodies])
    assert results[0] == results[1]


def test_json_cache_many_values_stays_within_limit(monkeypatch):
    monkeypatch.setattr(json_cache, "MAX_TOTAL_SIZE", 100_000)
    for number in range(5000):
        host = f"node-{number}"
        assert get_yarn_type("NodeId").to_dict(encode_delimited_field(1, host.encode())) == {"host": host}
    assert (
        sum(
            len(value) + json_cache.ENTRY_OVERHEAD
            for cache in json_cache._nonempty_caches
            for value in cache.values()
        )
        <= 100_000
    )


def test_view_given_paths_reads_only_them_and_keeps_defaults():
    status = {"container_id": {"id": 3}, "diagnostics": "x", "state": "C_COMPLETE"}
    fields = {"node_status": {"response_id": 5, "node_id": {"port": 1}, "containersStatuses": [status]}}
    paths = [
        "node_status.containersStatuses.state",
        "node_status.containersStatuses.exit_status",
        "absent.path",
    ]
    view = get_yarn_type("NodeHeartbeatRequest").view(*paths, raw=["node_status.node_id"])
    node = view.FromString(get_yarn_type("NodeHeartbeatRequest").from_dict(fields)).node_status
    assert (node.node_id, node.containersStatuses[0].state) == (b"\x10\x01", 3)
    assert node.containersStatuses[0].exit_status == -1000
    assert not hasattr(node, "response_id")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"ask": [{}, {"num_container": 1}]}, r"ask\[1\]\.num_container: .*did you mean num_containers"),
        ({"ask": {}}, "ask: expected a list"),
        ({"ask": [3]}, r"ask\[0\]: expected an object"),
        ({"response_id": "1"}, "response_id: expected an integer, not a string"),
        ({"response_id": True}, "response_id: expected an integer"),
        ({"response_id": 1 << 40}, "response_id: .*range"),
        ({"update_requests": [{"update_type": "GROW"}]}, "update_type: GROW is not one of INCREASE_RESOURCE"),
        ({"tracking_url": "\ud800"}, "tracking_url: "),
        ({"40": MASK}, "40: the value is masked"),
        ({"40": "not base64!"}, "40: "),
        ({"0": 1}, "0: field numbers must be from 1 to 536870911"),
    ],
)
def test_from_dict_invalid_field_is_named_by_path(fields, message):
    with pytest.raises(BodyError, match=message):
        get_yarn_type("AllocateRequest").from_dict(fields)


@pytest.mark.parametrize(
    ("name", "wire", "fields"),
    [
        (
            "RegisterNodeManagerRequest",
            "3207 1002 1a0178 2001",
            {"containerStatuses": [{"state": "C_RUNNING", "diagnostics": "x", "exit_status": 1}]},
        ),
        (
            "RegisterNodeManagerRequest",
            "3204 1002 2200",
            {"container_statuses": [{"container_state": "C_RUNNING", "priority": {}}]},
        ),
        ("QueueInfo", "6001", {"intraQueuePreemptionDisabled": True}),
        ("QueueInfo", "6200", {"queueConfigurationsMap": [{}]}),
    ],
)
def test_to_dict_reused_field_number_is_resolved_by_value(name, wire, fields):
    assert get_yarn_type(name).to_dict(bytes.fromhex(wire)) == fields
    assert get_yarn_type(name).to_dict(get_yarn_type(name).from_dict(fields)) == fields
