import base64
import hashlib
import io
import json

import fastavro
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import ROOT
from yarnsniff.schema import MASK, BodyError
from yarnsniff.schema.avro import MAX_CACHED_PROTOCOLS, AvroProtocolRegistry

BUNDLED_PROTOCOLS = [
    json.loads(line) for line in (ROOT / "yarnsniff/schema/eras/avro.jsonl").read_text().splitlines()
]
ALLOCATE = (
    AvroProtocolRegistry().get(bytes.fromhex("b586bc3e377c7d2c423cb8f3cbc03ef2")).get_method("allocate")
)


def build_protocol(response):
    messages = {"m": {"request": [], "response": response}}
    return json.dumps({"protocol": "P", "messages": messages}).encode()


def test_registry_bundled_protocol_is_found_by_md5():
    assert len(BUNDLED_PROTOCOLS) == 14
    for entry in BUNDLED_PROTOCOLS:
        assert AvroProtocolRegistry().get(hashlib.md5(entry["json"].encode()).digest()).name == entry["name"]


def test_to_dict_real_allocate_gives_its_fields():
    request = ALLOCATE.request_type.to_dict(bytes.fromhex("16 9a01 f28d86a8dc68 0000803f eebf88a8dc68 00 00"))
    application = {"id": 77, "clusterTimeStamp": 1799096419193}
    status = {"responseID": 11, "applicationId": application, "progress": 1.0, "lastSeen": 1799096438775}
    assert request == {"status": status, "ask": [], "release": []}
    assert ALLOCATE.response_type.to_dict(b"\1\0\0") == {"reboot": True, "responseId": 0, "containers": []}


@pytest.mark.parametrize(
    ("body", "exception"), [(b"\0\2a", None), (b"\2\2\2a\0\0", "org.apache.hadoop.yarn.YarnRemoteException")]
)
def test_error_type_either_branch_gives_class_and_message(body, exception):
    assert (ALLOCATE.error_type.decode_exception_class(body), ALLOCATE.error_type.to_dict(body)) == (
        exception,
        {"message": "a"},
    )


def test_to_dict_launch_context_masks_secrets():
    entry = next(entry for entry in BUNDLED_PROTOCOLS if entry["name"].endswith("ContainerManager"))
    named_schemas = {}
    for definition in json.loads(entry["json"])["types"]:
        fastavro.parse_schema({"namespace": "org.apache.hadoop.yarn"} | definition, named_schemas)
    context = {
        "id": {"appID": {"id": 1, "clusterTimeStamp": 2}, "id": 3},
        "user": "alice",
        "resource": {"memory": 1024},
        "containerTokens": b"secret",
        "serviceData": {"shuffle": b"secret"},
        "env": {"AppMasterTokenEnv": "secret", "NM_HOST": "node1"},
        "command": ["run", "secret"],
    }
    body = io.BytesIO()
    fastavro.schemaless_writer(
        body,
        fastavro.parse_schema(named_schemas["org.apache.hadoop.yarn.ContainerLaunchContext"], named_schemas),
        context,
    )
    request = (
        AvroProtocolRegistry().get(bytes.fromhex(entry["md5"])).get_method("startContainer").request_type
    )
    encoded = base64.b64encode(b"secret").decode()
    expected = context | {"containerTokens": encoded, "serviceData": {"shuffle": encoded}}
    assert request.to_dict(body.getvalue(), show_secrets=True) == {"container": expected}
    masked = json.dumps(expected).replace(encoded, MASK).replace("secret", MASK)
    assert request.to_dict(body.getvalue()) == {"container": json.loads(masked)}


def test_register_above_limit_evicts_oldest():
    protocols = AvroProtocolRegistry()
    texts = [build_protocol("int") + b" " * number for number in range(MAX_CACHED_PROTOCOLS + 1)]
    for text in texts:
        assert protocols.register(text).get_method("m").response_type.to_dict(b"\4") == {"value": 2}
    assert protocols.get(hashlib.md5(texts[0]).digest()) is None
    assert protocols.get(hashlib.md5(texts[-1]).digest()).name == "P"


@pytest.mark.parametrize(
    "text",
    [b"", b"[]", b"{}", build_protocol("Absent"), build_protocol({"type": 1}), b" " * 300_000],
    ids=len,
)
def test_register_invalid_protocol_raises(text):
    with pytest.raises(BodyError):
        AvroProtocolRegistry().register(text)


def test_to_json_unbounded_value_count_raises():
    nulls = (
        AvroProtocolRegistry()
        .register(build_protocol({"type": "array", "items": "null"}))
        .get_method("m")
        .response_type
    )
    with pytest.raises(BodyError):
        nulls.to_json(b"\xfe" + b"\xff" * 7 + b"\1\0")
    with pytest.raises(BodyError):
        ALLOCATE.error_type.to_json(b"\2" + b"\0\0\2" * 100_000)


@given(st.binary(max_size=40))
def test_to_dict_arbitrary_bytes_returns_dict_or_raises_body_error(body):
    for body_type in (ALLOCATE.request_type, ALLOCATE.response_type, ALLOCATE.error_type):
        try:
            assert isinstance(body_type.to_dict(body), dict)
        except BodyError as error:
            assert "allocate" in str(error)
