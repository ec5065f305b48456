"""Tests of RFC 4121 token layouts that Java never sends, built with scapy's encryption."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scapy.libs.rfc3961 import Key

from yarnsniff.wire.sasl import gss, gss_ciphers, unwrap_errors
from yarnsniff.wire.sasl.handshake import SaslHandshake, UnwrapError

KEYS = [Key(enctype, bytes(range(size))) for enctype, size in {17: 16, 18: 32, 19: 16, 20: 32}.items()]
CLIENT_SEAL = 24


def build_header(flags, extra, rotation):
    return bytes([5, 4, flags, 0xFF, 0, extra, 0, rotation]) + (7).to_bytes(8, "big")


def rotate_right(content, count):
    count %= len(content)
    return content[-count:] + content[:-count]


def unwrap_token(key, token, from_client=True):
    return gss_ciphers.create_unwrapper(key, from_client)(gss.parse_wrap_token(token))


@given(st.sampled_from(KEYS), st.binary(max_size=70), st.integers(0, 16), st.integers(0, 255))
def test_unwrap_with_any_filler_and_rotation_returns_message(key, message, filler, rotation):
    ciphertext = key.encrypt(CLIENT_SEAL, message + bytes(filler) + build_header(2, filler, 0))
    assert (
        unwrap_token(key, build_header(2, filler, rotation) + rotate_right(ciphertext, rotation)) == message
    )
    checksum = key.make_checksum(CLIENT_SEAL, message + build_header(0, 0, 0))
    signed = build_header(0, len(checksum), rotation) + rotate_right(message + checksum, rotation)
    assert unwrap_token(key, signed) == SaslHandshake().unwrap(signed, from_client=True) == message


def test_unwrap_with_wrong_direction_or_header_reports_bad_mac():
    key = KEYS[0]
    ciphertext = key.encrypt(CLIENT_SEAL, b"message" + build_header(2, 0, 0))
    for token, from_client in (
        (build_header(2, 0, 0) + ciphertext, False),
        (build_header(2, 1, 0) + ciphertext, True),
    ):
        with pytest.raises(UnwrapError, match=unwrap_errors.BAD_MAC):
            unwrap_token(key, token, from_client)


@given(st.sampled_from([*KEYS, Key(16, bytes(range(24))), Key(23, bytes(16))]), st.booleans(), st.data())
def test_unwrap_of_random_content_reports_bad_mac(key, encrypted, data):
    rfc1964_header = bytes.fromhex("607f06092a864886f71201020202011100") + (
        b"\x10\x00" if encrypted else b"\xff\xff"
    )
    token = data.draw(st.sampled_from([build_header(2 * encrypted, 0, 0), rfc1964_header])) + data.draw(
        st.binary(max_size=99)
    )
    with pytest.raises(UnwrapError, match=unwrap_errors.BAD_MAC):
        unwrap_token(key, token)
