import base64

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.schema.helpers import iter_json_objects, load_reference_bodies
from yarnsniff.errors import YarnsniffError
from yarnsniff.schema import BodyError, load_era
from yarnsniff.yarn import ids
from yarnsniff.yarn.tokens import HadoopToken, TokenIdentity, parse_token_identifier, read_credentials

APPLICATION, ATTEMPT = "application_1799095483151_0002", "appattempt_1799095483151_0002_000001"
WRITABLE_ATTEMPT = bytes.fromhex("000001a2e2727b0f 00000002 00000001")


def test_parse_token_identifier_real_token_gives_kind_and_container():
    json_objects = list(iter_json_objects([fields for _, fields in load_reference_bodies()]))
    containers = [
        json_object
        for json_object in json_objects
        if "container_token" in json_object and "id" in json_object
    ]
    assert len(containers) > 50
    for container in containers:
        identity = parse_token_identifier(base64.b64decode(container["container_token"]["identifier"]))
        assert (identity.kind, identity.container) == (
            "ContainerToken",
            ids.format_container_id(container["id"]),
        )
    for token in json_objects:
        if token.get("kind") in ("NMToken", "YARN_AM_RM_TOKEN"):
            assert parse_token_identifier(base64.b64decode(token["identifier"])).kind == token["kind"]


@pytest.mark.parametrize(
    ("identifier", "identity"),
    [
        (WRITABLE_ATTEMPT, TokenIdentity("YARN_AM_RM_TOKEN", None, APPLICATION, ATTEMPT)),
        (
            WRITABLE_ATTEMPT + b"\0\x0flocalhost:43787\0\5alice\x9b\xf2\x8c\x12",
            TokenIdentity("NMToken", "alice", APPLICATION, ATTEMPT),
        ),
        (b"\x16job_1799095483151_0002", TokenIdentity("mapreduce.job", None, APPLICATION)),
        (b"$" + ATTEMPT.encode(), TokenIdentity("YARN_APPLICATION_TOKEN", None, APPLICATION, ATTEMPT)),
        (b"\0\0\0\1", TokenIdentity("Localizer")),
        (
            b"\0\5alice\4yarn\0\x8a\1\xa2\xe2r{\x0f\x8a\1\xa2\xe2r{\x0f\1\2",
            TokenIdentity("delegation", "alice"),
        ),
        (b"\0\1", TokenIdentity()),
    ],
)
def test_parse_token_identifier_writable_gives_identity(identifier, identity):
    assert parse_token_identifier(identifier) == identity


@given(st.sampled_from([b"", b"\n\r\n\t\x08\x01", b"\n\x04\n\x02", WRITABLE_ATTEMPT]), st.binary(max_size=30))
def test_parse_token_identifier_arbitrary_bytes_does_not_raise(start, rest):
    assert parse_token_identifier(start + rest, "kind").kind == "kind"


def test_read_credentials_real_blob_contains_am_token():
    blobs = [
        json_object["tokens"]
        for json_object in iter_json_objects([fields for _, fields in load_reference_bodies()])
        if json_object.get("tokens")
    ]
    tokens = [token for blob in blobs for token in read_credentials(base64.b64decode(blob))]
    am_tokens = [token for token in tokens if token.kind == "YARN_AM_RM_TOKEN"]
    assert am_tokens
    assert all(
        len(token.password) == 20 and parse_token_identifier(token.identifier).attempt for token in am_tokens
    )
    assert "password" not in repr(am_tokens)


def test_read_credentials_protobuf_format_gives_tokens():
    token = {"identifier": "aQ==", "password": "cA==", "kind": "k", "service": "s"}
    body = (
        load_era("v9")
        .type("hadoop.common.CredentialsProto")
        .from_dict({"tokens": [{"alias": "a", "token": token}]})
    )
    assert read_credentials(b"HDTS\1" + bytes([len(body)]) + body) == [HadoopToken("k", "s", b"i", b"p")]


@pytest.mark.parametrize("blob", [b"", b"HDTS", b"HDTS\2", b"HDTS\0\1\5a", b"HDTS\1\2\x08\1"])
def test_read_credentials_corrupt_blob_raises(blob):
    with pytest.raises(BodyError):
        read_credentials(blob)


@pytest.mark.parametrize(
    "text", ["container_1799095334960_0004_01_000099", "container_e17_1410901177871_12345_01_000005"]
)
def test_ids_log_format_round_trips(text):
    fields = ids.parse_container_id(text)
    container = load_era("v9").type("hadoop.yarn.ContainerIdProto")
    message = container.parse(container.from_dict(fields))
    assert ids.format_container_id(fields) == ids.format_container_id(message) == text
    assert ids.parse_attempt_id(ids.format_attempt_id(message.app_attempt_id)) == fields["app_attempt_id"]
    assert ids.get_application_id(text) == ids.format_application_id(message.app_attempt_id.application_id)


def test_parse_container_id_epoch_is_stored_above_bit_40():
    assert ids.parse_container_id("container_e01_1_0001_01_000002")["id"] == 1099511627778


def test_parse_application_id_invalid_text_raises_with_example():
    with pytest.raises(YarnsniffError, match="like application_"):
        ids.parse_application_id("application_12")
