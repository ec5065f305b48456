"""Framing and authentication. An invalid client is rejected and reported, and the next one is served."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.replay.helpers import REGISTER, build_allocate, build_session_from_calls, load_recorded_session
from tests.replay.server.helpers import run_with_client
from yarnsniff.replay.rpc.login import TokenLogin
from yarnsniff.replay.session.bodies import IDS_AS_FIELDS, TOKEN_TYPE, encode_body
from yarnsniff.replay.session.model import get_session_methods
from yarnsniff.schema.encoding import read_fields, read_varint
from yarnsniff.wire import v9
from yarnsniff.wire.events import SaslAuth, SaslMessage

PLAIN, SASL = v9.write_preamble(False), v9.write_preamble(True)
METHODS = sorted(get_session_methods("v9"))


async def send_and_receive(address, data):
    reader, writer = await asyncio.open_connection(*address)
    writer.write(data)
    writer.write_eof()
    received = await reader.read()
    writer.close()
    return received


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"GET / HTTP/1.1\r\n\r\n", "does not use Hadoop RPC"),
        (b"hrpc\x08\x50\x00", "RPC version 8"),
        (PLAIN + (129 << 20).to_bytes(4) + v9.write_ping(bytes(16))[4:], "longer than the limit of 128 MiB"),
        (PLAIN + b"\0\0\0\0", "no header"),
        (PLAIN + b"\0\0\0\3\2\xff\xff", "does not parse"),
        (
            SASL + v9.write_sasl(SaslMessage("INITIATE", b"x", (SaslAuth("KERBEROS", "GSSAPI"),)), True),
            "other than",
        ),
        (
            SASL + v9.write_sasl(SaslMessage("INITIATE", b"x", (SaslAuth("TOKEN", "DIGEST-MD5"),)), True),
            "malformed",
        ),
    ],
)
def test_connection_invalid_start_gets_fatal_with_cause(data, cause):
    async def run_client(am):
        _, response = v9.Version9().read_server_frame(await send_and_receive(am.get_address("rm"), data), 0)
        assert response.status == "FATAL"
        assert cause in response.error
        assert cause in am.problems[0]
        assert (await am.register()).ok

    run_with_client(build_session_from_calls(REGISTER), run_client)


def test_connection_foreign_token_is_rejected():
    async def run_client(am):
        am.get_client("rm", TokenLogin({"identifier": "AAAA", "password": "AAAA"}))
        answer = await am.register()
        assert (answer.status, answer.has_exception("InvalidToken")) == ("FATAL", True)

    run_with_client(build_session_from_calls(REGISTER), run_client)


def test_response_header_has_client_id_of_its_request():
    """Hadoop's `Server.setupResponse` sets the header's `clientId` to that of the call."""
    protocol = get_session_methods("v9")["allocate"].protocol
    calls = [(b"A" * 16, "registerApplicationMaster"), (b"B" * 16, "allocate"), (b"C" * 16, "unknownMethod")]

    async def run_client(am):
        reader, writer = await asyncio.open_connection(*am.get_address("rm"))
        frames = (
            v9.write_request(call_id, client_id, protocol, method, b"")
            for call_id, (client_id, method) in enumerate(calls)
        )
        writer.write(PLAIN + b"".join(frames))
        client_ids = {}
        for _ in calls:
            frame = await reader.readexactly(int.from_bytes(await reader.readexactly(4)))
            size, offset = read_varint(frame, 0)
            header = {number: value for number, _, value in read_fields(frame[offset : offset + size])}
            client_ids[header[1]] = header[7]  # callId and clientId in RpcResponseHeaderProto
        writer.close()
        assert client_ids == {0: b"A" * 16, 1: b"B" * 16, 2: b"C" * 16}

    run_with_client(build_session_from_calls(REGISTER, build_allocate()), run_client)


def encode_requests(session):
    rules = {**IDS_AS_FIELDS, TOKEN_TYPE: lambda _: {}, "ContainerLaunchContextProto": lambda _: {}}
    return [
        (step.method, encode_body(get_session_methods("v9")[step.method].request_type, step.request, rules))
        for step in session.steps
    ]


def overwrite_bytes(request, offset, data):
    method, body = request
    return method, body[:offset] + data + body[offset + len(data) :]


@given(st.data())
def test_server_arbitrary_body_gets_response(data):
    session = load_recorded_session("3.4.2-shell.pcap")
    valid = st.sampled_from(encode_requests(session))
    corrupt = st.builds(overwrite_bytes, valid, st.integers(0, 99), st.binary(max_size=2))
    arbitrary = st.tuples(st.sampled_from(METHODS), st.binary(max_size=8))
    calls = data.draw(st.lists(valid | corrupt | arbitrary, min_size=10, max_size=40))

    async def run_client(am):
        await am.register()
        for method, body in calls:
            operation = get_session_methods("v9")[method]
            reply = await am.get_client(operation.role).call(method, operation, body)
            assert reply.answer.ok or reply.answer.error.startswith("yarnsniff serve cannot answer")

    run_with_client(session, run_client)
