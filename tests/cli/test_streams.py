"""Failing standard streams, and signals while an output file is incomplete."""

import signal
import subprocess
import time

import pytest

from tests.support import CAPTURES, COMMAND

INCIDENT = CAPTURES / "incidents" / "response-id-ahead.pcap"


def run_redirected(redirection, *arguments):
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", *COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("redirection", [">&-", ">/dev/full"])
@pytest.mark.parametrize(
    "arguments",
    [
        "--help",
        "read CAPTURE",
        "stats CAPTURE",
        "sessions CAPTURE",
        "diagnose --html - CAPTURE",
        "extract -o - CAPTURE",
        "export --pcapng - CAPTURE",
        "replay --dry-run CAPTURE",
        "serve --listen 127.0.0.1:0 CAPTURE",
        "schema show allocate",
    ],
)
def test_command_unwritable_stdout_prints_one_line_and_exits_2(redirection, arguments):
    result = run_redirected(
        redirection, *(INCIDENT if word == "CAPTURE" else word for word in arguments.split())
    )
    assert (result.returncode, result.stderr.count("\n")) == (2, 1), result.stderr
    assert result.stderr.startswith("Error: standard output: ")


@pytest.mark.parametrize(("redirection", "exit_code"), [("2>&-", 0), ("2>/dev/full", 2)])
def test_read_unwritable_stderr_still_prints_calls(redirection, exit_code):
    result = run_redirected(redirection, "read", INCIDENT)
    assert (result.returncode, "allocate" in result.stdout) == (exit_code, True)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("arguments", ["export --pcapng", "diagnose --html"])
def test_output_file_termination_signal_removes_partial_file(tmp_path, arguments, signal_number):
    command = ["env", "--default-signal", *COMMAND, *arguments.split(), tmp_path / "out", "-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
        process.stdin.write(INCIDENT.read_bytes())
        process.stdin.flush()
        while not list(tmp_path.glob(".*/out")):
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(signal_number)
        assert process.wait(60) == 130
    assert list(tmp_path.iterdir()) == []
