import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.schema.helpers import get_yarn_type, load_reference_bodies
from yarnsniff.schema import MASK, BodyError
from yarnsniff.schema.encoding import encode_delimited_field
from yarnsniff.schema.masking.overwrite import overwrite_secrets, overwrite_text
from yarnsniff.schema.secrets import mask_text


def assert_matches_masked_json(overwritten, masked):
    """Assert that the `overwritten` body, read without masking, matches the original's `masked` JSON."""
    if isinstance(masked, dict):
        assert overwritten.keys() == masked.keys()
        for name in masked:
            assert_matches_masked_json(overwritten[name], masked[name])
    elif isinstance(masked, list):
        for pair in zip(overwritten, masked, strict=True):
            assert_matches_masked_json(*pair)
    elif masked == MASK:
        assert set(overwritten) <= set("* ") or overwritten.replace("Kioq", "") in ("", "Kg==", "Kio=")
    elif isinstance(masked, str):
        assert overwritten.replace("*", "").split() == masked.replace(MASK, "").replace("*", "").split()
    else:
        assert overwritten == masked


def test_overwrite_secrets_real_body_matches_masked_json():
    for body_type, fields in load_reference_bodies():
        body = body_type.from_dict(fields)
        cleaned = overwrite_secrets(body_type.descriptor, body)
        assert len(cleaned) == len(body)
        if cleaned != body or b"<masked>" in body_type.to_json(body):
            assert_matches_masked_json(body_type.to_dict(cleaned, show_secrets=True), body_type.to_dict(body))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (b"user=bob password=hunter2 port=1", b"user=bob password=******* port=1"),
        ("é secret=é, pwd=x".encode(), "é secret=*** pwd=*".encode()),
        (b"not \xff\xfe UTF-8", b"not ** UTF-8"),
        (b"jdbc://bob:a@b@host/db", b"jdbc://*******@host/db"),
        (b"nothing to hide", b"nothing to hide"),
    ],
)
def test_overwrite_text_with_secret_keeps_offsets(text, expected):
    assert overwrite_text(text) == expected


@given(st.lists(st.sampled_from(["password=", "x9", " ", "\n", "'", "é", "cmd: ", "://", "@", MASK])))
def test_overwrite_text_any_input_shows_no_more_than_mask_text(parts):
    text = "".join(parts)
    cleaned = overwrite_text(text.encode())
    masked_bytes = iter(mask_text(text).encode())
    assert len(cleaned) == len(text.encode())
    assert all(byte in masked_bytes for byte in cleaned.translate(None, b"* "))


def test_overwrite_secrets_duplicate_key_raises():
    pair = (
        encode_delimited_field(1, b"PASSWORD")
        + encode_delimited_field(2, b"hunter2")
        + encode_delimited_field(1, b"PATH")
    )
    with pytest.raises(BodyError, match="twice"):
        overwrite_secrets(get_yarn_type("ContainerLaunchContext").descriptor, encode_delimited_field(4, pair))


def test_overwrite_secrets_reused_field_is_masked_as_former_type():
    status = encode_delimited_field(3, b"password=hunter2") + b"\x20\x01"
    cleaned = overwrite_secrets(
        get_yarn_type("RegisterNodeManagerRequest").descriptor, encode_delimited_field(6, status)
    )
    assert cleaned == encode_delimited_field(6, status.replace(b"hunter2", b"*******"))


def test_overwrite_secrets_deep_nesting_raises():
    body = b""
    for _ in range(150):
        body = encode_delimited_field(4, body)
    with pytest.raises(BodyError, match="nested"):
        overwrite_secrets(get_yarn_type("SerializedException").descriptor, body)
