"""Tests of the readers that codecs share. Expected bytes follow WritableUtils and the protobuf guide."""

import pytest

from yarnsniff.schema import BodyError
from yarnsniff.schema.byte_reader import ByteReader, IncompleteDataError, encode_vint
from yarnsniff.wire.varint import read_complete_fields

MESSAGE = b"\x08\x96\x01\x12\x07testing"  # field 1 is 150, and field 2 is "testing"


@pytest.mark.parametrize(
    ("value", "encoded"),
    [
        (0, "00"),
        (127, "7f"),
        (-112, "90"),
        (128, "8f80"),
        (256, "8e0100"),
        (-113, "8770"),
        (2**63 - 1, "887fffffffffffffff"),
        (-(2**63), "807fffffffffffffff"),
    ],
)
def test_vint_at_size_boundaries_matches_writable_utils(value, encoded):
    assert encode_vint(value).hex() == encoded
    reader = ByteReader(bytes.fromhex(encoded))
    assert (reader.read_vint(), reader.remaining_bytes) == (value, 0)


def test_read_varint_when_truncated_reports_required_length():
    with pytest.raises(IncompleteDataError) as raised:
        ByteReader(b"\x00\x96", 1).read_varint()
    assert raised.value.required_length == 3


@pytest.mark.parametrize(
    ("length", "expected"),
    [(0, {}), (2, {1: None}), (3, {1: 150}), (8, {1: 150, 2: None}), (12, {1: 150, 2: b"testing"})],
)
def test_read_fields_when_truncated_returns_started_fields(length, expected):
    reader = ByteReader(MESSAGE[:length])
    assert reader.read_fields(len(MESSAGE)) == expected
    assert reader.offset == len(MESSAGE)


@pytest.mark.parametrize("length", [8, 12])
def test_read_fields_with_field_past_message_end_raises_error(length):
    with pytest.raises(BodyError, match="does not fit"):
        ByteReader(MESSAGE[:length]).read_fields(len(MESSAGE) - 1)


def test_read_complete_fields_when_truncated_omits_partial_field():
    assert read_complete_fields(b"\x0c" + MESSAGE[:8], 0) == (MESSAGE[:3], 13)
