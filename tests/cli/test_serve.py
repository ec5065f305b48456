import signal
import socket
import subprocess
from pathlib import Path

import pytest

from tests.replay.helpers import INCIDENTS, REGISTER, format_session
from tests.replay.server.helpers import serve_in_subprocess
from tests.support import CAPTURES, COMMAND, run
from yarnsniff.replay.session.model import get_session_methods
from yarnsniff.replay.target import Address
from yarnsniff.wire import v9

CAPTURE = INCIDENTS / "response-id-ahead.pcap"
SCHEDULER = "yarn.resourcemanager.scheduler.address"


def connect(address):
    return socket.create_connection(Address.parse(address, 0), timeout=60)


def send_request(connection, method):
    connection.sendall(v9.write_request(0, b"", get_session_methods("v9")["allocate"].protocol, method, b""))
    return connection.recv(1 << 16)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_serve_signal_with_connected_client_prints_summary(signal_number):
    with (
        serve_in_subprocess(CAPTURE) as server,
        connect(server.listening["settings"][SCHEDULER]) as connection,
    ):
        tokens = Path(server.environment["HADOOP_TOKEN_FILE_LOCATION"])
        assert tokens.stat().st_mode & 0o777 == 0o600
        connection.sendall(v9.write_preamble(False))
        send_request(connection, "registerApplicationMaster")
        send_request(connection, "rewind")
        assert server.stop(signal_number) == 1
    assert [(event["method"], event["lines"], bool(event["problem"])) for event in server.events] == [
        ("registerApplicationMaster", [2], False),
        ("rewind", [], True),
    ]
    assert server.closed == {"event": "closed", "calls": 2, "unanswered": 1, "refused": 0}
    assert server.stderr.splitlines()[0] == "2 calls, 1 that the recording could not answer"
    assert "Traceback" not in server.stderr
    assert not tokens.parent.exists()


def test_serve_text_output_has_settings_and_escapes_client_text(tmp_path):
    session = tmp_path / "session.jsonl"
    session.write_text(format_session(REGISTER))
    arguments = [
        *COMMAND,
        "serve",
        session,
        "--listen",
        "127.0.0.1:0",
        "--token-file",
        tmp_path / "am.tokens",
    ]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, encoding="utf-8") as process:
        try:
            banner = dict(
                line.strip().partition("=")[::2]
                for line in iter_lines_through(process.stdout, "NM_HTTP_PORT")
            )
            with connect(banner[SCHEDULER]) as connection:
                connection.sendall(v9.write_preamble(False))
                send_request(connection, "\x1b[2J")
        finally:
            process.terminate()
        output = process.stdout.read()
    assert Path(banner["export HADOOP_TOKEN_FILE_LOCATION"]).read_bytes().startswith(b"HDTS")
    assert "CANNOT ANSWER: unsupported method \\x1b[2J" in output
    assert "\x1b" not in output


def iter_lines_through(lines, marker):
    for line in lines:
        yield line
        if marker in line:
            return


def test_serve_port_in_use_is_reported():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        result = run("serve", CAPTURE, "--listen", "127.0.0.1:0", "--scheduler-port", port, timeout=60)
    assert result.returncode == 2
    assert f"cannot listen on 127.0.0.1:{port} as the scheduler port: address already in use" in result.stderr


def test_serve_nonlocal_address_is_reported():
    result = run("serve", CAPTURE, "--listen", "192.0.2.1:0", timeout=60)
    assert result.returncode == 2
    assert "cannot listen on 192.0.2.1:0 as the client port: cannot assign requested address" in result.stderr


def test_serve_token_file_never_overwrites_input(tmp_path):
    session = tmp_path / "session.jsonl"
    session.write_text(format_session(REGISTER))
    result = run("serve", session, "--listen", "127.0.0.1:0", "--token-file", session, timeout=60)
    assert (result.returncode, session.read_text()) == (2, format_session(REGISTER))


def test_serve_old_rpc_version_is_rejected():
    capture = CAPTURES / "legacy/2.0.5-v8.pcap"
    result = run("serve", capture, "--app", 1, "--listen", "127.0.0.1:0", timeout=60)
    assert result.returncode == 2
    assert "RPC version 8" in result.stderr.splitlines()[-1]
