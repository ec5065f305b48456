import base64
import os
import pty
import subprocess
import sys

import pytest

import yarnsniff
from tests.dissect.traffic import SyntheticConnection, load_segments, write_capture
from tests.support import CANARY, CAPTURES, COMMAND, comparable, json_lines, run, truth
from yarnsniff.wire import v9
from yarnsniff.wire.events import Response

SHELL, FAILURES = CAPTURES / "3.4.2-shell.pcap", CAPTURES / "3.4.2-failures.pcap"
CLIENT_PROTOCOL = "org.apache.hadoop.yarn.api.ApplicationClientProtocolPB"
READABLE = sorted(
    path
    for path in [*CAPTURES.glob("*.pcap*"), *CAPTURES.glob("releases/*.pcap")]
    if "privacy" not in path.name
)


def iter_secrets(value):
    if isinstance(value, dict):
        for name, item in value.items():
            is_secret = name in ("password", "bytes", "tokens", "client_to_am_token_master_key")
            yield from [item] if is_secret and isinstance(item, str) else iter_secrets(item)
    elif isinstance(value, list):
        for item in value:
            yield from iter_secrets(item)


@pytest.mark.parametrize("capture", READABLE, ids=lambda path: path.name)
def test_read_json_matches_hadoops_decoding(capture):
    result = run("read", "--json", "--show-secrets", capture)
    assert result.returncode == 0
    assert comparable(json_lines(result.stdout)) == comparable(truth(capture))


@pytest.mark.parametrize("capture", [SHELL, FAILURES, CAPTURES / "3.4.2-kerberos-integrity.pcap"])
@pytest.mark.parametrize("format_options", [[], ["-v"], ["--json"]])
def test_read_default_output_has_no_secret(capture, format_options):
    result = run("read", *format_options, capture)
    secrets = {secret for secret in iter_secrets(truth(capture)) if len(base64.b64decode(secret)) >= 8}
    assert secrets
    assert not [secret for secret in [CANARY, *secrets] if secret in result.stdout + result.stderr]


def test_read_lines_are_aligned_with_yarn_id_format():
    result = run("read", SHELL)
    lines = result.stdout.splitlines()
    assert len(lines) == len(truth(SHELL))
    assert len({line.index(" > ") for line in lines}) == 1
    assert lines == sorted(lines, key=lambda line: line[:12])
    assert any("granted 1 (container_1799095437419_0001_01_000002)" in line for line in lines)
    assert result.stderr == "502 packets, 23 TCP connections (22 Hadoop RPC), 84 calls (1 ERROR)\n"


def test_read_failed_handshake_is_listed_without_a_call():
    listed, as_json = run("read", "--errors", FAILURES), run("read", "--errors", "--json", FAILURES)
    records = json_lines(as_json.stdout)
    assert len([record for record in records if record["method"]]) == 11 + 2 + 3
    assert len(records) == len(listed.stdout.splitlines())
    assert "(handshake failed)" in listed.stdout
    assert "handshake failed at 10.9.0.10:8030: SecretManager$InvalidToken" in as_json.stderr


def test_read_verbose_shows_bodies():
    tree = run("read", "-v", "--method", "startContainers", SHELL).stdout
    assert "key: AppMaster.jar" in tree
    assert "succeeded_requests[0]: container_1799095437419_0001_01_000002" in tree


def test_read_uses_color_only_on_terminal():
    terminal, screen = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "NO_COLOR": ""}
    subprocess.run([*COMMAND, "read", "--errors", SHELL], stdout=screen, env=environment, check=True)
    assert b"\x1b[31mERROR" in os.read(terminal, 4096)
    assert "\x1b" not in run("read", "--errors", SHELL).stdout


@pytest.mark.parametrize("format_options", [[], ["-v"], ["--json"]])
def test_read_escapes_control_characters(tmp_path, format_options):
    control_text, wire = "a\x1b[2J\r\x07b", SyntheticConnection()
    wire.send(
        True, v9.write_preamble(False) + v9.write_request(1, bytes(16), control_text, control_text, b"")
    )
    wire.send(
        False, v9.write_response(Response(1, 0, "ERROR", None, 0, control_text, control_text), bytes(16))
    )
    result = subprocess.run(
        [*COMMAND, "read", *format_options, write_capture(tmp_path, wire.close())], capture_output=True
    )
    assert b"ERROR" in result.stdout
    assert not set(b"\x1b\r\x07") & set(result.stdout + result.stderr)


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_read_closed_pipe_exits_quietly(monkeypatch, unbuffered):
    monkeypatch.setenv("PYTHONUNBUFFERED", unbuffered)
    command = [*COMMAND, "read", "--json", CAPTURES / "3.4.2-lossy.pcap.xz"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as read:
        read.stdout.readline()
        read.stdout.close()
        assert (read.stderr.read(), read.wait()) == (b"", 0)


def test_read_from_pipe_prints_calls_before_eof():
    with subprocess.Popen([*COMMAND, "read", "-"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as read:
        read.stdin.write(SHELL.read_bytes()[:40_000])
        read.stdin.flush()
        assert b"registerNodeManager" in read.stdout.readline()
        read.communicate()


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "No such file"), (b"", "empty"), (b"just some words\n" * 9, "not a capture")],
)
def test_read_invalid_file_prints_one_line(tmp_path, content, cause):
    path = tmp_path / "bad.pcap"
    if content is not None:
        path.write_bytes(content)
    result = run("read", path)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert cause in result.stderr


def test_read_empty_capture_is_reported(tmp_path):
    wire = SyntheticConnection()
    wire.send(True, b"GET / HTTP/1.1\r\n\r\n")
    for segments, expected_message in (([], "No packets"), (wire.close(), "no calls")):
        result = run("read", write_capture(tmp_path, segments))
        assert (result.returncode, result.stdout) == (0, "")
        assert expected_message in result.stderr


@pytest.mark.parametrize("format_options", [[], ["--json"], ["--json", "--user", "alice"]])
def test_read_output_is_independent_of_job_count(long_capture, format_options):
    baseline, *others = (run("read", *format_options, "--jobs", jobs, long_capture) for jobs in (1, 2, 5))
    assert baseline.stdout.count("\n") > 1000
    for other in others:
        assert other.stdout == baseline.stdout
        assert other.stderr == baseline.stderr


def test_read_legacy_dialects_are_independent_of_job_count(long_capture):
    captures = [long_capture, *(CAPTURES / "legacy").glob("*.pcap")]
    baseline, other = (run("read", "--json", "--jobs", jobs, *captures) for jobs in (1, 3))
    assert "AvroRpcEngine" in baseline.stdout
    assert (other.stdout, other.stderr) == (baseline.stdout, baseline.stderr)


@pytest.fixture(scope="module")
def long_capture(tmp_path_factory):
    """More batches than the ordering window holds: real captures one after another."""
    segments, start = [], 0.0
    for copy in range(4):
        for name in (
            "3.4.2-lossy.pcap.xz",
            "3.4.2-midstream.pcap.xz",
            "3.4.2-failures.pcap",
            "3.4.2-shell.pcap",
        ):
            part, network = load_segments(name), bytes([20 + copy, len(name)])
            shift = start - part[0].time + 1e9
            segments += [
                each._replace(flow=network + each.flow[2:4] + network + each.flow[6:], time=each.time + shift)
                for each in part
            ]
            start += part[-1].time - part[0].time + 1
    return write_capture(tmp_path_factory.mktemp("long"), segments)


def test_python_api_matches_json_records():
    reader = yarnsniff.read(FAILURES)
    records = json_lines(run("read", "--json", FAILURES).stdout)
    for call, record in zip(reader, [record for record in records if record["method"]], strict=True):
        assert {key: getattr(call, key) for key in record} == record
    assert reader.account.calls == len(truth(FAILURES))


def run_with_pipe(capture, *arguments):
    with subprocess.Popen(["cat", capture], stdout=subprocess.PIPE) as producer:
        result = subprocess.run(
            [*COMMAND, "read", *arguments, "-"], stdin=producer.stdout, capture_output=True
        )
    return result.stdout, result.stderr


@pytest.mark.parametrize("name", ["3.4.2-failures.pcap", "legacy/mr279-avro-v4.pcap"])
def test_read_pipe_is_independent_of_job_count(name):
    baseline, other = (run_with_pipe(CAPTURES / name, "--json", "--jobs", jobs) for jobs in "13")
    assert baseline[0].count(b"\n") > 20
    assert other == baseline


def test_read_pipe_with_keytab_equals_file():
    capture = CAPTURES / "3.4.2-kerberos-privacy.pcap"
    arguments = ["--json", "--keytab", capture.with_suffix(".yarn.keytab"), "--jobs", "3"]
    baseline = run("read", *arguments, capture)
    assert '"method":"allocate"' in baseline.stdout  # its password is on another connection
    assert run_with_pipe(capture, *arguments) == (baseline.stdout.encode(), baseline.stderr.encode())


@pytest.mark.parametrize("is_piped", [False, True], ids=["shards", "replicas"])
def test_read_invalid_bodies_are_counted_once_for_any_job_count(tmp_path, is_piped):
    segments = []
    for port in range(40000, 40006):
        wire = SyntheticConnection(client_port=port)
        request = v9.write_request(0, bytes(16), CLIENT_PROTOCOL, "getQueueInfo", b"\x0a\x7f")
        wire.send(True, v9.write_preamble(False) + request)
        segments += wire.close()
    path, options = write_capture(tmp_path, sorted(segments, key=lambda s: s[6])), ["--json", "--jobs", "3"]
    summary = run_with_pipe(path, *options)[1].decode() if is_piped else run("read", *options, path).stderr
    assert "  6  calls with a body that does not parse" in summary


def test_read_large_concatenation_is_merged(tmp_path):
    """It is large enough to be scanned in the background. Unmerged, each call would be listed four times."""
    path = tmp_path / "all.pcap"
    path.write_bytes(FAILURES.read_bytes() * (1 + (1 << 20) // FAILURES.stat().st_size))
    assert (
        comparable(json_lines(run("read", "--json", path).stdout)).keys()
        == comparable(truth(FAILURES)).keys()
    )
    assert run("read", path).stdout == run("read", FAILURES).stdout


def test_read_module_does_not_import_dissector():
    program = "import sys, yarnsniff.cli.read; print('yarnsniff.dissect' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


def test_read_error_of_packet_reader_is_one_line(tmp_path):
    path = tmp_path / "text.pcap"
    path.write_text("not a capture\n")
    result = run("read", "--jobs", 2, path)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert "but text" in result.stderr
