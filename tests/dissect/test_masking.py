"""Secrets that a capture repeats, in every output."""

import html
import json
import re
import shlex
import string
import zlib
from base64 import b64decode, b64encode
from random import Random
from urllib.parse import quote, quote_plus

import pyarrow.parquet
import pytest
from scapy.sendrecv import sniff

import yarnsniff
from tests.dissect.traffic import SyntheticConnection, dissect, write_capture
from tests.support import CAPTURES, json_lines, run
from yarnsniff.dissect import Dissector, HadoopRPCSession
from yarnsniff.schema import load_era
from yarnsniff.schema.secrets import mask_text
from yarnsniff.wire import v9
from yarnsniff.wire.events import ConnectionContext, Response

REGRESSIONS = CAPTURES / "regressions"
CLIENT_PROTOCOL = "org.apache.hadoop.yarn.api.ApplicationClientProtocolPB"
AM_PROTOCOL = "org.apache.hadoop.yarn.api.ApplicationMasterProtocolPB"
APPLICATION = {"id": 1, "cluster_timestamp": 1799000000000}
ENCODERS = [str, repr, json.dumps, quote, quote_plus, shlex.quote, html.escape, str.upper, "pre{}post".format]


def build_connection(port, protocol, calls):
    """Each call is a method, a request, and a response or an error text."""
    wire = SyntheticConnection(port, time=1799000000 + port)
    wire.send(
        True,
        v9.write_preamble(False) + v9.write_context(bytes(16), ConnectionContext(protocol, "svc_payroll")),
    )
    for call_id, (name, request, result) in enumerate(calls):
        method = load_era("v9").get_method(protocol, name)
        wire.send(
            True, v9.write_request(call_id, bytes(16), protocol, name, method.request_type.from_dict(request))
        )
        if isinstance(result, str):
            response = Response(call_id, 0, "ERROR", None, 0, "java.io.IOException", result)
        else:
            response = Response(call_id, 0, "SUCCESS", method.response_type.from_dict(result), 0)
        wire.send(False, v9.write_response(response, bytes(16)))
    return wire.close()


def build_job(context, diagnostics):
    submission = {"application_id": APPLICATION, "am_container_spec": context}
    container = {"app_attempt_id": {"application_id": APPLICATION, "attemptId": 1}, "id": 2}
    status = {"container_id": container, "state": "C_COMPLETE", "exit_status": 1, "diagnostics": diagnostics}
    am_calls = [
        ("registerApplicationMaster", {}, {}),
        ("allocate", {"response_id": 0}, {"response_id": 1, "completed_container_statuses": [status]}),
        ("allocate", {"response_id": 1}, diagnostics),
        (
            "finishApplicationMaster",
            {"diagnostics": diagnostics, "final_application_status": "APP_FAILED"},
            {},
        ),
    ]
    client_calls = [("submitApplication", {"application_submission_context": submission}, {})]
    return build_connection(1, CLIENT_PROTOCOL, client_calls) + build_connection(2, AM_PROTOCOL, am_calls)


def generate_job(seed):
    """Return the segments of a job whose every secret starts with Zq."""
    random = Random(seed)
    secrets = [
        "Zq"
        + "".join(random.choices(string.ascii_letters + "0123456789(;&'\"<%/\\é ", k=random.randint(6, 40)))
        + "7"
        for _ in range(5)
    ]
    context = {
        "environment": [{"key": "DB_PASSWORD", "value": secrets[0]}, {"key": "COLOUR", "value": secrets[1]}],
        "command": ["python3", "etl.py", "--secret", shlex.quote(secrets[2]), shlex.quote(secrets[3])],
        "localResources": [{"key": "a", "value": {"resource": {"userInfo": f"bob:{secrets[4]}"}}}],
        "service_data": [{"key": "shuffle", "value": b64encode(b"Zqservice7").decode()}],
    }
    lines = [
        f"ValueError: bad {encode(secret)}" for secret in [*secrets, "Zqservice7"] for encode in ENCODERS
    ]
    random.shuffle(lines)
    return build_job(context, "\n".join(lines))


def assert_masked(output):
    assert b"ValueError: bad" in output
    assert re.findall(rb"(?i)bad \S{0,8}zq.{0,60}", output) == []
    assert b"Zqservice" not in output


@pytest.mark.parametrize("seed", range(20))
def test_calls_with_generated_secrets_repeat_none(seed):
    calls = dissect(generate_job(seed), batch_size=1 + seed, dissector=Dissector())
    assert_masked(b"".join(call.to_json() + call.summary.encode() for call in calls))


@pytest.mark.parametrize(
    "arguments",
    [["read", "-v"], ["read", "--json", "--jobs", "3", "--method", "allocate"], ["diagnose", "--json"]],
)
def test_command_with_generated_secrets_prints_none(tmp_path, arguments):
    assert_masked(run(*arguments, write_capture(tmp_path, generate_job(0))).stdout.encode())


@pytest.mark.parametrize(
    "arguments", ["diagnose --html", "export --pcapng", "export --parquet", "extract -o"]
)
def test_output_file_with_generated_secrets_contains_none(tmp_path, arguments):
    path = tmp_path / "output"
    run(*arguments.split(), path, write_capture(tmp_path, generate_job(1)))
    output = path.read_bytes()
    if "parquet" in arguments:
        output = str(pyarrow.parquet.read_table(path).to_pylist()).encode()
    blocks = re.findall(rb'stream" id=".*?">(.*?)<', output)
    assert bool(blocks) == ("html" in arguments)
    assert_masked(output + b"".join(zlib.decompress(b64decode(block)) for block in blocks))


@pytest.mark.parametrize("jobs", [1, 2])
def test_extract_cluster_masks_secret_that_a_later_call_marks(tmp_path, jobs):
    """The submission is so much later that the AM's bodies were converted before its secrets were known."""
    job = generate_job(2)
    submission = [segment for segment in job if segment.time < 1799000002]
    filler = SyntheticConnection(3, time=1799000003)
    for _ in range(300):
        filler.send(True, b"x" * 60_000)
    late_submission = [segment._replace(time=segment.time + 10) for segment in submission]
    path = write_capture(tmp_path, [*job[len(submission) :], *filler.segments, *late_submission])
    assert "Zqservice7" in run("read", "--json", "--method", "allocate", path).stdout
    records = json_lines(run("extract", "--cluster", "--jobs", jobs, path).stdout)
    assert_masked(json.dumps([record for record in records if record.get("method") == "allocate"]).encode())


def test_scapy_layer_with_generated_secrets_shows_none(tmp_path):
    packets = sniff(offline=str(write_capture(tmp_path, generate_job(2))), session=HadoopRPCSession)
    assert_masked("".join(f"{packet.body} {packet.error}" for packet in packets).encode())


@pytest.mark.parametrize(
    "value", ["/usr/lib/jvm/java-17", "true", "com.acme.etl.Main", "svc_payroll", "memory"]
)
def test_diagnostics_with_ordinary_value_stay_readable(value):
    context = {"environment": [{"key": "SETTING", "value": value}], "command": [f"Rscript {value}"]}
    diagnostics = f"Rscript failed with {value}"
    assert (
        dissect(build_job(context, diagnostics), dissector=Dissector())[-1].request["diagnostics"]
        == diagnostics
    )


@pytest.mark.parametrize(
    ("name", "secret", "cause"),
    [
        ("secret-echoed.pcap", b"Zq", b"Unrecognized option: <masked>"),
        ("secret-marked.pcap", b"Zq", b"CalledProcessError"),
        ("long-stderr.pcap", b"Finished task", b"OutOfMemoryError: Java heap space"),
        ("../frameworks/spark-executor-oom.pcap.xz", b"Planted", b"YarnCoarseGrainedExecutorBackend"),
    ],
)
def test_read_of_regression_capture_shows_cause_without_secret(name, secret, cause):
    output = b"".join(call.to_json() for call in yarnsniff.read(REGRESSIONS / name))
    assert secret not in output
    assert cause in output


@pytest.mark.parametrize(
    "template",
    ["['--password', '%s']", "(a.secret.key,%s)", "dbPwd=%s", "password%%3D%s", "beeline -n bob -p %s"],
)
def test_mask_text_with_printed_password_masks_it(template):
    assert "hunter" not in mask_text(template % "hunter")


@pytest.mark.parametrize(
    "text",
    [
        "/bin/bash: line 1: Rscript: command not found",
        "/bin/bash: line 1: venv/bin/python: No such file or directory",
        "token (token for alice: HDFS_DELEGATION_TOKEN owner=alice, renewer=yarn, realUser=) is expired",
        "abfss://jobs@account.dfs.core.windows.net/a.jar",
    ],
)
def test_mask_text_with_cause_keeps_it(text):
    assert mask_text(text) == text


def test_summary_with_scheduling_requests_counts_them():
    request = {
        "scheduling_requests": [{"resourceSizing": {"numAllocations": 3, "resources": {"memory": 512}}}]
    }
    [call] = dissect(build_connection(1, AM_PROTOCOL, [("allocate", request, {})]))
    assert call.summary.startswith("asked 3 (3 x 512 MB)")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("spark-executor-over-memory-limit", '"--executor-id","1"'),
        ("spark-driver-jvm-option", "Invalid thread stack size: -Xss4mb"),
        ("spark-executor-jvm-option", "-javaagent:/opt/jmx/agent.jar"),
        ("tez-input-missing", "vertex=vertex_1799315848731_0002_1_00"),
        ("tez-input-missing", "org.apache.hadoop.mapreduce.lib.input.InvalidInputException: Input path"),
    ],
)
def test_framework_failure_cause_stays_readable(name, text):
    assert any(
        text in call.to_json().decode() for call in yarnsniff.read(CAPTURES / f"frameworks/{name}.pcap.xz")
    )
