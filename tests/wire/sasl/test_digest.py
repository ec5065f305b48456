"""Tests of DIGEST-MD5 against the JDK's implementation, which Hadoop uses, and of the passive observer."""

import subprocess
from base64 import b64decode, b64encode
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from yarnsniff.lab import jvm
from yarnsniff.wire.events import SaslAuth, SaslMessage
from yarnsniff.wire.sasl import unwrap_errors
from yarnsniff.wire.sasl.digest import (
    AUTHENTICATION,
    INTEGRITY,
    PRIVACY,
    DigestClient,
    DigestError,
    DigestResponse,
    DigestServer,
)
from yarnsniff.wire.sasl.digest_layer import CIPHERS
from yarnsniff.wire.sasl.handshake import SaslHandshake, UnwrapError

IDENTIFIER, PASSWORD = b"\x00\xffan identifier", b"\xfe a password"
QOPS = {AUTHENTICATION: "auth", INTEGRITY: "auth-int", PRIVACY: "auth-conf"}
LAYERS = [(INTEGRITY, "3des"), *((PRIVACY, cipher) for cipher in CIPHERS)]
MESSAGES = [bytes(range(size)) for size in range(1, 18)] + [b"long" * 20_000]


class JavaPeer:
    def __init__(self, process):
        self.process = process

    def send_line(self, line):
        print(line, file=self.process.stdin, flush=True)

    def send(self, data):
        self.send_line(b64encode(data).decode())

    def receive(self):
        return b64decode(self.process.stdout.readline())

    def assert_echoes(self, layer):
        for message in MESSAGES if layer else ():
            self.send(layer.wrap(message))
            assert layer.unwrap(self.receive()) == message
        self.send(b"")


@pytest.fixture(scope="module")
def java():
    source = Path(__file__).with_name("DigestPeer.java")
    command = [
        jvm.get_home() / "bin/java",
        "-XX:TieredStopAtLevel=1",
        source,
        *map(b64encode, (IDENTIFIER, PASSWORD)),
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield JavaPeer(process)


def limit_ciphers(challenge, cipher):
    return challenge.replace(",".join(CIPHERS).encode(), cipher.encode())


@pytest.mark.needs("jdk17")
@pytest.mark.parametrize(("protection", "cipher"), [(AUTHENTICATION, "3des"), *LAYERS])
class TestJdkInteroperability:
    def test_client_with_jdk_server_exchanges_messages(self, java, protection, cipher):
        java.send_line(f"server {QOPS[protection]} {cipher}")
        client = DigestClient(limit_ciphers(java.receive(), cipher), IDENTIFIER, PASSWORD)
        assert client.protection == protection
        assert DigestResponse(client.response).cipher == (cipher if protection == PRIVACY else None)
        java.send(client.response)
        java.assert_echoes(client.finish(java.receive()))

    def test_server_with_jdk_client_exchanges_messages(self, java, protection, cipher):
        java.send_line(f"client {QOPS[protection]} {cipher}")
        server = DigestServer([protection])
        java.send(server.challenge)
        response = DigestResponse(java.receive())
        assert (response.identifier, response.cipher) == (
            IDENTIFIER,
            cipher if protection == PRIVACY else None,
        )
        success_token, layer = server.accept(response, PASSWORD)
        java.send(success_token)
        java.assert_echoes(layer)


def connect(protection=PRIVACY, cipher="3des", passwords=(PASSWORD,)):
    """Return the client's layer, the server's layer, and a passive observer that knows `passwords`."""
    server = DigestServer([protection])
    client = DigestClient(limit_ciphers(server.challenge, cipher), IDENTIFIER, PASSWORD)
    success_token, layer = server.accept(DigestResponse(client.response), PASSWORD)
    observer = SaslHandshake(SimpleNamespace(iter_passwords=lambda identifier: passwords))
    observer.observe(
        SaslMessage("INITIATE", client.response, (SaslAuth("TOKEN", "DIGEST-MD5"),)), from_client=True
    )
    return client.finish(success_token), layer, observer


def try_unwrap(observer, token):
    try:
        return observer.unwrap(token, from_client=True)
    except UnwrapError as error:
        return str(error)


def test_handshake_with_wrong_password_fails_on_both_sides():
    server = DigestServer()
    client = DigestClient(server.challenge, IDENTIFIER, b"another")
    response = DigestResponse(client.response)
    with pytest.raises(DigestError, match="client's DIGEST-MD5 response does not match"):
        server.accept(response, PASSWORD)
    with pytest.raises(DigestError, match="rspauth does not match"):
        client.finish(b"rspauth=" + response.compute_response_digest(PASSWORD, from_client=False))


def test_server_rejects_other_nonce_or_weaker_qop():
    server = DigestServer([PRIVACY])
    for challenge in DigestServer([PRIVACY]).challenge, server.challenge.replace(b"auth-conf", b"auth"):
        with pytest.raises(DigestError, match="the challenge did not offer"):
            server.accept(DigestResponse(DigestClient(challenge, IDENTIFIER, PASSWORD).response), PASSWORD)


def test_client_selects_strongest_common_qop():
    challenge = DigestServer([AUTHENTICATION, INTEGRITY]).challenge
    assert DigestClient(challenge, IDENTIFIER, PASSWORD).protection == INTEGRITY
    with pytest.raises(DigestError, match="no protection among privacy"):
        DigestClient(challenge, IDENTIFIER, PASSWORD, protections=[PRIVACY])


def test_unwrap_rejects_replayed_token():
    client, server, _ = connect(INTEGRITY)
    token = client.wrap(b"once")
    assert server.unwrap(token) == b"once"
    with pytest.raises(DigestError, match="out of sequence"):
        server.unwrap(token)


@given(st.sampled_from(LAYERS), st.binary(min_size=1, max_size=40), st.integers(0, 10**6))
def test_unwrap_with_any_flipped_bit_reports_bad_mac(layer, message, bit):
    client, _, observer = connect(*layer)
    token = bytearray(client.wrap(message))
    token[bit // 8 % len(token)] ^= 1 << bit % 8
    assert try_unwrap(observer, bytes(token)) == unwrap_errors.BAD_MAC


@pytest.mark.parametrize(
    ("protection", "cipher", "expected"),
    [
        (INTEGRITY, "3des", [b"1", b"2", b"3"]),
        (PRIVACY, "3des", [unwrap_errors.CAPTURE_GAP, b"2", b"3"]),
        (PRIVACY, "rc4", [unwrap_errors.CAPTURE_GAP] * 3),
    ],
)
def test_observer_after_gap_recovers_unless_cipher_is_rc4(protection, cipher, expected):
    client, _, observer = connect(protection, cipher)
    assert try_unwrap(observer, client.wrap(b"before")) == b"before"
    client.wrap(b"lost")
    observer.on_gap(from_client=True)
    assert [try_unwrap(observer, client.wrap(message)) for message in (b"1", b"2", b"3")] == expected


def test_observer_with_late_password_decrypts_later_tokens():
    passwords = [b"of an earlier attempt"]
    client, _, observer = connect(passwords=passwords)
    assert try_unwrap(observer, client.wrap(b"early" * 9)) == unwrap_errors.NO_PASSWORD
    passwords.append(PASSWORD)
    assert try_unwrap(observer, client.wrap(b"late")) == b"late"
