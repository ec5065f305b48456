"""`--anonymize`: no name remains, and the cause of a failure does."""

import math
import re

import pytest

from tests.replay.helpers import (
    REGISTER,
    build_allocate,
    build_ask,
    build_session_from_calls,
    list_differences,
    load_recorded_session,
)
from tests.support import CAPTURES, run
from yarnsniff.replay import Options, anonymize, dumps, loads, replay


def anonymize_text(text):
    return anonymize(build_session_from_calls({"method": "allocate", "error": text})).steps[0].answer.error


def test_anonymize_names_only_in_free_text_are_renamed():
    written = run("extract", "--anonymize", CAPTURES / "regressions/anonymize-names.jsonl").stdout
    assert not re.findall(r"(?i)gw03|etl|prod|10.20.30|10\.1\.2|svc|payroll|alice|acme|ec2", written)
    step = loads(written.encode()).steps[0]
    assert re.fullmatch(
        r"Call From \S+/\S+ to \S+:8032 failed; node \S+; "
        r"Permission denied: user=user\d, access=WRITE; USER1 is not allowed",
        step.request["diagnostics"],
    )
    assert step.answer.exception.endswith("Exception")


@pytest.mark.parametrize(
    ("template", "name"),
    [
        ("lost {} again", "ip-10-20-30-40"),
        ("lost {} again", "worker-1"),
        ("lost {} again", "node07"),
        ("lost {} again", "edge-node"),
        ("lost {} again", "Gandalf"),
        ("lost {} again", "müller"),
        ("lost {} again", "job_payroll"),
        ("lost {} again", "fd00::12"),
        ("lost {} again", "java.acme.com"),
        ("File /logs/{}/a does not exist", "10-20-30-40"),
        ("File /logs/{}/a does not exist", "10.20.30.40"),
        ("Connection to {}:8032 refused", "master"),
        ("java.net.UnknownHostException: {}", "bridge"),
        ("Container marked as failed on host: {}. Exit status: 137", "master"),
        ("User {} not found", "grant"),
        ("Permission denied: user={}, access=WRITE", "1048213"),
        ("{} (auth:SIMPLE) is not allowed", "mark"),
        ('inode="/":hdfs:{}:drwxr-xr-x', "planning"),
        ("unknown queue: {}", "batch"),
        ("cannot submit to root.{}", "batch"),
        ("\tat com.x.Y.run({}.java:42)", "PayrollJob"),
        ("ModuleNotFoundError: No module named '{}'", "acme_etl"),
        ("yarn.scheduler.capacity.{}.capacity is 0", "finance"),
        ("cannot open {}://x/y", "acmefs"),
    ],
)
def test_anonymize_name_in_message_is_renamed(template, name):
    renamed = anonymize_text(template.format(name)).lower()
    assert name.lower() not in renamed
    assert not re.search("acme|payroll|20.30", renamed)


@pytest.mark.parametrize(
    "message",
    [
        "java.lang.OutOfMemoryError: GC overhead limit exceeded",
        "\tat org.apache.hadoop.util.Shell.runCommand(Shell.java:1008)",
        "\tat java.base/java.lang.Thread.run(Thread.java:840)",
        "/bin/bash: line 1: python3: command not found",
        "No space left on device",
        "ZeroDivisionError: division by zero",
        "Failing this attempt.Diagnostics: Exception from container-launch.",
        "Consider boosting spark.executor.memoryOverhead or disabling yarn.nodemanager.vmem-check-enabled",
        "[2027-01-04 22:03:44.293]Container [pid=9,containerID=container_e03_1799100217730_0001_01_000001] "
        "is running 187887616B beyond the 'PHYSICAL' memory limit. Current usage: 307.2 MB of 128 MB",
        "Requested resource type=[memory-mb], Requested resource=<memory:16384, vCores:1>",
        "The auxService:spark_shuffle does not exist",
    ],
)
def test_anonymize_message_without_names_is_unchanged(message):
    assert anonymize_text(message) == message


def test_anonymize_hosts_that_differ_in_case_stay_distinct():
    session = anonymize(
        build_session_from_calls(
            build_allocate(ask=[build_ask(1, "nm1"), build_ask(1, "NM1"), build_ask(1, "nm1")])
        )
    )
    names = [request["resource_name"] for request in session.steps[0].request["ask"]]
    assert names == ["host1.example", "HOST1.EXAMPLE", "host1.example"]


def test_anonymize_custom_resource_type_is_renamed_and_standard_ones_stay():
    resources = [{"key": key, "value": 1} for key in ("memory-mb", "yarn.io/gpu", "acme.com/dongle")]
    session = build_session_from_calls(
        REGISTER, build_allocate(ask=[build_ask(1, capability={"resource_value_map": resources})])
    )
    keys = re.findall(r'"key":"(.*?)"', dumps(anonymize(session)).decode())
    assert keys == ["memory-mb", "yarn.io/gpu", "host2.example/name1"]


@pytest.mark.parametrize("name", ["response-id-ahead", "localizer-colon-in-name"])
def test_anonymize_recorded_incident_still_replays(name):
    session = loads(dumps(anonymize(load_recorded_session(f"incidents/{name}.pcap"))))
    result = replay(session, "recorded", Options(speed=math.inf))
    assert list_differences(result) == []
    assert result.verdict.compared_call_count
