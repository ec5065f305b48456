"""The output of each analysis is the same with one process and with several."""

import subprocess

import pytest

from tests.dissect.traffic import SyntheticConnection, write_capture
from tests.support import CAPTURES, COMMAND, run
from yarnsniff.wire import v9

CLIENT_PROTOCOL = "org.apache.hadoop.yarn.api.ApplicationClientProtocolPB"
FAILURES, AVRO = CAPTURES / "3.4.2-failures.pcap", CAPTURES / "legacy/mr279-avro-v4.pcap"
PAGE = ["diagnose", "--html", "-"]


def run_with_job_counts(*arguments):
    """Assert that one job and three give the same output, and return the process."""
    serial, parallel = (run(*arguments, "--jobs", jobs) for jobs in (1, 3))
    assert serial.returncode in (0, 1), serial.stderr
    assert serial.stdout
    assert (parallel.stdout, parallel.stderr, parallel.returncode) == (
        serial.stdout,
        serial.stderr,
        serial.returncode,
    )
    return serial


@pytest.mark.parametrize(
    "arguments",
    [
        PAGE,
        [*PAGE, "--failures"],
        ["timeline", "--json", "--app", "2"],
        ["sessions", "--json", "--errors"],
        ["stats", "--fields"],
        ["stats", "--by", "queue"],
        ["extract", "--app", "2"],
        ["extract", "--cluster"],
    ],
    ids=" ".join,
)
def test_command_with_three_jobs_equals_one_job(arguments):
    run_with_job_counts(*arguments, FAILURES)


def test_diagnose_with_legacy_dialect_equals_one_job():
    run_with_job_counts(*PAGE, FAILURES, AVRO)


def test_diagnose_with_avro_in_pipe_equals_one_job():
    serial, parallel = (
        subprocess.run([*COMMAND, *PAGE, "--jobs", jobs, "-"], input=AVRO.read_bytes(), capture_output=True)
        for jobs in "13"
    )
    assert b"submitApplication" in serial.stdout
    assert (parallel.stdout, parallel.stderr) == (serial.stdout, serial.stderr)


def test_diagnose_with_invalid_bodies_counts_each_once(tmp_path):
    wire = SyntheticConnection()
    requests = (
        v9.write_request(call_id, bytes(16), CLIENT_PROTOCOL, "getQueueInfo", b"\x0a\x7f")
        for call_id in range(6)
    )
    wire.send(True, v9.write_preamble(False) + b"".join(requests))
    process = run_with_job_counts(*PAGE, write_capture(tmp_path, wire.close()))
    assert "  6  calls with a body that does not parse" in process.stderr
